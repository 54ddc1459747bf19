//! Cuts off the end of a log, after saving it. All of this waits for the disk.
//!
//! The cut takes effect with the checkpoint that describes the shorter log and says `cutting`. The
//! files are brought in line afterwards, by recovery if need be.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use kmirror_io::{Appender, Frozen, disk};

use super::contents::{ActiveSegment, Summary};
use super::error::{Context, LogError};
use super::index::{self, Aborted, Index, OffsetEntry, TimeEntry};
use super::own::EPOCH_STEP;
use super::saving::{Tally, saved_directory, sync_saved};
use super::transactions::OpenTransactions;
use super::writer::Tip;
use super::{Log, Thoroughness, Writer, files};
use crate::crash;

/// How long readers get to let go of a segment before it is copied instead of shortened.
const READERS_WAIT: Duration = Duration::from_millis(100);

/// Lies beside the saved segments if some are known to be damaged, and says where.
const DAMAGE_FILE: &str = "damage.txt";

/// What a cut would remove.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    /// Where the log would end, or `None` if it would be emptied.
    pub end: Option<i64>,
    pub first_offset: i64,
    /// Markers do not count.
    pub records: u64,
    /// Whether `records` is only an upper bound.
    pub estimated: bool,
    pub bytes: u64,
    pub saved_in: PathBuf,
}

/// The first batch that a cut removes.
#[derive(Clone, Copy)]
struct Point {
    /// As in [`Loss`].
    end: Option<i64>,
    segment_base: i64,
    position: usize,
}

impl Log {
    /// Where a cut at `offset` falls. One at or below the log start, like `None`, empties the log.
    fn cut_point(&self, offset: Option<i64>) -> Result<Option<Point>, LogError> {
        // The records of a tail are cut on its replicas.
        if self.is_tail() {
            return Ok(None);
        }
        let bounds = self.bounds();
        if let Some(offset) = offset.filter(|&offset| offset > bounds.start) {
            let Some((segment_base, position, header)) = self.locate(offset)? else {
                return Ok(None);
            };
            // Compaction may have removed older records in favour of those that would be cut.
            if header.base_offset > bounds.start
                && header.last_offset >= self.contents().summary.cleaned.cuttable_from()
            {
                return Ok(Some(Point {
                    end: Some(header.base_offset.min(offset)),
                    segment_base,
                    position,
                }));
            }
        }
        let contents = self.contents();
        let segment_base = contents.segments().next().expect("there is the active one").0;
        Ok(contents.summary.positioned.then_some(Point { end: None, segment_base, position: 0 }))
    }

    /// What a cut at `offset` would remove, if anything. It counts records in at most `budget` bytes.
    pub fn measure_cut(
        &self,
        offset: Option<i64>,
        budget: usize,
    ) -> Result<Option<Loss>, LogError> {
        let Some(point) = self.cut_point(offset)? else { return Ok(None) };
        let bounds = self.bounds();
        let first_offset = point.end.unwrap_or(bounds.start);
        let mut tally = Tally::new(first_offset..bounds.end, budget);
        match self.scan(first_offset..bounds.end, |batch| Ok(tally.add(&batch.header))) {
            Err(LogError::Corrupt { offset, .. }) => tally.give_up_at(offset),
            scanned => _ = scanned?,
        }
        let sizes: usize = self
            .contents()
            .segments()
            .filter(|&(base, _)| base >= point.segment_base)
            .map(|(_, size)| size)
            .sum();
        let bytes = sizes.saturating_sub(point.position) as u64;
        Ok(Some(tally.loss(point.end, bytes, self.saved_directory())))
    }

    fn saved_directory(&self) -> PathBuf {
        saved_directory(&self.directory, self.topic_id, self.bounds().leader_epoch)
    }

    /// Whole segments are linked, which takes no space.
    fn save_from(&self, point: Point) -> Result<(), LogError> {
        let saved = self.saved_directory();
        let segments: Vec<_> = self
            .contents()
            .segments()
            .filter(|&(base, size)| base >= point.segment_base && size > 0)
            .collect();
        for &(base, _) in &segments {
            fs::create_dir_all(&saved).context("create", &saved)?;
            let partial = point.end.filter(|_| base == point.segment_base && point.position > 0);
            let from = files::segment_file(&self.directory, base, files::LOG);
            let to = files::segment_file(&saved, partial.unwrap_or(base), files::LOG);
            files::remove(&to)?;
            let copy = || {
                let mut file = File::open(&from)?;
                file.seek(SeekFrom::Start(point.position as u64))?;
                disk::replace(&to, file)
            };
            if partial.is_some() { copy() } else { fs::hard_link(&from, &to) }
                .context("save", &to)?;
        }
        if segments.is_empty() {
            return Ok(());
        }
        self.list_saved_damage(point, &saved)?;
        sync_saved(&saved)
    }

    /// Damage is saved as it is, and never stops a cut. What is copied, and not just linked, is checked.
    fn list_saved_damage(&self, point: Point, saved: &Path) -> Result<(), LogError> {
        if let Some(from) = point.end.filter(|_| point.position > 0) {
            // What it finds is on record.
            let _ = self.scan_stored(from..i64::MAX, |batch| {
                let checked = batch.header.verify(batch.bytes).map(ControlFlow::Continue);
                checked.map_err(|cause| self.damaged_batch(&batch.header, &cause))
            });
        }
        let mut known = self.contents().summary.damage.clone();
        known.retain(|damage| Some(damage.offsets.end) > point.end);
        let text: String = known.iter().map(|it| format!("{}\n", self.error_of(it))).collect();
        let path = saved.join(DAMAGE_FILE);
        if text.is_empty() {
            Ok(())
        } else {
            disk::replace(&path, text.as_bytes()).context("write", &path)
        }
    }

    /// The summary of the log as it was before the batch at `point`.
    fn summary_before(&self, point: Point) -> Result<Summary, LogError> {
        let now = self.contents().summary.clone();
        let Some(end) = point.end else {
            return Ok(Summary {
                epoch_floor: now.leader_epoch(),
                own: now.own,
                ..Summary::default()
            });
        };
        let (directory, base) = (&self.directory, point.segment_base);
        let times = Index::stored_before(directory, base, |entry: &TimeEntry| entry.offset < end)?;
        let mut active = ActiveSegment {
            base_offset: base,
            size: point.position,
            started_ms: now.active.started_ms,
            latest: times.last(),
            offsets: Index::stored_before(directory, base, |entry: &OffsetEntry| {
                entry.offset < end
            })?,
            times,
            aborted: Index::stored_before(directory, base, |entry: &Aborted| {
                entry.last_offset < end
            })?,
        };
        self.scan_stored(active.offsets.last().map_or(base, |entry| entry.offset)..end, |batch| {
            active.note_timestamp(&batch.header);
            Ok(ControlFlow::Continue(()))
        })?;

        let mut open: OpenTransactions = now
            .open_transactions
            .iter()
            .filter(|open| open.first_offset < end)
            .collect::<Vec<_>>()
            .into();
        // A marker that is cut opens its transaction again, and only reading says where that began.
        if now.unfinished_from.is_none_or(|from| from > end) && now.has_markers {
            open = self.open_after(base..end)?;
        }
        let mut summary = Summary {
            end_offset: end,
            epoch_floor: now.leader_epoch(),
            open_transactions: open,
            active,
            ..now
        };
        (summary.unfinished_from, summary.producers) = (None, Default::default());
        summary.damage.retain(|damage| damage.offsets.start < end);
        summary.epochs.forget_from(end);
        summary.source_epochs.forget_from(end);
        Ok(summary)
    }
}

impl Writer {
    /// Ends the log at `offset`, rounded down to the start of a batch, or with `None` empties it.
    pub fn cut(&mut self, offset: Option<i64>) -> Result<(), LogError> {
        let log = std::sync::Arc::clone(&self.log);
        self.finish_cut()?;
        let Some(point) = log.cut_point(offset)? else { return Ok(()) };
        self.clear_runway()?;
        log.sync(Thoroughness::Complete)?;
        log.save_from(point)?;
        crash::point();
        let summary = Summary { cutting: true, ..log.summary_before(point)? };
        let base = summary.active.base_offset;
        let path = files::segment_file(&log.directory, base, files::LOG);
        let kept =
            File::options().append(true).create(true).open(&path).and_then(|_| Frozen::open(&path));
        let kept = kept.context("open", &path)?.prefix(summary.active.size);
        {
            let (_no_reads, _no_sync, mut contents) =
                (log.change_files(), log.durable(), log.contents());
            contents.sealed.retain(|sealed| sealed.base_offset < base);
            (contents.summary, contents.active_bytes) = (summary, kept);
            contents.next_generation();
            contents.raise_epoch(EPOCH_STEP);
        }
        self.finish_cut()
    }

    /// Does what is left of a cut, if one is under way.
    pub(super) fn finish_cut(&mut self) -> Result<(), LogError> {
        let log = std::sync::Arc::clone(&self.log);
        let Some(active) = Some(&log.contents().summary)
            .filter(|summary| summary.cutting)
            .map(|summary| summary.active.clone())
        else {
            return Ok(());
        };
        log.sync(Thoroughness::Routine)?;
        crash::point();
        let path = files::segment_file(&log.directory, active.base_offset, files::LOG);
        // A file that has been sealed, or linked among what was saved, must stay as it is.
        let mut in_place = self.tip.file.path() == path && active.size > 0;
        let deadline = Instant::now() + READERS_WAIT;
        while in_place && self.tip.file.is_shared() {
            in_place = Instant::now() < deadline;
            std::thread::sleep(Duration::from_millis(1));
        }
        cut_files(&log.directory, &active, in_place)?;
        crash::point();
        let mut file = Appender::open(path.clone(), active.size).context("open", &path)?;
        let mut contents = log.contents();
        // Whoever has read during this cut may still hold those pages at the next.
        file.count_as_shared(&contents.active_bytes);
        (contents.summary.cutting, contents.active_bytes) = (false, file.frozen().clone());
        contents.require_checkpoint();
        drop(contents);
        *self.tip = Tip::new(file);
        log.sync(Thoroughness::Routine)
    }
}

/// Makes the files end as `active` says, durably.
pub(super) fn cut_files(
    directory: &Path,
    active: &ActiveSegment,
    in_place: bool,
) -> Result<(), LogError> {
    let base = active.base_offset;
    for later in files::list_segments(directory)?.keys().filter(|&&later| later > base) {
        index::remove_segment(directory, *later)?;
    }
    let path = files::segment_file(directory, base, files::LOG);
    let shorten = || {
        let file = File::options().read(true).write(true).open(&path)?;
        let metadata = file.metadata()?;
        match metadata.len() > active.size as u64 {
            // A snapshot may have a link to it.
            true if in_place && metadata.nlink() == 1 => {
                file.set_len(active.size as u64).and_then(|()| disk::sync_file(&file))
            }
            true => disk::replace(&path, file.take(active.size as u64)),
            false => disk::sync_file(&file),
        }
    };
    shorten().context("cut", &path)?;
    if active.size == 0 && base == 0 {
        OpenTransactions::default().store(directory, base)?;
    }
    active.trim_indexes(directory)?;
    disk::sync(directory).context("sync", directory)
}
