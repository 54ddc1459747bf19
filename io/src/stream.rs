//! A buffered TCP stream that can also receive straight into a mapped file.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;
use std::{io, mem};

use bytes::{Buf, Bytes};

use crate::Tail;
use crate::socket::{Buffer, Closer, Socket, within};

/// The read buffer starts at this size, and doubles each time that a read fills it.
const READ_SIZE_MIN: usize = 4 << 10;
const READ_SIZE_MAX: usize = 256 << 10;
/// From this size on, copying out of the read buffer costs more than a receive of its own.
const DIRECT_SIZE_MIN: usize = 32 << 10;
const LISTEN_BACKLOG: i32 = 1024;

/// Binds a listener for Tokio. Unlike tokio-uring's, it never shares its port with another process.
pub fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    rustix::net::listen(&listener, LISTEN_BACKLOG)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// A connection, tied to the thread that made it.
///
/// Every wait for the peer ends after the stream's timeout, with [`io::ErrorKind::TimedOut`]. The
/// peer's close is [`io::ErrorKind::UnexpectedEof`].
///
/// # Cancel safety
///
/// No method is cancel safe: after an error or a dropped future, drop the stream. To interrupt one
/// and get its buffer back, use a [`Closer`].
pub struct Stream {
    socket: Rc<Socket>,
    buffer: Vec<u8>,
    unread: Range<usize>,
    read_size: usize,
    timeout: Duration,
}

impl Stream {
    /// Connects to `address`.
    pub async fn connect(address: SocketAddr, timeout: Duration) -> io::Result<Self> {
        Self::adopt(
            within(timeout, tokio::net::TcpStream::connect(address)).await?.into_std()?,
            timeout,
        )
    }

    /// Takes over a connection, which another thread may have accepted.
    pub fn adopt(stream: std::net::TcpStream, timeout: Duration) -> io::Result<Self> {
        let socket = Socket::new(stream)?;
        Ok(Self { socket, buffer: Vec::new(), unread: 0..0, read_size: READ_SIZE_MIN, timeout })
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

    /// Drops the first `len` buffered bytes.
    pub fn consume(&mut self, len: usize) {
        assert!(len <= self.unread.len());
        self.unread.start += len;
    }

    /// Waits until at least `len` bytes are buffered. Memory grows with what really arrives.
    pub async fn fill(&mut self, len: usize) -> io::Result<()> {
        while self.unread.len() < len {
            let mut buffer = mem::take(&mut self.buffer);
            let unread = mem::take(&mut self.unread);
            let kept = unread.len();
            if unread.start > 0 {
                buffer.copy_within(unread, 0);
            }
            let end = kept + self.read_size;
            if buffer.len() < end || buffer.len() > end + 2 * READ_SIZE_MAX {
                buffer.resize(end, 0);
                buffer.shrink_to(2 * end);
            }
            let received;
            (received, self.buffer) =
                self.socket.receive(buffer, kept..end, false, self.timeout).await;
            self.unread = 0..kept + received?;
            if self.unread.end == end {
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
        let mut bytes = Vec::new();
        while bytes.len() < len {
            let start = bytes.len();
            let end = len.min(start + start.max(4 * READ_SIZE_MAX));
            bytes.resize(end, 0);
            bytes = self.read_into(bytes, start..end).await?;
        }
        Ok(bytes.into())
    }

    /// Fills `tail[range]`. A large range goes from the socket to the file's pages with no copy in
    /// between. After an error the kernel is done with the tail, and it has been dropped.
    pub async fn read_into_tail(&mut self, tail: Tail, range: Range<usize>) -> io::Result<Tail> {
        self.read_into(tail, range).await
    }

    async fn read_into<B: Buffer>(
        &mut self,
        mut target: B,
        mut range: Range<usize>,
    ) -> io::Result<B> {
        loop {
            let copied = range.len().min(self.unread.len());
            target[range.start..][..copied].copy_from_slice(&self.buffered()[..copied]);
            self.consume(copied);
            range.start += copied;
            if range.is_empty() {
                return Ok(target);
            } else if range.len() < DIRECT_SIZE_MIN {
                self.fill(1).await?;
            } else {
                // Another large piece is likely to follow; keep most of it out of the read buffer.
                self.read_size = READ_SIZE_MIN;
                let received;
                (received, target) =
                    self.socket.receive(target, range.clone(), true, self.timeout).await;
                range.start += received?;
            }
        }
    }

    /// Sends all of `parts`, without joining them first.
    pub async fn send(&mut self, parts: Vec<Bytes>) -> io::Result<()> {
        let mut parts = VecDeque::from(parts);
        parts.retain(|part| !part.is_empty());
        while !parts.is_empty() {
            let sent;
            (sent, parts) = self.socket.send(parts, self.timeout).await;
            let mut sent = sent?;
            while let Some(part) = parts.pop_front_if(|part| part.len() <= sent) {
                sent -= part.len();
            }
            if let Some(part) = parts.front_mut() {
                part.advance(sent);
            }
        }
        Ok(())
    }
}
