//! A child process and its log file. The process is killed when this handle is dropped.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command};

use super::eventually;

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Standard error goes to `log`, and standard output to the same path with the extension `.out`.
    pub fn spawn(command: &mut Command, log: PathBuf) -> Self {
        let [output, errors] = [&log.with_extension("out"), &log].map(|path| File::create(path).unwrap());
        let spawned = command.stdout(output).stderr(errors).spawn();
        let child =
            spawned.unwrap_or_else(|why| panic!("{:?}: {why}; run the tests with scripts/test", command.get_program()));
        Self { child, log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends the signal with this name, such as `TERM`.
    pub fn signal(&mut self, name: &str) {
        self.assert_running();
        assert!(Command::new("kill").args(["-s", name, &self.id().to_string()]).status().unwrap().success());
    }

    /// Sends SIGKILL, and waits for the process to exit.
    pub fn kill(&mut self) {
        _ = self.child.kill();
        self.child.wait().unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn assert_running(&mut self) {
        assert!(self.is_running(), "the process has ended:\n{}", self.log());
    }

    /// Sends the signal, and waits for the process to exit. Blocks the thread, so that `drop` can call it.
    pub fn stop(&mut self, signal: &str) {
        if self.is_running() {
            self.signal(signal);
            self.child.wait().unwrap();
        }
    }

    pub async fn exit_status(&mut self) -> Option<i32> {
        eventually("the process to exit", async || self.child.try_wait().unwrap()).await.code()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn output(&self) -> String {
        std::fs::read_to_string(self.log.with_extension("out")).unwrap()
    }

    /// Waits for a log line that contains `words`, and returns the rest of that line.
    pub async fn await_log(&mut self, words: &str) -> String {
        eventually(&format!("{words:?} in the log"), async || {
            let rest = || Some(self.log().split_once(words)?.1.split_once('\n')?.0.to_owned());
            rest().or_else(|| {
                assert!(self.child.try_wait().unwrap().is_none() || self.log().contains(words), "{}", self.log());
                None
            })
        })
        .await
    }

    /// Returns the number after `name` in `/proc/<pid>/<file>`, or `None` on systems other than Linux.
    pub fn statistic(&self, file: &str, name: &str) -> Option<usize> {
        let text = cfg!(target_os = "linux")
            .then(|| std::fs::read_to_string(format!("/proc/{}/{file}", self.id())).unwrap())?;
        Some(text.split_once(name).unwrap().1.split_whitespace().next().unwrap().parse().unwrap())
    }

    /// Asserts that peak memory stayed below `bytes` plus 16 MiB, which is half of what the idle program uses.
    #[track_caller]
    pub fn assert_peak_memory_below(&self, bytes: usize) {
        let peak = self.statistic("status", "VmHWM:");
        assert!(peak.is_none_or(|kibibytes| kibibytes < (bytes >> 10) + (16 << 10)), "{peak:?} KiB for {bytes} bytes");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let last = Vec::from_iter(log.lines().rev().take(20));
            eprintln!("{} ended with:\n{}", self.log.display(), Vec::from_iter(last.into_iter().rev()).join("\n"));
        }
    }
}
