//! `kmirror run`: a node, with the process-wide set-up that the engine leaves to its host.

use std::path::Path;

use kmirror_engine::{Node, NodeConfig, Properties, Seed};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::arguments::{Home, LogFormat, Run};
use crate::{logging, systemd};

pub fn run(arguments: Run) -> anyhow::Result<()> {
    let format = arguments.log_format;
    logging::init(format, arguments.log_level);
    abort_on_panic(format);
    // Clients take descriptors, and rings locked memory. The node says so if this is not enough.
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    serve(arguments).inspect_err(|error| {
        // Whatever collects the log gets JSON to the last line.
        if format == LogFormat::Json {
            tracing::error!("{error:#}");
            std::process::exit(1);
        }
    })
}

fn serve(arguments: Run) -> anyhow::Result<()> {
    let mut properties = node_properties(arguments.home, arguments.overrides)?;
    let key = NodeConfig::own_listener_key(&properties);
    properties.extend(arguments.listen.map(|address| (key, address)));
    let config = NodeConfig::new(&properties)?;

    let mut source = load(arguments.mirror_config.as_deref())?;
    let addresses: Vec<_> = arguments.source.iter().map(ToString::to_string).collect();
    source.extend((!addresses.is_empty()).then(|| ("bootstrap.servers", addresses.join(","))));
    let has_mirror = !addresses.is_empty() || arguments.mirror_config.is_some();
    let seed = has_mirror.then_some(Seed { config: source, topics: arguments.topic });

    crate::block_on(async {
        // From here on a signal waits its turn, so that even one during recovery stops cleanly.
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let node = Node::start(config, seed)?;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            () = systemd::supervise(&node) => {}
        }
        systemd::stopping();
        tracing::info!("stopping");
        node.stop()?;
        tracing::info!("stopped; every log is synced");
        Ok(())
    })
}

/// The file, then `overrides`, then `--data-dir`.
pub fn node_properties(home: Home, overrides: Vec<(String, String)>) -> anyhow::Result<Properties> {
    let mut properties = load(home.config.as_deref())?;
    properties.extend(overrides);
    properties.extend(home.data_dir.map(|directory| ("log.dirs", directory)));
    Ok(properties)
}

fn load(path: Option<&Path>) -> anyhow::Result<Properties> {
    Ok(path.map(Properties::load).transpose()?.unwrap_or_default())
}

/// Tokio would end only the task, and leave a node that looks well and copies nothing. Recovery is
/// built for a sudden end.
fn abort_on_panic(format: LogFormat) {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        match format {
            LogFormat::Text => report(panic),
            LogFormat::Json => tracing::error!("{panic}"),
        }
        std::process::abort();
    }));
}
