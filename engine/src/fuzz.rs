//! The form of a fuzz target. Each is in the `fuzz` module beside its parser, and `fuzz/run` runs them.

/// A parser, with the properties that must hold for any input.
pub struct Target {
    /// As its program in `fuzz/targets` has it.
    pub name: &'static str,
    /// Panics if a property does not hold.
    pub run: fn(&[u8]),
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// How much it may allocate for an input of up to 16 KiB.
    pub memory_max: usize,
}

impl Target {
    /// Runs on each seed, and on a few copies that are cut short or have a byte changed.
    #[cfg(test)]
    pub(crate) fn run_on_seeds(&self) {
        let (seeds, mut rng) = ((self.seeds)(), fastrand::Rng::with_seed(1279));
        assert!(!seeds.is_empty(), "{} has no seeds", self.name);
        for mut seed in seeds {
            (self.run)(&seed);
            for _ in 0..4 {
                let at = rng.usize(..seed.len());
                (self.run)(&seed[..at]);
                seed[at] = rng.u8(..);
                (self.run)(&seed);
            }
        }
    }
}
