//! `kmirror describe`.

use kmirror_engine::PartitionState;
use kmirror_engine::admin::{DescribeMirrors, Description, RemarkKind, Totals};

use crate::arguments::Describe;
use crate::output::{self, cell};
use crate::{remote, wording};

pub fn describe(arguments: Describe) -> anyhow::Result<()> {
    let mut rows = remote::call(&arguments.target, &DescribeMirrors { mirror: arguments.mirror })?;
    rows.retain(|row| !arguments.failed || row.state == PartitionState::Failed || row.damaged);
    if arguments.target.json {
        return Ok(output::json(&rows)?);
    }
    let titles =
        ["MIRROR", "TOPIC", "PARTITION", "SOURCE-OFFSET", "DESTINATION-OFFSET", "LAG", "STATE"];
    output::lines(output::table(
        titles,
        rows.iter().map(|row| {
            let [source, destination, lag] =
                [row.source_offset, row.destination_offset, row.lag].map(cell);
            [
                row.mirror.clone(),
                cell(row.topic.as_ref()),
                cell(row.partition),
                source,
                destination,
                lag,
                row.state.to_string(),
            ]
        }),
    ))?;
    Ok(output::lines(footer(&rows))?)
}

/// For each mirror, how old it is and what holds it up.
pub fn footer(rows: &[Description]) -> impl Iterator<Item = String> {
    rows.chunk_by(|one, other| one.mirror == other.mirror).flat_map(|mirror| {
        let title = format!("Mirror {}: {}", mirror[0].mirror, age(&Totals::of(mirror)));
        [vec![String::new(), title], sync(mirror), remarks(mirror)].concat()
    })
}

fn age(totals: &Totals) -> String {
    if totals.is_failed_over() {
        return "nothing is being copied; STOPPED partitions take writes".into();
    }
    let copy = totals.recovery_point_age_ms.map_or("the age of the copy is unknown".into(), |ms| {
        format!("the copy is at most {} old", wording::seconds(ms))
    });
    let contact = (totals.last_contact_age_ms)
        .map(|ms| format!("; last contact with the source {} ago", wording::seconds(ms)));
    format!("{copy}{}", contact.unwrap_or_default())
}

/// How old the metadata is, while anything is being copied.
fn sync(rows: &[Description]) -> Vec<String> {
    let Some(row) =
        rows.iter().find(|row| row.partition.is_some() && row.state != PartitionState::Stopped)
    else {
        return Vec::new();
    };
    let sync = &row.sync;
    let [topics, configs, offsets, acls] = [
        sync.topics_sync_age_ms,
        sync.config_sync_age_ms,
        sync.offset_sync_age_ms,
        sync.acl_sync_age_ms,
    ]
    .map(|age| age.map_or("unknown".into(), wording::seconds));
    let is_news =
        |error: &&String| rows.iter().all(|row| row.error_message.as_ref() != Some(error));
    [format!(
        "  age of the last sync: topics {topics}, settings {configs}, group offsets {offsets}, ACLs {acls}"
    )]
    .into_iter()
    .chain(
        sync.offsets_held_back_by.iter().map(|partition| {
            format!("  note: newer group offsets wait for {partition} to catch up")
        }),
    )
    .chain(sync.sync_error.iter().filter(is_news).map(|error| format!("  error: {error}")))
.chain(sync.acl_sync_error.iter().map(|error| format!("  error: ACLs are not synced: {error}")))
    .collect()
}

/// Each error, note and loss once, with the partitions that have it.
fn remarks(rows: &[Description]) -> Vec<String> {
    let word = |kind| match kind {
        RemarkKind::Failure | RemarkKind::Skipped | RemarkKind::Error => "error",
        RemarkKind::Lost => "lost",
        RemarkKind::Note => "note",
    };
    wording::remarks(
        rows.iter()
            .flat_map(|row| row.remarks().map(|(kind, text)| (word(kind), text, row.name()))),
    )
}
