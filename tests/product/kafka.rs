//! The Kafka sink under faults, against librdkafka's mock cluster. `sinks::conformance` uses a real broker.

use std::time::Duration;

use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::message::OwnedMessage;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr as Error};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::Value;

use crate::conformance::delivery::{assert_complete, assert_ordered, counters, ids};
use crate::support::Engine::Sqlite;
use crate::support::{App, PATIENCE, eventually};

const TOPIC: &str = "afterword.main.counters";
pub const PARTITIONS: i32 = 3;

async fn serve(brokers: &str, more: &str) -> App {
    counters(Sqlite, &format!("sinks.hook = {{}}\n[sinks.bus]\ntype = 'kafka'\nbrokers = '{brokers}'\n{more}")).await
}

/// Returns the topic's records, in order within each partition.
pub async fn records(brokers: &str, topic: &str) -> Vec<OwnedMessage> {
    let settings = [
        ("bootstrap.servers", brokers),
        ("group.id", "tests"),
        ("enable.auto.commit", "false"),
        ("fetch.wait.max.ms", "10"),
    ];
    let consumer: StreamConsumer =
        ClientConfig::from_iter(settings.map(|(name, value)| (name.into(), value.into()))).create().unwrap();
    let (mut partitions, mut count) = (TopicPartitionList::new(), 0);
    for partition in 0..PARTITIONS {
        partitions.add_partition_offset(topic, partition, Offset::Offset(0)).unwrap();
        count += consumer.fetch_watermarks(topic, partition, PATIENCE).unwrap().1;
    }
    consumer.assign(&partitions).unwrap();
    let mut records = Vec::new();
    for _ in 0..count {
        records.push(tokio::time::timeout(PATIENCE, consumer.recv()).await.unwrap().unwrap().detach());
    }
    records
}

fn events(records: &[OwnedMessage]) -> Vec<Value> {
    records.iter().map(|record| serde_json::from_slice(record.payload().unwrap()).unwrap()).collect()
}

fn mock_cluster() -> MockCluster<'static, DefaultProducerContext> {
    let cluster = MockCluster::new(3).unwrap();
    cluster.create_topic(TOPIC, PARTITIONS, 3).unwrap();
    cluster
}

async fn await_failure(app: &App) {
    let failures = async || app.db.count("__afterword_deliveries WHERE failures > 0").await;
    eventually("a failure", async || (failures().await > 0).then_some(())).await;
}

/// The hashes are those that Apache Kafka's own test of `murmur2` expects.
#[tokio::test]
async fn keys_are_partitioned_as_java_clients_do() {
    let hashes = [
        ("21", -973_932_308),
        ("foobar", -790_332_482),
        ("a-little-bit-long-string", -985_981_536),
        ("a-little-bit-longer-string", -1_486_304_829),
        ("lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8", -58_897_971),
        ("abc", 479_470_107),
    ];
    let cluster = mock_cluster();
    cluster.create_topic("all-counters", PARTITIONS, 1).unwrap();
    let app = serve(&cluster.bootstrap_servers(), "topic = 'all-{table}'\nproperties.compression.type = 'zstd'").await;
    for (key, _) in hashes {
        app.db.add_events(1, &format!("'\"{key}\"'"), 0).await;
    }
    app.await_delivery().await;
    let records = records(&cluster.bootstrap_servers(), "all-counters").await;
    for (key, hash) in hashes {
        let record = records.iter().find(|record| record.key() == Some(key.as_bytes())).unwrap();
        assert_eq!(record.partition(), (hash & i32::MAX) % PARTITIONS, "{key}");
    }
}

#[tokio::test]
async fn transient_faults_of_a_cluster_cost_no_attempt_and_no_order() {
    let cluster = mock_cluster();
    let app = serve(&cluster.bootstrap_servers(), "max-attempts = 1\ntimeout = '2s'").await;
    let faults = [
        Error::RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION,
        Error::RD_KAFKA_RESP_ERR__TRANSPORT,
        Error::RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS,
        Error::RD_KAFKA_RESP_ERR_REQUEST_TIMED_OUT,
        // These errors are fatal to an idempotent producer, which must then be recreated.
        Error::RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED,
        Error::RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER,
    ];
    for fault in faults {
        cluster.request_errors(RDKafkaApiKey::Produce, &[fault; 2]);
        app.db.add_events(50, "n % 10", 0).await;
        app.await_delivery().await;
    }
    (1..=3).for_each(|broker| cluster.broker_down(broker).unwrap());
    app.db.add_events(50, "n % 10", 0).await;
    await_failure(&app).await;
    (0..PARTITIONS).for_each(|partition| cluster.partition_leader(TOPIC, partition, Some(2)).unwrap());
    (1..=3).for_each(|broker| cluster.broker_up(broker).unwrap());
    app.await_delivery().await;
    assert_complete(events(&records(&cluster.bootstrap_servers(), TOPIC).await), 350);
}

/// The mock cluster checks no sequence numbers, like a broker that has forgotten the producer.
#[tokio::test]
async fn a_record_that_timed_out_is_sent_again_though_the_next_one_was_taken() {
    let cluster = mock_cluster();
    let app = serve(&cluster.bootstrap_servers(), "max-attempts = 1\nproperties.batch.num.messages = '1'").await;
    app.db.add_events(30, "n", 0).await;
    app.await_delivery().await;
    // With this latency, several requests for one partition are in flight at once.
    (1..=3).for_each(|broker| cluster.broker_round_trip_time(broker, Duration::from_millis(200)).unwrap());
    cluster.request_errors(RDKafkaApiKey::Produce, &[Error::RD_KAFKA_RESP_ERR_REQUEST_TIMED_OUT]);
    app.db.add_events(30, "n", 0).await;
    app.await_delivery().await;
    assert_complete(events(&records(&cluster.bootstrap_servers(), TOPIC).await), 60);
}

#[tokio::test]
async fn a_record_that_a_broker_refuses_is_dead_and_its_key_goes_on() {
    let cluster = mock_cluster();
    let app = serve(&cluster.bootstrap_servers(), "max-attempts = 2").await;
    // Each attempt sends the record twice, the second time in a batch of its own.
    for (fault, times) in
        [(Error::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE, 2), (Error::RD_KAFKA_RESP_ERR_INVALID_RECORD, 4)]
    {
        cluster.request_errors(RDKafkaApiKey::Produce, &vec![fault; times]);
        app.db.add_events(3, "1", 0).await;
        app.await_delivery().await;
    }
    assert_eq!(app.db.rows("SELECT id, attempts FROM __outbox WHERE dead ORDER BY id").await, ["1|1", "4|2"]);
    let events = events(&records(&cluster.bootstrap_servers(), TOPIC).await);
    assert_ordered(&events);
    assert_eq!(ids(&events), [2, 3, 5, 6]);
}

#[tokio::test]
async fn a_missing_topic_holds_up_only_its_own_events() {
    let cluster = mock_cluster();
    cluster.topic_error("afterword.main.other", Error::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART).unwrap();
    let app = serve(&cluster.bootstrap_servers(), "max-attempts = 1").await;
    app.db.run("INSERT INTO __outbox (aggregate, op, payload) VALUES ('main.other', 'insert', '{}')").await;
    app.db.add_events(50, "n % 10", 0).await;
    await_failure(&app).await;
    app.db.await_count("__outbox WHERE dispatched_at IS NOT NULL", 50).await;
    assert_eq!(
        app.db.count("__afterword_deliveries WHERE attempts = 0 AND error LIKE '%afterword.main.other%'").await,
        1
    );
}
