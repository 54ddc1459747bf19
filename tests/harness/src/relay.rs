//! A link to a server, imitated on loopback without privileges. It can be long, narrow and faulty.
//!
//! Bytes arrive half a round trip after they leave, and fill the window until their
//! acknowledgement would be back. There is no loss, no slow start and no limit on bandwidth.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use crate::proxy::find;
use crate::server::Server;

/// Large enough for few system calls, and small enough to stay in the CPU's cache.
const PIECE_BYTES: usize = 256 << 10;
const WINDOW_BYTES: usize = 4 << 20;

/// What can happen to one connection, at one byte that the server sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// The connection is closed before that byte.
    Cut,
    /// From that byte on nothing arrives, and the connection stays open.
    Stall,
    /// The bit with this number, 0 to 7, is flipped.
    Flip(u8),
}

/// The byte that a [`Damage`] happens to.
#[derive(Clone, Copy, Debug)]
pub enum Spot {
    /// The one that follows this many, counted over all connections.
    After(usize),
    /// The first of this text, when it next comes in one piece.
    Text(&'static str),
}

struct Conditions {
    round_trip: Duration,
    window_bytes: usize,
    is_silent: bool,
    planned: VecDeque<(Damage, Spot)>,
    done: Vec<Damage>,
}

impl Default for Conditions {
    fn default() -> Self {
        Self {
            round_trip: Duration::ZERO,
            window_bytes: WINDOW_BYTES,
            is_silent: false,
            planned: VecDeque::new(),
            done: Vec::new(),
        }
    }
}

impl Conditions {
    /// The damage that is due in `bytes`, and where.
    fn take_damage(&mut self, bytes: &[u8]) -> Option<(Damage, usize)> {
        let at = match &mut self.planned.front_mut()?.1 {
            Spot::After(left) if *left >= bytes.len() => {
                *left -= bytes.len();
                return None;
            }
            Spot::After(left) => *left,
            Spot::Text(text) => find(bytes, text.as_bytes())?,
        };
        let (damage, _) = self.planned.pop_front()?;
        self.done.push(damage);
        Some((damage, at))
    }
}

#[derive(Default)]
struct Link {
    conditions: Mutex<Conditions>,
    healed: Condvar,
}

/// The far end of a link to a server. It starts sound, and each change holds for open connections too.
pub struct Relay {
    link: Arc<Link>,
    server: Server,
}

impl Relay {
    /// Relays to `HOST:PORT`. While that is down, clients see their connections close.
    pub fn start(upstream: &str) -> Self {
        let (link, upstream) = (Arc::<Link>::default(), upstream.to_owned());
        let shared = Arc::clone(&link);
        let serve = move |client: &mut TcpStream| {
            let (link, client, server) = (&*shared, &*client, TcpStream::connect(&upstream)?);
            server.set_nodelay(true)?;
            thread::scope(|scope| {
                for (from, to, is_answer) in [(client, &server, false), (&server, client, true)] {
                    let ((leave, arrivals), (acknowledge, acknowledgements)) =
                        (channel(), channel());
                    scope.spawn(move || link.send(from, &leave, &acknowledgements));
                    scope.spawn(move || link.deliver(to, is_answer, arrivals, &acknowledge));
                }
            });
            Ok(())
        };
        Self { link, server: Server::start("127.0.0.1:0", serve) }
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> &str {
        self.server.address()
    }

    /// Makes the link long.
    pub fn set_round_trip(&self, round_trip: Duration) {
        self.link.conditions().round_trip = round_trip;
    }

    /// Limits what each direction of each connection may have in flight.
    pub fn set_window(&self, bytes: usize) {
        self.link.conditions().window_bytes = bytes;
    }

    /// Holds back everything in both directions, until [`Self::heal`].
    pub fn fall_silent(&self) {
        self.link.conditions().is_silent = true;
    }

    /// Does `damage` once, after what has been planned before.
    pub fn plan(&self, damage: Damage, spot: Spot) {
        self.link.conditions().planned.push_back((damage, spot));
    }

    /// Drops the damage that is still planned, and returns what has been done since the last call.
    pub fn disarm(&self) -> Vec<Damage> {
        let mut conditions = self.link.conditions();
        conditions.planned.clear();
        std::mem::take(&mut conditions.done)
    }

    /// Makes the link short, wide and audible again. A connection that has stalled stays so.
    pub fn heal(&self) {
        let now = &mut *self.link.conditions();
        (now.round_trip, now.window_bytes, now.is_silent) = (Duration::ZERO, WINDOW_BYTES, false);
        self.link.healed.notify_all();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.heal();
    }
}

/// Bytes on their way out, or their acknowledgement on its way back with the buffer.
struct Piece {
    buffer: Vec<u8>,
    length: usize,
    due: Instant,
}

impl Piece {
    fn wait(&self) {
        thread::sleep(self.due.saturating_duration_since(Instant::now()));
    }
}

impl Link {
    fn conditions(&self) -> MutexGuard<'_, Conditions> {
        self.conditions.lock().expect("nothing panics under this lock")
    }

    /// When something that leaves now is at the other end.
    fn arrival(&self) -> Instant {
        Instant::now() + self.conditions().round_trip / 2
    }

    fn send(&self, mut from: &TcpStream, leave: &Sender<Piece>, returned: &Receiver<Piece>) {
        let (mut in_flight, mut spare, mut next) = (0, Vec::new(), None::<Piece>);
        loop {
            let window = self.conditions().window_bytes;
            // Take the acknowledgements that are due, and wait for one if the window is full.
            loop {
                let is_full = in_flight >= window;
                next = next.or_else(|| {
                    if is_full { returned.recv().ok() } else { returned.try_recv().ok() }
                });
                let Some(piece) = next.take_if(|piece| is_full || piece.due <= Instant::now())
                else {
                    break;
                };
                piece.wait();
                in_flight -= piece.length;
                spare.push(piece.buffer);
            }
            let mut buffer = spare.pop().unwrap_or_else(|| vec![0; PIECE_BYTES]);
            let room = window.saturating_sub(in_flight).min(PIECE_BYTES);
            let Ok(length @ 1..) = from.read(&mut buffer[..room]) else { return };
            in_flight += length;
            if leave.send(Piece { buffer, length, due: self.arrival() }).is_err() {
                return;
            }
        }
    }

    fn deliver(
        &self,
        mut to: &TcpStream,
        is_answer: bool,
        arrivals: Receiver<Piece>,
        acknowledge: &Sender<Piece>,
    ) {
        let mut has_stalled = false;
        for mut piece in arrivals {
            piece.wait();
            let mut bytes = &mut piece.buffer[..if has_stalled { 0 } else { piece.length }];
            let damage = {
                let audible = self.healed.wait_while(self.conditions(), |now| now.is_silent);
                let mut conditions = audible.expect("nothing panics under this lock");
                if is_answer { conditions.take_damage(bytes) } else { None }
            };
            match damage {
                Some((Damage::Flip(bit), at)) => bytes[at] ^= 1 << bit,
                Some((_, at)) => (bytes, has_stalled) = (&mut bytes[..at], true),
                None => {}
            }
            if to.write_all(bytes).is_err() || matches!(damage, Some((Damage::Cut, _))) {
                break;
            }
            // This fails only when the sender has no more to send.
            let _ = acknowledge.send(Piece { due: self.arrival(), ..piece });
        }
        // That also ends the other direction, whose sender reads from this socket.
        let _ = to.shutdown(Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;
    use crate::FakePeer;

    const BRIEFLY: Option<Duration> = Some(Duration::from_millis(50));

    /// A connection on which the peer's reply has been asked for.
    fn ask(relay: &Relay) -> TcpStream {
        let mut stream = TcpStream::connect(relay.address()).unwrap();
        stream.write_all(b"?").unwrap();
        stream
    }

    fn receive(stream: &mut TcpStream, length: usize) -> Vec<u8> {
        let mut received = Vec::new();
        stream.take(length as u64).read_to_end(&mut received).unwrap();
        received
    }

    fn assert_silent(stream: &mut TcpStream) {
        stream.set_read_timeout(BRIEFLY).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        stream.set_read_timeout(None).unwrap();
    }

    #[test]
    fn bytes_arrive_intact_and_no_faster_than_the_window_allows() {
        let bytes: Vec<u8> = (0..1_000_000).map(|index| (index % 251) as u8).collect();
        let peer = FakePeer::replying(&bytes);
        let (relay, round_trip) = (Relay::start(peer.address()), Duration::from_millis(20));
        relay.set_round_trip(round_trip);
        relay.set_window(100_000);
        let start = Instant::now();
        assert!(receive(&mut ask(&relay), bytes.len()) == bytes);
        assert!(start.elapsed() >= round_trip * 10);
    }

    #[test]
    fn each_damage_happens_once_and_at_its_byte() {
        let peer = FakePeer::replying(b"abcdef");
        let relay = Relay::start(peer.address());
        relay.plan(Damage::Flip(5), Spot::Text("cd"));
        relay.plan(Damage::Cut, Spot::After(6 + 2));
        relay.plan(Damage::Stall, Spot::After(3));
        for expected in ["abCdef", "abcdef", "ab"] {
            assert_eq!(receive(&mut ask(&relay), 6), expected.as_bytes());
        }
        let mut stalled = ask(&relay);
        assert_eq!(receive(&mut stalled, 3), b"abc");
        assert_silent(&mut stalled);
        assert_eq!(relay.disarm(), [Damage::Flip(5), Damage::Cut, Damage::Stall]);
    }

    #[test]
    fn a_silent_link_loses_nothing() {
        let peer = FakePeer::replying(b"late");
        let relay = Relay::start(peer.address());
        relay.fall_silent();
        let mut stream = ask(&relay);
        assert_silent(&mut stream);
        relay.heal();
        assert_eq!(receive(&mut stream, 4), b"late");
    }
}
