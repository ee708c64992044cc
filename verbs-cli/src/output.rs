//! Printing. Results go to the standard output, and all else to the standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};

/// Prints a line of the result. A reader that has left, as `head` does, is no error.
pub fn line(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the output"),
    }
}

/// Prints the result as one JSON document.
pub fn json(value: &impl serde::Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

/// Prints a line for the user that is not part of the result.
pub fn note(text: impl Display) {
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "{text}");
}

/// A line on a terminal that says what is going on, until this is dropped.
pub struct Progress(usize);

impl Progress {
    pub fn show(text: impl Display) -> Self {
        let text = if io::stderr().is_terminal() { text.to_string() } else { String::new() };
        let _ = write!(io::stderr(), "{text}");
        Self(text.len())
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.0 > 0 {
            let _ = write!(io::stderr(), "\r{:1$}\r", "", self.0);
        }
    }
}
