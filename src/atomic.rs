//! Writing a file so that it holds either its old contents or all of the new.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;

/// Replaces the file at `path`, through any symbolic link. It gets exactly `mode` if one is given;
/// otherwise an old file keeps its mode and a new one follows the umask.
pub fn write(path: &Path, contents: &[u8], mode: Option<u32>) -> anyhow::Result<()> {
    replace(path, contents, mode).with_context(|| format!("cannot write {}", path.display()))
}

fn replace(path: &Path, contents: &[u8], mode: Option<u32>) -> io::Result<()> {
    let (target, old_permissions) = match fs::metadata(path) {
        Ok(old) if old.is_file() => (path.canonicalize()?, Some(old.permissions())),
        // Renaming over a pipe or /dev/stdout would replace the node instead of feeding it.
        Ok(_) => return fs::write(path, contents),
        Err(_) => (std::path::absolute(path)?, None),
    };
    let mut file = tempfile::Builder::new()
        .prefix(".ptrpress")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(target.parent().unwrap_or(&target))
        // The temporary file's name would only distract from the cause.
        .map_err(|error| error.kind())?;
    if let Some(permissions) = mode.map(Permissions::from_mode).or(old_permissions) {
        file.as_file().set_permissions(permissions)?;
    }
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(target)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_mode_and_the_link() {
        let folder = tempfile::tempdir().unwrap();
        let (file, link) = (folder.path().join("file"), folder.path().join("link"));
        write(&file, b"old", Some(0o751)).unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        write(&link, b"new", None).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o751);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}
