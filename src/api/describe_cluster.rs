//! DescribeCluster.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{DescribeClusterRequest, DescribeClusterResponse};

use super::call::{Call, Hangup, Reply};
use crate::runtime::Runtime;

/// A bit for each ACL operation that applies to the cluster: create, alter, describe, cluster
/// action, describing and altering settings, and idempotent write. Every client may do all of them.
pub const CLUSTER_OPERATIONS: i32 = 0b1_1111_1010_0000;
const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: DescribeClusterRequest,
) -> Result<Reply, Hangup> {
    let mut response = DescribeClusterResponse::default();
    if request.endpoint_type != BROKER_ENDPOINTS {
        let error = match request.endpoint_type {
            CONTROLLER_ENDPOINTS => ResponseError::MismatchedEndpointType,
            _ => ResponseError::UnsupportedEndpointType,
        };
        response.error_message = Some("corelog has only broker endpoints.".into());
        return call.reply(&response.with_error_code(error.code()));
    }
    let image = call.shard().image();
    response.cluster_id = image.cluster_id.to_string().into();
    response.controller_id = image.controller.0.into();
    response.brokers.extend(call.addresses(&image).map(|broker| {
        let entry = DescribeClusterBroker::default().with_broker_id(broker.id);
        entry.with_host(broker.host).with_port(broker.port).with_rack(broker.rack)
    }));
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = CLUSTER_OPERATIONS;
    }
    call.reply(&response)
}
