//! What every device has: its objects, ports and events, and the loop that makes it work.

pub(crate) mod engine;
pub(crate) mod events;
pub(crate) mod faults;
pub(crate) mod indirect;
pub(crate) mod locked;
pub(crate) mod objects;
pub(crate) mod port;
pub(crate) mod qp;
pub(crate) mod regions;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Instant;

pub(crate) use engine::Shared;

use crate::devices::{Driver, Spec, SrqRing};
use crate::dma::Dma;
use crate::fabric::{PORTS_PER_NODE, Wires};
use crate::sys::{Map, Random, Reply, errno_of, own, page_size, require};
use crate::{Builder, Error, Trace};
use events::{Cq, EventPipe, Report};
use faults::{Faults, Outages};
use locked::Locked;
use objects::Objects;
use port::Port;
use qp::Qp;
use regions::Regions;

/// A device: the common part, and the vendor's.
pub(crate) struct Nic {
    pub core: Core,
    pub driver: Box<dyn Driver>,
}

/// One open of the device.
pub(crate) struct Context {
    pub handle: u32,
    /// The library's command descriptor is this sparse file, so its `mmap` needs no hook.
    file: File,
    next_offset: u64,
    pub initialised: bool,
    pub events: Option<EventPipe>,
}

impl Context {
    /// Fresh zeroed pages, with the offset at which the library can map them.
    pub fn share(&mut self, len: u64) -> Reply<(u64, Dma)> {
        let offset = self.next_offset;
        self.next_offset += len.next_multiple_of(page_size() as u64);
        Ok((offset, self.share_at(offset, len)?))
    }

    /// The pages at an offset that the library knows by convention, below 1 GiB.
    pub fn share_at(&self, offset: u64, len: u64) -> Reply<Dma> {
        let end = (offset + len).next_multiple_of(page_size() as u64);
        if self.file.metadata().map_err(errno_of)?.len() < end {
            self.file.set_len(end).map_err(errno_of)?;
        }
        Dma::map(self.file.as_raw_fd(), offset, len)
    }
}

pub(crate) struct Srq {
    pub ring: Box<dyn SrqRing>,
    pub pd: u32,
    pub max_wr: u32,
    pub max_sge: u32,
    pub limit: u32,
}

pub(crate) struct Core {
    pub spec: Spec,
    pub ports: Vec<Port>,
    pub wires: Wires,
    pub faults: Faults,
    pub random: Random,
    pub trace: Option<Vec<Trace>>,
    pub removed: bool,

    pub objects: Objects,
    pub contexts: Map<Context>,
    pub channels: Map<EventPipe>,
    pub regions: Regions,
    pub locked: Locked,
    pub cqs: Map<Cq>,
    pub srqs: Map<Srq>,
    /// By number. A slot is empty while [`with_qp`](Self::with_qp) has its QP.
    pub qps: Map<Option<Box<Qp>>>,
    pub next_qp: u32,
    pub next_request: u64,

    /// QPs whose send queues can move. Idle ones are on no list, and cost nothing.
    pub active: VecDeque<u32>,
    pub timers: BinaryHeap<Reverse<(u64, u32)>>,
    /// QPs in the error state, whose new receives ring no doorbell but must be flushed.
    pub failed: VecDeque<u32>,
    /// Completions and events that wait for the end of the round, or for their release.
    pub reports: VecDeque<Report>,
    /// Flushes and last-WQE events that are not due yet, with their times.
    pub late: VecDeque<(u64, Report)>,
    pub event_backlog: bool,

    pub born: Instant,
    /// Nanoseconds from `born` to the start of this round.
    pub clock: u64,
    /// The number of steps so far, on a device that is stepped by hand.
    pub steps: Option<u64>,
}

impl Nic {
    pub fn new(options: &Builder, fabric: &str) -> Result<Self, Error> {
        let (driver, spec) = crate::devices::create(options)?;
        let wires = Wires::join(fabric).map_err(Error::system("join the fabric"))?;
        let first = wires.node * PORTS_PER_NODE;
        let ports = (0..spec.ports.unwrap_or(options.ports).into())
            .map(|i| Port::new(&spec, first + i, options));
        let mut random = Random(options.seed);
        let drawn = random.below(1 << 32) as u32;
        let first_key =
            if options.seeded { drawn } else { regions::first_key(spec.key_mask, wires.node) };
        let core = Core {
            ports: ports.collect(),
            next_qp: spec.qp_numbers.start
                + u32::from(wires.node) % spec.qp_numbers.len().max(1) as u32,
            regions: Regions::new(spec.key_mask, first_key),
            locked: Locked::new(options.memlock_limit, options.strict),
            spec,
            wires,
            faults: Faults {
                late_flush: options.late_flush,
                unchecked_small_receives: options.unchecked_small_receives,
                strict: options.strict,
                outages: Outages {
                    port_down_after: options.port_down_after,
                    remove_after: options.remove_after,
                    ..Outages::default()
                },
                ..Faults::default()
            },
            random,
            trace: None,
            removed: false,
            objects: Objects::default(),
            contexts: Map::default(),
            channels: Map::default(),
            cqs: Map::default(),
            srqs: Map::default(),
            qps: Map::default(),
            next_request: 0,
            active: VecDeque::new(),
            timers: BinaryHeap::new(),
            failed: VecDeque::new(),
            reports: VecDeque::new(),
            late: VecDeque::new(),
            event_backlog: false,
            born: Instant::now(),
            clock: 0,
            steps: options.stepped.then_some(0),
        };
        Ok(Self { core, driver })
    }

    /// Tells the driver of the objects destroyed since the last time.
    pub fn bury(&mut self) {
        for handle in self.core.objects.destroyed.drain(..) {
            self.driver.destroyed(handle);
        }
    }

    /// Destroys whatever the context still has, as the kernel does.
    pub fn close_context(&mut self, context: u32) {
        self.core.discard_where(|_, object| object.context == context);
        self.bury();
        if self.core.contexts.is_empty() {
            self.core.wires.linger();
        }
    }

    /// Hot-unplugs the device.
    pub fn remove(&mut self) {
        self.core.wires.linger();
        self.core.broadcast(events::DEVICE_FATAL, 0);
        self.core.discard_where(|_, _| true);
        self.bury();
        self.core.wires.leave();
        self.core.removed = true;
    }
}

impl Core {
    pub fn guid(&self) -> u64 {
        port::guid(self.wires.node * PORTS_PER_NODE)
    }

    pub fn context(&mut self, handle: u32) -> Reply<&mut Context> {
        self.contexts.get_mut(&handle).ok_or(libc::EIO)
    }

    /// Opens the device file: the context's handle, and the library's descriptor.
    pub fn open_context(&mut self) -> Reply<(u32, OwnedFd)> {
        require(!self.removed, libc::ENXIO)?;
        // SAFETY: the name is a C string, and the descriptor is new.
        let fd = unsafe { own(libc::memfd_create(c"verbs-sim".as_ptr(), libc::MFD_CLOEXEC)) }
            .map_err(errno_of)?;
        let file = fd.try_clone().map_err(errno_of)?.into();
        let handle = self.objects.add_context();
        let context =
            Context { handle, file, next_offset: 1 << 30, initialised: false, events: None };
        self.contexts.insert(handle, context);
        Ok((handle, fd))
    }

    pub fn close_channel(&mut self, handle: u32) {
        self.discard(handle);
    }
}
