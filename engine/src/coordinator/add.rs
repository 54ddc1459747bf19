//! `add`, which is also failback: a mirror in the other direction, of a topic that is here already.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::cuts::{Measured, check_allowed};
use super::{Coordinator, Shared, source};
use crate::config::TopicConfig;
use crate::destination::{Destination, Topic};
use crate::id::TopicPartition;
use crate::log::Outline;
use crate::protocol::admin::{AddTopicsToMirror, Outcome, Refusal};
use crate::protocol::{EARLIEST, LATEST};
use crate::state::commands::{refuse, some_of};
use crate::state::failback::Evidence;
use crate::state::{CutOrder, Event, LmoKey, StartFrom, Subscription};
use crate::sync::survey::Survey;
use crate::sync::topics::Planner;

/// Only a cluster that has seen a transactional producer has this topic.
const TRANSACTION_STATE_TOPIC: &str = "__transaction_state";

type Outlines = HashMap<TopicPartition, Outline>;

/// What `add` has learned from the source.
struct Inquiry {
    survey: Survey,
    /// Where `--from` starts new copies.
    starts: HashMap<TopicPartition, i64>,
    /// The source's log starts, in the topics that exist here.
    log_starts: HashMap<TopicPartition, i64>,
}

pub(super) async fn add<D: Destination>(
    shared: &Shared<D>,
    call: AddTopicsToMirror,
    abandoned: impl Future<Output = ()>,
) -> Result<Outcome, Refusal> {
    let subscription = Subscription { topics: call.topics.clone(), exclude: call.exclude.clone() };
    let coordinator = shared.lock().await;
    let (before, catalog) = (
        (coordinator.config_of(&call.mirror)?, coordinator.failovers),
        coordinator.destination.catalog(),
    );
    let mut surveyor = coordinator.surveyor(&call.mirror, &before.0);
    let mirrored = coordinator.interest(&call.mirror).mirrored;
    drop(coordinator);
    let inquire = async {
        let survey = surveyor
            .survey(&[], |topic| subscription.matches(topic))
            .await
            .map_err(source::unreachable)?;
        survey.lineage_error.clone().map_or(Ok(()), Err)?;
        let all: Vec<_> = survey.details.keys().collect();
        let starts = match call.from {
            StartFrom::Earliest => HashMap::new(),
            StartFrom::Latest => surveyor.offsets(&survey.view, &all, LATEST).await?,
            StartFrom::Time(ms) => {
                surveyor.offsets(&survey.view, &all, ms.try_into().unwrap_or(i64::MAX)).await?
            }
        };
        let is_own = |topic: &&Arc<str>| {
            catalog.topic(topic).is_some() && mirrored.binary_search(topic).is_err()
        };
        let log_starts = surveyor
            .offsets(&survey.view, &all.into_iter().filter(is_own).collect::<Vec<_>>(), EARLIEST)
            .await?;
        Ok(Inquiry { survey, starts, log_starts })
    };
    // A source can answer long after the operator has given up and failed over instead.
    let inquiry = tokio::select! {
        inquiry = inquire => inquiry.map_err(Refusal)?,
        () = abandoned => refuse!("the caller has gone"),
    };
    let mut coordinator = shared.lock().await;
    if (coordinator.config_of(&call.mirror)?, coordinator.failovers) != before {
        refuse!(
            "the mirror {} was altered, or topics were failed over, while the source was asked; nothing has changed",
            call.mirror
        );
    }
    let outcome = coordinator.add_topics(&call, subscription, &inquiry).await;
    if outcome.is_err() {
        // This opens again what was closed for writes.
        coordinator.settle().await;
    }
    outcome
}

/// A mirror follows its source's log start, which can hide records that only this side still has.
fn hidden_heads(
    cuts: &[Measured],
    outlines: &Outlines,
    log_starts: &HashMap<TopicPartition, i64>,
) -> Option<String> {
    let heads = cuts.iter().filter_map(|measured| {
        let (start, until) = (
            outlines.get(&measured.partition)?.start,
            measured.order.end?.min(*log_starts.get(&measured.partition)?),
        );
        (start < until)
            .then(|| format!("{} from offset {start} to {}", measured.partition, until - 1))
    });
    let heads = some_of(heads);
    (!heads.is_empty()).then(|| format!("the source's log starts later, so the first records here get deleted (on a standalone node, after mirror.delete.delay.ms): {heads}"))
}

fn cannot(topic: &str, reason: String) -> Refusal {
    Refusal(format!("the topic {topic} cannot be added: {reason}; --exclude leaves it out"))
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
        Inquiry { survey, starts, log_starts }: &Inquiry,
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
        let local = added.iter().filter_map(|topic| catalog.topic(topic)).flat_map(|topic| {
            (0..topic.partitions.len() as i32)
                .map(|partition| TopicPartition { topic: Arc::clone(&topic.name), partition })
        });
        let outlines = self.destination.outlines(&local.collect::<Vec<_>>()).await?;
        let findings = self.examine(&added, &planner, survey, &outlines)?;

        let cuts = self.measure(findings.orders.clone()).await?;
        let orders: HashMap<_, _> =
            cuts.iter().map(|measured| (&measured.partition, measured.order)).collect();
        for &topic in &added {
            let event = |partition| {
                let partition = TopicPartition { topic: Arc::clone(topic), partition };
                let failovers = findings.failovers.get(&partition).copied().unwrap_or(0);
                Event::Add {
                    start: starts.get(&partition).copied(),
                    cut: orders
                        .get(&partition)
                        .map(|&order| CutOrder { spares_records: !call.truncate, ..order }),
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
        notes.extend(hidden_heads(&cuts, &outlines, log_starts));
        check_allowed(&cuts, call.truncate, &notes)?;
        if let Some(hidden) = hidden_heads(&cuts, &outlines, log_starts).filter(|_| !call.truncate)
        {
            refuse!("{hidden}. Nothing has changed; pass --truncate to go on");
        }
        if !planner.mirror.subscriptions.contains(&subscription) {
            planner.mirror.subscriptions.push(subscription);
        }
        let changes = [self.before_cuts(&cuts), planner.finish().changes].concat();
        let cuts =
            if call.dry_run { cuts } else { self.fence(cuts, call.truncate, &notes).await? };

        if !D::TAKES_TRANSACTIONS && survey.view.topics.contains_key(TRANSACTION_STATE_TOPIC) {
            notes.push("the source cluster has had transactional producers. Their records are copied, but after a failover a standalone node takes no transactions until `kmirror export` hands it to stock Kafka".into());
        }
        Ok(Outcome { notes, ..self.conclude(changes, &topics, &cuts, call.dry_run).await? })
    }

    /// Refuses topics that cannot be added, and finds out how much of the others can stay.
    fn examine(
        &self,
        topics: &[&Arc<str>],
        planner: &Planner<'_>,
        survey: &Survey,
        outlines: &Outlines,
    ) -> Result<Findings, Refusal> {
        let (catalog, mut findings) = (self.destination.catalog(), Findings::default());
        for &topic in topics {
            if planner.is_loop(&survey.details[topic]) {
                let reason = "it is still a mirror of this cluster on the source, so that would be a loop; fail it over there first";
                return Err(cannot(topic, reason.into()));
            }
            planner.check_free(topic).map_err(|reason| cannot(topic, reason))?;
            catalog
                .topic(topic)
                .inspect(|local| self.weigh_evidence(local, survey, outlines, &mut findings));
        }
        Ok(findings)
    }

    /// Stops the writes, and measures again what has been written meanwhile.
    async fn fence(
        &self,
        cuts: Vec<Measured>,
        truncate: bool,
        notes: &[String],
    ) -> Result<Vec<Measured>, Refusal> {
        let partitions: Vec<_> = cuts.iter().map(|measured| measured.partition.clone()).collect();
        self.destination.close_for_writes(&partitions).await;
        let cuts = self
            .measure(
                cuts.into_iter().map(|measured| (measured.partition, measured.order)).collect(),
            )
            .await?;
        check_allowed(&cuts, truncate, notes).map(|()| cuts)
    }

    fn weigh_evidence(
        &self,
        local: &Topic,
        survey: &Survey,
        outlines: &Outlines,
        findings: &mut Findings,
    ) {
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
        for partition in 0..local.partitions.len() as i32 {
            let key = LmoKey {
                topic_id: local.id,
                partition,
                source_cluster_id: survey.view.cluster_id.clone(),
            };
            let own =
                self.state.lmos.get(&key).copied().filter(|own| own.source_topic_id == source_id);
            let theirs = theirs.get(&partition).copied();
            let epoch = theirs.and_then(|theirs| theirs.source_epoch);
            let partition = TopicPartition { topic: Arc::clone(&local.name), partition };
            let epoch_end = epoch.and_then(|epoch| outlines.get(&partition)?.end_of_epoch(epoch));
            let evidence = Evidence { own, theirs, epoch_end, compacted };
            let order = evidence
                .cut()
                .inspect_err(|reason| _ = findings.reasons.insert(reason))
                .unwrap_or(CutOrder::EVERYTHING);
            findings.failovers.insert(partition.clone(), evidence.failovers());
            findings.orders.push((partition, order));
        }
    }
}
