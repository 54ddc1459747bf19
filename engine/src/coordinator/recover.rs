//! `recover`: starts failed partitions again, after the cut that their failure calls for, and repairs
//! damaged ones.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::admin::row_of;
use super::cuts::check_allowed;
use super::describe::{damage_of, is_copy, is_unopened};
use super::verify::{COPY_AFRESH, no_threads, note_difference};
use super::{Coordinator, Shared};
use crate::client::ClusterView;
use crate::destination::Destination;
use crate::id::TopicPartition;
use crate::protocol::admin::{Outcome, PartitionOutcome, RecoverMirror, Refusal};
use crate::state::commands::{refuse, some_of};
use crate::state::{
    Change, CutOrder, Entry, Event, MirrorRecord, PartitionRecord, PartitionState, Remedy,
    TopicRecord,
};
use crate::sync::topics::mismatch;
use crate::verify::{Home, Repair, Run, Target, Unrepaired};

pub(super) const SET_ASIDE: &str =
    "`kmirror recover --truncate` does that without a stop, and keeps the files under saved/";
const REPAIR_POLL: Duration = Duration::from_secs(1);

/// The lock is free while the source is read.
pub(super) async fn recover<D: Destination>(
    shared: &Shared<D>,
    call: RecoverMirror,
    abandoned: impl Future<Output = ()>,
) -> Result<Outcome, Refusal> {
    let mut coordinator = shared.lock().await;
    let mut outcome = coordinator.restart(&call).await?;
    let targets = coordinator.damaged_targets(&call)?;
    let mut reasons = HashMap::new();
    if call.dry_run {
        let names = targets.iter().map(|it| format!("{} would be repaired", it.partition));
        outcome.notes.extend(names);
    } else if !targets.is_empty() {
        let run = Run::repair(coordinator.plan_run(&call.mirror, targets.clone(), None)?);
        drop(coordinator);
        let repairs = tokio::select! {
            repairs = finish(run.map_err(no_threads)?) => repairs?,
            () = abandoned => refuse!("the caller has gone"),
        };
        coordinator = shared.lock().await;
        reasons = coordinator.note_repairs(&call, &targets, repairs, &mut outcome).await?;
    }
    coordinator.report_damage(&call, &targets, reasons, &mut outcome)?;
    if outcome.partitions.is_empty() {
        outcome.notes.push("no partition has failed, or is known to be damaged".into());
    }
    Ok(outcome)
}

async fn finish(run: Run<Repair>) -> Result<Vec<Repair>, Refusal> {
    while !run.is_abandoned() {
        if let Some(repairs) = run.wait(REPAIR_POLL).await {
            return Ok(repairs);
        }
    }
    refuse!("the node has stood still for too long, which has called the repair off; try again")
}

/// Puts `row` in the place of its partition's.
fn put_row(outcome: &mut Outcome, row: PartitionOutcome) {
    let place = |it: &PartitionOutcome| (it.topic.clone(), it.partition);
    match outcome.partitions.binary_search_by_key(&place(&row), place) {
        Ok(at) => {
            let known = &mut outcome.partitions[at];
            *known = PartitionOutcome { cut: row.cut.or(known.cut.take()), ..row };
        }
        Err(at) => outcome.partitions.insert(at, row),
    }
}

/// The record of a partition as a failed one, if it is to start again. One that differs from its source
/// does only if it may be cut.
fn as_failed(entry: Entry<'_>, truncate: bool) -> Option<PartitionRecord> {
    let record = entry.record;
    let can_cut = |remedy| truncate && remedy != Remedy::Retry;
    let Some(difference) = record.difference.clone().filter(|it| can_cut(it.remedy)) else {
        return (record.state == PartitionState::Failed).then(|| record.clone());
    };
    let failed = match &record.failure {
        // Its own cut comes first. The difference stays on record for the next time.
        Some(failure) if failure.remedy != Remedy::Retry => return Some(record.clone()),
        Some(_) => PartitionRecord { failure: Some(difference), ..record.clone() },
        None => record.after(Event::Fail(difference))?,
    };
    Some(PartitionRecord { difference: None, ..failed })
}

impl<D: Destination> Coordinator<D> {
    fn damaged_targets(&self, call: &RecoverMirror) -> Result<Vec<Target>, Refusal> {
        let (topics, catalog) =
            (self.state.select(&call.mirror, call.topics.as_ref())?, self.destination.catalog());
        let entries = topics.iter().flat_map(|topic| self.state.entries_of(topic));
        let targets = entries.map(|entry| self.target(&catalog, entry));
        let is_damaged =
            |it: &Target| matches!(&it.home, Home::Local(log) if !log.damage().is_empty());
        Ok(targets.filter(is_damaged).collect())
    }

    /// Returns why each partition that is still damaged is so.
    async fn note_repairs(
        &mut self,
        call: &RecoverMirror,
        targets: &[Target],
        repairs: Vec<Repair>,
        outcome: &mut Outcome,
    ) -> Result<HashMap<TopicPartition, String>, Refusal> {
        let (mut reasons, mut misfits) = (HashMap::new(), Vec::new());
        for (target, Repair { segments, fetched, left }) in targets.iter().zip(repairs) {
            let ranges = fetched.iter().map(|it| format!("{} to {}", it.start, it.end - 1));
            let work = match some_of(ranges) {
                none if none.is_empty() => "nothing had to be fetched".into(),
                ranges => format!("the offsets {ranges} were fetched again"),
            };
            let name = &target.partition;
            let note = format!("{name}: {segments} of its segments written anew; {work}");
            outcome.notes.extend((segments > 0).then_some(note));
            let reason = match left {
                None => continue,
                Some(Unrepaired::Misfit(why)) if target.last_mirrored_offset.is_none() => {
                    let reason = format!("it cannot be repaired in place: {why}; {COPY_AFRESH}");
                    let found = Some(Remedy::CopyAfresh.because(&reason));
                    misfits
                        .extend(self.state.entry(name).and_then(|it| note_difference(it, found)));
                    reason
                }
                Some(Unrepaired::Misfit(why) | Unrepaired::Other(why)) => {
                    format!("it stays damaged, and nothing has been removed: {why}")
                }
            };
            reasons.insert(name.clone(), reason);
        }
        let has_misfits = !misfits.is_empty();
        self.commit(misfits).await?;
        self.publish_states();
        if has_misfits && call.truncate {
            self.restart(call).await?.partitions.into_iter().for_each(|row| put_row(outcome, row));
        }
        Ok(reasons)
    }

    /// Adds a row for each partition that has been repaired, and an error to each that is still wrong.
    fn report_damage(
        &self,
        call: &RecoverMirror,
        repaired: &[Target],
        mut reasons: HashMap<TopicPartition, String>,
        outcome: &mut Outcome,
    ) -> Result<(), Refusal> {
        let (topics, catalog) =
            (self.state.select(&call.mirror, call.topics.as_ref())?, self.destination.catalog());
        let repaired: HashSet<_> = repaired.iter().map(|target| &target.partition).collect();
        for entry in topics.iter().flat_map(|topic| self.state.entries_of(topic)) {
            let partition = entry.partition();
            let is_repaired = repaired.contains(&partition);
            let is_unopened = is_unopened(&catalog, &partition);
            let error = match catalog.log(&partition) {
                Err(error) if is_unopened && is_copy(entry) => {
                    Some(format!("{error}; {SET_ASIDE}"))
                }
                Err(error) if is_unopened => Some(error),
                _ => damage_of(entry, &catalog)
                    .map(|known| reasons.remove(&partition).unwrap_or(known)),
            };
            let is_foreseen = is_repaired
                || (call.truncate
                    && ((is_unopened && is_copy(entry)) || as_failed(entry, true).is_some()));
            if is_repaired || error.is_some() {
                let error_message = error.filter(|_| !(call.dry_run && is_foreseen));
                put_row(outcome, PartitionOutcome { error_message, ..row_of(entry, None, None) });
            }
        }
        Ok(())
    }

    /// Opens the logs that could not be opened, in case their files have been restored. With `truncate`,
    /// it moves the files of the others away. Returns notes.
    async fn reopen(
        &mut self,
        topics: &[Arc<str>],
        truncate: bool,
    ) -> Result<Vec<String>, Refusal> {
        let unopened = |this: &Self| {
            let catalog = this.destination.catalog();
            let entries = topics.iter().flat_map(|topic| this.state.entries_of(topic));
            Vec::from_iter(entries.map(|it| it.partition()).filter(|it| is_unopened(&catalog, it)))
        };
        let before = unopened(self);
        if before.is_empty() {
            return Ok(Vec::new());
        }
        self.destination.reopen(before.clone(), false).await?;
        let (mut left, mut changes) = (unopened(self), Vec::new());
        let catalog = self.destination.catalog();
        let opened = before.iter().filter(|partition| !is_unopened(&catalog, partition));
        let mut notes =
            Vec::from_iter(opened.map(|it| format!("{it}: its log could be opened now")));
        left.retain(|partition| truncate && self.state.entry(partition).is_some_and(is_copy));
        for entry in left.iter().filter_map(|partition| self.state.entry(partition)) {
            changes
                .extend(entry.after(Event::Fail(Remedy::Retry.because("its files are damaged"))));
            changes.extend(self.state.lower_lmos(entry.key.topic_id, entry.key.partition, None));
        }
        self.commit(changes).await?;
        let saved = self.destination.reopen(left.clone(), true).await?;
        let moved = left.iter().zip(saved);
        notes.extend(
            moved.map(|(name, path)| format!("{name}: its files are in {}", path.display())),
        );
        Ok(notes)
    }

    async fn restart(&mut self, call: &RecoverMirror) -> Result<Outcome, Refusal> {
        let mut topics = self.state.select(&call.mirror, call.topics.as_ref())?;
        let notes =
            if call.dry_run { Vec::new() } else { self.reopen(&topics, call.truncate).await? };
        let failed_of = |topic: &Arc<str>| {
            (self.state.entries_of(topic))
                .filter_map(|entry| Some((entry, as_failed(entry, call.truncate)?)))
        };
        topics.retain(|topic| failed_of(topic).next().is_some());
        let seen = self.sources.get(call.mirror.as_str()).and_then(|watched| watched.seen.clone());
        let (mut changes, replaced) = match &seen {
            Some(view) if !topics.is_empty() => self.adopt_source(&call.mirror, &topics, view)?,
            _ => Default::default(),
        };

        let failed: Vec<_> = topics.iter().flat_map(failed_of).collect();
        let orders = failed.iter().filter_map(|(entry, record)| {
            let order = match record.failure.as_ref()?.remedy {
                _ if replaced.binary_search(entry.name).is_ok() => CutOrder::EVERYTHING,
                Remedy::CopyAfresh => CutOrder::EVERYTHING,
                Remedy::CutAt(offset) => CutOrder::at(Some(offset)),
                Remedy::Retry | Remedy::CheckSource => return None,
            };
            Some((entry.partition(), order))
        });
        let cuts = self.measure(orders.collect()).await?;
        check_allowed(&cuts, call.truncate, &[])?;
        let orders: HashMap<_, _> =
            cuts.iter().map(|measured| (&measured.partition, measured.order)).collect();
        changes.extend(self.before_cuts(&cuts));
        changes.extend(failed.iter().filter_map(|(entry, record)| {
            let record = record.after(Event::Recover(orders.get(&entry.partition()).copied()))?;
            Some(Change::Partition(entry.key.clone(), Some(record)))
        }));

        if !call.dry_run && !replaced.is_empty() {
            // What the shards know of the source is about the one that is gone.
            self.sources.remove(call.mirror.as_str());
        }
        Ok(Outcome { notes, ..self.conclude(changes, &topics, &cuts, call.dry_run).await? })
    }

    /// Takes what is now at the source's address for the source. Returns those of the sorted `topics`
    /// that it replaces.
    fn adopt_source(
        &self,
        mirror: &str,
        topics: &[Arc<str>],
        view: &ClusterView,
    ) -> Result<(Vec<Change>, Vec<Arc<str>>), Refusal> {
        let (name, record) = self.state.mirror(mirror)?;
        let other_cluster = record.source_cluster_id.as_ref() != Some(&view.cluster_id);
        let (mut changes, mut replaced) = (Vec::new(), Vec::new());
        if other_cluster {
            let pinned = MirrorRecord {
                source_cluster_id: self.config_of(mirror)?.source_cluster_id,
                ..record.clone()
            };
            if let Some(reason) = mismatch(&self.destination.catalog(), &pinned, &view.cluster_id) {
                return Err(Refusal(reason));
            }
            if self
                .state
                .active_topics_of(mirror)
                .any(|(topic, _)| topics.binary_search(topic).is_err())
            {
                refuse!(
                    "the source is another cluster now, so all topics of the mirror must be recovered together"
                );
            }
            changes.push(Change::Mirror(
                Arc::clone(name),
                Some(MirrorRecord {
                    source_cluster_id: Some(view.cluster_id.clone()),
                    ..record.clone()
                }),
            ));
        }
        for topic in topics {
            let (known, source) = (
                &self.state.topics[topic],
                view.topics.get(topic).filter(|source| source.exists()),
            );
            let other_topic = source
                .and_then(|source| source.id.zip(known.source_topic_id))
                .is_some_and(|(is, was)| is != was);
            if !other_cluster && !other_topic {
                continue;
            }
            let Some(source) =
                source.filter(|source| source.leaders.len() >= known.partitions as usize)
            else {
                refuse!(
                    "the source has no topic {topic} of at least {} partitions; fail it over instead",
                    known.partitions
                );
            };
            changes.push(Change::Topic(
                Arc::clone(topic),
                Some(TopicRecord { source_topic_id: source.id, ..known.clone() }),
            ));
            replaced.push(Arc::clone(topic));
        }
        Ok((changes, replaced))
    }
}
