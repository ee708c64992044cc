//! DEVX, by which a program sends commands to the firmware itself.
//!
//! This file and `objects.rs` are the kernel, which admits each command to a method or refuses it with
//! an errno. The other files are the firmware, which refuses with a status. A new kind of object is a
//! file with a [`Kind`](objects::Kind), and a line in [`KINDS`](objects::KINDS).

mod command;
mod cq;
mod general;
mod mkey;
mod objects;
mod pd;
mod qp;
mod states;
mod umem;

use super::Mlx5;
use crate::abi::mlx5::*;
use crate::nic::Core;
use crate::sys::{Map, Reply, require};
use crate::uverbs::Call;

/// The event queue of completion vector 0. The kernel keeps those before it.
const FIRST_EQ: u32 = 4;

#[derive(Default)]
pub(super) struct Devx {
    /// The contexts that were opened with DEVX.
    contexts: Map<()>,
    /// The objects that DEVX made, by handle.
    objects: Map<objects::Object>,
    umems: Map<umem::Umem>,
}

impl Devx {
    pub fn grant(&mut self, context: u32) {
        self.contexts.insert(context, ());
    }

    /// Refuses a context that was opened without DEVX.
    fn admit(&self, call: &Call) -> Reply {
        require(self.contexts.contains_key(&call.context), libc::EINVAL)
    }

    pub fn forget(&mut self, handle: u32) {
        self.contexts.remove(&handle);
        self.objects.remove(&handle);
        self.umems.remove(&handle);
    }
}

impl Mlx5 {
    pub(super) fn devx_method(&mut self, core: &mut Core, call: &Call) -> Reply {
        match (call.object, call.method) {
            (MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_OTHER) => general::run(self, core, call),
            (MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_QUERY_EQN) => {
                let vector = call.number32(MLX5_IB_ATTR_DEVX_QUERY_EQN_USER_VEC)?;
                require(vector < core.spec.comp_vectors, libc::EINVAL)?;
                call.output(MLX5_IB_ATTR_DEVX_QUERY_EQN_DEV_EQN, &(FIRST_EQ + vector).to_ne_bytes())
            }
            (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_CREATE) => {
                objects::create(self, core, call)
            }
            (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_DESTROY) => {
                objects::destroy(self, core, call)
            }
            (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_MODIFY) => {
                objects::operate(self, core, call, |kind| kind.modify)
            }
            (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_QUERY) => {
                objects::operate(self, core, call, |kind| kind.query)
            }
            (MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_REG) => {
                umem::register(self, core, call)
            }
            (MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_DEREG) => {
                let handle = call.handle(MLX5_IB_ATTR_DEVX_UMEM_DEREG_HANDLE)?;
                core.destroy(call.context, umem::UMEM, handle).map(drop)
            }
            // Without an event channel, UCX keeps to verbs.
            _ => Err(libc::EPROTONOSUPPORT),
        }
    }
}
