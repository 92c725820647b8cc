//! Repeats each comparison for several rounds, and prints the results as the Markdown table of `docs/performance.md`.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;

use crate::harness::Sample;

pub const ROUNDS: usize = 3;
const HEADINGS: &str = "| Work | Afterword, /s | µs | MiB | Beside | /s | µs | MiB | Ratio (range) | Target |";

/// Paragraphs to print after the table.
static NOTES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// One run of something that Afterword is compared with. `target` is the ratio of rates that Afterword should reach.
pub struct Baseline {
    name: &'static str,
    sample: Sample,
    target: Option<f64>,
}

/// The results of one round: each baseline's, and Afterword's.
pub type Round = (Vec<Baseline>, Sample);

impl Baseline {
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
    for note in NOTES.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
        println!("\n{note}");
    }
    println!();
}

/// Prints one row for each baseline. A round runs every baseline and Afterword, so a slow period affects them all.
pub async fn compare(workload: &str, round: impl AsyncFn() -> Result<Round>) -> Result<()> {
    compare_over(ROUNDS, workload, round).await
}

pub async fn compare_over(count: usize, workload: &str, round: impl AsyncFn() -> Result<Round>) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..count {
        rounds.push(round().await?);
    }
    for index in 0..rounds[0].0.len() {
        let mut pairs = Vec::from_iter(rounds.iter().map(|(baselines, own)| (*own, baselines[index].sample)));
        let ratio = |(own, baseline): &(Sample, Sample)| own.per_second / baseline.per_second;
        pairs.sort_by(|a, b| ratio(a).total_cmp(&ratio(b)));
        let [lowest, median, highest] = [0, count / 2, count - 1].map(|at| format_ratio(ratio(&pairs[at])));
        let range = if count > 1 { format!(" ({lowest}–{highest})") } else { String::new() };
        let Baseline { name, target, .. } = rounds[0].0[index];
        let is_met = |target| ratio(&pairs[count / 2]) >= target;
        let target = target.map(|it| if is_met(it) { it.to_string() } else { format!("**{it}, missed**") });
        let target = target.unwrap_or_default();
        let (own, baseline): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        let [own, baseline] = [own, baseline].map(|samples| format_cells(&samples));
        println!("| {workload} | {own} | {name} | {baseline} | {median}{range} | {target} |");
    }
    Ok(())
}

/// Formats the median round's rate and CPU time, and the peak memory of all rounds.
fn format_cells(rounds: &[Sample]) -> String {
    let Sample { per_second, machine_micros, process, .. } = rounds[rounds.len() / 2];
    let peak = rounds.iter().filter_map(|sample| sample.process).map(|it| it.peak_mebibytes).reduce(f64::max);
    let own = process.map_or(String::new(), |process| format!("{} of ", format_number(process.micros)));
    let peak = peak.map_or(String::new(), |it| format!("{it:.0}"));
    format!("{} | {own}{} | {peak}", format_number(per_second), format_number(machine_micros))
}

fn format_number(number: f64) -> String {
    format!("{number:.*}", usize::from(number < 10.0))
}

fn format_ratio(ratio: f64) -> String {
    format!("{ratio:.*}", if ratio < 10.0 { 2 } else { 1 })
}
