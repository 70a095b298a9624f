//! The stats file as a user's script would read it. These types are kept apart from the product's
//! own, so that renaming a field there fails here.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use std::path::Path;

#[derive(Debug, Deserialize)]
pub struct Stats {
    version: u32,
    pub faults: u64,
    pub slow_accesses: u64,
    pub functions_emitted: u64,
    pub reason: Option<String>,
    /// Sorted by `read`, most objects first.
    pub pools: Vec<Pool>,
    #[serde(default)]
    pub unpooled_blocks: Vec<UnpooledBlocks>,
    pub native_exec: Option<Exec>,
}

#[derive(Debug, Deserialize)]
pub struct Exec {
    pub cause: String,
}

#[derive(Debug, Deserialize)]
pub struct Pool {
    pub sites: Vec<String>,
    pub blocks: Option<Blocks>,
    pub object_bytes: u64,
    pub record_bytes: u64,
    pub peak_objects: u64,
    pub state: State,
    pub compressions: u64,
    pub expansions: u64,
    pub widenings: u64,
    pub reason: Option<String>,
    pub fields: Vec<Field>,
}

#[derive(Debug, Deserialize)]
pub struct Field {
    offset: u64,
    encoding: String,
    bytes: u64,
}

impl Pool {
    /// Each of `wanted` is an offset, an encoding and its bytes: `8:index:3`.
    pub fn ensure_fields(&self, wanted: &[String]) -> Result<()> {
        let describe = |it: &Field| format!("{}:{}:{}", it.offset, it.encoding, it.bytes);
        let found: Vec<String> = self.fields.iter().map(describe).collect();
        ensure!(
            wanted.iter().all(|it| found.contains(it)),
            "the fields are {found:?}"
        );
        Ok(())
    }
}

#[derive(Debug, Deserialize)]
pub struct Blocks {
    pub cell_bytes: Option<u64>,
}

#[derive(Debug, Deserialize)]
pub struct UnpooledBlocks {
    pub reason: String,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Compressed,
    Wide,
}

impl Stats {
    pub fn read(path: &Path) -> Result<Stats> {
        let text = std::fs::read(path).context("no stats were written")?;
        let mut stats: Stats = serde_json::from_slice(&text).context("the stats do not parse")?;
        ensure!(
            stats.version == 1,
            "the stats have version {}",
            stats.version
        );
        stats
            .pools
            .sort_by_key(|pool| std::cmp::Reverse(pool.peak_objects));
        Ok(stats)
    }

    pub fn largest(&self) -> Result<&Pool> {
        self.pools.first().context("the stats list no pool")
    }

    /// The sizes of the cells that have been compressed.
    pub fn compressed_cells(&self) -> Vec<u64> {
        let compressed = self.pools.iter().filter(|pool| pool.compressions > 0);
        compressed
            .filter_map(|pool| pool.blocks.as_ref()?.cell_bytes)
            .collect()
    }

    pub fn compressions(&self) -> u64 {
        self.pools.iter().map(|pool| pool.compressions).sum()
    }
}
