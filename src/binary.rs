//! Finding, reading and naming the user's executables and libraries.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, ensure};
use nix::unistd::{self, AccessFlags};
use runtime::program::Mapped;

/// Several times the largest programs in use, such as browsers.
const MAX_FILE_BYTES: u64 = 4 << 30;

pub fn c_string(text: impl AsRef<OsStr>) -> CString {
    CString::new(text.as_ref().as_bytes()).expect("arguments, paths and variables have no NUL")
}

/// The file that `execvp` would run.
pub fn find(name: &OsStr) -> Option<PathBuf> {
    let runnable =
        |path: &PathBuf| path.is_file() && unistd::eaccess(path, AccessFlags::X_OK).is_ok();
    if name.as_bytes().contains(&b'/') {
        return Some(name.into()).filter(runnable);
    }
    let search = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    std::env::split_paths(&search)
        .map(|folder| folder.join(name))
        .find(runnable)
}

/// A whole file. The devices and pipes that might never end are refused.
pub fn map(path: &Path) -> anyhow::Result<Mapped> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "not a regular file");
    ensure!(metadata.len() <= MAX_FILE_BYTES, "larger than 4 GiB");
    ensure!(metadata.len() > 0, "it is empty");
    // For the cause of a refusal.
    fs::File::open(path)?;
    Mapped::open(&c_string(path)).context("it cannot be mapped")
}

/// The name that the file has in sites. The runtime gets it from the kernel, so it is after links.
pub fn module_name(path: &Path) -> io::Result<String> {
    let path = path.canonicalize()?;
    let name = path.file_name().unwrap_or_default();
    Ok(name.to_string_lossy().into())
}
