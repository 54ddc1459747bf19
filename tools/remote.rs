//! The connection from a command to a node.

use anyhow::bail;
use kmirror_engine::admin::AdminCall;
use kmirror_engine::{AdminClient, Properties};

use crate::arguments::Target;

/// Connects, makes one call and waits for its answer.
pub fn call<C: AdminCall>(target: &Target, call: &C) -> anyhow::Result<C::Response> {
    if let Some(path) = &target.command_config
        && let Some(protocol) = Properties::load(path)?.get("security.protocol")
        && !protocol.eq_ignore_ascii_case("PLAINTEXT")
    {
        bail!(
            "{}: security.protocol {protocol:?} is not supported; a node listens on PLAINTEXT only",
            path.display()
        );
    }
    crate::block_on(async {
        Ok(AdminClient::connect(&target.bootstrap_server).await?.call(call).await?)
    })
}
