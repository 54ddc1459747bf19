//! `kmirror describe`.

use kmirror_engine::PartitionState;
use kmirror_engine::admin::{DescribeMirrors, Description};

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
    for mirror in rows.chunk_by(|one, other| one.mirror == other.mirror) {
        output::lines(
            [String::new(), format!("Mirror {}: {}", mirror[0].mirror, age(mirror))]
                .into_iter()
                .chain(sync(mirror))
                .chain(remarks(mirror)),
        )?;
    }
    Ok(())
}

/// A copy is as old as its oldest partition. One that is failed over is no longer a copy.
fn age(rows: &[Description]) -> String {
    let (stopped, partitions): (Vec<_>, Vec<_>) = (rows.iter())
        .filter(|row| row.partition.is_some())
        .partition(|row| row.state == PartitionState::Stopped);
    if partitions.is_empty() && !stopped.is_empty() {
        return "nothing is being copied; STOPPED partitions take writes".into();
    }
    let oldest = |age: fn(&Description) -> Option<u64>| {
        let ages: Option<Vec<_>> = partitions.iter().map(|row| age(row)).collect();
        ages?.into_iter().max().map(wording::seconds)
    };
    let copy = oldest(|row| row.recovery_point_age_ms)
        .map_or("the age of the copy is unknown".into(), |age| {
            format!("the copy is at most {age} old")
        });
    let contact = oldest(|row| row.last_contact_age_ms)
        .map(|age| format!("; last contact with the source {age} ago"));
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
    wording::remarks(rows.iter().flat_map(|row| {
        let lost = row.lost_ranges.iter().map(|lost| {
            format!(
                "the source deleted the offsets {} to {} before they were copied",
                lost.from,
                lost.to - 1
            )
        });
        let name = row.topic.as_ref().map(|topic| {
            row.partition.map_or(topic.clone(), |partition| format!("{topic}-{partition}"))
        });
        (row.error_message.iter().map(|error| ("error", error.clone())))
            .chain(row.note.iter().map(|note| ("note", note.clone())))
            .chain(lost.map(|lost| ("lost", lost)))
            .map(move |(kind, text)| (kind, text, name.clone()))
    }))
}
