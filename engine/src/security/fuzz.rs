//! The fuzz target for JAAS, SCRAM messages, key stores, certificate subjects and their mapping rules.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::principal::MappingRules;
use super::scram::{Client, Credential, Greeting, Hash};
use super::store::Purpose;
use super::{Reference, Secret, certificate, jaas, jks, pem};
use crate::fuzz::Target;

/// The number of a parser, and its input. A mapping rule can compile to tens of MiB.
pub const CREDENTIALS: Target = Target { name: "credentials", run, seeds, memory_max: 128 << 20 };

const PARSERS: [fn(&[u8]); 6] =
    [read_jaas, read_scram, read_jks, read_pem, read_subject, read_rules];

/// Self-signed, for `CN=Ann+UID=7,O=a\,b,C=DE`.
const CERTIFICATE: &str = "\
    MIIBLjCB4QIUAyugpve/jLc6OudQx/VtY7Ju6howBQYDK2VwMDoxCzAJBgNVBAYTAkRFMQwwCgYDVQQKDANhLGIxHTAK\
    BgNVBAMMA0FubjAPBgoJkiaJk/IsZAEBDAE3MB4XDTI3MDEwMjEyMzM1MFoXDTI3MDEwMzEyMzM1MFowOjELMAkGA1UE\
    BhMCREUxDDAKBgNVBAoMA2EsYjEdMAoGA1UEAwwDQW5uMA8GCgmSJomT8ixkAQEMATcwKjAFBgMrZXADIQCFxIrj8k+W\
    R8yW8JRCHm9wnEVbQed+EisNJnGEhAShWDAFBgMrZXADQQCDEFiUVkOb9JlsrQLCIopOu63V6xAIdj4rQp//rVBvGkJo\
    eDQ5A4xtNApDOOFtiG1RFxBwh90MRUwUhWtTcP8O\
    ";

fn run(input: &[u8]) {
    if let Some((&number, rest)) = input.split_first() {
        PARSERS[usize::from(number) % PARSERS.len()](rest);
    }
}

fn der() -> Vec<u8> {
    BASE64_STANDARD.decode(CERTIFICATE).expect("it is Base64")
}

fn seeds() -> Vec<Vec<u8>> {
    let pem = |label| format!("-----BEGIN {label}-----\n{CERTIFICATE}\n-----END {label}-----\n");
    let seeds: [(u8, Vec<u8>); 9] = [
        (
            0,
            r#"a.B required /* c */ user = ${env:U} pass="a\"\101${file:/p:k}" x='\t'; // d"#
                .into(),
        ),
        (1, "n,a=a=2Cb,n=a=2Cb,r=client,tokenauth=true".into()),
        (1, "r=clientserver,s=AAAA,i=4095".into()),
        (1, "c=biws,r=clientserver,p=AAAA".into()),
        (1, "v=AAAA".into()),
        (2, key_store()),
        (3, ["CERTIFICATE", "PRIVATE KEY"].map(pem).concat().into()),
        (4, der()),
        (5, r"RULE:^CN=(.*?)\+(.*)$/$1\/x/L, RULE:a/b/U,DEFAULT".into()),
    ];
    seeds.map(|(number, bytes)| [vec![number], bytes].concat()).into()
}

/// What follows the magic in a JKS file with one key and its certificate.
fn key_store() -> Vec<u8> {
    let sized = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    // An algorithm, and 48 bytes of salt, key and check.
    let key = [&b"\x30\x37\x30\x03\x06\x01\x2b\x04\x30"[..], &[7; 48]].concat();
    let (one, alias_and_time) = (&1u32.to_be_bytes()[..], b"\0\x01a\0\0\0\0\0\0\0\0");
    [one, one, alias_and_time, &sized(&key), one, b"\0\x05X.509", &sized(&der()), &[0; 20]].concat()
}

fn read_jaas(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    assert!(Reference::all(&text).all(|(spelling, _)| spelling.as_str().starts_with("${")));
    let Ok(options) = jaas::options(&(&*text).into()) else { return };
    let quote = |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
    let written: String = options
        .iter()
        .map(|(key, value)| format!("{}={}", quote(key), quote(value.expose())))
        .collect();
    assert_eq!(jaas::options(&format!("a required {written};").into()), Ok(options));
}

/// The input is tried as each of the four messages. Without the password, none proves anything.
fn read_scram(message: &[u8]) {
    let (hash, password) = (Hash::Sha256, Secret::from("password"));
    let start = |user| Client::start(hash, user, false, "client".into());
    if let Ok(Greeting { user, .. }) = Greeting::parse(message) {
        let first = Client::start(hash, &user, false, "client".into()).1;
        assert_eq!(Greeting::parse(&first).unwrap().user, user);
    }
    let (client, first) = start("user");
    if let Ok((proof, _)) = client.prove(&password, message) {
        assert!(proof.verify(message).is_err());
    }
    let credential = Credential::from_salted(hash, b"salted", vec![0], 4096);
    let (server, _) = Greeting::parse(&first).unwrap().challenge(hash, credential, "server");
    assert!(server.finish(message).is_err());
}

/// Without the store's password its digest is not checked, so the fuzzer gets past it.
fn read_jks(input: &[u8]) {
    let (bytes, password) = ([&jks::MAGIC, input].concat(), Secret::from("password"));
    if let Ok(contents) = jks::read(&bytes, None, Purpose::Trust) {
        assert!(contents.certificates.iter().map(|der| der.len()).sum::<usize>() < input.len());
    }
    let identity = jks::read(&bytes, None, Purpose::Identity(Some(&password)));
    assert!(!identity.is_ok_and(|contents| contents.key.is_some()));
}

/// With no password, since a key may ask for millions of rounds.
fn read_pem(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(identity) = pem::read(&text, Purpose::Identity(None)) {
        assert_eq!(pem::read(&text, Purpose::Trust).unwrap().certificates, identity.certificates);
    }
}

fn read_subject(der: &[u8]) {
    if let Ok(user) = MappingRules::default().user_of(der) {
        assert!(!user.contains('\0'));
    }
    certificate::expiry(der).map(certificate::date);
}

fn read_rules(input: &[u8]) {
    if let Ok(rules) = String::from_utf8_lossy(input).parse::<MappingRules>() {
        let _ = rules.user_of(&der());
    }
}
