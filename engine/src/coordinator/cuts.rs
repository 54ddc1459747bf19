//! Measures cuts before they are ordered.

use super::Coordinator;
use crate::destination::Destination;
use crate::id::TopicPartition;
use crate::log::{LogError, Loss};
use crate::protocol::admin::{Cut, Refusal};
use crate::state::commands::{refuse, some_of};
use crate::state::{Change, CutOrder};

/// How much is read, over all partitions, to count the records of a cut. The rest is estimated.
const COUNT_BYTES_MAX: usize = 512 << 20;

/// A cut that is about to be ordered.
pub(super) struct Measured {
    pub(super) partition: TopicPartition,
    /// Its end is where the cut really falls.
    pub(super) order: CutOrder,
    /// What it removes, if anything.
    pub(super) cut: Option<Cut>,
}

impl Measured {
    /// What it removes, if that includes records.
    pub(super) fn loss(&self) -> Option<&Cut> {
        self.cut.as_ref().filter(|cut| cut.records > 0)
    }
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
    let lossy: Vec<_> =
        cuts.iter().filter_map(|measured| Some((&measured.partition, measured.loss()?))).collect();
    if truncate || lossy.is_empty() {
        return Ok(());
    }
    let (records, bytes) = lossy
        .iter()
        .fold((0, 0), |(records, bytes), (_, cut)| (records + cut.records, bytes + cut.bytes));
    refuse!(
        "this would cut {}{records} records ({bytes} bytes) from the destination: {}. Nothing has changed; pass --truncate to save them and go on{}",
        if lossy.iter().any(|(_, cut)| cut.estimated) { "up to " } else { "" },
        some_of(
            lossy.iter().map(|(partition, cut)| format!("{partition} from offset {}", cut.offset))
        ),
        notes.iter().map(|note| format!(". Note that {note}")).collect::<String>(),
    )
}

impl<D: Destination> Coordinator<D> {
    /// Finds where `orders` fall, and what they remove.
    pub(super) async fn measure(
        &self,
        orders: Vec<(TopicPartition, CutOrder)>,
    ) -> Result<Vec<Measured>, LogError> {
        let budget = COUNT_BYTES_MAX / orders.len().max(1);
        let ends = orders.iter().map(|(partition, order)| (partition.clone(), order.end)).collect();
        let losses = self.destination.measure_cuts(ends, budget).await?;
        let measured = orders.into_iter().zip(losses).map(|((partition, mut order), loss)| {
            order.end = loss.as_ref().map_or(order.end, |loss| loss.end);
            // Nothing is known of the epochs of a log that is emptied.
            order.source_epoch = order.end.and(order.source_epoch);
            Measured { partition, order, cut: loss.and_then(describe_loss) }
        });
        Ok(measured.collect())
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
