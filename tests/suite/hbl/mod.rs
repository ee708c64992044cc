//! Intel Gaudi. The same tests run on the stand-in for Intel's library, on the public library over
//! the simulator, and on hardware.

mod context;
mod data_path;
mod failures;
mod library;
mod objects;
mod ports;
mod programs;
mod qp;
mod rig;
mod standin;
