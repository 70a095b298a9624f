//! What runs in place of a library's entry point. A call that concerns no pool goes on to the library
//! with nothing of the runtime on the stack, so that `new` can throw.

use std::arch::global_asm;
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use super::controls;
use super::roles::{Alignment, Arguments, Request, Role};
use super::stand_in::{self, Resizing, StandIn};
use crate::alloc::table::Frame;
use crate::engine::memory;
use crate::malloc::{aligned_in_pool, inspection, pooled, release, zeroed};
use crate::store::{self, Wide};

/// More than any of the libraries has functions with a role.
const MAX_HOOKS: usize = 128;
const ENTRY_BYTES: usize = 16;

struct Hook {
    original: AtomicU64,
    role: AtomicPtr<Role>,
}

static HOOKS: [Hook; MAX_HOOKS] = [const {
    Hook {
        original: AtomicU64::new(0),
        role: AtomicPtr::new(std::ptr::null_mut()),
    }
}; _];
static USED: AtomicUsize = AtomicUsize::new(0);

global_asm!(
    ".text",
    ".balign {entry_bytes}",
    ".globl ptrpress_hooks; .hidden ptrpress_hooks",
    "ptrpress_hooks: .cfi_startproc",
    ".set ptrpress_hook, 0",
    ".rept {count}",
    ".balign {entry_bytes}",
    "mov r11d, offset ptrpress_hook; jmp 2f",
    ".set ptrpress_hook, ptrpress_hook + 1",
    ".endr",
    "2: sub rsp, 56",
    ".cfi_adjust_cfa_offset 56",
    "mov [rsp], rdi; mov [rsp + 8], rsi; mov [rsp + 16], rdx; mov [rsp + 24], rcx; mov [rsp + 32], r8; mov [rsp + 40], r9",
    "mov edi, r11d; mov rsi, rsp; lea rdx, [rsp + 56]; mov rcx, rbp; call {serve}",
    "add rsp, 56",
    ".cfi_adjust_cfa_offset -56",
    "test rdx, rdx; jnz 3f; ret",
    // The arguments are in the red zone now.
    "3: mov r11, rdx",
    "mov rdi, [rsp - 56]; mov rsi, [rsp - 48]; mov rdx, [rsp - 40]; mov rcx, [rsp - 32]; mov r8, [rsp - 24]; mov r9, [rsp - 16]",
    "jmp r11",
    ".cfi_endproc",
    entry_bytes = const ENTRY_BYTES,
    count = const MAX_HOOKS,
    serve = sym serve,
);

unsafe extern "C" {
    fn ptrpress_hooks();
}

/// The address of a hook for the function at `original`.
pub fn add(original: u64, role: &'static Role) -> Option<u64> {
    let position = USED.fetch_add(1, Relaxed);
    let hook = HOOKS.get(position)?;
    hook.original.store(original, Relaxed);
    hook.role
        .store(std::ptr::from_ref(role).cast_mut(), Relaxed);
    Some(ptrpress_hooks as *const () as u64 + (position * ENTRY_BYTES) as u64)
}

/// A call of the program's to the library.
pub struct Call<'a> {
    original: u64,
    pub arguments: &'a Arguments,
}

impl Call<'_> {
    /// Makes it, with `value` for the argument at `position`.
    pub fn make_with(&self, position: usize, value: u64) -> u64 {
        type Function = extern "C" fn(u64, u64, u64, u64, u64, u64) -> u64;
        let mut arguments = *self.arguments;
        arguments[position] = value;
        let [first, second, third, fourth, fifth, sixth] = arguments;
        // SAFETY: every function with a role has only integers and pointers, and ignores those beyond its own.
        let function = unsafe { std::mem::transmute::<u64, Function>(self.original) };
        function(first, second, third, fourth, fifth, sixth)
    }

    pub fn make(&self) -> u64 {
        self.make_with(0, self.arguments[0])
    }
}

#[repr(C)]
struct Outcome {
    result: u64,
    /// The function that is still to be called, or 0.
    next: u64,
}

extern "C" fn serve(position: usize, arguments: &Arguments, frame: Frame) -> Outcome {
    let hook = &HOOKS[position % MAX_HOOKS];
    let original = hook.original.load(Relaxed);
    // SAFETY: only the hooks that `add` has filled can be reached.
    let role = unsafe { &*hook.role.load(Relaxed) };
    let served = match *role {
        Role::Allocate(request) => allocate(request, arguments, frame),
        Role::Free => store::containing(arguments[0]).map(|pool| {
            release(pool, arguments[0] as *mut c_void);
            0
        }),
        Role::Measure(at) => store::containing(arguments[at]).map(|it| it.object_bytes() as u64),
        _ => serve_seldom(
            role,
            &Call {
                original,
                arguments,
            },
            frame,
        ),
    };
    Outcome {
        result: served.unwrap_or(0),
        next: if served.is_some() { 0 } else { original },
    }
}

#[inline(always)]
fn allocate(request: Request, arguments: &Arguments, frame: Frame) -> Option<u64> {
    let size = request.size(arguments);
    let (object, pool) = match request.alignment(arguments) {
        _ if request.names_arena(arguments) => None,
        1 | 2 | 4 => pooled(size, frame),
        alignment => aligned_in_pool(alignment, size, frame),
    }?;
    if request.zeroes(arguments) {
        zeroed(object, pool);
    }
    Some(object.0)
}

#[inline(never)]
fn serve_seldom(role: &Role, call: &Call, frame: Frame) -> Option<u64> {
    let arguments = call.arguments;
    let resizing = |request: Request| Resizing {
        size: request.size(arguments),
        alignment: request.alignment(arguments),
        always_frees: matches!(role, Role::ResizeOrFree(..)),
    };
    match *role {
        Role::AllocateInto(request) if request.alignment(arguments) >= 8 => {
            let object = allocate(request, arguments, frame)?;
            // SAFETY: the program has asked for it there.
            if unsafe { memory::write(arguments[0], &object.to_le_bytes()) }.is_ok() {
                return Some(0);
            }
            // The library will answer a bad address in its own way.
            release(store::containing(object)?, object as *mut c_void);
            None
        }
        Role::Ask(at) => {
            let stand_in = StandIn::empty(store::containing(arguments[at])?);
            Some(
                stand_in.map_or(0, |it| match call.make_with(at, it.address()) {
                    // `mi_expand` returns its block.
                    same if same == it.address() => arguments[at],
                    answer => answer,
                }),
            )
        }
        Role::Resize(0, request) if arguments[0] == 0 && request.alignment == Alignment::Usual => {
            allocate(request, arguments, frame)
        }
        Role::Resize(at, request) | Role::ResizeOrFree(at, request) => {
            let (pool, object) = (store::containing(arguments[at])?, Wide(arguments[at]));
            let resize = |block| call.make_with(at, block);
            Some(stand_in::resize(pool, object, resizing(request), resize))
        }
        Role::ResizeInPlaceOf(request) if arguments[0] != 0 => {
            let object = Wide(memory::read_word(arguments[0])?);
            let (pool, mut error) = (store::containing(object.0)?, libc::ENOMEM);
            let resized = stand_in::resize(pool, object, resizing(request), |mut block| {
                error = call.make_with(0, &raw mut block as u64) as i32;
                if error == 0 { block } else { 0 }
            });
            if resized == 0 {
                return Some(error as u64);
            }
            // SAFETY: the program has asked for it there.
            _ = unsafe { memory::write(arguments[0], &resized.to_le_bytes()) };
            Some(0)
        }
        Role::TakeOver => controls::stop_pooling(),
        Role::ControlByName => controls::by_name(call),
        Role::ControlByNumbers => controls::by_numbers(call),
        Role::Property => controls::property(call),
        // The caller passes the place for the result.
        Role::Mallinfo => {
            let mut counts = [0; _];
            call.make_with(0, &raw mut counts as u64);
            let bytes = inspection::with_pools(counts).map(i32::to_le_bytes);
            // SAFETY: the program has asked for it there.
            unsafe { memory::write(arguments[0], bytes.as_flattened()) }.ok()?;
            Some(arguments[0])
        }
        _ => None,
    }
}
