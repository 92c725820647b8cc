//! Compact sets of row keys and of event ids, by which the log's change sets and holds are indexed.
//!
//! A member is one bit of a 63-bit word. Consecutive event ids share a word, and so do keys that differ only in the
//! last digits of a number, so a statement that changes a million rows with serial keys takes 16,000 words.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::event::stable_hash;

/// One less than a `bigint` has, since MySQL's bit operators make a negative number unsigned.
const BITS_PER_WORD: i64 = 63;

/// What a stored bitmap contains, and what its owner is. The numbers are stored.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bitmap {
    /// The keys of the rows that a change set changed.
    SetKeys = 1,
    /// The keys whose later events a hold blocks.
    HeldKeys = 2,
    /// The ids of the events in a hold's queue.
    Queue = 3,
    /// The ids of the events that will never be sent. The owner is the block of an undo that restored their rows,
    /// or else the change set whose undo or rejection did that.
    Suppressed = 4,
    /// The keys of the rows in one block of an undo's `RestoredRow`s.
    RestoredKeys = 5,
    /// The ids of the journal entries that such a block reverses.
    Reversed = 6,
    /// The ids of the held events that were given the values of such a block's rows.
    Corrected = 7,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Member {
    pub word: i64,
    pub mask: i64,
}

impl Member {
    pub fn event(id: i64) -> Self {
        Self { word: id.div_euclid(BITS_PER_WORD), mask: 1 << id.rem_euclid(BITS_PER_WORD) }
    }

    /// `table` is the table's `hash_name`, which survives a rename.
    pub fn key(table: &str, subject: &str) -> Self {
        KeyHasher::default().member(table, subject)
    }

    /// Returns the two members of `Bitmap::HeldKeys` that stand for a whole table, and equal no key: the hold has an
    /// event of the table, and the hold has a barrier of it.
    pub fn of_table(table: &str) -> [Self; 2] {
        ["has an event", "has a barrier"].map(|fact| Self { word: stable_hash([table, fact]), mask: 1 })
    }
}

/// Turns keys into members. It remembers the last word, since the rows of a statement often share it.
#[derive(Default)]
pub struct KeyHasher {
    last: Option<(String, String, i64, i64)>,
}

impl KeyHasher {
    pub fn member(&mut self, table: &str, subject: &str) -> Member {
        // Leading zeros stay in the prefix, so that `007` and `7` differ.
        let digits = subject.bytes().rev().take(18).take_while(u8::is_ascii_digit).count();
        let number = subject[subject.len() - digits..].trim_start_matches('0');
        let prefix = &subject[..subject.len() - number.len()];
        let Member { word: group, mask } = Member::event(number.parse().unwrap_or(0));
        if let Some((.., word)) = self.last.as_ref().filter(|it| (&*it.0, &*it.1, it.2) == (table, prefix, group)) {
            return Member { word: *word, mask };
        }
        let word = stable_hash([table, prefix, itoa::Buffer::new().format(group)]);
        self.last = Some((table.to_owned(), prefix.to_owned(), group, word));
        Member { word, mask }
    }
}

/// Some words of bitmaps, keyed by their kind, their number and their owner.
#[derive(Default)]
pub struct Bitmaps(pub BTreeMap<(Bitmap, i64, i64), i64>);

impl Bitmaps {
    pub fn insert(&mut self, kind: Bitmap, owner: i64, member: Member) {
        self.insert_word((kind, member.word, owner), member.mask);
    }

    pub fn insert_word(&mut self, key: (Bitmap, i64, i64), bits: i64) {
        *self.0.entry(key).or_default() |= bits;
    }

    /// Adds the words of `other` that have this kind and number.
    pub fn copy_word(&mut self, other: &Self, kind: Bitmap, word: i64) {
        for (&key, &bits) in other.0.range((kind, word, i64::MIN)..=(kind, word, i64::MAX)) {
            self.insert_word(key, bits);
        }
    }

    /// Returns those of the `owners` whose bitmap has the member, in ascending order.
    pub fn owners_among(
        &self,
        kind: Bitmap,
        member: Member,
        owners: RangeInclusive<i64>,
    ) -> impl DoubleEndedIterator<Item = i64> {
        let words = self.0.range((kind, member.word, *owners.start())..=(kind, member.word, *owners.end()));
        words.filter(move |(_, bits)| *bits & member.mask != 0).map(|((.., owner), _)| *owner)
    }

    pub fn owners(&self, kind: Bitmap, member: Member) -> impl DoubleEndedIterator<Item = i64> {
        self.owners_among(kind, member, i64::MIN..=i64::MAX)
    }

    pub fn contains(&self, kind: Bitmap, member: Member) -> bool {
        self.owners(kind, member).next().is_some()
    }

    /// Returns each member of bitmaps of event ids, with its owner.
    pub fn events(&self) -> impl Iterator<Item = (i64, i64)> {
        self.0.iter().flat_map(|(&(_, word, owner), &bits)| {
            (0..BITS_PER_WORD)
                .filter(move |bit| bits >> bit & 1 == 1)
                .map(move |bit| (word * BITS_PER_WORD + bit, owner))
        })
    }
}

#[test]
fn each_key_has_a_member_of_its_own_and_neighbours_share_a_word() {
    let keys = [
        "",
        "0",
        "00",
        "7",
        "007",
        "70",
        "-7",
        "a7",
        "1:7",
        "17",
        "é",
        "9999999999999999999999",
        "999999999999999999999",
    ];
    let mut hasher = KeyHasher::default();
    let members = std::collections::HashSet::<_>::from_iter(keys.map(|key| hasher.member("s.t", key)));
    assert_eq!(members.len(), keys.len());
    assert!(
        keys.iter()
            .all(|key| members.contains(&Member::key("s.t", key)) && !members.contains(&Member::key("s.u", key)))
    );
    assert_eq!(Member::key("s.t", "4:63").word, Member::key("s.t", "4:125").word);
}
