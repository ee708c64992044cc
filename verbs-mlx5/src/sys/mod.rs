//! libmlx5: its types and its function table.

mod bindings;

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::OnceLock;

pub(crate) use bindings::*;
use verbs_core::provider::{ErrorExt, SharedObject, load_once, load_sibling, symbols};
use verbs_core::{Device, Error, ErrorKind, Library, Result};

symbols! {
    pub(crate) struct Functions {
        mlx5dv_is_supported: PFN_mlx5dv_is_supported = "MLX5_1.8" since 22,
        mlx5dv_open_device: PFN_mlx5dv_open_device = "MLX5_1.7" since 21,
        mlx5dv_query_device: PFN_mlx5dv_query_device = "MLX5_1.0" since 13,
        mlx5dv_create_cq: PFN_mlx5dv_create_cq = "MLX5_1.1" since 14,
        mlx5dv_create_qp: PFN_mlx5dv_create_qp = "MLX5_1.3" since 16,
        mlx5dv_qp_ex_from_ibv_qp_ex: PFN_mlx5dv_qp_ex_from_ibv_qp_ex = "MLX5_1.10" since 24,
        mlx5dv_create_mkey: PFN_mlx5dv_create_mkey = "MLX5_1.10" since 24,
        mlx5dv_destroy_mkey: PFN_mlx5dv_destroy_mkey = "MLX5_1.10" since 24,
        mlx5dv_init_obj: PFN_mlx5dv_init_obj = "MLX5_1.2" since 15,
        mlx5dv_query_qp_lag_port: PFN_mlx5dv_query_qp_lag_port = "MLX5_1.14" since 30,
        mlx5dv_modify_qp_lag_port: PFN_mlx5dv_modify_qp_lag_port = "MLX5_1.14" since 30,
        mlx5dv_modify_qp_udp_sport: PFN_mlx5dv_modify_qp_udp_sport = "MLX5_1.17" since 33,
        mlx5dv_devx_general_cmd: PFN_mlx5dv_devx_general_cmd = "MLX5_1.7" since 21,
        mlx5dv_devx_query_eqn: PFN_mlx5dv_devx_query_eqn = "MLX5_1.7" since 21,
        mlx5dv_devx_obj_create: PFN_mlx5dv_devx_obj_create = "MLX5_1.7" since 21,
        mlx5dv_devx_obj_modify: PFN_mlx5dv_devx_obj_modify = "MLX5_1.7" since 21,
        mlx5dv_devx_obj_query: PFN_mlx5dv_devx_obj_query = "MLX5_1.7" since 21,
        mlx5dv_devx_obj_destroy: PFN_mlx5dv_devx_obj_destroy = "MLX5_1.7" since 21,
        mlx5dv_devx_umem_reg: PFN_mlx5dv_devx_umem_reg = "MLX5_1.7" since 21,
        mlx5dv_devx_umem_dereg: PFN_mlx5dv_devx_umem_dereg = "MLX5_1.7" since 21,
        mlx5dv_devx_alloc_uar: PFN_mlx5dv_devx_alloc_uar = "MLX5_1.7" since 21,
        mlx5dv_devx_free_uar: PFN_mlx5dv_devx_free_uar = "MLX5_1.7" since 21,
        mlx5dv_devx_qp_query: PFN_mlx5dv_devx_qp_query = "MLX5_1.8" since 22,
        mlx5dv_devx_qp_modify: PFN_mlx5dv_devx_qp_modify = "MLX5_1.8" since 22,
    }
}

fn open() -> Result<SharedObject> {
    // SAFETY: it is one of rdma-core's libraries.
    unsafe { load_sibling("libmlx5.so.1", "ibverbs-providers") }
}

/// The address of anything that libmlx5 exports, for a function that this crate does not wrap. It loads
/// the library if need be. See [`Library::symbol`].
///
/// # Errors
/// `NoLibrary`; `Unsupported` if the loaded release lacks the symbol.
#[doc(alias = "dlsym", alias = "dlvsym")]
pub fn symbol(name: &str, version: Option<&str>) -> Result<NonNull<c_void>> {
    open()?.symbol("libmlx5", name, version)
}

/// Loads the library, once.
pub(crate) fn functions() -> Result<&'static Functions> {
    static FUNCTIONS: OnceLock<Functions> = OnceLock::new();
    // SAFETY: libmlx5's versioned symbols have the types in its header.
    let load = || unsafe {
        let library = open()?;
        Ok(Functions::load(|name, version| library.address(name, Some(version))))
    };
    load_once(&FUNCTIONS, load)
}

/// The functions, if libmlx5 drives `device`. Several of them cast their arguments unchecked, so
/// this comes before every call on a caller's object.
pub(crate) fn functions_for(device: &Device) -> Result<&'static Functions> {
    // libmlx5 reads private fields of the device, which another libibverbs need not have.
    if Library::system().is_ok_and(|system| std::ptr::eq(system, device.library())) {
        let functions = functions().map_err(|error| error.with_device(device.name()))?;
        // SAFETY: the device is live, and was listed by the libibverbs that libmlx5 belongs to.
        if unsafe { functions.mlx5dv_is_supported.get()?(device.as_raw().cast()) } {
            return Ok(functions);
        }
    }
    let driver = device.driver().map(|name| format!(" (its driver is {name})")).unwrap_or_default();
    Err(Error::new(ErrorKind::Unsupported, format!("this is not an mlx5 device{driver}"))
        .with_device(device.name())
        .with_remedy("a plain Context, with its own CQs and QPs, works on every vendor's device"))
}
