//! The `kmirror` command.

mod arguments;
mod check;
mod clone;
mod demo;
mod describe;
mod dump_log;
mod export;
mod logging;
mod manual;
mod mirrors;
mod output;
mod ready;
mod remote;
mod report;
mod run;
mod systemd;
mod user;
mod verify;
mod watch;
mod wording;

use std::process::ExitCode;

use arguments::{Arguments, Command};
use clap::Parser;

fn main() -> ExitCode {
    kmirror_engine::explain_bus_errors();
    let outcome = match Arguments::parse().command {
        Command::Demo => demo::demo(),
        Command::Run(arguments) => run::run(arguments),
        Command::Check(arguments) => check::check(&arguments),
        Command::Create(arguments) => mirrors::create(arguments),
        Command::Alter(arguments) => mirrors::alter(arguments),
        Command::Add(arguments) => mirrors::add(arguments),
        Command::Pause(arguments) => mirrors::set_paused(arguments, true),
        Command::Resume(arguments) => mirrors::set_paused(arguments, false),
        Command::Recover(arguments) => mirrors::recover(arguments),
        Command::Failover(arguments) => mirrors::failover(arguments),
        Command::Promote(arguments) => mirrors::promote(arguments),
        Command::Delete(arguments) => mirrors::delete(arguments),
        Command::List(arguments) => mirrors::list(&arguments),
        Command::Describe(arguments) if arguments.watch => watch::watch(arguments),
        Command::Describe(arguments) => describe::describe(arguments),
        Command::Ready(arguments) => ready::ready(arguments),
        Command::Verify(arguments) => verify::verify(arguments),
        Command::Clone(arguments) => clone::clone(&arguments),
        Command::User(command) => user::user(command),
        Command::Export(arguments) => export::export(arguments),
        Command::DumpLog(arguments) => dump_log::dump_log(&arguments),
        Command::Completions { shell } => manual::completions(shell),
        Command::ManPages { to } => manual::man_pages(&to),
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
            output::complain(&format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Runs `work` on a runtime of its own, on this thread.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
