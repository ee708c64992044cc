//! Programs that fork, or cancel or end threads, fare on the simulator as they would on a kernel.

use super::{impatient, status};
use crate::fixture::{Reports, connect_over, worker};
use crate::harness::{Env, Link, Result, eventually, peer, test};
use rdma_verbs::WcStatus;
use rdma_verbs::prelude::*;
use std::ffi::c_int;

// Forks a helper that outlives it, until the test's process group is ended.
peer!(fork_a_helper);
fn fork_a_helper(env: &Env, link: &mut Link) -> Result {
    let mut worker = worker(env)?;
    let qp = connect_over(link, &mut worker, impatient(env))?;
    worker.recv(qp, worker.pd().alloc_buf(8)?, 0)?;
    link.send([])?;
    worker.successes::<1>()?;
    // SAFETY: the child only sleeps and exits.
    unsafe {
        if libc::fork() == 0 {
            libc::sleep(100);
            libc::_exit(0);
        }
    }
    link.exchange([]).map(drop)
}

test!(a_forked_helper_does_not_keep_its_killed_parent_alive, Sim, Reliable);
fn a_forked_helper_does_not_keep_its_killed_parent_alive(env: &Env) -> Result {
    let (mut worker, mut parent) = (worker(env)?, env.peer(fork_a_helper)?);
    let qp = connect_over(&mut parent, &mut worker, impatient(env))?;
    parent.recv()?;
    worker.post(qp, Op::send_inline(b"alive"), 0)?;
    worker.successes::<1>()?;
    parent.recv()?;
    parent.kill();

    worker.post(qp, Op::send_inline(b"dead"), 1)?;
    let done = worker.report()?;
    assert!([WcStatus::RETRY_EXC_ERR, WcStatus::RESP_TIMEOUT_ERR].contains(&status(&done)));
    Ok(())
}

test!(a_command_is_no_cancellation_point, Sim);
fn a_command_is_no_cancellation_point(env: &Env) -> Result {
    unsafe extern "C" {
        fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
    }
    let ctx = env.open()?;
    let cancelled = std::thread::spawn(move || {
        let mut state = -1;
        // SAFETY: the cancellation is deferred, and is disabled before any call that acts on it.
        let pd = unsafe {
            libc::pthread_cancel(libc::pthread_self());
            let pd = ctx.alloc_pd();
            pthread_setcancelstate(1, &mut state);
            pd
        };
        assert_eq!(state, 0, "the command left cancellation enabled");
        pd?.close()
    });
    Ok(cancelled.join().expect("the thread ends as usual")?)
}

// Memcheck would count all that the child has inherited as leaked.
test!(a_devices_thread_ends_with_the_programs_last, Sim, Mlx5, !Memcheck, !Emulated);
fn a_devices_thread_ends_with_the_programs_last(env: &Env) {
    // SAFETY: the only other thread is the device's, and the child shares none of its state. The
    // child's main thread ends without unwinding, as if by `pthread_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let code = c_int::from(env.another_sim(|nic| nic).map(std::mem::forget).is_err());
        // SAFETY: as above.
        unsafe {
            libc::syscall(if code == 0 { libc::SYS_exit } else { libc::SYS_exit_group }, code)
        };
    }
    let mut status = -1;
    // SAFETY: the pointer is to a local.
    eventually(
        "the child ends",
        || unsafe { libc::waitpid(child, &mut status, libc::WNOHANG) } != 0,
    );
    assert_eq!(status, 0);
}
