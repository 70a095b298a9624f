//! What the launched process says as it ends: `--stats` and `-v`.

use std::ffi::{CStr, CString};
use std::fmt::Write;

use crate::engine::Engine;
use crate::stats::{self, PoolStats, State, Stats};
use crate::{file, pool, sys, thread};

/// `-v` leaves out wide pools smaller than this.
const LARGE: u64 = 1 << 20;
/// With fewer, the program may miss the one that `-v` would keep.
const PLENTY_OF_DESCRIPTORS: u64 = 64;

/// A copy of standard error, which many programs close before they exit.
pub struct Diagnostics {
    descriptor: u64,
    identity: (u64, u64),
}

fn identity(descriptor: u64) -> Option<(u64, u64)> {
    file::status(descriptor).map(|status| (status.st_dev, status.st_ino))
}

impl Diagnostics {
    pub fn keep() -> Option<Self> {
        (sys::soft_limit(libc::RLIMIT_NOFILE) >= PLENTY_OF_DESCRIPTORS).then_some(())?;
        let descriptor = crate::program::move_high(2, libc::F_DUPFD_CLOEXEC)?;
        Some(Self {
            descriptor,
            identity: identity(descriptor)?,
        })
    }
}

impl Engine {
    pub fn say(&self, text: &str) {
        let kept = self
            .diagnostics
            .as_ref()
            .filter(|kept| identity(kept.descriptor) == Some(kept.identity));
        file::write_all(kept.map_or(2, |kept| kept.descriptor), text.as_bytes());
    }

    /// May run more than once, as when an `exec` fails: the last stats stand.
    pub fn report(&mut self) {
        let process = sys::process_id();
        let launched = process == self.config.process;
        if process != self.process {
            return;
        }
        let stats = self.stats();
        if let Some(path) = &self.config.stats {
            let suffix = if launched {
                String::new()
            } else {
                format!(".{process}")
            };
            let json = serde_json::to_string(&stats).expect("stats are plain data") + "\n";
            self.save(&with_suffix(path, &suffix), json.as_bytes());
        }
        if let Some(path) = self.config.save_plan.clone().filter(|_| launched) {
            let plan = self.profile().to_json();
            self.save(&path, plan.as_bytes());
        }
        if std::mem::take(&mut self.summary_due) {
            self.say(&summary(&stats));
        }
    }

    pub fn save(&self, path: &CStr, bytes: &[u8]) {
        let is_saved = file::with_descriptor(|| replace(path, bytes)).is_some();
        let mut unwritten = self.unwritten.borrow_mut();
        if !is_saved && !unwritten.iter().any(|other| **other == *path) {
            unwritten.push(path.into());
            self.say(&format!("ptrpress: cannot write {path:?}\n"));
        }
    }

    fn stats(&self) -> Stats {
        let pools = (0..).zip(&self.pools).map(|(id, state)| {
            let shared = pool::get(id);
            let reason = shared.generation().is_none().then(|| self.why_wide(id));
            PoolStats {
                id,
                sites: state.sites.iter().map(ToString::to_string).collect(),
                object_bytes: shared.object_bytes(),
                stride_bytes: shared.stride(),
                record_bytes: state
                    .last_layout
                    .map_or(shared.stride(), |layout| layout.record_bytes()),
                peak_objects: shared.peak_objects(thread::never_used(id)),
                state: if reason.is_none() {
                    State::Compressed
                } else {
                    State::Wide
                },
                compressions: state.compressions,
                expansions: state.expansions,
                widenings: state.widenings,
                reason,
                explanation: reason.map(|reason| reason.explanation()),
                fields: state
                    .last_layout
                    .iter()
                    .flat_map(|layout| layout.fields())
                    .map(Into::into)
                    .collect(),
            }
        });
        Stats {
            version: stats::VERSION,
            faults: self.faults,
            traps: self.traps,
            functions_emitted: self.code.regions_emitted - self.code.system_calls_emitted,
            system_calls_emitted: self.code.system_calls_emitted,
            code_bytes: self.code.bytes_emitted,
            slow_accesses: (0..self.pools.len())
                .map(|id| pool::get(id as _).slow_accesses())
                .sum(),
            reason: self.gave_up,
            explanation: self.gave_up.map(|reason| reason.explanation()),
            pools: pools.collect(),
            events: self.events.clone(),
        }
    }
}

pub fn with_suffix(path: &CStr, suffix: &str) -> CString {
    CString::new([path.to_bytes(), suffix.as_bytes()].concat()).expect("a suffix has no NUL")
}

/// Replaces a regular file whole. Anything else, such as a pipe or a link to one, is written to.
fn replace(path: &CStr, bytes: &[u8]) -> Option<()> {
    let existing = file::status_of(path, libc::AT_SYMLINK_NOFOLLOW);
    let write = |path: &CStr| {
        file::write_all(
            file::File::open(path, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC)?.0,
            bytes,
        )
    };
    if existing.is_some_and(|status| status.st_mode & libc::S_IFMT != libc::S_IFREG) {
        return write(path);
    }
    let partial = with_suffix(path, &format!(".{}.partial", sys::process_id()));
    let paths = [sys::address_of(partial.as_ptr()), sys::address_of(path)];
    // SAFETY: both paths are terminated.
    let renamed = write(&partial).filter(|()| unsafe { sys::call(libc::SYS_rename, paths) } == 0);
    // SAFETY: as above.
    unsafe { sys::call(libc::SYS_unlink, paths) };
    renamed
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

fn summary(stats: &Stats) -> String {
    let wide_bytes = |pool: &PoolStats| pool.peak_objects * pool.stride_bytes as u64;
    let mut pools: Vec<_> = stats
        .pools
        .iter()
        .filter(|pool| pool.compressions > 0 || wide_bytes(pool) >= LARGE)
        .collect();
    pools.sort_by_key(|pool| std::cmp::Reverse(wide_bytes(pool)));
    let (mut text, mut saved) = (String::new(), 0);
    for pool in &pools {
        let sites = if pool.sites.is_empty() {
            "many sites".into()
        } else {
            pool.sites.join(", ")
        };
        let (objects, size) = (pool.peak_objects, pool.object_bytes);
        let _ = writeln!(
            text,
            "ptrpress: pool {} ({}): {objects} objects of {size} bytes",
            pool.id,
            sites.escape_debug()
        );
        if let Some(reason) = pool.reason {
            let _ = writeln!(
                text,
                "  wide, {} ({reason}): {}",
                mebibytes(wide_bytes(pool)),
                reason.explanation()
            );
            continue;
        }
        let compressed = objects * pool.record_bytes as u64;
        saved += wide_bytes(pool) - compressed;
        let (before, after) = (mebibytes(wide_bytes(pool)), mebibytes(compressed));
        let _ = writeln!(
            text,
            "  compressed to records of {} bytes: {before} -> {after}",
            pool.record_bytes
        );
        for field in pool
            .fields
            .iter()
            .filter(|field| usize::from(field.offset) < size || field.bytes > 0)
        {
            let _ = writeln!(
                text,
                "    +{:<4} {} -> {}  {}",
                field.offset, field.size, field.bytes, field.detail
            );
        }
    }
    if let Some(reason) = stats.reason {
        let _ = writeln!(
            text,
            "ptrpress: every pool is wide ({reason}): {}",
            reason.explanation()
        );
    } else if pools.is_empty() {
        text.push_str(
            "ptrpress: no pool grew large: the program keeps little in small blocks from malloc\n",
        );
    }
    let _ = writeln!(
        text,
        "ptrpress: compression saved {}; {} faults, {} regions emitted",
        mebibytes(saved),
        stats.faults,
        stats.functions_emitted
    );
    text
}
