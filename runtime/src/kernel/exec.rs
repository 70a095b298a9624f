//! `execve`: hands the next program the signal state that this one believes in, and the runtime too
//! if this is the launched process or `--follow-exec` is given.

mod successor;

use std::ffi::{CStr, CString};

use super::arguments;
use super::call::Call;
use crate::config::{self, Config, PRELOAD};
use crate::engine::{self, Engine, memory};
use crate::host::signals::{self, Action, KEPT};
use crate::host::thread::Thread;
use crate::os::file::File;
use crate::os::sys::{self, address_of};
use successor::Refusal;

/// Returns only if the call fails.
pub fn exec(call: &Call) -> Option<i64> {
    let (thread, arguments) = (call.thread, call.arguments);
    let (path, environment) = if call.number == libc::SYS_execve {
        (0, 2)
    } else {
        (1, 3)
    };
    let directory =
        Some(arguments[0] as i32).filter(|&directory| path == 1 && directory != libc::AT_FDCWD);
    let entries = || arguments::strings(arguments[environment]);
    // Read once here, where a bad address is survivable, before it is read under the lock.
    let readable = |string: u64| {
        let mut byte = [1];
        (string..)
            .map_while(|address| memory::read(address, &mut byte).ok().map(|()| byte[0]))
            .any(|byte| byte == 0)
    };
    if !engine::locked(|engine| engine.hands_on()) {
        engine::finish();
        return Some(attempt(call, arguments));
    }
    let count = entries().count();
    let is_whole = arguments[environment] == 0
        || memory::read_word(arguments[environment] + 8 * count as u64) == Some(0);
    if !(is_whole && readable(arguments[path]) && entries().all(readable)) {
        return Some(attempt(call, arguments));
    }

    // SAFETY: it has just been read.
    let program = || unsafe { program_path(directory, arguments[path]) };
    let followed = engine::locked(|engine| {
        let image = successor::image_for(&program(), engine)?;
        // SAFETY: all of that has just been read.
        let extended = unsafe { extend(engine, thread, &image, arguments[environment], count) }?;
        Ok((image, extended))
    });
    let refusal = match followed {
        Ok((_image, extended)) => {
            let mut arguments = arguments;
            arguments[environment] = extended;
            match attempt(call, arguments) {
                error if error == -i64::from(libc::E2BIG) => Refusal::LongEnvironment,
                error => return Some(failed(program, error)),
            }
        }
        Err(refusal) => refusal,
    };
    if refusal != Refusal::Doomed {
        let is_last = !refusal.is_likely_to_fail();
        engine::locked(|it| it.report_native_exec(&program(), refusal.to_string(), is_last));
    }
    Some(failed(program, attempt(call, arguments)))
}

fn failed(program: impl FnOnce() -> CString, error: i64) -> i64 {
    engine::locked(|engine| engine.reporter().exec_failed(&program(), -error as i32));
    error
}

fn attempt(&Call { thread, number, .. }: &Call, arguments: [u64; 6]) -> i64 {
    let ignored = |engine: &mut Engine, install: fn(&Action, i32)| {
        for signal in signals::ours_too() {
            Some(*engine.actions.get(thread, signal))
                .filter(|action| action.is_ignored())
                .inspect(|action| install(action, signal));
        }
    };
    engine::locked(|engine| ignored(engine, |action, signal| action.install(signal)));
    sys::change_signal_mask(
        libc::SIG_BLOCK,
        thread.believed(|believed| believed.blocked),
    );
    // SAFETY: the program's own call.
    let error = unsafe { sys::call(number, arguments) };
    sys::change_signal_mask(libc::SIG_UNBLOCK, KEPT);
    engine::locked(|engine| ignored(engine, |action, signal| action.install_wrapped(signal)));
    error
}

/// # Safety
/// There must be a readable, terminated string at `address`.
unsafe fn string<'a>(address: u64) -> &'a [u8] {
    // SAFETY: the caller's.
    unsafe { CStr::from_ptr(address as *const _) }.to_bytes()
}

/// # Safety
/// `path` must be readable.
unsafe fn program_path(directory: Option<i32>, path: u64) -> CString {
    // SAFETY: the caller's.
    let path = unsafe { string(path) };
    let prefix = match directory.filter(|_| !path.starts_with(b"/")) {
        Some(file) if path.is_empty() => format!("/proc/self/fd/{file}"),
        Some(directory) => format!("/proc/self/fd/{directory}/"),
        None => String::new(),
    };
    CString::new([prefix.as_bytes(), path].concat()).expect("neither part has a NUL")
}

/// The address of a copy of `environment` with the launcher's two variables, which name `image`.
///
/// # Safety
/// The `count` strings of `environment` must be readable.
unsafe fn extend(
    engine: &mut Engine,
    thread: &Thread,
    image: &File,
    environment: u64,
    count: usize,
) -> Result<u64, Refusal> {
    // SAFETY: the caller's.
    let mut pointers: Vec<u64> = (0..count)
        .map(|position| unsafe { (environment as *const u64).add(position).read_unaligned() })
        .collect();
    // SAFETY: the caller's.
    let mut entries = pointers.iter().rev().map(|&entry| unsafe { string(entry) });
    if (entries.clone().next()).is_some_and(|last| last.starts_with(config::VARIABLE)) {
        return Err(Refusal::Launched);
    }
    let preload = entries.find_map(|entry| entry.strip_prefix(PRELOAD));
    let ours = Config {
        image: image.0,
        plan_file: None,
        ..engine.config.clone()
    }
    .environment(preload.unwrap_or_default());
    pointers.extend(
        ours.iter()
            .map(|entry| address_of(entry.as_ptr()))
            .chain([0]),
    );
    let extended = address_of(pointers.as_ptr());
    engine
        .threads
        .environments
        .insert(thread.id.get(), (ours, pointers));
    Ok(extended)
}
