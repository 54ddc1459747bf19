//! Repairs one partition's copy on this node, segment by segment, with batches from the source.

use std::ops::Range;
use std::sync::Arc;

use super::run::{Job, Run};
use super::verdict::compare_local;
use super::{Finding, Home, Plan, Side};
use crate::log::{Log, MendError, Mending, Need, Thoroughness};

/// What has come of one partition.
#[derive(Debug, Default)]
pub struct Repair {
    /// How many segments have been written anew.
    pub segments: usize,
    /// The offsets that have been fetched again.
    pub fetched: Vec<Range<i64>>,
    /// The first reason that some damage stays.
    pub left: Option<Unrepaired>,
}

#[derive(Debug)]
pub enum Unrepaired {
    /// Only a new copy helps.
    Misfit(String),
    Other(String),
}

impl From<MendError> for Unrepaired {
    fn from(error: MendError) -> Self {
        match error {
            MendError::Inexact(_) => Self::Misfit(error.to_string()),
            other => Self::Other(other.to_string()),
        }
    }
}

impl From<Finding> for Unrepaired {
    fn from(finding: Finding) -> Self {
        match finding {
            Finding::Differs { offset, what } => {
                Self::Misfit(format!("at offset {offset}, {what}"))
            }
            Finding::Damaged { what, .. } | Finding::Unknown(what) => Self::Other(what),
        }
    }
}

impl Run<Repair> {
    pub fn repair(plan: Plan) -> std::io::Result<Self> {
        Self::start(plan, repair)
    }
}

async fn repair(mut job: Job<'_>) -> Repair {
    let mut repair = Repair::default();
    let Home::Local(log) = &job.target.home else { return repair };
    for base in log.damaged_segments() {
        match repair_segment(&mut job, log, base).await {
            Ok(fetched) => {
                repair.segments += 1;
                repair.fetched.extend(fetched);
            }
            Err(why) => _ = repair.left.get_or_insert(why),
        }
    }
    // What is left now has been given batches that another cleaner has been at.
    if repair.left.is_none() && !log.damage().is_empty() {
        repair.left = compare_local(&mut job, log).await.finding.map(Unrepaired::from);
        if repair.left.is_none() {
            log.accept_repairs();
            repair.left = log.sync(Thoroughness::Routine).err().map(|it| MendError::Log(it).into());
        }
    }
    repair
}

async fn repair_segment(
    job: &mut Job<'_>,
    log: &Arc<Log>,
    base: i64,
) -> Result<Vec<Range<i64>>, Unrepaired> {
    let (pool, log, is_compacted) = (&job.plan.pool, Arc::clone(log), job.target.is_compacted);
    // Both ends wait for the log's writer, which a thread that runs async code may not.
    let mut mending = pool.run(move || log.mend(base, is_compacted)).await?;
    let mut fetched = Vec::new();
    loop {
        match mending.advance()? {
            Need::Time => tokio::task::yield_now().await,
            Need::Batches(offsets) => {
                refetch(job, &mut mending, offsets.clone()).await?;
                fetched.push(offsets);
            }
            Need::Finish => {
                return Ok(pool.run(move || mending.finish()).await.map(|()| fetched)?);
            }
        }
    }
}

async fn refetch(
    job: &mut Job<'_>,
    mending: &mut Mending,
    Range { start, end }: Range<i64>,
) -> Result<(), Unrepaired> {
    let lacks = |why: String| {
        let range = format!("the offsets {start} to {}", end - 1);
        Err(Unrepaired::Other(format!("{range} cannot be fetched again: {why}")))
    };
    if let Some(own) = job.target.last_mirrored_offset.filter(|&own| own < end) {
        return lacks(format!(
            "the records from offset {own} on were written here, after the failover"
        ));
    }
    let mut offset = start;
    while offset < end {
        let chunk = job.source.read(offset).await?;
        if chunk.batches.is_empty() {
            let (start, end) = (chunk.start, chunk.end);
            return lacks(format!(
                "the source no longer has them; its log starts at {start} and ends at {end}"
            ));
        }
        offset = mending.fill(&chunk.batches, job.plan.producer_ids)?;
    }
    Ok(())
}
