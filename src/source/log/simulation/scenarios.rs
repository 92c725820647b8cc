//! Hand-written tests for sequences of faults that are too rare for a short random run to hit.

use std::sync::Arc;

use super::database::Database;
use crate::event::{Audience, Event, Lsn};
use crate::source::log::checkpoint::{Checkpoint, DATABASE_REWOUND, LastCommit, TableRecord};
use crate::source::log::snapshot::SnapshotKind;
use crate::source::log::stream_position::StreamPosition;

/// Returns a fresh capture with the first snapshot of `a` pending, and a log that ended at 10.
fn fresh() -> StreamPosition {
    let mut record = TableRecord::default();
    record.snapshots.request(SnapshotKind::WHOLE_TABLE, false);
    let tables = Arc::new([("a".to_owned(), Arc::new(record))].into());
    let mut position =
        StreamPosition::new(Checkpoint { is_starting: true, tables, ..Checkpoint::default() }, Vec::new());
    position.set_fresh_until(Lsn(10));
    position
}

fn read_commit(position: &mut StreamPosition, lsn: u64) -> bool {
    position.begin(LastCommit { lsn: Lsn(lsn), micros: Some(1), binlog_position: None });
    let is_sent = position.admits("a", Lsn(lsn).into());
    position.advance(Lsn(lsn + 1).into());
    is_sent
}

#[test]
fn a_stopped_table_catches_up_on_no_change_that_is_left_to_its_snapshot() {
    let mut position = fresh();
    position.stop("a", String::new());
    assert!(!read_commit(&mut position, 5));
    position.resume_stopped();
    assert!(!position.needs_new_stream());
}

#[test]
fn a_change_that_may_have_been_sent_before_a_crash_is_not_left_to_the_snapshot() {
    let mut position = StreamPosition::new(fresh().checkpoint, Vec::new());
    position.set_fresh_until(Lsn(20));
    assert_eq!([9, 10].map(|lsn| read_commit(&mut position, lsn)), [false, true]);
}

#[test]
fn a_first_snapshot_becomes_a_resync_if_consumers_are_ahead_of_the_checkpoint() {
    let mut stored = fresh().checkpoint;
    let mut position = fresh();
    position.advance(Lsn(10).into());
    stored.restore_sent(position.checkpoint.sent.merged_with(&stored.sent));
    let checkpoint = StreamPosition::new(stored, Vec::new()).checkpoint;
    assert_eq!(checkpoint.tables["a"].snapshots.first().unwrap().kind, SnapshotKind::RESYNC);
}

#[test]
fn a_log_that_ends_where_the_last_commit_began_has_gone_back() {
    let mut position = fresh();
    let mut database = Database::default();
    read_commit(&mut position, 12);
    let gaps = [12, 13].map(|end| {
        database.end = end;
        position.checkpoint.gap_reason(Some(&database.slot()))
    });
    assert_eq!(gaps, [Some(DATABASE_REWOUND), None]);
}

#[test]
fn a_reads_sequence_rises_after_the_position_has_moved_back() {
    let mut position = fresh();
    read_commit(&mut position, 12);
    let sequences = [false, true].map(|moves_back| {
        assert!(!moves_back || position.resume_slot(Lsn(0)));
        let mut events = [Event::default()];
        position.assign_positions("a", &mut events, Audience::All, 0);
        events[0].sequence().to_string()
    });
    assert!(sequences[0] < sequences[1], "{sequences:?}");
}
