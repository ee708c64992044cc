//! Polling an EFA queue that may hold unsolicited writes to a destroyed queue pair.
//!
//! libefa looks an entry's QP number up in a table of the whole context, under the CQ's lock alone.
//! If the number has gone to a queue pair of another CQ, the poll takes the entry for that one's, and
//! reads a struct that another thread may be freeing. A peer can leave such entries without any
//! `unsafe` call here, so the safe poll must guard against them.

use std::collections::HashSet;
use std::sync::Mutex;

use super::{CompletionQueue, Cq, Wc};
use crate::error::Result;
use crate::handle::lock;

/// Which entries of a queue belong to its own queue pairs. Locked during each poll.
#[derive(Default)]
pub(crate) struct Orphans(Mutex<State>);

#[derive(Default)]
struct State {
    /// The numbers of the live queue pairs that receive on the queue.
    members: HashSet<u32>,
    /// A queue pair has been destroyed since the queue was last seen empty.
    possible: bool,
}

impl Orphans {
    pub(crate) fn add_qp(&self, qp_num: u32) {
        lock(&self.0).members.insert(qp_num);
    }

    /// Keeps polls out until the result is dropped, which must be after the destroy.
    pub(crate) fn remove_qp(&self, qp_num: u32) -> impl Sized + '_ {
        let mut state = lock(&self.0);
        state.members.remove(&qp_num);
        state.possible = true;
        state
    }

    /// Polls `cq`, whose field this is, and leaves out the entries of destroyed queue pairs.
    ///
    /// # Safety
    /// As for [`Cq::poll_unlocked`].
    pub(super) unsafe fn poll<'a>(&self, cq: &Cq, into: &'a mut [Wc]) -> Result<&'a [Wc]> {
        let (mut state, context) = (lock(&self.0), cq.core.context());
        if !state.possible {
            // SAFETY: the caller's promise.
            return unsafe { cq.poll_unlocked(into) };
        }
        let (_table, mut count) = (context.lock_qp_table(), 0);
        // The bound matters only if peers keep writing to a queue pair that could not be destroyed.
        for _ in 0..into.len().saturating_add(cq.capacity() as usize) {
            let Some(room) = into.get_mut(count..=count) else { break };
            // SAFETY: the caller's promise, and no queue pair of the context is being freed.
            match unsafe { cq.poll_unlocked(room) } {
                Ok([]) => {
                    state.possible = context.quirks().skips_unused_sub_cqs;
                    break;
                }
                Ok([wc, ..]) => count += usize::from(state.members.contains(&wc.qp_num())),
                // This is libefa's answer for a number that no queue pair has.
                Err(error) if error.errno() == Some(libc::EINVAL) => {}
                Err(error) if count == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(&into[..count])
    }
}
