//! What a run has come to.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

/// How often each thing has happened.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// By kind. Damage on the wire counts only if it has hit a connection.
    pub faults: BTreeMap<String, u64>,
    /// By what had become of the source.
    pub failovers: BTreeMap<String, u64>,
    /// Mirrors in the other direction, into a site that had taken writes.
    pub failbacks: u64,
    /// Transactions that were committed.
    pub committed: u64,
    /// Transactions that their producers have aborted or left.
    pub aborted: u64,
    /// Transactions whose commit has had no answer.
    pub undecided: u64,
    /// Transactions that failovers have aborted, once for each partition.
    pub aborted_by_failover: u64,
    /// Records that were acknowledged and, in a transaction, committed.
    pub acknowledged: u64,
    /// Those of them that a failover has left behind or aborted, as its report says.
    pub left_behind: u64,
    /// Records that were read, once for each reader.
    pub read: u64,
    /// Writes to a mirror topic that have failed.
    pub refused: u64,
    /// Group offsets that were seen on a copy.
    pub sightings: u64,
}

impl Display for Counts {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (title, kinds) in [("faults", &self.faults), ("failovers", &self.failovers)] {
            writeln!(out, "{:>9} {title}", kinds.values().sum::<u64>())?;
            kinds.iter().try_for_each(|(kind, count)| writeln!(out, "{count:>15} {kind}"))?;
        }
        let totals = [
            (self.failbacks, "failbacks"),
            (self.committed, "transactions committed"),
            (self.aborted, "transactions aborted"),
            (self.undecided, "transactions of unknown outcome"),
            (self.aborted_by_failover, "transactions aborted by a failover, by partition"),
            (self.acknowledged, "records acknowledged"),
            (self.left_behind, "of them beyond a last mirrored offset, or aborted by a failover"),
            (self.read, "records read"),
            (self.refused, "writes to a mirror topic, none taken"),
            (self.sightings, "group offsets seen on a copy, none ahead of it"),
        ];
        totals.iter().try_for_each(|(count, what)| writeln!(out, "{count:>9} {what}"))
    }
}
