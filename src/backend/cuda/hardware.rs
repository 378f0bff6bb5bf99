//! What the cost model and the kernel generators know of a card, as plain data.

use super::tile::weights::Weights;

/// One card. Nothing here changes between runs, so plans repeat.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Hardware {
    /// The compute capability as one number: 90 for Hopper.
    pub arch: u32,
    pub multiprocessors: usize,
    /// Cycles a second under load.
    pub clock: f64,
    /// Bytes a second that a large copy reads and writes.
    pub bandwidth: f64,
    pub cache_bytes: usize,
    /// The most shared memory that one block may ask for.
    pub shared_bytes: usize,
    /// Whether tensor cores multiply f64 as fast as the ordinary cores multiply f32.
    pub fast_f64: bool,
    /// The weights of the cost models.
    pub weights: &'static Weights,
}

/// Seconds between two short kernels on one stream.
pub(crate) const LAUNCH_SECONDS: f64 = 2.5e-6;

impl Hardware {
    /// Multiply-adds a cycle on one multiprocessor's tensor cores, for 16-bit factors.
    pub fn half_rate(&self) -> f64 {
        match self.arch {
            80 | 87 => 1024.0,
            90 => 2048.0,
            100..120 => 4096.0,
            _ => 512.0,
        }
    }

    /// The same through `mma`, which from Hopper on no longer reaches the peak.
    pub fn mma_rate(&self) -> f64 {
        self.half_rate().min(1280.0)
    }

    /// The same for f32 on the ordinary cores.
    pub fn single_rate(&self) -> f64 {
        if self.arch <= 80 { 64.0 } else { 128.0 }
    }

    /// The same for f64, by whichever cores are faster.
    pub fn double_rate(&self) -> f64 {
        match (self.fast_f64, self.arch) {
            (true, 90) => 128.0,
            (true, _) => 64.0,
            (false, _) => 2.0,
        }
    }

    /// The most bytes that stay in the cache between two uses while other data streams through it.
    pub fn reusable_bytes(&self) -> f64 {
        self.cache_bytes as f64 / 3.0
    }

    /// Cycles a second on all multiprocessors together.
    pub fn cycles(&self) -> f64 {
        self.clock * self.multiprocessors as f64
    }

    /// A card like the H100, but with this compute capability and what goes with it.
    #[cfg(test)]
    pub fn example(arch: u32) -> Hardware {
        let kibibytes = match arch {
            75 => 64,
            80 => 163,
            90 | 100 => 227,
            _ => 99,
        };
        Hardware {
            arch,
            multiprocessors: 132,
            clock: 1.755e9,
            bandwidth: 3.0e12,
            cache_bytes: 50 << 20,
            shared_bytes: kibibytes << 10,
            fast_f64: matches!(arch, 80 | 90 | 100),
            weights: &super::tile::weights::BUILT_IN,
        }
    }
}
