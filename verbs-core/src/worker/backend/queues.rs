//! Creating and destroying an engine's queue pairs, SRQs and address handles.
//!
//! **Invariant.** A queue's limits in the table are those that the provider granted. A queue is
//! stopped before it is destroyed, and what it has staged is posted first or never, so nothing is
//! posted to one that is gone. An SRQ is destroyed only after the queue pairs on it are removed.

use std::ffi::c_void;
use std::mem;
use std::sync::{Arc, OnceLock};

use super::data_path::QueueHandle;
use super::lost_receives::LostReceives;
use super::panics::Panics;
use super::recv::Guard;
use super::send::Posting;
use super::{Engine, Handler};
use crate::ah::{Ah, AhAttr};
use crate::cq::WcStatus;
use crate::domain::ProtectionDomain;
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::handle::ObjectId;
use crate::memory::Access;
use crate::qp::{
    Destination, PeerName, Qp, QpCaps, QpSpec, RecvCall, SendOps, SetAddress, Transport,
};
use crate::srq::{Srq, SrqOptions};
use crate::worker::id::{Id, unknown};
use crate::worker::limits::{GRH_LEN, Limits};
use crate::worker::requests::{Destroyed, PeerAddress, WorkQueue};

/// What an engine keeps with each work queue. What a post reads comes first, in one cache line.
#[repr(C, align(64))]
pub(super) struct Attached<H: Handler> {
    pub(super) posting: Posting<H>,
    /// What the back end knows it by, unless it is posted to through `object`.
    pub(super) handle: QueueHandle,
    /// Copies of what `object` has, which save the data path a few loads. They are not used once that is gone.
    pub(super) set_address: Option<(SetAddress, *mut c_void)>,
    pub(super) post_recv: RecvCall,
    pub(super) object: Object,
    pub(super) guard: Guard,
    /// The SRQ that a queue pair is on.
    srq: Option<Id>,
    /// A queue pair has been connected, so it may have taken part of a message.
    was_connected: bool,
    /// How many queue pairs are on an SRQ.
    pub(super) users: usize,
    pub(super) lost: LostReceives,
}

// SAFETY: its pointers are into its own object, which is `Send`.
unsafe impl<H: Handler> Send for Attached<H> {}

/// The C object behind a work queue.
pub(super) enum Object {
    Qp(Box<Qp>),
    Srq(Srq),
    /// Destroyed: the device is done with its requests.
    Gone,
    /// A destroy failed, so the device may use its requests' memory for ever.
    Leaked(Error),
}

impl<H: Handler> Attached<H> {
    #[inline]
    pub(super) fn qp(&self) -> Option<&Qp> {
        match &self.object {
            Object::Qp(qp) => Some(qp),
            _ => None,
        }
    }
}

/// An engine's SRQ, without the means to put a foreign queue pair on it.
pub(in crate::worker) struct SrqView<'a>(&'a Srq);

impl SrqView<'_> {
    pub(in crate::worker) fn id(&self) -> ObjectId {
        self.0.id()
    }

    pub(in crate::worker) fn arm_limit(&self, limit: u32) -> Result<()> {
        self.0.arm_limit(limit)
    }

    pub(in crate::worker) fn as_raw(&self) -> *mut c_void {
        self.0.as_raw()
    }
}

/// Destroys an address handle, and keeps the first failure.
struct AhOwner(Option<Ah>, Arc<OnceLock<Error>>);

impl Drop for AhOwner {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.take().map(Ah::close) {
            self.1.get_or_init(|| error);
        }
    }
}

impl<H: Handler> Engine<H> {
    /// Creates a queue pair, which takes receives at once.
    pub(in crate::worker) fn create_qp(&mut self, spec: QpSpec) -> Result<Id> {
        self.orphans.allow_new_qp()?;
        let (asked, is_ud) = (spec.0.clone(), spec.transport() == Transport::Ud);
        let srq = asked.srq.map(|srq| srq.0);
        if is_ud {
            self.prepare_grhs()?;
        }
        let mut builder = Qp::builder(&self.qp_domain, spec, self.cq()).in_worker();
        if let Some(srq) = srq {
            if self.queue(srq).ok_or_else(|| unknown("SRQ"))?.limits().has_grh != is_ud {
                let cause = "UD queue pairs, and only they, need an SRQ made with `for_ud`";
                return Err(self.context().error(ErrorKind::InvalidInput, cause));
            }
            builder = builder.srq(self.srq(srq).ok_or_else(|| unknown("SRQ"))?);
        }
        let copies_messages = self.context().quirks().copies_messages
            && !asked.vendor.as_ref().is_some_and(|vendor| vendor.disables_scatter_to_cqe());
        let srq_limits = srq.and_then(|srq| self.queue(srq)).map(WorkQueue::limits);
        if copies_messages && srq_limits.is_some_and(|srq| srq.has_device_memory) {
            let cause = "the SRQ has had a receive into device memory, and the provider may copy this \
                         QP's messages with the CPU";
            let error = self.context().error(ErrorKind::Unsupported, cause);
            return Err(error.with_remedy("on mlx5, create it with DISABLE_SCATTER_TO_CQE"));
        }
        // SAFETY: the engine has the CQ and the claim on the thread domain, and is used by one thread
        // at a time.
        let qp = unsafe { builder.build_unchecked() }?;
        qp.start()?;
        let caps = QpCaps {
            send_depth: asked.send_depth.min(qp.caps().send_depth),
            recv_depth: asked.recv_depth.min(qp.caps().recv_depth),
            ..*qp.caps()
        };
        let mut limits = Limits::of_qp(caps, self.context().quirks());
        limits.copies_messages = copies_messages;
        srq.into_iter()
            .filter(|_| copies_messages)
            .for_each(|srq| self.tracker.table.expect_copies(srq));
        let guard = Guard::of_qp(self.needs_guards(), caps.recv_sge + u32::from(is_ud));
        self.add(limits, Object::Qp(Box::new(qp)), guard, srq)
    }

    pub(in crate::worker) fn create_srq(&mut self, options: &SrqOptions) -> Result<Id> {
        if options.for_ud {
            self.prepare_grhs()?;
        }
        let (guard, with_room) = Guard::of_srq(self.needs_guards(), options, self.context());
        // SAFETY: as in `create_qp`.
        let srq = unsafe { Srq::new_unchecked(&self.pd, &with_room) }?;
        self.add(Limits::of_srq(options, self.context().quirks()), Object::Srq(srq), guard, None)
    }

    /// A direct path copies small messages itself, within bounds.
    fn needs_guards(&self) -> bool {
        self.context().quirks().copies_past_recv_list && self.direct.is_none()
    }

    fn prepare_grhs(&mut self) -> Result<()> {
        if self.tracker.aids.grhs.is_none() {
            let len = (self.tracker.table.capacity() + 1) * GRH_LEN;
            *self.tracker.aids.grhs = Some(self.pd.alloc_region(len, Access::LOCAL_WRITE)?);
        }
        Ok(())
    }

    /// Gives a new queue to the back end and to the table.
    fn add(
        &mut self,
        mut limits: Limits,
        object: Object,
        guard: Guard,
        srq: Option<Id>,
    ) -> Result<Id> {
        guard.narrow(&mut limits);
        if self.tracker.aids.marker.is_some() {
            limits.simple_recvs_from(u32::MAX);
        }
        let srq_handle = srq.and_then(|srq| self.tracker.table.attached(srq)).map(|srq| srq.handle);
        // SAFETY: the queue is new and on this CQ, and its SRQ is attached and alive.
        let handle = unsafe {
            match (&object, &mut self.direct) {
                (Object::Qp(qp), Some(path)) => Some(path.attach_qp(qp, srq_handle)?),
                (Object::Srq(srq), Some(path)) => Some(path.attach_srq(srq)?),
                (Object::Qp(qp), None) => qp.for_builder().map(|qp_ex| QueueHandle(qp_ex.cast())),
                _ => None,
            }
        };
        let posting = match &object {
            Object::Qp(qp) if handle.is_some() => match qp.address_setter() {
                _ if qp.caps().transport.is_connected() => self.functions.connected,
                Some(_) => self.functions.vendor_addressed,
                None => self.functions.addressed,
            },
            _ => self.functions.classic,
        };
        let handle = handle.unwrap_or_default();
        let (set_address, post_recv) = match &object {
            Object::Qp(qp) => (qp.address_setter(), qp.recv_call()),
            Object::Srq(srq) => (None, srq.recv_call()),
            Object::Gone | Object::Leaked(_) => unreachable!("the queue is new"),
        };
        let (was_connected, users, lost) = Default::default();
        let attached = Attached {
            posting,
            handle,
            set_address,
            post_recv,
            object,
            guard,
            srq,
            was_connected,
            users,
            lost,
        };
        // SAFETY: a data path has just given the handle.
        let hot = self.direct.as_ref().map(|path| unsafe { path.hot(handle) });
        let hot = hot.unwrap_or([handle.0.as_ptr(); 4]);
        let added = self.tracker.table.add_queue(limits, attached, hot);
        if added.is_err() {
            // SAFETY: the table has dropped, and so destroyed, the queue.
            self.direct.iter_mut().for_each(|path| unsafe { path.detach(handle) });
        } else if let Some(srq) = srq.and_then(|srq| self.tracker.table.attached_mut(srq)) {
            srq.users += 1;
        }
        added
    }

    /// The queue pair, unless it is destroyed or leaked.
    pub(in crate::worker) fn qp(&self, id: Id) -> Option<&Qp> {
        self.tracker.table.attached(id)?.qp()
    }

    /// The SRQ, unless it is destroyed or leaked.
    pub(super) fn srq(&self, id: Id) -> Option<&Srq> {
        match &self.tracker.table.attached(id)?.object {
            Object::Srq(srq) => Some(srq),
            _ => None,
        }
    }

    /// [`Self::srq`], for the code above.
    pub(in crate::worker) fn srq_view(&self, id: Id) -> Option<SrqView<'_>> {
        self.srq(id).map(SrqView)
    }

    /// The SRQ that a queue pair is on.
    pub(in crate::worker) fn srq_of(&self, qp: Id) -> Option<Id> {
        self.tracker.table.attached(qp)?.srq
    }

    /// Lets a queue pair of a connected transport send, as far as its connection allows.
    pub(in crate::worker) fn set_connected(&mut self, id: Id) {
        let Some(attached) = self.tracker.table.attached_mut(id) else { return };
        attached.was_connected = true;
        let reads = SendOps::READ | SendOps::COMPARE_SWAP | SendOps::FETCH_ADD;
        let lacking =
            if attached.qp().is_some_and(Qp::has_no_reads) { reads } else { SendOps::empty() };
        self.tracker.table.connect(id, lacking);
    }

    /// Makes a queue refuse every request, for good.
    pub(in crate::worker) fn stop(&mut self, id: Id) {
        self.tracker.table.stop(id);
    }

    /// Adds a peer of the queue pair `qp`. Returns its id, and the number by which completions name
    /// senders at that address, on a device that has such numbers.
    pub(in crate::worker) fn add_peer(
        &mut self,
        qp: Id,
        path: &AhAttr,
        (qp_num, key): (u32, u64),
    ) -> Result<(Id, Option<u16>)> {
        let ah = self.pd.create_ah(path)?;
        let vendor = self.qp(qp).and_then(|qp| qp.spec().0.vendor.as_ref());
        let number = vendor.and_then(|vendor| vendor.address_number(&ah));
        let number = number.or_else(|| self.cq().vendor.address_number?(&ah));
        let destination = Destination { ah: ah.as_raw().cast(), qp_num, key };
        let owner = Box::new(AhOwner(Some(ah), Arc::clone(&self.ah_failure)));
        // SAFETY: the handle is alive, and is of the data path's device.
        let words = self.direct.as_ref().map(|path| unsafe { path.address(&destination) });
        let address = PeerAddress { words: words.transpose()?.unwrap_or_default(), destination };
        Ok((self.tracker.table.add_peer(address, PeerName::new(path, qp_num), owner)?, number))
    }

    /// Removes a peer. Its address handle lasts as long as its requests.
    pub(in crate::worker) fn remove_peer(&mut self, peer: Id) {
        self.tracker.table.remove_peer(peer);
    }

    /// Sets where the requests of `qp` go that name no peer, unless that is set.
    pub(in crate::worker) fn set_own_peer(&mut self, qp: Id, peer: Id) {
        self.tracker.table.set_own_peer(qp, peer);
    }

    /// A flush can end in recovery, which is free to stage more.
    #[inline]
    pub(super) fn flush_all(&mut self) {
        while self.tracker.table.has_staged() {
            self.flush();
        }
    }

    /// Destroys a queue pair, and finishes the requests that it has left as flushed. Returns what it
    /// depended on, because dropping that can run a user's `Drop`.
    pub(in crate::worker) fn destroy_qp(&mut self, id: Id) -> Option<Box<dyn Send>> {
        self.stop(id);
        self.flush_all();
        self.qp(id)?;
        // libmlx5 discards the completions of a queue pair that it destroys, and libefa cannot read
        // them. Even an idle one may have some, from unsolicited writes.
        self.empty_cq();
        let parents = if self.context().quirks().keeps_orphaned_completions {
            self.destroy_and_drain(id)
        } else {
            let context = self.context().clone();
            let _numbers = context.lock_qp_numbers();
            let parents = self.destroy(id);
            let _table = context.lock_qp_table();
            self.empty_cq();
            parents
        };
        self.reclaim(id, self.tracker.handler.cause(id));
        let attached = self.tracker.table.attached(id).filter(|qp| qp.was_connected);
        if let Some(srq) = attached.and_then(|qp| qp.srq) {
            self.allow_for_lost_receive(srq);
        }
        parents
    }

    /// Destroys an SRQ, and finishes its receives as flushed. It is `Busy` while a queue pair is on it.
    pub(in crate::worker) fn destroy_srq(&mut self, id: Id) -> Result<()> {
        self.flush_all();
        if let Some(users @ 1..) = self.tracker.table.attached(id).map(|srq| srq.users) {
            let cause = format!("{users} queue pairs use the SRQ; close them first");
            return Err(self.context().error(ErrorKind::Busy, cause));
        }
        if self.srq(id).is_some() {
            self.destroy(id);
            self.reclaim(id, WcStatus::SUCCESS);
        }
        Ok(())
    }

    /// Destroys every queue without a look at the CQ, which must never be polled again. Staged sends
    /// are not posted. Returns the first failure.
    pub(super) fn destroy_all(&mut self, panics: &mut Panics) -> Result<()> {
        let ids = self.tracker.table.queue_ids();
        let (srqs, qps): (Vec<_>, Vec<_>) = ids.partition(|&id| self.srq(id).is_some());
        let mut result = Ok(());
        for id in qps.into_iter().chain(srqs) {
            let parents = self.destroy(id);
            self.reclaim(id, WcStatus::SUCCESS);
            result = result.and(self.remove(id));
            panics.catch(|| drop(parents));
        }
        result
    }

    /// Destroys a queue's C object, and returns what a queue pair depended on.
    pub(super) fn destroy(&mut self, id: Id) -> Option<Box<dyn Send>> {
        self.stop(id);
        let object = &mut self.tracker.table.attached_mut(id)?.object;
        // Until the destroy is known to have succeeded, even if something panics in it.
        let unsure = Object::Leaked(Error::new(ErrorKind::Other, "a destroy was interrupted"));
        let (result, parents) = match mem::replace(object, unsure) {
            Object::Qp(qp) => {
                let (result, parents) = qp.destroy();
                (result, Some(Box::new(parents) as _))
            }
            Object::Srq(srq) => (srq.close(), None),
            Object::Gone => (Ok(()), None),
            Object::Leaked(error) => (Err(error), None),
        };
        self.has_leaked |= result.is_err();
        *object = result.map_or_else(Object::Leaked, |()| Object::Gone);
        parents
    }

    fn reclaim(&mut self, id: Id, cause: WcStatus) {
        let tracker = &mut self.tracker;
        let gone = tracker.table.attached(id).filter(|it| matches!(it.object, Object::Gone));
        // SAFETY: only a destroy that succeeded makes an object `Gone`.
        let proof = gone.map(|_| unsafe { Destroyed::new(id) });
        let count = tracker.table.reclaim(id, proof, cause);
        tracker.expected = tracker.expected.saturating_sub(count as u64);
        self.review_attention();
    }

    /// Forgets a queue that is destroyed or leaked, and reports how its destroy went.
    pub(in crate::worker) fn remove(&mut self, id: Id) -> Result<()> {
        let table = &mut self.tracker.table;
        if table.attached(id).is_none_or(|it| matches!(it.object, Object::Qp(_) | Object::Srq(_))) {
            return Ok(());
        }
        let Some(removed) = table.remove_queue(id) else { return Ok(()) };
        if let Some(srq) = removed.srq.and_then(|srq| table.attached_mut(srq)) {
            srq.users -= 1;
        }
        match (removed.object, &mut self.direct) {
            // It stays attached, since it can still take receives from its SRQ, which it keeps alive.
            (Object::Leaked(error), _) => return Err(error),
            // SAFETY: the queue is destroyed, which an SRQ is only after its queue pairs are removed.
            (_, Some(path)) => unsafe { path.detach(removed.handle) },
            (_, None) => {}
        }
        Ok(())
    }
}
