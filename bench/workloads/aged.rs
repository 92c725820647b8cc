//! Idle CPU use and write-to-delivery time, with an outbox that contains millions of dispatched events.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::writes::{INSERT, order};
use crate::harness::{Client, EVENTS_FILE, FILE_SINK, Meter, Sample, Server, Setup, processor_time};
use crate::report::{self, Baseline, compare};

pub const AGED_ROWS: usize = 5_000_000;
const EVENTS: usize = 1000;
const IDLE_TIME: Duration = Duration::from_secs(30);

async fn age(setup: &Setup) -> Result<()> {
    let history = format!(
        "INSERT INTO __outbox (aggregate, op, payload, dispatched_at)
         SELECT 'public.orders', 'insert', '{{}}', now() FROM generate_series(1, {AGED_ROWS})"
    );
    setup.reset(&history).await
}

pub async fn measure(aged: &Setup) -> Result<()> {
    let new = Setup::emitting(aged.engine, "new").await?;
    new.reset("").await?;
    age(aged).await?;
    let servers = [new.serve(FILE_SINK)?, aged.serve(FILE_SINK)?];
    compare("Write to arrival, after five million events", async || {
        let empty = Baseline::new("An empty outbox", checked_round_trips(&new, &servers[0]).await?, None);
        Ok((vec![empty], checked_round_trips(aged, &servers[1]).await?))
    })
    .await
}

pub async fn idle(setup: &Setup) -> Result<()> {
    age(setup).await?;
    let server = setup.serve(FILE_SINK)?;
    tokio::time::sleep(IDLE_TIME / 6).await;
    let backends = setup.sql.texts("SELECT pid FROM pg_stat_activity WHERE application_name = 'afterword'").await?;
    let spent = || {
        let database = backends.iter().map(|process| processor_time(process.parse()?));
        anyhow::Ok([processor_time(server.id())?, database.sum::<Result<_>>()?])
    };
    let before = spent()?;
    tokio::time::sleep(IDLE_TIME).await;
    let after = spent()?;
    let [own, database] = [0, 1].map(|at| 100.0 * (after[at] - before[at]).div_duration_f64(IDLE_TIME));
    let note = format!("Idle, Afterword takes {own:.2}% of a core, and its connections in PostgreSQL {database:.2}%.");
    report::note(note);
    Ok(())
}

async fn checked_round_trips(setup: &Setup, server: &Server) -> Result<Sample> {
    std::fs::write(setup.path(EVENTS_FILE), "")?;
    let (sample, _) = round_trips(setup, server, |count| Ok(count < EVENTS)).await?;
    setup.await_delivery().await?;
    setup.check_delivered(EVENTS, "/id").map(|()| sample)
}

/// Writes one row at a time, while `goes_on` says so of their number. The rate is the inverse of the mean time from a
/// request to its line in the file. Also returns the longest such time.
pub async fn round_trips(
    setup: &Setup,
    server: &Server,
    mut goes_on: impl FnMut(usize) -> Result<bool>,
) -> Result<(Sample, Duration)> {
    let length = || std::fs::metadata(setup.path(EVENTS_FILE)).map(|file| file.len());
    let mut client = Client::connect(server).await?;
    let meter = Meter::start_on(&server.process)?;
    let (mut count, mut longest) = (0, Duration::ZERO);
    while goes_on(count)? {
        let (before, started) = (length()?, Instant::now());
        client.send(INSERT.query, &order(1)).await?;
        while length()? == before {
            ensure!(started.elapsed() < Duration::from_mins(2), "an event did not arrive");
            std::thread::sleep(Duration::from_micros(100));
        }
        count += 1;
        longest = longest.max(started.elapsed());
    }
    Ok((meter.sample_of(&server.process, count)?, longest))
}
