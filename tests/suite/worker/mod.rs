//! The safe data path.

mod atomics;
mod close;
mod cost;
mod datagrams;
mod failures;
mod growth;
mod lifetimes;
mod panics;
mod processes;
mod queues;
mod rdma;
mod refusals;
mod scale;
mod send;
mod srq;
mod srq_close;
mod wait;
