//! FindCoordinator.

use kafka_protocol::ResponseError::{CoordinatorNotAvailable, InvalidRequest};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::call::{Call, Hangup, Reply, status};
use crate::ids::BrokerId;
use crate::metadata::OFFSETS_TOPIC;
use crate::refusal::Refusal;
use crate::runtime::Runtime;

const GROUP: i8 = 0;
const FIRST_BATCHED_VERSION: i16 = 4;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: FindCoordinatorRequest,
) -> Result<Reply, Hangup> {
    let mut response = FindCoordinatorResponse::default();
    if call.version >= FIRST_BATCHED_VERSION {
        for key in request.coordinator_keys {
            response.coordinators.push(entry(&call, request.key_type, key).await);
        }
        return call.reply(&response);
    }
    let Coordinator { node_id, host, port, error_code, error_message, .. } =
        entry(&call, request.key_type, request.key).await;
    let response = response.with_node_id(node_id).with_host(host).with_port(port);
    call.reply(&response.with_error_code(error_code).with_error_message(error_message))
}

async fn entry<R: Runtime>(call: &Call<R>, key_type: i8, key: StrBytes) -> Coordinator {
    let found = find(call, key_type, &key).await;
    let (error_code, error_message) = status(&found);
    let nobody = |_| Coordinator::default().with_node_id((-1).into()).with_port(-1);
    let entry = found.unwrap_or_else(nobody).with_key(key);
    entry.with_error_code(error_code).with_error_message(error_message)
}

async fn find<R: Runtime>(call: &Call<R>, key_type: i8, key: &str) -> Result<Coordinator, Refusal> {
    if key_type != GROUP {
        return Err(Refusal::new(InvalidRequest, "corelog has no transactions or share groups."));
    }
    let id = call.shard().find_group(key).await?.broker;
    let image = call.shard().image();
    let broker = call.addresses(&image).find(|broker| broker.id == id.0).ok_or_else(|| {
        let message = match id {
            BrokerId::NOBODY => format!("The group's partition of {OFFSETS_TOPIC} has no leader."),
            _ => format!("Broker {id} is not on this listener."),
        };
        Refusal::new(CoordinatorNotAvailable, message)
    })?;
    Ok(Coordinator::default().with_node_id(broker.id).with_host(broker.host).with_port(broker.port))
}
