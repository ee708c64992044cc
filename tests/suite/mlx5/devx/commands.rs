//! What is refused, by whom, and in which words.

use super::super::c;
use super::queues::{LOG_SQ_SIZE, PD, Queues, qpc};
use super::{NUMBER, command};
use crate::fixture::{on_port, page_size, refused};
use crate::harness::{Env, Result, test};
use rdma_verbs::mlx5::QpPath;
use rdma_verbs::mlx5::devx::{self, CommandError, Field, Object, Status, Uar, UarKind, Umem, Uses};
use rdma_verbs::prelude::*;
use rdma_verbs::{Block, Qp, QpState};
use std::ffi::c_void;

const QUERY_HCA_CAP: u64 = 0x100;
const RTS2RTS_QP: u64 = 0x505;
const TO_ERR_QP: u64 = 0x507;
const QUERY_QP: u64 = 0x50b;
const ALLOC_PD: u64 = 0x800;
const NOP: u64 = 0x80d;
const CREATE_TIR: u64 = 0x900;

fn general(context: &Context, input: &[u8], room: usize) -> Result<Vec<u8>, CommandError> {
    let mut output = vec![0; room];
    // SAFETY: these tests send only commands that name nothing.
    unsafe { devx::general_command(context, input, &mut output) }.map(|()| output)
}

fn create(context: &Context, opcode: u64, uses: Uses) -> Result<Object, CommandError> {
    // SAFETY: the command names nothing.
    unsafe { Object::create(context, &command(opcode, &[]), &mut [0; 16], uses) }
}

test!(the_firmware_reports_the_capabilities_that_verbs_does, Sim, Mlx5);
fn the_firmware_reports_the_capabilities_that_verbs_does(env: &Env) -> Result {
    let ctx = env.open()?;
    let page = general(&ctx, &command(QUERY_HCA_CAP, &[(Field::OP_MOD, 1)]), 4112)?;
    let (log_max_qp, port_type) = (Field::new(0x80 + 0x9b, 5), Field::new(0x80 + 0x1b6, 2));
    assert_eq!(1 << log_max_qp.get(&page), ctx.attr().max_qp);
    assert_eq!(port_type.get(&page) == 1, env.has(crate::capability::Capability::Roce));
    let depth = rdma_verbs::mlx5::Mlx5Context::try_from(ctx.clone())?.caps().max_dc_rd_atom;
    assert!(depth.is_none_or(|depth| depth == u64::from(ctx.attr().max_qp_rd_atom)), "{depth:?}");

    let last = ctx.comp_vectors() - 1;
    assert_ne!(devx::eq_number(&ctx, 0)?, devx::eq_number(&ctx, last)?);
    refused(devx::eq_number(&ctx, last + 1), ErrorKind::InvalidInput, &["completion vector"]);
    let (pd, other) = (ctx.alloc_pd()?, ctx.alloc_pd()?);
    let over_it = ParentDomain::builder(&pd).build()?;
    assert_eq!(devx::pd_number(&pd)?, devx::pd_number(&over_it)?);
    assert_ne!(devx::pd_number(&pd)?, devx::pd_number(&other)?);
    Ok(())
}

// Outside programs rely on both: pyverbs to skip what the device lacks, and UCX to keep to verbs.
test!(other_capability_pages_are_zeroes_and_there_is_no_event_channel, Sim, Mlx5);
fn other_capability_pages_are_zeroes_and_there_is_no_event_channel(env: &Env) -> Result {
    let ctx = env.open()?;
    for room in [2064, 4112] {
        let page =
            |op_mod| general(&ctx, &command(QUERY_HCA_CAP, &[(Field::OP_MOD, op_mod)]), room);
        assert_ne!(page(1)?, vec![0; room]);
        assert_eq!(page(3 << 1 | 1)?, vec![0; room]);
    }
    // SAFETY: this is its type, and the context is live.
    let channel = unsafe {
        c!(mlx5dv_devx_create_event_channel(ctx.as_raw() => *mut c_void, 0 => u32) -> *mut c_void)
    };
    assert!(channel.is_null());
    Ok(())
}

test!(a_length_that_the_kernel_cannot_take_is_refused_at_once, Sim, Mlx5);
fn a_length_that_the_kernel_cannot_take_is_refused_at_once(env: &Env) -> Result {
    let (ctx, mut nop) = (env.open()?, command(NOP, &[]));
    nop.resize(65_536, 0);
    general(&ctx, &nop[..16], 65_535)?;
    general(&ctx, &nop[..65_535], 16)?;
    let commands = env.sim().commands();
    for (input, room, word) in
        [(0, 16, "input"), (65_536, 16, "input"), (16, 15, "output"), (16, 65_536, "output")]
    {
        refused(
            general(&ctx, &nop[..input], room),
            ErrorKind::InvalidInput,
            &[word, "16 to 65535"],
        );
    }
    refused(
        Umem::new(&ctx, Block::pages(1)?).and_then(|umem| {
            // SAFETY: there are no bytes.
            unsafe { Umem::from_raw(umem.context(), umem.as_ptr(), 0, ()) }
        }),
        ErrorKind::InvalidInput,
        &["0 bytes"],
    );
    assert_eq!(env.sim().commands(), commands + 2, "only the one UMEM comes and goes");
    Ok(())
}

test!(the_firmwares_refusal_has_its_status_and_syndrome, Sim, Mlx5);
fn the_firmwares_refusal_has_its_status_and_syndrome(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let error = create(pd.context(), CREATE_TIR, Uses::new()).unwrap_err();
    assert_eq!((error.status(), error.syndrome()), (Some(Status::BAD_OPCODE), Some(0x5109_0002)));
    let words =
        ["mlx5dv_devx_obj_create", pd.context().name(), "0x900", "bad opcode", "0x51090002"];
    refused(Err::<(), _>(error), ErrorKind::Unsupported, &words);

    let error = general(pd.context(), &command(ALLOC_PD, &[]), 16).unwrap_err();
    assert_eq!((error.status(), error.syndrome()), (None, None));
    refused(Err::<(), _>(error), ErrorKind::InvalidInput, &["opcode 0x800", "takes this opcode"]);

    let queues = Queues::new(&pd, UarKind::NonCached)?;
    let before = env.sim().live_objects();
    let (uar_page, kind) = (qpc(0x68, 24), ErrorKind::InvalidInput);
    refused(queues.variant(&pd, &[(PD, 9999)]), kind, &["bad resource"]);
    refused(queues.variant(&pd, &[(uar_page, 9999)]), kind, &["bad resource"]);
    refused(queues.variant(&pd, &[(LOG_SQ_SIZE, 6)]), kind, &["bad parameter"]);
    assert_eq!(env.sim().live_objects(), before);
    Ok(())
}

test!(a_queue_pair_of_verbs_takes_commands_that_name_it, Sim, Mlx5);
fn a_queue_pair_of_verbs_takes_commands_that_name_it(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let qp = Qp::builder(&pd, on_port(env, Rc::new()), &pd.context().create_cq(8)?).build()?;
    let (own, mut output) = ([(NUMBER, qp.qp_num())], [0; 272]);
    devx::query_qp(&qp, &command(QUERY_QP, &own), &mut output)?;
    assert_eq!(PD.get(&output), u64::from(devx::pd_number(&pd)?));
    for input in [command(QUERY_QP, &[(NUMBER, qp.qp_num() + 1)]), command(TO_ERR_QP, &own)] {
        refused(devx::query_qp(&qp, &input, &mut output), ErrorKind::InvalidInput, &["own object"]);
    }
    let short = devx::query_qp(&qp, &command(QUERY_QP, &own), &mut [0; 16]);
    assert_eq!(short.unwrap_err().status(), Some(Status::BAD_OUTPUT_LENGTH));

    // SAFETY: neither command moves the rings or resets the queue pair.
    let modify = |opcode| unsafe { devx::modify_qp(&qp, &command(opcode, &own), &mut [0; 16]) };
    refused(modify(RTS2RTS_QP), ErrorKind::InvalidState, &["bad QP state"]);
    qp.start()?;
    modify(TO_ERR_QP)?;
    assert_eq!(qp.state()?, QpState::ERROR);
    Ok(())
}

test!(an_object_uses_nothing_of_another_context, Sim, Mlx5);
fn an_object_uses_nothing_of_another_context(env: &Env) -> Result {
    let (ctx, other) = (env.open()?, env.open()?.alloc_pd()?);
    let (object, theirs) =
        (create(&ctx, ALLOC_PD, Uses::new())?, Queues::new(&other, UarKind::NonCached)?);
    let cq = other.context().create_cq(4)?;
    let all: [(&dyn Fn(Uses) -> Uses, &str); 5] = [
        (&|uses| uses.pd(&other), "protection domain"),
        (&|uses| uses.cq(&cq), "CQ"),
        (&|uses| uses.umem(&theirs.cq_memory), "UMEM"),
        (&|uses| uses.uar(&theirs.uar), "UAR"),
        (&|uses| uses.object(&theirs.cq), "DEVX object"),
    ];
    for (add, what) in all {
        refused(create(&ctx, ALLOC_PD, add(Uses::new())), ErrorKind::WrongDomain, &[what]);
        refused(object.hold(add(Uses::new())), ErrorKind::WrongDomain, &[what]);
    }
    Ok(theirs.close()?)
}

test!(what_the_machine_lacks_is_named, Sim, Mlx5);
fn what_the_machine_lacks_is_named(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.devx(false).profile("no-blueflame"))?;
    let (ctx, kind) = (Context::open(nic.name())?, ErrorKind::Unsupported);
    refused(general(&ctx, &command(NOP, &[]), 16), kind, &["lack DEVX"]);
    refused(create(&ctx, ALLOC_PD, Uses::new()), kind, &["lack DEVX"]);
    refused(Umem::new(&ctx, Block::pages(1)?), kind, &["lack DEVX"]);
    refused(devx::eq_number(&ctx, 0), kind, &["lack DEVX"]);
    refused(Uar::new(&ctx, UarKind::BlueFlame), kind, &["write combining", "NonCached"]);

    // libmlx5 goes on without DEVX if that is refused once.
    env.sim().fail_next("get_context", libc::EPERM);
    let ctx = env.open()?;
    general(&ctx, &command(QUERY_HCA_CAP, &[]), 4112)?;
    refused(create(&ctx, ALLOC_PD, Uses::new()), ErrorKind::InvalidInput, &["OpenFlags::DEVX"]);
    refused(Umem::new(&ctx, Block::pages(1)?), ErrorKind::InvalidInput, &["OpenFlags::DEVX"]);
    Ok(())
}

test!(a_umem_counts_against_the_locked_memory_limit, Sim, Mlx5);
fn a_umem_counts_against_the_locked_memory_limit(env: &Env) -> Result {
    let bytes = 4 * page_size();
    let limit = libc::rlimit { rlim_cur: bytes as u64, rlim_max: bytes as u64 };
    // SAFETY: the pointer is to a local. The test has its process to itself.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
    let nic = env.another_sim(|nic| nic.memlock_limit(limit.rlim_cur))?;
    let ctx = Context::open(nic.name())?;
    let first = Umem::new(&ctx, Block::pages(bytes)?)?;
    refused(Umem::new(&ctx, Block::pages(1)?), ErrorKind::MemoryLimit, &["ulimit -l"]);
    first.close()?;
    Ok(Umem::new(&ctx, Block::pages(1)?)?.close()?)
}

test!(another_vendors_device_takes_no_command, Ud, !Mlx5, !Hbl);
fn another_vendors_device_takes_no_command(env: &Env) -> Result {
    let (pd, kind, words) =
        (env.open()?.alloc_pd()?, ErrorKind::Unsupported, ["not an mlx5 device"]);
    let (ctx, nop) = (pd.context(), command(NOP, &[]));
    let qp = Qp::builder(&pd, on_port(env, Ud::new()), &ctx.create_cq(8)?).build()?;
    refused(general(ctx, &nop, 16), kind, &words);
    refused(create(ctx, ALLOC_PD, Uses::new()), kind, &words);
    refused(devx::query_qp(&qp, &nop, &mut [0; 16]), kind, &words);
    refused(Umem::new(ctx, Block::pages(1)?), kind, &words);
    refused(Uar::new(ctx, UarKind::NonCached), kind, &words);
    refused(devx::pd_number(&pd), kind, &words);
    refused(devx::eq_number(ctx, 0), kind, &words);
    refused(QpPath::of(&qp), kind, &words);
    Ok(())
}
