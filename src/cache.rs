//! What earlier launches have left: each file's summaries, each program's plan, and a copy of the runtime.
//!
//! The cache only saves time, so an entry that cannot be read or written is passed over.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::libc;
use nix::unistd::geteuid;
use sha2::{Digest, Sha256};

/// When a frozen entry claims to have been modified. Any write to it changes that.
const SEAL: SystemTime = SystemTime::UNIX_EPOCH;
/// Another build's entries go when nothing has read them for this long.
const UNUSED_FOR: Duration = Duration::from_secs(30 * 24 * 60 * 60);

pub struct Entry(Option<PathBuf>);

/// What the names of this build's entries start with. Another may analyse otherwise, whatever its version says.
fn build() -> Option<String> {
    let own = fs::metadata("/proc/self/exe").ok()?;
    Some(format!("{:x}.{:x}-", own.size(), own.mtime()))
}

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
            Some(root.join(format!(
                "ptrpress/{}{:x}.{kind}",
                build()?,
                Sha256::digest(key)
            )))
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
        if let Some((path, _)) = self.place() {
            contents.extend(Sha256::digest(&contents));
            let _ = crate::atomic::write(path, &contents, None);
        }
    }

    /// A *frozen* entry is code, of which a launch has no time to take a digest. So it has to be the user's own, and
    /// unchanged since it was written.
    pub fn open_frozen(&self, len: usize) -> Option<File> {
        let file = (OpenOptions::new().read(true))
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(self.0.as_ref()?)
            .ok()?;
        let it = file.metadata().ok()?;
        let expected = (geteuid().as_raw(), libc::S_IFREG | 0o444, len as u64, SEAL);
        ((it.uid(), it.mode(), it.size(), it.modified().ok()?) == expected).then_some(file)
    }

    /// A build does this once, which makes it the time to clear away what others have left.
    pub fn write_frozen(&self, fill: impl FnOnce(&mut File) -> io::Result<()>) {
        let Some((path, folder)) = self.place() else {
            return;
        };
        let write = || -> io::Result<()> {
            let mut temporary = tempfile::NamedTempFile::new_in(folder)?;
            let file = temporary.as_file_mut();
            fill(file)?;
            file.set_permissions(fs::Permissions::from_mode(0o444))?;
            file.set_modified(SEAL)?;
            file.sync_all()?;
            temporary.persist(path)?;
            prune(folder)
        };
        let _ = write();
    }

    /// Its path, and its folder, which is made if need be. Under `sudo -E`, that would be root's in another's home.
    fn place(&self) -> Option<(&Path, &Path)> {
        let path = self.0.as_ref()?;
        let folder = path.parent()?;
        let owner = folder.ancestors().find_map(|it| it.metadata().ok())?.uid();
        (owner == 0 || !geteuid().is_root()).then_some(())?;
        fs::create_dir_all(folder).ok().map(|()| (&**path, folder))
    }
}

fn prune(folder: &Path) -> io::Result<()> {
    let own = build().unwrap_or_default();
    let is_of_another_build = |name: &str| {
        let digest = name.rsplit(['-', '.']).nth(1);
        !name.starts_with(&own) && digest.is_some_and(|it| it.len() == 2 * Sha256::output_size())
    };
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let unused_for = entry.metadata()?.accessed()?.elapsed().unwrap_or_default();
        if unused_for > UNUSED_FOR && entry.file_name().to_str().is_some_and(is_of_another_build) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
