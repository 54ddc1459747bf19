//! One connection to one broker: the handshake, versions, and one request at a time.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, MetadataRequest, MetadataResponse, RequestHeader, ResponseHeader,
};
use kafka_protocol::protocol::{Decodable, HeaderVersion, Request, StrBytes, VersionRange};
use kmirror_io::Stream;

use super::{Cause, ClientError, Credentials, tls};
use crate::config::{Address, MirrorConfig};
use crate::protocol::frame::{self, Malformed, SIZE_LEN};
use crate::protocol::string;
use crate::security::certificate;

/// The largest response that is decoded in memory. The metadata of a million partitions fits.
const RESPONSE_SIZE_MAX: usize = 64 << 20;

/// How many requests are sent ahead. They must fit in the socket's buffers, which nobody empties meanwhile.
const PIPELINED_MAX: usize = 64;
/// It puts a line end in the first request, so that a server of a text protocol answers and is known.
const FIRST_CORRELATION_ID: i32 = b'\n' as i32;

/// A relayed request can name any time to wait.
const RELAYED_WAIT_MAX: Duration = Duration::from_secs(600);

/// How to connect.
#[derive(Clone)]
pub struct ClientSettings {
    pub credentials: Credentials,
    pub client_id: String,
    /// For each of resolving, connecting and the handshake.
    pub connect_timeout: Duration,
    /// How long a peer may be silent once it owes an answer.
    pub request_timeout: Duration,
}

impl ClientSettings {
    /// The settings for a mirror's source.
    pub fn of(config: &MirrorConfig, credentials: Credentials, client_id: String) -> Self {
        Self {
            credentials,
            client_id,
            connect_timeout: config.connect_timeout,
            request_timeout: config.request_timeout,
        }
    }
}

/// A connection that is ready for requests. Drop it after an error or a dropped future.
pub struct Connection {
    stream: Stream,
    pub(super) address: Address,
    credentials: Credentials,
    /// When the SASL session has to be renewed.
    renew_at: Option<Instant>,
    client_id: StrBytes,
    versions: HashMap<i16, VersionRange>,
    correlation_id: i32,
    pub(super) request_timeout: Duration,
    /// What is in force on the stream.
    timeout: Duration,
}

impl Connection {
    /// Connects, with TLS if the settings have it, and sends nothing.
    pub async fn open_bare(
        address: &Address,
        settings: &ClientSettings,
    ) -> Result<Self, ClientError> {
        let timeout = settings.connect_timeout.min(settings.request_timeout);
        let failed = |cause| ClientError { address: address.clone(), cause };
        let loaded = settings.credentials.load().await.map_err(|error| failed(error.into()))?;
        let mut stream = connect(address, timeout).await.map_err(failed)?;
        if let Some(config) = &loaded.tls {
            tls::start(&mut stream, config.clone(), &address.host, timeout)
                .await
                .map_err(failed)?;
            let expiry = stream.peer_certificate().and_then(|der| certificate::expiry(der));
            settings.credentials.peer_expiries().extend(expiry.map(|at| (address.clone(), at)));
        }
        Ok(Self {
            stream,
            address: address.clone(),
            credentials: settings.credentials.clone(),
            renew_at: None,
            client_id: string(&settings.client_id),
            versions: HashMap::new(),
            correlation_id: FIRST_CORRELATION_ID - 1,
            request_timeout: timeout,
            timeout,
        })
    }

    /// Connects, learns which versions the peer has, and authenticates.
    pub async fn open(address: &Address, settings: &ClientSettings) -> Result<Self, ClientError> {
        let mut connection = Self::open_bare(address, settings).await?;
        // Every broker has version 0, so there is nothing to fall back from.
        let answer = connection.exchange(&ApiVersionsRequest::default(), 0).await?;
        if let Some(code) = answer.error_code.err() {
            return Err(connection.error(Cause::Code(code)));
        }
        let ranges = answer
            .api_keys
            .iter()
            .map(|api| (api.api_key, VersionRange { min: api.min_version, max: api.max_version }));
        connection.versions = ranges.collect();
        connection.request_timeout = settings.request_timeout;
        connection.renew_at = Some(Instant::now());
        connection.renew_session().await.map(|()| connection)
    }

    /// Authenticates again if it is time. No response may be pending.
    async fn renew_session(&mut self) -> Result<(), ClientError> {
        if self.renew_at.is_some_and(|due| Instant::now() >= due) {
            let loaded = self.credentials.load().await.map_err(|error| self.error(error))?;
            self.renew_at = self.log_in(&loaded, self.credentials.pool.clone()).await?;
        }
        Ok(())
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Sends another client's request as it is, without its size, and returns the response's frame.
    pub async fn relay(
        &mut self,
        request: Bytes,
        correlation_id: i32,
    ) -> Result<Vec<Bytes>, ClientError> {
        self.correlation_id = correlation_id;
        self.timeout = RELAYED_WAIT_MAX;
        self.stream.set_timeout(self.timeout);
        self.stream.send(frame::sized(request)).await.map_err(|error| self.io_error(error))?;
        let size = self.start_response(RESPONSE_SIZE_MAX).await?;
        self.stream.read_bytes(size).await.map(frame::sized).map_err(|error| self.io_error(error))
    }

    /// `cause`, as an error of this connection.
    pub fn error(&self, cause: impl Into<Cause>) -> ClientError {
        ClientError { address: self.address.clone(), cause: cause.into() }
    }

    /// A failure of the stream, as an error of this connection.
    pub fn io_error(&self, error: io::Error) -> ClientError {
        match Cause::from_io(error, self.timeout) {
            // In TLS 1.3 a client's certificate is refused only after the client's handshake.
            Cause::Closed
                if self.versions.is_empty() && self.stream.peer_certificate().is_some() =>
            {
                self.error(Cause::Tls(tls::CLIENT_CERTIFICATE.into()))
            }
            // A listener that wants SASL answers ApiVersions, and hangs up on what comes next.
            Cause::Closed if self.correlation_id <= FIRST_CORRELATION_ID + 1 => {
                self.error(Cause::Rejected)
            }
            cause => self.error(cause),
        }
    }

    /// The stream, to read the response that [`Connection::start_response`] has announced.
    pub fn stream(&mut self) -> &mut Stream {
        &mut self.stream
    }

    /// The highest version of `R` that both sides have.
    pub fn version<R: Request>(&self) -> Result<i16, ClientError> {
        let common = self.versions.get(&R::KEY).map(|theirs| theirs.intersect(&R::VERSIONS));
        common.filter(|common| !common.is_empty()).map(|common| common.max).ok_or_else(|| {
            self.error(Cause::Unsupported(match ApiKey::try_from(R::KEY) {
                Ok(api)
                    if self.versions.contains_key(&(ApiKey::BrokerRegistration as i16))
                        && !self.versions.contains_key(&(ApiKey::Produce as i16)) =>
                {
                    format!("{api:?}, since it is a controller's listener; give a broker's")
                }
                Ok(api) => format!("{api:?} v{}, so it is older than Kafka 0.11", R::VERSIONS.min),
                Err(()) => "kmirror's admin calls; give the address of a kmirror node".into(),
            }))
        })
    }

    /// Sends `request` at the best version, and waits for the response.
    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response, ClientError> {
        self.call_at(request, self.version::<R>()?).await
    }

    /// Sends `request` at `version`, and waits for the response.
    pub async fn call_at<R: Request>(
        &mut self,
        request: &R,
        version: i16,
    ) -> Result<R::Response, ClientError> {
        self.renew_session().await?;
        self.exchange(request, version).await
    }

    /// As [`Connection::call_at`], whatever the age of the session.
    pub(super) async fn exchange<R: Request>(
        &mut self,
        request: &R,
        version: i16,
    ) -> Result<R::Response, ClientError> {
        self.write(request, version, Duration::ZERO).await?;
        self.receive::<R>(version).await
    }

    /// As [`Connection::call_at`] for each of `requests`, without a round trip for each.
    pub async fn call_all<R: Request>(
        &mut self,
        requests: &[R],
        version: i16,
    ) -> Result<Vec<R::Response>, ClientError> {
        let mut responses = Vec::with_capacity(requests.len());
        for window in requests.chunks(PIPELINED_MAX) {
            self.renew_session().await?;
            let mut sent = Vec::new();
            for request in window {
                self.write(request, version, Duration::ZERO).await?;
                sent.push(self.correlation_id);
            }
            for correlation_id in sent {
                self.correlation_id = correlation_id;
                responses.push(self.receive::<R>(version).await?);
            }
        }
        Ok(responses)
    }

    async fn receive<R: Request>(&mut self, version: i16) -> Result<R::Response, ClientError> {
        let size = self.start_response(RESPONSE_SIZE_MAX).await?;
        let frame = self.stream.read_bytes(size).await.map_err(|error| self.io_error(error))?;
        decode::<R::Response>(frame, version).map_err(|cause| self.error(cause))
    }

    /// Sends a request that the peer may hold for `wait` before it owes an answer.
    pub async fn send<R: Request>(
        &mut self,
        request: &R,
        version: i16,
        wait: Duration,
    ) -> Result<(), ClientError> {
        self.renew_session().await?;
        self.write(request, version, wait).await
    }

    async fn write<R: Request>(
        &mut self,
        request: &R,
        version: i16,
        wait: Duration,
    ) -> Result<(), ClientError> {
        self.correlation_id =
            self.correlation_id.checked_add(1).unwrap_or(FIRST_CORRELATION_ID + 2);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(self.client_id.clone()));
        let frame = frame::request(&header, request)
            .map_err(|cause| self.error(Cause::Unsupported(cause.0)))?;
        self.timeout = self.request_timeout + wait;
        self.stream.set_timeout(self.timeout);
        self.stream.send(vec![frame]).await.map_err(|error| self.io_error(error))
    }

    /// Waits for the response and returns its size. The stream is then at its correlation ID.
    pub async fn start_response(&mut self, size_max: usize) -> Result<usize, ClientError> {
        let expected = self.correlation_id.to_be_bytes();
        // A TLS alert ends before a correlation ID would, so the size is looked at first.
        let mut filled = self.stream.fill(SIZE_LEN).await;
        if filled.is_ok()
            && (self.correlation_id > FIRST_CORRELATION_ID
                || frame::foreign_protocol(self.stream.buffered()).is_none())
        {
            filled = self.stream.fill(SIZE_LEN + expected.len()).await;
        }
        let start = self.stream.buffered();
        let ours = start.get(SIZE_LEN..).is_some_and(|rest| rest.starts_with(&expected));
        match (frame::size(start, size_max), frame::foreign_protocol(start), filled) {
            (Some(size), ..) if ours && size >= expected.len() => {
                self.stream.consume(SIZE_LEN);
                Ok(size)
            }
            (_, Some("TLS"), _) => Err(self.error(Cause::WantsTls)),
            (_, Some(protocol), _) => Err(self.error(Cause::Foreign(protocol))),
            (_, _, Err(error))
                if start.is_empty() || self.correlation_id > FIRST_CORRELATION_ID =>
            {
                Err(self.io_error(error))
            }
            _ if ours => {
                Err(self
                    .error(Malformed(format!("its size is not between 4 and {size_max} bytes"))))
            }
            _ => Err(self.error(Cause::NotKafka(start[..start.len().min(16)].to_vec()))),
        }
    }

    /// Asks for the metadata of `topics`, or of all. It never creates a topic.
    pub async fn metadata(
        &mut self,
        topics: Option<&[&str]>,
    ) -> Result<MetadataResponse, ClientError> {
        let topic = |name: &&str| {
            kafka_protocol::messages::metadata_request::MetadataRequestTopic::default()
                .with_name(Some(string(name)))
        };
        let request = MetadataRequest::default()
            .with_topics(topics.map(|names| names.iter().map(topic).collect()))
            .with_allow_auto_topic_creation(false);
        let response = self.call(&request).await?;
        response.error_code.err().map_or(Ok(response), |code| Err(self.error(Cause::Code(code))))
    }

    /// This connection, after [`Connection::check_cluster`].
    pub async fn checked(mut self, cluster_id: &str) -> Result<Self, ClientError> {
        self.check_cluster(cluster_id).await.map(|()| self)
    }

    /// Makes sure that the peer belongs to the cluster with the ID `expected`.
    pub async fn check_cluster(&mut self, expected: &str) -> Result<(), ClientError> {
        match self.metadata(Some(&[])).await?.cluster_id.unwrap_or_default() {
            found if found == *expected => Ok(()),
            found => Err(self.error(Cause::OtherCluster {
                expected: expected.into(),
                found: found.to_string(),
            })),
        }
    }
}

async fn connect(address: &Address, timeout: Duration) -> Result<Stream, Cause> {
    let resolved = tokio::time::timeout(
        timeout,
        tokio::net::lookup_host((address.host.as_str(), address.port)),
    )
    .await;
    let mut cause = Cause::Resolve(io::ErrorKind::NotFound.into());
    for candidate in resolved.map_err(io::Error::from).flatten().map_err(Cause::Resolve)? {
        match Stream::connect(candidate, timeout).await {
            Ok(stream) => return Ok(stream),
            Err(error) => cause = Cause::from_io(error, timeout),
        }
    }
    Err(cause)
}

fn decode<M: Decodable + HeaderVersion>(mut frame: Bytes, version: i16) -> Result<M, Malformed> {
    ResponseHeader::decode(&mut frame, M::header_version(version))
        .and_then(|_| M::decode(&mut frame, version))
        .map_err(Malformed::from_cause)
}
