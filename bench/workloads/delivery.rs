//! Delivery during a fault, and from several instances. The baseline is one instance of Afterword with no fault.

use std::time::Duration;

use anyhow::Result;

use crate::harness::{Meter, Receiver, STUCK_KEY, Sample, Server, Setup};
use crate::report::{Baseline, compare};

const EVENTS: usize = 100_000;
const STUCK_EVENTS: usize = 1_000_000;
const SLOW_EVENTS: usize = 15_000;

pub async fn faults(setup: &Setup) -> Result<()> {
    compare("One sink, while another is down", async || {
        let both_up = with_second_sink(setup, Receiver::answering_after(Duration::ZERO)?).await?;
        Ok((vec![Baseline::new("Both up", both_up, None)], with_second_sink(setup, Receiver::down()?).await?))
    })
    .await?;
    compare("Other keys, while a million events are stuck", async || {
        let baseline = Baseline::new("None stuck", with_stuck_key(setup, 0).await?, None);
        Ok((vec![baseline], with_stuck_key(setup, STUCK_EVENTS).await?))
    })
    .await
}

pub async fn instances(setup: &Setup) -> Result<()> {
    compare("Three instances, to a receiver that takes 50 ms", async || {
        let one = Baseline::new("One instance", to_a_slow_receiver(setup, 1).await?, None);
        Ok((vec![one], to_a_slow_receiver(setup, 3).await?))
    })
    .await
}

/// Measures from the commit of `count` events, each with its own key, until the last one has arrived.
async fn time_delivery(setup: &Setup, server: &Server, receiver: &Receiver, count: usize) -> Result<Sample> {
    setup.sql.run(&setup.events(count, "n")).await?;
    let meter = Meter::start_on(&server.process)?;
    receiver.await_events(count).await?;
    meter.sample_of(&server.process, count)
}

/// The second sink takes large batches, so that it barely slows the first while it is up.
async fn with_second_sink(setup: &Setup, second: Receiver) -> Result<Sample> {
    setup.reset("").await?;
    let receiver = Receiver::answering_after(Duration::ZERO)?;
    let server = setup.serve(&(receiver.sink("first", "") + &second.sink("second", "batch = 1000")))?;
    time_delivery(setup, &server, &receiver, EVENTS).await
}

async fn with_stuck_key(setup: &Setup, stuck: usize) -> Result<Sample> {
    setup.reset("").await?;
    let receiver = Receiver::answering_after(Duration::ZERO)?;
    let server = setup.serve(&receiver.sink("first", ""))?;
    setup.sql.run(&setup.events(stuck, STUCK_KEY)).await?;
    setup.await_count("__afterword_deliveries", stuck).await?;
    setup.settle().await?;
    time_delivery(setup, &server, &receiver, EVENTS).await
}

async fn to_a_slow_receiver(setup: &Setup, instances: usize) -> Result<Sample> {
    setup.reset("").await?;
    let receiver = Receiver::answering_after(Duration::from_millis(50))?;
    let servers = (0..instances).map(|_| setup.serve(&receiver.sink("slow", ""))).collect::<Result<Vec<_>>>()?;
    let shards = "length(replace(shards::bit(64)::text, '0', ''))";
    setup.await_count(&format!("__afterword_leases WHERE {shards} >= 64 / {instances}"), instances).await?;
    time_delivery(setup, &servers[0], &receiver, SLOW_EVENTS).await
}
