//! All that a node has to do with systemd. Elsewhere none of it has any effect.

use std::future::pending;

use kmirror_engine::Node;
use sd_notify::NotifyState;

/// Systemd acts on a notification that is missing, so a failure is only logged.
fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd at $NOTIFY_SOCKET: {error}");
    }
}

/// Says that the node serves, and from then on that it is alive, for as long as it is. It never returns.
pub async fn supervise(node: &Node) {
    notify(NotifyState::Ready);
    let Some(timeout) = sd_notify::watchdog_enabled() else { return pending().await };
    loop {
        match node.health() {
            Ok(()) => notify(NotifyState::Watchdog),
            Err(stall) => tracing::error!("{stall}; unless that passes, systemd restarts the node"),
        }
        tokio::time::sleep(timeout / 4).await;
    }
}

/// Ends the watchdog, since the last sync can take long.
pub fn stopping() {
    notify(NotifyState::Stopping);
}

/// Whether standard error goes to the journal. A child inherits the variable even if it does not.
pub fn logs_to_journal() -> bool {
    let stream =
        rustix::fs::fstat(std::io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}
