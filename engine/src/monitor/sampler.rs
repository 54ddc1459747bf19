//! Asks the coordinator how things stand, once for all who wait. However many clients there are, that
//! takes little of its time, and none gets an answer from before it asked.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

use super::Line;
use super::history::{self, History};
use crate::api::{AdminClient, CallError};
use crate::protocol::admin::{DescribeNode, MirrorSummary, NodeReport, SummarizeMirrors};

/// Half of what Prometheus allows by default.
const PATIENCE: Duration = Duration::from_secs(5);
/// Between two samples there is a pause of so many times what the first took, within these limits.
const PAUSE_FACTOR: u32 = 9;
const PAUSE_MIN: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_secs(2);

const NOT_SERVING: &str = "the node is starting or stopping";

pub(super) struct Sample {
    pub(super) at: Instant,
    pub(super) node: NodeReport,
    pub(super) mirrors: Vec<MirrorSummary>,
}

type Outcome = Result<Rc<Sample>, String>;

pub(super) struct Sampler {
    line: watch::Receiver<Line>,
    wanted: Notify,
    /// With when it was asked for.
    latest: watch::Sender<(Option<Instant>, Outcome)>,
    pub(super) history: RefCell<History>,
}

impl Sampler {
    pub(super) fn new(line: watch::Receiver<Line>) -> Self {
        let latest = watch::Sender::new((None, Err(NOT_SERVING.into())));
        Self { line, wanted: Notify::new(), latest, history: RefCell::default() }
    }

    pub(super) fn line(&self) -> Result<AdminClient, String> {
        self.line.borrow().clone().ok_or_else(|| NOT_SERVING.into())
    }

    pub(super) async fn fresh(&self) -> Outcome {
        let (asked_at, mut latest) = (Some(Instant::now()), self.latest.subscribe());
        self.wanted.notify_one();
        match tokio::time::timeout(PATIENCE, latest.wait_for(|(at, _)| *at >= asked_at)).await {
            Ok(Ok(latest)) => latest.1.clone(),
            _ => Err(format!("the node has not reported within {} s", PATIENCE.as_secs())),
        }
    }

    /// Never returns. It has one question open at most, however long that takes.
    pub(super) async fn run(&self) {
        loop {
            let _ = tokio::time::timeout(history::INTERVAL, self.wanted.notified()).await;
            let at = Instant::now();
            let outcome = self.take(at).await.map(Rc::new);
            outcome.iter().for_each(|it| self.history.borrow_mut().record(&it.mirrors, at));
            let _ = self.latest.send_replace((Some(at), outcome));
            tokio::time::sleep((PAUSE_FACTOR * at.elapsed()).clamp(PAUSE_MIN, PAUSE_MAX)).await;
        }
    }

    async fn take(&self, at: Instant) -> Result<Sample, String> {
        let (client, failed) = (self.line()?, |error: CallError| error.to_string());
        let node = client.call(&DescribeNode {}).await.map_err(failed)?;
        Ok(Sample { at, node, mirrors: client.call(&SummarizeMirrors {}).await.map_err(failed)? })
    }
}
