//! Takes the place of the C library's clocks and entropy. Other threads than a simulation's get the
//! kernel's.

use std::cell::Cell;
use std::time::Duration;

use libc::{c_int, c_uint, c_void, clockid_t, size_t, ssize_t, timespec};

thread_local! {
    /// There on the thread of a simulation.
    static ELAPSED: Cell<Option<Duration>> = const { Cell::new(None) };
}

pub(crate) fn set_elapsed(elapsed: Duration) {
    ELAPSED.set(Some(elapsed));
}

/// # Safety
///
/// As for the C library's: `time` must be writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    let Some(elapsed) = ELAPSED.get() else {
        // SAFETY: the system call has this function's contract.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as c_int;
    };
    let now = Duration::from_millis(crate::START_MS as u64) + elapsed;
    // SAFETY: the caller vouches for `time`.
    unsafe {
        time.write(timespec { tv_sec: now.as_secs() as _, tv_nsec: now.subsec_nanos() as _ })
    };
    0
}

/// The standard library takes the keys of a thread's hash maps from here, and looks the symbol up so
/// that it can be replaced.
///
/// # Safety
///
/// As for the C library's: `len` bytes at `buffer` must be writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, len: size_t, flags: c_uint) -> ssize_t {
    if ELAPSED.get().is_none() {
        // SAFETY: the system call has this function's contract.
        return unsafe { libc::syscall(libc::SYS_getrandom, buffer, len, flags) } as ssize_t;
    }
    for at in 0..len {
        // SAFETY: the caller vouches for these bytes.
        unsafe { buffer.cast::<u8>().add(at).write(fastrand::u8(..)) };
    }
    len as ssize_t
}
