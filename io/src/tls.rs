//! TLS between a socket and a stream's buffer.
//!
//! rustls takes and gives a few KiB in each call. The socket is read and written in large blocks
//! all the same, so TLS adds no system calls.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read, Write};
use std::mem;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use rustls::Connection;

use crate::socket::Socket;

/// The buffer for ciphertext starts at this size, and doubles each time that a read fills it.
const BLOCK_SIZE_MIN: usize = 4 << 10;
/// A block stays in the CPU's cache while it is encrypted or decrypted.
const BLOCK_SIZE_MAX: usize = 256 << 10;
/// The largest record on the wire. rustls may hold nearly all of one.
const RECORD_SIZE_MAX: usize = 5 + (18 << 10);

pub(crate) struct Tls {
    pub(crate) connection: Connection,
    ciphertext: Vec<u8>,
    unread: Range<usize>,
    /// How much rustls has decrypted and not yet handed over.
    plaintext_len: usize,
}

impl Tls {
    /// `received` is what has been read from the socket already.
    pub(crate) async fn handshake(
        mut connection: Connection,
        received: Vec<u8>,
        socket: &Socket,
        timeout: Duration,
    ) -> io::Result<Self> {
        connection.set_buffer_limit(None);
        let mut tls =
            Self { connection, unread: 0..received.len(), ciphertext: received, plaintext_len: 0 };
        loop {
            tls.flush(socket, timeout).await?;
            if !tls.connection.is_handshaking() {
                return Ok(tls);
            }
            if tls.unread.is_empty() {
                tls.read_block(socket, 0, timeout).await?;
            }
            if let Err(error) = tls.feed() {
                // The alert tells the peer why, if it still listens.
                let _ = tls.flush(socket, timeout).await;
                return Err(error);
            }
        }
    }

    pub(crate) fn has_input(&self) -> bool {
        self.plaintext_len > 0 || !self.unread.is_empty()
    }

    /// Decrypts at least one byte into `target`. `whole` says that the peer owes all of it.
    pub(crate) async fn receive(
        &mut self,
        socket: &Socket,
        target: &mut [u8],
        whole: bool,
        timeout: Duration,
    ) -> io::Result<usize> {
        let mut filled = 0;
        while filled < target.len() {
            match self.connection.reader().read(&mut target[filled..]) {
                Ok(0) if filled == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(0) => break,
                Ok(len) => {
                    filled += len;
                    self.plaintext_len -= len;
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if !self.unread.is_empty() => self.feed()?,
                Err(_) if filled > 0 && !whole => break,
                Err(_) => {
                    let owed = if whole { target.len() - filled } else { 0 };
                    self.read_block(socket, owed.saturating_sub(RECORD_SIZE_MAX), timeout).await?;
                }
            }
        }
        Ok(filled)
    }

    /// Reads from the socket, on which at least `owed` bytes will arrive.
    async fn read_block(
        &mut self,
        socket: &Socket,
        owed: usize,
        timeout: Duration,
    ) -> io::Result<()> {
        let mut block = mem::take(&mut self.ciphertext);
        if self.unread.end == block.len() {
            block.resize((2 * block.len()).clamp(BLOCK_SIZE_MIN, BLOCK_SIZE_MAX), 0);
        }
        let (range, whole) = (0..block.len(), owed >= block.len());
        let received;
        (received, self.ciphertext) = socket.receive(block, range, whole, timeout).await;
        self.unread = 0..received?;
        Ok(())
    }

    /// Gives rustls as much ciphertext as it takes at once.
    fn feed(&mut self) -> io::Result<()> {
        match self.connection.read_tls(&mut &self.ciphertext[self.unread.clone()])? {
            // It takes nothing after the peer's goodbye.
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            len => self.unread.start += len,
        }
        let state = self.connection.process_new_packets();
        let state = state.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        self.plaintext_len = state.plaintext_bytes_to_read();
        Ok(())
    }

    /// Encrypts and sends all of `parts`. Small ones share a record.
    pub(crate) async fn send(
        &mut self,
        socket: &Socket,
        mut parts: VecDeque<Bytes>,
        timeout: Duration,
    ) -> io::Result<()> {
        while !parts.is_empty() {
            let (mut block, mut room) = (Vec::new(), BLOCK_SIZE_MAX);
            while let Some(part) = parts.pop_front_if(|part| part.len() <= room) {
                room -= part.len();
                block.push(part);
            }
            block.extend(parts.front_mut().map(|part| part.split_to(room)));
            let slices: Vec<_> = block.iter().map(|part| IoSlice::new(part)).collect();
            let taken = self.connection.writer().write_vectored(&slices)?;
            if taken < block.iter().map(Bytes::len).sum() {
                return Err(io::ErrorKind::WriteZero.into());
            }
            self.flush(socket, timeout).await?;
        }
        Ok(())
    }

    async fn flush(&mut self, socket: &Socket, timeout: Duration) -> io::Result<()> {
        let mut records = Vec::new();
        while self.connection.wants_write() {
            self.connection.write_tls(&mut records)?;
        }
        socket.send_all(VecDeque::from([records.into()]), timeout).await
    }
}
