//! The way home: into the stock cluster that was the source.

use std::process::Command;

use kmirror_harness::{ExportedKafka, NewRecord, Port, assert_same_topic, run, wait_for_copy};

use super::*;
use crate::checks::is_on_disk;
use crate::fixtures::{BINARY, attach, numbered};

const OLD_TAIL: &str = "never mirrored";

#[test]
fn a_cluster_that_was_lost_gets_only_what_was_written_since_and_takes_over_again() {
    let (mut home, spare) = (Site::take(), cluster(Release::LATEST, 1).start());
    let (a, b, topics @ [orders, accounts]) =
        (home.client(), spare.client(), ["orders", "accounts"]);
    a.create_topic_on(orders, &[&STOCK], &[]);
    a.create_topic_on(accounts, &[&STOCK], &[("cleanup.policy", "compact")]);
    a.fill(orders, 5000, 1000);
    a.producer(&[]).send(accounts, 0, [NewRecord::value("1").key("k")]);
    let straddling = a.transactional_producer("straddling");
    straddling.send(orders, 0, ["aborted by the failover"]);
    let mut outward = guest(&spare, NODE)
        .set_mirror("isolation.level", "read_uncommitted")
        .mirror(home.address(), "orders,accounts")
        .start();
    outward.wait_for_offset(orders, 0, 5001);
    outward.wait_for_offset(accounts, 0, 1);
    outward.change("pause --mirror default");
    straddling.commit();
    wait_for("the marker", || a.end_offset(orders, 0, Isolation::Committed), |&end| end == 5002);
    a.producer(&[]).send(orders, 0, [OLD_TAIL; 50]);
    a.commit("readers-going-home", orders, 5052);
    STOCK.into_iter().for_each(|id| home.broker_mut(id).kill());

    outward.change("failover --mirror default --all");
    outward.stop();
    let writer = b.transactional_producer("straddling");
    for (value, commits) in [("kept", true), ("dropped", false), ("kept", true)] {
        writer.send(orders, 0, [value]);
        writer.send(accounts, 0, [NewRecord::value(value).key("k")]);
        if commits { writer.commit() } else { writer.abort() }
    }
    b.commit("readers-going-home", orders, 5003);
    home.start_all();
    topics.into_iter().for_each(|topic| _ = wait_for_placements(&a, topic, is_healthy));

    let meter = Meter::before(&spare);
    let mut homeward = guest(&home, NODE).start();
    homeward.create_mirror("back", meter.proxy.address());
    let line = "add --mirror back --topic orders,accounts";
    homeward.ask(line).assert_failure(1, "would cut 51 records");
    let foretold = homeward.change(&format!("{line} --truncate --dry-run"));
    let cuts = topics.map(|topic| foretold.of(topic, 0).cut.clone().unwrap());
    assert_eq!(cuts.each_ref().map(|cut| (cut.offset, cut.records)), [(5001, 50), (0, 1)]);
    assert!(foretold.notes.iter().any(|note| note.contains("copied afresh")));
    assert_eq!(a.end_offset(orders, 0, Isolation::Committed), 5052);
    homeward.change(&format!("{line} --truncate"));
    assert!(is_on_disk(&cuts[0].saved_in, OLD_TAIL));
    topics.into_iter().for_each(|topic| wait_for_copy(&b, &homeward, topic));
    homeward.change("promote --mirror back --all --quiet-period 200ms");
    homeward.stop();

    let fetched = meter.take();
    assert!(fetched < 500_000, "{fetched} bytes of 5 MB have crossed the wire");
    topics.into_iter().for_each(|topic| assert_same_topic(&b, &a, topic));
    assert!(
        home.brokers().iter().all(|broker| !is_on_disk(&broker.partition_dir(orders, 0), OLD_TAIL))
    );
    assert_eq!(a.committed("readers-going-home", orders), Some(5003));
    assert_eq!(
        a.join("readers-going-home", orders, &[("isolation.level", "read_committed")]).receive(1),
        [(0, 5006)]
    );
    let returned = a.transactional_producer("straddling");
    returned.send(orders, 0, ["at home"]);
    returned.commit();
    wait_for("the marker", || a.end_offset(orders, 0, Isolation::Committed), |&end| end == 5010);
}

/// A standalone node to which `topic` has been failed over at offset 10. Both sides have written since.
fn diverged(home: &Cluster, topic: &str) -> Node {
    let a = home.client();
    a.create_topic_on(topic, &[&STOCK], &[]);
    a.producer(&[]).send(topic, 0, numbered(10));
    let spare = blank_node().mirror(home.address(), topic).start();
    spare.wait_for_offset(topic, 0, 10);
    spare.change("failover --mirror default --all");
    (0..2).for_each(|_| _ = a.producer(&[]).send(topic, 0, [OLD_TAIL; 3]));
    (0..4).for_each(|_| _ = spare.client().producer(&[]).send(topic, 0, numbered(3)));
    spare
}

#[track_caller]
fn assert_at_home(home: &Cluster, spare: &Client, node: &Node, topic: &str) {
    wait_for_placements(&home.client(), topic, |one| is_healthy(one) && one.leader == Some(NODE));
    assert_same_records(spare, node, topic);
    for broker in home.brokers() {
        assert!(
            !is_on_disk(&broker.partition_dir(topic, 0), OLD_TAIL),
            "broker {} has the old tail",
            broker.id()
        );
    }
    assert!(is_on_disk(&node.data_dir().join("saved").join(format!("{topic}-0")), OLD_TAIL));
}

/// Fails back a new topic for each step, until `fault` says that there was no such step.
fn at_every_step(fault: impl Fn(&mut Cluster, &mut Node, &str, usize) -> bool) {
    let mut home = Site::take();
    let mut node = guest(&home, NODE).start();
    for step in 0.. {
        let topic = &format!("step-{step}");
        let spare = diverged(&home, topic);
        node.create_mirror(topic, spare.address());
        let line = format!("add --mirror {topic} --topic {topic} --truncate");
        let was_hit = fault(&mut home, &mut node, &line, step);
        wait_for("the failback", || node.ask(&line), |outcome| outcome.code == Some(0));
        node.wait_for_offset(topic, 0, 22);
        home.start_all();
        assert_at_home(&home, &spare.client(), &node, topic);
        node.change(&format!("failover --mirror {topic} --all"));
        if !was_hit {
            assert!(step >= 6, "a failback has only {step} steps");
            return node.stop();
        }
    }
}

#[test]
fn a_node_that_dies_at_any_step_of_a_failback_never_lets_the_old_tail_back() {
    at_every_step(|_, node, line, step| {
        node.crash_during(line, step).then(|| node.start()).is_some()
    });
}

#[test]
fn a_broker_that_dies_at_any_step_of_a_failback_comes_back_without_the_old_tail() {
    at_every_step(|home, node, line, step| {
        node.hold_during(line, step, || home.broker_mut(2 + step as i32 % 2).kill())
    });
}

#[test]
fn a_failback_from_an_exported_cluster_waits_for_min_isr() {
    let (mut home, topic) = (Site::take(), "exported");
    let mut spare = diverged(&home, topic);
    spare.stop();
    let ports = [(); 2].map(|()| Port::reserve());
    let mut export = Command::new(BINARY);
    export.args([
        "export",
        "--listen",
        ports[0].address(),
        "--controller-listen",
        ports[1].address(),
    ]);
    run(export.arg("--data-dir").arg(spare.data_dir())).success();
    let _exported = ExportedKafka::start(Release::LATEST, &spare.data_dir());

    let mut node = guest(&home, NODE).start();
    let a = home.client();
    a.set_topic_config(topic, "min.insync.replicas", "3");
    home.broker_mut(3).stop();
    thread::scope(|scope| {
        let add = scope.spawn(|| attach_with_cut(&node, ports[0].address(), topic));
        let row = node.wait_for_row("the wait", |row| row.error_has("min.insync.replicas needs 3"));
        assert!(
            row.is("PREPARING") && is_on_disk(&home.broker(1).partition_dir(topic, 0), OLD_TAIL)
        );
        home.start_all();
        add.join().unwrap();
    });
    assert_at_home(&home, &Client::connect(ports[0].address()), &node, topic);
    node.stop();
}

fn attach_with_cut(node: &Node, address: &str, topic: &str) {
    node.create_mirror("back", address);
    let cut = node
        .change(&format!("add --mirror back --topic {topic} --truncate"))
        .of(topic, 0)
        .cut
        .clone()
        .unwrap();
    assert_eq!((cut.offset, cut.records), (10, 6));
}

#[test]
fn a_source_that_loses_its_tail_is_followed_after_a_cut_in_a_new_epoch_and_a_chain_goes_on() {
    let (home, topic) = (Site::take(), "rewound");
    let (mut source, origin) = crate::fixtures::node_with(topic, 1);
    origin.producer(&[]).send(topic, 0, numbered(10));
    source.stop();
    let backup = source.data_dir().with_file_name("backup");
    run(Command::new("cp").arg("-a").arg(source.data_dir()).arg(&backup)).success();
    source.start();
    origin.producer(&[]).send(topic, 0, [OLD_TAIL; 5]);
    let mut node = guest(&home, NODE).start();
    attach(&node, "east", source.address(), topic);
    node.wait_for_offset(topic, 0, 15);

    source.stop();
    std::fs::remove_dir_all(source.data_dir()).unwrap();
    std::fs::rename(backup, source.data_dir()).unwrap();
    source.start();
    assert!(node.wait_for_state(topic, 0, "FAILED").error_has("lost its tail"));
    node.change("recover --mirror east --truncate");
    origin.producer(&[]).send(topic, 0, numbered(8));
    assert_at_home(&home, &origin, &node, topic);

    let third = blank_node().mirror(home.address(), topic).start();
    assert_same_records(&origin, &third, topic);
    assert_eq!(third.client().topic_config(topic, "max.message.bytes").unwrap(), "1048588");
    node.stop();
}
