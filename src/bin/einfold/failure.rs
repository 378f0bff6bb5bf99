//! Why a command failed, and whose fault that is.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

/// The result of a command, or of a part of one.
pub type Outcome<T = ()> = Result<T, Failure>;

/// A message for stderr, sorted by exit status.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The user can fix it by changing an argument or a file.
    #[error("{0}")]
    BadInput(String),
    /// The machine is at fault, or einfold is.
    #[error("{0}")]
    Other(String),
    /// The reader of the output has gone, as `head` does. That needs no message.
    #[error("stdout was closed")]
    ClosedPipe,
}

impl Failure {
    pub fn bad_input(message: impl Display) -> Failure {
        Failure::BadInput(message.to_string())
    }

    /// The same failure, after the name of the file or the case that it concerns.
    pub fn about(self, subject: impl Display) -> Failure {
        match self {
            Failure::BadInput(message) => Failure::BadInput(format!("{subject}: {message}")),
            Failure::Other(message) => Failure::Other(format!("{subject}: {message}")),
            Failure::ClosedPipe => self,
        }
    }

    pub fn status(&self) -> u8 {
        match self {
            Failure::BadInput(_) => 2,
            Failure::Other(_) | Failure::ClosedPipe => 1,
        }
    }
}

impl From<einfold::Error> for Failure {
    fn from(error: einfold::Error) -> Failure {
        if error.is_bad_input() { Failure::BadInput(error.to_string()) } else { Failure::Other(error.to_string()) }
    }
}

/// Prints a line on stdout. Unlike `println!`, it does not panic on a closed pipe or a full disk.
pub fn say(line: impl Display) -> Outcome {
    let mut out = std::io::stdout().lock();
    writeln!(out, "{line}").and_then(|()| out.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => Failure::ClosedPipe,
        _ => Failure::Other(format!("stdout: {error}")),
    })
}

/// Prints a line on stderr, if that is possible.
pub fn note(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}
