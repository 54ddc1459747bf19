//! Keeps track of the *lone* records of a compacted topic: those that only one side has. There is no I/O.
//!
//! A lone record is harmless if its transaction is aborted, or if a later committed record has its key. A
//! lone tombstone or marker is harmless if the side that lacks it has nothing left that it was about.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use twox_hash::XxHash3_128;

use super::Which;
use crate::batch::Outcome;
use crate::batch::records::Record;

/// What one key costs at worst, in a table that is growing.
pub(super) const BYTES_PER_KEY: usize = 192;
/// Markers go missing only by a race or a fault, so a few of them tell enough.
const UNMARKED_MAX: usize = 1024;

pub(super) type Key = [u8; 16];

pub(super) fn hash(key: &[u8]) -> Key {
    XxHash3_128::oneshot(key).to_ne_bytes()
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Lone {
    pub(super) offset: i64,
    pub(super) holder: Which,
    pub(super) is_tombstone: bool,
    pub(super) is_transactional: bool,
}

/// What a record does for its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Lone(Which),
    /// It accounts for the key's earlier records, whichever side lacks them.
    Successor,
    /// It accounts only for those that the source lacks, since the copy does not have it.
    Uncopied,
}

/// What is known of one key.
#[derive(Clone, Copy, Debug, Default)]
struct Seen {
    /// The latest.
    lone: Option<Lone>,
    /// For each holder, the offset below which lone records are accounted for.
    explained: [i64; 2],
}

impl Seen {
    fn merge(&mut self, other: Self) {
        self.lone = self.lone.into_iter().chain(other.lone).max_by_key(|lone| lone.offset);
        self.explained = [0, 1].map(|side| self.explained[side].max(other.explained[side]));
    }

    fn unexplained(&self) -> Option<Lone> {
        self.lone.filter(|lone| lone.offset >= self.explained[lone.holder as usize])
    }
}

#[derive(Default)]
struct Watched {
    committed: Seen,
    /// How many open transactions have the key.
    waiting: u32,
}

#[derive(Default)]
struct Transaction {
    keys: HashMap<Key, Seen>,
    /// The base offset of its last batch that has records, on each side.
    last_batches: [Option<i64>; 2],
}

/// A side that had a transaction's batch at `batch`, and lacked its marker at `marker`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Unmarked {
    pub(super) side: Which,
    pub(super) batch: i64,
    pub(super) marker: i64,
}

/// What is not accounted for. Each can still be a cleaner's work between two reads.
#[derive(Default)]
pub(super) struct Doubts {
    pub(super) lone: HashMap<Key, Lone>,
    pub(super) unmarked: Vec<Unmarked>,
}

/// Show it the records of both sides in the order of their offsets.
#[derive(Default)]
pub(super) struct Ledger {
    keys: HashMap<Key, Watched>,
    /// By the ID that the producer has in the copy.
    transactions: HashMap<i64, Transaction>,
    /// How many keys those have together.
    pending: usize,
    /// Once set, lone records of further keys are left for another round.
    pub(super) is_full: bool,
    doubts: Doubts,
}

impl Ledger {
    pub(super) fn len(&self) -> usize {
        self.keys.len() + self.pending
    }

    /// Whether records that both sides have can matter.
    pub(super) fn is_watching(&self) -> bool {
        !self.keys.is_empty()
    }

    /// `producer` is there if the record belongs to a transaction.
    pub(super) fn add(&mut self, record: &Record<'_>, producer: Option<i64>, role: Role) {
        // A cleaner drops a record without a key.
        let Some(key) = record.key.map(hash) else { return };
        let (offset, is_tombstone) = (record.offset, record.value.is_none());
        let seen = match role {
            Role::Lone(holder) => {
                let lone =
                    Lone { offset, holder, is_tombstone, is_transactional: producer.is_some() };
                Seen { lone: Some(lone), ..Seen::default() }
            }
            Role::Successor => Seen { lone: None, explained: [offset; 2] },
            Role::Uncopied => Seen { lone: None, explained: [0, offset] },
        };
        let watched = match self.keys.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) if seen.lone.is_some() && !self.is_full => {
                new.insert(Watched::default())
            }
            Entry::Vacant(_) => return,
        };
        let Some(producer) = producer else { return self.settle(key, seen, 0) };
        let keys = &mut self.transactions.entry(producer).or_default().keys;
        let known = keys.entry(key).or_insert_with(|| {
            watched.waiting += 1;
            self.pending += 1;
            Seen::default()
        });
        known.merge(seen);
    }

    fn settle(&mut self, key: Key, seen: Seen, released: u32) {
        let Entry::Occupied(mut entry) = self.keys.entry(key) else { return };
        let watched = entry.get_mut();
        watched.committed.merge(seen);
        watched.waiting -= released;
        if watched.waiting == 0 && watched.committed.unexplained().is_none() {
            entry.remove();
        }
    }

    /// Notes that `side` has a transaction's batch with records at `offset`.
    pub(super) fn add_batch(&mut self, producer: i64, side: Which, offset: i64) {
        self.transactions.entry(producer).or_default().last_batches[side as usize] = Some(offset);
    }

    /// Takes a marker at `offset`, which one side can be `lacking`.
    pub(super) fn add_marker(
        &mut self,
        producer: i64,
        offset: i64,
        outcome: Outcome,
        lacking: Option<Which>,
    ) {
        let Some(transaction) = self.transactions.remove(&producer) else { return };
        let unmarked =
            lacking.filter(|_| self.doubts.unmarked.len() < UNMARKED_MAX).and_then(|side| {
                Some(Unmarked {
                    side,
                    batch: transaction.last_batches[side as usize]?,
                    marker: offset,
                })
            });
        self.doubts.unmarked.extend(unmarked);
        self.pending -= transaction.keys.len();
        for (key, seen) in transaction.keys {
            self.settle(key, if outcome == Outcome::Commit { seen } else { Seen::default() }, 1);
        }
    }

    /// Stops watching the keys that end in a tombstone, since what follows does not excuse an older value.
    pub(super) fn set_tombstones_aside(&mut self) {
        self.keys.retain(|key, watched| {
            let lone = watched.committed.lone.filter(|it| it.is_tombstone && watched.waiting == 0);
            lone.map(|lone| self.doubts.lone.insert(*key, lone)).is_none()
        });
    }

    /// No cleaner touches a transaction that is open, so nothing accounts for its lone records.
    pub(super) fn into_doubts(mut self) -> Doubts {
        let committed =
            self.keys.iter().filter_map(|(key, it)| Some((*key, it.committed.unexplained()?)));
        self.doubts.lone.extend(committed);
        for (key, seen) in self.transactions.into_values().flat_map(|it| it.keys) {
            let open = seen.lone.map(|lone| Lone { is_tombstone: false, ..lone });
            open.into_iter().for_each(|lone| _ = self.doubts.lone.entry(key).or_insert(lone));
        }
        self.doubts
    }
}
