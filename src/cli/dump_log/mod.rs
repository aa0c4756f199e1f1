//! `corelog dump-log`: prints a partition's files, as kafka-dump-log.sh does.

mod groups;
mod indexes;
mod log;
mod output;
mod segment;

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};

use super::exit_code;
use crate::ids::Offset;
use log::Decoder;
use output::Output;

#[derive(clap::Args)]
#[command(
    after_help = "The exit code is 1 if a file is damaged or an index does not match its log."
)]
pub struct Args {
    /// The .log, .index, .timeindex and .txnindex files to print
    #[arg(long, required = true, value_name = "FILE,...", value_delimiter = ',', num_args = 1..)]
    files: Vec<PathBuf>,
    /// Print each record, not only each batch
    #[arg(long)]
    deep_iteration: bool,
    /// Print each record with its key and value
    #[arg(long)]
    print_data_log: bool,
    /// Leave out each record's offset, timestamp, sizes and header keys
    #[arg(long)]
    skip_record_metadata: bool,
    /// Print keys with StringDecoder, IntegerDecoder or LongDecoder; implies --print-data-log
    #[arg(long, value_name = "CLASS")]
    key_decoder_class: Option<Decoder>,
    /// The same for values
    #[arg(long, value_name = "CLASS")]
    value_decoder_class: Option<Decoder>,
    /// Print the records of __consumer_offsets as commits and groups; implies --print-data-log
    #[arg(long, conflicts_with_all = ["key_decoder_class", "value_decoder_class"])]
    offsets_decoder: bool,
    /// Print only the batches that end within this many bytes of a log
    #[arg(long, value_name = "BYTES")]
    max_bytes: Option<u64>,
    /// Only check an index as a broker does before it trusts one
    #[arg(long)]
    index_sanity_check: bool,
    /// Only check an index against its log
    #[arg(long)]
    verify_index_only: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    // Kafka's tool reads this much to check an index entry. A batch's header is enough.
    #[arg(long = "max-message-size", hide = true)]
    _max_message_size: Option<u64>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut output = Output::new(io::stdout().lock(), args.json);
    for path in &args.files {
        output.begin(path)?;
        dump(path, &args, &mut output).with_context(|| path.display().to_string())?;
    }
    Ok(exit_code(output.finish()?))
}

fn dump(path: &Path, args: &Args, output: &mut Output) -> anyhow::Result<()> {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("log") => log::dump(path, args, output),
        Some("index") => indexes::dump_offsets(path, args, output),
        Some("timeindex") => indexes::dump_times(path, args, output),
        Some("txnindex") => indexes::dump_transactions(path, output),
        _ => Ok(output.warn(format_args!("Ignoring unknown file {}", path.display()))?),
    }
}

/// The offset that a segment's files are named after.
fn base_offset(path: &Path) -> anyhow::Result<Offset> {
    // Room is left for any offset that an index entry may add.
    const LARGEST: i64 = i64::MAX - u32::MAX as i64;

    match path.file_prefix().and_then(|name| name.to_str()?.parse().ok()) {
        Some(offset @ 0..=LARGEST) => Ok(Offset(offset)),
        _ => bail!("the name must be the segment's base offset, such as 00000000000000000000"),
    }
}
