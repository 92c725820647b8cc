//! What an operator sees of the log capture, and does to it.

use serde::Serialize;

use super::LogCapture;
use super::bookmark::{Bookmark, SnapshotProgress};
use super::condition::Trouble;
use crate::db::{Anchor, Anchors, Bidder, Lead, PlaceKeeping, Slot, SlotReader};
use crate::deployment::Deployment;
use crate::error::{Error, Result};

#[derive(Serialize)]
pub struct LogStatus {
    pub slot: String,
    /// Before it, every sink has accepted or parked every event. `None` until the capture has begun.
    pub position: Option<String>,
    /// How much has been written since.
    pub lag_bytes: u64,
    /// How much of its log the server keeps for the slot, or must not purge of its binlog.
    pub retained_bytes: u64,
    pub is_past_warn_lag: bool,
    /// The instance that reads it.
    pub reader: Option<String>,
    pub snapshots_owed: Vec<String>,
    pub snapshot: Option<SnapshotProgress>,
    pub is_lost: bool,
    pub problem: Option<String>,
}

/// Where the bookmark stands in the log.
#[derive(Default)]
struct Standing {
    position: Option<String>,
    lag_bytes: u64,
    retained_bytes: u64,
    gap: Option<&'static str>,
}

impl Standing {
    /// Both move, so only a gap that is the same before and after the look at the bookmark is one.
    fn in_slot(bookmark: Option<&Bookmark>, earlier: Option<Slot>, slot: Option<Slot>) -> Self {
        let gap = bookmark.and_then(|it| it.gap(slot.as_ref()).filter(|why| it.gap(earlier.as_ref()) == Some(why)));
        let position = bookmark.map(Bookmark::floor).or_else(|| slot.as_ref()?.confirmed);
        Self {
            position: position.map(|lsn| lsn.to_string()),
            retained_bytes: slot.as_ref().map_or(0, |slot| slot.retained_bytes),
            lag_bytes: slot.zip(position).map_or(0, |(slot, at)| slot.end_of_log.0.saturating_sub(at.0)),
            gap,
        }
    }

    async fn at_anchor(bookmark: &Bookmark, anchors: &dyn Anchors) -> Result<Self> {
        Ok(match bookmark.find_anchor(anchors).await? {
            Ok(anchor) => {
                let bytes = anchors.bytes_after(&anchor).await?;
                Self { position: Some(anchor.to_string()), lag_bytes: bytes, retained_bytes: bytes, gap: None }
            }
            Err(why) => {
                Self { position: bookmark.anchor.as_ref().map(ToString::to_string), gap: Some(why), ..Self::default() }
            }
        })
    }
}

impl LogCapture {
    pub async fn status(&self, deployment: &Deployment) -> Result<LogStatus> {
        let (earlier, lead, slot) = (self.slot().await?, self.spool.lead().await?, self.slot().await?);
        let bookmark = lead.as_ref().and_then(|lead| lead.bookmark.as_deref()).map(Bookmark::parse).transpose()?;
        let Standing { position, lag_bytes, retained_bytes, gap } = match (self.source.place_keeping(), &bookmark) {
            (PlaceKeeping::Anchors(anchors), Some(bookmark)) => Standing::at_anchor(bookmark, anchors).await?,
            _ => Standing::in_slot(bookmark.as_ref(), earlier, slot),
        };
        let requests = lead.as_ref().map(|lead| lead.requests.clone()).unwrap_or_default();
        let owed = bookmark.iter().flat_map(|bookmark| bookmark.tables.iter()).filter(|(table, mark)| {
            mark.is_owed_a_snapshot() || requests.get(*table).is_some_and(|count| *count != mark.requested)
        });
        let lead = lead.filter(|lead| lead.is_live);
        let trouble = lead.as_ref().and_then(|lead| serde_json::from_str::<Trouble>(lead.trouble.as_ref()?).ok());
        Ok(LogStatus {
            slot: self.slot.clone(),
            position,
            lag_bytes,
            retained_bytes,
            is_past_warn_lag: retained_bytes > deployment.config.log.warn_lag,
            snapshots_owed: owed.map(|(table, _)| table.clone()).collect(),
            snapshot: bookmark.and_then(|bookmark| bookmark.reading).filter(|_| lead.is_some()),
            reader: lead.map(|lead| lead.label),
            is_lost: gap.is_some(),
            problem: gap.map(Trouble::lost).or(trouble).map(|trouble| trouble.detail),
        })
    }

    /// Begins the capture, unless it has a bookmark or a slot. Gives the anchor, or nothing for a slot, if it did.
    pub async fn begin(&self, deployment: &Deployment) -> Result<Option<Option<Anchor>>> {
        if self.bookmark().await?.is_some() || self.slot().await?.is_some() {
            return Ok(None);
        }
        let bookmark = self.starting_now(deployment).await?;
        self.spool.begin(&self.deployment, &bookmark.to_json()).await.map(|()| Some(bookmark.anchor))
    }

    async fn starting_now(&self, deployment: &Deployment) -> Result<Bookmark> {
        Ok(match self.source.place_keeping() {
            PlaceKeeping::Slots(slots) => Bookmark::starting_at(slots.create_slot().await?, true, deployment),
            PlaceKeeping::Anchors(anchors) => Bookmark::anchored_at(anchors.anchor(None).await?, true, deployment),
        })
    }

    /// The first bookmark, for a reader that finds none. A slot that is there is taken as it stands.
    pub(super) async fn begin_or_adopt(&self, deployment: &Deployment) -> Result<Bookmark> {
        if self.slots().is_some() && !self.source.inspect(&[]).await?.has_publication {
            return Err(Error::unavailable("the database lacks the publication: run `afterword migrate`"));
        }
        match self.slot().await? {
            None => self.starting_now(deployment).await,
            Some(slot) => match slot.confirmed.filter(|_| slot.reader.is_none()) {
                Some(confirmed) => Ok(Bookmark::starting_at(confirmed, false, deployment)),
                None => Err(Error::unavailable("another program reads the slot, and it is taken over once that stops")),
            },
        }
    }

    async fn lead(&self) -> Result<Option<Lead>> {
        if self.has_stores { self.spool.lead().await } else { Ok(None) }
    }

    pub(super) async fn require_ownership(&self) -> Result<()> {
        match self.lead().await?.filter(|lead| lead.deployment != self.deployment) {
            Some(Lead { deployment, .. }) => {
                Err(Error::bad_input(format!("the slot `{}` is that of the deployment `{deployment}`", self.slot)))
            }
            None => Ok(()),
        }
    }

    /// Drops the slot and the bookmark, and takes them from an instance that has them. Says whether there was a slot.
    async fn clear(&self, lease: i64) -> Result<bool> {
        self.require_ownership().await?;
        let slot = self.slot().await?;
        if slot.as_ref().is_some_and(|slot| !slot.is_fit || slot.reader == Some(SlotReader::Other)) {
            return Err(Error::bad_input(format!("the slot `{}` is in use by another program", self.slot)));
        }
        if self.has_stores {
            let command = Bidder { instance: lease, label: "afterword log".into(), departed: Vec::new() };
            self.spool.take_lead(lease, &command, &self.deployment, true).await?;
        }
        if let Some(slots) = self.slots().filter(|_| slot.is_some()) {
            slots.evict_reader().await?;
            slots.drop_slot().await?;
        }
        if self.has_stores {
            self.spool.forget().await?;
        }
        Ok(slot.is_some())
    }

    /// Starts again with a new slot, or at a position of a log that has anchors. Without one, it starts from now.
    pub async fn reset(&self, deployment: &Deployment, at: Option<&str>) -> Result<()> {
        let (lease, mut chosen) = (fastrand::i64(1..), None);
        match (self.source.place_keeping(), at) {
            (PlaceKeeping::Slots(slots), None) => _ = super::publish(slots, &deployment.model).await?,
            (PlaceKeeping::Slots(_), Some(_)) => {
                return Err(Error::bad_input(
                    "PostgreSQL's log cannot be read from a chosen position: name an existing slot instead",
                ));
            }
            (PlaceKeeping::Anchors(anchors), _) => chosen = Some(anchors.anchor(at).await?),
        }
        self.clear(lease).await?;
        match chosen.map(|anchor| Bookmark::anchored_at(anchor, at.is_none(), deployment)) {
            Some(bookmark) => self.spool.begin(&self.deployment, &bookmark.to_json()).await?,
            None => _ = self.begin(deployment).await?,
        }
        self.spool.resign(lease).await
    }

    /// Says whether there was a slot.
    pub async fn remove(&self) -> Result<bool> {
        if let Some(lead) = self.lead().await?.filter(|lead| lead.is_live) {
            return Err(Error::bad_input(format!("the instance {} reads the slot: stop it first", lead.label)));
        }
        let lease = fastrand::i64(1..);
        let had_slot = self.clear(lease).await?;
        if self.has_stores {
            self.spool.resign(lease).await?;
        }
        Ok(had_slot)
    }
}
