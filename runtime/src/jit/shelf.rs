//! What is kept of regions once their code is in memory. A large program has thousands, so they
//! share a few flat lists, which go back to the kernel together.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use emitter::{PoolId, Recovery, Region, Tier, Trap};
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::points::{Point, Points};
use crate::os::sys;

/// Regions are found by the blocks of this many bytes that their original instructions are in.
const BLOCK_BITS: u32 = 9;
/// Instructions that start no further apart than this are taken for one run.
const LONGEST_INSTRUCTION: u64 = 15;

pub type RegionId = u32;

pub struct Loaded {
    pub origin: u64,
    /// The original address that its others count from.
    anchor: u64,
    points: Range<u32>,
    runs: Range<u32>,
    entries: Range<u32>,
    /// The pools that it touches. It has code for the present generations of the first `assumed`.
    pools: Range<u32>,
    assumed: u16,
    pub code_bytes: u32,
    /// The samples that have been taken in it.
    pub heat: u16,
    /// Those that its generic accesses have taken since one showed a pool that it has no code for.
    pub misses: u16,
    pub tier: Tier,
    pub retired: bool,
    checks_calls: bool,
}

impl Loaded {
    /// For a region that is not retired. Its code is searched, since a list of exits would take as much memory.
    /// The full tier's may have tables, or lie in two parts.
    pub fn may_jump_to(&self, address: u64) -> bool {
        if self.tier == Tier::Full {
            return true;
        }
        // SAFETY: only a retired region's code is ever closed.
        let code = unsafe { sys::memory(self.origin..self.origin + u64::from(self.code_bytes)) };
        (self.origin + 4..)
            .zip(code.array_windows())
            .any(|(end, &bytes)| {
                end.wrapping_add_signed(i32::from_le_bytes(bytes).into()) == address
            })
    }
}

/// How a region is left at a snapshot. Few of these differ.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Way {
    pub recovery: Recovery,
    pub trap: Option<Trap>,
    pub boundary: bool,
    /// A call of the region's own may return here.
    pub follows_call: bool,
}

/// A point in emitted code where it can be left.
pub struct Exit<'a> {
    pub loaded: &'a Loaded,
    pub original: u64,
    pub way: &'a Way,
    /// The original addresses of its region's entries.
    pub entries: &'a [u64],
}

impl Exit<'_> {
    /// Whether the stack must lose emitted code's return addresses when the region is left here.
    /// Under a retired region, a loop further up the stack would keep coming back to it.
    pub fn ends_calls(&self) -> bool {
        self.loaded.retired || self.loaded.checks_calls
    }
}

/// A region that is about to be kept.
pub struct Fresh {
    pub origin: u64,
    pub region: Region,
    /// The original address of each entry.
    pub entries: Vec<u64>,
    pub tier: Tier,
}

#[derive(Default)]
pub struct Shelf {
    pub regions: Vec<Loaded>,
    by_origin: BTreeMap<u64, RegionId>,
    /// The regions that are not retired, by block.
    by_block: BTreeSet<(u64, RegionId)>,
    points: Points,
    runs: Vec<Range<i32>>,
    entries: Vec<u64>,
    pools: Vec<PoolId>,
    ways: IndexSet<Way, FxBuildHasher>,
}

fn append<T>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) -> Range<u32> {
    let start = list.len() as u32;
    list.extend(items);
    start..list.len() as u32
}

fn part<'a, T>(list: &'a [T], range: &Range<u32>) -> &'a [T] {
    &list[range.start as usize..range.end as usize]
}

impl Shelf {
    /// `touched` are the pools that the region's instructions are known to touch.
    pub fn add(&mut self, fresh: &Fresh, touched: impl Iterator<Item = PoolId>) -> RegionId {
        let (region, anchor) = (&fresh.region, fresh.entries[0]);
        // A region is within one module, and so is within the reach of a jump.
        let distance = |address: u64| address.wrapping_sub(anchor) as i32;
        let (mut traps, mut last) = (region.traps.iter().peekable(), None);
        let points: Vec<Point> = (region.snapshots.iter())
            .map(|snapshot| {
                // `call rel32`, or one through the GOT. Other bytes may look the same, which is harmless.
                let before = region
                    .code
                    .get(..snapshot.offset as usize)
                    .filter(|_| region.makes_calls);
                let way = Way {
                    recovery: region.recoveries[usize::from(snapshot.recovery)],
                    trap: traps.next_if(|it| it.0 == snapshot.offset).map(|it| it.1),
                    boundary: snapshot.boundary,
                    follows_call: matches!(
                        before,
                        Some([.., 0xe8, _, _, _, _] | [.., 0xff, 0x15, _, _, _, _])
                    ),
                };
                Point {
                    offset: snapshot.offset,
                    original: distance(region.addresses[usize::from(snapshot.address)]),
                    way: last
                        .insert(
                            last.filter(|it: &(Way, u32)| it.0 == way)
                                .unwrap_or_else(|| (way, self.number_of(way))),
                        )
                        .1,
                }
            })
            .collect();
        let mut addresses = region.addresses.clone();
        addresses.sort_unstable();
        let runs = addresses.chunk_by(|a, b| b - a <= LONGEST_INSTRUCTION);
        let mut pools: Vec<PoolId> = region.generations.iter().map(|it| it.0).collect();
        let assumed = pools.len() as u16;
        for pool in touched {
            pools.extend((!pools.contains(&pool)).then_some(pool));
        }
        let loaded = Loaded {
            origin: fresh.origin,
            anchor,
            points: self.points.append(&points),
            runs: append(
                &mut self.runs,
                runs.map(|it| distance(it[0])..distance(it[it.len() - 1]) + 1),
            ),
            entries: append(&mut self.entries, fresh.entries.iter().copied()),
            pools: append(&mut self.pools, pools),
            assumed,
            code_bytes: region.code.len() as u32,
            heat: 0,
            misses: 0,
            tier: fresh.tier,
            retired: true,
            checks_calls: region.checks_calls,
        };
        self.push(loaded)
    }

    fn push(&mut self, loaded: Loaded) -> RegionId {
        let id = self.regions.len() as RegionId;
        self.by_origin.insert(loaded.origin, id);
        self.regions.push(loaded);
        id
    }

    fn number_of(&mut self, way: Way) -> u32 {
        self.ways.insert_full(way).0 as u32
    }

    /// Keeps of `other` only the ways out for return addresses that may still be on some stack.
    pub fn keep_returns(&mut self, other: &Self) {
        for loaded in &other.regions {
            let way = |point: &Point| other.ways[point.way as usize];
            let returns = (other.points.of(&loaded.points)).filter(|it| way(it).follows_call);
            let points: Vec<Point> = returns
                .map(|it| Point {
                    way: self.number_of(way(&it)),
                    ..it
                })
                .collect();
            if !points.is_empty() {
                let points = self.points.append(&points);
                self.push(Loaded {
                    points,
                    runs: 0..0,
                    entries: 0..0,
                    pools: 0..0,
                    assumed: 0,
                    ..*loaded
                });
            }
        }
    }

    pub fn forget_points(&mut self, originals: &Range<u64>) {
        let regions = self
            .regions
            .iter_mut()
            .filter(|it| originals.contains(&it.anchor));
        regions.for_each(|loaded| loaded.points = 0..0);
    }

    pub fn set_retired(&mut self, id: RegionId, retired: bool) {
        let loaded = &self.regions[id as usize];
        let blocks = |run: Range<u64>| run.start >> BLOCK_BITS..=(run.end - 1) >> BLOCK_BITS;
        for block in self.runs_of(loaded).flat_map(blocks).collect::<Vec<_>>() {
            match retired {
                true => self.by_block.remove(&(block, id)),
                false => self.by_block.insert((block, id)),
            };
        }
        self.regions[id as usize].retired = retired;
    }

    fn runs_of(&self, loaded: &Loaded) -> impl Iterator<Item = Range<u64>> {
        let address = |distance: i32| loaded.anchor.wrapping_add_signed(distance.into());
        (part(&self.runs, &loaded.runs).iter()).map(move |run| address(run.start)..address(run.end))
    }

    pub fn entries_of(&self, loaded: &Loaded) -> &[u64] {
        part(&self.entries, &loaded.entries)
    }

    pub fn pools_of(&self, loaded: &Loaded) -> &[PoolId] {
        part(&self.pools, &loaded.pools)
    }

    pub fn assumes(&self, loaded: &Loaded, pool: PoolId) -> bool {
        self.pools_of(loaded)[..loaded.assumed.into()].contains(&pool)
    }

    /// The regions that are not retired, and were emitted from instructions in `range`. One may come twice.
    pub fn around(&self, range: &Range<u64>) -> impl Iterator<Item = RegionId> {
        let blocks = (range.start >> BLOCK_BITS, 0)..((range.end >> BLOCK_BITS) + 1, 0);
        self.by_block.range(blocks).map(|it| it.1).filter(|&id| {
            (self.runs_of(&self.regions[id as usize]))
                .any(|run| crate::os::ranges::overlap(&run, range))
        })
    }

    /// The last region that starts at or before `address`.
    pub fn before(&self, address: u64) -> Option<RegionId> {
        self.by_origin.range(..=address).next_back().map(|it| *it.1)
    }

    /// The region's last snapshot at or before `address`, and whether it is right there.
    pub fn exit_before(&self, id: RegionId, address: u64) -> Option<(Exit<'_>, bool)> {
        let loaded = &self.regions[id as usize];
        let offset = address - loaded.origin;
        let point = self.points.before(&loaded.points, offset)?;
        let exit = Exit {
            loaded,
            original: loaded.anchor.wrapping_add_signed(point.original.into()),
            way: &self.ways[point.way as usize],
            entries: self.entries_of(loaded),
        };
        Some((exit, u64::from(point.offset) == offset))
    }

    /// About what it takes in memory.
    pub fn bytes(&self) -> u64 {
        let lists = size_of_val(&self.regions[..])
            + self.points.bytes()
            + (size_of::<Way>() + 24) * self.ways.len();
        (lists
            + 8 * self.runs.len()
            + 8 * self.entries.len()
            + 32 * (self.by_origin.len() + self.by_block.len())) as u64
    }
}
