//! Packs a block of a tensor into a buffer through its prologue, and unpacks a buffer of results through the epilogue.

use smallvec::SmallVec;

use super::copy::{BlockCopy, CopyAxis, CopyPlan, CopyTables};
use super::cost::PASS_BYTES_A_CYCLE;
use super::interleave::Interleaving;
use super::isa::Isa;
use super::prefetch::Prefetcher;
use super::tape::{self, Buffers, Tape, same_bits};
use crate::program::{Access, Input, Step};
use crate::types::{DType, Scalar, Unary};

/// The layout of a block in a buffer.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct PackedLayout {
    /// Each axis of the step that the block has, with its extent and its stride in the buffer.
    pub axes: SmallVec<[(usize, usize, usize); 6]>,
    /// The elements of the buffer, with any padding.
    pub len: usize,
}

impl PackedLayout {
    /// The shapes one after the other, fastest first, with no padding.
    pub fn dense(shapes: &[&[(usize, usize)]]) -> PackedLayout {
        let mut layout = PackedLayout { axes: SmallVec::new(), len: 1 };
        shapes.iter().for_each(|shape| layout.extend(shape));
        layout
    }

    /// Adds slower axes.
    pub fn extend(&mut self, shape: &[(usize, usize)]) {
        for &(axis, extent) in shape {
            self.axes.push((axis, extent, self.len));
            self.len *= extent;
        }
    }

    /// Whether the block lies in the tensor as it does in the buffer.
    pub fn matches(&self, access: &Access) -> bool {
        self.axes.iter().all(|&(axis, extent, stride)| extent == 1 || access.strides[axis] == stride as isize)
            && self.axes.iter().map(|&(_, extent, _)| extent).product::<usize>() == self.len
    }

    /// How to move the block from the tensor if `gathers`, else to it. `None` if there is no need.
    pub fn copy_plan(&self, isa: Isa, access: &Access, gathers: bool) -> Option<CopyPlan> {
        let axes = self.axes.iter().map(|&(axis, extent, stride)| {
            let (far, near) = (access.strides[axis], stride as isize);
            if gathers { CopyAxis { extent, from: far, to: near } } else { CopyAxis { extent, from: near, to: far } }
        });
        (!self.matches(access)).then(|| CopyPlan::new(isa, access.dtype.size(), axes))
    }
}

/// The bytes of the widest element that a step handles.
pub(super) fn widest(step: &Step) -> usize {
    step.accesses().map(|access| access.dtype.size()).fold(step.compute.size(), usize::max)
}

/// The copies between a tensor and the buffers of each variant of a block.
struct Copies {
    /// One for each distinct layout: the copy if one is needed, and the layout's length.
    distinct: Vec<(Option<BlockCopy>, usize)>,
    of_variant: SmallVec<[u32; 4]>,
}

impl Copies {
    fn new(isa: Isa, access: &Access, layouts: &[PackedLayout], gathers: bool) -> Copies {
        let (mut seen, mut tables) = (SmallVec::<[&PackedLayout; 8]>::new(), CopyTables::default());
        let number = |layout| {
            seen.iter().position(|&other| other == layout).unwrap_or_else(|| {
                seen.push(layout);
                seen.len() - 1
            }) as u32
        };
        let of_variant = layouts.iter().map(number).collect();
        let copy = |layout: &&PackedLayout| {
            let plan = layout.copy_plan(isa, access, gathers);
            (plan.map(|plan| BlockCopy::new(isa, plan, gathers, &mut tables)), layout.len)
        };
        Copies { distinct: seen.iter().map(copy).collect(), of_variant }
    }

    #[inline(always)]
    fn of(&self, variant: usize) -> &(Option<BlockCopy>, usize) {
        &self.distinct[self.of_variant[variant] as usize]
    }

    fn footprint(&self) -> usize {
        let tables = self.distinct.iter().flat_map(|(copy, _)| copy).map(BlockCopy::footprint);
        size_of_val(&self.distinct[..]) + tables.sum::<usize>()
    }
}

/// The buffers that any [`Packer`] or [`Unpacker`] of the step needs for its own use. A conversion takes two.
pub(super) fn spare_buffers(step: &Step) -> usize {
    let loading = step.loads().map(|input| input.prologue.most_alive()).fold(2, usize::max);
    let finishing = step.epilogue.expression.most_alive().max(2);
    if step.epilogue.inputs.is_empty() { loading.max(finishing) } else { loading + finishing }
}

/// What takes an input's elements to their values in `compute`.
pub(super) fn prologue(isa: Isa, input: &Input, compute: DType) -> Tape {
    let tape = Tape::new(isa, input.access.dtype);
    let tape = tape.unary(if input.conjugate { Unary::Conjugate } else { Unary::Identity });
    match input.magnitude_first(compute) {
        Some((magnitude, rest)) => tape.unary(magnitude).convert(compute).apply(&rest),
        None => tape.convert(compute).apply(&input.prologue),
    }
}

/// Packs blocks of one input.
pub(super) struct Packer {
    copies: Copies,
    /// For each variant, in place of its copy, if the block is packed as words.
    interleavings: Vec<Interleaving>,
    tape: Tape,
}

impl Packer {
    /// The bytes of a loaded block.
    pub fn bytes(&self, variant: usize) -> usize {
        self.copies.of(variant).1 * self.tape.dtype.size()
    }

    /// The prologue is done in `compute`, and its result is converted to `work`.
    pub fn new(isa: Isa, input: &Input, compute: DType, work: DType, layouts: &[PackedLayout]) -> Packer {
        Packer {
            copies: Copies::new(isa, &input.access, layouts, true),
            interleavings: Vec::new(),
            tape: prologue(isa, input, compute).convert(work),
        }
    }

    /// Packs words whose numbers lie so many bytes `apart` in the tensor.
    pub fn of_words(isa: Isa, access: &Access, apart: isize, layouts: &[PackedLayout]) -> Packer {
        let distinct = layouts.iter().map(|layout| (None, layout.len)).collect();
        Packer {
            copies: Copies { distinct, of_variant: (0..layouts.len() as u32).collect() },
            interleavings: layouts.iter().map(|layout| Interleaving::new(isa, access, apart, layout)).collect(),
            tape: Tape::new(isa, DType::U32),
        }
    }

    /// The bytes that the packer points to.
    pub fn footprint(&self) -> usize {
        self.copies.footprint() + size_of_val(&self.interleavings[..]) + self.tape.footprint()
    }

    /// Returns where the block is: in `buffer`, or still at `from`.
    ///
    /// # Safety
    /// `from` is the origin of a block of this variant, and `buffer` holds its packed layout. Unless the input is used as it is,
    /// there are [`spare_buffers`] `spares`. All have been written before.
    #[inline]
    pub unsafe fn load(
        &self,
        variant: usize,
        mut from: *const u8,
        (buffer, spares): (*mut u8, Buffers),
        scalars: &[Scalar],
        prefetcher: &Prefetcher<'_>,
    ) -> *const u8 {
        let (copy, len) = self.copies.of(variant);
        // SAFETY: as the caller vouches. A prologue has no operand but the element.
        unsafe {
            if let Some(interleaving) = self.interleavings.get(variant) {
                interleaving.run(buffer, from);
                return buffer;
            }
            if let Some(copy) = copy {
                let to = if self.tape.is_empty() { buffer } else { spares.at(0) };
                copy.run(to, from, prefetcher);
                from = to;
            }
            self.tape.run(from, (spares, *len), Some(buffer), scalars, |_, _, _| from)
        }
    }
}

/// Finishes and unpacks blocks of the output.
pub(super) struct Unpacker {
    copies: Copies,
    /// For the epilogue's inputs.
    packers: Vec<Packer>,
    tape: Tape,
}

impl Unpacker {
    /// Values arrive as `work`.
    pub fn new(isa: Isa, step: &Step, work: DType, layouts: &[PackedLayout]) -> Unpacker {
        let packer = |input| Packer::new(isa, input, step.compute, step.compute, layouts);
        let tape = Tape::new(isa, work).convert(step.compute).apply(&step.epilogue.expression);
        Unpacker {
            copies: Copies::new(isa, &step.output, layouts, false),
            packers: step.epilogue.inputs.iter().map(packer).collect(),
            tape: tape.convert(step.output.dtype),
        }
    }

    /// The bytes that the unpacker points to.
    pub fn footprint(&self) -> usize {
        let packers = self.packers.iter().map(Packer::footprint).sum::<usize>() + size_of_val(&self.packers[..]);
        self.copies.footprint() + packers + self.tape.footprint()
    }

    /// Whether values of this variant may as well be made in the output.
    pub fn is_idle(&self, variant: usize) -> bool {
        self.tape.is_empty() && self.copies.of(variant).0.is_none()
    }

    /// # Safety
    /// `to` is the origin of a block of this variant, `input(i)` that of the epilogue's input `i`, and `values` holds the
    /// block's packed layout. Unless the step has no epilogue and no conversion, there are [`spare_buffers`] `spares`.
    #[inline]
    pub unsafe fn store(
        &self,
        variant: usize,
        values: *const u8,
        (to, input): (*mut u8, impl Fn(usize) -> *const u8),
        spares: Buffers,
        scalars: &[Scalar],
        prefetcher: &Prefetcher<'_>,
    ) {
        let (copy, len) = self.copies.of(variant);
        // SAFETY: as the caller vouches. Only the last pass writes the output, each element after it has been read.
        unsafe {
            let load = |operand: usize, buffer, spares| {
                self.packers[operand - 1].load(variant, input(operand - 1), (buffer, spares), scalars, prefetcher)
            };
            let values = self.tape.run(values, (spares, *len), copy.is_none().then_some(to), scalars, load);
            match copy {
                Some(copy) => copy.run(to, values, prefetcher),
                None if values != to => to.copy_from_nonoverlapping(values, len * self.tape.dtype.size()),
                None => {}
            }
        }
    }
}

/// The cycles that a simple pass takes for each element.
fn pass_cycles(step: &Step) -> f64 {
    step.compute.size() as f64 / PASS_BYTES_A_CYCLE
}

/// The cycles that a prologue takes for each element.
pub(super) fn prologue_cycles(step: &Step, input: &Input) -> f64 {
    let passes = u8::from(input.conjugate) + u8::from(!same_bits(input.access.dtype, step.compute));
    pass_cycles(step) * f64::from(passes) + tape::cycles(&input.prologue, step.compute, pass_cycles(step))
}

/// The cycles that the epilogue takes for each element.
pub(super) fn epilogue_cycles(step: &Step) -> f64 {
    let loads: f64 = step.epilogue.inputs.iter().map(|input| pass_cycles(step) + prologue_cycles(step, input)).sum();
    let converts = u8::from(!same_bits(step.output.dtype, step.compute));
    pass_cycles(step) * f64::from(converts)
        + loads
        + tape::cycles(&step.epilogue.expression, step.compute, pass_cycles(step))
}
