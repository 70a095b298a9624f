//! Plans: which pools to make, their layouts, and the code to emit.
//!
//! A plan comes from the DS Graph or from a real run, and is stored as JSON that people edit. It is
//! advice: the runtime checks every access and every value anyway, so a wrong plan costs time or
//! memory and never a result. [`Plan::parse`] accepts only plans whose layouts can be built and
//! whose pool numbers exist.

mod from_graph;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::layout::{BadField, Encoding, Field, Layout, MAX_OBJECT_BYTES, Packing, stride_of};
use crate::site::Site;

pub use from_graph::{indexed_bytes, layout_among, static_layout};

pub const VERSION: u32 = 1;
/// Far above the plan of the largest program. Check it before reading a file.
pub const MAX_PLAN_BYTES: usize = 256 << 20;
/// The most return addresses in a call path.
pub const MAX_PATH: usize = 4;
/// An index field names its target in 16 bits.
pub const MAX_POOLS: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub version: u32,
    pub modules: Vec<Module>,
    pub pools: Vec<Pool>,
    /// By position, the pools whose sites allocate blocks. Their objects are the cells of those.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub blocks: BTreeMap<usize, Blocks>,
    /// The instructions to emit code for without waiting for their faults.
    #[serde(default)]
    pub accesses: Vec<Access>,
}

/// The build of a file that the plan's addresses are in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Module {
    pub name: String,
    /// What `sha256sum` prints for the file.
    pub sha256: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    /// Call paths: a site, then as many of its callers' return addresses as it takes to tell this
    /// pool from the others that the site feeds with objects of this size.
    pub sites: Vec<Vec<Site>>,
    pub object_bytes: usize,
    /// Set by the user to keep the pool wide.
    #[serde(default)]
    pub exclude: bool,
    /// Why the pool has no layout.
    #[serde(default)]
    pub reason: Option<String>,
    /// The layout. Bytes left out are constant zero, and an index's target is a position in
    /// [`Plan::pools`].
    #[serde(default)]
    pub fields: Vec<Field>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Blocks {
    /// What comes before a block's first cell.
    #[serde(default)]
    pub header_bytes: usize,
    /// The size of the blocks that are meant, if not all are.
    #[serde(default)]
    pub bytes: Option<u64>,
}

/// An instruction that touches a pool. One that can touch several is listed once for each.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Access {
    pub at: Site,
    pub pool: usize,
    /// Where in the object the memory operand starts, unless that varies.
    pub offset: Option<u16>,
}

#[derive(Debug, thiserror::Error)]
pub enum BadPlan {
    #[error("it is larger than {} MiB", MAX_PLAN_BYTES >> 20)]
    TooLarge,
    #[error("it is not a plan: {0}")]
    Syntax(serde_json::Error),
    #[error("it has version {0}, and this ptrpress reads version {VERSION}")]
    Version(u64),
    #[error("it has more than {MAX_POOLS} pools")]
    TooManyPools,
    #[error("module {0:?} is listed twice, or its sha256 is not 64 hexadecimal digits")]
    Module(String),
    #[error("{0} is in a module that the plan does not list")]
    UnlistedModule(Site),
    #[error("pool {0}: object_bytes must be from 1 to {MAX_OBJECT_BYTES}")]
    ObjectBytes(usize),
    #[error(
        "blocks of pool {0}: it must be in the plan, and its object_bytes and their header_bytes multiples of 8"
    )]
    Blocks(usize),
    #[error("pool {0}: each call path must have from 1 to {MAX_PATH} addresses")]
    Path(usize),
    #[error("pools {0} and {1} have the same call path and object size")]
    SamePath(usize, usize),
    #[error("pool {0}: {1}")]
    Field(usize, BadField),
    #[error("pool {0}: the field at offset {1} is an index into a pool that is not in the plan")]
    Target(usize, u16),
    #[error("the access at {0} is to a pool that is not in the plan, or is outside its objects")]
    Access(Site),
    #[error(
        "it was made for another build of {name}: its sha256 was {planned}, and is now {found}"
    )]
    OtherBuild {
        name: String,
        planned: String,
        found: String,
    },
}

impl Module {
    pub fn of(name: &str, file: &[u8]) -> Module {
        Module {
            name: name.to_owned(),
            sha256: format!("{:x}", Sha256::digest(file)),
        }
    }

    /// Refuses a file that is not the build that was planned.
    pub fn check(&self, file: &[u8]) -> Result<(), BadPlan> {
        let found = Module::of(&self.name, file).sha256;
        if found.eq_ignore_ascii_case(&self.sha256) {
            return Ok(());
        }
        Err(BadPlan::OtherBuild {
            name: self.name.clone(),
            planned: self.sha256.clone(),
            found,
        })
    }
}

impl Pool {
    /// Whether the plan asks for the pool to be compressed.
    pub fn is_compressed(&self) -> bool {
        !self.exclude && self.reason.is_none()
    }

    /// The positions of the pools that its indices lead into.
    pub fn targets(&self) -> impl Iterator<Item = usize> {
        self.fields.iter().filter_map(|field| match field.encoding {
            Encoding::Index { target, .. } => Some(usize::from(target)),
            _ => None,
        })
    }

    /// For a pool of objects. [`Plan::layout`] is for any.
    pub fn layout(&self, packing: Packing) -> Result<Layout, BadField> {
        Layout::new(stride_of(self.object_bytes), &self.fields, packing)
    }
}

impl Plan {
    pub fn new(modules: Vec<Module>, pools: Vec<Pool>, accesses: Vec<Access>) -> Plan {
        Plan {
            version: VERSION,
            modules,
            pools,
            blocks: BTreeMap::new(),
            accesses,
        }
    }

    /// Of the pool at a position. Cells have no padding between them.
    pub fn stride(&self, position: usize) -> usize {
        match self.pools[position].object_bytes {
            bytes if self.blocks.contains_key(&position) => bytes,
            bytes => stride_of(bytes),
        }
    }

    pub fn layout(&self, position: usize, packing: Packing) -> Result<Layout, BadField> {
        Layout::new(self.stride(position), &self.pools[position].fields, packing)
    }

    /// Keeps the pools at these positions, in this order. An index into any other becomes a window.
    pub fn keep_only(&mut self, kept: &[usize]) {
        let mut positions = vec![None; self.pools.len()];
        (0..)
            .zip(kept)
            .for_each(|(new, &old)| positions[old] = Some(new));
        let renumber = |&old: &usize| {
            let mut pool: Pool = self.pools[old].clone();
            for field in &mut pool.fields {
                if let Encoding::Index { target, .. } = &mut field.encoding {
                    match positions[usize::from(*target)] {
                        Some(new) => *target = new as u16,
                        None => field.encoding = Encoding::Window,
                    }
                }
            }
            pool
        };
        self.pools = kept.iter().map(renumber).collect();
        self.blocks = (self
            .blocks
            .iter()
            .filter_map(|(&old, &it)| Some((positions[old]?, it))))
        .collect();
        self.accesses.retain_mut(|access| {
            let new = positions[access.pool].filter(|&new: &usize| self.pools[new].is_compressed());
            new.map(|new| access.pool = new).is_some()
        });
    }

    /// Drops the call paths and accesses that are in a module.
    pub fn forget(&mut self, module: &str) {
        self.modules.retain(|it| it.name != module);
        self.accesses.retain(|it| it.at.module != module);
        for pool in &mut self.pools {
            (pool.sites).retain(|path| path.iter().all(|it| it.module != module));
        }
    }

    /// Reads and validates a plan.
    pub fn parse(text: &[u8]) -> Result<Plan, BadPlan> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }

        if text.len() > MAX_PLAN_BYTES {
            return Err(BadPlan::TooLarge);
        }
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        // Another version may have other fields, which would make a misleading message.
        let Versioned { version } = serde_json::from_slice(text).map_err(BadPlan::Syntax)?;
        if version != u64::from(VERSION) {
            return Err(BadPlan::Version(version));
        }
        let plan: Plan = serde_json::from_slice(text).map_err(BadPlan::Syntax)?;
        plan.validate()?;
        Ok(plan)
    }

    /// JSON with a line for each call path, field and access.
    pub fn to_json(&self) -> String {
        fn compact(value: &impl Serialize) -> String {
            serde_json::to_string(value).expect("a plan has no map whose keys could be refused")
        }
        fn lines(items: impl Iterator<Item = String>, indent: &str) -> String {
            let items: Vec<String> = items.map(|item| format!("\n{indent}  {item}")).collect();
            match items.is_empty() {
                true => "[]".to_owned(),
                false => format!("[{}\n{indent}]", items.join(",")),
            }
        }
        let pools = self.pools.iter().map(|pool| {
            format!(
                "{{\n      \"sites\": {},\n      \"object_bytes\": {},\n      \"exclude\": {},\n      \
                 \"reason\": {},\n      \"fields\": {}\n    }}",
                lines(pool.sites.iter().map(compact), "      "),
                pool.object_bytes,
                pool.exclude,
                compact(&pool.reason),
                lines(pool.fields.iter().map(compact), "      "),
            )
        });
        let blocks = match self.blocks.is_empty() {
            true => String::new(),
            false => format!("\n  \"blocks\": {},", compact(&self.blocks)),
        };
        format!(
            "{{\n  \"version\": {},\n  \"modules\": {},\n  \"pools\": {},{blocks}\n  \"accesses\": {}\n}}\n",
            self.version,
            lines(self.modules.iter().map(compact), "  "),
            lines(pools, "  "),
            lines(self.accesses.iter().map(compact), "  "),
        )
    }

    pub fn validate(&self) -> Result<(), BadPlan> {
        if self.pools.len() > MAX_POOLS {
            return Err(BadPlan::TooManyPools);
        }
        let mut modules = BTreeSet::new();
        for Module { name, sha256 } in &self.modules {
            let is_digest = sha256.len() == 64 && sha256.bytes().all(|it| it.is_ascii_hexdigit());
            if !modules.insert(name) || !is_digest {
                return Err(BadPlan::Module(name.clone()));
            }
        }
        let paths = self.pools.iter().flat_map(|pool| &pool.sites);
        let mut sites = paths
            .flatten()
            .chain(self.accesses.iter().map(|access| &access.at));
        if let Some(site) = sites.find(|site| !modules.contains(&site.module)) {
            return Err(BadPlan::UnlistedModule(site.clone()));
        }
        let has_cells = |(&position, blocks): (&usize, &Blocks)| {
            (self.pools.get(position))
                .is_some_and(|it| (blocks.header_bytes | it.object_bytes).is_multiple_of(8))
        };
        if let Some((&position, _)) = self.blocks.iter().find(|&it| !has_cells(it)) {
            return Err(BadPlan::Blocks(position));
        }
        let mut owners = BTreeMap::new();
        for (position, pool) in self.pools.iter().enumerate() {
            self.validate_pool(position, pool)?;
            for path in &pool.sites {
                let size = self
                    .blocks
                    .get(&position)
                    .map(|it| it.bytes)
                    .ok_or(pool.object_bytes);
                let first = *owners.entry((path, size)).or_insert(position);
                if first != position {
                    return Err(BadPlan::SamePath(first, position));
                }
            }
        }
        let is_inside = |access: &&Access| {
            let offset = usize::from(access.offset.unwrap_or(0));
            access.pool < self.pools.len() && offset < self.stride(access.pool)
        };
        match self.accesses.iter().find(|access| !is_inside(access)) {
            Some(access) => Err(BadPlan::Access(access.at.clone())),
            None => Ok(()),
        }
    }

    fn validate_pool(&self, position: usize, pool: &Pool) -> Result<(), BadPlan> {
        if !(1..=MAX_OBJECT_BYTES).contains(&pool.object_bytes) {
            return Err(BadPlan::ObjectBytes(position));
        }
        let mut lengths = pool.sites.iter().map(Vec::len);
        if !lengths.all(|len| (1..=MAX_PATH).contains(&len)) {
            return Err(BadPlan::Path(position));
        }
        (self.layout(position, Packing::Tight)).map_err(|field| BadPlan::Field(position, field))?;
        // Only a run can tell which fields have few enough exceptions.
        if let Some(hop) = pool.fields.iter().find(|it| it.is_hop()) {
            return Err(BadPlan::Field(position, BadField(hop.offset)));
        }
        let dangles = |field: &&Field| match field.encoding {
            Encoding::Index { target, .. } => usize::from(target) >= self.pools.len(),
            _ => false,
        };
        match pool.fields.iter().find(dangles) {
            Some(field) => Err(BadPlan::Target(position, field.offset)),
            None => Ok(()),
        }
    }
}
