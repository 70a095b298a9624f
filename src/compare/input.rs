//! The runs' standard input. A pipe can be read only once, so it is copied to a file first.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::Args;
use super::scan::Point;
use crate::units;

const MOST_PIPED_BYTES: u64 = 8 << 30;

pub struct Input {
    copy: Option<File>,
}

impl Input {
    pub fn spool(args: &Args) -> anyhow::Result<Self> {
        let source: Box<dyn io::Read> = match args.input.as_deref() {
            Some(path) if path == Path::new("-") => Box::new(io::stdin()),
            Some(path) if path.metadata().is_ok_and(|file| file.file_type().is_fifo()) => {
                Box::new(File::open(path)?)
            }
            _ => return Ok(Self { copy: None }),
        };
        let mut copy = tempfile::tempfile()?;
        let copied = io::copy(&mut source.take(MOST_PIPED_BYTES + 1), &mut copy)
            .context("cannot copy the input")?;
        ensure!(
            copied <= MOST_PIPED_BYTES,
            "piped input is limited to {}: give a file",
            units::bytes(MOST_PIPED_BYTES)
        );
        Ok(Self { copy: Some(copy) })
    }

    pub fn open(&self, args: &Args, point: &Point) -> anyhow::Result<File> {
        let path: PathBuf = match (&self.copy, &args.input) {
            // Opened anew, the copy is read-only and starts at its beginning.
            (Some(copy), _) => format!("/proc/self/fd/{}", copy.as_raw_fd()).into(),
            (None, Some(path)) => point.fill(path).into(),
            (None, None) => "/dev/null".into(),
        };
        let name = path.display();
        ensure!(!path.is_dir(), "the input {name} is a directory");
        File::open(&path).with_context(|| format!("cannot read the input {name}"))
    }
}
