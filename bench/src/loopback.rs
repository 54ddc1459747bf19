//! A server on loopback with a thread for each connection.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::{io, thread};

use rustix::net::{Shutdown, shutdown};

/// It accepts until it is dropped. Connections last until their clients close them.
pub struct Server {
    address: String,
    listener: TcpListener,
}

impl Server {
    pub fn start(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let (incoming, serve) = (listener.try_clone()?, Arc::new(serve));
        thread::spawn(move || {
            while let Ok((stream, _)) = incoming.accept() {
                let serve = Arc::clone(&serve);
                thread::spawn(move || stream.set_nodelay(true).map(|()| serve(stream)));
            }
        });
        Ok(Self { address: listener.local_addr()?.to_string(), listener })
    }

    pub fn address(&self) -> &str {
        &self.address
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // On Linux this makes the blocked `accept` fail.
        let _ = shutdown(&self.listener, Shutdown::Both);
    }
}
