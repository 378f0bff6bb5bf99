//! The table of MMA atoms: the tensor-core instructions that tile kernels multiply with.

use std::ops::Range;

use crate::types::DType;

/// How a product is brought onto tensor cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Math {
    /// `mma.sync` on f16 or bf16, fed by `ldmatrix`.
    Half,
    /// Hopper's `wgmma` on f16 or bf16.
    Warpgroup,
    /// The 8-bit instructions, on pairs of terms. Its tilings are those of `Half` and `Warpgroup`.
    Bytes,
    /// `wgmma` on f32 factors as three planes of bf16. The step's last axis counts the planes.
    Bf16x3,
    /// `mma.sync` on factors rounded to TF32.
    Tf32,
    /// `mma.sync` on f64. Narrower factors are widened, which makes their products exact.
    Double,
}

impl Math {
    /// The terms in one set of a warp's fragments.
    pub(crate) fn depth(self) -> usize {
        if matches!(self, Math::Tf32 | Math::Double) { 8 } else { 16 }
    }

    pub(super) fn is_warpgroup(self) -> bool {
        matches!(self, Math::Warpgroup | Math::Bf16x3)
    }

    pub(super) fn planes(self) -> usize {
        if self == Math::Bf16x3 { 3 } else { 1 }
    }
}

/// One instruction, with one type of factors.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Atom {
    /// The PTX types of the two factors and of the accumulators.
    pub factors: [&'static str; 2],
    pub accumulator: &'static str,
    /// The rows and the terms of one instruction. A warp's `mma.sync` has 8 or 16 rows and always 8 columns, and a
    /// warpgroup's `wgmma` has 64 rows and all the columns of the tile.
    pub rows: usize,
    pub depth: usize,
    /// The compute capabilities on which it is the one to use.
    archs: Range<u32>,
}

const fn atom(factor: &'static str, accumulator: &'static str, rows: usize, depth: usize, archs: Range<u32>) -> Atom {
    Atom { factors: [factor; 2], accumulator, rows, depth, archs }
}

const LATER: u32 = u32::MAX;
const WGMMA_ROWS: usize = 64;

static ATOMS: [Atom; 12] = [
    atom("f16", "f32", 16, 8, 75..80),
    atom("f16", "f32", 16, 16, 80..LATER),
    atom("bf16", "f32", 16, 16, 80..LATER),
    atom("tf32", "f32", 16, 8, 80..LATER),
    atom("f64", "f64", 8, 4, 80..90),
    atom("f64", "f64", 16, 8, 90..LATER),
    atom("f16", "f32", WGMMA_ROWS, 16, 90..91),
    atom("bf16", "f32", WGMMA_ROWS, 16, 90..91),
    // Either factor of these may also be u8, or e5m2.
    atom("s8", "s32", 8, 16, 75..80),
    atom("s8", "s32", 16, 32, 80..LATER),
    atom("s8", "s32", WGMMA_ROWS, 32, 90..91),
    atom("e4m3", "f32", WGMMA_ROWS, 32, 90..91),
];

impl Atom {
    /// The atom for factors that are stored as `dtype`, if cards of this compute capability have one.
    pub fn find(math: Math, dtype: DType, arch: u32) -> Option<&'static Atom> {
        let factor = match math {
            Math::Half | Math::Warpgroup => dtype.name(),
            Math::Bytes => return None,
            Math::Bf16x3 => "bf16",
            Math::Tf32 => "tf32",
            Math::Double => "f64",
        };
        Atom::row(math, factor, arch)
    }

    /// The atom of `Half` or `Warpgroup` for pairs of these 8-bit factors.
    pub fn for_bytes(math: Math, dtypes: [DType; 2], arch: u32) -> Option<Atom> {
        let factors = dtypes.map(|dtype| match dtype {
            DType::I8 => "s8",
            DType::U8 => "u8",
            DType::F8E4M3 => "e4m3",
            _ => "e5m2",
        });
        Some(Atom { factors, ..Atom::row(math, if dtypes[0].is_fp8() { "e4m3" } else { "s8" }, arch)?.clone() })
    }

    fn row(math: Math, factor: &str, arch: u32) -> Option<&'static Atom> {
        let suits = |atom: &&Atom| atom.factors[0] == factor && (atom.rows == WGMMA_ROWS) == math.is_warpgroup();
        ATOMS.iter().filter(suits).find(|atom| atom.archs.contains(&arch))
    }

    /// Whether its factors are bytes, two of which stand where a 16-bit one does.
    pub fn takes_pairs(&self) -> bool {
        matches!(self.factors[0], "s8" | "u8" | "e4m3" | "e5m2")
    }

    pub fn is_integer(&self) -> bool {
        self.accumulator == "s32"
    }

    /// Whether accumulators and fragments are f64, and not f32 and 32-bit words.
    pub fn is_double(&self) -> bool {
        self.accumulator == "f64"
    }
}
