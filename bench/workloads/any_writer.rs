//! What change sets from the log cost: recording them, holding them, undoing them and finding them.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::latency::by_log;
use super::log::{BACKLOGS, insert, restart};
use crate::harness::{Client, Engine, FILE_SINK, Meter, NO_SNAPSHOT, Receiver, Sample, Server, Setup};
use crate::report::{self, Baseline, ROUNDS, compare};

const PLAIN: &str = "";
const DEFERRABLE: &str = "deferrable: enabled; undo-window: 1d";
const MILLION: usize = 1_000_000;

fn rules(more: &str) -> String {
    format!(":root {{ outbox-table: __outbox }} orders {{ capture: log; emit-events: insert, update; {more} }}")
}

async fn create(database: &str) -> Result<Setup> {
    Setup::new(Engine::Postgres, database, &Setup::table(Engine::Postgres, "orders"), &rules(DEFERRABLE)).await
}

/// Sets the rules, and starts the capture again after the script `fill`.
async fn start(setup: &Setup, more_rules: &str, fill: &str) -> Result<()> {
    std::fs::write(setup.path("afterword.rules"), rules(more_rules))?;
    setup.sql.run("TRUNCATE __afterword_log_sets, __afterword_bitmaps, __afterword_holds, __afterword_marks").await?;
    setup.reset(fill).await?;
    restart(setup, NO_SNAPSHOT).await
}

pub async fn journal() -> Result<()> {
    let setup = &create("journal").await?;
    let drain = async |rules: &str, settings: &str, (rows, size)| {
        start(setup, rules, "").await?;
        insert(setup, rows, size).await?;
        setup.capture_to_the_file(&format!("{NO_SNAPSHOT}\n{settings}"), rows)
    };
    for (workload, rows, size) in BACKLOGS {
        for (name, rules, settings) in [("deferrable", DEFERRABLE, ""), ("retain", PLAIN, "log.retain = '1d'")] {
            compare(&format!("{workload}, with `{name}`"), async || {
                let baseline = Baseline::new("Without", drain(PLAIN, "", (rows, size)).await?, 0.5);
                Ok((vec![baseline], drain(rules, settings, (rows, size)).await?))
            })
            .await?;
        }
    }

    // Random values compress no better than real ones.
    start(setup, DEFERRABLE, "").await?;
    let rows = format!(
        "INSERT INTO orders (customer_id, status, total, created_at)
         SELECT n, md5(n::text), random() * 1000, now() - random() * interval '1 year'
         FROM generate_series(1, {MILLION}) AS n"
    );
    setup.sql.run(&rows).await?;
    let server = setup.serve(&format!("{NO_SNAPSHOT}\n{FILE_SINK}"))?;
    setup.await_count("__afterword_log_sets", 1).await?;
    drop(server);
    let megabytes = async |query| anyhow::Ok(setup.sql.text(query).await?.parse::<f64>()? / 1e6);
    let images = megabytes("SELECT sum(octet_length(row_to_json(orders)::text)) FROM orders").await?;
    let stored = megabytes(
        "SELECT pg_total_relation_size('__afterword_journal') + pg_total_relation_size('__afterword_bitmaps')",
    )
    .await?;
    report::note(format!(
        "A million inserts with {images:.0} MB of images as JSON took {stored:.0} MB in the journal and its index, \
         with their events: {:.2} times as much.",
        stored / images
    ));
    setup.drop_slots().await
}

pub async fn undo() -> Result<()> {
    let setup = &create("undo").await?;
    compare("Undoing an update of a million rows", async || {
        let (_, smaller) = update_and_undo(setup, MILLION / 10).await?;
        let (statement, own) = update_and_undo(setup, MILLION).await?;
        Ok((vec![Baseline::new("The statement", statement, 0.2), Baseline::new("100,000 rows", smaller, 0.67)], own))
    })
    .await?;
    setup.drop_slots().await
}

/// Times the statement while Afterword is stopped, and the undo once the capture has recorded the set.
async fn update_and_undo(setup: &Setup, rows: usize) -> Result<(Sample, Sample)> {
    start(setup, DEFERRABLE, &format!("{}; ANALYZE orders", setup.orders(rows))).await?;
    let meter = Meter::start()?;
    setup.sql.run("UPDATE orders SET status = 'cancelled'").await?;
    let statement = meter.sample(rows)?;

    let server = setup.serve(&format!("{NO_SNAPSHOT}\nlimits.request-time = '5m'\n{FILE_SINK}"))?;
    setup.await_lines(rows)?;
    setup.await_count("__afterword_log_sets", 1).await?;
    setup.settle().await?;
    let id = setup.sql.text("SELECT id FROM __afterword_log_sets").await?;
    let mut client = Client::connect(&server).await?;
    let meter = Meter::start_on(&server.process)?;
    client.send(&format!("mutation {{ undo(changeSetId: {id}) {{ undoneRows }} }}"), "{}").await?;
    let sample = meter.sample_of(&server.process, rows)?;
    ensure!(setup.sql.count("orders WHERE status = 'placed'").await? == rows, "rows were not restored");
    setup.await_lines(2 * rows)?;
    // The peak memory includes sending the compensations.
    let peak = meter.sample_of(&server.process, rows)?.process.context("no process")?.peak_mebibytes;
    let process = sample.process.map(|mut usage| {
        usage.peak_mebibytes = peak;
        usage
    });
    Ok((statement, Sample { process, ..sample }))
}

pub async fn hold_over() -> Result<()> {
    let setup = &create("hold").await?;
    let receiver = &Receiver::answering_after(Duration::ZERO)?;
    let mut routes = [PLAIN.to_owned(), format!("{DEFERRABLE}; hold-over: 500")].map(|rules| (rules, Vec::new()));
    for _ in 0..ROUNDS {
        for (rules, tails) in &mut routes {
            start(setup, rules, "").await?;
            let _server = setup.serve(&format!("{NO_SNAPSHOT}\n{}", receiver.sink("hook", "")))?;
            let [_, tail] = by_log(setup, receiver, 1).await?;
            tails.push(tail.as_secs_f64() * 1e3);
        }
    }
    let [plain, limited] = routes.map(|(_, mut tails)| {
        tails.sort_by(f64::total_cmp);
        format!("{:.1} ms ({:.1}–{:.1})", tails[ROUNDS / 2], tails[0], tails[ROUNDS - 1])
    });
    report::note(format!(
        "The 99th percentile from commit to webhook is {limited} with `deferrable` and `hold-over`, \
         and {plain} without."
    ));
    setup.drop_slots().await
}

pub async fn find() -> Result<()> {
    const SELECTORS: [(&str, &str); 2] = [("key", r#"table: \"orders\", key: \"250\""#), ("size", "minRows: 100")];
    let setup = &create("find").await?;
    start(setup, DEFERRABLE, "").await?;
    let server = setup.serve(NO_SNAPSHOT)?;
    insert(setup, 200, 200).await?;
    let mut samples = [Vec::new(), Vec::new()];
    for (added, total) in [(999, 1000), (MILLION - 1000, MILLION)] {
        insert(setup, added, 1).await?;
        setup.await_count("__afterword_log_sets", total).await?;
        setup.sql.run("ANALYZE __afterword_log_sets, __afterword_bitmaps").await?;
        for _ in 0..ROUNDS {
            for ((_, selector), samples) in SELECTORS.iter().zip(&mut samples) {
                samples.push(search(&server, selector).await?);
            }
        }
    }
    for ((name, _), samples) in SELECTORS.into_iter().zip(samples) {
        let rounds = RefCell::new(samples.iter().zip(&samples[ROUNDS..]));
        compare(&format!("Finding a set by {name}, among a million"), async || {
            let (few, many) = rounds.borrow_mut().next().context("no round is left")?;
            Ok((vec![Baseline::new("Among a thousand", *few, 0.5)], *many))
        })
        .await?;
    }
    drop(server);
    setup.drop_slots().await
}

async fn search(server: &Server, selector: &str) -> Result<Sample> {
    const SEARCHES: usize = 500;
    let mut client = Client::connect(server).await?;
    let query = format!("{{ changeSets({selector}) {{ total data {{ id summary }} }} }}");
    let meter = Meter::start_on(&server.process)?;
    for _ in 0..SEARCHES {
        ensure!(client.send(&query, "{}").await?.contains(r#""total":1,"#), "the set was not found");
    }
    meter.sample_of(&server.process, SEARCHES)
}
