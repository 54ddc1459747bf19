//! Could I fail over now? `kmirror ready` and the status page both show what [`assess`] says.

#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use kmirror_io::disk::Usage;
use serde::Serialize;

use crate::check::Verdict::{self, Failed, Warning};
use crate::clock;
use crate::log::DataDirectory;
use crate::protocol::admin::{Disk, MirrorSummary, NodeReport, RemarkKind};
use crate::security::certificate;
use crate::state::PartitionState;
use crate::state::commands::some_of;

/// A disk is as good as full when less than a hundredth is free, within these limits.
const FULL_BYTES_MIN: u64 = 64 << 20;
const FULL_BYTES_MAX: u64 = 1 << 30;

/// One thing that was looked at.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// `Failed` speaks against a failover, and a `Warning` is worth knowing before one.
    pub verdict: Verdict,
    /// The mirror, unless it is about the node.
    pub mirror: Option<String>,
    /// What was looked at.
    pub subject: &'static str,
    /// What was found, and what to do about it.
    pub detail: String,
}

type Line = (Verdict, &'static str, String);

/// Judges a node and its mirrors, which may be `max_rpo` old. The worst comes first.
pub fn assess(
    node: &NodeReport,
    mirrors: &[MirrorSummary],
    max_rpo: Duration,
    now: SystemTime,
) -> Vec<Finding> {
    let of = |mirror: Option<&String>, (verdict, subject, detail): Line| Finding {
        verdict,
        mirror: mirror.cloned(),
        subject,
        detail,
    };
    let mut findings = Vec::new();
    for summary in mirrors {
        let lines = mirror(summary, max_rpo.as_millis() as u64, node.metadata_refresh_ms);
        findings.extend(lines.into_iter().map(|line| of(Some(&summary.mirror), line)));
    }
    let is_idle = mirrors.iter().all(|summary| summary.totals.is_failed_over());
    let idle = is_idle.then(|| (Failed, "mirrors", "nothing is being copied".into()));
    let errors = node.errors.iter().map(|error| (Warning, "node", error.clone()));
    let own = (idle.into_iter().chain(users(node)))
        .chain(certificates(node, clock::to_ms(now) / 1000))
        .chain([disk(node.disk)])
        .chain(errors);
    findings.extend(own.map(|line| of(None, line)));
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.verdict));
    findings
}

fn mirror(summary: &MirrorSummary, max_ms: u64, refresh_ms: u64) -> Vec<Line> {
    let MirrorSummary { totals, sync, .. } = summary;
    let mut lines: Vec<_> = summary.remarks.iter().map(remark).collect();
    if totals.is_failed_over() {
        lines.push((Verdict::Ok, "partitions", "all are failed over, and take writes".into()));
        return lines;
    }
    let oldest =
        summary.oldest_partition.as_ref().map(|partition| match totals.recovery_point_age_ms {
            Some(_) => format!("{partition} is the oldest"),
            None => format!("{partition} is not known to have caught up"),
        });
    let oldest = oldest.unwrap_or("no partition is being copied".into());
    lines.insert(0, age("recovery point", totals.recovery_point_age_ms, max_ms, Some(oldest)));
    let holder = sync.offsets_held_back_by.as_ref().map(|it| format!("newer ones wait for {it}"));
    lines.insert(1, age("group offsets", sync.offset_sync_age_ms, max_ms, holder));

    let (paused, all) = (totals.count(PartitionState::Paused), totals.partitions());
    if paused > 0 {
        let detail = format!("{paused} of {all} PAUSED; `kmirror resume` goes on");
        lines.push((Warning, "partitions", detail));
    }
    let is_news = |error: &&String| !summary.remarks.iter().any(|(_, it)| it.contains(*error));
    lines.extend(sync.sync_error.iter().filter(is_news).map(|it| (Warning, "sync", it.clone())));
    lines.extend(
        sync.acl_sync_error.iter().map(|it| (Warning, "ACLs", format!("not synced: {it}"))),
    );
    lines.extend(topics(summary, max_ms.saturating_add(refresh_ms)));
    lines.extend(summary.transactional_topics.iter().map(|topics| {
        let advice = "after a failover, transactional producers need `kmirror export`";
        (Warning, "transactions", format!("in {topics}; {advice}"))
    }));
    lines
}

/// The recovery point covers only what is being copied, so this says what else there may be.
fn topics(summary: &MirrorSummary, max_ms: u64) -> impl Iterator<Item = Line> {
    let cause = "what the source has got since is not being copied".into();
    let list = match age("topic list", summary.sync.topics_sync_age_ms, max_ms, Some(cause)) {
        (Verdict::Ok, _, age) => (summary.skipped_topics == 0).then(|| {
            let count = summary.copied_topics;
            (Verdict::Ok, "topics", format!("{count} mirrored, none skipped; the list is {age}"))
        }),
        failed => Some(failed),
    };
    let stopped = summary.stopped_topics.iter();
    let stopped = stopped.map(|it| (Warning, "topics", format!("STOPPED, and not copied: {it}")));
    list.into_iter().chain(stopped)
}

fn remark((kind, text): &(RemarkKind, String)) -> Line {
    let (verdict, subject) = match kind {
        RemarkKind::Failure => (Failed, "partitions"),
        RemarkKind::Skipped => (Failed, "topics"),
        RemarkKind::Error => (Warning, "error"),
        RemarkKind::Lost => (Warning, "lost offsets"),
        RemarkKind::Note => (Warning, "note"),
    };
    (verdict, subject, text.clone())
}

/// An age that is unknown fails. `cause` is given only for one that does.
fn age(subject: &'static str, ms: Option<u64>, max_ms: u64, cause: Option<String>) -> Line {
    let found = match ms {
        Some(ms) if ms <= max_ms => return (Verdict::Ok, subject, format!("{} old", span(ms))),
        Some(ms) => format!("{} old, and {} is allowed", span(ms), span(max_ms)),
        None => "of unknown age".into(),
    };
    (Failed, subject, cause.map_or(found.clone(), |cause| format!("{found}; {cause}")))
}

fn users(node: &NodeReport) -> Option<Line> {
    Some(match &node.users_without_credentials.as_ref()?[..] {
        [] => (Verdict::Ok, "users", "no ACL is for a user without credentials".into()),
        names => {
            let advice = "each needs `kmirror user add` and a SASL listener";
            (Warning, "users", format!("ACLs name {}, who cannot log in; {advice}", some_of(names)))
        }
    })
}

fn certificates(node: &NodeReport, now: i64) -> Vec<Line> {
    let mut all = Vec::from_iter(&node.certificates);
    all.sort_by_key(|it| it.expires_at);
    let due = all.partition_point(|it| it.expires_at < now + certificate::WARNING_SECONDS);
    let lines = all.iter().take(due.max(1)).map(|it| {
        let (verdict, words) = match it.expires_at {
            at if at <= now => (Failed, "has expired, on"),
            _ if due > 0 => (Warning, "expires soon, on"),
            _ => (Verdict::Ok, "expires first, on"),
        };
        let date = certificate::date(it.expires_at);
        (verdict, "certificates", format!("that of {} {words} {date}", it.owner))
    });
    lines.collect()
}

fn disk(disk: Option<Disk>) -> Line {
    let Some(Disk { free_bytes: free, total_bytes: total }) = disk else {
        return (Failed, "disk", "the free space is unknown".into());
    };
    let (verdict, effect) = if free < (total / 100).clamp(FULL_BYTES_MIN, FULL_BYTES_MAX) {
        (Failed, "; writes will soon be refused")
    } else if free < DataDirectory::short_below(&Usage { total, free }) {
        (Warning, "; what the source has deleted is not kept")
    } else {
        (Verdict::Ok, "")
    };
    (verdict, "disk", format!("{} of {} free{effect}", size(free), size(total)))
}

/// A time in words, rounded up so that nothing looks younger than it is.
pub(crate) fn span(ms: u64) -> String {
    match ms {
        ..100_000 => format!("{} s", ms.div_ceil(100) as f64 / 10.0),
        100_000..6_000_000 => format!("{} min", ms.div_ceil(6000) as f64 / 10.0),
        _ => format!("{} h", ms.div_ceil(360_000) as f64 / 10.0),
    }
}

fn size(bytes: u64) -> String {
    let (unit, shift) = if bytes < 1 << 30 { ("MiB", 20) } else { ("GiB", 30) };
    format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64)
}
