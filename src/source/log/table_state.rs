//! The state of one captured table, and its one transition function. No I/O.
//!
//! The stream is shared by all tables. A table whose changes must wait is passed over while the others go on: the log
//! keeps its changes, and the stream later starts again from the first of them, for that table alone.
//!
//! Invariant: every change of a table before `TableState::unsent`, or else before the checkpoint's position, has been
//! sent, and no later one has.

use crate::event::Position;

#[derive(Clone, Debug, PartialEq)]
pub enum TableState {
    /// A snapshot is pending. A table starts here, and comes back when one is requested or interrupted.
    NeedsSnapshot(ChangeFlow),
    /// The snapshot coordinator has started its first pending snapshot. At most one table is in this state.
    Snapshotting(ChangeFlow),
    /// Its changes from a position on were passed over, and may be sent now.
    CatchingUp {
        from: Position,
        /// The open stream started early enough to give them.
        is_in_stream: bool,
    },
    /// Its changes are sent as they come.
    Streaming,
    /// No event can safely be made of its changes. New rules or a new schema resume it.
    Stopped { unsent: Option<Position>, cause: String },
}

/// What becomes of a table's changes while it has a snapshot pending.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChangeFlow {
    Sent,
    /// They wait for the snapshot. This is the first of them, once one has come.
    Deferred(Option<Position>),
}

pub enum Transition {
    /// The stream passed over the change at this position.
    ChangePassedOver(Position),
    SnapshotRequested,
    SnapshotStarted,
    /// The snapshot cannot remember any more of the table's changes.
    SnapshotOverflowed,
    /// It is complete, or was interrupted.
    SnapshotEnded,
    Stop(String),
    Resume,
    /// A new stream starts, early enough for every table that is catching up.
    StreamStarted,
    /// The stream is at `cursor`, and the tables that are not behind are at `position`.
    StreamAdvanced {
        cursor: Position,
        position: Position,
    },
    /// The log has no change at this position or later that was read, and is read again from there.
    MovedBack(Position),
}

/// What a transition depends on, beside the state.
#[derive(Clone, Copy)]
pub struct TableFacts {
    pub has_pending_snapshot: bool,
    /// It is an application's outbox, whose existing rows must all be sent before its new ones.
    pub is_relayed: bool,
}

impl TableState {
    /// The state of a table that is neither stopped nor being read.
    pub fn at_rest(unsent: Option<Position>, facts: TableFacts) -> Self {
        match (unsent, facts.has_pending_snapshot) {
            (_, true) if facts.is_relayed => Self::NeedsSnapshot(ChangeFlow::Deferred(unsent)),
            (Some(from), _) => Self::CatchingUp { from, is_in_stream: false },
            (None, true) => Self::NeedsSnapshot(ChangeFlow::Sent),
            (None, false) => Self::Streaming,
        }
    }

    pub fn after(mut self, transition: Transition, facts: TableFacts) -> Self {
        use ChangeFlow::{Deferred, Sent};
        use Transition::*;

        let unsent = self.unsent();
        match (transition, &mut self) {
            (ChangePassedOver(at), Self::NeedsSnapshot(Deferred(first)) | Self::Snapshotting(Deferred(first)))
            | (ChangePassedOver(at), Self::Stopped { unsent: first, .. }) => _ = first.get_or_insert(at),
            (ChangePassedOver(_), state) => assert!(state.unsent().is_some(), "a change would be lost"),

            (SnapshotRequested, Self::Streaming) | (SnapshotEnded, Self::Snapshotting(_)) => {
                return Self::at_rest(unsent, facts);
            }
            (SnapshotStarted, Self::NeedsSnapshot(flow)) => return Self::Snapshotting(*flow),
            (SnapshotStarted, state) => unreachable!("a snapshot starts for a table that is {state:?}"),
            (SnapshotOverflowed, Self::Snapshotting(flow @ Sent)) => *flow = Deferred(None),

            (Stop(cause), _) => return Self::Stopped { unsent, cause },
            (Resume, Self::Stopped { .. }) => return Self::at_rest(unsent, facts),

            (StreamStarted, Self::CatchingUp { is_in_stream, .. }) => *is_in_stream = true,
            (StreamAdvanced { cursor, position }, Self::CatchingUp { from, is_in_stream: true }) => {
                *from = cursor.max(*from);
                if *from >= position {
                    return Self::at_rest(None, facts);
                }
            }
            (MovedBack(to), Self::CatchingUp { from, .. } | Self::Stopped { unsent: Some(from), .. })
            | (MovedBack(to), Self::NeedsSnapshot(Deferred(Some(from))) | Self::Snapshotting(Deferred(Some(from)))) => {
                *from = to.min(*from);
            }

            (SnapshotRequested | SnapshotOverflowed | SnapshotEnded | Resume, _)
            | (StreamStarted | StreamAdvanced { .. } | MovedBack(_), _) => {}
        }
        self
    }

    /// Its first change that is still to be sent, if the other tables have gone on without it.
    pub fn unsent(&self) -> Option<Position> {
        match self {
            Self::Streaming | Self::NeedsSnapshot(ChangeFlow::Sent) | Self::Snapshotting(ChangeFlow::Sent) => None,
            Self::NeedsSnapshot(ChangeFlow::Deferred(unsent))
            | Self::Snapshotting(ChangeFlow::Deferred(unsent))
            | Self::Stopped { unsent, .. } => *unsent,
            Self::CatchingUp { from, .. } => Some(*from),
        }
    }

    /// Whether the open stream's changes of it are sent, as far as they are new.
    pub fn sends_changes(&self) -> bool {
        match self {
            Self::Streaming => true,
            Self::NeedsSnapshot(flow) | Self::Snapshotting(flow) => *flow == ChangeFlow::Sent,
            Self::CatchingUp { is_in_stream, .. } => *is_in_stream,
            Self::Stopped { .. } => false,
        }
    }
}
