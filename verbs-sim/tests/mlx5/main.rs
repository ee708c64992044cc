//! The mlx5 device under the real libibverbs and libmlx5. `LD_LIBRARY_PATH` chooses the release.

mod commands;
mod doorbells;
mod events;
mod faults;
mod ffi;
mod host;
mod processes;
mod transfers;
