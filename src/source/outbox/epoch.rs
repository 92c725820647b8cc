//! Holds one feed to the epoch in which it began.
//!
//! What a feed knows of ids, in its cursor and in the events that it has handed out, is void in the next epoch. It
//! then gives up its lease, and the dispatcher starts again with a new feed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use tokio::sync::OnceCell;

use super::OutboxFeed;
use crate::error::Result;
use crate::event::{Event, Relayed, Shards};
use crate::source::{DueQuery, Feed, Fresh, LeaseRequest, Parked, Reading, Record, ShardAssignment};
use crate::store::{Epoch, Epochs};

pub struct EpochFeed {
    feed: OutboxFeed,
    lease: i64,
    epochs: Arc<dyn Epochs>,
    entered: OnceCell<Entered>,
    is_over: AtomicBool,
}

struct Entered {
    number: i64,
    /// The epochs up to this one.
    all: Vec<Epoch>,
}

impl EpochFeed {
    pub fn new(feed: OutboxFeed, lease: i64, epochs: Arc<dyn Epochs>) -> Self {
        Self { feed, lease, epochs, entered: OnceCell::new(), is_over: AtomicBool::new(false) }
    }

    async fn enter(&self) -> Result<&Entered> {
        let enter = || async { Ok(Entered { number: self.epochs.enter().await?, all: self.epochs.list().await? }) };
        self.entered.get_or_try_init(enter).await
    }

    fn is_over(&self) -> bool {
        self.is_over.load(Ordering::SeqCst)
    }

    /// Once the epoch has been found to be over, it stays so.
    fn goes_on(&self, is_current: bool) -> bool {
        !self.is_over.fetch_or(!is_current, Ordering::SeqCst) && is_current
    }

    /// Whether the rows that have just been read, if any, were read in the epoch.
    async fn confirm(&self, epoch: &Entered, highest: Option<i64>) -> bool {
        if highest.is_none() {
            return true;
        }
        // The cursor has moved past the rows, so after a failure only a new feed can read them again.
        let confirmed = self.epochs.confirm(epoch.number, highest).await;
        self.goes_on(confirmed.unwrap_or(false))
    }

    /// The next feed then need not wait for the lease to lapse.
    async fn end_lease(&self) -> Result<()> {
        let request_lease =
            LeaseRequest { lease: self.lease, is_new: false, is_leaving: true, keep: 0, take: 0, evicts: false };
        self.feed.request_lease(request_lease).await.map(drop)
    }
}

#[async_trait]
impl Feed for EpochFeed {
    async fn read(&self, reading: &Reading) -> Result<Fresh> {
        let epoch = self.enter().await?;
        if self.is_over() {
            return Ok(Fresh::default());
        }
        let mut fresh = self.feed.read(reading).await?;
        let highest = fresh.events.iter().map(|event| event.id).chain(fresh.unwanted.iter().map(|(id, _)| *id)).max();
        if !self.confirm(epoch, highest).await {
            return Ok(Fresh::default());
        }
        for event in fresh.events.iter_mut().filter(|event| event.relayed.is_some()) {
            place_in_epoch(Arc::make_mut(event), &epoch.all);
        }
        Ok(fresh)
    }

    async fn load(&self, query: &DueQuery) -> Result<Parked> {
        let epoch = self.enter().await?;
        if self.is_over() {
            return Ok(Parked::default());
        }
        let mut parked = self.feed.load(query).await?;
        let highest = parked.events.iter().map(|(event, _)| event.id).max();
        if !self.confirm(epoch, highest).await {
            return Ok(Parked::default());
        }
        for (event, _) in parked.events.iter_mut().filter(|(event, _)| event.relayed.is_some()) {
            place_in_epoch(Arc::make_mut(event), &epoch.all);
        }
        Ok(parked)
    }

    async fn record(&self, record: &Record) -> Result<bool> {
        let is_stored = self.feed.record_in(self.entered.get().map(|epoch| epoch.number), record).await?;
        if !is_stored {
            self.end_lease().await?;
        }
        Ok(is_stored)
    }

    /// This is asked several times a second, and so notices a new epoch whose rows a stale cursor does not find.
    async fn shares(&self) -> Result<Vec<ShardAssignment>> {
        if let Some(epoch) = self.entered.get()
            && !self.goes_on(self.epochs.confirm(epoch.number, None).await?)
        {
            // A dispatcher that does not find its own lease bids for it.
            return Ok(Vec::new());
        }
        self.feed.shares().await
    }

    async fn request_lease(&self, request_lease: LeaseRequest) -> Result<Option<Shards>> {
        if self.is_over() {
            self.end_lease().await.map(|()| None)
        } else {
            self.feed.request_lease(request_lease).await
        }
    }
}

/// Gives the event of a polled relay what its `sequence` and its message id take from its epoch.
pub fn place_in_epoch(event: &mut Event, epochs: &[Epoch]) {
    let id = event.id;
    let Some(Relayed { salt, epoch, .. }) = event.relayed.as_deref_mut() else { return };
    let latest = |is_in: &dyn Fn(&Epoch) -> bool| epochs.iter().rfind(|it| is_in(it)).map(|it| it.number);
    // A row that may be older than an epoch can take its higher `sequence`, but must keep its message id.
    let by_sequence = latest(&|it| it.after_id < id);
    let by_message_id = latest(&|it| it.max_id < id);
    *epoch = by_sequence.unwrap_or(0);
    *salt = salt.filter(|_| *epoch > 0).map(|salt| salt ^ by_message_id.unwrap_or(0));
}
