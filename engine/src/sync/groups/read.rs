//! Reads the offsets of the groups that one source broker coordinates.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::{
    GroupId, ListGroupsRequest, OffsetFetchRequest, OffsetFetchResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::{Reading, SourceCommit};
use crate::client::{Cause, ClientError, Connection};
use crate::config::MirrorConfig;
use crate::destination::OffsetKey;
use crate::id::TopicPartition;
use crate::protocol::{STRING_LEN_MAX, error_name, string};

/// From this version on, one OffsetFetch serves many groups. The one after the next has topic IDs.
const BATCHED: i16 = 8;
const GROUPS_PER_REQUEST: usize = 500;

type Offsets = HashMap<TopicPartition, SourceCommit>;

/// Remembers what it has read, so that each reading holds only changes.
#[derive(Default)]
pub struct GroupReader {
    known: HashMap<Arc<str>, Offsets>,
    /// When the last reading without any error was started.
    pub complete_as_of: Option<Instant>,
    /// Those of the groups last asked about that may be there, although they are not read.
    unseen: Vec<Arc<str>>,
    /// What kept the last reading from being complete.
    pub error: Option<String>,
    /// Whether the last reading lacked a group of the one before, which may have moved to a new broker.
    pub has_lost_groups: bool,
}

/// What a response says about one partition of one group.
struct Answer<'a> {
    topic: &'a str,
    partition: i32,
    offset: i64,
    metadata: &'a Option<StrBytes>,
    error_code: i16,
}

/// The two forms of the response have the same fields, in different types.
macro_rules! answers {
    ($topics:expr) => {
        $topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|partition| Answer {
                topic: &topic.name,
                partition: partition.partition_index,
                offset: partition.committed_offset,
                metadata: &partition.metadata,
                error_code: partition.error_code,
            })
        })
    };
}

impl GroupReader {
    /// Has the next reading hold everything.
    pub fn forget(&mut self) {
        self.known.values_mut().for_each(HashMap::clear);
    }

    /// The groups of the last reading, and those that may only be out of its sight.
    pub fn groups(&self) -> Vec<Arc<str>> {
        self.known.keys().chain(&self.unseen).cloned().collect()
    }

    /// Finds those of the `missing` groups that a filter or a lost permission explains. Any broker
    /// checks the permission before it looks for the group.
    pub async fn ask_about(
        &mut self,
        connection: &mut Connection,
        config: &MirrorConfig,
        missing: &[Arc<str>],
    ) -> Result<(), ClientError> {
        let names: Vec<_> = missing.iter().map(|group| string(group)).collect();
        let (version, responses) = fetch(connection, &names).await?;
        let codes: Vec<_> = match version {
            BATCHED.. => (responses.iter().flat_map(|response| &response.groups))
                .map(|group| (group.group_id.as_str(), group.error_code))
                .collect(),
            _ => {
                missing.iter().zip(&responses).map(|(name, it)| (&**name, it.error_code)).collect()
            }
        };
        let denied = ResponseError::GroupAuthorizationFailed.code();
        let unseen =
            codes.into_iter().filter(|&(group, code)| code == denied || !config.wants_group(group));
        self.unseen = unseen.map(|(group, _)| group.into()).collect();
        Ok(())
    }

    /// Reads the commits on `topics`, which are sorted. One group's error stops no other.
    pub async fn read(
        &mut self,
        connection: &mut Connection,
        config: &MirrorConfig,
        topics: &[Arc<str>],
    ) -> Result<Reading, ClientError> {
        let started = Instant::now();
        let listing = connection.call(&ListGroupsRequest::default()).await?;
        // A broker that is loading some groups lists the others.
        let mut error = match listing.error_code.err() {
            Some(code @ ResponseError::CoordinatorLoadInProgress) => {
                Some(format!("the source answers {}", error_name(code)))
            }
            Some(code) => return Err(connection.error(Cause::Code(code))),
            None => None,
        };
        let has_offsets = |group_type: &str| !group_type.eq_ignore_ascii_case("share");
        let listed = listing
            .groups
            .into_iter()
            .filter(|group| has_offsets(&group.group_type))
            .map(|group| group.group_id);
        let groups: Vec<_> = listed
            .filter(|group| group.len() <= STRING_LEN_MAX && config.wants_group(group))
            .collect();
        let (version, responses) = fetch(connection, &groups).await?;

        let mut reading = Reading {
            since: self.complete_as_of,
            finished: Instant::now(),
            changes: HashMap::new(),
        };
        let mut before = std::mem::take(&mut self.known);
        let mut take = |name: &str,
                        error_code: i16,
                        answers: &mut dyn Iterator<Item = Answer<'_>>| {
            let (group, known) =
                before.remove_entry(name).unwrap_or_else(|| (name.into(), Offsets::new()));
            let (offsets, code) = compare(&group, known, answers, topics, &mut reading.changes);
            // A group can be deleted between the two requests.
            if let Some(code) =
                error_code.err().or(code).filter(|&code| code != ResponseError::GroupIdNotFound)
            {
                error =
                    Some(format!("the source answers {} for the group {name:?}", error_name(code)));
            }
            self.known.insert(group, offsets);
        };
        for (index, OffsetFetchResponse { groups: batched, topics, error_code, .. }) in
            responses.iter().enumerate()
        {
            batched.iter().for_each(|group| {
                take(&group.group_id, group.error_code, &mut answers!(group.topics))
            });
            if version < BATCHED {
                take(&groups[index], *error_code, &mut answers!(topics));
            }
        }
        self.has_lost_groups = !before.is_empty();
        self.complete_as_of = if error.is_none() { Some(started) } else { self.complete_as_of };
        self.error = error;
        Ok(reading)
    }
}

async fn fetch(
    connection: &mut Connection,
    groups: &[GroupId],
) -> Result<(i16, Vec<OffsetFetchResponse>), ClientError> {
    let version = connection.version::<OffsetFetchRequest>()?.min(BATCHED + 1);
    Ok((version, connection.call_all(&requests(groups, version), version).await?))
}

fn requests(groups: &[GroupId], version: i16) -> Vec<OffsetFetchRequest> {
    let group = |group: &GroupId| {
        OffsetFetchRequestGroup::default().with_group_id(group.clone()).with_topics(None)
    };
    let request = |groups: &[GroupId]| match version {
        BATCHED.. => OffsetFetchRequest::default().with_groups(groups.iter().map(group).collect()),
        _ => OffsetFetchRequest::default().with_group_id(groups[0].clone()).with_topics(None),
    };
    groups.chunks(if version >= BATCHED { GROUPS_PER_REQUEST } else { 1 }).map(request).collect()
}

/// Adds to `changes` what differs from `known`. Returns the group's offsets, and an error among them.
fn compare(
    group: &Arc<str>,
    mut known: Offsets,
    answers: &mut dyn Iterator<Item = Answer<'_>>,
    topics: &[Arc<str>],
    changes: &mut HashMap<OffsetKey, SourceCommit>,
) -> (Offsets, Option<ResponseError>) {
    let mut error = None;
    for answer in answers {
        let Ok(at) = topics.binary_search_by(|topic| (**topic).cmp(answer.topic)) else { continue };
        error = error.or(answer.error_code.err());
        let partition =
            TopicPartition { topic: Arc::clone(&topics[at]), partition: answer.partition };
        let metadata = answer
            .metadata
            .as_deref()
            .filter(|metadata| metadata.len() <= STRING_LEN_MAX)
            .unwrap_or_default();
        let is_known = known
            .get(&partition)
            .is_some_and(|known| known.offset == answer.offset && known.metadata == metadata);
        if answer.error_code == 0 && answer.offset >= 0 && !is_known {
            let commit = SourceCommit { offset: answer.offset, metadata: metadata.into() };
            changes.insert(
                OffsetKey { group: Arc::clone(group), partition: partition.clone() },
                commit.clone(),
            );
            known.insert(partition, commit);
        }
    }
    (known, error)
}
