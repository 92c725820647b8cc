//! The thread that runs all SQLite write transactions. Queued transactions share a commit, each in its own savepoint.
//!
//! The thread alternates between two queues, so that delivery never waits behind all of the API's writes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::Connection;
use tokio::runtime::{self, Runtime};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::{connection, errors};
use crate::db::Deadline;
use crate::error::{Error, Result, Retry};

const PRAGMAS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON";
const QUEUE_CAPACITY: usize = 1024;
/// How long a group commit keeps accepting more queued transactions.
const GROUP_COMMIT_WINDOW: Duration = Duration::from_millis(10);
/// Extra time for the thread to report a missed deadline before the caller stops waiting.
const GRACE: Duration = Duration::from_secs(1);

type Work = Box<dyn FnOnce(Result<&Connection>) + Send>;
type CommitSender = oneshot::Sender<Result<()>>;

enum Step {
    Run(Work),
    Commit(CommitSender),
}

/// The writer thread's end of a `WriteTransaction`. It rolls back if `steps` closes without a commit.
struct QueuedTransaction {
    steps: mpsc::Receiver<Step>,
    deadline: Deadline,
}

pub struct Writer {
    queue: mpsc::Sender<QueuedTransaction>,
    second_queue: mpsc::Sender<QueuedTransaction>,
}

struct Queues {
    /// The queue to serve next comes first.
    receivers: [mpsc::Receiver<QueuedTransaction>; 2],
    /// Used only to wait on both queues at once.
    runtime: Runtime,
}

pub struct WriteTransaction {
    steps: mpsc::Sender<Step>,
    deadline: Deadline,
}

fn too_busy() -> Error {
    Error::unavailable("timed out waiting for SQLite's writer")
}

impl Writer {
    /// Starts the thread. The file is not opened, or put in WAL mode, until the first write.
    pub fn start(path: PathBuf) -> std::io::Result<Self> {
        let [(queue, first), (second_queue, second)] = [(); 2].map(|()| mpsc::channel(QUEUE_CAPACITY));
        let serve = move || match runtime::Builder::new_current_thread().build() {
            Ok(runtime) => serve(&path, Queues { receivers: [first, second], runtime }),
            Err(error) => tracing::error!(cause = error.to_string(), "cannot start SQLite's writer"),
        };
        std::thread::Builder::new().name("sqlite-writer".into()).spawn(serve)?;
        Ok(Self { queue, second_queue })
    }

    pub fn on_second_queue(&self) -> Self {
        Self { queue: self.second_queue.clone(), second_queue: self.second_queue.clone() }
    }

    pub async fn begin(&self, deadline: Deadline) -> Result<WriteTransaction> {
        let (sender, steps) = mpsc::channel(1);
        match timeout_at(deadline.at, self.queue.send(QueuedTransaction { steps, deadline })).await {
            Ok(Ok(())) => Ok(WriteTransaction { steps: sender, deadline }),
            _ => Err(too_busy()),
        }
    }
}

impl WriteTransaction {
    pub async fn run<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, result) = oneshot::channel();
        let deadline = self.deadline;
        let work = move |connection: Result<&Connection>| {
            _ = reply.send(connection.and_then(|it| work(it).map_err(|error| errors::translate(&error, deadline))));
        };
        self.steps.send(Step::Run(Box::new(work))).await.map_err(|_| too_busy())?;
        timeout_at(deadline.at + GRACE, result).await.map_err(|_| too_busy())?.map_err(|_| too_busy())?
    }

    /// Returns once the commit is on disk.
    pub async fn commit(self) -> Result<()> {
        let (reply, result) = oneshot::channel();
        self.steps.send(Step::Commit(reply)).await.map_err(|_| too_busy())?;
        result.await.map_err(Error::commit_in_doubt)?
    }
}

impl Queues {
    fn try_next(&mut self) -> Option<QueuedTransaction> {
        let [first, second] = &mut self.receivers;
        first.try_recv().inspect(|_| std::mem::swap(first, second)).or_else(|_| second.try_recv()).ok()
    }

    /// Waits for the next transaction. Returns `None` once every `Writer` has been dropped.
    fn next(&mut self) -> Option<QueuedTransaction> {
        self.try_next().or_else(|| {
            let [first, second] = &mut self.receivers;
            let (queued, is_first) = self.runtime.block_on(async {
                tokio::select! {
                    Some(queued) = first.recv() => Some((queued, true)),
                    Some(queued) = second.recv() => Some((queued, false)),
                    else => None,
                }
            })?;
            if is_first {
                self.receivers.reverse();
            }
            Some(queued)
        })
    }
}

fn serve(path: &Path, mut queues: Queues) {
    let mut open = None;
    while let Some(queued) = queues.next() {
        match begin(open.take(), path, queued.deadline) {
            // A connection that is still in a transaction is closed, which rolls it back.
            Ok(connection) => open = Some(run_group(connection, queued, &mut queues)).filter(Connection::is_autocommit),
            Err(error) => queued.fail(&error),
        }
    }
}

fn begin(open: Option<Connection>, path: &Path, deadline: Deadline) -> rusqlite::Result<Connection> {
    let mut connection = open.map_or_else(|| connection::open(path, PRAGMAS, deadline), Ok)?;
    connection::set_deadline(&mut connection, Some(deadline))?;
    execute(&connection, "BEGIN IMMEDIATE")?;
    Ok(connection)
}

fn execute(connection: &Connection, text: &str) -> rusqlite::Result<()> {
    connection.prepare_cached(text)?.execute([]).map(drop)
}

fn run_group(mut connection: Connection, first: QueuedTransaction, queues: &mut Queues) -> Connection {
    let started = Instant::now();
    let mut replies = Vec::new();
    let mut next = Some(first);
    let outcome = loop {
        let Some(queued) = next else {
            break execute(&connection, "COMMIT").map_err(Error::commit_in_doubt);
        };
        match queued.run_steps(&mut connection) {
            Ok(reply) => replies.extend(reply),
            // Some failures, such as an interrupt, roll back the whole group, so the others must retry.
            Err(error) => break Err(Error::unavailable(error).with_retry(Retry::Always)),
        }
        next = if started.elapsed() < GROUP_COMMIT_WINDOW { queues.try_next() } else { None };
    };
    for reply in replies {
        _ = reply.send(outcome.clone());
    }
    connection
}

impl QueuedTransaction {
    /// Runs the steps in a savepoint. Returns where to send the commit's result, or `None` if they were rolled back.
    fn run_steps(mut self, connection: &mut Connection) -> rusqlite::Result<Option<CommitSender>> {
        execute(connection, "SAVEPOINT turn")?;
        connection::set_deadline(connection, Some(self.deadline))?;
        // Stop if SQLite has rolled the transaction back, because a further step would autocommit.
        let mut reply = None;
        while reply.is_none() && !connection.is_autocommit() {
            match self.steps.blocking_recv() {
                Some(Step::Run(work)) => work(Ok(connection)),
                Some(Step::Commit(sender)) => reply = Some(sender),
                None => break,
            }
        }
        connection::set_deadline(connection, None)?;
        if let Some(sender) = reply.take_if(|_| connection::violates_deferred_key(connection)) {
            _ = sender.send(Err(errors::foreign_key()));
        }
        if reply.is_none() {
            execute(connection, "ROLLBACK TO turn")?;
        }
        execute(connection, "RELEASE turn").map(|()| reply)
    }

    fn fail(mut self, error: &rusqlite::Error) {
        let error = errors::translate(error, self.deadline);
        match self.steps.blocking_recv() {
            Some(Step::Run(work)) => work(Err(error)),
            Some(Step::Commit(reply)) => _ = reply.send(Err(error)),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_long_queue_does_not_hold_up_the_other() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let delivery = Writer::start(file.path().to_owned()).unwrap();
        let api = delivery.on_second_queue();
        let deadline = Deadline::after(Duration::from_secs(60));
        let mut running = api.begin(deadline).await.unwrap();
        running.run(|_| Ok(())).await.unwrap();
        // These transactions never end, so the writer would block on the first one that it took.
        let _queued = [api.begin(deadline).await.unwrap(), api.begin(deadline).await.unwrap()];
        let mut last = delivery.begin(deadline).await.unwrap();
        drop(running);
        last.run(|_| Ok(())).await.unwrap();
    }
}
