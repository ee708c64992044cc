//! What a user does with a release, done away from the checkout.

use super::features::crates_in;
use super::tally;
use crate::matrix::report::Totals;
use crate::published::{self, FACADE, Package};
use crate::setup::packages;
use crate::shell::{Run, cargo, command, root};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const MOST_OTHER_CRATES: usize = 12;

const CONSUMER: &str = r#"fn main() {
    match rdma_verbs::Context::open_first() {
        Ok(_) => println!("opened a device"),
        Err(error) => println!("{error}"),
    }
}
"#;

pub fn run(totals: &mut Totals) -> Result<()> {
    packages::ensure(
        &[packages::RDMA, packages::STOCK, packages::GIT, packages::BINUTILS].concat(),
    )?;
    let work = tempfile::Builder::new().prefix("verbs-release").tempdir()?;
    let user = User { work: work.path(), url: format!("file://{}", root().display()) };
    tally(totals, "a new crate depends on the git URL", user.depend());
    tally(totals, "verbs installs from the git URL", user.install_from_git());
    user.package().context("the workspace does not package")?;
    for package in published::in_workspace(&root())? {
        tally(totals, &format!("{} is complete", package.name), user.inspect(&package));
    }
    tally(totals, "verbs installs from the packages", user.install_from_packages());
    Ok(())
}

struct User<'a> {
    work: &'a Path,
    url: String,
}

impl User<'_> {
    /// Cargo takes a package whose version it has seen before as unchanged, so these builds get a
    /// new target directory. They share it, and the cheapest profile.
    fn cargo(&self, words: &str) -> Command {
        let mut cargo = cargo(words);
        cargo.current_dir(self.work).env("CARGO_TARGET_DIR", self.work.join("target"));
        cargo.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
        cargo
    }

    fn depend(&self) -> Result<()> {
        let directory = self.work.join("consumer");
        fs::create_dir_all(directory.join("src"))?;
        fs::write(directory.join("src/main.rs"), CONSUMER)?;
        let package = "[package]\nname = \"consumer\"\nedition = \"2024\"";
        let manifest = format!("{package}\n[dependencies]\n{FACADE}.git = {:?}\n", self.url);
        fs::write(directory.join("Cargo.toml"), manifest)?;
        self.cargo("run --quiet").current_dir(&directory).run()?;

        let mut others = crates_in(self.cargo("tree").current_dir(&directory))?;
        others.retain(|name| name != "consumer" && name != FACADE);
        println!("{} other crates: {others:?}", others.len());
        ensure!(others.len() <= MOST_OTHER_CRATES, "more than {MOST_OTHER_CRATES} other crates");
        for tool in ["bindgen", "cc", "cmake", "pkg-config"] {
            ensure!(!others.contains(tool), "{tool} makes the build need more than cargo");
        }
        let binary = self.work.join("target/debug/consumer");
        let dynamic = command("readelf --dynamic").arg(binary).read()?;
        ensure!(dynamic.contains("libc.so"), "readelf shows no libraries:\n{dynamic}");
        ensure!(!dynamic.contains("libibverbs"), "the program links libibverbs");
        Ok(())
    }

    fn install_from_git(&self) -> Result<()> {
        let mut install = self.cargo("install --quiet --debug --locked verbs-cli");
        install.args(["--config=profile.dev.package.verbs-sim.opt-level=0", "--git"]);
        self.install_and_run(install.arg(&self.url), "from-git")
    }

    /// [`Self::install_from_packages`] builds them all, so cargo need not.
    fn package(&self) -> Result<()> {
        let mut package = self.cargo("package --quiet --workspace --allow-dirty --no-verify");
        package.current_dir(root()).run()
    }

    fn archive(&self, package: &Package) -> PathBuf {
        self.work.join(format!("target/package/{}-{}.crate", package.name, package.version))
    }

    fn inspect(&self, package: &Package) -> Result<()> {
        let Package { description, license, rust_version, keywords, categories, .. } = package;
        ensure!(
            [description, license, rust_version].iter().all(|field| field.is_some())
                && [keywords, categories].iter().all(|list| !list.is_empty()),
            "it needs a description, a license, a rust-version, keywords and categories"
        );
        let listing = command("tar --list --gzip --file").arg(self.archive(package)).read()?;
        let files: Vec<_> =
            listing.lines().filter_map(|path| Some(path.split_once('/')?.1)).collect();
        for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
            ensure!(files.contains(&file), "it has no {file}");
        }
        // The suite and the tasks work only in the workspace.
        for directory in ["tests/", "benches/", "xtask/", ".ci/", ".cargo/"] {
            let ships = files.iter().any(|file| file.starts_with(directory));
            ensure!(package.name != FACADE || !ships, "it ships {directory}");
        }
        Ok(())
    }

    fn install_from_packages(&self) -> Result<()> {
        let unpacked = self.work.join("unpacked");
        fs::create_dir(&unpacked)?;
        // With this feature, `verbs` depends on every published crate.
        let mut install = self.cargo("install --quiet --debug --features=rdma-verbs/alloc");
        for package in published::in_workspace(&root())? {
            let name = format!("{}-{}", package.name, package.version);
            command("tar --extract --gzip --file")
                .arg(self.archive(&package))
                .current_dir(&unpacked)
                .run()?;
            let path: PathBuf = unpacked.join(name);
            if package.name == "verbs-cli" {
                install.arg("--path").arg(path);
            } else {
                // The registry does not have this version yet.
                install.arg(format!("--config=patch.crates-io.{}.path={path:?}", package.name));
            }
        }
        self.install_and_run(&mut install, "from-packages")
    }

    fn install_and_run(&self, install: &mut Command, prefix: &str) -> Result<()> {
        let prefix = self.work.join(prefix);
        install.arg("--root").arg(&prefix).run()?;
        let verbs = |words: &str| {
            let mut verbs = command("timeout 300");
            verbs.arg(prefix.join("bin/verbs")).args(words.split(' ')).current_dir(&prefix);
            // `cargo run` put the checkout's target directory on the library path.
            verbs.env_remove("LD_LIBRARY_PATH").env("XDG_CACHE_HOME", prefix.join("cache"));
            verbs
        };
        verbs("--sim mlx5 pingpong --loopback").run()?;
        let devices = verbs("--sim mlx5 run -- ibv_devinfo").read()?;
        ensure!(devices.contains("mlx5_0") && devices.contains("PORT_ACTIVE"), "{devices}");
        Ok(())
    }
}
