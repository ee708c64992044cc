//! The C side: generated types, the loader, and the headers' inline functions.

pub(crate) mod bell;
mod bindings;
pub mod call;
pub mod descriptors;
pub mod fd;
pub mod inline;
pub mod library;
pub mod loader;
pub(crate) mod netlink;
pub(crate) mod spin;

pub use bindings::*;
