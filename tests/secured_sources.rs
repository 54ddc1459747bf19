//! Mirrors of a source with TLS, SASL and ACLs; `kmirror check`; where secrets end up.

use std::collections::HashSet;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, mpsc};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use kmirror_harness::{
    Authority, Node, NodeBuilder, Outcome, Port, Scratch, assert_mirrored, now_ms, run, wait_for,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::checks::assert_read_only;
use crate::fixtures::{BINARY, blank_node};
use crate::guarded::{add_user, guarded_node, password};
use crate::secured_kafka::{Config, PASSWORD, SECURED};

const TOKEN_URL: &str = "sasl.oauthbearer.token.endpoint.url";

pub fn mirror(config: &Config, topic: &str) -> NodeBuilder {
    let entries = config.entries();
    let node = blank_node().mirror(entries[0].1, topic);
    entries.into_iter().fold(node, |node, (key, value)| node.set_mirror(key, value))
}

/// Mirrors a topic with each of `configs`, all on one node.
fn assert_each_mirrors(prefix: &str, configs: &[Config]) {
    let node = blank_node().set("mirror.secrets.dir", &SECURED.ca.path("")).start();
    let source = SECURED.kafka.client();
    for (index, config) in configs.iter().enumerate() {
        let name = format!("{prefix}-{index}");
        source.create_topic(&name, 1, &[]);
        source.fill(&name, 10, 10);
        node.create(&["--mirror", &name], &config.entries()).success();
        node.change(&format!("add --mirror {name} --topic {name}"));
        assert_mirrored(&source, &node, &name);
    }
}

fn check(config: &Config, topic: &str) -> Outcome {
    run_with(&["check", "--topic", topic, "--mirror-config"], config)
}

/// Runs a command whose last argument is a file with `config`.
fn run_with(arguments: &[&str], config: &Config) -> Outcome {
    let scratch = Scratch::create();
    let path = scratch.path().join("client.properties");
    let lines = config.entries().into_iter().map(|(key, value)| format!("{key} : {value} \r\n"));
    fs::write(&path, lines.collect::<String>()).unwrap();
    let mut command = Command::new(BINARY);
    run(command.args(arguments).arg(path))
}

#[track_caller]
fn assert_check_fails(config: &Config, topic: &str, words: [&str; 2]) {
    let named = |outcome: &Outcome| words.iter().all(|word| outcome.stdout.contains(word));
    let outcome = wait_for(words[0], || check(config, topic), named);
    outcome.assert_failure(1, "would not work");
    assert!(!outcome.stdout.contains(PASSWORD), "{outcome:?}");
}

fn token(life_seconds: i64) -> String {
    let now = now_ms() / 1000;
    let claims = format!(r#"{{"sub":"admin","iat":{},"exp":{}}}"#, now - 1, now + life_seconds);
    [r#"{"alg":"none"}"#, &claims, ""].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".")
}

/// An HTTPS endpoint that gives out short-lived tokens. It passes on each request.
fn token_endpoint() -> (String, mpsc::Receiver<String>) {
    let identity = SECURED.ca.path("broker.pem");
    #[allow(deprecated, reason = "it is the provider that the engine is built with")]
    let provider = rustls::crypto::ring::default_provider();
    let chain = vec![CertificateDer::from_pem_file(&identity).unwrap()];
    let tls = rustls::ServerConfig::builder_with_provider(provider.into());
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let tls = Arc::new(
        tls.with_single_cert(chain, PrivateKeyDer::from_pem_file(&identity).unwrap()).unwrap(),
    );
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}/token", listener.local_addr().unwrap());
    let (sender, requests) = mpsc::channel();
    let serve = move |socket| {
        let connection = rustls::ServerConnection::new(Arc::clone(&tls)).unwrap();
        let mut stream = BufReader::new(rustls::StreamOwned::new(connection, socket));
        let mut request = String::new();
        while stream.read_line(&mut request)? > 2 {}
        let length = request.lines().find_map(|line| line.strip_prefix("content-length: "));
        let length = length.map_or(0, |length| length.parse().unwrap());
        stream.by_ref().take(length).read_to_string(&mut request)?;
        let _ = sender.send(request);
        let body = format!(r#"{{"access_token":"{}"}}"#, token(5));
        write!(
            stream.get_mut(),
            "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    };
    std::thread::spawn(move || {
        listener.incoming().flatten().take(100).for_each(|socket| _ = serve(socket))
    });
    (url, requests)
}

#[test]
fn every_protocol_and_mechanism_mirrors() {
    fs::write(SECURED.ca.path("token"), token(3600) + "\n").unwrap();
    let (sasl, both) = (SECURED.config("SASL"), SECURED.config("BOTH"));
    let token_url = format!("file://{}", SECURED.ca.path("token"));
    assert_each_mirrors(
        "protocol",
        &[
            SECURED.config("TLS"),
            SECURED.config("TLS").set("ssl.enabled.protocols", "TLSv1.2,TLSv1.1"),
            SECURED.config("TLS").set("ssl.cipher.suites", "TLS_CHACHA20_POLY1305_SHA256"),
            SECURED.config("NAMELESS").set("ssl.endpoint.identification.algorithm", ""),
            sasl.clone().login("PLAIN", "admin", PASSWORD),
            sasl.login("SCRAM-SHA-256", "admin", PASSWORD),
            both.clone().login("SCRAM-SHA-512", "admin", PASSWORD),
            both.set("sasl.mechanism", "OAUTHBEARER").set(TOKEN_URL, &token_url),
        ],
    );
}

#[test]
fn stores_made_by_openssl_are_read() {
    let ca = &SECURED.ca;
    let export = format!("openssl pkcs12 -export -passout pass:{PASSWORD}");
    ca.run(&format!("{export} -in client.crt -inkey client.key -certfile ca.crt -out openssl.p12"));
    ca.run(&format!("{export} -in client.crt -inkey client.key -legacy -out legacy.p12"));
    ca.run(&format!("{export} -nokeys -in ca.crt -out openssl-trust.p12"));
    let encrypt = format!("openssl pkcs8 -topk8 -in client.key -passout pass:{PASSWORD}");
    ca.run(&format!("{encrypt} -v2 aes256 -out aes.key"));
    ca.run(&format!("{encrypt} -v1 PBE-SHA1-3DES -out des.key"));
    let base = SECURED
        .config("MUTUAL")
        .set("ssl.keystore.password", PASSWORD)
        .set("ssl.truststore.password", PASSWORD)
        .set("ssl.key.password", PASSWORD);
    let store = |name| base.clone().file("ssl.keystore.location", name);
    let inline = |key| {
        base.clone()
            .set("ssl.truststore.location", "")
            .set("ssl.truststore.certificates", ca.text("ca.crt").trim())
            .set("ssl.keystore.certificate.chain", ca.text("client.crt").trim())
            .set("ssl.keystore.key", ca.text(key).trim())
    };
    assert_each_mirrors(
        "openssl",
        &[
            store("client.pem"),
            store("openssl.p12")
                .set("ssl.keystore.type", "JKS")
                .file("ssl.truststore.location", "openssl-trust.p12"),
            store("legacy.p12"),
            inline("aes.key"),
            inline("des.key"),
        ],
    );
    let wrong = store("openssl.p12").set("ssl.keystore.password", "other");
    assert_check_fails(&wrong, "x", ["ssl.keystore.location", "password is wrong"]);
    assert_check_fails(
        &inline("aes.key").set("ssl.key.password", "other"),
        "x",
        ["cannot be decrypted", "ssl.key.password"],
    );
}

#[test]
fn stores_made_by_keytool_are_read() {
    let ca = &SECURED.ca;
    let keytool = |line: &str| ca.run(&format!("keytool -noprompt -storepass {PASSWORD} {line}"));
    let own = "-keystore own.jks -storetype JKS -keypass another";
    keytool(&format!("-genkeypair -alias me -keyalg RSA -keysize 2048 -dname CN=client {own}"));
    keytool(&format!("-certreq -alias me -file own.csr {own}"));
    ca.sign("own", "subjectAltName=DNS:client.test", 90);
    keytool(&format!("-importcert -alias ca -file ca.crt {own}"));
    keytool(&format!("-importcert -alias me -file own.crt {own}"));
    keytool(&format!(
        "-importkeystore -srckeystore own.jks -srcstorepass {PASSWORD} -srcalias me -srckeypass another \
         -destkeystore own.p12 -deststoretype PKCS12 -destkeypass {PASSWORD}"
    ));
    keytool("-importcert -file ca.crt -keystore trust.p12 -storetype PKCS12");
    let base = SECURED.config("MUTUAL").set("ssl.keystore.password", PASSWORD);
    let jks = base
        .clone()
        .file("ssl.keystore.location", "own.jks")
        .set("ssl.keystore.type", "PKCS12")
        .file("ssl.truststore.location", "own.jks");
    let pkcs12 = base
        .file("ssl.keystore.location", "own.p12")
        .file("ssl.truststore.location", "trust.p12")
        .set("ssl.truststore.password", PASSWORD);
    assert_each_mirrors("keytool", &[jks.clone().set("ssl.key.password", "another"), pkcs12]);
    assert_check_fails(&jks, "x", ["cannot be decrypted", "ssl.key.password"]);
}

/// The inodes of the node's connections to a listener.
fn sockets_to(listener: &str, node: &Node) -> HashSet<String> {
    let address: SocketAddr = SECURED.kafka.broker(1).listener(listener).parse().unwrap();
    let descriptors = fs::read_dir(format!("/proc/{}/fd", node.pid())).unwrap().flatten();
    let open: Vec<_> = descriptors.flat_map(|entry| fs::read_link(entry.path())).collect();
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let rows = rows.filter(|row| row[2].ends_with(&format!(":{:04X}", address.port())));
    rows.map(|row| format!("socket:[{}]", row[9]))
        .filter(|socket| open.contains(&socket.into()))
        .collect()
}

#[test]
fn sessions_and_tokens_are_renewed_under_load_without_an_error_or_a_gap() {
    let (url, requests) = token_endpoint();
    let jaas = format!(
        "a.LoginModule required clientId=\"me\" clientSecret=\"{PASSWORD}\" scope=\"a b\" ssl.truststore.location=\"{}\";",
        SECURED.ca.path("ca.crt")
    );
    let oauth = SECURED
        .config("BOTH")
        .set("sasl.mechanism", "OAUTHBEARER")
        .set(TOKEN_URL, &url)
        .set("sasl.jaas.config", &jaas);
    let scram = SECURED.config("BOTH").login("SCRAM-SHA-512", "admin", PASSWORD);
    let source = SECURED.source_with("renewed");
    let nodes = [oauth, scram].map(|config| mirror(&config, "renewed").start());
    // One each for metadata, groups and records.
    let first_sockets = nodes.each_ref().map(|node| {
        assert_mirrored(&source, node, "renewed");
        wait_for("three connections", || sockets_to("BOTH", node), |sockets| sockets.len() == 3)
    });
    let load = source.start_load("renewed", 500, 4000);
    for node in &nodes {
        node.wait_for_status("renewed", 0, |row| {
            assert!(row.error_message.is_none(), "{row:?}");
            row.destination_offset > Some(4000)
        });
    }
    drop(load);
    for (node, first) in nodes.iter().zip(first_sockets) {
        assert!(sockets_to("BOTH", node).is_superset(&first), "a connection was lost");
        assert_mirrored(&source, node, "renewed");
        assert!(!node.log().contains("WARN"), "{}", node.log());
    }
    let first = requests.recv().unwrap();
    assert!(
        first.contains(&format!("Basic {}\r\n", BASE64_STANDARD.encode(format!("me:{PASSWORD}"))))
    );
    assert!(first.ends_with("grant_type=client_credentials&scope=a+b"), "{first}");
}

#[test]
fn the_newer_oauth_keys_work_and_the_systems_roots_are_the_default() {
    let ((url, requests), source) = (token_endpoint(), SECURED.source_with("defaults"));
    let config = SECURED
        .config("BOTH")
        .set("ssl.truststore.location", "")
        .set("sasl.mechanism", "OAUTHBEARER")
        .set(TOKEN_URL, &url)
        .set("sasl.jaas.config", "M required extension_cluster=east;")
        .set("sasl.oauthbearer.client.credentials.client.id", "me")
        .set("sasl.oauthbearer.client.credentials.client.secret", "a:b")
        .set("sasl.oauthbearer.header.urlencode", "true");
    let roots = format!("SSL_CERT_FILE={}", SECURED.ca.path("ca.crt"));
    let node = mirror(&config, "defaults").launcher(&["env", &roots]).start();
    assert_mirrored(&source, &node, "defaults");
    assert!(requests.recv().unwrap().contains(&BASE64_STANDARD.encode("me:a%3Ab")));
    // The store for the brokers does not count for the endpoint.
    let config = config.file("ssl.truststore.location", "ca.crt");
    assert_check_fails(&config, "defaults", ["cannot get a token", TOKEN_URL]);
}

#[test]
fn a_store_that_is_replaced_is_used_without_a_restart() {
    let (source, ca, stranger) =
        (SECURED.source_with("reloaded"), &SECURED.ca, Authority::create());
    fs::copy(stranger.path("ca.crt"), ca.path("changing.crt")).unwrap();
    let mut node =
        mirror(&SECURED.config("TLS").file("ssl.truststore.location", "changing.crt"), "reloaded")
            .start();
    node.wait_for_log("unknown CA");
    fs::copy(ca.path("ca.crt"), ca.path("changing.crt")).unwrap();
    assert_mirrored(&source, &node, "reloaded");
}

#[test]
fn a_client_certificate_that_is_replaced_is_shown_without_a_restart() {
    let (source, ca) = (SECURED.source_with("rekeyed"), &SECURED.ca);
    let config = SECURED.config("MUTUAL").file("ssl.keystore.location", "changing.pem");
    let stranger = Authority::create();
    stranger.issue_to("client", "/CN=client");
    fs::copy(stranger.path("client.pem"), ca.path("changing.pem")).unwrap();
    let mut node = mirror(&config, "rekeyed").start();
    node.wait_for_log("ssl.keystore.location");
    fs::copy(ca.path("client.pem"), ca.path("changing.pem")).unwrap();
    assert_mirrored(&source, &node, "rekeyed");
}

#[test]
fn check_names_each_fault_and_its_fix() {
    let config = |listener| SECURED.config(listener);
    let stranger = Authority::create();
    let distrust = |config: Config| config.set("ssl.truststore.location", &stranger.path("ca.crt"));
    let any_name = |config: Config| config.set("ssl.endpoint.identification.algorithm", "");
    let protocol = |config: Config, name| config.set("security.protocol", name);
    let faults = [
        (
            config("BOTH").login("PLAIN", "admin", "wrong"),
            ["refuses the login", "password in sasl.jaas.config"],
        ),
        (
            config("SASL").login("SCRAM-SHA-256", "admin", "wrong"),
            ["refuses the login", "password in sasl.jaas.config"],
        ),
        (
            config("SASL").login("SCRAM-SHA-512", "admin", PASSWORD),
            ["does not offer it", "SCRAM-SHA-256"],
        ),
        (distrust(config("TLS")), ["unknown CA", "ssl.truststore.location"]),
        (any_name(distrust(config("TLS"))), ["unknown CA", "ssl.truststore.location"]),
        (config("MISNAMED"), ["not for the host name 127.0.0.1", "elsewhere.test"]),
        (config("NAMELESS"), ["in the CN does not count", "reissue it"]),
        (config("ISSUING"), ["marked as a CA", "CA:false"]),
        (config("EXPIRED"), ["expired on", "renew it"]),
        (any_name(config("EXPIRED")), ["expired on", "renew it"]),
        (config("MUTUAL"), ["client certificate", "ssl.keystore.location"]),
        (protocol(config("TLS"), "PLAINTEXT"), ["TLS", "security.protocol"]),
        (protocol(config("SASL"), "SSL"), ["does not seem to speak TLS", "security.protocol"]),
        (protocol(config("BOTH"), "SSL"), ["SASL", "security.protocol"]),
        (
            protocol(config("TLS"), "SASL_SSL").login("PLAIN", "admin", PASSWORD),
            ["does not use SASL", "security.protocol"],
        ),
        (
            config("SASL").login("PLAIN", "admin\"", PASSWORD),
            ["sasl.jaas.config", "quote is not closed"],
        ),
    ];
    for (config, words) in faults {
        assert_check_fails(&config, "x", words);
    }
    SECURED.source_with("checked");
    let report = check(&any_name(config("MISNAMED")), "checked").success();
    assert!(
        report.contains("DNS, TCP, TLS") && report.contains("its certificate expires on"),
        "{report}"
    );
}

#[test]
fn a_mirror_runs_with_the_least_rights_and_check_names_each_that_is_missing() {
    let (source, topic) = (SECURED.source_with("least"), "least");
    let config = SECURED.config("BOTH").login("PLAIN", "least", PASSWORD);
    assert_check_fails(
        &config,
        topic,
        ["DESCRIBE is denied on least", "--operation DESCRIBE --topic least"],
    );
    SECURED.grant("least", "DESCRIBE_CONFIGS TOPIC least");
    SECURED.grant("least", "DESCRIBE TOPIC least");
    assert_check_fails(&config, topic, ["READ is denied on least", "ACLs cannot be copied"]);
    SECURED.grant("least", "READ TOPIC least");
    SECURED.revoke("least", "DESCRIBE TOPIC least");
    SECURED.revoke("least", "DESCRIBE_CONFIGS TOPIC least");
    assert_check_fails(
        &config,
        topic,
        ["DESCRIBE_CONFIGS is denied on least", "not granted on all groups"],
    );
    SECURED.grant("least", "DESCRIBE_CONFIGS TOPIC least");
    SECURED.grant("least", "DESCRIBE GROUP *");
    SECURED.grant("least", "DESCRIBE CLUSTER kafka-cluster");
    let clean = |outcome: &Outcome| outcome.stdout.lines().all(|line| line.starts_with("ok"));
    assert_eq!(
        wait_for("a clean check", || check(&config, topic), clean).success().lines().count(),
        5
    );

    let node = mirror(&config, topic).start();
    assert_mirrored(&source, &node, topic);
    // A promotion waits for the settings and the group offsets too.
    node.change("promote --mirror default --all --quiet-period 100ms");
    assert!(!node.log().contains("WARN"), "{}", node.log());
}

#[test]
fn a_topic_whose_right_is_lost_shows_why_stays_read_only_and_recovers() {
    let topics = ["revoked", "spared"];
    let [source, _] = topics.map(|topic| SECURED.source_with(topic));
    for topic in topics {
        SECURED.grant("limited", &format!("READ TOPIC {topic}"));
        SECURED.grant("limited", &format!("DESCRIBE_CONFIGS TOPIC {topic}"));
    }
    let node =
        mirror(&SECURED.config("SASL").login("PLAIN", "limited", PASSWORD), "revoked,spared")
            .start();
    // The first time it loses sight of the topic too, and the second time only READ.
    for _ in 0..2 {
        assert_mirrored(&source, &node, "revoked");
        SECURED.revoke("limited", "READ TOPIC revoked");
        let row =
            node.wait_for_status("revoked", 0, |row| row.error_has("needs DESCRIBE and READ"));
        assert_eq!((row.lag, row.is("MIRRORING")), (None, true));
        assert_read_only(&node, "revoked");
        topics.iter().for_each(|topic| source.fill(topic, 10, 10));
        assert_mirrored(&source, &node, "spared");
        SECURED.grant("limited", "DESCRIBE TOPIC revoked");
        SECURED.grant("limited", "READ TOPIC revoked");
    }
    assert_mirrored(&source, &node, "revoked");
}

fn files_with(text: &str, directory: &Path) -> Vec<PathBuf> {
    let search = |path: PathBuf| match fs::read(&path) {
        _ if path.is_dir() => files_with(text, &path),
        Ok(bytes) if bytes.windows(text.len()).any(|window| window == text.as_bytes()) => {
            vec![path]
        }
        _ => Vec::new(),
    };
    fs::read_dir(directory).unwrap().flat_map(|entry| search(entry.unwrap().path())).collect()
}

fn assert_only_the_vault_has(secret: &str, node: &Node) {
    let files = files_with(secret, &node.data_dir());
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let vault = node.data_dir().join("mirror-secrets");
    assert_eq!(
        (files.len(), files[0].parent(), mode(&files[0]), mode(&vault)),
        (1, Some(&*vault), 0o600, 0o700)
    );
    let shown = ["list", "list --json", "describe", "describe --json"].map(|line| node.ask(line));
    let ready = ["ready", "ready --json"].map(|line| node.ask(line));
    let served = ["/", "/metrics"].map(|path| node.get(path));
    assert!(served.iter().all(|answer| answer.status == 200), "{served:?}");
    assert!(!format!("{shown:?}{ready:?}{served:?}{}", node.log()).contains(secret));
}

#[test]
fn secrets_stay_in_their_own_files() {
    let source = SECURED.source_with("hidden");
    let config = SECURED.config("BOTH").login("SCRAM-SHA-256", "admin", PASSWORD);
    let mut node = mirror(&config, "hidden").monitored().start();
    assert_mirrored(&source, &node, "hidden");
    node.stop();
    node.start_without_source();
    source.fill("hidden", 10, 10);
    assert_mirrored(&source, &node, "hidden");
    assert_only_the_vault_has(PASSWORD, &node);

    let other = config.login("PLAIN", "admin", "created-secret");
    node.create(&["--mirror", "other", "--dry-run"], &other.entries()).success();
    assert!(files_with("created-secret", &node.data_dir()).is_empty());
    // A write that a crash has cut short is not taken for a stored secret.
    let leftover = node.data_dir().join("mirror-secrets/unfinished.tmp");
    fs::write(&leftover, r#"a.LoginModule required username="admin" password="created-secret";"#)
        .unwrap();
    assert!(
        !node.create(&["--mirror", "other"], &other.entries()).success().contains("created-secret")
    );
    assert_only_the_vault_has("created-secret", &node);
    assert!(!leftover.exists());
    let alter = |jaas: &str| {
        node.command(&["alter", "--mirror", "other", "--set", &format!("sasl.jaas.config={jaas}")])
    };
    let refused = alter("M required password=altered-secret");
    refused.assert_failure(1, "semicolon");
    assert!(!refused.stderr.contains("altered-secret"));
    alter("M required username=a password=altered-secret;").success();
    assert_only_the_vault_has("altered-secret", &node);
    let moved = format!("alter --mirror other --set bootstrap.servers={}", node.address());
    node.ask(&moved).assert_failure(1, "set sasl.jaas.config again");
    node.change("delete --mirror other");
    assert_eq!(fs::read_dir(node.data_dir().join("mirror-secrets")).unwrap().count(), 1);
}

#[test]
fn a_login_that_fails_shows_why_and_no_secret() {
    let config = SECURED.config("BOTH").login("PLAIN", "admin", "refused-secret");
    let node = mirror(&config, "never-reached").monitored().start();
    let error = node.wait_for_row("the error", |row| row.error_message.is_some()).error_message;
    assert!(node.ask("ready").stdout.contains(&error.unwrap()));
    assert_only_the_vault_has("refused-secret", &node);
}

#[test]
fn a_reference_from_the_network_reaches_only_the_secrets_directory() {
    let (source, scratch) = (SECURED.source_with("referred"), Scratch::create());
    let path = |name: &str| scratch.path().join(name).display().to_string();
    fs::create_dir(path("allowed")).unwrap();
    for name in ["allowed/inside", "outside"] {
        fs::write(path(name), format!("word={PASSWORD}")).unwrap();
    }
    std::os::unix::fs::symlink(path("outside"), path("allowed/link")).unwrap();
    let with = |password: &str| SECURED.config("SASL").login("PLAIN", "admin", password);
    let file = |name| with(&format!("${{file:{}:word}}", path(name)));
    let node = mirror(&with("${env:WORD}"), "referred")
        .launcher(&["env", &format!("WORD={PASSWORD}")])
        .set("mirror.secrets.dir", &path("allowed"))
        .start();
    assert_mirrored(&source, &node, "referred");

    let token_file = with("x").set(TOKEN_URL, &format!("file:{}", path("outside")));
    for config in [
        file("outside"),
        file("allowed/../outside"),
        file("allowed/link"),
        with("${env:WORD}"),
        with("${stored:x}"),
        token_file,
    ] {
        node.create(&["--mirror", "remote"], &config.entries())
            .assert_failure(1, "mirror.secrets.dir");
    }
    let escaped =
        r#"M required clientId=a clientSecret=b ssl.truststore.location="\\044{env:WORD}";"#;
    let oauth = with("x").set("sasl.mechanism", "OAUTHBEARER").set(TOKEN_URL, &token_endpoint().0);
    node.create(&["--mirror", "remote"], &oauth.set("sasl.jaas.config", escaped).entries())
        .assert_failure(1, "cannot have escapes");
    node.ask("alter --mirror default --set ssl.key.password=${env:WORD}")
        .assert_failure(1, "mirror.secrets.dir");
    node.create(&["--mirror", "remote"], &file("allowed/inside").entries()).success();
    assert!(node.list().iter().all(|mirror| mirror.source_cluster_id == Some(source.cluster_id())));
    assert!(files_with(PASSWORD, &node.data_dir()).is_empty());
}

#[test]
fn deleting_the_key_turns_the_check_of_host_names_back_on() {
    let (source, key) = (SECURED.source_with("renamed"), "ssl.endpoint.identification.algorithm");
    let mut node = mirror(&SECURED.config("MISNAMED").set(key, ""), "renamed").start();
    assert_mirrored(&source, &node, "renamed");
    node.change(&format!("alter --mirror default --delete {key}"));
    node.wait_for_log("not for the host name");
}

#[test]
fn a_command_logs_in_to_a_node_with_its_command_config() {
    let (source, port) = (SECURED.source_with("commanded"), Port::reserve());
    let node = guarded_node(&port)
        .mirror(source.address(), "commanded")
        .set("listener.security.protocol.map", "SASL_PLAINTEXT:SASL_SSL")
        .set("ssl.keystore.location", &SECURED.ca.path("broker.pem"))
        .set("super.users", "User:ANONYMOUS;User:ann")
        .start();
    add_user(&node, "ann");
    let list = |password: &str| {
        let config = SECURED.config("BOTH").login("SCRAM-SHA-512", "ann", password);
        run_with(&["list", "--bootstrap-server", port.address(), "--command-config"], &config)
    };
    list("wrong").assert_failure(1, "refuses the login");
    assert!(list(&password("ann")).success().contains(source.address()));
}
