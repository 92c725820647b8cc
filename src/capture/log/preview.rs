//! The log's new events, for a look. It changes neither the slot nor the bookkeeping.

use tokio::sync::watch;

use super::LogCapture;
use super::stream_position::StreamPosition;
use super::transcriber::Transcriber;
use crate::db::{Changes, Following};
use crate::deployment::Deployment;
use crate::error::{Error, Result};
use crate::event::{Event, Lsn};

pub struct Preview {
    stream: Box<dyn Changes>,
    confirmed: watch::Sender<Lsn>,
    position: StreamPosition,
    transcriber: Transcriber,
}

impl Preview {
    pub async fn start(capture: &LogCapture, deployment: &Deployment) -> Result<Self> {
        let confirmed = watch::Sender::default();
        let tables = deployment.model.logged_tables().map(|table| table.aggregate.clone()).collect();
        let stream = capture.source.preview(Following { tables, confirmed: confirmed.subscribe() }).await?;
        let mut position = StreamPosition::default();
        if capture.has_stores {
            position.checkpoint.sent.epoch = capture.checkpoint().await?.map_or(0, |stored| stored.sent.epoch);
        }
        Ok(Self { stream, confirmed, position, transcriber: Transcriber::default() })
    }

    /// Waits for the log to say something, which may be nothing of the captured tables.
    pub async fn next(&mut self, deployment: &Deployment) -> Result<Vec<Event>> {
        self.stream.fill().await?;
        while let Some(message) = self.stream.next()? {
            self.transcriber.take(message, &mut self.position, deployment);
            self.transcriber.ask_for_large_values(&mut *self.stream);
        }
        if let Some(why) = self.transcriber.loss {
            return Err(Error::unavailable(why));
        }
        self.confirmed.send_replace(self.position.checkpoint.position.lsn);
        if let Some((table, why)) = self.position.first_stopped() {
            return Err(Error::bad_input(super::Trouble::stopped(table, why).detail));
        }
        Ok(std::mem::take(&mut self.transcriber.events))
    }
}
