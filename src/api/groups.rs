//! What the group APIs share: the way to a group's coordinator and back.

use kafka_protocol::ResponseError::{self, NotCoordinator};
use kafka_protocol::protocol::StrBytes;

use super::call::Call;
use crate::coordinator::{Context, Coordinator, Promise};
use crate::runtime::Runtime;
use crate::shard::Asked;

impl<R: Runtime> Call<R> {
    /// Returns once the request is on its way, so that a connection's requests keep their order.
    pub async fn ask_group<T: Send + 'static>(
        &self,
        group: StrBytes,
        handler: impl FnOnce(&mut Coordinator, &Context<'_>) -> T + Send + 'static,
    ) -> Asked<T> {
        match self.shard().find_group(&group).await {
            Ok(home) if home.broker != self.shard().broker_id() => Asked::refused(NotCoordinator),
            Ok(home) => {
                self.client.state.affinity.note(Some(home.shard));
                self.shard().ask_coordinator(home, handler).await
            }
            Err(refusal) => Asked::refused(refusal.error),
        }
    }

    /// Waits for a reply that depends on the other members.
    pub async fn fulfilled<T>(
        &self,
        asked: Asked<Result<Promise<T>, ResponseError>>,
    ) -> Result<T, ResponseError> {
        let promise = asked.reply().await??;
        let reply = self.parked(promise).await;
        self.client.room_for_reply().await;
        reply.or(Err(NotCoordinator))
    }
}
