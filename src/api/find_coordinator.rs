//! FindCoordinator.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::call::{Call, Hangup, Reply, status};
use crate::refusal::Refusal;
use crate::runtime::Runtime;

const GROUP: i8 = 0;
const FIRST_BATCHED_VERSION: i16 = 4;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: FindCoordinatorRequest,
) -> Result<Reply, Hangup> {
    let find = |key| coordinator(&call, request.key_type, key);
    let response = FindCoordinatorResponse::default();
    if call.version >= FIRST_BATCHED_VERSION {
        let coordinators = request.coordinator_keys.into_iter().map(find).collect();
        return call.reply(&response.with_coordinators(coordinators));
    }
    let Coordinator { node_id, host, port, error_code, error_message, .. } = find(request.key);
    let response = response.with_node_id(node_id).with_host(host).with_port(port);
    call.reply(&response.with_error_code(error_code).with_error_message(error_message))
}

fn coordinator<R: Runtime>(call: &Call<R>, key_type: i8, key: StrBytes) -> Coordinator {
    let image = call.shard().image();
    let id = call.shard().broker_id();
    let broker = call.addresses(&image).find(|broker| broker.id == id.0);
    let found = broker.filter(|_| key_type == GROUP).ok_or_else(|| {
        Refusal::new(ResponseError::InvalidRequest, "corelog has no transactions or share groups.")
    });
    let mut entry = Coordinator::default().with_key(key).with_node_id((-1).into()).with_port(-1);
    (entry.error_code, entry.error_message) = status(&found);
    if let Ok(broker) = found {
        (entry.node_id, entry.host, entry.port) = (broker.id, broker.host, broker.port);
    }
    entry
}
