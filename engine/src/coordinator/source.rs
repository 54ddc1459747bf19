//! Keeps an eye on each mirror's source cluster.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use kmirror_io::mailbox::Sender;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::Coordinator;
use crate::client::{ClientError, ClientSettings, Cluster, ClusterView, backoff};
use crate::config::MirrorConfig;
use crate::destination::Destination;
use crate::fetcher::Source;

/// However many partitions ask for a view, the source is not asked more often than this.
const REFRESH_INTERVAL_MIN: Duration = Duration::from_millis(100);

/// The outcome of one look at a source.
pub(super) struct Observation {
    pub(super) mirror: Arc<str>,
    pub(super) serial: u64,
    pub(super) view: Result<ClusterView, ClientError>,
}

/// A source, and the task that asks it for its metadata.
pub(super) struct Watched {
    /// Tells this source from the one that the mirror had under other settings.
    pub(super) serial: u64,
    pub(super) source: Arc<Source>,
    pub(super) error: Option<String>,
    pub(super) skipped: Vec<(Arc<str>, String)>,
    view: watch::Sender<Option<Arc<ClusterView>>>,
    topics: Rc<RefCell<Vec<Arc<str>>>>,
    task: JoinHandle<()>,
}

impl Watched {
    fn start(
        mirror: Arc<str>,
        config: MirrorConfig,
        node_id: i32,
        interval: Duration,
        observations: Sender<Observation>,
    ) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        let settings =
            ClientSettings::of(&config, format!("broker-{node_id}-metadata-mirror-{mirror}"));
        let mut cluster = Cluster::new(config.bootstrap.clone(), settings);
        let view = watch::Sender::new(None);
        let source = Arc::new(Source {
            mirror: Arc::clone(&mirror),
            config,
            view: view.subscribe(),
            refresh: Arc::default(),
        });
        let topics = Rc::<RefCell<Vec<_>>>::default();

        let (refresh, expected) = (Arc::clone(&source.refresh), Rc::clone(&topics));
        let task = tokio::task::spawn_local(async move {
            let mut failures = 0;
            loop {
                let expected = expected.borrow().clone();
                let view = cluster.view(&expected).await;
                failures = if view.is_ok() { 0 } else { u32::saturating_add(failures, 1) };
                let _ = observations
                    .send(Observation { mirror: Arc::clone(&mirror), serial, view })
                    .await;
                tokio::time::sleep(backoff(failures).max(REFRESH_INTERVAL_MIN)).await;
                if failures == 0 {
                    let _ = tokio::time::timeout(
                        interval.saturating_sub(REFRESH_INTERVAL_MIN),
                        refresh.notified(),
                    )
                    .await;
                }
            }
        });
        Self { serial, source, error: None, skipped: Vec::new(), view, topics, task }
    }

    pub(super) fn has_view(&self) -> bool {
        self.view.borrow().is_some()
    }

    pub(super) fn publish(&mut self, view: ClusterView) {
        if !self.has_view() || self.error.is_some() {
            tracing::info!(
                "mirror {}: in touch with the source, cluster {:?}",
                self.source.mirror,
                view.cluster_id
            );
        }
        self.view.send_replace(Some(Arc::new(view)));
    }

    pub(super) fn set_error(&mut self, error: Option<String>) {
        if let Some(error) = error.as_ref().filter(|&error| self.error.as_ref() != Some(error)) {
            tracing::warn!("mirror {}: {error} (retrying)", self.source.mirror);
        }
        self.error = error;
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl<D: Destination> Coordinator<D> {
    /// Watches each mirror's source with its present settings, and no other.
    pub(super) fn watch_sources(&mut self) {
        let mirrors = &self.state.mirrors;
        self.sources.retain(|name, watched| {
            mirrors
                .get(name)
                .is_some_and(|mirror| mirror.config == watched.source.config.properties)
        });
        for (name, mirror) in mirrors {
            if !self.sources.contains_key(name) {
                match MirrorConfig::new(&mirror.config) {
                    Ok(config) => {
                        let watched = Watched::start(
                            Arc::clone(name),
                            config,
                            self.node_id,
                            self.refresh_interval,
                            self.observations.0.clone(),
                        );
                        self.sources.insert(Arc::clone(name), watched);
                    }
                    Err(error) => {
                        tracing::error!("mirror {name}: its stored settings are invalid: {error}")
                    }
                }
            }
            if let Some(watched) = self.sources.get(name) {
                watched.topics.replace(
                    self.state.topics_of(name).map(|(topic, _)| Arc::clone(topic)).collect(),
                );
            }
        }
    }
}
