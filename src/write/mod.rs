//! Runs a mutation's writes and their events as one transaction.

mod alone;
mod cascade;
mod deltas;
mod guard;
pub mod image;
mod neighbours;
mod plan;
mod records;
mod restore;
mod sync;
mod writer;

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use plan::Work;
pub use plan::{Action, Answer, Mutation, Node, Values, Verb, check_size};
pub use records::object;
pub use restore::Target;
pub use writer::Writer;

use crate::caller::Context;
use crate::db::{Access, Transaction};
use crate::error::{Result, Retry};
use crate::read::{self, Budget};

const ATTEMPTS: u32 = 8;

/// The JSON result of each mutation, and their change set if they open one.
type Written = (Vec<String>, Option<i64>);

/// Either all of the mutations commit or none does.
pub async fn run(context: Context<'_>, mutations: &[Mutation<'_>]) -> Result<Written> {
    retrying(context, |attempt| attempt_once(context, mutations, attempt)).await
}

/// Whether a write can reach a deferrable table, directly or through foreign keys.
pub fn may_open_a_set(context: Context, mutations: &[Mutation]) -> bool {
    let model = context.model;
    let mut open = Vec::from_iter(mutations.iter().map(|mutation| mutation.table.id));
    let mut seen = HashSet::new();
    while let Some(id) = open.pop() {
        if seen.insert(id) {
            open.extend(model.tables[id].children.iter().map(|&link| model.links[link].child));
        }
    }
    seen.iter().any(|&id| model.tables[id].deferral.is_some())
}

/// Runs a transaction again after a deadlock or a lost race.
pub async fn retrying<T, F: Future<Output = Result<T>>>(context: Context<'_>, work: impl Fn(u32) -> F) -> Result<T> {
    let mut attempt = 1;
    loop {
        match work(attempt).await {
            Err(error)
                if error.retry == Retry::Always && attempt < ATTEMPTS && Instant::now() < context.deadline.at =>
            {
                // A random pause, so that two writers who collided do not collide again.
                sleep(Duration::from_micros(fastrand::u64(..500 << attempt))).await;
                attempt += 1;
            }
            outcome => return outcome,
        }
    }
}

async fn attempt_once(context: Context<'_>, mutations: &[Mutation<'_>], attempt: u32) -> Result<Written> {
    if let [only] = mutations
        && let Some(answer) = alone::run(context, only).await?
    {
        return Ok((vec![answer], None));
    }
    let mut transaction = context.database.begin(Access::Write, context.deadline).await?;
    let written = Box::pin(write_all(context, &mut *transaction, mutations, attempt)).await;
    transaction.conclude(written).await
}

async fn write_all(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    mutations: &[Mutation<'_>],
    attempt: u32,
) -> Result<Written> {
    // Two spellings of one new key collide in a shared statement however often it is tried.
    let mut writer = Writer::new(context, transaction, attempt == ATTEMPTS);
    let mut budget = Budget::new(context.limits);
    let mut answers = Vec::new();
    for Mutation { table, work, answer } in mutations {
        let (mut count, mut last) = (0, None);
        match work {
            Work::Sync(root) => (count, last) = (1, Some(writer.sync(table, root).await?)),
            Work::Steps(steps) => {
                for step in steps {
                    for row in writer.apply(table, step).await?.into_iter().flatten() {
                        (count, last) = (count + 1, Some(row));
                    }
                }
            }
        }
        answers.push(match (answer, last) {
            (Answer::Count, _) => count.to_string(),
            (Answer::Key(column), Some(row)) => row[*column].to_json(),
            (Answer::Row(shape), Some(row)) => {
                read::stored_row(context.model, writer.transaction, &mut budget, shape, &row).await?
            }
            (_, None) => "null".to_owned(),
        });
    }
    Ok((answers, writer.flush().await?))
}
