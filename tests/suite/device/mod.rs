//! Finding and opening devices, and asking about their ports.

mod diagnosis;
mod events;
mod list;
mod network;
mod ports;
