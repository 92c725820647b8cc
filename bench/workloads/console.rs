//! The cost of the console's pages with a large outbox, compared with a small one.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::aged::AGED_ROWS;
use super::change_sets::{RULES, SCHEMA};
use crate::harness::{Client, Engine, FILE_SINK, Meter, Sample, Server, Setup};
use crate::report::{Baseline, compare};

const FEW_ROWS: usize = 1000;
const STUCK: usize = 100;

/// A console call's name, its input, and text that its response must contain.
type Call = [&'static str; 3];

const PAGES: [(&str, &[Call]); 11] = [
    ("overview", &[["delivery.overview", "{}", "100 events died"]]),
    ("events", &[["delivery.events", "{}", "public.orders"]]),
    ("events of one table", &[["delivery.events", r#"{"table": "plain"}"#, r#""events":[]"#]]),
    ("events in one state", &[["delivery.events", r#"{"state": "discarded"}"#, r#""events":[]"#]]),
    ("one event", &[["delivery.event", r#"{"rows": [7]}"#, "HTTP 500"]]),
    ("a timeline", &[["delivery.timeline", r#"{"table": "orders", "key": "7"}"#, r#""row":7,"#]]),
    (
        "dead letters",
        &[
            ["delivery.causes", "{}", "HTTP 500"],
            ["delivery.events", r#"{"sink": "file", "error": "HTTP 500"}"#, "dead"],
        ],
    ),
    ("change sets", &[["sets.list", r#"{"limit": 50}"#, "released"]]),
    ("open change sets", &[["sets.list", r#"{"limit": 50, "state": "held"}"#, "held"]]),
    ("change sets of one user", &[["sets.list", r#"{"limit": 50, "actor": "ann"}"#, r#""sets":[]"#]]),
    ("review queue", &[["sets.queue", r#"{"limit": 200}"#, "public.refunds"]]),
];

pub async fn measure() -> Result<()> {
    let (_few_setup, few) = serve("console_new", FEW_ROWS).await?;
    let (_many_setup, many) = serve("console_aged", AGED_ROWS).await?;
    for (page, calls) in PAGES {
        compare(&format!("The console with five million events: {page}"), async || {
            Ok((vec![Baseline::new("A thousand", load(&few, calls).await?, None)], load(&many, calls).await?))
        })
        .await?;
    }
    Ok(())
}

/// The dead events and held change sets are the oldest rows: the worst case for a search that starts at the newest.
async fn serve(database: &str, rows: usize) -> Result<(Setup, Server)> {
    let setup = Setup::new(Engine::Postgres, database, SCHEMA, RULES).await?;
    let fill = format!(
        r#"INSERT INTO __outbox (aggregate, op, payload, dispatched_at, dead)
           SELECT 'public.orders', 'update', jsonb_build_object('id', n), CASE WHEN n > {STUCK} THEN now() END, n <= {STUCK}
           FROM generate_series(1, {rows}) n;
           INSERT INTO change_sets (state, undo_window_expires_at, tables, created_at, applied_at)
           SELECT CASE WHEN n > {STUCK} THEN 'released' ELSE 'held' END, now(), '["public.refunds"]', now(), now()
           FROM generate_series(1, {rows} / 5) n"#
    );
    setup.reset(&fill).await?;
    let server = setup.serve(FILE_SINK)?;
    setup.await_count("__afterword_leases", 1).await?;
    let dead_letters = format!(
        r"INSERT INTO __afterword_deliveries (event_id, sink_id, key_hash, state, attempts, error)
          SELECT n, sink_id, ('x' || left(encode(sha256('public.orders\377'::bytea || n::text::bytea || '\377'::bytea), 'hex'), 16))::bit(64)::int8,
            'dead', 5, 'HTTP 500' FROM generate_series(1, {STUCK}) n, __afterword_sinks"
    );
    for statement in [&dead_letters, "VACUUM ANALYZE", "CHECKPOINT"] {
        setup.sql.run(statement).await?;
    }
    Ok((setup, server))
}

async fn load(server: &Server, calls: &[Call]) -> Result<Sample> {
    let mut client = Client::connect(server).await?;
    let meter = Meter::start_on(&server.process)?;
    let mut loads = 0;
    while meter.elapsed() < Duration::from_secs(1) {
        for [call, input, expected] in calls {
            let answer = client.post(&format!("/console/api/{call}"), input).await?;
            ensure!(answer.contains(expected), "{call} answered {answer}");
        }
        loads += 1;
    }
    meter.sample_of(&server.process, loads)
}
