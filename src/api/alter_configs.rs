//! AlterConfigs, which replaces all that has been set on a resource.

use kafka_protocol::messages::alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{AlterConfigsRequest, AlterConfigsResponse};

use super::call::{Call, Hangup, Reply, status};
use super::decisions::decide_each;
use super::resource::{SET, alteration, resource};
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: AlterConfigsRequest,
) -> Result<Reply, Hangup> {
    let entries = request.resources.into_iter().map(|asked| {
        let resource = resource(&call, asked.resource_type, &asked.resource_name);
        let fields = asked.configs.into_iter().map(|it| (it.name, SET, it.value));
        ((asked.resource_type, asked.resource_name), alteration(resource, true, fields))
    });
    let outcomes = decide_each(&call, entries, request.validate_only);
    let results = outcomes.await.map(|(key, outcome)| {
        let mut result = AlterConfigsResourceResponse::default();
        (result.resource_type, result.resource_name) = key;
        (result.error_code, result.error_message) = status(&outcome);
        result
    });
    call.reply(&AlterConfigsResponse::default().with_responses(results.collect()))
}
