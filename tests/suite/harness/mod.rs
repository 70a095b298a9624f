//! What every test goes through: compile a program, launch it both ways, check the outcomes.
//!
//! A test is a function of its own empty directory, which is removed unless the test fails.

pub mod check;
pub mod compile;
pub mod launch;
pub mod stats;

use anyhow::{Result, anyhow};
use emitter::Tier;
use libtest_mimic::{Completion, Trial};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fs};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn scratch() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("suite")
}

/// A number from the environment. A mistyped one stops the suite rather than being ignored.
pub fn setting<T: FromStr>(name: &str, default: T) -> T {
    match env::var(name) {
        Ok(text) => text
            .parse()
            .unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")),
        Err(_) => default,
    }
}

/// The first seed of the random tests, and the seed of `--stress`.
pub fn seed() -> u64 {
    setting("PTRPRESS_SEED", 1)
}

/// The tier that `PTRPRESS_TIER` gives every access. A mistyped one stops the suite.
pub fn forced_tier() -> Option<String> {
    let name = env::var("PTRPRESS_TIER").ok().filter(|it| !it.is_empty())?;
    let names = Tier::ALL.map(|tier| tier.0);
    assert!(
        names.contains(&name.as_str()),
        "PTRPRESS_TIER must be one of {names:?}, not {name:?}"
    );
    Some(name)
}

/// Why a test cannot run here.
#[derive(Debug, thiserror::Error)]
pub enum Skip {
    /// Fails instead under `PTRPRESS_NO_SKIP=1`, since installing a package would mend it.
    #[error("{0} is not installed")]
    NotInstalled(String),
    /// The CPU, the kernel or the user's privileges rule the test out.
    #[error("{0}")]
    Unsupported(String),
}

pub fn installed(program: &str) -> Result<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|directory| directory.join(program))
        .find(|path| path.is_file())
        .ok_or_else(|| anyhow!(Skip::NotInstalled(program.into())))
}

pub fn test(name: String, body: impl FnOnce(&Path) -> Result<()> + Send + 'static) -> Trial {
    let directory = scratch().join("runs").join(name.replace("::", "."));
    Trial::ignorable_test(name, move || {
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fs::create_dir_all(&directory)?;
        let completion = match body(&directory) {
            Ok(()) => Completion::Completed,
            Err(error) => match error.downcast_ref() {
                Some(Skip::NotInstalled(_)) if setting("PTRPRESS_NO_SKIP", 0) != 0 => {
                    return Err(format!("{error:#}, and PTRPRESS_NO_SKIP is set").into());
                }
                Some(skip) => Completion::ignored_with(skip),
                None => return Err(format!("{error:#}\nfiles: {}", directory.display()).into()),
            },
        };
        fs::remove_dir_all(&directory)?;
        Ok(completion)
    })
}

/// A test for each function, named `GROUP::function`.
macro_rules! tests {
    ($group:literal, $($name:ident),* $(,)?) => {
        vec![$($crate::harness::test(concat!($group, "::", stringify!($name)).into(), $name)),*]
    };
}
pub(crate) use tests;

pub fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}
