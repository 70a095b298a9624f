//! The runtime's constructor, which runs before any other, and its destructor.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use analysis::plan::Plan;
use analysis::reason::Reason;

use crate::clock::{self, Clock};
use crate::config::{self, Config};
use crate::engine::{self, Engine, POOLING, SEALED};
use crate::planning::Planned;
use crate::program::Mapped;
use crate::{bounds, heap, kernel, pool, standalone};

static WANTS_REPORT: AtomicBool = AtomicBool::new(false);

/// # Safety
/// Only the loader may call this, as a constructor.
pub unsafe extern "C" fn start(
    _: c_int,
    arguments: *mut *mut c_char,
    environment: *mut *mut c_char,
) {
    standalone::notice();
    // SAFETY: the loader passes the environment as the kernel laid it out.
    let (launched, clock) = unsafe { (take_config(environment), find_clock(environment)) };
    let environment_end = launched.as_ref().map(|launched| launched.1);
    let config = launched.map(|launched| launched.0);
    // SAFETY: as above.
    let config = config.or_else(|| unsafe { standalone::take_config(arguments, environment) });
    let Some(config) = config else {
        return;
    };
    let image = crate::file::File(config.image);
    WANTS_REPORT.store(config.wants_report(), Relaxed);
    let mut engine = Engine::new(config, clock.unwrap_or_default());
    let contents = (engine.config.follows() || engine.config.plan_at.is_some())
        .then(|| Mapped::new(&image))
        .flatten();
    let plan = contents
        .as_ref()
        .zip(engine.config.plan_at)
        .and_then(|(contents, start)| Plan::parse(&contents.bytes()[start..]).ok())
        .or_else(|| standalone::program()?.plan());
    engine.plan = plan.map(Planned::new).unwrap_or_default();
    engine.image = contents.filter(|_| engine.config.follows());
    drop(image);
    bounds::adjust(environment_end);
    // SAFETY: constructors run before any thread is created, and this one is the first.
    unsafe { engine::install(engine) };
    kernel::exports::resolve();
    let bypassed = heap::symbols::is_bypassed();
    let allocators = heap::symbols::plain_allocators();
    let claimed = heap::symbols::claim_lookups();
    engine::locked(|engine| {
        if pool::map_table().is_none() {
            return engine.withdraw(Reason::OutOfSpace);
        }
        for (entry, address) in pool::table().allocators.iter().zip(allocators) {
            entry.store(address, Relaxed);
        }
        engine.reserve_planned();
        POOLING.store(true, Relaxed);
        if engine.config.follows() {
            engine.watch();
        }
        if let Some(reason) = bypassed
            .then_some(Reason::AllocatorBypassed)
            .or(claimed.err())
        {
            engine.give_up(reason);
            POOLING.store(false, Relaxed);
        }
    });
}

pub extern "C" fn finish() {
    if WANTS_REPORT.load(Relaxed) && !SEALED.load(Relaxed) {
        engine::locked(Engine::report);
    }
}

/// # Safety
/// `environment` must end in a null, after terminated strings.
unsafe fn find_clock(environment: *mut *mut c_char) -> Option<Clock> {
    // SAFETY: the caller's.
    let entries = (0..).map(|position| unsafe { *environment.add(position) });
    let seconds = entries
        .take_while(|entry| !entry.is_null())
        .find_map(|entry| {
            // SAFETY: the caller's.
            (unsafe { CStr::from_ptr(entry) }.to_bytes()).strip_prefix(clock::VARIABLE)
        });
    Clock::parse(seconds?)
}

/// Reads the launcher's two variables, and removes every trace of them. Also returns where the
/// environment's text now ends.
///
/// # Safety
/// `environment` must be the initial one, and nothing may refer to its last two strings.
unsafe fn take_config(environment: *mut *mut c_char) -> Option<(Config, u64)> {
    // SAFETY: the array ends in a null and is writable, as are its strings.
    unsafe {
        let count = (0..)
            .take_while(|&position| !(*environment.add(position)).is_null())
            .count();
        let ours = std::slice::from_raw_parts_mut(environment.add(count.checked_sub(2)?), 3);
        let json = CStr::from_ptr(ours[1])
            .to_bytes()
            .strip_prefix(config::VARIABLE)?;
        let config = serde_json::from_slice(json).ok()?;
        let start = ours[0] as u64;
        for &entry in &ours[..2] {
            entry.write_bytes(0, CStr::from_ptr(entry).count_bytes());
        }
        // Some programs find the auxiliary vector by walking past the environment's end, so the
        // two spare slots become an entry of it that means nothing.
        ours.copy_from_slice(&[0, libc::AT_IGNORE, 0].map(|word| word as *mut c_char));
        Some((config, start))
    }
}
