//! The entry points that jemalloc, tcmalloc and mimalloc have beside `malloc`, which must never get a
//! pool's object.
//!
//! The runtime does not export their names, since a program may look for one to learn which allocator it
//! has. When such a library is underneath, its own symbols are changed to lead to [`hooks`], and so is
//! whatever the loader has bound to them already.

mod controls;
mod hooks;
mod roles;
pub mod stand_in;

use std::ffi::CStr;

use analysis::reason::Reason;
use goblin::elf::sym::{STT_FUNC, STT_GNU_IFUNC, st_type};
use rustc_hash::FxHashMap;

use super::classes;
use crate::alloc::symbols;
use crate::host::symbols::{LinkMap, first_definition, link_maps};
use roles::Role;

/// A function of the library.
struct Function {
    name: &'static CStr,
    symbol: &'static libc::Elf64_Sym,
    address: u64,
}

fn functions_of(library: &'static LinkMap) -> Vec<Function> {
    let is_function = |symbol: &&libc::Elf64_Sym| {
        symbol.st_shndx != 0 && matches!(st_type(symbol.st_info), STT_FUNC | STT_GNU_IFUNC)
    };
    let function = |symbol: &'static libc::Elf64_Sym| Function {
        name: library.name_of(symbol),
        symbol,
        address: library.bias.wrapping_add(symbol.st_value),
    };
    let symbols = library.symbols().iter();
    symbols.filter(is_function).map(function).collect()
}

/// Takes over the entry points of `library`, which has the `malloc` underneath. An error is why nothing
/// may be pooled, and `None` that it is none of the three.
pub fn claim(library: &'static LinkMap) -> Option<Result<(), Reason>> {
    let functions = functions_of(library);
    // An indirect function's symbol is that of its resolver.
    let direct = || (functions.iter()).filter(|it| st_type(it.symbol.st_info) == STT_FUNC);
    let find = |name: &CStr| Some(direct().find(|it| it.name == name)?.address);
    let translate = find(c"mallctlnametomib");
    let jemalloc = find(c"nallocx").filter(|_| translate.is_some());
    let ask = jemalloc.or(find(c"tc_nallocx")).or(find(c"mi_good_size"))?;
    // SAFETY: each of them takes a size, and at most flags beside it.
    classes::follow(unsafe { std::mem::transmute::<u64, classes::Ask>(ask) });
    translate.inspect(|&address| controls::translate_with(address));

    // By address, so that a function's other names are covered whatever they are.
    let (roles, mut hooks) = (FxHashMap::from_iter(roles::all()), Hooks::default());
    for function in direct() {
        if let Some(&role) = roles.get(function.name.to_bytes())
            && !hooks.contains_key(&function.address)
            && let Some(hook) = hooks::add(function.address, role)
        {
            hooks.insert(function.address, (hook, role));
        }
    }
    let is_virtual_bound = (library.slots())
        .any(|it| library.name_of(it.symbol).to_bytes() == roles::VIRTUAL_MEASURE.as_bytes());
    let is_unsafe = |function: &&Function| match function.name.to_bytes() {
        b"_ZN15MallocExtension8instanceEv" => !is_virtual_bound,
        name if hooks.contains_key(&function.address) => roles::needs_every_block(name),
        name => roles::may_take_block(name),
    };
    let names: Vec<_> = functions
        .iter()
        .filter(is_unsafe)
        .map(|it| it.name)
        .collect();
    if symbols::is_any_imported(&names) {
        return Some(Err(Reason::AllocatorBypassed));
    }
    Some(rebind(library, &functions, &hooks).ok_or(Reason::Mdwe))
}

/// By a function's address, its hook's, and its role.
type Hooks = FxHashMap<u64, (u64, &'static Role)>;

fn rebind(library: &'static LinkMap, functions: &[Function], hooks: &Hooks) -> Option<()> {
    for module in link_maps() {
        let is_library = std::ptr::eq(module, library);
        let changes = module.slots().filter_map(|slot| {
            // The library's own calls are bound now, or they would find the changed symbols later.
            let is_unbound = is_library && slot.is_lazy && slot.symbol.st_shndx != 0;
            let target = match is_unbound {
                true => first_definition(module.name_of(slot.symbol)) as u64,
                false => slot.value,
            };
            let &(hook, role) = hooks.get(&target)?;
            // What the library allocates for itself has to be its own. It may free what the program has made.
            let allocates = matches!(role, Role::Allocate(_) | Role::AllocateInto(_));
            Some((
                slot.address,
                if is_library && allocates {
                    target
                } else {
                    hook
                },
            ))
        });
        // SAFETY: there is no other thread yet, and each hook stands for the function that was there.
        unsafe { module.write(&changes.collect::<Vec<_>>()) }.ok()?;
    }
    let changes = (functions.iter()).filter_map(|it| Some((it.symbol, hooks.get(&it.address)?.0)));
    // SAFETY: as above.
    unsafe { library.redefine(changes) }.ok()
}
