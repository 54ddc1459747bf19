//! The `kmirror` command.

mod arguments;
mod describe;
mod output;
mod run;

use std::process::ExitCode;

use arguments::{Arguments, Command};
use clap::Parser;

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run(arguments) => run::run(arguments),
        Command::Describe(arguments) => describe::describe(arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // A reader such as `head` has seen enough.
        Err(error)
            if error.downcast_ref().is_some_and(|error: &std::io::Error| {
                error.kind() == std::io::ErrorKind::BrokenPipe
            }) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("kmirror: {}", output::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

/// Runs `work` on a runtime of its own, on this thread.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
