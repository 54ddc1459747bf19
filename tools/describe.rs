//! `kmirror describe`.

use std::collections::BTreeMap;

use kmirror_engine::admin::{DescribeMirrors, Description};
use kmirror_engine::{AdminClient, PartitionState};

use crate::arguments::Describe;
use crate::output::{self, cell};

/// A remark names this many of the partitions that it is about.
const NAMED_MAX: usize = 3;

pub fn describe(arguments: Describe) -> anyhow::Result<()> {
    let mut rows = crate::block_on(async {
        let mut client = AdminClient::connect(&arguments.target.bootstrap_server).await?;
        Ok(client.call(&DescribeMirrors { mirror: arguments.mirror }).await?)
    })?;
    rows.retain(|row| !arguments.failed || row.state == PartitionState::Failed);
    if arguments.target.json {
        return Ok(output::json(&rows)?);
    }
    let titles =
        ["MIRROR", "TOPIC", "PARTITION", "SOURCE-OFFSET", "DESTINATION-OFFSET", "LAG", "STATE"];
    output::table(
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
    )?;
    for mirror in rows.chunk_by(|one, other| one.mirror == other.mirror) {
        output::lines(
            [String::new(), format!("Mirror {}: {}", mirror[0].mirror, age(mirror))]
                .into_iter()
                .chain(remarks(mirror)),
        )?;
    }
    Ok(())
}

/// A copy is as old as its oldest partition.
fn age(rows: &[Description]) -> String {
    let partitions: Vec<_> = rows.iter().filter(|row| row.partition.is_some()).collect();
    let oldest = |age: fn(&Description) -> Option<u64>| {
        let ages: Option<Vec<_>> = partitions.iter().map(|row| age(row)).collect();
        ages?.into_iter().max().map(|ms| format!("{:.1} s", ms as f64 / 1000.0))
    };
    let copy = oldest(|row| row.recovery_point_age_ms)
        .map_or("the age of the copy is unknown".into(), |age| {
            format!("the copy is at most {age} old")
        });
    let contact = oldest(|row| row.last_contact_age_ms)
        .map(|age| format!("; last contact with the source {age} ago"));
    format!("{copy}{}", contact.unwrap_or_default())
}

/// Each error, note and loss once, with the partitions that have it.
fn remarks(rows: &[Description]) -> impl Iterator<Item = String> {
    let mut remarks: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for row in rows {
        let lost = row.lost_ranges.iter().map(|lost| {
            format!(
                "the source deleted the offsets {} to {} before they were copied",
                lost.from,
                lost.to - 1
            )
        });
        let all = (row.error_message.iter().map(|error| ("error", error.clone())))
            .chain(row.note.iter().map(|note| ("note", note.clone())))
            .chain(lost.map(|lost| ("lost", lost)));
        let name = row.topic.as_ref().map(|topic| {
            row.partition.map_or(topic.clone(), |partition| format!("{topic}-{partition}"))
        });
        all.for_each(|remark| remarks.entry(remark).or_default().extend(name.clone()));
    }
    remarks.into_iter().map(|((kind, text), names)| match names.len() {
        0 => format!("  {kind}: {text}"),
        1..=NAMED_MAX => format!("  {kind} ({}): {text}", names.join(", ")),
        count => format!(
            "  {kind} ({} and {} more): {text}",
            names[..NAMED_MAX].join(", "),
            count - NAMED_MAX
        ),
    })
}
