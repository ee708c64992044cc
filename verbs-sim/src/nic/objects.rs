//! The table of handles: what exists, whose it is, and what depends on it.

use super::Core;
use super::events::Report;
use super::indirect::{INDIRECT_KEY, TAG_BITS};
use crate::sys::{Map, Reply, require};
use crate::{LiveObject, ObjectKind as Kind};

pub(crate) struct Object {
    pub kind: Kind,
    pub context: u32,
    /// A QP's number or a region's key.
    pub number: u32,
    /// How the library names the object in events.
    pub user_handle: u64,
    pub async_events: u32,
    parents: Vec<u32>,
    children: u32,
}

/// Handles are never reused, so a stale one is always noticed.
#[derive(Default)]
pub(crate) struct Objects {
    table: Map<Object>,
    counts: Vec<(Kind, u32)>,
    pub last_handle: u32,
    /// Handles that the driver has yet to be told about.
    pub destroyed: Vec<u32>,
}

impl Objects {
    fn count(&mut self, kind: Kind) -> &mut u32 {
        let index = self.counts.iter().position(|(k, _)| *k == kind).unwrap_or_else(|| {
            self.counts.push((kind, 0));
            self.counts.len() - 1
        });
        &mut self.counts[index].1
    }

    fn insert(&mut self, context: u32, kind: Kind) -> u32 {
        *self.count(kind) += 1;
        self.last_handle += 1;
        let object = Object {
            kind,
            context,
            number: 0,
            user_handle: 0,
            async_events: 0,
            parents: Vec::new(),
            children: 0,
        };
        self.table.insert(self.last_handle, object);
        self.last_handle
    }

    pub fn add_context(&mut self) -> u32 {
        self.insert(self.last_handle + 1, Kind::Context)
    }

    /// A new handle, unless the device already has `limit` objects of the kind.
    pub fn add(&mut self, context: u32, kind: Kind, limit: u32, parents: &[u32]) -> Reply<u32> {
        require(*self.count(kind) < limit, libc::ENOMEM)?;
        let handle = self.insert(context, kind);
        parents.iter().for_each(|&parent| self.depend(handle, parent));
        Ok(handle)
    }

    /// Makes destroying `parent` fail with `EBUSY` while `child` lives.
    pub fn depend(&mut self, child: u32, parent: u32) {
        if let [Some(child), Some(object)] = self.table.get_disjoint_mut([&child, &parent]) {
            child.parents.push(parent);
            object.children += 1;
        }
    }

    /// The object behind a handle from the library, which must be of this kind and context.
    pub fn get(&mut self, context: u32, kind: Kind, handle: u32) -> Reply<&mut Object> {
        let object = self.table.get_mut(&handle).filter(|object| object.context == context);
        let object = object.ok_or(libc::ENOENT)?;
        require(object.kind == kind, libc::EINVAL)?;
        Ok(object)
    }

    pub fn find(&mut self, handle: u32) -> Option<&mut Object> {
        self.table.get_mut(&handle)
    }

    fn remove(&mut self, handle: u32) -> Option<Object> {
        let object = self.table.remove(&handle)?;
        *self.count(object.kind) -= 1;
        for parent in &object.parents {
            if let Some(parent) = self.table.get_mut(parent) {
                parent.children -= 1;
            }
        }
        self.destroyed.push(handle);
        Some(object)
    }

    pub fn list(&self) -> Vec<LiveObject> {
        let describe =
            |(&handle, o): (&u32, &Object)| LiveObject { kind: o.kind, handle, number: o.number };
        let mut list: Vec<_> = self.table.iter().map(describe).collect();
        list.sort_by_key(|object| object.handle);
        list
    }
}

/// How many of a destroyed object's events the program has read, and so must acknowledge.
#[derive(Default)]
pub(crate) struct EventsRead {
    pub completion: u32,
    pub asynchronous: u32,
}

impl Core {
    /// Destroys an object at the library's request.
    pub fn destroy(&mut self, context: u32, kind: Kind, handle: u32) -> Reply<EventsRead> {
        let object = self.objects.get(context, kind, handle)?;
        require(object.children == 0, libc::EBUSY)?;
        if kind == Kind::QueuePair && self.spec.flushes_at_destroy {
            let number = object.number;
            self.with_qp(number, Self::fail);
            self.publish();
        }
        Ok(self.discard(handle))
    }

    /// Destroys an object whatever depends on it, and withdraws its unread events.
    pub fn discard(&mut self, handle: u32) -> EventsRead {
        let mut read = EventsRead::default();
        let Some(object) = self.objects.remove(handle) else { return read };
        self.locked.release(handle);
        match object.kind {
            Kind::Context => drop(self.contexts.remove(&handle)),
            Kind::CompletionChannel => drop(self.channels.remove(&handle)),
            Kind::MemoryRegion => self.regions.remove(object.number),
            INDIRECT_KEY => self.regions.indirect.remove(object.number >> TAG_BITS),
            Kind::SharedReceiveQueue => drop(self.srqs.remove(&handle)),
            Kind::QueuePair => {
                self.qps.remove(&object.number);
                self.forget_reports(object.number);
            }
            Kind::CompletionQueue => {
                if let Some(cq) = self.cqs.remove(&handle).filter(|cq| cq.events > 0) {
                    let channel = cq.channel.and_then(|channel| self.channels.get_mut(&channel));
                    read.completion =
                        cq.events - channel.map_or(0, |c| c.withdraw(object.user_handle));
                }
            }
            _ => {}
        }
        if object.async_events > 0 {
            let events = self.contexts.get_mut(&object.context).and_then(|c| c.events.as_mut());
            read.asynchronous =
                object.async_events - events.map_or(0, |e| e.withdraw(object.user_handle));
        }
        read
    }

    /// Destroys the chosen objects, the youngest first.
    pub fn discard_where(&mut self, chosen: impl Fn(u32, &Object) -> bool) {
        let all = self.objects.table.iter();
        let mut handles: Vec<_> = all.filter(|(h, o)| chosen(**h, o)).map(|(h, _)| *h).collect();
        handles.sort_unstable();
        for handle in handles.into_iter().rev() {
            self.discard(handle);
        }
    }

    /// Drops a QP's completions that have not reached their CQ.
    pub fn forget_reports(&mut self, qp: u32) {
        let stays = |report: &Report| !matches!(report, Report::Completion(_, c) if c.qp == qp);
        self.reports.retain(stays);
        self.late.retain(|(_, report)| stays(report));
    }
}
