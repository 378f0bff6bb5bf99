//! The library family: steps that are strided batched matrix products, and their modelled time.

use super::hardware::{Hardware, LAUNCH_SECONDS};
use crate::backend::gpu::timing::{SECTOR, overlapped};
use crate::program::{ALIGNMENT, Access, Linear, Place, Role, Step};
use crate::types::{DType, Precision};

/// Longer sums in f32 are left to kernels that block them, as the error of one running sum grows with its length.
const LONGEST_SUM: usize = 1 << 18;

/// The bytes of the widest vector that the library's kernels load.
const VECTOR_BYTES: usize = 16;

/// The side of the library's usual tile, the side to which it rounds a matrix up, and that for a narrow matrix.
const TILE_SIDE: usize = 128;
const COVERED_SIDE: usize = 64;
const NARROW_SIDE: usize = 32;

/// A complex product's tiles have a quarter of the elements.
const COMPLEX_TILES: usize = 4;

/// The library gets room to split a sum into enough parts for this many waves of tiles, each of at least so many terms.
const SPLIT_WAVES: usize = 2;
const FEWEST_TERMS: usize = 512;

// The numbers below model cuBLASLt's speed. They were set from timings on an H100.

/// The share of the instructions' peak that a large product reaches: in f64, c128, f32, TF32 and 16-bit dtypes. The
/// TF32 share is of the 16-bit peak.
const F64_SHARE: f64 = 1.0;
const C128_SHARE: f64 = 1.14;
const F32_SHARE: f64 = 0.88;
const TF32_SHARE: f64 = 0.4;
const HALF_SHARE: f64 = 0.85;

/// The share of that rate on tensor cores when none, one or both of the inputs have columns that start inside a sector.
const MISALIGNED_SHARES: [f64; 3] = [1.0, 0.95, 0.83];

/// The share of that rate when columns are not aligned to a vector: on the ordinary cores, and on tensor cores with
/// columns aligned to a word or only to an element.
const UNVECTORISED_SHARE: f64 = 0.72;
const WORD_ALIGNED_SHARE: f64 = 0.33;
const ELEMENT_ALIGNED_SHARE: f64 = 0.17;

/// The waves that the ragged end of an unsplit product wastes.
const TAIL_WAVES: f64 = 0.2;

/// With few tiles the library takes smaller ones. They fill this many times as much of the card, up to a share.
const SMALL_TILE_GAIN: f64 = 3.0;
const SMALL_TILE_SHARE: f64 = 0.7;

/// Split-K on the ordinary cores or in f64 fills `SPLIT_GAIN` times as much of the card, up to `SPLIT_SHARE`. With very
/// few tiles it fills `DEEP_SPLIT_GAIN` times as much, up to `DEEP_SPLIT_SHARE`. In f32 it has too few parts.
const SPLIT_GAIN: f64 = 2.0;
const SPLIT_SHARE: f64 = 0.9;
const DEEP_SPLIT_GAIN: f64 = 18.0;
const DEEP_SPLIT_SHARE: f64 = 0.35;
const F32_SPLIT_SHARE: f64 = 0.65;

/// The share of the card that split-K fills on tensor cores, with aligned columns.
const TENSOR_SPLIT_SHARE: f64 = 0.75;

/// A tile's start and end take as long as this many more terms: on tensor cores, and otherwise.
const TENSOR_OVERHEAD_TERMS: f64 = 96.0;
const OVERHEAD_TERMS: f64 = 32.0;

/// The share of a result with misaligned columns that tensor-core kernels write twice.
const REWRITTEN_SHARE: f64 = 0.5;

/// The share of a copy's bandwidth that a product reaches, with columns aligned to a vector and without.
const BANDWIDTH_SHARE: f64 = 0.88;
const UNVECTORISED_BANDWIDTH_SHARE: f64 = 0.55;

/// The fixed time of a call, in launches, without split-K and with it.
const LAUNCHES: f64 = 2.0;
const SPLIT_LAUNCHES: f64 = 3.0;

/// A column-major matrix for each coordinate of the batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrix {
    pub place: Place,
    pub dtype: DType,
    /// As it is stored, before `transposed` applies.
    pub rows: usize,
    pub columns: usize,
    pub pitch: usize,
    pub batch_stride: usize,
    pub transposed: bool,
    /// Only with `transposed`.
    pub conjugate: bool,
    /// The bytes to which each matrix's first element is aligned.
    pub alignment: usize,
}

/// `d = alpha · op(a) · op(b) + beta · addend`.
#[derive(Clone, Debug)]
pub(crate) struct Gemm {
    pub a: Matrix,
    pub b: Matrix,
    pub d: Matrix,
    /// It is laid out like `d`.
    pub addend: Option<Place>,
    pub batch: usize,
    /// Indices into the run's scalars. Without one, a factor is 1.
    pub alpha: Option<usize>,
    pub beta: Option<usize>,
    pub compute: DType,
    pub tf32: bool,
    /// The bytes that the library may use, and where they lie.
    pub workspace: usize,
    pub workspace_offset: usize,
}

/// Whether the library has the dtypes and the operators of `step`, whatever its strides.
pub(crate) fn suits(step: &Step, hardware: &Hardware) -> bool {
    if !step.is_product() || !step.compute.real().is_float() || !step.inputs.iter().all(|input| input.is_plain()) {
        return false;
    }
    let [a, b] = [0, 1].map(|input| step.inputs[input].access.dtype);
    a == b
        && !a.is_fp8()
        && a.accumulator() == step.compute
        && [a, step.compute].contains(&step.output.dtype)
        && (a != DType::BF16 || hardware.arch >= 80)
        && (step.terms() <= LONGEST_SUM || step.compute.real() == DType::F64)
}

impl Matrix {
    /// `down` and `across` are the axes of its rows and columns, where the step has them.
    fn new(step: &Step, access: &Access, [down, across, batch]: [Option<usize>; 3], conjugate: bool) -> Option<Matrix> {
        let side = |axis: Option<usize>| match axis {
            Some(axis) => Some((step.extents[axis], usize::try_from(access.strides[axis]).ok()?)),
            None => Some((1, 0)),
        };
        let (down, across, batch_stride) = (side(down)?, side(across)?, side(batch)?.1);
        let stored = |(rows, unit): (usize, usize), (columns, pitch): (usize, usize), transposed: bool| {
            let pitch = if columns == 1 { rows } else { pitch };
            let fits = (unit == 1 || rows == 1) && pitch >= rows && pitch.max(columns) <= i32::MAX as usize;
            let size = access.dtype.size();
            let alignment =
                1 << (if access.aligned { ALIGNMENT } else { size } | (batch_stride * size)).trailing_zeros();
            let (place, dtype) = (access.place, access.dtype);
            fits.then_some(Matrix {
                place,
                dtype,
                rows,
                columns,
                pitch,
                batch_stride,
                transposed,
                conjugate,
                alignment,
            })
        };
        stored(down, across, false).filter(|_| !conjugate).or_else(|| stored(across, down, true))
    }

    /// Whether some columns start inside a sector of the cache.
    fn is_misaligned(&self) -> bool {
        self.columns > 1 && !(self.pitch * self.dtype.size()).is_multiple_of(SECTOR)
    }

    /// The bytes to which both ends of every column are aligned.
    fn column_alignment(&self) -> usize {
        1 << (self.alignment | ((self.pitch | self.rows) * self.dtype.size())).trailing_zeros()
    }
}

impl Gemm {
    /// `step` as one call, if it is one. The step [`suits`] the library.
    pub fn new(step: &Step, hardware: &Hardware) -> Option<Gemm> {
        let only = |role: Role| {
            let mut axes = step.axes(role);
            let first = axes.next();
            axes.next().is_none().then_some(first)
        };
        let (batch, summed) = (only(Role::Batch)?, only(Role::Summed)?);
        let sides = [only(Role::Left)?, only(Role::Right)?];
        let first = usize::from(sides[1].is_some_and(|axis| step.output.strides[axis] == 1));
        let (down, across, x, y) = (sides[first], sides[1 - first], &step.inputs[first], &step.inputs[1 - first]);
        let Linear { alpha, beta, addend } = step.epilogue.as_linear()?;
        let like_output = addend.is_none_or(|addend| {
            let access = Access { place: step.output.place, ..addend.access.clone() };
            access == step.output && !addend.conjugate
        });
        let mut gemm = Gemm {
            a: Matrix::new(step, &x.access, [down, summed, batch], x.conjugate)?,
            b: Matrix::new(step, &y.access, [summed, across, batch], y.conjugate)?,
            d: Matrix::new(step, &step.output, [down, across, batch], false).filter(|d| !d.transposed)?,
            addend: addend.map(|addend| addend.access.place),
            batch: batch.map_or(1, |axis| step.extents[axis]),
            alpha,
            beta,
            compute: step.compute,
            tf32: step.precision == Precision::Tf32 && x.access.dtype.real() == DType::F32 && hardware.arch >= 80,
            workspace: 0,
            workspace_offset: 0,
        };
        // With too few tiles to fill the card, the library splits the sum and needs room for the parts.
        let parts = (SPLIT_WAVES * hardware.multiprocessors / gemm.tiles()).min(step.terms() / FEWEST_TERMS);
        if parts > 1 && !(step.compute.is_complex() && COMPLEX_TILES * gemm.tiles() >= hardware.multiprocessors) {
            gemm.workspace = (parts * step.outputs() * step.compute.size()).next_multiple_of(256);
        }
        (like_output && gemm.batch <= u16::MAX.into()).then_some(gemm)
    }

    fn tiles(&self) -> usize {
        self.d.rows.div_ceil(TILE_SIDE).saturating_mul(self.d.columns.div_ceil(TILE_SIDE)).saturating_mul(self.batch)
    }

    pub fn seconds(&self, step: &Step, hardware: &Hardware) -> f64 {
        let alignment = [self.a, self.b, self.d].iter().map(Matrix::column_alignment).fold(VECTOR_BYTES, usize::min);
        let tensor_cores = self.a.dtype.size() == 2 || self.tf32;
        let peak = peak(self.a.dtype, self.tf32, hardware);
        let rate = match alignment {
            VECTOR_BYTES if tensor_cores => {
                peak * MISALIGNED_SHARES[usize::from(self.a.is_misaligned()) + usize::from(self.b.is_misaligned())]
            }
            VECTOR_BYTES => peak,
            _ if !tensor_cores => peak * UNVECTORISED_SHARE,
            4 | 8 => peak * WORD_ALIGNED_SHARE,
            _ => peak * ELEMENT_ALIGNED_SHARE,
        };
        let covered = |extent: usize| {
            extent.next_multiple_of(if extent > NARROW_SIDE { COVERED_SIDE } else { NARROW_SIDE }) as f64
                / extent as f64
        };
        let tiles = self.tiles() as f64 * if self.compute.is_complex() { COMPLEX_TILES as f64 } else { 1.0 };
        let waves = tiles / hardware.multiprocessors as f64;
        let unsplit = (waves / (waves + TAIL_WAVES)).max((waves * SMALL_TILE_GAIN).min(SMALL_TILE_SHARE));
        let split = (waves * SPLIT_GAIN).clamp((waves * DEEP_SPLIT_GAIN).min(DEEP_SPLIT_SHARE), SPLIT_SHARE);
        let filled = match self.workspace {
            0 => unsplit,
            _ if tensor_cores && alignment == VECTOR_BYTES => TENSOR_SPLIT_SHARE,
            _ if tensor_cores => unsplit,
            _ if self.compute.real() == DType::F32 => split * F32_SPLIT_SHARE,
            _ => split,
        };
        let depth = 1.0 + if tensor_cores { TENSOR_OVERHEAD_TERMS } else { OVERHEAD_TERMS } / step.terms() as f64;
        let products = step.flops() * covered(self.d.rows) * covered(self.d.columns) * depth / rate / filled;
        let rewritten =
            if tensor_cores && alignment == VECTOR_BYTES && self.d.is_misaligned() { REWRITTEN_SHARE } else { 0.0 };
        let bytes = step.bytes() + rewritten * step.outputs() as f64 * self.d.dtype.size() as f64;
        let memory = bytes
            / hardware.bandwidth
            / if alignment == VECTOR_BYTES { BANDWIDTH_SHARE } else { UNVECTORISED_BANDWIDTH_SHARE };
        overlapped(&[products, memory]) + LAUNCH_SECONDS * if self.workspace > 0 { SPLIT_LAUNCHES } else { LAUNCHES }
    }
}

/// The operations a second of a large product through the library.
pub(crate) fn peak(dtype: DType, tf32: bool, hardware: &Hardware) -> f64 {
    let each_cycle = match dtype.real() {
        DType::F64 => hardware.double_rate() * if dtype.is_complex() { C128_SHARE } else { F64_SHARE },
        DType::F32 if tf32 => hardware.half_rate() * TF32_SHARE,
        DType::F32 => hardware.single_rate() * F32_SHARE,
        _ => hardware.half_rate() * HALF_SHARE,
    };
    2.0 * each_cycle * hardware.cycles()
}
