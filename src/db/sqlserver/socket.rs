//! Opens the TCP connection to a SQL Server, which the driver leaves to its caller.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::select_ok;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, lookup_host};

/// A server that has vanished is noticed after a minute.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(5)).with_retries(6);

pub async fn open(host: &str, port: u16) -> io::Result<TcpStream> {
    let socket = connect_to_any(lookup_host((host, port)).await?).await?;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
    Ok(socket)
}

/// Tries all addresses at once. An availability group's listener has one in each subnet, and only that of the primary
/// answers.
async fn connect_to_any(addresses: impl IntoIterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let attempts = Vec::from_iter(addresses.into_iter().map(|it| Box::pin(TcpStream::connect(it))));
    if attempts.is_empty() {
        return Err(io::Error::other("the host has no address"));
    }
    Ok(select_ok(attempts).await?.0)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    /// Returns a socket on a loopback port of its own, which refuses connections until it listens.
    fn bound() -> (TcpSocket, SocketAddr) {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = socket.local_addr().unwrap();
        (socket, address)
    }

    #[tokio::test]
    #[cfg_attr(not(target_os = "linux"), ignore = "relies on how Linux treats a full backlog")]
    async fn an_address_that_is_silent_or_refuses_does_not_hold_up_the_one_that_answers() {
        let [(full, silent), (_closed, refusing), (open, answering)] = [(); 3].map(|()| bound());
        let _listeners = [full.listen(0).unwrap(), open.listen(8).unwrap()];
        // Linux ignores a connection request while the backlog is full, which it is with one connection.
        let _queued = TcpStream::connect(silent).await.unwrap();
        let mut unanswered = Box::pin(TcpStream::connect(silent));
        assert!((&mut unanswered).now_or_never().is_none());
        for addresses in [[silent, refusing, answering], [refusing, answering, silent], [answering, silent, refusing]] {
            // Trying them in turn would take the two minutes after which the system gives up on the silent one.
            let connected = tokio::time::timeout(Duration::from_mins(1), connect_to_any(addresses)).await;
            assert_eq!(connected.unwrap().unwrap().peer_addr().unwrap(), answering);
        }
        assert!(unanswered.now_or_never().is_none(), "the silent address has answered");
    }

    #[tokio::test]
    async fn a_host_without_an_address_that_answers_is_an_error() {
        let [(_first, one), (_second, other)] = [(); 2].map(|()| bound());
        assert_eq!(connect_to_any([one, other]).await.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
        assert_eq!(connect_to_any([]).await.unwrap_err().to_string(), "the host has no address");
    }

    #[tokio::test]
    async fn keepalives_notice_a_vanished_server_after_a_minute() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = open("127.0.0.1", listener.local_addr().unwrap().port()).await.unwrap();
        let socket = SockRef::from(&stream);
        assert!(socket.keepalive().unwrap() && stream.nodelay().unwrap());
        let probing = socket.tcp_keepalive_interval().unwrap() * socket.tcp_keepalive_retries().unwrap();
        assert_eq!(socket.tcp_keepalive_time().unwrap() + probing, Duration::from_mins(1));
    }
}
