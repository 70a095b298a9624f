//! The regions that a rewritten file holds, as they would be after the runtime has adopted them.

use crate::record::Layout;
use crate::subject::{Source, Subject};
use analysis::layout::{self, Packing};
use analysis::plan::Plan;
use anyhow::{Context, Result};
use emitter::PoolId;
use goblin::elf::{Elf, header::ET_DYN, program_header::PT_LOAD};
use runtime::standalone::{Bundle, Catalogue, Stored, alternatives, generation_number};
use std::collections::BTreeMap;
use std::ops::Range;

/// Unlike any that the file was made for, so that a missing relocation shows.
const BIAS: u64 = 0x5733_4455_6000;
const SCRATCH: i32 = -0x1_2340;

struct File<'a> {
    bytes: &'a [u8],
    elf: Elf<'a>,
    bias: u64,
}

impl<'a> File<'a> {
    /// From a link-time address to the end of its segment.
    fn bytes_at(&self, address: u64) -> &'a [u8] {
        let mut loads = self
            .elf
            .program_headers
            .iter()
            .filter(|it| it.p_type == PT_LOAD);
        let found = loads.find_map(|it| {
            self.bytes[it.file_range()].get(address.checked_sub(it.p_vaddr)? as usize..)
        });
        found.unwrap_or(&[])
    }

    /// Empty if there is none.
    fn section(&self, name: &str) -> Range<u64> {
        let mut sections = self.elf.section_headers.iter();
        let found = sections.find(|it| self.elf.shdr_strtab.get_at(it.sh_name) == Some(name));
        found.map_or(0..0, |it| it.sh_addr..it.sh_addr + it.sh_size)
    }
}

impl Source for File<'_> {
    fn code_at(&self, address: u64) -> &[u8] {
        self.bytes_at(address.wrapping_sub(self.bias))
    }

    fn import(&self, slot: u64) -> Option<&str> {
        let mut relocations = self.elf.pltrelocs.iter().chain(&self.elf.dynrelas);
        let symbol = relocations
            .find(|it| it.r_offset + self.bias == slot && it.r_sym != 0)?
            .r_sym;
        self.elf
            .dynstrtab
            .get_at(self.elf.dynsyms.get(symbol)?.st_name)
    }
}

pub fn each_region(bytes: &[u8], mut visit: impl FnMut(&Subject) -> Result<()>) -> Result<()> {
    let elf = Elf::parse(bytes)?;
    let bias = if elf.header.e_type == ET_DYN { BIAS } else { 0 };
    let file = File { bytes, elf, bias };
    let bundle: Bundle = postcard::from_bytes(file.bytes_at(file.section(".ptrpress.plan").start))?;
    let catalogue: Catalogue = postcard::from_bytes(bundle.catalogue)?;
    let plan: Plan = serde_json::from_slice(bundle.plan)?;
    let strides = (0..)
        .take(plan.pools.len())
        .map(|id: PoolId| (id, plan.stride(id.into())))
        .collect();
    let mut text = file.bytes_at(bundle.code.start).to_vec();
    let ends = [".ptrpress.hot", ".ptrpress.cold"].map(|name| file.section(name).end);

    for (position, listed) in catalogue.regions.iter().enumerate() {
        let mut stored: Stored = postcard::from_bytes(listed.stored)?;
        let memory = &mut text[(listed.hot - bundle.code.start) as usize..];
        for &(offset, relocation) in &stored.relocations {
            let bytes = relocation.bytes(bias, SCRATCH);
            memory[offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        let addresses = stored
            .region
            .addresses
            .iter_mut()
            .chain(&mut stored.entries);
        addresses.for_each(|address| *address += bias);
        let mut layouts = BTreeMap::new();
        for &(pool, generation) in &listed.generations {
            layouts.insert(pool, layout(&plan, pool, generation, stored.threaded)?);
        }
        let next = catalogue.regions.get(position + 1);
        let [hot_end, cold_end] = next.map_or(ends, |it| [it.hot, it.cold]);
        visit(&Subject {
            region: &stored.region,
            origin: listed.hot + bias,
            memory,
            parts: [
                listed.hot + bias..hot_end + bias,
                listed.cold + bias..cold_end + bias,
            ],
            entries: &stored.entries,
            source: &file,
            strides: &strides,
            layouts: &layouts,
            scratch: SCRATCH,
            threaded: stored.threaded,
            returns_no_flags: false,
        })?;
    }
    Ok(())
}

/// The layout that the runtime gives a generation with a reserved number.
fn layout(plan: &Plan, pool: PoolId, generation: u32, threaded: bool) -> Result<Layout> {
    let planned = &plan.pools[usize::from(pool)];
    let mut choices = alternatives(&planned.fields).into_iter().enumerate();
    let chosen = choices.find(|it| generation_number(pool, it.0, threaded) == generation);
    let packing = if threaded {
        Packing::Aligned
    } else {
        Packing::Tight
    };
    let fields = chosen.context("a generation has no layout")?.1;
    let layout = layout::Layout::new(plan.stride(pool.into()), &fields, packing)?;
    Ok(Layout {
        record_bytes: layout.record_bytes(),
        fields: layout
            .fields()
            .iter()
            .map(|it| (*it, it.record_offset))
            .collect(),
    })
}
