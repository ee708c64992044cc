//! The state of the one context that may have the device open.

use std::ops::RangeInclusive;

use super::port::{PORTS, Pool, Port};
use crate::nic::Core;
use crate::sys::{Map, Reply, page_size, require};

/// Bit n is port n, and there is no port 0.
pub(super) const ALL_PORTS: u64 = ((1 << PORTS) - 1) << 1;

pub(super) struct Session {
    pub context: u32,
    pub ports_mask: u64,
    pub has_registers: bool,
    pub has_congestion_control: bool,
    pub pd: Option<u32>,
    /// The bytes in a send queue's entry, by the handle of each QP that has been through INIT.
    pub entry_sizes: Map<u32>,
    ports: Map<Port>,
    /// The port, pool and number of everything that each handle holds.
    held: Map<Vec<(u32, Pool, u32)>>,
}

impl Session {
    pub fn new(context: u32, ports_mask: u64, direct: bool, full: bool) -> Self {
        let port = || if direct { Port::default() } else { Port::with_defaults() };
        let numbers = (1..=PORTS.into()).filter(|number| ports_mask >> number & 1 != 0);
        Self {
            context,
            ports_mask,
            has_registers: full,
            has_congestion_control: full,
            pd: None,
            entry_sizes: Map::default(),
            ports: numbers.map(|number| (number, port())).collect(),
            held: Map::default(),
        }
    }

    /// A port of the context's, which must be up.
    pub fn port(&mut self, core: &Core, number: u32) -> Reply<&mut Port> {
        let port = self.ports.get_mut(&number).ok_or(libc::EINVAL)?;
        require(core.port(number as u8)?.up, libc::ENODEV)?;
        Ok(port)
    }

    /// Takes one of a port's numbers, until `handle` is [released](Self::release).
    pub fn take(
        &mut self,
        core: &Core,
        handle: u32,
        (port, pool): (u32, Pool),
        wanted: RangeInclusive<u32>,
    ) -> Reply<u32> {
        let number = self.port(core, port)?.take(pool, wanted)?;
        self.held.entry(handle).or_default().push((port, pool, number));
        Ok(number)
    }

    pub fn release(&mut self, handle: u32) {
        self.entry_sizes.remove(&handle);
        self.pd.take_if(|pd| *pd == handle);
        for (port, pool, number) in self.held.remove(&handle).unwrap_or_default() {
            self.ports.entry(port).and_modify(|port| port.release(pool, number));
        }
    }

    /// The key by which the library maps `len` fresh bytes. The device never looks at them.
    pub fn share(&self, core: &mut Core, len: u32) -> Reply<u64> {
        core.context(self.context)?.share(len.into()).map(|(key, _)| key)
    }

    pub fn share_page(&self, core: &mut Core) -> Reply<u64> {
        self.share(core, page_size() as u32)
    }

    /// The key of a page of registers, or 0 if they cannot be mapped.
    pub fn share_registers(&self, core: &mut Core) -> Reply<u64> {
        if self.has_registers { self.share_page(core) } else { Ok(0) }
    }
}
