//! Clean-up that needs no destructor, since statics have none and SIGKILL runs none.
//!
//! Every child joins one process group. A shell outside that group reads a pipe that only this
//! process can write to. When the pipe closes, it kills the group and removes the directories.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use tempfile::TempDir;

const SCRIPT: &str = r#"
directories=$(cat)
kill -s KILL -- "-$1"
printf '%s\n' "$directories" | while IFS= read -r directory; do
  # A process that is still dying can add a file under the first attempt.
  rm -rf -- "$directory" || { sleep 1; rm -rf -- "$directory"; }
done
"#;

struct Reaper {
    /// Keeps the process group in existence while it has no other member.
    group_leader: Child,
    shell: Child,
}

static REAPER: LazyLock<Reaper> = LazyLock::new(|| {
    let group_leader = spawn_waiter(&mut Command::new("cat"));
    let group = group_leader.id().to_string();
    let shell = spawn_waiter(Command::new("sh").args(["-c", SCRIPT, "reaper", &group]));
    Reaper { group_leader, shell }
});

/// Starts a reader of our pipe in a group of its own, out of the reach of Ctrl-C.
fn spawn_waiter(command: &mut Command) -> Child {
    command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    command.spawn().expect("start the reaper")
}

/// Starts a child that cannot outlive this process.
pub(crate) fn spawn(command: &mut Command) -> Child {
    let group = REAPER.group_leader.id().cast_signed();
    let child = command.process_group(group).spawn();
    child.unwrap_or_else(|error| {
        panic!(
            "cannot start {:?} (tests/run installs what tests need): {error}",
            command.get_program()
        )
    })
}

/// A temporary directory that goes away when dropped, or else when this process ends.
pub struct Scratch(TempDir);

impl Scratch {
    /// Makes one in the system's temporary directory.
    pub fn create() -> Self {
        Self::create_in(&std::env::temp_dir())
    }

    /// Makes one under `base`.
    pub fn create_in(base: &Path) -> Self {
        let create = || {
            let directory = TempDir::with_prefix_in("kmirror-test-", base)?;
            let path = directory.path().as_os_str().as_bytes();
            assert!(!path.contains(&b'\n'), "the reaper reads one path from each line");
            let mut pipe = REAPER.shell.stdin.as_ref().expect("the reaper has a pipe");
            pipe.write_all(&[path, b"\n"].concat())?;
            io::Result::Ok(Self(directory))
        };
        create().unwrap_or_else(|error| panic!("make a directory in {}: {error}", base.display()))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.0.path()
    }
}
