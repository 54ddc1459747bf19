//! A network in one thread's memory, for simulations. Once a thread has one, its streams use no other.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use crate::Link;

thread_local! {
    static NETWORK: RefCell<Option<Network>> = const { RefCell::new(None) };
}

struct Network {
    listeners: BTreeMap<SocketAddr, mpsc::UnboundedSender<Link>>,
    latency: fn() -> Duration,
    is_muted: bool,
}

fn with_network<T>(work: impl FnOnce(&mut Network) -> T) -> T {
    NETWORK.with_borrow_mut(|network| work(network.as_mut().expect("the thread has a network")))
}

/// Gives this thread a network, on which each send takes what `latency` says.
pub fn start(latency: fn() -> Duration) {
    NETWORK.set(Some(Network { listeners: BTreeMap::new(), latency, is_muted: false }));
}

pub(crate) fn is_started() -> bool {
    NETWORK.with_borrow(Option::is_some)
}

/// The connections to `address`. They are refused once the receiver is dropped.
pub fn listen(address: SocketAddr) -> mpsc::UnboundedReceiver<Link> {
    let (sender, receiver) = mpsc::unbounded_channel();
    with_network(|network| network.listeners.insert(address, sender));
    receiver
}

/// While the network is muted, whatever is sent is lost.
pub fn mute(is_muted: bool) {
    with_network(|network| network.is_muted = is_muted);
}

/// `None` on a thread without a network.
pub(crate) fn connect(address: SocketAddr) -> Option<io::Result<Link>> {
    let listener =
        NETWORK.with_borrow(|network| Some(network.as_ref()?.listeners.get(&address).cloned()))?;
    let (inbound, outbound) = <(Arc<Pipe>, Arc<Pipe>)>::default();
    let far = End { inbound: Arc::clone(&outbound), outbound: Arc::clone(&inbound) };
    let accepted = listener.and_then(|listener| listener.send(Link::Memory(far)).ok());
    let near = accepted.map(|()| Link::Memory(End { inbound, outbound }));
    Some(near.ok_or(io::ErrorKind::ConnectionRefused.into()))
}

#[derive(Default)]
struct Pipe {
    queue: Mutex<Queue>,
    changed: Notify,
}

#[derive(Default)]
struct Queue {
    /// Each with the time of its arrival.
    chunks: VecDeque<(Instant, Bytes)>,
    is_closed: bool,
}

impl Pipe {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().expect("no thread panics under this lock")
    }
}

/// One end of a connection.
pub struct End {
    inbound: Arc<Pipe>,
    outbound: Arc<Pipe>,
}

impl End {
    /// Returns 0 once the connection is closed and all that was sent has been received.
    pub(crate) async fn receive(&self, buffer: &mut [u8]) -> usize {
        loop {
            let arrival = self.inbound.queue().chunks.front().map(|&(arrival, _)| arrival);
            match arrival {
                Some(arrival) if arrival > Instant::now() => {
                    tokio::time::sleep_until(arrival).await
                }
                Some(_) => break,
                None if self.is_closed() => return 0,
                None => self.inbound.changed.notified().await,
            }
        }
        let chunks = &mut self.inbound.queue().chunks;
        let len = chunks[0].1.len().min(buffer.len());
        chunks[0].1.copy_to_slice(&mut buffer[..len]);
        chunks.pop_front_if(|(_, chunk)| chunk.is_empty());
        len
    }

    pub(crate) fn send(&self, bytes: Vec<u8>) -> io::Result<usize> {
        let len = bytes.len();
        if self.is_closed() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if let Some(latency) = with_network(|network| (!network.is_muted).then(network.latency)) {
            self.outbound.queue().chunks.push_back((Instant::now() + latency, bytes.into()));
            self.outbound.changed.notify_one();
        }
        Ok(len)
    }

    pub(crate) fn has_input(&self) -> bool {
        self.inbound.queue().chunks.front().is_some_and(|&(arrival, _)| arrival <= Instant::now())
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.inbound.queue().is_closed
    }

    pub(crate) fn close(&self) {
        for pipe in [&self.inbound, &self.outbound] {
            pipe.queue().is_closed = true;
            pipe.changed.notify_one();
        }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.close();
    }
}
