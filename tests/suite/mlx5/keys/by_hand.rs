//! libmlx5's own calls for indirect keys, without any of our checks.
//!
//! Only a simulated device may be given these: they name memory by bare numbers.

use super::super::c;
use crate::fixture::*;
use crate::harness::{Env, Result, eventually};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{Sge, Wc};
use rdma_verbs::sys::*;
use rdma_verbs::{Cq, Qp, RemoteKey};
use std::ffi::{c_int, c_void};

/// `MLX5DV_MKEY_INIT_ATTR_FLAGS_UPDATE_TAG`.
pub const UPDATE_TAG: u32 = 8;
/// `MLX5DV_MKEY_INIT_ATTR_FLAGS_REMOTE_INVALIDATE`.
pub const REMOTE_INVALIDATE: u32 = 16;

/// `mlx5dv_mr_interleaved`: address, count, skip and lkey.
#[repr(C)]
pub struct Interleaved(pub u64, pub u32, pub u32, pub u32);

/// `mlx5dv_mkey_init_attr`: domain, flags and entries.
#[repr(C)]
struct KeyInit(*mut c_void, u32, u16);

/// `mlx5dv_qp_init_attr`.
#[repr(C)]
#[derive(Default)]
struct VendorInit {
    comp_mask: u64,
    create_flags: u32,
    dc_init_attr: [u64; 2],
    send_ops_flags: u64,
}

/// The start of `mlx5dv_qp_ex`.
#[repr(C)]
struct VendorQp {
    _before: [u64; 2],
    wr_mr_interleaved: unsafe extern "C" fn(*mut Self, *mut u32, u32, u32, u16, *const Interleaved),
    wr_mr_list: unsafe extern "C" fn(*mut Self, *mut u32, u32, u16, *const Sge),
}

/// An `mlx5dv_mkey`, which starts with its lkey.
pub struct RawKey {
    raw: *mut u32,
    /// What libmlx5 granted.
    pub slots: u16,
    _pd: Pd,
}

impl RawKey {
    pub fn new(pd: &Pd, flags: u32, slots: u16) -> Self {
        Self::try_new(pd, flags, slots).expect("libmlx5 makes the key")
    }

    pub fn try_new(pd: &Pd, flags: u32, slots: u16) -> std::io::Result<Self> {
        let mut init = KeyInit(pd.as_raw(), 1 | flags, slots);
        // SAFETY: the domain is live, and `init` is a local.
        let raw = unsafe { c!(mlx5dv_create_mkey(&raw mut init => *mut KeyInit) -> *mut u32) };
        if raw.is_null() {
            return Err(std::io::Error::last_os_error());
        }
        Ok(Self { raw, slots: init.2, _pd: pd.clone() })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the key is live.
        unsafe { *self.raw }
    }

    /// Chooses the tag that the next configuration gives it.
    pub fn set_tag(&mut self, tag: u8) {
        // SAFETY: the key is live.
        unsafe { *self.raw = self.number() & !0xff | u32::from(tag) };
    }

    pub fn range(&self, address: usize, len: usize) -> RemoteRegion {
        RemoteRegion::new(address as u64, len, RemoteKey::from_raw(self.number())).unwrap()
    }
}

impl Drop for RawKey {
    fn drop(&mut self) {
        // SAFETY: the key is live, and this is its last use.
        assert_eq!(unsafe { c!(mlx5dv_destroy_mkey(self.raw => *mut u32) -> c_int) }, 0);
    }
}

/// One signalled request.
#[derive(Clone, Copy)]
pub enum Wr<'a> {
    List(&'a RawKey, &'a [Sge]),
    /// A list, without `IBV_SEND_INLINE`.
    NotInline(&'a RawKey, &'a [Sge]),
    Interleave(&'a RawKey, u32, &'a [Interleaved]),
    Invalidate(&'a RawKey),
    Write(Sge, RemoteRegion),
}

/// An RC queue pair that is connected to itself, and configures keys with [`READ_WRITE`].
pub struct RawQp {
    raw: *mut ibv_qp_ex,
    cq: Cq,
    _pd: Pd,
}

impl RawQp {
    pub fn new(env: &Env, pd: &Pd) -> Result<Self> {
        Self::with(env, pd, ibv_qp_cap { max_send_wr: 4, max_send_sge: 1, ..Default::default() })
    }

    pub fn with(env: &Env, pd: &Pd, cap: ibv_qp_cap) -> Result<Self> {
        const SEND_OPS_FLAGS: u64 = 4;
        const INTERLEAVED_AND_LIST: u64 = 3;
        let cq = pd.context().create_cq(64)?;
        let model = Qp::builder(pd, reliable(env), &cq).build()?;
        model.connect(&model.endpoint()?)?;
        let mut init = ibv_qp_init_attr_ex {
            send_cq: cq.as_raw().cast(),
            recv_cq: cq.as_raw().cast(),
            cap,
            qp_type: IBV_QPT_RC,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: pd.as_raw().cast(),
            send_ops_flags: (IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_LOCAL_INV).into(),
            ..Default::default()
        };
        let mut vendor = VendorInit {
            comp_mask: SEND_OPS_FLAGS,
            send_ops_flags: INTERLEAVED_AND_LIST,
            ..Default::default()
        };
        let (mut attr, mut unused) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        let common = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        let receiver = IBV_QP_AV
            | IBV_QP_PATH_MTU
            | IBV_QP_DEST_QPN
            | IBV_QP_RQ_PSN
            | IBV_QP_MAX_DEST_RD_ATOMIC
            | IBV_QP_MIN_RNR_TIMER;
        let sender = IBV_QP_SQ_PSN
            | IBV_QP_TIMEOUT
            | IBV_QP_RETRY_CNT
            | IBV_QP_RNR_RETRY
            | IBV_QP_MAX_QP_RD_ATOMIC;
        // SAFETY: every object is live, and every structure is a local.
        unsafe {
            let raw = c!(mlx5dv_create_qp(pd.context().as_raw() => *mut c_void, &raw mut init => *mut ibv_qp_init_attr_ex, &raw mut vendor => *mut VendorInit) -> *mut ibv_qp_ex);
            anyhow::ensure!(!raw.is_null(), std::io::Error::last_os_error());
            c!(ibv_query_qp(model.as_raw() => *mut c_void, &raw mut attr => *mut ibv_qp_attr, common | receiver | sender => u32, &raw mut unused => *mut ibv_qp_init_attr) -> c_int);
            attr.dest_qp_num = (*raw).qp_base.qp_num;
            for (state, mask) in
                [(IBV_QPS_INIT, common), (IBV_QPS_RTR, receiver), (IBV_QPS_RTS, sender)]
            {
                attr.qp_state = state;
                let result = c!(ibv_modify_qp(raw => *mut ibv_qp_ex, &raw mut attr => *mut ibv_qp_attr, mask | IBV_QP_STATE => u32) -> c_int);
                assert_eq!(result, 0);
            }
            Ok(Self { raw, cq, _pd: pd.clone() })
        }
    }

    /// Posts one batch, and returns its errno.
    pub fn post(&self, batch: &[Wr<'_>]) -> c_int {
        let (qp, access) = (self.raw, (READ_WRITE | Access::LOCAL_WRITE).bits());
        // SAFETY: the queue pair is live, and has these operations. A simulated device checks every key.
        unsafe {
            let vendor = c!(mlx5dv_qp_ex_from_ibv_qp_ex(qp => *mut ibv_qp_ex) -> *mut VendorQp);
            (*qp).wr_start.unwrap()(qp);
            for (id, request) in (0..).zip(batch) {
                let inline = matches!(request, Wr::List(..) | Wr::Interleave(..));
                (*qp).wr_id = id;
                (*qp).wr_flags = IBV_SEND_SIGNALED | if inline { IBV_SEND_INLINE } else { 0 };
                match *request {
                    Wr::List(key, list) | Wr::NotInline(key, list) => {
                        ((*vendor).wr_mr_list)(
                            vendor,
                            key.raw,
                            access,
                            list.len() as u16,
                            list.as_ptr(),
                        );
                    }
                    Wr::Interleave(key, rounds, parts) => {
                        let (configure, count) = ((*vendor).wr_mr_interleaved, parts.len() as u16);
                        configure(vendor, key.raw, access, rounds, count, parts.as_ptr());
                    }
                    Wr::Invalidate(key) => (*qp).wr_local_inv.unwrap()(qp, key.number()),
                    Wr::Write(from, to) => {
                        (*qp).wr_rdma_write.unwrap()(qp, to.key().raw(), to.address());
                        (*qp).wr_set_sge.unwrap()(qp, from.lkey(), from.address(), from.len());
                    }
                }
            }
            (*qp).wr_complete.unwrap()(qp)
        }
    }

    /// The next completion, good or bad.
    pub fn completion(&self) -> Wc {
        let mut room = [Wc::default()];
        eventually("a completion", || self.cq.poll(&mut room).unwrap().len() == 1);
        room[0]
    }

    /// Posts a batch that must succeed, and returns the opcodes of its completions.
    #[track_caller]
    pub fn run<const N: usize>(&self, batch: [Wr<'_>; N]) -> [u32; N] {
        assert_eq!(self.post(&batch), 0);
        batch.map(|_| self.completion()).map(|wc| wc.opcode().expect("a success").raw())
    }
}

impl Drop for RawQp {
    fn drop(&mut self) {
        // SAFETY: the queue pair is live, and this is its last use.
        assert_eq!(unsafe { c!(ibv_destroy_qp(self.raw => *mut ibv_qp_ex) -> c_int) }, 0);
    }
}
