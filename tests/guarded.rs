//! Nodes that ask who their clients are, and the requests that set them up.

use std::fs;
use std::path::Path;
use std::process::Command;

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{
    CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest, SaslAuthenticateRequest,
    SaslHandshakeRequest,
};
use kmirror_harness::{Node, NodeBuilder, Outcome, Port, Scratch, Wire, run_briefly, wait_until};

use crate::fixtures::{BINARY, blank_node};

/// Each word's place is its number in Kafka's protocol.
const RESOURCES: &str = "- - TOPIC GROUP CLUSTER TRANSACTIONAL_ID";
const PERMISSIONS: &str = "- - DENY ALLOW";
const OPERATIONS: &str = "- - ALL READ WRITE CREATE DELETE ALTER DESCRIBE CLUSTER_ACTION \
    DESCRIBE_CONFIGS ALTER_CONFIGS IDEMPOTENT_WRITE";

pub fn password(user: &str) -> String {
    format!("{user}-s3cret")
}

/// A node that has SASL on `port`, and whose own address is for a super user.
pub fn guarded_node(port: &Port) -> NodeBuilder {
    blank_node()
        .listener(&format!("SASL_PLAINTEXT://{}", port.address()))
        .set("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512")
        .set("super.users", "User:ANONYMOUS")
}

/// Runs `kmirror user ARGUMENTS` on a data directory.
pub fn user_command(directory: &Path, arguments: &[&str]) -> Outcome {
    run_briefly(Command::new(BINARY).arg("user").args(arguments).arg("--data-dir").arg(directory))
}

pub fn add_user(node: &Node, user: &str) {
    let scratch = Scratch::create();
    let file = scratch.path().join("password");
    fs::write(&file, password(user) + "\n").unwrap();
    user_command(&node.data_dir(), &["add", user, "--password-file", file.to_str().unwrap()])
        .success();
}

/// A connection that has tried PLAIN, and the error code that it got.
pub fn try_log_in(address: &str, user: &str, password: &str) -> (Wire, i16) {
    let mut wire = Wire::connect(address);
    assert_eq!(
        wire.call(1, &SaslHandshakeRequest::default().with_mechanism("PLAIN".into())).error_code,
        0
    );
    let token =
        SaslAuthenticateRequest::default().with_auth_bytes(format!("\0{user}\0{password}").into());
    let code = wire.call(2, &token).error_code;
    (wire, code)
}

#[track_caller]
pub fn log_in(address: &str, user: &str) -> Wire {
    let (wire, code) = try_log_in(address, user, &password(user));
    assert_eq!(code, 0, "the login of {user}");
    wire
}

/// The `sasl.jaas.config` of a Java client.
pub fn jaas(mechanism: &str, user: &str, password: &str) -> String {
    let module =
        if mechanism == "PLAIN" { "plain.PlainLoginModule" } else { "scram.ScramLoginModule" };
    format!(
        r#"org.apache.kafka.common.security.{module} required username="{user}" password="{password}";"#
    )
}

/// Reads `PERMISSION OPERATION TYPE NAME [HOST]`. A name that ends in `+` is a prefix.
pub fn acl(user: &str, line: &str) -> AclCreation {
    let words: Vec<_> = line.split(' ').collect();
    let code = |all: &str, word| all.split(' ').position(|known| known == word).unwrap() as i8;
    AclCreation::default()
        .with_principal(format!("User:{user}").into())
        .with_permission_type(code(PERMISSIONS, words[0]))
        .with_operation(code(OPERATIONS, words[1]))
        .with_resource_type(code(RESOURCES, words[2]))
        .with_resource_name(words[3].trim_end_matches('+').to_owned().into())
        .with_resource_pattern_type(if words[3].ends_with('+') { 4 } else { 3 })
        .with_host(words.get(4).unwrap_or(&"*").to_string().into())
}

/// Creates ACLs for a user who has none, and waits until they are in force.
pub fn grant(admin: &mut Wire, user: &str, lines: &[&str]) {
    let request = CreateAclsRequest::default()
        .with_creations(lines.iter().map(|line| acl(user, line)).collect());
    assert!(admin.call(3, &request).results.iter().all(|result| result.error_code == 0));
    wait_until("the ACLs", || acls_of(admin, user).len() == lines.len());
}

/// Deletes an ACL that is there.
pub fn revoke(admin: &mut Wire, user: &str, line: &str) {
    let rule = acl(user, line);
    let filter = DeleteAclsFilter::default()
        .with_principal_filter(Some(rule.principal))
        .with_host_filter(None)
        .with_resource_type_filter(rule.resource_type)
        .with_resource_name_filter(Some(rule.resource_name))
        .with_operation(rule.operation)
        .with_permission_type(rule.permission_type);
    let request = DeleteAclsRequest::default().with_filters(vec![filter]);
    let answer = admin.call(3, &request);
    assert_eq!(answer.filter_results[0].matching_acls.len(), 1);
}

pub fn describe_acls(user: &str) -> DescribeAclsRequest {
    DescribeAclsRequest::default()
        .with_resource_type_filter(1)
        .with_resource_name_filter(None)
        .with_pattern_type_filter(1)
        .with_principal_filter(Some(format!("User:{user}").into()))
        .with_host_filter(None)
        .with_operation(1)
        .with_permission_type(1)
}

/// A user's ACLs as [`acl`] reads them, without hosts and sorted.
pub fn acls_of(admin: &mut Wire, user: &str) -> Vec<String> {
    let word = |all: &'static str, code: i8| all.split(' ').nth(code as usize).unwrap();
    let mut lines = Vec::new();
    for resource in admin.call(3, &describe_acls(user)).resources {
        let (kind, name) = (word(RESOURCES, resource.resource_type), resource.resource_name);
        let suffix = if resource.pattern_type == 4 { "+" } else { "" };
        lines.extend(resource.acls.iter().map(|entry| {
            let permission = word(PERMISSIONS, entry.permission_type);
            format!("{permission} {} {kind} {name}{suffix}", word(OPERATIONS, entry.operation))
        }));
    }
    lines.sort();
    lines
}
