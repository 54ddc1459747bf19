//! Decides what compaction leaves of each batch. There is no I/O.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::latest::LatestOffsets;
use crate::batch::records::Records;
use crate::batch::{Batch, BatchError, HEADER_SIZE, Header, rebuild};
use crate::config::Cleaning;
use crate::log::index::Aborted;
use crate::log::producers::EXPIRY_MS;
use crate::log::transactions::{self, AbortedSet};

/// What is left of a batch.
pub(super) struct Verdict<'a> {
    pub(super) bytes: Option<Cow<'a, [u8]>>,
    /// The entry of the transaction index that goes with it.
    pub(super) aborted: Option<Aborted>,
}

/// Show it the batches of one pass in order.
pub(super) struct Filter {
    pub(super) latest: LatestOffsets,
    /// `latest` knows nothing from this offset on, so batches there stay as they are.
    pub(super) until: i64,
    /// The earliest delete horizon among what has been kept.
    pub(super) next_horizon_ms: Option<i64>,
    /// Below this offset, an earlier pass has been.
    cleaned_until: i64,
    now_ms: i64,
    new_horizon_ms: i64,
    /// The base offset of each live producer's last batch, and whether that is data.
    last_batches: HashMap<i64, (i64, bool)>,
    /// The producers whose present transaction still has a batch.
    with_data: HashSet<i64>,
}

impl Filter {
    /// `with_data` are the producers whose transactions have batches before those that it is shown.
    pub(super) fn new(
        policy: Cleaning,
        cleaned_until: i64,
        now_ms: i64,
        with_data: HashSet<i64>,
    ) -> Self {
        Self {
            latest: LatestOffsets::default(),
            until: 0,
            next_horizon_ms: None,
            cleaned_until,
            now_ms,
            new_horizon_ms: now_ms.saturating_add(policy.delete_retention_ms),
            last_batches: HashMap::new(),
            with_data,
        }
    }

    /// A broker learns a producer's sequence number and epoch from its last data or, failing that, marker.
    pub(super) fn note_producer(&mut self, header: &Header) {
        if header.producer_id >= 0 && self.now_ms.saturating_sub(header.max_timestamp) < EXPIRY_MS {
            let batch = (header.base_offset, !header.is_control());
            let last = self.last_batches.entry(header.producer_id).or_insert(batch);
            *last = if batch.1 || !last.1 { batch } else { *last };
        }
    }

    pub(super) fn judge<'a>(
        &mut self,
        batch: Batch<'a>,
        aborted: &AbortedSet,
    ) -> Result<Verdict<'a>, BatchError> {
        let header = batch.header;
        let entry = aborted.find(&header);
        let marks = entry.filter(|entry| entry.last_offset == header.last_offset);
        if header.base_offset >= self.until {
            return Ok(Verdict { bytes: Some(batch.bytes.into()), aborted: marks });
        }
        // A horizon that came with the batch is the source's, and this log's readers have not had the time.
        let horizon = header.delete_horizon().filter(|_| header.last_offset < self.cleaned_until);
        let has_expired = horizon.is_some_and(|horizon_ms| horizon_ms <= self.now_ms);
        self.with_data.extend(transactions::is_data(&header).then_some(header.producer_id));
        let is_spent_marker =
            batch.outcome()?.is_some() && !self.with_data.remove(&header.producer_id);

        let is_superseded = !header.is_control() && self.latest.rules_out(&header);
        let records = (!is_superseded).then(|| Records::of(batch)).transpose()?;
        let mut kept = records.iter().flat_map(Records::iter).collect::<Result<Vec<_>, _>>()?;
        let is_latest = self.latest.test(&header);
        kept.retain(|record| match header.is_control() {
            true => !(is_spent_marker && has_expired),
            false => {
                entry.is_none() && is_latest(record) && !(record.value.is_none() && has_expired)
            }
        });
        let waits = if header.is_control() {
            is_spent_marker && !kept.is_empty()
        } else {
            kept.iter().any(|record| record.value.is_none())
        };
        let horizon = waits.then(|| horizon.unwrap_or(self.new_horizon_ms));
        self.next_horizon_ms = self.next_horizon_ms.into_iter().chain(horizon).min();

        let is_last = self
            .last_batches
            .get(&header.producer_id)
            .is_some_and(|&(offset, _)| offset == header.base_offset);
        let bytes = match kept.len() {
            0 if !is_last => None,
            count
                if count == header.record_count as usize && horizon == header.delete_horizon() =>
            {
                Some(batch.bytes.into())
            }
            _ => Some(rebuild(batch, &kept, horizon)?.into()),
        };
        Ok(Verdict { bytes, aborted: marks.filter(|_| !is_spent_marker) })
    }
}

/// Remembers enough of `batch` for [`emptied`].
pub(super) fn keep_header(batch: Batch<'_>, header: &mut Vec<u8>) {
    header.clear();
    header.extend_from_slice(&batch.bytes[..HEADER_SIZE]);
}

/// The batch that has this header, without its records.
pub(super) fn emptied(bytes: &[u8]) -> Vec<u8> {
    let header = Header::parse(bytes).ok().flatten().expect("the header has been parsed before");
    rebuild(Batch { header, bytes }, &[], None).expect("nothing is compressed")
}
