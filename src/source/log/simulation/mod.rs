//! A deterministic, seeded simulation test of the log capture. It runs the real table states, snapshot merging and
//! buffer against a fake database and sinks, injecting crashes, outages and restores from backup.

mod consumer;
mod database;
mod leader;
mod scenarios;
mod world;

use world::{PlantedFault, World};

/// Runs one seed after another until `faults` faults were injected in total. Returns the counts of seeds and events.
fn run(faults: u64, planted: Option<PlantedFault>) -> Result<(u64, u64), String> {
    let mut injected = 0;
    let mut events = 0;
    let mut seed = 0;
    while injected < faults {
        let mut world = World::new(seed, planted);
        world.run().map_err(|violation| format!("seed {seed}: {violation}"))?;
        (injected, events, seed) = (injected + world.faults, events + world.deliveries(), seed + 1);
    }
    Ok((seed, events))
}

#[test]
fn no_event_is_lost_and_each_copy_ends_equal_to_its_table() {
    let faults = std::env::var("AFTERWORD_TEST_FAULTS").map_or(10_000, |count| count.parse().unwrap());
    let (worlds, events) = run(faults, None).unwrap();
    println!("{faults} faults in {worlds} worlds, with {events} events");
}

#[test]
fn planted_faults_are_caught() {
    for planted in [PlantedFault::NoOverlay, PlantedFault::SlotIsTrusted, PlantedFault::JournalIsPrunedEarly] {
        assert!(run(10_000, Some(planted)).is_err(), "{planted:?}");
    }
}
