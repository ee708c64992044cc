//! Cutting small blocks out of a large one.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use verbs_core::Block;
use verbs_core::provider::{lock, origin_of};

use crate::free_list::FreeList;

/// A block that is being shared out. It lives as long as any of its parts.
pub(crate) struct Packer {
    whole: Block,
    state: Mutex<State>,
}

struct State {
    free: FreeList,
    used: usize,
}

/// Gives a part back when it is dropped.
struct Lease {
    packer: Arc<Packer>,
    start: usize,
    len: usize,
}

impl Packer {
    pub(crate) fn new(whole: Block) -> Arc<Self> {
        let mut free = FreeList::default();
        free.give(whole.as_ptr().addr(), whole.len());
        Arc::new(Self { whole, state: Mutex::new(State { free, used: 0 }) })
    }

    /// Sets `room` aside, if there is a place for it, and gives its first `len` bytes. A forked child
    /// lacks the memory, and so finds no place.
    pub(crate) fn cut(self: &Arc<Self>, room: Layout, len: usize) -> Option<Block> {
        if origin_of(&self.whole).is_inherited() {
            return None;
        }
        let mut state = lock(&self.state);
        let start = state.free.take(room)?;
        state.used += room.size();
        drop(state);
        let lease = Lease { packer: Arc::clone(self), start, len: room.size() };
        let pointer = NonNull::new(self.whole.as_ptr().with_addr(start))?;
        // SAFETY: the part lies in `whole`, which the lease keeps alive and nothing else uses. The
        // free list gives it to nobody else until the lease is dropped.
        Some(unsafe { Block::from_raw(pointer, len.min(room.size()), lease) })
    }

    pub(crate) fn whole(&self) -> &Block {
        &self.whole
    }

    /// The bytes that are set aside.
    pub(crate) fn used(&self) -> usize {
        lock(&self.state).used
    }

    pub(crate) fn longest_free(&self) -> usize {
        lock(&self.state).free.longest()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = lock(&self.packer.state);
        state.free.give(self.start, self.len);
        state.used -= self.len;
    }
}
