//! Summaries of a figure over several runs.

use serde::Serialize;

/// The median and range of one figure.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    /// Summarises `values`, of which there must be at least one.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1).expect("at least one run");
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Self { median, min: values[0], max: values[last] }
    }

    /// `median (min-max)`, or the median alone where the range would add nothing.
    pub fn format(&self, decimals: usize) -> String {
        let [median, min, max] =
            [self.median, self.min, self.max].map(|value| format!("{value:.decimals$}"));
        if min == max { median } else { format!("{median} ({min}-{max})") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn median_of_odd_and_even_counts() {
        assert_eq!(Spread::of([9.0, 1.0, 2.0]).format(1), "2.0 (1.0-9.0)");
        assert_eq!(Spread::of([9.0, 1.0, 2.0, 4.0]).format(1), "3.0 (1.0-9.0)");
        assert_eq!(Spread::of([5.0]).format(0), "5");
    }
}
