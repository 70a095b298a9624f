//! The ways of running the program that a comparison sets side by side.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use runtime::stats::Advice;
use serde::Serialize;

use super::Args;
use super::scan::Point;
use crate::run::{Mode, Tuning};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Native,
    PoolOnly,
    Compressed,
    /// Compressed, with the switches that put the program's objects on malloc.
    Advised,
    Peer,
    Also,
}

impl Kind {
    /// What another allocator does to the program is shown, but is no failure of ours.
    pub fn must_match(self) -> bool {
        !matches!(self, Self::Peer | Self::Advised)
    }
}

#[derive(Clone)]
pub struct Variant {
    pub name: String,
    pub kind: Kind,
    /// The options of `ptrpress run`, for a variant that goes through it.
    pub run_options: Option<Vec<OsString>>,
    pub environment: Vec<(OsString, OsString)>,
    pub command: Vec<OsString>,
}

impl Variant {
    pub fn plain(name: &str, kind: Kind, command: Vec<OsString>) -> Self {
        Self {
            name: name.to_owned(),
            kind,
            run_options: None,
            environment: Vec::new(),
            command,
        }
    }

    /// This variant with the switches on, if there are any.
    pub fn advised(&self, advice: &[&Advice]) -> Option<Self> {
        let switches = advice
            .iter()
            .map(|it| (it.variable.into(), it.value.into()));
        let mut advised = Self {
            kind: Kind::Advised,
            environment: switches.collect(),
            ..self.clone()
        };
        advised.name = format!("{} with {}", self.name, advised.switches()?);
        Some(advised)
    }

    /// An advised variant's variables, as a shell would set them.
    pub fn switches(&self) -> Option<String> {
        let show = |(name, value): &(OsString, OsString)| {
            format!("{}={}", name.display(), value.display())
        };
        let words: Vec<String> = self.environment.iter().map(show).collect();
        (self.kind == Kind::Advised && !words.is_empty()).then(|| words.join(" "))
    }
}

/// Native comes first: the others are checked against its output. An advised variant joins them
/// once a run has shown what the program is, which may be behind any wrapper.
pub fn list(args: &Args, point: &Point) -> anyhow::Result<Vec<Variant>> {
    let command: Vec<OsString> = args.command.iter().map(|word| point.fill(word)).collect();
    let program = |name, kind| Variant::plain(name, kind, command.clone());
    let mut pool_only = args.tuning.clone();
    pool_only.mode = Some(Mode::Pool);
    let through_run = |name, kind, tuning: &Tuning| Variant {
        run_options: Some(tuning.to_args()),
        ..program(name, kind)
    };
    let mut variants = vec![
        program("native", Kind::Native),
        through_run("pool-only", Kind::PoolOnly, &pool_only),
        through_run("compressed", Kind::Compressed, &args.tuning),
    ];
    for peer in PEERS.iter().filter(|_| args.peers) {
        variants.extend(peer.environment().map(|environment| Variant {
            environment,
            ..program(peer.name, Kind::Peer)
        }));
    }
    for also in &args.also {
        let words = shlex::bytes::split(also.as_bytes()).filter(|words| !words.is_empty());
        let words =
            words.with_context(|| format!("--also {also:?} is empty or has an unclosed quote"))?;
        let fill = |word| point.fill(OsString::from_vec(word));
        let mut words: Vec<_> = words.into_iter().map(fill).collect();
        if words.len() == 1 {
            words.extend_from_slice(&command[1..]);
        }
        variants.push(Variant::plain(&also.to_string_lossy(), Kind::Also, words));
    }
    Ok(variants)
}

pub fn missing_peers() -> impl Iterator<Item = &'static str> {
    let missing = PEERS.iter().filter(|peer| peer.library().is_none());
    missing.map(|peer| peer.name)
}

/// An allocator that a user could preload instead of running ptrpress.
struct Peer {
    name: &'static str,
    files: &'static [&'static str],
    /// Each gets huge pages where it offers them, since ptrpress may use them too.
    huge_pages: Option<(&'static str, &'static str)>,
}

const PEERS: [Peer; 3] = [
    Peer {
        name: "mimalloc",
        files: &["libmimalloc.so.3", "libmimalloc.so.2"],
        huge_pages: Some(("MIMALLOC_LARGE_OS_PAGES", "1")),
    },
    Peer {
        name: "jemalloc",
        files: &["libjemalloc.so.2"],
        huge_pages: Some(("MALLOC_CONF", "thp:always")),
    },
    Peer {
        name: "tcmalloc",
        files: &["libtcmalloc_minimal.so.4", "libtcmalloc.so.4"],
        huge_pages: None,
    },
];

const LIBRARY_FOLDERS: [&str; 5] = [
    "/usr/local/lib64",
    "/usr/local/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
];

impl Peer {
    fn library(&self) -> Option<PathBuf> {
        let within = |folder| self.files.iter().map(move |it| Path::new(folder).join(it));
        let mut paths = LIBRARY_FOLDERS.into_iter().flat_map(within);
        paths.find(|path| path.is_file())
    }

    fn environment(&self) -> Option<Vec<(OsString, OsString)>> {
        let mut preload = self.library()?.into_os_string();
        if let Some(users) = std::env::var_os("LD_PRELOAD") {
            preload.extend([":".into(), users]);
        }
        let mut environment = vec![("LD_PRELOAD".into(), preload)];
        if let Some((name, value)) = self.huge_pages {
            environment.push((name.into(), value.into()));
        }
        Some(environment)
    }
}
