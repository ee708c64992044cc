//! What the kernel admits through DEVX, and how the firmware answers.

use verbs_sim::ObjectKind;

use crate::c;
use crate::ffi::*;
use crate::host::*;

const QUERY_HCA_CAP: u32 = 0x100;
const RTS2RTS_QP: u32 = 0x505;
const QUERY_QP: u32 = 0x50b;
const ALLOC_PD: u32 = 0x800;
const NOP: u32 = 0x80d;
const CREATE_TIR: u32 = 0x900;

/// A command's words, with its modifier and the number of its object.
fn command(opcode: u32, modifier: u32, number: u32) -> [u32; 68] {
    let mut words = [0; 68];
    words[..3].copy_from_slice(&[opcode << 16, modifier, number].map(u32::to_be));
    words
}

/// Calls a function that takes an object, a command and room for the answer.
fn send<R>(function: &std::ffi::CStr, to: Object, input: &[u32], room: usize) -> (R, Vec<u8>) {
    let mut output = vec![0xff; room];
    let (from, into) = (input.as_ptr() as usize, output.as_mut_ptr() as usize);
    (call(symbol(function), &[to as usize, from, size_of_val(input), into, room]), output)
}

fn general(host: &Host, input: &[u32], room: usize) -> (i32, Vec<u8>) {
    send(c"mlx5dv_devx_general_cmd", host.context, input, room)
}

test!(devx_is_refused_unless_it_is_offered);
fn devx_is_refused_unless_it_is_offered() {
    let nop = command(NOP, 0, 0);
    assert_eq!(general(&Host::new(stepped()), &nop, 16).0, libc::EPROTONOSUPPORT);
    assert_eq!(general(&Host::new(stepped().devx(true)), &nop, 16), (0, vec![0; 16]));
}

test!(only_the_general_page_has_capabilities);
fn only_the_general_page_has_capabilities() {
    let host = Host::new(stepped().devx(true).ports(2));
    for room in [2064, 4112] {
        let (status, page) = general(&host, &command(QUERY_HCA_CAP, 1, 0), room);
        assert_eq!((status, page[16 + 0x1b8 / 8]), (0, 2), "the number of ports");
        assert_eq!(general(&host, &command(QUERY_HCA_CAP, 7, 0), room), (0, vec![0; room]));
    }
}

test!(the_kernel_refuses_with_an_errno_and_the_firmware_with_a_status);
fn the_kernel_refuses_with_an_errno_and_the_firmware_with_a_status() {
    let host = Host::new(stepped().devx(true));
    assert_eq!(general(&host, &command(ALLOC_PD, 0, 0), 16).0, libc::EINVAL);
    assert_eq!(general(&host, &command(NOP, 0, 0)[..3], 16).0, libc::EINVAL);
    assert_eq!(general(&host, &command(NOP, 0, 0), 12).0, libc::EINVAL);

    let create = |opcode| {
        let (object, output): (Object, _) =
            send(c"mlx5dv_devx_obj_create", host.context, &command(opcode, 0, 0), 16);
        (object.is_null(), errno(), output[0])
    };
    assert_eq!(create(NOP), (true, libc::EINVAL, 0xff));
    assert_eq!(create(CREATE_TIR), (true, libc::EREMOTEIO, 2));

    let qp = host.qp(RC);
    let number: u32 = field(qp, 52);
    let on_qp = |function, opcode, number| {
        let (errno, output): (i32, _) = send(function, qp, &command(opcode, 0, number), 272);
        (errno, output[0])
    };
    let (query, modify) = (c"mlx5dv_devx_qp_query", c"mlx5dv_devx_qp_modify");
    assert_eq!(on_qp(query, QUERY_QP, number), (0, 0));
    assert_eq!(on_qp(query, QUERY_QP, number + 1).0, libc::EINVAL);
    assert_eq!(on_qp(modify, QUERY_QP, number).0, libc::EINVAL);
    assert_eq!(on_qp(modify, RTS2RTS_QP, number), (libc::EREMOTEIO, 0x10));
}

test!(a_devx_object_is_listed_and_its_commands_can_fail);
fn a_devx_object_is_listed_and_its_commands_can_fail() {
    let host = Host::new(stepped().devx(true));
    let before = host.device.live_objects();
    let create =
        || send::<Object>(c"mlx5dv_devx_obj_create", host.context, &command(ALLOC_PD, 0, 0), 16).0;
    host.device.fail_next("create_devx_obj", libc::ENOMEM);
    assert_eq!((create().is_null(), errno()), (true, libc::ENOMEM));
    let pd = create();
    assert_eq!(host.device.live_objects()[before.len()].kind, ObjectKind::ProtectionDomain);
    host.device.fail_next("destroy_devx_obj", libc::EIO);
    assert_eq!(c!(mlx5dv_devx_obj_destroy(pd) -> i32), libc::EIO);
    assert_eq!(c!(mlx5dv_devx_obj_destroy(pd) -> i32), 0);
    assert_eq!(host.device.live_objects(), before);
}
