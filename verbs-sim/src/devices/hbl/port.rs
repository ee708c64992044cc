//! A port's set-up, and the numbers that it hands out. The limits are Gaudi2's.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use crate::sys::{Fields, Record, Reply, require};

pub(super) const PORTS: u8 = 24;
pub(super) const MAX_QPS: u32 = 8192;
pub(super) const MAX_QUEUE_ENTRIES: u32 = 32768;
pub(super) const MAX_CQ_ENTRIES: u32 = 8192;
pub(super) const CQS: u32 = 14;
pub(super) const FIFOS: u32 = 30;
pub(super) const ENCAPSULATIONS: u32 = 2;

/// The kinds of number that a port hands out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Pool {
    Qp,
    Cq,
    CongestionCq,
    Fifo,
    Encapsulation,
}

/// The array from which a port's QPs get their work queues.
#[derive(Clone, Copy)]
pub(super) struct Queues {
    pub count: u32,
    pub entries: u32,
    pub in_host_memory: bool,
}

#[derive(Default)]
pub(super) struct Port {
    pub is_set: bool,
    pub queues: Option<Queues>,
    advanced: bool,
    taken: BTreeSet<(Pool, u32)>,
}

impl Port {
    /// A port as a plain open leaves it.
    pub fn with_defaults() -> Self {
        let queues = Queues { count: 128, entries: 256, in_host_memory: true };
        Self { is_set: true, queues: Some(queues), ..Self::default() }
    }

    /// Carries out an `hbl_uapi_set_port_ex_in`, of whose arrays only the first is acted on.
    pub fn set(&mut self, request: &[u8]) -> Reply {
        let (count, entries, memory) = (request.u32(0), request.u32(4), request.u8(8));
        require(!self.is_set && request.u32(168) <= 16, libc::EINVAL)?;
        if count != 0 && entries != 0 {
            let valid = (2..=MAX_QPS).contains(&count)
                && entries.is_power_of_two()
                && (16..=MAX_QUEUE_ENTRIES).contains(&entries)
                && matches!(memory, 1 | 2)
                && request.u8(9) <= 1;
            require(valid, libc::EINVAL)?;
            self.queues = Some(Queues { count, entries, in_host_memory: memory == 1 });
        }
        (self.is_set, self.advanced) = (true, request.u8(189) != 0);
        Ok(())
    }

    /// An `hbl_uapi_query_port_out` for the port with this number.
    pub fn describe(&self, number: u8) -> [u8; 48] {
        let qps = self.taken.range((Pool::Qp, 0)..=(Pool::Qp, u32::MAX));
        let highest = qps.clone().next_back().map_or(0, |(_, number)| *number);
        let mut response = Record::new();
        response.u32(0, MAX_QPS).u32(4, qps.count() as u32).u32(8, highest).u32(12, MAX_CQ_ENTRIES);
        response.bytes(36, &[self.advanced.into(), CQS as u8, FIFOS as u8, ENCAPSULATIONS as u8]);
        // Each macro has two ports.
        response.u8(40, (number - 1) / 2).u8(41, (number - 1) % 2).0
    }

    /// Takes the lowest free number among `wanted`.
    pub fn take(&mut self, pool: Pool, mut wanted: RangeInclusive<u32>) -> Reply<u32> {
        require(self.is_set, libc::EPERM)?;
        wanted.find(|&number| self.taken.insert((pool, number))).ok_or(libc::EINVAL)
    }

    pub fn release(&mut self, pool: Pool, number: u32) {
        self.taken.remove(&(pool, number));
    }
}
