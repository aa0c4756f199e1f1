//! What a bad disk or an operator does to files behind the broker's back.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::contents::Contents;
use super::{Disk, World};

pub const READ_ERROR: &str = "Input/output error";

#[derive(Default)]
pub struct Wear {
    /// So many of the next reads fail.
    pub failing_reads: Cell<usize>,
    /// Reads of this file fail if they take in this position.
    pub bad_block: RefCell<Option<(PathBuf, usize)>>,
    /// The latest direct write that has been flushed.
    pub(super) last_write: RefCell<Option<(PathBuf, Range<usize>)>>,
}

impl Wear {
    pub(super) fn check_read(&self, path: &Path, range: Range<usize>) -> io::Result<()> {
        let failing = self.failing_reads.replace(self.failing_reads.get().saturating_sub(1));
        let is_bad = |(file, position): &(PathBuf, usize)| file == path && range.contains(position);
        match failing > 0 || self.bad_block.borrow().as_ref().is_some_and(is_bad) {
            true => Err(io::Error::other(format!("{}: {READ_ERROR}", path.display()))),
            false => Ok(()),
        }
    }
}

/// All of a disk at one moment. A directory has no contents.
pub struct Backup(Vec<(PathBuf, Option<Contents>)>);

impl Disk {
    pub fn back_up(&self) -> Backup {
        let copy = |path: PathBuf| {
            let contents = self.open(&path, false).ok().map(|it| it.contents.borrow().copy());
            (path, contents)
        };
        Backup(self.walk("/").into_iter().map(copy).collect())
    }

    /// Fills an empty disk.
    pub fn restore(&self, backup: &Backup) {
        for (path, contents) in &backup.0 {
            let Some(contents) = contents else {
                self.make_directories(path);
                continue;
            };
            self.put(path, &[]);
            self.open(path, false).unwrap().contents.replace(contents.copy());
        }
    }

    /// Flips a bit of a file, and returns which file. Each extension is as likely as another.
    pub fn flip_any_bit(&self, world: &World) -> Option<PathBuf> {
        let mut files = self.walk("/");
        files.retain(|path| self.open(path, false).is_ok());
        let mut extensions = Vec::from_iter(files.iter().map(|it| it.extension()));
        extensions.sort_unstable();
        extensions.dedup();
        let extension = (!files.is_empty()).then(|| world.pick(&extensions))?;
        let path =
            world.pick(&Vec::from_iter(files.iter().filter(|it| it.extension() == extension)));
        self.flip_bit(world, path, 0..usize::MAX)
    }

    pub fn flip_bit_of_last_write(&self, world: &World) -> Option<PathBuf> {
        let (path, range) = self.wear.last_write.take()?;
        self.flip_bit(world, &path, range)
    }

    /// Spares the zeros at the end of `range`, which would take nearly every hit.
    pub fn flip_bit(&self, world: &World, path: &Path, range: Range<usize>) -> Option<PathBuf> {
        let file = self.open(path, false).ok()?;
        let mut contents = file.contents.borrow_mut();
        let last = contents.read(range.clone()).iter().rposition(|&byte| byte != 0)?;
        let (position, bit) = (range.start + world.between(0..=last), world.between(0..=7));
        world.note(format_args!("bit {bit} at {position} of {} flips", path.display()));
        contents.flip(position, 1 << bit);
        Some(path.to_owned())
    }
}
