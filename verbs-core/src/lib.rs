//! The vendor-neutral core of `rdma-verbs`.
