//! The log's new events, for a look. It touches neither the slot nor the bookkeeping.

use tokio::sync::watch;

use super::LogCapture;
use super::course::Course;
use super::transcriber::Transcriber;
use crate::db::{Changes, Following};
use crate::deployment::Deployment;
use crate::error::Result;
use crate::event::{Event, Lsn};

pub struct Preview {
    stream: Box<dyn Changes>,
    confirmed: watch::Sender<Lsn>,
    course: Course,
    transcriber: Transcriber,
}

impl Preview {
    pub async fn start(capture: &LogCapture, deployment: &Deployment) -> Result<Self> {
        let confirmed = watch::Sender::default();
        let tables = deployment.model.logged_tables().map(|table| table.aggregate.clone()).collect();
        let stream = capture.source.preview(Following { tables, confirmed: confirmed.subscribe() }).await?;
        Ok(Self { stream, confirmed, course: Course::default(), transcriber: Transcriber::default() })
    }

    /// Waits for the log to say something, which may be nothing of the captured tables.
    pub async fn next(&mut self, deployment: &Deployment) -> Result<Vec<Event>> {
        self.stream.fill().await?;
        while let Some(message) = self.stream.next()? {
            let truncates = self.transcriber.take(message, &mut self.course, deployment);
            self.transcriber.events.extend(truncates.into_iter().flat_map(|truncates| truncates.events));
            self.transcriber.ask_for_large_values(&mut *self.stream);
        }
        self.confirmed.send_replace(self.course.bookmark.position.lsn);
        if let Some((table, why)) = self.transcriber.stopped.pop() {
            return Err(crate::error::Error::bad_input(super::Trouble::stopped(&table, &why).detail));
        }
        Ok(std::mem::take(&mut self.transcriber.events))
    }
}
