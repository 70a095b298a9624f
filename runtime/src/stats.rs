//! The format of `--stats`.

use analysis::layout::{Encoding, Field};
use analysis::reason::Reason;
use emitter::PoolId;
use serde::Serialize;

pub const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Stats {
    pub version: u32,
    /// Accesses that the MMU stopped.
    pub faults: u64,
    /// Stops that the runtime had placed: misfits, system calls and patches without current code.
    pub traps: u64,
    pub functions_emitted: u64,
    /// Wrappers for the system calls that the program made, which touch no pool.
    pub system_calls_emitted: u64,
    pub code_bytes: u64,
    pub slow_accesses: u64,
    pub reason: Option<Reason>,
    pub explanation: Option<&'static str>,
    pub pools: Vec<PoolStats>,
    pub events: Vec<Event>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Compressed,
    Wide,
}

#[derive(Serialize)]
pub struct PoolStats {
    pub id: PoolId,
    pub sites: Vec<String>,
    pub object_bytes: usize,
    pub stride_bytes: usize,
    pub record_bytes: usize,
    pub peak_objects: u64,
    pub state: State,
    pub compressions: u32,
    pub expansions: u32,
    pub widenings: u32,
    pub reason: Option<Reason>,
    pub explanation: Option<&'static str>,
    pub fields: Vec<FieldStats>,
}

#[derive(Serialize)]
pub struct FieldStats {
    pub offset: u16,
    pub size: u8,
    pub encoding: &'static str,
    pub bytes: usize,
    pub record_offset: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<PoolId>,
    #[serde(skip)]
    pub detail: Encoding,
}

impl From<&Field> for FieldStats {
    fn from(field: &Field) -> Self {
        let (encoding, target) = match field.encoding {
            Encoding::Constant { .. } => ("constant", None),
            Encoding::Narrow { .. } => ("narrow", None),
            Encoding::Index { target, .. } => ("index", Some(target)),
            Encoding::Window => ("window", None),
            Encoding::Raw => ("raw", None),
        };
        let Field {
            offset,
            size,
            record_offset,
            ..
        } = *field;
        Self {
            offset,
            size,
            encoding,
            bytes: field.bytes(),
            record_offset,
            target,
            detail: field.encoding,
        }
    }
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Switch {
    Compress,
    Widen,
    Expand,
}

#[derive(Clone, Copy, Serialize)]
pub struct Event {
    pub seconds: f64,
    pub pool: PoolId,
    pub kind: Switch,
    /// For a widening, the word that had to change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<usize>,
}
