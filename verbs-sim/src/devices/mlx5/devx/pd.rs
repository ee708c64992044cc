//! Protection domains. The number of one is its handle, whether DEVX or verbs made it.

use super::objects::{Kind, Made};
use crate::ObjectKind;
use crate::abi::mlx5_ifc::*;

pub(super) const KIND: Kind = Kind {
    listed_as: ObjectKind::ProtectionDomain,
    opcode: MLX5_CMD_OP_ALLOC_PD,
    create: |_, core, command| {
        let handle = command.add(core, ObjectKind::ProtectionDomain, core.spec.max_pd, &[])?;
        alloc_pd_out::pd.set(&mut command.output, handle);
        Ok(Made { handle, number: handle })
    },
    modify: &[],
    query: &[],
};
