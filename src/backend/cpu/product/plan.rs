//! One way to run a product, and the layouts of its packed blocks.

use super::catalogue::KernelSet;
use super::microkernel::VectorAxis;
use crate::backend::cpu::cache::LINE;
use crate::backend::cpu::cascade;
use crate::backend::cpu::cost::{Cost, SplitK};
use crate::backend::cpu::pack::PackedLayout;
use crate::backend::cpu::tape::same_bits;
use crate::backend::cpu::tiling::{BlockShape, Tiling, leading_run, volume};
use crate::program::{Access, Step};
use crate::types::DType;

/// The bundles.
pub(super) const BATCH: usize = 0;
pub(super) const ROWS: usize = 1;
pub(super) const COLUMNS: usize = 2;
pub(super) const TERMS: usize = 3;

/// The tensors: the input with the rows, the one with the columns, and the output.
pub(super) const A: usize = 0;
pub(super) const B: usize = 1;
pub(super) const C: usize = 2;

/// The two tensors that have each bundle. All three have the batch.
pub(super) const OWNERS: [[usize; 2]; 4] = [[A, B], [A, C], [B, C], [A, B]];

/// The most blocks in a panel of columns that one thread packs for itself.
pub(super) const MOST_ACROSS: usize = 32;
/// A packed block with more rows than this would fill a set of the L1 cache twice, if they all fell into the same one.
const PADDED_ROWS: usize = 16;

/// A choice of micro-kernels: their vectors, the axis that those run along, and their dtype.
pub(super) type Kernels = (&'static KernelSet, VectorAxis, DType);

/// One way to run a product.
#[derive(Clone)]
pub(in crate::backend::cpu) struct Plan {
    pub(super) along: VectorAxis,
    pub(super) set: &'static KernelSet,
    /// The dtype of the kernel.
    pub(super) work: DType,
    /// The inputs that are `A` and `B`.
    pub(super) inputs: [usize; 2],
    pub(super) tilings: [Tiling; 4],
    /// Whether each tensor goes through a buffer.
    pub(super) packed: [bool; 3],
    /// For `A` and `B`, if it is packed as words, the bytes from one of a word's numbers to the next.
    pub(super) interleaved: [Option<isize>; 2],
    /// How many axes of the vectors' bundle, from the fastest, form the runs that vectors cover.
    pub(super) run_axes: usize,
    /// The most columns in a tile.
    pub(super) widest: usize,
    /// The blocks of columns whose `B` is packed at once, and the blocks of rows that then use it.
    pub(super) panels: [usize; 2],
    /// Whether the threads share the packed blocks of `B`.
    pub(super) shares: bool,
    /// The bytes of the buffer from which streaming stores write the result, or 0.
    pub(super) staging_bytes: usize,
    pub(super) split: SplitK,
    /// The bytes of one packed block of each tensor, and of each buffer for conversions.
    pub(super) pitches: [usize; 4],
    /// For one block of all four bundles that is in the cache.
    pub(super) block_cycles: usize,
    pub cost: Cost,
}

/// The smallest stride that `access` has on a bundle.
pub(super) fn nearest(tiling: &Tiling, access: &Access) -> usize {
    let strides = tiling.cuts.iter().map(|cut| access.strides[cut.axis].unsigned_abs());
    strides.filter(|&stride| stride != 0).min().unwrap_or(usize::MAX)
}

impl Plan {
    /// A plan with no blocks yet.
    pub(super) fn new((set, along, work): Kernels, inputs: [usize; 2], tilings: [&Tiling; 4]) -> Plan {
        Plan {
            along,
            set,
            work,
            inputs,
            tilings: [tilings[BATCH].clone(), tilings[ROWS].clone(), tilings[COLUMNS].clone(), tilings[TERMS].clone()],
            packed: [false; 3],
            interleaved: [None; 2],
            run_axes: 0,
            widest: 1,
            panels: [1; 2],
            shares: false,
            staging_bytes: 0,
            split: SplitK::NONE,
            pitches: [0; 4],
            block_cycles: 0,
            cost: Cost::default(),
        }
    }

    pub(super) fn lanes(&self) -> usize {
        self.set.bytes / self.work.size()
    }

    pub(super) fn shapes(&self) -> [BlockShape; 4] {
        let [batch, rows, columns, terms] = &self.tilings;
        [batch.shape(), rows.shape(), columns.shape(), terms.shape()]
    }

    /// Whether vectors of `tensor` are loaded or stored whole.
    pub(super) fn has_lanes(&self, tensor: usize) -> bool {
        self.along == VectorAxis::Batch || OWNERS[lane_bundle(self.along)].contains(&tensor)
    }

    /// Whether a tensor's elements change on their way to or from the micro-kernel.
    pub(super) fn converts(&self, step: &Step, tensor: usize) -> bool {
        !same_bits(accesses(step, self.inputs)[tensor].dtype, self.work)
            || !same_bits(step.compute, self.work)
            || if tensor == C { !step.epilogue.is_identity() } else { !step.inputs[self.inputs[tensor]].is_plain() }
    }

    /// The length of the runs that vectors cover.
    pub(super) fn run(&self, step: &Step, shapes: &[BlockShape; 4]) -> usize {
        let runs = &shapes[lane_bundle(self.along)][..self.run_axes];
        let tensors = accesses(step, self.inputs).into_iter().enumerate();
        let direct = tensors.filter(|&(tensor, _)| self.has_lanes(tensor) && !self.packed[tensor]);
        direct.map(|(_, access)| leading_run(runs, access)).fold(volume(runs), usize::min)
    }

    /// The layout of a packed block.
    pub(super) fn layout(&self, tensor: usize, shapes: &[BlockShape; 4]) -> PackedLayout {
        let [batch, rows, columns, terms] = shapes.each_ref().map(|shape| &shape[..]);
        let (runs, others) = shapes[lane_bundle(self.along)].split_at(self.run_axes);
        let own = if tensor == A { rows } else { columns };
        let order: [&[(usize, usize)]; 4] = match (self.along, tensor) {
            (VectorAxis::Columns, A) => [terms, rows, batch, &[]],
            (VectorAxis::Columns, B) => [runs, terms, others, batch],
            (VectorAxis::Columns, _) => [runs, others, rows, batch],
            (VectorAxis::Batch, C) => [runs, columns, rows, others],
            (VectorAxis::Batch, _) => [runs, terms, own, others],
            (VectorAxis::Terms, C) => [rows, columns, batch, &[]],
            (VectorAxis::Terms, _) => [runs, others, own, batch],
        };
        let mut layout = PackedLayout::dense(&order[..1]);
        if self.has_lanes(tensor) {
            layout.len = layout.len.max(self.lanes());
        }
        if self.shares && tensor == B {
            layout.len = layout.len.next_multiple_of(self.lanes());
        }
        // An odd number of lines spreads the rows of a large block over the whole cache.
        let line = LINE / self.work.size();
        let rows: usize = order[1..].iter().map(|shape| volume(shape)).product();
        let one_micro_panel =
            self.along == VectorAxis::Columns && tensor == B && layout.len <= self.widest * self.lanes();
        if tensor != C && rows > PADDED_ROWS && layout.len >= 2 * line + usize::from(!self.shares) && !one_micro_panel {
            layout.len = (layout.len.div_ceil(line) | 1) * line;
        }
        order[1..].iter().for_each(|shape| layout.extend(shape));
        layout
    }

    /// The axes of a block of the output.
    pub(super) fn result_shape(shapes: &[BlockShape; 4]) -> BlockShape {
        shapes[..TERMS].iter().flatten().copied().collect()
    }

    /// The buffers for each block of `C`.
    pub(super) fn levels(&self) -> usize {
        cascade::levels(self.split.each)
    }
}

/// The bundle that the lanes of a vector run along.
pub(super) fn lane_bundle(along: VectorAxis) -> usize {
    match along {
        VectorAxis::Columns => COLUMNS,
        VectorAxis::Batch => BATCH,
        VectorAxis::Terms => TERMS,
    }
}

/// `A`, `B` and `C`.
pub(super) fn accesses(step: &Step, inputs: [usize; 2]) -> [&Access; 3] {
    [&step.inputs[inputs[0]].access, &step.inputs[inputs[1]].access, &step.output]
}
