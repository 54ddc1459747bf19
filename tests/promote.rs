//! Promotion: a failover that loses nothing, or does not happen.

use std::thread;
use std::time::Duration;

use kmirror_harness::{Action, Isolation, Node, Proxy, assert_mirrored, assert_same_view};

use crate::checks::{assert_read_only, assert_unchanged_by, stored_state, write_once};
use crate::fixtures::{mirror, source_with};

#[test]
fn nothing_is_lost_under_a_writer_that_stops() {
    let (kafka, source) = source_with("promoted", 2);
    let proxy = Proxy::start(&kafka);
    // The copy is always a little behind.
    proxy.intercept(|response| {
        if response.is_fetch() {
            thread::sleep(Duration::from_millis(200));
        }
        Action::Forward
    });
    let node = mirror(proxy.address(), "promoted").start();
    let load = source.start_load("promoted", 1000, 100);
    let wait_for_more_than =
        |offset| node.wait_for_status("promoted", 1, |row| row.destination_offset > Some(offset));
    let seen = wait_for_more_than(0).destination_offset.unwrap();

    let (report, written) = thread::scope(|scope| {
        let promote = || node.change("promote --mirror default --all --quiet-period 3s");
        let promotion = scope.spawn(promote);
        assert!(wait_for_more_than(seen + 500).is("MIRRORING"));
        let written = load.stop();
        (promotion.join().unwrap(), written)
    });
    let ends = [0, 1].map(|partition| {
        let entry = report.of("promoted", partition);
        assert_eq!((&*entry.state, entry.known_lag), ("STOPPED", Some(0)));
        assert_same_view(&source, &node.client(), "promoted", partition, Isolation::Committed);
        entry.last_mirrored_offset.unwrap()
    });
    assert_eq!(ends[0] + ends[1], written as i64);
    assert_eq!(write_once(&node, "promoted", "local"), Ok(ends[0]));

    // A repeat has seen nothing of the source, so it cannot vouch for an earlier failover.
    let doubts = [report, node.change("promote --mirror default --all")]
        .map(|report| report.notes.iter().any(|note| note.contains("promoted had begun before")));
    assert_eq!(doubts, [false, true]);
}

fn assert_promotion_times_out(node: &Node, topic: &str, quiet_period: &str) {
    let before = stored_state(node);
    node.ask(&format!("promote --mirror default --all --quiet-period {quiet_period} --timeout 3s"))
        .assert_failure(1, topic);
    assert_eq!(stored_state(node), before);
    assert!(node.describe().iter().all(|status| status.is("MIRRORING")));
    assert_read_only(node, topic);
}

#[test]
fn under_a_writer_that_goes_on_it_times_out_and_even_quiet_topics_stay_mirrored() {
    let (kafka, source) = source_with("restless", 1);
    source.create_topic("restful", 1, &[]);
    let node = mirror(kafka.address(), "restless,restful").start();
    let load = source.start_load("restless", 200, 10);
    assert_mirrored(&source, &node, "restful");
    node.wait_for_status("restless", 0, |status| status.destination_offset > Some(0));

    assert_promotion_times_out(&node, "restless", "2s");
    assert_read_only(&node, "restful");
    load.stop();
    source.fill("restless", 10, 10);
    assert_mirrored(&source, &node, "restless");
}

#[test]
fn a_source_that_cannot_be_reached_does_not_count_as_quiet() {
    let (kafka, source) = source_with("unheard", 1);
    let mut proxy = Proxy::start(&kafka);
    let node = mirror(proxy.address(), "unheard").start();
    node.wait_for_status("unheard", 0, |status| status.lag == Some(0));
    proxy.close();
    source.fill("unheard", 10, 10);
    assert_unchanged_by(&node, || assert_promotion_times_out(&node, "unheard", "500ms"));
}

#[test]
fn an_open_transaction_is_waited_for_even_if_its_records_are_copied() {
    let (kafka, source) = source_with("undecided", 1);
    let producer = source.transactional_producer("undecided");
    producer.send("undecided", 0, ["open"]);
    let node = mirror(kafka.address(), "undecided")
        .set_mirror("isolation.level", "read_uncommitted")
        .start();
    node.wait_for_offset("undecided", 0, 1);
    assert_promotion_times_out(&node, "undecided", "500ms");

    producer.commit();
    let report = node.change("promote --mirror default --topic undecided --quiet-period 500ms");
    assert_eq!(report.of("undecided", 0).aborted_transactions, []);
    assert_eq!(node.client().read("undecided", 0, Isolation::Committed).values(), ["open"]);
}
