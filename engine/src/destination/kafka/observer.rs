//! Follows the metadata log at the active controller, whichever that is.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::fetch_snapshot_request::{
    PartitionSnapshot, SnapshotId, TopicSnapshot,
};
use kafka_protocol::messages::{DescribeClusterRequest, FetchRequest, FetchSnapshotRequest};
use tokio::sync::watch;
use uuid::Uuid;

use super::image::Image;
use crate::batch::records::Records;
use crate::batch::{self, BatchError};
use crate::client::{Cause, ClientError, ClientSettings, Connection, backoff};
use crate::config::Address;
use crate::protocol::frame::Malformed;
use crate::protocol::metadata_log::MetadataRecord;
use crate::protocol::string;

const TOPIC: &str = "__cluster_metadata";
const TOPIC_ID: Uuid = Uuid::from_u128(1);
const CONTROLLER_ENDPOINTS: i8 = 2;
const FETCH_BYTES: i32 = 8 << 20;
const WAIT_MAX: Duration = Duration::from_millis(500);
/// Before this version, a fetch is not answered just because the high watermark has moved.
const FETCH_WITH_WATERMARK: i16 = 18;
const UNCOMMITTED_WAIT: Duration = Duration::from_millis(5);
const RETRY_MAX: Duration = Duration::from_millis(250);
/// An image that was not confirmed within this time is not acted on. Sessions last longer.
const FRESH: Duration = Duration::from_secs(2);

/// What the observer tells the rest of the node.
#[derive(Default)]
pub struct Observed {
    pub image: watch::Sender<Arc<Image>>,
    /// The image had everything that was committed at this time.
    confirmed_at: watch::Sender<Option<Instant>>,
    /// The last offset that the image has.
    pub offset: Cell<i64>,
    pub controller: RefCell<Option<Address>>,
    pub controller_ids: RefCell<Vec<i32>>,
    pub error: RefCell<Option<String>>,
}

impl Observed {
    pub fn image(&self) -> Arc<Image> {
        Arc::clone(&self.image.borrow())
    }

    pub fn is_fresh(&self) -> bool {
        self.confirmed_at.borrow().is_some_and(|at| at.elapsed() < FRESH)
    }

    /// Waits until the image is known to be current, as it is not after a freeze of this process.
    pub async fn fresh_image(&self) -> Arc<Image> {
        let mut confirmations = self.confirmed_at.subscribe();
        while !self.is_fresh() {
            let _ = confirmations.changed().await;
        }
        self.image()
    }

    /// Why the image is not current.
    pub fn trouble(&self) -> String {
        let error = self.error.borrow();
        format!("no controller answers: {}", error.as_deref().unwrap_or("none is active"))
    }
}

/// A batch that has been fetched and may not be committed.
struct Pending {
    last_offset: i64,
    epoch: i32,
    records: Vec<MetadataRecord>,
}

/// The log as far as it has been read. There is no I/O.
#[derive(Default)]
struct Replay {
    image: Image,
    has_news: bool,
    /// The offset after the last applied batch, and its epoch.
    applied: (i64, i32),
    pending: VecDeque<Pending>,
    transaction: Option<Vec<MetadataRecord>>,
    high_watermark: i64,
}

impl Replay {
    /// Where fetching goes on, and the epoch before that.
    fn end(&self) -> (i64, i32) {
        self.pending.back().map_or(self.applied, |last| (last.last_offset + 1, last.epoch))
    }

    fn commit(&mut self, high_watermark: i64) {
        self.high_watermark = high_watermark;
        while let Some(batch) = self.pending.pop_front_if(|next| next.last_offset < high_watermark)
        {
            self.applied = (batch.last_offset + 1, batch.epoch);
            batch.records.into_iter().for_each(|record| self.apply(record));
        }
    }

    fn apply(&mut self, record: MetadataRecord) {
        match (record, &mut self.transaction) {
            (MetadataRecord::BeginTransaction(_), held) => *held = Some(Vec::new()),
            (MetadataRecord::AbortTransaction(_), held) => *held = None,
            (MetadataRecord::EndTransaction(_), held) => {
                held.take().into_iter().flatten().for_each(|record| self.apply(record))
            }
            (record, Some(held)) => held.push(record),
            (record, None) => self.has_news |= self.image.apply(record),
        }
    }
}

/// The whole batches in `bytes`.
fn decode(bytes: &[u8]) -> Result<Vec<Pending>, Malformed> {
    let damaged = |cause: BatchError| Malformed(format!("a batch of the metadata log: {cause}"));
    let decoded = batch::batches(bytes).map(|batch| {
        let batch = batch.map_err(damaged)?;
        let (header, mut records) = (batch.header, Vec::new());
        header.verify(batch.bytes).map_err(damaged)?;
        if !header.is_control() {
            for record in Records::of(batch).map_err(damaged)?.iter() {
                records.push(MetadataRecord::decode(
                    record.map_err(damaged)?.value.unwrap_or_default(),
                )?);
            }
        }
        Ok(Pending { last_offset: header.last_offset, epoch: header.leader_epoch, records })
    });
    decoded.collect()
}

struct Observer<'a> {
    observed: &'a Observed,
    addresses: Vec<Address>,
    quorum_epoch: i32,
    replay: Replay,
    failures: u32,
}

/// Never returns.
pub async fn observe(observed: &Observed, addresses: Vec<Address>, settings: ClientSettings) {
    let mut observer =
        Observer { observed, addresses, quorum_epoch: 0, replay: Replay::default(), failures: 0 };
    for turn in 0..usize::MAX {
        let address = observer.addresses[turn % observer.addresses.len()].clone();
        let ended = async { observer.follow(Connection::open(&address, &settings).await?).await };
        if let Err(error) = ended.await {
            observed.error.replace(Some(error.to_string()));
        }
        observed.controller.take();
        observer.failures = observer.failures.saturating_add(1);
        let rounds = observer.failures / observer.addresses.len() as u32;
        if rounds == 20 && turn % observer.addresses.len() == 0 {
            tracing::warn!("{} (retrying)", observed.trouble());
        }
        tokio::time::sleep((backoff(rounds) / 10).min(RETRY_MAX)).await;
    }
}

impl Observer<'_> {
    /// Returns when the controller is not the active one.
    async fn follow(&mut self, mut connection: Connection) -> Result<(), ClientError> {
        self.meet(&mut connection).await?;
        loop {
            let sent_at = Instant::now();
            let answer = self.fetch(&mut connection).await?;
            match answer.error_code.err() {
                None => {}
                Some(ResponseError::FencedLeaderEpoch) => {
                    self.quorum_epoch = answer.current_leader.leader_epoch;
                    continue;
                }
                Some(ResponseError::NotLeaderOrFollower | ResponseError::UnknownLeaderEpoch) => {
                    return Ok(());
                }
                Some(code) => return Err(connection.error(Cause::Code(code))),
            }
            self.failures = 0;
            self.observed.error.take();
            self.observed.controller.replace(Some(connection.address().clone()));
            if answer.snapshot_id.end_offset >= 0 {
                let id = &answer.snapshot_id;
                self.load_snapshot(&mut connection, (id.end_offset, id.epoch)).await?;
            } else if answer.diverging_epoch.end_offset >= 0 {
                if self.replay.pending.is_empty() {
                    let what =
                        "the metadata log has lost records that were committed; restart kmirror";
                    return Err(connection.error(Malformed(what.into())));
                }
                self.replay.pending.clear();
            } else {
                let batches = decode(answer.records.as_deref().unwrap_or_default());
                self.replay.pending.extend(batches.map_err(|cause| connection.error(cause))?);
                self.replay.commit(answer.high_watermark);
                self.publish(sent_at);
            }
        }
    }

    fn publish(&mut self, sent_at: Instant) {
        let replay = &mut self.replay;
        // A controller that has just been elected does not know the high watermark yet.
        if !(0..=replay.applied.0).contains(&replay.high_watermark) {
            return;
        }
        self.observed.offset.set(replay.applied.0 - 1);
        if std::mem::take(&mut replay.has_news) {
            self.observed.image.send_replace(Arc::new(replay.image.clone()));
        }
        self.observed.confirmed_at.send_replace(Some(sent_at));
    }

    /// Learns the cluster's ID, and the controllers that the settings leave out.
    async fn meet(&mut self, connection: &mut Connection) -> Result<(), ClientError> {
        let request = DescribeClusterRequest::default().with_endpoint_type(CONTROLLER_ENDPOINTS);
        let answer = connection.call(&request).await?;
        let problem = |text: &str| Err(connection.error(Cause::Unsupported(text.into())));
        match answer.error_code.err() {
            None => {}
            Some(ResponseError::MismatchedEndpointType) => {
                return problem(
                    "the metadata log, since it is a broker's listener; give a controller's",
                );
            }
            Some(code) => return Err(connection.error(Cause::Code(code))),
        }
        let (known, found) = (&mut self.replay.image.cluster_id, answer.cluster_id.to_string());
        if !known.is_empty() && *known != found {
            return Err(connection.error(Cause::OtherCluster { expected: known.clone(), found }));
        }
        *known = found;
        self.observed
            .controller_ids
            .replace(answer.brokers.iter().map(|one| one.broker_id.0).collect());
        for controller in answer.brokers {
            let address =
                Address { host: controller.host.to_string(), port: controller.port as u16 };
            self.addresses.extend((!self.addresses.contains(&address)).then_some(address));
        }
        Ok(())
    }

    async fn fetch(&self, connection: &mut Connection) -> Result<PartitionData, ClientError> {
        let (version, (offset, epoch)) = (connection.version::<FetchRequest>()?, self.replay.end());
        let mut partition = FetchPartition::default()
            .with_current_leader_epoch(self.quorum_epoch)
            .with_fetch_offset(offset)
            .with_last_fetched_epoch(epoch)
            .with_partition_max_bytes(FETCH_BYTES);
        let mut wait = WAIT_MAX;
        if version >= FETCH_WITH_WATERMARK {
            partition.high_watermark = self.replay.high_watermark;
        } else if !self.replay.pending.is_empty() {
            wait = UNCOMMITTED_WAIT;
        }
        let request = FetchRequest::default()
            .with_cluster_id(Some(string(&self.replay.image.cluster_id)))
            .with_max_wait_ms(wait.as_millis() as i32)
            .with_max_bytes(FETCH_BYTES)
            .with_topics(vec![
                FetchTopic::default().with_topic_id(TOPIC_ID).with_partitions(vec![partition]),
            ]);
        let answer = connection.call_at(&request, version).await?;
        let partition = answer.responses.into_iter().flat_map(|topic| topic.partitions).next();
        connection
            .answered(Some((answer.error_code, ())))
            .and_then(|()| connection.answered(partition.map(|one| (0, one))))
    }

    async fn load_snapshot(
        &mut self,
        connection: &mut Connection,
        id: (i64, i32),
    ) -> Result<(), ClientError> {
        let mut bytes = Vec::new();
        loop {
            let partition = PartitionSnapshot::default()
                .with_current_leader_epoch(self.quorum_epoch)
                .with_snapshot_id(SnapshotId::default().with_end_offset(id.0).with_epoch(id.1))
                .with_position(bytes.len() as i64);
            let topic =
                TopicSnapshot::default().with_name(string(TOPIC)).with_partitions(vec![partition]);
            let request = FetchSnapshotRequest::default()
                .with_max_bytes(FETCH_BYTES)
                .with_topics(vec![topic]);
            let answer = connection.call(&request).await?;
            let chunk = answer.topics.into_iter().flat_map(|topic| topic.partitions).next();
            connection.answered(Some((answer.error_code, ())))?;
            let chunk = connection.answered(chunk.map(|chunk| (chunk.error_code, chunk)))?;
            bytes.extend_from_slice(&chunk.unaligned_records);
            if bytes.len() as i64 >= chunk.size {
                break;
            }
        }
        let batches = decode(&bytes).map_err(|cause| connection.error(cause))?;
        let image = Image::new(std::mem::take(&mut self.replay.image.cluster_id));
        self.replay = Replay { image, applied: id, ..Replay::default() };
        batches
            .into_iter()
            .flat_map(|batch| batch.records)
            .for_each(|record| self.replay.apply(record));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::id::Id;
    use crate::protocol::metadata_log::{
        AbortTransaction, BeginTransaction, EndTransaction, Topic,
    };

    fn topic(name: &str) -> MetadataRecord {
        Topic { name: name.into(), topic_id: Id::random() }.into()
    }

    #[test]
    fn only_what_is_committed_and_outside_an_open_transaction_is_applied() {
        let begin = || BeginTransaction { name: None }.into();
        let records = [
            topic("a"),
            begin(),
            topic("b"),
            AbortTransaction { reason: None }.into(),
            begin(),
            topic("c"),
            EndTransaction {}.into(),
        ];
        let batch =
            |(last_offset, record)| Pending { last_offset, epoch: 1, records: vec![record] };
        let mut replay =
            Replay { pending: (0..).zip(records).map(batch).collect(), ..Replay::default() };
        let seen = [0, 1, 6, 7].map(|high_watermark| {
            replay.commit(high_watermark);
            replay.image.topics().map(|topic| &*topic.name).collect::<String>()
        });
        assert_eq!(seen, ["", "a", "a", "ac"]);
    }
}
