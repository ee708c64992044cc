//! What a test can ask of a row. xtask compiles this file too, to check the rows that it reads.

use serde::{Deserialize, Serialize};
use std::fmt;

/// Something that a row has or lacks. `probe.rs` finds out which, and `tests/matrix.toml` says
/// what to expect, in kebab case. Users' hosts files name these too, so never rename one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Capability {
    // The row itself.
    /// The device is simulated, so a test can inject faults.
    Sim,
    /// The row runs in the throw-away guest, where a test may reconfigure the network.
    Guest,
    /// The tests run under valgrind's memcheck.
    Memcheck,
    /// The tests are aarch64 programs under qemu-user. That ignores `madvise` and limits on the address
    /// space, and has a thread of its own. The host's programs cannot load what is built for the row.
    Emulated,
    /// The row asks for its device's direct data path.
    Direct,
    /// The row loads the stand-in for Intel's libhbl.
    HblStandin,
    /// libhbl drives no Gaudi: it is the stand-in, or its device is simulated. Either has Gaudi2's
    /// figures, and takes faults.
    HblModel,
    /// rdma-core's example programs are installed.
    StockPrograms,
    /// The row gives its device's IP addresses.
    IpAddress,

    // The library, and the kind of device.
    /// rdma-core 65 or later.
    #[serde(rename = "rdma-core-65")]
    RdmaCore65,
    Mlx5,
    Efa,
    Hbl,
    Rxe,
    Infiniband,
    Roce,
    Iwarp,

    // What the device does.
    /// RC queue pairs that connect by their endpoints, as iWARP's cannot.
    Rc,
    Uc,
    Ud,
    /// RC, or else SRD: what `fixture::reliable` gives.
    Reliable,
    /// That transport has reads and writes, as early EFA devices do not.
    Rdma,
    Srq,
    Atomics,
    /// `ibv_create_cq_ex` and `ibv_start_poll`.
    ExtendedCq,
    /// `ibv_wr_*`.
    ExtendedQp,
    Timestamps,
    ParentDomains,
    ThreadDomains,
    OnDemandPaging,
    /// Completion counters.
    Counters,
    /// A plain file or a memfd registers as a dma-buf, as it does only on the simulator.
    DmaBuf,
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
