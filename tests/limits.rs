//! Clients that ask for too much are refused, and the node goes on within its memory.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream};
use std::{fs, thread};

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    ApiVersionsRequest, FetchRequest, ProduceRequest, ProduceResponse, TopicName,
};
use kafka_protocol::protocol::{Decodable, Encodable};
use kmirror_harness::{
    Node, NodeBuilder, PATIENCE, Port, RawBatch, Wire, assert_mirrored, wait_until,
};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::fixtures::{blank_node, node_with, source_with};
use crate::guarded::guarded_node;

const RECEIVE_TIMEOUT: &str = "mirror.request.receive.timeout.ms";
const TOO_SLOW: &str = "arrives too slowly";
/// The largest that zstd decoders take.
const WINDOW_LOG_MAX: u8 = 27;

/// Connects from `127.0.0.HOST`, and sends `bytes`, or as many as the node takes.
fn send_from(host: u8, address: &str, bytes: &[u8]) -> TcpStream {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)
            .unwrap();
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, host), 0)).unwrap();
    net::connect(&socket, &address.parse::<SocketAddr>().unwrap()).unwrap();
    let mut stream = TcpStream::from(socket);
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    let _ = stream.write_all(bytes);
    stream
}

fn send(address: &str, bytes: &[u8]) -> TcpStream {
    send_from(1, address, bytes)
}

fn is_answered(mut stream: TcpStream) -> bool {
    stream.read(&mut [0]).is_ok_and(|count| count == 1)
}

#[track_caller]
fn assert_closed(mut stream: TcpStream) {
    let read = stream.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(read, Ok(0) | Err(ErrorKind::ConnectionReset)), "{read:?}");
}

/// The start of a request that claims to have `size` bytes. The version has no tagged fields.
fn header(size: usize, key: u8, version: u8) -> Vec<u8> {
    [(size as u32).to_be_bytes(), [0, key, 0, version], [0; 4]]
        .concat()
        .into_iter()
        .chain([0xff; 2])
        .collect()
}

/// A valid request of `size` bytes, or its first `sent`. ApiVersions may have any body.
fn padded(size: usize, sent: usize) -> Vec<u8> {
    [header(size, 18, 0), vec![0; sent - 10]].concat()
}

/// The start of the largest Produce request. It is more than sockets buffer, so whoever has sent it
/// holds memory on the node.
fn unfinished() -> Vec<u8> {
    [header(32 << 20, 0, 3), vec![0; 31 << 20]].concat()
}

fn fetch_of(topic: &'static str, partitions: impl Iterator<Item = i32>) -> FetchRequest {
    let asked =
        |index| FetchPartition::default().with_partition(index).with_partition_max_bytes(1 << 20);
    let topic = FetchTopic::default().with_topic(TopicName(topic.into()));
    FetchRequest::default()
        .with_topics(vec![topic.with_partitions(partitions.map(asked).collect())])
}

/// A node that is so patient that no client is dropped during a test.
fn patient_node() -> NodeBuilder {
    blank_node().set(RECEIVE_TIMEOUT, "3600000")
}

/// A batch of 32 KiB that is 1 GiB of zeros in zstd, with a window of `2^window_log` bytes.
fn bomb(window_log: u8) -> Vec<u8> {
    let mut batch =
        RawBatch { attributes: 4, count: 1, last_offset_delta: 0, ..RawBatch::of(&[]) }.encode();
    // A frame, and blocks that each repeat a byte.
    batch.extend([0x28, 0xb5, 0x2f, 0xfd, 0, (window_log - 10) << 3]);
    batch.extend([0x02, 0, 0x10, 0].repeat(8191).into_iter().chain([0x03, 0, 0x10, 0]));
    let (length, crc) = (batch.len() as u32 - 12, crc32c::crc32c(&batch[21..]));
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
    batch
}

fn assert_bombs_are_refused(address: &str, count: usize, window_log: u8) {
    thread::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| {
                let answer = Wire::connect(address).produce("target", 0, &bomb(window_log));
                let reason = answer.error_message.unwrap();
                assert!(reason.contains("more than 64 MiB"), "{reason}");
            });
        }
    });
}

fn peak_resident_mib(node: &Node) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", node.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

#[test]
fn excess_is_refused_under_a_cap_of_512_mib_while_mirroring_goes_on() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let ((kafka, source), port) = (source_with("besieged", 1), Port::reserve());
    // A cgroup takes privileges. RLIMIT_DATA counts the heap and the stacks, touched or not.
    let mut node = guarded_node(&port)
        .launcher(&["prlimit", &format!("--data={}", 512 << 20)])
        .set("mirror.authentication.timeout.ms", "3000")
        .set(RECEIVE_TIMEOUT, "6000")
        .mirror(kafka.address(), "besieged")
        .start();
    node.client().create_topic("target", 1, &[]);
    let address = &node.address().to_owned();
    let load = source.start_load("besieged", 200, 100);

    // Sizes beyond the limit, before a login and after.
    for (address, size, key) in
        [(port.address(), 8193, 18), (address, (32 << 20) + 1, 0), (address, (8 << 20) + 1, 3)]
    {
        assert_closed(send(address, &header(size, key, 3)));
    }
    // Lists of topics: one whose length is false, and one of four million empty names.
    for count in [8_000_000_u32, 4_000_000] {
        let request = [header(8_000_014, 3, 1), count.to_be_bytes().into(), vec![0; 8_000_000]];
        assert_closed(send(address, &request.concat()));
    }
    node.wait_for_log("has more than 262144 fields");

    let silent: Vec<_> = (0..2000).map(|_| send(port.address(), b"")).collect();
    let promises: Vec<_> = (0..200).map(|_| send(address, &header(32 << 20, 0, 3))).collect();
    assert_bombs_are_refused(address, 12, 23);
    let (copied, unfinished) = (node.describe()[0].destination_offset, &unfinished());
    thread::scope(|scope| {
        for host in 2..8 {
            scope.spawn(move || assert_closed(send_from(host, address, unfinished)));
        }
        node.wait_for_status("besieged", 0, |row| row.destination_offset > copied);
    });
    silent.into_iter().chain(promises).for_each(assert_closed);
    assert!(is_answered(send(address, &padded(8 << 20, 8 << 20))));
    assert_bombs_are_refused(address, 1, WINDOW_LOG_MAX);
    load.stop();
    assert_mirrored(&source, &node, "besieged");
}

/// Their windows are reserved and hardly touched, so RLIMIT_DATA would count far more than they use.
#[test]
fn many_bombs_with_the_largest_window_stay_within_512_mib() {
    let (node, _client) = node_with("target", 1);
    assert_bombs_are_refused(node.address(), 12, WINDOW_LOG_MAX);
    let peak = peak_resident_mib(&node);
    assert!(peak < 512, "{peak} MiB");
}

#[test]
fn a_connection_beyond_the_limit_is_turned_away() {
    let mut node = blank_node().set("max.connections", "3").start();
    let mut wires = [(); 3].map(|()| Wire::connect(node.address()));
    assert_closed(send(node.address(), b""));
    node.wait_for_log("max.connections is reached");
    assert_eq!(wires[2].call(3, &ApiVersionsRequest::default()).error_code, 0);
    drop(wires);
    wait_until("a free place", || node.ask("list").code == Some(0));
}

#[test]
fn an_idle_connection_is_closed() {
    let node = blank_node().set("connections.max.idle.ms", "200").start();
    assert_closed(send(node.address(), b""));
    assert_closed(send(node.address(), &header(100, 3, 1)));
}

#[test]
fn an_address_with_too_many_connections_is_turned_away_and_others_are_not() {
    let mut node = blank_node().set("max.connections.per.ip", "2").start();
    let (address, request) = (&node.address().to_owned(), &padded(10, 10));
    let [first, _second] = [(); 2].map(|()| send_from(2, address, request));
    assert_closed(send_from(2, address, b""));
    node.wait_for_log("max.connections.per.ip is reached");
    assert!(is_answered(send_from(3, address, request)) && is_answered(first));
    wait_until("a free place", || is_answered(send_from(2, address, request)));
}

#[test]
fn a_sender_that_stalls_or_drips_is_dropped_and_one_that_waits_behind_it_is_served() {
    for backend in ["io_uring", "epoll"] {
        let node =
            blank_node().set(RECEIVE_TIMEOUT, "3000").set("mirror.io.backend", backend).start();
        let mut resting = Wire::connect(node.address());
        resting.call(3, &ApiVersionsRequest::default());
        let early = [1, 8, 100].map(|sent| send(node.address(), &padded(200, 200)[..sent]));
        let mut dripping = send(node.address(), &unfinished());
        thread::scope(|scope| {
            scope.spawn(|| assert!(is_answered(send(node.address(), &padded(8 << 20, 8 << 20)))));
            wait_until("the end of the drip", || dripping.write_all(&[0]).is_err());
        });
        early.into_iter().for_each(assert_closed);
        wait_until("the reasons", || node.log().matches(TOO_SLOW).count() == 4);
        // The deadline is for a request, not for the time between two.
        assert_eq!(resting.call(3, &ApiVersionsRequest::default()).error_code, 0);
    }
}

#[test]
fn stalled_senders_hold_up_no_other_address_and_no_small_request() {
    let node = patient_node().start();
    let address = node.address();
    node.client().create_topic("passing", 1, &[]);
    let large = padded(8 << 20, 8 << 20);
    let _promises: Vec<_> =
        (2..20).map(|host| send_from(host, address, &header(32 << 20, 0, 3))).collect();
    let first = send_from(2, address, &unfinished());
    let _more: Vec<_> = [8 << 20, 1 << 20]
        .repeat(20)
        .into_iter()
        .map(|size| send_from(2, address, &padded(size, 20 << 10)))
        .collect();
    assert!(is_answered(send(address, &large)));

    // Two addresses can fill the share for large frames.
    let second = send_from(3, address, &unfinished());
    thread::scope(|scope| {
        let waiting = scope.spawn(|| is_answered(send(address, &large)));
        let mut wire = Wire::connect(address);
        let batch = RawBatch::of(&[&"x".repeat(1_000_000)]).encode();
        assert_eq!(wire.produce("passing", 0, &batch).error_code, 0);
        let answer = wire.call(12, &fetch_of("passing", 0..30_000));
        assert_eq!(answer.responses[0].partitions.len(), 30_000);
        assert!(!waiting.is_finished());
        drop((first, second));
        assert!(waiting.join().unwrap());
    });
}

/// A Produce request with a record of `bytes`. It also names so many partitions that do not exist
/// that its fields need memory too.
fn wide_write(topic: &'static str, bytes: usize) -> Vec<u8> {
    let mut data: Vec<_> =
        (0..10_000).map(|index| PartitionProduceData::default().with_index(index)).collect();
    data[0].records = Some(RawBatch::of(&[&"x".repeat(bytes)]).encode().into());
    let topic =
        TopicProduceData::default().with_name(TopicName(topic.into())).with_partition_data(data);
    let mut body = Vec::new();
    ProduceRequest::default()
        .with_acks(-1)
        .with_topic_data(vec![topic])
        .encode(&mut body, 3)
        .unwrap();
    [header(body.len() + 10, 0, 3), body].concat()
}

/// The first error code in the next answer to a [`wide_write`].
fn code_of_write(mut stream: &TcpStream) -> i16 {
    let mut size = [0; 4];
    stream.read_exact(&mut size).unwrap();
    let mut frame = vec![0; u32::from_be_bytes(size) as usize];
    stream.read_exact(&mut frame).unwrap();
    let answer = ProduceResponse::decode(&mut &frame[4..], 3).unwrap();
    answer.responses[0].partition_responses[0].error_code
}

#[test]
fn large_requests_take_turns_and_all_are_answered_even_with_the_least_budget() {
    // A write that is followed by another holds memory while it waits to share that one's sync.
    let requests = &[10, 10, 31 << 20].map(|bytes| wide_write("turns", bytes)).concat();
    for budget in [128 << 20, 1 << 20] {
        let node = patient_node().set("queued.max.request.bytes", &budget.to_string()).start();
        node.client().create_topic("turns", 1, &[("max.message.bytes", "33554432")]);
        let streams = [1, 1, 1, 2, 3].map(|host| send_from(host, node.address(), b""));
        thread::scope(|scope| {
            for mut stream in &streams {
                scope.spawn(move || stream.write_all(requests).unwrap());
                scope.spawn(move || assert_eq!([stream; 3].map(code_of_write), [0; 3]));
            }
        });
    }
}

#[test]
fn a_client_that_sits_on_memory_is_dropped_once_others_wait_for_it() {
    let node = blank_node()
        .set(RECEIVE_TIMEOUT, "3000")
        .set("queued.max.request.bytes", "1048576")
        .start();
    node.client().create_topic("sat-on", 100, &[]);
    let request = fetch_of("sat-on", 0..100).with_min_bytes(1);
    let poll = |wire: &mut Wire, ms| wire.call(12, &request.clone().with_max_wait_ms(ms));
    let [mut sitting, mut other] = [(); 2].map(|()| Wire::connect(node.address()));
    assert_eq!(poll(&mut sitting, 1500).error_code, 0);
    sitting.send(12, &request.clone().with_max_wait_ms(i32::MAX));
    wait_until("the end of the long poll", || {
        assert_eq!(poll(&mut other, 0).error_code, 0);
        node.log().contains("that others wait for")
    });
}

#[test]
fn a_partition_that_a_fetch_repeats_is_read_once() {
    let (node, client) = node_with("repeated", 2);
    client.fill("repeated", 10, 10);
    let mut request = fetch_of("repeated", (0..150_000).map(|entry| entry % 2));
    request.topics.push(request.topics[0].clone());
    request.topics[1].partitions.last_mut().unwrap().fetch_offset = 1000;
    let answer = Wire::connect(node.address()).call(4, &request);
    let partitions = answer.responses.iter().flat_map(|topic| &topic.partitions);
    let found: Vec<_> = partitions.map(|data| (data.partition_index, data.error_code)).collect();
    assert_eq!(found, [(0, 0), (1, 1)]);
}
