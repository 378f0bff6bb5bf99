//! The kernel for a table of products on the f64 tensor cores. Narrower factors are widened.

use std::fmt::Write;

use super::atom::{Atom, Math};
use super::kernel::{PRELUDE, warp_atom};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::operation::{Argument, Code, KernelLaunch};
use crate::backend::gpu::Parameter;
use crate::backend::gpu::block_sparse::Records;
use crate::backend::gpu::block_sparse::products::{self, SEGMENT_ENTRIES, TILE_ENTRIES, Tile};
use crate::program::block_sparse::ProblemTable;
use crate::types::DType;

pub(crate) const ENTRY: &str = "table_on_tensor_cores";

/// The rows and the columns of a tile, for real and for complex numbers: each thread then holds 64 sums. The warps along
/// either side, the terms of a stage, the stages, and the blocks of threads on a multiprocessor follow. On an H100, tiles
/// of half or twice the size and blocks of eight warps all took 5% to 15% longer on steps of DMRG.
const SIDES: [[usize; 2]; 2] = [[128, 64], [64, 64]];
const WARPS: [usize; 2] = [2, 2];
const DEPTH: usize = 16;
const STAGES: usize = 3;
const RESIDENT: usize = 2;

pub(crate) const THREADS: usize = 32 * WARPS[0] * WARPS[1];

/// All that the kernel's source depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    dtype: DType,
    atom: &'static Atom,
    is_wide: bool,
    terms_first: [bool; 2],
    tile: Tile,
}

impl Signature {
    /// The elements from one line of a factor's stage to the next. The padding keeps the loads of fragments free of bank
    /// conflicts.
    fn pitch(&self, factor: usize) -> usize {
        if self.terms_first[factor] { DEPTH + 4 } else { self.tile.sides[factor] + 32 / self.dtype.size() }
    }

    pub fn shared_bytes(&self) -> usize {
        let lines = |factor: usize| if self.terms_first[factor] { self.tile.sides[factor] } else { DEPTH };
        STAGES * (lines(0) * self.pitch(0) + lines(1) * self.pitch(1)) * self.dtype.size()
    }

    pub fn source(&self) -> String {
        let mut text = PRELUDE.to_owned();
        let index = if self.is_wide { "long long" } else { "int" };
        _ = writeln!(
            text,
            "#define ENTRY {ENTRY}\ntypedef {} Element;\ntypedef {index} Index;\ntypedef double Real;",
            self.dtype
        );
        let constants = [
            ("PARTS", 1 + usize::from(self.dtype.is_complex())),
            ("ROWS", self.tile.sides[0]),
            ("COLUMNS", self.tile.sides[1]),
            ("DEPTH", DEPTH),
            ("WARPS_M", WARPS[0]),
            ("WARPS_N", WARPS[1]),
            ("STAGES", STAGES),
            ("RESIDENT", RESIDENT),
            ("X_TERMS_FIRST", self.terms_first[0].into()),
            ("Y_TERMS_FIRST", self.terms_first[1].into()),
            ("X_PITCH", self.pitch(0)),
            ("Y_PITCH", self.pitch(1)),
            ("TILE_ENTRIES", TILE_ENTRIES),
            ("SEGMENT_ENTRIES", SEGMENT_ENTRIES),
        ];
        constants.iter().for_each(|(name, value)| _ = writeln!(text, "constexpr int {name} = {value};"));
        text + &warp_atom(self.atom, Math::Double) + include_str!("block_sparse.cuh")
    }
}

/// The launch for a table of products, unless the card has no fast f64 tensor cores.
pub(crate) fn launch(table: &ProblemTable, records: &mut Records, hardware: &Hardware) -> Option<KernelLaunch> {
    let (dtype, is_wide) = (records.dtype, records.is_wide);
    let atom = Atom::find(Math::Double, dtype, hardware.arch).filter(|_| hardware.fast_f64)?;
    let tile =
        Tile { sides: SIDES[usize::from(dtype.is_complex())], grains: [16 * WARPS[0], 8 * WARPS[1]], depth: DEPTH };
    let signature = Signature { dtype, atom, is_wide, terms_first: products::terms_first(table), tile };
    let blocks = products::describe(table, tile, records);
    let pointers = [table.x, table.y.unwrap_or(table.x), table.output, records.place].map(Argument::Pointer);
    let arguments = pointers.into_iter().chain([Argument::Value(Parameter::Bits(blocks.start as u64))]).collect();
    Some(KernelLaunch::new(Code::BlockSparse(signature), blocks.count, arguments))
}
