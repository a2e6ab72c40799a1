//! How a command ends, and with which exit code.

use std::process::ExitCode;

use liftmq::ErrorKind;

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Failure {
    /// The command line is wrong, and would be on any cluster.
    Usage(String),
    Failed(String),
    /// Whoever read stdout has seen enough.
    PipeClosed,
}

impl Failure {
    pub fn report(self) -> ExitCode {
        let (text, code) = match self {
            Self::Usage(text) => (text, 2),
            Self::Failed(text) => (text, 1),
            Self::PipeClosed => return ExitCode::SUCCESS,
        };
        note!("error: {text}");
        ExitCode::from(code)
    }
}

pub fn failed<T>(text: impl Into<String>) -> Result<T> {
    Err(Failure::Failed(text.into()))
}

pub fn usage<T>(text: impl Into<String>) -> Result<T> {
    Err(Failure::Usage(text.into()))
}

impl From<liftmq::Error> for Failure {
    fn from(error: liftmq::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidInput => Self::Usage(error.to_string()),
            ErrorKind::NoNameServer => Self::Failed(format!(
                "{error}. Name one with -n HOST:PORT, or run a local cluster with `liftmq serve`"
            )),
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<liftmq::SendError> for Failure {
    fn from(error: liftmq::SendError) -> Self {
        liftmq::Error::from(error).into()
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}
