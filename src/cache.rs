//! What earlier analyses have left: each file's summaries, and each program's plan.
//!
//! The cache only saves time, so an entry that cannot be read or written is passed over.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

pub struct Entry(Option<PathBuf>);

impl Entry {
    /// The entry of a `kind` for whatever `key` stands for.
    pub fn new(kind: &str, key: &[u8]) -> Entry {
        let path = || {
            let home = || Some(Path::new(&std::env::var_os("HOME")?).join(".cache"));
            let root = std::env::var_os("XDG_CACHE_HOME")
                .filter(|root| !root.is_empty())
                .map(PathBuf::from)
                .or_else(home)
                .filter(|root| root.is_absolute())?;
            // Another build of ptrpress may analyse otherwise, whatever its version says.
            let own = fs::metadata("/proc/self/exe").ok()?;
            let (size, time, digest) = (own.size(), own.mtime(), Sha256::digest(key));
            Some(root.join(format!("ptrpress/{size:x}.{time:x}-{digest:x}.{kind}")))
        };
        Entry(path())
    }

    /// The contents, if they still have the digest that ends them.
    pub fn read(&self) -> Option<Vec<u8>> {
        let mut contents = fs::read(self.0.as_ref()?).ok()?;
        let digest = contents.split_off(contents.len().checked_sub(Sha256::output_size())?);
        (digest == Sha256::digest(&contents)[..]).then_some(contents)
    }

    pub fn write(&self, mut contents: Vec<u8>) {
        if let Some(path) = &self.0
            && let Some(Ok(())) = path.parent().map(fs::create_dir_all)
        {
            contents.extend(Sha256::digest(&contents));
            let _ = crate::atomic::write(path, &contents, None);
        }
    }
}
