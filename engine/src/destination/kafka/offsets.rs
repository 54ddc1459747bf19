//! Group offsets, through the cluster's own group coordinators.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::{
    FindCoordinatorRequest, ListGroupsRequest, OffsetCommitRequest, OffsetFetchRequest,
};

use super::Joined;
use super::brokers::{check, group};
use super::image::Image;
use super::store::{Key, Tables};
use crate::client::by_topic;
use crate::destination::{Commit, Held, OffsetKey};
use crate::id::TopicPartition;
use crate::protocol::string;

/// The last version of OffsetFetch and OffsetCommit that names topics.
const BY_NAME: i16 = 9;
const GROUPS_PER_REQUEST: usize = 500;
/// A commit takes a request for each group, and a broker answers one at a time on a connection.
const PARALLEL_COMMITS: usize = 16;
/// A group that has members is left alone for this long.
const LIVE_PAUSE: Duration = Duration::from_secs(2);
/// A commit cannot be made on a condition, so one is renewed only if it has just been read.
const RENEWAL_READ_MAX: Duration = Duration::from_secs(1);

type Commits = HashMap<TopicPartition, Commit>;

/// What Kafka does not keep.
#[derive(Default)]
pub struct Groups {
    coordinators: RefCell<HashMap<Arc<str>, i32>>,
    /// This node's latest commits.
    written: RefCell<HashMap<OffsetKey, i64>>,
    live_until: RefCell<HashMap<Arc<str>, Instant>>,
}

impl Joined {
    /// The coordinator of each group. The first call has Kafka create its offsets topic.
    pub(super) async fn find_coordinators(
        &self,
        image: &Image,
        groups: &[&Arc<str>],
    ) -> Vec<Result<i32, String>> {
        let known = &self.groups.coordinators;
        let unknown: Vec<_> = groups
            .iter()
            .filter(|group| known.borrow().get(**group).is_none_or(|&id| !image.is_live(id)))
            .collect();
        let mut error = "it has no coordinator".to_owned();
        for groups in unknown.chunks(GROUPS_PER_REQUEST) {
            groups.iter().for_each(|group| _ = known.borrow_mut().remove(**group));
            let request = FindCoordinatorRequest::default()
                .with_coordinator_keys(groups.iter().map(|group| string(group)).collect());
            let response = self.brokers.call_any(image, &request, i16::MAX).await;
            for answer in response
                .map_err(|cause| error = cause)
                .iter()
                .flat_map(|response| &response.coordinators)
            {
                match check(answer.error_code, None) {
                    Ok(()) => {
                        _ = known.borrow_mut().insert(answer.key.as_str().into(), answer.node_id.0)
                    }
                    Err(cause) => error = cause,
                }
            }
        }
        groups
            .iter()
            .map(|group| known.borrow().get(*group).copied().ok_or_else(|| error.clone()))
            .collect()
    }

    /// The commits of each group, or why they are unknown.
    async fn read_groups(
        &self,
        groups: &[&Arc<str>],
    ) -> HashMap<Arc<str>, Result<Commits, String>> {
        let (image, mut all) = (self.image(), HashMap::new());
        let coordinators = self.find_coordinators(&image, groups).await;
        for (coordinator, groups) in group(coordinators.into_iter().zip(groups)) {
            for groups in groups.chunks(GROUPS_PER_REQUEST) {
                let asked = groups.iter().map(|group| {
                    OffsetFetchRequestGroup::default()
                        .with_group_id(string(group))
                        .with_topics(None)
                });
                let request = OffsetFetchRequest::default().with_groups(asked.collect());
                let response = async {
                    self.brokers.call(&image, coordinator.clone()?, &request, BY_NAME).await
                }
                .await;
                let error = response
                    .as_ref()
                    .err()
                    .map_or("the coordinator leaves it out of its answer", String::as_str);
                all.extend(groups.iter().map(|&group| (Arc::clone(group), Err(error.to_owned()))));
                for answer in response.iter().flat_map(|response| &response.groups) {
                    let commits = answer.topics.iter().flat_map(|topic| {
                        let name = Arc::<str>::from(topic.name.as_str());
                        topic
                            .partitions
                            .iter()
                            .filter(|one| one.error_code == 0 && one.committed_offset >= 0)
                            .map(move |one| {
                                let metadata = one.metadata.as_deref().unwrap_or_default().into();
                                let commit = Commit {
                                    offset: one.committed_offset,
                                    leader_epoch: one.committed_leader_epoch,
                                    metadata,
                                    mirrored: false,
                                };
                                (
                                    TopicPartition {
                                        topic: Arc::clone(&name),
                                        partition: one.partition_index,
                                    },
                                    commit,
                                )
                            })
                    });
                    let code = Some(answer.error_code)
                        .filter(|&code| code != ResponseError::GroupIdNotFound.code());
                    all.insert(
                        answer.group_id.as_str().into(),
                        check(code.unwrap_or(0), None).map(|()| commits.collect()),
                    );
                }
            }
        }
        self.groups
            .coordinators
            .borrow_mut()
            .retain(|group, _| all.get(group).is_none_or(Result::is_ok));
        all
    }

    pub(super) async fn read_offsets(&self, keys: &[OffsetKey]) -> Vec<Held> {
        let now = Instant::now();
        self.groups.live_until.borrow_mut().retain(|_, until| now < *until);
        let idle = keys
            .iter()
            .map(|key| (&key.group, ()))
            .filter(|(group, _)| !self.groups.live_until.borrow().contains_key(*group));
        let groups = self.read_groups(&group(idle).into_keys().collect::<Vec<_>>()).await;
        let held = |key: &OffsetKey| match groups.get(&key.group) {
            None => Held { live: true, ..Held::default() },
            Some(Err(error)) => Held {
                live: true,
                error: Some(format!("the group {:?}: {error}", key.group)),
                ..Held::default()
            },
            Some(Ok(commits)) => {
                let mark = |it: &Commit| Commit { mirrored: self.is_ours(key, it), ..it.clone() };
                let commit = commits.get(&key.partition);
                Held {
                    commit: commit.map(mark),
                    expires: self.groups.written.borrow().get(key) != commit.map(|it| &it.offset),
                    ..Held::default()
                }
            }
        };
        keys.iter().map(held).collect()
    }

    /// Consumers commit with a leader epoch. Of an earlier node's commits only the group is on record.
    fn is_ours(&self, key: &OffsetKey, commit: &Commit) -> bool {
        commit.leader_epoch == -1
            && self.groups.written.borrow().get(key).map_or_else(
                || self.store.tables.borrow().groups.contains(&key.group),
                |&offset| offset == commit.offset,
            )
    }

    /// Another node may commit from now on, which makes what this one has written meaningless.
    pub(super) fn forget_written(&self) {
        self.groups.written.take();
    }

    /// Makes the mirrors' commits for `groups` again, on the partitions that are copies.
    pub(super) async fn renew_commits(
        &self,
        groups: &[Arc<str>],
        is_copy: impl Fn(&TopicPartition) -> bool,
    ) -> Result<(), String> {
        let started = Instant::now();
        let claimed = |group: &&Arc<str>| self.store.tables.borrow().groups.contains(*group);
        let read = self.read_groups(&groups.iter().filter(claimed).collect::<Vec<_>>()).await;
        if started.elapsed() > RENEWAL_READ_MAX || !self.is_chief() {
            return Err("somebody else may have committed meanwhile".into());
        }
        let commits = read.into_iter().flat_map(|(group, commits)| {
            let key = move |partition| OffsetKey { group: Arc::clone(&group), partition };
            commits.into_iter().flatten().map(move |(partition, commit)| (key(partition), commit))
        });
        let ours =
            commits.filter(|(key, commit)| is_copy(&key.partition) && self.is_ours(key, commit));
        self.write_offsets(ours.collect()).await
    }

    /// Kafka refuses such a commit for a group that has members, which is then left as it is.
    pub(super) async fn write_offsets(
        &self,
        writes: Vec<(OffsetKey, Commit)>,
    ) -> Result<(), String> {
        let (image, groups) =
            (self.image(), group(writes.iter().map(|write| (&write.0.group, write))));
        let coordinators =
            self.find_coordinators(&image, &groups.keys().copied().collect::<Vec<_>>()).await;
        let claim = |tables: &Tables| {
            let new = groups.keys().filter(|group| !tables.groups.contains(**group));
            Ok(new
                .map(|&group| Key::Group { group: Arc::clone(group) }.with(Some(&true)))
                .collect())
        };
        self.write(claim).await?;
        let silent = RefCell::new(HashMap::<i32, String>::new());
        let commit =
            async |((group, writes), coordinator): ((&Arc<str>, Vec<_>), Result<i32, String>)| {
                let committed = async {
                    let id = coordinator?;
                    self.check_stint(self.stint.get())?;
                    // Each further group would wait for the same broker as long again.
                    silent.borrow().get(&id).cloned().map_or(Ok(()), Err)?;
                    let answer = self.commit(&image, id, group, &writes).await;
                    answer.inspect_err(|error| _ = silent.borrow_mut().insert(id, error.clone()))?
                };
                committed.await.map_err(|error| {
                    self.groups.coordinators.borrow_mut().remove(group);
                    format!("the group {group:?}: {error}")
                })
            };
        let outcomes = stream::iter(groups.into_iter().zip(coordinators).map(commit))
            .buffer_unordered(PARALLEL_COMMITS);
        outcomes.collect::<Vec<_>>().await.into_iter().collect()
    }

    pub(super) async fn disown_groups(&self, groups: &[Arc<str>]) -> Result<(), String> {
        let gone: HashSet<_> = groups.iter().collect();
        self.groups.written.borrow_mut().retain(|key, _| !gone.contains(&key.group));
        self.groups.coordinators.borrow_mut().retain(|group, _| !gone.contains(group));
        let removal =
            |group: &Arc<str>| Key::Group { group: Arc::clone(group) }.with(None::<&bool>);
        for groups in groups.chunks(GROUPS_PER_REQUEST) {
            self.write(|_| Ok(groups.iter().map(removal).collect())).await?;
        }
        Ok(())
    }

    /// The outer error is about the coordinator, and the inner about the group.
    async fn commit(
        &self,
        image: &Image,
        coordinator: i32,
        group: &Arc<str>,
        writes: &[&(OffsetKey, Commit)],
    ) -> Result<Result<(), String>, String> {
        let partitions = writes.iter().map(|(key, commit)| {
            let partition = OffsetCommitRequestPartition::default()
                .with_partition_index(key.partition.partition)
                .with_committed_offset(commit.offset)
                .with_committed_metadata(Some(string(&commit.metadata)));
            (&key.partition, partition)
        });
        let topics = by_topic(partitions).into_iter().map(|(name, partitions)| {
            OffsetCommitRequestTopic::default().with_name(string(name)).with_partitions(partitions)
        });
        let request = OffsetCommitRequest::default()
            .with_group_id(string(group))
            .with_topics(topics.collect());
        let response = self.brokers.call(image, coordinator, &request, BY_NAME).await?;
        let mut codes = response
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .map(|answer| answer.error_code);
        let (code, now) = (codes.find(|&code| code != 0).unwrap_or(0), Instant::now());
        if let Some(ResponseError::UnknownMemberId | ResponseError::RebalanceInProgress) =
            code.err()
        {
            self.groups.live_until.borrow_mut().insert(Arc::clone(group), now + LIVE_PAUSE);
            return Ok(Ok(()));
        }
        let written = writes.iter().map(|(key, commit)| (key.clone(), commit.offset));
        Ok(check(code, None).map(|()| self.groups.written.borrow_mut().extend(written)))
    }

    /// It fails while a group that is past a cut has members.
    pub(super) async fn lower_commits(
        &self,
        mut ends: HashMap<TopicPartition, i64>,
    ) -> Result<(), String> {
        let image = self.image();
        // Without a cut, no consumer can have got further.
        ends.retain(|partition, end| {
            let seat =
                image.find(partition).and_then(|(_, partition)| self.seat(partition.place()));
            seat.is_some_and(|seat| *end < seat.log.bounds().end)
        });
        if ends.is_empty() {
            return Ok(());
        }
        let mut names = BTreeMap::new();
        for (id, _) in image.live_stock() {
            let listing =
                self.brokers.call(&image, id, &ListGroupsRequest::default(), i16::MAX).await?;
            check(listing.error_code, None)?;
            let groups = listing
                .groups
                .iter()
                .filter(|group| !group.group_type.eq_ignore_ascii_case("share"));
            names.extend(groups.map(|group| (Arc::<str>::from(group.group_id.as_str()), ())));
        }
        let mut writes = Vec::new();
        for (group, commits) in self.read_groups(&names.keys().collect::<Vec<_>>()).await {
            let commits = commits.map_err(|error| format!("the group {group:?}: {error}"))?;
            writes.extend(commits.into_iter().filter_map(|(partition, commit)| {
                let end = *ends.get(&partition).filter(|&&end| commit.offset > end)?;
                Some((
                    OffsetKey { group: Arc::clone(&group), partition },
                    Commit::mirrored(end, commit.metadata),
                ))
            }));
        }
        let moved: Vec<_> = writes.iter().map(|(key, _)| Arc::clone(&key.group)).collect();
        self.groups.live_until.borrow_mut().clear();
        self.write_offsets(writes).await?;
        let live = moved.iter().find(|group| self.groups.live_until.borrow().contains_key(*group));
        live.map_or(Ok(()), |group| {
            Err(format!("the group {group:?} is past the cut and has members; stop them"))
        })
    }
}
