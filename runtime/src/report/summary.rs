//! What `-v` says.

use std::fmt::Write;

use crate::stats::{PoolStats, Stats};

/// Wide pools that are smaller than this are left out.
const LARGE: u64 = 1 << 20;

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

pub fn summary(stats: &Stats) -> String {
    let wide_bytes = |pool: &PoolStats| pool.peak_objects * pool.stride_bytes as u64;
    let mut pools: Vec<_> = stats
        .pools
        .iter()
        .filter(|pool| pool.compressions > 0 || wide_bytes(pool) >= LARGE)
        .collect();
    pools.sort_by_key(|pool| std::cmp::Reverse(wide_bytes(pool)));
    let (mut text, mut saved) = (String::new(), 0);
    for pool in &pools {
        let sites = if pool.sites.is_empty() {
            "many sites".into()
        } else {
            pool.sites.join(", ")
        };
        let (objects, size) = (pool.peak_objects, pool.object_bytes);
        let _ = writeln!(
            text,
            "ptrpress: pool {} ({}): {objects} objects of {size} bytes",
            pool.id,
            sites.escape_debug()
        );
        if let Some(reason) = pool.reason {
            let _ = writeln!(
                text,
                "  wide, {} ({reason}): {}",
                mebibytes(wide_bytes(pool)),
                reason.explanation()
            );
            continue;
        }
        let compressed = objects * pool.record_bytes as u64;
        saved += wide_bytes(pool) - compressed;
        let (before, after) = (mebibytes(wide_bytes(pool)), mebibytes(compressed));
        let _ = writeln!(
            text,
            "  compressed to records of {} bytes: {before} -> {after}",
            pool.record_bytes
        );
        for field in pool
            .fields
            .iter()
            .filter(|field| usize::from(field.offset) < size || field.bytes > 0)
        {
            let _ = writeln!(
                text,
                "    +{:<4} {} -> {}  {}",
                field.offset, field.size, field.bytes, field.detail
            );
        }
    }
    if let Some(reason) = stats.reason {
        let _ = writeln!(
            text,
            "ptrpress: every pool is wide ({reason}): {}",
            reason.explanation()
        );
    } else if pools.is_empty() {
        text.push_str(
            "ptrpress: no pool grew large: the program keeps little in small blocks from malloc\n",
        );
    }
    let _ = writeln!(
        text,
        "ptrpress: compression saved {}; {} faults, {} regions emitted",
        mebibytes(saved),
        stats.faults,
        stats.functions_emitted
    );
    text
}
