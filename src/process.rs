//! What /proc says of another process. It may end at any moment, and then has no threads, children or memory.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

/// The names in these files are any bytes.
pub fn text(folder: &Path, file: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(folder.join(file))?).into_owned())
}

/// The value on the line of `status` or `smaps_rollup` that has this name.
pub fn value<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let value = |line: &'a str| line.strip_prefix(name)?.strip_prefix(':');
    text.lines().find_map(value).map(str::trim)
}

pub fn bytes(text: &str, name: &str) -> Option<u64> {
    let kibibytes: u64 = value(text, name)?.strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes << 10)
}

pub fn folder(process: Pid) -> PathBuf {
    format!("/proc/{process}").into()
}

fn threads(process: Pid) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder(process).join("task"));
    entries.into_iter().flatten().flatten().map(|it| it.path())
}

/// A thread's folder and its `status`. The process's own folder shows no memory once its first thread has ended.
pub fn living_thread(process: Pid) -> Option<(PathBuf, String)> {
    threads(process).find_map(|folder| {
        let status = text(&folder, "status").ok()?;
        value(&status, "VmRSS")
            .is_some()
            .then_some((folder, status))
    })
}

/// Zombies too.
pub fn children(process: Pid) -> Vec<Pid> {
    let lists: String = threads(process)
        .filter_map(|folder| text(&folder, "children").ok())
        .collect();
    let numbers = lists.split_whitespace().filter_map(|it| it.parse().ok());
    numbers.map(Pid::from_raw).collect()
}

/// These processes and all their descendants.
pub fn with_descendants(mut processes: Vec<Pid>) -> Vec<Pid> {
    let mut done = 0;
    while let Some(&process) = processes.get(done) {
        let mut new = children(process);
        // A child is seen twice if it passes to another parent meanwhile.
        new.retain(|child| !processes.contains(child));
        processes.extend(new);
        done += 1;
    }
    processes
}

pub fn resident_bytes(process: Pid) -> u64 {
    let resident = living_thread(process).and_then(|(_, status)| bytes(&status, "VmRSS"));
    resident.unwrap_or(0)
}

/// Its PSS, in which a page is divided among those that share it. Of a process that has closed its memory
/// to its own user, the kernel tells only the RSS.
pub fn proportional_bytes(process: Pid) -> u64 {
    let share = |(folder, status): (PathBuf, String)| match text(&folder, "smaps_rollup") {
        Ok(rollup) => bytes(&rollup, "Pss"),
        Err(_) => bytes(&status, "VmRSS"),
    };
    living_thread(process).and_then(share).unwrap_or(0)
}
