//! The format in which a process keeps its state for `ptrpress status`, which reads its memory.
//!
//! The [`Sign`] is in the runtime's data segment, and leads to the [`Board`]. That has the address of
//! each *note*: a length of four bytes, and then as much of postcard. A note never changes. It is
//! replaced by one store, so the board makes sense wherever the process is stopped.
//!
//! The reader may be another build than the writer, so any change here needs a new [`VERSION`].

use std::sync::atomic::AtomicU64;

use analysis::layout::{Encoding, Field};
use analysis::reason::Reason;
use emitter::PoolId;
use emitter::descriptors::MAX_POOLS;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

use crate::stats::{self, Blocks, Ledger, Memory, PoolStats, Seconds, State, Stats};

pub const MAGIC: [u8; 16] = *b"ptrpress\0status\0";
pub const VERSION: u64 = 3;
pub const MAX_NOTE_BYTES: usize = 64 << 10;

#[repr(C)]
pub struct Sign {
    pub magic: [u8; 16],
    pub version: u64,
    /// 0 until the board has its first note.
    pub board: AtomicU64,
}

#[repr(C)]
pub struct Board {
    pub longest_pause_nanoseconds: AtomicU64,
    /// Of [`Totals`].
    pub totals: Slot,
    pub rows_used: AtomicU64,
    pub rows: [Row; MAX_POOLS],
}

#[repr(C)]
pub struct Slot {
    pub note: AtomicU64,
    /// Counted after a note has been replaced, and before the old one is freed.
    pub changes: AtomicU64,
}

#[repr(C)]
pub struct Row {
    pub peak_objects: AtomicU64,
    /// For a pool of blocks, about how many of its cells take memory.
    pub filled: AtomicU64,
    /// Of a [`Pool`].
    pub pool: Slot,
}

/// A reason by its name, since its number may differ between builds.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Named(pub Reason);

impl From<Named> for String {
    fn from(named: Named) -> Self {
        named.0.to_string()
    }
}

impl TryFrom<String> for Named {
    type Error = serde::de::value::Error;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        Reason::deserialize(name.into_deserializer()).map(Self)
    }
}

/// What is counted for the whole process, under the names of the stats.
#[derive(Default, Serialize, Deserialize)]
pub struct Counts {
    pub faults: u64,
    pub traps: u64,
    pub functions_emitted: u64,
    pub system_calls_emitted: u64,
    pub code_bytes: u64,
    pub slow_accesses: u64,
    pub reason: Option<Named>,
    pub seconds: Seconds,
    pub flushes: u32,
}

impl Counts {
    /// Leaves empty what has to be measured.
    pub fn into_stats(self, process: u64, pools: Vec<PoolStats>) -> Stats {
        let reason = self.reason.map(|named| named.0);
        Stats {
            version: stats::VERSION,
            process,
            running: true,
            faults: self.faults,
            traps: self.traps,
            functions_emitted: self.functions_emitted,
            system_calls_emitted: self.system_calls_emitted,
            code_bytes: self.code_bytes,
            slow_accesses: self.slow_accesses,
            reason,
            explanation: reason.map(Reason::explanation),
            ledger: Ledger {
                seconds: self.seconds,
                flushes: self.flushes,
                ..Ledger::default()
            },
            pools,
            unpooled_blocks: Vec::new(),
            events: Vec::new(),
            memory: Memory::default(),
            advice: Vec::new(),
            native_exec: None,
            failed_exec: None,
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Totals {
    pub counts: Counts,
    /// Code, trampolines and metadata.
    pub jit_bytes: [u64; 3],
    /// What the allocator underneath would need for the pools that have no row.
    pub unlisted_bytes: u64,
    pub is_glibc: bool,
    pub large_block_bytes: u64,
    pub runtime_image: [u64; 2],
}

#[derive(Serialize, Deserialize)]
pub struct Pool {
    pub id: PoolId,
    pub sites: Vec<String>,
    pub blocks: Option<Blocks>,
    pub object_bytes: u16,
    pub stride_bytes: u16,
    pub record_bytes: u16,
    pub compressions: u32,
    pub expansions: u32,
    pub widenings: u32,
    pub reason: Option<Named>,
    pub fields: Vec<PlainField>,
    /// Where its groups are, which tell the objects that are free.
    pub groups: u64,
}

impl Pool {
    pub fn into_stats(self, peak_objects: u64) -> PoolStats {
        let reason = self.reason.map(|named| named.0);
        PoolStats {
            id: self.id,
            sites: self.sites,
            blocks: self.blocks,
            object_bytes: self.object_bytes.into(),
            stride_bytes: self.stride_bytes.into(),
            record_bytes: self.record_bytes.into(),
            peak_objects,
            state: reason.map_or(State::Compressed, |_| State::Wide),
            compressions: self.compressions,
            expansions: self.expansions,
            widenings: self.widenings,
            reason,
            explanation: reason.map(Reason::explanation),
            fields: self.fields.iter().map(|it| (&it.0).into()).collect(),
        }
    }
}

/// A field's own serialisation is for plans. It needs a format with names, and leaves out its place.
#[derive(Serialize, Deserialize)]
pub struct PlainField(#[serde(with = "FieldForm")] pub Field);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Field")]
struct FieldForm {
    offset: u16,
    size: u8,
    #[serde(with = "EncodingForm")]
    encoding: Encoding,
    record_offset: u16,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Encoding")]
enum EncodingForm {
    Constant {
        value: u64,
    },
    Narrow {
        bytes: u8,
        signed: bool,
    },
    Index {
        target: u16,
        bytes: u8,
        outliers: bool,
    },
    Window,
    Raw,
    Palette {
        palette: u8,
    },
    Hop {
        target: u16,
        usual: Option<i8>,
    },
}

/// `value` as a note.
pub fn note(value: &impl Serialize) -> Vec<u8> {
    let mut note = postcard::to_extend(value, vec![0; 4]).expect("a note is plain data");
    let len = note.len() as u32 - 4;
    note[..4].copy_from_slice(&len.to_le_bytes());
    note
}
