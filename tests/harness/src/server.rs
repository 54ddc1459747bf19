//! Small loopback servers: the accept loop, and a peer that is not Kafka.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

/// Serves each connection on a thread. Dropping it closes the listener and the connections.
pub(crate) struct Server {
    address: String,
    listener: TcpListener,
    acceptor: Option<JoinHandle<()>>,
}

impl Server {
    /// An error from `serve` only says that a peer went away, so it ends that connection quietly.
    pub(crate) fn start(
        address: &str,
        serve: impl Fn(&mut TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind(address).expect("listen on loopback");
        let incoming = listener.try_clone().expect("share a listener");
        let serve = Arc::new(serve);
        let acceptor = thread::spawn(move || {
            let mut open: Vec<(TcpStream, JoinHandle<()>)> = Vec::new();
            while let Ok((mut stream, _)) = incoming.accept() {
                open.retain(|(_, thread)| !thread.is_finished());
                let (handle, serve) = (stream.try_clone().expect("share a socket"), serve.clone());
                let thread = thread::spawn(move || {
                    let _ = stream.set_nodelay(true).and_then(|()| serve(&mut stream));
                    let _ = stream.shutdown(Shutdown::Both);
                });
                open.push((handle, thread));
            }
            for (stream, _) in open {
                let _ = stream.shutdown(Shutdown::Both);
            }
        });
        let address = listener.local_addr().expect("a listener has an address").to_string();
        Self { address, listener, acceptor: Some(acceptor) }
    }

    pub(crate) fn address(&self) -> &str {
        &self.address
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // On Linux this makes the blocked `accept` fail.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        let _ = self.acceptor.take().map(JoinHandle::join);
    }
}

/// Something other than Kafka on the port where Kafka was expected.
pub struct FakePeer(Server);

impl FakePeer {
    /// Answers the first bytes of each connection with `reply`, then says no more.
    pub fn replying(reply: &[u8]) -> Self {
        let reply = reply.to_vec();
        Self(Server::start("127.0.0.1:0", move |stream| {
            stream.read_exact(&mut [0])?;
            stream.write_all(&reply)?;
            io::copy(stream, &mut io::sink()).map(drop)
        }))
    }

    /// Accepts connections and never answers.
    pub fn silent() -> Self {
        Self::replying(b"")
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> &str {
        self.0.address()
    }
}
