//! The control symbols of the stand-in, which its README describes. Tests use its `hbl_0`.

use rdma_verbs::hbl::HblLibrary;
use rdma_verbs::provider::SharedObject;
use std::ffi::{CString, c_char, c_int, c_long, c_uint};

/// Calls a control symbol.
macro_rules! call {
    ($name:literal, fn($($type:ty),*) $(-> $out:ty)?, $($argument:expr),*) => {{
        let path = HblLibrary::system().unwrap().path().unwrap();
        // SAFETY: the library is already loaded, and the README gives each symbol's type.
        unsafe {
            let address = SharedObject::open(path.as_ref()).unwrap().address($name, None);
            let address = address.expect("the test must declare that it needs HblStandin");
            std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C" fn($($type),*) $(-> $out)?>(
                address.as_ptr(),
            )($($argument),*)
        }
    }};
}

/// 121 for release 1.21.
pub fn release() -> i32 {
    call!("standin_release", fn() -> c_int,)
}

pub fn fail_next(function: &str, errno: i32) {
    let function = CString::new(function).unwrap();
    call!("standin_fail_next", fn(*const c_char, c_int), function.as_ptr(), errno)
}

/// What was last passed in each of these fields.
#[track_caller]
pub fn fields<const N: usize>(names: [&str; N]) -> [u64; N] {
    names.map(|name| {
        let (field, mut value) = (CString::new(name).unwrap(), 0);
        let (field, out) = (field.as_ptr(), &raw mut value);
        let status = call!("standin_last_field", fn(*const c_char, *mut u64) -> c_int, field, out);
        assert_eq!(status, 0, "nothing was passed in {name}");
        value
    })
}

pub fn live_objects() -> usize {
    call!("standin_live_objects", fn(c_uint) -> c_long, 0) as usize
}

pub fn data_path_calls() -> usize {
    call!("standin_data_path_calls", fn(c_uint) -> c_long, 0) as usize
}

pub fn misuses() -> usize {
    call!("standin_misuses", fn(c_uint) -> c_long, 0) as usize
}

pub fn set_capabilities(bits: u32) {
    call!("standin_set_capabilities", fn(c_uint, c_uint), 0, bits)
}

pub fn set_ports_down(mask: u64) {
    call!("standin_set_ports_down", fn(c_uint, u64), 0, mask)
}

pub fn raise_port_event(event_type: u32, port: u8) {
    let (event_type, port) = (event_type as c_int, port.into());
    let status =
        call!("standin_raise_port_event", fn(c_uint, c_int, c_int) -> c_int, 0, event_type, port);
    assert_eq!(status, 0);
}
