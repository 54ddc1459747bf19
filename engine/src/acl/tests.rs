use super::Operation::{Describe, DescribeConfigs, Read, Write};
use super::*;

fn ann(host: &str) -> Requester {
    Requester { principal: "User:ann".into(), host: host.parse().unwrap() }
}

#[test]
fn it_takes_a_grant_and_no_denial() {
    let table: [(&[&str], _, _); 13] = [
        (&[], Read, false),
        (&["ALLOW ann READ TOPIC orders"], Read, true),
        (&["ALLOW ann READ TOPIC orders"], Write, false),
        (&["ALLOW ann READ TOPIC orders"], Describe, true),
        (&["ALLOW ann ALTER_CONFIGS TOPIC orders"], DescribeConfigs, true),
        (&["ALLOW ann ALTER_CONFIGS TOPIC orders"], Describe, false),
        (&["ALLOW bob ALL TOPIC *", "ALLOW ann ALL GROUP *"], Read, false),
        (&["ALLOW * ALL TOPIC *"], Write, true),
        (&["ALLOW ann READ TOPIC orders+"], Read, true),
        (
            &["ALLOW ann READ TOPIC ord", "ALLOW ann READ TOPIC x+", "ALLOW ann ALL TOPIC *+"],
            Read,
            false,
        ),
        (&["ALLOW ann READ TOPIC orders", "DENY * ALL TOPIC o+"], Read, false),
        (&["ALLOW ann READ TOPIC o+", "DENY ann READ TOPIC *"], Read, false),
        (&["ALLOW ann READ TOPIC o+", "DENY ann READ TOPIC *"], Describe, true),
    ];
    for (lines, operation, expected) in table {
        let allowed =
            Acls::of(lines).allows(&ann("10.0.0.1"), operation, Resource::Topic, "orders");
        assert_eq!(allowed, expected, "{operation:?} under {lines:?}");
    }
}

#[test]
fn a_host_is_an_address_in_any_spelling_or_a_range() {
    for (host, from, expected) in [
        ("10.0.0.1", "10.0.0.1", true),
        ("10.0.0.1", "10.0.0.2", false),
        ("10.0.0.1", "::ffff:10.0.0.1", true),
        ("0:0:0:0:0:0:0:1", "::1", true),
        ("10.0.0.0/24", "10.0.0.255", true),
        ("10.0.0.0/24", "10.0.1.0", false),
        ("10.0.0.0/33", "10.0.0.0", false),
        ("::/0", "2001:db8::1", true),
        ("localhost", "127.0.0.1", false),
    ] {
        let acls = Acls::of(&[&format!("ALLOW ann READ TOPIC a {host}")]);
        assert_eq!(acls.allows(&ann(from), Read, Resource::Topic, "a"), expected, "{host} {from}");
    }
}

#[test]
fn some_topic_is_writable_unless_denials_cover_every_grant() {
    for (grant, denial, expected) in [
        ("a", "b", true),
        ("a", "a", false),
        ("ab", "a+", false),
        ("ab+", "a+", false),
        ("a+", "a", true),
        ("a+", "*", false),
        ("*", "a+", true),
        ("*", "*", false),
    ] {
        let acls = Acls::of(&[
            &format!("ALLOW ann WRITE TOPIC {grant}"),
            &format!("DENY ann ALL TOPIC {denial}"),
        ]);
        assert_eq!(
            acls.allows_some(&ann("::1"), Write, Resource::Topic),
            expected,
            "{grant} {denial}"
        );
    }
}

#[test]
fn a_filter_takes_a_name_as_it_is_or_finds_what_covers_it() {
    let acls =
        Acls::of(&["ALLOW a READ TOPIC *", "ALLOW a READ TOPIC o+", "ALLOW a READ TOPIC or"]);
    let found = |name, matching| {
        let filter = Filter::from_wire((2, name, matching), (None, None, 1, 1)).unwrap();
        acls.iter().filter(|acl| filter.matches(acl)).map(|acl| &*acl.name).collect::<Vec<_>>()
    };
    assert_eq!(found(Some("or"), 1), ["or"]);
    assert_eq!(found(Some("or"), 2), ["*", "o", "or"]);
    assert_eq!(found(None, 4), ["o"]);
    assert!(Filter::from_wire((0, None, 1), (None, None, 1, 1)).is_err());
}

#[test]
fn a_bad_include_rule_is_named() {
    let error = "TOPIC;a,TOPIK".parse::<Include>().unwrap_err();
    assert!(error.starts_with("\"TOPIK\" is not") && error.contains("`TOPIC`"), "{error}");
    assert!("TOPIC;a)(b".parse::<Include>().unwrap_err().contains("regular expression"));
}
