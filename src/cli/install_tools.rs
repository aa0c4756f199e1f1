//! `corelog install-tools`: links that let this binary answer to the names of Kafka's scripts.

use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, ensure};

use super::SCRIPTS;

#[derive(clap::Args)]
pub struct Args {
    /// Where to put the links; created if it is missing
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Replace files of the same names, such as Kafka's own scripts
    #[arg(long)]
    force: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let binary = env::current_exe().context("cannot find the path of this binary")?;
    let links = SCRIPTS.iter().map(|(script, _)| args.directory.join(format!("{script}.sh")));

    // Checked first, so that a refusal leaves the directory as it was.
    for link in links.clone() {
        ensure!(
            args.force || !is_present(&link) || links_to_corelog(&link, &binary),
            "{link:?} exists and is not a link to corelog; pass --force to replace it"
        );
    }
    fs::create_dir_all(&args.directory)
        .with_context(|| format!("cannot create the directory {:?}", args.directory))?;
    for link in links {
        if is_present(&link) {
            fs::remove_file(&link).with_context(|| format!("cannot replace {link:?}"))?;
        }
        symlink(&binary, &link).with_context(|| format!("cannot create the link {link:?}"))?;
        writeln!(io::stdout(), "{}", link.display())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Unlike `Path::exists`, this counts a dangling link.
fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Compares names only, so that links to a binary that has since moved are renewed.
fn links_to_corelog(link: &Path, binary: &Path) -> bool {
    fs::read_link(link).is_ok_and(|target| target.file_name() == binary.file_name())
}
