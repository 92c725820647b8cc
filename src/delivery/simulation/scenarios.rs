//! One kind of trouble at a time, and how soon it is got over.

use std::sync::Arc;

use super::world::{Answer, START, World};
use crate::delivery::scheduler::queue::FAILURES_BEFORE_PROBING;
use crate::event::Event;
use crate::sink::{Capacity, Failure};
use crate::store::{BatchLimit, Millis};

const MINUTE: Millis = 60_000;

fn world<A: Into<Answer>>(
    batch: usize,
    concurrency: usize,
    sink: impl FnMut(Millis, &[Arc<Event>]) -> A + 'static,
) -> World {
    World::new(1, Capacity { concurrency, batch }, sink)
}

#[test]
fn ten_minutes_of_outage_are_probed_and_kill_nothing() {
    let sink = |now, _: &[Arc<Event>]| if now < START + 10 * MINUTE { Err(Failure::outage("down")) } else { Ok(()) };
    let mut world = world(1, 4, sink);
    world.start();
    (0..600).for_each(|id| _ = world.write(id % 300));
    world.run_for(10 * MINUTE);
    assert!(world.requests < 300, "{} requests", world.requests);
    assert!(world.database.parked.values().all(|it| it.tries.attempts == 0));
    world.run_for(5 * MINUTE);
    world.assert_sound();
    assert_eq!(world.accepted_at.len(), 600);
}

#[test]
fn a_refused_batch_is_split_until_only_the_bad_event_pays() {
    let sink = |_, events: &[Arc<Event>]| {
        if events.iter().any(|it| it.id == 14) { Err(Failure::refused("no")) } else { Ok(()) }
    };
    let mut world = world(8, 2, sink);
    world.settings.retries.max_attempts = 1;
    world.start();
    (0..40).for_each(|id| _ = world.write(id % 3));
    world.run_for(900);
    world.assert_sound();
    assert_eq!(world.dead(), [14]);
}

#[test]
fn keys_that_keep_failing_do_not_delay_a_healthy_one() {
    let sink = |_, events: &[Arc<Event>]| if events[0].key.0 >= 0 { Err(Failure::outage("not these")) } else { Ok(()) };
    let mut world = world(1, 4, sink);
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
fn a_run_of_bad_events_longer_than_the_window_does_not_hide_those_behind_it() {
    let sink =
        |_, events: &[Arc<Event>]| if events[0].key.0 >= 0 { Err(Failure::refused("not these")) } else { Ok(()) };
    let mut world = world(1, 4, sink);
    world.start();
    (0..200).for_each(|key| _ = world.write(key));
    let healthy: Vec<_> = (1..10).map(|key| world.write(-key)).collect();
    world.run_for(MINUTE);
    assert!(healthy.iter().all(|id| world.accepted_at.contains_key(id)));
}

#[test]
fn good_events_between_bad_ones_arrive_soon_and_one_bad_key_opens_no_breaker() {
    for (bad_keys, patience) in [(1, 500), (50, 5000)] {
        let sink =
            |_, events: &[Arc<Event>]| if events[0].key.0 >= 0 { Err(Failure::refused("not these")) } else { Ok(()) };
        let mut world = world(1, 4, sink);
        (world.settings.chunk.events, world.settings.retries.max_attempts) = (100, 1);
        world.start();
        (0..50).for_each(|key| _ = world.write(key % bad_keys));
        let healthy: Vec<_> = (1..10).map(|key| world.write(-key)).collect();
        (0..50).for_each(|key| _ = world.write(1000 + key % bad_keys));
        world.run_for(patience);
        assert!(healthy.iter().all(|id| world.accepted_at.contains_key(id)), "{bad_keys}");
    }
}

#[test]
fn hopeless_events_die_at_once_and_open_no_breaker() {
    let sink =
        |_, events: &[Arc<Event>]| if events[0].key.0 >= 0 { Err(Failure::permanent("too large")) } else { Ok(()) };
    let mut world = world(1, 4, sink);
    world.start();
    (0..100).for_each(|key| _ = world.write(key));
    world.write(-1);
    world.run_for(1000);
    world.assert_sound();
    assert_eq!((world.dead().len(), world.requests), (100, 101));
}

#[test]
fn events_that_alone_are_reset_die_and_their_keys_go_on() {
    for (batch, pause) in [(1, 20), (1, 3000), (8, 20)] {
        let sink = |_, events: &[Arc<Event>]| {
            if events.iter().any(|it| it.id <= 2) { Err(Failure::reset("not these")) } else { Ok(()) }
        };
        let mut world = world(batch, 4, sink);
        world.start();
        for key in [1, 2, 1, 2].into_iter().chain(10..10 + MINUTE / pause) {
            world.write(key);
            world.run_for(pause);
        }
        world.run_for(1000);
        world.assert_sound();
        assert_eq!(world.dead(), [1, 2], "batches of {batch}, {pause} ms apart");
    }
}

#[test]
fn a_sink_that_resets_whatever_the_event_kills_none() {
    type IsDown = fn(Millis, u64, &mut fastrand::Rng) -> bool;
    let troubles: [(&str, IsDown); 7] = [
        ("an outage", |time, _, _| (5000..MINUTE).contains(&time)),
        ("quick flapping", |time, _, _| time % 300 < 200),
        ("flapping", |time, _, _| time % 2000 < 1000),
        ("slow flapping", |time, _, _| time % 25_000 < 12_000),
        ("one of two backends, in turn", |_, request, _| request % 2 == 0),
        ("one of two backends, at random", |_, _, luck| luck.bool()),
        ("one of ten backends, at random", |_, _, luck| luck.u8(..10) == 0),
    ];
    for (trouble, is_down) in troubles {
        for (seed, (batch, pause)) in (0..).zip([(1, 100), (1, 1000), (1, 15_000), (8, 100)]) {
            let mut luck = fastrand::Rng::with_seed(seed);
            let mut requests = 0;
            let sink = move |now, _: &[Arc<Event>]| {
                requests += 1;
                let is_down = now < START + 2 * MINUTE && is_down(now - START, requests, &mut luck);
                if is_down { Err(Failure::reset("down")) } else { Ok(()) }
            };
            let mut world = world(batch, 4, sink);
            world.settings.retries.max_attempts = 2;
            world.start();
            for key in 0..2 * MINUTE / pause {
                world.write(key % 50);
                world.run_for(pause);
            }
            world.run_for(3 * MINUTE);
            world.assert_sound();
            assert_eq!(world.dead(), [0; 0], "{trouble}, with batches of {batch}, {pause} ms apart");
        }
    }
}

fn hanging(hangs: bool) -> Answer {
    if hangs { Answer { delay: 10_000, ..Err(Failure::timeout()).into() } } else { Ok(()).into() }
}

#[test]
fn a_sink_that_hangs_whatever_the_event_kills_none() {
    type Hangs = fn(Millis) -> bool;
    let troubles: [(&str, Hangs); 3] = [
        ("from the start", |_| true),
        ("after a while", |time| time >= 5000),
        ("with pauses", |time| time % 45_000 >= 2000),
    ];
    for (trouble, hangs) in troubles {
        for (batch, pause) in [(1, 500), (1, 15_000), (1, 10 * MINUTE), (8, 500)] {
            let mut world = world(batch, 4, move |now, _| hanging(now < START + 5 * MINUTE && hangs(now - START)));
            world.settings.retries.max_attempts = 2;
            world.start();
            for key in 0..=4 * MINUTE / pause {
                world.write(key % 50);
                world.run_for(pause);
            }
            world.run_for(7 * MINUTE);
            world.assert_sound();
            assert_eq!(world.dead(), [0; 0], "{trouble}, with batches of {batch}, {pause} ms apart");
        }
    }
}

#[test]
fn events_that_alone_time_out_die_and_their_keys_go_on() {
    // The last sink is quiet after one other event.
    for (bad, batch, others) in [(2, 1, 200), (2, 8, 200), (1, 1, 1)] {
        let mut world = world(batch, 4, move |_, events| hanging(events.iter().any(|it| it.id <= bad)));
        world.start();
        for key in (1..=bad).chain(1..=bad).chain(10..10 + others) {
            world.write(key);
            world.run_for(1000);
        }
        world.run_for(3 * MINUTE);
        world.assert_sound();
        assert_eq!(world.dead(), Vec::from_iter(1..=bad), "batches of {batch}, among {others} others");
    }
}

#[test]
fn keys_that_hang_do_not_delay_healthy_ones() {
    for (batch, events_per_key, pause) in [(1, 1, 2500), (1, 1, 30), (1, 3, 700), (4, 1, 700)] {
        let mut world = world(batch, 64, |_, events| hanging(events.iter().any(|it| it.key.0 >= 0)));
        world.settings.chunk = BatchLimit { events: 4096, bytes: 4 << 20 };
        world.start();
        world.run_for(1000);
        (0..300 * events_per_key).for_each(|id| _ = world.write(id % 300));
        world.run_for(250);
        let mut healthy = Vec::new();
        for key in 1..=3 * MINUTE / pause {
            healthy.push((world.write(-key), world.now));
            world.run_for(pause);
        }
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
    world.settings.chunk = BatchLimit { events: 4096, bytes: 4 << 20 };
    world.start();
    (0..2000).for_each(|key| _ = world.write(key));
    world.run_for(20_800);
    assert!(world.requests > 20 * 64, "{} requests", world.requests);
}

fn shard_counts(world: &World) -> Vec<u32> {
    world.database.leases.values().map(|(share, ..)| share.shards.count_ones()).collect()
}

#[test]
fn shares_even_out_and_pass_on_at_once_or_within_a_lease() {
    let mut world = world(1, 4, |_, _| Ok(()));
    let leases = [(); 3].map(|()| world.start());
    world.run_for(1000);
    assert_eq!(shard_counts(&world), [22, 21, 21]);
    world.stop(leases[0]);
    world.run_for(500);
    assert_eq!(shard_counts(&world), [32, 32]);
    world.crash(leases[1]);
    (0..64).for_each(|key| _ = world.write(key));
    world.run_for(world.term + 500);
    assert_eq!(shard_counts(&world), [64]);
    world.assert_sound();
    assert_eq!(world.requests, 64);
}

#[test]
fn an_instance_with_a_narrower_subscription_yields_its_shards_and_takes_them_back() {
    let mut world = world(1, 4, |_, _| Ok(()));
    let narrow = world.start();
    let wide = world.start();
    let shards = |world: &World| world.database.leases[&narrow].0.shards.count_ones();
    world.run_for(1000);
    world.database.overtaken.insert(narrow);
    for key in 0..100 {
        world.write(key % 20);
        world.run_for(10);
    }
    assert_eq!((shards(&world), shard_counts(&world).iter().sum()), (0, 64_u32));
    world.stop(wide);
    world.database.overtaken.clear();
    world.run_for(1000);
    assert_eq!(shards(&world), 64);
    world.assert_sound();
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
    (0..64).for_each(|key| _ = world.write(key));
    world.run_for(1000);
    assert_eq!(world.accepted_at.len(), 64);
    world.run_for(MINUTE);
    world.assert_sound();
    assert_eq!((shard_counts(&world), world.requests), (vec![64], 65));
}

#[test]
fn the_retries_of_a_few_large_events_are_probes_while_the_sink_is_down() {
    let sink = |now, _: &[Arc<Event>]| if now < START + MINUTE { Err(Failure::down("refused")) } else { Ok(()) };
    let mut world = world(1, 4, sink);
    world.settings.chunk.bytes = 2;
    world.start();
    (0..10).for_each(|key| _ = world.write(key));
    world.run_for(MINUTE);
    assert!(world.requests < 30, "{} requests", world.requests);
    world.run_for(MINUTE);
    world.assert_sound();
    assert_eq!(world.accepted_at.len(), 10);
}
