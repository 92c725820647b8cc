//! Runs an operation's mutations in one transaction, together with their events, history and change set.

pub mod addressed;
mod cascade;
pub mod conflict;
mod cross_row_checks;
mod deltas;
mod guard;
pub mod held;
pub mod image;
pub mod inheritance;
mod orphans;
mod plan;
mod records;
mod restore;
mod restore_triggers;
mod single_statement;
mod sync;
mod trigger_effects;
mod writer;

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::caller::Context;
use super::idempotency::{KeyedCommit, ShownRows};
use super::read::{self, Budget};
use crate::db::{self, Access, Transaction};
use crate::error::{Result, Retry};
use crate::model::{Model, Table};
use crate::store::{ContextMessage, LOG_SET_IDS};
use crate::value::Value;
use plan::Work;

pub use plan::{Action, Mutation, Output, SyncNode, Values, Verb, check_size};
pub use records::row_json;
pub use restore::{RestoreTarget, Restorer, RowSet, Strategy};
pub use writer::Writer;

const ATTEMPTS: u32 = 8;

#[derive(Clone, Default)]
pub struct Written {
    /// The JSON result of each mutation.
    pub results: Vec<String>,
    /// The change set that the mutations opened.
    pub change_set: Option<i64>,
    /// Empty unless the request has an idempotency key.
    pub shown_rows: ShownRows,
}

/// Runs the mutations atomically: either all of them commit or none does.
pub async fn run(
    context: Context<'_>,
    mutations: &[Mutation<'_>],
    keyed: Option<&KeyedCommit<'_, Written>>,
) -> Result<Written> {
    let sets = context.model.change_sets.as_ref().filter(|_| may_open_a_set(context, mutations)).map(|it| &it.sets);
    if let Some(sets) = sets {
        let prepared = timeout_at(context.deadline.at, context.store.prepare_change_set_id(sets)).await;
        prepared.map_err(|_| context.deadline.timeout_error())??;
    }
    let row = mutations.iter().find_map(|it| Some((&it.table.aggregate, first_key(it)?)));
    let target = mutations.first().map(|it| db::Target::table(&it.table.aggregate)).unwrap_or_default().with_row(row);
    let message = context_message(context, mutations).await?;
    let attempt = |attempt| attempt_once(context, mutations, message.as_ref(), keyed, attempt);
    let written = retrying(context, target, attempt).await?;
    if let Some((sets, id)) = sets.zip(written.change_set.filter(|id| !LOG_SET_IDS.contains(id))) {
        context.store.record_change_set_id(sets, id);
    }
    Ok(written)
}

/// Returns what the log capture has to be told about the mutations, if it has a use for that.
async fn context_message(context: Context<'_>, mutations: &[Mutation<'_>]) -> Result<Option<ContextMessage>> {
    let model = context.model;
    let is_for_events = context.traceparent.is_some() || context.sends_actor && context.caller.user.is_some();
    if !model.records_from_log && !is_for_events {
        return Ok(None);
    }
    let tables = reachable_tables(model, mutations);
    if !tables.iter().any(|table| table.is_recorded_from_log() || is_for_events && table.logged().is_some()) {
        return Ok(None);
    }
    let mut message = ContextMessage { context: context.write_context(None), mark: None };
    if tables.iter().any(|table| table.log_deferral.is_some()) {
        let reserved = timeout_at(context.deadline.at, context.change_sets.reserve_log_set(context)).await;
        message.mark = Some(reserved.map_err(|_| context.deadline.timeout_error())??);
    }
    Ok(Some(message))
}

/// Returns the key of the first row that the mutation names and that may already exist.
fn first_key<'a>(mutation: &'a Mutation) -> Option<Vec<&'a Value>> {
    let key = &mutation.table.key;
    match &mutation.work {
        Work::Sync(root) => key.iter().map(|column| root.values.get(column)).collect(),
        Work::Steps(steps) => {
            let row = steps.iter().find(|step| step.verb != Verb::Insert)?.rows.first()?;
            Some(row.iter().take(key.len()).collect())
        }
    }
}

/// Returns the tables that the mutations can write to, directly or through foreign keys and inheritance.
fn reachable_tables<'a>(model: &'a Model, mutations: &[Mutation]) -> Vec<&'a Table> {
    let mut queue = Vec::from_iter(mutations.iter().map(|mutation| mutation.table.id));
    let mut seen = HashSet::new();
    while let Some(id) = queue.pop() {
        if seen.insert(id) {
            queue.extend(model.tables[id].children.iter().map(|&fk| model.foreign_keys[fk].child));
            queue.extend(&model.tables[id].descendants);
        }
    }
    seen.into_iter().map(|id| &model.tables[id]).collect()
}

pub fn may_open_a_set(context: Context, mutations: &[Mutation]) -> bool {
    reachable_tables(context.model, mutations).iter().any(|table| table.deferral.is_some())
}

/// Returns whether one statement's trigger could change a row that another statement adds to the change set.
fn has_triggers_between_writes(context: Context, mutations: &[Mutation]) -> bool {
    let is_one_row =
        |work: &Work| matches!(work, Work::Steps(steps) if matches!(&steps[..], [it] if it.rows.len() == 1));
    context.model.change_sets.is_some()
        && !matches!(mutations, [only] if is_one_row(&only.work))
        && reachable_tables(context.model, mutations).iter().any(|table| !table.triggered_by.is_empty())
        && may_open_a_set(context, mutations)
}

/// Runs a transaction once it is admitted, and retries it after a deadlock or a lost race.
pub async fn retrying<T, F>(context: Context<'_>, target: db::Target, work: impl Fn(u32) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let attempts = || async {
        let mut attempt = 1;
        loop {
            match work(attempt).await {
                Err(error)
                    if error.retry == Retry::Always && attempt < ATTEMPTS && Instant::now() < context.deadline.at =>
                {
                    // Back off with jitter, so that two writers that collided do not collide again.
                    sleep(Duration::from_micros(fastrand::u64(..500 << attempt))).await;
                    attempt += 1;
                }
                outcome => return outcome,
            }
        }
    };
    context.admit(target, attempts).await
}

async fn attempt_once(
    context: Context<'_>,
    mutations: &[Mutation<'_>],
    message: Option<&ContextMessage>,
    keyed: Option<&KeyedCommit<'_, Written>>,
    attempt: u32,
) -> Result<Written> {
    if let ([only], None, None) = (mutations, message, keyed)
        && let Some(output) = single_statement::run(context, only).await?
    {
        return Ok(Written { results: vec![output], ..Written::default() });
    }
    let mut transaction = context.database.begin(Access::Write, context.deadline).await?;
    let written = Box::pin(async {
        if let Some(keyed) = keyed {
            keyed.insert_key(context, &mut *transaction).await?;
        }
        let written = write_all(context, &mut *transaction, mutations, message, keyed.is_some(), attempt).await?;
        if let Some(keyed) = keyed {
            keyed.store_answer(context, &mut *transaction, &written).await?;
        }
        Ok(written)
    })
    .await;
    transaction.finish(written).await
}

async fn write_all<'a>(
    context: Context<'a>,
    transaction: &'a mut dyn Transaction,
    mutations: &[Mutation<'a>],
    message: Option<&ContextMessage>,
    lists_shown_rows: bool,
    attempt: u32,
) -> Result<Written> {
    if let Some(message) = message {
        context.send_to_log(transaction, message).await?;
    }
    // The last attempt goes row by row: two spellings of one new key always collide within a single statement.
    let mut writer = Writer::new(context, transaction, attempt == ATTEMPTS);
    if has_triggers_between_writes(context, mutations) {
        Box::pin(writer.watch_for_triggers(mutations)).await?;
    }
    let mut budget = Budget::new(context.limits);
    let mut results = Vec::new();
    let mut shown_rows = lists_shown_rows.then(ShownRows::default);
    for Mutation { table, work, output } in mutations {
        let mut count = 0;
        let mut last = None;
        match work {
            Work::Sync(root) => {
                last = Some(writer.sync(table, root).await?);
                count = 1;
            }
            Work::Steps(steps) => {
                for step in steps {
                    for row in writer.apply(table, step).await?.into_iter().flatten() {
                        count += 1;
                        last = Some(row);
                    }
                }
            }
        }
        results.push(match (output, last) {
            (Output::Count, _) => count.to_string(),
            (Output::Key(column), Some(row)) => row[*column].to_json(),
            (Output::Row(row_plan), Some(row)) => {
                let shown_rows = shown_rows.as_mut();
                read::render_stored_row(context.model, writer.transaction, &mut budget, shown_rows, row_plan, &row)
                    .await?
            }
            (_, None) => "null".to_owned(),
        });
    }
    let log_set = message.and_then(|it| it.mark.as_ref()).filter(|_| writer.has_changed_log_set).map(|mark| mark.id);
    let change_set = writer.flush().await?.or(log_set);
    Ok(Written { results, change_set, shown_rows: shown_rows.unwrap_or_default() })
}
