//! Functions that allocate as much as they are told to, and do too much with the block to be wrappers.
//!
//! Cloning gives each call to one an object of the right size. But a collector's `new_object` is recursive, and one that
//! keeps a list of its blocks is shared. Then each call gets a new object, with the fields that the *maker* fills in.

use super::allocators::Wrappers;
use super::size::Size;
use super::summary::{Call, Local, Pointer, Root, Summary, Target};
use super::unit::Unit;

/// How many makers deep a size is followed.
const DEPTH: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Maker {
    /// In terms of its arguments.
    pub size: Size,
    /// The position of the call that gives it the object.
    pub call: usize,
    /// The argument that it stores the object through, unless it returns it.
    pub through: Option<u8>,
}

pub struct Makers(Vec<Option<Maker>>);

impl Makers {
    pub fn new(unit: &Unit, wrappers: &Wrappers) -> Makers {
        let mut makers = Makers(vec![None; unit.functions.len()]);
        for _ in 0..DEPTH {
            for (function, summary) in unit.functions.iter().enumerate() {
                if unit.is_live[function]
                    && makers.0[function].is_none()
                    && wrappers.of(Target::Function(function)).is_none()
                {
                    makers.0[function] = makers.classify(summary, wrappers);
                }
            }
        }
        makers
    }

    pub fn of(&self, function: usize) -> Option<Maker> {
        self.0[function]
    }

    fn classify(&self, summary: &Summary, wrappers: &Wrappers) -> Option<Maker> {
        let formal = |pointer: Pointer| {
            let is_it = |it: &Option<Local>| it.map(Pointer::local) == Some(pointer);
            Some(summary.formals.iter().position(is_it)? as u8)
        };
        summary
            .calls
            .iter()
            .enumerate()
            .find_map(|(position, call)| {
                let (size, through) = self.made_by(call, wrappers).filter(|it| it.0.is_given())?;
                let through = match (through, call.results[0]) {
                    (Some(_), _) => Some(formal(call.argument(through)?)?),
                    (None, result) => {
                        let holders = holders(summary, result?);
                        let holds =
                            |it: Pointer| holders.iter().any(|&own| it == Pointer::local(own));
                        match summary.returns[0] {
                            Some(returned) if holders.contains(&returned) => None,
                            _ => {
                                let mut stores = summary
                                    .accesses
                                    .iter()
                                    .filter(|it| it.value.is_some_and(holds));
                                Some(stores.find_map(|it| formal(it.address))?)
                            }
                        }
                    }
                };
                Some(Maker {
                    size,
                    call: position,
                    through,
                })
            })
    }

    /// The size of the object that a call gives, and the argument that it is stored through.
    fn made_by(&self, call: &Call, wrappers: &Wrappers) -> Option<(Size, Option<u8>)> {
        let made = call.targets.iter().find_map(|target| match *target {
            Target::Function(callee) => self.0[callee],
            Target::Import(_) => None,
        });
        let allocated = wrappers.at(call).map(|it| (it.size, None));
        allocated.or(made.map(|it| (it.size.substitute(&call.sizes), it.through)))
    }
}

/// The local, and the few that it flows into as it is.
fn holders(summary: &Summary, local: Local) -> Vec<Local> {
    let mut holders = vec![local];
    for _ in 0..DEPTH {
        for flow in &summary.flows {
            if let Root::Local(source) = flow.source.base
                && flow.source == Pointer::local(source)
                && holders.len() < 16
                && holders.contains(&source)
                && !holders.contains(&flow.local)
            {
                holders.push(flow.local);
            }
        }
    }
    holders
}
