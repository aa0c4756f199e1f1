//! How a request names a topic or a broker whose settings it is about, and changes to them.

use kafka_protocol::ResponseError::InvalidRequest;
use kafka_protocol::protocol::StrBytes;
use rustc_hash::FxHashSet;

use super::call::Call;
use crate::config::Edit;
use crate::controller::{Alteration, Command, Resource};
use crate::refusal::Refusal;
use crate::runtime::Runtime;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;

pub const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

pub fn resource<R: Runtime>(call: &Call<R>, kind: i8, name: &str) -> Result<Resource, Refusal> {
    let broker = call.shard().broker_id();
    match kind {
        TOPIC => Ok(Resource::Topic(name.to_owned())),
        BROKER if name.is_empty() => Ok(Resource::AllBrokers),
        BROKER if name.parse() == Ok(broker.0) => Ok(Resource::Broker(broker)),
        BROKER => Err(invalid(format!("This is broker {broker}, not {name:?}."))),
        _ => Err(invalid("Only topics and brokers have settings.")),
    }
}

/// `fields` has each setting's name, operation and value.
pub fn alteration(
    resource: Result<Resource, Refusal>,
    replaces_all: bool,
    fields: impl Iterator<Item = (StrBytes, i8, Option<StrBytes>)>,
) -> Result<Command, Refusal> {
    let mut seen = FxHashSet::default();
    let edits = fields.map(|(name, operation, value)| {
        if !seen.insert(name.clone()) {
            return Err(invalid(format!("{name:?} is named twice.")));
        }
        let edit = match (operation, value.map(|value| value.to_string())) {
            (DELETE, _) => Edit::Delete,
            (SET, Some(value)) => Edit::Set(value),
            (APPEND, Some(value)) => Edit::Append(value),
            (SUBTRACT, Some(value)) => Edit::Subtract(value),
            (_, None) => return Err(invalid(format!("{name:?} has no value."))),
            _ => return Err(invalid(format!("There is no operation {operation}."))),
        };
        Ok((name.to_string(), edit))
    });
    let (resource, edits) = (resource?, edits.collect::<Result<_, _>>()?);
    Ok(Command::AlterSettings(Alteration { resource, replaces_all, edits }))
}

fn invalid(message: impl Into<String>) -> Refusal {
    Refusal::new(InvalidRequest, message)
}
