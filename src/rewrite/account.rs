//! What `rewrite` prints: the pools that have layouts, why the others have none, and the code.

use std::path::Path;

use analysis::layout::Packing;
use analysis::site::Site;
use runtime::config::{Config, Mode};

use super::placing::Code;
use super::planning::Planned;
use crate::units::{bytes, printable};

/// A longer list of sites is cut short. `analyze` has them all.
const SITES_SHOWN: usize = 4;

pub fn describe(
    planned: &Planned,
    config: &Config,
    code: &Code,
    output: &Path,
    len: usize,
) -> String {
    let Planned {
        plan, unplanned, ..
    } = planned;
    let mut lines = Vec::new();
    for (number, pool) in plan.pools.iter().enumerate() {
        if pool.is_compressed()
            && let Ok(layout) = plan.layout(number, Packing::Tight)
        {
            let (size, stride) = (pool.object_bytes, layout.stride());
            let contents = match plan.blocks.get(&number) {
                Some(_) => format!("cells of {size} bytes in blocks"),
                None => format!("objects of {size} bytes ({stride} wide)"),
            };
            lines.push(format!(
                "  pool {number}: {contents} -> records of {}, from {}",
                layout.record_bytes(),
                list(pool.sites.iter().map(|path| &path[0]))
            ));
        }
    }
    let heading = match config.mode {
        Mode::Pool => "Nothing is compressed: --mode pool only pools.".to_owned(),
        _ if lines.is_empty() => "No pool has a planned layout.".to_owned(),
        Mode::Static => "Compressed from the first object:".to_owned(),
        Mode::Dynamic => format!("Compressed on passing {}:", bytes(config.threshold)),
    };
    lines.insert(0, heading);
    if !unplanned.is_empty() {
        lines.push("Without a planned layout:".to_owned());
    }
    for group in unplanned.chunk_by(|a, b| a.0 == b.0) {
        let sites = list(group.iter().map(|it| &it.1));
        lines.push(format!("  {}\n    {sites}", group[0].0));
    }
    if config.mode == Mode::Dynamic {
        lines.push(
            "Other pools that grow large, in libraries too, get layouts and code at run time."
                .to_owned(),
        );
    }
    lines.push(format!(
        "Emitted {} regions for {} accesses: {} hot, {} cold.",
        code.regions,
        code.entries,
        bytes(code.hot.len() as u64),
        bytes(code.cold.len() as u64)
    ));
    let output = printable(&output.to_string_lossy());
    lines.push(format!("Wrote {output} ({}).\n", bytes(len as u64)));
    lines.join("\n")
}

fn list<'a>(sites: impl Iterator<Item = &'a Site>) -> String {
    let mut sites: Vec<&Site> = sites.collect();
    sites.sort();
    sites.dedup();
    let shown = sites.iter().take(SITES_SHOWN);
    let shown: Vec<String> = shown.map(|site| printable(&site.to_string())).collect();
    match sites.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
