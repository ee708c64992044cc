//! A QP's way from RESET to RTS.

use super::port::{MAX_QPS, Pool, Queues};
use super::session::Session;
use crate::abi::Plain;
use crate::abi::hbl::*;
use crate::abi::verbs::ib_uverbs_modify_qp;
use crate::nic::Core;
use crate::nic::qp::{Qp, QpAttr, State};
use crate::sys::{Reply, require};
use crate::uverbs::Call;

// The bits of a work queue's type.
const WRITE: u8 = 1;
const RECEIVE_RENDEZVOUS: u8 = 2;
const READ_RENDEZVOUS: u8 = 4;
const SEND_RENDEZVOUS: u8 = 8;
const READ_RENDEZVOUS_END: u8 = 0x10;
const QUEUE_TYPES: [u8; 7] = [
    WRITE,
    RECEIVE_RENDEZVOUS,
    READ_RENDEZVOUS,
    SEND_RENDEZVOUS,
    READ_RENDEZVOUS_END,
    WRITE | RECEIVE_RENDEZVOUS,
    WRITE | READ_RENDEZVOUS,
];

const RECEIVE_ENTRY: u32 = 16;

impl Session {
    pub fn modify_qp(
        &mut self,
        core: &mut Core,
        call: &Call,
        qp: &mut Qp,
        next: &mut QpAttr,
    ) -> Reply {
        let request: hbl_ibv_modify_qp_req = call.whole_driver_request()?;
        let mut response = hbl_ibv_modify_qp_resp::default();
        // A query does not give the access flags back.
        next.access = 0;
        match (qp.attr.state, next.state) {
            (_, State::Reset) => self.release(qp.handle),
            // The driver has no error state: it reports success and does nothing.
            (_, State::Error) => *next = qp.attr.clone(),
            (_, State::Init) => {
                response.qp_num = self.enter_init(core, qp, next.port, &request)?;
            }
            (State::Init, State::Rtr) | (State::Rtr, State::Rts) => {
                let outcome = self.queues(core, qp.attr.port).and_then(|queues| match next.state {
                    State::Rtr => {
                        require(next.port == qp.attr.port && next.dest_qp < MAX_QPS, libc::EINVAL)
                    }
                    _ => self.enter_rts(core, call, qp, queues, &mut response),
                });
                if outcome.is_err() {
                    self.release(qp.handle);
                    core.transition(qp, QpAttr::default());
                }
                outcome?;
            }
            _ => return Err(libc::EINVAL),
        }
        call.driver_output(response.bytes())
    }

    fn queues(&mut self, core: &Core, port: u8) -> Reply<Queues> {
        self.port(core, port.into())?.queues.ok_or(libc::EPERM)
    }

    /// Gives the QP a hardware QP, in place of any that it had, and returns its number.
    fn enter_init(
        &mut self,
        core: &Core,
        qp: &Qp,
        port: u8,
        request: &hbl_ibv_modify_qp_req,
    ) -> Reply<u32> {
        let (queues, granularity) = (self.queues(core, port)?, request.wq_granularity);
        require(QUEUE_TYPES.contains(&request.wq_type) && granularity <= 1, libc::EINVAL)?;
        self.release(qp.handle);
        // Queue 0 is kept for Ethernet.
        let number = self.take(core, qp.handle, (port.into(), Pool::Qp), 1..=queues.count - 1)?;
        self.entry_sizes.insert(qp.handle, 32 << granularity);
        Ok(number)
    }

    fn enter_rts(
        &self,
        core: &mut Core,
        call: &Call,
        qp: &Qp,
        queues: Queues,
        response: &mut hbl_ibv_modify_qp_resp,
    ) -> Reply {
        // The common code has already cut the timeout to five bits.
        let timeout = call.request::<ib_uverbs_modify_qp>()?.timeout;
        let peer_entries = call.whole_driver_request::<hbl_ibv_modify_qp_req>()?.dest_wq_size;
        let valid = qp.capacity.send_wr <= queues.entries
            && (peer_entries == 0 || peer_entries.is_power_of_two())
            && timeout <= 31;
        require(valid, libc::EINVAL)?;
        let entry_size = self.entry_sizes.get(&qp.handle).ok_or(libc::EINVAL)?;
        if queues.in_host_memory {
            let (send, receive) = (queues.entries * entry_size, queues.entries * RECEIVE_ENTRY);
            response.swq_mem_handle = self.share(core, send)?;
            response.rwq_mem_handle = self.share(core, receive)?;
            (response.swq_mem_size, response.rwq_mem_size) = (send, receive);
        }
        Ok(())
    }
}
