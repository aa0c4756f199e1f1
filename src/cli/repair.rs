//! `corelog repair`, for damage that no replica can make up for.

use std::io::{self, Write};
use std::process::ExitCode;

use super::serve::Settings;
use crate::node::repair;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// Only say what is damaged, and which offsets a repair would give up
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (config, _) = args.settings.load()?;
    // A closed pipe must not cut the work short.
    repair::run(config, args.dry_run, |line| _ = writeln!(io::stdout(), "{line}"))?;
    Ok(ExitCode::SUCCESS)
}
