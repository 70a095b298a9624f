//! Shell scripts, for the tests of the command line.

use crate::harness::launch::{Outcome, execute, ptrpress};
use crate::samples::tree;
use anyhow::{Result, ensure};
use std::path::Path;

/// Runs a shell script in which `$ptrpress` is the binary and `$tree` is a sample's.
pub fn shell(directory: &Path, script: &str) -> Result<Outcome> {
    let binary = format!("ptrpress={}", ptrpress());
    let tree = format!("tree={}", tree()?.program.display());
    execute(directory, &["env", &binary, &tree, "sh", "-c", script])
}

pub fn succeeds(directory: &Path, script: &str) -> Result<Outcome> {
    let outcome = shell(directory, script)?;
    ensure!(outcome.status.success(), "{}", outcome.describe());
    Ok(outcome)
}

/// The script must exit with `status`, print nothing on stdout, and name `cause` on stderr.
pub fn fails(directory: &Path, script: &str, status: i32, cause: &str) -> Result<()> {
    let outcome = shell(directory, script)?;
    ensure!(
        outcome.status.code() == Some(status)
            && outcome.stdout.is_empty()
            && outcome.errors().contains(cause),
        "expected status {status} and {cause:?}: {}",
        outcome.describe()
    );
    Ok(())
}

/// What the script printed, if each command succeeded without a word on stderr.
pub fn quietly(directory: &Path, script: &str) -> Result<String> {
    let outcome = shell(directory, &format!("set -e; {script}"))?;
    let is_quiet = outcome.status.success() && outcome.stderr.is_empty();
    ensure!(is_quiet, "{}", outcome.describe());
    Ok(outcome.output())
}
