//! Single Kafka requests, for what the stock clients do not let a test ask.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use bytes::Bytes;
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};

use crate::PATIENCE;

/// Reads one frame, without its length.
pub(crate) fn read_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame)?;
    Ok(frame)
}

/// Puts the length in front of a frame.
pub(crate) fn framed(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

/// A plain connection to a broker or a node.
pub struct Wire {
    stream: TcpStream,
    correlation_id: i32,
}

impl Wire {
    /// Connects to `HOST:PORT`.
    pub fn connect(address: &str) -> Self {
        let stream = TcpStream::connect(address).expect("connect");
        stream.set_read_timeout(Some(PATIENCE)).expect("set a read timeout");
        Self { stream, correlation_id: 0 }
    }

    /// Sends a request and returns its answer.
    pub fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.send(version, request);
        self.receive::<R>(version)
    }

    /// Sends a request without waiting.
    pub fn send<R: Request>(&mut self, version: i16, request: &R) {
        self.correlation_id += 1;
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some("harness".into()));
        let mut frame = Vec::new();
        header.encode(&mut frame, R::header_version(version)).expect("encode a header");
        request.encode(&mut frame, version).expect("encode a request");
        self.stream.write_all(&framed(&frame)).expect("send a request");
    }

    /// Whether the peer hangs up in place of an answer.
    pub fn is_closed(&mut self) -> bool {
        read_frame(&mut self.stream)
            .is_err_and(|error| error.kind() != std::io::ErrorKind::WouldBlock)
    }

    /// Waits for the answer to the request that was sent last.
    pub fn receive<R: Request>(&mut self, version: i16) -> R::Response {
        let mut frame = Bytes::from(read_frame(&mut self.stream).expect("receive a response"));
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
        assert_eq!(header.expect("decode a header").correlation_id, self.correlation_id);
        let response = R::Response::decode(&mut frame, version).expect("decode a response");
        assert!(frame.is_empty(), "{} bytes follow the response", frame.len());
        response
    }
}
