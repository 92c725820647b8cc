//! The statements on the log's change sets, their holds, and the bitmaps that index both.

use std::ops::RangeInclusive;

use super::{TableSql, bigint_column, overwrite, text_column};
use crate::db::Page;
use crate::db::sql::typed::{FromCell, Typed, from_json_cell, from_row};
use crate::db::sql::{Dialect, NewRows, Query, Upsert, join};
use crate::error::Result;
use crate::event::{Lsn, Op, stable_hash};
use crate::model::system_tables::change_sets::sets::{HELD, PARTIAL, RELEASED};
use crate::model::system_tables::{BITMAPS, HOLDS, LOG_SETS};
use crate::store::sql::to_json;
use crate::store::{
    AFTER_REVIEW, Bitmap, Decisions, Hold, HoldOutcome, LogSet, LogSetQuery, Member, SetDetails, Settlement, Visibility,
};
use crate::value::{Kind, Row, Value};

/// The select list of a `LogSet`.
const SET: &str = "id, commit_lsn, first_event, last_event, created_us, expires_us, release_us, state, requester, \
                   tenant, txid, details, decisions";

/// A word of a bitmap: its number, its owner and its bits.
pub type Word = (i64, i64, i64);

from_row!(LogSet {
    id, commit => Lsn, first_event, last_event, created_at, expires_at, release_at, state, requester, tenant, txid,
    details, decisions,
});
from_row!(Hold { id, set, outcome });

from_json_cell!(SetDetails);

impl FromCell for Decisions {
    const KIND: Kind = Kind::Text;

    fn from_cell(cell: Value) -> Option<Self> {
        Self::parse(&cell.as_text().unwrap_or_default())
    }
}

impl FromCell for HoldOutcome {
    const KIND: Kind = Kind::BigInt;

    fn from_cell(cell: Value) -> Option<Self> {
        [Self::Released, Self::Suppressed].into_iter().find(|it| cell.as_int() == Some(*it as i64))
    }
}

/// A name as it appears in `tags` and `roles`. A hash needs no escaping, and cannot be part of another.
fn name_tag(name: &str) -> String {
    format!("<{:016x}>", stable_hash([name]))
}

/// A set's `tags` have, for each of its tables and operations, the table's tag and then the operation's first letter.
fn op_tag(op: Op) -> String {
    format!("{};", &op.as_str()[..1])
}

fn set_row(capture: i64, (set, key): (&LogSet, Option<Member>)) -> Result<Row> {
    let SetDetails { is_owned, tables, hash_names, rules, .. } = &set.details;
    let mut tags = String::new();
    for table in tables {
        let is_done = |op: &Op| table.count(*op) > 0 || *op == Op::Delete && table.is_truncated;
        let tag = name_tag(hash_names.get(&table.name).unwrap_or(&table.name));
        tags.extend(Op::ALL.into_iter().filter(is_done).map(|op| tag.clone() + &op_tag(op)));
    }
    let roles = (!is_owned).then(|| String::from_iter(rules.undo_roles.iter().map(|role| name_tag(role))));
    let LogSet { id, commit, first_event, last_event, created_at, expires_at, .. } = *set;
    let rows = set.row_count().cast_signed();
    let numbers = [capture, id, commit.0.cast_signed(), first_event, last_event, rows, created_at, expires_at];
    let optional_numbers = [set.release_at, key.map(|it| it.word), key.map(|it| it.mask)];
    let mut row = Row::new();
    row.extend(numbers.map(Value::Int));
    row.extend(optional_numbers.map(|it| it.map_or(Value::Null, Value::Int)));
    row.push(Value::text(&*set.state));
    row.extend([&set.requester, &set.tenant, &set.txid].map(|it| Value::optional_text(it.as_deref())));
    row.extend([Some(tags), roles, Some(to_json(&set.details)?)].map(Value::optional_text));
    Ok(row)
}

/// An INSERT of the rows that applies `changes` to those whose `key` exists.
fn upsert_rows<D: Dialect>([table, key, columns]: [&str; 3], integers: usize, rows: &[Row], changes: &str) -> Query<D> {
    let mut params = Vec::new();
    let [bigint, text] = [&bigint_column(), &text_column()];
    let types = Vec::from_iter((0..columns.split(',').count()).map(|at| if at < integers { bigint } else { text }));
    let outputs = join((0..types.len()).map(|at| format!("c{at}")), ", ");
    let rows = format!("{outputs} FROM {} m", D::many_rows(&mut params, &types, rows));
    Query::command(
        D::upsert(&Upsert { table, key, columns, rows: NewRows::Selected(&rows), changes: Some(changes) }),
        params,
    )
}

// The sets.
impl<D: Dialect> TableSql<D> {
    /// A set is stored again when a table that was stopped catches up with its transaction. Each comes with a word of
    /// its keys, or `None`.
    pub fn store_sets(&self, sets: &[(&LogSet, Option<Member>)]) -> Result<Query<D>> {
        let rows = sets.iter().map(|set| set_row(self.capture_id(), *set)).collect::<Result<Vec<_>>>()?;
        let columns = "capture, id, commit_lsn, first_event, last_event, row_count, created_us, expires_us, \
                       release_us, key_word, key_bits, state, requester, tenant, txid, tags, roles, details";
        let changed = ["last_event", "row_count", "expires_us", "release_us", "state", "tags", "roles", "details"];
        Ok(upsert_rows([&self.log_sets, LOG_SETS.key, columns], 11, &rows, &overwrite::<D>(&changed)))
    }

    fn is_visible(params: &mut Vec<D::Param>, visibility: &Visibility) -> String {
        let mut is_text = |column: &str, text: &str| D::identical(&text_column(), column, &D::text(params, text));
        match visibility {
            Visibility::All => "1 = 1".into(),
            Visibility::UndoRoles(roles) => {
                let without = |rest: String, role: &String| format!("replace({rest}, '{}', '')", name_tag(role));
                format!("{} = ''", roles.iter().fold("roles".to_owned(), without))
            }
            Visibility::Owned { tenant, requester, tables } => {
                let is_tenant = tenant.as_ref().map_or("tenant IS NULL".into(), |it| is_text("tenant", it));
                let is_own = requester.as_ref().map_or("1 = 0".into(), |it| is_text("requester", it));
                let has_table =
                    String::from_iter(tables.iter().map(|it| format!(" OR tags LIKE '%{}%'", name_tag(it))));
                format!("roles IS NULL AND {is_tenant} AND ({is_own}{has_table})")
            }
        }
    }

    /// The text after FROM for the matching sets, and the expression by which they are to be sorted. Where another
    /// index is far more selective, that expression keeps the planner from scanning the primary key.
    fn matching_sets(&self, params: &mut Vec<D::Param>, query: &LogSetQuery) -> (String, &'static str) {
        let is_selective = query.is_indexed();
        let capture = if is_selective && query.key.is_none() { "capture + 0" } else { "capture" };
        let visible = String::from_iter(query.visible.iter().map(|it| format!(" OR {}", Self::is_visible(params, it))));
        let mut all = vec![format!("{capture} = {}", self.capture_id()), format!("(1 = 0{visible})")];
        all.extend(query.ids.as_ref().map(|ids| D::in_list(params, "id", ids)));
        let bounds = [
            ("id >", query.above_id),
            ("id <", query.below_id),
            ("created_us >=", query.since),
            ("created_us <", query.until),
            ("release_us =", query.awaits_review.then_some(AFTER_REVIEW)),
            ("row_count >=", query.min_rows.map(|rows| rows.min(i64::MAX as u64).cast_signed())),
        ];
        for (test, number) in bounds {
            all.extend(number.map(|number| format!("{test} {}", D::integer(params, number))));
        }
        all.extend((query.min_rows > Some(1)).then(|| "row_count > 1".to_owned()));
        for (column, text) in [("requester", &query.requester), ("txid", &query.txid)] {
            all.extend(text.as_ref().map(|text| D::identical(&text_column(), column, &D::text(params, text))));
        }
        if query.table.is_some() || query.op.is_some() {
            let table = query.table.as_deref().map_or(">".into(), name_tag);
            all.push(format!("tags LIKE '%{table}{}%'", query.op.map(op_tag).unwrap_or_default()));
        }
        if let Some((state, now)) = &query.state {
            all.push(format!(
                "CASE WHEN state IN ('{HELD}', '{PARTIAL}') AND release_us IS NULL AND settled_us IS NULL \
                 AND expires_us <= {} THEN '{RELEASED}' ELSE state END = {}",
                D::integer(params, *now),
                D::text(params, state),
            ));
        }
        if let Some(holds) = &query.holds {
            let is_listed = D::in_list(params, "id", holds);
            let condition = format!("capture = {} AND {is_listed} AND outcome + 0 IS NULL", self.capture_id());
            all.push(D::in_subquery(params, "id", &format!("SELECT set_id FROM {} WHERE {condition}", self.holds)));
        }
        if let Some(key) = query.key {
            let words = self.words(params, Bitmap::SetKeys, &[key.word]);
            let owners = format!("SELECT owner FROM ({words}) w WHERE bits & {} <> 0", D::integer(params, key.mask));
            all.push(D::in_subquery(params, "id", &owners));
        }
        (format!("{} t WHERE {}", self.log_sets, all.join(" AND ")), if is_selective { "id + 0" } else { "id" })
    }

    pub fn find_sets(&self, query: &LogSetQuery, Page { limit, offset }: Page) -> Typed<D, LogSet> {
        let mut params = Vec::new();
        let (sets, id) = self.matching_sets(&mut params, query);
        let direction = if query.awaits_review { "ASC" } else { "DESC" };
        let [limit, offset] = [limit, offset].map(|it| D::integer(&mut params, it as i64));
        Typed::new(D::select_page(&limit, &offset, &format!("{SET} FROM {sets} ORDER BY {id} {direction}")), params)
    }

    pub fn count_sets(&self, query: &LogSetQuery) -> Typed<D, u64> {
        let mut params = Vec::new();
        let (sets, _) = self.matching_sets(&mut params, query);
        Typed::new(format!("SELECT count(*) FROM {sets}"), params)
    }

    pub fn set_of_commit(&self, commit: Lsn, micros: i64) -> Typed<D, LogSet> {
        let mut params = Vec::new();
        let [commit, micros] = [commit.0.cast_signed(), micros].map(|it| D::integer(&mut params, it));
        let condition =
            format!("commit_lsn = {commit} AND created_us = {micros} AND capture + 0 = {}", self.capture_id());
        Typed::new(format!("SELECT {SET} FROM {} WHERE {condition}", self.log_sets), params)
    }

    pub fn due_for_release(&self, now: i64, limit: usize) -> Typed<D, i64> {
        let mut params = Vec::new();
        let condition =
            format!("release_us <= {} AND capture + 0 = {}", D::integer(&mut params, now), self.capture_id());
        Typed::first(limit, format!("id FROM {} WHERE {condition} ORDER BY release_us", self.log_sets), params)
    }

    /// `ids` are some of the settlement's sets.
    pub fn settle_sets(&self, ids: &[i64], settlement: &Settlement) -> Result<Query<D>> {
        let mut params = Vec::new();
        let mut changes = format!("state = {}", D::text(&mut params, &settlement.state));
        if let Some(decision) = &settlement.decision {
            let line = D::text(&mut params, &decision.to_line()?);
            changes += &format!(", decisions = concat(coalesce(decisions, ''), {line})");
        }
        if settlement.outcome.is_some() {
            changes += &format!(", release_us = NULL, settled_us = 1000 * {}", D::NOW_MILLIS);
        }
        let is_listed = D::in_list(&mut params, "id", ids);
        let text =
            format!("UPDATE {} SET {changes} WHERE capture = {} AND {is_listed}", self.log_sets, self.capture_id());
        Ok(Query::command(text, params))
    }

    /// Selects the number of held events, that of the sets which await review, and the creation time of the oldest.
    pub fn held_log_totals(&self, tenant: Option<&str>) -> Typed<D, (Option<u64>, u64, Option<i64>)> {
        let mut params = Vec::new();
        let Self { log_sets, holds, .. } = self;
        let capture = self.capture_id();
        let of_tenant =
            tenant.map(|it| format!(" AND {}", D::identical(&text_column(), "tenant", &D::text(&mut params, it))));
        let is_held = if tenant.is_some() { "1 = 0" } else { "outcome IS NULL" };
        let text = format!(
            "SELECT (SELECT CAST(sum(events) AS {integer}) FROM {holds} WHERE capture = {capture} AND {is_held}), \
                    count(*), min(created_us) \
             FROM {log_sets} WHERE release_us = {AFTER_REVIEW} AND capture + 0 = {capture}{of_tenant}",
            integer = D::INTEGER,
            of_tenant = of_tenant.unwrap_or_default(),
        );
        Typed::new(text, params)
    }

    /// Selects each set's id and creation time, and whether it was settled before `cutoff` and has no hold left.
    pub fn scan_sets(&self, from: i64, cutoff: i64, limit: usize) -> Typed<D, (i64, i64, bool)> {
        let mut params = Vec::new();
        let Self { log_sets, holds, .. } = self;
        let is_expired = format!(
            "release_us IS NULL AND coalesce(settled_us, expires_us) < {cutoff} AND ({hold}) IS NULL",
            cutoff = D::integer(&mut params, cutoff),
            hold = D::select_first(1, &format!("1 FROM {holds} h WHERE h.set_id = t.id")),
        );
        let query = format!(
            "id, created_us, {is_expired} FROM {log_sets} t WHERE capture = {capture} AND id >= {from} \
             ORDER BY capture, id",
            is_expired = D::flag(&is_expired),
            capture = self.capture_id(),
            from = D::integer(&mut params, from),
        );
        Typed::first(limit, query, params)
    }

    /// Deletes the capture's rows with these ids from `table`, which is the table of sets, holds or marks.
    pub fn delete_by_id(&self, table: &str, ids: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let is_listed = D::in_list(&mut params, "id", ids);
        Query::command(format!("DELETE FROM {table} WHERE capture = {} AND {is_listed}", self.capture_id()), params)
    }

    /// Selects the lowest first event of the oldest sets, and the oldest hold. Ids follow the order of the log only
    /// roughly, since the API picks them before it commits.
    pub fn first_needed_events(&self, sets: usize) -> Typed<D, (Option<i64>, Option<i64>)> {
        let Self { log_sets, holds, .. } = self;
        let capture = self.capture_id();
        let oldest = D::select_first(
            sets,
            &format!("first_event FROM {log_sets} WHERE capture = {capture} ORDER BY capture, id"),
        );
        let hold = format!("SELECT min(id) FROM {holds} WHERE capture = {capture}");
        Typed::new(format!("SELECT min(first_event), ({hold}) FROM ({oldest}) s"), Vec::new())
    }
}

// The holds.
impl<D: Dialect> TableSql<D> {
    /// Stores each hold with the number of events in its queue. An existing hold only gets its outcome.
    pub fn store_holds(&self, holds: &[(&Hold, i64)]) -> Query<D> {
        let row = |(hold, events): &(&Hold, i64)| {
            let outcome = hold.outcome.map_or(Value::Null, |it| Value::Int(it as i64));
            [self.capture_id(), hold.id, hold.set, *events].map(Value::Int).into_iter().chain([outcome]).collect()
        };
        let names = [&self.holds, HOLDS.key, "capture, id, set_id, events, outcome"];
        upsert_rows(names, 5, &Vec::from_iter(holds.iter().map(row)), &overwrite::<D>(&["outcome"]))
    }

    pub fn count_queued(&self, hold: i64, events: i64) -> Query<D> {
        let mut params = Vec::new();
        let [events, hold] = [events, hold].map(|it| D::integer(&mut params, it));
        let condition = format!("capture = {} AND id = {hold}", self.capture_id());
        Query::command(format!("UPDATE {} SET events = events + {events} WHERE {condition}", self.holds), params)
    }

    pub fn end_holds(&self, sets: &[i64], outcome: HoldOutcome) -> Query<D> {
        let mut params = Vec::new();
        let is_listed = D::in_list(&mut params, "set_id", sets);
        let condition = format!("{is_listed} AND capture + 0 = {} AND outcome + 0 IS NULL", self.capture_id());
        Query::command(format!("UPDATE {} SET outcome = {} WHERE {condition}", self.holds, outcome as i64), params)
    }

    pub fn any_hold(&self) -> Typed<D, i64> {
        Typed::first(1, format!("id FROM {} WHERE capture = {}", self.holds, self.capture_id()), Vec::new())
    }

    pub fn lasting_holds(&self, ids: &[i64]) -> Typed<D, Hold> {
        let mut params = Vec::new();
        let is_listed = D::in_list(&mut params, "id", ids);
        let condition = format!("capture = {} AND {is_listed} AND outcome + 0 IS NULL", self.capture_id());
        Typed::new(format!("SELECT id, set_id, outcome FROM {} WHERE {condition}", self.holds), params)
    }

    pub fn ended_holds(&self, limit: usize) -> Typed<D, Hold> {
        let condition = format!("outcome IS NOT NULL AND capture + 0 = {}", self.capture_id());
        Typed::first(
            limit,
            format!("id, set_id, outcome FROM {} WHERE {condition} ORDER BY id + 0", self.holds),
            Vec::new(),
        )
    }
}

// The bitmaps.
impl<D: Dialect> TableSql<D> {
    fn bitmap_kind(&self, kind: Bitmap) -> i64 {
        self.capture_id() ^ kind as i64
    }

    /// Adds the bits to the stored words. No word may be given twice.
    pub fn add_bits(&self, words: &[(&(Bitmap, i64, i64), &i64)]) -> Query<D> {
        let row = |&(&(kind, word, owner), &bits): &(&(Bitmap, i64, i64), &i64)| {
            [self.bitmap_kind(kind), word, owner, bits].map(Value::Int).into()
        };
        let changes = format!("bits = {}.bits | {}", self.bitmaps, D::proposed_value("bits"));
        let names = [&self.bitmaps, BITMAPS.key, "kind, word, owner, bits"];
        upsert_rows(names, 4, &Vec::from_iter(words.iter().map(row)), &changes)
    }

    /// A query for these words of every owner.
    fn words(&self, params: &mut Vec<D::Param>, kind: Bitmap, words: &[i64]) -> String {
        let Self { bitmaps, log_sets, .. } = self;
        let is_listed = D::in_list(params, "word", words);
        let mut query =
            format!("SELECT word, owner, bits FROM {bitmaps} WHERE kind = {} AND {is_listed}", self.bitmap_kind(kind));
        if kind == Bitmap::SetKeys {
            let condition =
                format!("{} AND capture + 0 = {}", D::in_list(params, "key_word", words), self.capture_id());
            query += &format!(" UNION ALL SELECT key_word, id, key_bits FROM {log_sets} WHERE {condition}");
        }
        query
    }

    /// A word can come twice, with different bits.
    pub fn bitmap_words(&self, kind: Bitmap, words: &[i64], owners: &RangeInclusive<i64>) -> Typed<D, Word> {
        let mut params = Vec::new();
        let words = self.words(&mut params, kind, words);
        let [first, last] = [owners.start(), owners.end()].map(|it| D::integer(&mut params, *it));
        let text = format!("SELECT word, owner, bits FROM ({words}) w WHERE owner + 0 BETWEEN {first} AND {last}");
        Typed::new(text, params)
    }

    pub fn queued_words(&self, holds: &[i64], from: i64, limit: usize) -> Typed<D, Word> {
        let mut params = Vec::new();
        let query = format!(
            "word, owner, bits FROM {bitmaps} WHERE {is_listed} AND kind + 0 = {kind} AND word >= {from} ORDER BY word",
            bitmaps = self.bitmaps,
            is_listed = D::in_list(&mut params, "owner", holds),
            kind = self.bitmap_kind(Bitmap::Queue),
            from = D::integer(&mut params, from),
        );
        Typed::first(limit, query, params)
    }

    fn is_of_kinds(&self, kinds: &[Bitmap]) -> String {
        format!("kind + 0 IN ({})", join(kinds.iter().map(|kind| self.bitmap_kind(*kind).to_string()), ", "))
    }

    pub fn delete_bitmaps(&self, kinds: [Bitmap; 2], owners: &[i64]) -> Query<D> {
        let mut params = Vec::new();
        let is_listed = D::in_list(&mut params, "owner", owners);
        Query::command(
            format!("DELETE FROM {} WHERE {is_listed} AND {}", self.bitmaps, self.is_of_kinds(&kinds)),
            params,
        )
    }

    pub fn delete_bitmaps_between(&self, kinds: &[Bitmap], owners: &RangeInclusive<i64>) -> Query<D> {
        let mut params = Vec::new();
        let [first, last] = [owners.start(), owners.end()].map(|it| D::integer(&mut params, *it));
        let condition = format!("owner BETWEEN {first} AND {last} AND {}", self.is_of_kinds(kinds));
        Query::command(format!("DELETE FROM {} WHERE {condition}", self.bitmaps), params)
    }
}
