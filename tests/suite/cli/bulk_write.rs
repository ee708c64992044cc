//! `examples/bulk_write.rs`.

use super::device;
use crate::harness::{Env, Launch, test};

test!(a_second_process_verifies_64_mib, Rdma, ExtendedQp, ExtendedCq, !Memcheck, !Direct);
fn a_second_process_verifies_64_mib(env: &Env) {
    let report = env.example("bulk_write").args(device(env)).succeed();
    for words in ["Wrote 64 MiB", "batches of 32", "verified every byte"] {
        assert!(report.contains(words), "{report}");
    }
}

test!(a_missing_device_is_named, Sim, Reliable, !Memcheck, !Direct);
fn a_missing_device_is_named(env: &Env) {
    super::fails(env.example("bulk_write").arg("absent_9").start(), 1, "absent_9");
}
