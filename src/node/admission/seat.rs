//! Takes a broker's id in ZooKeeper, unless a living broker has it.

use std::io;
use std::time::{Duration, Instant};

use super::{Admission, RETRY_DELAY};
use crate::ids::{BrokerId, BrokerRun};
use crate::metadata::Broker;
use crate::metadata::zookeeper::Charter;
use crate::peer::{self, Credentials, Purpose};
use crate::runtime::Runtime;

const FIRST_AUTOMATIC_ID: i32 = 1001;
/// ZooKeeper expires sessions only at its ticks, and lets none be shorter than two.
const EXPIRY_SLACK: Duration = Duration::from_secs(4);

/// A holder that may be alive, and when its session will have expired if it is not.
struct Doubt {
    holder: BrokerRun,
    until: Instant,
}

impl<R: Runtime> Admission<'_, R> {
    /// Returns `me` with its id and incarnation.
    pub(super) async fn take_seat(&self, charter: &Charter, mut me: Broker) -> io::Result<Broker> {
        let given = self.holdings.broker_id();
        let mut doubt = None;
        loop {
            me.id = match given {
                Some(id) => id,
                None => self.free_id(charter, &me).await?,
            };
            let seat = self.patiently(async || self.registry.seat(me.id).await).await?;
            me.incarnation = seat.next_incarnation();
            let is_free = match &seat.holder {
                None => true,
                Some(holder) if given.is_none() => has_same_address(holder, &me),
                Some(holder) => self.is_dead(charter, holder, &me, &mut doubt).await?,
            };
            if !is_free {
                self.runtime.sleep(RETRY_DELAY).await;
            } else if self.patiently(async || self.registry.reseat(&seat, Some(&me)).await).await? {
                return Ok(me);
            }
        }
    }

    /// The lowest that no other broker has, or has registered with.
    async fn free_id(&self, charter: &Charter, me: &Broker) -> io::Result<BrokerId> {
        let members = self.patiently(async || self.registry.members().await).await?;
        let image = self.load(charter, BrokerId::NOBODY).await?;
        let is_free = |id: &BrokerId| {
            image.broker(*id).is_none()
                && members.iter().all(|member| member.id != *id || has_same_address(member, me))
        };
        Ok((FIRST_AUTOMATIC_ID..).map(BrokerId).find(is_free).expect("brokers are few"))
    }

    /// False while only time can tell. Fails if the holder is alive.
    async fn is_dead(
        &self,
        charter: &Charter,
        holder: &Broker,
        me: &Broker,
        doubt: &mut Option<Doubt>,
    ) -> io::Result<bool> {
        if let Some(Doubt { until, .. }) = doubt.as_ref().filter(|it| it.holder == holder.run()) {
            return if self.runtime.now() < *until { Ok(false) } else { Err(in_use(holder)) };
        }
        let (cluster, secret) = (charter.id, charter.secret.clone());
        let credentials = Credentials { cluster, secret, run: me.run() };
        let (host, port) = (&holder.peer_endpoint.host, holder.peer_endpoint.port);
        let had_our_directories =
            holder.directories.iter().any(|(id, _)| me.directories.iter().any(|it| it.0 == *id));
        let had_our_address = has_same_address(holder, me);
        // A plain restart does not wait for a call to its own port to time out.
        if had_our_address && had_our_directories {
            return Ok(true);
        }
        match peer::dial(self.runtime, &credentials, holder.id, host, port, Purpose::Poll).await {
            Ok(channel) if channel.peer() == holder.run() => return Err(in_use(holder)),
            Err(error) if error.is_refused() && had_our_directories => return Ok(true),
            _ if had_our_address => return Ok(true),
            _ => {}
        }
        let wait = self.cluster.zookeeper_session_timeout + EXPIRY_SLACK;
        tracing::info!(
            "broker.id {} is held from {host}:{port}, which does not answer; waiting up to {} s for \
             its session in ZooKeeper to expire",
            holder.id,
            wait.as_secs()
        );
        *doubt = Some(Doubt { holder: holder.run(), until: self.runtime.now() + wait });
        Ok(false)
    }
}

/// This broker has bound its port, so another that advertises the same is a dead predecessor,
/// unless its `advertised.listeners` was copied to here.
fn has_same_address(other: &Broker, me: &Broker) -> bool {
    let (theirs, ours) = (&other.peer_endpoint, &me.peer_endpoint);
    (&theirs.host, theirs.port) == (&ours.host, ours.port)
}

fn in_use(holder: &Broker) -> io::Error {
    io::Error::other(format!(
        "broker.id {} is in use by the broker at {}:{}; stop that one, or give this one another \
         broker.id and directories of its own",
        holder.id, holder.peer_endpoint.host, holder.peer_endpoint.port
    ))
}
