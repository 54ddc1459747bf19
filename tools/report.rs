//! The outcome of a change, for a person to read. Its length does not grow with the partitions.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use kmirror_engine::admin::{Outcome, PartitionOutcome};

use crate::output::{self, cell};
use crate::wording::{self, count};

/// What was asked of the node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Create,
    Alter,
    Delete,
    Add,
    Pause,
    Resume,
    Recover,
    Failover,
    Promote,
}

impl Action {
    fn verb(self, dry_run: bool) -> String {
        let (plain, past) = match self {
            Self::Create => ("create", "Created"),
            Self::Alter => ("alter", "Altered"),
            Self::Delete => ("delete", "Deleted"),
            Self::Add => ("add", "Added"),
            Self::Pause => ("pause", "Paused"),
            Self::Resume => ("resume", "Resumed"),
            Self::Recover => ("recover", "Recovered"),
            Self::Failover => ("fail over", "Failed over"),
            Self::Promote => ("promote", "Promoted"),
        };
        if dry_run { format!("Would {plain}") } else { past.into() }
    }

    fn is_cutover(self) -> bool {
        matches!(self, Self::Failover | Self::Promote)
    }
}

pub const DRY_RUN: &str = "This was a dry run; nothing was changed.";

/// The lines of the report. Without a `mirror`, the change was to the node itself.
pub fn of(outcome: &Outcome, action: Action, mirror: Option<&str>) -> Vec<String> {
    let ending = outcome.dry_run.then(|| DRY_RUN.into());
    body(outcome, action, mirror).into_iter().chain(ending).collect()
}

/// The same, as a part of a longer report.
pub fn body(outcome: &Outcome, action: Action, mirror: Option<&str>) -> Vec<String> {
    let rows = &outcome.partitions[..];
    let mut lines = vec![headline(outcome, action, mirror)];
    if action.is_cutover() && !rows.is_empty() {
        lines.push(String::new());
        lines.extend(offsets(rows));
        lines.push(String::new());
        lines.push(known_lag(rows, action));
        lines.extend(aborted(outcome));
    }
    lines.extend(cuts(outcome));
    if !outcome.notes.is_empty() {
        lines.push("Notes:".into());
        lines.extend(wording::list(&outcome.notes, String::clone));
    }
    // Last, so that it is what stays on the screen.
    lines.extend(left(rows));
    lines
}

fn name(row: &PartitionOutcome) -> String {
    format!("{}-{}", row.topic, row.partition)
}

fn headline(outcome: &Outcome, action: Action, mirror: Option<&str>) -> String {
    let verb = action.verb(outcome.dry_run);
    let whole = mirror.map_or("the node".into(), |mirror| format!("mirror {mirror}"));
    if matches!(action, Action::Create | Action::Alter | Action::Delete) {
        return format!("{verb} {whole}.");
    }
    let rows = &outcome.partitions;
    let done: Vec<_> = rows.iter().filter(|row| row.error_message.is_none()).collect();
    let place = format!("{} {whole}", if action == Action::Add { "to" } else { "in" });
    if done.is_empty() {
        return format!("{verb} no partition {place}.");
    }
    let share = if done.len() < rows.len() { format!("{} of ", done.len()) } else { String::new() };
    let topics = Vec::from_iter(rows.iter().map(|row| row.topic.clone()).collect::<BTreeSet<_>>());
    let topics = format!("{} ({})", count(topics.len(), "topic"), wording::names(&topics));
    let mut states = BTreeMap::<_, usize>::new();
    done.iter().for_each(|row| *states.entry(row.state.to_string()).or_default() += 1);
    let states: Vec<_> = states.iter().map(|(state, count)| format!("{count} {state}")).collect();
    let result = match outcome.dry_run {
        true => String::new(),
        false if action.is_cutover() => format!(": {} and open for writes", states.join(", ")),
        false => format!(": {}", states.join(", ")),
    };
    format!("{verb} {share}{} of {topics} {place}{result}.", count(rows.len(), "partition"))
}

/// Where each copy ends. Those that may lack the most come first.
fn offsets(rows: &[PartitionOutcome]) -> Vec<String> {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| {
        let lag = row.known_lag.unwrap_or(i64::MAX);
        Reverse((row.error_message.is_some(), lag, row.aborted_transactions.len()))
    });
    let (shown, rest) = wording::first_few(&rows);
    let titles = ["TOPIC", "PARTITION", "LAST-MIRRORED-OFFSET", "KNOWN-LAG", "ABORTED", "STATE"];
    let cells = |row: &&PartitionOutcome| {
        [
            row.topic.clone(),
            row.partition.to_string(),
            cell(row.last_mirrored_offset),
            row.known_lag.map_or("unknown".into(), |lag| lag.to_string()),
            row.aborted_transactions.len().to_string(),
            row.state.to_string(),
        ]
    };
    output::table(titles, shown.iter().map(cells)).into_iter().chain(rest).collect()
}

fn known_lag(rows: &[PartitionOutcome], action: Action) -> String {
    let known: Vec<_> = rows.iter().filter(|row| row.known_lag.is_some()).collect();
    if known.is_empty() {
        return "Known lag: unknown. The source may have records that the copy lacks.".into();
    }
    let total: i128 = known.iter().filter_map(|row| row.known_lag).map(i128::from).sum();
    let mut line = format!("Known lag: {}", count(total, "offset"));
    let ages: Option<Vec<_>> = known.iter().map(|row| row.last_contact_age_ms).collect();
    if let Some(oldest) = ages.and_then(|ages| ages.into_iter().max()) {
        line += &format!(" as of {} before the failover", wording::seconds(oldest));
    }
    if known.len() < rows.len() {
        line += &format!(", and unknown for {}", count(rows.len() - known.len(), "partition"));
    }
    line + if action == Action::Failover { ". The source may have had more." } else { "." }
}

fn aborted(outcome: &Outcome) -> Vec<String> {
    let all: Vec<_> = (outcome.partitions.iter())
        .flat_map(|row| row.aborted_transactions.iter().map(move |aborted| (row, aborted)))
        .collect();
    let title = if outcome.dry_run { "Transactions to abort" } else { "Aborted transactions" };
    let heading = match all.len() {
        0 => format!("{title}: none."),
        count => format!("{title}: {count}. The source may have committed them."),
    };
    let items = wording::list(&all, |(row, aborted)| {
        format!(
            "{}: producer {}, from offset {}",
            name(row),
            aborted.producer_id,
            aborted.first_offset
        )
    });
    [vec![heading], items].concat()
}

fn cuts(outcome: &Outcome) -> Vec<String> {
    let mut all: Vec<_> =
        outcome.partitions.iter().filter_map(|row| Some((row, row.cut.as_ref()?))).collect();
    if all.is_empty() {
        return Vec::new();
    }
    all.sort_by_key(|(_, cut)| Reverse(cut.bytes));
    let amount = |estimated: bool, records: u64, bytes: u64| {
        let bound = if estimated { "up to " } else { "" };
        format!("{bound}{} ({})", count(records, "record"), count(bytes, "byte"))
    };
    let total = amount(
        all.iter().any(|(_, cut)| cut.estimated),
        all.iter().map(|(_, cut)| cut.records).sum(),
        all.iter().map(|(_, cut)| cut.bytes).sum(),
    );
    let (title, saved) = if outcome.dry_run { ("To cut", "to be saved") } else { ("Cut", "saved") };
    let heading = format!("{title}: {total} from {}.", count(all.len(), "partition"));
    let items = wording::list(&all, |(row, cut)| {
        let amount = amount(cut.estimated, cut.records, cut.bytes);
        format!("{}: {amount} from offset {}, {saved} in {}", name(row), cut.offset, cut.saved_in)
    });
    [vec![heading], items].concat()
}

fn left(rows: &[PartitionOutcome]) -> Vec<String> {
    let errors: Vec<_> = (rows.iter())
        .filter_map(|row| Some(("error", row.error_message.clone()?, Some(name(row)))))
        .collect();
    if errors.is_empty() {
        return Vec::new();
    }
    let heading = format!("Left: {}.", count(errors.len(), "partition"));
    [vec![heading], wording::remarks(errors.into_iter())].concat()
}

#[cfg(test)]
mod tests {
    use kmirror_engine::admin::Cut;
    use kmirror_engine::{AbortedTransaction, PartitionState};

    use super::*;

    fn stopped(partition: i32, known_lag: Option<i64>) -> PartitionOutcome {
        let (topic, state) = ("orders".into(), PartitionState::Stopped);
        PartitionOutcome { topic, partition, state, known_lag, ..PartitionOutcome::default() }
    }

    fn failover(partitions: Vec<PartitionOutcome>) -> Vec<String> {
        of(&Outcome { partitions, ..Outcome::default() }, Action::Failover, Some("dr"))
    }

    #[test]
    fn an_unknown_lag_is_never_counted_as_zero() {
        let report = failover(vec![stopped(0, Some(0)), stopped(1, None)]).join("\n");
        assert!(report.contains("Known lag: 0 offsets, and unknown for 1 partition"), "{report}");
        assert!(failover(vec![stopped(0, None)]).join("\n").contains("Known lag: unknown"));
    }

    #[test]
    fn ten_thousand_troubled_partitions_make_a_short_report_with_the_worst_first() {
        let troubled = |partition| PartitionOutcome {
            error_message: (partition % 2 == 1).then(|| format!("error number {partition}")),
            cut: Some(Cut { records: 2, bytes: 100, ..Cut::default() }),
            aborted_transactions: vec![AbortedTransaction { producer_id: 7, first_offset: 0 }],
            ..stopped(partition, Some(partition.into()))
        };
        let report = failover((0..10_000).map(troubled).collect());
        assert!(report.len() <= 60, "{report:#?}");
        assert!(report[0].starts_with("Failed over 5000 of 10000 partitions"), "{report:#?}");
        assert!(report[3].starts_with("orders  9999"), "{report:#?}");
        assert!(report.contains(&"Left: 5000 partitions.".into()), "{report:#?}");
    }
}
