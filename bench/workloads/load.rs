//! A closed-loop load generator: many connections, each sending its next request as soon as the last is answered.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;

use crate::harness::{CONNECTIONS, Client, Meter, Sample, Server, Setup, Sql, output_of, peers};

pub const RUN_TIME: Duration = Duration::from_secs(5);
/// Long enough to open the connections to the database.
pub const WARM_UP: Duration = Duration::from_millis(500);
/// Long enough for Node.js to compile its hot paths.
const PEER_WARM_UP: Duration = Duration::from_secs(25);

pub struct Request {
    pub query: &'static str,
    pub variables: fn() -> String,
    /// Text that every response must contain.
    pub expected: &'static str,
}

impl Request {
    async fn repeat(&self, clients: &mut [Client], time: Duration) -> Result<usize> {
        let send = async |client: &mut Client| {
            let answer = client.send(self.query, &(self.variables)()).await?;
            ensure!(answer.contains(self.expected), "{answer}");
            Ok(())
        };
        repeat(clients, time, send).await
    }
}

/// Runs `work` in a loop on every connection for `time`. Returns the total number of calls.
pub async fn repeat<C>(clients: &mut [C], time: Duration, work: impl AsyncFn(&mut C) -> Result<()>) -> Result<usize> {
    let until = Instant::now() + time;
    let run_connection = async |connection: &mut C| {
        let mut count = 0;
        while Instant::now() < until {
            work(connection).await?;
            count += 1;
        }
        anyhow::Ok(count)
    };
    Ok(try_join_all(clients.iter_mut().map(run_connection)).await?.iter().sum())
}

/// Returns the sample, whose time includes `finish`, and the number of requests including the warm-up.
pub async fn over_http(
    server: &Server,
    request: &Request,
    finish: impl Future<Output = Result<()>>,
) -> Result<(Sample, usize)> {
    let mut clients = connect(server).await?;
    let warm_up_count = request.repeat(&mut clients, WARM_UP).await?;
    let meter = Meter::start_on(&server.process)?;
    let count = request.repeat(&mut clients, RUN_TIME).await?;
    finish.await?;
    Ok((meter.sample_of(&server.process, count)?, warm_up_count + count))
}

pub async fn warm_postgraphile(setup: &Setup, request: &Request) -> Result<Server> {
    let server = peers::postgraphile(setup)?;
    request.repeat(&mut connect(&server).await?, PEER_WARM_UP).await.map(|_| server)
}

pub async fn connect(server: &Server) -> Result<Vec<Client>> {
    try_join_all((0..CONNECTIONS).map(|_| Client::connect(server))).await
}

/// Runs the load over plain SQL connections. SQLite runs in the caller's thread, so it gets only one.
pub async fn plain_client(setup: &Setup, work: impl AsyncFn(&mut Sql) -> Result<()>) -> Result<(Sample, usize)> {
    let connect = |_| Sql::connect(&setup.url);
    let mut connections = try_join_all((0..setup.engine.pick(CONNECTIONS, CONNECTIONS, 1)).map(connect)).await?;
    let meter = Meter::start()?;
    let count = repeat(&mut connections, RUN_TIME, work).await?;
    Ok((meter.sample(count)?, count))
}

/// Runs `pgbench`, and uses the rate that it reports, which excludes the time to connect.
pub fn pgbench(setup: &Setup, script: &str) -> Result<(Sample, usize)> {
    let path = setup.path("script.sql");
    let seconds = RUN_TIME.as_secs();
    std::fs::write(&path, script)?;
    let options = format!("--no-vacuum --protocol=prepared --jobs=2 --client={CONNECTIONS} --time={seconds} --file");
    let meter = Meter::start()?;
    let report = output_of(Command::new("pgbench").args(options.split(' ')).arg(path).arg(&setup.url))?;
    let after = |words| report.split_once(words).and_then(|(_, rest)| rest.split_whitespace().next());
    let count = after("actually processed: ").context("pgbench gave no count")?.parse()?;
    let per_second = after("tps = ").context("pgbench gave no rate")?.parse()?;
    Ok((Sample { per_second, ..meter.sample(count)? }, count))
}
