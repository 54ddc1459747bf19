//! The destination that is one node and its directory.

mod acls;
#[cfg(any(test, feature = "internals"))]
pub mod fuzz;
mod offsets;
mod registry;
mod snapshot;
mod table;
mod upkeep;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use acls::AclStore;
use kmirror_io::Pool;
pub use offsets::GroupOffsets;
use registry::Registry;
use table::Table;
use tokio::sync::watch;
use uuid::Uuid;

use super::{Catalog, Commit, Destination, Held, OffsetKey, Topic, TopicSpec, Wish};
use crate::acl::{Acls, Claim};
use crate::config::TopicConfig;
use crate::id::{Id, TopicPartition, is_internal};
use crate::limits;
use crate::log::{self, DataDirectory, Log, LogError, Loss, Outline, Thoroughness};
use crate::protocol::OFFSETS_TOPIC;
use crate::protocol::admin::{Refusal, TakeSnapshot, TakenSnapshot};
use crate::state::{Change, CutOrder, STATE_TOPIC, State};

const STATE_TOPIC_ID: Id = Id(Uuid::from_bytes(*b"kmirror: mirrors"));
/// One write to the disk covers this many producer IDs.
const PRODUCER_ID_BLOCK: i64 = 1000;

#[derive(Clone)]
pub struct Standalone {
    directory: Arc<DataDirectory>,
    pool: Pool,
    state: Table,
    registry: Registry,
    acls: AclStore,
    offsets: GroupOffsets,
    /// Read by each round of background work, so that closing can wait for them.
    upkeep: Arc<tokio::sync::RwLock<()>>,
    catalog: watch::Sender<Arc<Catalog>>,
    /// Reserved on the disk and not handed out. Only the coordinator's handle uses them.
    producer_ids: Range<i64>,
}

impl Standalone {
    /// Recovers every log, and loads the mirrors' state. It waits for the disk.
    pub fn open(directory: DataDirectory, pool: Pool) -> Result<(Self, State), LogError> {
        let state_table = Table::open(&directory, STATE_TOPIC, STATE_TOPIC_ID)?;
        let mut state = State::default();
        state_table
            .replay(|key, value| Change::decode(key, value).map(|change| state.apply(change)))?;
        let (registry, registered) = Registry::open(&directory)?;

        let mut catalog = Catalog::new(directory.cluster_id().to_string(), registered.retired_ids);
        let offsets = GroupOffsets::open(&directory)?;
        for (name, id, log) in [
            (STATE_TOPIC, STATE_TOPIC_ID, &state_table.log),
            (OFFSETS_TOPIC, offsets::ID, offsets.log()),
        ] {
            catalog.insert(Topic {
                name: name.into(),
                id,
                config: Table::config(),
                mirror_name: None,
                partitions: vec![Ok(Arc::clone(log))],
            });
        }
        let standalone = Self {
            acls: AclStore::open(&directory)?,
            directory: Arc::new(directory),
            pool,
            state: state_table,
            registry,
            offsets,
            upkeep: Arc::default(),
            catalog: watch::Sender::new(Arc::new(catalog)),
            producer_ids: registered.next_producer_id..registered.next_producer_id,
        };
        if !registered.deleting.is_empty() {
            standalone.finish_deletion(&registered.deleting)?;
        }
        standalone.open_topics(registered.topics, false);
        Ok((standalone, state))
    }

    /// It waits for the disk.
    pub fn has_run_in(directory: &DataDirectory) -> bool {
        directory
            .path()
            .join(TopicPartition { topic: STATE_TOPIC.into(), partition: 0 }.to_string())
            .exists()
    }

    /// Follows the catalog from any thread.
    pub fn subscribe(&self) -> watch::Receiver<Arc<Catalog>> {
        self.catalog.subscribe()
    }

    /// Follows the ACLs from any thread.
    pub fn subscribe_acls(&self) -> watch::Receiver<Arc<Acls>> {
        self.acls.published.subscribe()
    }

    /// The group offsets, for the shards that serve them.
    pub fn offsets(&self) -> GroupOffsets {
        self.offsets.clone()
    }

    /// Opens the partitions of `specs` that are not open, and publishes the topics. Those that have turned
    /// out to be damaged are left alone, unless it `retries` them.
    fn open_topics(&self, specs: Vec<TopicSpec>, retries: bool) {
        let mut catalog = Catalog::clone(&self.catalog());
        let mut opened = Vec::new();
        let count = |name| catalog.topic(name).map_or(0, |known| known.partitions.len());
        let added: usize =
            specs.iter().map(|it| (it.partitions as usize).saturating_sub(count(&it.name))).sum();
        if added > 0 {
            limits::check_maps(
                added + catalog.topics().map(|it| it.partitions.len()).sum::<usize>(),
            );
        }
        for spec in specs {
            let known = catalog.topic(&spec.name).cloned();
            let partition = |index| match known.as_ref().and_then(|topic| topic.partition(index)) {
                Some(open @ Ok(_)) => open.clone(),
                Some(damaged @ Err(LogError::Damaged { .. })) if !retries => damaged.clone(),
                before => {
                    let partition =
                        TopicPartition { topic: Arc::clone(&spec.name), partition: index };
                    let log = self
                        .directory
                        .open_log(&partition, spec.id)
                        .inspect(|log| opened.push(Arc::clone(log)));
                    log.inspect_err(|error| {
                        _ = before.is_none().then(|| tracing::error!("{partition}: {error}"))
                    })
                }
            };
            let partitions: Vec<_> = (0..spec.partitions).map(partition).collect();
            let TopicSpec { name, id, config, mirror_name, .. } = spec;
            let config = TopicConfig::new(config);
            partitions.iter().flatten().for_each(|log| log.set_segment_bytes(config.segment_bytes));
            catalog.insert(Topic { name, id, config, mirror_name, partitions });
        }
        // A log that fails here keeps its error, and is synced again before its first append.
        log::sync(&opened, Thoroughness::Routine);
        self.catalog.send_replace(Arc::new(catalog));
    }

    fn delete(&self, specs: &[TopicSpec]) -> Result<(), LogError> {
        self.registry.mark_deleting(specs)?;
        let mut removed = Vec::new();
        self.catalog.send_modify(|catalog| {
            removed
                .extend(specs.iter().filter_map(|spec| Arc::make_mut(catalog).remove(&spec.name)))
        });
        removed
            .iter()
            .flat_map(|topic| topic.partitions.iter().flatten())
            .for_each(|log| log.blocking_writer().retire());
        self.finish_deletion(specs)
    }

    fn finish_deletion(&self, specs: &[TopicSpec]) -> Result<(), LogError> {
        let partitions = specs.iter().flat_map(|spec| {
            (0..spec.partitions)
                .map(|partition| TopicPartition { topic: Arc::clone(&spec.name), partition })
        });
        self.directory.remove_logs(partitions)?;
        let names: HashSet<_> = specs.iter().map(|spec| &spec.name).collect();
        self.offsets.update(|committed| {
            committed.revise(|partition, _| names.contains(&partition.topic).then_some(None))
        })?;
        self.registry.remove(specs)
    }

    /// Leaves every log as Kafka's tools expect it. Nothing may append any more. It waits for the disk.
    pub fn close(&self) -> Result<(), LogError> {
        let (_idle, logs) = (self.upkeep.blocking_write(), self.logs());
        // A write that a shard has handed to the pool can outlast the shard.
        let close = |log: &Arc<Log>| {
            let mut writer = log.blocking_writer();
            writer.close_for_writes();
            writer.clear_runway().err()
        };
        let mut errors: Vec<_> = logs.iter().filter_map(close).collect();
        errors.extend(log::sync(&logs, Thoroughness::Complete));
        errors.into_iter().next().map_or(Ok(()), Err)
    }

    fn logs(&self) -> Vec<Arc<Log>> {
        let mut logs = self.catalog().logs();
        logs.extend([self.registry.log(), self.acls.log()].map(Arc::clone));
        logs
    }
}

fn log_of(catalog: &Catalog, partition: &TopicPartition) -> Result<Arc<Log>, LogError> {
    catalog.partition(partition).cloned().unwrap_or(Err(LogError::Elsewhere))
}

impl Destination for Standalone {
    fn catalog(&self) -> Arc<Catalog> {
        Arc::clone(&self.catalog.borrow())
    }

    async fn reopen(
        &self,
        partitions: Vec<TopicPartition>,
        afresh: bool,
    ) -> Result<Vec<PathBuf>, LogError> {
        let (standalone, catalog) = (self.clone(), self.catalog());
        let reopen = move || {
            let known = partitions.iter().filter_map(|it| Some((it, catalog.topic(&it.topic)?)));
            let saved = (known.clone().filter(|_| afresh))
                .map(|(partition, topic)| standalone.directory.save_log(partition, topic.id))
                .collect();
            let mut specs = Vec::from_iter(known.map(|(_, topic)| topic.spec()));
            specs.dedup();
            standalone.open_topics(specs, true);
            saved
        };
        self.pool.run(reopen).await
    }

    async fn take_snapshot(&self, call: TakeSnapshot) -> Result<TakenSnapshot, Refusal> {
        let standalone = self.clone();
        self.pool.run(move || standalone.snapshot(call)).await
    }

    async fn append_state(&self, changes: &[Change]) -> Result<(), LogError> {
        let (log, records) = (
            Arc::clone(&self.state.log),
            changes.iter().map(|change| change.encode().into()).collect(),
        );
        self.pool.run(move || Table::append(&mut log.blocking_writer(), records)).await
    }

    async fn sync_state(&self) -> Result<(), LogError> {
        let table = self.state.clone();
        self.pool.run(move || table.flush()).await
    }

    async fn hold_copies(&self, wishes: Vec<Wish>) -> Result<(), LogError> {
        let catalog = self.catalog();
        let wished: HashSet<_> = wishes.iter().map(|wish| Arc::clone(&wish.spec.name)).collect();
        let mirrored = wishes.into_iter().map(|Wish { spec, failed_over, .. }| {
            match catalog.topic(&spec.name).filter(|_| failed_over) {
                Some(own) => TopicSpec { config: own.config.overrides.clone(), ..spec },
                None => spec,
            }
        });
        let others = catalog
            .topics()
            .filter(|topic| !is_internal(&topic.name) && !wished.contains(&topic.name));
        let others = others.map(|topic| TopicSpec { mirror_name: None, ..topic.spec() });
        self.ensure_topics(mirrored.chain(others).collect()).await
    }

    async fn outlines(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<HashMap<TopicPartition, Outline>, LogError> {
        let catalog = self.catalog();
        let outline = |partition: &TopicPartition| {
            Some((partition.clone(), catalog.log(partition).ok()?.outline()))
        };
        Ok(partitions.iter().filter_map(outline).collect())
    }

    async fn measure_cuts(
        &self,
        cuts: Vec<(TopicPartition, Option<i64>)>,
        budget: usize,
    ) -> Result<Vec<Option<Loss>>, LogError> {
        let catalog = self.catalog();
        let measure =
            move |(partition, end)| log_of(&catalog, &partition)?.measure_cut(end, budget);
        self.pool.map(cuts, measure).await.into_iter().collect()
    }

    async fn cut(&self, orders: Vec<(TopicPartition, CutOrder)>) -> Vec<Result<(), LogError>> {
        let catalog = self.catalog();
        let cut = move |(partition, order): (_, CutOrder)| {
            log_of(&catalog, &partition)?.blocking_writer().cut(order.end)
        };
        self.pool.map(orders, cut).await
    }

    async fn ensure_topics(&self, mut specs: Vec<TopicSpec>) -> Result<(), LogError> {
        let catalog = self.catalog();
        let mut differences = Vec::new();
        specs.retain_mut(|spec| {
            let known = catalog.topic(&spec.name);
            spec.partitions =
                spec.partitions.max(known.map_or(0, |known| known.partitions.len() as i32));
            let differs = known.is_none_or(|known| known.spec() != *spec);
            differences.extend(differs.then(|| spec.clone()));
            let mut logs = known.into_iter().flat_map(|known| &known.partitions);
            differs
                || logs.any(|log| {
                    log.as_ref().is_err_and(|error| !matches!(error, LogError::Damaged { .. }))
                })
        });
        if specs.is_empty() {
            return Ok(());
        }
        let standalone = self.clone();
        self.pool
            .run(move || {
                standalone.registry.put(&differences).map(|()| standalone.open_topics(specs, false))
            })
            .await
    }

    async fn delete_topics(&self, specs: Vec<TopicSpec>) -> Result<(), LogError> {
        let standalone = self.clone();
        self.pool.run(move || standalone.delete(&specs)).await
    }

    async fn held_offsets(&self, keys: &[OffsetKey]) -> Vec<Held> {
        // Shards need this lock too, so it is not held for the whole list.
        keys.iter().map(|key| self.offsets.lock().held(key)).collect()
    }

    async fn replace_offsets(
        &self,
        writes: Vec<(OffsetKey, Held, Commit)>,
    ) -> Result<(), LogError> {
        let offsets = self.offsets.clone();
        let replace = move || {
            offsets.update(|committed| {
                writes
                    .into_iter()
                    .filter(|(key, held, _)| committed.held(key) == *held)
                    .map(|(key, _, commit)| (key, Some(commit)))
                    .collect()
            })
        };
        self.pool.run(replace).await
    }

    async fn lower_offsets(&self, ends: HashMap<TopicPartition, i64>) -> Result<(), LogError> {
        if ends.is_empty() {
            return Ok(());
        }
        let offsets = self.offsets.clone();
        let lowered = move |partition: &_, commit: &Commit| {
            ends.get(partition)
                .filter(|&&end| commit.offset > end)
                .map(|&end| Some(Commit::mirrored(end, commit.metadata.clone())))
        };
        self.pool.run(move || offsets.update(|committed| committed.revise(lowered))).await
    }

    fn mirrored_groups(&self) -> Vec<Arc<str>> {
        self.offsets.lock().mirrored_groups()
    }

    async fn forget_groups(
        &self,
        groups: Vec<Arc<str>>,
        topics: HashSet<Arc<str>>,
    ) -> Result<(), LogError> {
        let offsets = self.offsets.clone();
        self.pool.run(move || offsets.update(|all| all.removals(&groups, &topics))).await
    }

    fn acls(&self) -> Arc<Acls> {
        Arc::clone(&self.acls.published.borrow())
    }

    async fn change_acls(&self, changes: Vec<(Claim, bool)>) -> Result<(), LogError> {
        let acls = self.acls.clone();
        self.pool.run(move || acls.change(changes)).await
    }

    async fn wait_for_replicas(&self, logs: Vec<Arc<Log>>) -> Vec<Result<(), String>> {
        let sync = move || {
            log::sync(&logs, Thoroughness::Routine);
            logs.iter().map(|log| log.sync_error().map_or(Ok(()), Err)).collect()
        };
        self.pool.run(sync).await
    }

    async fn open_for_writes(&self, logs: Vec<Arc<Log>>) -> Vec<Result<(), LogError>> {
        let open = move || {
            let outcomes = logs.iter().map(|log| log.blocking_writer().open_for_writes()).collect();
            log::sync(&logs, Thoroughness::Routine);
            outcomes
        };
        self.pool.run(open).await
    }

    async fn close_for_writes(&self, partitions: &[TopicPartition]) {
        let catalog = self.catalog();
        for log in partitions.iter().filter_map(|partition| catalog.log(partition).ok()) {
            log.writer().await.close_for_writes();
        }
    }

    async fn prepare_failover(&self) {
        let (directory, logs) = (Arc::clone(&self.directory), self.logs());
        self.pool.run(move || directory.release_reserve()).await;
        // Once the failover is stored, what a power loss takes from a copy is not fetched again.
        self.wait_for_replicas(logs).await;
    }

    async fn next_producer_id(&mut self) -> Result<i64, LogError> {
        if self.producer_ids.is_empty() {
            let (registry, end) =
                (self.registry.clone(), self.producer_ids.end + PRODUCER_ID_BLOCK);
            self.pool.run(move || registry.reserve_producer_ids(end)).await?;
            self.producer_ids.end = end;
        }
        Ok(self.producer_ids.next().expect("a block has just been reserved"))
    }
}
