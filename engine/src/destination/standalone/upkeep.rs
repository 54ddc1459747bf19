//! The work that goes on in the background for as long as the node runs: syncs, retention, compaction.

use std::collections::HashSet;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::Standalone;
use super::table::Table;
use crate::clock;
use crate::config::{NodeConfig, TopicConfig};
use crate::destination::Destination;
use crate::log::{self, Log, LogError, Snapshot, Thoroughness};

/// Tells the work in the pool to end, once the task that has started it is dropped.
struct StopOnDrop(Arc<AtomicBool>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Standalone {
    /// Never returns. [`Standalone::close`] waits for what is under way when this is dropped.
    pub async fn keep_up(self, config: NodeConfig) {
        let stop = StopOnDrop(Arc::default());
        let (stopped, delay_ms) = (Arc::clone(&stop.0), config.delete_delay.as_millis() as i64);
        let clean = move |node: &Self| {
            node.for_each_log(|log, topic| {
                topic.cleaning.map_or(Ok(()), |policy| {
                    log.clean(policy, config.dedupe_buffer_bytes, clock::now_ms(), &stopped)
                })
            })
        };
        let sync = |node: &Self| {
            let (logs, now_ms) = (node.logs(), clock::now_ms());
            logs.iter().for_each(|log| log.rest(now_ms));
            log::sync(&logs, Thoroughness::Routine)
        };
        let retain = move |node: &Self| node.apply_retention(delay_ms);
        tokio::join!(
            self.repeat("sync", config.flush_interval, || self.directory.sync_due(), sync),
            self.repeat("apply retention", config.retention_check_interval, pending, retain),
            self.repeat("compact", config.cleaner_backoff, pending, clean),
        );
    }

    /// Runs `round` at each `interval`, and whenever `early` ends.
    async fn repeat<F: Future<Output = ()>>(
        &self,
        action: &str,
        interval: Duration,
        early: impl Fn() -> F,
        round: impl Fn(&Self) -> Vec<LogError> + Send + Sync + 'static,
    ) {
        let mut ticks = clock::ticks(interval);
        let (round, mut reported) = (Arc::new(round), HashSet::new());
        loop {
            tokio::select! {
                _ = ticks.tick() => {}
                () = early() => {}
            }
            let (node, round, busy) =
                (self.clone(), Arc::clone(&round), Arc::clone(&self.upkeep).read_owned().await);
            let errors = self.pool.run(move || (round(&node), drop(busy)).0).await;
            let errors: HashSet<_> = errors.iter().map(ToString::to_string).collect();
            if let Some(error) = errors.difference(&reported).next() {
                tracing::error!("cannot {action} in {} logs: {error}", errors.len());
            }
            reported = errors;
        }
    }

    /// One log's error stops no other.
    fn for_each_log(
        &self,
        work: impl Fn(&Arc<Log>, &TopicConfig) -> Result<(), LogError>,
    ) -> Vec<LogError> {
        let catalog = self.catalog();
        let logs = catalog
            .topics()
            .flat_map(|topic| topic.partitions.iter().flatten().map(|log| (log, &topic.config)));
        let table = Table::config();
        logs.chain([self.registry.log(), self.acls.log()].map(|log| (log, &table)))
            .filter_map(|(log, config)| work(log, config).err().filter(|_| !log.is_removed()))
            .collect()
    }

    fn apply_retention(&self, delay_ms: i64) -> Vec<LogError> {
        let now_ms = clock::now_ms();
        let mut errors =
            self.for_each_log(|log, topic| log.apply_retention(topic.retention, delay_ms, now_ms));
        errors.extend(Snapshot::sweep(&self.directory, now_ms).err());
        if self.directory.is_short() {
            // What the source has deleted is worth less than what it has not. The oldest goes first.
            let logs = self.logs();
            let mut hidden: Vec<_> = logs
                .iter()
                .flat_map(|log| {
                    log.hidden_segments().into_iter().map(move |segment| (segment, log))
                })
                .collect();
            hidden.sort_by_key(|&(segment, _)| segment);
            let doomed = hidden.into_iter().take_while(|_| self.directory.is_short());
            errors.extend(doomed.filter_map(|(segment, log)| log.delete_hidden(&[segment]).err()));
        }
        errors
    }
}
