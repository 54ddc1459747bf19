//! Reads the node's own copy of a partition. It waits for the disk, on the run's own thread.

use std::sync::Arc;

use super::run::Meter;
use super::{Chunk, Finding, Side};
use crate::log::{Bounds, Inspector, Log, LogError, Piece};

pub(super) struct Local<'a> {
    inspector: Inspector,
    meter: Meter<'a>,
}

impl From<LogError> for Finding {
    fn from(error: LogError) -> Self {
        let what = error.to_string();
        match error {
            LogError::Corrupt { offset, .. } => Self::Damaged { offset: Some(offset), what },
            LogError::Damaged { .. } => Self::Damaged { offset: None, what },
            _ => Self::Unknown(what),
        }
    }
}

impl<'a> Local<'a> {
    pub(super) fn new(log: &Arc<Log>, meter: Meter<'a>) -> Self {
        Self { inspector: Inspector::new(Arc::clone(log)), meter }
    }

    async fn next(&mut self, offset: i64) -> Result<(Bounds, Piece), Finding> {
        let read = self.inspector.read(offset, self.meter.step())?;
        let cut = || Finding::Unknown("the copy has been cut or failed over meanwhile".into());
        let (bounds, piece) = read.ok_or_else(cut)?;
        let len = if let Piece::Batches(batches) = &piece { batches.len() } else { 0 };
        self.meter.count(offset, len).await;
        Ok((bounds, piece))
    }

    /// Reads on from `offset` to `end` without the source, so that all damage gets on record.
    pub(super) async fn scrub(&mut self, mut offset: i64, end: i64) -> Result<(), Finding> {
        while offset < end {
            let (bounds, piece) = self.next(offset).await?;
            let next =
                if offset < bounds.start { bounds.start } else { piece.end().unwrap_or(end) };
            offset = offset.max(next);
        }
        Ok(())
    }
}

impl Side for Local<'_> {
    async fn read(&mut self, offset: i64) -> Result<Chunk, Finding> {
        match self.next(offset).await? {
            (Bounds { start, end, .. }, Piece::Batches(batches)) => {
                Ok(Chunk { start, end, batches })
            }
            (_, Piece::Hole(hole)) => Err(hole.error.into()),
        }
    }
}
