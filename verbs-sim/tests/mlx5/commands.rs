//! The kernel's checks, and what a device says of itself.

use std::ffi::CStr;
use std::path::Path;

use verbs_sim::{Builder, ObjectKind};

use crate::c;
use crate::ffi::*;
use crate::host::*;

test!(a_device_shows_as_simulated_for_as_long_as_it_exists);
fn a_device_shows_as_simulated_for_as_long_as_it_exists() {
    let device = stepped().build().unwrap();
    let (name, path) =
        (device.name().to_owned(), listed(device.name(), |d| field::<[u8; 256]>(d, 408)).unwrap());
    let path = Path::new(CStr::from_bytes_until_nul(&path).unwrap().to_str().unwrap());
    assert_eq!(std::fs::read_to_string(path.join("board_id")).unwrap(), "verbs-sim\n");
    drop(device);
    assert!(listed(&name, drop).is_none() && !path.exists());
}

test!(bad_descriptions_say_what_is_wrong);
fn bad_descriptions_say_what_is_wrong() {
    for (text, hint) in [
        ("mlx9", "there are: mlx5"),
        ("mlx5:ports=0", "ports, not 0"),
        ("mlx5:mtu=1500", "not 1500"),
        ("mlx5:speed=9", "`speed=9`"),
        ("efa:link=roce", "mlx5 alone"),
        ("efa:devx=on", "mlx5 alone"),
        ("mlx5:port-speed=150", "100 Mb/s, not 150"),
        ("mlx5:lag=2", "one RoCE port"),
        ("mlx5:link=roce:lag=5", "2 to 4 ports, not 5"),
        ("mlx5:profile=x", "connectx-7"),
    ] {
        let error = text.parse::<Builder>().unwrap_err().to_string();
        assert!(error.contains(hint), "{error}");
    }
}

test!(parents_in_use_cannot_be_destroyed);
fn parents_in_use_cannot_be_destroyed() {
    let host = Host::new(stepped());
    let qp = host.qp(RC);
    assert_eq!(
        [c!(ibv_destroy_cq(host.cq) -> i32), c!(ibv_dealloc_pd(host.pd) -> i32)],
        [libc::EBUSY; 2]
    );
    assert_eq!([c!(ibv_destroy_qp(qp) -> i32), c!(ibv_dereg_mr(host.mr) -> i32)], [0; 2]);
    assert_eq!([c!(ibv_destroy_cq(host.cq) -> i32), c!(ibv_dealloc_pd(host.pd) -> i32)], [0; 2]);
    assert_eq!(c!(ibv_destroy_comp_channel(host.channel) -> i32), 0);
    let kinds = host.device.live_objects().into_iter().map(|object| object.kind);
    assert_eq!(
        kinds.filter(|kind| *kind != ObjectKind::Vendor("uar")).collect::<Vec<_>>(),
        [ObjectKind::Context]
    );
}

test!(a_transition_needs_exactly_its_attributes);
fn a_transition_needs_exactly_its_attributes() {
    let host = Host::new(stepped());
    let (qp, attr) = (host.qp(RC), host.towards(1));
    for (state, attr, mask) in [
        (1, attr, 0x30),
        (1, attr, 0x78),
        (2, attr, 0x12_9180),
        (1, QpAttr { port: 2, ..attr }, 0x38),
        (9, attr, 0),
    ] {
        assert_eq!(modify(qp, state, attr, mask), libc::EINVAL);
    }
    assert_eq!(modify(qp, 1, attr, 0x38), 0);
    assert_eq!(modify(qp, 2, QpAttr { rd_atomic: [17; 2], ..attr }, 0x12_9180), libc::EINVAL);
    assert_eq!(state(qp), 1);
}

test!(registration_checks_the_memory_the_rights_and_the_limit);
fn registration_checks_the_memory_the_rights_and_the_limit() {
    static CONSTANT: [u8; 64] = [1; 64];
    let host = Host::new(stepped().memlock_limit(BUFFER as u64 * 3 / 2));
    let start = host.range(0, 0).address as usize;
    for (address, len, access, expected) in [
        (start, 0, 1, libc::EINVAL),
        (start, 8, 2, libc::EINVAL),
        (start, BUFFER, 1, libc::ENOMEM),
        (CONSTANT.as_ptr() as usize, 64, 1, libc::EFAULT),
        (0, 64, 0, libc::EFAULT),
    ] {
        assert!(c!(ibv_reg_mr(host.pd, address, len, access) -> Object).is_null());
        assert_eq!(errno(), expected);
    }
    assert!(!c!(ibv_reg_mr(host.pd, CONSTANT.as_ptr(), 64, 0) -> Object).is_null());
}

test!(unknown_and_malformed_commands_get_the_kernels_errno);
fn unknown_and_malformed_commands_get_the_kernels_errno() {
    let host = Host::new(stepped());
    // libibverbs sends whatever is in an `ibv_command_buffer`: four words, then the header.
    let command = |object: u64, method: u64, attributes: &[[u64; 2]]| {
        let mut buffer =
            [&[0, 0, 0, 0xffff], &[object << 16 | method << 32, 0, 0][..], &attributes.concat()]
                .concat();
        let end = buffer.as_mut_ptr_range().end as u64;
        (buffer[1], buffer[2]) = (end, end);
        c!(execute_ioctl(host.context, buffer.as_mut_ptr()) -> i32)
    };
    let attribute = |id: u64, len: u64, data: u64| [id | len << 16 | 1 << 32, data];
    assert_eq!(command(0x777, 0, &[]), libc::EPROTONOSUPPORT);
    assert_eq!(command(0, 0, &[attribute(2, 8, 99)]), libc::EOPNOTSUPP);
    assert_eq!(command(0, 0, &[attribute(2, 8, 9)]), libc::ENOSPC);
    assert_eq!(
        command(0, 0, &[attribute(2, 8, 9), attribute(0, 40, 8), attribute(1, 12, 8)]),
        libc::EFAULT
    );
    assert_eq!(command(4, 0, &[]), libc::EINVAL);
    assert_eq!(command(4, 1, &[attribute(0, 0, 9999)]), libc::ENOENT);

    let before = host.device.live_objects();
    assert_eq!(
        command(0, 0, &[attribute(2, 8, 3), attribute(0, 8, 0), attribute(1, 4, 8)]),
        libc::EFAULT
    );
    assert_eq!(host.device.live_objects(), before, "a domain that could not be returned is freed");
}

test!(several_compression_formats_at_once_are_invalid);
fn several_compression_formats_at_once_are_invalid() {
    let host = Host::new(stepped());
    // An `ibv_cq_init_attr_ex` of 8 entries, and an `mlx5dv_cq_init_attr` for hash and checksum.
    let (common, own) = ([8_u64, 0, 0, 0, 0, 0, 0, 0], [1_u64, 3]);
    assert!(c!(mlx5dv_create_cq(host.context, common.as_ptr(), own.as_ptr()) -> Object).is_null());
    assert_eq!(errno(), libc::EINVAL);
}
