//! The program's own seccomp filters, under which the runtime goes on if they allow what it [`needs`].
//!
//! A call has to pass all of its thread's filters, and any thread may do the runtime's work. So each
//! filter is judged alone, and as if it bound every thread.

mod bpf;
mod needs;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_LOG, c_long};

use super::call::Call;
use crate::engine::memory::read_word;
use crate::engine::{self, Engine};
use bpf::{Filter, Question, Rule};
use needs::Need;

const MADE: [u32; 2] = [SECCOMP_RET_ALLOW, SECCOMP_RET_LOG];
/// The other actions raise a signal, end the thread, or wait for a supervisor.
const RETURNS: [u32; 3] = [SECCOMP_RET_ALLOW, SECCOMP_RET_LOG, SECCOMP_RET_ERRNO];

/// Only the holder of the engine's lock takes this one, so it never has to wait.
static ADMITTED: Mutex<Vec<Filter>> = Mutex::new(Vec::new());
/// By number, whether a call with some arguments gets an action that is not one of [`RETURNS`].
static DOUBTFUL: [AtomicBool; 512] = [const { AtomicBool::new(false) }; _];

fn admitted(_: &Engine) -> MutexGuard<'static, Vec<Filter>> {
    ADMITTED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn allows(filter: &Filter, needs: &[Need]) -> bool {
    needs.iter().all(|need| filter.always(need.question, &MADE))
}

/// The length and the address of the rules of the `struct sock_fprog` at `program`.
pub fn rules_of(program: u64) -> Option<(usize, u64)> {
    let len = read_word(program)? as u16;
    Some((len.into(), read_word(program.wrapping_add(8))?))
}

/// The program is about to install the filter at `program`, and its system calls are watched.
pub fn admit(program: u64) {
    // The kernel will refuse what cannot be read, or is too long.
    let Some((len, start)) = rules_of(program) else {
        return;
    };
    if !(1..=libc::BPF_MAXINSNS as usize).contains(&len) {
        return;
    }
    // Only the lock's holder may allocate, and only others may read the program's memory.
    let mut rules = engine::locked(|_| Vec::with_capacity(len));
    let words = (0..len as u64).map_while(|it| read_word(start.wrapping_add(8 * it)));
    words.for_each(|word| rules.push(Rule(word)));
    engine::locked(move |engine| {
        let filter = Filter(rules);
        if filter.0.len() == len && !admitted(engine).contains(&filter) {
            judge(engine, filter);
        }
    });
}

fn judge(engine: &mut Engine, filter: Filter) {
    let config = &engine.config;
    let reports = config.wants_report() || config.dump_code.is_some() || config.perf_map;
    // The program's own calls are made from emitted code, at addresses that its filter cannot know.
    if filter.reads_address()
        || !allows(&filter, needs::RUNNING)
        || reports && !allows(&filter, needs::REPORTING)
    {
        return engine.seal();
    }
    for (number, is_doubtful) in (0 as c_long..).zip(&DOUBTFUL) {
        let arguments = &[];
        is_doubtful.fetch_or(
            !filter.always(Question { number, arguments }, &RETURNS),
            Relaxed,
        );
    }
    admitted(engine).push(filter);
}

pub fn allow_handing_on(engine: &Engine) -> bool {
    (admitted(engine).iter()).all(|filter| allows(filter, needs::HANDING_ON))
}

/// Whether the runtime can make `call` for the program. A filter must not stop it there, since
/// signals may be blocked and the lock held.
pub fn let_return(call: &Call) -> bool {
    let is_doubtful = (DOUBTFUL.get(call.number as usize)).is_some_and(|it| it.load(Relaxed));
    !is_doubtful
        || engine::locked(|engine| {
            let (number, arguments) = (call.number, &call.arguments.map(Some));
            let question = Question { number, arguments };
            admitted(engine)
                .iter()
                .all(|it| it.always(question, &RETURNS))
        })
}
