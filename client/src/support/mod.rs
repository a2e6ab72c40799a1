//! Small tools that know nothing of RocketMQ.

mod by_pointer;
pub(crate) mod clock;
pub(crate) mod lock;
pub(crate) mod locked_file;
mod on_path;
pub(crate) mod panic;
pub(crate) mod search;
pub(crate) mod spare_buffers;
mod tasks;
mod timer;

pub(crate) use by_pointer::ByPointer;
pub(crate) use lock::{Mutex, MutexGuard};
pub(crate) use on_path::OnPath;
pub(crate) use tasks::Tasks;
pub(crate) use timer::{Deadline, Timer};
