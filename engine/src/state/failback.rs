//! Decides how much of a local log may stay when its topic is mirrored from another cluster.

use super::{CutOrder, LmoRecord};
use crate::protocol::admin::LastMirroredOffset;

/// What is known about one partition on both sides.
pub struct Evidence<'a> {
    /// This node's last failover from the new source, for the same topic there.
    pub own: Option<LmoRecord>,
    /// The new source's last failover from this node, for the same topic here.
    pub theirs: Option<&'a LastMirroredOffset>,
    /// Where the local log's records of their `source_epoch` end, if it has that very epoch.
    pub epoch_end: Option<i64>,
    /// The two sides compact on their own, so neither is a prefix of the other for long.
    pub compacted: bool,
}

impl Evidence<'_> {
    /// How many failovers there have been between the two.
    pub fn failovers(&self) -> u32 {
        self.own.map(|own| own.failover).max(self.theirs.map(|theirs| theirs.failover)).unwrap_or(0)
    }

    /// The cut, or why the log has to be copied afresh.
    pub fn cut(&self) -> Result<CutOrder, &'static str> {
        let order = |end, epoch: Option<i32>| {
            Ok(CutOrder { source_epoch: Some(epoch.unwrap_or(-1)), ..CutOrder::at(Some(end)) })
        };
        let theirs =
            self.theirs.filter(|theirs| self.own.is_none_or(|own| theirs.failover > own.failover));
        match (theirs, self.own) {
            (None, None) => Err(
                "there is no record of a failover between the two clusters, so the topic is copied \
                afresh; offsets that MirrorMaker 2 has written do not line up with the source's",
            ),
            _ if self.compacted => Err("a compacted topic is copied afresh"),
            (Some(theirs), _) => {
                let epoch_end = self.epoch_end.ok_or(
                    "the local log lacks the leader epoch of the failover, so it is copied afresh",
                )?;
                order(theirs.offset.min(epoch_end), theirs.leader_epoch)
            }
            (None, Some(own)) => order(own.offset, own.source_epoch),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(
        own: Option<u32>,
        theirs: Option<u32>,
        epoch_end: Option<i64>,
        compacted: bool,
    ) -> Option<i64> {
        let own = own.map(|failover| LmoRecord {
            offset: 100,
            source_epoch: Some(1),
            source_topic_id: None,
            failover,
        });
        let theirs = theirs.map(|failover| LastMirroredOffset {
            partition: 0,
            source_cluster_id: String::new(),
            source_topic_id: None,
            offset: 150,
            source_epoch: Some(7),
            leader_epoch: Some(7),
            failover,
        });
        Evidence { own, theirs: theirs.as_ref(), epoch_end, compacted }.cut().ok()?.end
    }

    #[test]
    fn the_later_failover_wins() {
        assert_eq!(end(Some(1), Some(2), Some(200), false), Some(150));
        assert_eq!(end(Some(3), Some(2), Some(200), false), Some(100));
    }

    #[test]
    fn a_log_that_lost_the_end_of_the_epoch_is_cut_there() {
        assert_eq!(end(None, Some(1), Some(120), false), Some(120));
    }

    #[test]
    fn without_proof_everything_is_copied_afresh() {
        assert_eq!(
            [
                end(None, None, None, false),
                end(None, Some(1), None, false),
                end(Some(1), None, None, true)
            ],
            [None; 3]
        );
    }
}
