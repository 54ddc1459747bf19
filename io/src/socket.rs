//! One TCP socket on either back end. This is the whole seam between the two.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{SendFlags, sendmsg};
use tokio::io::{AsyncRead, Interest, ReadBuf};

use crate::{Backend, ring};

/// The kernel's limit on the vectors of one send (`IOV_MAX`).
pub(crate) const SEND_PARTS_MAX: usize = 1024;

thread_local! {
    static OPEN: RefCell<Vec<Closer>> = const { RefCell::new(Vec::new()) };
    static CLOSING: Cell<bool> = const { Cell::new(false) };
}

/// Shuts down every socket of this thread, and refuses new ones.
pub(crate) fn close_all() {
    CLOSING.set(true);
    OPEN.take().iter().for_each(Closer::close);
}

/// A connection that no thread has taken over yet.
pub enum Link {
    /// One of the kernel's.
    Tcp(std::net::TcpStream),
    /// One of a simulation's.
    #[cfg(feature = "simulation")]
    Memory(crate::memory::End),
}

impl From<std::net::TcpStream> for Link {
    fn from(stream: std::net::TcpStream) -> Self {
        Self::Tcp(stream)
    }
}

pub(crate) enum Socket {
    Ring(Rc<std::net::TcpStream>),
    Epoll(RefCell<tokio::net::TcpStream>),
    #[cfg(feature = "simulation")]
    Memory(crate::memory::End),
}

impl Socket {
    pub(crate) fn new(stream: std::net::TcpStream) -> io::Result<Rc<Self>> {
        if CLOSING.get() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let backend = Backend::current();
        stream.set_nodelay(true)?;
        stream.set_nonblocking(backend == Backend::Epoll)?;
        let socket = Rc::new(match backend {
            Backend::IoUring => Self::Ring(Rc::new(stream)),
            Backend::Epoll => Self::Epoll(RefCell::new(tokio::net::TcpStream::from_std(stream)?)),
        });
        OPEN.with_borrow_mut(|open| {
            if open.len() == open.capacity() {
                open.retain(|closer| closer.0.strong_count() > 0);
            }
            open.push(Closer::new(&socket));
        });
        Ok(socket)
    }

    /// Receives at least one byte into `buffer[range]`. `whole` says that the peer owes all of the
    /// range, so a ring may wait for it in one operation.
    pub(crate) async fn receive(
        &self,
        mut buffer: Vec<u8>,
        range: Range<usize>,
        whole: bool,
        timeout: Duration,
    ) -> (io::Result<usize>, Vec<u8>) {
        let (received, buffer) = match self {
            Self::Ring(socket) => ring::receive(socket, buffer, range, whole, timeout).await,
            Self::Epoll(socket) => {
                let mut target = ReadBuf::new(&mut buffer[range]);
                let read = std::future::poll_fn(|context| {
                    Pin::new(&mut *socket.borrow_mut()).poll_read(context, &mut target)
                });
                (within(timeout, read).await.map(|()| target.filled().len()), buffer)
            }
            #[cfg(feature = "simulation")]
            Self::Memory(end) => {
                (within(timeout, async { Ok(end.receive(&mut buffer[range]).await) }).await, buffer)
            }
        };
        match received {
            Ok(0) => (Err(io::ErrorKind::UnexpectedEof.into()), buffer),
            other => (other, buffer),
        }
    }

    pub(crate) async fn send_all(
        &self,
        mut parts: VecDeque<Bytes>,
        timeout: Duration,
    ) -> io::Result<()> {
        parts.retain(|part| !part.is_empty());
        while !parts.is_empty() {
            let sent;
            (sent, parts) = self.send(parts, timeout).await;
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

    /// Sends a prefix of `parts`, and returns its length.
    async fn send(
        &self,
        parts: VecDeque<Bytes>,
        timeout: Duration,
    ) -> (io::Result<usize>, VecDeque<Bytes>) {
        match self {
            Self::Ring(socket) => ring::send(socket, parts, timeout).await,
            Self::Epoll(socket) => {
                let slices: Vec<_> =
                    parts.iter().take(SEND_PARTS_MAX).map(|part| IoSlice::new(part)).collect();
                let write =
                    std::future::poll_fn(|context| poll_send(&socket.borrow(), context, &slices));
                (within(timeout, write).await, parts)
            }
            #[cfg(feature = "simulation")]
            Self::Memory(end) => (end.send(Vec::from(parts.clone()).concat()), parts),
        }
    }
}

/// Tokio's own vectored write raises SIGPIPE, which not every process ignores.
fn poll_send(
    socket: &tokio::net::TcpStream,
    context: &mut Context<'_>,
    slices: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    loop {
        ready!(socket.poll_write_ready(context))?;
        let send = || Ok(sendmsg(socket, slices, &mut Default::default(), SendFlags::NOSIGNAL)?);
        match socket.try_io(Interest::WRITABLE, send) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            sent => return Poll::Ready(sent),
        }
    }
}

pub(crate) async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    tokio::time::timeout(timeout, work).await.map_err(|_| io::ErrorKind::TimedOut)?
}

/// Ends a stream from another task of the same thread. What the stream waits for then fails.
#[derive(Clone, Default)]
pub struct Closer(Weak<Socket>);

impl Closer {
    pub(crate) fn new(socket: &Rc<Socket>) -> Self {
        Self(Rc::downgrade(socket))
    }

    /// Shuts the socket down, if it is still open.
    pub fn close(&self) {
        #[cfg(feature = "simulation")]
        if let Some(Socket::Memory(end)) = self.0.upgrade().as_deref() {
            end.close();
        }
        // It fails only if the connection is already gone.
        self.with_descriptor(|socket| rustix::net::shutdown(socket, rustix::net::Shutdown::Both));
    }

    /// Waits until either side has closed the connection, which takes up to a second to be noticed.
    /// It reads nothing. Cancel safe.
    pub async fn closed(&self) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if self.is_ready(PollFlags::RDHUP) {
                return;
            }
        }
    }

    pub(crate) fn is_ready(&self, event: PollFlags) -> bool {
        #[cfg(feature = "simulation")]
        if let Some(Socket::Memory(end)) = self.0.upgrade().as_deref() {
            return end.is_closed() || (event == PollFlags::IN && end.has_input());
        }
        let probe = |socket: BorrowedFd<'_>| {
            rustix::event::poll(&mut [PollFd::new(&socket, event)], Some(&Timespec::default()))
                == Ok(1)
        };
        self.with_descriptor(probe).unwrap_or(true)
    }

    fn with_descriptor<T>(&self, call: impl FnOnce(BorrowedFd<'_>) -> T) -> Option<T> {
        Some(match &*self.0.upgrade()? {
            Socket::Ring(socket) => call(socket.as_fd()),
            Socket::Epoll(socket) => call(socket.borrow().as_fd()),
            #[cfg(feature = "simulation")]
            Socket::Memory(_) => return None,
        })
    }
}
