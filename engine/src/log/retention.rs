//! Rolls old segments, hides what a topic's retention has let go, and deletes what is hidden.
//! All of this waits for the disk.

use std::sync::Arc;

use super::error::{Context, LogError};
use super::index::{self, IndexFile, TimeEntry};
use super::{Log, Thoroughness, files};
use crate::clock;
use crate::config::Retention;

/// A segment that lies wholly below the log start. They sort by how long they have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hidden {
    since_ms: i64,
    base_offset: i64,
    /// Whether it was the source that let it go. That may have been somebody's mistake.
    by_source: bool,
}

impl Log {
    /// Only a log that takes writes follows `retention`; a mirror follows its source's log start. What
    /// the source has deleted is kept for `delay_ms`.
    pub fn apply_retention(
        self: &Arc<Self>,
        retention: Retention,
        delay_ms: i64,
        now_ms: i64,
    ) -> Result<(), LogError> {
        if self.is_writable() {
            self.expire_producers(now_ms);
            let start = self.retained_from(retention, now_ms)?;
            if start > self.bounds().start {
                self.blocking_writer().delete_before(start);
            }
        }
        let must_roll = || {
            let summary = &self.contents().summary;
            let is_old = now_ms.saturating_sub(summary.active.started_ms) > retention.segment_ms;
            summary.active.size > 0 && (is_old || summary.start_offset == summary.end_offset)
        };
        // On a full disk the roll fails, and what follows makes room for it.
        let writer = must_roll()
            .then(|| self.blocking_writer())
            .filter(|_| must_roll() && !self.is_removed());
        let rolled = writer.map_or(Ok(()), |mut writer| writer.roll_now());
        self.note_hidden(now_ms);
        let mut due = self.hidden_segments();
        due.retain(|hidden| {
            !hidden.by_source || now_ms.saturating_sub(hidden.since_ms) >= delay_ms
        });
        self.delete_hidden(&due).and(rolled)
    }

    /// The base offset of the first segment that has to stay, as Kafka's `UnifiedLog` finds it.
    fn retained_from(&self, retention: Retention, now_ms: i64) -> Result<i64, LogError> {
        let contents = self.contents();
        let (summary, active) = (&contents.summary, &contents.summary.active);
        let sealed = contents.sealed_from(summary.start_offset).to_vec();
        let (active_base, active_size, active_ms, end) = (
            active.base_offset,
            active.size,
            active.latest.map_or(active.started_ms, |latest| latest.timestamp),
            summary.end_offset,
        );
        drop(contents);

        let has_expired = |greatest_ms: i64| {
            retention.ms.is_some_and(|ms| now_ms.saturating_sub(greatest_ms) > ms)
        };
        let mut left =
            sealed.iter().map(|segment| segment.size as u64).sum::<u64>() + active_size as u64;
        for segment in sealed {
            left -= segment.size as u64;
            let is_spare = retention.bytes.is_some_and(|bytes| left >= bytes);
            if !(is_spare
                || (retention.ms.is_some() && has_expired(self.greatest_ms(segment.base_offset)?)))
            {
                return Ok(segment.base_offset);
            }
        }
        Ok(if active_size > 0 && has_expired(active_ms) { end } else { active_base.min(end) })
    }

    /// The greatest timestamp of a sealed segment or, if its records have none, when it was written.
    pub(super) fn greatest_ms(&self, base_offset: i64) -> Result<i64, LogError> {
        let _files = self.read_files();
        if let Some(entry) =
            IndexFile::<TimeEntry>::open(&self.directory, base_offset, None)?.last()?
        {
            return Ok(entry.timestamp);
        }
        let path = files::segment_file(&self.directory, base_offset, files::LOG);
        path.metadata()
            .and_then(|metadata| metadata.modified())
            .map(clock::to_ms)
            .context("open", &path)
    }

    fn expire_producers(&self, now_ms: i64) {
        let contents = &mut *self.contents();
        contents.revision += u64::from(contents.summary.producers.expire(now_ms));
    }

    fn note_hidden(&self, now_ms: i64) {
        let contents = &mut *self.contents();
        let hidden = contents.sealed.len() - contents.needed_counts().0;
        let since = &mut contents.summary.hidden_since;
        let known = std::mem::take(since);
        since.extend(contents.sealed[..hidden].iter().map(|segment| {
            (segment.base_offset, *known.get(&segment.base_offset).unwrap_or(&now_ms))
        }));
        contents.revision += u64::from(*since != known);
    }

    /// The hidden segments that [`Log::apply_retention`] has seen.
    pub fn hidden_segments(&self) -> Vec<Hidden> {
        let contents = self.contents();
        let summary = &contents.summary;
        let hidden = summary.hidden_since.iter().map(|(&base_offset, &since_ms)| {
            let by_source = !summary.own || base_offset < summary.mirrored_start;
            Hidden { since_ms, base_offset, by_source }
        });
        hidden.collect()
    }

    /// Deletes those of `segments` that are still hidden.
    pub fn delete_hidden(self: &Arc<Self>, segments: &[Hidden]) -> Result<(), LogError> {
        if segments.is_empty() {
            return Ok(());
        }
        let _no_cut = self.blocking_writer();
        // The paths may belong to a new topic of the same name by now.
        if self.is_removed() {
            return Ok(());
        }
        // Recovery must not look for them, so the log start has to be on the disk first.
        self.sync(Thoroughness::Routine)?;
        for &Hidden { base_offset, .. } in segments {
            let (_no_reads, mut contents) = (self.change_files(), self.contents());
            let hidden = contents.sealed.len() - contents.needed_counts().0;
            if let Ok(at) = contents.sealed[..hidden]
                .binary_search_by_key(&base_offset, |sealed| sealed.base_offset)
            {
                contents.sealed.remove(at);
                contents.summary.hidden_since.remove(&base_offset);
                drop(contents);
                index::remove_segment(&self.directory, base_offset)?;
            }
        }
        Ok(())
    }
}
