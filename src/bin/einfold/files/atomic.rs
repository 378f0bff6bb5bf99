//! Output that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::failure::{Failure, Outcome};

/// Checks that `path` names a place for a file.
pub fn check(path: &Path) -> Outcome {
    if path.is_dir() {
        return Err(Failure::bad_input("it is a directory"));
    }
    if !folder(path).is_dir() {
        return Err(Failure::bad_input(format!("there is no directory {}", folder(path).display())));
    }
    Ok(())
}

/// Lets `write` fill a temporary file, which then replaces `path` in one step. A device or a pipe is written directly.
pub fn write_whole(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Outcome {
    let replace = || {
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return write(&mut File::options().write(true).open(path)?);
        }
        // A symbolic link keeps pointing at the result.
        let target = fs::canonicalize(path).unwrap_or_else(|_| PathBuf::from(path));
        let create = |path: &Path| File::create_new(path);
        let mut temporary = tempfile::Builder::new().prefix(".einfold-").make_in(folder(&target), create)?;
        if let Some(existing) = existing {
            temporary.as_file().set_permissions(existing.permissions())?;
        }
        write(temporary.as_file_mut())?;
        temporary.as_file().sync_all()?;
        temporary.persist(target).map(drop).map_err(|failure| failure.error)
    };
    replace().map_err(|error| Failure::Other(format!("cannot write {}: {error}", path.display())))
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
