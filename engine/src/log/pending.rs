//! The batches of a tail that its replicas lack. They are in memory, under a limit for the whole node.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;

use super::ReadRequest;
use crate::batch;

/// A fetch asks for what brings a partition up to this. With half of it pending, there is none.
const BYTES_MAX: usize = 8 << 20;
/// Past this for all partitions together, only those that have nothing pending are fetched.
const ALL_BYTES_MAX: usize = 256 << 20;
/// Past this, such a partition keeps only its share of an answer that was asked for earlier.
const ALL_BYTES_HARD_MAX: usize = 2 * ALL_BYTES_MAX;
/// Past this, nothing is taken, since a batch can be much larger than a share.
const ALL_BYTES_CEILING: usize = 4 * ALL_BYTES_MAX;
const SHARE_BYTES_MIN: usize = 64 << 10;
/// A follower's default `replica.fetch.max.bytes`, so that it gets one piece at a time, without a copy.
const PIECE_BYTES: usize = 1 << 20;

/// The bytes that all tails of a node hold. Each has a clone.
#[derive(Clone, Default)]
pub(super) struct Total(Arc<AtomicUsize>);

pub(super) struct Pending {
    total: Total,
    /// The end offset and the batches of each append.
    pieces: VecDeque<(i64, Bytes)>,
    bytes: usize,
    /// Only the replicas have what lies below.
    pub(super) held_from: i64,
}

impl Pending {
    pub(super) fn new(total: Total, held_from: i64) -> Self {
        Self { total, pieces: VecDeque::new(), bytes: 0, held_from }
    }

    pub(super) fn push(&mut self, end: i64, piece: Bytes) {
        self.bytes += piece.len();
        self.total.0.fetch_add(piece.len(), Ordering::Relaxed);
        self.pieces.push_back((end, piece));
    }

    pub(super) fn release(&mut self, offset: i64) {
        while let Some((end, piece)) = self.pieces.pop_front_if(|(end, _)| *end <= offset) {
            (self.held_from, self.bytes) = (end, self.bytes - piece.len());
            self.total.0.fetch_sub(piece.len(), Ordering::Relaxed);
        }
    }

    fn is_past(&self, all_bytes: usize) -> bool {
        self.total.0.load(Ordering::Relaxed) >= all_bytes
    }

    fn share(&self) -> usize {
        (ALL_BYTES_MAX / Arc::strong_count(&self.total.0)).clamp(SHARE_BYTES_MIN, BYTES_MAX)
    }

    pub(super) fn is_full(&self) -> bool {
        self.is_past(ALL_BYTES_CEILING)
            || self.bytes >= if self.is_past(ALL_BYTES_MAX) { 1 } else { BYTES_MAX / 2 }
    }

    pub(super) fn fetch_bytes_max(&self) -> usize {
        match self.is_past(ALL_BYTES_MAX) {
            true => self.share(),
            false => BYTES_MAX - self.bytes.min(BYTES_MAX / 2) / PIECE_BYTES * PIECE_BYTES,
        }
    }

    /// How much to append at once, or zero to drop the rest of the answer.
    pub(super) fn piece_bytes(&self) -> usize {
        match self.is_past(ALL_BYTES_HARD_MAX) {
            true if self.is_past(ALL_BYTES_CEILING) => 0,
            true => self.share().saturating_sub(self.bytes).min(PIECE_BYTES),
            false => PIECE_BYTES,
        }
    }

    /// The whole batches below `limit` that `request` is answered with, as parts to be joined.
    pub(super) fn read(&self, request: ReadRequest, limit: i64) -> Vec<Bytes> {
        let first = self.pieces.partition_point(|&(end, _)| end <= request.offset);
        let mut pieces = self.pieces.range(first..).take_while(|&&(end, _)| end <= limit);
        let Some((_, piece)) = pieces.next() else { return Vec::new() };
        let from = first.checked_sub(1).map_or(self.held_from, |before| self.pieces[before].0);
        // The headers are no longer in the CPU's cache, and mostly the piece goes as it is.
        let fits = request.offset <= from && piece.len() <= request.max_bytes;
        let (mut start, mut len) = (0, if fits { piece.len() } else { 0 });
        for header in batch::batches(&piece[len..]).map_while(Result::ok).map(|batch| batch.header)
        {
            if header.last_offset < request.offset {
                start += header.size;
            } else if len + header.size <= request.max_bytes || (len == 0 && request.at_least_one) {
                len += header.size;
            } else {
                return vec![piece.slice(start..start + len)];
            }
        }
        let mut parts = vec![piece.slice(start..)];
        // A copy is worth it only for a follower that would otherwise get little.
        if len < request.max_bytes / 2 {
            parts.extend(pieces.map(|(_, piece)| piece.clone()).take_while(|piece| {
                len += piece.len();
                len <= request.max_bytes
            }));
        }
        parts
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.release(i64::MAX);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::Header;

    /// Pieces of two batches of one record, from offset 0 to 6, and the size of a batch.
    fn three_pieces() -> (Pending, usize) {
        let batch = |offset| {
            let mut bytes = batch::abort_marker(0, 1, 0);
            Header::parse(&bytes).unwrap().unwrap().set_base_offset(&mut bytes, offset);
            bytes
        };
        let mut pending = Pending::new(Total::default(), 0);
        for first in [0, 2, 4] {
            pending.push(first + 2, [batch(first), batch(first + 1)].concat().into());
        }
        (pending, batch(0).len())
    }

    #[test]
    fn a_read_has_whole_batches_in_order_within_its_limits() {
        let (mut pending, size) = three_pieces();
        let read = |pending: &Pending, offset, max_bytes, at_least_one, limit| {
            let request = ReadRequest { offset, max_bytes, at_least_one, committed: false };
            let bytes = pending.read(request, limit).concat();
            batch::batches(&bytes).map(|it| it.unwrap().header.base_offset).collect::<Vec<_>>()
        };
        assert_eq!(read(&pending, 1, 100 * size, false, 6), [1, 2, 3, 4, 5]);
        assert_eq!(read(&pending, 1, 100 * size, false, 4), [1, 2, 3]);
        assert_eq!(read(&pending, 1, 4 * size, false, 6), [1, 2, 3]);
        assert_eq!(read(&pending, 2, 1, true, 6), [2]);
        assert_eq!(read(&pending, 2, 1, false, 6), [0; 0]);
        pending.release(3);
        assert_eq!((pending.held_from, pending.bytes), (2, 4 * size));
        assert_eq!(read(&pending, 3, 100 * size, false, 6), [3, 4, 5]);
    }

    #[test]
    fn stalled_replicas_bound_the_memory_and_stop_no_other_partition() {
        let total = Total::default();
        let mut all: Vec<_> = (0..2000).map(|_| Pending::new(total.clone(), 0)).collect();
        let zeros = Bytes::from(vec![0; PIECE_BYTES]);
        // Each gets the largest answer, which was asked for before anything was pending.
        for pending in &mut all {
            while pending.bytes < BYTES_MAX && pending.piece_bytes() > 0 {
                pending.push(1, zeros.slice(..pending.piece_bytes()));
            }
        }
        assert!(all.iter().all(Pending::is_full));
        assert!(!all[0].is_past(ALL_BYTES_HARD_MAX + ALL_BYTES_MAX));
        all[0].release(1);
        assert!(!all[0].is_full() && all[0].piece_bytes() >= SHARE_BYTES_MIN);
        (0..1024).for_each(|_| all[1].push(1, zeros.clone()));
        assert!(all[0].is_full() && all[0].piece_bytes() == 0);
        drop(all);
        assert_eq!(total.0.load(Ordering::Relaxed), 0);
    }
}
