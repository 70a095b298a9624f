//! The format of `--stats`.

mod advice;
mod ledger;

use analysis::layout::{Encoding, Field};
use analysis::reason::Reason;
use emitter::PoolId;
use serde::{Deserialize, Serialize};

pub use advice::{ADVICE, Advice};
pub use ledger::{Ledger, Overhead, Seconds};

pub const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Stats {
    pub version: u32,
    /// The process that they are of: the launched one, or a daemon that it has left.
    pub process: u64,
    /// They were taken while it ran, and are not its last.
    pub running: bool,
    /// Accesses that the MMU stopped, but for those that only had a chunk converted.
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
    pub ledger: Ledger,
    pub pools: Vec<PoolStats>,
    /// The sites whose blocks were left to malloc, and took much of its memory.
    pub unpooled_blocks: Vec<UnpooledBlocks>,
    pub events: Vec<Event>,
    pub memory: Memory,
    /// The switches that the program has, and that are not set.
    pub advice: Vec<&'static Advice>,
    /// The process went on as a program that could not have the runtime.
    pub native_exec: Option<Exec>,
    /// The last `exec` that failed.
    pub failed_exec: Option<Exec>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Exec {
    pub program: String,
    /// A clause, such as "it is statically linked".
    pub cause: String,
}

/// Where the process's memory was. The parts may have had their peaks at different times.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Memory {
    /// When the stats were taken.
    #[serde(default)]
    pub rss_bytes: u64,
    pub peak_rss_bytes: u64,
    /// The pools' objects, at their wide size.
    pub pooled_bytes: u64,
    /// The most that glibc's malloc has had handed out.
    pub large_block_bytes: u64,
    /// Resident code and other mapped files.
    pub file_bytes: u64,
    /// The rest of the peak: stacks, static data, and what the program has mapped itself.
    pub own_mapping_bytes: u64,
    /// The largest peak of a child that has been waited for.
    pub child_peak_rss_bytes: u64,
    /// Only if little was pooled, and there is enough memory to speak of.
    pub mostly_in: Option<Place>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Place {
    LargeBlocks,
    OwnMappings,
    Files,
    Child,
}

impl Memory {
    /// How much is where most of the memory is, and words to follow "that much is".
    pub fn most(&self, follow_exec: bool) -> Option<(u64, &'static str)> {
        Some(match self.mostly_in? {
            Place::LargeBlocks => (
                self.large_block_bytes,
                "in large blocks from malloc, which were left alone",
            ),
            Place::OwnMappings => (self.own_mapping_bytes, "in the program's own mappings"),
            Place::Files => (self.file_bytes, "in code and other mapped files"),
            Place::Child if follow_exec => (self.child_peak_rss_bytes, "in a child process"),
            Place::Child => (
                self.child_peak_rss_bytes,
                "in a child process, which needs --follow-exec",
            ),
        })
    }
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
    /// Its sites allocate blocks, and its objects are their cells.
    pub blocks: Option<Blocks>,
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

/// It is a part of the board's format too.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Blocks {
    /// Without one, no cells were found, and the pool's objects are only a measure of its size.
    pub cell_bytes: Option<usize>,
    pub header_bytes: usize,
}

#[derive(Serialize)]
pub struct UnpooledBlocks {
    pub site: String,
    /// About what they added to the heap's peak.
    pub bytes: u64,
    pub reason: Reason,
    pub explanation: &'static str,
}

/// What a pool has, such as "1000 cells of 24 bytes in blocks".
pub fn describe_contents(blocks: Option<Blocks>, count: &str, object_bytes: u64) -> String {
    match blocks.map(|it| it.cell_bytes) {
        None => format!("{count} objects of {object_bytes} bytes"),
        Some(Some(_)) => format!("{count} cells of {object_bytes} bytes in blocks"),
        Some(None) => "a block without cells".into(),
    }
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
    /// A constant's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<u64>,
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
            Encoding::Palette { .. } => ("palette", None),
            Encoding::Hop { target, .. } => ("hop", Some(target)),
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
            value: (field.bytes() == 0).then(|| field.constant()),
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
