//! Random C programs over random linked structs.
//!
//! Each struct type `tN` has a table `allN` of its live objects. A program fills the tables, runs
//! random passes over them, and prints a hash of every field after each. It has no undefined
//! behaviour and prints no address: objects start zeroed, links to freed objects are cleared first,
//! and a pointer is hashed as its target's `id`.

use super::pick;
use crate::harness::check::{Fate, check_tiered};
use crate::harness::compile::{Build, Family};
use crate::harness::launch::Job;
use crate::harness::{forced_tier, words};
use anyhow::Result;
use emitter::Tier;
use fastrand::Rng;
use std::path::Path;

pub fn run(directory: &Path, rng: &mut Rng) -> Result<()> {
    // A stream of its own, so that the tier changes nothing else that a seed stands for.
    let tiers = &mut Rng::with_seed(!rng.get_seed());
    let source = directory.join("program.c");
    std::fs::write(&source, Generator::new(rng).program())?;

    let family = pick(rng, &[Family::Gcc, Family::Gcc, Family::Clang]);
    let build = Build::new(family, rng.u8(0..4), rng.bool());
    let mut flags = words("-w -fwrapv -fno-strict-aliasing");
    let extras = [
        "-Os",
        "-march=native",
        "-fno-builtin",
        "-fno-omit-frame-pointer",
        "-fcf-protection",
        "-fno-plt",
        "-fstack-protector-all",
        "-fno-inline",
    ];
    flags.extend(
        extras
            .iter()
            .filter(|_| rng.u8(..6) == 0)
            .map(|flag| flag.to_string()),
    );
    let job = Job::new(directory.join("program"), "");
    build.compile(&source, &flags, &job.program)?;

    let (threshold, bits) = (pick(rng, &["0", "4K", "32K"]), pick(rng, &[16, 24, 24, 32]));
    let mut options = format!("--threshold {threshold} --index-bits {bits}");
    if rng.u8(..4) == 0 {
        options += &format!(" --stress {}", rng.u32(1..));
    }
    if tiers.bool() && forced_tier().is_none() {
        options += &format!(" --tier {}", pick(tiers, &Tier::ALL).0);
    }
    check_tiered(directory, &job, &words(&options), &Fate::AnyPool.into()).map(drop)
}

/// No headers, since reading them would take most of the compile time.
const PRELUDE: &str = "\
typedef unsigned long word;
int printf(const char *, ...), memcmp(const void *, const void *, word);
void *malloc(word), *calloc(word, word), *realloc(void *, word), free(void *);
void *memcpy(void *, const void *, word), *memmove(void *, const void *, word), *memset(void *, int, word);
void *signal(int, void (*)(int));
unsigned ualarm(unsigned, unsigned);
int getppid(void);
static void tick(int number) {}
#define N 2048
#define IMMORTAL 64
static word state, hash, ids;
static char global[64], *local;
static __attribute__((noinline)) word below(word limit) { return ((state = state * 6364136223846793005 + 1) >> 24) % limit; }
static __attribute__((noinline)) word rarely(word usual) { return below(700) ? usual : (long)state >> below(64); }
/* A place in a table of `size`. With LOCAL, it is nearly always a little before `near`, so that links are hops. */
static word place(word near, word size) { return LOCAL && below(300) ? (near + size - 1 - below(size < 60 ? size : 60)) % size : below(size); }
static void mix(word value) { hash = (hash ^ hash >> 29) * 0x9e3779b97f4a7c15 + value; }
static __attribute__((noinline)) void *xmalloc(word size) { void *block = malloc(size); if (!block) __builtin_trap(); return block; }
";

const INTEGERS: [&str; 10] = [
    "signed char",
    "unsigned char",
    "short",
    "unsigned short",
    "int",
    "unsigned",
    "long",
    "long",
    "word",
    "word",
];

#[derive(Clone, Copy)]
enum Field {
    Integer(&'static str),
    Bits(u8),
    Real(&'static str),
    Array(&'static str, usize),
    Union,
    /// Links to objects of a type, and how many.
    Links(usize, usize),
    /// Null, or an address on the stack, in a global, or inside an object that is never freed.
    Anywhere,
}

/// Where a type's objects come from.
#[derive(Clone, Copy, PartialEq)]
enum Home {
    Malloc,
    /// One block, in the order of their table.
    Array,
    /// Blocks of so many cells after a header of so many bytes, with a free list.
    Slabs(usize, usize),
}

struct Generator<'a> {
    rng: &'a mut Rng,
    homes: Vec<Home>,
    /// The fields of each type, called `f0`, `f1` and so on.
    types: Vec<Vec<Field>>,
}

impl Generator<'_> {
    fn new(rng: &mut Rng) -> Generator<'_> {
        let count = pick(rng, &[1, 1, 2, 2, 3]);
        let field = |rng: &mut Rng| match rng.u8(..14) {
            0..5 => Field::Integer(pick(rng, &INTEGERS)),
            5 => Field::Bits(rng.u8(1..20)),
            6 => Field::Real(pick(rng, &["float", "double"])),
            7 | 8 => Field::Array(pick(rng, &INTEGERS), rng.usize(2..9)),
            9 => Field::Union,
            10 => Field::Anywhere,
            _ => Field::Links(rng.usize(..count), pick(rng, &[1, 1, 1, 2, 4])),
        };
        let mut types = Vec::new();
        for own in 0..count {
            let mut fields: Vec<_> = (0..rng.usize(1..7)).map(|_| field(rng)).collect();
            fields.push(Field::Links(own, 1));
            rng.shuffle(&mut fields);
            types.push(fields);
        }
        let home = |_| match rng.u8(..6) {
            0 => Home::Array,
            1 => Home::Slabs(rng.usize(40..200), pick(rng, &[0, 0, 8, 16, 24])),
            _ => Home::Malloc,
        };
        let homes = (0..count).map(home).collect();
        Generator { rng, homes, types }
    }

    fn program(&mut self) -> String {
        let mut text = format!("#define LOCAL {}\n{PRELUDE}", self.rng.u8(..2));
        let types = 0..self.types.len();
        for part in [Self::declaration, Self::constructor, Self::digest] {
            text.extend(types.clone().map(|t| part(self, t)));
        }
        let passes = self.rng.usize(2..5);
        text.extend((0..passes).map(|number| self.pass(number)));

        text += &format!(
            "int main(void) {{\n  char stack[64];\n  local = stack;\n  state = {};\n",
            self.rng.u32(..)
        );
        if self.rng.u8(..3) == 0 {
            // SIGALRM, every 500 µs, takes the program out of emitted code wherever it is.
            text += "  signal(14, tick);\n  ualarm(500, 500);\n";
        }
        text += "  for (int i = 0; i < N; i++) {";
        text.extend(types.clone().map(|t| format!(" all{t}[i] = new{t}(i);")));
        // A site's first blocks stay with malloc, and these have later ones pooled.
        let in_slabs = types
            .clone()
            .filter(|&t| matches!(self.homes[t], Home::Slabs(..)));
        text.extend(in_slabs.map(|t| format!(" for (int k = 0; k < 3; k++) new{t}(i);")));
        text += " }\n  for (int round = 0; round < 2; round++) {\n";
        for number in 0..passes {
            text += &format!("    pass{number}();");
            text.extend(types.clone().map(|t| format!(" digest{t}();")));
            text += " printf(\"%lx\\n\", hash);\n";
            if self.homes.contains(&Home::Array) {
                // Moments for --stress, which an array's one allocation does not give.
                text += "    for (int k = 0; k < 100; k++) getppid();\n";
            }
        }
        text + "  }\n  return 0;\n}\n"
    }

    fn declaration(&mut self, t: usize) -> String {
        let mut members: Vec<_> = self.types[t].iter().enumerate().map(|(f, field)| match field {
            Field::Integer(name) | Field::Real(name) => format!("{name} f{f};"),
            Field::Bits(width) => format!("int f{f} : {width};"),
            Field::Array(name, length) => format!("{name} f{f}[{length}];"),
            Field::Union => format!("union {{ long whole; int halves[2]; unsigned char bytes[8]; double real; }} f{f};"),
            Field::Links(target, length) => format!("struct t{target} *f{f}[{length}];"),
            Field::Anywhere => format!("char *f{f};"),
        }).collect();
        // `unused` makes every type worth compressing.
        let unused = format!("word unused[{}];", 2 + members.len());
        for member in ["long id;".to_owned(), unused] {
            members.insert(self.rng.usize(..=members.len()), member);
        }
        // Only strides of whole words are compressed, and every program has to have a pool that is.
        let may_pack = self.homes.contains(&Home::Malloc);
        let packed = if self.rng.u8(..8) == 0 && may_pack {
            " __attribute__((packed))"
        } else {
            ""
        };
        format!(
            "static struct{packed} t{t} {{\n  {}\n}} *all{t}[N];\n",
            members.join("\n  ")
        )
    }

    /// `newN(limit)` makes an object that links only to the first `limit` of each table.
    fn constructor(&mut self, t: usize) -> String {
        let allocate = pick(
            self.rng,
            &[
                "calloc(1, sizeof *p);",
                "malloc(sizeof *p); memset(p, 0, sizeof *p);",
                "xmalloc(sizeof *p); memset(p, 0, sizeof *p);",
                "realloc(0, sizeof *p); *p = (__typeof__(*p)){0};",
            ],
        );
        let (before, allocate) = match self.homes[t] {
            Home::Malloc => (String::new(), allocate.to_owned()),
            Home::Array => (
                format!("static struct t{t} *array{t};\n"),
                format!(
                    "(array{t} = array{t} ? array{t} : {}) + limit; memset(p, 0, sizeof *p);",
                    pick(
                        self.rng,
                        &["calloc(N, sizeof *p)", "xmalloc(N * sizeof *p)"]
                    )
                ),
            ),
            Home::Slabs(cells, header) => (
                format!("static struct t{t} *spare{t};\n"),
                format!(
                    "spare{t};\n  if (!p) {{\n    p = (void *)((char *)xmalloc({header} + {cells} * sizeof *p) + {header});\n\
                     \x20   for (int k = 0; k < {cells}; k++) {{\n\
                     \x20     p[k].unused[0] = k + 1 < {cells} ? (word)&p[k + 1] : 0;\n\
                     \x20     __asm__ volatile(\"\"); /* A scatter would expand the pool. */\n    }}\n  }}\n\
                     \x20 spare{t} = (void *)p->unused[0];\n  memset(p, 0, sizeof *p);"
                ),
            ),
        };
        let mut text = format!(
            "{before}static __attribute__((noinline)) struct t{t} *new{t}(int limit) {{\n  struct t{t} *p = {allocate}\n  p->id = ++ids;\n"
        );
        for (f, field) in self.types[t].clone().into_iter().enumerate() {
            let value = pick(
                self.rng,
                &[
                    "0",
                    "42",
                    "below(100)",
                    "-below(100)",
                    "below(60000)",
                    "below(1 << 24)",
                    "ids",
                    "state",
                ],
            );
            text += &match field {
                Field::Links(target, _) => {
                    format!("  if (limit) p->f{f}[0] = all{target}[place(limit, limit)];\n")
                }
                Field::Anywhere => format!("  p->f{f} = {};\n", pick(self.rng, &["0", "global"])),
                _ => format!("  {} = {value};\n", self.place("p", f, field)),
            };
        }
        text + "  return p;\n}\n"
    }

    fn digest(&mut self, t: usize) -> String {
        let mut text = format!(
            "static __attribute__((noinline)) void digest{t}(void) {{\n  for (int i = 0; i < N; i++) {{\n    struct t{t} *p = all{t}[i];\n    mix(p->id + p->unused[1]);\n"
        );
        for (f, field) in self.types[t].iter().enumerate() {
            let each = |length: &usize, value: &str| {
                format!("for (int k = 0; k < {length}; k++) mix({value});")
            };
            let statement = match field {
                Field::Integer(_) | Field::Bits(_) => format!("mix(p->f{f});"),
                Field::Real(_) => format!(
                    "{{ union {{ double real; word bits; }} u = {{p->f{f}}}; mix(u.bits); }}"
                ),
                Field::Array(_, length) => each(length, &format!("p->f{f}[k]")),
                Field::Union => format!("mix(p->f{f}.whole);"),
                Field::Links(_, length) => {
                    each(length, &format!("p->f{f}[k] ? p->f{f}[k]->id : 0"))
                }
                Field::Anywhere => format!(
                    "{{ word at = (word)p->f{f}; mix(!at ? 0 : at - (word)global < 64 ? at - (word)global : \
                     at - (word)local < 64 ? ~(at - (word)local) : *p->f{f}); }}"
                ),
            };
            text += &format!("    {statement}\n");
        }
        text + "  }\n}\n"
    }

    /// Visits objects `p` of one type, each with a partner `q`, and runs random statements on them.
    fn pass(&mut self, number: usize) -> String {
        let t = self.rng.usize(..self.types.len());
        let body: String = (0..self.rng.usize(1..6))
            .map(|_| format!("    {}\n", self.statement(t)))
            .collect();
        let (first, second) = (self.link_to_own_type(t), self.link_to_own_type(t));
        let head = format!("static __attribute__((noinline)) void pass{number}(void) {{\n");
        let each = format!(
            "  for (int i = 0; i < N; i++) {{\n    struct t{t} *p = all{t}[i], *q = all{t}[place(i, N)];\n"
        );
        if self.homes[t] == Home::Array && self.rng.bool() {
            let stretch = pick(
                self.rng,
                &[
                    "memmove(to, from, count * sizeof *to);",
                    "memset(to, 0, count * sizeof *to);",
                    "",
                ],
            );
            return format!(
                "{head}  word count = below(N / 4);\n\
                 \x20 struct t{t} *to = array{t} + IMMORTAL + below(N / 2), *from = array{t} + below(N / 2);\n  {stretch}\n\
                 \x20 for (struct t{t} *p = array{t}, *q = p + N - 1; p < array{t} + N; p++, q--) {{\n{body}  }}\n}}\n"
            );
        }
        match self.rng.u8(..9) {
            7 | 8 => format!(
                "{}{head}{each}    mix(CALL{number}(p, q, 4));\n  }}\n}}\n",
                self.methods(number, t, &body)
            ),
            0 => format!("{head}{each}{body}  }}\n}}\n"),
            1 | 2 => format!(
                "{head}{each}    for (int step = 0; p && step < 6; step++, q = p, p = p->{first}) {{\n{body}    }}\n  }}\n}}\n"
            ),
            3 => format!(
                "static word walk{number}(struct t{t} *p, struct t{t} *q, int depth) {{\n  if (!p || !depth) return 1;\n{body}\
                 \x20 word below = walk{number}(p->{first}, p, depth - 1);\n  return below * 3 + walk{number}(p->{second}, q, depth - 1) + p->id;\n}}\n\
                 {head}{each}    mix(walk{number}(p, q, 3));\n  }}\n}}\n"
            ),
            // Through the address of each link. A packed struct's is not aligned.
            4 => format!(
                "{head}{each}    typedef struct t{t} *link __attribute__((aligned(1)));\n    link *at = &q->{second};\n\
                 \x20   for (int step = 0; step < 6 && *at; step++, q = p, at = &p->{first}) {{\n    p = *at;\n{body}    }}\n  }}\n}}\n"
            ),
            5 => format!(
                "static struct t{t} *seek{number}(struct t{t} *p, struct t{t} *q, int depth) {{\n  if (!p || !depth) return p;\n\
                 \x20 struct t{t} *found = seek{number}(p->{first}, p, depth - 1);\n  if (found) q = found;\n{body}\
                 \x20 return q->id % 3 ? q->{second} : seek{number}(q, p, depth - 1);\n}}\n\
                 {head}{each}    p = seek{number}(p, q, 3);\n    if (p) mix(p->id);\n  }}\n}}\n"
            ),
            _ => format!("{head}{}{each}{body}  }}\n}}\n", self.replacement(t)),
        }
    }

    /// Functions that call and tail-call each other through a table, by an object's `id`. The last
    /// is seldom picked, and may be one that emitted code cannot keep in a region.
    fn methods(&mut self, number: usize, t: usize, body: &str) -> String {
        let parameters = format!("(struct t{t} *p, struct t{t} *q, int depth)");
        let mut text = format!(
            "static word (*volatile methods{number}[4]){parameters};\n\
             #define CALL{number}(p, q, depth) (p ? methods{number}[p->id % 1500 ? (word)p->id % 3 : 3](p, q, depth) : 1)\n"
        );
        for method in 0..4 {
            let [first, second] = [(); 2].map(|()| {
                format!(
                    "CALL{number}(p->{}, p, depth - 1)",
                    self.link_to_own_type(t)
                )
            });
            let work = match self.rng.u8(..3) {
                0 if method == 3 => "printf(\"%ld\\n\", p->id);\n",
                0 => "",
                _ => body,
            };
            let result = match self.rng.u8(..4) {
                0 => "return p->id + q->id;".to_owned(),
                1 => format!("return {first};"),
                2 => format!("word below = {first}; return below * 3 + p->id - q->id;"),
                _ => format!("word below = {first}; return below * 5 + {second};"),
            };
            text += &format!(
                "static word method{number}_{method}{parameters} {{\n  if (!depth) return q->id;\n{work}  {result}\n}}\n"
            );
        }
        let names = [0, 1, 2, 3].map(|method| format!("method{number}_{method}"));
        text + &format!(
            "static word (*volatile methods{number}[4]){parameters} = {{{}}};\n",
            names.join(", ")
        )
    }

    /// Frees a share of one table's objects and makes new ones.
    fn replacement(&mut self, t: usize) -> String {
        let doomed = format!(
            "for (int i = IMMORTAL; i < N; i += {})",
            self.rng.usize(1..9)
        );
        let mut text = format!("  {doomed} all{t}[i]->id = -1;\n");
        for (holder, fields) in self.types.iter().enumerate() {
            for (f, field) in fields.iter().enumerate() {
                if let Field::Links(target, length) = *field
                    && target == t
                {
                    let link = format!("all{holder}[i]->f{f}[k]");
                    text += &format!(
                        "  for (int i = 0; i < N; i++) for (int k = 0; k < {length}; k++) if ({link} && {link}->id < 0) {link} = 0;\n"
                    );
                }
            }
        }
        let release = pick(
            self.rng,
            &[
                "free(p);",
                "free(p);",
                "p = realloc(p, 2 * sizeof *p); mix(p->id); free(p);",
            ],
        );
        let release = match self.homes[t] {
            Home::Malloc => release.to_owned(),
            Home::Array => String::new(),
            Home::Slabs(..) => format!("p->unused[0] = (word)spare{t}; spare{t} = p;"),
        };
        text + &format!(
            "  {doomed} {{ struct t{t} *p = all{t}[i]; {release} }}\n  {doomed} all{t}[i] = new{t}(i);\n"
        )
    }

    fn statement(&mut self, t: usize) -> String {
        let f = self.rng.usize(..self.types[t].len());
        let field = self.types[t][f];
        let (place, other) = (self.place("p", f, field), self.place("q", f, field));
        let value = self.value(t);
        let statement = match (field, self.rng.u8(..10)) {
            (_, 0) => format!(
                "{{ long id = p->id; {} p->id = id; }}",
                pick(
                    self.rng,
                    &[
                        "if (p != q) *p = *q;",
                        "memmove(p, q, sizeof *p);",
                        "if (!below(8)) memset(p, 0, sizeof *p);",
                        "__typeof__(*p) copy = *p; if (p != q) *p = *q; copy.id = q->id; *q = copy;",
                    ]
                )
            ),
            (_, 1) => {
                format!("{{ __auto_type old = {place} + 0; {place} = {other}; {other} = old; }}")
            }
            (Field::Array(..) | Field::Union, 2..6) => {
                let size = format!("below(sizeof p->f{f})");
                match self.rng.u8(..3) {
                    0 => format!("memset(&p->f{f}, {value}, {size});"),
                    1 => format!("memmove((char *)&p->f{f} + 1, &q->f{f}, {size});"),
                    _ => format!("mix(memcmp(&p->f{f}, &q->f{f}, sizeof p->f{f}) < 0);"),
                }
            }
            (Field::Union, 6) => format!("p->f{f}.real = (long)({value}) / 4.0;"),
            (Field::Links(..), 2) => format!("if (!below(4)) {place} = 0;"),
            (Field::Links(..), 3) => format!("mix({place} == {other});"),
            (Field::Links(target, _), 4..7) => {
                let (link, value) = (self.link_to_own_type(target), self.value(target));
                format!(
                    "{{ struct t{target} *r = {place}; if (r) {{ {place} = r->{link}; struct t{target} *p = r, *q = r; mix({value}); }} }}"
                )
            }
            (Field::Links(target, _), _) => format!(
                "{place} = all{target}[place((word)p->id / {}, N)];",
                self.types.len()
            ),
            (Field::Anywhere, _) => {
                let inside = format!(
                    "(char *)all{t}[below(IMMORTAL)] + __builtin_offsetof(struct t{t}, id) + below(8)"
                );
                format!(
                    "{place} = {};",
                    pick(
                        self.rng,
                        &[
                            "0",
                            "global + below(64)",
                            "local + below(64)",
                            &inside,
                            &inside
                        ]
                    )
                )
            }
            (Field::Real(_), _) => format!("{place} = {other} / 2 + (long)({value});"),
            _ => format!(
                "{place} {} {value};",
                pick(self.rng, &["=", "=", "+=", "-=", "^=", "|=", "&=", "*="])
            ),
        };
        match self.rng.u8(..5) {
            0 => format!("if (({}) & 1) {{ {statement} }}", self.value(t)),
            1 => format!("if (!below(500)) {{ {statement} }}"),
            _ => statement,
        }
    }

    /// An integer, from `p`, `q` or thin air.
    fn value(&mut self, t: usize) -> String {
        let f = self.rng.usize(..self.types[t].len());
        let object = pick(self.rng, &["p", "q"]);
        match (self.types[t][f], self.rng.u8(..6)) {
            (_, 0) => format!("rarely(below({}))", pick(self.rng, &[2, 100, 300, 70_000])),
            (_, 1) => pick(
                self.rng,
                &["1", "-1", "127", "128", "255", "65536", "2147483648"],
            )
            .into(),
            (_, 2) => format!(
                "({} {} {})",
                self.value(t),
                pick(self.rng, &["+", "-", "^", "&", "<"]),
                self.value(t)
            ),
            (Field::Links(..), _) => format!("({object}->f{f}[0] ? {object}->f{f}[0]->id : 0)"),
            (Field::Real(_) | Field::Anywhere, _) => format!("({object}->f{f} != 0)"),
            (field, _) => self.place(object, f, field),
        }
    }

    /// One scalar of a field. Evaluating it has no side effect.
    fn place(&mut self, object: &str, f: usize, field: Field) -> String {
        let part = match field {
            Field::Array(_, length) | Field::Links(_, length) if self.rng.bool() => {
                format!("[(word){object}->id % {length}]")
            }
            Field::Array(_, length) | Field::Links(_, length) => {
                format!("[{}]", self.rng.usize(..length))
            }
            Field::Union => pick(
                self.rng,
                &[
                    ".whole",
                    ".halves[0]",
                    ".halves[1]",
                    ".bytes[0]",
                    ".bytes[5]",
                ],
            )
            .into(),
            _ => String::new(),
        };
        format!("{object}->f{f}{part}")
    }

    fn link_to_own_type(&mut self, t: usize) -> String {
        let links: Vec<_> = (self.types[t].iter().enumerate())
            .filter_map(|(f, field)| match *field {
                Field::Links(target, length) if target == t => Some((f, length)),
                _ => None,
            })
            .collect();
        let (f, length) = pick(self.rng, &links);
        format!("f{f}[{}]", self.rng.usize(..length))
    }
}
