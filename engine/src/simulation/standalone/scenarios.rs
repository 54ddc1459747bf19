//! Histories that are too rare to be left to the seeds of a test run.

use std::path::Path;
use std::time::Duration;

use super::World;
use super::command::{Command, OF_KAFKA, Verb};
use crate::batch::Outcome;
use crate::simulation::batches::Kind;
use crate::simulation::history::pause;
use crate::simulation::kafka::{Kafka, ORDERS, Partition, Place, TABLE};
use crate::simulation::promises::Verdict;
use crate::simulation::{scratch, simulate};
use crate::state::PartitionState;

const PLACE: Place = (ORDERS, 0);
const ADD: Verb = Verb::Add { truncate: false };
const RECOVER: Verb = Verb::Recover { truncate: true };

/// Plays `history` on a node whose source has a plain batch and a committed transaction.
fn play(is_compacted: bool, history: impl AsyncFnOnce(&World) -> Verdict + Send + 'static) {
    let workload = async move |_, root: &Path| {
        let mut kafka = Kafka { has_small_segments: is_compacted, ..Kafka::default() };
        kafka.topic_mut(ORDERS).tombstone_life = is_compacted.then_some(Duration::from_hours(24));
        kafka.topic_mut(TABLE);
        kafka.topic_mut(ORDERS).partitions.push(Partition::new(0));
        kafka.create(ORDERS);
        kafka.write(PLACE, -1, Kind::Plain);
        kafka.write(PLACE, 1, Kind::Transactional);
        kafka.end_transaction(PLACE, 1, Outcome::Commit);
        let world = World::start(kafka, 1, root).await?;
        world.act(ADD).await?;
        history(&world).await
    };
    let (verdict, history) = simulate(0, scratch().path(), workload);
    assert_eq!(verdict, Ok(()), "{}", history.lines.join("\n"));
}

impl World {
    async fn act(&self, verb: Verb) -> Verdict {
        self.order(Command { node: 0, verb, mirror: OF_KAFKA, topic: None }).await?;
        self.wait().await
    }

    async fn wait(&self) -> Verdict {
        pause(5000..=5000).await;
        self.look().await
    }

    /// The source loses its last `batches`, and gets as many offsets again. Returns its end.
    fn fork(&self, batches: usize) -> i64 {
        let kafka = &mut *self.kafka.borrow_mut();
        let end = kafka.partition(PLACE).end;
        kafka.partition_mut(PLACE).elect_uncleanly(0, batches);
        while kafka.partition(PLACE).end < end {
            kafka.end_transaction(PLACE, 2, Outcome::Abort);
        }
        end
    }

    fn assert_failed(&self, words: &str) {
        let row = &self.seen.borrow()[&(0, PLACE)].row;
        let is_so = row.error_message.as_ref().is_some_and(|error| error.contains(words));
        assert!(row.state == PartitionState::Failed && is_so, "{row:?}");
    }

    fn check_copy(&self) -> Verdict {
        self.find_laggard().map_or(Ok(()), |(verdict, _)| verdict)
    }
}

#[test]
fn a_cut_below_the_known_epochs_does_not_join_two_histories() {
    play(false, async |world| {
        world.act(Verb::Failover).await?;
        world.act(ADD).await?;
        world.fork(1);
        world.wait().await?;
        world.assert_failed("lost its tail");
        world.fork(3);
        world.act(RECOVER).await?;
        world.check_copy()
    });
}

#[test]
fn a_transaction_that_the_source_has_lost_and_deleted_does_not_hold_readers_unnoticed() {
    play(false, async |world| {
        let end = world.fork(2);
        world.kafka.borrow_mut().partition_mut(PLACE).delete_before(end - 1);
        world.wait().await?;
        world.act(RECOVER).await?;
        world.assert_failed("has no marker");
        world.act(RECOVER).await?;
        world.check_copy()
    });
}

#[test]
fn a_cut_that_compaction_has_deepened_takes_the_commits_down_with_it() {
    play(true, async |world| {
        let end_and_commit = || {
            let seen = &world.seen.borrow()[&(0, PLACE)];
            (seen.log.end, seen.commit.as_ref().unwrap().offset)
        };
        world.kafka.borrow_mut().commit(PLACE);
        world.wait().await?;
        assert!(end_and_commit().1 > 0);
        (0..40).for_each(|_| world.kafka.borrow_mut().write(PLACE, -1, Kind::Plain));
        pause(500..=500).await;
        world.fork(30);
        pause(700..=700).await;
        world.toggle_saving(0);
        world.act(RECOVER).await?;
        world.act(Verb::Pause).await?;
        world.toggle_saving(0);
        world.wait().await?;
        assert_eq!(end_and_commit(), (0, 0));
        Ok(())
    });
}
