//! The part of the file from `run --stats` that explains a comparison, or a running process.
//!
//! Most are not the runtime's types, because they are also the `stats` member of `compare`'s own
//! JSON, which has fewer members and a version of its own.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, ensure};
use runtime::stats::{ADVICE, Advice, Blocks, Exec, Ledger, Memory, VERSION, describe_contents};
use serde::{Deserialize, Serialize};

use crate::{binary, units};

/// A report lists the largest pools, and none that holds under 1% of what is pooled.
const MOST_POOLS_SHOWN: usize = 12;

#[derive(Clone, Serialize, Deserialize)]
pub struct Stats {
    pub version: u32,
    pub faults: u64,
    pub functions_emitted: u64,
    /// Why the whole process stayed or went wide.
    pub reason: Option<String>,
    pub explanation: Option<String>,
    #[serde(default)]
    pub ledger: Ledger,
    pub pools: Vec<Pool>,
    pub events: Vec<Event>,
    #[serde(default)]
    pub memory: Memory,
    #[serde(default)]
    pub advice: Vec<Switch>,
    pub native_exec: Option<Exec>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Switch {
    pub runtime: String,
    pub variable: String,
    pub value: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pool {
    pub id: u32,
    pub sites: Vec<String>,
    #[serde(default)]
    pub blocks: Option<Blocks>,
    pub object_bytes: u64,
    /// What a wide object takes, with its padding.
    pub stride_bytes: u64,
    pub record_bytes: u64,
    pub peak_objects: u64,
    pub state: String,
    pub compressions: u64,
    pub expansions: u64,
    pub reason: Option<String>,
    pub explanation: Option<String>,
    /// The last compressed layout.
    pub fields: Vec<Field>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Field {
    pub offset: u64,
    pub size: u64,
    pub encoding: String,
    pub bytes: u64,
    pub record_offset: u64,
    pub target: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    pub seconds: f64,
    pub pool: u32,
    pub kind: String,
}

impl Stats {
    pub fn read(file: &Path) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let file = binary::map(file)?;
        let text = (file.bytes().strip_prefix("\u{feff}".as_bytes())).unwrap_or(file.bytes());
        let not_stats = "it is not from `run --stats`";
        let Versioned { version } = serde_json::from_slice(text).context(not_stats)?;
        ensure!(
            version == VERSION,
            "it has version {version}, and this ptrpress reads version {VERSION}"
        );
        serde_json::from_slice(text).context(not_stats)
    }

    /// Reads `file` and the `file.PID` that `--follow-exec` adds, and keeps the one with the most
    /// in its pools, with the advice of all. There is none if the program was killed early, or ran without
    /// the runtime.
    pub fn of_largest_process(file: &Path) -> anyhow::Result<Option<Self>> {
        let mut all = Vec::new();
        for entry in fs::read_dir(file.parent().unwrap_or(file))? {
            let path = entry?.path();
            let [name, stem] = [&path, file].map(|it| it.as_os_str().as_bytes());
            let suffix = name.strip_prefix(stem);
            // Any other suffix is of a file that is still being written.
            if suffix.is_some_and(|suffix| suffix.iter().skip(1).all(u8::is_ascii_digit)) {
                all.push(Self::read(&path).context("cannot read the stats of a run")?);
            }
        }
        let mut advice = Vec::new();
        for switch in all.iter().flat_map(|stats| &stats.advice) {
            if !advice.contains(switch) {
                advice.push(switch.clone());
            }
        }
        let largest = all.into_iter().max_by_key(Self::pooled_bytes);
        Ok(largest.map(|stats| Self { advice, ..stats }))
    }

    /// Only what the table has, since these become variables of a run.
    pub fn known_advice(&self) -> Vec<&'static Advice> {
        let is_given = |known: &&Advice| self.advice.iter().any(|it| it.variable == known.variable);
        ADVICE.iter().filter(is_given).collect()
    }

    pub fn pooled_bytes(&self) -> u64 {
        (self.pools.iter().map(Pool::wide_bytes)).fold(0, u64::saturating_add)
    }

    /// Largest first.
    pub fn large_pools(&self) -> Vec<&Pool> {
        let least = (self.pooled_bytes() / 100).max(64 << 10);
        let mut pools = Vec::from_iter(&self.pools);
        pools.retain(|pool| pool.wide_bytes() >= least);
        pools.sort_by_key(|pool| std::cmp::Reverse(pool.wide_bytes()));
        pools.truncate(MOST_POOLS_SHOWN);
        pools
    }
}

impl Pool {
    pub fn is_compressed(&self) -> bool {
        self.state == "compressed"
    }

    pub fn wide_bytes(&self) -> u64 {
        self.peak_objects.saturating_mul(self.stride_bytes)
    }

    /// The size of its objects, such as "24 B" or "24 B cell".
    pub fn object_size(&self) -> String {
        match self.blocks.map(|it| it.cell_bytes) {
            None => format!("{} B", self.object_bytes),
            Some(Some(bytes)) => format!("{bytes} B cell"),
            Some(None) => format!("{} block", units::bytes(self.wide_bytes())),
        }
    }

    /// Such as "1,000 objects of 24 bytes".
    pub fn contents(&self) -> String {
        describe_contents(
            self.blocks,
            &units::count(self.peak_objects),
            self.object_bytes,
        )
    }

    /// A block without cells counts as one.
    pub fn object_count(&self) -> u64 {
        match self.blocks.is_some_and(|it| it.cell_bytes.is_none()) {
            true => 1,
            false => self.peak_objects,
        }
    }

    /// The first site, and how many more there are.
    pub fn label(&self) -> String {
        match self.sites.as_slice() {
            [] => format!("pool {}", self.id),
            [site] => site.clone(),
            [site, more @ ..] => format!("{site} and {} more", more.len()),
        }
    }

    /// A clause that says why the pool is not compressed.
    pub fn why_wide(&self) -> String {
        why(&self.reason, &self.explanation).unwrap_or_else(|| "it is below the threshold".into())
    }
}

/// Joins a reason's name and its explanation into a clause.
pub fn why(reason: &Option<String>, explanation: &Option<String>) -> Option<String> {
    let reason = reason.as_ref()?;
    Some(match explanation {
        Some(explanation) => format!("{reason} ({})", explanation.trim_end_matches('.')),
        None => reason.clone(),
    })
}
