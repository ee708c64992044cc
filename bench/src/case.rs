//! One way to do one row's work, as `cargo xtask bench` names it.

use std::path::Path;

use anyhow::{Result, bail};
use libloading::Library;
use verbs_sim::{Device, Model};

pub struct Case<'a> {
    pub name: &'a str,
    pub efa: bool,
    pub path: &'a str,
    pub work: &'a str,
    pub batch: u32,
    pub qps: u32,
    /// Only the last send of a batch is signalled.
    pub signal_last: bool,
    /// `ibv_post_send`, not `ibv_wr_*`.
    pub classic_post: bool,
    /// `ibv_poll_cq`, not `ibv_start_poll`.
    pub classic_poll: bool,
    directory: &'a Path,
}

impl<'a> Case<'a> {
    pub fn parse(name: &'a str, directory: &'a Path) -> Result<Self> {
        let &[device, path, work, batch, qps, signal, post, poll] =
            &*name.split('/').collect::<Vec<_>>()
        else {
            bail!("a case has eight parts");
        };
        Ok(Self {
            name,
            efa: device == "efa",
            path,
            work,
            batch: batch.parse()?,
            qps: qps.parse()?,
            signal_last: signal == "last",
            classic_post: post == "classic",
            classic_poll: poll == "classic",
            directory,
        })
    }

    /// A simulated device that works only when it is stepped.
    pub fn new_device(&self) -> Result<Device> {
        Ok(Device::builder(if self.efa { Model::Efa } else { Model::Mlx5 }).stepped().build()?)
    }

    /// The contender's library for a `family` of benchmarks. It is never unloaded.
    pub fn library(&self, family: &str) -> Result<&'static Library> {
        let file = self.directory.join(format!("{family}-{}.so", self.path));
        // SAFETY: xtask built the library from `c/` or `sideway/`, and loading it runs none of that.
        Ok(Box::leak(Box::new(unsafe { Library::new(file) }?)))
    }
}
