//! The safe data path.

mod atomics;
mod rdma;
mod send;
