//! IncrementalAlterConfigs, which leaves alone the settings that it does not name.

use kafka_protocol::messages::incremental_alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse};

use super::call::{Call, Hangup, Reply, status};
use super::decisions::decide_each;
use super::resource::{alteration, resource};
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: IncrementalAlterConfigsRequest,
) -> Result<Reply, Hangup> {
    let entries = request.resources.into_iter().map(|asked| {
        let resource = resource(&call, asked.resource_type, &asked.resource_name);
        let fields = asked.configs.into_iter().map(|it| (it.name, it.config_operation, it.value));
        ((asked.resource_type, asked.resource_name), alteration(resource, false, fields))
    });
    let outcomes = decide_each(&call, entries, request.validate_only);
    let results = outcomes.await.map(|(key, outcome)| {
        let mut result = AlterConfigsResourceResponse::default();
        (result.resource_type, result.resource_name) = key;
        (result.error_code, result.error_message) = status(&outcome);
        result
    });
    call.reply(&IncrementalAlterConfigsResponse::default().with_responses(results.collect()))
}
