//! The two coordinators of a clone: the node's takes a snapshot, and the clone's own fails that over.

use std::sync::Arc;

use kmirror_io::Pool;

use super::{Coordinator, Surroundings};
use crate::config::{NodeConfig, Properties};
use crate::destination::Destination;
use crate::protocol::admin::{
    MirrorOutcome, Refusal, RemoveTopicsFromMirror, TakeSnapshot, TakenSnapshot,
};
use crate::state::commands::refuse;
use crate::state::{Change, MirrorRecord, Seed, State};

impl<D: Destination> Coordinator<D> {
    /// The shards go on meanwhile. Commands wait, so the state and the logs agree.
    pub(super) async fn snapshot(&mut self, call: TakeSnapshot) -> Result<TakenSnapshot, Refusal> {
        if !call.dry_run {
            self.sync_offsets().await;
        }
        let mut taken = self.destination.take_snapshot(call).await?;
        (taken.guarded, taken.advertised) = (self.config.enforces_acls(), self.config.advertised());
        taken.id.inspect(|id| tracing::info!("took the snapshot {id} for a clone"));
        for mirror in Vec::from_iter(self.state.mirrors.keys().map(ToString::to_string)) {
            let call = RemoveTopicsFromMirror { mirror, dry_run: true, ..Default::default() };
            let outcome = self.fail_over(&call).await?;
            taken.failovers.push(MirrorOutcome { mirror: call.mirror, outcome });
        }
        Ok(taken)
    }
}

/// Asks for every mirror to stop, and leaves nothing in its settings with which to log in to its source.
fn plan_detachment(state: &State) -> Vec<Change> {
    let address = |config: &Properties| {
        config.iter().filter(|&(key, _)| key == "bootstrap.servers").collect::<Properties>()
    };
    let seed = state.seed.clone().map(|seed| Seed { config: address(&seed.config), ..seed });
    let mut changes = vec![Change::Seed(seed)];
    for (name, before) in &state.mirrors {
        let mut mirror = MirrorRecord {
            config: address(&before.config),
            subscriptions: Vec::new(),
            paused: false,
            ..before.clone()
        };
        let topics = Vec::from_iter(state.topics_of(name).map(|(topic, _)| Arc::clone(topic)));
        changes.extend(state.plan_stop(&mut mirror, &topics));
        changes.push(Change::Mirror(Arc::clone(name), Some(mirror)));
    }
    changes
}

/// Fails over every mirror of a clone, as a node does that is restarted in the middle of a failover. No
/// shard runs, and no source is contacted.
pub async fn fail_over_clone<D: Destination>(
    config: NodeConfig,
    pool: Pool,
    destination: D,
    mut state: State,
) -> Result<Vec<MirrorOutcome>, Refusal> {
    let changes = plan_detachment(&state);
    destination.append_state(&changes).await?;
    changes.into_iter().for_each(|change| state.apply(change));
    let around = Surroundings { config, throttle: Arc::default(), pool, shards: Vec::new() };
    let started = super::start(around, destination, state, None).await?;
    let (mut coordinator, mut all) = (started.shared.lock().await, Vec::new());
    for mirror in Vec::from_iter(coordinator.state.mirrors.keys().map(ToString::to_string)) {
        let topics = coordinator.state.select(&mirror, None)?;
        let outcome = coordinator.conclude(Vec::new(), &topics, &[], false).await?;
        let left =
            outcome.partitions.iter().find_map(|row| Some((row, row.error_message.as_ref()?)));
        if let Some((row, error)) = left {
            refuse!("{}-{}: {error}", row.topic, row.partition);
        }
        all.push(MirrorOutcome { mirror, outcome });
    }
    Ok(all)
}
