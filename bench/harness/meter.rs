//! Measures elapsed time, CPU time and peak memory, using Linux's `/proc`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Process;

/// The result of one run of a workload. CPU times are in microseconds per row, request or event.
#[derive(Clone, Copy)]
pub struct Sample {
    pub per_second: f64,
    /// The CPU time of the whole machine, including the database and the load generator.
    pub machine_micros: f64,
    pub process: Option<Usage>,
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub micros: f64,
    pub peak_mebibytes: f64,
}

pub struct Meter {
    started: Instant,
    machine: Duration,
    process: Duration,
}

impl Meter {
    /// Starts measuring. For a process that is already running, use `start_on`.
    pub fn start() -> Result<Self> {
        Ok(Self { machine: machine_time()?, process: Duration::ZERO, started: Instant::now() })
    }

    pub fn start_on(process: &Process) -> Result<Self> {
        Ok(Self { process: processor_time(process.id())?, ..Self::start()? })
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn sample(&self, count: usize) -> Result<Sample> {
        let per_second = count as f64 / self.elapsed().as_secs_f64();
        Ok(Sample { per_second, machine_micros: micros_per_item(machine_time()? - self.machine, count), process: None })
    }

    pub fn sample_of(&self, process: &Process, count: usize) -> Result<Sample> {
        let sample = self.sample(count)?;
        let peak_mebibytes = process.peak_mebibytes()?;
        let micros = micros_per_item(processor_time(process.id())? - self.process, count);
        Ok(Sample { process: Some(Usage { micros, peak_mebibytes }), ..sample })
    }
}

fn micros_per_item(time: Duration, count: usize) -> f64 {
    time.as_micros() as f64 / count as f64
}

pub fn processor_time(process: u32) -> Result<Duration> {
    let line = std::fs::read_to_string(format!("/proc/{process}/stat"))?;
    sum_ticks(line.rsplit_once(") ").context("the process has no name")?.1, &[11, 12])
}

/// Returns the machine's CPU time, excluding idle, I/O wait and steal time.
fn machine_time() -> Result<Duration> {
    sum_ticks(&std::fs::read_to_string("/proc/stat").context("the benchmark runs on Linux only")?, &[1, 2, 3, 6, 7])
}

/// Sums the fields of `line` at `indexes`, which count ticks of 10 ms.
fn sum_ticks(line: &str, indexes: &[usize]) -> Result<Duration> {
    let fields = line.split_whitespace().enumerate().filter(|(index, _)| indexes.contains(index));
    Ok(Duration::from_millis(10 * fields.map(|(_, field)| field.parse::<u64>()).sum::<Result<u64, _>>()?))
}
