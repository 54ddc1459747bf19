//! The connection from a command to a node.

use std::time::Duration;

use anyhow::Context;
use kmirror_engine::admin::AdminCall;
use kmirror_engine::{AdminClient, ClientSecurity, Properties, Wait};

use crate::arguments::Target;

const BRIEFLY: Duration = Duration::from_secs(10);

pub async fn connect(target: &Target) -> anyhow::Result<AdminClient> {
    let settings = target.command_config.as_deref().map(Properties::load).transpose()?;
    let security = ClientSecurity::new(&settings.unwrap_or_default())?;
    Ok(AdminClient::connect_with(&target.bootstrap_server, &security).await?)
}

/// Connects, makes one call and waits for its answer.
pub fn call<C: AdminCall>(target: &Target, call: &C) -> anyhow::Result<C::Response> {
    Ok(connect(target).wait()?.call(call).wait()?)
}

/// Makes a call whose answer is worth nothing if it comes late.
pub fn ask_briefly<C: AdminCall>(client: &AdminClient, call: &C) -> anyhow::Result<C::Response> {
    let late = || format!("the node has not answered within {} s", BRIEFLY.as_secs());
    Ok(client.call(call).wait_timeout(BRIEFLY).with_context(late)??)
}
