//! Offsets never run ahead of the outputs that an application wrote before it committed them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kafka_protocol::messages::ApiKey;
use kmirror_harness::{
    Action, Client, Isolation, NewRecord, Node, Proxy, Record, SharedCluster, wait_until,
};

use crate::checks::wait_for_syncs;
use crate::fixtures::{self, blank_node, numbered, source_with};

const INPUTS: i64 = 200;
const STEP: usize = 10;

/// An application that has turned every input into an output, and a node that is far behind on
/// the outputs alone.
struct Pipeline {
    group: &'static str,
    input: String,
    output: String,
    source: Client,
    node: Node,
    proxy: Proxy,
    _kafka: SharedCluster,
}

impl Pipeline {
    fn run(group: &'static str) -> Self {
        let [input, output] = ["in", "out"].map(|side| format!("{group}-{side}"));
        let (kafka, source) = source_with(&input, 1);
        source.create_topic(&output, 1, &[]);
        let proxy = Proxy::start(&kafka);
        let node = blank_node().mirror(proxy.address(), &format!("{input},{output}")).start();
        let reads = count_reads(&proxy, format!("{group} at {INPUTS}"));
        let pipeline = Self { group, input, output, source, node, proxy, _kafka: kafka };
        let Self { input, output, source, node, .. } = &pipeline;

        source.producer(&[]).send(input, 0, numbered(INPUTS as usize));
        let inputs = source.read(input, 0, Isolation::Committed);
        let producer = source.producer(&[]);
        for (step, records) in inputs.records.chunks(STEP).enumerate() {
            let keyed = |record: &Record| {
                NewRecord::value("").key(record.offset.to_string()).padded(20_000)
            };
            producer.send(output, 0, records.iter().map(keyed));
            let next = records[STEP - 1].offset + 1;
            source.try_commit(&[group], input, next, &format!("{group} at {next}")).unwrap();
            if step == 0 {
                node.wait_for_offset(output, 0, next);
                node.client().wait_for_commit(group, input, 0, next);
                fixtures::throttle_all_but(node, input, 10_000);
            }
        }
        // Rounds do not overlap, so a second read shows that the node has dealt with the first.
        wait_until("the last commit to be read", || reads.load(Ordering::Relaxed) > 1);
        let holder = format!("{output}-0");
        node.wait_for_status(input, 0, |row| row.offsets_held_back_by.as_ref() == Some(&holder));
        pipeline
    }

    fn outputs_copied(&self) -> i64 {
        self.node.client().end_offset(&self.output, 0, Isolation::Committed)
    }
}

/// Counts the answers about offsets that hold `metadata`.
fn count_reads(proxy: &Proxy, metadata: String) -> Arc<AtomicUsize> {
    let reads = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&reads);
    proxy.intercept(move |response| {
        if response.api_key == ApiKey::OffsetFetch as i16 && response.find(&metadata).is_some() {
            counter.fetch_add(1, Ordering::Relaxed);
        }
        Action::Forward
    });
    reads
}

#[test]
fn after_a_failover_no_input_lacks_its_output() {
    let Pipeline { group, input, output, node, .. } = &Pipeline::run("relay");
    node.change("failover --mirror default --all");
    let copy = node.client();
    let outputs = copy.read(output, 0, Isolation::Committed).records;
    let mut done: Vec<i64> =
        outputs.iter().map(|record| record.key.as_ref().unwrap().parse().unwrap()).collect();
    assert!(done.len() < INPUTS as usize, "the outputs were not behind");

    let resumed_at = copy.committed(group, input).unwrap();
    assert!(resumed_at >= STEP as i64);
    let member = copy.join(group, input, &[("auto.offset.reset", "none")]);
    done.extend(member.receive((INPUTS - resumed_at) as usize).iter().map(|&(_, offset)| offset));
    assert_eq!((0..INPUTS).find(|offset| !done.contains(offset)), None);
}

#[test]
fn a_failover_with_the_latest_offsets_takes_them_although_outputs_are_missing() {
    let pipeline = Pipeline::run("hasty");
    pipeline.node.change("failover --mirror default --all --offsets latest");
    assert!(pipeline.outputs_copied() < INPUTS);
    assert_eq!(pipeline.node.client().committed("hasty", &pipeline.input), Some(INPUTS));
}

#[test]
fn held_offsets_arrive_once_the_outputs_have() {
    let pipeline = Pipeline::run("patient");
    let Pipeline { group, input, node, .. } = &pipeline;
    assert!(node.client().committed(group, input) <= Some(pipeline.outputs_copied()));
    node.change("alter --delete mirror.replication.throttled.rate");
    node.client().wait_for_commit(group, input, 0, INPUTS);
    assert_eq!(pipeline.outputs_copied(), INPUTS);
    node.wait_for_status(input, 0, |row| row.offsets_held_back_by.is_none());
}

#[test]
fn a_paused_partition_holds_no_offsets_back() {
    let pipeline = Pipeline::run("halted");
    let Pipeline { group, input, output, node, .. } = &pipeline;
    node.change(&format!("pause --mirror default --topic {output}"));
    node.client().wait_for_commit(group, input, 0, INPUTS);
    assert!(pipeline.outputs_copied() < INPUTS);
}

#[test]
fn failing_over_topic_by_topic_from_a_silent_source_releases_no_offsets() {
    let Pipeline { group, input, output, node, proxy, .. } = &Pipeline::run("stepwise");
    proxy.intercept(|_| Action::Withhold);
    node.wait_for_status(input, 0, |row| row.lag.is_none());
    for topic in [output, input] {
        node.change(&format!("failover --mirror default --topic {topic}"));
    }
    let copy = node.client();
    let outputs = copy.end_offset(output, 0, Isolation::Committed);
    assert!(outputs < INPUTS && copy.committed(group, input) <= Some(outputs));
}

#[test]
fn a_partition_on_its_first_copy_holds_no_offsets_back() {
    let (kafka, source) = source_with("newcomer", 1);
    source.fill("newcomer", 400, 10_000);
    source.create_topic("newcomer-not", 1, &[]);
    source.fill("newcomer-not", 10, 10);
    let node = blank_node().mirror(kafka.address(), "newcomer-not").start();
    node.wait_for_offset("newcomer-not", 0, 10);
    fixtures::throttle_all_but(&node, "newcomer-not", 10_000);
    node.change("add --mirror default --topic newcomer");
    wait_for_syncs(&node, "newcomer");
    source.commit("newcomer", "newcomer-not", 7);
    node.client().wait_for_commit("newcomer", "newcomer-not", 0, 7);
    assert!(node.wait_for_state("newcomer", 0, "MIRRORING").destination_offset < Some(400));
}
