//! `corelog cluster`: a cluster on this machine, and the health of any.

mod child;
pub mod zookeeper;

use std::fs::File;
use std::io;
use std::path::Path;

use java_properties::PropertiesWriter;

fn write_properties(path: &Path, settings: &[(&str, String)]) -> io::Result<()> {
    let mut file = PropertiesWriter::new(File::create(path)?);
    let written = settings.iter().try_for_each(|(name, value)| file.write(name, value));
    written.and_then(|()| file.finish()).map_err(io::Error::other)
}
