//! The commands of a mirror's life. Each is one admin call; the node checks and decides everything.

use std::io::{self, IsTerminal};

use anyhow::ensure;
use kmirror_engine::Properties;
use kmirror_engine::admin::{
    AddTopicsToMirror, AdminCall, AlterMirror, CreateMirror, DeleteMirror, ListMirrors, Outcome,
    PauseMirror, Promotion, RecoverMirror, RemoveTopicsFromMirror,
};

use crate::arguments::{
    Add, Alter, Create, Cutover, Failover, Offsets, Promote, Recover, Scope, Subject, Target,
};
use crate::report::{self, Action};
use crate::{output, remote, wording};

pub fn create(arguments: Create) -> anyhow::Result<()> {
    let Subject { mirror, change } = arguments.subject;
    let config = Properties::load(&arguments.mirror_config)?;
    let call = CreateMirror { mirror, config, dry_run: change.dry_run };
    carry_out(&change.target, &call, Action::Create, Some(&call.mirror))
}

pub fn alter(arguments: Alter) -> anyhow::Result<()> {
    let Alter { mirror, topic: topics, set, delete, change } = arguments;
    let set = Properties::from_iter(set);
    let call = AlterMirror { mirror, topics, set, delete, dry_run: change.dry_run };
    carry_out(&change.target, &call, Action::Alter, call.mirror.as_deref())
}

pub fn add(arguments: Add) -> anyhow::Result<()> {
    let Add { topic: topics, exclude, from, truncate, subject: Subject { mirror, change } } =
        arguments;
    let call =
        AddTopicsToMirror { mirror, topics, exclude, from, truncate, dry_run: change.dry_run };
    carry_out(&change.target, &call, Action::Add, Some(&call.mirror))
}

pub fn set_paused(scope: Scope, paused: bool) -> anyhow::Result<()> {
    let Subject { mirror, change } = scope.subject;
    let call = PauseMirror { mirror, topics: scope.topic, paused, dry_run: change.dry_run };
    let action = if paused { Action::Pause } else { Action::Resume };
    carry_out(&change.target, &call, action, Some(&call.mirror))
}

pub fn recover(Recover { truncate, scope }: Recover) -> anyhow::Result<()> {
    let Subject { mirror, change } = scope.subject;
    let call = RecoverMirror { mirror, topics: scope.topic, truncate, dry_run: change.dry_run };
    carry_out(&change.target, &call, Action::Recover, Some(&call.mirror))
}

pub fn failover(arguments: Failover) -> anyhow::Result<()> {
    cut_over(arguments.cutover, None, arguments.offsets == Some(Offsets::Latest))
}

pub fn promote(Promote { quiet_period_ms, timeout_ms, cutover }: Promote) -> anyhow::Result<()> {
    if io::stderr().is_terminal() && !cutover.scope.subject.change.dry_run {
        eprintln!(
            "Waiting up to {} for the copy to be complete and the source to be quiet for {}.",
            wording::seconds(timeout_ms),
            wording::seconds(quiet_period_ms)
        );
    }
    cut_over(cutover, Some(Promotion { quiet_period_ms, timeout_ms }), false)
}

fn cut_over(
    cutover: Cutover,
    promote: Option<Promotion>,
    latest_offsets: bool,
) -> anyhow::Result<()> {
    // There is no pattern exactly if there is `--all`.
    let Scope { topic: topics, subject: Subject { mirror, change } } = cutover.scope;
    let call =
        RemoveTopicsFromMirror { mirror, topics, promote, latest_offsets, dry_run: change.dry_run };
    let action = if promote.is_some() { Action::Promote } else { Action::Failover };
    carry_out(&change.target, &call, action, Some(&call.mirror))
}

pub fn delete(Subject { mirror, change }: Subject) -> anyhow::Result<()> {
    let call = DeleteMirror { mirror, dry_run: change.dry_run };
    carry_out(&change.target, &call, Action::Delete, Some(&call.mirror))
}

pub fn list(target: &Target) -> anyhow::Result<()> {
    let mirrors = remote::call(target, &ListMirrors {})?;
    if target.json {
        return Ok(output::json(&mirrors)?);
    }
    let rows = mirrors.into_iter().map(|row| {
        let cluster = output::cell(row.source_cluster_id);
        [row.mirror, row.topics.to_string(), cluster, row.source_bootstrap]
    });
    let titles = ["MIRROR", "TOPICS", "SOURCE-CLUSTER-ID", "SOURCE-BOOTSTRAP"];
    Ok(output::lines(output::table(titles, rows))?)
}

/// Makes `call`, prints its outcome, and fails if any partition is left.
fn carry_out(
    target: &Target,
    call: &impl AdminCall<Response = Outcome>,
    action: Action,
    mirror: Option<&str>,
) -> anyhow::Result<()> {
    let outcome = remote::call(target, call)?;
    let printed = match target.json {
        true => output::json(&outcome),
        false => output::lines(report::of(&outcome, action, mirror)),
    };
    // This goes first, since a closed pipe counts as success.
    let left = outcome.partitions.iter().filter(|row| row.error_message.is_some()).count();
    ensure!(
        left == 0,
        "{left} of {} {}",
        wording::count(outcome.partitions.len(), "partition"),
        if outcome.dry_run {
            "would be left"
        } else {
            "not done; `kmirror describe` shows how they go on"
        }
    );
    Ok(printed?)
}
