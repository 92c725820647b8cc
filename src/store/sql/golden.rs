//! Compares the store's SQL with golden files. `UPDATE_EXPECT=1 cargo test --lib golden` rewrites the files.

use std::sync::Arc;
use std::time::Duration;

use expect_test::expect_file;

use super::epochs::transition::{Boundary, NewEpoch, Restarted};
use super::epochs::{LocalStates, TrackedTable};
use super::statements::delivery::SinkSlot;
use super::statements::index_leases::IndexLeaseSql;
use super::statements::leases::{Announced, LeaseWrite};
use super::statements::log::BlockHeader;
use super::statements::retention::Retention;
use super::statements::*;
use crate::db::sql::typed::Typed;
use crate::db::sql::{Dialect, Probe, Query};
use crate::db::{Lock, mysql, postgres, sqlite};
use crate::event::{Lsn, OrderKey};
use crate::model::catalog::{Column, Table};
use crate::model::relay::{Relay, RowCheck};
use crate::model::system_tables::change_sets::{self, ChangeSetTables, OUTBOX_WITH_SETS};
use crate::model::system_tables::{ColumnType, OUTBOX, PolledTable, SystemColumn, SystemTables, TableDefinition};
use crate::problem::Problems;
use crate::runtime::instance::LeaseOwner;
use crate::store::*;
use crate::value::{Kind, Value};

#[test]
fn statements_match_golden_files() {
    expect_file!["golden/postgres.sql"].assert_eq(&all_statements::<postgres::Postgres>(|query| query.text));
    expect_file!["golden/sqlite.sql"].assert_eq(&all_statements::<sqlite::Sqlite>(|query| query.text));
    // The session runs each subquery first, and puts its result where the file shows its text.
    expect_file!["golden/mysql.sql"].assert_eq(&all_statements::<mysql::Mysql>(|mut query| {
        for (at, param) in query.params.iter().enumerate() {
            if let mysql::dialect::Param::Subquery(subquery) = param {
                query.text = query.text.replace(&mysql::dialect::placeholder(at), subquery);
            }
        }
        query.text
    }));
    #[cfg(feature = "sqlserver")]
    expect_file!["golden/sqlserver.sql"].assert_eq(&all_statements(|it| crate::db::sqlserver::golden::script([it])));
}

#[cfg(feature = "sqlserver")]
#[test]
fn migrations_match_golden_file() {
    use crate::db::sqlserver::{SqlServer, golden::shop};
    use crate::model::relay::RelayIndex;
    use crate::model::system_tables::{DELIVERIES, HISTORY, Location, MissingObject, RelayObject, SCHEMAS};

    let polled = Box::new(polled(shop().tables.remove(1)));
    let span = polled.relay.span;
    let place = |name: &str| Location { schema: "dbo".into(), name: name.into(), span };
    let mut system_tables = SystemTables::default();
    system_tables.missing.extend(
        [&OUTBOX_WITH_SETS, &DELIVERIES, &HISTORY, &change_sets::CLAIMS, &SCHEMAS]
            .map(|it| (place(it.name), MissingObject::Table(it))),
    );
    system_tables.missing.push((place("__afterword_format"), MissingObject::FormatVersion));
    let gaps = [RelayObject::Number, RelayObject::Done, RelayObject::Start, RelayObject::Index(RelayIndex::Unnumbered)];
    system_tables.missing.extend(gaps.map(|gap| (place("Lines"), MissingObject::Relay(polled.clone(), gap))));
    expect_file!["golden/migrations.sql"]
        .assert_eq(&(migration::statements::<SqlServer>(&system_tables).join("\n\n") + "\n"));
}

fn polled(table: Table) -> PolledTable {
    let span = Problems::default().add_file("a.rules".as_ref(), "").span(0..0);
    let relay = Relay::example(span);
    PolledTable { system_schema: table.schema.clone(), table, relay }
}

fn table(definition: &TableDefinition) -> Table {
    let column = |SystemColumn { name, column_type }: &SystemColumn| match column_type {
        ColumnType::Serial => Column::new(name, Kind::BigInt, "bigint"),
        ColumnType::CreationTime => Column { has_default: true, ..Column::new(name, Kind::TimestampTz, "timestamptz") },
        _ => Column::new(name, Kind::Text, "text"),
    };
    let columns = definition.columns.iter().map(column).collect();
    Table { schema: "app".into(), name: definition.name.into(), columns, key: vec![0], ..Table::default() }
}

impl<D: Dialect, R> From<Typed<D, R>> for Query<D> {
    fn from(typed: Typed<D, R>) -> Self {
        typed.query
    }
}

fn all_statements<D: Dialect>(render: fn(Query<D>) -> String) -> String {
    let mut script = String::new();
    // Writes each call's statement under the function's name. After `*`, a call returns any number of statements.
    macro_rules! show {
        (* $title:literal, $on:tt: $($name:ident $arguments:tt),+) => {$(
            for query in Vec::from_iter($on.$name $arguments) { show!(@ $title, $name, query) }
        )+};
        (@ $title:literal, $name:ident, $query:expr) => {
            script += &format!("-- {}: {}\n{}\n\n", $title, stringify!($name), render($query.into()).trim_end())
        };
        ($title:literal, $on:tt: $($name:ident $arguments:tt),+) => {$(show!(@ $title, $name, $on.$name $arguments);)+};
        ($title:literal: $($name:ident $arguments:tt),+) => {$(show!(@ $title, $name, $name::<D> $arguments);)+};
    }
    let sink =
        &SinkScope { id: 5, deployment: String::new(), name: "hook".into(), dead_blocks: true, reads_rows: false };
    let owner = &LeaseOwner { instance: 7, label: "host:1".into(), known_dead: vec![8] };
    let slots = [SinkSlot { id: 5, slot: 0 }, SinkSlot { id: 6, slot: 2 }];
    let unread = &UnreadIds { gaps: vec![1..=9], from: 10, except: vec![2] };
    let limit = BatchLimit { events: 100, bytes: 1000 };
    let (ids, keys, ttl, tenant) = (&[1, 2], &[OrderKey(-3)], Duration::from_secs(10), Some("acme"));

    let outbox = table(&OUTBOX_WITH_SETS);
    let sql = TableSql::<D>::for_outbox(&outbox);
    show!("read", sql: max_id(), unread_from(&slots[..1], 1, limit), unread_in_gaps(&slots, unread, limit),
        pending_rows(ids, 1000), delivery_rows(ids), delivery_rows(&[1, 3]), claims_by("event_id", ids),
        store_claims(&[(1, ",5,".into())]));
    show!("record", sql: lock_events(ids), store_deliveries(5, &[Delivery::new(1, keys[0], DeliveryState::Waiting)]),
        store_summaries(&[(1, "101".into())]), mark_dispatched(ids), mark_dead(ids), raise_attempts(ids),
        delete_obsolete_deliveries(&[5], ids), recorded_events_after(9));
    show!("parking", sql: parked_keys(&[(sink, keys[0])]), check_sinks(), due_queue_heads(sink, 0..=9, (5, &[]), 100),
        queue_ends(5, keys, 8), queues(sink, &[(-3, 9)]), queue_ends_behind_replays(5, keys, 8),
        queues_behind_replays(5, &[(-3, 9)]), next_due_time(5, 9), make_queue_heads_due(5, true, Some(keys)),
        make_queue_heads_due(5, false, None), recheck_holds(ids));
    show!(* "supersessions", sql: keys_with_dead_letters(5, 100), supersedable_by_key(5, &[[-3, 9]]));
    show!("supersessions", sql: supersede_all_dead_letters(), store_uncovered(5, ids, "[]"), later_events(5, ids));
    show!("sinks", sql: registered_sinks(), sink_presence(), lock_sinks(), lock_active_sinks(ids), register_sink(sink),
        mark_added(5, None), assign_slot(5, 0, 1), announcements(Announced::Subscription { sink: 5 }), mark_unserved(ids, true),
        store_announcement(Announced::Emitting { deployment: "" }, "{}"), mark_retiring(5), mark_retired(ids),
        retiring_or_removable_sinks(), delete_removable_sinks(ids));
    show!("leases", sql: subscribers(ids), live_leases(), leased_shards(ids), lock_leases(&[(5, 4)], Lock::Key),
        store_leases(owner, &[LeaseWrite { key: (5, 4), shards: 1, is_leaving: false, subscription: None }], ttl),
        lock_all_leases(), evict_leases(&[5], &[4], &[8]), delete_leases(&[(5, 4)]), delete_leases_of_sink(5));
    show!("controls", sql: pause_sink(5, "ann"), pause_running_sink(5, "ann"), resume_sink(5, Some("ann")),
        confirm_pause(5, 9), mark_retried(5), backing_off(5, 1, 9), skip_backoff(5, ids, 9),
        extend_reservation(5, ttl, ttl), reserved_for(5));
    show!("dispositions", sql: insert_dispositions(&[vec![Value::Int(0), Value::text("[]")]], Some("ann"), 3),
        dispositions_in(ids, true), last_discarded_bucket(1), first_bucket(1), empty_buckets(1..3),
        delete_dispositions(ids));
    show!("admin", sql: backlog(5, tenant), blocked_by_dead(5, None), held_totals(None), dead_groups(None, 9, 20), unread_ids(unread, 100),
        next_ids(&IdSet::Queue { sink: 5, key: keys[0], is_dead: false }, IdCursor::Above(1), 100),
        filtered_rows(&EventFilter { is_dead: true, ..EventFilter::default() }, IdCursor::Below(9), limit), event_progress(ids),
        full_delivery_rows(ids), mark_replayed(5, ids, true), orphans(5, Some("gone")), delete_deliveries(5, ids),
        accepted_orphans(9), delete_accepted_orphans(ids));
    show!(* "admin", sql: reopen_events(ids));

    let tracked = TrackedTable::<D>::for_events(SourceTable::Outbox(&outbox), &LocalStates::beside("".as_ref()));
    let probes = &["table", "epochs"].map(|name| {
        let [server, started_at, table, last_id, row_security_fix] =
            ["server", "started_at", name, "last_id", "row_security_fix"].map(|part| format!("<{part}>"));
        Probe { server, started_at, table, last_id, row_security_fix }
    });
    let boundary = &Boundary { last_old_id: 9, restarted: Some(Restarted::Through(4)) };
    show!("epochs", tracked: identify(probes), observe(probes), list_epochs(), lock_epochs(), highest_id_below(9),
        insert_epoch(&NewEpoch::default()), update_epoch(1, "server", "", 0), raise_recorded_id(1, 9, Some("f")),
        first_id_above_generator(&probes[0], 9), first_new_id(&sql, 4, 0), highest_old_id(&sql, 9, 4, 0),
        first_restarted_id(&sql, 4, Restarted::StoredBetween(0, 1)), count_rows_to_move(&sql, boundary),
        lock_rows_to_move(&sql, boundary, [1, 9]));
    show!(* "epochs", tracked: move_rows(&sql, &[[1, 9]]));
    show!("epochs", sql: fingerprint_cells(&outbox.columns[5..6], 9), is_first_row_pending(), any_delivery(),
        delete_stale_deliveries(9));

    let sql = TableSql::<D>::for_relay(&polled(Table { name: "events".into(), ..table(&OUTBOX) }));
    let numberer = sql.numberer.as_ref().unwrap();
    show!("relay", sql: unread_from(&slots, 1, limit), mark_dispatched(ids));
    show!(* "relay", sql: set_lock_timeout(), any_still_pending(ids), reopen_events(ids), arrivals(), set_arrivals("[]"));
    show!("relay", numberer: unnumbered_keys(), last_number(), lock_last_number(9),
        assign_numbers(&[vec![Value::Int(1)]]), advance_last_number());
    show!("relay": relay_markers("app"));

    let mut random_ids = polled(Table { name: "events".into(), is_clustered: true, ..table(&OUTBOX) });
    random_ids.relay.id = 1;
    random_ids.relay.creation_order = random_ids.table.column_position("created_at");
    let sql = TableSql::<D>::for_relay(&random_ids);
    let numberer = sql.numberer.as_ref().unwrap();
    show!(* "relay with random ids", numberer: any_without_arrival(), unnumbered_keys_by_creation());
    for check in [RowCheck::Order, RowCheck::MarkerValues] {
        if let Some(query) = relay::failing_row::<D>(&random_ids, &check) {
            show!(@ "relay with random ids", failing_row, query);
        }
    }

    let sql = TableSql::<D>::for_retry_store("app", "afterword", true);
    let checkpoint = &CheckpointWrite {
        deployment: "",
        checkpoint: Some("{}".into()),
        partitions: None,
        error: None,
        spilled: &[],
        cursors: &JournalCursors::default(),
        buffered: &Default::default(),
        dispositions: &[],
        index_writes: &[],
        set_writes: &[],
        sinks: None,
    };
    let entry = Some(IndexEntry { parents: vec![3], row: "[]".into() });
    let writes = &[Arc::new(IndexWrite { key: IndexKey { index: 1, row: "a".into() }, entry })];
    show!("leadership", sql: insert_slot_if_missing(""), leader(), check_leadership(4), renew_leadership(4, ttl),
        acquire_leadership(4, owner, "", false, ttl), resign_leadership(4), end_expired_leadership());
    show!("checkpoints", sql: store_checkpoint(4, checkpoint, ["{}"; 2], ttl), buffered_events(), store_first_checkpoint("", "{}"),
        slot_column("cursors"), amend_checkpoint("old", "new"), replace_checkpoint(None), lock_snapshot_requests(),
        store_snapshot_requests("{}"));
    let header = &BlockHeader { ids: 1..=9, time: None, kept_at: None };
    show!("journal", sql: insert_block_part(3, header, 0, "AA".into()), block_parts(3, 1, true), block_time(1),
        listed_blocks(IdCursor::Below(9), Some(1), 5, 100), empty_buckets(1..3), event_schemas(ids), max_journal_id(),
        prunable_blocks(1..9, false, 100), delete_blocks(ids), insert_event_schema(1, "{}"));
    show!("retry store", sql: insert_parked_events(&[]), pending_rows(ids, 1000), forget_log_positions(),
        parked_since(5, Lsn(9)), parked_from_id(5, 9), any_blocking_event_before(sink, "orders", 9), make_due(5, ids),
        first_dead_op(5, "orders", 1..9), unblocked_events(sink, 100), supersedable_by_table(5, "orders", 9),
        delete_obsolete_deliveries(&[5], ids), delete_unparked(ids), barriers(sink), backlog(5, tenant));
    show!(* "cascade indexes", sql: insert_index_entries(writes));
    show!("cascade indexes", sql: delete_index_entries(writes), indexed_children(1, 3, 100),
        first_index_entries(1..=2, 100), delete_index_entries_through(1, "a"));

    show!("rewrites", sql: lock_block(3, 9), update_first_part(3, 9, "AA"), delete_later_parts(3, 9),
        parked_events_after("orders", 9, 100), lock_parked_events(ids), update_parked_event(1, "{}"),
        index_entries_after(&writes[0].key, 100), update_index_entry(&writes[0].key, "old", "new"));

    let page = crate::db::Page { limit: 20, offset: 0 };
    let visible = vec![
        Visibility::UndoRoles(vec!["operator".into()]),
        Visibility::Owned { tenant: None, requester: Some("ann".into()), tables: vec!["app.orders".into()] },
    ];
    let all = &LogSetQuery { visible, state: Some(("held".into(), 9)), ..LogSetQuery::default() };
    let by_key = &LogSetQuery { key: Some(Member::event(1)), table: Some("app.orders".into()), ..all.clone() };
    let by_size = &LogSetQuery { min_rows: Some(100), ..all.clone() };
    let settlement =
        &Settlement { sets: vec![], state: "undone".into(), decision: None, outcome: Some(HoldOutcome::Released) };
    show!(* "log sets", sql: store_sets(&[(&LogSet::default(), None)]), settle_sets(ids, settlement));
    show!("log sets", sql: find_sets(by_key, page), find_sets(by_size, page), count_sets(all), set_of_commit(Lsn(9), 1),
        due_for_release(9, 100), held_log_totals(None), scan_sets(1, 9, 100), first_needed_events(100));
    show!("holds", sql: store_holds(&[(&Hold { id: 1, set: 2, outcome: None }, 3)]), count_queued(1, 2),
        end_holds(ids, HoldOutcome::Released), any_hold(), ended_holds(100), lasting_holds(ids),
        delete_by_id(&sql.holds, ids));
    show!("bitmaps", sql: add_bits(&[(&(Bitmap::Queue, 1, 2), &3)]), bitmap_words(Bitmap::Queue, ids, &(1..=9)),
        bitmap_words(Bitmap::SetKeys, ids, &(1..=9)),
        queued_words(ids, 1, 100), delete_bitmaps([Bitmap::Queue, Bitmap::HeldKeys], ids),
        delete_bitmaps_between(&[Bitmap::RestoredKeys, Bitmap::Reversed], &(1..=9)));
    let token = &serde_json::from_str(r#"{"id": 1, "secret": ""}"#).unwrap();
    show!("marks", sql: insert_mark(token, "{}"), update_mark(1, "{}"), mark(1), unsettled_undos(),
        record_mark_read(1, Lsn(9), 2), set_mark_flag(1, "is_applied"), prunable_marks(Lsn(9), 1, 2, 100),
        delete_restored_blocks(&(1..=9)));

    let [sets, deltas, terms, reversals, claims] = {
        use change_sets::*;
        [&SETS, &DELTAS, &TERMS, &REVERSALS, &CLAIMS].map(table)
    };
    let mut system_tables = SystemTables::default();
    let delivery = Some((claims, Table::default()));
    system_tables.outbox = Some(outbox.clone());
    system_tables.change_sets = Some(ChangeSetTables { sets: sets.clone(), deltas, terms, reversals, delivery });
    for (kind, table) in [(Prunable::Events, &outbox), (Prunable::ChangeSets, &sets)] {
        let sql = Retention { system_tables: &system_tables, kind, table, cutoff: jiff::Timestamp::UNIX_EPOCH };
        show!("retention", sql: scan(1, 100), lock_expired(ids));
        show!(* "retention", sql: delete_expired(ids));
    }
    show!("store": format_version("app"), started_relays("app"), count_live_leases_by_source("app", ""),
        any_undelivered_event(&outbox), delete_stalls("stalls", 7), insert_stalls("stalls", 7, "", "[]", ttl),
        live_stalls("stalls", ""));
    let sql = IndexLeaseSql::<D>::new("index_leases".into(), 5, 6);
    show!("index lease", sql: insert_if_missing(), generation(), set_definition(), acquire(owner, ttl), current(),
        renew(9, ttl), release(9));
    script
}
