//! An mlx5 that neither its name nor sysfs gives away.

use super::direct;
use crate::fixture::{Pair, Reports, reliable, rename_in_sysfs};
use crate::harness::{Env, Result, test};
use rdma_verbs::mlx5::Mlx5Cq;
use rdma_verbs::prelude::*;
use std::fs;

const NAME: &str = "ibp5s0";

/// Renames the row's device, and hides its driver.
fn disguise(env: &Env) -> Result {
    let device = env.open()?.device().clone();
    fs::remove_file(device.sysfs_path().join("device/uevent"))?;
    // libibverbs reads the name again only if the directory's time has changed.
    fs::File::open(device.sysfs_path())?.set_modified(std::time::UNIX_EPOCH)?;
    rename_in_sysfs(&device, NAME).map(drop)
}

test!(a_buffer_has_one_owner_whatever_the_device_is_called, Sim, Mlx5, Rc);
fn a_buffer_has_one_owner_whatever_the_device_is_called(env: &Env) -> Result {
    disguise(env)?;
    let pd = Context::open(NAME)?.alloc_pd()?;
    let worker = Worker::new(&pd, Mlx5Cq::new(pd.context(), direct(64))?)?;
    let Pair { mut worker, a, .. } = Pair::within(worker, reliable(env))?;
    assert!(worker.qp_caps(a)?.max_inline >= 64, "it was not taken for an mlx5");

    let (far, pool) = (pd.alloc_region(64, Access::REMOTE_WRITE)?, pd.alloc_pool(8, 64)?);
    (0..4).try_for_each(|tag| worker.post(a, Op::write(pool.get().unwrap(), far.remote()), tag))?;
    let held = worker.successes::<4>()?;
    worker.recv(a, pd.alloc_buf(8)?, 4)?;
    drop(worker);
    assert_eq!(pool.available(), 4);
    drop(held);
    assert_eq!(pool.available(), 8);
    Ok(())
}
