//! The tile sizes that are compiled for each instruction set and dtype.

use smallvec::SmallVec;

use super::microkernel::{self, MicroKernel, Operands, Region, Tables, VectorAxis};
use super::vector::{Portable, Vector};
use crate::backend::cpu::isa::Isa;
use crate::types::DType;

/// The kernels for one number of columns: each with its rows, most first. The last has one row.
type Stack = &'static [(usize, MicroKernel)];

/// The kernels for one type of vector.
#[derive(Clone, Copy)]
pub(super) struct KernelSet {
    /// The bytes of a vector.
    pub bytes: usize,
    /// The cycles that one multiply-add of vectors takes.
    pub cycles: f64,
    /// For each vector axis, the stacks for one column, two columns and so on.
    pub stacks: [&'static [Stack]; 3],
    /// Faster kernels for the largest tiles of [`VectorAxis::Columns`], by rows and columns, where the terms are evenly spaced.
    pub even: &'static [([usize; 2], MicroKernel)],
}

macro_rules! set {
    ($entry:ident, $vector:ty, $parts:literal, $cycles:literal, $broadcast:tt, $other:tt, $even:tt) => {
        set!($entry, $vector, $parts, $cycles, $broadcast, $other, $other, $even)
    };
    ($entry:ident, $vector:ty, $parts:literal, $cycles:literal, $broadcast:tt, $batch:tt, $dots:tt,
        [$($columns:literal: $rows:literal),*]) => {
        KernelSet {
            bytes: size_of::<$vector>(),
            cycles: $cycles,
            stacks: [
                set!(@ $entry, $vector, $parts, Columns, $broadcast),
                set!(@ $entry, $vector, $parts, Batch, $batch),
                set!(@ $entry, $vector, $parts, Terms, $dots),
            ],
            even: &[$(([$rows, $columns], $entry::<$vector, { VectorAxis::Columns as u8 }, $parts, $rows, $columns, true>)),*],
        }
    };
    (@ $entry:ident, $vector:ty, $parts:literal, $axis:ident, [$($columns:literal: $($rows:literal)*),*]) => {
        &[$(&[$(($rows, $entry::<$vector, { VectorAxis::$axis as u8 }, $parts, $rows, $columns, false>)),*]),*]
    };
}

macro_rules! entry {
    ($name:ident $(, $features:literal)?) => {
        $(#[target_feature(enable = $features)])?
        unsafe fn $name<V: Vector, const AXIS: u8, const PARTS: usize, const R: usize, const C: usize, const EVEN: bool>(
            tables: &Tables,
            region: &Region,
            operands: &Operands<'_, '_>,
        ) {
            // SAFETY: the caller keeps the kernel's contract.
            unsafe { microkernel::multiply::<V, AXIS, PARTS, R, C, EVEN>(tables, region, operands) }
        }
    };
}

entry!(baseline);
#[cfg(target_arch = "x86_64")]
entry!(avx2, "avx2,fma");
#[cfg(target_arch = "x86_64")]
entry!(avx512, "avx512f,avx512dq,avx2,fma");

/// The sets for f32, f64, c64 and c128, by the number of registers. Real and complex numbers each list the tiles along
/// the columns, along the batch, along the terms if those differ, and the even ones.
macro_rules! floats {
    ($entry:ident, $single:ty, $double:ty, few) => {
        floats!(@ $entry, $single, $double, 1.0, ([1: 4 3 2 1, 2: 4 2 1], [1: 4 1], [2: 4]),
            ([1: 2 1, 2: 2 1], [1: 2 1], [2: 2]))
    };
    ($entry:ident, $single:ty, $double:ty, 16) => {
        floats!(@ $entry, $single, $double, 0.5,
            ([1: 6 4 3 2 1, 2: 6 5 4 3 2 1, 3: 4 3 2 1], [1: 4 2 1, 2: 4 2 1, 3: 4 3 2 1],
                [1: 6 4 2 1, 2: 4 2 1, 3: 4 3 2 1], [2: 6, 2: 4, 3: 4]),
            ([1: 3 2 1, 2: 3 2 1, 3: 2 1], [1: 2 1, 2: 2 1], [1: 4 2 1, 2: 2 1], [2: 3, 3: 2]))
    };
    ($entry:ident, $single:ty, $double:ty, 32) => {
        floats!(@ $entry, $single, $double, 0.5,
            ([1: 6 4 3 2 1, 2: 6 4 3 2 1, 3: 6 4 3 2 1, 4: 6 4 3 2 1], [1: 4 2 1, 2: 4 2 1, 3: 4 3 2 1, 4: 4 2 1],
                [1: 6 4 2 1, 2: 6 4 2 1, 3: 4 3 2 1, 4: 4 2 1], [2: 6, 3: 6, 4: 6]),
            ([1: 4 3 2 1, 2: 3 2 1, 3: 3 2 1, 4: 3 2 1], [1: 2 1, 2: 2 1], [1: 6 4 2 1, 2: 4 2 1, 3: 4 2 1],
                [3: 3, 4: 3]))
    };
    (@ $entry:ident, $single:ty, $double:ty, $cycles:literal, ($($real:tt),*), ($($complex:tt),*)) => {
        [
            set!($entry, $single, 1, $cycles, $($real),*),
            set!($entry, $double, 1, $cycles, $($real),*),
            set!($entry, $single, 2, $cycles, $($complex),*),
            set!($entry, $double, 2, $cycles, $($complex),*),
        ]
    };
}

/// The sets for 32 and 64 bits.
macro_rules! integers {
    ($entry:ident, $narrow:ty, $wide:ty) => {
        [
            set!($entry, $narrow, 1, 1.0, [1: 4 1, 2: 4 1], [1: 4 1], []),
            set!($entry, $wide, 1, 3.0, [1: 4 1, 2: 4 1], [1: 4 1], []),
        ]
    };
}

static PORTABLE: [KernelSet; 4] = floats!(baseline, Portable<f32, 4>, Portable<f64, 2>, few);
/// For rows of two or three f32.
static PAIRS: KernelSet = set!(baseline, Portable<f32, 2>, 1, 1.0, [1: 4 3 2 1, 2: 3 2 1], [1: 1], []);
static PORTABLE_INTEGERS: [KernelSet; 2] = integers!(baseline, Portable<u32, 4>, Portable<u64, 2>);

#[cfg(target_arch = "x86_64")]
mod wide {
    use std::arch::x86_64::*;

    use super::*;

    pub static AVX2: [KernelSet; 4] = floats!(avx2, __m256, __m256d, 16);
    pub static QUADS: KernelSet = set!(avx2, __m128, 1, 0.5, [1: 6 4 3 2 1, 2: 4 2 1, 3: 4 2 1], [1: 4 1], []);
    pub static COMPLEX_PAIRS: KernelSet = set!(avx2, __m128, 2, 0.5, [1: 3 2 1, 2: 3 2 1], [1: 2 1], []);
    pub static AVX2_INTEGERS: [KernelSet; 2] = integers!(avx2, Portable<u32, 8>, Portable<u64, 4>);
    pub static AVX512: [KernelSet; 4] = floats!(avx512, __m512, __m512d, 32);
}

#[cfg(target_arch = "aarch64")]
static NEON: [KernelSet; 4] = floats!(baseline, std::arch::aarch64::float32x4_t, std::arch::aarch64::float64x2_t, 32);

/// The sets for `work`, widest first. Narrow ones serve short runs.
pub(super) fn sets(isa: Isa, work: DType) -> SmallVec<[&'static KernelSet; 4]> {
    use smallvec::smallvec;
    if work.is_integer() {
        let at = usize::from(work.size() == 8);
        #[cfg(target_arch = "x86_64")]
        if isa >= Isa::Avx2 {
            return smallvec![&wide::AVX2_INTEGERS[at], &PORTABLE_INTEGERS[at]];
        }
        return smallvec![&PORTABLE_INTEGERS[at]];
    }
    let at = 2 * usize::from(work.is_complex()) + usize::from(work.real() == DType::F64);
    #[cfg(target_arch = "x86_64")]
    let narrow = match work {
        DType::F32 => &wide::QUADS,
        DType::C64 => &wide::COMPLEX_PAIRS,
        _ => &PORTABLE[at],
    };
    let mut sets: SmallVec<_> = match isa {
        Isa::Portable => smallvec![&PORTABLE[at]],
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => smallvec![&wide::AVX2[at], narrow],
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => smallvec![&wide::AVX512[at], &wide::AVX2[at], narrow],
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => smallvec![&NEON[at]],
    };
    sets.extend((work == DType::F32).then_some(&PAIRS));
    sets
}

/// Tiles of one size, side by side.
#[derive(Clone, Copy)]
pub(super) struct Band<T> {
    pub size: usize,
    pub count: usize,
    pub with: T,
}

/// Covers `length` with as many of the first size as make sense, and the rest with the later, smaller ones.
pub(super) fn cover<T: Copy>(mut length: usize, sizes: impl Iterator<Item = (usize, T)>) -> SmallVec<[Band<T>; 4]> {
    let mut sizes = sizes.peekable();
    let mut bands = SmallVec::new();
    while let Some((size, with)) = sizes.next() {
        // Two middling tiles keep more multipliers busy than a full one and a thin one.
        let left = length % size;
        let evens = left > 0 && 2 * left < size && sizes.peek().is_some_and(|&(next, _)| size + left <= 2 * next);
        let count = (length / size).saturating_sub(usize::from(evens));
        if count > 0 {
            bands.push(Band { size, count, with });
            length -= size * count;
        }
    }
    bands
}

impl KernelSet {
    /// The bands of columns, at most `widest` each, that cover `columns`.
    pub fn column_bands(&self, along: VectorAxis, widest: usize, columns: usize) -> SmallVec<[Band<Stack>; 4]> {
        cover(columns, self.stacks[along as usize][..widest].iter().enumerate().rev().map(|(at, &s)| (at + 1, s)))
    }
}
