//! How providers differ from what the verbs documentation says.
//!
//! The core loads no vendor's library, but a plain open reaches every vendor's device. So a device
//! gets one [`Quirks`] value when it opens, and no other file of the core names a vendor in a test.

mod explain;
mod family;
mod release;

use std::ops::RangeInclusive;

pub(crate) use family::Family;
pub(crate) use release::Release;

use crate::error::{Error, ErrorExt, ErrorKind};
use crate::qp::{SendOps, Transport};
use crate::sys;

// The first release of each stable branch that has a fix, from 44 on.
const BNXT_RE_FETCH_ADD: &[(u32, u32)] = &[(44, 3), (45, 2), (46, 1)];
#[rustfmt::skip]
const BNXT_RE_PUSH: &[(u32, u32)] =
    &[(47, 6), (48, 5), (49, 5), (50, 4), (51, 4), (52, 3), (53, 3), (54, 2), (55, 1), (56, 1)];
#[rustfmt::skip]
const HNS_FENCE: &[(u32, u32)] =
    &[(44, 8), (45, 7), (46, 6), (47, 5), (48, 4), (49, 4), (50, 3), (51, 3), (52, 2), (53, 2), (54, 1)];
const IRDMA_RECV_OPCODE: &[(u32, u32)] =
    &[(44, 7), (45, 6), (46, 5), (47, 4), (48, 3), (49, 3), (50, 2), (51, 2)];
const MANA_SGES: &[(u32, u32)] =
    &[(53, 5), (54, 4), (55, 3), (56, 3), (57, 2), (58, 1), (59, 1), (60, 1)];

/// What the core must do differently for one device.
#[derive(Clone, Debug)]
pub(crate) struct Quirks {
    family: Family,
    release: Option<Release>,

    /// Whether the suite moves data through this provider. Any other is trusted for as little as will
    /// do: its classic calls, and a CQ of the size that was asked for.
    ///
    /// libbnxt_re corrupts its ring for a batch of two `ibv_wr_*` requests, and libhns had faults there
    /// until rdma-core 62. libbnxt_re, and libirdma before 52, report a doubled ring as the CQ's size.
    pub(crate) is_proven: bool,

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
    /// The other transports that the library lacks. libbnxt_re refuses UC without an errno, and
    /// liberdma would post a datagram without its address.
    pub(crate) missing_transports: &'static [Transport],
    /// libbnxt_re before rdma-core 47 puts the operand of a fetch-and-add in the wrong field.
    pub(crate) missing_ops: SendOps,
    /// libefa refuses `IBV_SEND_FENCE`. With libhns before rdma-core 55 it does not wait for a read's data.
    pub(crate) has_fence: bool,
    /// libcxgb4 drops the fence of a write or a read.
    pub(crate) fences_only_sends: bool,
    /// libcxgb4 makes one WQE of a write and a send of 16 bytes, without the write's inline data or the
    /// send's fence.
    pub(crate) merges_write_and_send: bool,
    /// An iWARP NIC places a read's response as it does a write, so the sink needs remote write. siw
    /// does not check that.
    pub(crate) reads_need_remote_write: bool,
    /// libefa's `ibv_post_send` takes only sends.
    pub(crate) classic_post_only_sends: bool,
    /// The verbs limits of EFA are the smaller of its send and receive limits, and its own specs
    /// know better.
    pub(crate) specs_check_own_limits: bool,
    /// libefa rewinds its table of request ids on a reset, without rebuilding it.
    pub(crate) can_reset_qps: bool,
    /// libefa, libsiw and most others have no `ibv_resize_cq`. Those of libmlx4, libirdma and libbnxt_re
    /// have never run in the suite.
    pub(crate) can_resize_cqs: bool,
    /// EFA names a sender by the number of the address handle that this side has for it.
    pub(crate) names_senders_by_ah: bool,

    /// Inline bytes that the provider grants at little or no cost in WQE size. Verbs has no query for it.
    /// libbnxt_re 47 to 56 garbles the inline data that it pushes to some NICs, so there it is none.
    pub(crate) free_inline: u32,
    /// The most inline bytes that work, whatever is granted. libmana and libvmw_pvrdma ignore
    /// `IBV_SEND_INLINE`, and cxgb4 grants what a send holds, which is more than a write does.
    pub(crate) most_inline: u32,
    /// The most SGEs that work. libmana before rdma-core 61 posts the first in place of each other one.
    pub(crate) most_sges: u32,
    /// How many reads fit a queue pair, if that does not follow from its depth. libmana has one page
    /// for them, which holds that many of one SGE.
    pub(crate) most_reads: Option<u32>,

    /// The lengths that an SGE of a receive may have. A shorter one is left out, and a longer cut.
    ///
    /// To InfiniBand 0 means 2 GiB, and libmlx5 passes that on to an SRQ. libefa and libsiw take it
    /// as it is, and want at least one SGE. mlx5, irdma and ionic have 31 bits for a length.
    pub(crate) recv_sge_lengths: RangeInclusive<u32>,
    /// The most that the SGEs of a receive may add up to, which is no more than the longest of them.
    /// librxe lets their sum wrap at 32 bits, and some kernels' rxe takes it as signed.
    pub(crate) most_recv_room: u32,
    /// An EFA receive descriptor has 16 bits for a length, and libefa before rdma-core 57 drops the
    /// others. It also loses a receive that has no SGE.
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
    /// libmlx5 and libhns copy a small message to its receive with the CPU. The other libraries that move
    /// no data in the suite are not trusted either.
    pub(crate) copies_messages: bool,
    /// libirdma before rdma-core 49 gives a receive without SGEs the first of the receive before it.
    pub(crate) empty_recv_needs_sge: bool,
    /// libefa before rdma-core 46, and libirdma on RoCE before 52, report a write with an immediate value
    /// as a received message.
    pub(crate) reports_writes_as_sends: bool,

    /// libefa leaves a destroyed queue pair's completions in the CQ, and gives an error for each.
    /// Before rdma-core 58 it frees a live request's id if `ibv_next_poll` meets one. It forgets a
    /// queue pair even if the destroy fails.
    pub(crate) keeps_orphaned_completions: bool,
    /// libcxgb4, liberdma, libmana, and libefa before rdma-core 63 take the completions that a destroyed
    /// queue pair has left for those of a new one with the same number.
    pub(crate) confuses_reused_qp_numbers: bool,
    /// libefa before rdma-core 59 does not poll a sub-CQ that no queue pair uses. The device chooses
    /// how many sub-CQs there are, and which a queue pair gets.
    pub(crate) skips_unused_sub_cqs: bool,
    /// Whether the last receive that a queue pair took from an SRQ may complete after the move to
    /// ERR has returned, and be lost in the destroy. rxe and siw finish their work before a destroy
    /// returns and leave its completions in the CQ, and rxe in Linux 6.1 raises no last-WQE event.
    pub(crate) needs_last_wqe_event: bool,
    /// rxe never completes the receive that a stopped queue pair has taken from an SRQ and half filled.
    /// libbnxt_re discards the completion of an SRQ's receive that the NIC flushes.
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
    /// libirdma's `ibv_wc_read_opcode` reads a receive's opcode as if it were a send's.
    pub(crate) misreads_recv_opcodes: bool,

    /// libefa 59 and 60.0 skip a barrier along with the lock, for a queue pair that is on the same
    /// thread domain as its CQ.
    pub(crate) skips_barrier_without_lock: bool,
    /// libsiw takes this offset of a ring for `SIW_INVAL_UOBJ_KEY`, although the kernel gives it out like any
    /// other. That is where a context's 70th or so queue pair would go.
    pub(crate) cannot_map_offset: Option<u32>,
    /// libmlx5 before rdma-core 60 has no thread domains on a machine without write combining.
    pub(crate) may_lack_thread_domains: bool,
}

impl Quirks {
    /// `release` is that of rdma-core. An unknown one is taken to have every fault.
    pub(crate) fn new(family: Family, release: Option<Release>, is_iwarp: bool) -> Self {
        let [mlx5, efa, hbl, rxe, siw] =
            [Family::Mlx5, Family::Efa, Family::Hbl, Family::Rxe, Family::Siw]
                .map(|one| one == family);
        let [bnxt_re, cxgb4, hns, irdma, mana] =
            [Family::BnxtRe, Family::Cxgb4, Family::Hns, Family::Irdma, Family::Mana]
                .map(|one| one == family);
        let lacks = |major, backports| release.is_none_or(|it| !it.has_fix(major, backports));
        let before = |fixed| lacks(fixed, &[]);
        let is_proven = mlx5 || efa || hbl || rxe || siw;
        let shortest_sge = if efa || is_iwarp { 0 } else { 1 };
        let longest_sge = if mlx5 || !is_proven { i32::MAX as u32 } else { u32::MAX };
        Self {
            family,
            release,
            is_proven,
            has_data_path: !hbl,
            one_context: hbl,
            hides_qp_numbers: hbl,
            hides_access_flags: hbl,
            completes_in_order: mlx5 || rxe,
            has_connected_transports: !efa,
            missing_transports: match family {
                // Later releases have not been read, and may have more.
                _ if !before(66) => &[],
                Family::BnxtRe | Family::Hns | Family::Ionic | Family::Irdma => &[Transport::Uc],
                Family::Erdma | Family::Mana => &[Transport::Uc, Transport::Ud],
                _ => &[],
            },
            missing_ops: match bnxt_re && lacks(47, BNXT_RE_FETCH_ADD) {
                true => SendOps::FETCH_ADD,
                false => SendOps::empty(),
            },
            has_fence: !(efa || hns && lacks(55, HNS_FENCE)),
            fences_only_sends: cxgb4,
            merges_write_and_send: cxgb4,
            reads_need_remote_write: is_iwarp && !siw,
            classic_post_only_sends: efa,
            specs_check_own_limits: efa,
            can_reset_qps: !efa,
            can_resize_cqs: mlx5 || rxe,
            names_senders_by_ah: efa,
            free_inline: match family {
                Family::BnxtRe
                    if lacks(57, BNXT_RE_PUSH) && release.is_none_or(|it| it.major >= 47) =>
                {
                    0
                }
                Family::Mlx5 | Family::Rxe | Family::Siw | Family::Mlx4 => 64,
                Family::BnxtRe | Family::Cxgb4 | Family::Erdma | Family::Ionic => 64,
                Family::Irdma => 48,
                Family::Efa | Family::Hns | Family::Other => 32,
                Family::Hbl | Family::Mana | Family::Pvrdma => 0,
            },
            most_inline: match family {
                Family::Mana | Family::Pvrdma => 0,
                Family::Cxgb4 => 272,
                _ => u32::MAX,
            },
            most_sges: if mana && lacks(61, MANA_SGES) { 1 } else { u32::MAX },
            most_reads: mana.then_some(128),
            recv_sge_lengths: shortest_sge..=longest_sge,
            most_recv_room: if rxe { i32::MAX as u32 } else { longest_sge },
            narrow_recv_descriptors: efa,
            empty_read_needs_sge: is_iwarp,
            empty_rdma_needs_lkey: efa,
            copies_past_recv_list: mlx5,
            copies_messages: mlx5 || !is_proven,
            empty_recv_needs_sge: irdma,
            reports_writes_as_sends: efa && before(46)
                || irdma && !is_iwarp && lacks(52, IRDMA_RECV_OPCODE),
            keeps_orphaned_completions: efa,
            confuses_reused_qp_numbers: efa || cxgb4 || mana || family == Family::Erdma,
            skips_unused_sub_cqs: efa && before(59),
            needs_last_wqe_event: !rxe && !siw,
            loses_partial_receives: rxe || bnxt_re,
            next_poll_is_broken: rxe,
            wr_lists_are_broken: rxe && before(64),
            wall_clock_is_broken: mlx5 && before(65),
            misreads_recv_opcodes: irdma,
            skips_barrier_without_lock: efa && lacks(61, &[(60, 1)]),
            cannot_map_offset: siw.then_some(0x9_0000),
            may_lack_thread_domains: mlx5 && before(60),
        }
    }

    /// The standard fields of a completion for which the provider would refuse an extended CQ.
    pub(crate) fn refused_wc_fields(&self, with_timestamps: bool) -> u32 {
        match self.family {
            Family::Irdma => sys::IBV_WC_EX_WITH_DLID_PATH_BITS,
            // The timestamp takes their place in the CQE.
            Family::Mlx4 if with_timestamps => sys::IBV_WC_EX_WITH_SLID | sys::IBV_WC_EX_WITH_SL,
            _ => 0,
        }
    }

    /// Whether a raw batch goes through `ibv_post_send`. One for a provider that we do not know at all
    /// makes the calls that its user asked for.
    pub(crate) fn batches_classically(&self) -> bool {
        !self.is_proven && self.family != Family::Other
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
            && self.release.is_none_or(|release| release.major < 64)
            && entry_size.or_else(chosen) == Some(128)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quirks(family: Family, release: &str) -> Quirks {
        Quirks::new(family, Release::of_file(&format!("libibverbs.so.1.14.{release}")), false)
    }

    #[test]
    fn a_fault_is_allowed_for_in_the_releases_that_have_it_and_in_unknown_ones() {
        let inline = |release| quirks(Family::BnxtRe, release).free_inline;
        assert_eq!(
            ["44.0", "50.0", "50.4", "56.0", "57.0", "?"].map(inline),
            [64, 0, 64, 0, 64, 0]
        );
        let skips = |release| quirks(Family::Efa, release).skips_barrier_without_lock;
        assert_eq!(["59.2", "60.0", "60.1", "61.0"].map(skips), [true, true, false, false]);
        let has_lists = |release| quirks(Family::Mana, release).most_sges > 1;
        assert_eq!(["56.0", "56.3", "60.0", "61.0"].map(has_lists), [false, true, false, true]);
    }
}
