//! `verify`: starts a run, tells its caller how far it is, and puts the differences on record.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::{Coordinator, Shared};
use crate::batch::ProducerIdMap;
use crate::client::ClientSettings;
use crate::destination::{Catalog, Destination};
use crate::id::Id;
use crate::protocol::admin::{
    FollowVerification, PartitionVerdict, Refusal, Verdict, Verification, VerifyMirror,
};
use crate::state::commands::refuse;
use crate::state::{Change, Entry, Failure, PartitionRecord, PartitionState, Remedy};
use crate::verify::{Checked, Finding, Home, Plan, Run, Target};

/// How long a call waits for the end before it tells of the progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
const RUNS_MAX: usize = 4;

pub(super) const REPAIR: &str = "`kmirror recover` repairs it while the source has the records";
const REBUILD: &str =
    "reassign the partition away from that broker and back, and it copies the log from the others";

struct Started {
    run: Run<Checked>,
    /// The topics that the mirror wants and does not copy.
    skipped: Vec<PartitionVerdict>,
}

/// The verifications that are under way. They are outside the coordinator's lock, so that a caller who
/// waits for that is not taken for gone.
#[derive(Clone, Default)]
pub(super) struct Runs(Rc<RefCell<HashMap<String, Rc<Started>>>>);

impl Runs {
    pub(super) fn forget_abandoned(&self) {
        self.0.borrow_mut().retain(|_, started| !started.run.is_abandoned());
    }

    pub(super) async fn start<D: Destination>(
        &self,
        shared: &Shared<D>,
        call: VerifyMirror,
    ) -> Result<Verification, Refusal> {
        let (plan, skipped) = shared.lock().await.plan_verification(&call)?;
        self.forget_abandoned();
        if self.0.borrow().len() >= RUNS_MAX {
            refuse!("{RUNS_MAX} verifications are under way already; wait for one to end");
        }
        let (id, run) = (Id::random().to_string(), Run::verify(plan).map_err(no_threads)?);
        self.0.borrow_mut().insert(id.clone(), Rc::new(Started { run, skipped }));
        self.follow(shared, FollowVerification { id }).await
    }

    pub(super) async fn follow<D: Destination>(
        &self,
        shared: &Shared<D>,
        FollowVerification { id }: FollowVerification,
    ) -> Result<Verification, Refusal> {
        self.forget_abandoned();
        let Some(started) = self.0.borrow().get(&id).cloned() else {
            refuse!(
                "the verification has been called off, by a restart or a long silence; start it again"
            );
        };
        let (run, mut verdicts) = (&started.run, None);
        let results = run.wait(PROGRESS_INTERVAL).await;
        let (progress, partitions) = (run.progress(), run.targets().len());
        if let Some(results) = results {
            self.0.borrow_mut().remove(&id);
            let rows = shared.lock().await.conclude_verification(run.targets(), results).await;
            verdicts = Some([rows, started.skipped.clone()].concat());
        }
        Ok(Verification {
            id,
            partitions,
            partitions_done: if verdicts.is_some() { partitions } else { progress.partitions_done },
            share_done: progress.share_done,
            source_bytes: progress.source_bytes,
            verdicts,
        })
    }
}

pub(super) fn no_threads(error: std::io::Error) -> Refusal {
    Refusal(format!("cannot start the threads for it: {error}"))
}

/// Where a copy's own records begin, if it is failed over, or why it cannot be compared now.
fn copy_end(record: &PartitionRecord) -> Result<Option<i64>, Finding> {
    let offset = record.handover.as_ref().and_then(|handover| handover.last_mirrored_offset);
    let why = match record.state {
        PartitionState::Stopped if offset.is_some() => return Ok(offset),
        PartitionState::Stopped => "it was failed over before anything had been copied".into(),
        PartitionState::Mirroring | PartitionState::Paused => return Ok(None),
        PartitionState::Failed if record.cut.is_none() => return Ok(None),
        PartitionState::Failed => "it has failed before the cut that makes it a copy".into(),
        state => format!("it is {state}; try again when that is over"),
    };
    Err(Finding::Unknown(why))
}

impl<D: Destination> Coordinator<D> {
    pub(super) fn target(&self, catalog: &Catalog, entry: Entry<'_>) -> Target {
        let (partition, end) = (entry.partition(), copy_end(entry.record));
        let home = match (&end, catalog.partition(&partition)) {
            (Err(finding), _) => Home::Nowhere(finding.clone()),
            _ if D::SHARES_STATE => Home::Replicas,
            (_, Some(Ok(log))) => Home::Local(Arc::clone(log)),
            (_, Some(Err(error))) => Home::Nowhere(error.clone().into()),
            (_, None) => Home::Nowhere(Finding::Unknown("its log has not been created yet".into())),
        };
        // A failed-over topic has settings of its own.
        let is_cleaned = catalog.topic(entry.name).is_some_and(|it| it.config.cleaning.is_some());
        Target {
            topic_id: entry.topic.topic_id,
            source_topic_id: entry.topic.source_topic_id,
            last_mirrored_offset: end.ok().flatten(),
            is_compacted: is_cleaned || entry.topic.tombstone_life_ms().is_some(),
            has_failed_back: entry.record.failovers > 0,
            partition,
            home,
        }
    }

    /// Without a `rate`, the node's throttle counts.
    pub(super) fn plan_run(
        &self,
        mirror: &str,
        targets: Vec<Target>,
        rate: Option<u64>,
    ) -> Result<Plan, Refusal> {
        let (config, catalog) = (self.config_of(mirror)?, self.destination.catalog());
        let Some(source_cluster_id) = self.state.mirror(mirror)?.1.source_cluster_id.clone() else {
            refuse!(
                "the mirror {mirror} has never reached its source; `kmirror describe` says why"
            );
        };
        let client_id = format!("broker-{}-verifier-mirror-{mirror}", self.config.node_id);
        Ok(Plan {
            settings: ClientSettings::of(&config, self.credentials(&config), client_id),
            bootstrap: config.bootstrap,
            producer_ids: ProducerIdMap::between(&source_cluster_id, &catalog.cluster_id),
            cluster: self.destination.cluster(),
            pool: self.pool.clone(),
            rate: rate.or(self.state.throttled_rate).or(self.config.throttled_rate),
            memory: self.config.dedupe_buffer_bytes,
            source_cluster_id,
            targets,
        })
    }

    fn plan_verification(
        &self,
        call: &VerifyMirror,
    ) -> Result<(Plan, Vec<PartitionVerdict>), Refusal> {
        let topics = self.state.select(&call.mirror, call.topics.as_ref())?;
        let catalog = self.destination.catalog();
        let entries = topics.iter().flat_map(|topic| self.state.entries_of(topic));
        let targets = entries.map(|entry| self.target(&catalog, entry)).collect();
        let plan = self.plan_run(&call.mirror, targets, call.rate.map(Into::into))?;
        if plan.targets.is_empty() {
            refuse!("the mirror {} has no topics, so there is nothing to compare", call.mirror);
        }
        let skipped = self.sources.get(call.mirror.as_str()).into_iter().flat_map(|it| &it.skipped);
        let skipped = skipped
            .filter(|(topic, _)| call.topics.as_ref().is_none_or(|pattern| pattern.matches(topic)))
            .map(|(topic, reason)| PartitionVerdict {
                topic: topic.to_string(),
                message: Some(format!("it is not mirrored: {reason}")),
                ..PartitionVerdict::default()
            });
        Ok((plan, skipped.collect()))
    }

    async fn conclude_verification(
        &mut self,
        targets: &[Target],
        results: Vec<Checked>,
    ) -> Vec<PartitionVerdict> {
        self.take_news();
        let (mut rows, mut changes) = (Vec::new(), Vec::new());
        for (target, mut checked) in targets.iter().zip(results) {
            let entry = self.state.entry(&target.partition).filter(|entry| {
                entry.topic.topic_id == target.topic_id
                    && copy_end(entry.record).ok().flatten() == target.last_mirrored_offset
                    && (copy_end(entry.record).is_ok() || matches!(target.home, Home::Nowhere(_)))
            });
            if entry.is_none() {
                checked.finding = Some(Finding::Unknown("its state has changed meanwhile".into()));
            }
            let (row, remedy) = verdict(target, entry.map(|entry| entry.record), checked);
            let difference = match (row.verdict, remedy) {
                (Verdict::Same | Verdict::Empty, _) => Some(None),
                (_, remedy) => remedy.map(|remedy| Some(Failure { reason: row.summary(), remedy })),
            };
            changes
                .extend(entry.zip(difference).and_then(|(it, found)| note_difference(it, found)));
            rows.push(row);
        }
        // Settling also acts on the news.
        if let Err(error) = self.carry_out(changes).await {
            tracing::error!("cannot store what a verification has found: {error}");
        }
        rows
    }
}

/// The change that puts `difference` on record, or takes the one that is there off.
pub(super) fn note_difference(entry: Entry<'_>, difference: Option<Failure>) -> Option<Change> {
    if let Some(found) = &difference {
        tracing::error!("mirror {}, {}: {}", entry.key.mirror, entry.partition(), found.reason);
    }
    let record = PartitionRecord { difference, ..entry.record.clone() };
    (record != *entry.record).then(|| Change::Partition(entry.key.clone(), Some(record)))
}

impl PartitionVerdict {
    fn summary(&self) -> String {
        let place = self.offset.map(|offset| format!(" at offset {offset}")).unwrap_or_default();
        let [message, advice] = [&self.message, &self.advice].map(|it| it.as_deref().unwrap_or(""));
        format!("`verify` has found a difference{place}: {message}; {advice}")
    }
}

/// The row of a partition, and what `recover` can do if the state has to remember the finding.
fn verdict(
    target: &Target,
    record: Option<&PartitionRecord>,
    checked: Checked,
) -> (PartitionVerdict, Option<Remedy>) {
    let broker = checked.replicas.last().map(|id| format!("on broker {id}, ")).unwrap_or_default();
    let is_own = target.last_mirrored_offset.is_some();
    let (verdict, offset, message, advice, remedy) = match checked.finding.clone() {
        None if checked.compared.is_some() => (Verdict::Same, None, None, None, None),
        None => (Verdict::Empty, None, None, None, None),
        Some(Finding::Unknown(why)) => (Verdict::Unverified, None, Some(why), None, None),
        Some(Finding::Damaged { offset, what }) => {
            let (advice, remedy) = match target.home {
                Home::Replicas => (Some(REBUILD), Some(Remedy::Retry)),
                Home::Local(_) => (Some(REPAIR), None),
                Home::Nowhere(_) => ((!is_own).then_some(super::recover::SET_ASIDE), None),
            };
            (Verdict::Damaged, offset, Some(broker + &what), advice, remedy)
        }
        Some(Finding::Differs { offset, what }) => {
            let (advice, remedy) = match (is_own, target.is_compacted) {
                (true, _) => ("`kmirror dump-log` shows what each side has", Remedy::Retry),
                (_, true) => (COPY_AFRESH, Remedy::CopyAfresh),
                (_, false) => (COPY_REST, Remedy::CutAt(offset)),
            };
            (Verdict::Different, Some(offset), Some(broker + &what), Some(advice), Some(remedy))
        }
    };
    let row = PartitionVerdict {
        topic: target.partition.topic.to_string(),
        partition: Some(target.partition.partition),
        state: record.map(|record| record.state).unwrap_or_default(),
        compared_from: checked.compared.as_ref().map(|offsets| offsets.start),
        compared_until: checked.compared.as_ref().map(|offsets| offsets.end),
        source_offset: checked.source.as_ref().map(|offsets| offsets.end),
        advice: advice.map(Into::into),
        notes: notes(record, &checked),
        compacted_differently: checked.has_lone_records,
        replicas: checked.replicas,
        verdict,
        offset,
        message,
    };
    (row, remedy)
}

pub(super) const COPY_AFRESH: &str =
    "if the source is right, `kmirror recover --truncate` saves the copy and makes a new one";
const COPY_REST: &str = "if the source is right, `kmirror recover --truncate` saves the copy from there on and fetches that again";

/// Says what has not been compared.
fn notes(record: Option<&PartitionRecord>, checked: &Checked) -> Vec<String> {
    let lost = record.into_iter().flat_map(|record| &record.lost);
    let lost = lost.map(|lost| (lost.from..lost.to, "were deleted before they were copied"));
    let mut ranges = Vec::from_iter(lost);
    if let Some((source, held)) = checked.source.as_ref().zip(checked.held.as_ref()) {
        let from = checked.compared.as_ref().map_or(held.start, |compared| compared.start);
        ranges.push((source.start..held.start, "are only on the source; the copy starts later"));
        ranges.push((held.start..from, "were not compared, since one side had deleted them"));
    }
    let ranges = ranges.into_iter().filter(|(offsets, _)| !offsets.is_empty());
    let overtaken = (checked.overtaken > 0)
        .then(|| format!("{} offsets were deleted before their turn came", checked.overtaken));
    let lines =
        ranges.map(|(it, what)| format!("the offsets {} to {} {what}", it.start, it.end - 1));
    lines.chain(overtaken).collect()
}
