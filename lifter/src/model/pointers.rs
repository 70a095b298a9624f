//! What the common functions of libc and libstdc++ do with pointers.

use std::ops::Range;

/// A number of bytes, in terms of a function's arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    Unknown,
    Argument(u8),
    Product(u8, u8),
}

/// A program's own wrapper of one needs a richer `Size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocator<Size = Factor> {
    pub name: &'static str,
    pub size: Size,
    /// The argument whose contents move to the new block.
    pub resizes: Option<u8>,
}

#[derive(Clone, Copy)]
pub enum Model {
    Allocate(Allocator),
    /// `posix_memalign`, which stores the block through its first argument.
    AllocateInto(Allocator),
    /// One letter for each argument: the function `r`eads or `w`rites bytes there, hands it to the
    /// `k`ernel, uses it only as a `p`ointer, stores an `e`nd pointer or a block of its `o`wn
    /// there, treats it as a `s`td::string or a `m`utex, or `-` does nothing that matters.
    Uses(&'static str, Returns),
    Copy,
    Fill,
    /// Calls the function in one argument with elements of the array in another, whose size is in
    /// the argument before the function.
    Compare {
        array: usize,
        function: usize,
    },
    /// `pthread_create`.
    Spawn,
    /// Links the nodes in these arguments, and the one that it returns, through these offsets.
    Links {
        arguments: &'static [usize],
        offsets: &'static [i64],
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Returns {
    Nothing,
    First,
    IntoFirst,
    /// Memory of the library's own.
    Foreign,
}

pub const TREE_LINKS: &[i64] = &[8, 16, 24];
const LIST_LINKS: &[i64] = &[0, 8];

fn allocator(name: &'static str, size: Factor, resizes: Option<u8>) -> Allocator {
    Allocator {
        name,
        size,
        resizes,
    }
}

const ALLOCATORS: &[(&str, Factor, Option<u8>)] = &[
    ("malloc", Factor::Argument(0), None),
    ("valloc", Factor::Argument(0), None),
    ("calloc", Factor::Product(0, 1), None),
    ("realloc", Factor::Argument(1), Some(0)),
    ("reallocarray", Factor::Product(1, 2), Some(0)),
    ("aligned_alloc", Factor::Argument(1), None),
    ("memalign", Factor::Argument(1), None),
    ("strdup", Factor::Unknown, None),
    ("strndup", Factor::Unknown, None),
];

pub fn model(symbol: &str) -> Option<Model> {
    use Model::{Allocate, AllocateInto, Uses};
    use Returns::{First, Foreign, IntoFirst, Nothing};
    const LOCKS: [&str; 3] = ["pthread_cond_", "pthread_rwlock_", "sem_"];
    if symbol.starts_with("_Z") {
        return standard_library(symbol);
    }
    let name = plain_name(symbol);
    if let Some(&(name, size, resizes)) = ALLOCATORS.iter().find(|it| it.0 == name) {
        return Some(Allocate(allocator(name, size, resizes)));
    }
    let compare = |array, function| Model::Compare { array, function };
    Some(match name {
        "posix_memalign" => AllocateInto(allocator("posix_memalign", Factor::Argument(2), None)),
        "memcpy" | "memmove" | "mempcpy" => Model::Copy,
        "memset" => Model::Fill,
        "qsort" | "qsort_r" => compare(0, 3),
        "bsearch" => compare(1, 4),
        "pthread_create" => Model::Spawn,
        "free" | "malloc_usable_size" => Uses("p", Nothing),
        "strlen" | "strnlen" | "atoi" | "atol" | "atoll" | "atof" | "puts" | "fputs" | "perror"
        | "wcslen" => Uses("r", Nothing),
        "strcmp" | "strncmp" | "strcasecmp" | "strncasecmp" | "strcoll" | "strverscmp"
        | "memcmp" | "bcmp" | "strspn" | "strcspn" => Uses("rr", Nothing),
        "strchr" | "strrchr" | "strchrnul" | "memchr" | "memrchr" | "rawmemchr" | "basename" => {
            Uses("r", IntoFirst)
        }
        "strstr" | "strcasestr" | "strpbrk" | "strtok" => Uses("rr", IntoFirst),
        "strcpy" | "strncpy" | "strcat" | "strncat" => Uses("wr", First),
        "stpcpy" | "stpncpy" => Uses("wr", IntoFirst),
        "fgets" => Uses("w", First),
        "sprintf" | "snprintf" | "vsprintf" | "vsnprintf" | "strftime" | "bzero"
        | "explicit_bzero" => Uses("w", Nothing),
        "strtol" | "strtoul" | "strtoll" | "strtoull" | "strtod" | "strtof" | "strtoimax"
        | "strtoumax" => Uses("re", Nothing),
        "getline" | "getdelim" | "asprintf" | "vasprintf" => Uses("o", Nothing),
        "read" | "write" | "pread" | "pwrite" | "recv" | "send" | "recvfrom" | "sendto"
        | "recvmsg" | "sendmsg" | "readv" | "writev" | "fstat" | "openat" | "connect" | "bind"
        | "accept" | "clock_gettime" | "epoll_wait" => Uses("-k", Nothing),
        "stat" | "lstat" | "rename" | "readlink" | "execv" | "execvp" => Uses("kk", Nothing),
        "fread" | "fwrite" | "open" | "access" | "unlink" | "mkdir" | "chdir" | "poll" | "pipe"
        | "nanosleep" | "gettimeofday" => Uses("k", Nothing),
        // A contended lock is a futex.
        _ if name.starts_with("pthread_mutex_") => Uses("m", Nothing),
        _ if LOCKS.iter().any(|it| name.starts_with(it)) => Uses("k", Nothing),
        "fopen" | "opendir" | "popen" => Uses("k", Foreign),
        "getenv" | "gettext" => Uses("r", Foreign),
        _ if returns_its_own(name) => Uses("", Foreign),
        _ if keeps_no_pointer(name) => Uses("", Nothing),
        _ if is_math(name) || is_math(name.strip_suffix('f').unwrap_or(name)) => Uses("", Nothing),
        _ => return None,
    })
}

/// The positions of the arguments that are a size or a count.
pub fn sizes(symbol: &str) -> Range<usize> {
    match model(symbol) {
        Some(Model::Allocate(it) | Model::AllocateInto(it)) => match it.size {
            Factor::Argument(at) => at.into()..usize::from(at) + 1,
            Factor::Product(first, last) => first.into()..usize::from(last) + 1,
            Factor::Unknown => 0..0,
        },
        Some(Model::Copy | Model::Fill) => 2..3,
        _ => 0..0,
    }
}

/// The name without glibc's decorations: `__memcpy_chk`, `fputs_unlocked`, `fopen64`.
fn plain_name(symbol: &str) -> &str {
    let name = symbol.trim_start_matches('_');
    let name = name.strip_prefix("isoc23_").unwrap_or(name);
    let mut suffixes = ["_chk", "_unlocked", "64"].iter();
    suffixes
        .find_map(|it| name.strip_suffix(it))
        .unwrap_or(name)
}

#[rustfmt::skip]
fn returns_its_own(name: &str) -> bool {
    matches!(name,
        "fdopen" | "tmpfile" | "readdir" | "strerror" | "setlocale" | "dcgettext" | "nl_langinfo"
        | "mmap" | "errno_location" | "ctype_b_loc" | "ctype_tolower_loc" | "ctype_toupper_loc"
        | "tls_get_addr" | "cxa_allocate_exception")
}

#[rustfmt::skip]
fn keeps_no_pointer(name: &str) -> bool {
    matches!(name,
        "printf" | "fprintf" | "dprintf" | "vprintf" | "vfprintf" | "error" | "warn" | "warnx"
        | "err" | "errx" | "syslog" | "putchar" | "putc" | "fputc" | "getchar" | "getc" | "fgetc"
        | "ungetc" | "uflow" | "overflow" | "fflush" | "fclose" | "feof" | "ferror" | "fileno"
        | "close" | "exit" | "abort" | "assert_fail" | "stack_chk_fail" | "Unwind_Resume" | "rand"
        | "srand" | "random" | "srandom" | "drand48" | "lrand48" | "clock" | "time" | "toupper"
        | "tolower" | "abs" | "labs" | "pthread_join" | "pthread_self" | "sched_yield" | "sleep"
        | "usleep" | "getpid" | "cxa_pure_virtual" | "ctype_get_mb_cur_max" | "cxa_atexit")
}

fn is_math(name: &str) -> bool {
    const NAMES: &str = "sqrt cbrt pow exp exp2 log log2 log10 sin cos tan asin acos atan atan2 \
                         sinh cosh tanh floor ceil round trunc fmod fmin fmax hypot ldexp";
    NAMES.split(' ').any(|known| known == name)
}

/// libstdc++, by mangled name.
fn standard_library(symbol: &str) -> Option<Model> {
    let starts = |prefix| symbol.starts_with(prefix);
    let links = |arguments, offsets| Model::Links { arguments, offsets };
    let new = |name| Model::Allocate(allocator(name, Factor::Argument(0), None));
    Some(match () {
        _ if starts("_Znwm") => new("new"),
        _ if starts("_Znam") => new("new[]"),
        _ if starts("_ZdlPv") || starts("_ZdaPv") => Model::Uses("p", Returns::Nothing),
        _ if starts("_ZSt18_Rb_tree_") => links(&[0], TREE_LINKS),
        _ if starts("_ZSt28_Rb_tree_rebalance_for_erase") => links(&[0, 1], TREE_LINKS),
        _ if starts("_ZSt29_Rb_tree_insert_and_rebalance") => links(&[1, 2, 3], TREE_LINKS),
        _ if starts("_ZNSt8__detail15_List_node_base7_M_hook") => links(&[0, 1], LIST_LINKS),
        _ if starts("_ZNSt8__detail15_List_node_base4swap") => links(&[0, 1], LIST_LINKS),
        _ if starts("_ZNSt8__detail15_List_node_base11_M_transfer") => {
            links(&[0, 1, 2], LIST_LINKS)
        }
        _ if starts("_ZNSt8__detail15_List_node_base") => links(&[0], LIST_LINKS),
        _ if starts("_ZNSt7__cxx1112basic_string") && symbol.contains("9_M_create") => {
            Model::Uses("", Returns::Foreign)
        }
        _ if starts("_ZNSt7__cxx1112basic_string") || starts("_ZNKSt7__cxx1112basic_string") => {
            Model::Uses("s", Returns::Nothing)
        }
        _ if starts("_ZSt11_Hash_bytes") => Model::Uses("r", Returns::Nothing),
        _ if starts("_ZSt16__ostream_insert") || starts("_ZStlsI") => {
            Model::Uses("-r", Returns::First)
        }
        _ if starts("_ZNSo") => Model::Uses("", Returns::First),
        _ if starts("_ZNKSt8__detail20_Prime_rehash_policy") || symbol.contains("__throw_") => {
            Model::Uses("", Returns::Nothing)
        }
        _ => return None,
    })
}
