//! CQs, user FIFOs and encapsulations.

use super::port::{CQS, ENCAPSULATIONS, FIFOS, Pool};
use super::session::Session;
use crate::ObjectKind;
use crate::devices::NewCq;
use crate::dma::{Dma, Rights};
use crate::nic::Core;
use crate::sys::{Fields, Record, Reply, require};
use crate::uverbs::Call;

pub(super) const FIFO: ObjectKind = ObjectKind::Vendor("user FIFO");
pub(super) const ENCAPSULATION: ObjectKind = ObjectKind::Vendor("encapsulation");

/// The attribute in which a new FIFO's or encapsulation's handle goes back.
const NEW_HANDLE: u16 = 0x1002;
const CQ_RECORD: usize = 40;
const CQE_BYTES: u32 = 16;
const MAX_TUNNEL_HEADER: u32 = 32;

impl Session {
    /// Whether a request's type byte asks for congestion control.
    fn wants_congestion_control(&self, kind: u8) -> Reply<bool> {
        require(kind <= self.has_congestion_control.into(), libc::EINVAL).map(|()| kind == 1)
    }

    pub fn create_cq(&mut self, core: &mut Core, call: &Call, cq: &mut NewCq) -> Reply {
        const EVERY_PORT: u8 = 1;
        let request = call.driver_input(8)?;
        let (pool, last) = match self.wants_congestion_control(request.u8(4))? {
            true => (Pool::CongestionCq, 0),
            false => (Pool::Cq, CQS - 1),
        };
        cq.entries = cq.entries.max(4);
        let (ports_mask, size) = (self.ports_mask, cq.entries * CQE_BYTES);
        let mut on_port = |port| {
            let number = self.take(core, cq.handle, (port, pool), 0..=last)?;
            let mut record = Record::<CQ_RECORD>::new();
            record.u64(0, self.share(core, size)?).u64(8, self.share_page(core)?);
            record.u64(16, self.share_registers(core)?).u32(24, 0x180);
            Reply::Ok(record.u32(28, number).u32(32, size).0)
        };
        if request.u8(5) & EVERY_PORT == 0 {
            return call.driver_output(&on_port(request.u32(0))?);
        }
        // An empty record, and then one for each port number from 0.
        let mut records = vec![[0; CQ_RECORD]];
        for port in 0..=ports_mask.ilog2() {
            records.push(if ports_mask >> port & 1 != 0 { on_port(port)? } else { [0; CQ_RECORD] });
        }
        call.driver_output(records.as_flattened())
    }

    pub fn create_fifo(&mut self, core: &mut Core, call: &Call) -> Reply {
        let request = call.driver_input(24)?;
        self.wants_congestion_control(request.u8(16))?;
        let wanted = match request.u32(12) {
            0 => 1..=FIFOS,
            hint => hint..=hint.min(FIFOS),
        };
        let handle = core.objects.add(call.context, FIFO, u32::MAX, &[])?;
        let number = self.take(core, handle, (request.u32(0), Pool::Fifo), wanted)?;
        let mut response = Record::<32>::new();
        response.u64(0, self.share_page(core)?).u64(8, self.share_registers(core)?);
        // The number, the register's offset, the size and the back-pressure threshold.
        response.u32(16, number).u32(20, number % 2 * 0x80).u32(24, 256).u32(28, 128);
        call.driver_output(&response.0)?;
        call.set_handle(NEW_HANDLE, handle)
    }

    pub fn create_encapsulation(&mut self, core: &mut Core, call: &Call) -> Reply {
        let request = call.driver_input(32)?;
        let (kind, header_len) = (request.u8(24), request.u32(8));
        require(kind <= 2, libc::EINVAL)?;
        // Type 0 has no tunnel, and its header is ignored.
        if kind != 0 {
            require(header_len <= MAX_TUNNEL_HEADER, libc::EINVAL)?;
            Dma::pin(request.u64(0), header_len.into(), Rights::Read)?;
        }
        let handle = core.objects.add(call.context, ENCAPSULATION, u32::MAX, &[])?;
        let place = (request.u32(12), Pool::Encapsulation);
        let number = self.take(core, handle, place, 0..=ENCAPSULATIONS - 1)?;
        call.driver_output(&number.to_ne_bytes())?;
        call.set_handle(NEW_HANDLE, handle)
    }
}
