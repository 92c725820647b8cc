//! Takes the events that an erasure affects, and that some sink has yet to get, out of delivery.
//!
//! An instance may have such an event in memory, from where it could still send it or store it again. So the sinks
//! that wait for one are paused while those events are rewritten. Every other sink keeps delivering.

use std::collections::BTreeSet;

use super::rows::ErasedRows;
use super::{Eraser, Found};
use crate::admin::search::PAGE;
use crate::admin::sinks::CaptureSink;
use crate::admin::{Operator, Selector, TableAdmin};
use crate::error::{Code, Error, Result};
use crate::event::Event;
use crate::source::SourceKind;
use crate::store::{AdminAction, AdminRequest, DeliveryStatus, IdCursor, Millis};

/// How often the work is repeated because another command, such as another erasure, has resumed a sink during it.
const MAX_ATTEMPTS: usize = 32;

#[derive(Default)]
pub struct UnsentEvents<'o> {
    /// The ids in each capture, ascending.
    events: Vec<(&'o TableAdmin<'o>, Vec<i64>)>,
    sinks: Vec<CaptureSink<'o>>,
    pub of_existing_rows: u64,
    /// The deletes that a sink outside this configuration waits for. Its filter is unknown, and may need the values.
    pub for_other_sinks: u64,
    /// How many have nothing left to send.
    pub discarded: u64,
}

fn by_ids(ids: &[i64]) -> Selector {
    Selector { rows: Some(ids.to_vec()), ..Selector::default() }
}

impl<'o> UnsentEvents<'o> {
    pub async fn find(operator: &'o Operator<'o>, rows: &ErasedRows<'_>, found: &Found) -> Result<Self> {
        let mut unsent = Self::default();
        for admin in &operator.admins {
            let ids = match admin.capture.kind {
                SourceKind::Outbox => found.tables.ids_in(admin.sources.settings.model.outbox.as_ref()).to_vec(),
                SourceKind::Log => Vec::from_iter(BTreeSet::from_iter(found.log.events.iter().map(|(id, _)| *id))),
                SourceKind::Relay => continue,
            };
            unsent.add(admin, &ids, rows, found).await?;
        }
        Ok(unsent)
    }

    async fn add(
        &mut self,
        admin: &'o TableAdmin<'o>,
        ids: &[i64],
        rows: &ErasedRows<'_>,
        found: &Found,
    ) -> Result<()> {
        let mut unsent = Vec::new();
        let mut paused = BTreeSet::new();
        for selector in ids.chunks(PAGE.events).map(by_ids) {
            let mut search = admin.search(&selector, IdCursor::Above(i64::MIN));
            while let Some(page) = search.next_page().await? {
                for (event, progress) in page {
                    let is_unsent = |state: DeliveryStatus| !state.is_finished() && state != DeliveryStatus::Suppressed;
                    let sinks = search.relevant_sinks(&progress).filter(|sink| is_unsent(progress.status(sink.id)));
                    let sinks = Vec::from_iter(sinks.filter(|sink| !admin.filters_out(sink, &event)));
                    let Some(record) = rows.identify_event(&event).erased().filter(|_| !sinks.is_empty()) else {
                        continue;
                    };
                    self.of_existing_rows += u64::from(found.live.exists(record.layout.table, &record.key));
                    let has_other_sink = sinks.iter().any(|sink| admin.subscription(sink).is_none());
                    self.for_other_sinks += u64::from(event.removes_row() && has_other_sink);
                    self.discarded += u64::from(!event.removes_row());
                    let may_send =
                        sinks.iter().filter(|it| it.is_registered && progress.status(it.id) != DeliveryStatus::Dead);
                    paused.extend(may_send.map(|sink| sink.id));
                    unsent.push(event.id);
                }
            }
        }
        self.sinks.extend(admin.sinks.iter().filter(|sink| paused.contains(&sink.id)).map(|sink| (admin, sink)));
        self.events.push((admin, unsent));
        Ok(())
    }

    pub async fn withdraw(
        &self,
        eraser: &Eraser<'_>,
        operator: &Operator<'_>,
        (rows, found): (&ErasedRows<'_>, &Found),
        user: &str,
    ) -> Result<()> {
        let rewrite = async || {
            for (admin, ids) in &self.events {
                self.discard(admin, ids, user).await?;
                if admin.capture.kind == SourceKind::Outbox {
                    eraser.rewrite_outbox_events(rows, &found.tables, ids).await?;
                } else {
                    let events = found.log.events.iter().copied().filter(|(id, _)| ids.binary_search(id).is_ok());
                    eraser.rewrite_log_events(rows, &Vec::from_iter(events), &[]).await?;
                }
            }
            Ok::<_, Error>(())
        };
        for _ in 0..MAX_ATTEMPTS {
            let work = async {
                // Another erasure may resume a sink, and a third pause it again, so the pauses must stay the same ones.
                let Some(pauses) = self.pauses().await? else { return Ok(false) };
                let result = rewrite().await;
                if self.pauses().await? == Some(pauses) { result.map(|()| true) } else { Ok(false) }
            };
            if operator.while_paused(&self.sinks, user, work).await? {
                return Ok(());
            }
        }
        Err(Error::new(Code::Conflict, "a sink is resumed whenever the erasure has paused it: run it again"))
    }

    /// Returns when the pause of each sink began, or `None` unless all have stopped.
    async fn pauses(&self) -> Result<Option<Vec<Millis>>> {
        let mut pauses = Vec::new();
        for (admin, sink) in &self.sinks {
            pauses.push(admin.capture.stores.controls.stopped_for(sink.id).await?);
        }
        Ok(pauses.into_iter().collect())
    }

    /// Discards all but the deletes, so that they block no later event. A held event is skipped once it is released.
    async fn discard(&self, admin: &TableAdmin<'_>, ids: &[i64], user: &str) -> Result<()> {
        let paused = self.sinks.iter().filter(|(it, _)| std::ptr::eq(it.capture, admin.capture)).map(|(_, sink)| *sink);
        let actions = [
            (AdminAction::DiscardPending, Vec::from_iter(paused)),
            (AdminAction::DiscardDead, Vec::from_iter(&admin.sinks)),
        ];
        for selector in ids.chunks(PAGE.events).map(by_ids) {
            let mut search = admin.search(&selector, IdCursor::Above(i64::MIN));
            while let Some(page) = search.next_page().await? {
                for (action, sinks) in &actions {
                    let mut targets = Vec::<(Event, Vec<i64>)>::new();
                    for (event, progress) in page.iter().filter(|(event, _)| !event.removes_row()) {
                        let sinks =
                            sinks.iter().filter(|it| action.applies(progress, it.id) && !admin.filters_out(it, event));
                        let sinks = Vec::from_iter(sinks.map(|sink| sink.id));
                        targets.extend((!sinks.is_empty()).then(|| (event.clone(), sinks)));
                    }
                    if !targets.is_empty() {
                        let request =
                            AdminRequest { action: *action, targets: &targets, sends_superseded: false, user };
                        admin.capture.stores.admin.apply(&request).await?;
                    }
                }
            }
        }
        Ok(())
    }
}
