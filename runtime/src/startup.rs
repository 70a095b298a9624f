//! The runtime's constructor, which runs before any other, and its destructor.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use analysis::plan::Plan;
use analysis::reason::Reason;

use crate::config::{self, Config};
use crate::engine::{self, Engine, POOLING};
use crate::planning::Planned;
use crate::program::Mapped;
use crate::{heap, pool, standalone, sys};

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
    let config = unsafe {
        take_config(environment).or_else(|| standalone::take_config(arguments, environment))
    };
    let Some(config) = config else {
        return;
    };
    let image = sys::File(config.image);
    WANTS_REPORT.store(config.wants_report(), Relaxed);
    let mut engine = Engine::new(config);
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
    // SAFETY: constructors run before any thread is created, and this one is the first.
    unsafe { engine::install(engine) };
    let bypassed = heap::symbols::is_bypassed();
    let allocators = heap::symbols::plain_allocators();
    heap::symbols::claim_lookups();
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
        if bypassed {
            engine.give_up(Reason::AllocatorBypassed);
            POOLING.store(false, Relaxed);
        }
    });
}

pub extern "C" fn finish() {
    // Under a seccomp filter even taking the lock could be fatal, so do nothing unasked.
    if WANTS_REPORT.load(Relaxed) {
        engine::locked(Engine::report);
    }
}

/// Reads the launcher's two variables, and removes every trace of them.
///
/// # Safety
/// `environment` must be the initial one, and nothing may refer to its last two strings.
unsafe fn take_config(environment: *mut *mut c_char) -> Option<Config> {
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
        end_environment_at(start);
        Some(config)
    }
}

/// Shortens /proc/self/environ. Where the kernel lacks PR_SET_MM_MAP, it ends in NULs instead.
fn end_environment_at(end: u64) -> Option<()> {
    let text =
        String::from_utf8_lossy(&sys::File::open(c"/proc/self/stat", libc::O_RDONLY)?.read_all())
            .into_owned();
    // The numbering is proc(5)'s, where the name in parentheses is field 2.
    let fields: Vec<&str> = text.rsplit_once(") ")?.1.split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let program_break = sys::call_by_value(libc::SYS_brk, [0]) as u64;
    let (no_auxiliary_vector, same_executable) = (0, u64::from(u32::MAX) << 32);
    let map: [u64; 13] = [
        field(26)?,
        field(27)?,
        field(45)?,
        field(46)?,
        field(47)?,
        program_break,
        field(28)?,
        field(48)?,
        field(49)?,
        field(50)?,
        end,
        no_auxiliary_vector,
        same_executable,
    ];
    let arguments = [
        libc::PR_SET_MM as u64,
        libc::PR_SET_MM_MAP as u64,
        sys::address_of(&map),
        size_of_val(&map) as u64,
    ];
    // SAFETY: `map` is a struct prctl_mm_map, with only the environment's end changed.
    (unsafe { sys::call(libc::SYS_prctl, arguments) } == 0).then_some(())
}
