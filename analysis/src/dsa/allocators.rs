//! Which calls allocate.
//!
//! A wrapper allocates as its callee does, so a call to it is a site and the call inside it is not.
//! The test is the runtime's own, so that both name the same sites.

use lifter::model::pointers::{self, Model};

use super::size::Size;
use super::summary::{Call, Root, Target, UNTRACEABLE};
use super::unit::Unit;
use crate::wrapper::is_wrapper;

/// How many wrappers deep an allocator is followed.
const DEPTH: usize = 8;
/// A function that does more than this is no wrapper, even if one of its paths ends like one.
const MAX_CALLS: usize = 12;
const MAX_ACCESSES: usize = 48;

pub type Allocator = pointers::Allocator<Size>;

/// For each function, what it allocates if it is a wrapper.
pub struct Wrappers(Vec<Option<Allocator>>);

pub fn wrappers(unit: &Unit) -> Wrappers {
    let mut wrappers = Wrappers(vec![None; unit.functions.len()]);
    for _ in 0..DEPTH {
        let next: Vec<_> = (0..unit.functions.len())
            .map(|it| wrappers.classify(unit, it))
            .collect();
        if next == wrappers.0 {
            break;
        }
        wrappers.0 = next;
    }
    wrappers
}

impl Wrappers {
    pub fn of(&self, target: Target) -> Option<Allocator> {
        match target {
            Target::Function(function) => self.0[function],
            Target::Import(name) => match pointers::model(name)? {
                Model::Allocate(it) | Model::AllocateInto(it) => Some(Allocator {
                    name: it.name,
                    size: Size::exactly(it.size),
                    resizes: it.resizes,
                }),
                _ => None,
            },
        }
    }

    /// What the call allocates, with its size in terms of the calling function's arguments.
    pub fn at(&self, call: &Call) -> Option<Allocator> {
        let mut allocator = call.targets.iter().find_map(|&target| self.of(target))?;
        allocator.size = allocator.size.substitute(&call.sizes);
        Some(allocator)
    }

    /// Whether the target is an allocator, for which the call sets up a size and uses the result.
    pub fn could_be_called(&self, target: Target, call: &Call) -> bool {
        self.of(target).is_some_and(|allocator| {
            let prepared = &call.sizes[..call.sizes.len().min(call.prepared.into())];
            let size = allocator.size.substitute(prepared);
            call.results[0].is_some() && (size.is_given() || size.constant >= 8)
        })
    }

    /// Whether the function hands on what this allocating call gives it.
    pub fn passes_on(unit: &Unit, function: usize, call: &Call) -> bool {
        let summary = &unit.functions[function];
        if summary.calls.len() > MAX_CALLS || summary.accesses.len() > MAX_ACCESSES {
            return false;
        }
        let code = unit.bytes_at(summary.entry);
        // After a tail call, the allocator sees the return address of this function's caller.
        call.returns_to.is_none_or(|returns_to| {
            let offset = returns_to.wrapping_sub(summary.entry) as usize;
            returns_to != UNTRACEABLE && offset < code.len() && is_wrapper(code, offset)
        })
    }

    fn classify(&self, unit: &Unit, function: usize) -> Option<Allocator> {
        let summary = Some(&unit.functions[function]).filter(|_| unit.is_live[function])?;
        let passed_on = summary.calls.iter().filter_map(|call| {
            let mut allocator = self
                .at(call)
                .filter(|_| Self::passes_on(unit, function, call))?;
            allocator.resizes = call.argument(allocator.resizes).and_then(|block| {
                let is_block = |it: &Option<_>| it.map(Root::Local) == Some(block.base);
                Some(summary.formals.iter().position(is_block)? as u8)
            });
            Some(allocator)
        });
        passed_on.reduce(|first, next| Allocator {
            name: first.name,
            size: first.size.either(next.size),
            resizes: first.resizes.or(next.resizes),
        })
    }
}
