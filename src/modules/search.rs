//! Where the loader would find a library, by the rules of ld.so(8).

use std::ffi::{CStr, OsStr};
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use lifter::Linkage;
use object::LittleEndian as LE;
use object::{U32, pod};

/// Debian's and Fedora's.
const DEFAULT_FOLDERS: &str =
    "/lib/x86_64-linux-gnu:/usr/lib/x86_64-linux-gnu:/lib64:/usr/lib64:/lib:/usr/lib";
/// `struct cache_file_new` and `struct file_entry_new`, in glibc's `dl-cache.h`.
const CACHE_MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const CACHE_HEADER_BYTES: usize = 48;
type CacheEntry = [U32<LE>; 6];
const FLAGS_OF_X86_64: u32 = 0x303;

/// The folders that one file gives for its libraries.
#[derive(Clone, Default)]
pub struct Folders {
    /// Its `DT_RPATH`, then those of the files that have led to it.
    inherited: Vec<PathBuf>,
    runpath: Option<Vec<PathBuf>>,
}

impl Folders {
    /// Those of the file at `path`, which the one with these folders has loaded.
    pub fn of_next(&self, path: &Path, linkage: &Linkage) -> Folders {
        let origin = path.parent().unwrap_or(path);
        let rpath = linkage.rpath.filter(|_| linkage.runpath.is_none());
        let mut inherited = rpath.map_or(Vec::new(), |it| folders(it, origin));
        inherited.extend_from_slice(&self.inherited);
        Folders {
            inherited,
            runpath: linkage.runpath.map(|it| folders(it, origin)),
        }
    }
}

pub struct Search {
    environment: Vec<PathBuf>,
    cache: Vec<u8>,
}

impl Search {
    pub fn new(program: &Path) -> Search {
        let list = std::env::var_os("LD_LIBRARY_PATH").filter(|it| !it.is_empty());
        let origin = program.parent().unwrap_or(program);
        Search {
            environment: list.map_or(Vec::new(), |it| folders(&it.into_vec(), origin)),
            cache: fs::read("/etc/ld.so.cache").unwrap_or_default(),
        }
    }

    /// The files that may be the library, in order.
    pub fn candidates(&self, name: &[u8], own: &Folders) -> Vec<PathBuf> {
        let file = Path::new(OsStr::from_bytes(name));
        if name.contains(&b'/') {
            return vec![file.into()];
        }
        let inherited = own.inherited.iter().filter(|_| own.runpath.is_none());
        let given = (inherited.chain(&self.environment)).chain(own.runpath.iter().flatten());
        let defaults = std::env::split_paths(DEFAULT_FOLDERS).map(|it| it.join(file));
        let all = (given.map(|it| it.join(file)).chain(self.cached(name))).chain(defaults);
        all.filter(|it| it.exists()).collect()
    }

    /// The build for any processor, where there are several.
    fn cached(&self, name: &[u8]) -> Option<PathBuf> {
        let count = u32::from_le_bytes(*self.cache.strip_prefix(CACHE_MAGIC)?.first_chunk()?);
        let entries = self.cache.get(CACHE_HEADER_BYTES..)?;
        let (entries, _) = pod::slice_from_bytes::<CacheEntry>(entries, count as usize).ok()?;
        let text = |at: u32| CStr::from_bytes_until_nul(self.cache.get(at as usize..)?).ok();
        entries.iter().find_map(|it| match it.map(|it| it.get(LE)) {
            [FLAGS_OF_X86_64, key, value, _, 0, 0] if text(key)?.to_bytes() == name => {
                Some(OsStr::from_bytes(text(value)?.to_bytes()).into())
            }
            _ => None,
        })
    }
}

fn folders(list: &[u8], origin: &Path) -> Vec<PathBuf> {
    let expand = |folder: &[u8]| {
        let rest = (folder.strip_prefix(b"$ORIGIN")).or(folder.strip_prefix(b"${ORIGIN}"));
        let start = rest.map_or(&[][..], |_| origin.as_os_str().as_bytes());
        OsStr::from_bytes(&[start, rest.unwrap_or(folder)].concat()).into()
    };
    list.split(|&it| it == b':').map(expand).collect()
}
