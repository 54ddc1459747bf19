//! Child processes: servers with a log, and commands that run to their end.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};

use crate::reaper::{self, Scratch};
use crate::wait::{wait_for, wait_until};

const TAIL_LINES: usize = 40;

/// A server. Dropping it kills it, and shows the end of its log if the test is failing.
pub(crate) struct Process {
    child: Child,
    log_path: PathBuf,
}

impl Process {
    /// Starts `command` with both of its outputs in a fresh file at `log_path`. An earlier log
    /// stays beside it, under a number.
    pub(crate) fn spawn(command: &mut Command, log_path: PathBuf) -> Self {
        if log_path.exists() {
            let mut names = (1..).map(|number| log_path.with_extension(format!("{number}.log")));
            let free = names.find(|name| !name.exists()).expect("there is no end to the numbers");
            fs::rename(&log_path, free).expect("keep the earlier log");
        }
        let log = File::create(&log_path).expect("create a log file");
        command.stdin(Stdio::null()).stdout(log.try_clone().expect("share a log file")).stderr(log);
        Self { child: reaper::spawn(command), log_path }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log_path).unwrap_or_default()).into_owned()
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("poll a child").is_none()
    }

    /// Waits for a whole log line that holds `text`, and returns what follows `text` on it.
    pub(crate) fn wait_for_line(&mut self, text: &str) -> String {
        let what = format!("{text:?} in {}", self.log_path.display());
        let probe = || {
            let running = self.is_running();
            let log = self.log();
            let rest = log.split_once(text).and_then(|(_, rest)| rest.split_once('\n'));
            assert!(running || rest.is_some(), "the process ended without {what}");
            rest.map(|(line, _)| line.to_owned())
        };
        wait_for(&what, probe, Option::is_some).expect("a line was accepted")
    }

    /// Sends `signal` and waits for the end.
    pub(crate) fn stop(&mut self, signal: Signal) -> ExitStatus {
        assert!(self.is_running(), "the writer of {} had already ended", self.log_path.display());
        self.signal(signal);
        wait_for_exit(&mut self.child)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("signal a child");
    }

    pub(crate) fn print_log_tail(&self) {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n");
        eprintln!("---- end of {} ----\n{tail}", self.log_path.display());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the child is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            self.print_log_tail();
        }
    }
}

/// A command that goes on until it is dropped.
pub struct Background {
    process: Process,
    _scratch: Scratch,
}

impl Background {
    /// Starts it.
    pub fn start(command: &mut Command) -> Self {
        let scratch = Scratch::create();
        Self { process: Process::spawn(command, scratch.path().join("output")), _scratch: scratch }
    }

    /// The whole lines that it has written so far, to either output.
    pub fn lines(&self) -> Vec<String> {
        let log = self.process.log();
        log.split_inclusive('\n').filter_map(|line| Some(line.strip_suffix('\n')?.into())).collect()
    }
}

fn wait_for_exit(child: &mut Child) -> ExitStatus {
    wait_until("a process to end", || child.try_wait().expect("poll a child").is_some());
    child.wait().expect("collect an exit status")
}

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    /// The exit status, or `None` after a signal.
    pub code: Option<i32>,
    /// Standard output.
    pub stdout: String,
    /// Standard error.
    pub stderr: String,
}

impl Outcome {
    /// Asserts that the command succeeded, and returns its standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "a command failed:\n{}\n{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts that the command exited with `code` and named `cause` on standard error.
    #[track_caller]
    pub fn assert_failure(&self, code: i32, cause: &str) {
        assert_eq!(self.code, Some(code), "{self:#?}");
        assert!(self.stderr.contains(cause), "expected {cause:?} in {self:#?}");
    }
}

/// Runs a command to its end, however long that takes.
pub fn run(command: &mut Command) -> Outcome {
    capture(command, |child| child.wait().expect("wait for a command"))
}

/// Runs a command that must end within [`crate::PATIENCE`].
pub fn run_briefly(command: &mut Command) -> Outcome {
    capture(command, wait_for_exit)
}

fn capture(command: &mut Command, wait: fn(&mut Child) -> ExitStatus) -> Outcome {
    // Files rather than pipes, so that nothing has to drain them while we wait.
    let files = [(); 2].map(|()| tempfile::tempfile().expect("create an output file"));
    let [stdout, stderr] = files.each_ref().map(|file| file.try_clone().expect("share a file"));
    let status =
        wait(&mut reaper::spawn(command.stdin(Stdio::null()).stdout(stdout).stderr(stderr)));
    let [stdout, stderr] = files.map(|mut file| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).expect("read a command's output");
        String::from_utf8_lossy(&bytes).into_owned()
    });
    Outcome { code: status.code(), stdout, stderr }
}

/// Writes a Java properties file. Of two equal keys, the later one counts.
pub(crate) fn write_properties(path: &Path, properties: &[(impl Display, impl Display)]) {
    let text: String = properties.iter().map(|(key, value)| format!("{key}={value}\n")).collect();
    fs::write(path, text).expect("write a properties file");
}
