//! `execve`: hands the next program the signal state that this one believes in, and with
//! `--follow-exec` the runtime too.

use std::ffi::{CStr, CString};

use super::arguments;
use super::call::Call;
use crate::config::{Config, PRELOAD};
use crate::engine::{self, Engine, memory};
use crate::host::signals::{self, Action, KEPT};
use crate::host::thread::Thread;
use crate::os::file::{self, File};
use crate::os::sys::{self, address_of};
use crate::program;

/// Returns only if the call fails.
pub fn exec(
    &Call {
        thread,
        number,
        mut arguments,
        ..
    }: &Call,
) -> Option<i64> {
    let (path, environment) = if number == libc::SYS_execve {
        (0, 2)
    } else {
        (1, 3)
    };
    let directory =
        Some(arguments[0] as i32).filter(|&directory| path == 1 && directory != libc::AT_FDCWD);
    // Read once here, where a bad address is survivable, before it is read under the lock.
    let readable = |string: u64| {
        let mut byte = [1];
        (string..)
            .map_while(|address| memory::read(address, &mut byte).ok().map(|()| byte[0]))
            .any(|byte| byte == 0)
    };
    let (count, follows) = (
        arguments::strings(arguments[environment]).count(),
        engine::locked(|engine| engine.image.is_some()),
    );
    let follows = follows
        && readable(arguments[path])
        && arguments::strings(arguments[environment]).all(readable);
    let image = follows
        .then(|| {
            // SAFETY: all of that has just been read.
            engine::locked(|engine| unsafe {
                follow(
                    engine,
                    thread,
                    directory,
                    arguments[path],
                    &mut arguments[environment],
                    count,
                )
            })
        })
        .flatten();
    if image.is_none() {
        engine::finish();
    }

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
    drop(image);
    Some(error)
}

/// Adds the launcher's two variables to `environment`, if the program at `path` can take the
/// runtime, and returns the file that they name.
///
/// # Safety
/// `path` and the `count` strings of `environment` must be readable.
unsafe fn follow(
    engine: &mut Engine,
    thread: &Thread,
    directory: Option<i32>,
    path: u64,
    environment: &mut u64,
    count: usize,
) -> Option<File> {
    // SAFETY: the caller's.
    let string = |address: u64| unsafe { CStr::from_ptr(address as *const _) }.to_bytes();
    let prefix = directory
        .filter(|_| !string(path).starts_with(b"/"))
        .map(|directory| format!("/proc/self/fd/{directory}"));
    let separator = if prefix.is_some() && !string(path).is_empty() {
        "/"
    } else {
        ""
    };
    let prefix = prefix.unwrap_or_default();
    let path =
        CString::new([prefix.as_bytes(), separator.as_bytes(), string(path)].concat()).ok()?;
    let elf = program::check(&path).ok()?;

    let (name, flags) = (address_of(c"ptrpress"), libc::MFD_CLOEXEC.into());
    // SAFETY: the name is terminated.
    let created = File(unsafe { sys::attempt(libc::SYS_memfd_create, [name, flags]) }.ok()?);
    let image = engine.image.as_ref()?.bytes();
    // Passing a limit on file sizes would raise SIGXFSZ.
    (image.len() as u64 <= sys::soft_limit(libc::RLIMIT_FSIZE))
        .then(|| file::write_all(created.0, image).ok())??;
    let file = File(program::move_high(created.0, libc::F_DUPFD)?);

    // SAFETY: the caller's.
    let mut pointers: Vec<u64> = (0..count)
        .map(|position| unsafe { *(*environment as *const u64).add(position) })
        .collect();
    let preload = pointers
        .iter()
        .rev()
        .find_map(|&entry| string(entry).strip_prefix(PRELOAD))
        .unwrap_or_default();
    let ours = Config {
        image: file.0,
        through_env: program::is_through_env(&path, &elf),
        ..engine.config.clone()
    }
    .environment(preload);
    pointers.extend(
        ours.iter()
            .map(|entry| address_of(entry.as_ptr()))
            .chain([0]),
    );
    *environment = address_of(pointers.as_ptr());
    engine
        .threads
        .environments
        .insert(thread.id.get(), (ours, pointers));
    Some(file)
}
