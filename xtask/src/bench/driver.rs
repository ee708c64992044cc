//! Builds the contenders, and runs `verbs-bench` under callgrind and with criterion.

use super::plan::Case;
use crate::programs::target_dir;
use crate::rdma_core::{Variables, variables_for};
use crate::setup::{conda, packages};
use crate::shell::{Log, Run, cargo, command, root};
use anyhow::{Context, Result, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// As in `bench/src/main.rs`.
const ROUNDS: u32 = 64;

pub struct Driver {
    /// For the contenders' libraries and the results, which stay until the next run.
    directory: PathBuf,
    program: PathBuf,
    variables: Variables,
}

impl Driver {
    pub fn build(criterion: bool, sideway: bool) -> Result<Self> {
        packages::ensure(&[packages::HEADERS, packages::VALGRIND].concat())?;
        let (prefix, target) = (conda::rdma_core_65()?, target_dir()?);
        let directory = target.join("bench");
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fs::create_dir_all(directory.join("profiles"))?;

        eprintln!("xtask: building the benchmark");
        command("cc -O2 -Wall -Wextra -shared -fPIC -fno-plt -o")
            .args([directory.join("rig-c.so"), root().join("bench/baseline.c")])
            .arg("-isystem")
            .arg(prefix.join("include"))
            .args([prefix.join("lib/libibverbs.so"), prefix.join("lib/libefa.so")])
            .run()?;
        let features = if criterion { "--features time" } else { "" };
        cargo(&format!("build --quiet --release --package verbs-bench {features}")).run()?;
        if sideway {
            packages::ensure(&[packages::CLANG, &[("cmake", "cmake"), ("make", "make")]].concat())?;
            let manifest = "--manifest-path bench/sideway/Cargo.toml";
            let mut build = cargo(&format!("build --quiet --release {manifest} --target-dir"));
            build.arg(target.join("sideway")).run()?;
            let library = target.join("sideway/release/librig_sideway.so");
            fs::copy(library, directory.join("rig-sideway.so"))?;
        }
        let mut variables = variables_for(&prefix);
        // libmlx5 would otherwise idle between polls on some CPU models.
        variables.insert("MLX5_STALL_CQ_POLL".into(), "0".into());
        Ok(Self { directory, program: target.join("release/verbs-bench"), variables })
    }

    /// Instructions per request. Each case's profile is left in `profiles`, under its name.
    pub fn count(&self, cases: impl Iterator<Item = Case>) -> Result<BTreeMap<Case, f64>> {
        let cases: Vec<_> = cases.collect::<BTreeSet<_>>().into_iter().collect();
        eprintln!("xtask: counting the instructions of {} cases", cases.len());
        // Two processes share the work. Counts do not depend on what else is running.
        let (c, others): (Vec<_>, Vec<_>) =
            cases.into_iter().partition(|case| case.name.path == "c");
        std::thread::scope(|scope| {
            let in_c = scope.spawn(|| self.count_all(&c, "c"));
            let mut counts = self.count_all(&others, "others")?;
            counts.extend(in_c.join().expect("counting does not panic")?);
            Ok(counts)
        })
    }

    fn count_all(&self, cases: &[Case], group: &str) -> Result<BTreeMap<Case, f64>> {
        let mut valgrind = command("valgrind --quiet --tool=callgrind --dump-instr=yes");
        valgrind.args(["--toggle-collect=bench_measured", "--toggle-collect=bench_pause"]);
        valgrind.args(["--dump-before=bench_counted"]);
        valgrind.arg(format!("--callgrind-out-file={group}")).arg(&self.program);
        self.run(&mut valgrind, "count", cases)?;
        let mut counts = BTreeMap::new();
        for (index, case) in cases.iter().enumerate() {
            let [warm_up, rounds, empty] =
                [1, 2, 3].map(|part| self.directory.join(format!("{group}.{}", 3 * index + part)));
            let net = total(&rounds)? - total(&empty)?;
            ensure!(net > 0.0, "callgrind counted nothing for {case}");
            counts.insert(case.clone(), net / f64::from(ROUNDS * case.name.batch));
            let name = case.to_string().replace('/', "-");
            fs::rename(rounds, self.directory.join("profiles").join(name))?;
            [warm_up, empty].iter().try_for_each(fs::remove_file)?;
        }
        Ok(counts)
    }

    /// Nanoseconds per request: the median of criterion's samples. The cases run in the given order.
    pub fn time(&self, cases: impl Iterator<Item = Case>) -> Result<BTreeMap<Case, f64>> {
        let mut seen = BTreeSet::new();
        let cases: Vec<_> = cases.filter(|case| seen.insert(case.clone())).collect();
        eprintln!("xtask: timing {} cases, for about a second each", cases.len());
        self.run(&mut Command::new(&self.program), "time", &cases)?;
        let median = |(index, case): (usize, Case)| {
            let file = self.directory.join(format!("time/{index}/new/estimates.json"));
            let estimates: serde_json::Value = serde_json::from_str(&fs::read_to_string(file)?)?;
            let round = estimates["median"]["point_estimate"].as_f64().context("no median")?;
            let each = round / f64::from(case.name.batch);
            Ok((case, each))
        };
        cases.into_iter().enumerate().map(median).collect()
    }

    fn run(&self, program: &mut Command, mode: &str, cases: &[Case]) -> Result<()> {
        let log = Log::new()?;
        program.arg(mode).arg(&self.directory).args(cases.iter().map(Case::to_string));
        program.current_dir(&self.directory).envs(&self.variables);
        let status =
            program.stdout(std::process::Stdio::null()).stderr(log.stream()?).start()?.wait()?;
        ensure!(status.success(), "verbs-bench failed ({status}):\n{}", log.text());
        Ok(())
    }
}

/// The instructions in one of callgrind's files.
fn total(file: &Path) -> Result<f64> {
    let text = fs::read_to_string(file).with_context(|| file.display().to_string())?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
    Ok(total.context("callgrind wrote no total")?.trim().parse()?)
}
