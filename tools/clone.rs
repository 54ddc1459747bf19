//! `kmirror clone`.

use kmirror_engine::admin::{MirrorOutcome, TakeSnapshot};
use kmirror_engine::clone::{CloneReport, CloneTarget};

use crate::arguments::{Change, CloneNode};
use crate::report::{self, Action};
use crate::wording::{self, count, shell_word};
use crate::{output, remote};

/// Beside a node on the default port.
const LISTENER: &str = "127.0.0.1:9292";
const GUARDED: &str = "Give the node's own settings, and its listeners on other ports. Without them the \
    clone has no logins and no ACLs.";

pub fn clone(arguments: &CloneNode) -> anyhow::Result<()> {
    let &CloneNode { ref to, undelete, change: Change { dry_run, ref target } } = arguments;
    let directory = CloneTarget::new(to)?;
    let snapshot = remote::call(target, &TakeSnapshot { with_hidden: undelete, dry_run })?;
    let report = directory.fill(snapshot)?;
    match target.json {
        true => Ok(output::json(&report)?),
        false => Ok(output::lines(describe(&report, undelete))?),
    }
}

fn describe(report: &CloneReport, undelete: bool) -> Vec<String> {
    let mebibytes = |bytes: u64| bytes as f64 / f64::from(1 << 20);
    let mut lines = vec![format!(
        "{} {} of {} to {}: {:.1} MiB linked, {:.1} MiB copied.",
        if report.dry_run { "Would clone" } else { "Cloned" },
        count(report.partitions, "partition"),
        count(report.topics, "topic"),
        report.directory,
        mebibytes(report.linked_bytes),
        mebibytes(report.copied_bytes),
    )];
    for MirrorOutcome { mirror, outcome, .. } in &report.mirrors {
        let mut failover = report::body(outcome, Action::Failover, Some(mirror));
        failover[0] = format!("In the clone only: {}", failover[0]);
        lines.extend([String::new()].into_iter().chain(failover));
    }
    lines.push(String::new());
    if undelete {
        lines.extend(undeleted(report));
    }
    if report.dry_run {
        lines.push(report::DRY_RUN.into());
    } else {
        let directory = shell_word(&report.directory);
        lines.push("The node itself goes on as before. Start the clone with:".into());
        if report.guarded {
            lines.push(format!(
                "  kmirror run --config FILE --data-dir {directory} --listen LISTENERS"
            ));
            lines.push(GUARDED.into());
        } else {
            lines.push(format!("  kmirror run --data-dir {directory} --listen {LISTENER}"));
        }
    }
    lines
}

fn undeleted(report: &CloneReport) -> Vec<String> {
    if report.undeleted.is_empty() {
        return vec!["Nothing to undelete: the node has no record below a log start.".into()];
    }
    let heading = format!(
        "{}: {} in {}. In the clone, their topics have no retention.",
        if report.dry_run { "To undelete" } else { "Undeleted" },
        count(
            report.undeleted.iter().map(|it| i128::from(it.until - it.from)).sum::<i128>(),
            "offset"
        ),
        count(report.undeleted.len(), "partition"),
    );
    let items = wording::list(&report.undeleted, |it| {
        format!("{}-{}: offsets {} to {}", it.topic, it.partition, it.from, it.until - 1)
    });
    [vec![heading], items].concat()
}
