//! The mlx5 device under the real libibverbs and libmlx5. `LD_LIBRARY_PATH` chooses the release.
//! Without them the tests are reported as ignored.

#![allow(unexpected_cfgs, reason = "inventory's macros name systems that older compilers lack")]

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

macro_rules! test {
    ($name:ident) => {
        inventory::submit!($crate::Test(concat!(module_path!(), "::", stringify!($name)), $name));
    };
}

mod cm;
mod commands;
mod devx;
mod doorbells;
mod events;
mod faults;
mod ffi;
mod host;
mod processes;
mod transfers;

struct Test(&'static str, fn());

inventory::collect!(Test);

fn main() -> ExitCode {
    let missing = ffi::library().is_null();
    let trials = inventory::iter::<Test>().map(|&Test(path, run)| {
        let run = move || {
            run();
            Ok(())
        };
        let missing = missing || (path.contains("::cm::") && cm::library().is_null());
        Trial::test(path.trim_start_matches("mlx5::"), run).with_ignored_flag(missing)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
