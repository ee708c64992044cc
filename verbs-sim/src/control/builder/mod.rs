//! Describing a device.

mod check;
mod text;

use std::time::Duration;

pub(super) use check::check_name;

use crate::{Device, Error, Fabric, Link, Model, pci};

/// Linux sends a message of the connection manager 16 times, 4.3 s apart.
const CM_TIMEOUT: Duration = Duration::from_nanos(16 * (4096 << 20));

/// The description of a device.
///
/// As text it is a model followed by options: `mlx5:link=roce:ports=2:mtu=1024`. The options are
/// `link` (`ib` or `roce`), `ports`, `mtu`, `profile`, `seed`, `memlock` (bytes, or `rlimit`),
/// `late-flush` (microseconds), `checks` (`usual` or `strict`), `pci`, `numa`, `port-down-after` and
/// `remove-after` (requests); for mlx5 `small-receives` (`checked` or `unchecked`), `pkeys` (as in
/// `7fff+ffff`), `interface`, `devx` and `odp` (`on` or `off`), `lag` (ports), `ece` (in hex),
/// `port-speed` (Mb/s) and
/// `cm-timeout` (milliseconds); and for EFA `counter-max`, `max-rdma` (bytes) and `doorbells`
/// (`polled` or `trapped`).
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) model: Model,
    pub(crate) link: Link,
    pub(crate) ports: u8,
    pub(crate) mtu: u32,
    pub(crate) profile: Option<String>,
    pub(crate) seed: u64,
    /// Whether the seed was given, and so decides the memory keys.
    pub(crate) seeded: bool,
    pub(crate) strict: bool,
    pub(crate) cm_timeout: Duration,
    pci: Option<String>,
    pub(crate) numa_node: u32,
    pub(crate) pkeys: Option<Vec<u16>>,
    pub(crate) interface: Option<String>,
    pub(crate) devx: bool,
    pub(crate) odp: bool,
    pub(crate) lag_ports: Option<u8>,
    pub(crate) ece: u32,
    pub(crate) port_speed: Option<u64>,
    pub(crate) stepped: bool,
    pub(crate) memlock_limit: Option<u64>,
    pub(crate) late_flush: Duration,
    pub(crate) unchecked_small_receives: bool,
    pub(crate) counter_max: Option<u64>,
    pub(crate) max_rdma_size: Option<u32>,
    pub(crate) trap_doorbells: bool,
    pub(crate) port_down_after: Option<u64>,
    pub(crate) remove_after: Option<u64>,
    pub(crate) fabric: Option<Fabric>,
}

impl Builder {
    pub(crate) fn new(model: Model) -> Self {
        Self {
            model,
            link: Link::default(),
            ports: 1,
            mtu: 4096,
            profile: None,
            seed: 0,
            seeded: false,
            strict: false,
            cm_timeout: CM_TIMEOUT,
            pci: None,
            numa_node: 0,
            pkeys: None,
            interface: None,
            devx: false,
            odp: false,
            lag_ports: None,
            ece: 0,
            port_speed: None,
            stepped: false,
            memlock_limit: None,
            late_flush: Duration::ZERO,
            unchecked_small_receives: false,
            counter_max: None,
            max_rdma_size: None,
            trap_doorbells: false,
            port_down_after: None,
            remove_after: None,
            fabric: None,
        }
    }

    /// The link layer of an mlx5 device. The default is InfiniBand.
    pub fn link(self, link: Link) -> Self {
        Self { link, ..self }
    }

    /// The number of an mlx5 device's ports, from 1 (the default) to 4. EFA has 1, and hbl 24.
    pub fn ports(self, ports: u8) -> Self {
        Self { ports, ..self }
    }

    /// The ports' active MTU in bytes: a power of two from 256 to 4096 (the default).
    pub fn mtu(self, mtu: u32) -> Self {
        Self { mtu, ..self }
    }

    /// A generation of the device. Each [`Model`] lists its own.
    pub fn profile(self, profile: &str) -> Self {
        Self { profile: Some(profile.into()), ..self }
    }

    /// Decides the memory keys, and the order in which unordered requests complete. Without a seed no
    /// two devices of a fabric issue the same keys, so give each device a seed of its own.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, seeded: true, ..self }
    }

    /// Adds the checks that hardware probably makes, and that programs may not have met. mlx5 counts
    /// its rings against the [locked-memory limit](Self::memlock_limit). EFA fails a read or write
    /// of no bytes unless it has one SGE with a valid lkey, and a valid remote address.
    pub fn strict(self) -> Self {
        Self { strict: true, ..self }
    }

    /// The device's place in the PCI hierarchy: the addresses of its bridges from the root port
    /// down, then its own, as in `0000:10:01.0/0000:11:00.0`. The domain may be left out, and among
    /// options a hyphen stands for each colon. A process has one hierarchy, so give each test that
    /// runs beside others a domain of its own. The default is a free slot of a root bus.
    pub fn pci(self, path: &str) -> Self {
        Self { pci: Some(path.into()), ..self }
    }

    /// The NUMA node that sysfs gives for the device and its new bridges. The default is 0.
    pub fn numa_node(self, node: u32) -> Self {
        Self { numa_node: node, ..self }
    }

    /// The P_Key table of each InfiniBand port, of 1 to 128 entries. Two QPs reach each other if their
    /// keys are of one partition and either has the top bit, which makes a full member. The default
    /// is `0xffff` alone.
    pub fn pkeys(self, pkeys: &[u16]) -> Self {
        Self { pkeys: Some(pkeys.into()), ..self }
    }

    /// The network interface that sysfs names for an mlx5 device and its RoCE GIDs. No traffic takes
    /// it. The default is `lo` under the preloaded library, and otherwise none.
    pub fn interface(self, name: &str) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// Whether an mlx5 device offers on-demand paging, explicit and implicit, and prefetching. By default
    /// it does not.
    pub fn odp(self, offered: bool) -> Self {
        Self { odp: offered, ..self }
    }

    /// Whether an mlx5 device offers DEVX, by which a program sends commands to the firmware. libmlx5
    /// then uses it in every context. The default is not to.
    pub fn devx(self, offered: bool) -> Self {
        Self { devx: offered, ..self }
    }

    /// Makes an mlx5 device on RoCE a bond of 2 to 4 ports, which programs see as one. Each QP gets
    /// the next of them in turn, which a program can query and change through [DEVX](Self::devx).
    pub fn lag(self, ports: u8) -> Self {
        Self { lag_ports: Some(ports), ..self }
    }

    /// The ECE options that an mlx5 device offers: a version in the top four bits, and then a bit for
    /// each feature. Of a peer's it takes the lower version and the common bits. The default is 0, for
    /// a device without ECE.
    pub fn ece(self, options: u32) -> Self {
        Self { ece: options, ..self }
    }

    /// The effective speed of an mlx5 device's ports in Mb/s, a multiple of 100. The default is a kernel
    /// that cannot tell it.
    pub fn port_speed(self, mbps: u64) -> Self {
        Self { port_speed: Some(mbps), ..self }
    }

    /// Gives the device no thread, so that it works only in [`Device::step`].
    pub fn stepped(self) -> Self {
        Self { stepped: true, ..self }
    }

    /// Counts the device's registrations against a limit, as the kernel counts them against
    /// `RLIMIT_MEMLOCK`: `ENOMEM` beyond it, and `EPERM` if it is 0. The default is no limit.
    pub fn memlock_limit(self, bytes: u64) -> Self {
        Self { memlock_limit: Some(bytes), ..self }
    }

    /// Reports each flushed request `delay` after its QP has failed, and the QP's last-WQE event as
    /// long after that, up to a minute each. So a move to ERR returns before its flush, as it may on
    /// hardware, and a QP that is destroyed meanwhile loses both. On a [stepped](Self::stepped) device
    /// any delay is one step. The default is none.
    pub fn late_flush(self, delay: Duration) -> Self {
        Self { late_flush: delay, ..self }
    }

    /// Makes an mlx5 device accept any message that it can put in a CQE, even one that is longer than
    /// its receive. No public source says whether NICs check that first.
    pub fn unchecked_small_receives(self) -> Self {
        Self { unchecked_small_receives: true, ..self }
    }

    /// Makes an EFA device see every write to a doorbell, and not only the latest. It can then hold
    /// each to the send queue's `max_batch`, and a trace has them all.
    ///
    /// Each write costs a signal: the process gets a handler for `SIGSEGV`, which it must not replace
    /// or block. This has no effect under valgrind, or on other architectures than x86-64.
    pub fn trap_doorbells(self) -> Self {
        Self { trap_doorbells: true, ..self }
    }

    /// The value after which an EFA completion counter wraps to 0. The default is 2³¹ − 1.
    pub fn counter_max(self, value: u64) -> Self {
        Self { counter_max: Some(value), ..self }
    }

    /// The longest read or write of an EFA device that has them. The default is 1 GiB.
    pub fn max_rdma_size(self, bytes: u32) -> Self {
        Self { max_rdma_size: Some(bytes), ..self }
    }

    /// How long the connection manager waits for the answer to a request, an acceptance or a disconnect
    /// of an mlx5 device, up to an hour. The default is Linux's, 69 s.
    pub fn cm_timeout(self, timeout: Duration) -> Self {
        Self { cm_timeout: timeout, ..self }
    }

    /// Takes a port down, as [`Device::set_port_up`] does, once the device has carried this many
    /// work requests. It is the port that carried the last of them, and it carries no more.
    ///
    /// A request counts once, when its last byte first leaves for another device or is accepted by
    /// this one. Each page of a transfer is a work request.
    pub fn port_down_after(self, requests: u64) -> Self {
        Self { port_down_after: Some(requests), ..self }
    }

    /// Unplugs the device, as [`Device::remove`] does, once it has carried this many work requests.
    /// They count as for [`port_down_after`](Self::port_down_after). The last that it sent reach
    /// their peer, and may never complete.
    pub fn remove_after(self, requests: u64) -> Self {
        Self { remove_after: Some(requests), ..self }
    }

    /// The fabric to join. The default is a private one.
    pub fn fabric(self, fabric: &Fabric) -> Self {
        Self { fabric: Some(fabric.clone()), ..self }
    }

    /// Plugs the device in. libibverbs lists it from now on, beside any real ones.
    ///
    /// # Errors
    /// [`Error::Options`] if the options describe no device, or its PCI address is taken.
    /// [`Error::Library`] without libibverbs or the model's provider. [`Error::System`] if a socket, a
    /// thread or a file under `TMPDIR` cannot be made.
    pub fn build(&self) -> Result<Device, Error> {
        self.check()?;
        Device::plug_in(self)
    }

    /// Empty if the device may be anywhere.
    pub(crate) fn pci_path(&self) -> Result<Vec<pci::Address>, Error> {
        self.pci.as_deref().map_or(Ok(Vec::new()), pci::parse_path)
    }
}
