//! `corelog configs`: shows and changes the settings of topics and brokers, as kafka-configs.sh does.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::ArgGroup;
use serde::Serialize;

use super::flags::{ClientFlags, Format, key_value, topic_name};
use crate::client::{self, Cluster, Resource, Settings};
use crate::config::properties;
use crate::ids::BrokerId;

const ONLY_TOPICS_AND_BROKERS: &str = "this command knows the settings of topics and brokers only, \
                                       and not of users, clients, addresses, loggers or metrics";

#[derive(clap::Args)]
#[command(
    group = ArgGroup::new("action").required(true),
    group = ArgGroup::new("entity").required(true),
    group = ArgGroup::new("changes").multiple(true).conflicts_with("describe"),
    mut_arg("json", |flag| flag.conflicts_with("alter")),
)]
pub struct Args {
    /// Show what has been set on one entity, or on each of a type
    #[arg(long, group = "action")]
    describe: bool,
    /// Change the settings of one entity
    #[arg(long, group = "action", requires = "changes")]
    alter: bool,

    /// topics or brokers
    #[arg(long, group = "entity", value_name = "TYPE")]
    entity_type: Option<String>,
    /// The topic's name, or the broker's id
    #[arg(long, value_name = "NAME", conflicts_with_all = ["topic", "broker", "broker_defaults"])]
    entity_name: Option<String>,
    /// The defaults of all brokers
    #[arg(long, conflicts_with_all = ["entity_name", "topic", "broker", "broker_defaults"])]
    entity_default: bool,
    /// Short for --entity-type topics --entity-name NAME
    #[arg(long, group = "entity", value_name = "NAME")]
    topic: Option<String>,
    /// Short for --entity-type brokers --entity-name ID
    #[arg(long, group = "entity", value_name = "ID")]
    broker: Option<String>,
    /// Short for --entity-type brokers --entity-default
    #[arg(long, group = "entity")]
    broker_defaults: bool,
    #[arg(
        long = "user", hide = true, group = "entity", num_args = 0..=1, default_missing_value = "",
        aliases = [
            "client", "ip", "broker-logger", "client-metrics", "user-defaults", "client-defaults",
            "ip-defaults",
        ],
    )]
    other_entities: Vec<String>,

    /// Also show the settings that are inherited or at their defaults
    #[arg(long, conflicts_with = "alter")]
    all: bool,
    /// Settings to make, as in retention.ms=1000,cleanup.policy=[compact,delete]
    #[arg(long, group = "changes", value_name = "KEY=VALUE,...", value_parser = additions)]
    add_config: Vec<Additions>,
    /// A properties file of settings to make
    #[arg(long, group = "changes", value_name = "FILE", conflicts_with = "add_config")]
    add_config_file: Option<PathBuf>,
    /// Settings to take back
    #[arg(long, group = "changes", value_name = "KEY,...", value_delimiter = ',')]
    delete_config: Vec<String>,
    // Kafka's script accepts this, and never asks either.
    #[arg(long = "force", hide = true)]
    _force: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    client: ClientFlags,
}

type Additions = Vec<(String, String)>;

fn additions(text: &str) -> Result<Additions, &'static str> {
    const FORM: &str = "expected KEY=VALUE,..., with a list in brackets, as in a=1,b=[x,y]";
    let mut is_in_list = false;
    let entries = text.split(|character| {
        is_in_list = character == '[' || (is_in_list && character != ']');
        character == ',' && !is_in_list
    });
    let entries = entries.filter(|entry| !entry.trim().is_empty()).map(|entry| {
        let (key, value) = key_value(entry).or(Err(FORM))?;
        let value = match value.trim().strip_prefix('[') {
            Some(list) => list.strip_suffix(']').ok_or(FORM)?,
            None => &value,
        };
        Ok((key, value.trim().to_owned()))
    });
    entries.collect()
}

/// The entities that the flags name.
enum Selection {
    One(Resource),
    EachTopic,
    EachBroker,
}

#[derive(Serialize)]
struct Entity {
    entity_type: &'static str,
    /// None for the defaults of all brokers.
    entity_name: Option<String>,
    configs: Settings,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (selection, changes) = (args.selection()?, args.changes()?);
    let altered = match &selection {
        _ if args.describe => None,
        Selection::One(resource) => Some(resource),
        _ => bail!("--alter needs --entity-name, or for brokers --entity-default"),
    };
    client::block_on(async {
        let cluster = Cluster::connect(args.client.options()?).await?;
        match altered {
            Some(resource) => alter(&cluster, resource, &changes).await,
            None => describe(&cluster, &selection, &args).await,
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn selection(&self) -> Result<Selection> {
        ensure!(self.other_entities.is_empty(), ONLY_TOPICS_AND_BROKERS);
        let implied = if self.topic.is_some() { "topics" } else { "brokers" };
        let name = self.entity_name.as_ref().or(self.topic.as_ref()).or(self.broker.as_ref());
        let is_default = self.entity_default || self.broker_defaults;
        Ok(match (self.entity_type.as_deref().unwrap_or(implied), name) {
            ("topics", _) if is_default => {
                bail!("topics take their defaults from the brokers; use --entity-type brokers")
            }
            ("topics", Some(name)) => Selection::One(Resource::Topic(topic_name(name)?)),
            ("topics", None) => Selection::EachTopic,
            ("brokers", _) if is_default => Selection::One(Resource::AllBrokers),
            ("brokers", Some(id)) => {
                let id = id.parse().with_context(|| format!("{id:?} is not a broker's id"))?;
                Selection::One(Resource::Broker(BrokerId(id)))
            }
            ("brokers", None) => Selection::EachBroker,
            (other, _) => bail!("--entity-type is {other:?}, but {ONLY_TOPICS_AND_BROKERS}"),
        })
    }

    /// Each key's new value, or none if it is to be deleted.
    fn changes(&self) -> Result<BTreeMap<String, Option<String>>> {
        let from_file = self.add_config_file.as_deref().map(properties::read).transpose()?;
        let added = from_file.into_iter().chain(self.add_config.clone()).flatten();
        let mut changes: BTreeMap<_, _> = added.map(|(key, value)| (key, Some(value))).collect();
        for key in &self.delete_config {
            let earlier = changes.insert(key.trim().to_owned(), None);
            ensure!(earlier.flatten().is_none(), "{key:?} cannot be both added and deleted");
        }
        Ok(changes)
    }
}

async fn alter(
    cluster: &Cluster,
    resource: &Resource,
    changes: &BTreeMap<String, Option<String>>,
) -> Result<()> {
    // A broker takes the deletion of a misspelt key without a word.
    let present = settings(cluster, resource).await?;
    for (key, _) in changes.iter().filter(|(_, value)| value.is_none()) {
        let is_set = present.get(key).is_some_and(|setting| resource.sets(setting));
        ensure!(is_set, "Invalid config(s): cannot delete {key:?}, which is not set");
    }
    cluster.alter_settings(resource, changes).await?;
    let what = match resource {
        Resource::Topic(name) => format!("config for topic {}", name.as_str()),
        Resource::Broker(id) => format!("config for broker {id}"),
        Resource::AllBrokers => "default config for brokers in the cluster".to_owned(),
    };
    Ok(writeln!(io::stdout(), "Completed updating {what}.")?)
}

/// Retries, but not for long if a topic is missing.
async fn settings(cluster: &Cluster, resource: &Resource) -> client::Result<Settings> {
    if let Resource::Topic(name) = resource {
        cluster.topic(name, false).await?;
    }
    cluster.retry(|| cluster.settings(resource)).await
}

async fn describe(cluster: &Cluster, selection: &Selection, args: &Args) -> Result<()> {
    let mut found = Vec::new();
    match selection {
        Selection::One(resource) => {
            found.push((resource.clone(), settings(cluster, resource).await?));
        }
        Selection::EachTopic => {
            // Retried as a whole, since a topic may be deleted between the two requests.
            let topics = cluster.retry(|| async {
                let topics = cluster.metadata(None, false).await?.topics;
                let names: Vec<_> = topics.into_iter().map(|topic| topic.name).collect();
                cluster.topic_settings(&names).await
            });
            found.extend(topics.await?.into_iter().map(|(name, it)| (Resource::Topic(name), it)));
        }
        Selection::EachBroker => {
            let brokers = cluster.retry(|| cluster.metadata(Some(&[]), false)).await?.brokers;
            for resource in brokers.into_keys().map(Resource::Broker).chain([Resource::AllBrokers])
            {
                found.push((resource.clone(), settings(cluster, &resource).await?));
            }
        }
    }
    let entities = found.into_iter().map(|(resource, mut configs)| {
        configs.retain(|_, setting| args.all || resource.sets(setting));
        let (entity_type, entity_name) = match resource {
            Resource::Topic(name) => ("topic", Some(name.to_string())),
            Resource::Broker(id) => ("broker", Some(id.to_string())),
            Resource::AllBrokers => ("broker", None),
        };
        Entity { entity_type, entity_name, configs }
    });
    Ok(args.format.print(&entities.collect::<Vec<_>>(), |out, entities| {
        entities.iter().try_for_each(|entity| entity.write(out, args.all))
    })?)
}

impl Entity {
    fn write(&self, out: &mut dyn Write, all: bool) -> io::Result<()> {
        let which = if all { "All" } else { "Dynamic" };
        match &self.entity_name {
            Some(name) => writeln!(out, "{which} configs for {} {name} are:", self.entity_type)?,
            None => writeln!(out, "Default configs for brokers in the cluster are:")?,
        }
        let entry = |name: &str, value: &Option<String>| {
            format!("{name}={}", value.as_deref().unwrap_or("null"))
        };
        for (name, setting) in &self.configs {
            let synonyms = setting.synonyms.iter();
            let synonyms =
                synonyms.map(|it| format!("{}:{}", it.source.0, entry(&it.name, &it.value)));
            write!(out, "  {} sensitive={}", entry(name, &setting.value), setting.sensitive)?;
            writeln!(out, " synonyms={{{}}}", synonyms.collect::<Vec<_>>().join(", "))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comma_in_brackets_belongs_to_its_value() {
        let found = additions("a=1, b = [x,y=z] ,c=,d=[],").unwrap();
        let expected = [("a", "1"), ("b", "x,y=z"), ("c", ""), ("d", "")];
        assert_eq!(found, expected.map(|(key, value)| (key.to_owned(), value.to_owned())));
        for text in ["a", "a=x,y", "a=[x,y", "a=[x]y"] {
            assert!(additions(text).is_err(), "{text}");
        }
    }
}
