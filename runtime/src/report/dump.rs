//! `--dump-code` and `--perf-map`.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{Encoding, Field};
use emitter::{PoolId, Program};
use iced_x86::FlowControl;
use serde::Serialize;

use super::Reporter;
use super::output::{with_suffix, write};
use crate::config::Config;
use crate::host::thread;
use crate::jit::{Fresh, Jit};
use crate::os::phase::THREADED;
use crate::os::sys;

/// How many instructions of a callee are written: enough to show a PLT entry, or flags being passed.
const CALLEE_START: usize = 8;

/// A region, with all that it takes to judge it without the process.
#[derive(Serialize)]
struct Dump<'a> {
    origin: u64,
    /// In postcard's form. Bytes are written in hexadecimal, here and below.
    region: String,
    /// The original address of each entry.
    entries: &'a [u64],
    /// The options that change what the code means.
    scratch: i32,
    threaded: bool,
    returns_no_flags: bool,
    /// The bytes of the region's original instructions, and of the first few of each callee.
    instructions: BTreeMap<u64, String>,
    /// The symbols of the GOT entries that those go through.
    imports: BTreeMap<u64, String>,
    /// Of the region's generations, and of the pools that they have indices into.
    strides: BTreeMap<PoolId, usize>,
    layouts: BTreeMap<PoolId, Placed>,
}

#[derive(Serialize)]
struct Placed {
    record_bytes: usize,
    /// Each with its offset in the record.
    fields: Vec<(Field, u16)>,
}

impl<'a> Dump<'a> {
    fn of(jit: &Jit, fresh: &'a Fresh) -> Self {
        let mut dump = Self {
            origin: fresh.origin,
            region: hex(&postcard::to_allocvec(&fresh.region).expect("plain data")),
            entries: &fresh.entries,
            scratch: thread::scratch_offset() as i32,
            threaded: THREADED.load(Relaxed),
            returns_no_flags: jit.returns_no_flags(fresh.entries[0]),
            instructions: BTreeMap::new(),
            imports: BTreeMap::new(),
            strides: BTreeMap::new(),
            layouts: BTreeMap::new(),
        };
        for &address in &fresh.region.addresses {
            let instruction = dump.add_instruction(jit, address);
            let mut callee = (instruction.is_call_near()).then(|| instruction.near_branch_target());
            for _ in 0..CALLEE_START {
                let Some(address) = callee else { break };
                let instruction = dump.add_instruction(jit, address);
                callee = (instruction.flow_control() == FlowControl::Next)
                    .then(|| instruction.next_ip());
            }
        }
        for &(pool, _) in &fresh.region.generations {
            dump.add_layout(jit, pool);
        }
        dump
    }

    fn add_instruction(&mut self, jit: &Jit, address: u64) -> iced_x86::Instruction {
        let (instruction, bytes) = emitter::decode(jit, address);
        (self.instructions).insert(address, hex(&bytes[..instruction.len()]));
        let slot = instruction.ip_rel_memory_address();
        if instruction.is_ip_rel_memory_operand()
            && instruction.flow_control() != FlowControl::Next
            && let Some(name) = jit.import(address, slot)
        {
            (self.imports).insert(slot, String::from_utf8_lossy(name).into());
        }
        instruction
    }

    fn add_layout(&mut self, jit: &Jit, pool: PoolId) {
        let layout = jit.compressed(pool).expect("just emitted for").layout;
        self.strides.insert(pool, layout.stride());
        for field in layout.fields() {
            if let Encoding::Index { target, .. } = field.encoding {
                self.strides.insert(target, jit.stride(target));
            }
        }
        let fields = layout.fields().iter().map(|it| (*it, it.record_offset));
        let placed = Placed {
            record_bytes: layout.record_bytes(),
            fields: fields.collect(),
        };
        self.layouts.insert(pool, placed);
    }
}

impl Reporter {
    /// For a region that has just been emitted.
    pub fn describe(&self, config: &Config, jit: &Jit, fresh: &Fresh) {
        let origin = fresh.origin;
        let name = |address: u64| {
            jit.text.modules.at(address).map_or_else(
                || format!("{address:#x}"),
                |module| module.site(address).to_string(),
            )
        };
        let entry = || name(fresh.entries[0]).escape_debug().to_string();
        if let Some(directory) = &config.dump_code {
            let (process, number) = (sys::process_id(), jit.regions.emitted);
            let stem = format!("/{process}-{number:05}-{}", entry());
            let listing = emitter::listing(&fresh.region, origin, name).into_bytes();
            let data = serde_json::to_vec(&Dump::of(jit, fresh));
            for (extension, bytes) in [(".s", listing), (".json", data.expect("plain data"))] {
                let path = with_suffix(directory, &format!("{stem}{extension}"));
                let saved = write(&path, libc::O_TRUNC | libc::O_NOFOLLOW, &bytes);
                // The program may have changed its root or its user, and its stderr is its own.
                if saved.is_err() && config.verbose {
                    self.diagnostics
                        .say(&format!("ptrpress: cannot write {path:?}\n"));
                }
            }
        }
        if config.perf_map {
            let (cold, end) = (fresh.region.cold, fresh.region.tables);
            let lines = format!(
                "{origin:x} {cold:x} {0}\n{1:x} {2:x} {0}.cold\n",
                entry(),
                origin + cold as u64,
                end - cold
            );
            let path = with_suffix(c"/tmp/perf-", &format!("{}.map", sys::process_id()));
            _ = write(&path, libc::O_APPEND | libc::O_NOFOLLOW, lines.as_bytes());
        }
    }
}

fn hex(bytes: &[u8]) -> String {
    let digits = |byte: &u8| [byte >> 4, byte & 15].map(|it| b"0123456789abcdef"[usize::from(it)]);
    String::from_utf8(bytes.iter().flat_map(digits).collect()).expect("digits are ASCII")
}
