//! The state machine of one captured table: needs a snapshot, snapshotting, catching up, streaming or stopped. No I/O.
//!
//! All tables share one replication stream. If a table's changes must wait, they are skipped while the other tables
//! continue. The log retains them, and the stream later restarts from the first skipped change, for that table alone.
//!
//! Invariant: every change of a table before `TableState::unsent` (or the checkpoint's position, if that is `None`) has
//! been sent, and no later change has.

use crate::event::Position;

#[derive(Clone, Debug, PartialEq)]
pub enum TableState {
    /// A snapshot is pending. A table starts here, and returns here when a snapshot is requested or interrupted.
    NeedsSnapshot(ChangeFlow),
    /// The coordinator is running the table's first pending snapshot, or a backfill. At most one table is in this state.
    Snapshotting(ChangeFlow),
    /// The table's changes were skipped starting at `from`, and may be sent now.
    CatchingUp {
        from: Position,
        /// The open stream started early enough to include those changes.
        is_in_stream: bool,
    },
    /// The table's changes are sent as they arrive.
    Streaming,
    /// The table's changes cannot safely be turned into events. A reload of the rules or the schema resumes it.
    Stopped { unsent: Option<Position>, cause: String },
}

/// What happens to a table's changes while it has a snapshot pending.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChangeFlow {
    Sent,
    /// The changes wait for the snapshot. Contains the position of the first, once one has arrived.
    Waiting(Option<Position>),
}

pub enum Transition {
    /// The stream skipped the table's change at this position.
    ChangeSkipped(Position),
    SnapshotRequested,
    SnapshotStarted,
    /// A backfill begins to read a table that is `Streaming`. It ends like a snapshot.
    BackfillStarted,
    /// The snapshot's overlay is full, so it cannot record more of the table's changes.
    SnapshotOverflowed,
    /// The snapshot is complete, or was interrupted.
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
    /// The position was rewound to here. No change at or after it had been read.
    Rewound(Position),
}

/// What a transition depends on besides the state.
#[derive(Clone, Copy)]
pub struct TableContext {
    pub has_pending_snapshot: bool,
    /// The table is an application's outbox, whose existing rows must all be sent before its new ones.
    pub is_relayed: bool,
}

impl TableState {
    /// Returns the state of a table that is neither stopped nor snapshotting.
    pub fn idle(unsent: Option<Position>, context: TableContext) -> Self {
        match (unsent, context.has_pending_snapshot) {
            (_, true) if context.is_relayed => Self::NeedsSnapshot(ChangeFlow::Waiting(unsent)),
            (Some(from), _) => Self::CatchingUp { from, is_in_stream: false },
            (None, true) => Self::NeedsSnapshot(ChangeFlow::Sent),
            (None, false) => Self::Streaming,
        }
    }

    /// Returns the state after the transition.
    pub fn after(mut self, transition: Transition, context: TableContext) -> Self {
        use ChangeFlow::{Sent, Waiting};
        use Transition::*;

        let unsent = self.unsent();
        match (transition, &mut self) {
            (ChangeSkipped(at), Self::NeedsSnapshot(Waiting(first)) | Self::Snapshotting(Waiting(first)))
            | (ChangeSkipped(at), Self::Stopped { unsent: first, .. }) => _ = first.get_or_insert(at),
            (ChangeSkipped(_), state) => assert!(state.unsent().is_some(), "a change would be lost"),

            (SnapshotRequested, Self::Streaming) | (SnapshotEnded, Self::Snapshotting(_)) => {
                return Self::idle(unsent, context);
            }
            (SnapshotStarted, Self::NeedsSnapshot(flow)) => return Self::Snapshotting(*flow),
            (BackfillStarted, Self::Streaming) => return Self::Snapshotting(Sent),
            (SnapshotStarted | BackfillStarted, state) => {
                unreachable!("a snapshot starts for a table that is {state:?}")
            }
            (SnapshotOverflowed, Self::Snapshotting(flow @ Sent)) => *flow = Waiting(None),

            (Stop(cause), _) => return Self::Stopped { unsent, cause },
            (Resume, Self::Stopped { .. }) => return Self::idle(unsent, context),

            (StreamStarted, Self::CatchingUp { is_in_stream, .. }) => *is_in_stream = true,
            (StreamAdvanced { cursor, position }, Self::CatchingUp { from, is_in_stream: true }) => {
                *from = cursor.max(*from);
                if *from >= position {
                    return Self::idle(None, context);
                }
            }
            (Rewound(to), Self::CatchingUp { from, .. } | Self::Stopped { unsent: Some(from), .. })
            | (Rewound(to), Self::NeedsSnapshot(Waiting(Some(from))) | Self::Snapshotting(Waiting(Some(from)))) => {
                *from = to.min(*from);
            }

            (SnapshotRequested | SnapshotOverflowed | SnapshotEnded | Resume, _)
            | (StreamStarted | StreamAdvanced { .. } | Rewound(_), _) => {}
        }
        self
    }

    /// Returns the table's first unsent change, if the stream has moved on without this table.
    pub fn unsent(&self) -> Option<Position> {
        match self {
            Self::Streaming | Self::NeedsSnapshot(ChangeFlow::Sent) | Self::Snapshotting(ChangeFlow::Sent) => None,
            Self::NeedsSnapshot(ChangeFlow::Waiting(unsent))
            | Self::Snapshotting(ChangeFlow::Waiting(unsent))
            | Self::Stopped { unsent, .. } => *unsent,
            Self::CatchingUp { from, .. } => Some(*from),
        }
    }

    /// Returns whether the table's changes in the open stream are sent, unless they were sent before.
    pub fn sends_changes(&self) -> bool {
        match self {
            Self::Streaming => true,
            Self::NeedsSnapshot(flow) | Self::Snapshotting(flow) => *flow == ChangeFlow::Sent,
            Self::CatchingUp { is_in_stream, .. } => *is_in_stream,
            Self::Stopped { .. } => false,
        }
    }
}
