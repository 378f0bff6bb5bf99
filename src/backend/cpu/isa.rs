//! The instruction sets that kernels are compiled for, and which of them this processor has.

/// An instruction set. Outside this file a value comes only from [`Isa::available`], so the processor has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Isa {
    /// Plain Rust, which the compiler vectorises for the target's baseline.
    Portable,
    /// With FMA.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// The F and DQ subsets.
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Isa {
    /// Those that the processor has, the best last.
    pub fn available() -> Vec<Isa> {
        let mut found = vec![Isa::Portable];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            found.push(Isa::Avx2);
            if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512dq") {
                found.push(Isa::Avx512);
            }
        }
        #[cfg(target_arch = "aarch64")]
        found.push(Isa::Neon);
        found
    }

    pub fn best() -> Isa {
        Isa::available().pop().unwrap_or(Isa::Portable)
    }

    /// Whether a multiply-add is one instruction.
    pub fn has_fma(self) -> bool {
        self != Isa::Portable
    }

    pub fn has_256_bits(self) -> bool {
        cfg!(target_arch = "x86_64") && self != Isa::Portable
    }

    pub fn name(self) -> &'static str {
        match self {
            Isa::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => "AVX-512",
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => "NEON",
        }
    }
}

/// Work that [`Isa::compiled`] builds once for the baseline and once for AVX2.
pub(super) trait Routine<A, B, C, D> {
    /// Implementations are `#[inline(always)]`, so that they take on the features of their caller.
    unsafe fn run(a: A, b: B, c: C, d: D);
}

impl Isa {
    /// `R`, compiled for this instruction set. Work that waits on memory gains nothing from 512 bits.
    pub fn compiled<R: Routine<A, B, C, D>, A, B, C, D>(self) -> unsafe fn(A, B, C, D) {
        #[cfg(target_arch = "x86_64")]
        if self >= Isa::Avx2 {
            #[target_feature(enable = "avx2,fma")]
            unsafe fn wide<R: Routine<A, B, C, D>, A, B, C, D>(a: A, b: B, c: C, d: D) {
                // SAFETY: the caller keeps the routine's contract.
                unsafe { R::run(a, b, c, d) }
            }
            return wide::<R, A, B, C, D>;
        }
        R::run
    }

    /// `R` in the widest vectors, for work that waits on arithmetic, or on the number of loads in flight.
    pub fn compiled_widest<R: Routine<A, B, C, D>, A, B, C, D>(self) -> unsafe fn(A, B, C, D) {
        #[cfg(target_arch = "x86_64")]
        if self >= Isa::Avx512 {
            #[target_feature(enable = "avx512f,avx512dq")]
            unsafe fn widest<R: Routine<A, B, C, D>, A, B, C, D>(a: A, b: B, c: C, d: D) {
                // SAFETY: the caller keeps the routine's contract.
                unsafe { R::run(a, b, c, d) }
            }
            return widest::<R, A, B, C, D>;
        }
        self.compiled::<R, A, B, C, D>()
    }
}
