//! What can come between Afterword and PostgreSQL: a pooler, a freeze, a restart and a failover.

use futures_util::future::join_all;
use serde_json::json;

use crate::conformance::delivery::{assert_complete, counters, ids};
use crate::support::Engine::Postgres;
use crate::support::{
    Answer, App, COUNTERS, Cluster, EMIT_ALL, Instance, Project, assert_contains, client, eventually, pooler,
    try_mutation,
};

async fn await_write(app: &App) {
    let client = client();
    eventually("a write", async || try_mutation(&client, &app.url, "counters(insert: {})").await.then_some(())).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn two_instances_work_behind_pgbouncer_and_either_can_die() {
    let project = Project::new(Postgres, COUNTERS, EMIT_ALL).await;
    let name = project.db.rows("SELECT current_database()").await.remove(0);
    project.db.run(&format!("ALTER DATABASE {name} SET extra_float_digits = 1")).await;
    let (_pooler, url) = pooler(&project.db).await;
    let project = project.with(&format!("database.url = '{url}'\ndispatch.lease = '2s'")).migrated();
    let mut instances = [Instance::start(&project, "a").await, Instance::start(&project, "b").await];
    let client = client();
    for (victim, name) in ["a", "b"].into_iter().enumerate() {
        project.await_instances(2).await;
        let fields = Vec::from_iter((0..200).map(|n| format!("counters(upsert: {{id: {}, n: {n}}})", n % 40)));
        let writes = fields.iter().enumerate().map(|(n, fields)| try_mutation(&client, &instances[n % 2].url, fields));
        assert_eq!(join_all(writes).await, [true; 200]);
        project.db.add_events(1000, "n % 40", 0).await;
        assert!(!instances[victim].process.log().contains("WARN"), "{}", instances[victim].process.log());
        instances[victim].process.kill();
        project.db.await_count("__outbox WHERE dispatched_at IS NULL", 0).await;
        instances[victim] = Instance::start(&project, name).await;
    }
    assert_complete(project.receiver.take_accepted(), 2400);
}

#[tokio::test]
async fn a_server_that_rounds_floats_is_refused_behind_a_pooler() {
    let project = Project::new(Postgres, COUNTERS, EMIT_ALL).await.migrated();
    let (_pooler, url) = pooler(&project.db).await;
    assert_contains(&project.with(&format!("database.url = '{url}'")).fail(&["check"]), &["extra_float_digits = 1"]);
}

/// Not tested on SQLite, where a process that froze while holding the write lock would block all others.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_frozen_instance_strands_nothing_and_records_nothing_when_it_wakes() {
    let mut app = counters(Postgres, "dispatch = { lease = '1s', max-attempts = 1 }").await;
    app.configure("sinks.hook.headers.Sender = 'b'");
    let mut other = Instance::start(&app, "b").await;
    app.await_instances(2).await;
    app.receiver.answer(|request| if request.header("sender") == "b" { Answer::Hang } else { Answer::Status(200) });
    app.db.add_events(200, "n % 50", 0).await;
    app.receiver.await_requests(1, |request| request.header("sender") == "b").await;
    other.process.signal("STOP");
    app.await_delivery().await;

    // On waking it gets rejections. Recording them would turn delivered events into dead letters.
    app.receiver.refuse(400, |request| ids(&request.events)[0] <= 200);
    other.process.signal("CONT");
    other.process.await_log("the lease lapsed").await;
    app.await_instances(2).await;
    app.db.add_events(200, "n % 50", 0).await;
    app.await_delivery().await;
    assert_complete(app.receiver.take_accepted(), 400);
    assert_eq!((app.db.count("__outbox WHERE dead").await, app.db.count("__afterword_deliveries").await), (0, 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_restart_of_the_database_is_waited_out() {
    let mut cluster = Cluster::create().await;
    let mut app = Project::on(&cluster, COUNTERS, EMIT_ALL).await.serve().await;
    app.receiver.answer(|_| Answer::Hang);
    app.db.add_events(100, "n % 10", 0).await;
    app.receiver.await_requests(10, |_| true).await;
    cluster.server.crash();
    app.receiver.accept_all();
    app.mutate("counters(insert: {})").await.error("UNAVAILABLE");
    assert_eq!([app.get("/healthz").await.status, app.get("/readyz").await.status], [200, 503]);
    assert_contains(&app.get("/metrics").await.text, &["afterword_database_up 0"]);

    cluster.start().await;
    app.db = cluster.connect().await;
    app.await_delivery().await;
    assert_complete(app.receiver.take_accepted(), 100);
    await_write(&app).await;
    assert_eq!((app.changes().await.len(), app.get("/readyz").await.status), (1, 200));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn of_the_listed_hosts_the_writable_one_is_used() {
    let mut primary = Cluster::create().await;
    let project = Project::on(&primary, COUNTERS, EMIT_ALL).await.migrated();
    let standby = primary.standby().await;
    let hosts = format!(
        "database.url = 'postgres://postgres@{},{}/postgres'",
        standby.server.address(),
        primary.server.address()
    );
    let mut app = project.with(&hosts).serve().await;
    app.receiver.refuse(503, |_| true);
    app.write_one("counters(insert: {n: 1})").await;
    app.db = standby.connect().await;
    app.db.await_count("__afterword_deliveries", 1).await;

    primary.server.crash();
    app.db.run("SELECT pg_promote()").await;
    app.receiver.accept_all();
    await_write(&app).await;
    let payloads = app.payloads().await;
    assert_eq!([&payloads[0]["n"], &payloads[1]["n"]], [&json!(1), &json!(null)]);
    assert_eq!(payloads.as_array().unwrap().len(), 2);
}
