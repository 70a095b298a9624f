//! `ptrpress lift`: prints the SSA form of a file's functions.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, bail};
use lifter::{Listing, Program};

#[derive(clap::Args)]
pub struct Args {
    /// An x86-64 executable or shared library
    file: PathBuf,
    /// Print only this function: a symbol, or a hexadecimal address anywhere in it
    #[arg(long, value_name = "NAME|ADDRESS")]
    function: Option<String>,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let in_file = || format!("cannot lift {}", args.file.display());
    let file = crate::binary::map(&args.file).with_context(in_file)?;
    let program = Program::parse(file.bytes()).with_context(in_file)?;
    let entries = match &args.function {
        Some(wanted) => select(&program, wanted.trim()).with_context(in_file)?,
        None => program.functions().collect(),
    };
    let mut out = BufWriter::new(io::stdout().lock());
    for function in entries.into_iter().filter_map(|entry| program.lift(entry)) {
        lifter::verify(&function).context("the lifter made invalid SSA")?;
        writeln!(out, "{}", Listing(&program, &function))?;
    }
    Ok(out.flush()?)
}

/// The functions with this name, of which static ones can be several, or else at this address.
fn select(program: &Program, wanted: &str) -> anyhow::Result<Vec<u64>> {
    let mut named: Vec<u64> = program.image().symbols_named(wanted).collect();
    named.retain(|&entry| program.cfg(entry).is_some());
    named.sort_unstable();
    named.dedup();
    if !named.is_empty() {
        return Ok(named);
    }
    // A site, `MODULE+0xADDR`, is an address too.
    let number = wanted.rsplit('+').next().unwrap_or(wanted).to_lowercase();
    let Ok(address) = u64::from_str_radix(number.trim_start_matches("0x"), 16) else {
        bail!("no function is named {wanted:?}; in a stripped file, give its address");
    };
    let entry = program.function_containing(address);
    Ok(vec![entry.with_context(|| {
        format!("no function holds the address {address:#x}")
    })?])
}
