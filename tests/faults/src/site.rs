//! One of the two places: a stock cluster with joined nodes, or a standalone node.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kmirror_harness::{
    Authority, Broker, Client, Cluster, Node, NodeBuilder, Port, Relay, Release, Report, Settings,
    Signal, wait_for,
};

/// The other site's nodes come in through this listener, and so through the relays. Nothing else does.
const LISTENER: &str = "MIRROR";
const FIRST_NODE: i32 = 900;
const DISK_MEBIBYTES: u64 = 160;

const BROKER: Settings = &[
    ("broker.session.timeout.ms", "4000"),
    ("replica.lag.time.max.ms", "5000"),
    ("replica.fetch.backoff.ms", "200"),
    ("transaction.abort.timed.out.transaction.cleanup.interval.ms", "1000"),
    ("metadata.log.max.record.bytes.between.snapshots", "100000"),
    // These bound the disk and spare the CPU.
    ("log.cleaner.backoff.ms", "15000"),
    ("log.retention.check.interval.ms", "15000"),
    ("offsets.topic.segment.bytes", "4194304"),
    ("transaction.state.log.segment.bytes", "4194304"),
];

const NODE: Settings = &[
    ("mirror.shards", "2"),
    ("mirror.metadata.refresh.interval.ms", "3000"),
    ("mirror.groups.sync.interval.ms", "300"),
    ("mirror.delete.delay.ms", "10000"),
    ("log.segment.bytes", "262144"),
];

const JOINED_NODE: Settings = &[
    ("broker.heartbeat.interval.ms", "500"),
    ("replica.lag.time.max.ms", "5000"),
    ("initial.broker.registration.timeout.ms", "600000"),
];

/// A process of a site. Broker 1 is also its cluster's only controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Broker(i32),
    Node(usize),
}

/// What a site is made of.
pub struct Layout<'a> {
    pub name: &'static str,
    /// With none, its one node is standalone.
    pub brokers: usize,
    pub nodes: usize,
    pub has_tls: bool,
    pub binary: &'a Path,
    pub directory: &'a Path,
}

pub struct Site {
    pub name: &'static str,
    pub nodes: Vec<Node>,
    pub client: Arc<Client>,
    base: Base,
    /// There if the other site mirrors this one over TLS.
    authority: Option<Authority>,
    down: Vec<Server>,
    frozen: Vec<Server>,
    ballast: Option<PathBuf>,
}

enum Base {
    Kafka(Box<Cluster>),
    Standalone { relay: Relay, _ports: [Port; 2] },
}

impl Layout<'_> {
    pub fn start(&self) -> Site {
        let directory = self.directory.join(self.name);
        fs::create_dir(&directory).expect("create a site's directory");
        let authority = self.has_tls.then(Authority::create);
        authority.iter().for_each(|authority| authority.issue_to("site", "/CN=site"));
        let keys = authority.as_ref().map(|authority| authority.path("site.pem"));
        let keys = keys
            .iter()
            .flat_map(|path| [("ssl.keystore.type", "PEM"), ("ssl.keystore.location", path)]);
        let (keys, protocol) =
            (keys.collect::<Vec<_>>(), if self.has_tls { "SSL" } else { "PLAINTEXT" });
        let node = || {
            let builder = Node::builder(self.binary).base_dir(&directory);
            with(builder.small_disk(DISK_MEBIBYTES), NODE)
        };
        let (base, nodes, address) = if self.brokers == 0 {
            let (base, node) = start_standalone(with(node(), &keys), protocol);
            let address = node.address().to_owned();
            (base, vec![node], address)
        } else {
            let kafka = self.start_kafka(&directory, protocol, &keys);
            let join = |id| with(node().join_on(&kafka, id, &["PLAINTEXT"]), JOINED_NODE).start();
            let nodes = (FIRST_NODE..).take(self.nodes).map(join).collect();
            let addresses: Vec<_> = kafka.brokers().iter().map(Broker::address).collect();
            let address = addresses.join(",");
            (Base::Kafka(kafka.into()), nodes, address)
        };
        let client = hasty_client(&address).into();
        let (down, frozen) = Default::default();
        Site { name: self.name, nodes, client, base, authority, down, frozen, ballast: None }
    }

    fn start_kafka(&self, directory: &Path, protocol: &str, keys: Settings) -> Cluster {
        let (all, all_but_one) = (self.brokers.to_string(), (self.brokers - 1).to_string());
        let replication = [
            ("default.replication.factor", all.as_str()),
            ("offsets.topic.replication.factor", &all),
            ("transaction.state.log.replication.factor", &all),
            ("min.insync.replicas", &all_but_one),
            ("transaction.state.log.min.isr", &all_but_one),
        ];
        let builder = Cluster::builder(Release::LATEST).brokers(self.brokers).base_dir(directory);
        let properties = BROKER.iter().chain(&replication).chain(keys);
        properties
            .fold(builder, |builder, (key, value)| builder.property(key, value))
            .relayed_listener(LISTENER, protocol)
            .start()
    }
}

fn with(builder: NodeBuilder, settings: Settings) -> NodeBuilder {
    settings.iter().fold(builder, |builder, (key, value)| builder.set(key, value))
}

fn start_standalone(builder: NodeBuilder, protocol: &str) -> (Base, Node) {
    let ports = [(); 2].map(|()| Port::reserve());
    let relay = Relay::start(ports[1].address());
    let node = builder
        .listen(ports[0].address())
        .listener(&format!("{LISTENER}://{}", ports[1].address()))
        .set("advertised.listeners", &format!("{LISTENER}://{}", relay.address()))
        .set("listener.security.protocol.map", &format!("{LISTENER}:{protocol}"))
        .start();
    (Base::Standalone { relay, _ports: ports }, node)
}

fn hasty_client(address: &str) -> Client {
    Client::connect_with(
        address,
        &[("request.timeout.ms", "2000"), ("default.api.timeout.ms", "3000")],
    )
}

impl Site {
    pub fn is_standalone(&self) -> bool {
        matches!(self.base, Base::Standalone { .. })
    }

    pub fn has_tls(&self) -> bool {
        self.authority.is_some()
    }

    pub fn new_client(&self) -> Client {
        hasty_client(self.client.address())
    }

    pub fn broker_ids(&self) -> Vec<i32> {
        match &self.base {
            Base::Kafka(kafka) => kafka.brokers().iter().map(Broker::id).collect(),
            Base::Standalone { .. } => Vec::new(),
        }
    }

    /// The processes that hold its logs.
    pub fn keepers(&self) -> Vec<Server> {
        let brokers = self.broker_ids().into_iter().map(Server::Broker);
        brokers.chain(self.is_standalone().then_some(Server::Node(0))).collect()
    }

    /// The links over which it is mirrored.
    pub fn relays(&self) -> Vec<&Relay> {
        match &self.base {
            Base::Kafka(kafka) => kafka.brokers().iter().map(Broker::relay).collect(),
            Base::Standalone { relay, .. } => vec![relay],
        }
    }

    /// Gives it a mirror of `source`, under the name of that site.
    pub fn create_mirror(&self, source: &Self) {
        let addresses: Vec<_> = source.relays().into_iter().map(Relay::address).collect();
        let (addresses, trusted) =
            (addresses.join(","), source.authority.as_ref().map(|ca| ca.path("ca.crt")));
        let mut config = vec![("bootstrap.servers", &*addresses), ("request.timeout.ms", "3000")];
        if let Some(trusted) = &trusted {
            config.extend([("security.protocol", "SSL"), ("ssl.truststore.location", trusted)]);
        }
        self.nodes[0].create(&["--mirror", source.name], &config).success();
    }

    /// Repeats a command until it succeeds, as the runbooks allow, and returns its report.
    pub fn insist(&self, line: &str) -> Report {
        let mut nodes = self.nodes.iter().cycle();
        let ask = || nodes.next().expect("it has a node").try_change(line);
        let report = wait_for(&format!("`{line}` on {}", self.name), ask, Result::is_ok);
        report.expect("a report was accepted")
    }

    pub fn is_up(&self, server: Server) -> bool {
        !self.down.contains(&server) && !self.frozen.contains(&server)
    }

    /// Sends `signal`. After SIGKILL, call [`Self::note_death`].
    pub fn signal(&self, server: Server, signal: Signal) {
        match (server, &self.base) {
            (Server::Broker(id), Base::Kafka(kafka)) => kafka.broker(id).signal(signal),
            (Server::Broker(_), _) => unreachable!("a standalone site has no broker"),
            (Server::Node(index), _) => self.nodes[index].signal(signal),
        }
    }

    pub fn note_death(&mut self, server: Server) {
        match (server, &mut self.base) {
            (Server::Broker(id), Base::Kafka(kafka)) => kafka.broker_mut(id).wait_for_end(),
            (Server::Broker(_), _) => unreachable!("a standalone site has no broker"),
            (Server::Node(index), _) => self.nodes[index].wait_for_crash(),
        }
        self.down.push(server);
    }

    pub fn kill(&mut self, server: Server) {
        self.assert_nodes_run();
        self.signal(server, Signal::KILL);
        self.note_death(server);
    }

    pub fn freeze(&mut self, server: Server) {
        self.signal(server, Signal::STOP);
        self.frozen.push(server);
    }

    pub fn stop_node(&mut self, index: usize) {
        self.nodes[index].stop();
        self.down.push(Server::Node(index));
    }

    /// Kills a node and takes all its files.
    pub fn wipe_node(&mut self, index: usize) {
        self.kill(Server::Node(index));
        fs::remove_dir_all(self.nodes[index].disk().join("data")).expect("empty a node's disk");
    }

    pub fn fill_disk(&mut self, index: usize) {
        self.ballast = Some(self.nodes[index].fill_disk());
    }

    /// Fails if a node has ended by itself.
    pub fn assert_nodes_run(&mut self) {
        for (index, node) in self.nodes.iter_mut().enumerate() {
            let is_expected = node.is_running() || self.down.contains(&Server::Node(index));
            assert!(is_expected, "node {index} of {} has ended by itself", self.name);
        }
    }

    /// Undoes all that was done to its links, servers and disks.
    pub fn heal(&mut self) {
        self.relays().into_iter().for_each(Relay::heal);
        std::mem::take(&mut self.frozen).into_iter().for_each(|one| self.signal(one, Signal::CONT));
        self.ballast
            .take()
            .into_iter()
            .for_each(|file| fs::remove_file(file).expect("free a disk"));
        let down = std::mem::take(&mut self.down);
        let nodes = self.nodes.iter_mut().enumerate();
        let mut nodes: Vec<_> =
            nodes.filter(|(index, _)| down.contains(&Server::Node(*index))).collect();
        nodes.iter_mut().for_each(|(_, node)| node.spawn());
        if let Base::Kafka(kafka) = &mut self.base {
            kafka.start_all();
        }
        nodes.into_iter().for_each(|(_, node)| _ = node.wait_for_log("listening on "));
    }
}
