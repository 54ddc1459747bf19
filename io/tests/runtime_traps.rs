//! What this crate assumes about tokio-uring, and that its own streams are safe from it.
//!
//! Each trap has a test on the bare library, which fails if an upgrade changes the behaviour, and a
//! test of our way around it on both back ends.

// A buffer that reports its own drop has to implement tokio-uring's unsafe traits.
#![allow(unsafe_code)]

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::Duration;

use bytes::Bytes;
use kmirror_io::{Backend, DIRECT_PIECE_SIZE, Stream, spawn_shard};
use tokio::time::{sleep, timeout};
use tokio_uring::buf::{IoBuf, IoBufMut};

const MOMENT: Duration = Duration::from_millis(20);
const LONG: Duration = Duration::from_secs(30);

fn pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (near, listener.accept().unwrap().0)
}

fn on_both_back_ends<F: Future<Output = ()>>(
    test: impl FnOnce(Stream, TcpStream) -> F + Copy + Send + 'static,
) {
    for backend in [Backend::IoUring, Backend::Epoll] {
        let (near, far) = pair();
        let main = move || test(Stream::adopt(near, LONG).unwrap(), far);
        spawn_shard(backend.to_string(), None, backend, main).unwrap().join().unwrap();
    }
}

#[test]
fn a_dropped_read_of_the_library_swallows_the_next_bytes() {
    let (near, mut far) = pair();
    tokio_uring::start(async {
        let near = tokio_uring::net::TcpStream::from_std(near);
        assert!(timeout(MOMENT, near.read(vec![0; 4])).await.is_err());
        far.write_all(b"lostkept").unwrap();
        sleep(MOMENT).await;
        assert_eq!(near.read(vec![0; 4]).await.1, b"kept");
    });
}

#[test]
fn our_timeout_ends_the_receive_instead_of_leaving_it_pending() {
    on_both_back_ends(async |mut stream, mut far| {
        stream.set_timeout(MOMENT);
        assert_eq!(stream.fill(1 << 20).await.unwrap_err().kind(), ErrorKind::TimedOut);
        drop(stream);
        // A pending receive would keep the socket open.
        far.set_read_timeout(Some(LONG)).unwrap();
        assert_eq!(far.read(&mut [0]).unwrap(), 0);
    });
}

#[test]
fn a_closer_ends_our_pending_receive() {
    on_both_back_ends(async |mut stream, _far| {
        let closer = stream.closer();
        let (filled, ()) = tokio::join!(stream.fill(1), async {
            sleep(MOMENT).await;
            closer.close();
        });
        assert_eq!(filled.unwrap_err().kind(), ErrorKind::UnexpectedEof);
    });
}

#[test]
fn the_library_submits_nothing_while_a_task_is_runnable() {
    let (near, mut far) = pair();
    far.set_nonblocking(true).unwrap();
    tokio_uring::start(async {
        let near = tokio_uring::net::TcpStream::from_std(near);
        let write = near.write(b"x".to_vec()).submit();
        for _ in 0..1000 {
            tokio::task::yield_now().await;
        }
        assert_eq!(far.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert_eq!(write.await.0.unwrap(), 1);
    });
}

#[test]
fn our_stream_that_always_has_data_does_not_hold_up_another() {
    on_both_back_ends(async |mut busy, mut far| {
        std::thread::spawn(move || while far.write_all(&[0; 1 << 16]).is_ok() {});
        let (near, mut echo) = pair();
        std::thread::spawn(move || std::io::copy(&mut echo.try_clone().unwrap(), &mut echo));
        let mut other = Stream::adopt(near, LONG).unwrap();
        let flood = tokio::task::spawn_local(async move { busy.skip(usize::MAX).await });
        for _ in 0..20 {
            other.send(vec![Bytes::from_static(b"ping")]).await.unwrap();
            assert_eq!(other.read_bytes(4).await.unwrap(), "ping");
        }
        assert!(!flood.is_finished());
    });
}

#[test]
fn large_reads_keep_their_bytes_while_their_buffers_are_used_again() {
    on_both_back_ends(async |mut stream, mut far| {
        const LEN: usize = 900 << 10;
        std::thread::spawn(move || (0..9).try_for_each(|round| far.write_all(&vec![round; LEN])));
        let mut held = Vec::new();
        for round in 0..8 {
            stream.fill(LEN + 100).await.unwrap();
            let bytes = stream.take(LEN);
            assert!(bytes == vec![round; LEN]);
            held.extend((round % 3 == 0).then_some((round, bytes)));
        }
        assert!(held.iter().all(|(round, bytes)| *bytes == vec![*round; LEN]));
    });
}

/// When dropped, sends a byte to the socket that is read, and reports whether the kernel took it.
struct Witness {
    bytes: &'static mut [u8],
    far: TcpStream,
    written_after_drop: mpsc::Sender<bool>,
}

// SAFETY: the bytes are leaked, so they outlive any operation.
unsafe impl IoBuf for Witness {
    fn stable_ptr(&self) -> *const u8 {
        self.bytes.as_ptr()
    }
    fn bytes_init(&self) -> usize {
        self.bytes.len()
    }
    fn bytes_total(&self) -> usize {
        self.bytes.len()
    }
}

// SAFETY: as above.
unsafe impl IoBufMut for Witness {
    fn stable_mut_ptr(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr()
    }
    unsafe fn set_init(&mut self, _: usize) {}
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.far.write_all(&[1]).unwrap();
        std::thread::sleep(MOMENT);
        // SAFETY: the pointer comes from a live slice. The read is volatile as the kernel writes there.
        self.written_after_drop.send(unsafe { self.bytes.as_ptr().read_volatile() } == 1).unwrap();
    }
}

#[test]
fn the_library_frees_a_buffer_that_the_kernel_still_writes_to() {
    let (near, far) = pair();
    let (written_after_drop, report) = mpsc::channel();
    tokio_uring::start(async {
        let near = tokio_uring::net::TcpStream::from_std(near);
        let buffer = Witness { bytes: vec![0].leak(), far, written_after_drop };
        assert!(timeout(MOMENT, near.read(buffer)).await.is_err());
    });
    assert!(report.recv().unwrap());
}

#[test]
fn our_shard_ends_its_receives_before_it_exits() {
    let (near, _far) = pair();
    let (ended, report) = mpsc::channel();
    let shard = spawn_shard("shard".into(), None, Backend::IoUring, async move || {
        let mut stream = Stream::adopt(near, LONG).unwrap();
        tokio::task::spawn_local(async move { ended.send(stream.fill(1 << 20).await.is_err()) });
        sleep(MOMENT).await;
    });
    shard.unwrap().join().unwrap();
    assert_eq!(report.try_recv(), Ok(true));
}

#[test]
fn the_library_panics_on_a_short_vectored_write_to_a_file() {
    // A pipe stands in for a nearly full disk: it takes only a part of the first write.
    let (mut reader, writer) = std::io::pipe().unwrap();
    std::thread::spawn(move || std::io::copy(&mut reader, &mut std::io::sink()));
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        tokio_uring::start(async {
            let file = tokio_uring::fs::File::from_std(OwnedFd::from(writer).into());
            file.writev_at_all(vec![vec![1u8; 1 << 20], vec![2; 1 << 20]], None).await.0
        })
    }));
    assert!(outcome.is_err(), "{outcome:?}");
}

#[test]
fn our_send_finishes_short_writes_of_many_parts() {
    on_both_back_ends(async |mut stream, mut far| {
        let parts: Vec<Bytes> =
            (0..3000).map(|index| vec![index as u8; index * 7 % 9001].into()).collect();
        let expected = parts.concat();
        let reader = std::thread::spawn(move || {
            let mut received = Vec::new();
            far.read_to_end(&mut received).map(|_| received)
        });
        stream.send(parts).await.unwrap();
        drop(stream);
        assert!(reader.join().unwrap().unwrap() == expected);
    });
}

#[test]
fn pieces_of_any_size_arrive_whole_and_aligned_like_their_file() {
    on_both_back_ends(async |mut stream, mut far| {
        let sizes = [7, 300_000, DIRECT_PIECE_SIZE, 9, 1 << 20, 9 << 20, 5, DIRECT_PIECE_SIZE, 70];
        let pattern: Vec<u8> = (0..=250).collect();
        let sent = Bytes::from(pattern.repeat(sizes.iter().sum::<usize>() / pattern.len() + 1));
        let (copy, mut position) = (sent.clone(), 0);
        let sender = std::thread::spawn(move || far.write_all(&copy).unwrap());
        for size in sizes {
            let is_read = stream.buffered().len() < size;
            stream.fill_for(size, Some(position)).await.unwrap();
            assert!(stream.buffered()[..size] == sent[position..][..size]);
            assert!(!is_read || stream.buffered().as_ptr().addr() % 4096 == position % 4096);
            stream.consume(size);
            position += size;
        }
        sender.join().unwrap();
    });
}

#[test]
fn a_send_to_a_closed_socket_raises_no_signal() {
    on_both_back_ends(async |mut stream, _far| {
        // SAFETY: zeroes are an empty set. Rust ignores the signal, but one that is blocked stays pending.
        let mut signals = unsafe {
            let mut signals = std::mem::zeroed();
            libc::sigaddset(&raw mut signals, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const signals, std::ptr::null_mut());
            signals
        };
        stream.closer().close();
        let error = stream.send(vec![Bytes::from_static(b"late")]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BrokenPipe);
        // SAFETY: the set is valid.
        let is_pending = unsafe {
            libc::sigpending(&raw mut signals);
            libc::sigismember(&raw const signals, libc::SIGPIPE)
        };
        assert_eq!(is_pending, 0);
    });
}
