//! How providers differ from what the verbs documentation says.
//!
//! The core loads no vendor's library, but a plain open reaches every vendor's device.

use crate::error::{Error, ErrorExt, ErrorKind};
use crate::qp::SendOps;

/// The provider behind a device, as far as the core must know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Mlx5,
    Efa,
    Hbl,
    Rxe,
    Other,
}

impl Family {
    /// Tells the families apart as libibverbs does: by kernel driver or PCI vendor, and by name
    /// for the devices that have neither. Names alone would not do, since udev renames devices.
    pub(crate) fn of(name: &str, driver: Option<&str>, pci_vendor: Option<u32>) -> Self {
        match (driver, pci_vendor) {
            (Some(driver), _) if driver.starts_with("mlx5") => Self::Mlx5,
            (Some("efa"), _) | (_, Some(0x1d0f)) => Self::Efa,
            (_, Some(0x1da3)) => Self::Hbl,
            _ if name.starts_with("hbl") => Self::Hbl,
            _ if name.starts_with("mlx5") => Self::Mlx5,
            _ => Self::Other,
        }
    }

    /// Refines the family once the device is open. A software device takes any name, and on older
    /// kernels shows the PCI identity of its network card, so its vendor overrules both. Soft-RoCE
    /// reports 0xffffff, or 0 before Linux 5.6.
    pub(crate) fn refine(self, name: &str, vendor_id: u32) -> Self {
        const SIW: u32 = 0x62_6d74;
        match (self, vendor_id) {
            (_, 0xff_ffff) => Self::Rxe,
            (_, 0) if name.starts_with("rxe") => Self::Rxe,
            (_, SIW) => Self::Other,
            (Self::Other, 0x1da3) => Self::Hbl,
            (known, _) => known,
        }
    }

    /// Says what an errno means where the driver gives it a meaning of its own.
    #[cold]
    pub(crate) fn explain(self, error: Error) -> Error {
        let on_a_port = |verb: &str| verb.ends_with("create_cq") || verb.ends_with("modify_qp");
        let (kind, cause, remedy) = match (self, error.verb(), error.errno()) {
            (Self::Hbl, Some("ibv_alloc_pd"), Some(libc::ESRCH)) => {
                (ErrorKind::Busy, "an hbl context has one protection domain", "clone that one")
            }
            (Self::Hbl, Some(verb), Some(libc::EPERM)) if on_a_port(verb) => (
                ErrorKind::InvalidState,
                "a port is not set up, and a plain CQ is on every port of its context",
                "call HblContext::set_up_port first",
            ),
            (Self::Hbl, Some(verb), Some(libc::ENODEV))
                if on_a_port(verb) || verb.starts_with("hbldv_") =>
            {
                (ErrorKind::Unreachable, "the port is down", "check its link")
            }
            _ => return error,
        };
        error.with_kind(kind).because(cause).with_remedy(remedy)
    }

    /// Whether a send completion proves that all earlier requests of the queue are finished, and a
    /// flush completes unsignalled requests too. The specification says so, but EFA is unordered
    /// and siw completes a send ahead of an earlier read, so only checked providers are trusted.
    pub(crate) fn completes_in_order(self) -> bool {
        matches!(self, Self::Mlx5 | Self::Rxe)
    }

    /// hbl registers no memory and cannot post, and its poll returns +95, which reads as a count.
    pub(crate) fn has_data_path(self) -> bool {
        self != Self::Hbl
    }

    /// libefa leaves a destroyed queue pair's completions in the CQ, and gives an error for each.
    /// Release 44 also takes them for those of a new queue pair of the same number, does not look
    /// at a CQ that has no queue pair, and frees a live request's id if `ibv_next_poll` meets one.
    /// It forgets a queue pair even if the destroy fails.
    pub(crate) fn keeps_orphaned_completions(self) -> bool {
        self == Self::Efa
    }

    /// rxe before rdma-core 59 mishandles `ibv_end_poll` after an `ibv_next_poll` that found
    /// nothing: it invents completions, or unlocks twice. Stable branches carry some of the fixes,
    /// so the release cannot tell. Ending and restarting the poll at each entry works on all.
    pub(crate) fn next_poll_is_broken(self) -> bool {
        self == Self::Rxe
    }

    /// rxe before rdma-core 64 adds up the wrong lengths in `ibv_wr_set_sge_list`, and sends
    /// nothing for `ibv_wr_set_inline_data_list`.
    pub(crate) fn wr_lists_are_broken(self, release: Option<u32>) -> bool {
        self == Self::Rxe && release.is_none_or(|release| release < 64)
    }

    /// libmlx5 before rdma-core 64 copies the result of a small read or atomic from the wrong part
    /// of a 128-byte CQE, and reports success. A plain CQ's entries have the size in a variable.
    pub(crate) fn garbles_reads(self, entry_size: Option<u32>, release: Option<u32>) -> bool {
        let chosen = || std::env::var("MLX5_CQE_SIZE").ok()?.trim().parse().ok();
        self == Self::Mlx5
            && release.is_none_or(|release| release < 64)
            && entry_size.or_else(chosen) == Some(128)
    }

    /// If the kernel is updating the clock just then, libmlx5 before rdma-core 65 loses a completion
    /// that has a wall-clock stamp. Before 53 it also keeps the CQ's lock for ever.
    pub(crate) fn wall_clock_is_broken(self, release: Option<u32>) -> bool {
        self == Self::Mlx5 && release.is_none_or(|release| release < 65)
    }

    /// What a queue pair would need to have the operations that it is `lacking`, as the tail
    /// of a message.
    pub(crate) fn why_lacking(self, release: Option<u32>, lacking: SendOps) -> &'static str {
        let writes = lacking.intersects(SendOps::WRITE | SendOps::WRITE_WITH_IMM);
        match self {
            Self::Efa if writes && release.is_some_and(|release| release < 46) => {
                "; on EFA that needs rdma-core 46 or later"
            }
            Self::Efa if writes => "; on EFA that takes SRD, and the capability RDMA_WRITE",
            Self::Efa if lacking.contains(SendOps::READ) => {
                "; on EFA that takes SRD, and the capability RDMA_READ"
            }
            _ => "",
        }
    }

    /// The lengths that a piece of a receive may have. A shorter one is left out, and a longer cut.
    ///
    /// To InfiniBand 0 means 2 GiB, and libmlx5 passes that on to an SRQ. libefa and libsiw take it
    /// as it is, and want at least one piece. mlx5 has 31 bits for a length.
    pub(crate) fn recv_piece_lengths(self, is_iwarp: bool) -> (u32, u32) {
        let least = if self == Self::Efa || is_iwarp { 0 } else { 1 };
        (least, if self == Self::Mlx5 { i32::MAX as u32 } else { u32::MAX })
    }

    /// libefa before rdma-core 59 does not poll a part of a CQ that no queue pair uses. The device
    /// chooses how many parts there are, and which a queue pair gets.
    pub(crate) fn skips_unused_cq_parts(self, release: Option<u32>) -> bool {
        self == Self::Efa && release.is_none_or(|release| release < 59)
    }

    /// Inline bytes that the provider grants at no cost in entry size. Verbs has no query for it.
    pub(crate) fn free_inline(self) -> u32 {
        match self {
            Self::Mlx5 | Self::Rxe => 64,
            Self::Efa => 32,
            Self::Hbl | Self::Other => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Family;

    #[test]
    fn a_renamed_device_keeps_its_family() {
        assert_eq!(Family::of("ibp5s0", Some("mlx5_core"), Some(0x15b3)), Family::Mlx5);
        assert_eq!(Family::of("rdmap16s27", None, Some(0x1d0f)), Family::Efa);
        assert_eq!(Family::of("ibp5s0", Some("mlx4_core"), Some(0x15b3)), Family::Other);
        assert_eq!(Family::of("soft", None, None).refine("soft", 0xff_ffff), Family::Rxe);
    }

    #[test]
    fn a_software_device_is_not_taken_for_its_namesake_or_its_network_card() {
        for (name, driver, pci_vendor) in [
            ("mlx5_0", None, None),
            ("rxe0", None, None),
            ("soft", Some("mlx5_core"), Some(0x15b3)),
            ("soft", Some("ena"), Some(0x1d0f)),
        ] {
            let guess = Family::of(name, driver, pci_vendor);
            assert_eq!(guess.refine(name, 0xff_ffff), Family::Rxe);
            assert!(!guess.refine(name, 0x62_6d74).completes_in_order());
        }
    }
}
