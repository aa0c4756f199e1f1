//! Opens connections to other hosts.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use futures_lite::FutureExt;
use socket2::SockRef;
use tokio::sync::oneshot;

use super::{Linux, Socket, TcpStream};
use crate::runtime::Runtime;

/// How long a silent address may hold up a host's next one.
const PATIENCE: Duration = Duration::from_millis(500);
/// TCP retransmits ever more rarely, so after a long cut a new connection is up minutes sooner.
const LONGEST_RETRANSMISSION: Duration = Duration::from_secs(10);

pub async fn connect(runtime: &Linux, host: &str, port: u16) -> io::Result<TcpStream> {
    let addresses = resolve(host, port).await?;
    let mut failures = Vec::new();
    for (index, &address) in addresses.iter().enumerate() {
        let next_is_due = async {
            if index + 1 == addresses.len() {
                std::future::pending::<()>().await;
            }
            runtime.sleep(PATIENCE).await;
            Err(ErrorKind::TimedOut.into())
        };
        match connect_to(address).or(next_is_due).await {
            Ok(socket) => return Ok(TcpStream::new(socket)),
            Err(error) => failures.push(error),
        }
    }
    // A refusal says more than an address that cannot be used, but not while another may be alive.
    let weight = |error: &io::Error| {
        (error.kind() == ErrorKind::TimedOut, error.kind() == ErrorKind::ConnectionRefused)
    };
    let failure = failures.into_iter().max_by_key(weight);
    Err(failure.unwrap_or_else(|| io::Error::other(format!("{host} has no address"))))
}

async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = host.parse::<IpAddr>() {
        return Ok(vec![(address, port).into()]);
    }
    // A name server that hangs must not take up the executor's blocking threads, which files need.
    let (report, resolved) = oneshot::channel();
    let name = (host.to_owned(), port);
    thread::Builder::new().name("resolver".into()).spawn(move || {
        let _ = report.send(name.to_socket_addrs().map(Vec::from_iter));
    })?;
    resolved.await.map_err(io::Error::other)?
}

async fn connect_to(address: SocketAddr) -> io::Result<Socket> {
    let socket = tokio::net::TcpStream::connect(address).await?.into_std()?;
    // Dialling a free port of this host can connect the socket to itself, and block that port.
    if socket.local_addr()? == address {
        SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
        return Err(ErrorKind::ConnectionRefused.into());
    }
    SockRef::from(&socket).set_tcp_user_timeout(Some(LONGEST_RETRANSMISSION))?;
    Socket::new(socket, None)
}

#[cfg(test)]
mod tests {
    use std::net;
    use std::sync::mpsc;

    use super::*;
    use crate::runtime::Stream;
    use crate::runtime::linux::launch;

    #[test]
    fn a_host_is_reached_by_name_or_address_until_it_stops_listening() {
        let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (report, outcomes) = mpsc::channel();
        let dial = async move |runtime: Linux| {
            let reach = async |host| match runtime.connect(host, address.port()).await {
                Ok(stream) => report.send(Ok(stream.peer())).unwrap(),
                Err(error) => report.send(Err(error.kind())).unwrap(),
            };
            reach("127.0.0.1").await;
            reach("localhost").await;
            drop(listener);
            reach("localhost").await;
        };
        launch("dial", rustix::thread::sched_getcpu(), dial).unwrap();
        let expected = [Ok(Some(address)), Ok(Some(address)), Err(ErrorKind::ConnectionRefused)];
        assert_eq!(Vec::from_iter(outcomes), expected);
    }
}
