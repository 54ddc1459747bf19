//! A last message for a mapped page that cannot be read.
//!
//! Pages are loaded before they are touched, which makes most failures errors. But one can be evicted, or
//! its file shortened, between the two. No code can go on from that, so the process names the file and ends.

use std::sync::{Once, OnceLock};

use rustix::fs::{Mode, OFlags};

/// A line of `/proc/self/maps` with the longest path.
const LINE_BYTES_MAX: usize = libc::PATH_MAX as usize + 128;
/// Small, since a signal's stack can be.
const READ_BYTES: usize = 256;

static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// Has the process name the file on standard error if it dies of a mapped page that cannot be read.
///
/// The first call installs a handler for SIGBUS, which goes on to the one that the process had.
pub fn explain_bus_errors() {
    static INSTALLED: Once = Once::new();
    // SAFETY: zeroes are a valid `sigaction`, and the handler has the signature that SA_SIGINFO asks for.
    INSTALLED.call_once(|| unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, std::ptr::null(), &raw mut previous);
        PREVIOUS.get_or_init(|| previous);
        action.sa_sigaction = handle as *const () as usize;
        // Not on the alternate stack, which may have no room for a path.
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGBUS, &raw const action, std::ptr::null_mut());
    });
}

/// It allocates nothing and takes no lock.
extern "C" fn handle(signal: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel passes a valid `info`, which for a fault has the address.
    let fault = unsafe { ((*info).si_code > 0).then(|| (*info).si_addr().addr()) };
    let mut line = [0; LINE_BYTES_MAX];
    if let Some(path) = fault.and_then(|address| mapped_file(address, &mut line)) {
        let advice =
            b": the disk has failed, or another program has shortened the file. Check the disk, \
            start kmirror again and run `kmirror verify`\n";
        for part in [b"kmirror: cannot read a page of ", path, advice] {
            // SAFETY: `part` is valid for its length.
            unsafe { libc::write(libc::STDERR_FILENO, part.as_ptr().cast(), part.len()) };
        }
    }
    if let Some(previous) = PREVIOUS.get() {
        // SAFETY: it is what `sigaction` has given. A fault comes again once this returns; a signal that
        // was sent does not, and so is raised.
        unsafe {
            libc::sigaction(signal, previous, std::ptr::null_mut());
            if fault.is_none() {
                libc::raise(signal);
            }
        }
    }
}

/// The path of the file that is mapped at `address`, kept in `line`.
fn mapped_file(address: usize, line: &mut [u8]) -> Option<&[u8]> {
    let maps = rustix::fs::open(c"/proc/self/maps", OFlags::RDONLY, Mode::empty()).ok()?;
    let (mut piece, mut len) = ([0; READ_BYTES], 0);
    loop {
        let count = rustix::io::read(&maps, &mut piece).ok().filter(|&count| count > 0)?;
        for &byte in &piece[..count] {
            if byte != b'\n' {
                line[len] = if byte.is_ascii_control() { b'?' } else { byte };
                len = (len + 1).min(line.len() - 1);
            } else if covers(&line[..len], address) {
                return Some(&line[line[..len].iter().position(|&byte| byte == b'/')?..len]);
            } else {
                len = 0;
            }
        }
    }
}

/// A line starts with `start-end `, in hexadecimal.
fn covers(line: &[u8], address: usize) -> bool {
    let mut bounds = (line.split(|byte| b"- ".contains(byte)))
        .map(|digits| usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok());
    let (start, end) = (bounds.next().flatten(), bounds.next().flatten());
    start.zip(end).is_some_and(|(start, end)| (start..end).contains(&address))
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use crate::Frozen;

    const VICTIM: &str = "KMIRROR_SHORTENED_FILE";

    fn handler() -> usize {
        // SAFETY: zeroes are a valid `sigaction`, and the call only fills it in.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGBUS, std::ptr::null(), &raw mut action);
            action.sa_sigaction
        }
    }

    /// The test runs itself again, as the process that dies.
    #[test]
    fn a_file_that_is_shortened_under_a_reader_is_named() {
        if let Some(path) = std::env::var_os(VICTIM) {
            let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
            rustix::process::setrlimit(rustix::process::Resource::Core, no_core).unwrap();
            let before = handler();
            let frozen = Frozen::open(path.as_ref()).unwrap();
            assert_eq!(handler(), before, "a map alone must leave the signal to the process");
            super::explain_bus_errors();
            frozen.load(0..frozen.len()).unwrap();
            std::fs::File::create(path).unwrap();
            std::hint::black_box(frozen[40_000]);
            return;
        }
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().canonicalize().unwrap().join("a segment.log");
        std::fs::write(&path, vec![1; 1 << 16]).unwrap();
        let mut again = Command::new(std::env::current_exe().unwrap());
        let output = again.arg("shortened_under_a_reader").env(VICTIM, &path).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains(&format!("a page of {}: the disk", path.display())), "{message}");
        assert_eq!(output.status.signal(), Some(libc::SIGBUS));
    }
}
