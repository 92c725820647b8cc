//! Acts on the marks that Afterword's own transactions put into the log: pings, writes through the API, and undos.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::decode::ChangeDecoder;
use super::session::Session;
use super::stream_position::StreamPosition;
use crate::event::Lsn;
use crate::store::{LogSet, MarkToken, Purpose, SetDetails};

/// The marks that this session has read, with their transactions, since the stored ones may not say so yet.
#[derive(Default)]
pub struct ReadMarks(HashMap<i64, Lsn>);

const MAX_READ_MARKS: usize = 10_000;

impl Session {
    /// Does nothing unless the token is that of a stored mark which no other transaction has used.
    pub(super) async fn handle_mark(
        &self,
        token: MarkToken,
        read: &mut ReadMarks,
        decoder: &mut ChangeDecoder,
        position: &mut StreamPosition,
    ) {
        if !self.capture.has_sets {
            return;
        }
        if read.0.len() >= MAX_READ_MARKS {
            self.store_position(std::mem::take(&mut decoder.events), position).await;
            read.0.clear();
        }
        let commit = decoder.context.logged.position.lsn;
        let mark = self.task.retry_forever("read a mark", || self.capture.stores.marks.mark(token.id)).await;
        let Some(mark) = mark.filter(|mark| mark.token_hash == token.hash()) else { return };
        if *read.0.entry(mark.id).or_insert(mark.commit.unwrap_or(commit)) != commit {
            return;
        }
        match mark.purpose {
            Purpose::Ping if position.has_skipped_recorded_changes() => {}
            Purpose::Ping => {
                position.sets.writes.answered_pings.push(mark.id);
                self.push_position(std::mem::take(&mut decoder.events), position).await;
                self.has_ended_holds.fetch_or(self.has_holds.load(Relaxed), Relaxed);
                self.expedite_flush();
            }
            Purpose::Write { user, tenant } => {
                position.sets.writes.marks.insert(mark.id, (commit, 0));
                let details = SetDetails { is_owned: true, ..SetDetails::default() };
                let set = || Arc::new(LogSet { id: mark.id, requester: user, tenant, details, ..LogSet::default() });
                decoder.context.known_set.get_or_insert_with(set);
            }
            Purpose::Undo { blocks, settlements } => {
                self.push_position(std::mem::take(&mut decoder.events), position).await;
                position.sets.writes.marks.insert(mark.id, (commit, self.buffer.lock().end_id()));
                let mut is_whole = true;
                for block in mark.id..mark.id + blocks {
                    is_whole &= self.retract_events(block, decoder, position).await;
                }
                decoder.context.logged.undo = Some(mark.id);
                position.sets.writes.undos.extend(is_whole.then_some((mark.id, settlements)));
                self.has_ended_holds.fetch_or(self.has_holds.load(Relaxed), Relaxed);
                self.store_position(Vec::new(), position).await;
            }
        }
    }
}
