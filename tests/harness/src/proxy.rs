//! A proxy in front of a real cluster, through which a test sees, changes or withholds responses.

use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::{Arc, RwLock};

use bytes::Buf;
use kafka_protocol::messages::ApiKey;

use crate::port::split_address;
use crate::server::Server;
use crate::wire::{framed, read_frame};
use crate::{Cluster, Port};

/// A Fetch response names brokers only at its very end, after the records.
const FETCH_ENDPOINTS_BYTES: usize = 256;

/// A broker's response on its way to the client.
pub struct Response {
    /// The ID of the broker that sent it.
    pub broker: i32,
    /// The API of the request.
    pub api_key: i16,
    /// The client ID of the request.
    pub client_id: String,
    /// The frame, without its length.
    pub bytes: Vec<u8>,
}

impl Response {
    /// Whether it answers a Fetch.
    pub fn is_fetch(&self) -> bool {
        self.api_key == ApiKey::Fetch as i16
    }

    /// Where `text`, such as the value of an uncompressed record, first occurs.
    pub fn find(&self, text: &str) -> Option<usize> {
        find(&self.bytes, text.as_bytes())
    }
}

/// What the proxy does with a response.
pub enum Action {
    /// Passes it on, with any changes.
    Forward,
    /// Passes on this many of its bytes, then closes the connection.
    CutAfter(usize),
    /// Passes on this many of its bytes, then keeps the connection open in silence.
    StallAfter(usize),
    /// Passes on nothing, and keeps the connection open in silence.
    Withhold,
}

type Hook = Arc<dyn Fn(&mut Response) -> Action + Send + Sync>;

struct Shared {
    hook: RwLock<Hook>,
    /// For each broker, its address and its stand-in's.
    routes: RwLock<Vec<(String, String)>>,
}

/// One stand-in for each broker. Clients that start at [`Self::address`] learn only of stand-ins.
pub struct Proxy {
    shared: Arc<Shared>,
    servers: Vec<Server>,
    ports: Vec<Port>,
}

impl Proxy {
    /// Starts a proxy that forwards everything.
    pub fn start(cluster: &Cluster) -> Self {
        let hook: Hook = Arc::new(|_| Action::Forward);
        let shared = Arc::new(Shared { hook: RwLock::new(hook), routes: RwLock::default() });
        let ports = cluster.brokers().iter().map(|_| Port::reserve()).collect();
        let mut proxy = Self { shared, servers: Vec::new(), ports };
        proxy.open(cluster);
        proxy
    }

    /// The address of broker 1's stand-in.
    pub fn address(&self) -> &str {
        self.ports[0].address()
    }

    /// Lets `hook` decide on every response from now on. It may sleep to delay one.
    pub fn intercept(&self, hook: impl Fn(&mut Response) -> Action + Send + Sync + 'static) {
        *self.shared.hook.write().expect("no writer panicked") = Arc::new(hook);
    }

    /// Forwards everything again.
    pub fn heal(&self) {
        self.intercept(|_| Action::Forward);
    }

    /// Drops all connections and refuses new ones, like a cluster that is down.
    pub fn close(&mut self) {
        self.servers.clear();
    }

    /// Listens again on the same ports, in front of `cluster`, which may be another one.
    pub fn open(&mut self, cluster: &Cluster) {
        self.close();
        let pairs = || cluster.brokers().iter().zip(&self.ports);
        let routes = pairs().map(|(broker, port)| (broker.address().into(), port.address().into()));
        *self.shared.routes.write().expect("no writer panicked") = routes.collect();
        for (broker, port) in pairs() {
            let (shared, id, upstream) =
                (self.shared.clone(), broker.id(), broker.address().to_owned());
            let serve = move |client: &mut TcpStream| shared.relay(client, id, &upstream);
            self.servers.push(Server::start(port.address(), serve));
        }
    }
}

impl Shared {
    /// Like a broker, takes one request at a time.
    fn relay(&self, client: &mut TcpStream, broker: i32, upstream: &str) -> io::Result<()> {
        let mut upstream = TcpStream::connect(upstream)?;
        loop {
            let request = read_frame(client)?;
            upstream.write_all(&framed(&request))?;
            let (api_key, client_id) = parse_header(&request);
            let mut response =
                Response { broker, api_key, client_id, bytes: read_frame(&mut upstream)? };
            self.hide_brokers(&mut response);
            let hook = self.hook.read().expect("no writer panicked").clone();
            let action = hook(&mut response);
            let frame = framed(&response.bytes);
            let passed = match action {
                Action::Forward => frame.len(),
                Action::CutAfter(bytes) | Action::StallAfter(bytes) => size_of::<i32>() + bytes,
                Action::Withhold => 0,
            };
            client.write_all(&frame[..passed])?;
            match action {
                Action::Forward => {}
                Action::CutAfter(_) => return Ok(()),
                Action::StallAfter(_) | Action::Withhold => {
                    return io::copy(client, &mut io::sink()).map(drop);
                }
            }
        }
    }

    /// Every API spells an endpoint as the host and then a 32-bit port, so none needs decoding.
    fn hide_brokers(&self, response: &mut Response) {
        let searched = if response.is_fetch() { FETCH_ENDPOINTS_BYTES } else { usize::MAX };
        let start = response.bytes.len().saturating_sub(searched);
        let bytes = &mut response.bytes[start..];
        for (broker, stand_in) in self.routes.read().expect("no writer panicked").iter() {
            let [broker, stand_in] = [broker, stand_in].map(|address| {
                let (host, port) = split_address(address);
                [host.as_bytes(), &i32::from(port).to_be_bytes()].concat()
            });
            while let Some(position) = find(bytes, &broker) {
                bytes[position..][..stand_in.len()].copy_from_slice(&stand_in);
            }
        }
    }
}

/// The API key and the client ID of a request.
fn parse_header(mut request: &[u8]) -> (i16, String) {
    let api_key = request.get_i16();
    let (_version, _correlation_id) = (request.get_i16(), request.get_i32());
    let length = usize::try_from(request.get_i16()).unwrap_or(0);
    (api_key, String::from_utf8_lossy(&request[..length]).into_owned())
}

pub(crate) fn find(haystack: &[u8], needle: &[u8]) -> Option<usize> {
    haystack.windows(needle.len()).position(|window| window == needle)
}
