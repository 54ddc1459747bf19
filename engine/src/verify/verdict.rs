//! Verifies one partition: its copy on this node, or on each stock broker that is in sync.

use std::ops::Range;
use std::sync::Arc;

use super::compare::{Comparison, Coverage};
use super::local::Local;
use super::pair::Rules;
use super::remote::{Replica, Retried};
use super::run::{Job, Run};
use super::{Finding, Home, Plan, Side};
use crate::log::{Log, Thoroughness};

/// What has come of one partition.
#[derive(Debug, Default)]
pub struct Checked {
    pub finding: Option<Finding>,
    /// What the copy had of the source's, when its turn came.
    pub held: Option<Range<i64>>,
    pub compared: Option<Range<i64>>,
    /// How many offsets were deleted on one side while it was being read.
    pub overtaken: i64,
    pub source: Option<Range<i64>>,
    pub has_lone_records: bool,
    /// The stock brokers that have been read. A finding is about the last.
    pub replicas: Vec<i32>,
}

impl Checked {
    fn of(outcome: Result<(), Finding>, held: Range<i64>, coverage: Coverage) -> Self {
        let Coverage { compared, overtaken, source, has_lone_records } = coverage;
        // Where nothing has been compared, nothing may be there.
        let nothing = match &source {
            _ if compared.is_some() => None,
            _ if !held.is_empty() => Some("the source has none of the copy's offsets any more"),
            Some(source) if source.end > source.start.max(held.end) => {
                Some("the copy has none of the source's records yet")
            }
            _ => None,
        };
        let finding = outcome.err().or(nothing.map(|why| Finding::Unknown(why.into())));
        let (held, replicas) = (Some(held), Vec::new());
        Self { finding, held, compared, overtaken, source, has_lone_records, replicas }
    }

    fn failed(finding: Finding) -> Self {
        Self { finding: Some(finding), ..Self::default() }
    }
}

impl Run<Checked> {
    pub fn verify(plan: Plan) -> std::io::Result<Self> {
        Self::start(plan, verify)
    }
}

async fn verify(mut job: Job<'_>) -> Checked {
    match &job.target.home {
        Home::Nowhere(finding) => Checked::failed(finding.clone()),
        Home::Replicas => verify_replicas(&mut job).await.unwrap_or_else(Checked::failed),
        Home::Local(log) => {
            let mut checked = compare_local(&mut job, log).await;
            // Damage says more than a difference that comes of it, and an index is not compared at all.
            if let Some(damage) = log.damage().into_iter().next() {
                checked.finding = Some(damage.into());
                // If this fails, `describe` says so, and the next sync tries again.
                let _ = log.sync(Thoroughness::Routine);
            }
            checked
        }
    }
}

async fn compare(
    source: &mut impl Side,
    copy: &mut impl Side,
    rules: Rules,
    held: Range<i64>,
) -> Checked {
    let mut coverage = Coverage::default();
    let outcome = match held.is_empty() {
        true => source.read(held.end).await.map(|it| coverage.source = Some(it.start..it.end)),
        false => {
            Comparison { source, copy, rules, coverage: &mut coverage }.run(held.clone()).await
        }
    };
    Checked::of(outcome, held, coverage)
}

/// The part of a log with these offsets that has come from the source.
fn mirrored(job: &Job<'_>, offsets: Range<i64>) -> Range<i64> {
    let end = offsets.end.min(job.target.last_mirrored_offset.unwrap_or(i64::MAX));
    offsets.start.min(end)..end
}

pub(super) async fn compare_local(job: &mut Job<'_>, log: &Arc<Log>) -> Checked {
    let bounds = log.bounds();
    let held = mirrored(job, bounds.start..bounds.end);
    let mut copy = Local::new(log, job.source.meter.of_copy(&held, 0, 1));
    let mut checked = compare(&mut job.source, &mut copy, job.rules, held.clone()).await;
    // With the source out of reach, the answer should not wait for the whole disk.
    if checked.source.is_some() {
        let compared = checked.compared.clone().unwrap_or(held.end..held.end);
        for unread in [held.start..compared.start, compared.end..bounds.end] {
            let scrubbed = copy.scrub(unread.start, unread.end).await;
            checked.finding = checked.finding.or(scrubbed.err());
        }
    }
    checked
}

/// The source may be far away, so only the first replica is sure to be compared with it. Each other is
/// compared with that one, and with the source only if the two do not plainly agree.
async fn verify_replicas(job: &mut Job<'_>) -> Result<Checked, Finding> {
    let cluster = job.plan.cluster.as_ref().zip(job.brokers);
    let (cluster, brokers) = cluster.expect("only a joined node has replicas");
    let (place, meter) = ((job.target.topic_id, job.target.partition.partition), job.source.meter);
    let image = Arc::clone(&cluster.image.borrow());
    let ids = image.at(place).map(|(_, partition)| image.stock(&partition.isr)).unwrap_or_default();
    let none = || Finding::Unknown("no stock replica of the partition is in sync".into());
    let first_id = *ids.first().ok_or_else(none)?;
    let replica = |id| Replica { cluster, brokers, id, place };

    // What all of them have is committed.
    let (mut starts, mut end) = (Vec::new(), i64::MAX);
    for &id in &ids {
        let shunned = &mut job.shunned_replicas[0];
        let bounds = Retried { remote: replica(id), shunned, meter }.bounds().await?;
        starts.push(bounds.start);
        end = end.min(bounds.end);
    }
    let mut all = Checked::default();
    for (turn, (&id, start)) in ids.iter().zip(starts).enumerate() {
        let held = mirrored(job, start..end);
        let [shunned, shunned_first] = &mut *job.shunned_replicas;
        let meter = meter.of_copy(&held, turn, ids.len());
        let mut copy = Retried { remote: replica(id), shunned, meter };
        let agrees = turn > 0 && all.held == Some(held.clone()) && {
            let mut first = Retried { remote: replica(first_id), shunned: shunned_first, meter };
            let rules = Rules { producer_ids: None, ..job.rules };
            let checked = compare(&mut first, &mut copy, rules, held.clone()).await;
            checked.finding.is_none()
                && checked.compared == all.compared
                && !checked.has_lone_records
        };
        if !agrees {
            let checked = compare(&mut job.source, &mut copy, job.rules, held).await;
            if turn == 0 || checked.finding.is_some() {
                all = Checked { replicas: all.replicas, ..checked };
            }
        }
        all.replicas.push(id);
        if all.finding.is_some() {
            break;
        }
    }
    Ok(all)
}
