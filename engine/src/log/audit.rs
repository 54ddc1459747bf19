//! Checks a segment's indexes, which have no checksums, against its batches.

use std::collections::VecDeque;

use super::contents::Contents;
use super::error::LogError;
use super::index::{Aborted, Entry, Index, IndexFile, OffsetEntry, TimeEntry};
use super::transactions::OpenTransactions;
use super::{Log, files};
use crate::batch::Batch;

/// The entries of a segment's three indexes.
pub(super) struct Indexes {
    pub(super) offsets: Vec<OffsetEntry>,
    times: Vec<TimeEntry>,
    pub(super) aborted: Vec<Aborted>,
    /// The extensions of those that cannot be read.
    unreadable: Vec<&'static str>,
}

impl Indexes {
    /// `contents` is let go before the files are read, so the caller must keep those from changing.
    pub(super) fn read(
        log: &Log,
        contents: std::sync::MutexGuard<'_, Contents>,
        base: i64,
    ) -> Self {
        let active = &contents.summary.active;
        let active = (active.base_offset == base).then(|| active.clone());
        drop(contents);
        let (active, mut unreadable) = (active.as_ref(), Vec::new());
        Self {
            offsets: entries(log, base, active.map(|it| &it.offsets), &mut unreadable),
            times: entries(log, base, active.map(|it| &it.times), &mut unreadable),
            aborted: entries(log, base, active.map(|it| &it.aborted), &mut unreadable),
            unreadable,
        }
    }
}

fn entries<E: Entry>(
    log: &Log,
    base: i64,
    active: Option<&Index<E>>,
    unreadable: &mut Vec<&'static str>,
) -> Vec<E> {
    let file = IndexFile::open(&log.directory, base, active.map(|index| index.stored_count));
    let stored: Result<_, LogError> = file.and_then(|file| file.read(0, u64::MAX));
    let mut all = stored.inspect_err(|_| unreadable.push(E::EXTENSION)).unwrap_or_default();
    all.extend(active.iter().flat_map(|index| &index.recent));
    all
}

/// Show it the batches of one segment in order. The offset and time indexes may leave batches out.
pub(super) struct Audit {
    offsets: VecDeque<OffsetEntry>,
    times: VecDeque<TimeEntry>,
    aborted: VecDeque<Aborted>,
    open: OpenTransactions,
    /// In a compacted segment, only transactions that start here or later are sure to have their entries,
    /// and those may have lost their first batches.
    compacted_from: Option<i64>,
    /// The extensions of the files that are wrong.
    wrong: Vec<&'static str>,
}

impl Audit {
    pub(super) fn new(log: &Log, base: i64, indexes: &Indexes) -> Self {
        let (open, mut wrong) =
            (OpenTransactions::load(&log.directory, base), indexes.unreadable.clone());
        // The two are written anew together.
        wrong.extend(open.is_err().then_some(files::ABORTED));
        Self {
            offsets: indexes.offsets.clone().into(),
            times: indexes.times.clone().into(),
            aborted: indexes.aborted.clone().into(),
            open: open.unwrap_or_default(),
            compacted_from: (base < log.contents().summary.cleaned.touched_until).then_some(base),
            wrong,
        }
    }

    fn require(&mut self, holds: bool, extension: &'static str) {
        if !holds && !self.wrong.contains(&extension) {
            self.wrong.push(extension);
        }
    }

    pub(super) fn add(&mut self, position: usize, batch: Batch<'_>) {
        let (header, offset) = (&batch.header, batch.header.last_offset);
        while let Some(entry) = self.offsets.pop_front_if(|entry| entry.offset <= offset) {
            self.require(entry == OffsetEntry { offset, position }, OffsetEntry::EXTENSION);
        }
        while let Some(entry) = self.times.pop_front_if(|entry| entry.offset <= offset) {
            let expected = TimeEntry { timestamp: header.max_timestamp, offset };
            self.require(entry == expected, TimeEntry::EXTENSION);
        }
        let expected = self.open.index(header, batch.outcome().ok().flatten());
        let stored = self.aborted.pop_front_if(|entry| entry.last_offset <= offset);
        let holds = match (self.compacted_from, stored) {
            (None, _) => stored == expected,
            (Some(base), None) => expected.is_none_or(|entry| entry.first_offset < base),
            (Some(base), Some(entry)) => {
                let first = expected.map(|it| it.first_offset).filter(|&first| first >= base);
                (entry.producer_id, entry.last_offset) == (header.producer_id, offset)
                    && entry.first_offset <= first.unwrap_or(offset)
            }
        };
        self.require(holds, files::ABORTED);
    }

    /// The extensions of the indexes that are wrong, once the last batch has been shown.
    pub(super) fn finish(mut self) -> Vec<&'static str> {
        self.require(self.offsets.is_empty(), OffsetEntry::EXTENSION);
        self.require(self.times.is_empty(), TimeEntry::EXTENSION);
        self.require(self.aborted.is_empty(), files::ABORTED);
        self.wrong
    }
}
