//! Randomized tests that combine crashes, freezes, database outages, slow transactions and sink failures.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::checker::Violation;
use super::world::{Answer, Defect, World};
use crate::event::Event;
use crate::sink::{Capacity, Failure, Outcome};

const TERM: i64 = 600;

/// Rejects each poison event and the later events of its key, and accepts the others.
fn answer_for_each(events: &[Arc<Event>]) -> Answer {
    let is_poisoned =
        |event: &Event| events.iter().any(|it| it.id % 37 == 5 && it.key == event.key && it.id <= event.id);
    let results = events.iter().map(|event| if is_poisoned(event) { Err(Failure::rejected("poison")) } else { Ok(()) });
    Answer { applies_all: false, outcome: Outcome::Each(results.collect()), delay: 0 }
}

/// Runs one random simulation. Returns the number of faults injected and the violations that the checker found.
fn simulate(seed: u64, defect: Option<Defect>) -> (u64, Vec<Violation>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let faults = Rc::new(Cell::new(0));
    let is_healed = Rc::new(Cell::new(false));
    let new_sink = |mut random: fastrand::Rng| {
        let sink_faults = faults.clone();
        let is_sink_healed = is_healed.clone();
        let mut stalls_until = 0;
        move |now, events: &[Arc<Event>]| {
            let answer = match random.u8(..24) {
                _ if now < stalls_until => Answer { delay: stalls_until - now, ..Ok(()).into() },
                _ if seed % 3 == 1 && events.iter().any(|event| event.id % 37 == 5) => answer_for_each(events),
                _ if events.iter().any(|event| event.id % 37 == 5) => Err(Failure::rejected("poison")).into(),
                _ if events.iter().any(|event| event.id % 53 == 7) => Err(Failure::permanent("too large")).into(),
                _ if !is_sink_healed.get() && events.iter().any(|event| event.id % 41 == 9) => {
                    Err(Failure::reset("poison")).into()
                }
                _ if is_sink_healed.get() => return Ok(()).into(),
                0 => Err(Failure::rejected("bad luck")).into(),
                1 => Err(Failure::unavailable("bad luck")).into(),
                2 => Answer { applies_all: true, delay: random.i64(0..TERM), ..Err(Failure::timeout()).into() },
                3 => Answer { delay: random.i64(0..2 * TERM), ..Ok(()).into() },
                4 if seed.is_multiple_of(2) => {
                    Answer { applies_all: random.bool(), ..Err(Failure::reset("bad luck")).into() }
                }
                5 if random.u8(..8) == 0 => {
                    stalls_until = now + random.i64(0..10 * TERM);
                    Ok(()).into()
                }
                _ => return Ok(()).into(),
            };
            sink_faults.update(|count| count + 1);
            answer
        }
    };
    let mut world = World::new(
        seed,
        Capacity {
            batch: [1, 5][random.usize(..2)],
            concurrency: [1, 2, 3, 4, 5, 8, 16][random.usize(..7)],
            is_one_per_key: random.bool(),
        },
        new_sink(random.fork()),
    );
    let sinks = 1 + seed as i64 % 4;
    for sink in 1..sinks {
        let every = random.i64(1..4);
        world.add_sink(move |id| (id + sink) % every == 0, new_sink(random.fork()));
    }
    world.database.has_sweeps = random.bool();
    world.settings.retries.floor = Duration::from_millis(10);
    world.settings.retries.ceiling = Duration::from_millis(80);
    (world.term, world.defect) = (TERM, defect);
    let keys = [2, 10, 100][random.usize(..3)];
    world.settings.request_interval = (seed % 5 == 4).then_some(Duration::from_millis(3));
    let mut pauses = fastrand::Rng::with_seed(!seed);
    for _ in 0..40 {
        world.database.paused = (0..sinks).filter(|_| seed % 7 == 6 && pauses.bool()).collect();
        let instances = world.instances();
        match (random.u8(..8), random.choice(&instances)) {
            (_, None) => _ = world.start(),
            (0, Some(&instance)) => world.crash(instance),
            (1, Some(&instance)) => world.stop(instance),
            (2 | 3, Some(&instance)) => world.freeze(instance, random.i64(0..3 * TERM)),
            (4, _) => world.database_down_until = world.now + random.i64(0..2 * TERM),
            (5, Some(&instance)) => world.restart_sink(instance, random.i64(0..sinks)),
            _ if instances.len() < 4 => _ = world.start(),
            _ => continue,
        }
        faults.update(|count| count + 1);
        for _ in 0..random.u8(..5) {
            for _ in 0..random.u8(..10) {
                let is_late = random.u8(..8) == 0;
                faults.update(|count| count + u64::from(is_late));
                let key = random.i64(0..keys);
                let duration = if is_late { random.i64(0..TERM) } else { 0 };
                world.write_slowly(key, duration, random.u8(..12) > 0);
            }
            world.run_for(random.i64(0..20));
            if let Some(instance) = random.choice(world.instances()).filter(|_| random.u8(..4) == 0) {
                world.force_spill(instance);
            }
            world.run_for(random.i64(0..TERM / 2));
        }
    }
    is_healed.set(true);
    world.database.paused.clear();
    world.start();
    for _ in 0..120 {
        if !world.database.is_settled() {
            world.run_for(500);
        }
    }
    (faults.get(), world.violations())
}

#[test]
fn no_event_is_lost_or_reordered() {
    let wanted = std::env::var("AFTERWORD_TEST_FAULTS").map_or(20_000, |count| count.parse().unwrap());
    let mut faults = 0;
    let mut seed = 0;
    while faults < wanted {
        let (count, violations) = simulate(seed, None);
        assert_eq!(violations, [], "seed {seed}");
        (faults, seed) = (faults + count, seed + 1);
    }
    println!("{faults} faults in {seed} histories");
}

#[test]
fn the_checker_finds_planted_defects() {
    let found = |defect, is_expected: fn(&Violation) -> bool| {
        (0..100).any(|seed| simulate(seed, Some(defect)).1.iter().any(is_expected))
    };
    assert!(found(Defect::FailuresCountAsAccepted, |it| matches!(it, Violation::Lost(_))));
    assert!(found(Defect::ReadsIgnoreOpenTransactions, |it| matches!(it, Violation::Lost(_))));
    assert!(found(Defect::ReadsIgnoreParkedKeys, |it| matches!(it, Violation::Reordered(_))));
    assert!(found(Defect::LeasesLapseEarly, |it| matches!(it, Violation::Revived(_))));
    assert!(found(Defect::LoadsForgetDeadKeys, |it| matches!(it, Violation::Replayable(_))));
}
