//! The safe data path.

mod atomics;
mod close;
mod cost;
mod datagrams;
mod destinations;
mod failures;
mod growth;
mod lifetimes;
pub mod pages;
mod panics;
mod processes;
mod queues;
mod rdma;
mod recv_into;
mod refusals;
pub mod rings;
mod room;
mod scale;
mod send;
mod signalling;
mod srq;
mod srq_close;
pub mod stop;
mod wait;
mod waking;
