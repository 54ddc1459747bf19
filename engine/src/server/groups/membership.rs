//! One group of the classic protocol, after Kafka's `GroupMetadataManager`. There is no I/O.
//!
//! ```text
//! Empty -> PreparingRebalance -> CompletingRebalance -> Stable
//!              ^ a member comes, goes or changes, from any state
//! ```
//!
//! JoinGroup and SyncGroup are answered through a channel, when the rest of the group is ready. Call
//! [`Group::handle_time`] after each request and every now and then.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use tokio::sync::oneshot;

/// Kafka has no limit by default. This is well above any group that works.
const MEMBERS_MAX: usize = 10_000;

pub(super) type Waiter<T> = oneshot::Sender<Result<T, ResponseError>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Empty,
    /// The next generation starts once all have joined, but not before `not_before` or after `deadline`.
    Preparing {
        not_before: Instant,
        deadline: Instant,
    },
    Completing {
        deadline: Instant,
    },
    Stable,
}

/// Who a request says it is from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Identity<'a> {
    pub(super) member_id: &'a str,
    pub(super) instance_id: Option<&'a str>,
}

/// What a member says about itself when it joins.
#[derive(Clone, Debug, Default)]
pub(super) struct Profile {
    pub(super) instance_id: Option<String>,
    pub(super) client_id: String,
    pub(super) client_host: String,
    pub(super) session_timeout: Duration,
    pub(super) rebalance_timeout: Duration,
    pub(super) protocol_type: String,
    /// Names with their metadata, the preferred one first.
    pub(super) protocols: Vec<(String, Bytes)>,
}

/// The answer to JoinGroup.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Joined {
    pub(super) generation: i32,
    pub(super) member_id: String,
    pub(super) leader: String,
    pub(super) protocol: String,
    /// For the leader: each member's ID, instance ID and metadata.
    pub(super) members: Vec<(String, Option<String>, Bytes)>,
    /// The ID that a static leader had before it came back. It must not assign again.
    pub(super) former_leader: Option<String>,
}

pub(super) struct Member {
    pub(super) profile: Profile,
    pub(super) assignment: Bytes,
    seen_at: Instant,
    joining: Option<Waiter<Joined>>,
    syncing: Option<Waiter<Bytes>>,
}

impl Member {
    pub(super) fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.profile
            .protocols
            .iter()
            .find(|(name, _)| name == protocol)
            .map(|(_, metadata)| metadata)
    }

    fn dismiss(&mut self, error: ResponseError) {
        self.joining.take().into_iter().for_each(|waiter| _ = waiter.send(Err(error)));
        self.syncing.take().into_iter().for_each(|waiter| _ = waiter.send(Err(error)));
    }
}

#[derive(Default)]
pub(super) struct Group {
    phase: Phase,
    generation: i32,
    pub(super) protocol: String,
    leader: String,
    pub(super) members: BTreeMap<String, Member>,
    instances: HashMap<String, String>,
    /// IDs that have been handed out and not used yet, with when they lapse.
    promised: HashMap<String, Instant>,
}

impl Group {
    pub(super) fn state(&self) -> &'static str {
        match self.phase {
            Phase::Empty => "Empty",
            Phase::Preparing { .. } => "PreparingRebalance",
            Phase::Completing { .. } => "CompletingRebalance",
            Phase::Stable => "Stable",
        }
    }

    pub(super) fn protocol_type(&self) -> Option<&str> {
        self.members.values().next().map(|member| member.profile.protocol_type.as_str())
    }

    /// Whether anybody is in the group, or about to be.
    pub(super) fn is_live(&self) -> bool {
        !self.members.is_empty() || !self.promised.is_empty()
    }

    /// Keeps a place for a new member, which has to come back with `member_id` (KIP-394).
    pub(super) fn promise(
        &mut self,
        member_id: &str,
        profile: &Profile,
        now: Instant,
    ) -> Result<(), ResponseError> {
        self.check_profile(member_id, profile)?;
        self.promised.insert(member_id.into(), now + profile.session_timeout);
        Ok(())
    }

    fn check_profile(&self, member_id: &str, profile: &Profile) -> Result<(), ResponseError> {
        let is_same = |id: &str, member: &Member| {
            id == member_id
                || (profile.instance_id.is_some()
                    && member.profile.instance_id == profile.instance_id)
        };
        let others = || {
            self.members
                .iter()
                .filter(|(id, member)| !is_same(id, member))
                .map(|(_, member)| member)
        };
        let in_common = profile
            .protocols
            .iter()
            .any(|(name, _)| others().all(|member| member.metadata(name).is_some()));
        if profile.protocol_type.is_empty()
            || !in_common
            || others().any(|member| member.profile.protocol_type != profile.protocol_type)
        {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        let is_known =
            self.members.contains_key(member_id) || self.promised.contains_key(member_id);
        if !is_known && others().count() + self.promised.len() >= MEMBERS_MAX {
            Err(ResponseError::GroupMaxSizeReached)
        } else {
            Ok(())
        }
    }

    /// `is_new` says that `member_id` has been made for this request.
    pub(super) fn join(
        &mut self,
        member_id: &str,
        is_new: bool,
        profile: Profile,
        initial_delay: Duration,
        now: Instant,
        waiter: Waiter<Joined>,
    ) {
        let identity = Identity { member_id, instance_id: profile.instance_id.as_deref() };
        let is_known = is_new || self.promised.contains_key(member_id);
        let checked = if is_known { Ok(()) } else { self.member(identity, None, now).map(drop) };
        if let Err(error) = checked.and_then(|()| self.check_profile(member_id, &profile)) {
            return drop(waiter.send(Err(error)));
        }
        self.promised.remove(member_id);
        // A static member that comes back takes over its old place under a new ID (KIP-345).
        let former_id = profile
            .instance_id
            .clone()
            .and_then(|instance| self.instances.insert(instance, member_id.into()))
            .filter(|id| id != member_id);
        let mut before = self.members.remove(former_id.as_deref().unwrap_or(member_id));
        let error = if former_id.is_some() {
            ResponseError::FencedInstanceId
        } else {
            ResponseError::RebalanceInProgress
        };
        before.iter_mut().for_each(|before| before.dismiss(error));
        let former_leader = former_id
            .clone()
            .filter(|id| *id == self.leader)
            .inspect(|_| self.leader = member_id.into());
        let is_unchanged =
            before.as_ref().is_some_and(|before| before.profile.protocols == profile.protocols);
        let assignment = before.map(|before| before.assignment).unwrap_or_default();
        self.members.insert(
            member_id.into(),
            Member { profile, assignment, seen_at: now, joining: None, syncing: None },
        );

        let stands = match self.phase {
            Phase::Stable if former_id.is_some() => self.choose_protocol() == self.protocol,
            // A leader joins again to say that the assignment should change.
            Phase::Stable => is_unchanged && self.leader != member_id,
            Phase::Completing { .. } => is_unchanged && former_id.is_none(),
            Phase::Empty | Phase::Preparing { .. } => false,
        };
        if stands {
            return drop(waiter.send(Ok(Joined { former_leader, ..self.joined(member_id) })));
        }
        self.members.get_mut(member_id).expect("it has just been put in").joining = Some(waiter);
        self.rebalance(
            if self.phase == Phase::Empty { initial_delay } else { Duration::ZERO },
            now,
        );
    }

    fn joined(&self, member_id: &str) -> Joined {
        let listed = |(id, member): (&String, &Member)| {
            (
                id.clone(),
                member.profile.instance_id.clone(),
                member.metadata(&self.protocol).cloned().unwrap_or_default(),
            )
        };
        Joined {
            generation: self.generation,
            member_id: member_id.into(),
            leader: self.leader.clone(),
            protocol: self.protocol.clone(),
            members: if self.leader == member_id {
                self.members.iter().map(listed).collect()
            } else {
                Vec::new()
            },
            former_leader: None,
        }
    }

    /// Each member votes for the first of its protocols that all have.
    fn choose_protocol(&self) -> String {
        let Some(first) = self.members.values().next() else { return String::new() };
        let names = first.profile.protocols.iter().map(|(name, _)| name);
        let mut votes: Vec<_> = names
            .filter(|name| self.members.values().all(|member| member.metadata(name).is_some()))
            .map(|name| (name, 0))
            .collect();
        for member in self.members.values() {
            let choice =
                member.profile.protocols.iter().find_map(|(name, _)| {
                    votes.iter().position(|(candidate, _)| *candidate == name)
                });
            choice.into_iter().for_each(|at| votes[at].1 += 1);
        }
        votes
            .into_iter()
            .rev()
            .max_by_key(|&(_, count)| count)
            .map(|(name, _)| name.clone())
            .unwrap_or_default()
    }

    fn rebalance_timeout(&self) -> Duration {
        self.members
            .values()
            .map(|member| member.profile.rebalance_timeout)
            .max()
            .unwrap_or_default()
    }

    fn rebalance(&mut self, delay: Duration, now: Instant) {
        if !matches!(self.phase, Phase::Preparing { .. }) {
            for member in self.members.values_mut() {
                if let Some(waiter) = member.syncing.take() {
                    // It could send no heartbeat while it waited.
                    member.seen_at = now;
                    let _ = waiter.send(Err(ResponseError::RebalanceInProgress));
                }
            }
            self.phase = Phase::Preparing {
                not_before: now + delay,
                deadline: now + self.rebalance_timeout(),
            };
        }
    }

    /// The member that a request is from, which has thereby been heard of.
    fn member(
        &mut self,
        identity: Identity<'_>,
        generation: Option<i32>,
        now: Instant,
    ) -> Result<&mut Member, ResponseError> {
        match identity.instance_id.map(|instance| self.instances.get(instance)) {
            Some(Some(holder)) if holder != identity.member_id => {
                return Err(ResponseError::FencedInstanceId);
            }
            Some(None) => return Err(ResponseError::UnknownMemberId),
            _ => {}
        }
        let member =
            self.members.get_mut(identity.member_id).ok_or(ResponseError::UnknownMemberId)?;
        if generation.is_some_and(|generation| generation != self.generation) {
            return Err(ResponseError::IllegalGeneration);
        }
        member.seen_at = now;
        Ok(member)
    }

    pub(super) fn sync(
        &mut self,
        identity: Identity<'_>,
        generation: i32,
        mut assignments: HashMap<String, Bytes>,
        now: Instant,
        waiter: Waiter<Bytes>,
    ) {
        let phase = self.phase;
        match (self.member(identity, Some(generation), now), phase) {
            (Err(error), _) => return drop(waiter.send(Err(error))),
            (Ok(member), Phase::Completing { .. }) => member.syncing = Some(waiter),
            (Ok(member), Phase::Stable) => return drop(waiter.send(Ok(member.assignment.clone()))),
            (Ok(_), _) => return drop(waiter.send(Err(ResponseError::RebalanceInProgress))),
        }
        if identity.member_id == self.leader {
            self.phase = Phase::Stable;
            for (id, member) in &mut self.members {
                member.assignment = assignments.remove(id).unwrap_or_default();
                if let Some(waiter) = member.syncing.take() {
                    member.seen_at = now;
                    let _ = waiter.send(Ok(member.assignment.clone()));
                }
            }
        }
    }

    pub(super) fn heartbeat(
        &mut self,
        identity: Identity<'_>,
        generation: i32,
        now: Instant,
    ) -> Result<(), ResponseError> {
        self.member(identity, Some(generation), now)?;
        if matches!(self.phase, Phase::Preparing { .. }) {
            Err(ResponseError::RebalanceInProgress)
        } else {
            Ok(())
        }
    }

    /// Whether a commit may be stored. One from outside the group may be only while that is empty.
    pub(super) fn check_commit(
        &mut self,
        identity: Identity<'_>,
        generation: i32,
        now: Instant,
    ) -> Result<(), ResponseError> {
        if generation < 0 && self.members.is_empty() {
            return Ok(());
        }
        self.member(identity, Some(generation), now)?;
        if matches!(self.phase, Phase::Completing { .. }) {
            Err(ResponseError::RebalanceInProgress)
        } else {
            Ok(())
        }
    }

    /// An operator's tool removes a static member by its instance ID alone.
    pub(super) fn leave(
        &mut self,
        identity: Identity<'_>,
        now: Instant,
    ) -> Result<(), ResponseError> {
        let holder = identity
            .instance_id
            .filter(|_| identity.member_id.is_empty())
            .and_then(|instance| self.instances.get(instance))
            .cloned();
        let member_id = holder.as_deref().unwrap_or(identity.member_id);
        if self.promised.remove(member_id).is_none() {
            self.member(Identity { member_id, ..identity }, None, now)?;
            self.expel(|id, _| id == member_id, now);
        }
        Ok(())
    }

    fn expel(&mut self, is_out: impl Fn(&str, &Member) -> bool, now: Instant) {
        let out: Vec<_> = self.members.extract_if(.., |id, member| is_out(id, member)).collect();
        for (_, mut member) in out {
            member.dismiss(ResponseError::UnknownMemberId);
            member.profile.instance_id.map(|instance| self.instances.remove(&instance));
            self.rebalance(Duration::ZERO, now);
        }
    }

    /// Expels whoever is overdue, and starts the next generation if it is time.
    pub(super) fn handle_time(&mut self, now: Instant) {
        self.promised.retain(|_, lapses| now < *lapses);
        let is_waiting = |member: &Member| member.joining.is_some() || member.syncing.is_some();
        self.expel(
            |_, member| {
                !is_waiting(member) && now >= member.seen_at + member.profile.session_timeout
            },
            now,
        );
        match self.phase {
            Phase::Completing { deadline } if now >= deadline => {
                self.expel(|_, member| !is_waiting(member), now)
            }
            // A static member keeps its partitions until its session ends.
            Phase::Preparing { deadline, .. } if now >= deadline => self.expel(
                |_, member| !is_waiting(member) && member.profile.instance_id.is_none(),
                now,
            ),
            _ => {}
        }
        let Phase::Preparing { not_before, deadline } = self.phase else { return };
        let all_here = self.promised.is_empty() && self.members.values().all(is_waiting);
        if self.members.is_empty() {
            self.phase = Phase::Empty;
        } else if (all_here && now >= not_before) || now >= deadline {
            self.start_generation(now);
        }
    }

    fn start_generation(&mut self, now: Instant) {
        let present =
            || self.members.iter().filter(|(_, member)| member.joining.is_some()).map(|(id, _)| id);
        let Some(leader) = present().find(|id| **id == self.leader).or(present().next()).cloned()
        else {
            return;
        };
        (self.leader, self.protocol) = (leader, self.choose_protocol());
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.phase = Phase::Completing { deadline: now + self.rebalance_timeout() };
        let waiters: Vec<_> = self
            .members
            .iter_mut()
            .filter_map(|(id, member)| {
                let waiter = member.joining.take()?;
                member.seen_at = now;
                Some((id.clone(), waiter))
            })
            .collect();
        waiters.into_iter().for_each(|(id, waiter)| _ = waiter.send(Ok(self.joined(&id))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Rig(Group, Instant);

    impl Rig {
        fn join(
            &mut self,
            id: &str,
            is_new: bool,
            instance: Option<&str>,
        ) -> oneshot::Receiver<Result<Joined, ResponseError>> {
            let profile = Profile {
                instance_id: instance.map(Into::into),
                session_timeout: Duration::from_secs(10),
                rebalance_timeout: Duration::from_secs(60),
                protocol_type: "consumer".into(),
                protocols: vec![("range".into(), Bytes::new())],
                ..Profile::default()
            };
            let (waiter, answer) = oneshot::channel();
            self.0.join(id, is_new, profile, Duration::ZERO, self.1, waiter);
            self.pass(0);
            answer
        }

        fn sync(&mut self, member_id: &str, generation: i32) -> Result<Bytes, ResponseError> {
            let (waiter, mut answer) = oneshot::channel();
            self.0.sync(
                Identity { member_id, instance_id: None },
                generation,
                [("a".into(), "all".into())].into(),
                self.1,
                waiter,
            );
            answer.try_recv().unwrap()
        }

        fn pass(&mut self, seconds: u64) {
            self.1 += Duration::from_secs(seconds);
            self.0.handle_time(self.1);
        }

        fn stable(instance: Option<&str>) -> Self {
            let mut rig = Self(Group::default(), Instant::now());
            rig.join("a", true, instance);
            assert_eq!(rig.sync("a", 1).unwrap(), "all");
            rig
        }
    }

    #[test]
    fn a_newcomer_waits_for_the_others_or_for_their_sessions_to_end() {
        let mut rig = Rig::stable(None);
        let mut second = rig.join("b", true, None);
        let first = Identity { member_id: "a", instance_id: None };
        assert_eq!(rig.0.heartbeat(first, 1, rig.1), Err(ResponseError::RebalanceInProgress));
        assert_eq!(rig.0.check_commit(first, 1, rig.1), Ok(()));
        rig.pass(9);
        assert!(second.try_recv().is_err());
        rig.pass(1);
        let joined = second.try_recv().unwrap().unwrap();
        assert_eq!((joined.generation, joined.leader.as_str(), joined.members.len()), (2, "b", 1));
        assert_eq!(rig.0.check_commit(first, 1, rig.1), Err(ResponseError::UnknownMemberId));
    }

    #[test]
    fn a_static_member_comes_back_without_a_rebalance_and_fences_its_old_self() {
        let mut rig = Rig::stable(Some("host-1"));
        let joined = rig.join("a2", true, Some("host-1")).try_recv().unwrap().unwrap();
        assert_eq!((joined.generation, joined.former_leader.as_deref()), (1, Some("a")));
        assert_eq!(rig.sync("a2", 1).unwrap(), "all");
        assert_eq!(
            rig.0.heartbeat(Identity { member_id: "a", instance_id: Some("host-1") }, 1, rig.1),
            Err(ResponseError::FencedInstanceId)
        );
    }

    #[test]
    fn a_follower_that_waited_for_a_dead_leader_is_still_a_member() {
        let mut rig = Rig::stable(None);
        rig.join("b", true, None);
        rig.join("a", false, None);
        let (follower, (waiter, mut answer)) =
            (Identity { member_id: "b", instance_id: None }, oneshot::channel());
        rig.0.sync(follower, 2, Default::default(), rig.1, waiter);
        rig.pass(10);
        assert_eq!(answer.try_recv().unwrap(), Err(ResponseError::RebalanceInProgress));
        rig.pass(1);
        assert_eq!(rig.0.heartbeat(follower, 2, rig.1), Err(ResponseError::RebalanceInProgress));
    }

    #[test]
    fn an_outsider_commits_only_while_the_group_is_empty() {
        let (mut rig, outsider) =
            (Rig::stable(None), Identity { member_id: "", instance_id: None });
        assert_eq!(rig.0.check_commit(outsider, -1, rig.1), Err(ResponseError::UnknownMemberId));
        rig.pass(10);
        assert_eq!((rig.0.check_commit(outsider, -1, rig.1), rig.0.state()), (Ok(()), "Empty"));
    }
}
