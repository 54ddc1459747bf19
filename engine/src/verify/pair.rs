//! Compares two batches that have an offset in common. There is no I/O.

use std::cmp::Ordering;

use super::{Finding, Which};
use crate::batch::records::{Record, Records};
use crate::batch::{Batch, BatchError, Header, ProducerIdMap};

/// How a copy may differ from its source.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    /// Two replicas of one copy have none.
    pub(super) producer_ids: Option<ProducerIdMap>,
    /// Whether some batches may have been mirrored the other way.
    pub(super) has_failed_back: bool,
    pub(super) is_compacted: bool,
    /// Whether the two logs go their own ways past the common point.
    pub(super) has_parted: bool,
    /// How many keys are kept track of at once.
    pub(super) keys_max: usize,
}

impl Rules {
    /// The ID that the producer of a batch has in the copy.
    pub(super) fn producer_of(&self, header: &Header, holder: Which) -> i64 {
        let ids = self.producer_ids.filter(|_| holder == Which::Source);
        ids.map_or(header.producer_id, |ids| ids.map(header))
    }

    /// Checks what neither mirroring nor compaction may change.
    pub(super) fn check_headers(&self, source: &Header, copy: &Header) -> Result<(), Finding> {
        let expected = self.producer_of(source, Which::Source);
        let is_original = || {
            self.has_failed_back
                && self.producer_ids.is_some_and(|ids| ids.map(copy) == source.producer_id)
        };
        let range = |it: &Header| (it.base_offset, it.last_offset);
        let kind = |it: &Header| (it.is_transactional(), it.is_control(), it.has_log_append_time());
        let sequence = |it: &Header| (it.producer_epoch, it.base_sequence);
        let what = if range(source) != range(copy) {
            let [(from, to), (copy_from, copy_to)] = [source, copy].map(range);
            format!(
                "the source's batch has the offsets {from} to {to}, and the copy's {copy_from} to {copy_to}"
            )
        } else if kind(source) != kind(copy) {
            "the batches are of different kinds".into()
        } else if copy.producer_id != expected && !is_original() {
            format!(
                "the copy's batch has the producer ID {}, where {expected} belongs",
                copy.producer_id
            )
        } else if sequence(source) != sequence(copy) {
            "the batches have different producer epochs or sequence numbers".into()
        } else {
            return Ok(());
        };
        Err(Finding::Differs { offset: source.base_offset.min(copy.base_offset), what })
    }
}

pub(super) fn undecodable(header: &Header, cause: &BatchError) -> Finding {
    Finding::Unknown(format!("the batch at offset {} cannot be read: {cause}", header.base_offset))
}

/// Shows `visit` each record of `batch`.
pub(super) fn each_record(
    batch: Batch<'_>,
    mut visit: impl FnMut(&Record<'_>),
) -> Result<(), Finding> {
    let mut walk = || Records::of(batch)?.iter().try_for_each(|record| record.map(|it| visit(&it)));
    walk().map_err(|cause| undecodable(&batch.header, &cause))
}

/// Shows `visit` each record of up to two batches, with the side that has it if only one does. Those that both
/// have must be the same.
pub(super) fn merge_records(
    batches: [Option<Batch<'_>>; 2],
    mut visit: impl FnMut(&Record<'_>, Option<Which>) -> Result<(), Finding>,
) -> Result<(), Finding> {
    let Some(first) = batches[0].or(batches[1]) else { return Ok(()) };
    let failed = |cause| undecodable(&first.header, &cause);
    let [source, copy] = batches.map(|batch| batch.map(Records::of).transpose().map_err(failed));
    let both = [source?, copy?];
    let mut rests =
        both.each_ref().map(|records| records.iter().flat_map(Records::iter).peekable());
    loop {
        let [source, copy] =
            rests.each_mut().map(|rest| rest.peek().cloned().transpose().map_err(failed));
        let (record, holder) = match (source?, copy?) {
            (None, None) => return Ok(()),
            (Some(source), None) => (source, Some(Which::Source)),
            (None, Some(copy)) => (copy, Some(Which::Copy)),
            (Some(source), Some(copy)) => match source.offset.cmp(&copy.offset) {
                Ordering::Less => (source, Some(Which::Source)),
                Ordering::Greater => (copy, Some(Which::Copy)),
                Ordering::Equal => match source.difference(&copy) {
                    None => (source, None),
                    Some(part) => {
                        let what = format!("the records have different {part}");
                        return Err(Finding::Differs { offset: source.offset, what });
                    }
                },
            },
        };
        visit(&record, holder)?;
        for side in Which::BOTH.into_iter().filter(|&side| holder != Some(side.other())) {
            rests[side as usize].next();
        }
    }
}
