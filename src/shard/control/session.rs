//! A broker's connection to the controller on another: metadata comes in, and commands go out.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tokio::sync::oneshot;

use super::{Control, Decided, Route, no_controller, outcome_unknown};
use crate::controller::{Command, Contact, Presence};
use crate::ids::MetadataVersion;
use crate::metadata::{Broker, decode_changes};
use crate::peer::{Channel, Message, PeerError, Purpose};
use crate::runtime::Runtime;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(125);

pub struct Session<R: Runtime> {
    channel: Channel<R>,
    last_id: Cell<u64>,
    /// `None` once the session has ended.
    unanswered: RefCell<Option<BTreeMap<u64, oneshot::Sender<Decided>>>>,
}

impl<R: Runtime> Session<R> {
    pub async fn request(&self, commands: &[Command], validate_only: bool) -> Decided {
        let (id, (reply, answer)) = (self.last_id.get() + 1, oneshot::channel());
        self.last_id.set(id);
        self.unanswered.borrow_mut().as_mut().ok_or_else(no_controller)?.insert(id, reply);
        let commands = serde_json::to_vec(commands).expect("a command is plain data").into();
        self.channel.send(Message::Request { id, validate_only, commands });
        answer.await.unwrap_or_else(|_| Err(outcome_unknown()))
    }
}

impl<R: Runtime> Control<R> {
    /// Connects to the controller, and follows it until that fails or `is_outdated`.
    pub(super) async fn attend(
        &self,
        holder: &Broker,
        is_outdated: impl Fn() -> bool,
    ) -> Result<(), PeerError> {
        let outdated = async || {
            self.until(&is_outdated).await;
        };
        let dial = self.shard.dial(holder.id, &holder.peer_endpoint, Purpose::Control);
        let Some(channel) = async { Some(dial.await) }
            .or(async {
                outdated().await;
                None
            })
            .await
        else {
            return Ok(());
        };
        let unanswered = RefCell::new(Some(BTreeMap::new()));
        let session = Rc::new(Session { channel: channel?, last_id: Cell::new(0), unanswered });
        session.channel.send(Message::Subscribe { version: self.version() });

        let other_ends = async {
            outdated().or(async { _ = self.keep_alive(&session.channel).await }).await;
            Ok(())
        };
        let outcome = other_ends.or(self.listen(holder, &session)).await;
        session.unanswered.take();
        if self.session().is_some() {
            self.set_route(None);
        }
        outcome
    }

    async fn listen(&self, holder: &Broker, session: &Rc<Session<R>>) -> Result<(), PeerError> {
        loop {
            match session.channel.receive().await? {
                Message::Metadata { version, is_snapshot, changes } => {
                    if let Err(problem) = self.take_metadata(version, is_snapshot, &changes) {
                        tracing::error!("cannot follow the controller's metadata: {problem}");
                        self.shard.runtime.sleep(Duration::from_secs(1)).await;
                        return Ok(());
                    }
                }
                Message::Response { id, version, outcomes } => {
                    let reply =
                        session.unanswered.borrow_mut().as_mut().and_then(|it| it.remove(&id));
                    let outcomes: Result<_, _> = serde_json::from_slice(&outcomes)
                        .unwrap_or_else(|_| Err(outcome_unknown()));
                    reply.map(|reply| reply.send(outcomes.map(|outcomes| (outcomes, version))));
                }
                _ => {}
            }
            if self.route.borrow().is_none() {
                self.membership().succession.borrow_mut().note_contact(holder.run(), Contact::Good);
                self.set_route(Some(Route::Remote(session.clone())));
            }
        }
    }

    fn take_metadata(
        &self,
        version: MetadataVersion,
        is_snapshot: bool,
        changes: &[u8],
    ) -> anyhow::Result<()> {
        let mut image = self.image.borrow().clone();
        if version <= image.version {
            return Ok(());
        }
        let changes = decode_changes(changes)?;
        match is_snapshot {
            true => image = image.restored(version, &changes)?,
            false => image.commit(&changes)?,
        }
        anyhow::ensure!(image.version == version, "commit {} is missing", image.version);
        self.adopt(image);
        Ok(())
    }

    /// Sends heartbeats, and returns once the other side has been silent for a session timeout.
    /// Silence is counted in this broker's own beats, so its being held up is not the other's fault.
    pub(super) async fn keep_alive(&self, channel: &Channel<R>) -> Presence {
        let (mut heard_bytes, mut silence) = (0, Duration::ZERO);
        while silence < self.membership().config.broker_session_timeout {
            let applied = self.applied.get();
            channel.send(Message::Heartbeat { applied });
            self.within(HEARTBEAT_INTERVAL, || self.applied.get() > applied).await;
            if std::mem::replace(&mut heard_bytes, channel.bytes_received()) != heard_bytes {
                silence = Duration::ZERO;
            } else if self.applied.get() == applied {
                silence += HEARTBEAT_INTERVAL;
            }
        }
        Presence::Silent
    }
}
