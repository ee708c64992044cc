//! As much of `verbs.h` as the tests need, written apart from the bindings that the simulator tests.

use std::ffi::{CStr, c_void};

pub type Object = *mut c_void;

/// libmlx5, which brings libibverbs with it, or null.
pub fn library() -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_NOW) }
}

pub fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string, and the library is never closed.
    let symbol = unsafe { libc::dlsym(library(), name.as_ptr()) };
    assert!(!symbol.is_null(), "{name:?} is missing: install rdma-core's providers");
    symbol
}

/// Calls a C function whose arguments are all integers or pointers, each passed as a word.
///
/// The tests keep to the function's contract, and keep their objects alive while they use them.
#[macro_export]
macro_rules! c {
    ($name:ident($($argument:expr),*) -> $result:ty) => {{
        let name = std::ffi::CString::new(stringify!($name)).unwrap();
        $crate::ffi::call::<$result>($crate::ffi::symbol(&name), &[$($argument as usize),*])
    }};
}

pub fn call<R>(function: *mut c_void, arguments: &[usize]) -> R {
    let at = |index: usize| arguments.get(index).copied().unwrap_or(0);
    type Function<R> = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> R;
    // SAFETY: words travel in registers, and the callee ignores those that it does not take.
    unsafe {
        std::mem::transmute::<*mut c_void, Function<R>>(function)(
            at(0),
            at(1),
            at(2),
            at(3),
            at(4),
            at(5),
        )
    }
}

/// A field of a C structure.
pub fn field<T>(object: Object, offset: usize) -> T {
    assert!(!object.is_null(), "{}", std::io::Error::last_os_error());
    // SAFETY: the offsets are those of verbs.h, and the object is alive.
    unsafe { object.byte_add(offset).cast::<T>().read_volatile() }
}

pub fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

// Places in `ibv_context_ops`.
pub const POLL_CQ: usize = 11;
pub const REQ_NOTIFY_CQ: usize = 12;
pub const POST_SRQ_RECV: usize = 20;
pub const POST_SEND: usize = 25;
pub const POST_RECV: usize = 26;

// `ibv_qp_type`.
pub const RC: u32 = 2;
pub const UC: u32 = 3;
pub const UD: u32 = 4;

// `ibv_qp_state`.
pub const RTS: u32 = 3;
pub const SQE: u32 = 5;
pub const ERR: u32 = 6;

// `ibv_wr_opcode`.
pub const WRITE: u32 = 0;
pub const WRITE_WITH_IMM: u32 = 1;
pub const SEND: u32 = 2;
pub const READ: u32 = 4;
pub const COMPARE_SWAP: u32 = 5;
pub const FETCH_ADD: u32 = 6;

// `ibv_send_flags`.
pub const SIGNALED: u32 = 2;
pub const SOLICITED: u32 = 4;
pub const INLINE: u32 = 8;

// `ibv_wc_status`.
pub const SUCCESS: u32 = 0;
pub const LOC_LEN_ERR: u32 = 1;
pub const LOC_QP_OP_ERR: u32 = 2;
pub const LOC_PROT_ERR: u32 = 4;
pub const FLUSH_ERR: u32 = 5;
pub const REM_INV_REQ_ERR: u32 = 9;
pub const REM_ACCESS_ERR: u32 = 10;
pub const REM_OP_ERR: u32 = 11;
pub const RETRY_EXC_ERR: u32 = 12;
pub const RNR_RETRY_EXC_ERR: u32 = 13;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Sge {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// `ibv_send_wr`. Its first 28 bytes are an `ibv_recv_wr`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Wr {
    pub id: u64,
    pub next: usize,
    pub list: usize,
    pub entries: u32,
    pub opcode: u32,
    pub flags: u32,
    pub immediate: u32,
    /// The union of the RDMA, atomic and datagram operands.
    pub operands: [u64; 4],
    pub rest: [u64; 7],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Wc {
    pub id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_error: u32,
    pub len: u32,
    pub immediate: u32,
    pub qp: u32,
    pub source_qp: u32,
    pub flags: u32,
    pub pkey_index: u16,
    pub source_lid: u16,
    pub rest: u16,
}

/// `ibv_qp_init_attr_ex`, which starts with `ibv_qp_init_attr`.
#[repr(C)]
#[derive(Default)]
pub struct QpInit {
    pub context: usize,
    pub cqs: [usize; 2],
    pub srq: usize,
    pub capacity: [u32; 5],
    pub kind: u32,
    pub signal_all: u32,
    pub mask: u32,
    pub pd: usize,
    pub rest: [u64; 12],
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub struct AhAttr {
    pub gid: [u8; 16],
    pub flow_label: u32,
    pub gid_index: u8,
    pub hop_limit: u8,
    pub class: u16,
    pub lid: u16,
    pub level_bits_rate: [u8; 3],
    pub global: u8,
    pub port: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct QpAttr {
    pub state: u32,
    pub current: u32,
    pub mtu: u32,
    pub migration: u32,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp: u32,
    pub access: u32,
    pub capacity: [u32; 5],
    pub path: AhAttr,
    pub alternate: AhAttr,
    pub pkeys_and_draining: [u8; 6],
    pub rd_atomic: [u8; 2],
    pub rnr_timer: u8,
    pub port: u8,
    pub timeout: u8,
    pub retries: u8,
    pub rnr_retries: u8,
    pub rest: [u8; 11],
}
