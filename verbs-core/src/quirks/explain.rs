//! Putting a provider's refusals into words.

use super::{Family, Quirks};
use crate::error::{Error, ErrorExt, ErrorKind};
use crate::qp::SendOps;

impl Quirks {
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
            Family::Mlx5 if self.may_lack_thread_domains && feature == "thread domains" => error
                .because(
                    "libmlx5 has none where the kernel finds no write combining, as in some VMs",
                )
                .with_remedy("use rdma-core 60 or later"),
            _ => lacking(error),
        }
    }

    /// What a queue pair would need to have the operations that it is `lacking`, as the tail
    /// of a message.
    pub(crate) fn why_lacking(&self, lacking: SendOps) -> &'static str {
        let writes = lacking.intersects(SendOps::WRITE | SendOps::WRITE_WITH_IMM);
        match self.family {
            Family::Efa if writes && self.release.is_some_and(|release| release.major < 46) => {
                "; on EFA that needs rdma-core 46 or later"
            }
            Family::Efa if writes => "; on EFA that takes SRD, and the capability RDMA_WRITE",
            Family::Efa if lacking.contains(SendOps::READ) => {
                "; on EFA that takes SRD, and the capability RDMA_READ"
            }
            Family::BnxtRe if self.missing_ops.intersects(lacking) => {
                "; libbnxt_re before rdma-core 47 adds the wrong amount"
            }
            _ => "",
        }
    }

    /// Why a queue pair that has reads cannot fence a request, as the tail of a message.
    pub(crate) fn why_no_fence(&self) -> &'static str {
        match self.family {
            Family::Cxgb4 => " for writes and reads, since libcxgb4 ignores it there",
            Family::Hns if !self.has_fence => " that holds, with libhns before rdma-core 55",
            _ => "",
        }
    }
}
