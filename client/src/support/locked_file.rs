//! A small file that one process at a time keeps its state in, and replaces atomically.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

const MAX_FILE_BYTES: u64 = 64 * 1024 * 1024;

pub(crate) struct LockedFile {
    path: PathBuf,
    /// The lock is on a file of its own, since each save replaces the other.
    lock: File,
}

impl LockedFile {
    /// `user` says what else might hold the lock, such as `consumer`.
    pub fn open(path: &Path, user: &str) -> io::Result<Self> {
        fs::create_dir_all(folder_of(path))?;
        let lock = File::create(path_with(path, ".lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other(format!("another {user} is using it")),
            TryLockError::Error(error) => error,
        })?;
        Ok(Self { path: path.into(), lock })
    }

    /// Nothing if it has never been written.
    pub fn read(&self) -> io::Result<Option<Vec<u8>>> {
        let mut text = Vec::new();
        match File::open(&self.path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut text)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(|_| Some(text)),
        }
    }

    pub fn replace(&self, contents: &[u8]) -> io::Result<()> {
        let draft = path_with(&self.path, ".tmp");
        let mut file = File::create(&draft)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(draft, &self.path)?;
        // Makes the rename durable, where a folder can be opened.
        File::open(folder_of(&self.path)).map_or(Ok(()), |folder| folder.sync_all())
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        // Unlock before closing: a child process that is being spawned holds a copy of the descriptor,
        // and would keep the lock.
        let _ = self.lock.unlock();
    }
}

/// Reads JSON whose member `version` has to be `expected`. An error goes on from the file's name.
pub(crate) fn parse_versioned<T: DeserializeOwned>(text: &[u8], expected: u32) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    // An editor may have added a byte-order mark.
    let text = text.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(text);
    let damaged = |error: serde_json::Error| format!("is damaged, or over {MAX_FILE_BYTES} bytes: {error}");
    let Versioned { version } = serde_json::from_slice(text).map_err(damaged)?;
    if version != expected {
        return Err(format!("has format version {version}, and this release reads {expected}"));
    }
    serde_json::from_slice(text).map_err(damaged)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn path_with(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
