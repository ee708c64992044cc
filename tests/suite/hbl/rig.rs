//! What the Gaudi tests start from, and one way to steer both the stand-in and the simulator.

use super::standin;
use crate::capability::Capability::{HblStandin, Sim};
use crate::harness::{Env, Result};
use anyhow::Context as _;
use rdma_verbs::hbl::*;
use rdma_verbs::{Device, Pd, Rc};

/// The entries in each work queue of a [`Rig`]'s port.
pub const ENTRIES: u32 = 256;

pub fn find(name: &str) -> Result<Device> {
    let devices = HblLibrary::system()?.devices()?;
    devices.into_iter().find(|device| device.name() == name).context("libhbl does not list it")
}

/// The row's device.
pub fn device(env: &Env) -> Result<Device> {
    find(env.device().unwrap_or("hbl_0"))
}

/// The defaults, but for a file in place of the accelerator that the stand-in does not have.
pub fn options(env: &Env) -> Result<OpenOptions> {
    Ok(match env.has(HblStandin) {
        true => OpenOptions::new().accelerator(tempfile::tempfile()?),
        false => OpenOptions::new(),
    })
}

pub fn open(env: &Env) -> Result<HblContext> {
    Ok(HblContext::open_with(&device(env)?, &options(env)?)?)
}

/// A second device, and what keeps it there. Needs `HblModel`.
pub fn another(env: &Env) -> Result<(Device, Option<verbs_sim::Device>)> {
    let sim = env.has(Sim).then(|| env.another_sim(|builder| builder)).transpose()?;
    Ok((find(sim.as_ref().map_or("hbl_1", |sim| sim.name()))?, sim))
}

/// The row's port.
pub fn port_number(env: &Env) -> u8 {
    env.port().unwrap_or(1)
}

/// A context with one port set up, its domain, and a CQ.
pub struct Rig {
    pub ctx: HblContext,
    pub port: HblPort,
    pub pd: Pd,
    pub cq: HblCq,
}

impl Rig {
    pub fn new(env: &Env) -> Result<Self> {
        Self::with(env, PortOptions::new(8, ENTRIES).caps(PortCaps::ADVANCED))
    }

    pub fn with(env: &Env, options: PortOptions) -> Result<Self> {
        Ok(Self::on(open(env)?, port_number(env), &options)?)
    }

    pub fn on(ctx: HblContext, port: u8, options: &PortOptions) -> rdma_verbs::Result<Self> {
        let port = ctx.set_up_port(port, options)?;
        Ok(Self { pd: ctx.alloc_pd()?, cq: port.create_cq(CqType::QP, 64)?, ctx, port })
    }

    /// A queue pair in RESET.
    pub fn qp(&self) -> rdma_verbs::Result<HblQp> {
        HblQp::builder(&self.pd, Rc::new(), &self.cq).build()
    }

    /// A queue pair in INIT.
    pub fn started(&self) -> rdma_verbs::Result<HblQp> {
        let mut qp = self.qp()?;
        qp.start(&HblQpAttr::new()).map(|()| qp)
    }

    /// A queue pair in RTS, connected to itself.
    pub fn ready(&self, attr: &HblQpAttr) -> rdma_verbs::Result<HblQp> {
        let mut qp = self.qp()?;
        qp.start(attr)?;
        qp.connect(&qp.endpoint()?, attr).map(|()| qp)
    }
}

pub fn vxlan() -> EncapOptions {
    EncapOptions::over_udp(4789, &[8, 0, 0, 0, 0, 0, 42, 0])
}

/// Reads the first and the last byte, which crashes if they are not mapped.
pub fn touch(mapping: Mapping<'_>) {
    for at in [0, mapping.offset(), mapping.size().unwrap_or(1) - 1] {
        // SAFETY: the mapping is live and has these bytes, which is what is being tested.
        unsafe { mapping.as_ptr().add(at).read_volatile() };
    }
}

/// Makes the next call of `verb` fail. Needs `HblModel`.
pub fn fail_next(env: &Env, verb: &str, errno: i32) {
    if env.has(HblStandin) {
        return standin::fail_next(&verb.replacen("ibv_", "hlibv_", 1), errno);
    }
    let (_, name) = verb.split_once('_').expect("a verb has a prefix");
    match name {
        "open_device" => env.sim().fail_next("get_context", errno),
        _ if verb == "hbldv_query_port" => env.sim().fail_next("query_port_ex", errno),
        _ => env.sim().fail_next(name, errno),
    }
}

/// Needs `HblModel`.
pub fn take_port_down(env: &Env, port: u8) {
    match env.has(HblStandin) {
        true => standin::set_ports_down(1 << port),
        false => env.sim().set_port_up(port, false),
    }
}

/// How many objects the row's device has, its context included. Needs `HblModel`.
pub fn live_objects(env: &Env) -> usize {
    if env.has(HblStandin) { standin::live_objects() } else { env.sim().live_objects().len() }
}

/// Asserts that everything is destroyed, and was in the right order. Needs `HblModel`.
#[track_caller]
pub fn assert_clean(env: &Env) {
    assert_eq!(live_objects(env), 0);
    if env.has(HblStandin) {
        assert_eq!(standin::misuses(), 0);
    }
}
