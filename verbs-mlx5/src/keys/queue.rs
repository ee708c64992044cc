//! The private queue pair on which the device configures keys.
//!
//! It has one request at a time. So it is never full, where libmlx5 would overwrite the request before.

use std::time::Duration;

use verbs_core::provider::{ContextExt, ErrorExt, keep_with_qp};
use verbs_core::raw::Wc;
use verbs_core::sys::fd::{Deadline, Naps};
use verbs_core::{
    Access, CompletionQueue, Cq, CqOptions, Error, ErrorKind, Pd, ProtectionDomain, Qp, Result,
    SendOps,
};

use super::Key;
use super::umr::Segment;
use crate::{Mlx5QpSpec, sys};

/// The entries that libmlx5 allows in a WQE of 1,024 bytes, and in one of 512.
const LARGE: usize = 52;
const SMALL: usize = 20;

/// How long to poll before the first sleep, which takes far longer than a working device.
const SPIN: Duration = Duration::from_micros(100);
/// How often a long wait asks whether the device is still there.
const CHECK: Duration = Duration::from_millis(100);

pub(super) struct Queue {
    qp: Qp,
    cq: Cq,
    max_entries: usize,
}

impl Queue {
    /// Verbs has no query for the size of a WQE.
    pub fn largest(pd: &Pd) -> Result<Self> {
        Self::new(pd, LARGE).or_else(|error| match (error.verb(), error.errno()) {
            (Some("mlx5dv_create_qp"), Some(libc::EINVAL)) => Self::new(pd, SMALL),
            _ => Err(error),
        })
    }

    pub fn new(pd: &Pd, max_entries: usize) -> Result<Self> {
        // A table counts as inline data, less the four bytes that would come before that.
        let inline = max_entries * size_of::<Segment>() - 4;
        let spec = Mlx5QpSpec::for_keys().max_inline(inline as u32).access(Access::empty());
        let spec = spec.send_depth(1).send_sge(1).recv_depth(0);
        let create = || -> Result<Self> {
            let cq = pd.context().create_cq(CqOptions::new(1).no_channel())?;
            let qp = Qp::builder(pd, spec, &cq).send_ops(SendOps::SEND).build()?;
            // Only a connected queue pair runs requests. These never leave the device.
            qp.connect(&qp.endpoint()?)?;
            Ok(Self { qp, cq, max_entries })
        };
        create().map_err(|error| error.because("for the queue pair that configures indirect keys"))
    }

    pub fn max_entries(&self) -> usize {
        self.max_entries
    }

    pub fn qp_num(&self) -> u32 {
        self.qp.qp_num()
    }

    /// Posts `wqe`, and waits for its success.
    ///
    /// # Safety
    /// `wqe` is a signalled UMR of this queue pair with at most its `max_entries`, whose key holds all
    /// that it names. After an error the queue is [abandoned](Self::abandon) with that key.
    pub unsafe fn run(&mut self, wqe: &[Segment], timeout: Duration) -> Result<()> {
        let convert = sys::functions()?.mlx5dv_qp_ex_from_ibv_qp_ex.get()?;
        // SAFETY: nothing else uses the queue pair, which is libmlx5's and empty. Its creation succeeded
        // with `MLX5DV_QP_EX_WITH_RAW_WQE`, so the function is set. It copies the WQE.
        unsafe {
            let batch = self.qp.batch()?;
            let vendor = convert(batch.as_raw().cast());
            (*vendor).wr_raw_wqe.unwrap_unchecked()(vendor, wqe.as_ptr().cast());
            batch.complete()?;
        }
        let done = self.wait(timeout)?;
        if done.status().is_success() {
            return Ok(());
        }
        let (status, code) = (done.status(), done.vendor_err());
        let cause = format!("configuring the key failed with {status}, vendor error {code:#x}");
        Err(self.error(ErrorKind::RequestFailed, cause))
    }

    fn wait(&self, timeout: Duration) -> Result<Wc> {
        let [deadline, spin, mut check] = [timeout, SPIN, CHECK].map(Deadline::after);
        let mut naps = Naps::default();
        loop {
            if let Some(&done) = self.cq.poll(&mut [Wc::default()])?.first() {
                return Ok(done);
            }
            if check.remaining().is_zero() {
                // A device that has gone completes nothing, and fails this.
                self.qp.state()?;
                check = Deadline::after(CHECK);
            }
            if spin.remaining().is_zero() && !naps.take(deadline) {
                let cause = format!("the device did not configure the key within {timeout:?}");
                return Err(self.error(ErrorKind::TimedOut, cause));
            }
        }
    }

    fn error(&self, kind: ErrorKind, cause: String) -> Error {
        self.qp.context().error(kind, cause).with_verb("mlx5dv_wr_raw_wqe")
    }

    /// Destroys the queue, and only then `key`. A request that is still queued could otherwise run later,
    /// and give its table to the next key with that index.
    pub fn abandon(self, key: Key) -> Result<()> {
        keep_with_qp(&self.qp, key);
        self.close()
    }

    pub fn close(self) -> Result<()> {
        self.qp.close()?;
        self.cq.close()
    }
}
