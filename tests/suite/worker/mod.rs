//! The safe data path.

mod atomics;
mod close;
mod cost;
mod datagrams;
mod failures;
mod growth;
mod lifetimes;
pub mod pages;
mod panics;
mod processes;
mod queues;
mod rdma;
mod refusals;
pub mod rings;
mod scale;
mod send;
mod signalling;
mod srq;
mod srq_close;
mod wait;
