//! The node as a Kafka endpoint: it answers readers as the source would.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{ApiKey, FetchRequest, FetchResponse, TopicName};
use kmirror_harness::{
    Cluster, Isolation, NewRecord, Node, OffsetSpec, PATIENCE, Release, Tool, Wire,
    assert_mirrored, kcat, run_briefly,
};

use crate::fixtures::{self, CODECS, mirror, small_copy, source_with};

/// The last version that names topics rather than giving their IDs.
const FETCH_VERSION: i16 = 12;

fn fetch(topic: &'static str, offset: i64, max_wait: Duration) -> FetchRequest {
    let partition =
        FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(1 << 20);
    let topic =
        FetchTopic::default().with_topic(TopicName(topic.into())).with_partitions(vec![partition]);
    FetchRequest::default()
        .with_max_wait_ms(max_wait.as_millis() as i32)
        .with_min_bytes(1)
        .with_topics(vec![topic])
}

fn only_partition(mut response: FetchResponse) -> PartitionData {
    response.responses.remove(0).partitions.remove(0)
}

fn record_bytes(partition: &PartitionData) -> usize {
    partition.records.as_ref().map_or(0, |records| records.len())
}

#[test]
fn list_offsets_answers_as_the_source_does() {
    let (kafka, source) = source_with("listed", 1);
    // Within a batch time goes back and forth, and the greatest is never in the last record.
    for (codec, base) in CODECS.into_iter().zip([1000, 2000, 5000, 3000, 4000]) {
        let records =
            [10, 30, 20, 90, 40].map(|ms| NewRecord::value("v").padded(2000).at(base + ms));
        source.producer(&[("compression.type", codec)]).send("listed", 0, records);
    }
    let open = source.transactional_producer("listed");
    open.send("listed", 0, [NewRecord::value("open").at(1)]);
    source.delete_records("listed", 0, 2);
    let node = mirror(kafka.address(), "listed")
        .set("log.segment.bytes", "20000")
        .set_mirror("isolation.level", "read_uncommitted")
        .start();
    node.wait_for_offset("listed", 0, 26);

    let copy = node.client();
    assert_eq!(Isolation::BOTH.map(|level| copy.end_offset("listed", 0, level)), [25, 26]);
    let times = (0..=6).flat_map(|second| [0, 10, 11, 25, 31, 90, 91].map(|ms| second * 1000 + ms));
    let ends = Isolation::BOTH.map(OffsetSpec::Latest);
    let specs = [OffsetSpec::Earliest, OffsetSpec::MaxTimestamp].into_iter().chain(ends);
    for spec in specs.chain(times.map(OffsetSpec::Time)) {
        let [expected, copied] = [&source, &copy].map(|side| side.list_offset("listed", 0, spec));
        assert_eq!(expected, copied, "{spec:?}");
    }
    open.abort();
}

#[test]
fn a_search_by_time_looks_inside_batches_of_every_codec() {
    let (kafka, source) = source_with("searched", 1);
    for (codec, batch) in CODECS.into_iter().zip(0..) {
        let records = (0..10).map(|n| NewRecord::value("v").at(1000 + 10 * (10 * batch + n)));
        source.producer(&[("compression.type", codec)]).send("searched", 0, records);
    }
    fixtures::write_append_time(&source, "searched-append-time");
    let node = mirror(kafka.address(), "searched.*").start();
    assert_mirrored(&source, &node, "searched");
    assert_mirrored(&source, &node, "searched-append-time");

    let copy = node.client();
    for offset in 0..50 {
        let time = 1000 + 10 * offset;
        let found = copy.list_offset("searched", 0, OffsetSpec::Time(time - 5));
        assert_eq!((found.offset, found.timestamp), (offset, time));
    }
    let appended = source.read("searched-append-time", 0, Isolation::Committed).records;
    for spec in [OffsetSpec::Time(appended[5].timestamp), OffsetSpec::MaxTimestamp] {
        let [expected, copied] =
            [&source, &copy].map(|side| side.list_offset("searched-append-time", 0, spec));
        assert_eq!(expected, copied, "{spec:?}");
    }
}

#[test]
fn a_fetch_at_the_end_waits_for_its_deadline_or_for_a_record() {
    let (_kafka, source, node) = small_copy("polled");
    let mut patient = Wire::connect(node.address());
    let start = Instant::now();
    patient.send(FETCH_VERSION, &fetch("polled", 10, PATIENCE));

    let wait = Duration::from_millis(300);
    let answer = Wire::connect(node.address()).call(FETCH_VERSION, &fetch("polled", 10, wait));
    assert!(start.elapsed() >= wait);
    assert_eq!(record_bytes(&only_partition(answer)), 0);

    source.producer(&[]).send("polled", 0, ["wake up"]);
    let answer = only_partition(patient.receive::<FetchRequest>(FETCH_VERSION));
    assert!(start.elapsed() < PATIENCE / 2);
    assert!(record_bytes(&answer) > 0 && answer.high_watermark == 11, "{answer:?}");
}

#[test]
fn every_fetch_version_by_topic_name_gives_records_and_errors() {
    let (_kafka, _source, node) = small_copy("versions");
    let mut wire = Wire::connect(node.address());
    for version in 4..=FETCH_VERSION {
        let mut ask = |topic, offset| {
            only_partition(wire.call(version, &fetch(topic, offset, Duration::ZERO)))
        };
        let answer = ask("versions", 0);
        assert_eq!(
            (answer.error_code, answer.high_watermark, answer.last_stable_offset),
            (0, 10, 10)
        );
        assert!(record_bytes(&answer) > 0);
        assert_eq!(ask("versions", 11).error_code, ResponseError::OffsetOutOfRange.code());
        assert_eq!(ask("absent", 0).error_code, ResponseError::UnknownTopicOrPartition.code());
    }
}

#[test]
fn stock_tools_list_and_read_the_copy() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    fixtures::write_trimmed(&source, "tooled");
    let node = mirror(kafka.address(), "tooled").start();
    assert_mirrored(&source, &node, "tooled");

    let listing = kcat(node.address(), &["-L"]).success();
    assert!(listing.contains(node.address()), "{listing}");
    assert!(listing.contains(r#"topic "tooled" with 1 partitions"#), "{listing}");
    let run = |tool: Tool, options: &[&str]| {
        let target = ["--bootstrap-server", node.address(), "--topic", "tooled"];
        run_briefly(tool.command().args(target).args(options)).success()
    };
    assert_eq!(run(Tool::GetOffsets, &[]), "tooled:0:30\n");
    let first_two = ["--partition", "0", "--offset", "earliest", "--max-messages", "2"];
    assert_eq!(run(Tool::ConsoleConsumer, &first_two), "3\n4\n");
}

/// Sends `bytes`, and waits for the node to close the connection.
fn send_until_closed(node: &Node, bytes: &[u8], then_hang_up: bool) {
    let mut stream = TcpStream::connect(node.address()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes).unwrap();
    if then_hang_up {
        // This fails if the node was quicker.
        let _ = stream.shutdown(Shutdown::Write);
    }
    if let Err(error) = stream.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "after {bytes:02x?}");
    }
}

#[test]
fn a_client_that_is_not_kafka_is_named_and_disconnected() {
    let (_kafka, source, mut node) = small_copy("strangers");
    send_until_closed(&node, b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", false);
    node.wait_for_log("HTTP");
    send_until_closed(&node, b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", false);
    node.wait_for_log("TLS");
    let unknown_api = b"\0\0\0\x0a\x03\xe7\0\0\0\0\0\x01\xff\xff";
    for bytes in [&[0xff; 16][..], b"\x7f\xff\xff\xff\0\0\0\0", unknown_api] {
        send_until_closed(&node, bytes, false);
    }
    assert_mirrored(&source, &node, "strangers");
}

#[test]
fn malformed_requests_harm_neither_the_node_nor_other_clients() {
    let (_kafka, source, node) = small_copy("malformed");
    let mut unfinished = TcpStream::connect(node.address()).unwrap();
    unfinished.write_all(b"\0\0\x10\0half a request").unwrap();

    let mut random = fastrand::Rng::with_seed(1);
    let reads = [ApiKey::Fetch, ApiKey::ListOffsets, ApiKey::OffsetForLeaderEpoch];
    for api in reads.into_iter().chain([ApiKey::ApiVersions, ApiKey::Metadata]) {
        for version in (0..20_i16).cycle().take(200) {
            let mut frame = [(api as i16).to_be_bytes(), version.to_be_bytes()].concat();
            frame.extend(b"\0\0\0\x01\xff\xff");
            // These bytes make counts and lengths that are zero, small, huge and negative.
            let body =
                (0..random.usize(..80)).map(|_| [0, 0, 0, 1, 2, 0x7f, 0xff][random.usize(..7)]);
            frame.extend(body);
            send_until_closed(
                &node,
                &[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat(),
                true,
            );
        }
    }
    source.fill("malformed", 10, 10);
    assert_mirrored(&source, &node, "malformed");
}
