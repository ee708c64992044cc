//! Other vendors' real libraries, over `tests/standin-kernel`. See `docs/vendors.md`.

mod completions;
mod limits;
mod posting;
mod standin;

use crate::harness::Result;
use rdma_verbs::prelude::*;
use rdma_verbs::{Qp, QpBuilder, QpSpec};

/// A worker's queue pair, and its number. Nothing is sent, so it is connected to itself.
fn connected(worker: &mut Worker, spec: impl Into<QpSpec>) -> Result<(QpId, u32)> {
    let qp = worker.create_qp(spec)?;
    let endpoint = worker.endpoint(qp)?;
    worker.connect(qp, &endpoint)?;
    Ok((qp, endpoint.qp_num()))
}

/// A raw queue pair that is connected, with the options that `adjust` adds.
fn raw_qp(pd: &Pd, adjust: impl FnOnce(QpBuilder) -> QpBuilder) -> Result<Qp> {
    let qp = adjust(Qp::builder(pd, Rc::new(), &pd.context().create_cq(256)?)).build()?;
    qp.connect(&qp.endpoint()?)?;
    Ok(qp)
}

fn new_worker(context: &Context, cq: impl Into<CqOptions>) -> Result<Worker> {
    Ok(Worker::new(&context.alloc_pd()?, context.create_cq(cq)?)?)
}
