//! `kmirror demo`: a mirror's life in one process. Each step checks its claim before it makes it.

mod site;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use kmirror_engine::admin::{
    AddTopicsToMirror, CreateMirror, DescribeMirrors, RemoveTopicsFromMirror, Verdict, VerifyMirror,
};
use kmirror_engine::{AdminClient, PartitionState};
use site::{Entry, Site, TOPIC};
use tokio::signal::unix::{SignalKind, signal};

const MIRROR: &str = "demo";
const GROUP: &str = "billing";
const PARTITIONS: usize = 3;
/// How many records one round of writing gives each partition.
const ROUND_RECORDS: usize = 500;
/// How many records of each partition the group takes on the source. It stops in the middle of a batch.
const EARLY_RECORDS: usize = 700;
/// Far more than the story takes, even on a slow disk.
const PATIENCE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub fn demo() -> anyhow::Result<()> {
    crate::block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        // However the story ends, dropping it stops its nodes and removes their files.
        tokio::select! {
            told = tokio::time::timeout(PATIENCE, story()) => told.context("the demo is stuck")?,
            _ = terminate.recv() => bail!("the demo was stopped"),
            _ = interrupt.recv() => bail!("the demo was stopped"),
        }
    })
}

async fn story() -> anyhow::Result<()> {
    let (source, copy) = (Site::start().await?, Site::start().await?);
    say(format!("Started a source on {} and a second node on {}.", source.address, copy.address))?;
    let mut writer = Writer::default();

    source.client.create_topic(TOPIC, PARTITIONS as i32).await?;
    let count = writer.write_round(&source).await?;
    say(format!("Wrote {count} records to the {PARTITIONS} partitions of {TOPIC} on the source."))?;

    start_mirror(&source, &copy).await?;
    let count = writer.write_round(&source).await?;
    wait_for_copy(&copy, &writer).await?;
    say(format!("Mirrored them, and {count} more that were written meanwhile."))?;

    let count = verify(&copy, &writer).await?;
    say(format!("Verified all {count}: the copy has the source's batches, at the same offsets."))?;

    let reason = expect_refusal(&copy).await?;
    say(format!("The copy refused a write: {reason}"))?;

    let mut reader = Reader::default();
    let count = reader.consume(&source, EARLY_RECORDS).await?;
    reader.wait_for_commits(&copy).await?;
    say(format!(
        "The group {GROUP} read {count} on the source; its commits followed to the copy."
    ))?;

    let address = source.address.clone();
    source.stop()?;
    ensure!(AdminClient::connect(&address).await.is_err(), "the source still answers");
    say("Stopped the source.".into())?;

    let took = fail_over(&copy, &writer).await?;
    say(format!("Failed over in {} ms, with nothing lost.", took.as_millis()))?;

    let count = writer.write_round(&copy).await?;
    say(format!("Wrote {count} records to the second node; the offsets go on where they ended."))?;

    let count = reader.consume(&copy, usize::MAX).await?;
    ensure!(reader.partitions == writer.partitions, "the group skipped or repeated records");
    say(format!("The group resumed there and read the other {count}: none skipped, none twice."))?;

    let count = writer.read_back(&copy).await.context("the log differs from what was written")?;
    copy.stop()?;
    say(format!("Read back all {count} from it, stopped it and removed the files."))
}

fn say(line: String) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", crate::output::printable(&line))?)
}

/// An application that remembers each record that was acknowledged to it.
#[derive(Default)]
struct Writer {
    partitions: [Vec<Entry>; PARTITIONS],
}

impl Writer {
    /// Writes a batch to each partition, and returns how many records that is.
    async fn write_round(&mut self, site: &Site) -> anyhow::Result<usize> {
        for (partition, written) in (0..).zip(&mut self.partitions) {
            let end = written.len() as i64;
            let batch: Vec<_> =
                (end..).take(ROUND_RECORDS).map(|at| order(partition, at)).collect();
            let offset = site.produce(partition, &batch).await.context("a write failed")?;
            ensure!(offset == end, "a write went to {offset}, not {end}");
            written.extend(batch);
        }
        Ok(PARTITIONS * ROUND_RECORDS)
    }

    /// Checks that `site` has these records and no others, and returns how many that is.
    async fn read_back(&self, site: &Site) -> anyhow::Result<usize> {
        for (partition, written) in (0..).zip(&self.partitions) {
            let read = site.read(partition, 0).await?;
            let end = read.len().max(written.len());
            if let Some(at) = (0..end).find(|&at| read.get(at) != written.get(at)) {
                bail!("{TOPIC}-{partition} has {:?}, not {:?}", read.get(at), written.get(at));
            }
        }
        Ok(self.partitions.iter().map(Vec::len).sum())
    }

    /// Whether `offsets` has, for each partition in order, the one after its last record.
    fn ends_at(&self, offsets: impl Iterator<Item = Option<i64>>) -> bool {
        offsets.eq(self.partitions.iter().map(|written| Some(written.len() as i64)))
    }
}

/// An application in a consumer group. It remembers what it has read, but never where to go on.
#[derive(Default)]
struct Reader {
    partitions: [Vec<Entry>; PARTITIONS],
}

impl Reader {
    /// Takes up to `limit` records of each partition from where the group is, and commits.
    /// Returns how many records that is.
    async fn consume(&mut self, site: &Site, limit: usize) -> anyhow::Result<usize> {
        let mut count = 0;
        for (partition, seen) in (0..).zip(&mut self.partitions) {
            let from = site.client.committed(GROUP, TOPIC, partition).await?.unwrap_or(0);
            let mut entries = site.read(partition, from).await?;
            entries.truncate(limit);
            let next = entries.last().map_or(from, |last| last.offset + 1);
            site.client.commit(GROUP, TOPIC, partition, next).await?;
            count += entries.len();
            seen.extend(entries);
        }
        Ok(count)
    }

    async fn wait_for_commits(&self, site: &Site) -> anyhow::Result<()> {
        for (partition, seen) in (0..).zip(&self.partitions) {
            while site.client.committed(GROUP, TOPIC, partition).await? != Some(seen.len() as i64) {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
        Ok(())
    }
}

fn order(partition: i32, offset: i64) -> Entry {
    let (key, value) =
        (format!("customer-{}", offset % 100), format!("order {partition}-{offset}"));
    Entry { offset, key: key.into(), value: value.into() }
}

async fn start_mirror(source: &Site, copy: &Site) -> anyhow::Result<()> {
    let config = [("bootstrap.servers", source.address.to_string())].into_iter().collect();
    copy.node.admin().call(&CreateMirror { mirror: MIRROR.into(), config, dry_run: false }).await?;
    let add = AddTopicsToMirror::new(MIRROR, TOPIC.parse().map_err(anyhow::Error::msg)?);
    copy.node.admin().call(&add).await?;
    Ok(())
}

async fn wait_for_copy(copy: &Site, writer: &Writer) -> anyhow::Result<()> {
    loop {
        let rows = copy.node.admin().call(&DescribeMirrors::default()).await?;
        if let Some(row) = rows.iter().find(|row| row.state == PartitionState::Failed) {
            bail!("the mirror has failed: {}", row.error_message.as_deref().unwrap_or_default());
        } else if writer.ends_at(rows.iter().map(|row| row.destination_offset)) {
            return Ok(());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Does what `kmirror verify` does, and returns how many records it has found to be the same.
async fn verify(copy: &Site, writer: &Writer) -> anyhow::Result<i64> {
    let call = VerifyMirror { mirror: MIRROR.into(), ..Default::default() };
    let (rows, _) = crate::verify::follow(&copy.node.admin(), &call, |_| ()).await?;
    ensure!(
        rows.iter().all(|row| row.verdict == Verdict::Same && row.compared_from == Some(0))
            && writer.ends_at(rows.iter().map(|row| row.compared_until)),
        "the copy differs from the source: {rows:?}"
    );
    Ok(rows.iter().filter_map(|row| row.compared_until).sum())
}

/// Tries a write, and returns the reason that the node gives for refusing it.
async fn expect_refusal(copy: &Site) -> anyhow::Result<String> {
    let error = copy.produce(0, &[order(0, 0)]).await.err().context("the copy took a write")?;
    match error.to_string().strip_prefix("POLICY_VIOLATION: ") {
        Some(reason) => Ok(reason.into()),
        None => Err(error),
    }
}

/// Returns how long it took.
async fn fail_over(copy: &Site, writer: &Writer) -> anyhow::Result<Duration> {
    let started = Instant::now();
    let call = RemoveTopicsFromMirror { mirror: MIRROR.into(), ..Default::default() };
    let rows = copy.node.admin().call(&call).await?.partitions;
    ensure!(
        rows.iter().all(|row| row.state == PartitionState::Stopped)
            && writer.ends_at(rows.iter().map(|row| row.last_mirrored_offset)),
        "the failover is incomplete: {rows:?}"
    );
    Ok(started.elapsed())
}
