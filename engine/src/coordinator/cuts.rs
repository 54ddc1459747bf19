//! Measures cuts before they are ordered, and runs slow steps on many logs at once.

use std::sync::Arc;

use super::Coordinator;
use crate::destination::Destination;
use crate::id::TopicPartition;
use crate::log::{Log, LogError, Loss};
use crate::protocol::admin::{Cut, Refusal};
use crate::state::commands::{refuse, some_of};
use crate::state::{Change, CutOrder};

/// How much is read, over all partitions, to count the records of a cut. The rest is estimated.
const COUNT_BYTES_MAX: usize = 512 << 20;
/// How many logs wait for the disk at once.
const PARALLEL_LOGS: usize = 16;

/// A cut that is about to be ordered.
pub(super) struct Measured {
    pub(super) partition: TopicPartition,
    pub(super) log: Arc<Log>,
    /// Its end is where the cut really falls.
    pub(super) order: CutOrder,
    /// What it removes, if anything.
    pub(super) cut: Option<Cut>,
}

pub(super) fn describe_loss(loss: Loss) -> Option<Cut> {
    let Loss { first_offset: offset, records, estimated, bytes, saved_in, .. } = loss;
    (bytes > 0).then(|| Cut {
        offset,
        records,
        estimated,
        bytes,
        saved_in: saved_in.display().to_string(),
    })
}

/// Refuses cuts that would remove records, unless the operator has allowed it.
pub(super) fn check_allowed(
    cuts: &[Measured],
    truncate: bool,
    notes: &[String],
) -> Result<(), Refusal> {
    let lossy: Vec<_> = cuts
        .iter()
        .filter_map(|measured| {
            Some((&measured.partition, measured.cut.as_ref().filter(|cut| cut.records > 0)?))
        })
        .collect();
    if truncate || lossy.is_empty() {
        return Ok(());
    }
    let (records, bytes) = lossy
        .iter()
        .fold((0, 0), |(records, bytes), (_, cut)| (records + cut.records, bytes + cut.bytes));
    refuse!(
        "this would cut {}{records} records ({bytes} bytes) from this node: {}. Nothing has changed; pass --truncate to save them and go on{}",
        if lossy.iter().any(|(_, cut)| cut.estimated) { "up to " } else { "" },
        some_of(
            lossy.iter().map(|(partition, cut)| format!("{partition} from offset {}", cut.offset))
        ),
        notes.iter().map(|note| format!(". Note that {note}")).collect::<String>(),
    )
}

impl<D: Destination> Coordinator<D> {
    /// Runs `work` for each of `items` on the background pool, and returns the results in order.
    pub(super) async fn in_parallel<T, R>(
        &self,
        items: Vec<T>,
        work: impl Fn(T) -> R + Send + Sync + 'static,
    ) -> Vec<R>
    where
        T: Send + 'static,
        R: Send + 'static,
    {
        let (work, share) = (Arc::new(work), items.len().div_ceil(PARALLEL_LOGS));
        let (mut items, mut jobs, mut results) = (items.into_iter(), Vec::new(), Vec::new());
        while items.len() > 0 {
            let (work, items): (_, Vec<_>) =
                (Arc::clone(&work), items.by_ref().take(share).collect());
            jobs.push(self.pool.run(move || items.into_iter().map(&*work).collect::<Vec<_>>()));
        }
        for job in jobs {
            results.extend(job.await);
        }
        results
    }

    /// Finds where `orders` fall, and what they remove.
    pub(super) async fn measure(
        &self,
        orders: Vec<(TopicPartition, CutOrder)>,
    ) -> Result<Vec<Measured>, Refusal> {
        let catalog = self.destination.catalog();
        let with_log = |(partition, order)| match catalog.log(&partition) {
            Ok(log) => Ok((partition, Arc::clone(log), order)),
            Err(error) => refuse!("{partition}: {error}"),
        };
        let budget = COUNT_BYTES_MAX / orders.len().max(1);
        let measure = move |(partition, log, mut order): (_, Arc<Log>, CutOrder)| {
            let loss = log.measure_cut(order.end, budget)?;
            order.end = loss.as_ref().map_or(order.end, |loss| loss.end);
            // Nothing is known of the epochs of a log that is emptied.
            order.source_epoch = order.end.and(order.source_epoch);
            Ok::<_, LogError>(Measured { partition, log, order, cut: loss.and_then(describe_loss) })
        };
        let items = orders.into_iter().map(with_log).collect::<Result<_, _>>()?;
        Ok(self.in_parallel(items, measure).await.into_iter().collect::<Result<_, _>>()?)
    }

    /// What must be stored before `cuts` are made.
    pub(super) fn before_cuts(&self, cuts: &[Measured]) -> Vec<Change> {
        let catalog = self.destination.catalog();
        let with_id = cuts
            .iter()
            .filter_map(|measured| Some((catalog.topic(&measured.partition.topic)?.id, measured)));
        with_id
            .flat_map(|(id, measured)| {
                self.state.lower_lmos(id, measured.partition.partition, measured.order.end)
            })
            .collect()
    }
}
