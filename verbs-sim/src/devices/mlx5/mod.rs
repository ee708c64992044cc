//! NVIDIA ConnectX, as libmlx5 sees it. The rings are big-endian, and lie in the library's memory.

mod capabilities;
mod cq;
mod devx;
mod doorbells;
mod paths;
mod qp;
mod srq;
mod umr;
mod wqe;

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use super::{CqRing, Driver, NewCq, NewQp, QpRings, Spec, SrqRing, choose_profile};
use crate::abi::Plain;
use crate::abi::ioctl::UVERBS_OBJECT_DEVICE;
use crate::abi::mlx5::*;
use crate::dma::{Dma, Rights};
use crate::nic::Core;
use crate::nic::locked::Locked;
use crate::nic::port::{Address, Layer};
use crate::nic::qp::{Qp, QpAttr, Service, State};
use crate::sys::{Map, Reply, page_size, require};
use crate::uverbs::Call;
use crate::{Builder, Error, ObjectKind};
use capabilities::{PROFILES, Profile};
use devx::Devx;
use doorbells::Doorbells;
use paths::Paths;

const UAR: ObjectKind = ObjectKind::Vendor("uar");

/// The two methods of every device, and then those of one that offers DEVX.
const METHODS: &[(u16, u16, &str)] = &[
    (MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC, "alloc_uar"),
    (MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY, "destroy_uar"),
    (MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_OTHER, "devx_general_cmd"),
    (MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_QUERY_EQN, "query_eqn"),
    (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_CREATE, "create_devx_obj"),
    (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_MODIFY, "modify_devx_obj"),
    (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_QUERY, "query_devx_obj"),
    (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_DESTROY, "destroy_devx_obj"),
    (MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_REG, "reg_umem"),
    (MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_DEREG, "dereg_umem"),
];

struct Mlx5 {
    profile: Profile,
    offers_devx: bool,
    devx: Devx,
    paths: Paths,
    doorbells: Doorbells,
    /// Each context's page with the device's clock.
    clocks: Map<Dma>,
    /// The entry size of each CQ.
    entry_sizes: Map<u32>,
    /// The access key of each DC target, by handle.
    dc_keys: Map<u64>,
}

pub(super) fn create(options: &Builder) -> Result<(Box<dyn Driver>, Spec), Error> {
    let profile = choose_profile(options, PROFILES)?;
    let driver = Mlx5 {
        profile,
        offers_devx: options.devx,
        devx: Devx::default(),
        paths: Paths::new(options, profile.path_control),
        doorbells: Doorbells::default(),
        clocks: Map::default(),
        entry_sizes: Map::default(),
        dc_keys: Map::default(),
    };
    let spec = Spec { port_speed: options.port_speed, ..profile.spec(options.link) };
    Ok((Box::new(driver), if options.odp { capabilities::with_odp(spec) } else { spec }))
}

/// The two words through which the library tells the device of a queue's progress.
#[derive(Clone)]
struct DoorbellRecord(Dma);

impl DoorbellRecord {
    fn pin(locked: &mut Locked, call: &Call, handle: u32, address: u64) -> Reply<Self> {
        require(address.is_multiple_of(8), libc::EINVAL)?;
        locked.charge_record(call.context, handle, address)?;
        Dma::pin(address, 8, Rights::Write).map(Self)
    }

    fn word(&self, index: usize) -> u32 {
        u32::from_be(self.0.atomic_u32(index * 4).load(Ordering::Acquire))
    }
}

/// The device addresses rings in units of 64 bytes.
fn pin_ring(locked: &mut Locked, handle: u32, address: u64, len: usize) -> Reply<Dma> {
    require(len == 0 || address.is_multiple_of(64), libc::EINVAL)?;
    let ring = Dma::pin(address, len as u64, Rights::Write)?;
    locked.charge_ring(handle, address, len as u64).map(|()| ring)
}

impl Driver for Mlx5 {
    fn get_context(&mut self, core: &mut Core, call: &Call) -> Reply {
        let request: mlx5_ib_alloc_ucontext_req_v2 =
            call.driver_request(offset_of!(mlx5_ib_alloc_ucontext_req_v2, max_cqe_version))?;
        // libmlx5 always asks for DEVX, the only flag, and goes on without it if that is refused.
        let offered = if self.offers_devx { MLX5_IB_ALLOC_UCTX_DEVX } else { 0 };
        require(
            request.flags & !offered == 0 && request.lib_caps & MLX5_LIB_CAP_DYN_UAR != 0,
            libc::EOPNOTSUPP,
        )?;
        let mut response = self.profile.context(core, call.driver_room());
        if self.paths.ece != 0 {
            response.comp_mask |= MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE;
        }
        call.driver_output(response.bytes())?;

        // The library maps these two pages at offsets that spell their mmap commands.
        let (page, born) = (page_size() as u64, std::time::SystemTime::now() - core.born.elapsed());
        let context = core.context(call.context)?;
        let clock = context.share_at((MLX5_IB_MMAP_CORE_CLOCK << 8) * page, page)?;
        let epoch =
            born.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        let conversion =
            mlx5_ib_clock_info { nsec: epoch, mult: 1, mask: u64::MAX >> 1, ..Default::default() };
        context.share_at((MLX5_IB_MMAP_CLOCK_INFO << 8) * page, page)?.write(0, conversion.bytes());
        self.clocks.insert(context.handle, clock);
        if request.flags != 0 {
            self.devx.grant(call.context);
        }
        Ok(())
    }

    fn query_device(&mut self, _: &mut Core, call: &Call) -> Reply {
        call.driver_output(self.profile.device(call.driver_room()).bytes())
    }

    fn alloc_pd(&mut self, _: &mut Core, call: &Call, handle: u32) -> Reply {
        call.driver_output(&handle.to_ne_bytes())
    }

    /// The only flag asks for a data-direct device, and there is none.
    fn register_dmabuf(&mut self, call: &Call) -> Reply {
        require(call.flags(MLX5_IB_ATTR_REG_DMABUF_MR_ACCESS_FLAGS)? == 0, libc::EINVAL)
    }

    /// Only RoCE asks the kernel, for the peer's MAC address.
    fn create_ah(&mut self, _: &mut Core, call: &Call, _: u32, _: u32, to: &Address) -> Reply {
        let dmac = [2, 0, 0x5e, 0, to.gid[14], to.gid[15]];
        let response_length = offset_of!(mlx5_ib_create_ah_resp, _reserved) as u32;
        call.driver_output(
            mlx5_ib_create_ah_resp { response_length, dmac, _reserved: [0; 6] }.bytes(),
        )
    }

    fn create_cq(
        &mut self,
        core: &mut Core,
        call: &Call,
        cq: &mut NewCq,
    ) -> Reply<Box<dyn CqRing>> {
        self.new_cq(&mut core.locked, call, cq)
    }

    fn create_srq(
        &mut self,
        core: &mut Core,
        call: &Call,
        handle: u32,
        max_wr: u32,
        max_sge: u32,
    ) -> Reply<Box<dyn SrqRing>> {
        srq::create(&mut core.locked, call, handle, max_wr, max_sge)
    }

    fn create_qp(
        &mut self,
        core: &mut Core,
        call: &Call,
        qp: &mut NewQp,
    ) -> Reply<(Service, Box<dyn QpRings>)> {
        self.new_qp(&mut core.locked, call, qp, core.spec.layer == Layer::Ethernet)
    }

    fn modify_qp(&mut self, _: &mut Core, call: &Call, qp: &mut Qp, next: &mut QpAttr) -> Reply {
        let request: mlx5_ib_modify_qp = call.driver_request(0)?;
        require(request.comp_mask == 0, libc::EOPNOTSUPP)?;
        if qp.attr.state < State::Rts && next.state >= State::Rts {
            self.doorbells.restart(qp.handle);
        }
        self.paths.choose(qp, next);
        next.dc_key = self.dc_keys.get(&qp.handle).copied().unwrap_or(0);
        let dctn = if qp.service == Service::Dct { qp.number } else { 0 };
        let response = mlx5_ib_modify_qp_resp {
            response_length: offset_of!(mlx5_ib_modify_qp_resp, _reserved) as u32,
            dctn,
            ece_options: self.paths.accept_ece(request.ece_options),
            _reserved: 0,
        };
        call.driver_output(response.bytes())
    }

    fn methods(&self) -> &'static [(u16, u16, &'static str)] {
        if self.offers_devx { METHODS } else { &METHODS[..2] }
    }

    fn method(&mut self, core: &mut Core, call: &Call) -> Reply {
        match (call.object, call.method) {
            (MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC) => {
                let kind = call.number(MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE)?;
                let is_blueflame = kind == MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF && self.profile.blueflame;
                require(is_blueflame || kind == MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC, libc::EOPNOTSUPP)?;
                let handle = core.objects.add(call.context, UAR, 2048, &[])?;
                let (offset, page) = core.context(call.context)?.share(page_size() as u64)?;
                let id = self.doorbells.add_page(call.context, handle, page);
                call.set_handle(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, handle)?;
                call.output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, &offset.to_ne_bytes())?;
                call.output(
                    MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH,
                    &(page_size() as u32).to_ne_bytes(),
                )?;
                call.output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, &id.to_ne_bytes())
            }
            (MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY) => core
                .destroy(call.context, UAR, call.handle(MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE)?)
                .map(drop),
            (UVERBS_OBJECT_DEVICE, MLX5_IB_METHOD_GET_DATA_DIRECT_SYSFS_PATH) => Err(libc::ENODEV),
            _ if self.offers_devx => self.devx_method(core, call),
            _ => Err(libc::EPROTONOSUPPORT),
        }
    }

    fn destroyed(&mut self, handle: u32) {
        self.doorbells.forget(handle);
        self.devx.forget(handle);
        self.clocks.remove(&handle);
        self.entry_sizes.remove(&handle);
        self.dc_keys.remove(&handle);
    }

    fn poll(&mut self, core: &mut Core) {
        for clock in self.clocks.values() {
            clock.atomic_u64(0).store(core.clock.to_be(), Ordering::Release);
        }
        self.doorbells.poll(core);
    }
}
