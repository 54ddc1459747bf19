//! A long link, imitated on loopback without privileges.
//!
//! Bytes arrive half a round trip after they leave, and fill the window until their
//! acknowledgement would be back. There is no loss, no slow start and no limit on bandwidth.

use std::fmt::{self, Display};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use crate::figure::MIB;
use crate::loopback::Server;

/// Large enough for few system calls, and small enough to stay in the CPU's cache.
const PIECE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct Link {
    pub round_trip: Duration,
    /// For each direction of each connection.
    pub window_bytes: usize,
}

impl Link {
    /// The most that one connection can carry.
    pub fn mib_per_second_max(self) -> f64 {
        self.window_bytes as f64 / MIB / self.round_trip.as_secs_f64()
    }
}

impl Display for Link {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (ms, mib) = (self.round_trip.as_millis(), self.window_bytes as f64 / MIB);
        write!(out, "{ms} ms link, {mib} MiB window")
    }
}

/// The far end of a link to a server.
pub struct Relay(Server);

impl Relay {
    pub fn start(link: Link, server: &str) -> io::Result<Self> {
        let server = server.to_owned();
        let serve = move |client: TcpStream| {
            // If the server is down, the client sees its connection close.
            let Ok(server) = TcpStream::connect(&server) else { return };
            let _ = server.set_nodelay(true);
            thread::scope(|scope| {
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let ((leave, arrivals), (acknowledge, acknowledgements)) =
                        (channel(), channel());
                    scope.spawn(move || send(link, from, &leave, &acknowledgements));
                    scope.spawn(move || deliver(link, to, arrivals, &acknowledge));
                }
            });
        };
        Server::start(serve).map(Self)
    }

    pub fn address(&self) -> &str {
        self.0.address()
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

fn send(link: Link, mut from: &TcpStream, leave: &Sender<Piece>, returned: &Receiver<Piece>) {
    let (mut room, mut spare) = (link.window_bytes, Vec::new());
    let mut next = None::<Piece>;
    loop {
        // Take the acknowledgements that are due, and wait for one if the window is full.
        loop {
            next = next.or_else(|| {
                if room == 0 { returned.recv().ok() } else { returned.try_recv().ok() }
            });
            let Some(piece) = next.take_if(|piece| room == 0 || piece.due <= Instant::now()) else {
                break;
            };
            piece.wait();
            room += piece.length;
            spare.push(piece.buffer);
        }
        let mut buffer = spare.pop().unwrap_or_else(|| vec![0; PIECE_BYTES]);
        let Ok(length @ 1..) = from.read(&mut buffer[..room.min(PIECE_BYTES)]) else { return };
        room -= length;
        let due = Instant::now() + link.round_trip / 2;
        if leave.send(Piece { buffer, length, due }).is_err() {
            return;
        }
    }
}

fn deliver(link: Link, mut to: &TcpStream, arrivals: Receiver<Piece>, acknowledge: &Sender<Piece>) {
    for piece in arrivals {
        piece.wait();
        if to.write_all(&piece.buffer[..piece.length]).is_err() {
            break;
        }
        // This fails only when the sender has no more to send.
        let _ = acknowledge.send(Piece { due: Instant::now() + link.round_trip / 2, ..piece });
    }
    // That also ends the other direction, whose sender reads from this socket.
    let _ = to.shutdown(Shutdown::Both);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_arrive_intact_and_no_faster_than_the_window_allows() {
        let link = Link { round_trip: Duration::from_millis(20), window_bytes: 100_000 };
        let bytes: Vec<u8> = (0..1_000_000).map(|index| (index % 251) as u8).collect();
        let sent = bytes.clone();
        let server = Server::start(move |mut client| client.write_all(&sent).unwrap()).unwrap();
        let relay = Relay::start(link, server.address()).unwrap();
        let (start, mut received) = (Instant::now(), Vec::new());
        TcpStream::connect(relay.address()).unwrap().read_to_end(&mut received).unwrap();
        assert!(received == bytes);
        assert!(start.elapsed() >= link.round_trip.mul_f64(9.5));
    }
}
