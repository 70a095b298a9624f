//! What `-v` says.

use std::fmt::Write;

use analysis::reason::Reason;

use crate::config::{Config, MaxSlowdown};
use crate::stats::{Advice, Exec, Ledger, PoolStats, Seconds, Stats, describe_contents};

/// Wide pools that are smaller than this are left out.
const LARGE: u64 = 1 << 20;
/// A run that is over its budget by less is not said to be.
const NOTICEABLE_SECONDS: f64 = 0.1;

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

pub fn giving_up(process: u64, reason: Reason) -> String {
    let explanation = reason.explanation();
    format!("ptrpress: giving up in process {process} ({reason}): {explanation}\n")
}

/// `child` is one that the process has not waited for.
pub fn summary(stats: &Stats, config: &Config, child: Option<&str>) -> String {
    let wide_bytes = |pool: &PoolStats| pool.peak_objects * pool.stride_bytes as u64;
    // Such a pool stays small, however much its sites go on to allocate.
    let is_left = |pool: &PoolStats| pool.reason == Some(Reason::Shrunk);
    let mut pools: Vec<_> = stats
        .pools
        .iter()
        .filter(|pool| pool.compressions > 0 || wide_bytes(pool) >= LARGE || is_left(pool))
        .collect();
    pools.sort_by_key(|pool| std::cmp::Reverse(wide_bytes(pool)));
    let mut text = String::new();
    for pool in &pools {
        let sites = if pool.sites.is_empty() {
            "many sites".into()
        } else {
            pool.sites.join(", ")
        };
        let (objects, size) = (pool.peak_objects, pool.object_bytes);
        let _ = writeln!(
            text,
            "ptrpress: pool {} ({}): {}",
            pool.id,
            sites.escape_debug(),
            describe_contents(pool.blocks, &objects.to_string(), size as u64)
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
    for blocks in
        (stats.unpooled_blocks.iter()).filter(|it| it.bytes >= LARGE && stats.reason.is_none())
    {
        let _ = writeln!(
            text,
            "ptrpress: blocks from {}\n  left to malloc, about {} ({}): {}",
            blocks.site.escape_debug(),
            mebibytes(blocks.bytes),
            blocks.reason,
            blocks.explanation
        );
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
    text += &(balance(stats, config) + &what_would_help(stats, config));
    if let Some(child) = child {
        let _ = writeln!(
            text,
            "ptrpress: this leaves out process {child}, which goes on; a daemon reports when it ends"
        );
    }
    text
}

fn balance(stats: &Stats, config: &Config) -> String {
    let Ledger {
        net_saved_bytes,
        overhead_bytes: overhead,
        cpu_seconds,
        seconds,
        longest_pause_seconds,
        ..
    } = stats.ledger;
    let (net, peak) = (
        mebibytes(net_saved_bytes.unsigned_abs()),
        mebibytes(stats.memory.peak_rss_bytes),
    );
    let outcome = match net_saved_bytes {
        1.. => format!("compression saved {net} net, for a peak of {peak}"),
        _ => format!("ptrpress lost: the peak of {peak} is {net} more than without it"),
    };
    let [all, code, trampolines, metadata, runtime] = [
        overhead.total(),
        overhead.code,
        overhead.trampolines,
        overhead.metadata,
        overhead.runtime,
    ]
    .map(mebibytes);
    let Seconds {
        faults,
        emission,
        conversion,
        slow_accesses,
        generic_accesses,
        emitted_code,
    } = seconds;
    let (spent, accesses) = (
        seconds.total(),
        slow_accesses + generic_accesses + emitted_code,
    );
    let is_over = matches!(config.max_slowdown, MaxSlowdown::Percent(it) if 100.0 * (spent - NOTICEABLE_SECONDS) > it * (cpu_seconds - spent).max(0.0));
    let verdict = if is_over {
        ", more than --max-slowdown allows"
    } else {
        ""
    };
    format!(
        "ptrpress: {outcome}; {} faults, {} regions emitted\n  \
     overhead {all}: code {code}, trampolines {trampolines}, metadata {metadata}, runtime {runtime}\n  \
     time about {spent:.2} s of {cpu_seconds:.2} s{verdict}: faults {faults:.2}, emission {emission:.2}, \
     conversion {conversion:.2}, accesses {accesses:.2}\n  \
     longest pause {:.1} ms\n",
        stats.faults,
        stats.functions_emitted,
        1e3 * longest_pause_seconds
    )
}

fn what_would_help(stats: &Stats, config: &Config) -> String {
    let mut lines = Vec::new();
    if let Some((bytes, place)) = stats.memory.most(config.follow_exec) {
        let [pooled, most] = [stats.memory.pooled_bytes, bytes].map(mebibytes);
        lines.push(format!("only {pooled} was pooled, and {most} is {place}"));
    }
    for Advice {
        runtime,
        variable,
        value,
        ..
    } in &stats.advice
    {
        lines.push(format!(
            "{runtime} has an allocator of its own; {variable}={value} puts its objects on malloc, where they can be compressed"
        ));
    }
    if let Some(Exec { program, cause }) = &stats.failed_exec {
        lines.push(format!("executing {program:?} failed: {cause}"));
    }
    lines.extend(
        stats
            .native_exec
            .as_ref()
            .map(|Exec { program, cause }| match &program[..] {
                "" => format!("running the next program unchanged: {cause}"),
                _ => format!("running {program:?} unchanged: {cause}"),
            }),
    );
    lines
        .iter()
        .map(|line| format!("ptrpress: {line}\n"))
        .collect()
}
