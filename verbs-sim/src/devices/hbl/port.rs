//! A port's set-up, and the numbers that it hands out. The limits are Gaudi2's.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use crate::abi::hbl::*;
use crate::sys::{Reply, require};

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

    /// Sets the port up. Of the arrays only the first is acted on.
    pub fn set(&mut self, request: &hbl_uapi_set_port_ex_in) -> Reply {
        let array = request.wq_arr_attr[0];
        let (count, entries, memory) =
            (array.max_num_of_wqs, array.max_num_of_wqes_in_wq, array.mem_id);
        require(!self.is_set && request.qp_wq_bp_offs_cnt <= 16, libc::EINVAL)?;
        if count != 0 && entries != 0 {
            let valid = (2..=MAX_QPS).contains(&count)
                && entries.is_power_of_two()
                && (16..=MAX_QUEUE_ENTRIES).contains(&entries)
                && matches!(memory, 1 | 2)
                && array.swq_granularity <= 1;
            require(valid, libc::EINVAL)?;
            self.queues = Some(Queues { count, entries, in_host_memory: memory == 1 });
        }
        (self.is_set, self.advanced) = (true, request.advanced != 0);
        Ok(())
    }

    /// What a query says of the port with this number.
    pub fn describe(&self, number: u8) -> hbl_uapi_query_port_out {
        let qps = self.taken.range((Pool::Qp, 0)..=(Pool::Qp, u32::MAX));
        let highest = qps.clone().next_back().map_or(0, |(_, number)| *number);
        hbl_uapi_query_port_out {
            max_num_of_qps: MAX_QPS,
            num_allocated_qps: qps.count() as u32,
            max_allocated_qp_num: highest,
            max_cq_size: MAX_CQ_ENTRIES,
            advanced: self.advanced.into(),
            max_num_of_cqs: CQS as u8,
            max_num_of_usr_fifos: FIFOS as u8,
            max_num_of_encaps: ENCAPSULATIONS as u8,
            // Each macro has two ports.
            nic_macro_idx: (number - 1) / 2,
            nic_phys_port_idx: (number - 1) % 2,
            ..Default::default()
        }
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
