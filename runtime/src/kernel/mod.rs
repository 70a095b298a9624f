//! Stands between the program and the kernel, so that neither notices hidden pools. The program
//! comes here by a fault, a signal, a request from emitted code, or one of libc's functions.

mod arguments;
mod call;
mod calls;
mod context;
mod copies;
mod delivery;
mod emulation;
mod exec;
pub mod exports;
mod faults;
mod filters;
mod futex;
mod helper;
mod locking;
mod memory;
mod restrictions;
mod routines;
mod signals;
mod strings;
mod table;
mod tasks;

use std::sync::atomic::Ordering::Release;

use crate::engine::blocks::stand_ins;
use crate::host::signals::OUR_HANDLER;
use crate::store;

/// Tells the layers below where those ways in are.
pub fn prepare() {
    let handler = delivery::handler as *const () as u64;
    OUR_HANDLER.get_or_init(|| [handler, delivery::plain_restorer()]);
    store::table()
        .helper
        .store(helper::entry as *const () as u64, Release);
    routines::publish();
    exports::resolve();
    stand_ins::resolve();
}
