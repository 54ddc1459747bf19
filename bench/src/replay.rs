//! A source that costs as little CPU as can be, so that a copy shows kmirror's own limit.
//!
//! It serves one partition's segments, as a stock broker wrote them, as every partition of a topic.
//! Records go out with `sendfile`. It knows only the four requests that a copy needs.

use std::fs::File;
use std::io::{self, Read};
use std::net::TcpStream;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;
use std::{process, thread};

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsResponse, BrokerId, FetchRequest, ListOffsetsRequest, ListOffsetsResponse,
    MetadataResponse, RequestHeader, ResponseHeader,
};
use kafka_protocol::protocol::{Decodable, Encodable};
use kmirror_harness::{files_with_extension, read_batches};
use rustix::net::{SendFlags, sockopt};

use crate::kafka::Source;
use crate::loopback::Server;
use crate::topic::{EARLIEST, Topic};

/// The oldest and the newest version of each request. Fetch answers are encoded here, for one.
const VERSIONS: [(ApiKey, i16, i16); 4] = [
    (ApiKey::ApiVersions, 0, 4),
    (ApiKey::Metadata, 10, 12),
    (ApiKey::ListOffsets, 4, 7),
    (ApiKey::Fetch, 13, 13),
];
const SEND_BUFFER_BYTES: usize = 512 << 10;
const BROKER: BrokerId = BrokerId(1);
const TOPIC_ID: &str = "6b6d6972-726f-4272-8570-6c6179656421";

pub struct Replay(Server);

impl Replay {
    pub fn start(partition_dir: &Path, topic: &Topic) -> Result<Self> {
        let log = Log::index(partition_dir, topic.clone())?;
        let serve = move |stream| {
            // An I/O error only says that the node has gone.
            if let Some(error) = log.serve(stream).err().filter(|error| !error.is::<io::Error>()) {
                eprintln!("the replay source failed: {error:#}");
            }
        };
        Ok(Self(Server::start(serve)?))
    }

    pub fn source(&self) -> Source {
        Source { pid: Some(process::id()), ..Source::plain(self.0.address()) }
    }
}

struct Place {
    last_offset: i64,
    segment: usize,
    bytes: Range<u64>,
}

struct Log {
    topic: Topic,
    segments: Vec<File>,
    batches: Vec<Place>,
}

/// Part of an answer: encoded fields, then perhaps a range of a segment.
type Part<'a> = (Vec<u8>, Option<(&'a File, Range<u64>)>);

impl Log {
    fn index(dir: &Path, topic: Topic) -> Result<Self> {
        let paths = files_with_extension(dir, "log");
        let segments = paths.iter().map(File::open).collect::<io::Result<Vec<_>>>()?;
        let (mut found, mut batches) = (read_batches(dir).into_iter(), Vec::new());
        for (segment, file) in segments.iter().enumerate() {
            let (mut position, size) = (0, file.metadata()?.len());
            while position < size {
                let batch = found.next().context("a segment has grown")?;
                let bytes = position..position + batch.bytes as u64;
                position = bytes.end;
                batches.push(Place { last_offset: batch.last_offset, segment, bytes });
            }
        }
        Ok(Self { topic, segments, batches })
    }

    fn end_offset(&self) -> i64 {
        self.batches.last().map_or(0, |batch| batch.last_offset + 1)
    }

    fn serve(&self, mut stream: TcpStream) -> Result<()> {
        // On loopback, pacing and a deep queue only make work for the kernel's threads, for which
        // the node would be charged.
        sockopt::set_tcp_congestion(&stream, "reno")?;
        sockopt::set_socket_send_buffer_size(&stream, SEND_BUFFER_BYTES)?;
        loop {
            let mut size = [0; 4];
            stream.read_exact(&mut size)?;
            let mut frame = vec![0; u32::from_be_bytes(size) as usize];
            stream.read_exact(&mut frame)?;
            let parts = self.answer(frame.into(), stream.local_addr()?.port())?;
            send(&stream, parts)?;
        }
    }

    fn answer(&self, mut request: Bytes, port: u16) -> Result<Vec<Part<'_>>> {
        let mut start = &request[..];
        let (key, version) = (start.try_get_i16()?, start.try_get_i16()?);
        let Some(&(api, ..)) = VERSIONS.iter().find(|(api, ..)| *api as i16 == key) else {
            bail!("it was sent a request with the API key {key}");
        };
        let header = RequestHeader::decode(&mut request, api.request_header_version(version))?;
        // The size is filled in when it is known.
        let mut out = vec![0; 4];
        let header = ResponseHeader::default().with_correlation_id(header.correlation_id);
        header.encode(&mut out, api.response_header_version(version))?;
        match api {
            ApiKey::Fetch => return self.fetch(&FetchRequest::decode(&mut request, version)?, out),
            ApiKey::Metadata => self.metadata(port)?.encode(&mut out, version)?,
            ApiKey::ListOffsets => {
                let request = ListOffsetsRequest::decode(&mut request, version)?;
                self.list_offsets(request).encode(&mut out, version)?;
            }
            _ => api_versions().encode(&mut out, version)?,
        }
        Ok(vec![(out, None)])
    }

    fn metadata(&self, port: u16) -> Result<MetadataResponse> {
        let broker = MetadataResponseBroker::default()
            .with_node_id(BROKER)
            .with_host("127.0.0.1".into())
            .with_port(port.into());
        let partition = |index| {
            MetadataResponsePartition::default()
                .with_partition_index(index)
                .with_leader_id(BROKER)
                .with_leader_epoch(0)
                .with_replica_nodes(vec![BROKER])
                .with_isr_nodes(vec![BROKER])
        };
        let topic = MetadataResponseTopic::default()
            .with_name(Some(self.topic.wire_name()))
            .with_topic_id(TOPIC_ID.parse()?)
            .with_partitions((0..self.topic.partitions).map(partition).collect());
        Ok(MetadataResponse::default()
            .with_cluster_id(Some("kmirror-bench-replay0A".into()))
            .with_brokers(vec![broker])
            .with_topics(vec![topic]))
    }

    fn list_offsets(&self, request: ListOffsetsRequest) -> ListOffsetsResponse {
        let topics = request.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|asked| {
                ListOffsetsPartitionResponse::default()
                    .with_partition_index(asked.partition_index)
                    .with_offset(if asked.timestamp == EARLIEST { 0 } else { self.end_offset() })
                    .with_leader_epoch(0)
            });
            let partitions = partitions.collect();
            ListOffsetsTopicResponse::default().with_name(topic.name).with_partitions(partitions)
        });
        ListOffsetsResponse::default().with_topics(topics.collect())
    }

    /// It keeps no session, so every request names all of its partitions.
    fn fetch(&self, request: &FetchRequest, mut out: Vec<u8>) -> Result<Vec<Part<'_>>> {
        let (mut parts, mut room) = (Vec::new(), u64::try_from(request.max_bytes)?);
        // No throttle time, no error and no session.
        out.put_bytes(0, 4 + 2 + 4);
        put_length(&mut out, request.topics.len() as u64);
        for topic in &request.topics {
            out.put_slice(topic.topic_id.as_bytes());
            put_length(&mut out, topic.partitions.len() as u64);
            for asked in &topic.partitions {
                let limit = room.min(asked.partition_max_bytes.try_into()?);
                let records = self.read(asked.fetch_offset, limit, parts.is_empty());
                let size = records.as_ref().map_or(0, |(_, bytes)| bytes.end - bytes.start);
                room = room.saturating_sub(size);
                out.put_i32(asked.partition);
                out.put_i16(0);
                // The high watermark, the last stable offset and the log start.
                [self.end_offset(), self.end_offset(), 0]
                    .into_iter()
                    .for_each(|it| out.put_i64(it));
                // No aborted transactions, and no preferred replica.
                put_length(&mut out, 0);
                out.put_i32(-1);
                put_length(&mut out, size);
                if records.is_some() {
                    parts.push((std::mem::take(&mut out), records));
                }
                out.put_u8(NO_TAGS);
            }
            out.put_u8(NO_TAGS);
        }
        out.put_u8(NO_TAGS);
        if parts.is_empty() {
            thread::sleep(Duration::from_millis(request.max_wait_ms.try_into()?));
        }
        parts.push((out, None));
        Ok(parts)
    }

    /// Whole batches of one segment. As in Kafka, the first of an answer may exceed the limit.
    fn read(&self, offset: i64, limit: u64, is_first: bool) -> Option<(&File, Range<u64>)> {
        let rest = &self.batches[self.batches.partition_point(|it| it.last_offset < offset)..];
        let Place { segment, bytes: Range { start, .. }, .. } = *rest.first()?;
        let count =
            rest.partition_point(|it| it.segment == segment && it.bytes.end - start <= limit);
        let last = rest[..count.max(is_first.into())].last()?;
        Some((&self.segments[segment], start..last.bytes.end))
    }
}

const NO_TAGS: u8 = 0;

/// The length of a compact array: one more than it is, as a varint.
fn put_length(out: &mut Vec<u8>, length: u64) {
    let mut rest = length + 1;
    while rest >= 0x80 {
        out.put_u8(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.put_u8(rest as u8);
}

fn api_versions() -> ApiVersionsResponse {
    let entry = |(api, min, max)| {
        ApiVersion::default().with_api_key(api as i16).with_min_version(min).with_max_version(max)
    };
    ApiVersionsResponse::default().with_api_keys(VERSIONS.map(entry).into())
}

fn send(stream: &TcpStream, mut parts: Vec<Part>) -> Result<()> {
    let size = |(fields, records): &Part| {
        fields.len() as u64 + records.as_ref().map_or(0, |(_, bytes)| bytes.end - bytes.start)
    };
    let size = u32::try_from(parts.iter().map(size).sum::<u64>() - 4)?;
    parts[0].0[..4].copy_from_slice(&size.to_be_bytes());
    for (fields, records) in parts {
        let flags = if records.is_some() { SendFlags::MORE } else { SendFlags::empty() };
        let mut fields = &fields[..];
        while !fields.is_empty() {
            fields.advance(rustix::net::send(stream, fields, flags).map_err(io::Error::from)?);
        }
        let Some((file, Range { mut start, end })) = records else { continue };
        while start < end {
            let count = (end - start) as usize;
            let sent = rustix::fs::sendfile(stream, file, Some(&mut start), count);
            ensure!(sent.map_err(io::Error::from)? > 0, "a segment has shrunk");
        }
    }
    Ok(())
}
