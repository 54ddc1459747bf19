//! The fuzz target for `.properties` files, and for the values of the keys in them.

use super::{
    Address, MirrorConfig, NodeConfig, Properties, ThrottledReplicas, TopicConfig, syntax,
};
use crate::fuzz::Target;

/// A file. A pattern in it can compile to tens of MiB. Nothing that it names is opened or resolved.
pub const SETTINGS: Target = Target { name: "settings", run, seeds, memory_max: 128 << 20 };

const SEEDS: [&str; 5] = [
    "# a comment\r\n! another\na\\ b : c\\\n   d\\u00e9\\ud83d\\ude00\\t\nbare\n0:1,2:3=[::1]:9\n",
    "bootstrap.servers=SSL://a:1,[::1]:2\nsecurity.protocol=SASL_SSL\nsasl.mechanism=PLAIN\n\
     fetch.max.bytes=9\nmirror.groups.include=a{1,3},b\nmirror.acl.include=topic;a.*;read;allow;*\n",
    "listeners=SASL_SSL://127.0.0.1:1,OWN://:2\nlistener.security.protocol.map=OWN:SSL\n\
     advertised.listeners=OWN://a:2\nsasl.enabled.mechanisms=PLAIN\nsuper.users=User:a;User:b\n\
     ssl.client.auth=required\nssl.principal.mapping.rules=DEFAULT\nlog.dirs=d\n",
    "controller.quorum.bootstrap.servers=a:1\nnode.id=9\nlisteners=IN://a:1,OUT://a:2\n\
     inter.broker.listener.name=IN\nlistener.security.protocol.map=CONTROLLER:SSL,IN:SSL,OUT:SASL_SSL\n",
    "cleanup.policy=compact,delete\nretention.ms=-1\nsegment.bytes=1\nmin.cleanable.dirty.ratio=0.5\n\
     max.message.bytes=9\nmessage.timestamp.type=LogAppendTime\ndelete.retention.ms=1\n",
];

fn seeds() -> Vec<Vec<u8>> {
    SEEDS.map(Vec::from).into()
}

fn escape(text: &str) -> String {
    text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect()
}

fn run(input: &[u8]) {
    let Ok(entries) = syntax::entries(&String::from_utf8_lossy(input)) else { return };
    let line = |(key, value): &(String, String)| format!("{}={}\n", escape(key), escape(value));
    assert_eq!(
        syntax::entries(&entries.iter().map(line).collect::<String>()).as_ref(),
        Ok(&entries)
    );
    for (key, value) in &entries {
        let _ = key.parse::<ThrottledReplicas>();
        if let Ok(address) = value.parse::<Address>() {
            assert_eq!(address.to_string().parse(), Ok(address));
        }
    }

    let properties: Properties = entries.into_iter().collect();
    let _ = (NodeConfig::new(&properties), TopicConfig::check(&properties));
    // What is stored of a mirror's settings means the same after a restart.
    if let Ok(mirror) = MirrorConfig::new(&properties) {
        let stored = MirrorConfig::new(&mirror.properties).unwrap();
        assert_eq!((stored.bootstrap, stored.properties), (mirror.bootstrap, mirror.properties));
    }
    // A source's settings are taken unchecked.
    TopicConfig::new(properties);
}
