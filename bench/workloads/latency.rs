//! Latency from a commit to its event's arrival at a webhook, under a steady load.

use std::fmt::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;

use super::log::{insert, start_empty};
use super::writes::{INSERT, order};
use crate::harness::{Client, Engine, NO_SNAPSHOT, Receiver, Setup, Sql, peers};
use crate::report::{self, ROUNDS};

const PER_SECOND: u32 = 500;
const WRITES: u32 = 5 * PER_SECOND;
const WRITERS: u32 = 8;
/// Debezium's warm-up, in rows. The JVM optimizes a method only after it has run some thousands of times.
const PEER_WARM_UP: usize = 20_000;

/// The median and the 99th percentile.
type Delays = [Duration; 2];

pub async fn measure(setup: &Setup) -> Result<()> {
    let receiver = &Receiver::answering_after(Duration::ZERO)?;
    let logging = match setup.engine {
        Engine::Sqlite => None,
        engine => Some(Setup::logging(engine, "latency").await?),
    };
    let mut routes = ["Afterword, by API", "Afterword, by log", "Debezium"].map(|name| (name, Vec::new()));
    for _ in 0..ROUNDS {
        routes[0].1.push(by_api(setup, receiver).await?);
        let Some(setup) = &logging else { continue };
        start_empty(setup).await?;
        let server = setup.serve(&format!("{NO_SNAPSHOT}\n{}", receiver.sink("hook", "")))?;
        routes[1].1.push(by_log(setup, receiver, 1).await?);
        drop(server);
        setup.drop_slots().await?;
        if setup.engine == Engine::Postgres {
            let debezium = peers::debezium(setup, &receiver.url())?;
            routes[2].1.push(by_log(setup, receiver, PEER_WARM_UP).await?);
            drop(debezium);
            setup.drop_slots().await?;
        }
    }
    let mut table = "| Commit to receiver | Median, ms | p99, ms (range) |\n|---|---|---|".to_owned();
    for (name, rounds) in routes.iter_mut().filter(|(_, rounds)| !rounds.is_empty()) {
        rounds.sort_by_key(|[_, tail]| *tail);
        let [lowest, middle, highest] =
            [0, ROUNDS / 2, ROUNDS - 1].map(|at| rounds[at].map(|it| it.as_secs_f64() * 1e3));
        write!(table, "\n| {name} | {:.1} | {:.1} ({:.1}–{:.1}) |", middle[0], middle[1], lowest[1], highest[1])?;
    }
    report::note(table);
    Ok(())
}

async fn by_api(setup: &Setup, receiver: &Receiver) -> Result<Delays> {
    setup.reset("").await?;
    let server = setup.serve(&receiver.sink("hook", ""))?;
    let writers = try_join_all((0..WRITERS).map(|_| Client::connect(&server))).await?;
    delays(writers, receiver, async |client, customer| client.send(INSERT.query, &order(customer)).await.map(drop))
        .await
}

pub async fn by_log(setup: &Setup, receiver: &Receiver, warm_up: usize) -> Result<Delays> {
    insert(setup, warm_up, 1).await?;
    receiver.await_events(warm_up).await?;
    let writers = try_join_all((0..WRITERS).map(|_| Sql::connect(&setup.url))).await?;
    delays(writers, receiver, async |sql, customer| {
        sql.run(&format!("INSERT INTO orders (customer_id, status, total) VALUES ({customer}, 'placed', 19.99)")).await
    })
    .await
}

/// Measures from when a writer sees its commit succeed. The first second is a warm-up, and is not counted.
async fn delays<W>(
    mut writers: Vec<W>,
    receiver: &Receiver,
    write: impl AsyncFn(&mut W, u32) -> Result<()>,
) -> Result<Delays> {
    let count = PER_SECOND + WRITES;
    let started = tokio::time::Instant::now();
    let run_writer = async |(first, writer): (u32, &mut W)| {
        let mut commits = Vec::new();
        for customer in (first..count).step_by(WRITERS as usize) {
            tokio::time::sleep_until(started + Duration::from_secs(customer.into()) / PER_SECOND).await;
            write(writer, customer).await?;
            commits.push((customer, Instant::now()));
        }
        anyhow::Ok(commits)
    };
    let mut commits = try_join_all((0..).zip(&mut writers).map(run_writer)).await?.concat();
    let mut arrivals = receiver.await_events(count as usize).await?;
    commits.sort_unstable();
    arrivals.sort_unstable();
    ensure!(arrivals.iter().map(|(customer, _)| *customer).eq(0..count), "some events came twice, and others never");
    let pairs = arrivals.iter().zip(&commits).skip(PER_SECOND as usize);
    let mut delays = Vec::from_iter(pairs.map(|((_, arrived), (_, committed))| arrived.duration_since(*committed)));
    delays.sort_unstable();
    Ok([50, 99].map(|percent| delays[delays.len() * percent / 100]))
}
