//! Clients that ask for too much are refused, and the node goes on within its memory.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::{fs, thread};

use kafka_protocol::messages::ApiVersionsRequest;
use kmirror_harness::{Node, PATIENCE, Port, RawBatch, Wire, assert_mirrored, wait_until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::fixtures::{blank_node, source_with};
use crate::guarded::guarded_node;

/// Connects and sends `bytes`, or as many as the node takes.
fn send(address: &str, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let _ = stream.write_all(bytes);
    stream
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

/// A batch of 32 KiB that is 1 GiB of zeros in zstd.
fn bomb() -> Vec<u8> {
    let mut batch =
        RawBatch { attributes: 4, count: 1, last_offset_delta: 0, ..RawBatch::of(&[]) }.encode();
    // A frame with the largest window that decoders take, and blocks that each repeat a byte.
    batch.extend([0x28, 0xb5, 0x2f, 0xfd, 0, 17 << 3]);
    batch.extend([0x02, 0, 0x10, 0].repeat(8191).into_iter().chain([0x03, 0, 0x10, 0]));
    let (length, crc) = (batch.len() as u32 - 12, crc32c::crc32c(&batch[21..]));
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
    batch
}

fn peak_resident_mib(node: &Node) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", node.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

#[test]
fn excess_is_refused_within_512_mib_while_mirroring_goes_on() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let ((kafka, source), port) = (source_with("besieged", 1), Port::reserve());
    let builder = guarded_node(&port).set("mirror.authentication.timeout.ms", "3000");
    let mut node = builder.mirror(kafka.address(), "besieged").start();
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
    let unfinished = [header(32 << 20, 0, 3), vec![0; 31 << 20]].concat();
    let hoarders: Vec<_> = (0..20).map(|_| send(address, &unfinished)).collect();
    node.wait_for_log("fill queued.max.request.bytes");
    let copied = node.describe()[0].destination_offset;
    node.wait_for_status("besieged", 0, |row| row.destination_offset > copied);
    drop((promises, hoarders));

    // A request of this size fits again once the others have gone.
    let large = [header(8 << 20, 18, 0), vec![0; (8 << 20) - 10]].concat();
    wait_until("the budget", || send(address, &large).read(&mut [0]).is_ok_and(|count| count == 1));
    thread::scope(|scope| {
        for _ in 0..12 {
            scope.spawn(|| {
                let answer = Wire::connect(address).produce("target", 0, &bomb());
                assert!(answer.error_message.unwrap().contains("more than 64 MiB"));
            });
        }
    });
    silent.into_iter().for_each(assert_closed);
    load.stop();
    assert_mirrored(&source, &node, "besieged");
    let peak = peak_resident_mib(&node);
    eprintln!("the node's peak: {peak} MiB");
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
