//! Holds our bindings, and our Rust versions of the inline functions, against the real C headers:
//! the system's, and those of rdma-core 65 below `VERBS_RDMA_CORE_65`. `cargo xtask test` provides
//! both. Where headers are missing, their tests are reported as ignored.

mod calls;
mod layouts;

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

/// The directories that have a `bindings.rs`, and the header that each needs.
const BINDINGS: [(&str, &str, &str); 4] = [
    ("verbs", "verbs-core/src/sys", "infiniband/verbs.h"),
    ("cm", "verbs-core/src/cm/sys", "rdma/rdma_cma.h"),
    ("mlx5", "verbs-mlx5/src/sys", "infiniband/mlx5dv.h"),
    ("efa", "verbs-efa/src/sys", "infiniband/efadv.h"),
];

#[derive(Clone)]
struct Headers {
    name: &'static str,
    include: Option<PathBuf>,
    /// The bindings were generated from this release, so it has every item.
    complete: bool,
}

impl Headers {
    fn tool(&self) -> Result<cc::Tool> {
        let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
        let mut build = cc::Build::new();
        build.target(&target).host(&target).opt_level(1).cargo_metadata(false);
        Ok(build.includes(&self.include).try_get_compiler()?)
    }

    fn compiler(&self) -> Result<Command> {
        let mut command = self.tool()?.to_command();
        command.env("LC_ALL", "C");
        Ok(command)
    }

    fn trial(
        &self,
        name: &str,
        header: &str,
        check: impl FnOnce(&Self) -> Result<()> + Send + 'static,
    ) -> Trial {
        let present = self.include.as_ref().is_some_and(|include| include.join(header).exists());
        let headers = self.clone();
        let run = move || check(&headers).map_err(|error| format!("{error:#}").into());
        Trial::test(format!("abi::{}::{name}", self.name), run).with_ignored_flag(!present)
    }
}

fn in_workspace(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn main() -> ExitCode {
    let newest = std::env::var_os("VERBS_RDMA_CORE_65").map(|top| Path::new(&top).join("include"));
    let mut trials = Vec::new();
    for headers in [
        Headers { name: "system", include: Some("/usr/include".into()), complete: false },
        Headers { name: "rdma_core_65", include: newest, complete: true },
    ] {
        for (name, directory, header) in BINDINGS {
            let check = move |headers: &Headers| layouts::check(headers, directory, header);
            trials.push(headers.trial(
                &format!("{name}_layouts_and_constants_agree"),
                header,
                check,
            ));
        }
        let header = BINDINGS[0].2;
        trials.push(headers.trial("control_functions_make_the_same_calls", header, calls::control));
        trials.push(headers.trial("data_functions_make_the_same_calls", header, calls::data));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
