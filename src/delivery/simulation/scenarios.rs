//! Tests with one sink and one kind of failure each, which check how delivery recovers and how quickly.

use std::sync::Arc;
use std::time::Duration;

use super::world::{Answer, START, World};
use crate::config::RetryLimit;
use crate::delivery::scheduler::ready_queue::FAILURES_BEFORE_PROBING;
use crate::event::Event;
use crate::sink::{Capacity, Failure};
use crate::store::{BatchLimit, Millis};

const MINUTE: Millis = 60_000;

fn world<A: Into<Answer>>(
    batch: usize,
    concurrency: usize,
    sink: impl FnMut(Millis, &[Arc<Event>]) -> A + 'static,
) -> World {
    World::new(1, Capacity { concurrency, batch, is_one_per_key: false }, sink)
}

/// Returns a world whose sink accepts negative keys and fails all others.
fn world_with_bad_keys(failure: fn() -> Failure) -> World {
    world(1, 4, move |_, events| if events[0].key.0 >= 0 { Err(failure()) } else { Ok(()) })
}

#[test]
fn a_ten_minute_outage_is_probed_and_creates_no_dead_letters() {
    let sink =
        |now, _: &[Arc<Event>]| if now < START + 10 * MINUTE { Err(Failure::unavailable("down")) } else { Ok(()) };
    let mut world = world(1, 4, sink);
    world.start();
    world.write_all((0..600).map(|id| id % 300));
    world.run_for(10 * MINUTE);
    assert!(world.requests < 300, "{} requests", world.requests);
    assert!(world.database.parked.values().all(|it| it.tries.attempts == 0));
    world.run_for(5 * MINUTE);
    world.assert_no_violations();
    assert_eq!(world.accepted_at.len(), 600);
}

#[test]
fn a_rejected_batch_is_split_until_only_the_bad_event_fails() {
    let sink = |_, events: &[Arc<Event>]| {
        if events.iter().any(|it| it.id == 14) { Err(Failure::rejected("no")) } else { Ok(()) }
    };
    let mut world = world(8, 2, sink);
    world.settings.retries.limit = RetryLimit::Attempts(1);
    world.start();
    world.write_all((0..40).map(|id| id % 3));
    world.run_for(900);
    world.assert_no_violations();
    assert_eq!(world.dead(), [14]);
}

#[test]
fn keys_that_keep_failing_do_not_delay_a_healthy_one() {
    let mut world = world_with_bad_keys(|| Failure::unavailable("not these"));
    world.start();
    for key in 0..10 * FAILURES_BEFORE_PROBING as i64 {
        world.write(key);
        let healthy = world.write(-1);
        let written_at = world.now;
        world.run_for(2000);
        assert!(world.accepted_at[&healthy] - written_at < 250);
    }
}

#[test]
fn more_bad_events_than_fit_in_memory_do_not_block_later_ones() {
    let mut world = world_with_bad_keys(|| Failure::rejected("not these"));
    world.start();
    world.write_all(0..200);
    let healthy = world.write_all((1..10).map(|key| -key));
    world.run_for(MINUTE);
    assert!(healthy.iter().all(|id| world.accepted_at.contains_key(id)));
}

#[test]
fn good_events_between_bad_ones_arrive_soon_and_one_bad_key_opens_no_breaker() {
    for (bad_keys, deadline) in [(1, 500), (50, 5000)] {
        let mut world = world_with_bad_keys(|| Failure::rejected("not these"));
        (world.settings.read_limit.events, world.settings.retries.limit) = (100, RetryLimit::Attempts(1));
        world.start();
        world.write_all((0..50).map(|key| key % bad_keys));
        let healthy = world.write_all((1..10).map(|key| -key));
        world.write_all((0..50).map(|key| 1000 + key % bad_keys));
        world.run_for(deadline);
        assert!(healthy.iter().all(|id| world.accepted_at.contains_key(id)), "{bad_keys}");
    }
}

#[test]
fn permanent_failures_are_dead_letters_at_once_and_open_no_breaker() {
    let mut world = world_with_bad_keys(|| Failure::permanent("too large"));
    world.start();
    world.write_all(0..100);
    world.write(-1);
    world.run_for(1000);
    world.assert_no_violations();
    assert_eq!((world.dead().len(), world.requests), (100, 101));
}

#[test]
fn events_that_cause_resets_become_dead_letters_and_their_keys_continue() {
    for (batch, pause) in [(1, 20), (1, 3000), (8, 20)] {
        let sink = |_, events: &[Arc<Event>]| {
            if events.iter().any(|it| it.id <= 2) { Err(Failure::reset("not these")) } else { Ok(()) }
        };
        let mut world = world(batch, 4, sink);
        world.start();
        world.write_paced([1, 2, 1, 2].into_iter().chain(10..10 + MINUTE / pause), pause);
        world.run_for(1000);
        world.assert_no_violations();
        assert_eq!(world.dead(), [1, 2], "batches of {batch}, {pause} ms apart");
    }
}

#[test]
fn resets_unrelated_to_the_event_create_no_dead_letters() {
    type IsDown = fn(Millis, u64, &mut fastrand::Rng) -> bool;
    let patterns: [(&str, IsDown); 7] = [
        ("an outage", |time, _, _| (5000..MINUTE).contains(&time)),
        ("quick flapping", |time, _, _| time % 300 < 200),
        ("flapping", |time, _, _| time % 2000 < 1000),
        ("slow flapping", |time, _, _| time % 25_000 < 12_000),
        ("one of two backends, in turn", |_, request, _| request % 2 == 0),
        ("one of two backends, at random", |_, _, random| random.bool()),
        ("one of ten backends, at random", |_, _, random| random.u8(..10) == 0),
    ];
    for (pattern, is_down) in patterns {
        for (seed, (batch, pause)) in (0..).zip([(1, 100), (1, 1000), (1, 15_000), (8, 100)]) {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut requests = 0;
            let sink = move |now, _: &[Arc<Event>]| {
                requests += 1;
                let is_down = now < START + 2 * MINUTE && is_down(now - START, requests, &mut random);
                if is_down { Err(Failure::reset("down")) } else { Ok(()) }
            };
            let mut world = world(batch, 4, sink);
            world.settings.retries.limit = RetryLimit::Attempts(2);
            world.start();
            world.write_paced((0..2 * MINUTE / pause).map(|key| key % 50), pause);
            world.run_for(3 * MINUTE);
            world.assert_no_violations();
            assert_eq!(world.dead(), [0; 0], "{pattern}, with batches of {batch}, {pause} ms apart");
        }
    }
}

fn hanging(hangs: bool) -> Answer {
    if hangs { Answer { delay: 10_000, ..Err(Failure::timeout()).into() } } else { Ok(()).into() }
}

#[test]
fn timeouts_unrelated_to_the_event_create_no_dead_letters() {
    type Hangs = fn(Millis) -> bool;
    let patterns: [(&str, Hangs); 3] = [
        ("from the start", |_| true),
        ("after a while", |time| time >= 5000),
        ("with pauses", |time| time % 45_000 >= 2000),
    ];
    for (pattern, hangs) in patterns {
        for (batch, pause) in [(1, 500), (1, 15_000), (1, 10 * MINUTE), (8, 500)] {
            let mut world = world(batch, 4, move |now, _| hanging(now < START + 5 * MINUTE && hangs(now - START)));
            world.settings.retries.limit = RetryLimit::Attempts(2);
            world.start();
            world.write_paced((0..=4 * MINUTE / pause).map(|key| key % 50), pause);
            world.run_for(7 * MINUTE);
            world.assert_no_violations();
            assert_eq!(world.dead(), [0; 0], "{pattern}, with batches of {batch}, {pause} ms apart");
        }
    }
}

#[test]
fn events_that_cause_timeouts_become_dead_letters_and_their_keys_continue() {
    // In the last case, the sink gets only one other event and then no more traffic.
    for (bad, batch, others) in [(2, 1, 200), (2, 8, 200), (1, 1, 1)] {
        let mut world = world(batch, 4, move |_, events| hanging(events.iter().any(|it| it.id <= bad)));
        world.start();
        world.write_paced((1..=bad).chain(1..=bad).chain(10..10 + others), 1000);
        world.run_for(3 * MINUTE);
        world.assert_no_violations();
        assert_eq!(world.dead(), Vec::from_iter(1..=bad), "batches of {batch}, among {others} others");
    }
}

#[test]
fn keys_that_hang_do_not_delay_healthy_ones() {
    for (batch, events_per_key, pause) in [(1, 1, 2500), (1, 1, 30), (1, 3, 700), (4, 1, 700)] {
        let mut world = world(batch, 64, |_, events| hanging(events.iter().any(|it| it.key.0 >= 0)));
        world.settings.read_limit = BatchLimit { events: 4096, bytes: 4 << 20 };
        world.start();
        world.run_for(1000);
        world.write_all((0..300 * events_per_key).map(|id| id % 300));
        world.run_for(250);
        let healthy = world.write_paced((1..=3 * MINUTE / pause).map(|key| -key), pause);
        world.run_for(1000);
        for (id, at) in healthy {
            let delay = world.accepted_at.get(&id).map(|accepted| accepted - at);
            assert!(
                delay.is_some_and(|it| it < 300),
                "{delay:?} at {}: batches of {batch}, {pause} ms apart",
                at - START
            );
        }
    }
}

#[test]
fn a_backlog_that_is_accepted_gets_every_slot() {
    let mut world = world(1, 64, |_, _| Answer { delay: 1000, ..Ok(()).into() });
    world.settings.read_limit = BatchLimit { events: 4096, bytes: 4 << 20 };
    world.start();
    world.write_all(0..2000);
    world.run_for(20_800);
    assert!(world.requests > 20 * 64, "{} requests", world.requests);
}

fn shard_counts(world: &World) -> Vec<u32> {
    world.database.leases.values().map(|(assignment, ..)| assignment.shards.count_ones()).collect()
}

#[test]
fn shards_are_balanced_and_move_at_once_on_a_stop_or_within_a_lease_term_on_a_crash() {
    let mut world = world(1, 4, |_, _| Ok(()));
    let instances = [(); 3].map(|()| world.start());
    world.run_for(1000);
    assert_eq!(shard_counts(&world), [22, 21, 21]);
    world.stop(instances[0]);
    world.run_for(500);
    assert_eq!(shard_counts(&world), [32, 32]);
    world.crash(instances[1]);
    world.write_all(0..64);
    world.run_for(world.term + 500);
    assert_eq!(shard_counts(&world), [64]);
    world.assert_no_violations();
    assert_eq!(world.requests, 64);
}

#[test]
fn an_instance_with_a_narrower_subscription_yields_its_shards_and_takes_them_back() {
    let mut world = world(1, 4, |_, _| Ok(()));
    let narrow = world.start();
    let wide = world.start();
    let shards = |world: &World| world.database.leases[&narrow].0.shards.count_ones();
    world.run_for(1000);
    world.database.yielding.insert(narrow);
    world.write_paced((0..100).map(|key| key % 20), 10);
    assert_eq!((shards(&world), shard_counts(&world).iter().sum()), (0, 64_u32));
    world.stop(wide);
    world.database.yielding.clear();
    world.run_for(1000);
    assert_eq!(shards(&world), 64);
    world.assert_no_violations();
    assert_eq!(world.requests, 100);
}

#[test]
fn a_request_that_hangs_keeps_only_its_own_shard_from_being_handed_over() {
    let sink = |_, events: &[Arc<Event>]| Answer { delay: if events[0].id == 1 { MINUTE } else { 0 }, ..Ok(()).into() };
    let mut world = world(1, 4, sink);
    let old = world.start();
    world.write(0);
    world.run_for(500);
    world.stop(old);
    world.start();
    world.write_all(0..64);
    world.run_for(1000);
    assert_eq!(world.accepted_at.len(), 64);
    world.run_for(MINUTE);
    world.assert_no_violations();
    assert_eq!((shard_counts(&world), world.requests), (vec![64], 65));
}

#[test]
fn the_retries_of_a_few_large_events_are_probes_while_the_sink_is_down() {
    let sink = |now, _: &[Arc<Event>]| if now < START + MINUTE { Err(Failure::down("refused")) } else { Ok(()) };
    let mut world = world(1, 4, sink);
    world.settings.read_limit.bytes = 2;
    world.start();
    world.write_all(0..10);
    world.run_for(MINUTE);
    assert!(world.requests < 30, "{} requests", world.requests);
    world.run_for(MINUTE);
    world.assert_no_violations();
    assert_eq!(world.accepted_at.len(), 10);
}

#[test]
fn three_instances_share_a_rate_and_use_most_of_it() {
    for keys in [1, 300] {
        let mut world = world(1, 16, |_, _| Ok(()));
        world.settings.request_interval = Some(Duration::from_millis(100));
        for _ in 0..3 {
            world.start();
        }
        world.write_all((0..600).map(|id| id % keys));
        world.run_for(30_000);
        assert!((250..=301).contains(&world.requests), "{} requests with {keys} keys", world.requests);
        let mut times = Vec::from_iter(world.accepted_at.values().copied());
        times.sort_unstable();
        assert!(times.windows(12).all(|window| window[11] - window[0] >= 1000), "a burst with {keys} keys");
        world.run_for(40_000);
        world.assert_no_violations();
    }
}

#[test]
fn retry_for_counts_rejections_but_neither_outages_nor_pauses() {
    let sink = |now, _: &[Arc<Event>]| {
        Err(if now < START + 30 * MINUTE { Failure::unavailable("down") } else { Failure::rejected("no") })
    };
    let mut world = world(1, 4, sink);
    world.settings.retries.limit = RetryLimit::Time(Duration::from_mins(20));
    world.start();
    world.write(1);
    world.run_for(40 * MINUTE);
    world.database.paused.insert(0);
    world.run_for(1000);
    let requests = world.requests;
    world.run_for(30 * MINUTE);
    assert_eq!(world.requests, requests);
    world.database.paused.clear();
    world.run_for(4 * MINUTE);
    assert!(world.dead().is_empty());
    world.run_for(12 * MINUTE);
    assert_eq!(world.dead(), [1]);
}
