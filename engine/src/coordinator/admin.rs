//! Takes each request to its handler, and handles the admin calls that need little besides the state.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kmirror_io::mailbox::Reply;

use super::cutover::find_ending;
use super::cuts::Measured;
use super::verify::Runs;
use super::{Coordinator, Shared, add, node_report, nodes, promote, recover, source};
use crate::destination::{CONFLICT, Destination};
use crate::id::TopicPartition;
use crate::protocol::admin::{
    AddTopicsToMirror, AdminCall, AlterMirror, CreateMirror, Cut, DeleteMirror, DescribeMirrors,
    DescribeNode, FollowVerification, Forward, LastMirroredOffsets, ListMirrors, Outcome,
    PartitionOutcome, PauseMirror, RecoverMirror, Refusal, RemoveTopicsFromMirror, ReportShare,
    SummarizeMirrors, TakeSnapshot, VerifyMirror, to_json,
};
use crate::server::Request;
use crate::state::commands::{refuse, some_of};
use crate::state::{Change, Entry, Handover, PartitionState, State};
use crate::sync::topics::mismatch;

/// How long `create` tries to look at the source. A mirror can be created while its source is down.
const CREATE_CONTACT_TIMEOUT: Duration = Duration::from_secs(5);
const ARRIVAL_POLL: Duration = Duration::from_millis(10);
const CONFLICTS_MAX: usize = 20;

pub(super) async fn handle<D: Destination>(
    shared: Shared<D>,
    destination: D,
    runs: Runs,
    request: Request,
) {
    match request {
        Request::Admin { key, body, mut reply } => {
            let answer = match key {
                ReportShare::KEY => {
                    serve(&body, async |_: ReportShare| Ok(shared.lock().await.share().await)).await
                }
                DescribeNode::KEY => {
                    serve(&body, async |_: DescribeNode| Ok(node_report::report(&shared).await))
                        .await
                }
                Forward::KEY => {
                    let take = async |call: Forward| {
                        let answer = take_call(
                            &shared,
                            &destination,
                            &runs,
                            call.key,
                            call.body.as_bytes(),
                            &mut reply,
                        )
                        .await;
                        Ok(String::from_utf8_lossy(&answer).into())
                    };
                    serve(&body, take).await
                }
                _ => {
                    let forwarded = tokio::select! {
                        answer = nodes::forward(&destination, key, &body) => answer,
                        () = reply.abandoned() => return,
                    };
                    match forwarded {
                        Some(answer) => answer,
                        None => {
                            take_call(&shared, &destination, &runs, key, &body, &mut reply).await
                        }
                    }
                }
            };
            reply.send(answer);
        }
        Request::Topics(changes, reply) => {
            reply.send(shared.lock().await.change_topics(changes).await)
        }
        Request::Acls(changes, reply) => {
            reply.send(shared.lock().await.destination.change_acls(changes).await)
        }
        Request::ProducerId(reply) => {
            reply.send(shared.lock().await.destination.next_producer_id().await)
        }
    }
}

/// Handles a call on the latest state, and again if another node gets in between.
async fn take_call<D: Destination>(
    shared: &Shared<D>,
    destination: &D,
    runs: &Runs,
    key: i16,
    body: &[u8],
    reply: &mut Reply<Bytes>,
) -> Bytes {
    if key == FollowVerification::KEY {
        return serve(body, async |call: FollowVerification| runs.follow(shared, call).await).await;
    }
    let conflict = to_json(&Err::<(), _>(Refusal(CONFLICT.into())));
    for _ in 0..CONFLICTS_MAX {
        if !destination.other_nodes().is_empty() {
            destination.refresh().await;
        }
        let mut coordinator = shared.lock().await;
        if coordinator.take_news() {
            coordinator.settle().await;
        }
        drop(coordinator);
        let answer = call(shared, runs, key, body, reply.abandoned()).await;
        if answer != conflict {
            return answer;
        }
    }
    conflict
}

/// Waits for the partitions of `outcome` that are on their way, for as long as some arrive.
async fn arrive<D: Destination>(
    shared: &Shared<D>,
    outcome: Result<Outcome, Refusal>,
) -> Result<Outcome, Refusal> {
    let (mut outcome, mut progress) = (outcome?, (usize::MAX, Instant::now()));
    loop {
        let is_pending = |row: &&mut PartitionOutcome| {
            matches!(row.state, PartitionState::Preparing | PartitionState::Stopping)
        };
        let pending: Vec<_> = outcome.partitions.iter_mut().filter(is_pending).collect();
        if pending.len() < progress.0 {
            progress = (pending.len(), Instant::now());
        }
        if outcome.dry_run || pending.is_empty() || progress.1.elapsed() >= D::PATIENCE {
            return Ok(outcome);
        }
        tokio::time::sleep(ARRIVAL_POLL * (1 + pending.len() as u32 / 500)).await;
        let coordinator = shared.lock().await;
        for row in pending {
            let partition =
                TopicPartition { topic: row.topic.as_str().into(), partition: row.partition };
            let Some(entry) = coordinator.state.entry(&partition) else { continue };
            let cut = row.cut.take();
            *row = row_of(entry, cut, coordinator.obstacle_of(&partition));
            row.error_message =
                row.error_message.take().or(entry.record.failure.as_ref().map(ToString::to_string));
        }
    }
}

async fn call<D: Destination>(
    shared: &Shared<D>,
    runs: &Runs,
    key: i16,
    body: &[u8],
    abandoned: impl Future<Output = ()>,
) -> Bytes {
    match key {
        DescribeMirrors::KEY => {
            serve(body, async |call: DescribeMirrors| shared.lock().await.describe(call).await)
                .await
        }
        SummarizeMirrors::KEY => {
            serve(body, async |_: SummarizeMirrors| Ok(shared.lock().await.summarize().await)).await
        }
        ListMirrors::KEY => {
            serve(body, async |_: ListMirrors| Ok(shared.lock().await.list())).await
        }
        LastMirroredOffsets::KEY => {
            serve(body, async |call: LastMirroredOffsets| Ok(shared.lock().await.lineages(call)))
                .await
        }
        CreateMirror::KEY => {
            serve(body, async |call: CreateMirror| create(shared, call).await).await
        }
        AlterMirror::KEY => {
            serve(body, async |call: AlterMirror| shared.lock().await.alter(call).await).await
        }
        DeleteMirror::KEY => {
            serve(body, async |call: DeleteMirror| shared.lock().await.delete(call).await).await
        }
        AddTopicsToMirror::KEY => {
            serve(body, async |call: AddTopicsToMirror| {
                arrive(shared, add::add(shared, call, abandoned).await).await
            })
            .await
        }
        PauseMirror::KEY => {
            serve(body, async |call: PauseMirror| shared.lock().await.pause(call).await).await
        }
        RecoverMirror::KEY => {
            serve(body, async |call: RecoverMirror| {
                arrive(shared, recover::recover(shared, call, abandoned).await).await
            })
            .await
        }
        TakeSnapshot::KEY => {
            serve(body, async |call: TakeSnapshot| shared.lock().await.snapshot(call).await).await
        }
        VerifyMirror::KEY => {
            serve(body, async |call: VerifyMirror| runs.start(shared, call).await).await
        }
        RemoveTopicsFromMirror::KEY => {
            let remove = async |call: RemoveTopicsFromMirror| {
                let outcome = match call.promote {
                    Some(terms) => promote::promote(shared, &call, terms, abandoned).await,
                    None => shared.lock().await.fail_over(&call).await,
                };
                arrive(shared, outcome).await
            };
            serve(body, remove).await
        }
        _ => {
            to_json(&Err::<(), _>(Refusal(format!("this node does not know the admin call {key}"))))
        }
    }
}

async fn serve<C: AdminCall>(
    body: &[u8],
    handle: impl AsyncFnOnce(C) -> Result<C::Response, Refusal>,
) -> Bytes {
    to_json(&match serde_json::from_slice(body) {
        Ok(call) => handle(call).await,
        Err(error) => Err(Refusal(format!("the request is malformed: {error}"))),
    })
}

async fn create<D: Destination>(
    shared: &Shared<D>,
    call: CreateMirror,
) -> Result<Outcome, Refusal> {
    let mut surveyor = {
        let coordinator = shared.lock().await;
        coordinator.admit(&call.config, &call.config).await?;
        coordinator
            .surveyor(&call.mirror, &coordinator.state.plan_create(&call.mirror, &call.config)?.1)
    };
    let survey =
        tokio::time::timeout(CREATE_CONTACT_TIMEOUT, surveyor.survey(&[], |_| false)).await;
    let survey = survey
        .map_err(|_| "the source does not answer".into())
        .and_then(|survey| survey.map_err(source::unreachable));

    let mut coordinator = shared.lock().await;
    let (mut mirror, config) = coordinator.state.plan_create(&call.mirror, &call.config)?;
    let mut notes = config.warnings;
    match survey {
        Ok(survey) => {
            match mismatch(&coordinator.destination.catalog(), &mirror, &survey.view.cluster_id) {
                Some(reason) => return Err(Refusal(reason)),
                None => mirror.source_cluster_id = Some(survey.view.cluster_id.clone()),
            }
        }
        Err(error) => notes.push(error),
    }
    let change = Change::Mirror(call.mirror.into(), Some(mirror));
    Ok(Outcome { notes, ..coordinator.conclude(vec![change], &[], &[], call.dry_run).await? })
}

impl<D: Destination> Coordinator<D> {
    async fn alter(&mut self, call: AlterMirror) -> Result<Outcome, Refusal> {
        let changes = self.state.plan_alter(&call)?;
        if let [Change::Mirror(_, Some(altered))] = &changes[..] {
            self.admit(&call.set, &altered.config).await?;
        }
        self.conclude(changes, &[], &[], call.dry_run).await
    }

    async fn delete(&mut self, call: DeleteMirror) -> Result<Outcome, Refusal> {
        let changes = self.state.plan_delete(&call.mirror)?;
        let mut entries =
            self.state.topics_of(&call.mirror).flat_map(|(topic, _)| self.state.entries_of(topic));
        if let Some((partition, delay)) = entries.find_map(|entry| {
            Some((entry.partition(), self.destination.delay(&entry.partition())?))
        }) {
            refuse!("{partition} takes no writes yet: {delay}");
        }
        drop(entries);
        self.conclude(changes, &[], &[], call.dry_run).await
    }

    async fn pause(&mut self, call: PauseMirror) -> Result<Outcome, Refusal> {
        let topics = self.state.select(&call.mirror, call.topics.as_ref())?;
        let changes =
            self.state.plan_pause(&call.mirror, &topics, call.topics.is_none(), call.paused)?;
        self.conclude(changes, &topics, &[], call.dry_run).await
    }

    pub(super) async fn fail_over(
        &mut self,
        call: &RemoveTopicsFromMirror,
    ) -> Result<Outcome, Refusal> {
        let topics = self.state.select(&call.mirror, call.topics.as_ref())?;
        let damage = self.known_damage(&topics);
        if let Some(first) = damage.first().filter(|_| call.promote.is_some()) {
            refuse!(
                "nothing has changed, since records would be lost; `failover` goes on regardless. {first}"
            );
        }
        let (name, before) = self.state.mirror(&call.mirror)?;
        let mut mirror = before.clone();
        let mut changes = self.state.plan_stop(&mut mirror, &topics);
        if call.topics.is_none() {
            (mirror.subscriptions, mirror.paused) = (Vec::new(), false);
        }
        changes.extend((mirror != *before).then(|| Change::Mirror(Arc::clone(name), Some(mirror))));
        let skipped = self.sources.get(name).into_iter().flat_map(|watched| &watched.skipped);
        let skipped = skipped
            .filter(|(topic, _)| call.topics.as_ref().is_none_or(|pattern| pattern.matches(topic)));
        let mut notes: Vec<_> = skipped
            .map(|(topic, reason)| format!("the topic {topic} was not mirrored: {reason}"))
            .collect();

        if !call.dry_run {
            tracing::info!("mirror {name}: failing over {}", some_of(&topics));
            self.failovers += 1;
            self.destination.prepare_failover().await;
            if call.latest_offsets {
                self.release_latest_offsets(&call.mirror, &topics);
            }
            self.sync_offsets().await;
        }
        notes.extend(damage);
        notes.extend(self.offsets_note(call));
        let unwritten = self
            .sources
            .get(call.mirror.as_str())
            .and_then(|watched| watched.groups.write_error.as_ref());
        notes.extend(
            unwritten.map(|error| format!("the last group offsets could not be written: {error}")),
        );
        notes
            .extend(self.sources.get(call.mirror.as_str()).and_then(|watched| watched.acls.note()));
        let mut outcome =
            Outcome { notes, ..self.conclude(changes, &topics, &[], call.dry_run).await? };
        if call.dry_run {
            self.foresee_handovers(&mut outcome.partitions).await;
        }
        Ok(outcome)
    }

    /// Says how old the groups' offsets are, since consumers will read what came after them again.
    fn offsets_note(&self, call: &RemoveTopicsFromMirror) -> Option<String> {
        let sync = self
            .sources
            .get(call.mirror.as_str())
            .filter(|_| call.promote.is_none() && !call.latest_offsets)?
            .sync_status();
        let age = sync
            .offset_sync_age_ms
            .map_or("of unknown age".into(), |ms| format!("up to {:.1} s old", ms as f64 / 1000.0));
        let reason = sync.offsets_held_back_by.map(|partition| {
            format!(
                "; newer ones were held back, since {partition} lacks what may have come of them"
            )
        });
        Some(format!("group offsets are {age}{}", reason.unwrap_or_default()))
    }

    /// Fills in what a failover would decide now.
    async fn foresee_handovers(&mut self, rows: &mut [PartitionOutcome]) {
        self.placement.refresh_statuses().await;
        let catalog = self.destination.catalog();
        for row in rows {
            let partition =
                TopicPartition { topic: row.topic.as_str().into(), partition: row.partition };
            let Some(entry) =
                self.state.entry(&partition).filter(|entry| entry.record.handover.is_none())
            else {
                continue;
            };
            if catalog.is_elsewhere(&partition) {
                let known = self.others.description(&partition).unwrap_or_default();
                (row.last_mirrored_offset, row.known_lag) = (known.destination_offset, known.lag);
                continue;
            }
            let (log, record) = (catalog.log(&partition).cloned(), entry.record.clone());
            match self
                .pool
                .run(move || find_ending(&*log?, &record).map_err(|error| error.to_string()))
                .await
            {
                Ok(ending) => row.show(self.handover(entry, &ending, Instant::now())),
                Err(error) => {
                    (row.state, row.error_message) = (PartitionState::Stopping, Some(error))
                }
            }
        }
    }

    /// Why a partition is still on its way, if it is.
    pub(super) fn obstacle_of(&self, partition: &TopicPartition) -> Option<String> {
        let known =
            self.stuck.get(partition).cloned().or_else(|| self.destination.delay(partition));
        let is_moving = matches!(
            self.state.entry(partition)?.record.state,
            PartitionState::Preparing | PartitionState::Stopping
        );
        known.or_else(|| {
            is_moving.then(|| {
                self.unsettled.clone().unwrap_or("the node that leads it is at work".into())
            })
        })
    }

    /// Carries out a command's `changes`, unless it is a dry run, and reports on `topics`.
    pub(super) async fn conclude(
        &mut self,
        changes: Vec<Change>,
        topics: &[Arc<str>],
        cuts: &[Measured],
        dry_run: bool,
    ) -> Result<Outcome, Refusal> {
        let partitions = if dry_run {
            let mut foreseen = self.state.clone();
            changes.into_iter().for_each(|change| foreseen.apply(change));
            report(&foreseen, topics, cuts, |_| None)
        } else {
            self.carry_out(changes).await?;
            report(&self.state, topics, cuts, |partition| self.obstacle_of(partition))
        };
        Ok(Outcome { dry_run, partitions, notes: Vec::new() })
    }
}

/// `obstacle` says why a partition is still on its way. Without one, it counts as arrived.
fn report(
    state: &State,
    topics: &[Arc<str>],
    cuts: &[Measured],
    obstacle: impl Fn(&TopicPartition) -> Option<String>,
) -> Vec<PartitionOutcome> {
    let cuts: HashMap<_, _> =
        cuts.iter().map(|measured| (&measured.partition, &measured.cut)).collect();
    let entries = topics.iter().flat_map(|topic| state.entries_of(topic));
    let rows = entries.map(|entry| {
        let partition = entry.partition();
        row_of(entry, cuts.get(&partition).copied().cloned().flatten(), obstacle(&partition))
    });
    rows.collect()
}

pub(super) fn row_of(
    entry: Entry<'_>,
    cut: Option<Cut>,
    obstacle: Option<String>,
) -> PartitionOutcome {
    let (state, error_message) = match (entry.record.state, obstacle) {
        (PartitionState::Preparing, None) => (PartitionState::Mirroring, None),
        (PartitionState::Stopping | PartitionState::Stopped, None) => {
            (PartitionState::Stopped, None)
        }
        (PartitionState::Preparing, error) => (PartitionState::Preparing, error),
        (PartitionState::Stopping | PartitionState::Stopped, error) => {
            (PartitionState::Stopping, error)
        }
        (state, _) => (state, None),
    };
    let mut row = PartitionOutcome {
        topic: entry.name.to_string(),
        partition: entry.key.partition,
        state,
        error_message,
        cut,
        ..Default::default()
    };
    entry.record.handover.clone().into_iter().for_each(|handover| row.show(handover));
    row
}

impl PartitionOutcome {
    fn show(&mut self, handover: Handover) {
        Handover {
            last_mirrored_offset: self.last_mirrored_offset,
            known_lag: self.known_lag,
            last_contact_age_ms: self.last_contact_age_ms,
            aborted_transactions: self.aborted_transactions,
            cut: self.cut,
        } = handover;
    }
}
