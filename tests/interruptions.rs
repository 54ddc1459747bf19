//! A node that dies at each step of failover, promotion, failback and recovery.

use kmirror_harness::{
    Isolation, Node, assert_mirrored, assert_same_logs, assert_same_records, read_batches, wait_for,
};

use crate::checks::{assert_read_only, committed_values, is_on_disk, write_once};
use crate::fixtures::{self, mirror, node_with, source_with};

/// Far more than any command has, so that a countdown that never ends fails the test.
const STEPS_MAX: usize = 100;

/// The state in the one row of a mirror that has no topics.
const NOT_ADDED: &str = "UNKNOWN";

/// A command that takes every partition of a topic from one state to another.
struct Move<'a> {
    line: &'a str,
    topic: &'a str,
    from: &'a str,
    to: &'a str,
}

impl Move<'_> {
    /// For each step, prepares a node, lets it die there and brings it to the new state. `verify`
    /// is told whether the node acknowledged the write `probe` just after its restart.
    fn interrupt_everywhere<T>(
        &self,
        prepare: impl Fn() -> (Node, T),
        verify: impl Fn(&mut Node, T, bool),
    ) {
        let mut finished_alone = Vec::new();
        for step in 0..STEPS_MAX {
            let (mut node, context) = prepare();
            if !node.crash_during(self.line, step) {
                // Once the wish is stored, nobody has to repeat it.
                assert!(finished_alone.is_sorted(), "{finished_alone:?}");
                assert_eq!(finished_alone.last(), Some(&true));
                return verify(&mut node, context, false);
            }
            eprintln!("died at step {step}");
            node.start();
            let acknowledged = write_once(&node, self.topic, "probe").is_ok();
            let state = self.settled_state(&node);
            let writable = ["STOPPED", NOT_ADDED].contains(&state);
            assert!(writable || !acknowledged, "a write was taken in {state}");
            finished_alone.push(state == self.to);
            if state == self.from {
                node.change(self.line);
            }
            verify(&mut node, context, acknowledged);
        }
        panic!("{} has no last step", self.line);
    }

    /// Waits until all partitions are in the old state, or all in the new one.
    fn settled_state(&self, node: &Node) -> &str {
        let probe = || {
            let rows = node.describe();
            let all_in = |state: &&str| rows.iter().all(|row| row.is(state));
            ([self.from, self.to].into_iter().find(all_in), rows)
        };
        wait_for("the node to settle", probe, |(state, _)| state.is_some()).0.unwrap()
    }
}

/// Asserts that the topic is failed over at `offset`, and keeps `mirrored` and every later write.
fn assert_failed_over(node: &mut Node, topic: &str, offset: i64, mirrored: &[&str], probed: bool) {
    write_once(node, topic, "local").unwrap();
    let report = node.change("failover --mirror default --all");
    assert_eq!(report.of(topic, 0).last_mirrored_offset, Some(offset));
    node.kill_and_start();
    let local = if probed { &["probe", "local"][..] } else { &["local"] };
    assert_eq!(committed_values(node, topic), [mirrored, local].concat());
}

#[test]
fn a_failover_killed_at_any_step_finishes_with_one_marker_and_the_same_offset() {
    let topic = "interrupted-failover";
    let (kafka, source) = source_with(topic, 2);
    let _open = fixtures::write_unfinished(&source, topic);
    let prepare = || {
        let builder = mirror(kafka.address(), topic);
        let node = builder.set_mirror("isolation.level", "read_uncommitted").start();
        node.wait_for_offset(topic, 0, 9);
        (node, ())
    };
    let line = "failover --mirror default --all";
    let failover = Move { line, topic, from: "MIRRORING", to: "STOPPED" };
    failover.interrupt_everywhere(prepare, |node, (), probed| {
        assert_failed_over(node, topic, 7, &["committed", "plain"], probed);
        let batches = read_batches(&node.partition_dir(topic, 0));
        let markers = batches.iter().filter(|batch| batch.is_control());
        assert_eq!(Vec::from_iter(markers.map(|batch| batch.base_offset)), [5, 6, 7]);
        assert!(is_on_disk(&node.data_dir(), "just begun"), "the cut was not saved");
    });
}

#[test]
fn a_promotion_killed_at_any_step_finishes_with_everything_that_the_source_had() {
    let topic = "interrupted-promotion";
    let (kafka, source) = source_with(topic, 2);
    source.producer(&[]).send(topic, 0, ["first", "second"]);
    let prepare = || {
        let node = mirror(kafka.address(), topic).set_mirror("fetch.max.wait.ms", "20").start();
        node.wait_for_offset(topic, 0, 2);
        (node, ())
    };
    let line = "promote --mirror default --all --quiet-period 50ms";
    let promotion = Move { line, topic, from: "MIRRORING", to: "STOPPED" };
    promotion.interrupt_everywhere(prepare, |node, (), probed| {
        assert_failed_over(node, topic, 2, &["first", "second"], probed);
    });
}

#[test]
fn a_failback_killed_at_any_step_finishes_with_equal_logs_and_the_cut_saved() {
    let prepare = || {
        let (home, _) = node_with("orders", 2);
        write_once(&home, "orders", "shared").unwrap();
        let away = mirror(home.address(), "orders").start();
        away.wait_for_offset("orders", 0, 1);
        away.change("failover --mirror default --all");
        write_once(&home, "orders", "stranded").unwrap();
        write_once(&away, "orders", "away").unwrap();
        home.create_mirror("peer", away.address());
        (home, away)
    };
    let line = "add --mirror peer --topic orders --truncate";
    let failback = Move { line, topic: "orders", from: NOT_ADDED, to: "MIRRORING" };
    failback.interrupt_everywhere(prepare, |home, away, probed| {
        assert_read_only(home, "orders");
        assert_same_logs(&away, home, "orders");
        assert!(is_on_disk(&home.data_dir(), "stranded"), "the cut was not saved");
        assert_eq!(is_on_disk(&home.data_dir(), "probe"), probed);
    });
}

#[test]
fn a_recovery_killed_at_any_step_finishes_with_the_new_topic_and_the_old_one_saved() {
    let prepare = || {
        let (origin, source) = node_with("orders", 1);
        write_once(&origin, "orders", "only copy").unwrap();
        let mut node = mirror(origin.address(), "orders").start();
        assert_mirrored(&source, &node, "orders");
        fixtures::fail_by_recreating(&source, &mut node, "orders");
        (node, origin)
    };
    let line = "recover --mirror default --truncate";
    let recovery = Move { line, topic: "orders", from: "FAILED", to: "MIRRORING" };
    recovery.interrupt_everywhere(prepare, |node, origin, _| {
        assert_same_records(&origin.client(), node, "orders");
        assert_eq!(node.client().end_offset("orders", 0, Isolation::Committed), 6);
        assert!(is_on_disk(&node.data_dir(), "only copy"), "the cut was not saved");
    });
}
