//! The regions that `--dump-code` has written.

use crate::record::Layout;
use crate::subject::{Source, Subject};
use anyhow::{Context, Result};
use emitter::{PoolId, Region};
use serde::{Deserialize, Deserializer};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

#[derive(Deserialize)]
pub struct Dump {
    pub origin: u64,
    #[serde(deserialize_with = "region")]
    pub region: Region,
    entries: Vec<u64>,
    scratch: i32,
    threaded: bool,
    returns_no_flags: bool,
    instructions: BTreeMap<u64, Hex>,
    imports: BTreeMap<u64, String>,
    strides: BTreeMap<PoolId, usize>,
    layouts: BTreeMap<PoolId, Layout>,
}

struct Hex(Vec<u8>);

impl<'de> Deserialize<'de> for Hex {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let digit = |text: u8| (text & 15) + 9 * (text >> 6);
        let pairs = <&str>::deserialize(input)?.as_bytes().chunks_exact(2);
        Ok(Self(
            pairs.map(|it| digit(it[0]) << 4 | digit(it[1])).collect(),
        ))
    }
}

fn region<'de, D: Deserializer<'de>>(input: D) -> Result<Region, D::Error> {
    postcard::from_bytes(&Hex::deserialize(input)?.0).map_err(serde::de::Error::custom)
}

/// Says how many there were. A file that a killed process has left unfinished is passed over.
pub fn each_dump(
    directory: &Path,
    mut visit: impl FnMut(&mut Dump) -> Result<()>,
) -> Result<usize> {
    // A program that runs untouched gets no directory.
    let entries = directory
        .exists()
        .then(|| fs::read_dir(directory))
        .transpose()?;
    let mut paths = Vec::new();
    for entry in entries.into_iter().flatten() {
        paths.extend(Some(entry?.path()).filter(|it| it.extension() == Some("json".as_ref())));
    }
    paths.sort();
    let mut count = 0;
    for path in paths {
        let listing = || path.with_extension("s").display().to_string();
        match serde_json::from_slice(&fs::read(&path)?) {
            Err(error) if error.is_eof() => continue,
            dump => visit(&mut dump.with_context(listing)?).with_context(listing)?,
        }
        count += 1;
    }
    Ok(count)
}

impl Dump {
    pub fn subject(&self) -> Subject<'_> {
        let region = &self.region;
        let [cold, tables] = [region.cold, region.tables].map(|it| self.origin + it as u64);
        Subject {
            region,
            origin: self.origin,
            memory: &region.code,
            parts: [self.origin..cold, cold..tables],
            entries: &self.entries,
            source: self,
            strides: &self.strides,
            layouts: &self.layouts,
            scratch: self.scratch,
            threaded: self.threaded,
            returns_no_flags: self.returns_no_flags,
        }
    }
}

impl Source for Dump {
    fn code_at(&self, address: u64) -> &[u8] {
        self.instructions.get(&address).map_or(&[], |it| &it.0)
    }

    fn import(&self, slot: u64) -> Option<&str> {
        self.imports.get(&slot).map(String::as_str)
    }
}
