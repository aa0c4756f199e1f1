//! What a cluster's broker does with a log that it cannot vouch for.
//!
//! A log that may have lost records is *in doubt*, durably, until the controller has taken its claim
//! away. One that is damaged beyond mending then begins anew, and its files wait in `set-aside/` until
//! it has been refilled. Without a claim, no crash on the way leaves a log that is trusted.

use std::io;
use std::rc::Rc;

use super::cut::offline;
use super::directory;
use super::log::{FileEnd, Log, Status};
use super::pace::Tempo;
use super::store::Store;
use super::summary::Summary;
use crate::ids::Offset;
use crate::runtime::Runtime;

impl Log {
    pub fn is_in_doubt(&self) -> bool {
        self.state.borrow().summary.damaged_below.is_some()
    }
}

impl<R: Runtime> Store<R> {
    /// Durably puts `logs` in doubt.
    pub async fn doubt(&self, logs: &[Rc<Log>]) -> io::Result<()> {
        for log in logs {
            let summary = &mut log.state.borrow_mut().summary;
            summary.damaged_below.get_or_insert(summary.end);
        }
        self.checkpoint(Tempo::Full).await
    }

    /// Durably ends the doubt about a log that is not damaged.
    pub async fn dispel_doubt(&self, log: &Log) -> io::Result<()> {
        if !self.may_reshape(log) {
            return Err(offline(log));
        }
        log.state.borrow_mut().summary.damaged_below = None;
        self.record(log).await
    }

    /// Sets the files of a log without a claim aside, and leaves it empty and online.
    pub async fn renew(self: &Rc<Self>, log: &Rc<Log>) -> io::Result<()> {
        let is_able = || !self.failed.get() && !self.closing.get() && !log.is_deleted();
        if !is_able() || log.state.borrow().aligning {
            return Err(offline(log));
        }
        log.set_status(Status::Damaged);
        {
            let mut files = log.files.lock().await;
            if !is_able() {
                return Err(offline(log));
            }
            if files.directory_exists {
                self.shelved.borrow_mut().insert(log.id);
                let shelve = async || {
                    directory::shelve(&self.runtime, &self.root, log.id, &log.directory).await
                };
                self.when_room(shelve).await.inspect_err(|error| self.fail(error))?;
            }
            *files = FileEnd::default();
            self.forget(log);
            self.loads.borrow_mut().retain(|&(id, _), _| id != log.id);
            let state = &mut *log.state.borrow_mut();
            let generation = state.summary.generation.wrapping_add(1);
            state.restore(Summary { generation, ..Summary::new(log.id, Offset(0)) });
            (state.durable_start, state.follower) = (Offset(0), None);
            state.damage.clear();
            state.shape += 1;
            state.shape_on_disk = state.shape;
        }
        // The journal's entries of the new generation count only after this.
        self.checkpoint(Tempo::Full).await.inspect_err(|error| self.fail(error))?;
        if !is_able() {
            return Err(offline(log));
        }
        log.set_status(Status::Online);
        self.schedule_commit(log);
        Ok(())
    }

    /// Removes what [`Self::renew`] has set aside of a log that is whole again, or deleted.
    pub fn drop_shelved(self: &Rc<Self>, log: &Rc<Log>) {
        if self.shelved.borrow_mut().remove(&log.id) {
            let (store, log) = (self.clone(), log.clone());
            self.runtime.spawn_background(async move {
                // The files may still be on their way there.
                drop(log.files.lock().await);
                let path = directory::shelf_of(&store.root, log.id);
                if let Err(error) = store.runtime.remove(&path).await {
                    tracing::warn!("{error}; the next start tries again");
                }
            });
        }
    }
}
