//! Finds the groups that the sources have long since deleted or let expire. There is no I/O.
//!
//! It counts reviews and not time, so that an outage or a restart brings no group nearer to its end.

use std::collections::HashMap;
use std::sync::Arc;

/// In this many reviews in a row a group has to be missing.
pub const REVIEWS: u32 = 100;

#[derive(Default)]
pub struct Absences(HashMap<Arc<str>, u32>);

impl Absences {
    /// Takes the copied groups that no source has now, and returns those that are to be forgotten.
    pub fn review(&mut self, missing: impl Iterator<Item = Arc<str>>) -> Vec<Arc<str>> {
        let before = std::mem::take(&mut self.0);
        self.0.extend(missing.map(|group| {
            let count = before.get(&group).map_or(1, |count| count + 1);
            (group, count)
        }));
        self.0.extract_if(|_, count| *count >= REVIEWS).map(|(group, _)| group).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_that_comes_back_starts_anew() {
        let mut absences = Absences::default();
        let mut review = |missing: &[&str]| absences.review(missing.iter().map(|&it| it.into()));
        assert!((2..REVIEWS).all(|_| review(&["gone", "back"]).is_empty()));
        assert!(review(&["gone"]).is_empty());
        assert_eq!(review(&["gone", "back"]), [Arc::from("gone")]);
    }
}
