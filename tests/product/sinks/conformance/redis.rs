//! A Redis stream as a destination, and what is particular to Redis.

use std::collections::HashMap;

use serde_json::Value;

use super::{Contents, Destination, Login, add_event_with_long_name, await_outage, causes_of_death, serve};
use crate::conformance::delivery::{assert_complete, ids};
use crate::support::{App, Redis, Server, assert_contains, eventually, url_with_login};

const STREAM: &str = "afterword.main.counters";

#[tokio::test]
async fn conforms() {
    super::run(&mut Redis::create("proto-max-bulk-len 1mb").await).await;
}

fn events(redis: &Redis, stream: &str) -> Vec<Value> {
    let event = |fields: Vec<String>| {
        let event: Value = serde_json::from_str(&fields[3]).unwrap();
        assert_eq!(fields[..3], ["id", event["id"].as_str().unwrap(), "event"]);
        event
    };
    redis.entries(stream).into_iter().map(event).collect()
}

impl Destination for Redis {
    const TOO_LARGE: Option<&str> = Some("larger than Redis's proto-max-bulk-len");
    const WRONG_PASSWORD: Option<&str> = Some("WRONGPASS");

    fn settings(&self) -> String {
        format!("type = 'redis'\nurl = '{}'", self.url())
    }

    async fn contents(&mut self) -> Contents {
        Contents::Events(events(self, STREAM))
    }

    async fn crash(&mut self) -> Option<&'static str> {
        self.server.crash();
        Some("refused")
    }

    async fn start(&mut self) {
        Redis::start(self).await;
    }

    fn hang(&mut self) {
        self.server.signal("STOP");
    }

    async fn fill(&mut self) -> Option<&'static str> {
        self.run("CONFIG SET maxmemory 1");
        Some("OOM")
    }

    async fn make_room(&mut self) {
        self.run("CONFIG SET maxmemory 0");
    }

    async fn add_undeliverable(&mut self, app: &App) -> Option<&'static str> {
        add_event_with_long_name(app).await;
        Some("stream name is longer than 1024 bytes")
    }

    fn secure_settings(&self, Login { host, password, .. }: &Login) -> String {
        format!("url = '{}'", url_with_login("rediss", password, host, self.tls_port))
    }
}

#[tokio::test]
async fn a_server_that_takes_no_writes_is_an_outage() {
    let (redis, primary) = (Redis::create("save 3600 1").await, Server::new("KILL"));
    // A directory in the place of the snapshot makes saving fail.
    std::fs::create_dir(redis.server.path("dump.rdb")).unwrap();
    let app = serve(&redis.settings()).await;
    let replica = format!("REPLICAOF 127.0.0.1 {}", primary.port);
    let faults = [
        (&*replica, "READONLY", "REPLICAOF NO ONE"),
        ("CONFIG SET min-replicas-to-write 1", "NOREPLICAS", "CONFIG SET min-replicas-to-write 0"),
        ("ACL SETUSER ann -xadd", "NOPERM", "ACL SETUSER ann +xadd"),
        ("BGSAVE", "MISCONF", "CONFIG SET stop-writes-on-bgsave-error no"),
    ];
    for (fault, cause, repair) in faults {
        redis.run(fault);
        let is_saving = || redis.query::<String>("INFO persistence").contains("rdb_bgsave_in_progress:1");
        eventually("the snapshot to fail", async || (!is_saving()).then_some(())).await;
        app.db.add_events(20, "n % 7", 0).await;
        await_outage(&app, cause).await;
        redis.run(repair);
        app.await_delivery().await;
    }
    assert_complete(events(&redis, STREAM), 80);
}

#[tokio::test]
async fn a_refusal_in_a_pipeline_holds_up_the_rest_of_its_key_and_no_other() {
    let redis = Redis::create("").await;
    redis.run("SET update taken");
    let app = serve(&format!("{}\nstream = '{{op}}'", redis.settings())).await;
    let rows = "('insert', 1), ('update', 1), ('delete', 1), ('insert', 2), ('delete', 2)";
    let select = format!("SELECT 'main.counters', column1, json_object('id', column2) FROM (VALUES {rows})");
    app.db.run(&format!("INSERT INTO __outbox (aggregate, op, payload) {select}")).await;
    await_outage(&app, "WRONGTYPE%for the stream update").await;
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 3).await;
    assert_eq!(ids(&events(&redis, "delete")), [5]);
    redis.run("DEL update");
    app.await_delivery().await;
    assert_eq!(["update", "delete"].map(|stream| ids(&events(&redis, stream))), [vec![2], vec![5, 3]]);
}

#[tokio::test]
async fn an_event_over_the_query_buffer_dies_even_if_the_server_hides_its_limits() {
    let redis = Redis::create("client-query-buffer-limit 1mb").await;
    let app = serve(&redis.settings()).await;
    for padding in [900_000, 1_100_000] {
        app.db.add_events(1, "1", padding).await;
    }
    app.await_delivery().await;
    assert_contains(&causes_of_death(&app).await.concat(), &["client-query-buffer-limit of 1048576"]);
    assert_eq!(ids(&events(&redis, STREAM)), [1]);

    redis.run("ACL SETUSER ann -config");
    app.db.add_events(1, "1", 2_000_000).await;
    await_outage(&app, "the connection broke").await;
    // The other key's event shows that the server is up.
    app.db.add_events(1, "2", 0).await;
    app.await_dead(2).await;
    assert_eq!(ids(&events(&redis, STREAM)), [1, 4]);
}

#[tokio::test]
async fn each_tenant_has_a_stream_of_its_own_which_is_trimmed() {
    let redis = Redis::create("stream-node-max-entries 10").await;
    let app = serve(&format!("{}\nstream = '{{tenant}}:{{table}}'\nmax-length = 20", redis.settings())).await;
    for tenant in ["a b", "a_b", "{table}"] {
        app.as_tenant(tenant, "mutation { counters(insert: {}) }").await.data();
    }
    app.db.add_events(100, "n", 0).await;
    app.await_delivery().await;
    let length = |stream: String| (stream.clone(), redis.query::<usize>(&format!("XLEN {stream}")));
    let lengths = HashMap::<_, _>::from_iter(redis.query::<Vec<String>>("KEYS *").into_iter().map(length));
    let expected = [("a__20b", 1), ("a_b", 1), ("__7Btable__7D", 1), ("_", 20)];
    assert_eq!(lengths, HashMap::from(expected.map(|(tenant, length)| (format!("{tenant}:counters"), length))));
}

#[tokio::test]
async fn an_error_that_quotes_the_event_is_cut_short() {
    let redis = Redis::create("rename-command XADD ''").await;
    let app = serve(&redis.settings()).await;
    app.db.add_events(1, "1", 0).await;
    await_outage(&app, "unknown command").await;
    assert_eq!(app.db.count("__afterword_deliveries WHERE error LIKE '%specversion%'").await, 0);
}
