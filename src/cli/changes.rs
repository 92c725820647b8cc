//! `afterword changes`: lists, undoes and reviews change sets, under the same rules as the API.

use clap::{Args, Subcommand};

use super::{ConfigFile, loading, say};
use crate::api::caller::{Caller, claims};
use crate::api::change_sets::{Detail, Request, UndoOptions};
use crate::db::{Deadline, Page};
use crate::problem::without_controls;
use crate::rules::OnConflict;
use crate::value::Json;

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
        #[arg(long, default_value_t = 100)]
        limit: u32,
        #[arg(long, default_value_t = 0)]
        offset: u32,
    },
    /// Show a set with its deltas, and which of them conflict
    Show { id: i64 },
    /// Undo one set, or several as one
    Undo(UndoArgs),
    /// Release the events of a set that waits for review
    Approve {
        id: i64,
        #[arg(long)]
        reason: Option<String>,
    },
    /// Undo one set that waits for review, or several as one
    Reject {
        #[command(flatten)]
        undoing: UndoArgs,
        #[arg(long)]
        reason: Option<String>,
        /// Also suppress the events of rows that conflict, and leave those rows as they are
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
struct UndoArgs {
    #[arg(value_name = "ID", required = true)]
    ids: Vec<i64>,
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
    let user = claims::text(&token, rules.user_claim());
    let tenant = claims::text(&token, rules.tenant_claim());
    let caller = &Caller { user, tenant, roles: args.role, claims: token };
    let context = deployment.context(caller, Deadline::after(deployment.config.limits.request_time));
    let request = match args.action {
        Action::List { state, limit, offset } => Request::List {
            state,
            page: Page { limit: limit as usize, offset: offset as usize },
            detail: Detail::Summary,
        },
        Action::Show { id } => Request::Show { id, detail: Detail::Conflicts },
        Action::Undo(undoing) => Request::Undo { options: undoing.options(), ids: undoing.ids },
        Action::Approve { id, reason } => Request::Approve { id, reason },
        Action::Reject { undoing, reason, force } => {
            Request::Reject { options: undoing.options(), ids: undoing.ids, reason, is_forced: force }
        }
    };
    let answer = context.change_sets.run(&request, context).await;
    let answer = answer.map_err(|error| anyhow::anyhow!("{}: {error}", error.code.as_str()))?;
    let is_refusal = |(name, value): &(String, Json)| name == "refused" && *value == Json::Bool(true);
    let is_refused = matches!(&answer, Json::Object(members) if members.iter().any(is_refusal));
    match answer {
        _ if args.json => say(strip_typenames(answer))?,
        Json::Object(members) => print(&members, "")?,
        _ => say("approved")?,
    }
    anyhow::ensure!(!is_refused, "nothing was undone, because rows conflict");
    Ok(())
}

fn has_typename(members: &[(String, Json)]) -> bool {
    members.first().is_some_and(|(name, _)| name == "__typename")
}

fn strip_typenames(answer: Json) -> Json {
    match answer {
        Json::Object(members) if has_typename(&members) => {
            Json::Object(members.into_iter().skip(1).map(|(name, it)| (name, strip_typenames(it))).collect())
        }
        Json::List(items) => Json::List(items.into_iter().map(strip_typenames).collect()),
        other => other,
    }
}

/// Prints an object's own fields on one line, then each object in its lists on an indented line.
fn print(members: &[(String, Json)], indent: &str) -> anyhow::Result<()> {
    let mut line = Vec::new();
    let mut nested = Vec::new();
    for (name, value) in members.iter().skip(1).filter(|(name, _)| name != "id") {
        match value {
            Json::Null => {}
            Json::List(items) if items.iter().all(|item| matches!(item, Json::Object(_))) => nested.extend(items),
            Json::String(text) => line.push(format!("{name}: {text}")),
            _ => line.push(format!("{name}: {value}")),
        }
    }
    say(format!("{indent}{}", without_controls(&line.join("  "))))?;
    for item in nested {
        if let Json::Object(inner) = item {
            print(inner, &format!("{indent}  "))?;
        }
    }
    Ok(())
}
