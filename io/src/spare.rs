//! Large read buffers that are used again. The allocator gives them back to the kernel, and fresh pages
//! cost more than filling them does.

use std::sync::{Mutex, MutexGuard};

const COUNT_MAX: usize = 64;

static SPARES: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

fn spares() -> MutexGuard<'static, Vec<Vec<u8>>> {
    SPARES.lock().expect("no thread panics under this lock")
}

/// A buffer that is kept for the next reader when it is dropped.
pub(crate) struct Spare(pub(crate) Vec<u8>);

impl Spare {
    pub(crate) const SIZE_MIN: usize = 768 << 10;
    const SIZE_MAX: usize = 1280 << 10;

    /// One with old contents, or an empty one.
    pub(crate) fn buffer() -> Vec<u8> {
        spares().pop().unwrap_or_default()
    }
}

impl AsRef<[u8]> for Spare {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        let mut spares = spares();
        if spares.len() < COUNT_MAX && self.0.len() <= Self::SIZE_MAX {
            spares.push(std::mem::take(&mut self.0));
        }
    }
}
