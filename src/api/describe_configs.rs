//! DescribeConfigs.

use bytes::BufMut;
use kafka_protocol::ResponseError::PolicyViolation;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use kafka_protocol::protocol::Encodable;

use super::call::{Call, Hangup, Reply, status};
use super::resource::resource;
use crate::config::Described;
use crate::controller::{Resource, check_topic_name};
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::transport::{Frame, PREFIX_BYTES};

const FIRST_FLEXIBLE_VERSION: i16 = 4;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: DescribeConfigsRequest,
) -> Result<Reply, Hangup> {
    let _turn = call.survey().await;
    let limit = call.shard().limits.largest_bytes;
    // Encoded one by one, they take a fraction of the memory.
    let mut results = Vec::new();
    for resource in &request.resources {
        let mut result = DescribeConfigsResult::default()
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name.clone());
        let described = match results.len() < limit {
            true => describe(&call, resource),
            false => Err(Refusal::new(PolicyViolation, "The reply is full; ask for less at once.")),
        };
        (result.error_code, result.error_message) = status(&described);
        let keys = resource.configuration_keys.as_deref().unwrap_or_default();
        let wanted =
            |setting: &Described| keys.is_empty() || keys.iter().any(|key| key == setting.name);
        let settings = described.unwrap_or_default().into_iter().filter(wanted);
        let result = result.with_configs(settings.map(|it| entry(it, &request)).collect());
        result.encode(&mut results, call.version).map_err(Hangup::unencodable)?;
        call.shard().runtime.yield_if_due().await;
    }
    frame(&call, request.resources.len(), results).map(Reply::Now)
}

/// Puts `count` encoded results in the place of an empty response's list.
fn frame<R: Runtime>(call: &Call<R>, count: usize, mut results: Vec<u8>) -> Result<Frame, Hangup> {
    let mut head = call.frame(&DescribeConfigsResponse::default())?.concat();
    if call.version >= FIRST_FLEXIBLE_VERSION {
        // It ends with the list's length plus one, as a varint, and the number of tagged fields.
        results.extend(head.pop());
        head.pop();
        let mut rest = count + 1;
        while rest >= 0x80 {
            head.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        head.push(rest as u8);
    } else {
        head.truncate(head.len() - size_of::<u32>());
        head.put_u32(count as u32);
    }
    let length = i32::try_from(head.len() - PREFIX_BYTES + results.len());
    (&mut head[..]).put_i32(length.map_err(Hangup::unencodable)?);
    Ok(Frame::from_iter([head.into(), results.into()]))
}

fn describe<R: Runtime>(
    call: &Call<R>,
    asked: &DescribeConfigsResource,
) -> Result<Vec<Described>, Refusal> {
    let image = call.shard().image();
    Ok(match resource(call, asked.resource_type, &asked.resource_name)? {
        Resource::Topic(name) => {
            check_topic_name(&name)?;
            let topic = image.topic(&name).ok_or_else(Refusal::unknown_topic)?;
            let mut settings = image.settings().describe_topic(&topic.overrides);
            // This default follows from the replicas, and tools judge a topic's health by it.
            if topic.config.min_insync_replicas.is_none()
                && let Some(it) = settings.iter_mut().find(|it| it.name == "min.insync.replicas")
            {
                it.value = topic.definition.partitions.first().map(|it| it.min_in_sync.to_string());
                it.synonyms.iter_mut().for_each(|default| default.value.clone_from(&it.value));
            }
            settings
        }
        Resource::Broker(_) => image.settings().describe(),
        Resource::AllBrokers => image.settings().describe_for_all(),
    })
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
