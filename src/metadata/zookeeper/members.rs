//! The running brokers, each of which holds its id by an ephemeral node.

use std::io;

use futures_util::future::try_join_all;

use super::{BROKERS, INCARNATION, Registry, Write, json};
use crate::ids::{BrokerId, Incarnation};
use crate::metadata::Broker;

#[derive(Debug, thiserror::Error)]
pub enum EnrolError {
    /// A later run has the broker's id.
    #[error("{0}")]
    Displaced(String),
    #[error(transparent)]
    Failed(#[from] io::Error),
}

/// One broker's id, as it was at some moment.
pub struct Seat {
    pub id: BrokerId,
    pub holder: Option<Broker>,
    last_incarnation: Incarnation,
    /// Whoever takes or leaves any seat raises it. A node's own version cannot serve, since it
    /// starts again when the node is replaced.
    counter_version: i32,
}

impl Seat {
    /// That of a new run which takes the seat.
    pub fn next_incarnation(&self) -> Incarnation {
        Incarnation(self.last_incarnation.0 + 1)
    }
}

impl Registry {
    /// By id. One that has died stays until its session expires.
    pub async fn members(&self) -> io::Result<Vec<Broker>> {
        let ids = self.zookeeper.children(self.path(BROKERS)).await?;
        let ids = ids.iter().filter_map(|id| id.parse().ok()).map(BrokerId);
        let holders = try_join_all(ids.map(|id| self.holder(id))).await?;
        let mut members: Vec<_> = holders.into_iter().flatten().map(|(holder, _)| holder).collect();
        members.sort_by_key(|member| member.id);
        Ok(members)
    }

    pub async fn seat(&self, id: BrokerId) -> io::Result<Seat> {
        self.zookeeper.sync().await?;
        // The counter comes first, so that it is outdated whenever the holder is.
        let counter = self.require(INCARNATION).await?;
        let last_incarnation = self.parse(INCARNATION, &counter.data)?;
        let holder = self.holder(id).await?.map(|(holder, _)| holder);
        Ok(Seat { id, holder, last_incarnation, counter_version: counter.version })
    }

    /// Puts `next` in the holder's place. False if the seat must be looked at again.
    pub async fn reseat(&self, seat: &Seat, next: Option<&Broker>) -> io::Result<bool> {
        let path = self.path(&node_name(seat.id));
        let last = seat.last_incarnation.max(next.map(|it| it.incarnation).unwrap_or_default());
        let mut writes = vec![self.set(INCARNATION, json(&last), Some(seat.counter_version))];
        writes.extend(seat.holder.as_ref().map(|_| Write::Delete { path: path.clone() }));
        writes.extend(next.map(|next| Write::Create {
            path,
            data: json(next),
            is_ephemeral: true,
        }));
        Ok(self.write(writes).await?.is_ok())
    }

    /// Sees to it that the broker's node is there, is current and belongs to the present session.
    pub async fn stay_enrolled(&self, me: &Broker) -> Result<(), EnrolError> {
        if self.holder(me.id).await?.is_some_and(|(holder, is_ours)| is_ours && holder == *me) {
            return Ok(());
        }
        loop {
            let seat = self.seat(me.id).await?;
            if let Some(later) = seat.holder.as_ref().filter(|it| it.incarnation > me.incarnation) {
                return Err(EnrolError::Displaced(format!(
                    "the broker at {}:{} has taken over broker.id {}; give each broker its own",
                    later.peer_endpoint.host, later.peer_endpoint.port, me.id
                )));
            }
            if self.reseat(&seat, Some(me)).await? {
                return Ok(());
            }
        }
    }

    /// Frees the broker's id, unless another run holds it.
    pub async fn withdraw(&self, me: &Broker) -> io::Result<()> {
        loop {
            let seat = self.seat(me.id).await?;
            let is_mine = seat.holder.as_ref().is_some_and(|holder| holder.run() == me.run());
            if !is_mine || self.reseat(&seat, None).await? {
                return Ok(());
            }
        }
    }

    /// Also tells whether the node is the present session's.
    async fn holder(&self, id: BrokerId) -> io::Result<Option<(Broker, bool)>> {
        let name = node_name(id);
        let Some(node) = self.get(&name).await? else { return Ok(None) };
        Ok(Some((self.parse(&name, &node.data)?, node.is_ours)))
    }
}

fn node_name(id: BrokerId) -> String {
    format!("{BROKERS}/{id}")
}
