//! AWS EFA, as libefa sees it. The rings are little-endian, and the library maps them.

mod capabilities;
mod counters;
mod cq;
mod cq_doorbell;
mod peers;
mod qp;
mod qp_doorbells;
mod trap;

use std::sync::{Arc, Mutex};

use super::{CqRing, Driver, NewCq, NewQp, QpRings, Spec, choose_profile};
use crate::abi::Plain;
use crate::abi::efa::*;
use crate::abi::ioctl::*;
use crate::nic::Core;
use crate::nic::events::CQ_ERROR;
use crate::nic::port::Address;
use crate::nic::qp::{Qp, QpAttr, Service, State};
use crate::sys::{Map, Reply, lock, require};
use crate::uverbs::Call;
use crate::{Builder, Error, ObjectKind};
use capabilities::{COUNTERS, PROFILES, Profile, READ, WRITE};
use counters::{Counters, DEFAULT_MAX_VALUE};
use cq_doorbell::CqDoorbell;
use peers::Peers;
use qp_doorbells::Doorbells;
use trap::Trap;

struct Efa {
    profile: Profile,
    peers: Arc<Mutex<Peers>>,
    counters: Counters,
    /// By handle.
    qp_doorbells: Map<Arc<Doorbells>>,
    cq_doorbells: Map<Arc<CqDoorbell>>,
    /// By the handle of a QP or a CQ, if the device traps doorbells.
    traps: Option<Map<Trap>>,
}

pub(super) fn create(options: &Builder) -> Result<(Box<dyn Driver>, Spec), Error> {
    let mut profile = choose_profile(options, PROFILES)?;
    if profile.has(READ) {
        profile.max_rdma = options.max_rdma_size.unwrap_or(profile.max_rdma);
    }
    let driver = Efa {
        profile,
        peers: Arc::default(),
        counters: Counters::new(options.counter_max.unwrap_or(DEFAULT_MAX_VALUE)),
        qp_doorbells: Map::default(),
        cq_doorbells: Map::default(),
        traps: (options.trap_doorbells && trap::is_available()).then(Map::default),
    };
    Ok((Box::new(driver), profile.spec()))
}

impl Efa {
    /// Traps the doorbells of a QP and of its CQs, which the library has mapped by now.
    fn trap_doorbells(&mut self, qp: &Qp) -> Reply {
        let Some(traps) = &mut self.traps else { return Ok(()) };
        for handle in [qp.handle, qp.send_cq, qp.recv_cq] {
            if !traps.contains_key(&handle) {
                let of_qp = self.qp_doorbells.get(&handle).map(Doorbells::trap);
                let trap = of_qp.or_else(|| self.cq_doorbells.get(&handle).map(CqDoorbell::trap));
                traps.extend(trap.transpose()?.map(|trap| (handle, trap)));
            }
        }
        Ok(())
    }

    /// Names the interconnect by which each kind of traffic reaches a region. There is only one.
    fn query_region(&self, core: &mut Core, call: &Call) -> Reply {
        core.objects.get(
            call.context,
            ObjectKind::MemoryRegion,
            call.handle(EFA_IB_ATTR_QUERY_MR_HANDLE)?,
        )?;
        let has = |capability| u16::from(self.profile.has(capability));
        call.output(
            EFA_IB_ATTR_QUERY_MR_RESP_IC_ID_VALIDITY,
            &(1 | has(READ) << 1 | has(WRITE) << 2).to_ne_bytes(),
        )?;
        (EFA_IB_ATTR_QUERY_MR_RESP_RECV_IC_ID..=EFA_IB_ATTR_QUERY_MR_RESP_RDMA_RECV_IC_ID)
            .try_for_each(|id| call.output(id, &[]))
    }
}

impl Driver for Efa {
    fn get_context(&mut self, _core: &mut Core, call: &Call) -> Reply {
        // The library must know of the doorbell's batch limit and of the shortest send queue.
        let needed =
            EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_TX_BATCH | EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_MIN_SQ_WR;
        let request: efa_ibv_alloc_ucontext_cmd = call.driver_request(0)?;
        require(request.supported_caps & needed == needed, libc::EOPNOTSUPP)?;
        call.driver_output(self.profile.context().bytes())
    }

    fn query_device(&mut self, _core: &mut Core, call: &Call) -> Reply {
        call.driver_output(self.profile.device().bytes())
    }

    fn alloc_pd(&mut self, _core: &mut Core, call: &Call, handle: u32) -> Reply {
        let response = efa_ibv_alloc_pd_resp { pdn: handle as u16, ..Default::default() };
        call.driver_output(response.bytes())
    }

    fn create_ah(
        &mut self,
        _core: &mut Core,
        call: &Call,
        handle: u32,
        pd: u32,
        to: &Address,
    ) -> Reply {
        // Without a global route the kernel passes on a GID of zeroes, which the device refuses.
        require(to.global && to.gid != [0; 16], libc::EINVAL)?;
        let number = lock(&self.peers).add(handle, pd, to.gid);
        let response = efa_ibv_create_ah_resp { efa_address_handle: number, ..Default::default() };
        call.driver_output(response.bytes())
    }

    fn create_cq(
        &mut self,
        core: &mut Core,
        call: &Call,
        cq: &mut NewCq,
    ) -> Reply<Box<dyn CqRing>> {
        cq::create(self, core, call, cq)
    }

    fn create_qp(
        &mut self,
        core: &mut Core,
        call: &Call,
        qp: &mut NewQp,
    ) -> Reply<(Service, Box<dyn QpRings>)> {
        qp::create(self, core, call, qp)
    }

    fn modify_qp(
        &mut self,
        _core: &mut Core,
        _call: &Call,
        qp: &mut Qp,
        next: &mut QpAttr,
    ) -> Reply {
        if qp.attr.state == State::Reset {
            // Programs cannot set the timers: a silent peer is given up after eight waits of
            // 67 ms, and one without a receive is tried every 1.28 ms, by default for ever.
            (next.timeout, next.retry_count, next.min_rnr_timer, next.rnr_retry) = (14, 7, 14, 7);
        }
        self.trap_doorbells(qp)
    }

    fn methods(&self) -> &'static [(u16, u16, &'static str)] {
        &[
            (UVERBS_OBJECT_MR, EFA_IB_METHOD_MR_QUERY, "query_mr"),
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_COMP_CNTR_CAPS, "query_comp_cntr_caps"),
            (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_ATTACH_COMP_CNTR, "attach_comp_cntr"),
            (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_CREATE, "create_comp_cntr"),
            (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_DESTROY, "destroy_comp_cntr"),
            (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_MODIFY, "modify_comp_cntr"),
        ]
    }

    fn method(&mut self, core: &mut Core, call: &Call) -> Reply {
        match (call.object, call.method) {
            (UVERBS_OBJECT_MR, EFA_IB_METHOD_MR_QUERY) => self.query_region(core, call),
            _ if self.profile.has(COUNTERS) => self.counters.method(core, call),
            _ => Err(libc::EPROTONOSUPPORT),
        }
    }

    fn destroyed(&mut self, handle: u32) {
        lock(&self.peers).remove(handle);
        self.counters.forget(handle);
        self.qp_doorbells.remove(&handle);
        self.cq_doorbells.remove(&handle);
        if let Some(traps) = &mut self.traps {
            traps.remove(&handle);
        }
    }

    fn poll(&mut self, core: &mut Core) {
        self.counters.publish_late();
        for doorbells in self.qp_doorbells.values() {
            if doorbells.look(core.trace.as_mut()) {
                core.ring(doorbells.qp);
            }
        }
        for (&handle, doorbell) in &self.cq_doorbells {
            let found = doorbell.look(handle, core.trace.as_mut());
            if found.overrun
                && let Some(cq) = core.cqs.get_mut(&handle)
                && !std::mem::replace(&mut cq.overrun, true)
            {
                core.raise(handle, CQ_ERROR);
            }
            if found.armed {
                core.notify(handle);
            }
        }
    }
}
