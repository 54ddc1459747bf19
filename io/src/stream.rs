//! A buffered TCP stream, with or without TLS.

use std::net::SocketAddr;
use std::ops::{Deref, Range};
use std::rc::Rc;
use std::time::Duration;
use std::{io, mem};

use bytes::Bytes;
use rustls::pki_types::CertificateDer;

use crate::huge::{self, DIRECT_PIECE_SIZE};
use crate::mapped::BLOCK_SIZE;
use crate::socket::{Closer, Link, Socket, within};
use crate::spare::Spare;
use crate::tls::Tls;

/// The read buffer starts at this size, and doubles each time that a read fills it.
const READ_SIZE_MIN: usize = 4 << 10;
const READ_SIZE_MAX: usize = 256 << 10;
/// From this size on, what is missing is waited for in one receive of just that size.
const WHOLE_SIZE_MIN: usize = 32 << 10;
const WHOLE_SIZE_MAX: usize = 2 << 20;
const LISTEN_BACKLOG: i32 = 1024;

/// Binds a listener for Tokio. Unlike tokio-uring's, it never shares its port with another process.
pub fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    rustix::net::listen(&listener, LISTEN_BACKLOG)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// What a [`Stream`] has buffered.
pub struct Lent {
    buffer: Vec<u8>,
    unread: Range<usize>,
}

impl Deref for Lent {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }
}

/// A connection, tied to the thread that made it.
///
/// Every wait for the peer ends after the stream's timeout, with [`io::ErrorKind::TimedOut`]. The
/// peer's close is [`io::ErrorKind::UnexpectedEof`].
///
/// # Cancel safety
///
/// No method is cancel safe: after an error or a dropped future, drop the stream. To interrupt one
/// from another task, use a [`Closer`].
pub struct Stream {
    socket: Rc<Socket>,
    tls: Option<Box<Tls>>,
    buffer: Vec<u8>,
    unread: Range<usize>,
    read_size: usize,
    timeout: Duration,
}

impl Stream {
    /// Connects to `address`.
    pub async fn connect(address: SocketAddr, timeout: Duration) -> io::Result<Self> {
        #[cfg(feature = "simulation")]
        if let Some(link) = crate::memory::connect(address) {
            return Self::adopt(link?, timeout);
        }
        Self::adopt(
            within(timeout, tokio::net::TcpStream::connect(address)).await?.into_std()?,
            timeout,
        )
    }

    /// Takes over a connection, which another thread may have accepted.
    pub fn adopt(link: impl Into<Link>, timeout: Duration) -> io::Result<Self> {
        let socket = match link.into() {
            Link::Tcp(stream) => Socket::new(stream)?,
            #[cfg(feature = "simulation")]
            Link::Memory(end) => Rc::new(Socket::Memory(end)),
        };
        Ok(Self {
            socket,
            tls: None,
            buffer: Vec::new(),
            unread: 0..0,
            read_size: READ_SIZE_MIN,
            timeout,
        })
    }

    /// Makes the TLS handshake, in the role of `connection`. What is buffered counts as its start.
    ///
    /// Here and later, a failure of TLS itself is an [`io::Error`] around a [`rustls::Error`].
    pub async fn start_tls(&mut self, connection: impl Into<rustls::Connection>) -> io::Result<()> {
        let received = self.buffered().to_vec();
        self.consume(received.len());
        let tls = Tls::handshake(connection.into(), received, &self.socket, self.timeout).await?;
        self.tls = Some(Box::new(tls));
        Ok(())
    }

    /// The peer's own certificate, if it has shown one in a TLS handshake.
    pub fn peer_certificate(&self) -> Option<&CertificateDer<'static>> {
        self.tls.as_ref()?.connection.peer_certificates()?.first()
    }

    /// The address of this end.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        match &*self.socket {
            Socket::Ring(socket) => socket.local_addr(),
            Socket::Epoll(socket) => socket.borrow().local_addr(),
            #[cfg(feature = "simulation")]
            Socket::Memory(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Sets how long each later wait may last.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// A handle that ends this stream.
    pub fn closer(&self) -> Closer {
        Closer::new(&self.socket)
    }

    /// What has been received and not yet consumed.
    pub fn buffered(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    /// As [`Stream::buffered`], to be changed in place.
    pub fn buffered_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[self.unread.clone()]
    }

    /// Whether the peer has sent something, or closed the connection. It does not wait.
    pub fn has_input(&self) -> bool {
        !self.unread.is_empty()
            || self.tls.as_ref().is_some_and(|tls| tls.has_input())
            || self.closer().is_ready(rustix::event::PollFlags::IN)
    }

    /// Drops the first `len` buffered bytes.
    pub fn consume(&mut self, len: usize) {
        assert!(len <= self.unread.len());
        self.unread.start += len;
    }

    /// Lends the buffered bytes to `work`, which may move them to another thread.
    pub async fn lend<T>(&mut self, work: impl AsyncFnOnce(Lent) -> (T, Lent)) -> T {
        let lent =
            Lent { buffer: mem::take(&mut self.buffer), unread: mem::take(&mut self.unread) };
        let (result, lent) = work(lent).await;
        (self.buffer, self.unread) = (lent.buffer, lent.unread);
        result
    }

    /// Takes the first `len` buffered bytes. If they are many, the buffer goes with them.
    pub fn take(&mut self, len: usize) -> Bytes {
        let taken = self.unread.start..self.unread.start + len;
        self.consume(len);
        if len < Spare::SIZE_MIN || self.buffer.len() > len + len / 2 {
            return Bytes::copy_from_slice(&self.buffer[taken]);
        }
        let mut next = Spare::buffer();
        let rest = self.unread.len();
        next.resize(next.len().max(rest), 0);
        next[..rest].copy_from_slice(self.buffered());
        self.unread = 0..rest;
        Bytes::from_owner(Spare(mem::replace(&mut self.buffer, next))).slice(taken)
    }

    /// Waits until at least `len` bytes are buffered. Memory grows with what really arrives.
    pub async fn fill(&mut self, len: usize) -> io::Result<()> {
        self.fill_for(len, None).await
    }

    /// As [`Stream::fill`], for bytes that go to `position` of a file. Unless all are here already,
    /// they are laid out so that [`Appender::append_direct`](crate::Appender::append_direct) needs no copy.
    pub async fn fill_for(&mut self, len: usize, position: Option<usize>) -> io::Result<()> {
        while self.unread.len() < len {
            let (mut buffer, unread) = (mem::take(&mut self.buffer), mem::take(&mut self.unread));
            let kept = unread.len();
            let whole = len - kept >= WHOLE_SIZE_MIN;
            let wanted = if whole { len.min(kept + WHOLE_SIZE_MAX) } else { kept + self.read_size };
            let fits = wanted <= DIRECT_PIECE_SIZE;
            let is_large = position.is_some() && wanted >= DIRECT_PIECE_SIZE / 2;
            if fits && is_large && huge::start(&buffer).is_none() {
                let small = mem::replace(&mut buffer, huge::buffer());
                buffer[unread.clone()].copy_from_slice(&small[unread.clone()]);
            }
            let size = unread.end.max(wanted + position.map_or(0, |_| BLOCK_SIZE));
            if buffer.len() < size || buffer.len() > size + 2 * WHOLE_SIZE_MAX {
                buffer.resize(size, 0);
                buffer.shrink_to(2 * size);
            }
            let base = huge::start(&buffer).filter(|_| fits).unwrap_or(0);
            let address = buffer.as_ptr().addr() + base;
            let start = base + position.map_or(0, |at| at.wrapping_sub(address) % BLOCK_SIZE);
            if unread.start != start {
                buffer.copy_within(unread, start);
            }
            let (range, timeout) = (start + kept..start + wanted, self.timeout);
            let received;
            (received, self.buffer) = match &mut self.tls {
                Some(tls) => {
                    (tls.receive(&self.socket, &mut buffer[range], whole, timeout).await, buffer)
                }
                None => self.socket.receive(buffer, range, whole, timeout).await,
            };
            self.unread = start..start + kept + received?;
            if !whole && self.unread.len() == wanted {
                self.read_size = READ_SIZE_MAX.min(self.read_size * 2);
            }
        }
        Ok(())
    }

    /// Reads and drops `len` bytes.
    pub async fn skip(&mut self, mut len: usize) -> io::Result<()> {
        while len > 0 {
            self.fill(1).await?;
            let step = len.min(self.unread.len());
            self.consume(step);
            len -= step;
        }
        Ok(())
    }

    /// Reads exactly `len` bytes. Memory grows with what really arrives.
    pub async fn read_bytes(&mut self, len: usize) -> io::Result<Bytes> {
        self.fill(len).await?;
        Ok(self.take(len))
    }

    /// Sends all of `parts`, without joining them first.
    pub async fn send(&mut self, parts: Vec<Bytes>) -> io::Result<()> {
        match &mut self.tls {
            Some(tls) => tls.send(&self.socket, parts.into(), self.timeout).await,
            None => self.socket.send_all(parts.into(), self.timeout).await,
        }
    }
}
