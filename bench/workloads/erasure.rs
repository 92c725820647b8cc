//! Erasing one key among five million stored events, and what that does to the delivery of new ones.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::aged::{AGED_ROWS, round_trips};
use crate::harness::{Engine, FILE_SINK, NO_SNAPSHOT, Server, Setup};
use crate::report::{self, Baseline, compare};

/// No order that the API inserts has a key this high.
const FIRST_KEY: usize = 1_000_000_000;
const BASELINE_TIME: Duration = Duration::from_secs(5);

pub async fn measure() -> Result<()> {
    let setup = Setup::emitting(Engine::Postgres, "erase_outbox").await?;
    let delivered = format!(
        "INSERT INTO __outbox (aggregate, op, payload, dispatched_at)
         SELECT 'public.orders', 'update', jsonb_build_object('id', {FIRST_KEY} + n % 100000, 'customer_id', n,
           'status', 'placed', 'total', 19.99), now() FROM generate_series(1, {AGED_ROWS}) n; ANALYZE __outbox"
    );
    setup.reset(&delivered).await?;
    erase_while_delivering("the outbox", &setup, &setup.serve(FILE_SINK)?, FIRST_KEY).await?;

    let setup = Setup::logging(Engine::Postgres, "erase_journal").await?;
    let server = setup.serve(&format!("{NO_SNAPSHOT}\nlog.retain = '1h'\n{FILE_SINK}"))?;
    for _ in 0..10 {
        setup.sql.run(&setup.orders(AGED_ROWS / 10)).await?;
    }
    setup.await_lines(AGED_ROWS)?;
    setup.settle().await?;
    erase_while_delivering("the journal", &setup, &server, 1).await?;
    drop(server);
    setup.drop_slots().await
}

async fn erase_while_delivering(store: &str, setup: &Setup, server: &Server, first_key: usize) -> Result<()> {
    let key = Cell::new(first_key);
    // The longest erasure, its highest memory in MiB, and the longest delay of an event in ms,
    // without and with an erasure.
    let highest = Cell::new([0.0; 4]);
    compare(&format!("Write to arrival, while erasing a key from five million events in {store}"), async || {
        let started = Instant::now();
        let (undisturbed, usual_delay) = round_trips(setup, server, |_| Ok(started.elapsed() < BASELINE_TIME)).await?;

        let started = Instant::now();
        let mut erasure =
            setup.start(&["erase", "--table", "orders", "--key", &key.replace(key.get() + 1).to_string()])?;
        let mut mebibytes = 0.0;
        let is_running = |_| {
            mebibytes = erasure.peak_mebibytes().unwrap_or(mebibytes);
            erasure.is_running()
        };
        let (sample, delay) = round_trips(setup, server, is_running).await?;
        erasure.await_log("erased the values")?;
        let figures =
            [started.elapsed().as_secs_f64(), mebibytes, usual_delay.as_secs_f64() * 1e3, delay.as_secs_f64() * 1e3];
        highest.set(std::array::from_fn(|at| figures[at].max(highest.get()[at])));
        Ok((vec![Baseline::new("No erasure", undisturbed, None)], sample))
    })
    .await?;
    let [seconds, mebibytes, usual_delay, delay] = highest.get();
    report::note(format!(
        "In {store}, the erasure took at most {seconds:.0} s and {mebibytes:.0} MiB. \
         The slowest event meanwhile took {delay:.0} ms, against {usual_delay:.0} ms without an erasure."
    ));
    Ok(())
}
