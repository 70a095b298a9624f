//! Emits regions for a plan's accesses in the program's own code.
//!
//! Any access may be the first to fault, so each is an entry of some region. A region is emitted
//! for every circumstance that changes its code: with and without threads, and with and without
//! the instructions that a patch may have to overwrite.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use analysis::layout::{Layout, Packing, stride_of};
use analysis::plan::Plan;
use emitter::{Compressed, Fact, Options, Pass, PoolId, Program, Region};
use lifter::Pointer;
use runtime::config::Config;
use runtime::standalone::{Relocation, Stored, digest, generation_number, offsets_of};

use super::input::Input;
use super::placing::{self, Code};

/// Neighbouring accesses share a region, and with it most of their code. They share its budget of
/// instructions too, so only this many do, each within this distance of the last.
const MAX_ENTRIES: usize = 32;
const MAX_GAP: u64 = 128;
/// Accesses beyond this much code are left to the JIT.
const MAX_CODE_BYTES: usize = 4 << 20;
/// The bytes of a patch's jump.
const JUMP_BYTES: u64 = 5;
/// Parts of the names of imports that start threads.
const THREAD_STARTERS: [&str; 5] = [
    "pthread_create",
    "thrd_create",
    "_M_start_thread",
    "GOMP_parallel",
    "__kmpc_fork_call",
];

/// Where the program is, and where its scratch area is.
#[derive(Clone, Copy)]
struct Loading {
    bias: u64,
    scratch: i32,
}

/// Each region is emitted for both. What differs between the two is what needs relocating, so no
/// part of one difference may look like another.
const LOADINGS: [Loading; 2] = [
    Loading {
        bias: 0x5500_1000_0000,
        scratch: -0x40_0000,
    },
    Loading {
        bias: 0x5622_2100_0000,
        scratch: -0x0d_0000,
    },
];

/// The program as the emitter would see it at run time, if all went to plan.
#[derive(Clone, Copy)]
struct Offline<'a> {
    input: &'a Input<'a>,
    plan: &'a Plan,
    facts: &'a BTreeMap<u64, Fact>,
    layouts: &'a [Option<Layout>],
    threaded: bool,
    patched: &'a BTreeSet<u64>,
    bias: u64,
    asked: &'a RefCell<Asked>,
}

/// What a region depends on, which the runtime checks before adopting it.
#[derive(Default)]
struct Asked {
    read: BTreeSet<u64>,
    unpatched: BTreeSet<u64>,
}

impl Program for Offline<'_> {
    fn code(&self, address: u64, bytes: &mut [u8; 15]) -> usize {
        let (image, address) = (&self.input.image, address.wrapping_sub(self.bias));
        if !self.input.is_executable(address) {
            return 0;
        }
        self.asked.borrow_mut().read.insert(address);
        let code = image.bytes_at(address);
        let len = code.len().min(bytes.len());
        bytes[..len].copy_from_slice(&code[..len]);
        len
    }

    fn is_patched(&self, address: u64) -> bool {
        let address = address.wrapping_sub(self.bias);
        let patched = self.patched.contains(&address);
        if !patched {
            self.asked.borrow_mut().unpatched.insert(address);
        }
        patched
    }

    fn fact(&self, address: u64) -> Option<&Fact> {
        self.facts.get(&address.wrapping_sub(self.bias))
    }

    fn compressed(&self, pool: PoolId) -> Option<Compressed<'_>> {
        Some(Compressed {
            generation: generation_number(pool, self.threaded),
            layout: self.layouts[usize::from(pool)].as_ref()?,
        })
    }

    fn import(&self, _: u64, slot: u64) -> Option<&[u8]> {
        match (self.input.image).fixed_pointer_at(slot.wrapping_sub(self.bias))? {
            Pointer::Import(name) => Some(name.as_bytes()),
            Pointer::Local(_) => None,
        }
    }

    fn stride(&self, pool: PoolId) -> usize {
        stride_of(self.plan.pools[usize::from(pool)].object_bytes)
    }
}

pub fn emit(input: &Input, plan: &Plan, config: &Config) -> Code {
    let blank = Offline {
        input,
        plan,
        facts: &BTreeMap::new(),
        layouts: &[],
        threaded: false,
        patched: &BTreeSet::new(),
        bias: 0,
        asked: &RefCell::default(),
    };
    let facts = blank.planned_facts();
    let accesses: Vec<u64> = facts.keys().copied().collect();
    let only_accesses: BTreeSet<u64> = accesses.iter().copied().collect();
    let with_victims = accesses
        .iter()
        .flat_map(|&at| blank.overwritten(at))
        .collect();
    let starts_threads = |name: &str| THREAD_STARTERS.iter().any(|part| name.contains(part));
    let packings = [Packing::Tight, Packing::Aligned];
    let packings = &packings[..1 + usize::from(input.image.imports().any(starts_threads))];
    let layouts = |&packing: &Packing| {
        let pools = plan.pools.iter();
        let layouts = pools.map(|it| it.layout(packing).ok().filter(|_| it.is_compressed()));
        (packing == Packing::Aligned, layouts.collect::<Vec<_>>())
    };
    let layouts: Vec<_> = packings.iter().map(layouts).collect();

    let (mut regions, mut bytes) = (Vec::<Stored>::new(), 0);
    let neighbours = accesses.chunk_by(|last, next| next - last <= MAX_GAP);
    for (count, entries) in (0..).zip(neighbours.flat_map(|run| run.chunks(MAX_ENTRIES))) {
        let disabled = match config.fuel {
            Some(fuel) if count >= fuel => Pass::ALL.map(|pass| pass.1).to_vec(),
            _ => config.disabled_passes.clone(),
        };
        for (threaded, layouts) in &layouts {
            let [faster, surer] = [&only_accesses, &with_victims].map(|patched| {
                let program = Offline {
                    facts: &facts,
                    layouts,
                    threaded: *threaded,
                    patched,
                    ..blank
                };
                program.region(entries, &disabled)
            });
            let code = |it: &Stored| it.region.code.clone();
            let faster = faster.filter(|it| Some(code(it)) != surer.as_ref().map(code));
            for stored in faster.into_iter().chain(surer) {
                bytes += stored.region.code.len();
                regions.push(stored);
            }
        }
        if bytes > MAX_CODE_BYTES {
            break;
        }
    }
    placing::place(input.end(), regions, &facts)
}

impl Offline<'_> {
    fn planned_facts(&self) -> BTreeMap<u64, Fact> {
        let mut facts = BTreeMap::<u64, Fact>::new();
        let is_own = |access: &&analysis::plan::Access| {
            access.at.module == self.input.name && self.input.image.is_code(access.at.address)
        };
        for access in self.plan.accesses.iter().filter(is_own) {
            let (address, pool) = (access.at.address, access.pool as PoolId);
            let instruction = emitter::decode(self, address).0;
            // Good code for a string instruction depends on its count, which only a fault shows.
            if instruction.is_string_instruction() {
                continue;
            }
            for offset in offsets_of(&instruction, access.offset, self.stride(pool)) {
                (facts.entry(address).or_default()).add(pool, offset as u16, 0);
            }
        }
        facts
    }

    /// The instructions that a jump at `address` reaches into, with that one.
    fn overwritten(&self, address: u64) -> Vec<u64> {
        let next = |&at: &u64| {
            Some(emitter::decode(self, at).0.next_ip())
                .filter(|next| (at + 1..address + JUMP_BYTES).contains(next))
        };
        std::iter::successors(Some(address), next).collect()
    }

    /// A region with link-time addresses, as if it were at the end of the program.
    fn region(self, entries: &[u64], disabled: &[Pass]) -> Option<Stored> {
        let asked = &RefCell::default();
        let moves = u64::from(self.input.is_position_independent());
        let loadings = LOADINGS.map(|it| Loading {
            bias: it.bias * moves,
            ..it
        });
        let [region, other] = loadings.map(|Loading { bias, scratch }| {
            let options = Options {
                scratch,
                threaded: self.threaded,
                disabled: disabled.to_vec(),
                ..Options::default()
            };
            let entries: Vec<u64> = entries.iter().map(|entry| entry + bias).collect();
            let program = Offline {
                bias,
                asked,
                ..self
            };
            emitter::emit(&program, &entries, self.input.end() + bias, &options).ok()
        });
        let mut region: Region = region?;
        let relocations = relocations(&region.code, &other?.code, loadings)?;
        for &(offset, relocation) in &relocations {
            let bytes = relocation.bytes(0, 0);
            region.code[offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        (region.addresses.iter_mut()).for_each(|it| *it = it.wrapping_sub(loadings[0].bias));
        let Asked { read, unpatched } = asked.take();
        let mut read: Vec<_> = read.into_iter().map(|at| at..at + 15).collect();
        read.dedup_by(|next, range| {
            let joins = next.start <= range.end;
            range.end = if joins { next.end } else { range.end };
            joins
        });
        Some(Stored {
            region,
            entries: entries.to_vec(),
            threaded: self.threaded,
            unpatched: unpatched.into_iter().collect(),
            digest: digest(&self, &read, 0),
            read,
            relocations,
        })
    }
}

/// Explains every difference between one region's code for two loadings, or gives `None`.
fn relocations(
    code: &[u8],
    other: &[u8],
    loadings: [Loading; 2],
) -> Option<Vec<(usize, Relocation)>> {
    let (mut found, mut offset, mut awaiting_high) = (Vec::new(), 0, None);
    let Loading { bias, scratch } = loadings[0];
    (code.len() == other.len()).then_some(())?;
    while offset < code.len() {
        let rest = [&code[offset..], &other[offset..]];
        let half = rest[0].first_chunk().copied().map(u32::from_le_bytes);
        let whole = rest[0].first_chunk().copied().map(u64::from_le_bytes);
        let candidates = [
            whole.map(|value| Relocation::Address(value.wrapping_sub(bias))),
            half.map(|value| Relocation::Low(value.wrapping_sub(bias as u32).into())),
            awaiting_high.map(Relocation::High),
            half.map(|value| Relocation::Scratch((value as i32).wrapping_sub(scratch))),
        ];
        let explains = |relocation: &Relocation| {
            let [first, second] = loadings.map(|it| relocation.bytes(it.bias, it.scratch));
            first != second && rest[0].starts_with(&first) && rest[1].starts_with(&second)
        };
        let differs_soon = rest[0].iter().zip(rest[1]).take(4).any(|(a, b)| a != b);
        match candidates
            .into_iter()
            .flatten()
            .filter(|_| differs_soon)
            .find(explains)
        {
            Some(relocation) => {
                match relocation {
                    Relocation::Low(address) => awaiting_high = Some(address),
                    Relocation::High(_) => awaiting_high = None,
                    _ => {}
                }
                found.push((offset, relocation));
                offset += relocation.bytes(0, 0).len();
            }
            None if rest[0][0] == rest[1][0] => offset += 1,
            None => return None,
        }
    }
    Some(found)
}
