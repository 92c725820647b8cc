//! Draining a backlog from the outbox to a file or a webhook.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::harness::{EVENTS_FILE, Engine, FILE_SINK, Meter, Receiver, Sample, Setup, output_of, peers};
use crate::report::{Baseline, compare};

pub const EVENTS: usize = 200_000;
const POSTS: usize = 50_000;
const WARM_UP: usize = 50_000;

/// Queues one graphile-worker job for each outbox row, with the CloudEvent that Afterword would build from it.
const ADD_JOBS: &str = "SELECT count(*) FROM graphile_worker.add_jobs(ARRAY(
      SELECT ('deliver', json_build_object('specversion', '1.0', 'id', id::text, 'source', aggregate,
        'type', 'afterword.public.orders.insert', 'subject', payload ->> 'id', 'time', created_at,
        'datacontenttype', 'application/json', 'data', payload), NULL, NULL, NULL, NULL, NULL, NULL)::graphile_worker.job_spec
      FROM __outbox ORDER BY id))";
const JOBS: &str = "(SELECT FROM graphile_worker._private_jobs ORDER BY id DESC LIMIT 1) AS job";

pub async fn to_a_file(setup: &Setup) -> Result<()> {
    compare("Draining an outbox to a file", async || {
        let mut baselines =
            vec![Baseline::new("Set-based SQL", export_and_mark_dispatched(setup).await?, setup.engine.target(0.6))];
        let own = into_the_file(setup, &setup.events(EVENTS, "n"), EVENTS).await?;
        if setup.engine == Engine::Postgres {
            let sample = graphile_worker(setup, "file", EVENTS, async |count| setup.await_lines(count)).await?;
            setup.check_delivered(EVENTS, "/id")?;
            baselines.push(Baseline::new("graphile-worker", sample, 3.0));
        }
        Ok((baselines, own))
    })
    .await
}

pub async fn to_a_webhook(setup: &Setup) -> Result<()> {
    let receiver = Receiver::answering_after(Duration::ZERO)?;
    let arrival = async |count| {
        let customers = HashSet::<_>::from_iter(receiver.await_events(count).await?.into_iter().map(|it| it.0));
        ensure!(customers.len() == count, "some events came twice, and others never");
        Ok(())
    };
    compare("Draining to a webhook, one signed POST each", async || {
        let baseline = if setup.engine == Engine::Postgres {
            Baseline::new("graphile-worker", graphile_worker(setup, &receiver.url(), POSTS, arrival).await?, 2.0)
        } else {
            Baseline::new("Afterword to a file", into_the_file(setup, &setup.events(POSTS, "n"), POSTS).await?, None)
        };
        setup.backlog(&setup.events(POSTS, "n")).await?;
        Ok((vec![baseline], drain(setup, &receiver.sink("hook", ""), POSTS, arrival(POSTS)).await?))
    })
    .await
}

/// Measures draining to the file sink. `events` is the statement that creates the backlog.
pub async fn into_the_file(setup: &Setup, events: &str, count: usize) -> Result<Sample> {
    setup.backlog(events).await?;
    let sample = drain(setup, FILE_SINK, count, std::future::ready(Ok(()))).await?;
    setup.check_delivered(count, "/id").map(|()| sample)
}

/// Measures from before the process starts until the last event has arrived and is marked dispatched.
pub async fn drain(setup: &Setup, sink: &str, count: usize, done: impl Future<Output = Result<()>>) -> Result<Sample> {
    let meter = Meter::start()?;
    let server = setup.serve(sink)?;
    done.await?;
    setup.await_delivery().await?;
    meter.sample_of(&server.process, count)
}

async fn export_and_mark_dispatched(setup: &Setup) -> Result<Sample> {
    const ROW: &str = "concat_ws(' ', id, aggregate, op, payload, tenant, created_at)";
    setup.backlog(&setup.events(EVENTS, "n")).await?;
    let pending = setup.engine.pick("NOT dead", "dead = 0", "dead = 0");
    let mark =
        format!("UPDATE __outbox SET dispatched_at = current_timestamp WHERE dispatched_at IS NULL AND {pending}");
    let mut file = File::create(setup.path(EVENTS_FILE))?;
    let meter = Meter::start()?;
    match setup.engine {
        Engine::Postgres => {
            let copy = format!("COPY ({mark} RETURNING id, aggregate, op, payload, tenant, created_at) TO STDOUT");
            let arguments = ["--no-psqlrc", "--quiet", "--command", &copy, &setup.url];
            output_of(Command::new("psql").args(arguments).stdout(file.try_clone()?))?;
        }
        Engine::Mariadb => {
            file.write_all(setup.sql.texts(&format!("SELECT {ROW} FROM __outbox")).await?.join("\n").as_bytes())?;
            setup.sql.run(&mark).await?;
        }
        Engine::Sqlite => {
            file.write_all(setup.sql.texts(&format!("{mark} RETURNING {ROW}")).await?.join("\n").as_bytes())?
        }
    }
    file.sync_data()?;
    let sample = meter.sample(EVENTS)?;
    ensure!(std::fs::read_to_string(setup.path(EVENTS_FILE))?.lines().count() == EVENTS, "rows are missing");
    Ok(sample)
}

/// Measures a warmed-up worker, from when it is resumed until the last job has arrived and is complete.
async fn graphile_worker(
    setup: &Setup,
    sink: &str,
    count: usize,
    arrival: impl AsyncFn(usize) -> Result<()>,
) -> Result<Sample> {
    setup.sql.run("DROP SCHEMA IF EXISTS graphile_worker CASCADE").await?;
    let worker = peers::graphile_worker(setup, sink)?;
    let run = async |count| {
        let fill = async {
            setup.reset(&format!("{}; {ADD_JOBS}", setup.events(count, "n"))).await?;
            setup.sql.run("VACUUM ANALYZE graphile_worker._private_jobs").await?;
            setup.settle().await?;
            Meter::start_on(&worker)
        };
        let meter = worker.frozen_during(fill).await?;
        arrival(count).await?;
        setup.await_none(JOBS).await?;
        meter.sample_of(&worker, count)
    };
    run(WARM_UP).await?;
    run(count).await
}
