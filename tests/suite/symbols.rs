//! Calling what the library does not wrap.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::NonNull;

type Address = NonNull<c_void>;

test!(a_symbol_is_found_by_its_name_or_at_a_version, Ud);
fn a_symbol_is_found_by_its_name_or_at_a_version(env: &Env) -> Result {
    let ctx = env.open()?;
    let find = |name, version| ctx.device().library().symbol(name, version);
    let name = find("ibv_get_device_name", None)?;
    assert_eq!(find("ibv_get_device_name", Some("IBVERBS_1.1"))?, name);
    assert_ne!(find("ibv_get_device_name", Some("IBVERBS_1.0"))?, name);
    // SAFETY: this is its type, and it returns a C string that lives as long as the device.
    let name = unsafe {
        let get = transmute::<Address, unsafe extern "C" fn(*mut c_void) -> *const c_char>(name);
        CStr::from_ptr(get(ctx.device().as_raw()))
    };
    assert_eq!(name.to_str()?, ctx.name());

    refused(find("ibv_post_send", None), ErrorKind::Unsupported, &["ibv_post_send", "inline"]);
    refused(find("ibv_alloc_pd", Some("V9")), ErrorKind::Unsupported, &["ibv_alloc_pd@V9"]);
    refused(find("ibv_alloc_pd\0", None), ErrorKind::Unsupported, &["ibv_alloc_pd\\0"]);
    #[cfg(feature = "cm")]
    rdma_verbs::cm::symbol("rdma_join_multicast", Some("RDMACM_1.0"))?;
    #[cfg(feature = "efa")]
    rdma_verbs::efa::symbol("efadv_query_ah", None)?;
    Ok(())
}

#[cfg(feature = "mlx5")]
test!(an_unwrapped_verb_takes_our_objects, Mlx5, Timestamps);
#[cfg(feature = "mlx5")]
fn an_unwrapped_verb_takes_our_objects(env: &Env) -> Result {
    type GetClockInfo = unsafe extern "C" fn(*mut c_void, *mut [u64; 5]) -> c_int;
    let (ctx, mut info) = (env.open()?, [0; 5]);
    let get = rdma_verbs::mlx5::symbol("mlx5dv_get_clock_info", Some("MLX5_1.4"))?;
    // SAFETY: this is its type, with an array for `struct mlx5dv_clock_info`, which ends in the mask.
    assert_eq!(unsafe { transmute::<Address, GetClockInfo>(get)(ctx.as_raw(), &mut info) }, 0);
    assert!(info[0] != 0 && info[4] != 0, "{info:?}");
    Ok(())
}

#[cfg(feature = "mlx5")]
test!(data_direct_is_refused_as_by_a_kernel_without_such_a_device, Sim, Mlx5);
#[cfg(feature = "mlx5")]
fn data_direct_is_refused_as_by_a_kernel_without_such_a_device(env: &Env) -> Result {
    use rdma_verbs::mlx5::symbol;
    type GetPath = unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> c_int;
    type Register =
        unsafe extern "C" fn(*mut c_void, u64, usize, u64, c_int, c_int, c_int) -> *mut c_void;
    type Deregister = unsafe extern "C" fn(*mut c_void) -> c_int;
    let (pd, file) = (env.open()?.alloc_pd()?, tempfile::tempfile()?);
    let (library, register) =
        (pd.context().device().library(), symbol("mlx5dv_reg_dmabuf_mr", None));
    if library.release() < Some(54) {
        refused(register, ErrorKind::Unsupported, &["mlx5dv_reg_dmabuf_mr", "libmlx5"]);
        return Ok(());
    }
    file.set_len(4096)?;
    let (fd, mut path) = (std::os::fd::AsRawFd::as_raw_fd(&file), [0; 256]);
    // SAFETY: these are their types, and the objects are live.
    unsafe {
        let get = transmute::<Address, GetPath>(symbol("mlx5dv_get_data_direct_sysfs_path", None)?);
        assert_eq!(get(pd.context().as_raw(), path.as_mut_ptr(), path.len()), libc::ENODEV);
        let register = transmute::<Address, Register>(register?);
        assert!(register(pd.as_raw(), 0, 4096, 0, fd, 0, 1).is_null());
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EINVAL));

        let plain = register(pd.as_raw(), 0, 4096, 0, fd, 0, 0);
        assert!(!plain.is_null());
        assert_eq!(
            transmute::<Address, Deregister>(library.symbol("ibv_dereg_mr", None)?)(plain),
            0
        );
    }
    Ok(())
}
