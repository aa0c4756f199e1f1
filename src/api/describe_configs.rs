//! DescribeConfigs.

use kafka_protocol::ResponseError::InvalidRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};

use super::call::{Call, Hangup, Reply, status};
use crate::config::Described;
use crate::controller::check_topic_name;
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::shard::Shard;

pub const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: DescribeConfigsRequest,
) -> Result<Reply, Hangup> {
    let mut results = Vec::new();
    for resource in &request.resources {
        let mut result = DescribeConfigsResult::default()
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name.clone());
        let described = describe(call.shard(), resource);
        (result.error_code, result.error_message) = status(&described);
        let keys = resource.configuration_keys.as_deref().unwrap_or_default();
        let wanted =
            |setting: &Described| keys.is_empty() || keys.iter().any(|key| key == setting.name);
        let settings = described.unwrap_or_default().into_iter().filter(wanted);
        results.push(result.with_configs(settings.map(|it| entry(it, &request)).collect()));
        call.shard().runtime.yield_if_due().await;
    }
    call.reply(&DescribeConfigsResponse::default().with_results(results))
}

fn describe<R: Runtime>(
    shard: &Shard<R>,
    resource: &DescribeConfigsResource,
) -> Result<Vec<Described>, Refusal> {
    let name = resource.resource_name.as_str();
    match resource.resource_type {
        TOPIC => {
            check_topic_name(name)?;
            let image = shard.image();
            let topic = image.topic(name).ok_or_else(Refusal::unknown_topic)?;
            Ok(shard.config.describe_topic(&topic.overrides))
        }
        // The empty name stands for what has been set for all brokers at run time, which is nothing.
        BROKER if name.is_empty() => Ok(Vec::new()),
        BROKER if name.parse() == Ok(shard.broker_id().0) => Ok(shard.config.describe()),
        BROKER => {
            let message = format!("This is broker {}, not {name:?}.", shard.broker_id());
            Err(Refusal::new(InvalidRequest, message))
        }
        _ => Err(Refusal::new(InvalidRequest, "Only topics and brokers have settings.")),
    }
}

fn entry(setting: Described, request: &DescribeConfigsRequest) -> DescribeConfigsResourceResult {
    let synonyms =
        setting.synonyms.into_iter().filter(|_| request.include_synonyms).map(|synonym| {
            DescribeConfigsSynonym::default()
                .with_name(synonym.name.into())
                .with_value(synonym.value.map(Into::into))
                .with_source(synonym.source.code())
        });
    DescribeConfigsResourceResult::default()
        .with_name(setting.name.into())
        .with_value(setting.value.map(Into::into))
        .with_read_only(setting.read_only)
        .with_config_source(setting.source.code())
        .with_is_sensitive(setting.sensitive)
        .with_synonyms(synonyms.collect())
        .with_config_type(setting.kind.code())
        .with_documentation(request.include_documentation.then(|| setting.documentation.into()))
}
