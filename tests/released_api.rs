//! A client of the Rust API of version 0.1.0. It must go on compiling as it is.
//!
//! The functions whose names start with `_` are only compiled. Each names every public item of one
//! module, with its signature. No list of variants or fields is matched in full, so they may grow.

// A signature is spelled out, and a named lifetime ties its parts together.
#![allow(clippy::type_complexity, clippy::extra_unused_lifetimes)]

use std::alloc::GlobalAlloc;
use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::{Index, Range};
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use iced_x86::{ConditionCode, Instruction, Mnemonic, Register};
use serde::{Deserialize, Serialize};

/// Raw pointers, because a reference would also accept a field that only dereferences to the type.
macro_rules! fields {
    ($owner:ty => $($field:ident: $type:ty),*) => {
        let _ = |it: &$owner| {
            $(let _: *const $type = &raw const it.$field;)*
        };
    };
}

macro_rules! variants {
    ($owner:ident => $($variant:ident),*) => {
        let _ = [$($owner::$variant),*];
    };
}

macro_rules! implements {
    ($type:ty => $($trait:path),*) => {{
        fn holds<'a, T: $($trait +)*>() {}
        holds::<$type>();
    }};
}

struct NoHeap;

impl analysis::layout::Heap for NoHeap {
    fn pool_at(&self, _: u64) -> Option<u16> {
        None
    }

    fn index_bytes(&self, _: u16) -> u8 {
        4
    }

    fn is_large(&self, _: u16) -> bool {
        false
    }

    fn is_mapped(&self, _: u64) -> bool {
        false
    }
}

/// `mov rax, [rdi]; ret`, on a list. It defines only the methods that have no default.
struct NextNode {
    fact: emitter::Fact,
    layout: analysis::layout::Layout,
}

const ENTRY: u64 = 0x40_0000;

impl emitter::Program for NextNode {
    fn code(&self, address: u64, bytes: &mut [u8; 15]) -> usize {
        let code = &[0x48, 0x8b, 0x07, 0xc3][(address - ENTRY) as usize..];
        bytes[..code.len()].copy_from_slice(code);
        code.len()
    }

    fn is_patched(&self, address: u64) -> bool {
        address == ENTRY
    }

    fn fact(&self, address: u64) -> Option<&emitter::Fact> {
        (address == ENTRY).then_some(&self.fact)
    }

    fn compressed(&self, _: emitter::PoolId) -> Option<emitter::Compressed<'_>> {
        Some(emitter::Compressed {
            generation: 7,
            layout: &self.layout,
        })
    }

    fn stride(&self, _: emitter::PoolId) -> usize {
        self.layout.stride()
    }
}

#[test]
fn lifts_and_plans_a_program() {
    let bytes = std::fs::read("/usr/bin/tsort").unwrap();
    let program = lifter::Program::parse(&bytes).unwrap();
    assert!(program.image().imports().any(|name| name == "malloc"));
    assert!(program.functions().len() > 10);
    for entry in program.functions() {
        lifter::verify(&program.lift(entry).unwrap()).unwrap();
    }

    let graph = analysis::dsa::analyze(&program, &mut |_| {});
    let module = analysis::plan::Module::of("tsort", &bytes);
    let plan = analysis::plan::Plan::from_graph(module, &graph);
    assert!(plan.pools.iter().any(|pool| pool.is_compressed()));
    let parsed = analysis::plan::Plan::parse(plan.to_json().as_bytes()).unwrap();
    assert_eq!(parsed.to_json(), plan.to_json());
}

#[test]
fn chooses_a_layout_from_values() {
    use analysis::layout::{Census, Hints, Layout, Packing};

    let mut census = Census::default();
    census.add_all(&[1, 2, 3], &NoHeap);
    let fields = census.choose(0, Hints::default(), &NoHeap);
    let layout = Layout::new(16, &fields, Packing::Tight).unwrap();
    assert!(layout.record_bytes() <= 4 && layout.is_worthwhile());
}

#[test]
fn emits_a_region() {
    use analysis::layout::{Encoding, Field, Layout, Packing};

    let link = Encoding::Index {
        target: 0,
        bytes: 4,
        outliers: false,
    };
    let program = NextNode {
        fact: emitter::Fact::guess(0, 0, 0),
        layout: Layout::new(16, &[Field::new(0, 8, link)], Packing::Tight).unwrap(),
    };
    let (origin, options) = (ENTRY + 0x1000, emitter::Options::default());
    let region = emitter::emit(&program, &[ENTRY], origin, &options).unwrap();
    assert_eq!(region.generations, [(0, 7)]);
    let listing = emitter::listing(&region, origin, |address| format!("at {address:#x}"));
    assert!(listing.contains("at 0x400000"), "{listing}");
}

#[test]
fn prepares_a_launch() {
    use runtime::config::{Config, PRELOAD, VARIABLE};

    assert!(runtime::program::check(c"/usr/bin/tsort").is_ok());
    assert!(runtime::program::check(c"/dev/null").is_err());
    let config = Config {
        threshold: 4096,
        ..Config::default()
    };
    let [preload, variable] = config.environment(b"");
    assert!(preload.as_bytes().starts_with(PRELOAD));
    let json = variable.as_bytes().strip_prefix(VARIABLE).unwrap();
    let read: Config = serde_json::from_slice(json).unwrap();
    assert_eq!(read.threshold, 4096);
}

/// Expanding it would replace this program's `malloc`.
#[expect(unused_imports)]
use runtime::export as _;

fn _lifter<'a: 'p, 'p>() {
    use lifter::cfg::{Callee, Cfg};
    use lifter::ssa::Function;
    use lifter::{Broken, Error, Image, Listing, Pointer, Program, verify};

    let _: fn(&'static str) -> Error = Error::Damaged;
    let _: fn(gimli::Error) -> Error = Error::UnwindTable;
    variants!(Error => NotElf, WrongMachine, NotLoadable, Tangled);
    implements!(Error => std::error::Error, From<gimli::Error>, Send, Sync);

    let _: fn(&'a [u8]) -> Result<Image<'a>, Error> = Image::parse;
    let _: fn(&Image<'a>, u64) -> &'a [u8] = Image::bytes_at;
    let _: fn(&Image<'a>, u64) -> Option<Pointer<'a>> = Image::pointer_at;
    let _: fn(&Image<'a>, u64) -> Option<Pointer<'a>> = Image::fixed_pointer_at;
    let _: fn(&Image<'a>, u64) -> bool = Image::is_absolute_address;
    let _: fn(&Image<'a>, u64) -> bool = Image::is_writable;
    let _: fn(&Image<'a>, u64) -> bool = Image::is_code;
    let _: fn(&Image<'a>, u64) -> Option<&'a str> = Image::symbol;
    let _ = |it: &Image<'a>, name: &str| {
        let _: &dyn Iterator<Item = u64> = &Image::symbols_named(it, name);
    };
    let _ = |it: &Image<'a>| {
        let _: &dyn Iterator<Item = &'a str> = &Image::imports(it);
    };
    implements!(Image<'a> => Default, Send, Sync);

    let _: fn(u64) -> Pointer<'a> = Pointer::Local;
    let _: fn(&'a str) -> Pointer<'a> = Pointer::Import;
    implements!(Pointer<'a> => Copy, Debug, Eq, Send, Sync);

    let _: fn(&Program<'a>, u64) -> Callee<'a> = Program::callee_at;
    let _: fn(&'a [u8]) -> Result<Program<'a>, Error> = Program::parse;
    let _: for<'s> fn(&'s Program<'a>) -> &'s Image<'a> = Program::image;
    let _ = |it: &Program<'a>| {
        let _: &dyn ExactSizeIterator<Item = u64> = &Program::functions(it);
    };
    let _: for<'s> fn(&'s Program<'a>, u64) -> Option<&'s Cfg<'a>> = Program::cfg;
    let _: fn(&Program<'a>, u64) -> Option<Function<'a>> = Program::lift;
    let _: fn(&Program<'a>, u64) -> Option<u64> = Program::function_containing;
    let _: fn(&Program<'a>, Callee<'a>) -> Option<&'a str> = Program::name;
    let _ = |it: &Program<'a>, code: Range<u64>| {
        let _: &dyn Iterator<Item = Instruction> = &Program::instructions(it, code);
    };
    let _: fn(&Program<'a>, u64) -> String = Program::disassemble;
    implements!(Program<'a> => Send, Sync);

    let _: fn(&'p Program<'a>, &'p Function<'a>) -> Listing<'p, 'a> = Listing;
    implements!(Listing<'p, 'a> => Display, Send, Sync);

    fields!(Broken => entry: u64, place: String, rule: &'static str);
    implements!(Broken => std::error::Error, Send, Sync);

    let _: fn(&Function<'_>) -> Result<(), Broken> = verify;
}

fn _lifter_cfg<'a>() {
    use lifter::cfg::{Block, Callee, Cfg, Exit};

    let _: fn(u64) -> Callee<'a> = Callee::Function;
    let _: fn(&'a str) -> Callee<'a> = Callee::Import;
    variants!(Callee => Indirect);
    implements!(Callee<'a> => Copy, Debug, Eq, Hash, Send, Sync);

    let _: fn(Callee<'a>) -> Exit<'a> = Exit::TailCall;
    variants!(Exit => Jump, Branch, Switch, Return, Stop);
    implements!(Exit<'a> => Copy, Debug, Eq, Send, Sync);

    fields!(Block<'a> => code: Range<u64>, exit: Exit<'a>, successors: Vec<u32>);
    implements!(Block<'a> => Clone, Debug, Send, Sync);

    fields!(Cfg<'a> => blocks: Vec<Block<'a>>);
    implements!(Cfg<'a> => Clone, Debug, Default, Send, Sync);
}

fn _lifter_jump_table() {
    use lifter::jump_table::{Table, find};

    fields!(Table => address: u64);
    let _ = |it: &Table, memory: &[u8]| {
        let _: &dyn Iterator<Item = u64> = &Table::loaded_targets(it, memory);
    };
    implements!(Table => Send, Sync);

    let _: fn(&Instruction, std::iter::Empty<Instruction>) -> Option<Table> = find;
}

fn _lifter_ssa<'a>() {
    use lifter::cfg::{Callee, Exit};
    use lifter::ssa::{
        ARGUMENTS, Access, Block, Call, Class, Function, Inst, Op, STACK_ARGUMENTS, Value, Variable,
    };

    let _: usize = STACK_ARGUMENTS;
    let _: usize = ARGUMENTS;

    let _: fn(u32) -> Value = Value;
    let _: fn(Value) -> usize = Value::index;
    implements!(Value => Copy, Debug, Ord, Hash, Display, Send, Sync);

    let _: fn(Register) -> Variable = Variable::Register;
    let _ = |register: u8, lane: u8| Variable::Lane { register, lane };
    let _: fn(i32) -> Variable = Variable::Slot;
    variants!(Variable => Flags);
    let _: fn(Variable) -> Option<usize> = Variable::argument;
    implements!(Variable => Copy, Debug, Eq, Display, Send, Sync);

    variants!(Class => Integer, Float, Vector);
    implements!(Class => Copy, Debug, Eq, Send, Sync);

    fields!(Access => class: Class, lane_offset: u8);
    implements!(Access => Copy, Debug, Eq, Send, Sync);

    let _: fn(Variable) -> Op<'a> = Op::Entry;
    let _: fn(Variable) -> Op<'a> = Op::Phi;
    let _: fn(i64) -> Op<'a> = Op::Const;
    let _: fn(u64) -> Op<'a> = Op::Address;
    let _: fn(&'a str) -> Op<'a> = Op::Import;
    let _: fn(i32) -> Op<'a> = Op::Frame;
    let _: fn(ConditionCode) -> Op<'a> = Op::Condition;
    let _: fn(Access) -> Op<'a> = Op::Load;
    let _: fn(Access) -> Op<'a> = Op::Store;
    let _: fn(Call<'a>) -> Op<'a> = Op::Call;
    let _: fn(Variable) -> Op<'a> = Op::Result;
    let _ = |mnemonic: Mnemonic, float: bool| Op::Opaque { mnemonic, float };
    variants!(Op =>
        Undefined, Add, Sub, Mul, And, Or, Xor, Shl, Shr, Sar, ZeroExtend, SignExtend, Compare,
        FlagsOf, Select, Copy, Fill
    );
    let _: fn(&Op<'a>) -> (&'static str, Option<usize>) = Op::signature;
    let _: fn(&Op<'a>) -> bool = Op::has_effect;
    let _: fn(&Op<'a>) -> bool = Op::has_value;
    implements!(Op<'a> => Copy, Debug, Eq, Send, Sync);

    fields!(Call<'a> => callee: Callee<'a>, length: u8, prepared: u8);
    implements!(Call<'a> => Copy, Debug, Eq, Send, Sync);

    fields!(Inst<'a> => op: Op<'a>, size: u8, at: u64, operands: Range<u32>);
    implements!(Inst<'a> => Clone, Debug, Send, Sync);

    fields!(Block<'a> =>
        code: Range<u64>, insts: Range<u32>, exit: Exit<'a>, exit_operands: Vec<Value>,
        predecessors: Vec<u32>, successors: Vec<u32>
    );
    implements!(Block<'a> => Clone, Debug, Send, Sync);

    fields!(Function<'a> =>
        entry: u64, blocks: Vec<Block<'a>>, insts: Vec<Inst<'a>>, operands: Vec<Value>
    );
    let _ = |it: &Function<'a>| {
        let _: &dyn DoubleEndedIterator<Item = Value> = &Function::values(it);
    };
    let _: for<'s> fn(&'s Function<'a>, Value) -> &'s [Value] = Function::operands_of;
    let _: fn(&Function<'a>, Value) -> Option<i64> = Function::constant;
    implements!(Function<'a> => Clone, Debug, Index<Value>, Send, Sync);
}

fn _analysis_dsa() {
    use analysis::dsa::{Progress, analyze};
    use analysis::graph::Graph;
    use lifter::Program;

    fields!(Progress => phase: &'static str, done: usize);
    implements!(Progress => Copy, Debug, Send, Sync);

    let _: fn(&Program<'_>, &mut dyn FnMut(Progress)) -> Graph = analyze;
}

fn _analysis_graph() {
    use analysis::graph::{Access, Allocation, Extent, Field, Flags, Graph, Kind, Node, Obstacle};

    fields!(Graph => sites: Vec<Allocation>, nodes: Vec<Node>);
    implements!(Graph => Clone, Debug, Default, Send, Sync);

    fields!(Allocation => path: Vec<u64>, allocator: &'static str, function: u64, node: usize);
    implements!(Allocation => Clone, Debug, Send, Sync);

    fields!(Node =>
        extent: Extent, flags: Flags, fields: Vec<Field>, obstacle: Option<(Obstacle, u64)>,
        accesses: Vec<Access>
    );
    let _: fn(&Node) -> Option<u64> = Node::size;
    let _: fn(&Node, u64) -> Node = Node::with_size;
    let _: fn(&Node) -> bool = Node::is_collapsed;
    implements!(Node => Clone, Debug, Default, Send, Sync);

    let _: fn(u64) -> Extent = Extent::Fixed;
    let _ = |header: u64, element: u64| Extent::Growing { header, element };
    variants!(Extent => Unknown);
    implements!(Extent => Copy, Debug, Default, Eq, Send, Sync);

    fields!(Flags =>
        heap: bool, stack: bool, global: bool, unknown: bool, array: bool, modified: bool,
        read: bool
    );
    implements!(Flags => Copy, Debug, Default, Eq, Hash, Display, Send, Sync);

    fields!(Field => offset: u64, size: u64, kind: Kind, stride: Option<u64>, overlaid: bool);
    let _: fn(&Field) -> Option<usize> = Field::points_to;
    implements!(Field => Copy, Debug, Eq, Send, Sync);

    let _ = |node: usize, to_starts: bool| Kind::Pointer { node, to_starts };
    variants!(Kind => Integer, Float, Bytes);
    implements!(Kind => Copy, Debug, Eq, Send, Sync);

    fields!(Access => at: u64, offset: Option<u64>, function: u64);
    implements!(Access => Copy, Debug, Ord, Send, Sync);

    variants!(Obstacle =>
        NotHeap, Collapsed, SystemCall, UnknownCode, VariableSize, TooLarge, NoFields,
        LittleSaved
    );
    let _: fn(Obstacle) -> &'static str = Obstacle::explanation;
    implements!(Obstacle => Copy, Debug, Eq, Serialize, Display, Send, Sync);
}

fn _analysis_layout<'a>() {
    use analysis::layout::{
        BadField, Census, Demand, Encoding, Field, Heap, Hints, Layout, MAX_OBJECT_BYTES, Packing,
        WINDOW_BITS, low_bytes, sign_extend, stride_of,
    };

    let _: fn(&[Field], &NoHeap) -> Census = Census::of_fields;
    let _: fn(&mut Census, u64, &NoHeap) = Census::add;
    let _: fn(&mut Census, &[u64], &NoHeap) = Census::add_all;
    let _: fn(&mut Census, usize, usize, u64, &NoHeap) = Census::add_part;
    let _: fn(&Census) -> &[u64] = Census::window_examples;
    let _: fn(&Census, usize, Hints, &NoHeap) -> Vec<Field> = Census::choose;
    implements!(Census => Clone, Debug, Default, Send, Sync);

    variants!(Demand => Split, Join, Raw);
    implements!(Demand => Copy, Debug, Eq, Hash, Serialize, Deserialize<'a>, Send, Sync);

    let _: fn(&NoHeap, u64) -> Option<u16> = Heap::pool_at;
    let _: fn(&NoHeap, u16) -> u8 = Heap::index_bytes;
    let _: fn(&NoHeap, u16) -> bool = Heap::is_large;
    let _: fn(&NoHeap, u64) -> bool = Heap::is_mapped;

    fields!(Hints => no_index: bool, no_window: bool);
    let _: fn(&mut Hints, Demand, usize, usize) = Hints::demand;
    let _: fn(&mut Hints) = Hints::count_widening;
    let _: fn(&Hints) -> bool = Hints::is_atomic;
    implements!(Hints => Copy, Debug, Default, Send, Sync);

    let _: usize = MAX_OBJECT_BYTES;
    let _: u32 = WINDOW_BITS;
    let _: fn(usize) -> usize = stride_of;
    let _: fn(usize) -> u64 = low_bytes;
    let _: fn(u64, usize) -> i64 = sign_extend;

    let _ = |value: u64| Encoding::Constant { value };
    let _ = |bytes: u8, signed: bool| Encoding::Narrow { bytes, signed };
    let _ = |target: u16, bytes: u8, outliers: bool| Encoding::Index {
        target,
        bytes,
        outliers,
    };
    variants!(Encoding => Window, Raw);
    implements!(Encoding => Copy, Debug, Eq, Hash, Serialize, Deserialize<'a>, Display, Send, Sync);

    fields!(Field => offset: u16, size: u8, encoding: Encoding, record_offset: u16);
    let _: fn(usize, usize, Encoding) -> Field = Field::new;
    let _: fn(&Field) -> usize = Field::start;
    let _: fn(&Field) -> usize = Field::end;
    let _: fn(&Field) -> usize = Field::bytes;
    let _: fn(&Field) -> bool = Field::is_pointer;
    let _: fn(&Field) -> bool = Field::is_coded;
    let _: fn(&Field) -> u64 = Field::constant;
    implements!(Field => Copy, Debug, Eq, Hash, Serialize, Deserialize<'a>, Send, Sync);

    let _: fn(u16) -> BadField = BadField;
    implements!(BadField => std::error::Error, Send, Sync);

    variants!(Packing => Tight, Aligned);
    implements!(Packing => Copy, Debug, Eq, Send, Sync);

    let _: fn(usize, &[Field], Packing) -> Result<Layout, BadField> = Layout::new;
    let _: fn(&Layout) -> &[Field] = Layout::fields;
    let _: fn(&Layout) -> usize = Layout::record_bytes;
    let _: fn(&Layout) -> usize = Layout::stride;
    let _: fn(&Layout, usize, usize) -> &[Field] = Layout::overlapping;
    let _: fn(&Layout) -> bool = Layout::is_worthwhile;
    implements!(Layout => Clone, Debug, Eq, Send, Sync);
}

fn _analysis_plan<'a>() {
    use analysis::graph::{Graph, Node};
    use analysis::layout::{BadField, Field, Layout, Packing};
    use analysis::plan::{
        Access, BadPlan, MAX_PATH, MAX_PLAN_BYTES, MAX_POOLS, Module, Plan, Pool, VERSION,
        static_layout,
    };
    use analysis::site::Site;
    use lifter::Error;

    let _: fn(&Node, &dyn Fn(usize) -> Option<usize>) -> Option<Layout> = static_layout;
    let _: u32 = VERSION;
    let _: usize = MAX_PLAN_BYTES;
    let _: usize = MAX_PATH;
    let _: usize = MAX_POOLS;

    fields!(Plan => version: u32, modules: Vec<Module>, pools: Vec<Pool>, accesses: Vec<Access>);
    let _: fn(&str, &[u8]) -> Result<Plan, Error> = Plan::for_file;
    let _: fn(Module, &Graph) -> Plan = Plan::from_graph;
    let _: fn(Vec<Module>, Vec<Pool>, Vec<Access>) -> Plan = Plan::new;
    let _: fn(&[u8]) -> Result<Plan, BadPlan> = Plan::parse;
    let _: fn(&Plan) -> String = Plan::to_json;
    let _: fn(&Plan) -> Result<(), BadPlan> = Plan::validate;
    implements!(Plan => Clone, Debug, Eq, Serialize, Deserialize<'a>, Send, Sync);

    fields!(Module => name: String, sha256: String);
    let _: fn(&str, &[u8]) -> Module = Module::of;
    let _: fn(&Module, &[u8]) -> Result<(), BadPlan> = Module::check;
    implements!(Module => Clone, Debug, Eq, Serialize, Deserialize<'a>, Send, Sync);

    fields!(Pool =>
        sites: Vec<Vec<Site>>, object_bytes: usize, exclude: bool, reason: Option<String>,
        fields: Vec<Field>
    );
    let _: fn(&Pool) -> bool = Pool::is_compressed;
    let _: fn(&Pool, Packing) -> Result<Layout, BadField> = Pool::layout;
    implements!(Pool => Clone, Debug, Eq, Serialize, Deserialize<'a>, Send, Sync);

    fields!(Access => at: Site, pool: usize, offset: Option<u16>);
    implements!(Access => Clone, Debug, Ord, Serialize, Deserialize<'a>, Send, Sync);

    let _: fn(serde_json::Error) -> BadPlan = BadPlan::Syntax;
    let _: fn(u64) -> BadPlan = BadPlan::Version;
    let _: fn(String) -> BadPlan = BadPlan::Module;
    let _: fn(Site) -> BadPlan = BadPlan::UnlistedModule;
    let _: fn(usize) -> BadPlan = BadPlan::ObjectBytes;
    let _: fn(usize) -> BadPlan = BadPlan::Path;
    let _: fn(usize, usize) -> BadPlan = BadPlan::SamePath;
    let _: fn(usize, BadField) -> BadPlan = BadPlan::Field;
    let _: fn(usize, u16) -> BadPlan = BadPlan::Target;
    let _: fn(Site) -> BadPlan = BadPlan::Access;
    let _ = |name: String, planned: String, found: String| BadPlan::OtherBuild {
        name,
        planned,
        found,
    };
    variants!(BadPlan => TooLarge, TooManyPools);
    implements!(BadPlan => std::error::Error, Send, Sync);
}

fn _analysis_reason<'a>() {
    use analysis::reason::Reason;

    variants!(Reason =>
        BelowThreshold, PoolMode, Excluded, NotPlanned, Shared, Merged, VariableSize,
        LittleSaved, SystemCall, Instruction, SlowAccesses, OutOfSpace, Stress, AsyncIo,
        GeneratedCode, UnpatchableSystemCall, Seccomp, ForeignThread, FixedMapping, NoProcMaps,
        AllocatorBypassed
    );
    let _: fn(Reason) -> bool = Reason::is_lasting;
    let _: fn(Reason) -> &'static str = Reason::explanation;
    implements!(Reason => Copy, Debug, Eq, Serialize, Deserialize<'a>, Display, Send, Sync);
}

fn _analysis_site<'a>() {
    use analysis::site::{BadSite, Site};

    fields!(Site => module: String, address: u64);
    implements!(String => From<Site>);
    implements!(Site =>
        Clone, Debug, Hash, Ord, Serialize, Deserialize<'a>, Display, FromStr, TryFrom<String>,
        Send, Sync
    );

    implements!(BadSite => std::error::Error, Send, Sync);
}

fn _analysis_wrapper() {
    use analysis::wrapper::is_wrapper;

    let _: fn(&[u8], usize) -> bool = is_wrapper;
}

fn _emitter<'a>() {
    use analysis::layout::{Demand, Layout};
    use emitter::descriptors::Scratch;
    use emitter::{
        Callees, Compressed, Destination, Destinations, Fact, Foreseen, Operand, Options,
        OutOfReach, Pass, PoolId, Program, Recovery, Region, Snapshot, Trap, can_emit, decode,
        emit, foresee, listing, operand_of,
    };

    let _: fn(&Callees, &dyn Program, &Instruction) -> bool = Callees::allocates;
    let _: fn(&Callees, &dyn Program, u64) -> bool = Callees::is_closed;
    let _: fn(&Callees) = Callees::forget_checked;
    implements!(Callees => Default);

    fields!(Operand =>
        position: u32, size: usize, reads: bool, writes: bool, masked: bool, locked: bool
    );
    implements!(Operand => Copy, Debug, Send, Sync);

    let _: fn(&Instruction) -> bool = can_emit;
    let _: fn(&Instruction) -> Option<Operand> = operand_of;

    let _: fn(PoolId, u16, i32) -> Fact = Fact::guess;
    let _: fn(&mut Fact, PoolId, u16, i32) -> bool = Fact::add;
    let _: fn(&mut Fact, fn(PoolId) -> u64) = Fact::order_by;
    let _ = |it: &Fact| {
        let _: &dyn Iterator<Item = (PoolId, &[u16])> = &Fact::accesses(it);
    };
    implements!(Fact => Clone, Debug, Default, Send, Sync);

    let _: fn(&dyn Program, u64) -> (Instruction, [u8; 15]) = decode;

    fields!(Foreseen => address: u64, pool: PoolId, offset: usize, base_offset: i32);
    implements!(Foreseen => Send, Sync);

    let _: fn(&dyn Program, u64, [Option<(PoolId, i32)>; 16]) -> Vec<Foreseen> = foresee;

    fields!(Destination => address: u64, receiver: Option<PoolId>);
    implements!(Destination => Copy, Ord, Send, Sync);

    let _: fn(&'a [Destination]) -> Destinations<'a> = Destinations::Seen;
    variants!(Destinations => Unseen, Open);
    implements!(Destinations<'a> => Copy, Send, Sync);

    let _: fn(&Region, u64, fn(u64) -> String) -> String = listing;

    fields!(Options => scratch: i32, threaded: bool, disabled: Vec<Pass>, wrong_offset: bool);
    implements!(Options => Clone, Debug, Default, Send, Sync);

    variants!(Pass =>
        Indices, MergeTests, HoistBase, Arrays, Clones, Foresight, Allocation, JumpTables,
        Prefetch, IndirectCalls
    );
    let _: [(&str, Pass); 10] = Pass::ALL;
    implements!(Pass => Copy, Debug, Eq, Serialize, Deserialize<'a>, Send, Sync);

    fields!(Recovery => borrowed: u16, flags_saved: bool, indices: [PoolId; 16]);
    let _: PoolId = Recovery::NO_INDEX;
    let _: fn(&Recovery, &mut [u64; 16], &mut u64, &Scratch, fn(PoolId, u64) -> u64) =
        Recovery::apply;
    implements!(Recovery => Copy, Debug, Eq, Hash, Serialize, Deserialize<'a>, Send, Sync);

    fields!(Region =>
        code: Vec<u8>, cold: usize, tables: usize, entries: Vec<usize>, snapshots: Vec<Snapshot>,
        recoveries: Vec<Recovery>, traps: Vec<(u32, Trap)>, addresses: Vec<u64>,
        generations: Vec<(PoolId, u32)>, makes_calls: bool, checks_calls: bool
    );
    implements!(Region => Serialize, Deserialize<'a>, Send, Sync);

    fields!(Snapshot => offset: u32, address: u16, recovery: u16, boundary: bool);
    implements!(Snapshot => Copy, Debug, Serialize, Deserialize<'a>, Send, Sync);

    let _ = |at: u8, len: u8| Trap::Misfit { at, len };
    let _ = |at: u8, len: u8, demand: Demand| Trap::Demand { at, len, demand };
    variants!(Trap => Destination);
    implements!(Trap => Copy, Debug, Serialize, Deserialize<'a>, Send, Sync);

    let _: PoolId = 0u16;

    fields!(Compressed<'a> => generation: u32, layout: &'a Layout);
    implements!(Compressed<'a> => Copy, Send, Sync);

    let _: fn(&'a (dyn Program + 'a), u64, &mut [u8; 15]) -> usize = Program::code;
    let _: fn(&'a (dyn Program + 'a), u64) -> bool = Program::is_patched;
    let _: fn(&'a (dyn Program + 'a), u64) -> Option<&'a Fact> = Program::fact;
    let _: fn(&'a (dyn Program + 'a), PoolId) -> Option<Compressed<'a>> = Program::compressed;
    let _: fn(&'a (dyn Program + 'a), PoolId) -> usize = Program::stride;
    let _: fn(&'a (dyn Program + 'a), u64, u64) -> Option<&'a [u8]> = Program::import;
    let _: fn(&'a (dyn Program + 'a), u64) -> bool = Program::returns_no_flags;
    let _: fn(&'a (dyn Program + 'a), u64) -> Option<(usize, PoolId)> = Program::site;
    let _: fn(&'a (dyn Program + 'a), u64) -> Vec<u64> = Program::cases;
    let _: fn(&'a (dyn Program + 'a), u64) -> Destinations<'a> = Program::destinations;
    let _: fn(&'a (dyn Program + 'a)) -> Option<&'a Callees> = Program::callees;

    let _ = OutOfReach;
    implements!(OutOfReach => Debug, Send, Sync);

    let _: fn(&dyn Program, &[u64], u64, &Options) -> Result<Region, OutOfReach> = emit;
}

fn _emitter_descriptors() {
    use emitter::descriptors::{
        ALLOCATORS, ARENA_START, Cursor, GROUP, GenerationDescriptor, Group, HELPER_FRAME, Local,
        MAX_ENTRIES, MAX_GENERATIONS, MAX_POOLS, OUTLIER_BIT, PoolDescriptor, Repeat, Request,
        SLOT_BITS, Scratch, StringOperation, TABLE_ADDRESS, Table, WINDOW_ENTRIES, WINDOW_PROBES,
        WINDOWS, WindowEntry, inverse, reciprocal,
    };

    let _: usize = TABLE_ADDRESS;
    let _: u64 = ARENA_START;
    let _: u32 = SLOT_BITS;
    let _: usize = MAX_POOLS;
    let _: usize = MAX_GENERATIONS;
    let _: usize = MAX_ENTRIES;
    let _: usize = WINDOWS;
    let _: [usize; 4] = WINDOW_PROBES;
    let _: usize = WINDOW_ENTRIES;
    let _: u32 = OUTLIER_BIT;
    let _: u64 = GROUP;
    let _: [&CStr; 5] = ALLOCATORS;

    fields!(Table =>
        zero: u64, helper: AtomicU64, allocators: [AtomicU64; 5], hidden: [AtomicU8; 1024],
        pools: [PoolDescriptor; 1024], window_deltas: [AtomicU64; 4096],
        window_entries: [WindowEntry; 8192], generations: [GenerationDescriptor; 65536],
        entries: [AtomicU64; 65536]
    );
    implements!(Table => Send, Sync);

    fields!(PoolDescriptor =>
        base: AtomicU64, first: AtomicU64, inverse: AtomicU64, reciprocal: AtomicU64,
        reach: AtomicU64, groups: AtomicU64
    );
    implements!(PoolDescriptor => Send, Sync);

    fields!(Group => free: AtomicU64, below: AtomicU32, swept: AtomicBool);
    implements!(Group => Send, Sync);

    fields!(Cursor =>
        free: Cell<u64>, start: Cell<u64>, first: Cell<u32>, freed_group: Cell<u32>,
        freed: Cell<u64>
    );
    implements!(Cursor => Send);

    fields!(Local => scratch: Scratch, cursors: *const Cursor);

    fields!(GenerationDescriptor => limit: AtomicU64, pool_base: AtomicU64);
    implements!(GenerationDescriptor => Send, Sync);

    fields!(WindowEntry => start: AtomicU64, first_code: AtomicU64);
    implements!(WindowEntry => Send, Sync);

    fields!(Scratch =>
        buffer: [u8; 64], fetched: [u8; 64], spills: [u64; 16], flags: u64, parked: u64,
        address: u64, misfit: u64, mask: u64, returned_index: bool
    );
    implements!(Scratch => Copy, Send, Sync);

    let _: i32 = HELPER_FRAME;

    let _: fn(u8) -> Request = Request::Fetch;
    let _: fn(u8) -> Request = Request::Commit;
    let _: fn(u8) -> Request = Request::CommitChanges;
    let _ = |operation: StringOperation, size: u8, repeat: Repeat| Request::String {
        operation,
        size,
        repeat,
    };
    let _: fn(u8) -> Request = Request::CommitMasked;
    variants!(Request => SystemCall);
    implements!(Request => Copy, Debug, Eq, Send, Sync);

    variants!(StringOperation => Move, Store, Load, Scan, Compare);
    implements!(StringOperation => Copy, Debug, Eq, Send, Sync);

    variants!(Repeat => Once, WhileEqual, WhileUnequal);
    implements!(Repeat => Copy, Debug, Eq, Send, Sync);

    let _: fn(u64) -> u64 = inverse;
    let _: fn(u64) -> (u64, u32) = reciprocal;
}

fn _runtime_config<'a>() {
    use analysis::site::Site;
    use emitter::Pass;
    use runtime::config::{Config, DEFAULT_THRESHOLD, Mode, PRELOAD, VARIABLE};

    let _: &[u8] = PRELOAD;
    let _: &[u8] = VARIABLE;
    let _: u64 = DEFAULT_THRESHOLD;

    variants!(Mode => Dynamic, Pool, Static);
    implements!(Mode => Copy, Debug, Default, Eq, Serialize, Deserialize<'a>, Send, Sync);

    fields!(Config =>
        mode: Mode, threshold: u64, short_indices: bool, exclude: Vec<Site>, verbose: bool,
        stats: Option<CString>, save_plan: Option<CString>, dump_code: Option<CString>,
        perf_map: bool, follow_exec: bool, through_env: bool, stress: Option<u64>,
        disabled_passes: Vec<Pass>, fuel: Option<u64>, wrong_offset: bool, process: u64,
        image: u64, plan_at: Option<usize>, planned_layouts: bool
    );
    let _: fn(&Config, &[u8]) -> [CString; 2] = Config::environment;
    implements!(Config => Clone, Debug, Default, Serialize, Deserialize<'a>, Send, Sync);
}

fn _runtime_export() {
    use runtime::export::{
        OwnHeap, aligned_alloc, calloc, exit, finish, free, malloc, malloc_usable_size, memalign,
        posix_memalign, prctl, realloc, reallocarray, start,
    };

    let _: unsafe extern "C" fn(usize, usize, _) -> *mut c_void = aligned_alloc;
    let _: unsafe extern "C" fn(usize, usize, _) -> *mut c_void = calloc;
    let _: unsafe extern "C" fn(*mut c_void) = free;
    let _: unsafe extern "C" fn(usize, _) -> *mut c_void = malloc;
    let _: unsafe extern "C" fn(*mut c_void) -> usize = malloc_usable_size;
    let _: unsafe extern "C" fn(usize, usize, _) -> *mut c_void = memalign;
    let _: unsafe extern "C" fn(*mut *mut c_void, usize, usize, _) -> c_int = posix_memalign;
    let _: unsafe extern "C" fn(*mut c_void, usize, _) -> *mut c_void = realloc;
    let _: unsafe extern "C" fn(*mut c_void, usize, usize) -> *mut c_void = reallocarray;
    let _: extern "C" fn(c_int) -> ! = exit;
    let _: unsafe extern "C" fn(c_int, u64, u64, u64, u64) -> c_int = prctl;

    let _: fn() -> OwnHeap = OwnHeap::new;
    implements!(OwnHeap => Default, GlobalAlloc, Send, Sync);

    let _: extern "C" fn() = finish;
    let _: unsafe extern "C" fn(c_int, *mut *mut c_char, *mut *mut c_char) = start;
}

fn _runtime_program() {
    use runtime::program::{Mapped, Unsupported, check, is_through_env, move_high};

    variants!(Unsupported =>
        Static, Rewritten, Go, NotX86_64, Setuid, OtherLibc, Sanitizer, Unreadable,
        UnknownFormat
    );
    implements!(Unsupported => Copy, Debug, Eq, Display, Send, Sync);

    let _: fn(&CStr) -> Result<CString, Unsupported> = check;
    let _: fn(&CStr, &CStr) -> bool = is_through_env;

    let _: fn(&CStr) -> Option<Mapped> = Mapped::open;
    let _: fn(&Mapped) -> &[u8] = Mapped::bytes;
    implements!(Mapped => Send, Sync);

    let _: fn(u64, c_int) -> Option<u64> = move_high;
}

fn _runtime_standalone<'a>() {
    use analysis::layout::Field;
    use emitter::{PoolId, Program, Region};
    use runtime::standalone::{
        Bundle, Catalogue, Listed, MAGIC, RESERVED_POOLS, RUNTIME_PATH, Relocation, SEGMENT,
        Stored, VERSION, alternatives, base_offset_of, digest, generation_number, offsets_of,
        shorten_index,
    };

    fields!(Catalogue<'a> =>
        entries: Vec<(u64, usize)>, regions: Vec<Listed<'a>>, accesses: Vec<(u64, PoolId, u16)>
    );
    implements!(Catalogue<'a> => Default, Serialize, Deserialize<'a>, Send, Sync);

    fields!(Listed<'a> => hot: u64, cold: u64, generations: Vec<(PoolId, u32)>, stored: &'a [u8]);
    implements!(Listed<'a> => Clone, Serialize, Deserialize<'a>, Send, Sync);

    let _: usize = RESERVED_POOLS;

    let _: fn(u64) -> Relocation = Relocation::Address;
    let _: fn(u64) -> Relocation = Relocation::Low;
    let _: fn(u64) -> Relocation = Relocation::High;
    let _: fn(i32) -> Relocation = Relocation::Scratch;
    let _: fn(Relocation, u64, i32) -> Vec<u8> = Relocation::bytes;
    implements!(Relocation => Copy, Serialize, Deserialize<'a>, Send, Sync);

    fields!(Stored =>
        region: Region, entries: Vec<u64>, threaded: bool, unpatched: Vec<u64>,
        read: Vec<Range<u64>>, digest: u64, relocations: Vec<(usize, Relocation)>
    );
    implements!(Stored => Serialize, Deserialize<'a>, Send, Sync);

    let _: fn(&dyn Program, &[Range<u64>], u64) -> u64 = digest;
    let _: fn(PoolId, usize, bool) -> u32 = generation_number;
    let _: fn(&Instruction, Option<u16>, &[usize]) -> i32 = base_offset_of;
    let _: fn(&Instruction, Option<u16>, usize, &[Field]) -> Vec<usize> = offsets_of;
    let _: fn(&mut Field) = shorten_index;
    let _: fn(&[Field]) -> Vec<Vec<Field>> = alternatives;
    let _: [u8; 8] = MAGIC;
    let _: u64 = VERSION;
    let _: u32 = SEGMENT;
    let _: &str = RUNTIME_PATH;

    fields!(Bundle<'a> =>
        name: &'a str, config: &'a [u8], plan: &'a [u8], code: Range<u64>, catalogue: &'a [u8]
    );
    implements!(Bundle<'a> => Serialize, Deserialize<'a>, Send, Sync);
}

fn _runtime_stats<'a>() {
    use analysis::layout::{Encoding, Field};
    use analysis::reason::Reason;
    use emitter::PoolId;
    use runtime::stats::{Event, FieldStats, PoolStats, State, Stats, Switch, VERSION};

    let _: u32 = VERSION;

    fields!(Stats =>
        version: u32, faults: u64, traps: u64, functions_emitted: u64, system_calls_emitted: u64,
        code_bytes: u64, slow_accesses: u64, reason: Option<Reason>,
        explanation: Option<&'static str>, pools: Vec<PoolStats>, events: Vec<Event>
    );
    implements!(Stats => Serialize, Send, Sync);

    variants!(State => Compressed, Wide);
    implements!(State => Copy, Eq, Serialize, Send, Sync);

    fields!(PoolStats =>
        id: PoolId, sites: Vec<String>, object_bytes: usize, stride_bytes: usize,
        record_bytes: usize, peak_objects: u64, state: State, compressions: u32, expansions: u32,
        widenings: u32, reason: Option<Reason>, explanation: Option<&'static str>,
        fields: Vec<FieldStats>
    );
    implements!(PoolStats => Serialize, Send, Sync);

    fields!(FieldStats =>
        offset: u16, size: u8, encoding: &'static str, bytes: usize, record_offset: u16,
        target: Option<PoolId>, detail: Encoding
    );
    implements!(FieldStats => Serialize, From<&'a Field>, Send, Sync);

    variants!(Switch => Compress, Widen, Expand);
    implements!(Switch => Copy, Serialize, Send, Sync);

    fields!(Event => seconds: f64, pool: PoolId, kind: Switch, offset: Option<usize>);
    implements!(Event => Copy, Serialize, Send, Sync);
}
