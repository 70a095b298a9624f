//! A checker of emitted code, which shares no logic with the emitter.
//!
//! It interprets a region's machine code beside the original instructions. Each register holds one
//! of the program's values in some [`value::Form`]: as it is, as an index, as a record's address,
//! or part of the way between two of those. [`flaw::Rule`] lists what must hold on every path.
//!
//! It takes these on trust:
//! - the descriptors, the window tables, and the shift that goes with a stride's reciprocal;
//! - that an access which goes on into the next records is to cells, and touches each of those;
//! - which bit an allocation in line takes or frees, and the size that it tests;
//! - that an outlier's code is further from any index than a hop reaches;
//! - that the zeros stored for `rep stos` or a masked store are the right ones;
//! - that the generic routines do as `descriptors::Routines` says, which the runtime's tests check;
//! - that a cloned function is closed, and an import that a region calls is a leaf.
//!
//! | Modules | Job |
//! |---|---|
//! | `dumped`, `rewritten`, `subject` | where regions come from |
//! | `decode`, `effects`, `original`, `liveness` | instructions, and what the program needs of them |
//! | `value`, `step`, `state`, `machine`, `record`, `shared` | what is known at a point |
//! | `perform`, `arithmetic`, `memory`, `lanes`, `hops`, `conditions`, `control`, `requests`, `routines` | one instruction's effect on that |
//! | `walk` | every path |
//! | `agreement`, `faults` | tests of the checker itself |

#[cfg(test)]
mod agreement;
mod arithmetic;
mod conditions;
mod control;
mod decode;
mod dumped;
mod effects;
mod faults;
mod flaw;
mod hops;
mod lanes;
mod liveness;
mod machine;
mod memory;
mod original;
mod perform;
mod record;
mod requests;
mod rewritten;
mod routines;
mod shared;
mod state;
mod step;
mod subject;
mod value;
mod walk;

use anyhow::{Context, Result};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub use faults::{Tally, plant_faults};

static REGIONS: AtomicUsize = AtomicUsize::new(0);
static INSTRUCTIONS: AtomicUsize = AtomicUsize::new(0);
static UNREAD: AtomicUsize = AtomicUsize::new(0);

fn check(subject: &subject::Subject) -> Result<()> {
    match walk::check(subject)? {
        Some(instructions) => {
            INSTRUCTIONS.fetch_add(instructions, Relaxed);
            REGIONS.fetch_add(1, Relaxed)
        }
        None => UNREAD.fetch_add(1, Relaxed),
    };
    Ok(())
}

/// Checks what `--dump-code` has written to `directory`, and says how many regions that was.
pub fn check_dumps(directory: &Path) -> Result<usize> {
    dumped::each_dump(directory, |dump| check(&dump.subject()))
}

pub fn check_rewritten(file: &Path) -> Result<()> {
    rewritten::each_region(&std::fs::read(file)?, check).with_context(|| file.display().to_string())
}

/// A sentence on all that this process has checked, if anything.
pub fn totals() -> Option<String> {
    let [regions, instructions, unread] =
        [&REGIONS, &INSTRUCTIONS, &UNREAD].map(|it| it.load(Relaxed));
    (regions > 0).then(|| {
        format!(
            "The checker passed {regions} regions, with {instructions} instructions. \
             It left out {unread} for an instruction that capstone lacks."
        )
    })
}
