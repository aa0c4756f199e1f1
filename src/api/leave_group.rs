//! LeaveGroup.

use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{LeaveGroupRequest, LeaveGroupResponse};

use super::call::{Call, Hangup, Reply};
use crate::runtime::Runtime;

const FIRST_BATCHED_VERSION: i16 = 3;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: LeaveGroupRequest,
) -> Result<Reply, Hangup> {
    let batched = call.version >= FIRST_BATCHED_VERSION;
    let leavers = match batched {
        true => request.members,
        false => vec![MemberIdentity::default().with_member_id(request.member_id)],
    };
    let group = request.group_id.0;
    let asked = call.ask_group(group.clone(), move |coordinator, context| {
        let codes = coordinator.leave(&group, &leavers, context)?;
        let members = leavers.into_iter().zip(codes).map(|(leaver, code)| {
            MemberResponse::default()
                .with_member_id(leaver.member_id)
                .with_group_instance_id(leaver.group_instance_id)
                .with_error_code(code)
        });
        Ok(members.collect::<Vec<_>>())
    });
    let asked = asked.await;
    Ok(Reply::later(async move {
        let response = LeaveGroupResponse::default();
        call.frame(&match asked.reply().await.flatten() {
            Ok(members) if batched => response.with_members(members),
            Ok(members) => response.with_error_code(members[0].error_code),
            Err(error) => response.with_error_code(error.code()),
        })
    }))
}
