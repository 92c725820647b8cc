//! Reads the answers to `afterword changes`, and prints them and the progress of an undo.

use std::convert::Infallible;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::Timestamp;
use tokio::sync::watch;

use crate::cli::say;
use crate::cli::table::{self, or_dash};
use crate::problem::without_controls;
use crate::undo::{Progress, count_rows};
use crate::value::Json;

/// Draws a bar on a terminal until it is dropped.
pub async fn show_progress(progress: Option<watch::Receiver<Progress>>) -> Infallible {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len}");
    let bar = ProgressBar::new(0)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear);
    if let Some(mut progress) = progress {
        while progress.changed().await.is_ok() {
            let Progress { step, done, total } = *progress.borrow_and_update();
            bar.set_message(step);
            bar.set_length(total);
            bar.set_position(done);
        }
    }
    std::future::pending().await
}

fn member<'a>(object: &'a Json, name: &str) -> &'a Json {
    let Json::Object(members) = object else { return &Json::Null };
    members.iter().find(|(known, _)| known == name).map_or(&Json::Null, |(_, value)| value)
}

pub fn text<'a>(object: &'a Json, name: &str) -> &'a str {
    if let Json::String(text) | Json::Number(text) = member(object, name) { text } else { "" }
}

pub fn count(object: &Json, name: &str) -> u64 {
    text(object, name).parse().unwrap_or(0)
}

pub fn is_true(object: &Json, name: &str) -> bool {
    *member(object, name) == Json::Bool(true)
}

pub fn items<'a>(object: &'a Json, name: &str) -> &'a [Json] {
    elements(member(object, name))
}

pub fn elements(list: &Json) -> &[Json] {
    if let Json::List(items) = list { items } else { &[] }
}

/// Returns the time since `time` in its largest unit, such as `12s ago`.
fn age(time: Timestamp) -> String {
    let seconds = Timestamp::now().duration_since(time).as_secs().max(0);
    let (length, unit) = [(86_400, "d"), (3600, "h"), (60, "min")]
        .into_iter()
        .find(|(length, _)| seconds >= *length)
        .unwrap_or((1, "s"));
    format!("{}{unit} ago", seconds / length)
}

pub fn print_sets(sets: &[Json]) -> anyhow::Result<()> {
    let row = |set: &Json| {
        let remarks = [
            (is_true(set, "awaitsReview"), "; awaits review"),
            (!text(set, "refusal").is_empty(), "; cannot be undone"),
        ];
        let remarks = remarks.into_iter().filter_map(|(applies, remark)| applies.then_some(remark));
        [
            text(set, "id").to_owned(),
            text(set, "state").to_owned(),
            or_dash(text(set, "createdAt").parse().ok().map(age)),
            or_dash(Some(text(set, "requester")).filter(|it| !it.is_empty())),
            [text(set, "summary")].into_iter().chain(remarks).collect(),
        ]
    };
    table::print(["ID", "STATE", "WHEN", "BY", "WHAT"], sets.iter().map(row))
}

pub fn print_result(result: &Json, is_dry_run: bool) -> anyhow::Result<()> {
    if is_true(result, "alreadyUndone") {
        return say("already undone");
    }
    let [undone, conflicts] = ["undoneRows", "conflictRows"].map(|name| count(result, name));
    let mut line = format!("{} {}", if is_dry_run { "would undo" } else { "undone" }, count_rows(undone));
    if conflicts > 0 {
        line += &format!("; {} in conflict", count_rows(conflicts));
    }
    if undone > 0 && conflicts == 0 && is_true(result, "wasHeld") {
        line += "; no subscriber was told";
    }
    say(line)?;
    items(result, "conflicts").iter().try_for_each(|conflict| print(conflict, "  "))
}

fn has_typename(members: &[(String, Json)]) -> bool {
    members.first().is_some_and(|(name, _)| name == "__typename")
}

pub fn strip_typenames(answer: Json) -> Json {
    match answer {
        Json::Object(members) if has_typename(&members) => {
            Json::Object(members.into_iter().skip(1).map(|(name, it)| (name, strip_typenames(it))).collect())
        }
        Json::List(items) => Json::List(items.into_iter().map(strip_typenames).collect()),
        other => other,
    }
}

/// Prints an object's own fields on one line, then each object in its lists on an indented line.
pub fn print(object: &Json, indent: &str) -> anyhow::Result<()> {
    let Json::Object(members) = object else { return Ok(()) };
    let mut line = Vec::new();
    let mut nested = Vec::new();
    for (name, value) in members.iter().skip(1).filter(|(name, _)| name != "id") {
        match value {
            Json::Null => {}
            Json::List(items) if items.iter().all(|item| matches!(item, Json::Object(_))) => nested.extend(items),
            Json::Object(inner) if name == "conflict" && has_typename(inner) => nested.push(value),
            Json::String(text) => line.push(format!("{name}: {text}")),
            _ => line.push(format!("{name}: {value}")),
        }
    }
    say(format!("{indent}{}", without_controls(&line.join("  "))))?;
    nested.into_iter().try_for_each(|item| print(item, &format!("{indent}  ")))
}
