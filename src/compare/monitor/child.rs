//! Waiting for the monitor's children.

use std::time::Duration;

use nix::libc;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::time::TimeSpec;
use nix::unistd::Pid;

/// How a child has ended, and what it and the children that it waited for have used.
pub struct Ending {
    pub wait_status: i32,
    pub cpu_seconds: f64,
    pub peak_rss_bytes: u64,
}

/// Returns early, with the signal, if one of the blocked `signals` arrives.
pub fn sleep(signals: impl Into<SigSet>, time: Duration) -> Option<Signal> {
    let (signals, time) = (signals.into(), TimeSpec::from(time));
    // SAFETY: the set and the time outlive the call, and the place for details may be null.
    let signal =
        unsafe { libc::sigtimedwait(signals.as_ref(), std::ptr::null_mut(), time.as_ref()) };
    Signal::try_from(signal).ok()
}

/// With `WNOHANG` in `flags`, a child that still runs has no ending.
pub fn reap(child: Pid, flags: i32) -> nix::Result<Option<Ending>> {
    let mut wait_status = 0;
    // SAFETY: rusage holds only integers, for which zero is a value.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to locals of the types that wait4 writes.
    let reaped = unsafe { libc::wait4(child.as_raw(), &mut wait_status, flags, &mut usage) };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok((nix::Error::result(reaped)? != 0).then(|| Ending {
        wait_status,
        cpu_seconds: seconds(usage.ru_utime) + seconds(usage.ru_stime),
        peak_rss_bytes: usage.ru_maxrss as u64 * 1024,
    }))
}
