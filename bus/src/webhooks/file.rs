//! A node's own copy of the definitions: one sealed record.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tokio::sync::OwnedMutexGuard;

use crate::model::{Error, ErrorKind, Result, names};

const MAX_BYTES: u64 = 64 * 1024 * 1024;

async fn on_file<T: Send + 'static>(
    verb: &str,
    path: &Path,
    act: impl FnOnce(PathBuf) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let owned = path.to_owned();
    let result = tokio::task::spawn_blocking(|| act(owned)).await.unwrap_or_else(|error| Err(error.into()));
    result.map_err(|error| Error::new(ErrorKind::Io, format!("cannot {verb} {}: {error}", path.display())))
}

pub(super) async fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    on_file("read", path, |path| {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Ok(size) if size as u64 > MAX_BYTES => Err(io::Error::other("it has over 64 MiB")),
            result => result.map(|_| Some(bytes)),
        }
    })
    .await
}

/// Leaves the old file or the new one, whenever the process dies.
///
/// The write goes on if the future is dropped, and so keeps `turn` itself: it must not land on a later one.
pub(super) async fn write(path: &Path, record: Bytes, turn: OwnedMutexGuard<()>) -> Result<()> {
    on_file("write", path, move |path| {
        let _turn = turn;
        let draft = path.with_extension(format!("{}.tmp", names::random_id()));
        let written = File::create_new(&draft).and_then(|mut file| {
            file.write_all(&record)?;
            file.sync_all()?;
            fs::rename(&draft, &path)
        });
        written.inspect_err(|_| drop(fs::remove_file(&draft)))
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_write_that_nobody_awaits_keeps_its_turn() {
        let (folder, turns) = (tempfile::tempdir().unwrap(), Arc::new(tokio::sync::Mutex::new(())));
        let path = folder.path().join("webhooks.json");
        let _ = write(&path, "old".into(), turns.clone().lock_owned().await).now_or_never();
        let _next = turns.lock().await;
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
    }
}
