//! `metrics.listen`: metrics, health checks and a status page, served by a thread of their own.

mod history;
mod http;
mod metrics;
mod page;
mod sampler;

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use http::{Answer, HTML, PLAIN};
use hyper::StatusCode;
use kmirror_io::{Backend, spawn_shard};
use sampler::Sampler;
use tokio::sync::{oneshot, watch};

use crate::api::AdminClient;
use crate::config::NodeConfig;
use crate::pulse::Pulses;
use crate::readiness;
use crate::server::{self, ListenError};

const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The way to the coordinator, for as long as the node serves.
pub type Line = Option<AdminClient>;

/// The running server. Dropping it stops it.
pub struct Monitor {
    pub address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Monitor {
    /// Starts it, if `config` asks for it. It answers while the node recovers, too.
    pub fn start(
        config: &NodeConfig,
        pulses: Arc<Pulses>,
        line: watch::Receiver<Line>,
    ) -> Result<Option<Self>, ListenError> {
        let Some(wanted) = &config.metrics_listener else { return Ok(None) };
        let failed = |cause| ListenError::Bind { address: wanted.clone(), cause };
        let address = server::resolve(wanted)?;
        if !(address.ip().is_loopback() || config.trusts_network) {
            return Err(ListenError::MetricsExposed(wanted.clone()));
        }
        let socket = kmirror_io::listen(address).map_err(failed)?;
        let address = socket.local_addr().map_err(failed)?;
        let own_host = (!config.trusts_network).then(|| wanted.host.clone());
        let (max_rpo, (stop, stopped)) = (config.max_rpo, oneshot::channel());
        let thread = spawn_shard("kmirror-http".into(), None, Backend::Epoll, async move || {
            let site = Rc::new(Site { pulses, sampler: Sampler::new(line), max_rpo, own_host });
            tokio::select! {
                _ = stopped => {}
                () = site.sampler.run() => {}
                () = http::serve(socket, Rc::clone(&site)) => {}
            }
        });
        let running = Some((stop, thread.map_err(failed)?));
        tracing::info!("metrics and status at http://{address}/");
        Ok(Some(Self { address, running }))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// What is served.
struct Site {
    pulses: Arc<Pulses>,
    sampler: Sampler,
    max_rpo: Duration,
    /// The one name besides `localhost` that requests may be for, unless the network is trusted.
    own_host: Option<String>,
}

impl Site {
    async fn get(&self, path: &str) -> Answer {
        let unavailable = |why| (StatusCode::SERVICE_UNAVAILABLE, PLAIN, format!("{why}\n"));
        let well = |()| (StatusCode::OK, PLAIN, "ok\n".into());
        let alive = self.pulses.check(Instant::now()).map_err(|stall| stall.to_string());
        let sample = async || {
            alive.clone()?;
            self.sampler.fresh().await
        };
        match path {
            "/healthz" => alive.map_or_else(unavailable, well),
            "/readyz" => alive.and(self.sampler.line().map(drop)).map_or_else(unavailable, well),
            "/metrics" => sample().await.map_or_else(unavailable, |sample| {
                (StatusCode::OK, PROMETHEUS_TEXT, metrics::render(&sample.node, &sample.mirrors))
            }),
            "/style.css" => (StatusCode::OK, "text/css", include_str!("style.css").into()),
            "/" => match sample().await {
                Ok(sample) => {
                    let (node, mirrors) = (&sample.node, &sample.mirrors);
                    let findings =
                        readiness::assess(node, mirrors, self.max_rpo, SystemTime::now());
                    let history = self.sampler.history.borrow();
                    (StatusCode::OK, HTML, page::status(&sample, &findings, &history))
                }
                Err(why) => (StatusCode::SERVICE_UNAVAILABLE, HTML, page::unknown(&why)),
            },
            _ => (StatusCode::NOT_FOUND, PLAIN, "try /, /metrics, /healthz or /readyz\n".into()),
        }
    }
}
