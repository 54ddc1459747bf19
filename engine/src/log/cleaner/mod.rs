//! Compaction, by the rules of Kafka's `Cleaner`. It runs in the background and waits for the disk.
//!
//! One pass notes the latest offset of each key in the part that is not clean yet, as far as its memory
//! reaches. Then it writes every segment up to there again, oldest first and small ones joined, without
//! what has been superseded. `filter` decides about each batch, and `swap` puts the result in place.

mod filter;
mod latest;
mod swap;

use std::collections::HashSet;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use filter::Filter;
use latest::LatestOffsets;
use serde::{Deserialize, Serialize};
pub(super) use swap::{Rewrite, finish_swap};

use super::transactions::OpenTransactions;
use super::{AbortedSet, Log, LogError, Pace, Thoroughness};
use crate::batch::{Batch, BatchError};
use crate::config::Cleaning;

/// How far a log has been compacted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Cleaned {
    /// Below this offset, no key has two records.
    pub(super) until: i64,
    /// Records below this offset may have superseded others that are gone.
    pub(super) touched_until: i64,
    /// Markers below this offset may have decided which records are gone.
    #[serde(default)]
    relied_until: i64,
    /// When the first tombstone or marker that was kept may go.
    horizon_ms: Option<i64>,
    /// The offsets whose segments are being replaced by the one that has been written for them.
    pub(super) swapping: Option<Range<i64>>,
}

impl Cleaned {
    /// A cut below this offset could take away the reason for which a record was removed.
    pub(super) fn cuttable_from(&self) -> i64 {
        self.touched_until.max(self.relied_until)
    }
}

/// A sealed segment, with the offsets up to the next one.
#[derive(Clone)]
struct Span {
    offsets: Range<i64>,
    size: usize,
}

/// What a pass knows from its start.
struct Pass<'a> {
    log: &'a Arc<Log>,
    stop: &'a AtomicBool,
    /// Changes if the log is cut meanwhile.
    generation: u64,
}

impl Log {
    /// Makes one pass if one is due, with at most `memory` bytes for keys. It ends early if `stop` is set.
    pub fn clean(
        self: &Arc<Self>,
        policy: Cleaning,
        memory: usize,
        now_ms: i64,
        stop: &AtomicBool,
    ) -> Result<(), LogError> {
        let turn = Arc::clone(&self.contents().rewriting).try_lock_owned();
        // A pass would stop at the damage, or go by a wrong index and make that final.
        if turn.is_err() || !self.damage().is_empty() {
            return Ok(());
        }
        let (cleaned, start, generation, mut spans) = {
            let contents = self.contents();
            // After a swap that failed, recovery needs the work directory as it is.
            contents.check_writes()?;
            let bounds = contents.summary.bounds();
            let spans = contents.sealed_from(bounds.start).iter().map_while(|sealed| {
                // What an open transaction will come to is not known.
                let end = contents
                    .segment_after(sealed.base_offset)
                    .filter(|&end| end <= bounds.stable)?;
                Some(Span { offsets: sealed.base_offset..end, size: sealed.size })
            });
            (
                contents.summary.cleaned.clone(),
                bounds.start,
                contents.generation,
                spans.collect::<Vec<_>>(),
            )
        };
        let dirty_from = cleaned.until.max(start);
        let mut ripe = spans.partition_point(|span| span.offsets.end <= dirty_from);
        while let Some(span) = spans.get(ripe)
            && (policy.lag_ms_min == 0
                || now_ms.saturating_sub(self.greatest_ms(span.offsets.start)?)
                    >= policy.lag_ms_min)
        {
            ripe += 1;
        }
        spans.truncate(ripe);
        if spans.is_empty()
            || stop.load(Ordering::Relaxed)
            || !self.is_due(&spans, &cleaned, dirty_from, policy, now_ms)?
        {
            return Ok(());
        }
        // The files of an earlier swap may be written over only once a checkpoint says that it is over.
        self.sync(Thoroughness::Routine)?;

        let (mut pass, markers_end) = (Pass { log: self, stop, generation }, self.markers_end());
        let filter = Filter::new(policy, cleaned.until, now_ms, self.begun_hidden(&spans[0])?);
        let Some(mut filter) = pass.survey(&spans, dirty_from, memory, filter)? else {
            return Ok(());
        };
        spans.retain(|span| span.offsets.start < filter.until);
        let groups = join_small(&spans, self.segment_bytes());
        for (index, offsets) in groups.iter().enumerate() {
            let Some(rewrite) = pass.rewrite(&spans, offsets, &mut filter)? else { break };
            let is_last = index + 1 == groups.len();
            let progress = |cleaned: &mut Cleaned| {
                cleaned.touched_until = cleaned.touched_until.max(filter.until);
                cleaned.relied_until = cleaned.relied_until.max(markers_end);
                if is_last {
                    (cleaned.until, cleaned.horizon_ms) =
                        (cleaned.until.max(filter.until), filter.next_horizon_ms);
                }
            };
            let Some(generation) = rewrite.swap_in(pass.generation, progress)? else { break };
            pass.generation = generation;
        }
        Ok(())
    }

    /// The producers of the transactions that reach from a hidden segment into `first`. Their markers
    /// stay for as long as those records can be undeleted.
    fn begun_hidden(&self, first: &Span) -> Result<HashSet<i64>, LogError> {
        let (_files, base) = (self.read_files(), first.offsets.start);
        if self.contents().sealed.first().is_none_or(|oldest| oldest.base_offset >= base) {
            return Ok(HashSet::new());
        }
        let open = OpenTransactions::load(&self.directory, base)?;
        Ok(open.iter().map(|open| open.producer_id).collect())
    }

    /// No marker lies from this offset on. A failover never cuts below it.
    fn markers_end(&self) -> i64 {
        let summary = &self.contents().summary;
        if summary.has_markers { summary.unfinished_from.unwrap_or(summary.end_offset) } else { 0 }
    }

    fn is_due(
        &self,
        spans: &[Span],
        cleaned: &Cleaned,
        dirty_from: i64,
        policy: Cleaning,
        now_ms: i64,
    ) -> Result<bool, LogError> {
        let size = |from| {
            spans
                .iter()
                .filter(|span| span.offsets.end > from)
                .map(|span| span.size as f64)
                .sum::<f64>()
        };
        let (dirty, all) = (size(dirty_from), size(0));
        if cleaned.horizon_ms.is_some_and(|horizon_ms| horizon_ms <= now_ms)
            || (dirty > 0.0 && dirty >= all * policy.dirty_ratio)
        {
            return Ok(true);
        }
        let oldest = if dirty > 0.0 && policy.lag_ms_max < i64::MAX {
            self.locate(dirty_from)?
        } else {
            None
        };
        Ok(oldest.is_some_and(|(.., header)| {
            now_ms.saturating_sub(header.max_timestamp) > policy.lag_ms_max
        }))
    }
}

/// The offsets of runs of segments that together fit in one.
fn join_small(spans: &[Span], segment_bytes: usize) -> Vec<Range<i64>> {
    let mut groups: Vec<Span> = Vec::new();
    for span in spans {
        match groups.last_mut() {
            Some(last)
                if last.size + span.size <= segment_bytes
                    && span.offsets.end - last.offsets.start <= i32::MAX.into() =>
            {
                (last.offsets.end, last.size) = (span.offsets.end, last.size + span.size);
            }
            _ => groups.push(span.clone()),
        }
    }
    groups.into_iter().map(|group| group.offsets).collect()
}

impl Pass<'_> {
    /// Shows `visit` the checked batches of one segment. Returns false if it or `stop` has broken off.
    fn walk(
        &self,
        span: &Span,
        mut visit: impl FnMut(Batch<'_>, &AbortedSet) -> Result<ControlFlow<()>, Fault>,
    ) -> Result<bool, LogError> {
        let aborted = {
            let _files = self.log.read_files();
            self.log.aborted_between(span.offsets.start, span.offsets.end, Pace::Patient)
        };
        let aborted = AbortedSet::new(aborted.map_err(super::ReadError::into_log_error)?);
        self.log.scan_stored(span.offsets.clone(), |batch| {
            if self.stop.load(Ordering::Relaxed) {
                return Ok(ControlFlow::Break(()));
            }
            // A damaged batch must not get a new and valid CRC.
            let visited = batch
                .header
                .verify(batch.bytes)
                .map_err(Fault::from)
                .and_then(|()| visit(batch, &aborted));
            visited.map_err(|fault| match fault {
                Fault::Batch(cause) => self.log.damaged_batch(&batch.header, &cause),
                Fault::Log(error) => error,
            })
        })
    }

    /// Learns the latest offset of each key, and each producer's last batch.
    fn survey(
        &self,
        spans: &[Span],
        dirty_from: i64,
        memory: usize,
        mut filter: Filter,
    ) -> Result<Option<Filter>, LogError> {
        let mut latest = LatestOffsets::new(dirty_from, memory);
        filter.until = spans.last().map_or(0, |span| span.offsets.end);
        for span in spans {
            let whole = self.walk(span, |batch, aborted| {
                if batch.header.last_offset >= dirty_from
                    && !aborted.covers(&batch.header)
                    && !latest.add(batch)?
                {
                    filter.until = batch.header.base_offset;
                    return Ok(ControlFlow::Break(()));
                }
                filter.note_producer(&batch.header);
                Ok(ControlFlow::Continue(()))
            })?;
            if !whole {
                break;
            }
        }
        filter.latest = latest.finish();
        Ok((!self.stop.load(Ordering::Relaxed)).then_some(filter))
    }

    /// Writes one segment for the `spans` within `offsets`, unless told to stop.
    fn rewrite(
        &self,
        spans: &[Span],
        offsets: &Range<i64>,
        filter: &mut Filter,
    ) -> Result<Option<Rewrite>, LogError> {
        let Some(mut rewrite) = Rewrite::start(Arc::clone(self.log), offsets.clone())? else {
            return Ok(None);
        };
        let first = spans.partition_point(|span| span.offsets.start < offsets.start);
        let mut dropped_last = None;
        for span in spans[first..].iter().take_while(|span| span.offsets.start < offsets.end) {
            let whole = self.walk(span, |batch, aborted| {
                let verdict = filter.judge(batch, aborted)?;
                match &verdict.bytes {
                    Some(bytes) => rewrite.push(bytes, verdict.aborted)?,
                    None => filter::keep_header(batch, dropped_last.get_or_insert_default()),
                }
                dropped_last.take_if(|_| verdict.bytes.is_some());
                Ok(ControlFlow::Continue(()))
            })?;
            if !whole {
                return Ok(None);
            }
        }
        // The last batch stays, if only empty, so that a reader is led to the end of the segment.
        dropped_last.map_or(Ok(()), |header| rewrite.push(&filter::emptied(&header), None))?;
        rewrite.finish().map(Some)
    }
}

enum Fault {
    Batch(BatchError),
    Log(LogError),
}

impl From<BatchError> for Fault {
    fn from(cause: BatchError) -> Self {
        Self::Batch(cause)
    }
}

impl From<LogError> for Fault {
    fn from(error: LogError) -> Self {
        Self::Log(error)
    }
}

#[cfg(test)]
mod tests;
