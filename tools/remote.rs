//! The connection from a command to a node.

use kmirror_engine::admin::AdminCall;
use kmirror_engine::{AdminClient, ClientSecurity, Properties};

use crate::arguments::Target;

/// Connects, makes one call and waits for its answer.
pub fn call<C: AdminCall>(target: &Target, call: &C) -> anyhow::Result<C::Response> {
    let settings = target.command_config.as_deref().map(Properties::load).transpose()?;
    let security = ClientSecurity::new(&settings.unwrap_or_default())?;
    crate::block_on(async {
        Ok(AdminClient::connect_with(&target.bootstrap_server, &security).await?.call(call).await?)
    })
}
