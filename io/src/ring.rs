//! The io_uring back end: a runtime, and the two operations that sockets need.
//!
//! tokio-uring does not cancel an operation whose future is dropped, and frees the buffers of
//! pending operations when its runtime is dropped. So an operation here owns all that the kernel
//! touches, ends early only by shutting its socket down, and is waited for before the runtime goes.
//! `tests/runtime_traps.rs` pins that behaviour down.

use std::cell::Cell;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{io, mem};

use bytes::Bytes;
use io_uring::{cqueue, opcode, squeue, types::Fd};
use tokio_uring::{OneshotOutputTransform, UnsubmittedOneshot};

use crate::socket::SEND_PARTS_MAX;

const SUBMISSION_ENTRIES: u32 = 256;
/// A socket has one operation pending at most, so this is room for as many sockets on a shard.
const COMPLETION_ENTRIES: u32 = 16_384;
/// What a ring counts toward the limit on locked memory, on kernels that count it, rounded up.
pub(crate) const LOCKED_KIB: usize = 320;
/// The kernel takes a moment to give back the memory of a ring that has been closed.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

thread_local! {
    static PENDING_COUNT: Cell<usize> = const { Cell::new(0) };
}

fn settings() -> io_uring::Builder {
    let mut settings = tokio_uring::uring_builder();
    // Completions wait for the shard's next system call, instead of interrupting it. Kernels with
    // this flag (5.19) also finish a MSG_WAITALL receive without blocking a worker thread.
    settings.setup_cqsize(COMPLETION_ENTRIES).setup_coop_taskrun();
    settings
}

/// Tries `build` again while the memory of earlier rings may be on its way back.
fn when_released<T>(build: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        match build() {
            Err(error)
                if error.raw_os_error() == Some(libc::ENOMEM) && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(10))
            }
            outcome => return outcome,
        }
    }
}

pub(crate) fn probe(count: usize) -> io::Result<()> {
    let rings = (0..count).map(|_| when_released(|| settings().build(SUBMISSION_ENTRIES)));
    rings.collect::<io::Result<Vec<_>>>().map(drop)
}

/// Runs `main`, which must shut every socket down before it returns.
pub(crate) fn block_on(main: impl Future<Output = ()>) -> io::Result<()> {
    let mut builder = tokio_uring::builder();
    builder.entries(SUBMISSION_ENTRIES).uring_builder(&settings());
    // Leaked unless it drains, a panic included: the kernel may still write to its buffers.
    let runtime = mem::ManuallyDrop::new(when_released(|| tokio_uring::Runtime::new(&builder))?);
    runtime.block_on(async {
        main.await;
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        while PENDING_COUNT.get() > 0 && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    });
    if PENDING_COUNT.get() == 0 {
        drop(mem::ManuallyDrop::into_inner(runtime));
    }
    Ok(())
}

/// Receives into `buffer[range]`: whatever has arrived or, with `whole`, all of the range.
pub(crate) async fn receive(
    socket: &Rc<TcpStream>,
    mut buffer: Vec<u8>,
    range: Range<usize>,
    whole: bool,
    timeout: Duration,
) -> (io::Result<usize>, Vec<u8>) {
    let target = &mut buffer[range];
    let len = u32::try_from(target.len()).unwrap_or(u32::MAX);
    let entry = opcode::Recv::new(Fd(socket.as_raw_fd()), target.as_mut_ptr(), len)
        .flags(if whole { libc::MSG_WAITALL } else { 0 })
        .build();
    // SAFETY: a `Vec` keeps its bytes in place when it moves, and the range lies inside it.
    unsafe { perform(socket, entry, buffer, timeout) }.await
}

/// Sends a prefix of `parts`, and returns its length.
pub(crate) async fn send(
    socket: &Rc<TcpStream>,
    parts: VecDeque<Bytes>,
    timeout: Duration,
) -> (io::Result<usize>, VecDeque<Bytes>) {
    let mut vectors: Vec<_> = (parts.iter().take(SEND_PARTS_MAX))
        .map(|part| libc::iovec { iov_base: part.as_ptr().cast_mut().cast(), iov_len: part.len() })
        .collect();
    // SAFETY: all zeroes is a valid `msghdr`: no address, no vectors, no control data.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    header.msg_iov = vectors.as_mut_ptr();
    header.msg_iovlen = vectors.len() as _;
    let header = Rc::new(header);
    let entry = opcode::SendMsg::new(Fd(socket.as_raw_fd()), Rc::as_ptr(&header))
        .flags(libc::MSG_NOSIGNAL as u32)
        .build();
    // SAFETY: the header, the vectors and the bytes that they point to are on the heap or mapped,
    // and the tuple owns them all.
    let (sent, (parts, ..)) =
        unsafe { perform(socket, entry, (parts, vectors, header), timeout) }.await;
    (sent, parts)
}

/// Submits `entry` and waits for it. If `timeout` passes or the future is dropped, the socket is
/// shut down, which ends the operation.
///
/// # Safety
///
/// `memory` must own all that `entry` points to, at addresses that stay the same when it moves.
async unsafe fn perform<M: Unpin + 'static>(
    socket: &Rc<TcpStream>,
    entry: squeue::Entry,
    memory: M,
    timeout: Duration,
) -> (io::Result<usize>, M) {
    let held = (memory, Pending::new(socket));
    let mut operation = UnsubmittedOneshot::new(held, Completion(PhantomData), entry).submit();
    let interrupt = ShutdownOnDrop(socket);
    if let Ok(done) = tokio::time::timeout(timeout, &mut operation).await {
        mem::forget(interrupt);
        return done;
    }
    drop(interrupt);
    (Err(io::ErrorKind::TimedOut.into()), operation.await.1)
}

/// Counts an operation, and keeps its descriptor from being closed and used again meanwhile.
struct Pending {
    _socket: Rc<TcpStream>,
}

impl Pending {
    fn new(socket: &Rc<TcpStream>) -> Self {
        PENDING_COUNT.set(PENDING_COUNT.get() + 1);
        Self { _socket: Rc::clone(socket) }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        PENDING_COUNT.set(PENDING_COUNT.get() - 1);
    }
}

struct ShutdownOnDrop<'a>(&'a TcpStream);

impl Drop for ShutdownOnDrop<'_> {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

struct Completion<M>(PhantomData<M>);

impl<M> OneshotOutputTransform for Completion<M> {
    type Output = (io::Result<usize>, M);
    type StoredData = (M, Pending);

    fn transform_oneshot_output(self, held: (M, Pending), entry: cqueue::Entry) -> Self::Output {
        let code = entry.result();
        (usize::try_from(code).map_err(|_| io::Error::from_raw_os_error(-code)), held.0)
    }
}
