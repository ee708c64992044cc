//! Intel Gaudi, as Habana's public libhbl sees it. The library defines no descriptor format, so there
//! is no data path: rings and registers are zeroed pages.

mod objects;
mod port;
mod qp;
mod session;

use super::{Companion, CqRing, Driver, NewCq, NewQp, Overrun, QpRings, Spec, choose_profile};
use crate::abi::Plain;
use crate::abi::hbl::*;
use crate::abi::verbs::IBV_QPT_RC;
use crate::nic::Core;
use crate::nic::port::Layer;
use crate::nic::qp::{Qp, QpAttr, Service};
use crate::sys::{Reply, require};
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
        let request: hbl_ibv_alloc_ucontext_req = call.whole_driver_request()?;
        // SAFETY: F_GETFL only reads a descriptor's flags, and reports a bad one.
        let accelerator = unsafe { libc::fcntl(request.core_fd, libc::F_GETFL) };
        require(accelerator >= 0, libc::EBADF)?;
        require(accelerator & libc::O_ACCMODE == libc::O_RDWR, libc::EINVAL)?;
        require(request.ports_mask & !ALL_PORTS == 0, libc::EINVAL)?;
        require(self.session.is_none(), libc::EBUSY)?;
        let ports = if request.ports_mask == 0 { ALL_PORTS } else { request.ports_mask };
        let cap_mask = if self.full { 3 } else { 0 };
        call.driver_output(hbl_ibv_alloc_ucontext_resp { ports_mask: ports, cap_mask }.bytes())?;
        self.session = Some(Session::new(call.context, ports, request.use_dvs != 0, self.full));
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
        require(qp.qp_type == IBV_QPT_RC && qp.flags == 0, libc::EOPNOTSUPP)?;
        Ok((Service::Rc, Box::new(NoDataPath)))
    }

    fn modify_qp(&mut self, core: &mut Core, call: &Call, qp: &mut Qp, next: &mut QpAttr) -> Reply {
        self.session()?.modify_qp(core, call, qp, next)
    }

    fn methods(&self) -> &'static [(u16, u16, &'static str)] {
        &[
            (HBL_IB_OBJECT_USR_FIFO, HBL_IB_METHOD_USR_FIFO_OBJ_CREATE, "create_usr_fifo"),
            (HBL_IB_OBJECT_USR_FIFO, HBL_IB_METHOD_USR_FIFO_OBJ_DESTROY, "destroy_usr_fifo"),
            (HBL_IB_OBJECT_ENCAP, HBL_IB_METHOD_ENCAP_CREATE, "create_encap"),
            (HBL_IB_OBJECT_ENCAP, HBL_IB_METHOD_ENCAP_DESTROY, "destroy_encap"),
            (HBL_IB_OBJECT_SET_PORT_EX, HBL_IB_METHOD_SET_PORT_EX, "set_port_ex"),
            (HBL_IB_OBJECT_QUERY_PORT, HBL_IB_METHOD_QUERY_PORT, "query_port_ex"),
        ]
    }

    fn method(&mut self, core: &mut Core, call: &Call) -> Reply {
        let session = self.session()?;
        let mut destroy = |kind, id| core.destroy(call.context, kind, call.handle(id)?).map(drop);
        match (call.object, call.method) {
            (HBL_IB_OBJECT_USR_FIFO, HBL_IB_METHOD_USR_FIFO_OBJ_DESTROY) => {
                destroy(FIFO, HBL_IB_ATTR_USR_FIFO_DESTROY_HANDLE)
            }
            (HBL_IB_OBJECT_ENCAP, HBL_IB_METHOD_ENCAP_DESTROY) => {
                destroy(ENCAPSULATION, HBL_IB_ATTR_ENCAP_DESTROY_HANDLE)
            }
            (HBL_IB_OBJECT_USR_FIFO, HBL_IB_METHOD_USR_FIFO_OBJ_CREATE) => {
                session.create_fifo(core, call)
            }
            (HBL_IB_OBJECT_ENCAP, HBL_IB_METHOD_ENCAP_CREATE) => {
                session.create_encapsulation(core, call)
            }
            (HBL_IB_OBJECT_SET_PORT_EX, HBL_IB_METHOD_SET_PORT_EX) => {
                let request: hbl_uapi_set_port_ex_in = call.whole_driver_request()?;
                session.port(core, request.port_num)?.set(&request)
            }
            (HBL_IB_OBJECT_QUERY_PORT, HBL_IB_METHOD_QUERY_PORT) => {
                let number = call.whole_driver_request::<hbl_uapi_query_port_in>()?.port_num;
                call.driver_output(session.port(core, number)?.describe(number as u8).bytes())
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
