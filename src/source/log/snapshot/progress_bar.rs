//! Shows a snapshot's progress: as a bar on a terminal, and otherwise as a periodic log message.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::problem::without_controls;

const REPORT_INTERVAL: Duration = Duration::from_secs(10);
const BAR: &str = "{msg} {wide_bar} {human_pos}/{human_len} rows, {eta} left";
const COUNT: &str = "{msg} {human_pos} rows";

/// Shows a bar if there is an estimate, and otherwise only the count.
pub fn show_progress(bar: &ProgressBar, rows: u64, estimated_rows: Option<u64>) {
    let style = ProgressStyle::with_template(if estimated_rows.is_some() { BAR } else { COUNT });
    bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.set_length(estimated_rows.unwrap_or(rows));
    bar.set_position(rows);
}

pub struct ProgressReporter {
    table: String,
    bar: ProgressBar,
    reported_at: Option<Instant>,
}

impl ProgressReporter {
    pub fn new(table: &str) -> Self {
        let table = without_controls(table);
        let bar = ProgressBar::no_length();
        Self { bar: bar.with_message(table.clone()).with_finish(ProgressFinish::AndClear), table, reported_at: None }
    }

    pub fn advance(&mut self, rows: u64, estimated_rows: u64, is_complete: bool) {
        let table = &self.table;
        let estimated_rows = Some(estimated_rows).filter(|estimate| *estimate >= rows.max(1));
        if self.reported_at.is_none() {
            tracing::info!(table, estimated_rows, "reading the snapshot of a table");
        }
        let reported_at = self.reported_at.get_or_insert_with(Instant::now);
        show_progress(&self.bar, rows, estimated_rows);
        if is_complete {
            self.bar.finish_and_clear();
            tracing::info!(table, rows, "the snapshot of a table is read");
        } else if self.bar.is_hidden() && reported_at.elapsed() >= REPORT_INTERVAL {
            tracing::info!(table, rows, estimated_rows, "the snapshot goes on");
            *reported_at = Instant::now();
        }
    }
}
