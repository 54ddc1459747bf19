use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kmirror_io::{Backend, Stream, spawn_shard};
use rustls::{ClientConnection, ServerConnection};

use super::scram::{Client, Credential, Greeting, Hash, ScramError};
use super::*;

#[test]
fn scram_gives_the_messages_of_rfc_7677() {
    use base64::Engine;
    let salt = base64::prelude::BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
    let credential = Credential::derive(Hash::Sha256, &"pencil".into(), salt, 4096).unwrap();
    let exchange = |password: &str| {
        let (client, first) =
            Client::start(Hash::Sha256, "user", false, "rOprNGfwEbeRWgbNEkqO".into());
        let (server, challenge) = Greeting::parse(&first).unwrap().challenge(
            Hash::Sha256,
            credential.clone(),
            "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0",
        );
        let (expected, last) = client.prove(&password.into(), &challenge).unwrap();
        (expected, server.finish(&last))
    };
    let (expected, answer) = exchange("pencil");
    assert_eq!(answer.as_deref().unwrap(), b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
    assert_eq!(expected.verify(&answer.unwrap()), Ok(()));
    assert_eq!(expected.verify(b"v=AAAA"), Err(ScramError::Unproven));
    assert_eq!(exchange("pen").1, Err(ScramError::Unproven));
}

#[test]
fn scram_escapes_names_and_limits_iterations() {
    let (client, first) = Client::start(Hash::Sha512, "a=2C,b", false, "x".into());
    assert_eq!(Greeting::parse(&first).unwrap().user, "a=2C,b");
    assert_eq!(
        client.prove(&"p".into(), b"r=xy,s=AAAA,i=1").err(),
        Some(ScramError::Iterations(1))
    );
    assert!(Greeting::parse(b"n,a=admin,n=user,r=x").is_err());
}

#[test]
fn a_value_follows_its_file_and_outlasts_a_bad_one() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("secrets");
    std::fs::write(&path, "word=one").unwrap();
    let text = Secret::from(format!("<${{file:{}:word}}>", path.display()));
    let value =
        Reloading::new(Inputs::default(), move |inputs| inputs.resolve("key", &text)).unwrap();
    assert_eq!(
        (value.current().expose(), &*format!("{:?}", value.current())),
        ("<one>", "[hidden]")
    );
    for (contents, expected) in
        [("word=three", "<three>"), ("", "<three>"), ("word=four", "<four>")]
    {
        std::fs::write(&path, contents).unwrap();
        assert_eq!(value.refresh().expose(), expected);
    }
}

fn self_signed(directory: &Path) -> TlsSettings {
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -passout pass:word -keyout both.pem -out both.pem \
        -subj /CN=node -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:false";
    let made = Command::new("openssl").args(arguments.split(' ')).current_dir(directory).output();
    assert!(made.unwrap().status.success());
    let path = directory.join("both.pem");
    TlsSettings::new(|key| match key {
        "ssl.keystore.location" | "ssl.truststore.location" => path.to_str(),
        "ssl.key.password" => Some("word"),
        _ => None,
    })
}

#[test]
fn tls_carries_large_and_small_parts_on_both_back_ends() {
    let directory = tempfile::tempdir().unwrap();
    let (settings, inputs) = (self_signed(directory.path()), &mut Inputs::default());
    let client = Arc::new(settings.client(inputs).unwrap());
    let server = Arc::new(settings.server(inputs, ClientAuth::Required).unwrap());
    for backend in [Backend::IoUring, Backend::Epoll] {
        let client =
            ClientConnection::new(client.clone(), "localhost".try_into().unwrap()).unwrap();
        let server = ServerConnection::new(server.clone()).unwrap();
        spawn_shard("tls".into(), None, backend, || converse(client, server))
            .unwrap()
            .join()
            .unwrap();
    }
}

async fn converse(client: ClientConnection, server: ServerConnection) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let adopt = |stream| Stream::adopt(stream, Duration::from_secs(30)).unwrap();
    let mut near = adopt(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    let mut far = adopt(listener.accept().unwrap().0);
    let accept = async {
        far.fill(1).await?;
        far.start_tls(server).await
    };
    tokio::try_join!(near.start_tls(client), accept).unwrap();
    assert_eq!(far.peer_certificate().unwrap(), near.peer_certificate().unwrap());

    let large: Bytes = (0..5_000_000u32).map(|index| (index % 251) as u8).collect();
    let receive = async {
        assert_eq!(far.read_bytes(4).await?, "head");
        far.fill_for(large.len(), Some(100)).await
    };
    tokio::try_join!(near.send(vec!["head".into(), large.clone(), "tail".into()]), receive)
        .unwrap();
    assert!(far.buffered() == large && far.buffered().as_ptr().addr() % 512 == 100);
    far.consume(large.len());
    assert!(far.has_input());
    assert_eq!(far.read_bytes(4).await.unwrap(), "tail");
    assert!(!far.has_input());
    far.set_timeout(Duration::from_millis(20));
    assert_eq!(far.fill(1).await.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn jaas_options_are_read_as_kafka_reads_them() {
    let read = |text: &str| jaas::options(&text.into());
    let options =
        read(r#"a.B$C REQUIRED /* x=y */ user = bob pass="a\"b;\\ =\101" tab='\t';"#).unwrap();
    let values = ["user", "pass", "tab"].map(|key| options[key].expose());
    assert_eq!((values, options.len()), (["bob", "a\"b;\\ =A", "\t"], 3));
    for bad in
        ["M required p=\"hunter2\"", "M required p=\"hunter2;", "M hunter2;", "M required hunter2;"]
    {
        assert!(!read(bad).unwrap_err().contains("hunter2"));
    }
}
