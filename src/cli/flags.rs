//! The flags that several commands share.

use std::convert::Infallible;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use kafka_protocol::messages::{GroupId, TopicName};
use regex::Regex;
use serde::Serialize;

use super::discovery;
use super::properties::{NO_JAVA, Properties};
use crate::client::{Address, Options};
use crate::config::parse_ensemble;

/// Which cluster a command talks to.
#[derive(clap::Args)]
pub struct Servers {
    /// The brokers to contact first [default: localhost:9092]
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    bootstrap_server: Vec<Address>,
    /// The old name of --bootstrap-server, which wins if both are given
    #[arg(long, hide = true, value_delimiter = ',')]
    broker_list: Vec<Address>,
    /// Find the brokers of a corelog cluster through its zookeeper.connect
    #[arg(long, value_name = "HOST:PORT,.../CHROOT", value_parser = ensemble)]
    #[arg(conflicts_with_all = ["bootstrap_server", "broker_list"])]
    zookeeper: Option<String>,
}

impl Servers {
    /// Puts the servers that were named, if any, in place of those in `options`.
    pub fn apply(&self, mut options: Options) -> anyhow::Result<Options> {
        let mut given = [&self.bootstrap_server, &self.broker_list].into_iter();
        if let Some(servers) = given.find(|servers| !servers.is_empty()) {
            options.bootstrap.clone_from(servers);
        } else if let Some(ensemble) = &self.zookeeper {
            options.bootstrap = discovery::brokers(ensemble, options.bootstrap_timeout)?;
        }
        Ok(options)
    }
}

/// The cluster, and the properties of the client that talks to it.
#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct ClientFlags {
    #[command(flatten)]
    servers: Servers,
    /// A file of client properties
    #[arg(long, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// A client property, which wins over the file
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    command_property: Vec<(String, String)>,
}

impl ClientFlags {
    pub fn properties(&self) -> anyhow::Result<Properties> {
        Properties::load(self.command_config.as_deref(), &self.command_property)
    }

    /// Takes the properties that concern the connection, and leaves the rest for the command.
    pub fn take_options(&self, given: &mut Properties) -> anyhow::Result<Options> {
        given.allow_only("security.protocol", &["PLAINTEXT"], "TLS and SASL are not supported")?;
        given.allow_only("config.providers", &[], NO_JAVA)?;
        given.allow_only("interceptor.classes", &[], NO_JAVA)?;

        let mut options = Options::default();
        let addresses = |list: &str| list.split(',').map(str::parse::<Address>).collect();
        if let Some(servers) = given.take_with("bootstrap.servers", addresses)? {
            options.bootstrap = servers;
        }
        if let Some(timeout) = given.take_millis("default.api.timeout.ms")? {
            (options.bootstrap_timeout, options.retry_timeout) = (timeout, timeout);
        }
        options.client_id = given.take_text("client.id").unwrap_or(options.client_id);
        for (name, time) in [
            ("socket.connection.setup.timeout.ms", &mut options.connect_timeout),
            ("request.timeout.ms", &mut options.request_timeout),
            ("retry.backoff.ms", &mut options.retry_backoff),
        ] {
            *time = given.take_millis(name)?.unwrap_or(*time);
        }
        self.servers.apply(options)
    }

    /// The options of a command that has no properties of its own.
    pub fn options(&self) -> anyhow::Result<Options> {
        let mut given = self.properties()?;
        let options = self.take_options(&mut given)?;
        given.finish();
        Ok(options)
    }
}

/// The form of a listing.
#[derive(clap::Args)]
pub struct Format {
    /// Print JSON in place of Kafka's text
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints `listing` as JSON, or else as `text` writes it.
    pub fn print<T: Serialize>(
        &self,
        listing: &T,
        text: impl FnOnce(&mut dyn Write, &T) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        if self.json {
            serde_json::to_writer_pretty(&mut out, listing)?;
            writeln!(out)?;
        } else {
            text(&mut out, listing)?;
        }
        out.flush()
    }
}

fn ensemble(text: &str) -> Result<String, &'static str> {
    parse_ensemble(text).ok_or("expected a list like host1:2181,host2:2181/root")
}

pub fn key_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

pub fn topic_name(text: &str) -> Result<TopicName, Infallible> {
    Ok(TopicName(text.to_owned().into()))
}

pub fn group_id(text: &str) -> Result<GroupId, Infallible> {
    Ok(GroupId(text.to_owned().into()))
}

/// A regular expression that a topic's whole name must match.
pub fn whole_name(pattern: &str) -> Result<Regex, regex::Error> {
    // Checked alone first, so that a stray parenthesis cannot escape the anchors.
    Regex::new(pattern)?;
    Regex::new(&format!("^(?:{pattern})$"))
}

/// As [`whole_name`], but a comma means "or", and spaces and outer quotes mean nothing.
pub fn topic_filter(pattern: &str) -> Result<Regex, regex::Error> {
    whole_name(pattern.replace(',', "|").replace(' ', "").trim_matches(['"', '\'']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_matches_whole_names_and_takes_a_list() {
        let filter = topic_filter("'orders, pay.*'").unwrap();
        assert!(filter.is_match("orders") && filter.is_match("payments"));
        assert!(!filter.is_match("orders-old") && !filter.is_match("repay"));
        assert!(topic_filter("a)|(b").is_err());
    }
}
