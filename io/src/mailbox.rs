//! Bounded queues between threads, which wake a task instead of blocking its thread.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use crossbeam::queue::ArrayQueue;
use tokio::sync::{Notify, Semaphore};

/// Makes a mailbox that holds `capacity` messages.
pub fn bounded<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    let shared = Arc::new(Shared {
        queue: ArrayQueue::new(capacity),
        vacancies: Semaphore::new(capacity),
        arrival: Notify::new(),
    });
    (Sender(Arc::clone(&shared)), Receiver(shared))
}

struct Shared<T> {
    queue: ArrayQueue<T>,
    vacancies: Semaphore,
    arrival: Notify,
}

impl<T> Shared<T> {
    /// Drops the messages that nobody will read, so that whoever waits for a reply learns of it.
    fn discard_if_closed(&self) -> Result<(), Closed> {
        // Of a sender's push and the receiver's close, one must see the other.
        fence(Ordering::SeqCst);
        if !self.vacancies.is_closed() {
            return Ok(());
        }
        while self.queue.pop().is_some() {}
        Err(Closed)
    }
}

/// The receiver is gone.
#[derive(Debug, PartialEq, Eq)]
pub struct Closed;

/// The sending side. Any thread may hold one.
pub struct Sender<T>(Arc<Shared<T>>);

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Sender<T> {
    /// Waits for a free place and leaves `message` there. Cancel safe.
    pub async fn send(&self, message: T) -> Result<(), Closed> {
        self.0.vacancies.acquire().await.map_err(|_| Closed)?.forget();
        assert!(self.0.queue.push(message).is_ok(), "a permit stands for a free place");
        self.0.arrival.notify_one();
        self.0.discard_if_closed()
    }

    /// Sends a message that carries the way back, and waits for the reply.
    pub async fn ask<R>(&self, message: impl FnOnce(Reply<R>) -> T) -> Result<R, Closed> {
        let (reply, answer) = tokio::sync::oneshot::channel();
        self.send(message(Reply(reply))).await?;
        answer.await.map_err(|_| Closed)
    }
}

/// The way back to whoever called [`Sender::ask`].
pub struct Reply<R>(tokio::sync::oneshot::Sender<R>);

impl<R> Reply<R> {
    /// Replies. It does not matter whether the asker still waits.
    pub fn send(self, reply: R) {
        let _ = self.0.send(reply);
    }

    /// Waits until the asker has given up.
    pub async fn abandoned(&mut self) {
        self.0.closed().await;
    }
}

/// The receiving side.
pub struct Receiver<T>(Arc<Shared<T>>);

impl<T> Receiver<T> {
    /// Waits for the next message. Cancel safe.
    pub async fn receive(&mut self) -> T {
        loop {
            if let Some(message) = self.try_receive() {
                return message;
            }
            self.0.arrival.notified().await;
        }
    }

    /// The next message, if there is one already.
    pub fn try_receive(&mut self) -> Option<T> {
        self.0.queue.pop().inspect(|_| self.0.vacancies.add_permits(1))
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        self.0.vacancies.close();
        let _ = self.0.discard_if_closed();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Backend, spawn_shard};

    #[tokio::test]
    async fn a_small_mailbox_delivers_everything_in_order() {
        let (sender, mut receiver) = bounded(2);
        let shard = spawn_shard("sender".into(), None, Backend::Epoll, async move || {
            for number in 0..10_000 {
                sender.send(number).await.unwrap();
            }
        });
        for number in 0..10_000 {
            assert_eq!(receiver.receive().await, number);
        }
        shard.unwrap().join().unwrap();
    }

    #[tokio::test]
    async fn a_question_that_nobody_will_read_fails() {
        let (sender, receiver) = bounded::<Reply<()>>(2);
        let (answer, ()) =
            tokio::join!(biased; sender.ask(|reply| reply), async { drop(receiver) });
        assert_eq!(answer, Err(Closed));
        assert_eq!(sender.ask(|reply| reply).await, Err(Closed));
    }
}
