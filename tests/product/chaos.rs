//! Three instances under constant writes, while they, the database and the broker are killed and frozen.
//!
//! `AFTERWORD_TEST_KILLS` makes the run longer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::conformance::delivery::{assert_ordered, first_deliveries, ids};
use crate::support::{COUNTERS, Cluster, EMIT_ALL, Engine, Instance, Nats, Project, eventually, try_mutation};

const NAMES: [&str; 3] = ["a", "b", "c"];
const WRITERS: usize = 4;
const KEYS: usize = 50;
const WRITES_BETWEEN_FAULTS: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
enum Fault {
    Kill,
    Freeze,
    Database,
    Broker,
}

#[derive(Default)]
struct Load {
    urls: Mutex<Vec<String>>,
    /// The next number to write. Each write stores a unique one.
    numbers: AtomicUsize,
    acknowledged: Mutex<Vec<usize>>,
    is_over: AtomicBool,
}

impl Load {
    async fn write(self: Arc<Self>, seed: u64) {
        // Without a timeout, a frozen instance would block a writer forever.
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(Duration::from_millis(500));
        let (client, mut random) = (client.build().unwrap(), fastrand::Rng::with_seed(seed));
        while !self.is_over.load(Ordering::Relaxed) {
            let (url, n) = (
                random.choice(self.urls.lock().unwrap().clone()).unwrap(),
                self.numbers.fetch_add(1, Ordering::Relaxed),
            );
            if try_mutation(&client, &url, &format!("counters(upsert: {{id: {}, n: {n}}})", random.usize(..KEYS))).await
            {
                self.acknowledged.lock().unwrap().push(n);
            }
        }
    }

    fn target<'a>(&self, instances: impl IntoIterator<Item = &'a Instance>) {
        *self.urls.lock().unwrap() = instances.into_iter().map(|instance| instance.url.clone()).collect();
    }

    async fn await_writes(&self, count: usize) {
        let so_far = || self.acknowledged.lock().unwrap().len();
        let goal = so_far() + count;
        eventually("writes", async || (so_far() >= goal).then_some(())).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_lost_or_reordered_on_postgres() {
    run_on(Cluster::create().await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_lost_or_reordered_on_mysql() {
    run_on(Cluster::mysql("").await).await;
}

async fn run_on(cluster: Cluster) {
    let faults = [Fault::Kill, Fault::Freeze, Fault::Kill, Fault::Database, Fault::Kill, Fault::Broker];
    run(Project::on(&cluster, COUNTERS, EMIT_ALL).await, Some(cluster), &faults).await;
}

/// SQLite has no server to kill, and a process that froze while holding the write lock would block all others.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_lost_or_reordered_on_sqlite() {
    run(Project::new(Engine::Sqlite, COUNTERS, EMIT_ALL).await, None, &[Fault::Kill, Fault::Kill, Fault::Broker]).await;
}

async fn run(project: Project, mut cluster: Option<Cluster>, faults: &[Fault]) {
    let kills = std::env::var("AFTERWORD_TEST_KILLS").map_or(4, |kills| kills.parse().unwrap());
    let (mut nats, started) = (Nats::create("").await, Instant::now());
    let mut project =
        project.with("dispatch.lease = '1s'").with(&nats.sink("stream = 'EVENTS'\ntimeout = '2s'")).migrated();
    let mut instances = Vec::new();
    for name in NAMES {
        instances.push(Instance::start(&project, name).await);
    }
    let (load, mut random) = (Arc::new(Load::default()), fastrand::Rng::with_seed(1));
    load.target(&instances);
    let writers = Vec::from_iter((0..WRITERS as u64).map(|seed| tokio::spawn(load.clone().write(seed))));

    let mut counts = BTreeMap::from([(Fault::Kill, 0)]);
    for &fault in faults.iter().cycle() {
        load.await_writes(WRITES_BETWEEN_FAULTS).await;
        if counts[&Fault::Kill] == kills {
            break;
        }
        *counts.entry(fault).or_default() += 1;
        let victim = random.usize(..NAMES.len());
        match fault {
            Fault::Kill => {
                // Another process may get the victim's port, so stop sending requests there.
                load.target(instances.iter().enumerate().filter(|(at, _)| *at != victim).map(|(_, instance)| instance));
                instances[victim].process.assert_running();
                instances[victim].process.kill();
                // The replacement starts on the same machine or on a new one.
                let machine = if random.bool() { NAMES[victim].into() } else { format!("machine {}", counts[&fault]) };
                instances[victim] = Instance::start(&project, &machine).await;
                load.target(&instances);
            }
            Fault::Freeze => {
                instances[victim].process.signal("STOP");
                let own = format!("__afterword_leases WHERE instance LIKE '%:{}'", instances[victim].process.id());
                project.db.await_count(&own, 0).await;
                load.await_writes(WRITES_BETWEEN_FAULTS / 10).await;
                instances[victim].process.signal("CONT");
            }
            Fault::Database => {
                let cluster = cluster.as_mut().unwrap();
                cluster.server.crash();
                cluster.start().await;
                project.db = cluster.connect().await;
            }
            Fault::Broker => {
                nats.server.crash();
                load.await_writes(WRITES_BETWEEN_FAULTS).await;
                nats.start().await;
            }
        }
    }
    load.is_over.store(true, Ordering::Relaxed);
    futures_util::future::try_join_all(writers).await.unwrap();
    project.db.await_count("__outbox WHERE dispatched_at IS NULL", 0).await;

    let acknowledged = load.acknowledged.lock().unwrap().clone();
    println!("{counts:?} in {:.0?}; {} writes acknowledged", started.elapsed(), acknowledged.len());
    for (sink, arrivals) in [("webhook", project.receiver.take_accepted()), ("NATS", nats.events("EVENTS").await)] {
        let count = arrivals.len();
        let events = first_deliveries(arrivals);
        println!("{sink}: {} events, {} repeats", events.len(), count - events.len());
        assert_no_loss_or_reordering(&project, &events, &acknowledged).await;
    }
}

async fn assert_no_loss_or_reordering(project: &Project, events: &[Value], acknowledged: &[usize]) {
    assert_ordered(events);
    let stored = project.db.rows("SELECT id FROM __outbox").await;
    let (stored, arrived) =
        (BTreeSet::from_iter(stored.iter().map(|id| id.parse().unwrap())), BTreeSet::from_iter(ids(events)));
    assert!(stored == arrived, "lost or invented: {:?}", stored.symmetric_difference(&arrived));

    let number = |event: &Value, column: &str| event["data"][column].as_u64().unwrap() as usize;
    let numbers = BTreeSet::from_iter(events.iter().map(|event| number(event, "n")));
    assert!(acknowledged.iter().all(|n| numbers.contains(n)), "an acknowledged write has no event");
    let mut copy = BTreeMap::new();
    copy.extend(events.iter().map(|event| (number(event, "id"), number(event, "n"))));
    let copy = Vec::from_iter(copy.iter().map(|(id, n)| format!("{id}|{n}")));
    assert_eq!(copy, project.db.rows("SELECT id, n FROM counters ORDER BY id").await);
}
