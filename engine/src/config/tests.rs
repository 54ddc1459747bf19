use super::*;

fn mirror(file: &[u8]) -> Result<MirrorConfig, String> {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, file).unwrap();
    Properties::load(saved.path())
        .and_then(|read| MirrorConfig::new(&read))
        .map_err(|error| error.to_string())
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let messy = "\u{feff}bootstrap.servers = PLAINTEXT://a:1 , [::1]:2, \r\n\r\n# note\r\n  isolation.level: READ_UNCOMMITTED \r\n\
        security.protocol=plaintext\t\r\n";
    let config = mirror(messy.as_bytes()).unwrap();
    assert_eq!(
        config.bootstrap.iter().map(Address::to_string).collect::<Vec<_>>(),
        ["a:1", "[::1]:2"]
    );
    assert!(!config.read_committed && config.warnings.is_empty());
}

#[test]
fn a_bad_value_names_its_key_and_what_would_do() {
    let error =
        |line: &str| mirror(format!("bootstrap.servers=a:1\n{line}").as_bytes()).unwrap_err();
    assert_eq!(
        error("bootstrap.servers=a"),
        "bootstrap.servers: \"a\" has no port; write HOST:PORT"
    );
    assert_eq!(
        error("fetch.max.bytes=1MB"),
        "fetch.max.bytes: \"1MB\" is not a whole number from 1 to 2147483647"
    );
    assert_eq!(
        error("security.protocol=TLS"),
        "security.protocol: \"TLS\" is not supported; use PLAINTEXT or SSL or SASL_PLAINTEXT or SASL_SSL"
    );
}

#[test]
fn client_keys_are_dropped_in_silence_and_a_typo_is_reported() {
    let config =
        mirror(b"bootstrap.servers=a:1\ngroup.id=g\nssl.provider=x\nisolation.levl=x").unwrap();
    assert_eq!(
        config.warnings,
        ["the key \"isolation.levl\" is unknown and has no effect; the nearest is isolation.level"]
    );
    assert_eq!(config.properties.iter().collect::<Vec<_>>(), [("bootstrap.servers", "a:1")]);
}

#[test]
fn a_pattern_matches_whole_names_and_takes_a_name_literally() {
    let pattern: Pattern = "orders.eu, logs-\\d{1,2},a|b".parse().unwrap();
    let names = ["orders.eu", "orders-eu", "orders.eu2", "logs-12", "logs-123", "a", "ab"];
    assert_eq!(
        names.map(|name| pattern.matches(name)),
        [true, false, false, true, false, true, false]
    );
    assert!("*".parse::<Pattern>().unwrap_err().contains("`.*`"));
    assert!("a)|(b".parse::<Pattern>().is_err());
}

#[test]
fn files_are_read_as_java_reads_them() {
    let text = b"\xef\xbb\xbfbootstrap.servers : a:1,\\\r\n   b:2  \r\n! note \\\rsecurity.protocol sasl_ssl\t\n\
        ssl.key.password=\\u00e9\xe9\x80\\ud83d\\ude00\\=\\\\\nclient\\.rack\n";
    let config = mirror(text).unwrap();
    assert_eq!(
        config.properties.iter().collect::<Vec<_>>(),
        [
            ("bootstrap.servers", "a:1,b:2"),
            ("security.protocol", "sasl_ssl"),
            ("ssl.key.password", "éé\u{80}😀=\\")
        ]
    );
    assert!(config.security.tls.is_some() && config.warnings.is_empty());
    assert!(!format!("{config:?}").contains('é'));
    let error = |text| mirror(text).unwrap_err().to_string();
    assert!(error(b"\xff\xfeb\0").contains("byte-order mark"));
    assert!(error(b"\nssl.key.password=\\u12").ends_with("line 2 has a malformed \\u escape"));
}

#[test]
fn a_stray_line_is_reported_and_not_quoted() {
    let warnings =
        mirror(b"bootstrap.servers=a:1\nssl.keystore.key=-----BEGIN\nMIIEvQ").unwrap().warnings;
    assert!(warnings[0].contains("backslash") && !warnings[0].contains("MIIE"), "{warnings:?}");
}

#[test]
fn a_blank_does_not_hide_a_key_from_the_network() {
    let sent = serde_json::from_str(r#"{" ssl.truststore.location": "${env:HOME}"}"#).unwrap();
    assert!(client::admit(&sent, None).unwrap_err().starts_with("ssl.truststore.location"));
}

#[test]
fn a_password_in_a_url_is_a_secret() {
    let url = [("sasl.oauthbearer.token.endpoint.url", "https://id:hunter2@idp.example.com/")];
    assert!(!format!("{:?}", Properties::from_iter(url)).contains("hunter2"));
}
