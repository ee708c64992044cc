//! CQs, user FIFOs and encapsulations.

use super::port::{CQS, ENCAPSULATIONS, FIFOS, Pool};
use super::session::Session;
use crate::ObjectKind;
use crate::abi::Plain;
use crate::abi::hbl::*;
use crate::devices::NewCq;
use crate::dma::{Dma, Rights};
use crate::nic::Core;
use crate::sys::{Reply, require};
use crate::uverbs::Call;

pub(super) const FIFO: ObjectKind = ObjectKind::Vendor("user FIFO");
pub(super) const ENCAPSULATION: ObjectKind = ObjectKind::Vendor("encapsulation");

const CQE_BYTES: u32 = 16;
const MAX_TUNNEL_HEADER: u32 = 32;

impl Session {
    /// Whether a request's type byte asks for congestion control.
    fn wants_congestion_control(&self, kind: u8) -> Reply<bool> {
        require(kind <= self.has_congestion_control.into(), libc::EINVAL).map(|()| kind == 1)
    }

    pub fn create_cq(&mut self, core: &mut Core, call: &Call, cq: &mut NewCq) -> Reply {
        const EVERY_PORT: u8 = 1;
        let request: hbl_ibv_create_cq_req = call.whole_driver_request()?;
        let (pool, last) = match self.wants_congestion_control(request.cq_type)? {
            true => (Pool::CongestionCq, 0),
            false => (Pool::Cq, CQS - 1),
        };
        cq.entries = cq.entries.max(4);
        let (ports_mask, size) = (self.ports_mask, cq.entries * CQE_BYTES);
        let mut on_port = |port| {
            let number = self.take(core, cq.handle, (port, pool), 0..=last)?;
            Reply::Ok(hbl_ibv_port_create_cq_resp {
                mem_handle: self.share(core, size)?,
                pi_handle: self.share_page(core)?,
                regs_handle: self.share_registers(core)?,
                regs_offset: 0x180,
                cq_num: number,
                cq_size: size,
                _reserved: 0,
            })
        };
        if request.flags & EVERY_PORT == 0 {
            return call.driver_output(on_port(request.port_num)?.bytes());
        }
        // An empty record, and then one for each port number from 0.
        let empty = hbl_ibv_port_create_cq_resp::default();
        let mut records = empty.bytes().to_vec();
        for port in 0..=ports_mask.ilog2() {
            let record = if ports_mask >> port & 1 != 0 { on_port(port)? } else { empty };
            records.extend(record.bytes());
        }
        call.driver_output(&records)
    }

    pub fn create_fifo(&mut self, core: &mut Core, call: &Call) -> Reply {
        let request: hbl_uapi_usr_fifo_create_in = call.whole_driver_request()?;
        self.wants_congestion_control(request.mode)?;
        let wanted = match request.usr_fifo_num_hint {
            0 => 1..=FIFOS,
            hint => hint..=hint.min(FIFOS),
        };
        let handle = core.objects.add(call.context, FIFO, u32::MAX, &[])?;
        let number = self.take(core, handle, (request.port_num, Pool::Fifo), wanted)?;
        let response = hbl_uapi_usr_fifo_create_out {
            ci_handle: self.share_page(core)?,
            regs_handle: self.share_registers(core)?,
            usr_fifo_num: number,
            regs_offset: number % 2 * 0x80,
            size: 256,
            bp_thresh: 128,
        };
        call.driver_output(response.bytes())?;
        call.set_handle(HBL_IB_ATTR_USR_FIFO_CREATE_HANDLE, handle)
    }

    pub fn create_encapsulation(&mut self, core: &mut Core, call: &Call) -> Reply {
        let request: hbl_uapi_encap_create_in = call.whole_driver_request()?;
        let (kind, header_len) = (request.encap_type, request.tnl_hdr_size);
        require(kind <= 2, libc::EINVAL)?;
        // Type 0 has no tunnel, and its header is ignored.
        if kind != 0 {
            require(header_len <= MAX_TUNNEL_HEADER, libc::EINVAL)?;
            Dma::pin(request.tnl_hdr_ptr, header_len.into(), Rights::Read)?;
        }
        let handle = core.objects.add(call.context, ENCAPSULATION, u32::MAX, &[])?;
        let place = (request.port_num, Pool::Encapsulation);
        let number = self.take(core, handle, place, 0..=ENCAPSULATIONS - 1)?;
        call.driver_output(&number.to_ne_bytes())?;
        call.set_handle(HBL_IB_ATTR_ENCAP_CREATE_HANDLE, handle)
    }
}
