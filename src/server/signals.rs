//! Turns operating system signals into requests to stop or to reload.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub struct Signals {
    /// SIGTERM or Ctrl-C.
    pub stop: CancellationToken,
    /// SIGHUP. A signal that arrives during a reload, or before the first load, takes effect afterwards.
    pub reload: Arc<Notify>,
}

/// Set by any SIGHUP after `Signals::catch_early`, so that `listen` does not miss an early one.
static GOT_SIGHUP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

impl Signals {
    /// Catches signals whose default action would kill the process. Unlike `listen`, this needs no async runtime, so it
    /// can run first. Only a server survives SIGHUP, since other commands should exit with their terminal.
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub fn catch_early(is_server: bool) -> std::io::Result<()> {
        #[cfg(unix)]
        {
            use signal_hook::consts::{SIGHUP, SIGXFSZ};
            if is_server {
                signal_hook::flag::register(SIGHUP, GOT_SIGHUP.clone())?;
            }
            // With a handler, a write beyond the file size limit returns an error instead of killing the process.
            signal_hook::flag::register(SIGXFSZ, Arc::default())?;
        }
        Ok(())
    }

    pub fn listen() -> std::io::Result<Self> {
        #[cfg(unix)]
        let [mut terminate, mut interrupt, mut hang_up] = {
            use tokio::signal::unix::{SignalKind, signal};
            [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?]
        };
        #[cfg(windows)]
        let (mut terminate, mut interrupt, mut hang_up) = {
            use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close};
            (ctrl_close()?, ctrl_c()?, ctrl_break()?)
        };
        let signals = Self::default();
        let Self { stop, reload } = signals.clone();
        if GOT_SIGHUP.load(Ordering::SeqCst) {
            reload.notify_one();
        }
        tokio::spawn(async move {
            while !stop.is_cancelled() {
                tokio::select! {
                    _ = terminate.recv() => stop.cancel(),
                    _ = interrupt.recv() => stop.cancel(),
                    _ = hang_up.recv() => reload.notify_one(),
                }
            }
        });
        Ok(signals)
    }
}
