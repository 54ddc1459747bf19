//! `add`, which is also failback: a mirror in the other direction, of a topic that is here already.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::cuts::{Measured, check_allowed};
use super::{Coordinator, Shared, source};
use crate::config::TopicConfig;
use crate::destination::{Destination, Topic};
use crate::id::TopicPartition;
use crate::protocol::admin::{AddTopicsToMirror, Outcome, Refusal};
use crate::state::commands::refuse;
use crate::state::failback::Evidence;
use crate::state::{CutOrder, Event, LmoKey, Subscription};
use crate::sync::survey::Survey;
use crate::sync::topics::Planner;

/// Only a cluster that has seen a transactional producer has this topic.
const TRANSACTION_STATE_TOPIC: &str = "__transaction_state";

pub(super) async fn add<D: Destination>(
    shared: &Shared<D>,
    call: AddTopicsToMirror,
) -> Result<Outcome, Refusal> {
    let subscription = Subscription { topics: call.topics.clone(), exclude: call.exclude.clone() };
    let (config, mut surveyor) = {
        let coordinator = shared.lock().await;
        let config = coordinator.config_of(&call.mirror)?;
        let surveyor = coordinator.surveyor(&call.mirror, &config);
        (config, surveyor)
    };
    let survey = surveyor
        .survey(&[], |topic| subscription.matches(topic))
        .await
        .map_err(|error| Refusal(source::unreachable(error)))?;
    let starts = surveyor.start_offsets(&survey, call.from).await;
    let starts =
        starts.map_err(|error| Refusal(format!("cannot find where --from starts: {error}")))?;

    let mut coordinator = shared.lock().await;
    if coordinator.config_of(&call.mirror)? != config {
        refuse!("the mirror {} was altered meanwhile; try again", call.mirror);
    }
    let outcome = coordinator.add_topics(&call, subscription, &survey, &starts).await;
    if outcome.is_err() {
        // This opens again what was closed for writes.
        coordinator.settle().await;
    }
    outcome
}

/// What the two sides' records say about the local partitions of the topics that are added.
#[derive(Default)]
struct Findings {
    orders: Vec<(TopicPartition, CutOrder)>,
    failovers: HashMap<TopicPartition, u32>,
    /// Why some are copied afresh.
    reasons: BTreeSet<&'static str>,
}

impl<D: Destination> Coordinator<D> {
    async fn add_topics(
        &mut self,
        call: &AddTopicsToMirror,
        subscription: Subscription,
        survey: &Survey,
        starts: &HashMap<TopicPartition, i64>,
    ) -> Result<Outcome, Refusal> {
        let catalog = self.destination.catalog();
        let name = Arc::clone(self.state.mirror(&call.mirror)?.0);
        let mut planner = Planner::new(&self.state, &catalog, &name, &survey.view.cluster_id);
        if let Some(reason) = planner.plan.mismatch {
            return Err(Refusal(reason));
        }
        let topics: Vec<_> = survey
            .details
            .keys()
            .filter(|topic| survey.view.topics[*topic].exists())
            .cloned()
            .collect();
        if topics.is_empty() {
            refuse!("the pattern {} matches no topic of the source", call.topics);
        }
        let is_active = |topic: &Arc<str>| {
            self.state
                .topics
                .get(topic)
                .is_some_and(|known| known.mirror.name == name && !known.mirror.removed)
        };
        let added: Vec<_> = topics.iter().filter(|topic| !is_active(topic)).collect();
        let cannot = |topic: &str, reason: String| {
            Refusal(format!("the topic {topic} cannot be added: {reason}; --exclude leaves it out"))
        };
        let mut findings = Findings::default();
        for &topic in &added {
            if planner.is_loop(&survey.details[topic]) {
                return Err(cannot(topic, "it is still a mirror of this cluster on the source, so that would be a loop; fail it over there first".into()));
            }
            planner.check_free(topic).map_err(|reason| cannot(topic, reason))?;
            catalog.topic(topic).inspect(|local| self.weigh_evidence(local, survey, &mut findings));
        }

        let cuts = self.measure(findings.orders.clone()).await?;
        let orders: HashMap<_, _> =
            cuts.iter().map(|measured| (&measured.partition, measured.order)).collect();
        for &topic in &added {
            let event = |partition| {
                let partition = TopicPartition { topic: Arc::clone(topic), partition };
                let failovers = findings.failovers.get(&partition).copied().unwrap_or(0);
                Event::Add {
                    start: starts.get(&partition).copied(),
                    cut: orders.get(&partition).copied(),
                    failovers,
                }
            };
            planner
                .attach(topic, &survey.view.topics[topic], &survey.details[topic], event)
                .map_err(|reason| cannot(topic, reason))?;
        }
        let mut notes: Vec<_> = findings
            .reasons
            .iter()
            .filter(|_| cuts.iter().any(|measured| measured.cut.is_some()))
            .map(ToString::to_string)
            .collect();
        check_allowed(&cuts, call.truncate, &notes)?;
        if !planner.mirror.subscriptions.contains(&subscription) {
            planner.mirror.subscriptions.push(subscription);
        }
        let changes = [self.before_cuts(&cuts), planner.finish().changes].concat();
        let cuts =
            if call.dry_run { cuts } else { self.fence(cuts, call.truncate, &notes).await? };

        if survey.view.topics.contains_key(TRANSACTION_STATE_TOPIC) {
            notes.push("the source cluster has had transactional producers. Their records are copied, but after a failover a standalone node takes no transactions".into());
        }
        Ok(Outcome { notes, ..self.conclude(changes, &topics, &cuts, call.dry_run).await? })
    }

    /// Stops the writes, and measures again what has been written meanwhile.
    async fn fence(
        &self,
        cuts: Vec<Measured>,
        truncate: bool,
        notes: &[String],
    ) -> Result<Vec<Measured>, Refusal> {
        self.destination
            .close_for_writes(cuts.iter().map(|measured| Arc::clone(&measured.log)).collect())
            .await;
        let cuts = self
            .measure(
                cuts.into_iter().map(|measured| (measured.partition, measured.order)).collect(),
            )
            .await?;
        check_allowed(&cuts, truncate, notes).map(|()| cuts)
    }

    fn weigh_evidence(&self, local: &Topic, survey: &Survey, findings: &mut Findings) {
        let (details, source_id) =
            (&survey.details[&local.name], survey.view.topics[&local.name].id);
        let (cluster_id, topic_id) =
            (self.destination.catalog().cluster_id.clone(), local.id.to_string());
        let about_us = details.lineage.offsets.iter().filter(|lmo| {
            lmo.source_cluster_id == cluster_id && lmo.source_topic_id.as_ref() == Some(&topic_id)
        });
        let theirs: HashMap<_, _> = about_us.map(|lmo| (lmo.partition, lmo)).collect();
        let compacted = local.config.cleaning.is_some()
            || details
                .config
                .clone()
                .is_ok_and(|config| TopicConfig::new(config).cleaning.is_some());
        for (partition, log) in (0..).zip(&local.partitions) {
            let key = LmoKey {
                topic_id: local.id,
                partition,
                source_cluster_id: survey.view.cluster_id.clone(),
            };
            let own =
                self.state.lmos.get(&key).copied().filter(|own| own.source_topic_id == source_id);
            let theirs = theirs.get(&partition).copied();
            let epoch = theirs.and_then(|theirs| theirs.source_epoch);
            let epoch_end =
                epoch.zip(log.as_ref().ok()).and_then(|(epoch, log)| log.end_of_known_epoch(epoch));
            let evidence = Evidence { own, theirs, epoch_end, compacted };
            let order = evidence
                .cut()
                .inspect_err(|reason| _ = findings.reasons.insert(reason))
                .unwrap_or(CutOrder::EVERYTHING);
            let partition = TopicPartition { topic: Arc::clone(&local.name), partition };
            findings.failovers.insert(partition.clone(), evidence.failovers());
            findings.orders.push((partition, order));
        }
    }
}
