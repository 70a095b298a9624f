//! The stats of a running process, read through /proc/PID/mem. So the kernel decides who may see them.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use anyhow::{Context, anyhow, bail};
use nix::unistd::{self, Pid, SysconfVar};
use runtime::stats::Stats;
use runtime::status::{Process, Unreadable};

use crate::process;

/// The process's name, and its stats.
pub fn stats(id: Pid) -> anyhow::Result<(String, Stats)> {
    let result = read(id);
    // Whatever has failed, this is the cause if it holds.
    if result.is_err() {
        let Ok(status) = process::text(&process::folder(id), "status") else {
            bail!("there is no process {id}");
        };
        let is_zombie = process::value(&status, "State").is_some_and(|it| it.starts_with('Z'));
        if is_zombie && process::living_thread(id).is_none() {
            bail!("process {id} has ended");
        }
    }
    result
}

fn read(id: Pid) -> anyhow::Result<(String, Stats)> {
    let foreign = || anyhow!("process {id} is not running under ptrpress");
    let refused = |error: io::Error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!(
            "no permission to read the memory of process {id}: it is another user's, or closed to \
             debuggers (see kernel.yama.ptrace_scope); try as root"
        ),
        _ => anyhow!(error).context(format!("cannot read process {id}")),
    };
    let (folder, status) = process::living_thread(id).ok_or_else(foreign)?;
    let memory = File::open(folder.join("mem")).map_err(refused)?;
    let smaps = process::text(&folder, "smaps").map_err(refused)?;
    // The process's own has the time of all its threads.
    let stat = process::text(&process::folder(id), "stat").map_err(refused)?;
    let bytes = |name| process::bytes(&status, name).unwrap_or(0);
    let view = Process {
        id: id.as_raw() as u64,
        read: &|address, bytes| memory.read_exact_at(bytes, address).is_ok(),
        smaps: &smaps,
        rss_bytes: bytes("VmRSS"),
        peak_rss_bytes: bytes("VmHWM"),
        file_bytes: bytes("RssFile"),
        cpu_seconds: cpu_seconds(&stat).context("cannot read its CPU time")?,
    };
    let stats = view.stats().map_err(|why| match why {
        Unreadable::NoRuntime => foreign(),
        Unreadable::NotStarted => anyhow!("ptrpress has not started in process {id} yet"),
        Unreadable::OtherVersion => anyhow!("process {id} runs under another version of ptrpress"),
        Unreadable::Garbled => anyhow!(
            "cannot make sense of process {id}: it is executing another program, or has overwritten \
             what ptrpress keeps in it"
        ),
    })?;
    let name = process::value(&status, "Name").unwrap_or_default();
    Ok((name.into(), stats))
}

fn cpu_seconds(stat: &str) -> Option<f64> {
    // `utime` and `stime` are proc(5)'s fields 14 and 15, where the name in parentheses is field 2.
    let times = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    let ticks: Option<f64> = times.map(|it| it.parse::<f64>().ok()).sum();
    Some(ticks? / unistd::sysconf(SysconfVar::CLK_TCK).ok()?? as f64)
}
