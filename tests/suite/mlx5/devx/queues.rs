//! A CQ and an RC queue pair that commands create in UMEMs.

use super::{NUMBER, command};
use crate::fixture::Released;
use rdma_verbs::mlx5::devx::{self, Field, Object, Uar, UarKind, Umem, Uses};
use rdma_verbs::prelude::*;
use rdma_verbs::{Block, Result, Transport};

const CREATE_CQ: u64 = 0x400;
const CREATE_QP: u64 = 0x500;
const RST2INIT_QP: u64 = 0x502;
const INIT2RTR_QP: u64 = 0x503;
const RTR2RTS_QP: u64 = 0x504;

const fn cqc(offset: usize, width: u32) -> Field {
    Field::new(0x80 + offset, width)
}

pub(super) const fn qpc(offset: usize, width: u32) -> Field {
    Field::new(0xc0 + offset, width)
}

const fn path(offset: usize, width: u32) -> Field {
    qpc(0xc0 + offset, width)
}

const CQ_UMEM_ID: Field = Field::new(0x2c0, 32);
const CQ_DBR_UMEM_ID: Field = cqc(0x20, 32);
const LOG_CQ_SIZE: Field = cqc(0x63, 5);
const CQ_UAR_PAGE: Field = cqc(0x68, 24);
const C_EQN: Field = cqc(0xb8, 8);
const CQ_DBR_ADDR: Field = cqc(0x1c0, 64);

const WQ_UMEM_ID: Field = Field::new(0x840, 32);
pub(super) const PD: Field = qpc(0x28, 24);
const MTU: Field = qpc(0x40, 3);
const LOG_MSG_MAX: Field = qpc(0x43, 5);
const LOG_RQ_SIZE: Field = qpc(0x49, 4);
pub(super) const LOG_SQ_SIZE: Field = qpc(0x51, 4);
const UAR_PAGE: Field = qpc(0x68, 24);
pub(super) const REMOTE_QPN: Field = qpc(0xa8, 24);
const RETRY_COUNT: Field = qpc(0x38d, 3);
const RNR_RETRY: Field = qpc(0x390, 3);
const CQN_SND: Field = qpc(0x3e8, 24);
const RWE: Field = qpc(0x491, 1);
const NEXT_RCV_PSN: Field = qpc(0x4a8, 24);
const CQN_RCV: Field = qpc(0x4e8, 24);
const DBR_ADDR: Field = qpc(0x500, 64);
const DBR_UMEM_ID: Field = qpc(0x720, 32);

const RLID: Field = path(0x30, 16);
const ACK_TIMEOUT: Field = path(0x40, 5);
const SRC_ADDR_INDEX: Field = path(0x48, 8);
const RGID: [Field; 2] = [path(0x80, 64), path(0xc0, 64)];
const VHCA_PORT_NUM: Field = path(0x128, 8);

/// Every ring has this many entries. The queue pair's has receives of 16 bytes, and then sends of 64.
pub(super) const ENTRIES: u32 = 4;
/// Where in its UMEM each queue has its doorbell record.
pub(super) const RECORD: u32 = 2048;

/// A page in a UMEM, and a flag that is raised when the library lets go of it.
fn memory(context: &Context) -> Result<(Umem, Released)> {
    let (pages, released) = (Block::pages(4096)?, Released::default());
    let start = std::ptr::NonNull::new(pages.as_ptr()).expect("a block has an address");
    // SAFETY: the fresh pages go with the new block, and nothing else points into them.
    let block = unsafe { Block::from_raw(start, 4096, (pages, released.on_drop())) };
    Ok((Umem::new(context, block)?, released))
}

/// Creates an object, and returns its number too.
///
/// # Safety
/// As for [`Object::create`].
unsafe fn create(context: &Context, input: &[u8], uses: Uses) -> Result<(Object, u32)> {
    let mut output = [0; 16];
    // SAFETY: the caller's promise.
    let object = unsafe { Object::create(context, input, &mut output, uses) }?;
    Ok((object, NUMBER.get(&output) as u32))
}

pub struct Queues {
    pub qp: Object,
    pub qp_num: u32,
    pub cq: Object,
    cq_num: u32,
    pub qp_memory: Umem,
    pub cq_memory: Umem,
    pub uar: Uar,
    /// Of the queue pair's memory, and of the CQ's.
    pub released: [Released; 2],
}

impl Queues {
    pub fn new(pd: &Pd, kind: UarKind) -> Result<Self> {
        let context = pd.context();
        let uar = Uar::new(context, kind)?;
        let ((qp_memory, qp_released), (cq_memory, cq_released)) =
            (memory(context)?, memory(context)?);
        // SAFETY: the ring is in the UMEM, which no queue uses yet. An entry of ones is an unused one.
        unsafe { cq_memory.as_ptr().write_bytes(0xff, 64 * ENTRIES as usize) };
        let fields = [
            (CQ_UMEM_ID, cq_memory.id()),
            (CQ_DBR_UMEM_ID, cq_memory.id()),
            (CQ_DBR_ADDR, RECORD),
            (LOG_CQ_SIZE, ENTRIES.ilog2()),
            (CQ_UAR_PAGE, uar.page_id()),
            (C_EQN, devx::eq_number(context, 0)?),
        ];
        let uses = Uses::new().umem(&cq_memory).uar(&uar);
        // SAFETY: the command names only those two, and the event queue, which is the kernel's.
        let (cq, cq_num) = unsafe { create(context, &command(CREATE_CQ, &fields), uses) }?;
        let (qp, qp_num) = new_qp(pd, (cq_num, Uses::new().object(&cq)), &qp_memory, &uar, &[])?;
        let released = [qp_released, cq_released];
        Ok(Self { qp, qp_num, cq, cq_num, qp_memory, cq_memory, uar, released })
    }

    /// A second queue pair on the same CQ and memory, with other values in some fields.
    pub(super) fn variant(&self, pd: &Pd, changes: &[(Field, u32)]) -> Result<(Object, u32)> {
        new_qp(pd, (self.cq_num, Uses::new().object(&self.cq)), &self.qp_memory, &self.uar, changes)
    }

    /// Takes the queue pair to RTS on port 1, and returns its endpoint.
    pub fn connect(&self, peer: &Endpoint) -> Result<Endpoint> {
        let context = self.qp.context();
        let (port, gid) = (context.query_port(1)?, context.default_gid(1)?);
        let step =
            |opcode, fields: &[_]| command(opcode, &[fields, &[(NUMBER, self.qp_num)]].concat());
        let to_init = step(RST2INIT_QP, &[(VHCA_PORT_NUM, 1), (RWE, 1)]);
        let mut to_rtr = step(
            INIT2RTR_QP,
            &[
                (MTU, peer.mtu().raw()),
                (LOG_MSG_MAX, 30),
                (REMOTE_QPN, peer.qp_num()),
                (NEXT_RCV_PSN, peer.psn()),
                (RLID, peer.lid().into()),
                (SRC_ADDR_INDEX, gid.index),
            ],
        );
        let remote = u128::from_be_bytes(peer.gid().octets());
        RGID[0].set(&mut to_rtr, (remote >> 64) as u64);
        RGID[1].set(&mut to_rtr, remote as u64);
        let to_rts = step(RTR2RTS_QP, &[(ACK_TIMEOUT, 18), (RETRY_COUNT, 6), (RNR_RETRY, 7)]);
        for input in [to_init, to_rtr, to_rts] {
            // SAFETY: the commands name only the queue pair itself.
            unsafe { self.qp.modify(&input, &mut [0; 16]) }?;
        }
        let own = Endpoint::new(Transport::Rc, self.qp_num).with_lid(port.lid);
        Ok(if peer.needs_gid() { own.with_gid(gid.gid) } else { own })
    }

    /// Closes everything, and stops at the first error.
    pub fn close(self) -> Result<()> {
        self.qp.close()?;
        self.cq.close()?;
        self.qp_memory.close()?;
        self.cq_memory.close()?;
        self.uar.close()
    }
}

/// An RC queue pair that completes to a CQ, which is given by its number and by what holds it.
pub(super) fn new_qp(
    pd: &Pd,
    (cq_num, cq): (u32, Uses),
    memory: &Umem,
    uar: &Uar,
    changes: &[(Field, u32)],
) -> Result<(Object, u32)> {
    let fields = [
        (PD, devx::pd_number(pd)?),
        (CQN_SND, cq_num),
        (CQN_RCV, cq_num),
        (UAR_PAGE, uar.page_id()),
        (LOG_RQ_SIZE, ENTRIES.ilog2()),
        (LOG_SQ_SIZE, ENTRIES.ilog2()),
        (WQ_UMEM_ID, memory.id()),
        (DBR_UMEM_ID, memory.id()),
        (DBR_ADDR, RECORD),
    ];
    let input = command(CREATE_QP, &[&fields, changes].concat());
    // SAFETY: the command names only what it uses, and no library polls the CQ.
    unsafe { create(pd.context(), &input, cq.pd(pd).umem(memory).uar(uar)) }
}
