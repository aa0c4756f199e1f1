//! The flags that several commands share.

use crate::client::{Address, Options};

/// Which cluster a command talks to.
#[derive(clap::Args)]
pub struct Servers {
    /// The brokers to contact first [default: localhost:9092]
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    bootstrap_server: Vec<Address>,
    /// The old name of --bootstrap-server, which wins if both are given
    #[arg(long, hide = true, value_delimiter = ',')]
    broker_list: Vec<Address>,
}

impl Servers {
    /// Puts the servers that were named, if any, in place of those in `options`.
    pub fn apply(&self, mut options: Options) -> Options {
        let mut given = [&self.bootstrap_server, &self.broker_list].into_iter();
        if let Some(servers) = given.find(|servers| !servers.is_empty()) {
            options.bootstrap.clone_from(servers);
        }
        options
    }
}
