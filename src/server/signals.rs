//! What the operating system asks of the process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub struct Signals {
    /// SIGTERM or Ctrl-C.
    pub stop: CancellationToken,
    /// SIGHUP. One that comes during a reload, or before the first load, is kept for after it.
    pub reload: Arc<Notify>,
}

/// Set by a SIGHUP from `Signals::catch_early` on.
static HAS_HUNG_UP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

impl Signals {
    /// Handles the signals that would end the process. Unlike `listen`, it needs no runtime, and so can come first.
    /// Only a server survives SIGHUP, since other commands should end with their terminal.
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub fn catch_early(is_server: bool) -> std::io::Result<()> {
        #[cfg(unix)]
        {
            use signal_hook::consts::{SIGHUP, SIGXFSZ};
            if is_server {
                signal_hook::flag::register(SIGHUP, HAS_HUNG_UP.clone())?;
            }
            // With a handler, a write past the limit on file sizes fails as one to a full disk does.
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
        if HAS_HUNG_UP.load(Ordering::SeqCst) {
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
