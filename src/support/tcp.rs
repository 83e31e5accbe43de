//! Socket options that not every system has.

use std::{io, time::Duration};

use tokio::net::TcpStream;

/// Has the kernel abort the connection once data has gone unacknowledged for `limit`.
#[cfg(target_os = "linux")]
pub(crate) fn set_user_timeout(socket: &TcpStream, limit: Duration) -> io::Result<()> {
    socket2::SockRef::from(socket).set_tcp_user_timeout(Some(limit))
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn set_user_timeout(_: &TcpStream, _: Duration) -> io::Result<()> {
    Ok(())
}
