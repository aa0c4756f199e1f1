//! One state of ZooKeeper's tree. Copies share their memory.

use bytes::Bytes;
use corelog::metadata::zookeeper::{Node, Rejected, Write};
use imbl::OrdMap;

/// Half of ZooKeeper's limit on a request or reply, which corelog must stay well away from.
const MOST_BYTES: usize = 512 << 10;
/// About what a name or write costs on the wire besides its text and data.
const OVERHEAD_BYTES: usize = 50;

pub type SessionId = usize;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Znodes(OrdMap<String, Znode>);

#[derive(Clone, Debug, PartialEq)]
struct Znode {
    data: Bytes,
    version: i32,
    owner: Option<SessionId>,
}

impl Znodes {
    pub fn get(&self, path: &str, reader: Option<SessionId>) -> Option<Node> {
        let Znode { data, version, owner } = self.0.get(path)?;
        let is_ours = owner.is_some() && *owner == reader;
        Some(Node { data: data.to_vec(), version: *version, is_ours })
    }

    pub fn children(&self, path: &str) -> Vec<String> {
        let prefix = format!("{path}/");
        let below = self.0.range(prefix.clone()..).map_while(|(it, _)| it.strip_prefix(&prefix));
        let names: Vec<_> = below.filter(|name| !name.contains('/')).map(str::to_owned).collect();
        let bytes: usize = names.iter().map(|name| name.len() + OVERHEAD_BYTES).sum();
        assert!(bytes <= MOST_BYTES, "the listing of {path} has {bytes} bytes");
        names
    }

    pub fn without_session(mut self, session: SessionId) -> Self {
        for (path, _) in self.0.clone().iter().filter(|(_, node)| node.owner == Some(session)) {
            self.0.remove(path);
        }
        self
    }

    /// The state after a multi.
    pub fn after(mut self, session: SessionId, writes: &[Write]) -> Result<Self, Rejected> {
        let size = |write: &Write| match write {
            Write::Create { path, data, .. } | Write::Set { path, data, .. } => {
                path.len() + data.len()
            }
            Write::Check { path, .. } | Write::Delete { path } => path.len(),
        };
        let bytes: usize = writes.iter().map(|write| size(write) + OVERHEAD_BYTES).sum();
        assert!(bytes <= MOST_BYTES, "a multi has {bytes} bytes");
        for (index, write) in writes.iter().enumerate() {
            self.apply(session, write).ok_or(Rejected(index))?;
        }
        Ok(self)
    }

    fn apply(&mut self, session: SessionId, write: &Write) -> Option<()> {
        match write {
            Write::Check { path, version } => (self.0.get(path)?.version == *version).then_some(()),
            Write::Create { path, data, is_ephemeral } => {
                let (parent, _) = path.rsplit_once('/').expect("a path is absolute");
                let has_parent = parent.is_empty() || self.0.contains_key(parent);
                let owner = is_ephemeral.then_some(session);
                let node = Znode { data: data.clone().into(), version: 0, owner };
                (has_parent && self.0.insert(path.clone(), node).is_none()).then_some(())
            }
            Write::Set { path, data, version } => {
                let node =
                    self.0.get_mut(path).filter(|it| version.is_none_or(|v| v == it.version))?;
                (node.data, node.version) = (data.clone().into(), node.version + 1);
                Some(())
            }
            Write::Delete { path } => {
                assert!(self.children(path).is_empty(), "{path} has children");
                self.0.remove(path).map(drop)
            }
        }
    }
}
