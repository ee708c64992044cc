//! UAR pages, where the library rings its doorbells.
//!
//! A page is ordinary shared memory, so the device sees only the latest write to each register,
//! and many queues share one. It therefore clears each register that it finds written, and then
//! reads the doorbell records of all the queues on that page. A record is never read otherwise:
//! updating it without a write to the queue's own page starts nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::DoorbellRecord;
use crate::Trace;
use crate::abi::mlx5::mlx5_wqe_ctrl_seg;
use crate::abi::{Be, Plain};
use crate::dma::Dma;
use crate::nic::Core;
use crate::sys::{Map, Reply, require};

const ARM_REGISTER: usize = 0x20;
/// Two BlueFlame registers, each of two halves that are used in turn.
const SEND_REGISTERS: [usize; 4] = [0x800, 0x900, 0xa00, 0xb00];
const HALF: usize = 256;

/// A value that no arming word has. The first real one may be zero, as a fresh record is.
pub(super) const UNARMED: u32 = u32::MAX;

/// The word of a doorbell record that a doorbell announces: the send counter, or the arming.
const ANNOUNCED: usize = 1;

struct Watched {
    handle: u32,
    /// A copy, so that reading thousands of records follows no pointer to each queue.
    record: DoorbellRecord,
    seen: u32,
    queue: Queue,
}

enum Queue {
    Send(u32),
    /// Where to leave the arming word for the CQ.
    Completion(Arc<AtomicU32>),
}

struct Page {
    context: u32,
    handle: u32,
    memory: Dma,
    queues: Vec<Watched>,
}

#[derive(Default)]
pub(super) struct Doorbells {
    /// By page id, less one.
    pages: Vec<Option<Page>>,
    /// The place of each queue, by handle: its page, and its index there.
    places: Map<(usize, usize)>,
}

impl Doorbells {
    /// Returns the page's id.
    pub fn add_page(&mut self, context: u32, handle: u32, memory: Dma) -> u32 {
        let index = self.pages.iter().position(Option::is_none).unwrap_or(self.pages.len());
        self.pages.resize_with(self.pages.len().max(index + 1), || None);
        self.pages[index] = Some(Page { context, handle, memory, queues: Vec::new() });
        index as u32 + 1
    }

    fn watch(&mut self, context: u32, page_id: u32, watched: Watched) -> Reply {
        let index = (page_id as usize).wrapping_sub(1);
        let page = self.pages.get_mut(index).and_then(Option::as_mut).ok_or(libc::EINVAL)?;
        require(page.context == context, libc::EINVAL)?;
        self.places.insert(watched.handle, (index, page.queues.len()));
        page.queues.push(watched);
        Ok(())
    }

    pub fn watch_qp(
        &mut self,
        context: u32,
        page: u32,
        handle: u32,
        number: u32,
        record: DoorbellRecord,
    ) -> Reply {
        self.watch(context, page, Watched { handle, record, seen: 0, queue: Queue::Send(number) })
    }

    pub fn watch_cq(
        &mut self,
        context: u32,
        page: u32,
        handle: u32,
        arming: Arc<AtomicU32>,
        record: DoorbellRecord,
    ) -> Reply {
        record.0.atomic_u32(ANNOUNCED * 4).store(UNARMED, Ordering::Relaxed);
        self.watch(
            context,
            page,
            Watched { handle, record, seen: UNARMED, queue: Queue::Completion(arming) },
        )
    }

    /// A QP's send counter starts again from zero.
    pub fn restart(&mut self, handle: u32) {
        if let Some(&(page, index)) = self.places.get(&handle)
            && let Some(page) = &mut self.pages[page]
        {
            page.queues[index].seen = 0;
        }
    }

    /// Forgets a queue or a page.
    pub fn forget(&mut self, handle: u32) {
        if let Some((at, index)) = self.places.remove(&handle) {
            let Some(page) = &mut self.pages[at] else { return };
            page.queues.swap_remove(index);
            if let Some(moved) = page.queues.get(index) {
                self.places.insert(moved.handle, (at, index));
            }
        } else if let Some(page) =
            self.pages.iter_mut().find_map(|page| page.take_if(|page| page.handle == handle))
        {
            for queue in page.queues {
                self.places.remove(&queue.handle);
            }
        }
    }

    pub fn poll(&mut self, core: &mut Core) {
        for page in self.pages.iter_mut().flatten() {
            let sends =
                SEND_REGISTERS.iter().filter(|&&register| page.take_send(register, core)).count()
                    > 0;
            let arms = page.take_arm(core);
            if sends || arms {
                page.read_records(core, sends, arms);
            }
        }
    }
}

impl Page {
    /// Clears a register. No doorbell is zero, since each names a queue.
    fn take(&self, register: usize) -> Option<[u8; 8]> {
        let word = self.memory.atomic_u64(register);
        (word.load(Ordering::Relaxed) != 0).then(|| word.swap(0, Ordering::AcqRel).to_ne_bytes())
    }

    /// Whether the register held the start of a WQE of one of the page's QPs.
    fn take_send(&self, register: usize, core: &mut Core) -> bool {
        let Some(first) = self.take(register) else { return false };
        let qp = mlx5_wqe_ctrl_seg::read(&first).qpn_ds.get() >> 8;
        if let Some(trace) = &mut core.trace {
            let mut bytes = first.to_vec();
            self.memory.append_to(register + 8, HALF - 8, &mut bytes);
            let last = bytes.iter().rposition(|&byte| byte != 0).unwrap_or(0);
            let whole = super::wqe::len(&first);
            bytes.truncate(if last < 8 { 8 } else { whole.max(last + 1).next_multiple_of(64) });
            trace.push(Trace::Doorbell { qp, offset: register, bytes });
        }
        // Only a trace reads the rest of a BlueFlame copy, and it must not find an old one there.
        self.memory.write(register + 8, &[0; HALF - 8]);
        self.queues
            .iter()
            .any(|watched| matches!(watched.queue, Queue::Send(number) if number == qp))
    }

    /// Whether the register named one of the page's CQs.
    fn take_arm(&self, core: &mut Core) -> bool {
        let Some(bytes) = self.take(ARM_REGISTER) else { return false };
        let [_arming, cq] = <[Be<u32>; 2]>::read(&bytes).map(|word| word.get());
        let named =
            self.queues.iter().find(|w| w.handle == cq && matches!(w.queue, Queue::Completion(_)));
        if let Some(trace) = &mut core.trace {
            let record = named.map_or(UNARMED, |watched| watched.record.word(ANNOUNCED));
            trace.push(Trace::Arm { cq, bytes, record });
        }
        named.is_some()
    }

    fn read_records(&mut self, core: &mut Core, sends: bool, arms: bool) {
        for watched in &mut self.queues {
            let rung = if matches!(watched.queue, Queue::Send(_)) { sends } else { arms };
            let value = if rung { watched.record.word(ANNOUNCED) } else { watched.seen };
            if std::mem::replace(&mut watched.seen, value) == value {
                continue;
            }
            match &watched.queue {
                &Queue::Send(qp) => {
                    if let Some(trace) = &mut core.trace {
                        trace.push(Trace::DoorbellRecord { qp, value });
                    }
                    core.ring(qp);
                }
                Queue::Completion(arming) => {
                    arming.store(value, Ordering::Relaxed);
                    core.notify(watched.handle);
                }
            }
        }
    }
}
