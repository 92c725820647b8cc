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
const QUEUE: usize = 1024;
/// How long a group commit keeps accepting more queued transactions.
const GATHERING: Duration = Duration::from_millis(10);
/// Extra time for the thread to report a missed deadline before the caller stops waiting.
const GRACE: Duration = Duration::from_secs(1);

type Work = Box<dyn FnOnce(Result<&Connection>) + Send>;
type Receipt = oneshot::Sender<Result<()>>;

enum Step {
    Run(Work),
    Commit(Receipt),
}

/// The writer thread's end of a `WriteTransaction`. It rolls back if `steps` closes without a commit.
struct Turn {
    steps: mpsc::Receiver<Step>,
    deadline: Deadline,
}

pub struct Writer {
    turns: mpsc::Sender<Turn>,
    second_queue: mpsc::Sender<Turn>,
}

struct Queues {
    /// The queue to serve next comes first.
    receivers: [mpsc::Receiver<Turn>; 2],
    /// Used only to wait on both queues at once.
    runtime: Runtime,
}

pub struct WriteTransaction {
    steps: mpsc::Sender<Step>,
    deadline: Deadline,
}

fn too_busy() -> Error {
    Error::unavailable("SQLite's writer did not come free in time")
}

impl Writer {
    /// Starts the thread. The file is not opened, or put in WAL mode, until the first write.
    pub fn start(path: PathBuf) -> std::io::Result<Self> {
        let [(turns, first), (second_queue, second)] = [(); 2].map(|()| mpsc::channel(QUEUE));
        let serve = move || match runtime::Builder::new_current_thread().build() {
            Ok(runtime) => serve(&path, Queues { receivers: [first, second], runtime }),
            Err(error) => tracing::error!(cause = error.to_string(), "cannot start SQLite's writer"),
        };
        std::thread::Builder::new().name("sqlite-writer".into()).spawn(serve)?;
        Ok(Self { turns, second_queue })
    }

    pub fn through_second_queue(&self) -> Self {
        Self { turns: self.second_queue.clone(), second_queue: self.second_queue.clone() }
    }

    pub async fn begin(&self, deadline: Deadline) -> Result<WriteTransaction> {
        let (sender, steps) = mpsc::channel(1);
        match timeout_at(deadline.at, self.turns.send(Turn { steps, deadline })).await {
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
        let (reply, answer) = oneshot::channel();
        let deadline = self.deadline;
        let work = move |connection: Result<&Connection>| {
            _ = reply.send(connection.and_then(|it| work(it).map_err(|error| errors::translate(&error, deadline))));
        };
        self.steps.send(Step::Run(Box::new(work))).await.map_err(|_| too_busy())?;
        timeout_at(deadline.at + GRACE, answer).await.map_err(|_| too_busy())?.map_err(|_| too_busy())?
    }

    /// Returns once the commit is on disk.
    pub async fn commit(self) -> Result<()> {
        let (receipt, answer) = oneshot::channel();
        self.steps.send(Step::Commit(receipt)).await.map_err(|_| too_busy())?;
        answer.await.map_err(Error::unknown_outcome)?
    }
}

impl Queues {
    fn try_next(&mut self) -> Option<Turn> {
        let [first, second] = &mut self.receivers;
        first.try_recv().inspect(|_| std::mem::swap(first, second)).or_else(|_| second.try_recv()).ok()
    }

    /// Waits for the next transaction. Returns `None` once every `Writer` has been dropped.
    fn next(&mut self) -> Option<Turn> {
        self.try_next().or_else(|| {
            let [first, second] = &mut self.receivers;
            let (turn, is_first) = self.runtime.block_on(async {
                tokio::select! {
                    Some(turn) = first.recv() => Some((turn, true)),
                    Some(turn) = second.recv() => Some((turn, false)),
                    else => None,
                }
            })?;
            if is_first {
                self.receivers.reverse();
            }
            Some(turn)
        })
    }
}

fn serve(path: &Path, mut queues: Queues) {
    let mut open = None;
    while let Some(turn) = queues.next() {
        match begin(open.take(), path, turn.deadline) {
            // A connection that is still in a transaction is closed, which rolls it back.
            Ok(connection) => open = Some(run_group(connection, turn, &mut queues)).filter(Connection::is_autocommit),
            Err(error) => turn.fail(&error),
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

fn run_group(mut connection: Connection, first: Turn, queues: &mut Queues) -> Connection {
    let started = Instant::now();
    let mut receipts = Vec::new();
    let mut next = Some(first);
    let outcome = loop {
        let Some(turn) = next else {
            break execute(&connection, "COMMIT").map_err(Error::unknown_outcome);
        };
        match turn.play(&mut connection) {
            Ok(receipt) => receipts.extend(receipt),
            // Some failures, such as an interrupt, roll back the whole group, so the others must retry.
            Err(error) => break Err(Error::unavailable(error).retried(Retry::Always)),
        }
        next = if started.elapsed() < GATHERING { queues.try_next() } else { None };
    };
    for receipt in receipts {
        _ = receipt.send(outcome.clone());
    }
    connection
}

impl Turn {
    /// Runs the steps in a savepoint. Returns where to send the commit's result, or `None` if they were rolled back.
    fn play(mut self, connection: &mut Connection) -> rusqlite::Result<Option<Receipt>> {
        execute(connection, "SAVEPOINT turn")?;
        connection::set_deadline(connection, Some(self.deadline))?;
        // Stop if SQLite has rolled the transaction back, because a further step would autocommit.
        let mut receipt = None;
        while receipt.is_none() && !connection.is_autocommit() {
            match self.steps.blocking_recv() {
                Some(Step::Run(work)) => work(Ok(connection)),
                Some(Step::Commit(asked)) => receipt = Some(asked),
                None => break,
            }
        }
        connection::set_deadline(connection, None)?;
        if let Some(refused) = receipt.take_if(|_| connection::breaks_deferred_key(connection)) {
            _ = refused.send(Err(errors::foreign_key()));
        }
        if receipt.is_none() {
            execute(connection, "ROLLBACK TO turn")?;
        }
        execute(connection, "RELEASE turn").map(|()| receipt)
    }

    fn fail(mut self, error: &rusqlite::Error) {
        let error = errors::translate(error, self.deadline);
        match self.steps.blocking_recv() {
            Some(Step::Run(work)) => work(Err(error)),
            Some(Step::Commit(receipt)) => _ = receipt.send(Err(error)),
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
        let api = delivery.through_second_queue();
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
