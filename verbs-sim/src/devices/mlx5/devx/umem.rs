//! UMEMs: pinned memory, in which commands place rings and doorbell records.

use super::command::{Answer, Command, Refusal, check};
use crate::ObjectKind;
use crate::abi::mlx5::*;
use crate::abi::mlx5_ifc::*;
use crate::devices::mlx5::{DoorbellRecord, Mlx5};
use crate::dma::{Dma, Rights};
use crate::nic::Core;
use crate::nic::regions::{LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};
use crate::sys::{Reply, require};
use crate::uverbs::Call;

pub(super) const UMEM: ObjectKind = ObjectKind::Vendor("umem");

pub(super) struct Umem {
    address: u64,
    len: u64,
    rights: Rights,
}

/// The id of a UMEM is its handle.
pub(super) fn register(nic: &mut Mlx5, core: &mut Core, call: &Call) -> Reply {
    require(!call.has(MLX5_IB_ATTR_DEVX_UMEM_REG_DMABUF_FD), libc::EPROTONOSUPPORT)?;
    nic.devx.admit(call)?;
    let (address, len, access) = (
        call.number(MLX5_IB_ATTR_DEVX_UMEM_REG_ADDR)?,
        call.number(MLX5_IB_ATTR_DEVX_UMEM_REG_LEN)?,
        call.flags(MLX5_IB_ATTR_DEVX_UMEM_REG_ACCESS)?,
    );
    let rights = if access & LOCAL_WRITE == 0 { Rights::Read } else { Rights::Write };
    require(len > 0 && access & !(LOCAL_WRITE | REMOTE_READ | REMOTE_WRITE) == 0, libc::EINVAL)?;
    require(access & REMOTE_WRITE == 0 || rights == Rights::Write, libc::EINVAL)?;
    let locked = core.locked.cost(address, len)?;
    Dma::pin(address, len, rights)?;
    let handle = core.objects.add(call.context, UMEM, u32::MAX, &[])?;
    core.locked.charge(handle, locked);
    nic.devx.umems.insert(handle, Umem { address, len, rights });
    call.set_handle(MLX5_IB_ATTR_DEVX_UMEM_REG_HANDLE, handle)?;
    call.output(MLX5_IB_ATTR_DEVX_UMEM_REG_OUT_ID, &handle.to_ne_bytes())
}

/// The place of a ring or of a doorbell record, as a command gives it.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub umem: u32,
    pub offset: u64,
}

impl Place {
    pub fn ring(self, nic: &Mlx5, core: &mut Core, command: &Command, len: usize) -> Answer<Dma> {
        self.pin(nic, core, command, len as u64, 64)
    }

    pub fn record(self, nic: &Mlx5, core: &mut Core, command: &Command) -> Answer<DoorbellRecord> {
        self.pin(nic, core, command, 8, 8).map(DoorbellRecord)
    }

    fn pin(
        self,
        nic: &Mlx5,
        core: &mut Core,
        command: &Command,
        len: u64,
        unit: u64,
    ) -> Answer<Dma> {
        let umem = nic.devx.umems.get(&command.names(core, UMEM, self.umem)?);
        let umem = umem.ok_or(Refusal(MLX5_CMD_STAT_BAD_RES_ERR))?;
        let fits = self.offset.checked_add(len).is_some_and(|end| end <= umem.len);
        check(fits && umem.rights == Rights::Write, MLX5_CMD_STAT_BAD_PARAM_ERR)?;
        let address = umem.address + self.offset;
        check(address.is_multiple_of(unit), MLX5_CMD_STAT_BAD_PARAM_ERR)?;
        Dma::pin(address, len, Rights::Write).map_err(|_| Refusal(MLX5_CMD_STAT_BAD_RES_ERR))
    }
}
