//! `ptrpress status`: what compression is doing in a running process.

use std::io::Write;

use clap::value_parser;
use nix::unistd::Pid;

use crate::live;
use crate::stats::{self, Stats};
use crate::table::Table;
use crate::units::{self, printable};

const EXAMPLES: &str = "\
Examples:
  ptrpress status $(cat /run/unbound.pid)
  ptrpress status --json 1234 | jq .ledger.net_saved_bytes";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Print JSON, in the format of `run --stats`
    #[arg(long)]
    json: bool,
    /// A process that `run` has started, a rewritten program, or a fork of either
    #[arg(value_name = "PID", value_parser = value_parser!(i32).range(1..))]
    process: i32,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let (name, stats) = live::stats(Pid::from_raw(args.process))?;
    let json = serde_json::to_string(&stats)?;
    let rendered = if args.json {
        terminal_safe(&json)
    } else {
        text(
            &format!("{} ({name})", args.process),
            &serde_json::from_str(&json)?,
        )
    };
    Ok(writeln!(anstream::stdout(), "{rendered}")?)
}

/// JSON may hold DEL and the C1 controls as they are. They can only be inside its strings.
fn terminal_safe(json: &str) -> String {
    let spell = |c: char| match c.is_control() {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.to_string(),
    };
    json.chars().map(spell).collect()
}

fn text(process: &str, stats: &Stats) -> String {
    let ledger = &stats.ledger;
    let [net, now, peak, overhead] = [
        ledger.net_saved_bytes.unsigned_abs(),
        stats.memory.rss_bytes,
        stats.memory.peak_rss_bytes,
        ledger.overhead_bytes.total(),
    ]
    .map(units::bytes);
    let outcome = match ledger.net_saved_bytes {
        1.. => format!("ptrpress saves {net} net"),
        _ => format!("ptrpress costs {net} more than it saves"),
    };
    let mut lines = vec![
        format!("process {process}: {outcome}"),
        format!("  RSS {now}, peak {peak}, overhead {overhead}"),
        format!(
            "  time about {:.2} s of {:.2} s, longest pause {}",
            ledger.seconds.total(),
            ledger.cpu_seconds,
            units::seconds(ledger.longest_pause_seconds, 0.0)
        ),
    ];
    let why = stats::why(&stats.reason, &stats.explanation);
    lines.extend(why.map(|why| format!("  every pool is wide: {why}")));
    let lines = Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n");
    let pools = Table::of_pools(&stats.large_pools());
    let pools = pools.map_or("No pool is large.".into(), |it| it.text());
    format!("{lines}\n\n{pools}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_its_meaning_without_control_characters() {
        let site = "\x1b[2J\x7f\u{9b}é";
        let json = terminal_safe(&serde_json::to_string(site).unwrap());
        assert!(!json.contains(char::is_control), "{json:?}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), site);
    }
}
