//! One stock broker with a listener for each kind of security, and the settings that reach them.

use std::sync::LazyLock;

use kafka_protocol::messages::CreateAclsRequest;
use kmirror_harness::{Authority, Client, Cluster, Release, Wire, run};

use crate::guarded::{acl, revoke};

/// Every user's and every store's.
pub const PASSWORD: &str = "Tr0ub4dor";

pub static SECURED: LazyLock<Secured> = LazyLock::new(Secured::start);

pub struct Secured {
    pub kafka: Cluster,
    pub ca: Authority,
}

/// The lines of a client's file. A later one overrides an earlier one.
#[derive(Clone)]
pub struct Config(Vec<(String, String)>);

impl Config {
    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.0.push((key.into(), value.replace('\n', " \\\n  ")));
        self
    }

    /// Sets `key` to the path of one of the authority's files.
    pub fn file(self, key: &str, name: &str) -> Self {
        self.set(key, &SECURED.ca.path(name))
    }

    pub fn login(self, mechanism: &str, user: &str, password: &str) -> Self {
        let jaas = format!("a.LoginModule required\nusername=\"{user}\"\npassword=\"{password}\";");
        self.set("sasl.mechanism", mechanism).set("sasl.jaas.config", &jaas)
    }

    pub fn entries(&self) -> Vec<(&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect()
    }
}

const LISTENERS: [(&str, &str); 8] = [
    ("TLS", "SSL"),
    ("MUTUAL", "SSL"),
    ("EXPIRED", "SSL"),
    ("MISNAMED", "SSL"),
    ("NAMELESS", "SSL"),
    ("ISSUING", "SSL"),
    ("SASL", "SASL_PLAINTEXT"),
    ("BOTH", "SASL_SSL"),
];

impl Secured {
    fn start() -> Self {
        let ca = Authority::create();
        ca.issue("broker", "subjectAltName=IP:127.0.0.1", 90);
        ca.issue("expired", "subjectAltName=IP:127.0.0.1", 0);
        ca.issue("misnamed", "subjectAltName=DNS:elsewhere.test", 9);
        ca.issue("nameless", "basicConstraints=CA:false", 90);
        ca.issue("issuing", "basicConstraints=CA:true", 90);
        ca.issue("client", "subjectAltName=DNS:client.test", 90);
        let mut builder = Cluster::builder(Release::LATEST)
            .property(
                "authorizer.class.name",
                "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            )
            .property("super.users", "User:ANONYMOUS;User:admin;User:CN=client")
            .property("connections.max.reauth.ms", "2000")
            .property("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER")
            .property("listener.name.sasl.sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256")
            .property("ssl.keystore.type", "PEM")
            .property("ssl.keystore.location", &ca.path("broker.pem"))
            .property("ssl.truststore.type", "PEM")
            .property("ssl.truststore.location", &ca.path("ca.crt"))
            .property("listener.name.mutual.ssl.client.auth", "required");
        for name in ["expired", "misnamed", "nameless", "issuing"] {
            let key = format!("listener.name.{name}.ssl.keystore.location");
            builder = builder.property(&key, &ca.path(&format!("{name}.pem")));
        }
        for (name, protocol) in LISTENERS {
            builder = builder.listener(name, protocol);
        }
        let users = ["admin", "least", "limited"].map(|user| format!("user_{user}=\"{PASSWORD}\""));
        let modules = [
            ("plain", format!("plain.PlainLoginModule required {}", users.join(" "))),
            ("scram-sha-256", "scram.ScramLoginModule required".into()),
            ("scram-sha-512", "scram.ScramLoginModule required".into()),
            ("oauthbearer", "oauthbearer.OAuthBearerLoginModule required".into()),
        ];
        for (mechanism, module) in modules {
            for listener in ["sasl", "both"] {
                let key = format!("listener.name.{listener}.{mechanism}.sasl.jaas.config");
                builder =
                    builder.property(&key, &format!("org.apache.kafka.common.security.{module};"));
            }
        }
        let kafka = builder.start();
        for bits in [256, 512] {
            let line = format!(
                "org.apache.kafka.tools.ConfigCommand --bootstrap-server {} --alter --entity-type users \
                 --entity-name admin --add-config SCRAM-SHA-{bits}=[password={PASSWORD}]",
                kafka.address()
            );
            run(Release::LATEST.java(&["-XX:TieredStopAtLevel=1"], "warn").args(line.split(' ')))
                .success();
        }
        Self { kafka, ca }
    }

    /// Settings for `listener` that trust the authority, with no identity yet.
    pub fn config(&self, listener: &str) -> Config {
        let (_, protocol) = LISTENERS.iter().find(|(name, _)| *name == listener).unwrap();
        Config(Vec::new())
            .set("bootstrap.servers", self.kafka.broker(1).listener(listener))
            .set("security.protocol", &protocol.to_lowercase())
            .file("ssl.truststore.location", "ca.crt")
    }

    /// A client that may do anything, and a new topic with ten records.
    pub fn source_with(&self, topic: &str) -> Client {
        let source = self.kafka.client();
        source.create_topic(topic, 1, &[("retention.ms", "777777777")]);
        source.fill(topic, 10, 10);
        source
    }

    /// `right` is `OPERATION TYPE NAME`.
    pub fn grant(&self, user: &str, right: &str) {
        let request =
            CreateAclsRequest::default().with_creations(vec![acl(user, &format!("ALLOW {right}"))]);
        assert_eq!(Wire::connect(self.kafka.address()).call(3, &request).results[0].error_code, 0);
    }

    pub fn revoke(&self, user: &str, right: &str) {
        revoke(&mut Wire::connect(self.kafka.address()), user, &format!("ALLOW {right}"));
    }
}
