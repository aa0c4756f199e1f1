//! `corelog cluster`: a cluster on this machine, and the health of any.

mod child;
mod local;
mod status;
pub mod zookeeper;

use std::path::Path;
use std::process::ExitCode;
use std::{fs, io};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Run ZooKeeper and several brokers on this machine, until Ctrl-C
    Local(local::Args),
    /// Show a cluster's brokers, its controller and its unhealthy partitions
    Status(status::Args),
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.action {
        Action::Local(args) => local::run(args),
        Action::Status(args) => status::run(args),
    }
}

fn write_properties(path: &Path, settings: &[(&str, String)]) -> io::Result<()> {
    let lines = settings.iter().map(|(name, value)| format!("{name}={}\n", escaped(value)));
    let heading = "# Written anew at each start of `corelog cluster local`.\n";
    fs::write(path, heading.to_owned() + &lines.collect::<String>())
}

/// Plain ASCII, since ZooKeeper reads its file as Latin-1 and a broker as UTF-8.
fn escaped(value: &str) -> String {
    let escape = |unit| match u8::try_from(unit) {
        Ok(byte @ b' '..=b'~') if byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    value.encode_utf16().map(escape).collect()
}
