//! Reads a partition from the source's leader, or from a stock replica of the copy.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::fetch_response::PartitionData;

use super::run::Meter;
use super::{Chunk, Finding, Plan, Side, Target, Which};
use crate::batch;
use crate::client::{Cluster, ClusterView, Connection, Leader, Links, backoff, explain};
use crate::config::Address;
use crate::destination::kafka::{Ask, Brokers, Guest, Place, Replicas};
use crate::protocol::{EARLIEST, LATEST, error_name};

/// For how long a read is tried again.
const PATIENCE: Duration = Duration::from_secs(4);
/// A broker that has been given up is not waited for again for this long, or each of its partitions would.
const SHUNNED: Duration = Duration::from_secs(30);
/// Damage on the wire does not come again.
const DAMAGED_TRIES: u32 = 3;
const QUOTA_WAIT_MAX: Duration = Duration::from_secs(30);

/// Why one attempt has failed.
pub(super) enum Setback {
    /// It concerns the partition.
    Passing(String),
    /// It concerns the broker, or the lack of one.
    Unreachable(String),
    Damaged(String),
    Final(String),
}

/// A partition on some broker.
pub(super) trait Remote {
    const SIDE: Which;

    /// The broker that the next attempt goes to, if one is known.
    fn peer(&self) -> Option<i32>;
    async fn fetch(&mut self, offset: i64, max_bytes: usize) -> Result<PartitionData, Setback>;
    async fn list_offset(&mut self, timestamp: i64) -> Result<i64, Setback>;
    fn explain(&self, code: ResponseError) -> Setback;
    /// Forgets where the partition is.
    fn doubt(&mut self) {}
}

/// The brokers that have been given up, with when and why.
pub(super) type Shunned = HashMap<Option<i32>, (Instant, String)>;

/// A [`Remote`] whose passing errors are waited out.
pub(super) struct Retried<'a, R> {
    pub(super) remote: R,
    pub(super) shunned: &'a mut Shunned,
    pub(super) meter: Meter<'a>,
}

impl<R: Remote> Retried<'_, R> {
    async fn persist<T>(
        &mut self,
        offset: Option<i64>,
        attempt: impl AsyncFn(&mut R) -> Result<T, Setback>,
    ) -> Result<T, Finding> {
        let known = self.shunned.get(&self.remote.peer());
        if let Some((_, why)) = known.filter(|(since, _)| since.elapsed() < SHUNNED) {
            return Err(Finding::Unknown(why.clone()));
        }
        let (started, mut failures) = (Instant::now(), 0);
        loop {
            let setback = match attempt(&mut self.remote).await {
                Ok(result) => return Ok(result),
                Err(setback) => setback,
            };
            failures += 1;
            let is_late = started.elapsed() > PATIENCE;
            match setback {
                Setback::Final(why) => return Err(Finding::Unknown(why)),
                Setback::Passing(why) if is_late => return Err(Finding::Unknown(why)),
                Setback::Unreachable(why) if is_late => {
                    self.shunned.insert(self.remote.peer(), (Instant::now(), why.clone()));
                    return Err(Finding::Unknown(why));
                }
                Setback::Damaged(what) if failures >= DAMAGED_TRIES => {
                    return Err(match R::SIDE {
                        Which::Source => Finding::Unknown(format!("on the source, {what}")),
                        Which::Copy => Finding::Damaged { offset, what },
                    });
                }
                Setback::Damaged(_) => {}
                _ => self.remote.doubt(),
            }
            tokio::time::sleep(backoff(failures).min(PATIENCE / 4)).await;
        }
    }

    /// The log's start and end.
    pub(super) async fn bounds(&mut self) -> Result<Range<i64>, Finding> {
        self.persist(None, bounds).await
    }
}

async fn bounds<R: Remote>(remote: &mut R) -> Result<Range<i64>, Setback> {
    Ok(remote.list_offset(EARLIEST).await?..remote.list_offset(LATEST).await?)
}

async fn read_once<R: Remote>(remote: &mut R, offset: i64, step: usize) -> Result<Chunk, Setback> {
    let answer = remote.fetch(offset, step).await?;
    let records = match answer.error_code.err() {
        None => answer.records.unwrap_or_default(),
        Some(ResponseError::OffsetOutOfRange) => Default::default(),
        Some(code) => return Err(remote.explain(code)),
    };
    // Unlike Fetch, ListOffsets fails while a new leader's high watermark is lower than the old one's.
    if records.is_empty() {
        let offsets = bounds(remote).await?;
        let why = || format!("{} gives no batch for offset {offset}", R::SIDE.name());
        return match offsets.contains(&offset) {
            true => Err(Setback::Passing(why())),
            false => Ok(Chunk { start: offsets.start, end: offsets.end, batches: records }),
        };
    }
    let (len, cause) = batch::check_all(&records);
    let batches = records.slice(..len);
    let headers = batch::batches(&batches).map_while(Result::ok).map(|batch| batch.header);
    let Some(last) = headers.map(|it| it.last_offset).max().filter(|&last| last >= offset) else {
        let cause = cause.map_or("its length or its offset is wrong".into(), |it| it.to_string());
        return Err(Setback::Damaged(format!("the batch at offset {offset} is damaged: {cause}")));
    };
    let end = answer.high_watermark.max(last + 1);
    Ok(Chunk { start: answer.log_start_offset.max(0), end, batches })
}

impl<R: Remote> Side for Retried<'_, R> {
    async fn read(&mut self, offset: i64) -> Result<Chunk, Finding> {
        let step = self.meter.step();
        let read = async |remote: &mut R| read_once(remote, offset, step).await;
        let chunk = self.persist(Some(offset), read).await?;
        self.meter.count(offset, chunk.batches.len()).await;
        Ok(chunk)
    }
}

/// One thread's way to the source.
pub(super) struct Origin {
    cluster: Cluster,
    links: Links,
    cluster_id: String,
    view: Option<ClusterView>,
    is_stale: bool,
}

impl Origin {
    pub(super) fn new(plan: &Plan) -> Self {
        Self {
            cluster: Cluster::new(plan.bootstrap.clone(), plan.settings.clone()),
            links: Links::new(plan.settings.clone(), Some(plan.source_cluster_id.clone())),
            cluster_id: plan.source_cluster_id.clone(),
            view: None,
            is_stale: true,
        }
    }
}

fn unreachable(error: impl std::fmt::Display) -> Setback {
    Setback::Unreachable(format!("cannot reach the source at {error}"))
}

/// A partition of the source.
pub(super) struct Original<'a> {
    pub(super) origin: &'a mut Origin,
    pub(super) target: &'a Target,
    /// A joined node sends its consumers to a stock broker.
    pub(super) referral: Option<i32>,
}

impl Original<'_> {
    /// The leader, and the address of the broker `preferred` or else of the leader.
    async fn route(&mut self, preferred: Option<i32>) -> Result<(Leader, Address), Setback> {
        let (origin, partition) = (&mut *self.origin, &self.target.partition);
        if origin.is_stale {
            origin.view = Some(origin.cluster.view(&[]).await.map_err(unreachable)?);
            origin.is_stale = false;
        }
        let view = origin.view.as_ref().expect("it is stale until it has been read");
        if view.cluster_id != origin.cluster_id {
            let why =
                format!("the source's address leads to another cluster, {:?}", view.cluster_id);
            return Err(Setback::Final(why));
        }
        let is_listed = view.topics.contains_key(&partition.topic);
        let setback = if is_listed { Setback::Unreachable } else { Setback::Final };
        let (leader, topic_id) = view.leader(partition).map_err(setback)?;
        if topic_id.zip(self.target.source_topic_id).is_some_and(|(is, was)| is != was) {
            return Err(Setback::Final("the source's topic has been created anew".into()));
        }
        let address = preferred.and_then(|id| view.brokers.get(&id));
        Ok((leader, address.unwrap_or(&view.brokers[&leader.id]).clone()))
    }
}

impl Remote for Original<'_> {
    const SIDE: Which = Which::Source;

    fn peer(&self) -> Option<i32> {
        Some(self.origin.view.as_ref()?.leader(&self.target.partition).ok()?.0.id)
    }

    async fn fetch(&mut self, offset: i64, max_bytes: usize) -> Result<PartitionData, Setback> {
        loop {
            let (leader, address) = self.route(self.referral).await?;
            let fetch = async |connection: &mut Connection| {
                connection.fetch_one(&self.target.partition, leader, offset, max_bytes as i32).await
            };
            let (answer, wait) =
                self.origin.links.with(&address, fetch).await.map_err(unreachable)?;
            tokio::time::sleep(wait.min(QUOTA_WAIT_MAX)).await;
            match answer {
                Some(answer) if answer.preferred_read_replica.0 >= 0 && self.referral.is_none() => {
                    self.referral = Some(answer.preferred_read_replica.0)
                }
                Some(answer) => return Ok(answer),
                // A client that is over its quota gets no records.
                None if !wait.is_zero() => {}
                None => return Err(Setback::Passing("the source leaves the partition out".into())),
            }
        }
    }

    async fn list_offset(&mut self, timestamp: i64) -> Result<i64, Setback> {
        let (leader, address) = self.route(None).await?;
        let asked = [(self.target.partition.clone(), leader)];
        let list =
            async |connection: &mut Connection| connection.list_offsets(&asked, timestamp).await;
        let answers = self.origin.links.with(&address, list).await.map_err(unreachable)?;
        answers.get(&self.target.partition).map_err(Setback::Passing)
    }

    fn explain(&self, code: ResponseError) -> Setback {
        if code.is_retriable() {
            Setback::Passing(explain(code))
        } else {
            Setback::Final(explain(code))
        }
    }

    fn doubt(&mut self) {
        (self.origin.is_stale, self.referral) = (true, None);
    }
}

/// A partition of the copy, on one stock broker.
pub(super) struct Replica<'a> {
    pub(super) cluster: &'a Guest,
    pub(super) brokers: &'a Brokers,
    pub(super) id: i32,
    pub(super) place: Place,
}

impl Replica<'_> {
    async fn ask<T>(
        &self,
        ask: impl AsyncFnOnce(Replicas<'_>) -> Result<HashMap<Place, T>, String>,
    ) -> Result<T, Setback> {
        let image = self.cluster.image.borrow().clone();
        let answers = ask(Replicas { brokers: self.brokers, image: &image, id: self.id }).await;
        let answer = answers.map_err(Setback::Unreachable)?.remove(&self.place);
        answer.ok_or_else(|| Setback::Passing("the broker leaves the partition out".into()))
    }
}

impl Remote for Replica<'_> {
    const SIDE: Which = Which::Copy;

    fn peer(&self) -> Option<i32> {
        Some(self.id)
    }

    async fn fetch(&mut self, offset: i64, max_bytes: usize) -> Result<PartitionData, Setback> {
        let asks = [Ask { place: self.place, offset, last_epoch: None, max_bytes }];
        self.ask(async |replicas| replicas.read(&asks).await).await
    }

    async fn list_offset(&mut self, timestamp: i64) -> Result<i64, Setback> {
        let answer = self.ask(async |replicas| replicas.offsets(&[self.place], timestamp).await);
        answer.await?.map_err(Setback::Passing)
    }

    fn explain(&self, code: ResponseError) -> Setback {
        let what = format!("the broker answers {}", error_name(code));
        if code == ResponseError::CorruptMessage {
            Setback::Damaged(what)
        } else {
            Setback::Passing(what)
        }
    }
}
