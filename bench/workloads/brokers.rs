//! Draining a backlog from the outbox to NATS and to Kafka.

use std::future::ready;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_nats::jetstream::{self, stream};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream::iter};
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};

use super::drain::{EVENTS, drain, into_the_file};
use crate::harness::{Broker, EVENTS_FILE, Meter, Sample, Setup};
use crate::report::{Baseline, compare};

/// The Kafka workload has fewer events than the others, because Tansu is slow.
const RECORDS: usize = 50_000;
/// The maximum of a sink's `concurrency`.
const IN_FLIGHT: usize = 1024;
pub const CONTENT_TYPE: &str = "application/cloudevents+json";
const STREAM: &str = "events";

pub async fn nats(setup: &Setup) -> Result<()> {
    against_client(("Draining to NATS JetStream", 0.5), setup, EVENTS, ("`async-nats`", publish), async || {
        let (broker, jetstream) = new_stream().await?;
        let sink =
            format!("sinks.bus = {{ type = 'nats', url = 'nats://{}', concurrency = {IN_FLIGHT} }}", broker.address);
        let sample = drain(setup, &sink, EVENTS, ready(Ok(()))).await?;
        check_stream(&jetstream).await.map(|()| sample)
    })
    .await
}

pub async fn kafka(setup: &Setup) -> Result<()> {
    against_client(("Draining to Kafka", 0.5), setup, RECORDS, ("librdkafka", produce), async || {
        let (broker, config) = new_topic().await?;
        let address = &broker.address;
        let sink = format!(
            "sinks.bus = {{ type = 'kafka', brokers = '{address}', topic = '{STREAM}', concurrency = {IN_FLIGHT} }}"
        );
        let sample = drain(setup, &sink, RECORDS, ready(Ok(()))).await?;
        check_topic(&config).map(|()| sample)
    })
    .await
}

/// The baselines are the file sink, and the broker's client sending that file's lines. The slower one has the target.
pub async fn against_client(
    (workload, target): (&str, f64),
    setup: &Setup,
    count: usize,
    (name, client): (&'static str, impl AsyncFn(Vec<Bytes>) -> Result<Sample>),
    afterword: impl AsyncFn() -> Result<Sample>,
) -> Result<()> {
    let events = setup.events(count, "n");
    compare(workload, async || {
        let file = into_the_file(setup, &events, count).await?;
        let lines = Bytes::from(std::fs::read(setup.path(EVENTS_FILE))?);
        let bodies = lines.trim_ascii_end().split(|byte| *byte == b'\n').map(|line| lines.slice_ref(line)).collect();
        let client = client(bodies).await?;
        let target = |is_slower| setup.engine.target(target).filter(|_| is_slower);
        let baselines = vec![
            Baseline::new(name, client, target(client.per_second <= file.per_second)),
            Baseline::new("Afterword to a file", file, target(client.per_second > file.per_second)),
        ];
        setup.backlog(&events).await?;
        Ok((baselines, afterword().await?))
    })
    .await
}

async fn new_stream() -> Result<(Broker, jetstream::Context)> {
    let broker = Broker::nats()?;
    let jetstream = jetstream::new(async_nats::connect(&broker.address).await?);
    let config = stream::Config { name: STREAM.into(), subjects: vec!["afterword.>".into()], ..Default::default() };
    jetstream.create_stream(config).await?;
    Ok((broker, jetstream))
}

async fn check_stream(jetstream: &jetstream::Context) -> Result<()> {
    let stored = jetstream.get_stream(STREAM).await?.cached_info().state.messages;
    ensure!(stored == EVENTS as u64, "the stream has {stored} of {EVENTS} events");
    Ok(())
}

async fn publish(bodies: Vec<Bytes>) -> Result<Sample> {
    let (_broker, jetstream) = new_stream().await?;
    let publish = async |(id, body): (usize, Bytes)| {
        let mut headers = async_nats::HeaderMap::new();
        headers.insert(async_nats::header::NATS_MESSAGE_ID, id.to_string());
        headers.insert("Content-Type", CONTENT_TYPE);
        jetstream.publish_with_headers("afterword.public.orders.insert", headers, body).await?.await.map(drop)
    };
    let meter = Meter::start()?;
    iter(bodies).enumerate().map(publish).buffer_unordered(IN_FLIGHT).try_collect::<()>().await?;
    let sample = meter.sample(EVENTS)?;
    check_stream(&jetstream).await.map(|()| sample)
}

async fn new_topic() -> Result<(Broker, ClientConfig)> {
    let broker = Broker::kafka()?;
    let mut config = ClientConfig::new();
    let admin: AdminClient<_> = config.set("bootstrap.servers", &broker.address).create()?;
    let topic = NewTopic::new(STREAM, 1, TopicReplication::Fixed(1));
    ensure!(admin.create_topics([&topic], &AdminOptions::new()).await?.iter().all(Result::is_ok), "there is no topic");
    Ok((broker, config))
}

fn check_topic(config: &ClientConfig) -> Result<()> {
    let admin: AdminClient<_> = config.create()?;
    let (_, stored) = admin.inner().fetch_watermarks(STREAM, 0, Duration::from_mins(1))?;
    ensure!(stored == RECORDS as i64, "the topic has {stored} of {RECORDS} events");
    Ok(())
}

/// An idempotent producer with otherwise default settings. It queues all records, and librdkafka batches them.
async fn produce(bodies: Vec<Bytes>) -> Result<Sample> {
    let (_broker, config) = new_topic().await?;
    let producer: FutureProducer = config.clone().set("enable.idempotence", "true").create()?;
    let queue = |(id, body): (usize, &Bytes)| {
        let key = id.to_string();
        let header = Header { key: "content-type", value: Some(CONTENT_TYPE) };
        let record = FutureRecord::to(STREAM).key(&key).payload(&body[..]).headers(OwnedHeaders::new().insert(header));
        producer.send_result(record).map_err(|(error, _)| error)
    };
    let meter = Meter::start()?;
    for delivery in bodies.iter().enumerate().map(queue).collect::<Result<Vec<_>, _>>()? {
        delivery.await?.ok().context("a record was refused")?;
    }
    let sample = meter.sample(RECORDS)?;
    check_topic(&config).map(|()| sample)
}
