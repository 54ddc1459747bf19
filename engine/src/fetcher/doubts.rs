//! No checksum covers the offsets in an answer. Those that would hide or misplace records for good, if
//! a bit of them had flipped, are believed only when the source has said them twice.

use std::cell::Cell;
use std::rc::Rc;

use super::lane::Driver;
use super::router::Slot;
use crate::batch::BatchError;
use crate::client::{Answers, ClientError, Connection, Leader};
use crate::id::TopicPartition;
use crate::log::AppendError;
use crate::protocol::EARLIEST;

const UNCONFIRMED_GAP: BatchError = BatchError::Invalid("gap");

/// Whether a partition's source is known to have gaps between its batches.
#[derive(Default)]
pub(super) struct Gaps {
    /// The base offset that followed the last one that was doubted.
    doubted: Cell<Option<i64>>,
    are_real: Cell<bool>,
}

impl Gaps {
    /// The first gap has to come twice. A log that has one has many, so the others are believed.
    pub(super) fn check(&self, base_offset: i64) -> Result<(), BatchError> {
        let is_repeated = self.doubted.replace(Some(base_offset)) == Some(base_offset);
        self.are_real.update(|are_real| are_real || is_repeated);
        if self.are_real.get() { Ok(()) } else { Err(UNCONFIRMED_GAP) }
    }
}

/// A doubted gap is no error. Like a batch that is cut off, it comes again in the next answer.
pub(super) fn excuse_gap(error: AppendError) -> Result<(), AppendError> {
    match error {
        AppendError::Batch { cause, .. } if cause == UNCONFIRMED_GAP => Ok(()),
        error => Err(error),
    }
}

/// A later log start, as a Fetch has answered it.
pub(super) struct Claim {
    slot: Rc<Slot>,
    leader: Leader,
    start: i64,
}

/// The log starts of `asked`. If one is past that of its copy, which `known` gives in the same order,
/// they are asked for again, and the lesser answer counts.
pub(super) async fn list_starts(
    connection: &mut Connection,
    asked: &[(TopicPartition, Leader)],
    known: impl Iterator<Item = i64>,
) -> Result<Answers<i64>, ClientError> {
    let starts = connection.list_offsets(asked, EARLIEST).await?;
    let is_news = |((partition, _), known): (&(TopicPartition, _), i64)| {
        starts.get(partition).is_ok_and(|start| start > known)
    };
    if !asked.iter().zip(known).any(is_news) {
        return Ok(starts);
    }
    Ok(starts.least(&connection.list_offsets(asked, EARLIEST).await?))
}

impl Driver<'_> {
    /// Has the copy's log start moved to `start` before the next fetch, if the leader confirms that.
    pub(super) fn claim_start(&self, slot: &Rc<Slot>, leader_epoch: i32, start: i64) {
        if start > slot.assignment.log.bounds().start {
            let leader = Leader { id: self.lane.key.broker, epoch: leader_epoch };
            let claim = Claim { slot: Rc::clone(slot), leader, start };
            self.lane.members.borrow_mut().claims.push(claim);
        }
    }

    pub(super) async fn confirm_starts(&mut self) -> Result<(), ClientError> {
        let claims = std::mem::take(&mut self.lane.members.borrow_mut().claims);
        if claims.is_empty() {
            return Ok(());
        }
        let ask = |claim: &Claim| (claim.slot.assignment.partition.clone(), claim.leader);
        let asked: Vec<_> = claims.iter().map(ask).collect();
        let starts = self.connection.list_offsets(&asked, EARLIEST).await?;
        for Claim { slot, start, .. } in claims {
            match starts.get(&slot.assignment.partition) {
                _ if slot.progress.borrow().has_ended() => {}
                Ok(confirmed) => slot.assignment.log.advance_start(start.min(confirmed)),
                // A partition that comes back into a session is told its log start again.
                Err(error) if slot.lane.get() == Some(self.lane.key) => {
                    self.router.retry(&slot, error)
                }
                Err(_) => {}
            }
        }
        Ok(())
    }
}
