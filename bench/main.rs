//! Benchmarks Afterword against baselines: the databases' own tools, and peer products. Start it with `bench/run`.

mod chart;
mod harness;
mod report;
mod workloads;

use anyhow::{Result, ensure};

use harness::{Engine, Setup};
use workloads::{
    aged, any_writer, batch, binlog, brokers, change_sets, console, delivery, drain, erasure, growth, latency, log,
    outage, queues, reads, search, sinks, snapshot, writes,
};

const WORKLOADS: &str = "writes batch reads drain webhook nats kafka rabbitmq redis meilisearch opensearch log snapshot latency \
    growth aged sets faults outage wide instances sinks large console idle journal undo hold find erase";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    if arguments == ["chart"] {
        return chart::draw();
    }
    let workloads = Vec::from_iter(WORKLOADS.split(' '));
    let engines = Engine::ALL.map(Engine::name);
    let is_known = |name: &String| workloads.contains(&&**name) || engines.contains(&&**name);
    ensure!(arguments.iter().all(is_known), "name some of {workloads:?} and of {engines:?}, or none");
    // If no argument names a workload, all workloads run. The same goes for the engines.
    let is_wanted = |name: &str, among: &[&str]| {
        arguments.iter().any(|it| it == name) || !arguments.iter().any(|it| among.contains(&&**it))
    };
    for engine in Engine::ALL.into_iter().filter(|engine| is_wanted(engine.name(), &engines)) {
        let setup = Setup::emitting(engine, "events").await?;
        report::begin(&setup.sql.version().await?)?;
        for workload in workloads.iter().filter(|workload| is_wanted(workload, &workloads)) {
            measure(workload, &setup).await?;
        }
        report::end();
    }
    Ok(())
}

async fn measure(workload: &str, setup: &Setup) -> Result<()> {
    match (workload, setup.engine) {
        ("writes", _) => writes::measure(setup).await,
        ("batch", _) => batch::measure(setup).await,
        ("reads", _) => reads::measure(setup).await,
        ("drain", _) => drain::to_a_file(setup).await,
        ("webhook", _) => drain::to_a_webhook(setup).await,
        ("nats", _) => brokers::nats(setup).await,
        ("kafka", _) => brokers::kafka(setup).await,
        ("rabbitmq", _) => queues::rabbitmq(setup).await,
        ("redis", _) => queues::redis(setup).await,
        ("latency", _) => latency::measure(setup).await,
        ("growth", _) => growth::measure(setup).await,
        ("log", Engine::Mariadb) => binlog::measure().await,
        ("large", Engine::Mariadb) => binlog::measure_large().await,
        ("log", Engine::Postgres) => log::measure().await,
        ("large", Engine::Postgres) => log::measure_large().await,
        ("snapshot", Engine::Postgres | Engine::Mariadb) => snapshot::measure(setup.engine).await,
        ("outage", Engine::Postgres) => outage::disk().await,
        ("wide", Engine::Postgres) => outage::wide_rows().await,
        ("aged", Engine::Postgres) => aged::measure(setup).await,
        ("sets", Engine::Postgres) => change_sets::measure().await,
        ("faults", Engine::Postgres) => delivery::faults(setup).await,
        ("instances", Engine::Postgres) => delivery::instances(setup).await,
        ("sinks", Engine::Postgres) => sinks::measure().await,
        ("console", Engine::Postgres) => console::measure().await,
        ("journal", Engine::Postgres) => any_writer::journal().await,
        ("undo", Engine::Postgres) => any_writer::undo().await,
        ("hold", Engine::Postgres) => any_writer::hold_over().await,
        ("find", Engine::Postgres) => any_writer::find().await,
        ("erase", Engine::Postgres) => erasure::measure().await,
        ("meilisearch", Engine::Postgres) => search::measure("meilisearch").await,
        ("opensearch", Engine::Postgres) => search::measure("opensearch").await,
        ("idle", Engine::Postgres) => aged::idle(setup).await,
        _ => Ok(()),
    }
}
