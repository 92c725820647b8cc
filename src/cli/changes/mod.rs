//! `afterword changes`: lists, undoes and reviews change sets, under the same rules as the API.

mod output;

use std::time::Duration;

use anyhow::ensure;
use clap::ArgGroup;
use clap::{Args, Subcommand};
use indicatif::HumanCount;
use jiff::Timestamp;

use super::events::parse_time;
use super::{ConfigFile, confirm, loading, say};
use crate::api::caller::{Caller, claims};
use crate::api::change_sets::{Detail, QueuePage, Request, SetSelector, UndoOptions};
use crate::db::{Deadline, Page};
use crate::deployment::Deployment;
use crate::event::Op;
use crate::rules::OnConflict;
use crate::value::Json;
use output::{count, elements, is_true, items, print, print_result, print_sets, show_progress, strip_typenames, text};

#[derive(Args)]
pub struct Changes {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    file: ConfigFile,
    /// The user to act as
    #[arg(long, value_name = "S", global = true)]
    sub: Option<String>,
    /// The user's tenant
    #[arg(long, value_name = "T", global = true)]
    tenant: Option<String>,
    /// A role; repeat it for more
    #[arg(long, value_name = "R", global = true)]
    role: Vec<String>,
    /// Print one JSON document
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// List change sets, newest first
    List {
        /// Only those in this state
        #[arg(long, value_parser = ["held", "undoing", "undone", "partial", "released"])]
        state: Option<String>,
        #[command(flatten)]
        selectors: Selectors,
        #[arg(long, default_value_t = 100)]
        limit: u32,
        #[arg(long, default_value_t = 0)]
        offset: u32,
    },
    /// List the sets that await review, oldest first
    Queue {
        /// Only those that this user may approve or reject
        #[arg(long)]
        decidable: bool,
        #[arg(long, default_value_t = 100)]
        limit: u32,
        #[arg(long, default_value_t = 0)]
        offset: u32,
    },
    /// Show a set with its decisions and its deltas, and which of those conflict or went back
    Show {
        id: i64,
        /// The most deltas to show
        #[arg(long, default_value_t = 100_000)]
        limit: u32,
    },
    /// Undo one set, or several as one. With --table and --key, only that row is restored
    #[command(group = ArgGroup::new("sets").required(true).multiple(true).args(SELECTING))]
    Undo {
        #[arg(value_name = "ID", conflicts_with = "Selectors")]
        ids: Vec<i64>,
        #[command(flatten)]
        selectors: Selectors,
        /// Undo the sets that the selectors match without asking
        #[arg(long)]
        yes: bool,
        #[command(flatten)]
        undoing: UndoArgs,
    },
    /// Release the events of a set that waits for review
    Approve {
        id: i64,
        #[arg(long)]
        reason: Option<String>,
    },
    /// Undo one set that waits for review, or several as one
    Reject {
        #[arg(value_name = "ID", required = true)]
        ids: Vec<i64>,
        #[command(flatten)]
        undoing: UndoArgs,
        #[arg(long)]
        reason: Option<String>,
        /// Also suppress the events of rows that conflict, and leave those rows as they are
        #[arg(long)]
        force: bool,
    },
}

const SELECTING: [&str; 9] = ["ids", "table", "key", "op", "actor", "since", "until", "txid", "min_rows"];
/// A set from the log can have any size, and the operator sees the progress and can interrupt.
const LOG_REQUEST_TIME: Duration = Duration::from_hours(24);
const SHOWN_MATCHES: usize = 20;

#[derive(Args)]
struct Selectors {
    /// Only sets that changed this `table` or `schema.table`
    #[arg(long)]
    table: Option<String>,
    /// Only sets that changed the row with this key, written as in an event's subject
    #[arg(long, requires = "table", allow_negative_numbers = true)]
    key: Option<String>,
    /// Only sets with an insert, an update or a delete
    #[arg(long, value_parser = |name: &str| SetSelector::parse_op(name).map_err(|error| error.message))]
    op: Option<Op>,
    /// Only sets with this requester
    #[arg(long)]
    actor: Option<String>,
    /// Only sets made since a time, such as 2026-07-11T22:00:00Z, or within a duration, such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only sets made before a time, written in the same ways
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Only the set of this transaction
    #[arg(long)]
    txid: Option<String>,
    /// Only sets with at least this many row changes
    #[arg(long, value_name = "N")]
    min_rows: Option<u64>,
}

impl From<Selectors> for SetSelector {
    fn from(Selectors { table, key, op, actor, since, until, txid, min_rows }: Selectors) -> Self {
        Self { state: None, table, key, op, actor, since, until, txid, min_rows }
    }
}

#[derive(Args)]
struct UndoArgs {
    /// With `refuse`, change nothing if any row conflicts [default: the rule `undo-conflicts`]
    #[arg(long, value_parser = OnConflict::NAMED.map(|(name, _)| name), ignore_case = true)]
    on_conflict: Option<String>,
    /// Print the result that it would have, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl UndoArgs {
    fn options(&self) -> UndoOptions {
        UndoOptions { on_conflict: self.on_conflict.as_deref().and_then(OnConflict::named), is_dry_run: self.dry_run }
    }
}

pub async fn run(args: Changes) -> anyhow::Result<()> {
    let deployment = loading::load_for_change_sets(&args.file.config).await?;
    let rules = &deployment.rules;
    let mut token = serde_json::json!({ "sub": args.sub });
    claims::set(&mut token, rules.user_claim(), args.sub.clone().into());
    claims::set(&mut token, rules.tenant_claim(), args.tenant.clone().into());
    let caller = &Caller::new(token, [rules.user_claim(), rules.tenant_claim()], args.role);
    let client = Client { deployment: &deployment, caller, is_json: args.json };
    match args.action {
        Action::List { state, selectors, limit, offset } => {
            let selector = SetSelector { state, ..selectors.into() };
            let page = Page { limit: limit as usize, offset: offset as usize };
            let answer =
                client.run(&Request::List { selector, catches_up: false, page, detail: Detail::Summary }).await?;
            client.show(answer, |answer| print_sets(items(answer, "data")))
        }
        Action::Queue { decidable, limit, offset } => {
            let page = Page { limit: limit as usize, offset: offset as usize };
            let answer =
                client.run(&Request::ReviewQueue(QueuePage { page, after: None, is_decidable: decidable })).await?;
            client.show(answer, |answer| print_sets(elements(answer)))
        }
        Action::Show { id, limit } => {
            let answer =
                client.run(&Request::Show { id, detail: Detail::Conflicts, max_deltas: Some(limit as usize) }).await?;
            client.show(answer, |answer| print(answer, ""))
        }
        Action::Undo { ids, selectors, yes, undoing } if ids.is_empty() => {
            client.undo_matching(selectors.into(), undoing.options(), yes).await
        }
        Action::Undo { ids, undoing, .. } => {
            client.undo(&Request::Undo { ids, row: None, options: undoing.options() }, undoing.dry_run).await
        }
        Action::Approve { id, reason } => {
            client.show(client.run(&Request::Approve { id, reason }).await?, |_| say("approved"))
        }
        Action::Reject { ids, undoing, reason, force } => {
            client
                .undo(&Request::Reject { options: undoing.options(), ids, reason, is_forced: force }, undoing.dry_run)
                .await
        }
    }
}

struct Client<'a> {
    deployment: &'a Deployment,
    caller: &'a Caller,
    is_json: bool,
}

impl Client<'_> {
    async fn run(&self, request: &Request) -> anyhow::Result<Json> {
        let deployment = self.deployment;
        let log = deployment.undo.log.as_ref();
        let time = if log.is_some() { LOG_REQUEST_TIME } else { deployment.config.limits.request_time };
        let context = deployment.context(self.caller, Deadline::after(time));
        let answer = tokio::select! {
            answer = context.change_sets.run(request, context) => answer,
            never = show_progress(log.map(|log| log.progress.subscribe())) => match never {},
        };
        answer.map_err(|error| anyhow::anyhow!("{}: {error}", error.code.as_str()))
    }

    fn show(&self, answer: Json, as_text: impl FnOnce(&Json) -> anyhow::Result<()>) -> anyhow::Result<()> {
        if self.is_json { say(strip_typenames(answer)) } else { as_text(&answer) }
    }

    async fn undo(&self, request: &Request, is_dry_run: bool) -> anyhow::Result<()> {
        let answer = self.run(request).await?;
        let is_refused = is_true(&answer, "refused");
        self.show(answer, |answer| print_result(answer, is_dry_run))?;
        ensure!(!is_refused, "nothing was undone, because rows conflict; `--on-conflict skip` undoes the other rows");
        Ok(())
    }

    /// Undoes exactly the sets that it has shown, even if more match by the time of the confirmation.
    async fn undo_matching(
        &self,
        selector: SetSelector,
        options: UndoOptions,
        is_confirmed: bool,
    ) -> anyhow::Result<()> {
        let row = selector.table.clone().zip(selector.key.clone());
        let limit = self.deployment.config.limits.page_rows;
        let list =
            Request::List { selector, catches_up: true, page: Page { limit, offset: 0 }, detail: Detail::Summary };
        let found = self.run(&list).await?;
        ensure!(
            count(&found, "total") <= limit as u64,
            "more than {limit} sets match, the limit `page-rows`: undo the newest first, with `--since`"
        );
        let sets = Vec::from_iter(items(&found, "data").iter().filter(|set| text(set, "state") != "undone").cloned());
        ensure!(!sets.is_empty(), "no change set matches that is not undone already");
        let ids = sets.iter().map(|set| text(set, "id").parse()).collect::<Result<Vec<_>, _>>()?;
        let request = |is_dry_run| Request::Undo {
            ids: ids.clone(),
            row: row.clone(),
            options: UndoOptions { is_dry_run, ..options },
        };
        if !self.is_json {
            print_sets(&sets[..sets.len().min(SHOWN_MATCHES)])?;
            if sets.len() > SHOWN_MATCHES {
                say(format!("and {} more", HumanCount((sets.len() - SHOWN_MATCHES) as u64)))?;
            }
        }
        if options.is_dry_run || !is_confirmed {
            self.undo(&request(true), true).await?;
            if options.is_dry_run {
                return Ok(());
            }
            confirm("Undo these sets?", "nothing was undone", "to undo these sets").await?;
        }
        self.undo(&request(false), false).await
    }
}
