//! The file and stdout sinks, which write one line of JSON for each event.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::{BuildContext, Builder, Capacity, Failure, Outcome, Sink, builder};
use crate::config::Section;
use crate::event::{Event, Format};

const LINES_PER_SYNC: usize = 8192;

pub struct Lines {
    /// `None` means standard output. The lock is held for a whole write, which can continue after its timeout.
    path: Arc<Mutex<Option<PathBuf>>>,
    format: Format,
    timeout: Duration,
}

pub fn read_file_keys(section: &mut Section, directory: &Path) -> Option<Builder> {
    section.require("path", "\"events.jsonl\"");
    let path = directory.join(section.string("path")?.value);
    builder(move |BuildContext { sink, problems, .. }| {
        if path.is_dir() || !directory_of(&path).is_dir() {
            let hint = "`path` names a file, relative to this one, in a directory that exists";
            problems.error(sink.span, format!("the sink `{}` cannot write to {}", sink.name, path.display()), hint);
            return None;
        }
        Some(Lines { path: Arc::new(Mutex::new(Some(path))), format: sink.format, timeout: sink.timeout })
    })
}

pub fn read_stdout_keys(_: &mut Section, _: &Path) -> Option<Builder> {
    builder(|BuildContext { sink, .. }| {
        Some(Lines { path: Arc::default(), format: sink.format, timeout: sink.timeout })
    })
}

#[async_trait]
impl Sink for Lines {
    fn capacity(&self) -> Capacity {
        Capacity { concurrency: 1, batch: LINES_PER_SYNC, is_one_per_key: false }
    }

    async fn send(&self, events: Vec<Arc<Event>>) -> Outcome {
        let format = self.format;
        let write = async {
            let path = self.path.clone().lock_owned().await;
            let blocking = move || {
                let mut text = String::with_capacity(events.iter().map(|event| Format::capacity_for(event)).sum());
                for event in events {
                    format.write(&event, &mut text);
                    text.push('\n');
                }
                path.as_ref().map_or_else(|| print(&text), |path| append(path, &text))
            };
            tokio::task::spawn_blocking(blocking).await?
        };
        // A full disk or a closed pipe is never the event's fault.
        let written = tokio::time::timeout(self.timeout, write).await.map_err(|_| Failure::down("timed out"));
        Outcome::All(written.and_then(|written| written.map_err(|error| Failure::down(error.to_string()))))
    }
}

fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()?;
    #[cfg(unix)]
    {
        let file = File::from(std::os::fd::AsFd::as_fd(&stdout).try_clone_to_owned()?);
        if file.metadata()?.is_file() {
            file.sync_data()?;
        }
    }
    Ok(())
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Opens the file each time, so that it can be rotated by renaming it.
fn append(path: &Path, text: &str) -> io::Result<()> {
    if path.metadata().is_ok_and(|pipe_or_device| !pipe_or_device.is_file()) {
        return OpenOptions::new().append(true).open(path)?.write_all(text.as_bytes());
    }
    let mut file = OpenOptions::new().read(true).append(true).create(true).open(path)?;
    // Another sink or process may share the file.
    file.lock()?;
    let length = repair_last_line(&mut file)?;
    file.write_all(text.as_bytes())?;
    file.sync_data()?;
    if length == 0 && cfg!(unix) {
        File::open(directory_of(path))?.sync_all()?;
    }
    Ok(())
}

/// Makes the file end with a complete line. A partial event, left by a crash or a full disk, is removed: it was never
/// acknowledged and will be sent again. Any other partial line gets a newline. Returns the length before that line.
fn repair_last_line(file: &mut File) -> io::Result<u64> {
    let length = file.metadata()?.len();
    let mut start = length;
    let mut step = 1;
    let mut tail = Vec::new();
    while start > 0 && !tail.contains(&b'\n') {
        (start, step) = (length.saturating_sub(step), step * 64);
        tail.clear();
        file.seek(SeekFrom::Start(start))?;
        file.read_to_end(&mut tail)?;
    }
    let line = tail.rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
    let line_start = length - line.len() as u64;
    let is_truncated = serde_json::from_slice::<serde::de::IgnoredAny>(line).is_err_and(|error| error.is_eof());
    if line.starts_with(b"{") && is_truncated {
        file.set_len(line_start)?;
    } else if !line.is_empty() {
        file.write_all(b"\n")?;
    }
    Ok(line_start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_torn_event_is_removed_before_appending() {
        let long = format!("{{\"id\":\"{}", "x".repeat(10_000));
        for (before, kept) in [
            ("{\"id\":1}\n{\"id\":2,\"da", "{\"id\":1}\n"),
            (&*long, ""),
            ("{\"id\":1}", "{\"id\":1}\n"),
            ("a note", "a note\n"),
            ("{\"id\":1}\n", "{\"id\":1}\n"),
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, before).unwrap();
            append(file.path(), "new\n").unwrap();
            assert_eq!(std::fs::read_to_string(&file).unwrap(), format!("{kept}new\n"));
        }
    }
}
