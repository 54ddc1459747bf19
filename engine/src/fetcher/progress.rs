//! What is known about one partition's source, and where to fetch it from next. There is no I/O.
//!
//! Feed it the `handle_*` events, then ask [`Progress::route`].

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::client::{Leader, backoff};
use crate::config::MirrorConfig;
use crate::log::Bounds;

/// A partition starts with this fetch size, and doubles it while it is behind.
const FETCH_SIZE_MIN: usize = 1 << 20;
/// A partition stays in a backlog lane for this long after it was last behind.
const BACKLOG_LINGER: Duration = Duration::from_secs(2);
/// How long a partition waits at the source's LSO before it goes after a marker beyond it.
const MARKER_WAIT: Duration = Duration::from_secs(1);
/// An answer can run past the LSO that it reports. That is over by the next one, and so within this.
const BEYOND_WAIT: Duration = Duration::from_millis(50);
/// When an answer is overdue by this much, the source's offsets count as unknown.
const OVERDUE: Duration = Duration::from_secs(5);
const THROTTLED_OVERDUE: Duration = Duration::from_millis(500);
/// A fault that a second fetch could cure is final when it has come this many times in a row.
const STRIKES_MAX: u32 = 3;
/// After trouble with a follower, the leader is used for this long.
const FOLLOWER_PAUSE: Duration = Duration::from_secs(10);
/// A follower is left when it has nothing new for this long and the leader has.
const FOLLOWER_STALL_MAX: Duration = Duration::from_secs(3);
/// How many high watermarks are remembered for the recovery point, and how far apart.
const TARGETS_MAX: usize = 64;
const TARGET_SPACING: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Backing off after repeated errors.
    Waiting {
        until: Instant,
    },
    /// Needs a view of the source that is newer than whatever went wrong.
    Seeking {
        since: Instant,
    },
    Led(Leader),
    /// Its log is being moved to another start, or waits for its replicas.
    Moving(Leader),
    /// Failed, or taken from this shard.
    Ended,
}

/// Who has made a lane wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Limiter {
    Source,
    Node,
}

/// What a broker is to the partitions that are fetched from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Leader,
    /// A leader that is told our rack, and may answer with a follower in place of records.
    Referrer,
    Follower,
}

/// Which kind of lane a partition belongs in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub(super) leader: Leader,
    pub(super) broker: i32,
    pub(super) role: Role,
    pub(super) committed: bool,
    pub(super) backlog: bool,
}

/// How far a partition is. What is unknown is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The source's high watermark, when it last said.
    pub source_offset: Option<i64>,
    /// Whether `source_offset` still holds.
    pub current: bool,
    pub contact_at: Option<Instant>,
    /// The copy has everything that the source had at this time.
    pub complete_at: Option<Instant>,
    pub error: Option<String>,
    /// Whether it waits for the source's metadata, in which case `error` may be old.
    pub wants_view: bool,
    /// Why it lags, when that is not an error.
    pub note: Option<String>,
}

/// A transaction that is open in the copy, and over on the source.
#[derive(Clone, Copy, Debug)]
struct Unmarked {
    /// Where it holds the copy's readers.
    offset: i64,
    since: Instant,
    is_doubted: bool,
}

/// A marker that the source should have sent by now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Missing {
    /// No checksum covers the offsets that say so. The source has to be asked anew.
    Perhaps,
    Surely,
}

#[derive(Debug)]
pub(super) struct Progress {
    phase: Phase,
    error: Option<String>,
    failures: u32,
    strikes: u32,
    high_watermark: Option<i64>,
    /// Whether the source's last word was an error or a new leader, and so says nothing of its offsets.
    is_unconfirmed: bool,
    last_stable_offset: i64,
    contact_at: Option<Instant>,
    throttled: Option<(Instant, Limiter)>,
    /// High watermarks that the copy has yet to reach, each with the time of its request.
    targets: VecDeque<(Instant, i64)>,
    /// The last of them that it has reached.
    complete: Option<(Instant, i64)>,
    /// How many answers in a row have left it behind.
    behind_count: u32,
    backlog_until: Option<Instant>,
    /// The source's LSO, and since when the copy has been waiting there.
    held: Option<(i64, Instant)>,
    chasing_marker: bool,
    unmarked: Option<Unmarked>,
    /// The leader that has named a follower, and that follower.
    follower: Option<(Leader, i32)>,
    shuns_followers_until: Option<Instant>,
    /// The follower's high watermark, and when it last rose or was level with the leader's.
    follower_end: Option<(i64, Instant)>,
}

impl Progress {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            phase: Phase::Seeking { since: now },
            error: None,
            failures: 0,
            strikes: 0,
            high_watermark: None,
            is_unconfirmed: false,
            last_stable_offset: -1,
            contact_at: None,
            throttled: None,
            targets: VecDeque::new(),
            complete: None,
            behind_count: 0,
            backlog_until: None,
            held: None,
            chasing_marker: false,
            unmarked: None,
            follower: None,
            shuns_followers_until: None,
            follower_end: None,
        }
    }

    pub(super) fn route(&self, config: &MirrorConfig, now: Instant) -> Option<Route> {
        let Phase::Led(leader) = self.phase else { return None };
        let backlog = self.behind_count >= 2 || self.backlog_until.is_some_and(|until| now < until);
        let may_refer =
            config.rack.is_some() && self.shuns_followers_until.is_none_or(|until| now >= until);
        let (broker, role) = match self.follower {
            Some((by, follower)) if by == leader => (follower, Role::Follower),
            _ => (leader.id, if may_refer { Role::Referrer } else { Role::Leader }),
        };
        Some(Route {
            leader,
            broker,
            role,
            committed: config.read_committed && !self.chasing_marker,
            backlog,
        })
    }

    /// The leader, if the partition is fetched from a follower.
    pub(super) fn followed_leader(&self) -> Option<Leader> {
        self.follower.map(|(leader, _)| leader).filter(|&leader| self.phase == Phase::Led(leader))
    }

    /// Takes the leader's word that `follower` is the replica to fetch from.
    pub(super) fn handle_referral(&mut self, follower: i32, now: Instant) {
        if let Phase::Led(leader) = self.phase {
            (self.follower, self.follower_end) = (Some((leader, follower)), Some((-1, now)));
        }
    }

    /// Goes back to the leader for a while.
    pub(super) fn leave_follower(&mut self, now: Instant) {
        (self.follower, self.shuns_followers_until) = (None, Some(now + FOLLOWER_PAUSE));
    }

    /// Takes the leader's high watermark, asked for at `sent_at`, while records come from a follower.
    pub(super) fn handle_leader_end(
        &mut self,
        end: i64,
        sent_at: Instant,
        now: Instant,
        log: Bounds,
    ) {
        (self.high_watermark, self.is_unconfirmed) = (self.high_watermark.max(Some(end)), false);
        self.handle_contact(sent_at, now, log);
        match self.follower_end {
            Some((known, _)) if known >= end || self.behind_count > 0 => {
                self.follower_end = Some((known, now))
            }
            Some((_, since)) if now > since + FOLLOWER_STALL_MAX => self.leave_follower(now),
            _ => {}
        }
    }

    pub(super) fn fetch_size(&self, config: &MirrorConfig) -> usize {
        (FETCH_SIZE_MIN << self.behind_count.saturating_sub(1).min(10))
            .min(config.partition_fetch_bytes_max)
    }

    pub(super) fn wants_view(&self) -> bool {
        matches!(self.phase, Phase::Seeking { .. })
    }

    pub(super) fn complete(&self) -> Option<(Instant, i64)> {
        self.complete
    }

    /// Whether the copy has all that the source is known to have, and no transaction is open in it.
    pub(super) fn is_level(&self, log: Bounds) -> bool {
        let end = Some(log.end);
        !(self.is_unconfirmed || self.chasing_marker)
            && [self.high_watermark, self.complete.map(|(_, until)| until), Some(log.stable)]
                == [end; 3]
    }

    pub(super) fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    /// Takes what a view that was asked for at `asked_at` says. Returns an error that is news.
    pub(super) fn handle_view(
        &mut self,
        leader: Result<Leader, String>,
        asked_at: Instant,
        now: Instant,
    ) -> Option<&str> {
        match (self.phase, leader) {
            (Phase::Seeking { since }, Ok(leader)) if asked_at >= since => {
                self.phase = Phase::Led(leader)
            }
            (Phase::Seeking { since }, Err(error)) if asked_at >= since => {
                return self.handle_error(error, now);
            }
            (_, Ok(leader)) => _ = self.handle_leader(leader),
            _ => {}
        }
        None
    }

    /// Follows `leader` if it is newer than the known one, and says whether it is.
    pub(super) fn handle_leader(&mut self, leader: Leader) -> bool {
        let newer = matches!(self.phase, Phase::Led(known) if leader.epoch > known.epoch);
        if newer {
            (self.phase, self.is_unconfirmed) = (Phase::Led(leader), true);
        }
        newer
    }

    /// Takes an error that may pass. Returns it if it is news: a single one is an everyday event.
    pub(super) fn handle_error(&mut self, error: String, now: Instant) -> Option<&str> {
        if self.has_ended() {
            return None;
        }
        self.phase = match self.failures {
            0 => Phase::Seeking { since: now },
            failures => Phase::Waiting { until: now + backoff(failures) },
        };
        (self.follower, self.is_unconfirmed) = (None, true);
        self.failures = self.failures.saturating_add(1);
        let news = self.failures == 2 || (self.failures > 2 && self.error.as_ref() != Some(&error));
        news.then_some(self.error.insert(error).as_str())
    }

    /// Counts a fault in what the source sent, and says whether it has come too often.
    pub(super) fn handle_strike(&mut self) -> bool {
        self.strikes += 1;
        self.strikes >= STRIKES_MAX
    }

    /// Starts the count of faults anew, since the copy has got past the last one.
    pub(super) fn clear_strikes(&mut self) {
        self.strikes = 0;
    }

    pub(super) fn handle_end(&mut self, error: Option<String>) {
        (self.phase, self.error) = (Phase::Ended, error);
    }

    /// Keeps the partition out of the lanes while its log takes nothing.
    pub(super) fn handle_moving(&mut self, moving: bool) {
        self.phase = match (self.phase, moving) {
            (Phase::Led(leader), true) => Phase::Moving(leader),
            (Phase::Moving(leader), false) => Phase::Led(leader),
            (other, _) => other,
        };
    }

    /// Takes what an answer says about the source, even if its records could not be stored.
    pub(super) fn handle_high_watermark(&mut self, high_watermark: i64, now: Instant) {
        (self.high_watermark, self.contact_at) = (Some(high_watermark), Some(now));
        self.is_unconfirmed = false;
    }

    /// Takes a good answer, after its records are in the log.
    pub(super) fn handle_answer(
        &mut self,
        high_watermark: i64,
        last_stable: i64,
        committed: bool,
        log: Bounds,
        now: Instant,
    ) {
        (self.error, self.failures, self.strikes) = (None, 0, 0);
        // A broker reads the two one after the other, and its log after both.
        let end = high_watermark.max(last_stable);
        if self.followed_leader().is_some() {
            // The leader has at least as much, and only its answers count as contact.
            self.high_watermark = self.high_watermark.max(Some(end));
            self.follower_end =
                self.follower_end.filter(|&(known, _)| known >= end).or(Some((end, now)));
        } else {
            self.handle_high_watermark(end, now);
        }
        // Old brokers leave the LSO out of an answer to `read_uncommitted`.
        if last_stable >= 0 {
            self.last_stable_offset = last_stable;
        }
        let behind = log.end < if committed { last_stable } else { high_watermark };
        self.behind_count = if behind { self.behind_count.saturating_add(1) } else { 0 };
        // One answer can fall short just because a segment of the source ends.
        if self.behind_count >= 2 {
            self.backlog_until = Some(now + BACKLOG_LINGER);
        }
        self.handle_time(log, now);
    }

    /// Takes note that the offsets last answered still held for the request sent at `sent_at`. An
    /// incremental answer says so by leaving the partition out.
    pub(super) fn handle_contact(&mut self, sent_at: Instant, answered_at: Instant, log: Bounds) {
        let Some(high_watermark) = self.high_watermark.filter(|_| !self.is_unconfirmed) else {
            return;
        };
        let log = log.replicated();
        self.contact_at = self.contact_at.max(Some(answered_at));
        // A higher one was damaged on its way, or has been taken back. It would never be reached.
        while self.targets.pop_back_if(|last| last.0 < sent_at && last.1 > high_watermark).is_some()
        {
        }
        let crowded = self.targets.len() == TARGETS_MAX;
        match self.targets.back_mut() {
            Some(last) if last.0 >= sent_at => {}
            Some(last) if last.1 == high_watermark || crowded => *last = (sent_at, high_watermark),
            Some(last) if sent_at < last.0 + TARGET_SPACING && log.stable < high_watermark => {}
            _ => self.targets.push_back((sent_at, high_watermark)),
        }
        while let Some(reached) = self.targets.pop_front_if(|target| target.1 <= log.stable) {
            self.complete = self.complete.max(Some(reached));
        }
    }

    pub(super) fn handle_throttle(&mut self, until: Instant, by: Limiter) {
        self.throttled = Some((until, by));
    }

    pub(super) fn handle_time(&mut self, log: Bounds, now: Instant) {
        if matches!(self.phase, Phase::Waiting { until } if now >= until) {
            self.phase = Phase::Seeking { since: now };
        }
        let source_stable = self.last_stable_offset;
        let at_stable = source_stable >= 0
            && log.end >= source_stable
            && self.high_watermark > Some(source_stable);
        self.held = at_stable.then(|| {
            self.held.filter(|held| held.0 == source_stable).unwrap_or((source_stable, now))
        });
        // A transaction that starts below the source's LSO is over. If it is open here, its marker is
        // beyond the LSO, and the source's consumers see records that ours cannot.
        let lacks_marker = log.stable < source_stable && self.held_at(now).is_some();
        // Kafka answers a `read_committed` fetch from beyond the LSO at once, so it would spin there.
        let is_beyond = log.end > source_stable
            && self.held.is_some_and(|(_, since)| now >= since + BEYOND_WAIT);
        let goes_on =
            self.chasing_marker && (log.stable < source_stable || log.end > source_stable);
        self.chasing_marker = at_stable && (lacks_marker || is_beyond || goes_on);
    }

    /// Finds out that the copy has all of the source's log, and no marker for a transaction that is over
    /// there. The two have then differed below the source's log start, where its epochs cannot show it.
    pub(super) fn check_markers(&mut self, log: Bounds) -> Option<Missing> {
        let since = self.contact_at.filter(|_| !self.is_unconfirmed && !self.has_ended())?;
        let is_over = log.stable < self.last_stable_offset;
        self.unmarked.take_if(|known| !is_over || known.offset != log.stable);
        is_over.then_some(())?;
        let known =
            self.unmarked.get_or_insert(Unmarked { offset: log.stable, since, is_doubted: false });
        // A broker reads its high watermark first, so only that of a later answer is past the marker.
        if since < known.since + MARKER_WAIT || Some(log.end) < self.high_watermark {
            return None;
        }
        known.since = since;
        Some(if std::mem::replace(&mut known.is_doubted, true) {
            Missing::Surely
        } else {
            Missing::Perhaps
        })
    }

    fn held_at(&self, now: Instant) -> Option<i64> {
        self.held.filter(|&(_, since)| now >= since + MARKER_WAIT).map(|(offset, _)| offset)
    }

    pub(super) fn status(&self, config: &MirrorConfig, now: Instant) -> Status {
        let silence = self.contact_at.map(|at| now.saturating_duration_since(at));
        // While a lane waits for its turn, a lag of 0 is only what it was a while ago.
        let is_waiting = self.behind_count == 0
            && self.throttled.is_some_and(|(until, _)| now < until + THROTTLED_OVERDUE);
        let overdue = silence.filter(|&silence| {
            silence > config.fetch_wait_max + if is_waiting { THROTTLED_OVERDUE } else { OVERDUE }
        });
        let note = if let Some((_, by)) = self.throttled.filter(|&(until, _)| now < until + OVERDUE)
        {
            let limiter =
                if by == Limiter::Source { "a quota on the source" } else { "the node's throttle" };
            Some(format!("{limiter} slows the mirror down"))
        } else if overdue.is_some() && matches!(self.phase, Phase::Moving(_)) {
            Some("the destination takes no more records for now".into())
        } else if let Some(silence) = overdue.filter(|_| self.error.is_none()) {
            Some(format!("no answer from the source for {} s", silence.as_secs()))
        } else {
            // While fetching fails, the offsets that suggest a transaction are stale.
            self.held_at(now).filter(|_| self.error.is_none()).map(|offset| {
                format!("an open transaction on the source holds readers at offset {offset}")
            })
        };
        Status {
            source_offset: self.high_watermark,
            current: self.error.is_none() && silence.is_some() && overdue.is_none(),
            contact_at: self.contact_at,
            complete_at: self.complete.map(|(at, _)| at),
            error: self.error.clone(),
            wants_view: self.wants_view(),
            note,
        }
    }
}

#[cfg(test)]
mod tests;
