//! The row's device, as rdma-core's own programs see it.

use crate::harness::{Env, Launch, test};

test!(ibv_devinfo_shows_an_active_port, StockPrograms);
fn ibv_devinfo_shows_an_active_port(env: &Env) {
    let mut devinfo = env.stock("ibv_devinfo");
    let report = devinfo.args(env.device().map(|name| format!("--ib-dev={name}"))).succeed();
    assert!(report.contains("PORT_ACTIVE"), "{report}");
}
