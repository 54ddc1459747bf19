//! Gives libFuzzer the one of the engine's targets that has the program's name.

use std::alloc::System;
use std::fs;
use std::path::Path;

use cap::Cap;
use kmirror_engine::internals::{FUZZ_TARGETS, Target};
pub use libfuzzer_sys::fuzz_target;

/// Without a sanitizer, libFuzzer does not see allocations. Here one past the limit aborts.
#[global_allocator]
static MEMORY: Cap<System> = Cap::new(System, usize::MAX);

/// The whole of a program.
#[macro_export]
macro_rules! target {
    () => {
        const NAME: &str = env!("CARGO_BIN_NAME");
        $crate::fuzz_target!(init: $crate::prepare(NAME), |input: &[u8]| ($crate::find(NAME).run)(input));
    };
}

pub fn find(name: &str) -> Target {
    FUZZ_TARGETS.into_iter().find(|target| target.name == name).expect("the engine has the target")
}

/// Puts the seeds in the target's corpus, and limits its memory.
pub fn prepare(name: &str) {
    let (target, corpus) =
        (find(name), Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name));
    fs::create_dir_all(&corpus).expect("make the corpus");
    for (number, seed) in (target.seeds)().iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).expect("write a seed");
    }
    MEMORY.set_limit(MEMORY.allocated() + target.memory_max).expect("it is above what is in use");
}
