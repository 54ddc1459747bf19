//! What a node needs before it can register: the metadata, the brokers' defaults, and its state.

use std::collections::HashSet;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use kafka_protocol::messages::DescribeConfigsRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kmirror_io::Pool;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::brokers::{Brokers, check};
use super::image::{Image, MIN_ISR};
use super::membership::{Endpoint, Membership};
use super::observer::{Observed, observe};
use super::placer::Placer;
use super::steward::Troubles;
use super::{Guest, Joined};
use crate::client::{ClientSettings, Credentials, Links};
use crate::config::{ClientSecurity, JoinConfig, Properties};
use crate::destination::Destination;
use crate::protocol::{RESOURCE_BROKER, string};
use crate::state::{STATE_TOPIC, State};

/// The cluster is near, and a broker that hangs must not hold up a failover for long.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// A promotion lasts as long as its caller allows.
const NODE_CALL_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// `__mirror_state` has at least this many replicas, if there are as many brokers.
const STATE_REPLICAS: usize = 3;
/// A change to 100,000 partitions is one batch.
const STATE_SETTINGS: [(&str, &str); 5] = [
    ("cleanup.policy", "compact"),
    ("compression.type", "producer"),
    ("max.message.bytes", "50000000"),
    ("segment.bytes", "67108864"),
    ("segment.ms", "86400000"),
];
const REPLICATION_FACTOR: &str = "default.replication.factor";
const AUTHORIZER: &str = "authorizer.class.name";

/// What the stock brokers have in their files.
#[derive(Clone, Copy, Debug)]
pub struct Defaults {
    pub replication_factor: usize,
    pub min_isr: usize,
    pub has_authorizer: bool,
}

/// What a node would find if it joined.
pub struct Prospect {
    pub image: Arc<Image>,
    pub brokers: Brokers,
    pub replication_factor: usize,
}

/// Who joins.
pub struct Applicant {
    pub node_id: i32,
    pub config: JoinConfig,
    pub directory: PathBuf,
    pub endpoints: Vec<Endpoint>,
    pub pool: Pool,
}

impl Applicant {
    fn settings(&self, security: &ClientSecurity) -> ClientSettings {
        ClientSettings {
            credentials: Credentials::new(security, None, self.pool.clone()),
            client_id: format!("broker-{}-kmirror", self.node_id),
            connect_timeout: REQUEST_TIMEOUT,
            request_timeout: REQUEST_TIMEOUT,
        }
    }

    /// Reads the cluster's metadata and its brokers' defaults, and changes nothing.
    async fn approach(self, deadline: Instant) -> Result<Joined, String> {
        let (controller, broker) = (
            self.settings(&self.config.controller_security),
            self.settings(&self.config.broker_security),
        );
        for settings in [&controller, &broker] {
            settings.credentials.validate().await.map_err(|error| error.to_string())?;
        }
        let (observed, mut jobs) = (Rc::new(Observed::default()), JoinSet::new());
        let (shared, addresses, settings) =
            (Rc::clone(&observed), self.config.controllers.clone(), controller.clone());
        jobs.spawn_local(async move { observe(&shared, addresses, settings).await });
        let image =
            timeout_at(deadline, observed.fresh_image()).await.map_err(|_| observed.trouble())?;
        let brokers = Brokers::new(
            broker.clone(),
            self.config.inter_broker_listener.clone(),
            image.cluster_id.clone(),
        );
        let mut defaults =
            retry(deadline, async || first_defaults(&brokers, &observed.image()).await).await?;
        defaults.replication_factor =
            self.config.replication_factor.unwrap_or(defaults.replication_factor);
        let joined = Joined {
            id: self.node_id,
            directory: self.directory,
            pool: self.pool,
            has_authorizer: Arc::new(defaults.has_authorizer.into()),
            defaults,
            observed,
            controllers: Links::new(controller, None),
            brokers,
            nodes: Links::new(
                ClientSettings { request_timeout: NODE_CALL_TIMEOUT, ..broker.clone() },
                None,
            ),
            broker_settings: broker,
            membership: Membership::new(self.endpoints),
            config: self.config.into(),
            tails: Default::default(),
            jobs: jobs.into(),
            store: Default::default(),
            groups: Default::default(),
            cuts: Default::default(),
            upkeep: Default::default(),
            wishes: Default::default(),
            seats: Default::default(),
            unseated: Default::default(),
            legacies: Default::default(),
            troubles: Default::default(),
            mark_error: Default::default(),
            cluster_acls: Default::default(),
            catalog: Default::default(),
            stint: Default::default(),
            planned_in: Default::default(),
            attention: Default::default(),
            work: Default::default(),
            changes: Default::default(),
        };
        joined.check_id(&joined.image()).map(|()| joined)
    }

    /// Looks at the cluster, and changes nothing there or on the disk.
    pub async fn inspect(self) -> Result<Prospect, String> {
        let deadline = Instant::now() + self.config.start_timeout;
        let joined = self.approach(deadline).await?;
        let (image, replication_factor) = (joined.image(), joined.defaults.replication_factor);
        Placer::new(&image).choose(replication_factor)?;
        Ok(Prospect { image, brokers: joined.brokers, replication_factor })
    }

    /// Loads the mirrors' state. The node registers once [`Joined::run`] runs.
    pub async fn join(self) -> Result<(Rc<Joined>, State), String> {
        let deadline = Instant::now() + self.config.start_timeout;
        let joined = Rc::new(self.approach(deadline).await?);
        // While the node is registered, it could be given some of the offsets topic's partitions.
        joined.find_coordinators(&joined.image(), &[&Arc::from("kmirror")]).await;
        let load = async || {
            joined.create_state_topic().await?;
            joined.catch_up().await
        };
        retry(deadline, load).await?;
        let mut state = State::default();
        joined.take_news().into_iter().for_each(|change| state.apply(change));
        Ok((joined, state))
    }
}

async fn retry<T>(
    deadline: Instant,
    attempt: impl AsyncFn() -> Result<T, String>,
) -> Result<T, String> {
    for round in 0.. {
        match attempt().await {
            Err(error) if Instant::now() < deadline && round == 20 => {
                tracing::warn!("{error} (retrying)")
            }
            Err(_) if Instant::now() < deadline => tokio::time::sleep(RETRY_INTERVAL).await,
            outcome => return outcome,
        }
    }
    unreachable!("the deadline comes first")
}

async fn read_defaults(brokers: &Brokers, image: &Image, id: i32) -> Result<Defaults, String> {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(RESOURCE_BROKER)
        .with_resource_name(string(&id.to_string()))
        .with_configuration_keys(Some(
            [REPLICATION_FACTOR, MIN_ISR, AUTHORIZER].map(string).into(),
        ));
    let response = brokers
        .call(
            image,
            id,
            &DescribeConfigsRequest::default().with_resources(vec![resource]),
            i16::MAX,
        )
        .await?;
    response
        .results
        .iter()
        .try_for_each(|answer| check(answer.error_code, answer.error_message.as_ref()))?;
    let entries = response.results.iter().flat_map(|answer| &answer.configs);
    let settings: Properties =
        entries.filter_map(|entry| Some((entry.name.as_str(), entry.value.as_deref()?))).collect();
    let number = |key| settings.get(key).and_then(|value| value.parse().ok()).unwrap_or(1).max(1);
    Ok(Defaults {
        replication_factor: number(REPLICATION_FACTOR),
        min_isr: number(MIN_ISR),
        has_authorizer: settings.get(AUTHORIZER).is_some(),
    })
}

async fn first_defaults(brokers: &Brokers, image: &Image) -> Result<Defaults, String> {
    let mut found = Err("no stock broker of the destination is up".to_owned());
    for (id, _) in image.live_stock() {
        found = read_defaults(brokers, image, id).await;
        if found.is_ok() {
            break;
        }
    }
    found
}

impl Joined {
    async fn create_state_topic(&self) -> Result<(), String> {
        let (image, mut troubles) = (self.image(), Troubles::default());
        if image.topic(STATE_TOPIC).is_none() {
            let count = image
                .live_stock()
                .count()
                .min(STATE_REPLICAS)
                .max(self.defaults.replication_factor);
            let settings = STATE_SETTINGS.map(|(key, value)| (key, Some(value.into()))).into();
            self.create(
                &[(STATE_TOPIC.into(), vec![Placer::new(&image).choose(count)?], settings)],
                &mut troubles,
            )
            .await;
        }
        troubles
            .by_topic
            .into_values()
            .next()
            .map_or(Ok(()), |error| Err(format!("{STATE_TOPIC}: {error}")))
    }

    /// An authorizer is switched on by restarting the brokers. It returns once one has it.
    pub(super) async fn watch_for_authorizer(&self) {
        let mut asked = HashSet::new();
        while !self.has_authorizer.load(Ordering::Relaxed) {
            let image = self.image();
            for (id, broker) in image.live_stock() {
                if !asked.contains(&(id, broker.epoch))
                    && let Ok(defaults) = read_defaults(&self.brokers, &image, id).await
                {
                    asked.insert((id, broker.epoch));
                    self.has_authorizer.fetch_or(defaults.has_authorizer, Ordering::Relaxed);
                }
            }
            self.has_authorizer.fetch_or(!image.acls.is_empty(), Ordering::Relaxed);
            tokio::time::sleep(10 * RETRY_INTERVAL).await;
        }
    }

    /// What the shards need to serve the cluster's listeners.
    pub fn guest(&self, super_users: Vec<String>) -> Guest {
        Guest {
            super_users,
            config: Arc::clone(&self.config),
            image: self.observed.image.subscribe(),
            seats: self.seats.subscribe(),
            has_authorizer: Arc::clone(&self.has_authorizer),
            broker_settings: self.broker_settings.clone(),
        }
    }
}
