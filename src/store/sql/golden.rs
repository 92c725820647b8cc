//! Compares the store's SQL with golden files. `UPDATE_EXPECT=1 cargo test --lib golden` rewrites the files.

use expect_test::expect_file;

use super::events::{SinkSlot, TableSql};
use super::migration;
use crate::db::sqlserver::SqlServer;
use crate::db::sqlserver::golden::{script, shop};
use crate::event::OrderKey;
use crate::model::relay::{Assigner, DoneMarker, Numbering, Relay, RelayIndex};
use crate::model::system_tables::change_sets::{CLAIMS, OUTBOX_WITH_SETS};
use crate::model::system_tables::{
    DELIVERIES, HISTORY, Location, MissingObject, PolledTable, RelayObject, SCHEMAS, SystemTables,
};
use crate::problem::Problems;
use crate::store::{Delivery, DeliveryState, SinkScope};

#[test]
fn of_migrations() {
    let table = shop().tables.remove(1);
    let span = Problems::default().add_file("a.rules".as_ref(), "").span(0..0);
    let relay = Relay {
        span,
        id: 0,
        key: 1,
        event_type: 1,
        payload: 2,
        is_payload_untyped: false,
        aggregate: None,
        tenant: None,
        time: None,
        headers: Vec::new(),
        order: None,
        done: DoneMarker::Time("published_at".into()),
        starts_now: true,
        numbering: Some(Numbering { column: "afterword_order".into(), assigner: Assigner::Afterword }),
    };
    let polled = Box::new(PolledTable { table, relay, system_schema: "dbo".into() });
    let place = |name: &str| Location { schema: "dbo".into(), name: name.into(), span };
    let mut system_tables = SystemTables::default();
    system_tables.missing.extend(
        [&OUTBOX_WITH_SETS, &DELIVERIES, &HISTORY, &CLAIMS, &SCHEMAS]
            .map(|it| (place(it.name), MissingObject::Table(it))),
    );
    system_tables.missing.push((place("__afterword_format"), MissingObject::FormatVersion));
    let gaps = [RelayObject::Number, RelayObject::Done, RelayObject::Start, RelayObject::Index(RelayIndex::Unnumbered)];
    system_tables.missing.extend(gaps.map(|gap| (place("Lines"), MissingObject::Relay(polled.clone(), gap))));
    expect_file!["golden/migrations.sql"]
        .assert_eq(&(migration::statements::<SqlServer>(&system_tables).join("\n\n") + "\n"));
}

#[test]
fn of_delivery() {
    let sql = TableSql::<SqlServer>::of_outbox(&shop().tables[2]);
    let sink = &SinkScope { id: 5, deployment: String::new(), name: "hook".into(), dead_blocks: true };
    let ids = &[1, 2];
    let slots = [SinkSlot { id: 5, slot: 0 }, SinkSlot { id: 6, slot: 2 }];
    let queries = [
        sql.unread_from(&slots[..1], 1, 100),
        sql.unread_in_gaps(&slots, &[1..=9], ids, 100),
        sql.mark_dispatched(ids),
        sql.lock(ids),
        sql.store_claims(&[(1, ",5,".into())]),
        sql.store(5, &[Delivery::new(1, OrderKey(-3), DeliveryState::Waiting)]),
        sql.promote(5, true, Some(&[OrderKey(-3)])),
        sql.due(sink, 0..=9, (0b101, &[]), 100),
        sql.queues(sink, vec![[-3, 9]]),
        sql.backlog(5, Some("acme")),
        sql.dead_groups(None, 9, 20),
        sql.noting_uncovered(5, ids, "[]"),
    ];
    let queries = queries.into_iter().chain(sql.supersedable_by_key(5, &[[-3, 9]]));
    expect_file!["golden/delivery.sql"]
        .assert_eq(&script(queries.chain([sql.raise_attempts(ids), sql.drop_spent(&[5], ids)])));
}
