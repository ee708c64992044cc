//! How providers differ from what the verbs documentation says.
//!
//! The core loads no vendor's library, but a plain open reaches every vendor's device. So a device
//! gets one [`Quirks`] value when it opens, and no other file of the core names a vendor in a test.

use std::ops::RangeInclusive;

use crate::error::{Error, ErrorExt, ErrorKind};
use crate::qp::SendOps;

/// The provider behind a device, as far as the core must know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Mlx5,
    Efa,
    Hbl,
    Rxe,
    Siw,
    Other,
}

impl Family {
    /// Guesses the family before the device is open, as libibverbs does: by kernel driver or PCI
    /// vendor, and by name for devices that have neither. udev may have changed the name.
    pub(crate) fn guess(name: &str, driver: Option<&str>, pci_vendor: Option<u32>) -> Self {
        match (driver, pci_vendor) {
            (Some(driver), _) if driver.starts_with("mlx5") => Self::Mlx5,
            (Some("efa"), _) | (_, Some(0x1d0f)) => Self::Efa,
            (_, Some(0x1da3)) => Self::Hbl,
            _ if name.starts_with("hbl") => Self::Hbl,
            _ if name.starts_with("mlx5") => Self::Mlx5,
            _ => Self::Other,
        }
    }

    /// Corrects the guess once the device is open. `library` is the name of the file whose code
    /// polls the device's CQs, which settles the matter if it is one that we know.
    ///
    /// A software device takes any name, and on older kernels shows the PCI identity of its network
    /// card, so its vendor overrules both. Soft-RoCE reports 0xffffff, or 0 before Linux 5.6.
    pub(crate) fn refine(self, name: &str, vendor_id: u32, library: Option<&str>) -> Self {
        const SIW: u32 = 0x62_6d74;
        let stem = library.and_then(|file| file.split(['.', '-']).next());
        match (self, vendor_id, stem) {
            (.., Some("libmlx5")) => Self::Mlx5,
            (.., Some("libefa")) => Self::Efa,
            (.., Some("librxe")) | (_, 0xff_ffff, _) => Self::Rxe,
            (_, 0, _) if name.starts_with("rxe") => Self::Rxe,
            (_, SIW, _) => Self::Siw,
            (Self::Other, 0x1da3, _) => Self::Hbl,
            (guess, ..) => guess,
        }
    }
}

/// What the core must do differently for one device.
#[derive(Clone, Debug)]
pub(crate) struct Quirks {
    family: Family,
    release: Option<u32>,

    /// hbl registers no memory and cannot post, and its poll returns +95, which reads as a count.
    pub(crate) has_data_path: bool,
    /// The hbl driver allows one context for each device, and libhbl opens one device at a time.
    pub(crate) one_context: bool,
    /// Peers know an hbl QP by a hardware number that only libhbl can tell.
    pub(crate) hides_qp_numbers: bool,
    /// The hbl driver puts event data where a query's access flags belong.
    pub(crate) hides_access_flags: bool,

    /// Whether the library's send completion proves that all earlier requests of the queue are
    /// finished, and a flush completes unsignalled requests too. The specification says so, but EFA
    /// is unordered and siw completes a send ahead of an earlier read, so only checked providers are
    /// trusted. A direct path speaks for itself.
    pub(crate) completes_in_order: bool,
    /// EFA has neither RC nor UC.
    pub(crate) has_connected_transports: bool,
    /// libefa refuses `IBV_SEND_FENCE`.
    pub(crate) has_fence: bool,
    /// libefa's `ibv_post_send` takes only sends.
    pub(crate) classic_post_only_sends: bool,
    /// The verbs limits of EFA are the smaller of its send and receive limits, and its own specs
    /// know better.
    pub(crate) specs_check_own_limits: bool,
    /// libefa rewinds its table of request ids on a reset, without rebuilding it.
    pub(crate) can_reset_qps: bool,
    /// EFA names a sender by the number of the address handle that this side has for it.
    pub(crate) names_senders_by_ah: bool,
    /// Inline bytes that the provider grants at no cost in WQE size. Verbs has no query for it.
    pub(crate) free_inline: u32,

    /// The lengths that an SGE of a receive may have. A shorter one is left out, and a longer cut.
    ///
    /// To InfiniBand 0 means 2 GiB, and libmlx5 passes that on to an SRQ. libefa and libsiw take it
    /// as it is, and want at least one SGE. mlx5 has 31 bits for a length.
    pub(crate) recv_sge_lengths: RangeInclusive<u32>,
    /// An EFA receive descriptor has 16 bits for a length, and libefa 44 drops the others. It also
    /// loses a receive that has no SGE.
    pub(crate) narrow_recv_descriptors: bool,
    /// siw reads into the WQE's first SGE, even if an earlier request has left that there.
    pub(crate) empty_read_needs_sge: bool,
    /// libfabric gives EFA's empty reads and writes one empty SGE with a valid lkey. Nothing says that
    /// the device takes them without.
    pub(crate) empty_rdma_needs_lkey: bool,
    /// libmlx5 copies a small message out of its CQE without looking for the end of the receive's
    /// SGEs. If the message is too long, it follows those that an earlier receive left in the WQE,
    /// and on an SRQ it takes the start of the next WQE for one more.
    pub(crate) copies_past_recv_list: bool,
    /// libefa before rdma-core 46 reports a write with an immediate value as a received message.
    pub(crate) reports_writes_as_sends: bool,

    /// libefa leaves a destroyed queue pair's completions in the CQ, and gives an error for each.
    /// Release 44 also takes them for those of a new queue pair of the same number, and frees a live
    /// request's id if `ibv_next_poll` meets one. It forgets a queue pair even if the destroy fails.
    pub(crate) keeps_orphaned_completions: bool,
    /// libefa before rdma-core 59 does not poll a sub-CQ that no queue pair uses. The device chooses
    /// how many sub-CQs there are, and which a queue pair gets.
    pub(crate) skips_unused_sub_cqs: bool,
    /// Whether the last receive that a queue pair took from an SRQ may complete after the move to
    /// ERR has returned, and be lost in the destroy. rxe and siw finish their work before a destroy
    /// returns and leave its completions in the CQ, and rxe in Linux 6.1 raises no last-WQE event.
    pub(crate) needs_last_wqe_event: bool,
    /// rxe never completes the receive that a stopped queue pair has taken from an SRQ and half filled.
    pub(crate) loses_partial_receives: bool,

    /// rxe before rdma-core 59 mishandles `ibv_end_poll` after an `ibv_next_poll` that found
    /// nothing: it invents completions, or unlocks twice. Stable branches carry some of the fixes,
    /// so the release cannot tell. Ending and restarting the poll at each entry works on all.
    pub(crate) next_poll_is_broken: bool,
    /// rxe before rdma-core 64 adds up the wrong lengths in `ibv_wr_set_sge_list`, and sends
    /// nothing for `ibv_wr_set_inline_data_list`.
    pub(crate) wr_lists_are_broken: bool,
    /// If the kernel is updating the clock just then, libmlx5 before rdma-core 65 loses a completion
    /// that has a wall-clock stamp. Before 53 it also keeps the CQ's lock for ever.
    pub(crate) wall_clock_is_broken: bool,
}

impl Quirks {
    /// `release` is that of rdma-core. An unknown one is taken to have every fault.
    pub(crate) fn new(family: Family, release: Option<u32>, is_iwarp: bool) -> Self {
        let [mlx5, efa, hbl, rxe, siw] =
            [Family::Mlx5, Family::Efa, Family::Hbl, Family::Rxe, Family::Siw]
                .map(|one| one == family);
        let before = |fixed: u32| release.is_none_or(|release| release < fixed);
        let shortest_sge = if efa || is_iwarp { 0 } else { 1 };
        Self {
            family,
            release,
            has_data_path: !hbl,
            one_context: hbl,
            hides_qp_numbers: hbl,
            hides_access_flags: hbl,
            completes_in_order: mlx5 || rxe,
            has_connected_transports: !efa,
            has_fence: !efa,
            classic_post_only_sends: efa,
            specs_check_own_limits: efa,
            can_reset_qps: !efa,
            names_senders_by_ah: efa,
            free_inline: match family {
                Family::Mlx5 | Family::Rxe => 64,
                Family::Efa => 32,
                Family::Hbl | Family::Siw | Family::Other => 0,
            },
            recv_sge_lengths: shortest_sge..=if mlx5 { i32::MAX as u32 } else { u32::MAX },
            narrow_recv_descriptors: efa,
            empty_read_needs_sge: is_iwarp,
            empty_rdma_needs_lkey: efa,
            copies_past_recv_list: mlx5,
            reports_writes_as_sends: efa && before(46),
            keeps_orphaned_completions: efa,
            skips_unused_sub_cqs: efa && before(59),
            needs_last_wqe_event: !rxe && !siw,
            loses_partial_receives: rxe,
            next_poll_is_broken: rxe,
            wr_lists_are_broken: rxe && before(64),
            wall_clock_is_broken: mlx5 && before(65),
        }
    }

    /// Whether libefa is the provider, for the EFA crate to ask.
    pub(crate) fn is_efa(&self) -> bool {
        self.family == Family::Efa
    }

    /// Refuses a device whose provider the environment has made unsafe to share between threads.
    pub(crate) fn check_environment(&self) -> Result<(), Error> {
        let unlocked = std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|value| value == "1");
        if self.family != Family::Mlx5 || !unlocked {
            return Ok(());
        }
        let cause = "MLX5_SINGLE_THREADED=1 removes the locks that sharing between threads needs";
        let remedy = "unset it; a Worker on a thread domain takes no locks either";
        Err(Error::new(ErrorKind::Unsupported, cause).with_remedy(remedy))
    }

    /// libmlx5 before rdma-core 64 copies the result of a small read or atomic from the wrong part
    /// of a 128-byte CQE, and reports success. A plain CQ's entries have the size in a variable.
    pub(crate) fn garbles_reads(&self, entry_size: Option<u32>) -> bool {
        let chosen = || std::env::var("MLX5_CQE_SIZE").ok()?.trim().parse().ok();
        self.family == Family::Mlx5
            && self.release.is_none_or(|release| release < 64)
            && entry_size.or_else(chosen) == Some(128)
    }

    /// Says what an errno means where the driver gives it a meaning of its own.
    #[cold]
    pub(crate) fn explain(&self, error: Error) -> Error {
        let on_a_port = |verb: &str| verb.ends_with("create_cq") || verb.ends_with("modify_qp");
        let (kind, cause, remedy) = match (self.family, error.verb(), error.errno()) {
            (Family::Hbl, Some("ibv_alloc_pd"), Some(libc::ESRCH)) => {
                (ErrorKind::Busy, "an hbl context has one protection domain", "clone that one")
            }
            (Family::Hbl, Some(verb), Some(libc::EPERM)) if on_a_port(verb) => (
                ErrorKind::InvalidState,
                "a port is not set up, and a plain CQ is on every port of its context",
                "call HblContext::set_up_port first",
            ),
            (Family::Hbl, Some(verb), Some(libc::ENODEV))
                if on_a_port(verb) || verb.starts_with("hbldv_") =>
            {
                (ErrorKind::Unreachable, "the port is down", "check its link")
            }
            (Family::Efa, Some("ibv_create_ah"), Some(libc::EINVAL)) => (
                ErrorKind::InvalidInput,
                "EFA refuses a GID that it does not know, or that is in another availability zone",
                "put both instances in one zone",
            ),
            _ => return error,
        };
        error.with_kind(kind).because(cause).with_remedy(remedy)
    }

    /// Says why a thread domain or a parent domain, which `feature` names, could not be made.
    pub(crate) fn explain_domain(&self, error: Error, feature: &str, allocator: bool) -> Error {
        let lacking = |error: Error| error.because(format_args!("this provider has no {feature}"));
        match self.family {
            _ if error.kind() != ErrorKind::Unsupported => error,
            Family::Efa if allocator => error.because("the EFA provider takes no allocators"),
            Family::Efa => lacking(error).with_remedy("EFA has them from rdma-core 59 on"),
            _ => lacking(error),
        }
    }

    /// What a queue pair would need to have the operations that it is `lacking`, as the tail
    /// of a message.
    pub(crate) fn why_lacking(&self, lacking: SendOps) -> &'static str {
        let writes = lacking.intersects(SendOps::WRITE | SendOps::WRITE_WITH_IMM);
        match self.family {
            Family::Efa if writes && self.release.is_some_and(|release| release < 46) => {
                "; on EFA that needs rdma-core 46 or later"
            }
            Family::Efa if writes => "; on EFA that takes SRD, and the capability RDMA_WRITE",
            Family::Efa if lacking.contains(SendOps::READ) => {
                "; on EFA that takes SRD, and the capability RDMA_READ"
            }
            _ => "",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Family;

    #[test]
    fn a_renamed_device_keeps_its_family() {
        assert_eq!(Family::guess("ibp5s0", Some("mlx5_core"), Some(0x15b3)), Family::Mlx5);
        assert_eq!(Family::guess("rdmap16s27", None, Some(0x1d0f)), Family::Efa);
        assert_eq!(Family::guess("ibp5s0", Some("mlx4_core"), Some(0x15b3)), Family::Other);
        assert_eq!(Family::guess("soft", None, None).refine("soft", 0xff_ffff, None), Family::Rxe);
    }

    #[test]
    fn the_library_that_serves_a_device_overrules_the_guess() {
        let served_by = |file| Family::Other.refine("ibp5s0", 0x2c9, Some(file));
        assert_eq!(served_by("libmlx5.so.1.24.44.0"), Family::Mlx5);
        assert_eq!(served_by("librxe-rdmav34.so"), Family::Rxe);
        assert_eq!(served_by("libmlx4.so.1.0.44.0"), Family::Other);
    }

    #[test]
    fn a_software_device_is_not_taken_for_its_namesake_or_its_network_card() {
        for (name, driver, pci_vendor) in [
            ("mlx5_0", None, None),
            ("rxe0", None, None),
            ("soft", Some("mlx5_core"), Some(0x15b3)),
            ("soft", Some("ena"), Some(0x1d0f)),
        ] {
            let guess = Family::guess(name, driver, pci_vendor);
            assert_eq!(guess.refine(name, 0xff_ffff, None), Family::Rxe);
            assert_eq!(guess.refine(name, 0x62_6d74, None), Family::Siw);
        }
    }
}
