//! The source of a case's choices.

/// Choices come from a tape of bytes while it lasts, which lets a fuzzer steer them, and then from a seed.
pub struct Dice<'a> {
    tape: &'a [u8],
    /// For bulk values, which would use the tape up.
    pub rng: fastrand::Rng,
}

impl<'a> Dice<'a> {
    pub fn new(seed: u64, tape: &'a [u8]) -> Dice<'a> {
        Dice { tape, rng: fastrand::Rng::with_seed(seed) }
    }

    /// A number from `low` to `high`, both included.
    pub fn between(&mut self, low: usize, high: usize) -> usize {
        let bytes = if high - low < 256 { 1 } else { 2 };
        match self.tape.split_off(..bytes) {
            Some(taken) => low + taken.iter().fold(0, |n, &byte| n << 8 | usize::from(byte)) % (high - low + 1),
            None => self.rng.usize(low..=high),
        }
    }

    pub fn one_in(&mut self, n: usize) -> bool {
        self.between(1, n) == n
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.between(0, options.len() - 1)]
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for first in 1..items.len() {
            items.swap(first, first - self.between(0, first));
        }
    }
}
