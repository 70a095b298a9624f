//! What the launcher tells the runtime.
//!
//! It adds exactly two variables to the end of the environment, which the runtime removes before
//! the program can see them: [`PRELOAD`] and [`VARIABLE`].

use std::ffi::CString;

use analysis::site::Site;
use emitter::{Pass, Tier};
use serde::{Deserialize, Serialize};

use crate::program;

pub const PRELOAD: &[u8] = b"LD_PRELOAD=";
/// Holds a [`Config`] as JSON.
pub const VARIABLE: &[u8] = b"PTRPRESS_RUN=";
pub const DEFAULT_THRESHOLD: u64 = 4 << 20;

/// How much longer than natively a run may take.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum MaxSlowdown {
    Percent(f64),
    Off,
}

impl Default for MaxSlowdown {
    fn default() -> Self {
        Self::Percent(25.0)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    #[default]
    Dynamic,
    Pool,
    Static,
}

/// Paths are absolute, since the program may change directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub mode: Mode,
    pub threshold: u64,
    pub max_slowdown: MaxSlowdown,
    pub short_indices: bool,
    /// No field has 3 bytes.
    #[serde(default)]
    #[doc(hidden)]
    pub long_indices: bool,
    pub exclude: Vec<Site>,
    pub verbose: bool,
    pub stats: Option<CString>,
    pub save_plan: Option<CString>,
    pub dump_code: Option<CString>,
    pub perf_map: bool,
    pub follow_exec: bool,
    /// Has no effect: the launched process stays compressed through every `exec`, `env`'s too.
    pub through_env: bool,
    pub stress: Option<u64>,
    pub disabled_passes: Vec<Pass>,
    /// Gives every access this tier, however often it runs.
    #[doc(hidden)]
    pub tier: Option<Tier>,
    /// How many regions may be optimised.
    pub fuel: Option<u64>,
    pub wrong_offset: bool,
    /// The process that the launcher became.
    pub process: u64,
    /// The open file that holds the runtime.
    pub image: u64,
    /// An open file that counts as the rest of that one, and holds only the plan.
    #[doc(hidden)]
    pub plan_file: Option<u64>,
    /// Where a plan starts in the image.
    pub plan_at: Option<usize>,
    /// The plan gives layouts and accesses, and not only which sites share a pool.
    pub planned_layouts: bool,
}

impl Config {
    /// The bytes of an index, until its pool outgrows them.
    #[doc(hidden)]
    pub fn index_bytes(&self) -> u8 {
        match (self.short_indices, self.long_indices) {
            (true, _) => 2,
            (_, true) => 4,
            _ => 3,
        }
    }

    pub(crate) fn wants_report(&self) -> bool {
        self.verbose || self.stats.is_some() || self.save_plan.is_some()
    }

    /// The two variables. The last `LD_PRELOAD` is the one that the loader obeys, so ours carries
    /// on the user's, and the user's own entry stays as it is.
    pub fn environment(&self, user_preload: &[u8]) -> [CString; 2] {
        // The loader matches names as text, so spell one that no program will `dlopen`.
        let path = format!("/proc/self/fd/./{}:", self.image);
        let json = serde_json::to_vec(self).expect("a config is plain data");
        let (before, underneath) = user_preload.split_at(program::first_allocator(user_preload));
        [
            [PRELOAD, before, b":", path.as_bytes(), underneath].concat(),
            [VARIABLE, &json].concat(),
        ]
        .map(|entry| CString::new(entry).expect("neither JSON nor a variable has a NUL"))
    }
}
