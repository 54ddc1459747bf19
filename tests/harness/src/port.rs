//! Loopback ports that stay ours while the server on them starts, stops and restarts.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// A reserved port. Until something listens on it, connections are refused.
///
/// The reservation is a bound socket that never listens. Linux then hands the port to nobody else,
/// yet lets a server that sets `SO_REUSEADDR` ask for it by number.
pub struct Port {
    address: String,
    _reservation: OwnedFd,
}

impl Port {
    /// Reserves a free port.
    pub fn reserve() -> Self {
        let reserve = || {
            let (family, flags) = (AddressFamily::INET, SocketFlags::CLOEXEC);
            let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
            net::sockopt::set_socket_reuseaddr(&socket, true)?;
            net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
            let address = SocketAddrV4::try_from(net::getsockname(&socket)?)?;
            rustix::io::Result::Ok(Self { address: address.to_string(), _reservation: socket })
        };
        reserve().expect("reserve a loopback port")
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> &str {
        &self.address
    }
}

/// Splits `HOST:PORT`.
pub(crate) fn split_address(address: &str) -> (&str, u16) {
    let (host, port) = address.rsplit_once(':').expect("an address has a port");
    (host, port.parse().expect("a port is a number"))
}
