//! The safe data path.

mod atomics;
mod close;
mod cost;
mod datagrams;
mod failures;
mod lifetimes;
mod processes;
mod queues;
mod rdma;
mod refusals;
mod scale;
mod send;
mod srq;
mod wait;
