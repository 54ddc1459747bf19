//! The pure functions of the data path, on a 1 MiB record set of small, usual and large batches.

// Criterion's macros make a public function.
#![allow(missing_docs)]

use std::hint::black_box;

use bytes::Bytes;
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use kafka_protocol::messages::FetchResponse;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::protocol::Decodable;
use kmirror_engine::internals::{
    Event, FetchParser, Header, ProducerIdMap, batches, build, encode_fetch_response,
};

const SET_SIZE: usize = 1 << 20;
const VALUE_SIZES: [usize; 4] = [100, 1 << 10, 16 << 10, 128 << 10];
const FETCH_VERSION: i16 = 17;

/// Batches of one record each, from a transactional producer, whose ID every rewrite changes.
fn record_set(value_size: usize) -> Vec<u8> {
    let mut batch = build(0, [(Bytes::new(), Some(vec![b'x'; value_size].into()))]);
    batch[22] |= 0x10;
    batch[43..51].copy_from_slice(&7i64.to_be_bytes());
    let crc = crc32c::crc32c(&batch[21..]);
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
    batch.repeat(SET_SIZE / batch.len())
}

fn batch_path(criterion: &mut Criterion) {
    let map = ProducerIdMap::between("east", "west");
    let mut group = criterion.benchmark_group("batches");
    for value_size in VALUE_SIZES {
        let mut set = record_set(value_size);
        group.throughput(Throughput::Bytes(set.len() as u64));
        group.bench_function(BenchmarkId::new("walk", value_size), |bencher| {
            bencher.iter(|| {
                batches(black_box(&set)).map(|batch| batch.unwrap().header.last_offset).sum::<i64>()
            });
        });
        group.bench_function(BenchmarkId::new("check and rewrite", value_size), |bencher| {
            bencher.iter(|| {
                let mut rest = &mut set[..];
                while let Some(mut header) = Header::parse(rest).unwrap() {
                    let batch = rest.split_off_mut(..header.size).unwrap();
                    map.rewrite(&mut header, batch).unwrap();
                }
            });
        });
    }
}

fn checksums(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("crc");
    for size in VALUE_SIZES {
        let bytes = vec![b'x'; size];
        group.throughput(Throughput::Bytes(size as u64));
        group.bench_function(BenchmarkId::new("crc32c", size), |bencher| {
            bencher.iter(|| crc32c::crc32c(black_box(&bytes)))
        });
        group.bench_function(BenchmarkId::new("crc-fast", size), |bencher| {
            bencher.iter(|| crc_fast::crc32_iscsi(black_box(&bytes)))
        });
    }
}

fn response_parsing(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("fetch response");
    for partitions in [16, 10_000] {
        let partition =
            PartitionData::default().with_records(Some(vec![0; SET_SIZE / partitions].into()));
        let topic = FetchableTopicResponse::default().with_partitions(vec![partition; partitions]);
        let response = FetchResponse::default().with_responses(vec![topic]);
        let frame =
            Bytes::from(encode_fetch_response(1, &response, FETCH_VERSION).concat()).slice(4..);
        group.throughput(Throughput::Elements(partitions as u64));
        group.bench_function(BenchmarkId::new("kmirror", partitions), |bencher| {
            bencher.iter(|| parse(black_box(&frame)))
        });
        group.bench_function(BenchmarkId::new("kafka-protocol", partitions), |bencher| {
            bencher.iter(|| FetchResponse::decode(&mut frame.slice(5..), FETCH_VERSION).unwrap());
        });
    }
}

fn parse(mut input: &[u8]) {
    let mut parser = FetchParser::new(FETCH_VERSION, input.len());
    while !input.is_empty() {
        let (consumed, event) = parser.next(input).unwrap();
        let records_len = if let Some(Event::Partition { records_len, .. }) = black_box(event) {
            records_len
        } else {
            0
        };
        input = &input[consumed + records_len..];
    }
}

criterion_group!(benches, batch_path, checksums, response_parsing);
criterion_main!(benches);
