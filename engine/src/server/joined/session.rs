//! A follower's incremental fetch session (KIP-227), which lasts as long as its connection. There is no I/O.
//!
//! A follower shares thousands of partitions with the node, and fetches whenever one has a record. So
//! only those are looked at that it has moved in, that have changed here, or that were left unsettled.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::FetchTopic;
use tokio::sync::Notify;

use crate::destination::kafka::Place;
use crate::destination::kafka::guard::Position;
use crate::id::Id;
use crate::log::Waiter;

/// A connection has only one.
const SESSION_ID: i32 = 1;

/// The high watermark and the log start.
pub(super) type Watermarks = (i64, i64);

/// What a follower last asked about one partition.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) leader_epoch: i32,
    pub(super) position: Position,
    pub(super) max_bytes: usize,
    pub(super) told: Option<Watermarks>,
    pub(super) bell: Arc<Bell>,
    /// Higher for a partition that has had records later.
    turn: u64,
}

#[derive(Default)]
struct Rung {
    places: Mutex<HashSet<Place>>,
    any: Notify,
}

impl Rung {
    fn places(&self) -> MutexGuard<'_, HashSet<Place>> {
        self.places.lock().expect("no thread panics under this lock")
    }
}

/// Makes one partition due.
pub(super) struct Bell {
    pub(super) place: Place,
    rung: Arc<Rung>,
}

impl Waiter for Bell {
    fn wake(&self) {
        self.rung.places().insert(self.place);
        self.rung.any.notify_one();
    }
}

#[derive(Default)]
pub(super) struct Session {
    /// Of the next request, or zero if that has to list every partition.
    epoch: i32,
    /// Whether the request at hand has, and so its answer must.
    is_whole: bool,
    entries: HashMap<Place, Entry>,
    /// Due whether or not their bells ring.
    unsettled: Vec<Place>,
    rung: Arc<Rung>,
    turns: u64,
}

impl Session {
    pub(super) fn handle_request(
        &mut self,
        request: &FetchRequest,
        id_of: impl Fn(&FetchTopic) -> Id,
    ) -> Result<(), ResponseError> {
        self.is_whole = request.session_epoch <= 0;
        if !self.is_whole && (request.session_id != SESSION_ID || self.epoch == 0) {
            return Err(ResponseError::FetchSessionIdNotFound);
        } else if !self.is_whole && request.session_epoch != self.epoch {
            return Err(ResponseError::InvalidFetchSessionEpoch);
        }
        // Partitions are forgotten by their topics' IDs.
        let goes_on = request.session_epoch >= 0
            && request.topics.iter().all(|topic| !topic.topic_id.is_nil());
        self.epoch = if goes_on { request.session_epoch.checked_add(1).unwrap_or(1) } else { 0 };
        let mut before = if self.is_whole { std::mem::take(&mut self.entries) } else { [].into() };
        for topic in &request.topics {
            let id = id_of(topic);
            for asked in &topic.partitions {
                let (place, leader_epoch) = ((id, asked.partition), asked.current_leader_epoch);
                let known = self.entries.remove(&place).or_else(|| before.remove(&place));
                let known = known.filter(|known| known.leader_epoch == leader_epoch);
                self.turns += 1;
                let entry = Entry {
                    leader_epoch,
                    position: Position {
                        start: asked.log_start_offset,
                        offset: asked.fetch_offset,
                        last_epoch: Some(asked.last_fetched_epoch).filter(|&epoch| epoch >= 0),
                    },
                    max_bytes: asked.partition_max_bytes.max(0) as usize,
                    told: known.as_ref().and_then(|known| known.told),
                    bell: known.map_or_else(
                        || Bell { place, rung: Arc::clone(&self.rung) }.into(),
                        |known| known.bell,
                    ),
                    turn: self.turns,
                };
                self.entries.insert(place, entry);
                self.unsettled.push(place);
            }
        }
        for topic in request.forgotten_topics_data.iter().filter(|_| !self.is_whole) {
            let places = topic.partitions.iter().map(|&index| (Id(topic.topic_id), index));
            places.for_each(|place| _ = self.entries.remove(&place));
        }
        Ok(())
    }

    pub(super) fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// The partitions to look at, or `all`. The one that has waited longest comes first, since only the
    /// first with records may exceed the size limits.
    pub(super) fn take_due(&mut self, all: bool) -> Vec<Entry> {
        let mut places = std::mem::take(&mut *self.rung.places());
        places.extend(self.unsettled.drain(..));
        let mut due: Vec<_> = match all || self.is_whole {
            true => self.entries.values().cloned().collect(),
            false => places.iter().filter_map(|place| self.entries.get(place)).cloned().collect(),
        };
        due.sort_unstable_by_key(|entry| entry.turn);
        due
    }

    /// Has partitions looked at again, at the next occasion.
    pub(super) fn keep_due(&mut self, places: impl Iterator<Item = Place>) {
        self.unsettled.extend(places);
    }

    /// Waits until some bell may have rung.
    pub(super) async fn rung(&self) {
        self.rung.any.notified().await;
    }

    pub(super) fn handle_answer(&mut self, place: Place, told: Watermarks) {
        self.entries.entry(place).and_modify(|entry| entry.told = Some(told));
    }

    /// The ID for the response. It is zero, which ends the session, past `entries_max` partitions.
    pub(super) fn conclude(&mut self, entries_max: usize) -> i32 {
        if self.entries.len() > entries_max {
            *self = Self::default();
        }
        if self.epoch == 0 { 0 } else { SESSION_ID }
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::fetch_request::{FetchPartition, ForgottenTopic};
    use uuid::Uuid;

    use super::*;

    const TOPIC: Uuid = Uuid::from_u128(7);

    /// The partitions that are due after a request.
    fn ask(
        session: &mut Session,
        epoch: i32,
        moved: &[i32],
        forgotten: &[i32],
    ) -> Result<Vec<i32>, ResponseError> {
        let moved = moved.iter().map(|&index| FetchPartition::default().with_partition(index));
        let topic = FetchTopic::default().with_topic_id(TOPIC).with_partitions(moved.collect());
        let forgotten =
            ForgottenTopic::default().with_topic_id(TOPIC).with_partitions(forgotten.into());
        let request = FetchRequest::default()
            .with_session_id(SESSION_ID)
            .with_session_epoch(epoch)
            .with_topics(vec![topic])
            .with_forgotten_topics_data(vec![forgotten]);
        session.handle_request(&request, |topic| Id(topic.topic_id))?;
        Ok(session.take_due(false).iter().map(|entry| entry.bell.place.1).collect())
    }

    #[test]
    fn only_what_has_moved_rung_or_been_left_is_due_and_the_last_served_goes_last() {
        let mut session = Session::default();
        assert_eq!(ask(&mut session, 0, &[0, 1, 2, 3, 4], &[]), Ok(vec![0, 1, 2, 3, 4]));
        assert_eq!(session.conclude(5), SESSION_ID);
        assert_eq!(ask(&mut session, 1, &[], &[]), Ok(vec![]));
        let all = session.take_due(true);
        all[3..].iter().for_each(|entry| entry.bell.wake());
        session.keep_due([(Id(TOPIC), 1)].into_iter());
        assert_eq!(ask(&mut session, 2, &[0], &[4]), Ok(vec![1, 3, 0]));
        assert_eq!(session.take_due(true).len(), 4);
    }

    #[test]
    fn a_request_out_of_turn_or_too_large_starts_the_follower_anew() {
        let mut session = Session::default();
        assert_eq!(ask(&mut session, 1, &[0], &[]), Err(ResponseError::FetchSessionIdNotFound));
        ask(&mut session, 0, &[0, 1], &[]).unwrap();
        assert_eq!(ask(&mut session, 2, &[], &[]), Err(ResponseError::InvalidFetchSessionEpoch));
        assert_eq!(ask(&mut session, -1, &[1], &[]), Ok(vec![1]));
        assert_eq!(session.conclude(2), 0);
        ask(&mut session, 0, &[0, 1, 2], &[]).unwrap();
        assert_eq!(session.conclude(2), 0);
        assert_eq!(ask(&mut session, 1, &[], &[]), Err(ResponseError::FetchSessionIdNotFound));
    }
}
