//! A node's listeners: passwords, certificates, and what is answered before a login.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use kafka_protocol::messages::{ApiVersionsRequest, SaslHandshakeRequest};
use kmirror_harness::{Authority, Outcome, PATIENCE, Port, Wire, kcat, run_briefly, wait_until};

use crate::fixtures::{BINARY, blank_node};
use crate::guarded::{
    add_user, grant, guarded_node, jaas, log_in, password, try_log_in, user_command,
};

const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];

/// Reads the topic `door` with kcat. `settings` are librdkafka's.
fn kcat_read(port: &Port, settings: &[String]) -> Outcome {
    let mut arguments = vec!["-C", "-t", "door", "-p", "0", "-e", "-q", "-m", "2"];
    arguments.extend(settings.iter().flat_map(|setting| ["-X", setting]));
    kcat(port.address(), &arguments)
}

/// librdkafka's settings for TLS. `identity` is the path of a key and a certificate, less the ending.
fn tls_settings(ca: &Authority, identity: Option<String>) -> Vec<String> {
    let mut settings =
        vec!["security.protocol=ssl".into(), format!("ssl.ca.location={}", ca.path("ca.crt"))];
    settings.extend(identity.iter().flat_map(|path| {
        [format!("ssl.key.location={path}.key"), format!("ssl.certificate.location={path}.crt")]
    }));
    settings
}

#[test]
fn stock_clients_log_in_with_each_mechanism_and_no_password_is_kept_or_logged() {
    let (ca, plain, tls) = (Authority::create(), Port::reserve(), Port::reserve());
    ca.issue_to("node", "/CN=node");
    let node = guarded_node(&plain)
        .listener(&format!("OUTER://{}", tls.address()))
        .set("listener.security.protocol.map", "OUTER:SASL_SSL")
        .set("listener.name.outer.ssl.keystore.location", &ca.path("node.pem"))
        .start();
    add_user(&node, "ann");
    grant(
        &mut Wire::connect(node.address()),
        "ann",
        &["ALLOW WRITE TOPIC door", "ALLOW READ TOPIC door"],
    );
    let (client, mut expected) = (node.client(), String::new());
    client.create_topic("door", 1, &[]);
    for (protocol, port) in [("SASL_PLAINTEXT", &plain), ("SASL_SSL", &tls)] {
        for mechanism in MECHANISMS {
            let send = |user, password: &str| {
                client
                    .producer(&[
                        ("bootstrap.servers", port.address()),
                        ("security.protocol", protocol),
                        ("sasl.mechanism", mechanism),
                        ("sasl.jaas.config", &jaas(mechanism, user, password)),
                        ("ssl.truststore.type", "PEM"),
                        ("ssl.truststore.location", &ca.path("ca.crt")),
                    ])
                    .try_send("door", 0, [mechanism])
            };
            for (user, password) in [("ann", "wrong-s3cret"), ("ann-s3cret", "ann-s3cret")] {
                let error = send(user, password).unwrap_err();
                assert!(error.contains("the user name or the password is wrong"), "{error}");
            }
            send("ann", &password("ann")).unwrap();
            expected += &format!("{mechanism}\n");
            let settings = [
                format!("security.protocol={protocol}"),
                format!("sasl.mechanism={mechanism}"),
                format!("ssl.ca.location={}", ca.path("ca.crt")),
                "sasl.username=ann".into(),
                format!("sasl.password={}", password("ann")),
            ];
            assert_eq!(kcat_read(port, &settings).success(), expected);
        }
    }
    assert!(
        node.log().contains("its login with SCRAM-SHA-512 has failed")
            && !node.log().contains("s3cret")
    );
    let found = run_briefly(Command::new("grep").args(["-rl", "s3cret"]).arg(node.data_dir()));
    assert_eq!((found.code, &*found.stdout), (Some(1), ""));
}

#[test]
fn a_certificate_names_its_principal_as_java_does_and_the_nodes_own_is_reloaded() {
    let (ca, port) = (Authority::create(), Port::reserve());
    let subject = "/C=DE/O=Shop, Inc./OU=a=b/CN=Zoë #1/emailAddress=z@x";
    for (name, subject) in [("node", "/CN=node"), ("zoe", subject), ("bob", "/CN=bob")] {
        ca.issue_to(name, subject);
    }
    let node = blank_node()
        .listener(&format!("SSL://{}", port.address()))
        .set("ssl.keystore.location", &ca.path("node.pem"))
        .set("ssl.truststore.location", &ca.path("ca.crt"))
        .set("ssl.client.auth", "required")
        .set("super.users", "User:ANONYMOUS")
        .start();
    let principal = r"1.2.840.113549.1.9.1=#16037a4078,CN=Zoë \#1,OU=a\=b,O=Shop\, Inc.,C=DE";
    grant(&mut Wire::connect(node.address()), principal, &["ALLOW ALL TOPIC door"]);
    let client = node.client();
    client.create_topic("door", 1, &[]);
    let send = |name: &str| {
        client
            .producer(&[
                ("bootstrap.servers", port.address()),
                ("security.protocol", "SSL"),
                ("ssl.truststore.type", "PEM"),
                ("ssl.truststore.location", &ca.path("ca.crt")),
                ("ssl.keystore.type", "PEM"),
                ("ssl.keystore.location", &ca.path(&format!("{name}.pem"))),
            ])
            .try_send("door", 0, [name])
    };
    assert_eq!(send("zoe"), Ok(vec![0]));
    assert!(send("bob").unwrap_err().contains("AuthorizationException"));
    let read = |identity| kcat_read(&port, &tls_settings(&ca, identity));
    assert_eq!(read(Some(ca.path("zoe"))).success(), "zoe\n");
    let stranger = Authority::create();
    for (identity, reason) in [
        (None, "peer sent no certificates"),
        (Some(stranger.path("ca")), "invalid peer certificate"),
    ] {
        let outcome = read(identity);
        assert_eq!((outcome.code, &*outcome.stdout), (Some(1), ""));
        wait_until(reason, || node.log().contains(reason));
    }

    ca.issue_to("node", "/CN=renewed");
    let show =
        || run_briefly(Command::new("openssl").args(["s_client", "-connect", port.address()]));
    wait_until("the new certificate", || show().stdout.contains("renewed"));
}

#[test]
fn a_requested_certificate_is_mapped_to_a_user_and_none_is_anonymous() {
    let (ca, port) = (Authority::create(), Port::reserve());
    for (name, subject) in [("node", "/CN=node"), ("ann", "/O=Shop/CN=Ann")] {
        ca.issue_to(name, subject);
    }
    let node = blank_node()
        .listener(&format!("SSL://{}", port.address()))
        .set("mirror.io.backend", "epoll")
        .set("ssl.keystore.location", &ca.path("node.pem"))
        .set("ssl.truststore.location", &ca.path("ca.crt"))
        .set("ssl.client.auth", "requested")
        .set("ssl.principal.mapping.rules", "RULE:CN=(.*),O=Shop/$1/L")
        .set("super.users", "User:ann")
        .start();
    let read =
        |name: Option<_>| kcat_read(&port, &tls_settings(&ca, name.map(|name| ca.path(name))));
    // Only a client that may see the topic learns that there is none.
    read(Some("ann")).assert_failure(1, "Unknown topic");
    read(None).assert_failure(1, "Topic authorization failed");
    assert_eq!(read(Some("node")).code, Some(1));
    wait_until("the reason", || node.log().contains("mapping.rules fits \"CN=node\""));
}

/// Sends `frames`, and returns all that is answered until the node hangs up.
fn answers(address: &str, frames: &[&[u8]]) -> Vec<u8> {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let framed = frames.iter().map(|frame| [&(frame.len() as u32).to_be_bytes(), *frame].concat());
    stream.write_all(&framed.flatten().collect::<Vec<_>>()).unwrap();
    let mut answers = Vec::new();
    stream.read_to_end(&mut answers).unwrap();
    answers
}

#[test]
fn only_the_handshake_is_answered_before_a_login() {
    let port = Port::reserve();
    let node = guarded_node(&port).set("super.users", "User:ann").start();
    add_user(&node, "ann");
    let handshake =
        |version: u8| [&[0, 17, 0, version], &b"\0\0\0\x01\xff\xff\0\x05PLAIN"[..]].concat();
    let greeting = answers(port.address(), &[&handshake(1), b""]);
    let apis = Wire::connect(port.address()).call(3, &ApiVersionsRequest::default()).api_keys;
    assert!(apis.len() >= 40);
    for api in apis.iter().filter(|api| ![17, 18, 36].contains(&api.api_key)) {
        let request =
            [&api.api_key.to_be_bytes(), &api.max_version.to_be_bytes(), &[0; 60][..]].concat();
        assert_eq!(answers(port.address(), &[&request]), b"", "API {}", api.api_key);
        assert_eq!(answers(port.address(), &[&handshake(1), &request]), greeting);
    }
    let count = |text| node.log().matches(text).count();
    wait_until("the reasons", || count("without logging in") == 2 * (apis.len() - 3));

    // After version 0 of the handshake tokens are bare, and an empty one says yes.
    let bare =
        |token: &[u8]| answers(port.address(), &[&handshake(0), token, b""]).len() - greeting.len();
    assert_eq!(
        [bare(b"\0ann\0ann-s3cret"), bare(b"\0ann\0wrong"), bare(b"bob\0ann\0ann-s3cret")],
        [4, 0, 0]
    );
    let again = SaslHandshakeRequest::default().with_mechanism("GSSAPI".into());
    assert_eq!(Wire::connect(port.address()).call(1, &again).error_code, 33);
    assert_eq!(log_in(port.address(), "ann").call(1, &again).error_code, 34);
    // The listener without a login is under the ACLs too.
    node.ask("describe").assert_failure(1, "for User:ANONYMOUS");
}

#[test]
fn users_are_made_before_the_first_start_and_changed_while_the_node_runs() {
    let port = Port::reserve();
    let mut node = guarded_node(&port).start();
    node.stop();
    let directory = node.data_dir();
    fs::remove_dir_all(&directory).unwrap();
    let piped = r#"echo "$1" | "$0" user add ../a,b --data-dir "$2""#;
    let add = |password| {
        run_briefly(Command::new("sh").args(["-c", piped, BINARY, password]).arg(&directory))
    };
    assert_eq!(add("first").success(), "Added ../a,b.\n");
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let files =
        fs::read_dir(directory.join("users")).unwrap().map(|file| mode(&file.unwrap().path()));
    assert_eq!((mode(&directory.join("users")), files.collect()), (0o700, vec![0o600]));

    node.start();
    let codes =
        || ["first", "second"].map(|password| try_log_in(port.address(), "../a,b", password).1);
    assert_eq!(codes(), [0, 58]);
    assert_eq!(add("second").success(), "Changed the password of ../a,b.\n");
    assert_eq!(codes(), [58, 0]);
    assert_eq!(user_command(&directory, &["list"]).success(), "../a,b\n");
    user_command(&directory, &["remove", "../a,b"]).success();
    assert_eq!(codes(), [58, 58]);
    user_command(&directory, &["remove", "bob"]).assert_failure(1, "there is no user \"bob\"");
    user_command(&directory, &["add", "bob"]).assert_failure(1, "a password has 1 to");
    user_command(&directory, &["add", "ANONYMOUS"]).assert_failure(1, "a user's name");
}
