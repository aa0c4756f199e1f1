//! A file system with no guarantee but those that the runtime's traits state.
//!
//! Every call here takes effect at once. `files` adds the waits, between which a crash can come.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use corelog::runtime::{BLOCK_BYTES, DirectoryEntry};
use tokio::sync::Notify;

use super::World;
use super::contents::Contents;
use super::harm::Wear;

#[derive(Default)]
pub struct Disk {
    root: Rc<Directory>,
    /// In the order in which they were made.
    unflushed: RefCell<Vec<NameChange>>,
    /// Has the disk report flushes that it has not done.
    pub ignores_flushes: Cell<bool>,
    pub wear: Wear,
    /// Added to each wait for the disk.
    pub delay: Cell<Duration>,
    /// Files grow no further than this, in whole blocks. A write that does not fit is cut short.
    pub capacity_bytes: Cell<Option<u64>>,
    /// The capacity is a quota, which no measurement of the disk shows.
    pub has_quota: Cell<bool>,
    /// The part of the capacity that other programs have taken.
    pub foreign_bytes: Cell<u64>,
    /// Has a write need free space even where it overwrites.
    pub copies_on_write: Cell<bool>,

    fault: RefCell<Option<Fault>>,
    /// How many of each [`Step`] processes have taken.
    steps: RefCell<[usize; Step::ALL.len()]>,
    stepped: Notify,
}

/// The kinds of change to a disk. A crash right after a rare one needs aiming.
#[derive(Clone, Copy)]
pub enum Step {
    Create,
    Write,
    Allocate,
    Resize,
    Rename,
    Remove,
    Flush,
}

impl Step {
    pub const ALL: [Self; 7] = {
        use Step::*;
        [Create, Write, Allocate, Resize, Rename, Remove, Flush]
    };
}

struct Fault {
    path_part: String,
    times: usize,
}

#[derive(Clone)]
enum Node {
    File(Rc<File>),
    Directory(Rc<Directory>),
}

#[derive(Default)]
pub(super) struct File {
    pub contents: RefCell<Contents>,
    /// Each direct write in flight holds its range alive.
    pub writes: RefCell<Vec<std::rc::Weak<std::ops::Range<usize>>>>,
}

#[derive(Default)]
struct Directory {
    visible: RefCell<BTreeMap<String, Node>>,
    durable: RefCell<BTreeMap<String, Node>>,
}

/// A name in a directory.
struct Slot(Rc<Directory>, String);

/// What some names come to mean. It reaches the disk as a whole, and not before an earlier change
/// to one of those names.
struct NameChange(Vec<(Slot, Option<Node>)>);

impl Slot {
    fn node(&self) -> Option<Node> {
        self.0.visible.borrow().get(&self.1).cloned()
    }
}

impl NameChange {
    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.0.iter().map(|(slot, _)| slot)
    }

    fn shares_a_name_with(&self, other: &Self) -> bool {
        self.slots().any(|a| other.slots().any(|b| Rc::ptr_eq(&a.0, &b.0) && a.1 == b.1))
    }

    fn apply(&self, view: impl Fn(&Directory) -> &RefCell<BTreeMap<String, Node>>) {
        for (Slot(directory, name), node) in &self.0 {
            let mut names = view(directory).borrow_mut();
            match node {
                Some(node) => names.insert(name.clone(), node.clone()),
                None => names.remove(name),
            };
        }
    }
}

/// What a process can do.
impl Disk {
    pub(super) fn open(&self, path: &Path, create: bool) -> io::Result<Rc<File>> {
        let slot = self.slot(path)?;
        match slot.node() {
            Some(Node::File(file)) => Ok(file),
            Some(Node::Directory(_)) => Err(failure(path, ErrorKind::IsADirectory)),
            None if create => {
                self.check_room(path, 1)?;
                let file = Rc::<File>::default();
                self.change(vec![(slot, Some(Node::File(file.clone())))]);
                Ok(file)
            }
            None => Err(failure(path, ErrorKind::NotFound)),
        }
    }

    pub(super) fn create_directory(&self, path: &Path) -> io::Result<()> {
        let slot = self.slot(path)?;
        if slot.node().is_none() {
            self.check_room(path, 1)?;
            self.change(vec![(slot, Some(Node::Directory(Rc::default())))]);
        }
        Ok(())
    }

    pub(super) fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (source, target) = (self.slot(from)?, self.slot(to)?);
        let node = source.node().ok_or_else(|| failure(from, ErrorKind::NotFound))?;
        self.check_replaceable(to)?;
        self.change(vec![(source, None), (target, Some(node))]);
        Ok(())
    }

    /// Removes a file or an empty directory, if it is there.
    pub(super) fn unlink(&self, path: &Path) -> io::Result<()> {
        self.check_replaceable(path)?;
        if let Some(slot) = self.slot(path).ok().filter(|slot| slot.node().is_some()) {
            self.change(vec![(slot, None)]);
        }
        Ok(())
    }

    pub(super) fn list(&self, path: &Path) -> io::Result<Vec<DirectoryEntry>> {
        let describe = |(name, node): (&String, &Node)| {
            let (is_directory, size) = match node {
                Node::File(file) => (false, file.contents.borrow().size() as u64),
                Node::Directory(_) => (true, 0),
            };
            DirectoryEntry { name: name.clone(), is_directory, size }
        };
        Ok(self.directory(path)?.visible.borrow().iter().map(describe).collect())
    }

    pub(super) fn flush_directory(&self, path: &Path) -> io::Result<()> {
        let directory = self.directory(path)?;
        if self.ignores_flushes.get() {
            return Ok(());
        }
        let mut landing = Vec::<NameChange>::new();
        for change in self.unflushed.take().into_iter().rev() {
            let needed = change.slots().any(|slot| Rc::ptr_eq(&slot.0, &directory))
                || landing.iter().any(|later| later.shares_a_name_with(&change));
            if needed { landing.push(change) } else { self.unflushed.borrow_mut().push(change) }
        }
        self.unflushed.borrow_mut().reverse();
        landing.iter().rev().for_each(|change| change.apply(|directory| &directory.durable));
        Ok(())
    }

    pub(super) fn count(&self, step: Step) {
        self.steps.borrow_mut()[step as usize] += 1;
        self.stepped.notify_waiters();
    }

    /// Fails if a fault has been injected for `path`.
    pub(super) fn check_fault(&self, path: &Path) -> io::Result<()> {
        match &mut *self.fault.borrow_mut() {
            Some(Fault { path_part, times: times @ 1.. })
                if path.to_string_lossy().contains(&**path_part) =>
            {
                *times -= 1;
                Err(io::Error::other(format!("{}: input/output error", path.display())))
            }
            _ => Ok(()),
        }
    }

    /// Writes as many blocks as there is room for, and fails unless that is all.
    pub(super) fn write(
        &self,
        path: &Path,
        file: &File,
        position: usize,
        bytes: &[u8],
    ) -> io::Result<()> {
        let held = file.contents.borrow().size().next_multiple_of(BLOCK_BYTES);
        let held = if self.copies_on_write.get() { position } else { held };
        let fitting = held.saturating_add(self.room()).saturating_sub(position).min(bytes.len());
        if fitting > 0 || bytes.is_empty() {
            file.contents.borrow_mut().write(position, &bytes[..fitting]);
        }
        if fitting < bytes.len() { Err(self.lack_of_room(path)) } else { Ok(()) }
    }

    pub(super) fn check_room(&self, path: &Path, bytes: usize) -> io::Result<()> {
        if bytes > self.room() { Err(self.lack_of_room(path)) } else { Ok(()) }
    }

    fn lack_of_room(&self, path: &Path) -> io::Error {
        let has_quota = self.has_quota.get();
        failure(path, if has_quota { ErrorKind::QuotaExceeded } else { ErrorKind::StorageFull })
    }

    fn room(&self) -> usize {
        let Some(capacity) = self.capacity_bytes.get() else { return usize::MAX };
        capacity.saturating_sub(self.used_bytes()) as usize / BLOCK_BYTES * BLOCK_BYTES
    }

    fn change(&self, edits: Vec<(Slot, Option<Node>)>) {
        let change = NameChange(edits);
        change.apply(|directory| &directory.visible);
        self.unflushed.borrow_mut().push(change);
    }

    fn check_replaceable(&self, path: &Path) -> io::Result<()> {
        match self.list(path) {
            Ok(entries) if !entries.is_empty() => Err(failure(path, ErrorKind::DirectoryNotEmpty)),
            _ => Ok(()),
        }
    }

    fn slot(&self, path: &Path) -> io::Result<Slot> {
        let name = path.file_name().unwrap().to_str().unwrap();
        Ok(Slot(self.directory(path.parent().unwrap())?, name.to_owned()))
    }

    fn directory(&self, path: &Path) -> io::Result<Rc<Directory>> {
        if path.parent().is_none() {
            return Ok(self.root.clone());
        }
        match self.slot(path)?.node() {
            Some(Node::Directory(directory)) => Ok(directory),
            _ => Err(failure(path, ErrorKind::NotFound)),
        }
    }
}

impl Disk {
    /// Flushes what files hold. A real disk's names follow too, which nothing may rely on.
    pub(super) fn flush_contents(&self) {
        self.root.for_each_file(&|file| file.contents.borrow_mut().flush());
    }
}

/// What a test can do. Its changes to files are durable.
impl Disk {
    pub fn cut_power(&self, world: &World) {
        let landing_percent = world.pick(&[0, 50, 90]);
        let mut lost = Vec::<NameChange>::new();
        for change in self.unflushed.take() {
            let may_land = !lost.iter().any(|earlier| earlier.shares_a_name_with(&change));
            if may_land && world.between(1..=100) <= landing_percent {
                change.apply(|directory| &directory.durable);
            } else {
                lost.push(change);
            }
        }
        self.root.cut_power(world);
    }

    /// Fails the next `times` changes to paths that have `path_part`. Each may still take effect.
    pub fn fail_writes(&self, path_part: &str, times: usize) {
        self.fault.replace(Some(Fault { path_part: path_part.to_owned(), times }));
    }

    /// What all files take, and other programs.
    pub fn used_bytes(&self) -> u64 {
        self.root.used_bytes() + self.foreign_bytes.get()
    }

    /// Has other programs take all of the capacity but `bytes`.
    pub fn leave_free(&self, bytes: u64) {
        let capacity = self.capacity_bytes.get().expect("the disk has a capacity");
        self.foreign_bytes.set(capacity.saturating_sub(self.root.used_bytes() + bytes));
    }

    pub fn repair(&self) {
        self.fault.take();
    }

    /// Waits until processes have taken `count` more steps of these kinds.
    pub async fn steps(&self, kinds: &[Step], count: usize) {
        let taken = || kinds.iter().map(|&kind| self.steps.borrow()[kind as usize]).sum::<usize>();
        let before = taken();
        while taken() - before < count {
            self.stepped.notified().await;
        }
    }

    /// Everything below `path`, with each directory after what it holds.
    pub fn walk(&self, path: impl AsRef<Path>) -> Vec<PathBuf> {
        let entries = self.list(path.as_ref()).unwrap_or_default().into_iter();
        let children = entries.map(|entry| path.as_ref().join(entry.name));
        children.flat_map(|child| self.walk(&child).into_iter().chain([child])).collect()
    }

    /// The files below `path` with this extension, in the order of their names.
    pub fn find(&self, path: impl AsRef<Path>, extension: &str) -> Vec<PathBuf> {
        let all = self.walk(path).into_iter();
        all.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Vec<u8> {
        self.open(path.as_ref(), false).unwrap().contents.borrow().read(0..usize::MAX)
    }

    pub fn make_directories(&self, path: impl AsRef<Path>) {
        if let Some(parent) = path.as_ref().parent() {
            self.make_directories(parent);
            // A test's own directories need no room.
            let capacity = self.capacity_bytes.take();
            self.create_directory(path.as_ref()).unwrap();
            self.capacity_bytes.set(capacity);
            self.flush_directory(parent).unwrap();
        }
    }

    pub fn put(&self, path: impl AsRef<Path>, bytes: &[u8]) {
        let parent = path.as_ref().parent().unwrap();
        self.make_directories(parent);
        let file = self.open(path.as_ref(), true).unwrap();
        let mut contents = file.contents.borrow_mut();
        contents.resize(bytes.len());
        contents.write(0, bytes);
        contents.flush();
        self.flush_directory(parent).unwrap();
    }

    pub fn edit(&self, path: impl AsRef<Path>, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = self.read(&path);
        edit(&mut bytes);
        self.put(path, &bytes);
    }

    pub fn flip_byte(&self, path: impl AsRef<Path>, position: usize) {
        self.edit(path, |bytes| bytes[position] ^= 0xff);
    }

    pub fn delete(&self, path: impl AsRef<Path>) {
        self.walk(&path).iter().for_each(|inner| self.unlink(inner).unwrap());
        self.unlink(path.as_ref()).unwrap();
        self.flush_directory(path.as_ref().parent().unwrap()).unwrap();
    }
}

impl Directory {
    fn used_bytes(&self) -> u64 {
        let bytes = |node: &Node| match node {
            Node::File(file) => file.contents.borrow().size().next_multiple_of(BLOCK_BYTES) as u64,
            Node::Directory(directory) => directory.used_bytes(),
        };
        self.visible.borrow().values().map(bytes).sum()
    }

    fn for_each_file(&self, act: &impl Fn(&File)) {
        for node in self.visible.borrow().values() {
            match node {
                Node::File(file) => act(file),
                Node::Directory(directory) => directory.for_each_file(act),
            }
        }
    }

    fn cut_power(&self, world: &World) {
        self.visible.replace(self.durable.borrow().clone());
        for node in self.visible.borrow().values() {
            match node {
                Node::File(file) => file.contents.borrow_mut().cut_power(world),
                Node::Directory(directory) => directory.cut_power(world),
            }
        }
    }
}

fn failure(path: &Path, kind: ErrorKind) -> io::Error {
    io::Error::new(kind, format!("{}: {kind}", path.display()))
}
