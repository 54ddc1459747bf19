//! What has happened in this thread's simulation, and the lots that it draws.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use kmirror_determinism::START_MS;

use crate::clock;

pub type Counts = BTreeMap<&'static str, u64>;

#[derive(Default, PartialEq)]
pub struct History {
    pub lines: Vec<String>,
    pub counts: Counts,
    /// The first of any task. Tokio would keep it to itself.
    pub panic: Option<String>,
}

thread_local! {
    pub static HISTORY: RefCell<History> = RefCell::default();
}

/// Adds a line to the history.
macro_rules! note {
    ($($text:tt)*) => {
        $crate::simulation::history::write(format_args!($($text)*))
    };
}
pub(super) use note;

pub fn write(text: std::fmt::Arguments<'_>) {
    let line = format!("{:>6} {text}", clock::now_ms() - START_MS);
    HISTORY.with_borrow_mut(|history| history.lines.push(line));
}

pub fn count(what: &'static str) {
    HISTORY.with_borrow_mut(|history| *history.counts.entry(what).or_default() += 1);
}

pub fn count_if(has_happened: bool, what: &'static str) {
    has_happened.then(|| count(what));
}

pub fn chance(percent: u32) -> bool {
    fastrand::u32(..100) < percent
}

pub fn pick<T: Copy>(items: &[T]) -> T {
    items[fastrand::usize(..items.len())]
}

pub fn millis(range: RangeInclusive<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range))
}

pub async fn pause(range: RangeInclusive<u64>) {
    tokio::time::sleep(millis(range)).await;
}
