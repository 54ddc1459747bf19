//! Keeps an eye on each mirror's source cluster.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use kmirror_io::mailbox::Sender;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use super::Coordinator;
use super::acls::AclSync;
use super::groups::{GroupSync, ReaderSetup, Round};
use crate::client::{
    ClientError, ClientSettings, Cluster, ClusterView, Connection, Credentials, backoff,
};
use crate::clock;
use crate::config::{Address, MirrorConfig, NodeConfig};
use crate::destination::Destination;
use crate::fetcher::{Meter, Source};
use crate::protocol::admin::{Refusal, SyncStatus};
use crate::security::certificate::WARNING_SECONDS;
use crate::state::MirrorRecord;
use crate::sync::survey::{Survey, Surveyor};
use crate::sync::topics;

/// However many partitions ask for a view, the source is not asked more often than this.
const REFRESH_INTERVAL_MIN: Duration = Duration::from_millis(100);
/// How soon the source is asked again about a topic that is missing.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How often a broker whose certificate expires soon is asked whether it has a new one.
const SECOND_LOOK_INTERVAL: Duration = Duration::from_secs(60);

const HELD_BACK: Duration = Duration::from_secs(2);

/// The outcome of one look at a source.
pub(super) struct Observation {
    pub(super) mirror: Arc<str>,
    pub(super) serial: u64,
    pub(super) news: News,
}

pub(super) enum News {
    /// With whether it has read the settings of all topics.
    Topics(Result<Survey, ClientError>, bool),
    Offsets(Round),
}

/// Which of a source's topics matter.
#[derive(Clone, Default)]
pub(super) struct Interest {
    mirror: MirrorRecord,
    /// Sorted.
    pub(super) mirrored: Vec<Arc<str>>,
    pub(super) preparations: u64,
}

impl Interest {
    /// Surveys the source. The details of topics that are mirrored already are read only if `thorough`,
    /// and the ACLs then or for a new topic.
    pub(super) async fn survey(
        &self,
        surveyor: &mut Surveyor,
        thorough: bool,
    ) -> Result<Survey, ClientError> {
        let wanted =
            |topic: &str| match self.mirrored.binary_search_by(|known| (**known).cmp(topic)) {
                Ok(_) => thorough,
                Err(_) => self.mirror.wants(topic) && !self.mirror.detached.contains(topic),
            };
        let mut survey = surveyor.survey(&self.mirrored, wanted).await?;
        if thorough || !survey.details.is_empty() {
            survey.acls = Some(surveyor.acls(&survey.view).await);
        }
        Ok(survey)
    }
}

/// A source, and the task that surveys it.
pub(super) struct Watched {
    pub(super) source: Arc<Source>,
    /// Its serial number tells this source from the one that the mirror had before.
    setup: ReaderSetup,
    pub(super) groups: GroupSync,
    pub(super) acls: AclSync,
    /// When the topics, and all their settings, were last brought in line.
    topics_as_of: Option<Instant>,
    configs_as_of: Option<Instant>,
    pub(super) error: Option<String>,
    pub(super) skipped: Vec<(Arc<str>, String)>,
    /// Why the settings of these topics cannot be read.
    pub(super) config_errors: BTreeMap<Arc<str>, String>,
    /// The latest view, even if it is of the wrong cluster.
    pub(super) seen: Option<Arc<ClusterView>>,
    view: watch::Sender<Option<Arc<ClusterView>>>,
    task: JoinHandle<()>,
    /// The last look at a certificate that was about to expire, and when it began.
    second_look: Option<(Instant, JoinSet<()>)>,
}

impl Watched {
    fn start(
        mirror: Arc<str>,
        config: MirrorConfig,
        credentials: Credentials,
        meter: Arc<Meter>,
        surveyor: Surveyor,
        node: &NodeConfig,
        observations: Sender<Observation>,
    ) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        let view = watch::Sender::new(None);
        let source = Arc::new(Source {
            mirror: Arc::clone(&mirror),
            config,
            credentials,
            view: view.subscribe(),
            refresh: Arc::default(),
            meter,
        });

        let settings = ClientSettings::of(
            &source.config,
            source.credentials.clone(),
            format!("broker-{}-groups-mirror-{mirror}", node.node_id),
        );
        let setup = ReaderSetup {
            source: Arc::clone(&source),
            settings,
            serial,
            interest: Rc::default(),
            interval: node.groups_sync_interval,
            observations,
        };
        let task = tokio::task::spawn_local(keep_surveying(
            setup.clone(),
            surveyor,
            node.metadata_refresh,
        ));
        Self {
            source,
            setup,
            groups: GroupSync::default(),
            acls: AclSync::default(),
            topics_as_of: None,
            configs_as_of: None,
            error: None,
            skipped: Vec::new(),
            config_errors: BTreeMap::new(),
            seen: None,
            view,
            task,
            second_look: None,
        }
    }

    fn publish(&mut self, view: Arc<ClusterView>, is_chief: bool) {
        if self.view.borrow().is_none() || self.error.is_some() {
            tracing::info!(
                "mirror {}: in touch with the source, cluster {:?}",
                self.source.mirror,
                view.cluster_id
            );
        }
        match is_chief {
            true => self.groups.follow(&view, &self.setup),
            false => self.groups = GroupSync::default(),
        }
        self.view.send_replace(Some(view));
    }

    pub(super) fn sync_status(&self) -> SyncStatus {
        let age = |at: Option<Instant>| at.map(|at| at.elapsed().as_millis() as u64);
        let config_error = self
            .config_errors
            .first_key_value()
            .map(|(topic, error)| format!("the settings of {topic}: {error}"));
        let offset_age = age(self.groups.synced_as_of());
        // Offsets always wait for a poll or two. That is not worth naming a partition for.
        let is_late = offset_age
            .is_none_or(|ms| u128::from(ms) > (self.setup.interval + HELD_BACK).as_millis());
        SyncStatus {
            topics_sync_age_ms: age(self.topics_as_of),
            config_sync_age_ms: age(self.configs_as_of),
            offset_sync_age_ms: offset_age,
            acl_sync_age_ms: age(self.acls.as_of),
            acl_sync_error: self.acls.error(),
            sync_error: self
                .error
                .clone()
                .or_else(|| self.groups.error().map(|error| format!("group offsets: {error}")))
                .or(config_error),
            offsets_held_back_by: self
                .groups
                .held_back_by
                .as_ref()
                .filter(|_| is_late)
                .map(ToString::to_string),
        }
    }

    /// The broker whose certificate expires first, and when. A renewal leaves open connections as they
    /// are, so it is seen only by making new ones.
    pub(super) fn first_expiry(&mut self, now: Instant) -> Option<(Address, i64)> {
        let (view, peers) = (self.seen.as_ref()?, self.source.credentials.peer_expiries());
        let known = view.brokers.values().filter_map(|it| Some((it.clone(), *peers.get(it)?)));
        if self.second_look.as_ref().is_none_or(|(at, _)| now > *at + SECOND_LOOK_INTERVAL) {
            let (soon, mut looks) = (clock::now_ms() / 1000 + WARNING_SECONDS, JoinSet::new());
            for (address, _) in known.clone().filter(|&(_, expiry)| expiry < soon) {
                let settings = self.setup.settings.clone();
                looks.spawn_local(async move { _ = Connection::open(&address, &settings).await });
            }
            self.second_look = Some((now, looks));
        }
        known.min_by_key(|(address, expiry)| (*expiry, address.to_string()))
    }

    fn set_error(&mut self, error: Option<String>) {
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

/// Looks at the source when asked to, and thoroughly once in each `interval`.
async fn keep_surveying(setup: ReaderSetup, mut surveyor: Surveyor, interval: Duration) {
    let ReaderSetup { source, serial, interest: current, observations, .. } = setup;
    let (mut failures, mut due, mut surveyed) = (0, Instant::now(), Vec::new());
    loop {
        let (interest, thorough) = (current.borrow().clone(), Instant::now() >= due);
        let mut survey = interest.survey(&mut surveyor, thorough).await;
        // A topic that `add` has brought gets no grants until the ACLs are read again.
        if let Ok(survey) = &mut survey
            && std::mem::replace(&mut surveyed, interest.mirrored) != surveyed
            && survey.acls.is_none()
        {
            survey.acls = Some(surveyor.acls(&survey.view).await);
        }
        failures = if survey.is_ok() { 0 } else { u32::saturating_add(failures, 1) };
        if thorough && survey.is_ok() {
            due = Instant::now() + interval;
        }
        let _ = observations
            .send(Observation {
                mirror: Arc::clone(&source.mirror),
                serial,
                news: News::Topics(survey, thorough),
            })
            .await;
        tokio::time::sleep(backoff(failures).max(REFRESH_INTERVAL_MIN)).await;
        if failures == 0 {
            let next = if surveyor.suspects_deletion() {
                due.min(Instant::now() + RECHECK_INTERVAL)
            } else {
                due
            };
            let _ = tokio::time::timeout_at(next.into(), source.refresh.notified()).await;
        }
    }
}

pub(super) fn unreachable(error: ClientError) -> String {
    format!("cannot reach the source at {error}")
}

impl<D: Destination> Coordinator<D> {
    /// A surveyor with connections of its own.
    pub(super) fn surveyor(&self, mirror: &str, config: &MirrorConfig) -> Surveyor {
        let settings = ClientSettings::of(
            config,
            self.credentials(config),
            format!("broker-{}-metadata-mirror-{mirror}", self.config.node_id),
        );
        Surveyor::new(
            Cluster::new(config.bootstrap.clone(), settings),
            config.properties_exclude.clone(),
        )
    }

    pub(super) fn config_of(&self, mirror: &str) -> Result<MirrorConfig, Refusal> {
        let stored = &self.state.mirror(mirror)?.1.config;
        let config = self
            .trust(mirror, stored)
            .and_then(|()| MirrorConfig::new(stored).map_err(|error| error.to_string()));
        config.map_err(|error| {
            Refusal(format!("the stored settings of the mirror {mirror} are invalid: {error}"))
        })
    }

    pub(super) fn interest(&self, mirror: &str) -> Interest {
        let mirrored =
            self.state.active_topics_of(mirror).map(|(topic, _)| Arc::clone(topic)).collect();
        Interest {
            mirror: self.state.mirrors.get(mirror).cloned().unwrap_or_default(),
            mirrored,
            preparations: self.preparations,
        }
    }

    /// Watches the source of each mirror that has anything to copy, with its present settings.
    pub(super) fn watch_sources(&mut self) {
        let mut before = std::mem::take(&mut self.sources);
        self.meters.retain(|name, _| self.state.mirrors.contains_key(name));
        for name in self.state.mirrors.keys() {
            self.meters.entry(Arc::clone(name)).or_default();
            let interest = self.interest(name);
            let is_idle = interest.mirrored.is_empty() && interest.mirror.subscriptions.is_empty();
            let Some(config) = self.config_of(name).ok().filter(|_| !is_idle) else { continue };
            let watched = before
                .remove(name)
                .filter(|watched| watched.source.config == config)
                .unwrap_or_else(|| {
                    let surveyor = self.surveyor(name, &config);
                    let credentials = self.credentials(&config);
                    Watched::start(
                        Arc::clone(name),
                        config,
                        credentials,
                        Arc::clone(&self.meters[name]),
                        surveyor,
                        &self.config,
                        self.observations.clone(),
                    )
                });
            if interest.mirrored.len() > watched.setup.interest.borrow().mirrored.len() {
                watched.source.refresh.notify_one();
            }
            watched.setup.interest.replace(interest);
            self.sources.insert(Arc::clone(name), watched);
        }
    }

    pub(super) async fn handle_observation(
        &mut self,
        Observation { mirror, serial, news }: Observation,
    ) {
        let Some(watched) =
            self.sources.get_mut(&mirror).filter(|watched| watched.setup.serial == serial)
        else {
            return;
        };
        match news {
            News::Topics(Ok(survey), thorough) => {
                _ = self.handle_survey(&mirror, survey, thorough).await
            }
            News::Topics(Err(error), _) => watched.set_error(Some(unreachable(error))),
            News::Offsets(round) => watched.groups.handle_round(round),
        }
    }

    /// Acts on a survey of the mirror's present source.
    pub(super) async fn handle_survey(
        &mut self,
        mirror: &Arc<str>,
        survey: Survey,
        thorough: bool,
    ) -> Result<(), Refusal> {
        // A command's own survey can overtake the watcher's.
        let Some(watched) = self.sources.get(mirror) else { return Ok(()) };
        if watched.seen.as_ref().is_some_and(|seen| seen.asked_at > survey.view.asked_at)
            && survey.details.is_empty()
        {
            return Ok(());
        }
        let mut plan = topics::plan(&self.state, &self.destination.catalog(), mirror, &survey);
        plan.changes.retain(|_| self.is_chief);
        for topic in &survey.deleted {
            tracing::warn!(
                "mirror {mirror}: the topic {topic} has been deleted on the source; its copy is kept, and failed over"
            );
        }
        let changed = !plan.changes.is_empty();
        let stored = self.commit(plan.changes).await;
        let error = plan.mismatch.or(stored.as_ref().err().map(ToString::to_string));

        let watched = self.sources.get_mut(mirror).expect("it was there a moment ago");
        watched.skipped = plan.skipped;
        for (topic, details) in survey.details {
            match details.config {
                Ok(_) => watched.config_errors.remove(&topic),
                Err(error) => watched.config_errors.insert(topic, error),
            };
        }
        // A topic that cannot be added yet must not stop the others, but nothing is fetched from a
        // cluster whose ID is not on record.
        if self.state.mirrors[mirror].source_cluster_id.as_ref() == Some(&survey.view.cluster_id) {
            watched.publish(Arc::clone(&survey.view), self.is_chief);
            if let Some(reading) = survey.acls {
                watched.acls.handle_reading(mirror, &survey.view, reading);
            }
        }
        watched.config_errors.retain(|topic, _| {
            self.state.topics.get(topic).is_some_and(|topic| !topic.mirror.removed)
        });
        if error.is_none() {
            watched.topics_as_of = Some(survey.view.asked_at);
            watched.configs_as_of = watched
                .topics_as_of
                .filter(|_| thorough && watched.config_errors.is_empty())
                .or(watched.configs_as_of);
        }
        watched.seen = Some(survey.view);
        watched.set_error(error.clone());
        if stored.is_err() {
            watched.source.refresh.notify_one();
        } else if changed {
            self.settle().await;
        }
        if self.is_chief {
            self.sync_acls(mirror).await;
        }
        error.map_or(Ok(()), |error| Err(Refusal(error)))
    }
}
