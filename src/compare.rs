//! `ptrpress compare`: is compression worth it for this program?
//!
//! A *variant* is one way to run the program: native, pool-only, compressed, compressed with a
//! switch of its own, under a peer allocator, or as another command. A *round* runs each variant
//! once, so that a machine that drifts treats them alike. A *comparison* is all the rounds for one
//! value of the scanned parameter, and the *report* is all the comparisons, which every format renders.

mod csv;
mod html;
mod input;
pub mod monitor;
mod options;
mod output;
mod report;
mod rounds;
mod scan;
mod spawn;
mod spread;
mod table;
mod variant;
mod verdict;

#[cfg(test)]
mod example;

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, IntoRawFd};

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nix::sys::signal::{self, SigHandler, Signal};

use crate::{atomic, exit::CheckFailed};
pub use options::Args;
use options::Format;
use report::Report;

pub fn main(args: Args) -> anyhow::Result<()> {
    prepare_to_have_children()?;
    if let Some(page) = &args.html {
        let page = std::path::absolute(page)?;
        let writable = !page.is_dir() && page.parent().is_some_and(|folder| folder.is_dir());
        ensure!(
            writable,
            "cannot write {}: not a file in an existing directory",
            page.display()
        );
    }
    let report = measure(&args)?;

    // The page goes first, since a closed pipe ends the process.
    let write_page = |page| atomic::write(page, html::page(&report).as_bytes(), None);
    let written = args.html.as_deref().map_or(Ok(()), write_page);
    let rendered = match args.format {
        Format::Text => table::text(&report),
        Format::Json => report.to_json()?,
        Format::Markdown => table::markdown(&report),
        Format::Csv => csv::lines(&report)?,
    };
    write!(anstream::stdout(), "{rendered}")?;
    written?;

    let failures = verdict::failures(&report, args.max_memory, args.max_time);
    ensure!(failures.is_empty(), CheckFailed(failures.join("; ")));
    Ok(())
}

fn measure(args: &Args) -> anyhow::Result<Report> {
    let points = scan::points(args)?;
    let input = input::Input::spool(args)?;
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} runs, {eta} left: {wide_msg}")?;
    let progress = ProgressBar::no_length()
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let mut comparisons = Vec::new();
    for point in &points {
        let variants = variant::list(args, point)?;
        let rounds = u64::from(args.warmup + args.runs);
        let left = (points.len() - comparisons.len()) * variants.len();
        progress.set_length(progress.position() + rounds * left as u64);
        comparisons.push(rounds::run(args, point, variants, &input, &progress)?);
    }
    Ok(Report { comparisons })
}

/// Undoes two things a caller can leave behind: a closed standard descriptor, whose number one
/// of our files would take, and an ignored SIGCHLD, which discards the children's statuses.
fn prepare_to_have_children() -> anyhow::Result<()> {
    loop {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        if null.as_raw_fd() > nix::libc::STDERR_FILENO {
            break;
        }
        let _kept_open = null.into_raw_fd();
    }
    // SAFETY: the default disposition runs no code of ours.
    unsafe { signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    Ok(())
}
