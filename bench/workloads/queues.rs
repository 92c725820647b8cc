//! Draining a backlog from the outbox to RabbitMQ and to Redis, with the sinks' default settings.

use std::future::ready;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream::iter};
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions, QueueDeclareOptions, QueuePurgeOptions};
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties};
use redis::AsyncConnectionConfig;
use redis::aio::MultiplexedConnection;

use super::brokers::{CONTENT_TYPE, against_client};
use super::drain::{EVENTS, drain};
use crate::harness::{Broker, Meter, Sample, Setup};

const TARGET: f64 = 0.6;
/// The RabbitMQ workload has fewer events than the others, because RabbitMQ is slow.
const MESSAGES: usize = 100_000;
/// The bare clients keep as many messages in flight as the sinks may.
const PIPELINES: usize = 8;
const PIPELINE_LENGTH: usize = 512;
/// The name of the queue or the stream.
const NAME: &str = "events";

pub async fn rabbitmq(setup: &Setup) -> Result<()> {
    let broker = Broker::rabbitmq()?;
    let url = format!("amqp://guest:guest@{}", broker.address);
    let client = async |bodies| publish(&url, bodies).await;
    against_client(("Draining to RabbitMQ", TARGET), setup, MESSAGES, ("`lapin`", client), async || {
        let sink = format!(
            "sinks.bus = {{ type = 'rabbitmq', url = '{url}', exchange = 'amq.default', routing-key = '{NAME}' }}"
        );
        let sample = drain(setup, &sink, MESSAGES, ready(Ok(()))).await?;
        check_and_purge(&queue(&url).await?).await.map(|()| sample)
    })
    .await
}

pub async fn redis(setup: &Setup) -> Result<()> {
    against_client(("Draining to Redis", TARGET), setup, EVENTS, ("`redis`", add_entries), async || {
        let broker = Broker::redis()?;
        let sink = format!("sinks.bus = {{ type = 'redis', url = 'redis://{}', stream = '{NAME}' }}", broker.address);
        let sample = drain(setup, &sink, EVENTS, ready(Ok(()))).await?;
        check_stream(&broker).await.map(|()| sample)
    })
    .await
}

/// Creates the durable queue if it is missing, and returns a channel with confirms.
async fn queue(url: &str) -> Result<Channel> {
    let channel = Connection::connect(url, ConnectionProperties::default()).await?.create_channel().await?;
    channel.confirm_select(ConfirmSelectOptions::default()).await?;
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    channel.queue_declare(NAME.into(), durable, Default::default()).await?;
    Ok(channel)
}

async fn check_and_purge(channel: &Channel) -> Result<()> {
    let stored = channel.queue_purge(NAME.into(), QueuePurgeOptions::default()).await?;
    ensure!(stored as usize == MESSAGES, "the queue has {stored} of {MESSAGES} events");
    Ok(())
}

async fn publish(url: &str, bodies: Vec<Bytes>) -> Result<Sample> {
    let channel = queue(url).await?;
    let publish = async |(id, body): (usize, Bytes)| {
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let properties = BasicProperties::default()
            .with_delivery_mode(2)
            .with_content_type(CONTENT_TYPE.into())
            .with_message_id(id.to_string().into());
        let confirmation = channel.basic_publish("".into(), NAME.into(), options, &body, properties).await?.await?;
        ensure!(confirmation == Confirmation::Ack(None), "a message was refused");
        Ok(())
    };
    let meter = Meter::start()?;
    iter(bodies).enumerate().map(publish).buffer_unordered(PIPELINES * PIPELINE_LENGTH).try_collect::<()>().await?;
    let sample = meter.sample(MESSAGES)?;
    check_and_purge(&channel).await.map(|()| sample)
}

async fn connect(broker: &Broker) -> Result<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let client = redis::Client::open(format!("redis://{}", broker.address))?;
    Ok(client.get_multiplexed_async_connection_with_config(&config).await?)
}

async fn check_stream(broker: &Broker) -> Result<()> {
    let stored: usize = redis::cmd("XLEN").arg(NAME).query_async(&mut connect(broker).await?).await?;
    ensure!(stored == EVENTS, "the stream has {stored} of {EVENTS} events");
    Ok(())
}

async fn add_entries(bodies: Vec<Bytes>) -> Result<Sample> {
    let broker = Broker::redis()?;
    let connection = connect(&broker).await?;
    let add = async |(number, bodies): (usize, &[Bytes])| {
        let mut commands = redis::pipe();
        for (id, body) in (number * PIPELINE_LENGTH..).zip(bodies) {
            commands.cmd("XADD").arg(NAME).arg("*").arg("id").arg(id).arg("event").arg(&body[..]);
        }
        commands.exec_async(&mut connection.clone()).await
    };
    let meter = Meter::start()?;
    let pipelines = iter(bodies.chunks(PIPELINE_LENGTH)).enumerate();
    pipelines.map(add).buffer_unordered(PIPELINES).try_collect::<()>().await?;
    let sample = meter.sample(EVENTS)?;
    check_stream(&broker).await.map(|()| sample)
}
