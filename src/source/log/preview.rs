//! Streams the log's new events for `afterword tail`, without changing the slot or the system tables.

use tokio::sync::watch;

use super::LogCapture;
use super::decode::ChangeDecoder;
use super::open_sets::PendingSets;
use super::protocol::{ChangeStream, StreamOptions};
use super::reader::context_table;
use super::stream_position::StreamPosition;
use crate::error::{Error, Result};
use crate::event::{Event, Lsn};
use crate::source::CaptureSettings;

pub struct Preview {
    stream: Box<dyn ChangeStream>,
    confirmed: watch::Sender<Lsn>,
    position: StreamPosition,
    decoder: ChangeDecoder,
}

impl Preview {
    pub async fn start(capture: &LogCapture, settings: &CaptureSettings) -> Result<Self> {
        let confirmed = watch::Sender::default();
        let tables = settings
            .model
            .logged_tables()
            .map(|table| table.aggregate.clone())
            .chain([context_table(&settings.model)])
            .collect();
        let stream = capture.source.preview(StreamOptions { tables, confirmed: confirmed.subscribe() }).await?;
        let mut position = StreamPosition::default();
        if capture.has_system_tables {
            position.checkpoint.sent.epoch = capture.checkpoint().await?.map_or(0, |stored| stored.sent.epoch);
        }
        Ok(Self { stream, confirmed, position, decoder: ChangeDecoder::default() })
    }

    /// Waits for the next log messages and returns their events, of which there may be none.
    pub async fn next(&mut self, settings: &CaptureSettings) -> Result<Vec<Event>> {
        self.stream.fill().await?;
        while let Some(message) = self.stream.next()? {
            self.decoder.decode(message, &mut self.position, settings);
            self.decoder.ask_for_large_values(&mut *self.stream);
        }
        if let Some(why) = self.decoder.lost_reason {
            return Err(Error::unavailable(why));
        }
        self.confirmed.send_replace(self.position.checkpoint.position.lsn);
        if let Some((table, why)) = self.position.first_stopped() {
            return Err(Error::bad_input(super::CaptureError::stopped(table, why).detail));
        }
        // Only the leader knows the ids of change sets.
        self.position.sets = PendingSets::default();
        let events = std::mem::take(&mut self.decoder.events).into_iter().filter(Event::is_for_sinks);
        Ok(events.map(|event| Event { change_set: None, ..event }).collect())
    }
}
