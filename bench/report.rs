//! Takes the rounds, and prints their figures as the manual has them.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;

use crate::rig::Sample;

pub const ROUNDS: usize = 3;
const HEADINGS: &str = "| Work | Afterword, /s | µs | MiB | Beside | /s | µs | MiB | Ratio (range) | Target |";

/// What follows the table.
static NOTES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The turn of something that Afterword is compared with.
pub struct Rival {
    name: &'static str,
    sample: Sample,
    target: Option<f64>,
}

impl Rival {
    pub fn new(name: &'static str, sample: Sample, target: impl Into<Option<f64>>) -> Self {
        Self { name, sample, target: target.into() }
    }
}

pub fn begin(database: &str) -> Result<()> {
    let cores = std::thread::available_parallelism()?;
    println!("{database}, {cores} cores, median of {ROUNDS} rounds\n\n{HEADINGS}\n{}|", "|---".repeat(10));
    Ok(())
}

pub fn note(text: String) {
    NOTES.lock().unwrap_or_else(PoisonError::into_inner).push(text);
}

pub fn end() {
    NOTES.lock().unwrap_or_else(PoisonError::into_inner).drain(..).for_each(|note| println!("\n{note}"));
    println!();
}

/// In each round the rivals and Afterword take a turn, so that a slow spell of the machine falls on all.
pub async fn compare(work: &str, round: impl AsyncFn() -> Result<(Vec<Rival>, Sample)>) -> Result<()> {
    compare_over(ROUNDS, work, round).await
}

pub async fn compare_over(
    count: usize,
    work: &str,
    round: impl AsyncFn() -> Result<(Vec<Rival>, Sample)>,
) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..count {
        rounds.push(round().await?);
    }
    for place in 0..rounds[0].0.len() {
        let mut pairs = Vec::from_iter(rounds.iter().map(|(rivals, own)| (*own, rivals[place].sample)));
        let ratio = |(own, other): &(Sample, Sample)| own.per_second / other.per_second;
        pairs.sort_by(|a, b| ratio(a).total_cmp(&ratio(b)));
        let [lowest, median, highest] = [0, count / 2, count - 1].map(|at| digits(ratio(&pairs[at])));
        let range = if count > 1 { format!(" ({lowest}–{highest})") } else { String::new() };
        let Rival { name, target, .. } = rounds[0].0[place];
        let target = target.map_or(String::new(), |target| match ratio(&pairs[count / 2]) >= target {
            true => target.to_string(),
            false => format!("**{target}, missed**"),
        });
        let (own, other): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        println!("| {work} | {} | {name} | {} | {median}{range} | {target} |", cells(&own), cells(&other));
    }
    Ok(())
}

/// Of the middle round, but with the highest memory of all.
fn cells(rounds: &[Sample]) -> String {
    let Sample { per_second, machine_micros, process, .. } = rounds[rounds.len() / 2];
    let peak = rounds.iter().filter_map(|sample| sample.process).map(|it| it.peak_mebibytes).reduce(f64::max);
    let own = process.map_or(String::new(), |process| format!("{} of ", rounded(process.micros)));
    format!(
        "{} | {own}{} | {}",
        rounded(per_second),
        rounded(machine_micros),
        peak.map_or(String::new(), |it| format!("{it:.0}"))
    )
}

fn rounded(number: f64) -> String {
    format!("{number:.*}", usize::from(number < 10.0))
}

fn digits(ratio: f64) -> String {
    format!("{ratio:.*}", if ratio < 10.0 { 2 } else { 1 })
}
