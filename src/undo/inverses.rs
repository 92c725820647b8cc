//! Finds an order in which a set's intact rows go back, verifies the result, and marks the rows that cannot.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::related::spread_conflicts;
use super::rows::{Changed, Contents, Delta, RowState};
use crate::api::caller::Context;
use crate::api::write::conflict::{Conflict, Reason};
use crate::api::write::image::{self, Cause, Image};
use crate::api::write::{Restorer, Target};
use crate::db::{Savepoint, Transaction};
use crate::error::{Code, Result};
use crate::model::Model;
use crate::value::{Row, Value, temporal};

/// A correction can fire triggers that call for another, as totals of totals do.
const CORRECTION_ROUNDS: usize = 8;

/// Writes in their order, each with its row's place in the set.
type Route<'a> = Vec<(usize, Target<'a>)>;
/// By a row's place in the set.
type Conflicts = BTreeMap<usize, Conflict>;

/// A set's rows once they are verified, each at its place.
pub struct Restored {
    pub stored: Vec<Option<Row>>,
    /// The time columns in which the database has put the present time instead of the old one.
    pub restamped: Vec<Vec<usize>>,
}

enum Outcome {
    Restored(Restored),
    Refused(Conflicts),
    /// Every write went through, and the commit would not.
    BreaksDeferred,
}

/// Restores the intact rows exactly, and marks as conflicting those that cannot be.
pub async fn apply(
    context: Context<'_>,
    transaction: &mut dyn Transaction,
    contents: &mut Contents<'_>,
) -> Result<Restored> {
    let tokens: Vec<_> = contents.rows.iter().map(|row| latest_token(contents, row)).collect();
    let mut is_strict = false;
    loop {
        spread_conflicts(context.model, contents);
        let direct = direct_route(contents, &tokens);
        let mut refusals = Vec::new();
        for route in routes(context.model, contents, &tokens, &direct) {
            transaction.savepoint(Savepoint::Set).await?;
            match follow(context, transaction, contents, route, &direct, is_strict).await? {
                Outcome::Restored(restored) => {
                    return transaction.savepoint(Savepoint::Release).await.map(|()| restored);
                }
                Outcome::Refused(conflicts) => refusals.push(conflicts),
                Outcome::BreaksDeferred => {}
            }
            transaction.savepoint(Savepoint::RollBack).await?;
        }
        refusals.sort_by_key(Conflicts::len);
        let Some(mut fewest) = refusals.first().cloned() else {
            is_strict = true;
            continue;
        };
        // A row that only some routes refuse may go back once the real conflicts are left out.
        let is_refused_by_all = |place: &usize| refusals.iter().all(|conflicts| conflicts.contains_key(place));
        if fewest.keys().any(is_refused_by_all) {
            fewest.retain(|place, _| is_refused_by_all(place));
        }
        for (place, conflict) in fewest {
            contents.rows[place].state = RowState::Conflicting(conflict);
        }
    }
}

/// Writes the route, then reads every row back and corrects what differs from its target in `direct`.
async fn follow<'a>(
    context: Context<'a>,
    transaction: &'a mut dyn Transaction,
    contents: &Contents<'_>,
    mut route: Route<'a>,
    direct: &Route<'a>,
    is_strict: bool,
) -> Result<Outcome> {
    let own = direct.iter().map(|(_, target)| (target.table.id, target.key.clone())).collect();
    let mut restorer = Restorer::new(context, transaction, own, is_strict);
    let mut mismatches = Conflicts::new();
    for _ in 0..=CORRECTION_ROUNDS {
        let (places, targets): (Vec<_>, Vec<_>) = route.into_iter().unzip();
        let refused = restorer.restore(&targets).await?;
        if !refused.is_empty() {
            return Ok(Outcome::Refused(refused.into_iter().map(|(at, conflict)| (places[at], conflict)).collect()));
        }
        // Deferred triggers run here, so that the comparison sees their work too.
        match restorer.transaction().check_deferred().await {
            Err(error) if error.code == Code::Constraint && !is_strict => return Ok(Outcome::BreaksDeferred),
            outcome => outcome?,
        }
        let stored = contents.read_stored(restorer.transaction(), None).await?;
        let mut restamped = vec![Vec::new(); stored.len()];
        let earlier = std::mem::take(&mut mismatches);
        for (place, target) in direct {
            match verify(&restorer, target, stored[*place].as_ref()) {
                Ok(columns) => restamped[*place] = columns,
                Err(conflict) => _ = mismatches.insert(*place, conflict),
            }
        }
        if mismatches.is_empty() {
            return Ok(Outcome::Restored(Restored { stored, restamped }));
        }
        if mismatches == earlier {
            break;
        }
        route = direct.iter().filter(|(place, _)| mismatches.contains_key(place)).map(correction).collect();
    }
    Ok(Outcome::Refused(mismatches))
}

/// Whether the row is as its target says, apart from the columns that move on. Gives the restamped ones among those.
fn verify(restorer: &Restorer, target: &Target, stored: Option<&Row>) -> Result<Vec<usize>, Conflict> {
    let table = target.table;
    let (stored, image) = match (stored, &target.image) {
        (Some(row), None) if !table.guards.is_soft_deleted(row) => {
            return Err(Conflict::new(Reason::Trigger, "a trigger keeps the row from being deleted"));
        }
        (_, None) => return Ok(Vec::new()),
        (None, Some(_)) => return Err(Conflict::new(Reason::Trigger, "a trigger deletes the restored row")),
        (Some(stored), Some(image)) => (stored, image),
    };
    let differing = image::differences(table, stored, image).into_iter().filter(|&it| !image::moves_on(table, it));
    let (restamped, wrong): (Vec<_>, Vec<_>) = differing.partition(|&it| restorer.restamps(table, target.key, it));
    if wrong.is_empty() {
        return Ok(restamped);
    }
    let conflict = if table.triggered_by.is_empty() {
        Conflict::new(Reason::Schema, "the database does not store an old value as it was")
    } else {
        Conflict::new(Reason::Trigger, "a trigger keeps an old value from being restored")
    };
    Err(conflict.in_columns(wrong))
}

fn correction<'a>((place, target): &(usize, Target<'a>)) -> (usize, Target<'a>) {
    (*place, Target { is_correction: true, ..target.clone() })
}

/// The write that takes a row to how it was before the delta.
fn back_before<'a>(contents: &'a Contents, tokens: &'a [Value], delta: &'a Delta) -> (usize, Target<'a>) {
    let row @ Changed { table, key, .. } = &contents.rows[delta.row];
    let target = Target {
        table,
        key,
        image: delta.before.as_ref().map(Cow::Borrowed),
        native: &delta.native,
        token: &tokens[delta.row],
        is_correction: false,
        is_cascaded: contents.deltas_of(row).any(|delta| delta.cause == Cause::Cascade),
    };
    (delta.row, target)
}

fn intact_deltas<'a>(contents: &'a Contents) -> impl Iterator<Item = &'a Delta> {
    contents.deltas.iter().rev().filter(|delta| contents.rows[delta.row].is_intact())
}

/// One write for each intact row, from the newest change to the oldest.
fn direct_route<'a>(contents: &'a Contents, tokens: &'a [Value]) -> Route<'a> {
    let lasts = intact_deltas(contents).filter(|delta| delta.id == contents.last(&contents.rows[delta.row]).id);
    let firsts = lasts.map(|delta| contents.first(&contents.rows[delta.row]));
    let mut route: Route = firsts.map(|delta| back_before(contents, tokens, delta)).collect();
    // A total goes back after its items, whose triggers would otherwise take it too far, perhaps past a constraint.
    route.sort_by_cached_key(|(place, target)| {
        let row = &contents.rows[*place];
        row.stored.is_some() && target.image.is_some() && contents.deltas_of(row).any(|it| it.cause == Cause::Trigger)
    });
    route
}

/// The ways back, cheapest first.
fn routes<'a>(model: &Model, contents: &'a Contents, tokens: &'a [Value], direct: &Route<'a>) -> Vec<Route<'a>> {
    let mut routes = vec![direct.clone()];
    // Rows that swapped a unique value can go back only the way they came.
    if intact_deltas(contents).count() > direct.len() {
        let written = intact_deltas(contents).filter(|delta| delta.cause != Cause::Trigger || delta.op != "update");
        routes.push(written.map(|delta| back_before(contents, tokens, delta)).collect());
    }
    // Deleted rows that pointed at each other come back without their pointers, which a correction then restores.
    let needs_detaching =
        |place: usize| contents.rows[place].table.is_in_cycle && contents.rows[place].stored.is_none();
    if direct.iter().any(|(place, _)| needs_detaching(*place)) {
        let first = |(place, target): &(usize, Target<'a>)| {
            (*place, if needs_detaching(*place) { detached(model, target) } else { target.clone() })
        };
        routes.push(direct.iter().map(first).collect());
    }
    routes
}

fn detached<'a>(model: &Model, target: &Target<'a>) -> Target<'a> {
    let table = target.table;
    let mut target = target.clone();
    let links =
        table.parents.iter().map(|&link| &model.links[link]).filter(|link| model.tables[link.parent].is_in_cycle);
    let may_wait = |&&column: &&usize| {
        table.columns[column].is_nullable && !table.key.contains(&column) && table.tenant != Some(column)
    };
    if let Some(image) = &mut target.image {
        for &column in links.flat_map(|link| &link.columns).filter(may_wait) {
            image.to_mut()[column] = Some(Value::Null);
        }
    }
    target
}

/// The highest that the set saw: a row that was deleted and inserted again began anew.
fn latest_token(contents: &Contents, row: &Changed) -> Value {
    let tokens = contents.images_of(row).filter_map(|image: &Image| image[row.table.guards.token?].clone());
    let rank = |token: &Value| token.as_text().map(|text| (text.parse::<i64>().ok(), temporal::to_utc(&text)));
    tokens.max_by_key(rank).unwrap_or(Value::Null)
}
