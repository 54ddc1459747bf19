//! A partition that this node leads, as the coordinator's thread and the shards share it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::guard::{self, Order, Position, Replica, Verdict};
use super::image::Place;
use super::tenure::{Members, Standing, Tenure};
use crate::log::Log;

pub type Seats = HashMap<Place, Arc<Seat>>;

/// It lasts for one leader epoch at most, and exists only once the log has been learned.
pub struct Seat {
    pub leader_epoch: i32,
    pub log: Arc<Log>,
    pub(super) orders: Vec<Order>,
    /// Whether members of the ISR have yet to make an ordered cut, or to get what only another has.
    /// Nothing is appended until they have.
    pub is_provisional: bool,
    pub(super) tenure: Mutex<Tenure>,
    pub(super) lag_max: Duration,
    /// Also set when the replicas turn out to differ from what was learned.
    pub(super) has_ended: AtomicBool,
    /// Wakes the task that looks after the seats.
    pub(super) attention: Arc<Notify>,
}

impl Seat {
    pub fn tenure(&self) -> MutexGuard<'_, Tenure> {
        self.tenure.lock().expect("no thread panics under this lock")
    }

    /// Decides on a fetch by the replica with this broker ID and epoch, and takes note of it. There is
    /// no verdict for a broker that is no replica.
    pub fn judge(
        &self,
        follower: (i32, i64),
        position: Position,
        theirs: Option<&Replica>,
        now: Instant,
    ) -> Option<Verdict> {
        let ours = self.log.outline();
        let verdict = guard::judge(&ours, &self.orders, position, theirs);
        let standing = match verdict {
            Verdict::Serve => Standing::At(position.offset),
            Verdict::Restart => Standing::Restarting(position.offset),
            Verdict::Hold { from } => Standing::Held(from),
            Verdict::Cut { .. } | Verdict::Survey | Verdict::Relearn => Standing::Unknown,
        };
        let mut tenure = self.tenure();
        tenure.handle_fetch(follower, standing, ours.end, now).then_some(())?;
        self.log.note_replicated(tenure.high_watermark());
        // What the tail has let go of can be lost on every replica, by a power cut.
        let is_lost = position.offset < ours.end && tenure.all_lack(self.log.held_from());
        if verdict == Verdict::Relearn || is_lost {
            self.has_ended.store(true, Ordering::Relaxed);
        }
        if self.is_provisional
            || verdict == Verdict::Relearn
            || is_lost
            || tenure.wants_change(self.lag_max, now)
        {
            self.attention.notify_one();
        }
        Some(verdict)
    }

    /// Takes what the controller says now, and returns whether the seat goes on. It ends with its leader
    /// epoch, even if the node still leads: another may have led in between.
    pub fn review(&self, leader_epoch: i32, members: Members, now: Instant) -> bool {
        if leader_epoch != self.leader_epoch || !self.is_valid() {
            return false;
        }
        let mut tenure = self.tenure();
        tenure.handle_members(members, now);
        self.log.note_replicated(tenure.high_watermark());
        // A cut opens transactions again, so the log is learned anew.
        !(self.is_provisional && tenure.check_all_have(self.log.bounds().end).is_ok())
    }

    /// Whether the log that was learned can still be gone on from.
    pub fn is_valid(&self) -> bool {
        !self.has_ended.load(Ordering::Relaxed)
    }

    /// Whether the end of what is committed is at least what any earlier leader has said.
    pub fn has_caught_up(&self) -> bool {
        self.tenure().has_caught_up()
    }

    /// See [`guard::restart_range`].
    pub fn restart_range(&self, follower: i32) -> Option<(i64, i64)> {
        guard::restart_range(&self.log.outline(), self.tenure().restarting_at(follower))
    }

    /// A stock replica that has `offset`.
    pub fn supplier(&self, offset: i64) -> Option<i32> {
        self.tenure().supplier(offset)
    }

    /// Takes the log start of a follower that is served.
    pub fn note_start(&self, follower: i32, start: i64) {
        let common = self.tenure().handle_start(follower, start);
        common.inspect(|&start| self.log.advance_start(start));
    }

    /// A stock replica that has all that is committed from `offset` on. `turn` chooses among them.
    pub fn reader(&self, offset: i64, turn: usize) -> Option<i32> {
        let readable: Vec<_> = self.tenure().readable(offset).collect();
        readable.get(turn.checked_rem(readable.len())?).copied()
    }

    /// Fails, saying who is waited for, unless any replica that could be elected has the whole log.
    pub fn check_drained(&self) -> Result<(), String> {
        self.tenure().check_all_have(self.log.bounds().end)
    }
}
