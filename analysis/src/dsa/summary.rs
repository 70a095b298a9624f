//! What one function does with pointers, whoever calls it: the result of the local phase.

use lifter::ssa::ARGUMENTS;
use serde::{Deserialize, Serialize};

use super::size::Size;
use super::term::Term;
use super::uses::Uses;
use super::view::View;

/// Sizes are looked for in this many arguments.
pub const SIZE_ARGUMENTS: usize = 4;
/// Stands for the return address of a call that no path of return addresses can name.
pub const UNTRACEABLE: u64 = u64::MAX;

/// A value that the function uses as a pointer.
pub type Local = u32;
/// What is returned in `rax` and in `rdx`.
pub type Results = [Option<Local>; 2];

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Root {
    Local(Local),
    Frame,
    Data,
    /// Memory that a library or the kernel made.
    Foreign,
}

pub type Pointer = Term<Root>;

#[derive(Serialize, Deserialize)]
pub struct Access {
    pub address: Pointer,
    /// 0 for a use of the address that touches no particular bytes.
    pub size: u8,
    pub uses: Uses,
    /// The pointer that is loaded or stored.
    pub value: Option<Pointer>,
    pub at: u64,
    /// Whether `address` is the start of the memory operand of the instruction at `at`.
    pub is_operand: bool,
    pub view: View,
}

/// The local can hold `source`.
#[derive(Serialize, Deserialize)]
pub struct Flow {
    pub local: Local,
    pub source: Pointer,
    /// Whether the source is known to be the pointer, and not what is added to one.
    pub sure: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target<'a> {
    /// A position in [`super::unit::Unit::functions`].
    Function(usize),
    Import(&'a str),
}

#[derive(Serialize, Deserialize)]
pub struct Call<'a> {
    pub at: u64,
    /// `None` for a tail call.
    pub returns_to: Option<u64>,
    /// The address, real or made up, that a direct call goes to.
    pub callee: Option<i64>,
    /// What that comes to once the modules are linked, or an indirect call's targets so far.
    #[serde(skip)]
    pub targets: Vec<Target<'a>>,
    pub through: Option<Pointer>,
    /// The global that `through` is read from.
    pub hook: Option<i64>,
    pub arguments: Vec<(u8, Pointer)>,
    /// A bit for each argument that is a number.
    pub numbers: u16,
    /// How many of the arguments are taken to reach unknown code, if the callee is unknown.
    pub prepared: u8,
    pub sizes: [Size; SIZE_ARGUMENTS],
    pub results: Results,
}

impl Call<'_> {
    /// Those of the callee's `formals` that are given a number.
    pub fn numbers_among<T>(&self, formals: [Option<T>; ARGUMENTS]) -> impl Iterator<Item = T> {
        let all = formals.into_iter().enumerate();
        all.filter_map(|(position, formal)| formal.filter(|_| self.numbers >> position & 1 != 0))
    }

    pub fn argument(&self, position: Option<u8>) -> Option<Pointer> {
        Some(self.arguments.iter().find(|it| Some(it.0) == position)?.1)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Summary<'a> {
    pub entry: u64,
    pub locals: u32,
    pub formals: [Option<Local>; ARGUMENTS],
    pub returns: Results,
    pub flows: Vec<Flow>,
    /// The locals that can be numbers, or are used as such.
    pub numbers: Vec<Local>,
    pub accesses: Vec<Access>,
    pub calls: Vec<Call<'a>>,
}

impl Summary<'_> {
    pub fn pointers(&mut self) -> impl Iterator<Item = &mut Pointer> {
        let flows = self.flows.iter_mut().map(|it| &mut it.source);
        let accesses =
            (self.accesses.iter_mut()).flat_map(|it| it.value.iter_mut().chain([&mut it.address]));
        let calls = self.calls.iter_mut().flat_map(|call| {
            let arguments = call.arguments.iter_mut().map(|it| &mut it.1);
            arguments.chain(&mut call.through)
        });
        flows.chain(accesses).chain(calls)
    }

    /// Moves the addresses of its own instructions.
    pub fn rebase(&mut self, base: u64) {
        self.entry += base;
        self.accesses.iter_mut().for_each(|it| it.at += base);
        for call in &mut self.calls {
            call.at += base;
            call.returns_to = call.returns_to.map(|it| it.saturating_add(base));
        }
    }
}

impl Pointer {
    pub fn local(local: Local) -> Pointer {
        Pointer::at(Root::Local(local), 0)
    }
}
