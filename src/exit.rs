//! Exit statuses. ptrpress's own failures follow `env`, which leaves the low numbers to the program.

use std::ffi::{OsString, c_int};
use std::io::{self, ErrorKind, Write};

const CHECK_FAILED: c_int = 1;
pub const OWN_FAILURE: c_int = 125;
const NOT_EXECUTABLE: c_int = 126;
const NOT_FOUND: c_int = 127;

/// The user's program could not be executed: status 127 if it is missing, otherwise 126.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {program:?}")]
pub struct CannotStart {
    pub program: OsString,
    pub source: io::Error,
}

/// The command did its work, and the answer is no: status 1.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CheckFailed(pub String);

/// Reports a command's error, if it has one, and gives the status to exit with.
pub fn status(result: anyhow::Result<()>) -> c_int {
    let Err(error) = result else { return 0 };
    // A write to a closed pipe comes back as an error only if the caller ignores SIGPIPE.
    let root = error.root_cause().downcast_ref::<io::Error>();
    if root.is_some_and(|root| root.kind() == ErrorKind::BrokenPipe) {
        return 128 + nix::libc::SIGPIPE;
    }
    let _ = writeln!(io::stderr(), "ptrpress: {error:#}");
    match error.downcast_ref::<CannotStart>() {
        Some(start) if start.source.kind() == ErrorKind::NotFound => NOT_FOUND,
        Some(_) => NOT_EXECUTABLE,
        None if error.is::<CheckFailed>() => CHECK_FAILED,
        None => OWN_FAILURE,
    }
}

/// Prints the help, the version or a usage error, and gives the status to exit with.
pub fn usage_status(usage: &clap::Error) -> c_int {
    let printed = status(usage.print().map_err(Into::into));
    if usage.use_stderr() {
        OWN_FAILURE
    } else {
        printed
    }
}
