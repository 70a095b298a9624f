//! The runtime's constructor, which runs before any other.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::atomic::Ordering::Relaxed;

use analysis::plan::Plan;
use analysis::reason::Reason;

use crate::alloc::symbols;
use crate::config::{self, Config, PRELOAD};
use crate::host::environment::Environment;
use crate::host::rewritten;
use crate::os::clock::{self, Clock};
use crate::os::file::{self, File};
use crate::os::{bounds, sys};
use crate::program::{self, Mapped};
use crate::standalone::RUNTIME_PATH;
use crate::{engine, kernel, malloc, report, store};

const STATS: &[u8] = b"PTRPRESS_STATS=";

/// # Safety
/// Only the loader may call this, as a constructor.
pub unsafe extern "C" fn start(
    _: c_int,
    arguments: *mut *mut c_char,
    environment: *mut *mut c_char,
) {
    rewritten::notice();
    // SAFETY: the loader passes the environment as the kernel laid it out.
    let environment = unsafe { Environment::new(environment) };
    let launched =
        (environment.last(config::VARIABLE)).and_then(|json| serde_json::from_slice(json).ok());
    let is_launched = launched.is_some();
    let config: Option<Config> = launched.or_else(|| stored_config(arguments, &environment));
    let Some(config) = config.filter(|_| environment.entries().len() >= 2) else {
        return;
    };
    let clock = environment
        .get(clock::VARIABLE)
        .and_then(Clock::parse)
        .unwrap_or_default();
    let advice = (config.wants_report()).then(|| report::advice(&environment));
    let text_end = environment.remove_last_two();
    let files = Vec::from_iter([config.image].into_iter().chain(config.plan_file).map(File));
    let is_handed_on = config.follow_exec || rewritten::program().is_none();
    let kept = is_handed_on.then(|| files.iter().map(Mapped::new).collect());
    let kept: Option<Vec<Mapped>> = kept.flatten();
    // A mapping of its own, so that reading it leaves nothing resident.
    let plan = config.plan_at.and_then(|at| {
        let start = config.plan_file.map_or(at, |_| 0);
        Plan::parse(&Mapped::new(files.last()?)?.bytes()[start..]).ok()
    });
    drop(files);
    if kept.is_some() {
        kernel::exports::hand_on_from(config.process);
    }
    // The stub's variable lies apart from the text that the kernel knows of.
    bounds::adjust(is_launched.then_some(text_end));
    let plan = plan.or_else(|| rewritten::program()?.plan());
    // SAFETY: constructors run before any thread is created, and this one is the first.
    unsafe { engine::install(config, clock, plan, kept) };

    let ours = [
        malloc::free as _,
        malloc::malloc_usable_size as _,
        malloc::realloc_entry as _,
    ];
    let claimed = symbols::claim(ours, malloc::libraries::claim);
    let allocators = symbols::plain_allocators();
    if store::map_table().is_err() {
        return engine::locked(|engine| engine.withdraw(Reason::OutOfSpace));
    }
    for (entry, address) in store::table().allocators.iter().zip(allocators) {
        entry.store(address, Relaxed);
    }
    kernel::prepare();
    malloc::heap::follow();
    engine::locked(|engine| {
        engine.reporter().advice = advice.unwrap_or_default();
        engine.start_pooling(claimed.err());
    });
}

/// A rewritten file's settings, and what its stub has added.
fn stored_config(arguments: *mut *mut c_char, environment: &Environment) -> Option<Config> {
    let (program, list) = (rewritten::program()?, environment.last(PRELOAD)?);
    let (preload, path) = list.split_at(memchr::memmem::rfind(list, RUNTIME_PATH.as_bytes())?);
    let config = Config {
        image: str::from_utf8(&path[RUNTIME_PATH.len()..])
            .ok()?
            .parse()
            .ok()?,
        process: sys::process_id(),
        stats: environment
            .get(STATS)
            .filter(|path| !path.is_empty())
            .and_then(absolute),
        ..serde_json::from_slice(program.bundle.config).ok()?
    };
    if program::first_allocator(preload) < preload.len() {
        start_again(arguments, environment, &config.environment(preload));
    }
    Some(config)
}

/// The stub cannot tell which of the user's libraries are allocators, so it puts the runtime below
/// them all. If one is, the program starts again as the launcher would start it. Nothing has run yet.
fn start_again(arguments: *mut *mut c_char, environment: &Environment, ours: &[CString]) {
    let identity = |path: &CStr| file::status_of(path, 0).map(|it| (it.st_dev, it.st_ino));
    // SAFETY: the kernel always passes this string.
    let path = unsafe { CStr::from_ptr(libc::getauxval(libc::AT_EXECFN) as *const _) };
    // It names a script if the program is that script's interpreter.
    if identity(path).is_some_and(|it| Some(it) == identity(c"/proc/self/exe")) {
        let user = environment
            .entries()
            .take(environment.entries().len().saturating_sub(2));
        let entries = user
            .chain(ours.iter().map(CString::as_c_str))
            .map(|it| sys::address_of(it));
        let entries: Vec<u64> = entries.chain([0]).collect();
        // SAFETY: a terminated path, and two arrays of such strings that end in nulls.
        unsafe {
            sys::call(
                libc::SYS_execve,
                [
                    sys::address_of(path),
                    arguments as u64,
                    entries.as_ptr() as u64,
                ],
            )
        };
    }
}

/// The program may change directory before it exits.
fn absolute(path: &[u8]) -> Option<CString> {
    let mut directory = [0u8; libc::PATH_MAX as usize];
    let buffer = [sys::address_of(&raw mut directory), directory.len() as u64];
    // SAFETY: the kernel writes at most the buffer's bytes.
    if path.starts_with(b"/") || unsafe { sys::call(libc::SYS_getcwd, buffer) } < 0 {
        return CString::new(path).ok();
    }
    let directory = CStr::from_bytes_until_nul(&directory).ok()?.to_bytes();
    CString::new([directory, b"/", path].concat()).ok()
}
