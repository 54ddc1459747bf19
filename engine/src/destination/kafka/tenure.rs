//! What a leader keeps about one partition's stock replicas: who is in sync, and what is committed.
//! There is no I/O. The node itself counts for nothing, since it holds only a tail.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::image::{Image, TopicImage};
use crate::protocol::metadata_log::Partition;
use crate::state::commands::some_of;

/// The stock replicas, as the controller last described them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    pub replicas: Vec<i32>,
    pub isr: Vec<i32>,
    /// Those that the controller would let into the ISR.
    pub live: Vec<i32>,
    pub min_isr: usize,
    pub partition_epoch: i32,
    /// After an unclean election, the ISR can grow only once the leader has said that it is ready.
    pub recovering: bool,
}

impl Members {
    /// `min_isr` is the brokers' default.
    pub fn of(image: &Image, topic: &TopicImage, partition: &Partition, min_isr: usize) -> Self {
        let replicas = image.stock(&partition.replicas);
        Self {
            isr: image.stock(&partition.isr),
            live: replicas.iter().copied().filter(|&id| image.is_live(id)).collect(),
            replicas,
            min_isr: image.min_isr(topic, min_isr),
            partition_epoch: partition.partition_epoch,
            recovering: partition.leader_recovery_state != 0,
        }
    }
}

#[derive(Clone, Debug)]
struct Follower {
    broker_epoch: i64,
    /// Up to here its log is ours, as of its last fetch.
    end: Option<i64>,
    /// It has all that the log had at this time.
    caught_up_at: Instant,
    /// The next log end that it has to reach, and when the log had it.
    target: Option<(i64, Instant)>,
    /// It applies the topic's retention for itself.
    start: i64,
    restarting_at: Option<i64>,
    held_from: Option<i64>,
}

/// What a follower's last fetch has come to.
#[derive(Clone, Copy, Debug)]
pub enum Standing {
    At(i64),
    Restarting(i64),
    Held(i64),
    Unknown,
}

/// A proposal that the controller may still take, after the tenure that has made it has ended.
pub struct Legacy {
    partition_epoch: i32,
    members: Vec<(i32, i64)>,
}

#[derive(Debug)]
pub struct Tenure {
    members: Members,
    /// The ISR that the controller has been asked for, until the answer shows in the metadata.
    proposed: Option<Vec<i32>>,
    followers: BTreeMap<i32, Follower>,
    /// Where the log ended when the node took it over. An earlier leader may have committed all of it.
    first_offset: i64,
    high_watermark: i64,
}

impl Tenure {
    pub fn new(members: Members, first_offset: i64, high_watermark: i64, now: Instant) -> Self {
        let mut tenure = Self {
            members: Members::default(),
            proposed: None,
            followers: BTreeMap::new(),
            first_offset,
            high_watermark,
        };
        tenure.handle_members(members, now);
        tenure
    }

    pub fn high_watermark(&self) -> i64 {
        self.high_watermark
    }

    /// Until then, an earlier leader may have told clients of a higher watermark.
    pub fn has_caught_up(&self) -> bool {
        self.high_watermark >= self.first_offset
    }

    pub fn partition_epoch(&self) -> i32 {
        self.members.partition_epoch
    }

    pub fn handle_members(&mut self, members: Members, now: Instant) {
        if members.partition_epoch != self.members.partition_epoch {
            self.proposed = None;
        }
        self.followers.retain(|id, _| members.replicas.contains(id));
        for &id in &members.replicas {
            let fresh = Follower {
                broker_epoch: -1,
                end: None,
                caught_up_at: now,
                target: None,
                start: 0,
                restarting_at: None,
                held_from: None,
            };
            let follower = self.followers.entry(id).or_insert(fresh);
            // It may come back with less, and must not rejoin on its old word.
            if !members.live.contains(&id) {
                follower.end = None;
            }
        }
        self.members = members;
        self.advance();
    }

    /// Takes a fetch, when the log ends at `log_end`. Returns false if `id` is no replica.
    pub fn handle_fetch(
        &mut self,
        (id, broker_epoch): (i32, i64),
        standing: Standing,
        log_end: i64,
        now: Instant,
    ) -> bool {
        let Some(follower) =
            self.followers.get_mut(&id).filter(|known| known.broker_epoch <= broker_epoch)
        else {
            return false;
        };
        (follower.broker_epoch, follower.end, follower.restarting_at) = (broker_epoch, None, None);
        match standing {
            Standing::At(offset) => {
                (follower.end, follower.held_from) = (Some(offset), None);
                let target = if offset >= log_end {
                    (log_end, now)
                } else {
                    *follower.target.get_or_insert((log_end, now))
                };
                if offset >= target.0 {
                    (follower.caught_up_at, follower.target) = (target.1, Some((log_end, now)));
                }
            }
            Standing::Restarting(offset) => follower.restarting_at = Some(offset),
            Standing::Held(from) => follower.held_from = Some(from),
            Standing::Unknown => {}
        }
        self.advance();
        true
    }

    fn end_of(&self, id: i32) -> Option<i64> {
        self.followers.get(&id)?.end
    }

    /// Those that are in the ISR, or may be by now.
    fn electable(&self) -> impl Iterator<Item = i32> {
        self.members.isr.iter().chain(self.proposed.iter().flatten()).copied()
    }

    fn needed(&self) -> usize {
        self.members.min_isr.min(self.members.replicas.len()).max(1)
    }

    /// Whether as many stock replicas are in sync as the topic asks for.
    fn has_min_isr(&self) -> bool {
        self.members.isr.len() >= self.needed()
    }

    pub fn check_min_isr(&self) -> Result<(), String> {
        let (present, needed) = (self.members.isr.len(), self.needed());
        let short = || {
            format!("{present} stock replicas are in sync, and min.insync.replicas needs {needed}")
        };
        self.has_min_isr().then_some(()).ok_or_else(short)
    }

    fn advance(&mut self) {
        let committed = self.electable().map(|id| self.end_of(id)).min().flatten();
        self.high_watermark =
            self.high_watermark.max(committed.filter(|_| self.has_min_isr()).unwrap_or(0));
    }

    /// The stock members that the ISR should have, if that is not the ones it has.
    fn wanted_isr(&self, lag_max: Duration, now: Instant) -> Option<Vec<i32>> {
        let Members { isr, live, recovering, .. } = &self.members;
        let belongs = |(id, follower): &(&i32, &Follower)| {
            let keeps_up = now < follower.caught_up_at + lag_max && live.contains(id);
            keeps_up
                && match isr.contains(id) {
                    true => follower.held_from.is_none(),
                    false => follower.end >= Some(self.high_watermark.max(self.first_offset)),
                }
        };
        let mut wanted: Vec<_> = self.followers.iter().filter(belongs).map(|(&id, _)| id).collect();
        // The node can lose its tail at any time, so the last stock member stays, however it lags.
        if wanted.is_empty() {
            wanted.extend(
                isr.iter().filter(|id| live.contains(id)).max_by_key(|&&id| self.end_of(id)),
            );
        }
        let is_same = wanted.len() == isr.len() && wanted.iter().all(|id| isr.contains(id));
        (*recovering || !(is_same || wanted.is_empty())).then_some(wanted)
    }

    pub fn wants_change(&self, lag_max: Duration, now: Instant) -> bool {
        self.proposed.is_none() && self.wanted_isr(lag_max, now).is_some()
    }

    /// The ISR to ask the controller for, with each member's broker epoch. A proposal whose answer was
    /// lost is made again.
    pub fn propose(&mut self, lag_max: Duration, now: Instant) -> Option<Vec<(i32, i64)>> {
        self.proposed = self.proposed.take().or_else(|| self.wanted_isr(lag_max, now));
        self.legacy().map(|legacy| legacy.members)
    }

    pub fn legacy(&self) -> Option<Legacy> {
        let with_epoch =
            |&id: &i32| (id, self.followers.get(&id).map_or(-1, |follower| follower.broker_epoch));
        let members = self.proposed.as_ref()?.iter().map(with_epoch).collect();
        Some(Legacy { partition_epoch: self.members.partition_epoch, members })
    }

    /// Takes over a proposal, before any fetch. Its members may become electable at any time.
    pub fn inherit(&mut self, Legacy { partition_epoch, members }: Legacy) {
        if partition_epoch == self.members.partition_epoch {
            self.proposed = Some(members.iter().map(|&(id, _)| id).collect());
            for (id, epoch) in members {
                self.followers.entry(id).and_modify(|follower| follower.broker_epoch = epoch);
            }
        }
    }

    /// The controller has refused the proposal, since a member is not what it was.
    pub fn handle_refusal(&mut self) {
        let newcomers =
            self.proposed.take().into_iter().flatten().filter(|id| !self.members.isr.contains(id));
        for id in newcomers {
            self.followers.entry(id).and_modify(|follower| follower.end = None);
        }
    }

    /// Fails, saying who is waited for, unless every replica that could be elected has fetched at `end`.
    pub fn check_all_have(&self, end: i64) -> Result<(), String> {
        if self.members.isr.is_empty() {
            return Err("no stock replica is in sync".into());
        }
        let behind = some_of(self.electable().filter(|&id| self.end_of(id) < Some(end)));
        if behind.is_empty() {
            Ok(())
        } else {
            Err(format!("waiting for broker {behind} to reach offset {end}"))
        }
    }

    /// The replica that has the most, if that includes `offset`. One that is in sync comes first.
    pub fn supplier(&self, offset: i64) -> Option<i32> {
        let having = self
            .followers
            .iter()
            .filter(|(_, follower)| follower.start <= offset && follower.end > Some(offset));
        having
            .max_by_key(|(id, follower)| (self.members.isr.contains(id), follower.end))
            .map(|(&id, _)| id)
    }

    /// Whether every replica that the log could be learned from has said that it ends below `offset`.
    pub fn all_lack(&self, offset: i64) -> bool {
        let counts = |id: &i32| self.members.isr.is_empty() || self.members.live.contains(id);
        let mut ends =
            self.followers.iter().filter(|(id, _)| counts(id)).map(|(_, follower)| follower.end);
        ends.all(|end| end.is_some_and(|end| end < offset))
    }

    /// Takes a replica's log start. Returns the offset below which no member of the ISR has anything.
    pub fn handle_start(&mut self, id: i32, start: i64) -> Option<i64> {
        self.followers.entry(id).and_modify(|follower| follower.start = start);
        self.members.isr.iter().map(|id| Some(self.followers.get(id)?.start)).min().flatten()
    }

    /// The replicas that have what is committed from `offset` on.
    pub fn readable(&self, offset: i64) -> impl Iterator<Item = i32> {
        let has_it = move |follower: &Follower| {
            follower.start <= offset && follower.end >= Some(self.high_watermark)
        };
        self.members
            .isr
            .iter()
            .copied()
            .filter(move |id| self.followers.get(id).is_some_and(has_it))
    }

    pub fn restarting_at(&self, id: i32) -> Option<i64> {
        self.followers.get(&id)?.restarting_at
    }

    /// What an operator should know.
    pub fn trouble(&self) -> Option<String> {
        let held = self.followers.iter().find_map(|(id, follower)| Some((id, follower.held_from?)));
        let held = held.map(|(id, from)| {
            format!(
                "broker {id} has committed records from offset {from} on that the other replicas lack, so it is left \
                 as it is; to give them up, stop it and remove its directory of the partition"
            )
        });
        held.or_else(|| self.check_min_isr().err())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAG_MAX: Duration = Duration::from_secs(30);

    struct Rig(Tenure, Instant);

    fn members(isr: &[i32], min_isr: usize, partition_epoch: i32) -> Members {
        Members {
            replicas: vec![1, 2, 3],
            isr: isr.into(),
            live: vec![1, 2, 3],
            min_isr,
            partition_epoch,
            recovering: false,
        }
    }

    impl Rig {
        fn new(isr: &[i32], min_isr: usize) -> Self {
            let start = Instant::now();
            Self(Tenure::new(members(isr, min_isr, 0), 10, 5, start), start)
        }

        fn fetch(&mut self, second: u64, id: i32, offset: i64, log_end: i64) -> i64 {
            self.0.handle_fetch(
                (id, 7),
                Standing::At(offset),
                log_end,
                self.1 + Duration::from_secs(second),
            );
            self.0.high_watermark()
        }

        fn propose(&mut self, second: u64) -> Option<Vec<i32>> {
            let proposal = self.0.propose(LAG_MAX, self.1 + Duration::from_secs(second))?;
            Some(proposal.into_iter().map(|(id, _)| id).collect())
        }
    }

    #[test]
    fn only_what_every_member_has_is_committed_and_nothing_below_min_isr() {
        let mut rig = Rig::new(&[1, 2], 2);
        assert_eq!([rig.fetch(0, 1, 20, 20), rig.fetch(0, 2, 15, 20)], [5, 15]);
        rig.0.handle_members(members(&[1], 2, 1), rig.1);
        assert_eq!(rig.fetch(0, 1, 30, 30), 15);
        assert!(rig.0.trouble().unwrap().contains("needs 2"));
    }

    #[test]
    fn the_high_watermark_is_not_final_until_it_is_where_the_log_was_taken_over() {
        let mut rig = Rig::new(&[1, 2], 1);
        rig.fetch(0, 1, 10, 10);
        assert!(!rig.0.has_caught_up());
        rig.fetch(0, 2, 10, 10);
        assert!(rig.0.has_caught_up());
    }

    #[test]
    fn a_member_that_was_proposed_before_the_log_was_learned_again_still_counts() {
        let (mut earlier, mut later) = (Rig::new(&[1], 1), Rig::new(&[1], 1));
        earlier.fetch(0, 2, 10, 10);
        assert_eq!(earlier.propose(0), Some(vec![1, 2]));
        later.0.inherit(earlier.0.legacy().unwrap());
        assert_eq!(later.0.propose(LAG_MAX, later.1), Some(vec![(1, -1), (2, 7)]));
        assert_eq!([later.fetch(0, 1, 20, 20), later.fetch(0, 2, 12, 20)], [5, 12]);
    }

    #[test]
    fn a_proposed_member_counts_at_once() {
        let mut rig = Rig::new(&[1], 1);
        rig.fetch(0, 2, 9, 10);
        assert_eq!(rig.propose(0), None, "it lacks what an earlier leader may have committed");
        rig.fetch(0, 2, 10, 10);
        assert_eq!(rig.propose(0), Some(vec![1, 2]));
        assert_eq!(rig.fetch(0, 1, 20, 20), 10);
        assert!(rig.0.check_all_have(20).unwrap_err().contains("broker 2"));
    }

    #[test]
    fn a_member_that_trails_a_backlog_stays_and_a_silent_one_goes() {
        let mut rig = Rig::new(&[1, 2], 1);
        (0..100).for_each(|second| {
            _ = rig.fetch(second, 1, 10 * second as i64, 10 * second as i64 + 50)
        });
        assert_eq!(rig.propose(100), Some(vec![1]));
    }

    #[test]
    fn the_last_stock_member_is_never_shrunk_away() {
        let mut rig = Rig::new(&[1, 2], 1);
        rig.fetch(0, 2, 10, 20);
        assert_eq!(rig.propose(60), Some(vec![2]));
        rig.0.handle_members(members(&[2], 1, 1), rig.1);
        assert_eq!(rig.propose(600), None);
    }
}
