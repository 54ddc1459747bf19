//! An incremental fetch session (KIP-227): each request names only what has changed.
//!
//! Call [`Session::next_request`], then [`Session::handle_response`], and so on in turn. Partitions
//! can be wanted and forgotten at any time. The work for a request grows with the changes, not with
//! the number of partitions.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use crate::id::{Id, TopicPartition};

/// What is asked about one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ask {
    pub(super) topic_id: Option<Id>,
    pub(super) offset: i64,
    pub(super) leader_epoch: i32,
    pub(super) last_epoch: Option<i32>,
    pub(super) max_bytes: usize,
}

#[derive(Debug)]
struct Entry {
    wanted: Ask,
    /// What the broker was last told, and when it was first told of the partition.
    sent: Option<(Ask, Instant)>,
    /// Higher for a partition that was served later.
    turn: u64,
}

/// The session's part of a Fetch request.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Changes {
    pub(super) id: i32,
    pub(super) epoch: i32,
    pub(super) asks: Vec<(TopicPartition, Ask)>,
    pub(super) forgotten: BTreeMap<TopicPartition, Option<Id>>,
    /// Whether some partition is asked for the first time.
    pub(super) has_new: bool,
    /// Whether every topic has an ID. A session uses either IDs or names from start to end.
    pub(super) by_id: bool,
}

#[derive(Debug, Default)]
pub(super) struct Session {
    id: i32,
    /// Of the next request. Zero asks for a new session, and lists every partition.
    epoch: i32,
    must_restart: bool,
    by_id: bool,
    entries: HashMap<TopicPartition, Entry>,
    changed: Vec<TopicPartition>,
    forgotten: BTreeMap<TopicPartition, Option<Id>>,
    turns: u64,
}

impl Session {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The ID of the session that the broker holds for us, if any.
    pub(super) fn id(&self) -> Option<i32> {
        (self.id != 0).then_some(self.id)
    }

    /// Sets what to ask about `partition`, and returns what that was before.
    pub(super) fn want(&mut self, partition: &TopicPartition, ask: Ask) -> Option<Ask> {
        self.must_restart |= self.by_id && ask.topic_id.is_none();
        let before = match self.entries.get_mut(partition) {
            Some(entry) if entry.wanted == ask => return Some(ask),
            Some(entry) => {
                self.turns += 1;
                entry.turn = self.turns;
                Some(std::mem::replace(&mut entry.wanted, ask))
            }
            None => {
                // The broker still has the partition, and would not repeat offsets that we dropped.
                self.must_restart |= self.forgotten.contains_key(partition);
                self.entries.insert(partition.clone(), Entry { wanted: ask, sent: None, turn: 0 });
                None
            }
        };
        self.changed.push(partition.clone());
        before
    }

    pub(super) fn forget(&mut self, partition: &TopicPartition) {
        if let Some(Entry { sent: Some((ask, _)), .. }) = self.entries.remove(partition) {
            self.forgotten.insert(partition.clone(), ask.topic_id);
        }
    }

    /// What the pending response answers for `partition`, unless that is no longer wanted.
    pub(super) fn asked(&self, partition: &TopicPartition) -> Option<Ask> {
        self.entries
            .get(partition)
            .and_then(|entry| entry.sent.map(|(ask, _)| ask).filter(|&ask| ask == entry.wanted))
    }

    /// Takes note that an answer for `partition` was not used. The broker would not repeat it.
    pub(super) fn handle_dropped(&mut self, partition: &TopicPartition) {
        self.must_restart |= self.entries.contains_key(partition);
    }

    /// Whether the request sent at `sent_at` covered `partition`.
    pub(super) fn covered(&self, partition: &TopicPartition, sent_at: Instant) -> bool {
        self.entries
            .get(partition)
            .and_then(|entry| entry.sent)
            .is_some_and(|(_, since)| since <= sent_at)
    }

    pub(super) fn next_request(&mut self, now: Instant) -> Changes {
        let (mut partitions, mut forgotten) =
            (std::mem::take(&mut self.changed), std::mem::take(&mut self.forgotten));
        if std::mem::take(&mut self.must_restart) || self.epoch == 0 {
            (self.epoch, partitions, forgotten) =
                (0, self.entries.keys().cloned().collect(), BTreeMap::new());
            self.by_id = self.entries.values().all(|entry| entry.wanted.topic_id.is_some());
        }
        let mut has_new = false;
        let mut asks = Vec::with_capacity(partitions.len());
        for partition in partitions {
            let Some(entry) = self.entries.get_mut(&partition) else { continue };
            if self.epoch == 0 || entry.sent.is_none_or(|(ask, _)| ask != entry.wanted) {
                has_new |= entry.sent.is_none();
                entry.sent = Some((entry.wanted, entry.sent.map_or(now, |(_, since)| since)));
                asks.push((entry.turn, partition, entry.wanted));
            }
        }
        // Only the first partition with data may exceed the size limits, so each must get its turn.
        asks.sort_unstable_by(|one, other| (one.0, &one.1).cmp(&(other.0, &other.1)));
        let asks = asks.into_iter().map(|(_, partition, ask)| (partition, ask)).collect();
        Changes { id: self.id, epoch: self.epoch, asks, forgotten, has_new, by_id: self.by_id }
    }

    /// Takes the session ID of a response. It is zero if the broker keeps no session, or refused ours.
    pub(super) fn handle_response(&mut self, id: i32) {
        self.id = id;
        self.epoch = if id == 0 { 0 } else { self.epoch.checked_add(1).unwrap_or(1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn partition(partition: i32) -> TopicPartition {
        TopicPartition { topic: "orders".into(), partition }
    }

    fn ask(offset: i64) -> Ask {
        Ask { topic_id: None, offset, leader_epoch: 0, last_epoch: None, max_bytes: 1 }
    }

    fn established(id: i32) -> Session {
        let mut session = Session::default();
        (0..3).for_each(|index| _ = session.want(&partition(index), ask(0)));
        assert_eq!(next(&mut session), (0, vec![0, 1, 2], vec![]));
        session.handle_response(id);
        session
    }

    fn next(session: &mut Session) -> (i32, Vec<i32>, Vec<i32>) {
        let changes = session.next_request(Instant::now());
        let asked = changes.asks.iter().map(|(partition, _)| partition.partition).collect();
        (
            changes.epoch,
            asked,
            changes.forgotten.keys().map(|partition| partition.partition).collect(),
        )
    }

    #[test]
    fn a_request_names_only_changes() {
        let mut session = established(7);
        session.want(&partition(0), ask(0));
        session.want(&partition(1), ask(5));
        session.forget(&partition(2));
        assert_eq!(next(&mut session), (1, vec![1], vec![2]));
    }

    #[test]
    fn without_a_session_those_served_go_last() {
        let mut session = established(0);
        session.want(&partition(0), ask(5));
        assert_eq!(next(&mut session), (0, vec![1, 2, 0], vec![]));
    }

    #[test]
    fn an_answer_for_a_partition_that_left_and_came_back_is_dropped() {
        let mut session = established(7);
        session.forget(&partition(1));
        session.want(&partition(1), ask(0));
        assert_eq!([0, 1].map(|index| session.asked(&partition(index))), [Some(ask(0)), None]);
        assert_eq!(next(&mut session), (0, vec![0, 1, 2], vec![]));
    }
}
