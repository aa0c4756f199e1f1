//! Bounded mailboxes, the only way in which one core reaches another's state.

use std::rc::Rc;

use tokio::sync::mpsc;

use super::Runtime;

const CAPACITY: usize = 1024;

type Message<T> = Box<dyn FnOnce(&Rc<T>) + Send>;

/// Sends work to the core that owns a `T`. One sender's messages run in order.
pub struct Mailbox<T>(mpsc::Sender<Message<T>>);

pub struct Inbox<T>(mpsc::Receiver<Message<T>>);

pub fn mailbox<T>() -> (Mailbox<T>, Inbox<T>) {
    let (sender, receiver) = mpsc::channel(CAPACITY);
    (Mailbox(sender), Inbox(receiver))
}

impl<T> Mailbox<T> {
    /// Waits for room. A message to a core that has stopped is dropped.
    pub async fn send(&self, message: impl FnOnce(&Rc<T>) + Send + 'static) {
        let _ = self.0.send(Box::new(message)).await;
    }
}

impl<T> Inbox<T> {
    /// Runs messages as they come. A message cannot wait, so mailboxes always drain, and cores
    /// never wait on each other in a circle.
    pub async fn deliver_to(mut self, owner: Rc<T>, runtime: impl Runtime) {
        let mut messages = Vec::new();
        while self.0.recv_many(&mut messages, CAPACITY).await > 0 {
            messages.drain(..).for_each(|message| message(&owner));
            runtime.yield_if_due().await;
        }
    }
}
