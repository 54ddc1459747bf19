//! Follows one partition's committed records, on the caller's thread.

use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, Weak};

use kmirror_io::Pool;
use tokio::sync::{Notify, watch};

use super::Batches;
use crate::destination::Catalog;
use crate::id::TopicPartition;
use crate::log::{self, AbortedSet, Cursor, DataDirectory, Log, Pace, ReadRequest};

/// Little enough to be in the CPU's cache still, after its CRCs have been checked.
const READ_BYTES: usize = 512 << 10;
/// Enough to be worth the way to another thread, and to the disk.
const COLD_READ_BYTES: usize = 4 << 20;

/// Why a partition cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// Records have been deleted before they were read, or a log that is not a mirror's ends earlier.
    #[error("offset {position} is outside the log, which has {offsets:?}; seek to go on")]
    OutOfRange {
        /// The reader's position.
        position: i64,
        /// What can be read.
        offsets: Range<i64>,
    },
    /// `--truncate` has taken back records that the reader has passed.
    #[error(
        "the log has been cut at offset {offset}, and may get other records from there on; seek to go on"
    )]
    Cut {
        /// The first offset that is gone.
        offset: i64,
    },
    /// The topic has been deleted.
    #[error("the topic has been deleted")]
    Deleted,
    /// The disk has failed, or a file is damaged.
    #[error("{0}")]
    Storage(String),
    /// A producer has written a batch whose records make no sense.
    #[error("the batch at offset {offset} cannot be decoded: {cause}")]
    Malformed {
        /// Its first offset.
        offset: i64,
        /// What is wrong with it.
        cause: String,
    },
    /// The node has joined a cluster, and keeps no records.
    #[error("a joined node keeps no records; read them from the cluster with a Kafka client")]
    Joined,
    /// The node has stopped.
    #[error("the node has stopped")]
    Stopped,
}

type ColdRead =
    Pin<Box<dyn Future<Output = (Result<log::Read, log::ReadError>, Cursor)> + Send + Sync>>;

/// What a read needs of its node. No other node can change the files while this lives.
pub struct Lease {
    pub directory: DataDirectory,
    pub pool: Pool,
}

/// Reads one partition as a `read_committed` consumer does, but straight from the log's pages.
///
/// ```no_run
/// # async fn follow(node: &kmirror_engine::Node, saved: i64) -> Result<(), kmirror_engine::ReadError> {
/// let mut reader = node.reader("orders", 0)?;
/// reader.seek(saved);
/// loop {
///     let batches = reader.read().await?;
///     let bytes: usize = batches.iter().map(|batch| batch.bytes().len()).sum();
///     println!("{bytes} bytes; resume at {}", batches.offsets().end);
/// }
/// # }
/// ```
pub struct Reader {
    partition: TopicPartition,
    catalog: watch::Receiver<Arc<Catalog>>,
    lease: Weak<Lease>,
    /// There once the partition has been found. Another of the same name is not this one.
    log: Option<Arc<Log>>,
    position: Option<i64>,
    /// The log's epoch at the last read. If it ends below the position, there has been a cut.
    epoch: Option<i32>,
    cursor: Cursor,
    /// A read from this offset that waits for the disk. It outlasts a caller who gives up.
    cold: Option<(i64, ColdRead)>,
    appended: Arc<Notify>,
}

impl Reader {
    pub(crate) fn new(
        partition: TopicPartition,
        catalog: watch::Receiver<Arc<Catalog>>,
        lease: Weak<Lease>,
    ) -> Self {
        let (cursor, appended) = (Cursor::checking(), Arc::default());
        Self {
            partition,
            catalog,
            lease,
            log: None,
            position: None,
            epoch: None,
            cursor,
            cold: None,
            appended,
        }
    }

    /// Makes the next read start at `offset`. Without this, the first starts where the log does.
    pub fn seek(&mut self, offset: i64) {
        (self.position, self.epoch, self.cold) = (Some(offset), None, None);
    }

    /// Where the next read starts, after a seek or a read.
    pub fn position(&self) -> Option<i64> {
        self.position
    }

    /// The offsets that can be read now: from the log's start to its last stable offset. There are none
    /// until the partition exists and its copy has begun.
    pub fn offsets(&self) -> Option<Range<i64>> {
        let log = self.find_log().ok()??;
        log.position().map(|_| log.bounds()).map(|bounds| bounds.start..bounds.stable)
    }

    /// Returns the next batches, and moves past them. It waits if there are none yet, also for the
    /// partition to appear, and for a copy to reach the position. Cancel safe.
    ///
    /// After an error the position is unchanged.
    pub async fn read(&mut self) -> Result<Batches, ReadError> {
        // Or a long backlog would keep a Tokio thread from its other tasks.
        tokio::task::coop::consume_budget().await;
        loop {
            self.catalog.mark_unchanged();
            let lease = self.lease.upgrade().filter(|_| self.catalog.has_changed().is_ok());
            let lease = lease.ok_or(ReadError::Stopped)?;
            self.log = self.find_log()?;
            if let Some(batches) = self.try_read(lease).await? {
                return Ok(batches);
            }
            tokio::select! {
                () = self.appended.notified() => {}
                _ = self.catalog.changed() => {}
            }
        }
    }

    fn find_log(&self) -> Result<Option<Arc<Log>>, ReadError> {
        let found = || self.catalog.borrow().partition(&self.partition).cloned();
        let log = self.log.clone().map(Ok).or_else(found).transpose();
        log.map_err(|error| ReadError::Storage(error.to_string()))
    }

    /// Without batches, `appended` is notified when the log next changes.
    async fn try_read(&mut self, lease: Arc<Lease>) -> Result<Option<Batches>, ReadError> {
        let Some(log) = self.log.clone() else { return Ok(None) };
        // Watching comes before reading, so that no append can fall between the two.
        let start = log.watch(&self.appended).start;
        let offset = self.position.unwrap_or(start);
        let read = self.read_at(&log, offset, &lease).await;
        // And this comes after it, so that a read never continues across a cut.
        self.check_continuity(&log, offset)?;
        let read = match read {
            Ok(read) => read,
            Err(log::ReadError::OutOfRange) => {
                let is_own = log.is_own();
                let log::Bounds { start, stable, end, .. } = log.bounds();
                let is_lost = offset < start || (offset > end && is_own);
                return match self.position.filter(|_| is_lost) {
                    Some(position) => {
                        Err(ReadError::OutOfRange { position, offsets: start..stable })
                    }
                    None => Ok(None),
                };
            }
            Err(error) => return Err(ReadError::Storage(error.to_string())),
        };
        // Compaction can leave nothing between the position and the last stable offset.
        let next = if read.records.is_empty() { read.bounds.stable } else { read.next_offset };
        self.position = (next > offset).then_some(next).or(self.position);
        self.epoch = self.position.map(|_| read.bounds.leader_epoch);
        Ok((next > offset).then(|| Batches {
            bytes: read.records,
            offsets: offset..next,
            aborted: AbortedSet::new(read.aborted),
            _lease: lease,
        }))
    }

    /// Only a read that has to wait for the disk goes to another thread.
    async fn read_at(
        &mut self,
        log: &Arc<Log>,
        offset: i64,
        lease: &Arc<Lease>,
    ) -> Result<log::Read, log::ReadError> {
        let request =
            ReadRequest { offset, max_bytes: READ_BYTES, at_least_one: true, committed: true };
        let (_, job) = match self.cold.take().filter(|(from, _)| *from == offset) {
            Some(started) => self.cold.insert(started),
            None => {
                let read = log.read(request, &mut self.cursor, Pace::Instant);
                if !matches!(read, Err(log::ReadError::Cold)) {
                    return read;
                }
                let (log, mut cursor) = (Arc::clone(log), self.cursor.clone());
                let (request, held) =
                    (ReadRequest { max_bytes: COLD_READ_BYTES, ..request }, Arc::clone(lease));
                let job = lease.pool.run(move || {
                    let _held = held;
                    (log.read(request, &mut cursor, Pace::Patient), cursor)
                });
                self.cold.insert((offset, Box::pin(job)))
            }
        };
        let read;
        (read, self.cursor) = job.await;
        self.cold = None;
        read
    }

    fn check_continuity(&self, log: &Log, position: i64) -> Result<(), ReadError> {
        match self.epoch.and_then(|epoch| log.end_of_epoch(epoch)) {
            _ if log.is_removed() => Err(ReadError::Deleted),
            Some(end) if end.end_offset < position => {
                Err(ReadError::Cut { offset: end.end_offset })
            }
            _ => Ok(()),
        }
    }
}
