//! Intel Gaudi, as Habana's public libhbl sees it. Command layouts are those of `hbl-abi.h` and
//! `hbl_user_ioctl_verbs.h`. The library defines no descriptor format, so there is no data path:
//! rings and registers are zeroed pages.

mod objects;
mod port;
mod qp;
mod session;

use super::{Companion, CqRing, Driver, NewCq, NewQp, Overrun, QpRings, Spec, choose_profile};
use crate::nic::Core;
use crate::nic::port::Layer;
use crate::nic::qp::{Qp, QpAttr, Service};
use crate::sys::{Fields, Record, Reply, require};
use crate::transport::Completion;
use crate::uverbs::Call;
use crate::{Builder, Error};
use objects::{ENCAPSULATION, FIFO};
use port::{CQS, MAX_CQ_ENTRIES, MAX_QPS, MAX_QUEUE_ENTRIES, PORTS};
use session::{ALL_PORTS, Session};

/// Whether the device has mappable registers and congestion control.
const PROFILES: &[(&str, bool)] = &[("gaudi2", true), ("minimal", false)];

struct Hbl {
    full: bool,
    session: Option<Session>,
}

pub(super) fn create(options: &Builder) -> Result<(Box<dyn Driver>, Spec), Error> {
    let driver = Hbl { full: choose_profile(options, PROFILES)?, session: None };
    let spec = Spec {
        name_prefix: "hbl_",
        kernel_driver: "habanalabs",
        driver_id: 21,
        companion: Some(Companion { library: "libhbl", path: "/dev/accel/accel" }),
        // `IBV_NODE_UNSPECIFIED`.
        node_type: 7,
        pci_vendor: 0x1da3,
        pci_device: 0x1020,
        vendor_id: 0x1da3,
        layer: Layer::Ethernet,
        ports: Some(PORTS),
        mtu_8192: true,
        width_and_speed: (2, 32),
        comp_vectors: 1,
        max_message: 1 << 30,
        // One more than a context may have, so that the driver refuses the second itself.
        max_pd: 2,
        max_cq: (CQS + 1) * u32::from(PORTS) + 1,
        max_cqe: MAX_CQ_ENTRIES,
        max_qp: MAX_QPS * u32::from(PORTS),
        max_qp_wr: MAX_QUEUE_ENTRIES,
        max_sge: 1,
        max_rd_atomic: u8::MAX,
        // These are mere handles. They lie beyond every hardware number, so that a program cannot
        // get away with taking one for the other.
        qp_numbers: 1 << 16..1 << 24,
        ..Spec::default()
    };
    Ok((Box::new(driver), spec))
}

struct NoDataPath;

impl CqRing for NoDataPath {
    fn push(&mut self, _completion: &Completion, _clock: u64) -> Result<(), Overrun> {
        Err(Overrun)
    }
}

impl QpRings for NoDataPath {}

impl Hbl {
    fn session(&mut self) -> Reply<&mut Session> {
        self.session.as_mut().ok_or(libc::EIO)
    }
}

impl Driver for Hbl {
    fn get_context(&mut self, _core: &mut Core, call: &Call) -> Reply {
        let request = call.driver_input(16)?;
        // SAFETY: F_GETFL only reads a descriptor's flags, and reports a bad one.
        let accelerator = unsafe { libc::fcntl(request.u32(8) as i32, libc::F_GETFL) };
        require(accelerator >= 0, libc::EBADF)?;
        require(accelerator & libc::O_ACCMODE == libc::O_RDWR, libc::EINVAL)?;
        require(request.u64(0) & !ALL_PORTS == 0, libc::EINVAL)?;
        require(self.session.is_none(), libc::EBUSY)?;
        let ports = if request.u64(0) == 0 { ALL_PORTS } else { request.u64(0) };
        let capabilities = if self.full { 3 } else { 0 };
        call.driver_output(&Record::<16>::new().u64(0, ports).u64(8, capabilities).0)?;
        self.session = Some(Session::new(call.context, ports, request.u8(12) != 0, self.full));
        Ok(())
    }

    fn alloc_pd(&mut self, _core: &mut Core, call: &Call, handle: u32) -> Reply {
        let pd = self.session()?.pd.get_or_insert(handle);
        require(*pd == handle, libc::ESRCH)?;
        call.driver_output(&handle.to_ne_bytes())
    }

    fn create_cq(
        &mut self,
        core: &mut Core,
        call: &Call,
        cq: &mut NewCq,
    ) -> Reply<Box<dyn CqRing>> {
        self.session()?.create_cq(core, call, cq)?;
        Ok(Box::new(NoDataPath))
    }

    fn create_qp(
        &mut self,
        _core: &mut Core,
        _call: &Call,
        qp: &mut NewQp,
    ) -> Reply<(Service, Box<dyn QpRings>)> {
        const RC: u32 = 2;
        require(qp.qp_type == RC && qp.flags == 0, libc::EOPNOTSUPP)?;
        Ok((Service::Rc, Box::new(NoDataPath)))
    }

    fn modify_qp(&mut self, core: &mut Core, call: &Call, qp: &mut Qp, next: &mut QpAttr) -> Reply {
        self.session()?.modify_qp(core, call, qp, next)
    }

    fn method(&mut self, core: &mut Core, call: &Call) -> Reply {
        const HANDLE: u16 = 0x1000;
        let session = self.session()?;
        let mut destroy = |kind| core.destroy(call.context, kind, call.handle(HANDLE)?).map(drop);
        match (call.object, call.method) {
            (0x1000, 0x1001) => destroy(FIFO),
            (0x1004, 0x1001) => destroy(ENCAPSULATION),
            (0x1000, 0x1000) => session.create_fifo(core, call),
            (0x1004, 0x1000) => session.create_encapsulation(core, call),
            (0x1001, 0x1000) => {
                let request = call.driver_input(192)?;
                session.port(core, request.u32(172))?.set(&request)
            }
            (0x1002, 0x1001) => {
                let number = call.driver_input(8)?.u32(0);
                call.driver_output(&session.port(core, number)?.describe(number as u8))
            }
            _ => Err(libc::EPROTONOSUPPORT),
        }
    }

    fn destroyed(&mut self, handle: u32) {
        self.session.take_if(|session| session.context == handle);
        if let Some(session) = &mut self.session {
            session.release(handle);
        }
    }
}
