//! The offset file of a broadcast consumer: versioned JSON, replaced atomically.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use liftmq_remoting::protocol::MessageQueue;
use serde::{Deserialize, Serialize};

use crate::model::{Error, ErrorKind, Result};
use crate::support::locked_file::{LockedFile, parse_versioned};

const VERSION: u32 = 1;

pub(super) type Table = BTreeMap<MessageQueue, u64>;

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    group: String,
    offsets: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
struct Row {
    topic: String,
    broker: String,
    queue: i32,
    offset: u64,
}

pub(super) struct OffsetFile {
    path: PathBuf,
    group: String,
    file: Option<LockedFile>,
}

impl OffsetFile {
    pub fn open(path: PathBuf, group: String) -> Result<(Self, Table)> {
        let failed = |error: io::Error| io_error(&path, &error);
        let file = LockedFile::open(&path, "consumer").map_err(failed)?;
        let table = match file.read().map_err(failed)? {
            None => Table::new(),
            Some(text) => parse(&text, &group).map_err(|flaw| {
                let text = format!("the offset file {} {flaw}. It was left as it is; mend it, or move it away to start afresh", path.display());
                Error::new(ErrorKind::Corrupt, text)
            })?,
        };
        Ok((Self { path, group, file: Some(file) }, table))
    }

    pub fn save(&self, table: &Table) -> Result<()> {
        let row = |(queue, offset): (&MessageQueue, &u64)| Row {
            topic: queue.topic.clone(),
            broker: queue.broker_name.clone(),
            queue: queue.queue_id,
            offset: *offset,
        };
        let contents = Contents {
            version: VERSION,
            group: self.group.clone(),
            offsets: table.iter().map(row).collect(),
        };
        let write = || {
            let file = self.file.as_ref().ok_or_else(|| io::Error::other("the consumer has shut down"))?;
            file.replace(&serde_json::to_vec_pretty(&contents)?)
        };
        write().map_err(|error| io_error(&self.path, &error))
    }

    pub fn release(&mut self) {
        self.file = None;
    }
}

fn parse(text: &[u8], group: &str) -> Result<Table, String> {
    let contents: Contents = parse_versioned(text, VERSION)?;
    if contents.group != group {
        return Err(format!("belongs to group {:?}, not {group:?}", contents.group));
    }
    if let Some(row) = contents.offsets.iter().find(|row| i64::try_from(row.offset).is_err()) {
        return Err(format!("is damaged: offset {} is out of range", row.offset));
    }
    let entry = |row: Row| {
        (MessageQueue { topic: row.topic, broker_name: row.broker, queue_id: row.queue }, row.offset)
    };
    Ok(contents.offsets.into_iter().map(entry).collect())
}

fn io_error(path: &Path, error: &io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot use the offset file {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must go on reading this.
    const VERSION_1: &str =
        r#"{"version":1,"group":"g","offsets":[{"topic":"t","broker":"b","queue":2,"offset":7}]}"#;

    #[test]
    fn reads_version_1_and_what_it_writes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("offsets.json");
        std::fs::write(&path, VERSION_1).unwrap();
        let (mut file, mut table) = OffsetFile::open(path.clone(), "g".into()).unwrap();
        let queue = MessageQueue { topic: "t".into(), broker_name: "b".into(), queue_id: 2 };
        assert_eq!(table.insert(queue, 9), Some(7));
        file.save(&table).unwrap();

        let busy = OffsetFile::open(path.clone(), "g".into()).err().unwrap();
        assert!(busy.to_string().contains("another consumer"), "{busy}");
        file.release();
        assert_eq!(OffsetFile::open(path, "g".into()).unwrap().1, table);
    }

    #[test]
    fn says_why_a_file_cannot_be_used() {
        let newer = VERSION_1.replace(":1,", ":2,");
        for (text, group, flaw) in
            [(&VERSION_1[..40], "g", "damaged"), (&newer, "g", "version 2"), (VERSION_1, "h", "belongs")]
        {
            assert!(parse(text.as_bytes(), group).unwrap_err().contains(flaw));
        }
    }
}
