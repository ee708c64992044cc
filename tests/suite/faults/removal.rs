//! A device that is removed under a program, and failures of many queue pairs at once.

use super::buffers::stalled_read;
use super::{status, watched, worker_at};
use crate::capability::Capability::Srq;
use crate::fixture::*;
use crate::harness::{Env, Link, Result, peer, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Qp, WcStatus};

test!(after_a_removal_calls_fail_and_closes_give_everything_back, Sim, Rdma);
fn after_a_removal_calls_fail_and_closes_give_everything_back(env: &Env) -> Result {
    let (Pair { mut worker, pd, a, b }, pool, far) = stalled_read(env)?;
    let (region, witness) = watched(&pd, &[0; 8])?;
    env.sim().remove();

    // A doorbell is a store, which nothing refuses.
    worker.post(b, Op::send(&region), 2)?;
    assert!(worker.poll()?.is_none());
    refused(worker.wait(PATIENCE), ErrorKind::DeviceGone, &[]);
    refused(worker.create_qp(reliable(env)), ErrorKind::DeviceGone, &[]);
    refused(pd.alloc_region(8, READ_WRITE), ErrorKind::DeviceGone, &[]);
    worker.close_qp(a)?;
    let mut done = worker.report()?;
    assert_eq!((done.tag(), status(&done)), (1, WcStatus::WR_FLUSH_ERR));
    assert!(done.take_buf().is_some());
    far.close()?;
    drop((region, pd));
    worker.close()?;
    assert_eq!((pool.available(), witness.is_freed()), (1, true));
    refused(env.open(), ErrorKind::NoDevice, &[]);
    Ok(())
}

test!(a_removed_device_leaves_no_descriptor_and_no_memory_behind, Sim, Ud);
fn a_removed_device_leaves_no_descriptor_and_no_memory_behind(env: &Env) -> Result {
    let descriptors = || std::fs::read_dir("/proc/self/fd").map(Iterator::count);
    let mut before = 0;
    // The first round opens what the process keeps.
    for _ in 0..2 {
        before = descriptors()?;
        let nic = env.another_sim(|nic| nic)?;
        let Pair { mut worker, pd, a, b } =
            Pair::within(worker_at(env, &nic)?, on_port(env, Ud::new()))?;
        let (pool, (region, witness)) = (pd.alloc_pool(2, 64)?, watched(&pd, &[0; 8])?);
        let raw_cq = pd.context().create_cq(8)?;
        let raw_qp = Qp::builder(&pd, on_port(env, Ud::new()), &raw_cq).build()?;
        worker.recv(b, pool.get().unwrap(), 0)?;
        if env.has(Srq) {
            let srq = worker.create_srq(&SrqOptions::new(4).for_ud())?;
            worker.create_qp(on_port(env, Ud::new()).srq(srq))?;
            worker.recv(srq, pool.get().unwrap(), 0)?;
        }
        nic.pause();
        let peer = worker.add_peer(a, &worker.endpoint(b)?)?;
        worker.post(a, Op::send(&region).to(peer), 1)?;
        assert!(worker.arm()?);

        nic.remove();
        drop((region, raw_cq, worker, raw_qp));
        assert_eq!((pool.available(), witness.is_freed()), (2, true));
        pool.close()?;
        let ctx = pd.context().clone();
        pd.close()?;
        ctx.close()?;
    }
    assert_eq!(descriptors()?, before);
    Ok(())
}

test!(the_removal_of_one_device_does_not_excuse_anothers_failed_destroy, Sim; leaks());
fn the_removal_of_one_device_does_not_excuse_anothers_failed_destroy(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic)?;
    let regions = |pd: Pd| (0..env.size(2000, 50)).map(move |_| watched(&pd, &[0; 8]));
    let gone: Vec<_> = regions(Context::open(nic.name())?.alloc_pd()?).collect::<Result<_, _>>()?;
    let sick: Vec<_> = regions(env.open()?.alloc_pd()?).collect::<Result<_, _>>()?;
    nic.remove();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for (region, witness) in gone {
                assert!(region.close().is_ok() && witness.is_freed());
            }
        });
        for (region, witness) in sick {
            env.sim().fail_next("dereg_mr", libc::EIO);
            refused(region.close(), ErrorKind::DeviceGone, &["leaked"]);
            assert!(!witness.is_freed());
        }
    });
    Ok(())
}

test!(a_renamed_device_is_not_taken_for_gone_while_it_is_being_removed, Sim, Mlx5, !Direct, !Memcheck; slow());
fn a_renamed_device_is_not_taken_for_gone_while_it_is_being_removed(env: &Env) -> Result {
    let opened_before = env.open()?;
    let new_name = rename_in_sysfs(opened_before.device(), "renamed")?;
    // Another device takes the old name.
    std::fs::create_dir(opened_before.device().sysfs_path())?;
    let pds = [opened_before.alloc_pd()?, opened_before.device().open()?.alloc_pd()?];
    let regions = || pds.iter().map(|pd| watched(pd, &[0; 8])).collect::<Result<Vec<_>, _>>();
    let (early, late) = (regions()?, regions()?);

    // The simulator knows only the old name, so the removal's last step is left to the test.
    env.sim().remove();
    for (region, witness) in early {
        refused(region.close(), ErrorKind::DeviceGone, &["leaked"]);
        assert!(!witness.is_freed());
    }
    std::fs::remove_dir_all(new_name)?;
    for (region, witness) in late {
        region.close()?;
        assert!(witness.is_freed());
    }
    Ok(())
}

test!(the_environment_cannot_excuse_a_failed_destroy, Sim, !Memcheck);
fn the_environment_cannot_excuse_a_failed_destroy(env: &Env) -> Result {
    // SAFETY: the test has its process to itself, and the simulator's thread reads no variable.
    unsafe { std::env::set_var("RDMAV_ALLOW_DISASSOC_DESTROY", "1") };
    // libibverbs reads it once, which this process has done.
    env.peer(fail_a_deregistration)?.finish()
}

peer!(fail_a_deregistration);
fn fail_a_deregistration(env: &Env, _: &mut Link) -> Result {
    assert!(std::env::var_os("RDMAV_ALLOW_DISASSOC_DESTROY").is_some());
    let (region, witness) = watched(&env.open()?.alloc_pd()?, &[0; 8])?;
    env.sim().fail_next("dereg_mr", libc::EIO);
    refused(region.close(), ErrorKind::DeviceGone, &["leaked"]);
    assert!(!witness.is_freed());
    Ok(())
}

test!(thousands_of_failed_queue_pairs_need_no_deep_stack, Sim, Mlx5, !Memcheck; slow());
fn thousands_of_failed_queue_pairs_need_no_deep_stack(env: &Env) -> Result {
    const COUNT: u32 = 2000;
    let nic = env.another_sim(verbs_sim::Builder::stepped)?;
    let mut worker = worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 2 * COUNT)?;
    for tag in 0..COUNT {
        let qp = worker.create_qp(Rc::new().send_depth(1).recv_depth(1))?;
        worker.recv(qp, worker.pd().alloc_buf(64)?, tag.into())?;
        assert!(nic.fail_qp(worker.endpoint(qp)?.qp_num()));
    }
    nic.step();
    // Now no move to ERR succeeds, so each failure leads to a destroy, which turns up the others.
    nic.remove();
    let poller = std::thread::Builder::new().stack_size(256 << 10);
    let reports = poller.spawn(move || worker.report_list(COUNT as usize))?.join().unwrap()?;
    assert!(reports.iter().map(Done::tag).eq(0..COUNT.into()));
    assert!(reports.into_iter().all(|done| done.into_buf().is_some()));
    Ok(())
}
