//! `kmirror export`.

use kmirror_engine::export::{self, Options, Summary};

use crate::arguments::Export;
use crate::wording::{count, shell_word};
use crate::{output, run};

pub fn export(arguments: Export) -> anyhow::Result<()> {
    let Export { home, listen, controller_listen, replication_listen, overrides, dry_run } =
        arguments;
    let mut node = run::node_properties(home, overrides)?;
    node.extend(listen.map(|address| ("listeners", address)));
    let options = Options { node, controller_listen, replication_listen, dry_run };
    let outcome = export::export(&options)?;

    let path = outcome.properties.display().to_string();
    let mut lines = match &outcome.summary {
        Some(summary) => describe(summary, dry_run),
        None => {
            vec![format!("This directory was exported before. To change a setting, edit {path}.")]
        }
    };
    if dry_run {
        lines.push("This was a dry run, and nothing has changed.".into());
    } else {
        lines.push("Start Kafka without running kafka-storage.sh first:".into());
        lines.push(format!("  kafka-server-start.sh {}", shell_word(&path)));
    }
    Ok(output::lines(lines)?)
}

fn describe(summary: &Summary, dry_run: bool) -> Vec<String> {
    let what = format!(
        "{} cluster {}: {} of {} ({}), {}, {} and {}.",
        if dry_run { "Would export" } else { "Exported" },
        summary.cluster_id,
        count(summary.partitions, "partition"),
        count(summary.topics, "topic"),
        count(summary.bytes, "byte"),
        count(summary.groups, "group"),
        count(summary.acls, "ACL"),
        count(summary.users, "user"),
    );
    let notes = summary.notes.iter().map(|note| format!("  note: {note}"));
    let listeners = format!("Kafka's listeners: {}", summary.listeners.join(", "));
    [what, listeners].into_iter().chain(notes).collect()
}
