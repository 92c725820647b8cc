//! Tests of one router with several sinks: they share queries, and one that stalls or lags does not delay the others.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::world::{Answer, START, World};
use crate::event::Event;
use crate::sink::{Capacity, Failure, Outcome};
use crate::store::Millis;

fn accept(_: Millis, _: &[Arc<Event>]) -> Result<(), Failure> {
    Ok(())
}

/// Returns a world whose first sink accepts everything at once.
fn world() -> World {
    World::new(1, Capacity { concurrency: 4, batch: 1, is_one_per_key: false }, accept)
}

/// Writes an event every 10 ms, and returns the longest that one took to reach the first sink.
fn write_steadily(world: &mut World, duration: Millis) -> Millis {
    let written = world.write_paced((0..duration / 10).map(|key| key % 50), 10);
    world.run_for(500);
    written.iter().map(|(id, at)| world.accepted_at[id] - at).max().unwrap()
}

#[test]
fn idle_sinks_cost_no_more_queries_than_one() {
    let [one, many] = [1, 300].map(|sinks| {
        let mut world = world();
        for _ in 1..sinks {
            world.add_sink(|_| true, accept);
        }
        world.start();
        world.run_for(5000);
        let before = world.queries;
        world.run_for(60_000);
        world.queries - before
    });
    assert!(many < one * 11 / 10, "{many} queries against {one}");
}

#[test]
fn healthy_sinks_share_each_read_and_leave_no_rows_on_any_instance() {
    for instances in 1..=3 {
        let mut world = world();
        for sink in 1..10 {
            world.add_sink(move |id| sink < 5 || id % 5 == sink % 5, accept);
        }
        for _ in 0..instances {
            world.start();
        }
        world.run_for(2000);
        write_steadily(&mut world, 5000);
        world.assert_no_violations();
        assert_eq!(world.requests, 6 * 500);
        assert!(world.database.partly_finished.is_empty() && world.database.pending.is_empty());
        assert!(world.database.rows_read < instances * 550, "{} rows", world.database.rows_read);
    }
}

#[test]
fn a_sink_that_wants_little_of_a_backlog_gets_several_reads_in_one_request() {
    let mut world = World::new(1, Capacity { concurrency: 1, batch: 1000, is_one_per_key: false }, accept);
    world.database.wants[0] = Box::new(|id| id % 8 == 0);
    world.write_all(0..20 * world.settings.read_limit.events as i64);
    world.start();
    world.run_for(10_000);
    assert!(world.database.pending.is_empty());
    assert!(world.requests <= 10, "{} requests", world.requests);
}

#[test]
fn sinks_that_stall_or_lag_delay_no_other_and_rejoin() {
    let mut world = world();
    let recovery = START + 20_000;
    world.add_sink(|_| true, move |now, _| Answer { delay: (recovery - now).max(0), ..Ok(()).into() });
    world.add_sink(
        |id| id % 2 == 0,
        move |now, _| Answer { delay: if now < recovery { 400 } else { 0 }, ..Ok(()).into() },
    );
    world.add_sink(|_| true, move |now, _| if now < recovery { Err(Failure::down("down")) } else { Ok(()) });
    let instance = world.start();
    world.run_for(500);
    assert!(write_steadily(&mut world, 15_000) < 400);
    assert!(world.readers(instance) >= 3);

    assert!(write_steadily(&mut world, 60_000) < 400);
    assert_eq!(world.readers(instance), 1);
    let before = (world.database.partly_finished.len(), world.database.rows_read);
    write_steadily(&mut world, 5000);
    world.assert_no_violations();
    assert_eq!(world.database.partly_finished.len(), before.0);
    assert!(world.database.rows_read < before.1 + 550);
}

#[test]
fn after_a_crash_a_sink_neither_waits_for_the_backlog_of_another_nor_gets_it_again() {
    let mut world = world();
    let is_down = Rc::new(Cell::new(true));
    let hangs = is_down.clone();
    world.add_sink(
        |_| true,
        move |_, _| Answer {
            delay: if hangs.get() { 600_000 } else { 0 },
            applies_all: true,
            outcome: Outcome::All(Ok(())),
        },
    );
    let instance = world.start();
    write_steadily(&mut world, 30_000);
    world.run_for(3000);
    world.crash(instance);
    is_down.set(false);
    world.run_for(world.term);
    let requests = world.requests;
    world.start();
    assert!(write_steadily(&mut world, 1000) < 400);
    world.run_for(60_000);
    world.assert_no_violations();
    assert_eq!(world.requests - requests, 3000 + 2 * 100);
}

#[test]
fn restarting_one_sink_repeats_nothing_and_does_not_delay_another() {
    let mut world = world();
    world.add_sink(|_| true, |_, _| Answer { delay: 30, ..Ok(()).into() });
    let instance = world.start();
    world.run_for(500);
    for _ in 0..10 {
        for key in 0..20 {
            world.write(key);
        }
        world.run_for(20);
        world.restart_sink(instance, 1);
        assert!(write_steadily(&mut world, 500) < 300);
    }
    world.run_for(10_000);
    world.assert_no_violations();
    assert_eq!((world.requests, world.readers(instance)), (2 * 700, 1));
}

#[test]
fn a_sink_that_answers_for_each_event_is_sent_none_twice_to_find_a_bad_one() {
    let result = |event: &Arc<Event>| if event.id == 5 { Err(Failure::permanent("too large")) } else { Ok(()) };
    let sink = move |_, events: &[Arc<Event>]| Answer {
        applies_all: false,
        outcome: Outcome::Each(events.iter().map(result).collect()),
        delay: 0,
    };
    let mut world = World::new(1, Capacity { concurrency: 1, batch: 8, is_one_per_key: false }, sink);
    for key in 0..8 {
        world.write(key);
    }
    world.start();
    world.run_for(1000);
    world.assert_no_violations();
    assert_eq!((world.dead(), world.requests), (vec![5], 1));
}
