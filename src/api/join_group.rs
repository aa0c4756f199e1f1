//! JoinGroup.

use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};
use uuid::{Builder, Uuid};

use super::call::{Call, Hangup, Reply, text};
use crate::coordinator::Joiner;
use crate::runtime::Runtime;

const FIRST_VERSION_WITH_REBALANCE_TIMEOUT: i16 = 1;
const FIRST_VERSION_THAT_RETURNS_WITH_AN_ID: i16 = 4;
const FIRST_VERSION_WITH_NULL_PROTOCOL: i16 = 7;
const FIRST_VERSION_THAT_SKIPS_ASSIGNMENT: i16 = 9;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    mut request: JoinGroupRequest,
) -> Result<Reply, Hangup> {
    if call.version < FIRST_VERSION_WITH_REBALANCE_TIMEOUT {
        request.rebalance_timeout_ms = request.session_timeout_ms;
    }
    let runtime = &call.shard().runtime;
    let random = Uuid::from_u64_pair(runtime.random(), runtime.random()).into_bytes();
    // Tools expect the slash with which Java prints an address.
    let host = call.client.peer.map(|peer| format!("/{}", peer.ip().to_canonical()));
    let joiner = Joiner {
        client_id: call.client_id.clone().unwrap_or_default(),
        client_host: host.unwrap_or_default().into(),
        nonce: Builder::from_random_bytes(random).into_uuid(),
        can_return_with_id: call.version >= FIRST_VERSION_THAT_RETURNS_WITH_AN_ID,
        can_skip_assignment: call.version >= FIRST_VERSION_THAT_SKIPS_ASSIGNMENT,
    };
    let (group, member_id) = (request.group_id.0.clone(), text(&request.member_id));
    let asked = call.ask_group(group, move |it, context| it.join(&request, joiner, context)).await;
    Ok(Reply::later(async move {
        let mut response = call.fulfilled(asked).await.unwrap_or_else(|error| {
            JoinGroupResponse::default().with_error_code(error.code()).with_member_id(member_id)
        });
        if response.error_code != 0 {
            response.generation_id = -1;
            response.protocol_name =
                (call.version < FIRST_VERSION_WITH_NULL_PROTOCOL).then(Default::default);
        }
        call.frame(&response)
    }))
}
