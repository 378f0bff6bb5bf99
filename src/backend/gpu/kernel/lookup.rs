//! Loads and positions for the lookups of a step.

use super::{Builder, Divisor, Expr, Ty, Value};
use crate::program::{Lookup, Positions, Step};

/// Where a kernel is in the tensors of a step.
#[derive(Clone, Copy)]
pub(crate) struct Point<'a, 'b> {
    pub step: &'a Step,
    /// Nothing is loaded where this is false.
    pub exists: Expr<'b>,
    /// The offset in the input with this number.
    pub offset: &'a dyn Fn(usize) -> Expr<'b>,
    /// The extent and the stride of the step's lookup with this number.
    pub axis: &'a dyn Fn(usize) -> [Expr<'b>; 2],
}

/// Some axes of a step as one row-major number, with extents and strides that the launch passes.
pub(crate) struct Numbering<'b> {
    /// Fastest first: the extent of each axis but the slowest, and the axis's stride in each of the step's tensors.
    axes: Vec<(Option<Divisor<'b>>, Vec<Expr<'b>>)>,
    origins: Vec<Expr<'b>>,
}

impl<'b> Numbering<'b> {
    /// `axes` come slowest first.
    pub fn new(b: &'b Builder, step: &Step, axes: &[usize]) -> Numbering<'b> {
        let stride = |stride: isize| if matches!(stride, 0 | 1) { b.index(stride) } else { b.param(stride) };
        let axis = |(at, &axis): (usize, &usize)| {
            let strides = step.accesses().map(|access| stride(access.strides[axis]));
            ((at > 0).then(|| b.divisor(step.extents[axis])), strides.collect())
        };
        let origins = step.accesses().map(|_| b.index(0)).collect();
        Numbering { axes: axes.iter().enumerate().rev().map(axis).collect(), origins }
    }

    /// The offset of a point in each tensor.
    pub fn offsets(&self, mut number: Expr<'b>) -> Vec<Expr<'b>> {
        let mut offsets = self.origins.clone();
        for (extent, strides) in &self.axes {
            let coordinate;
            (number, coordinate) = extent.map_or((number, number), |extent| extent.div_rem(number));
            offsets.iter_mut().zip(strides).for_each(|(offset, &stride)| *offset += coordinate * stride);
        }
        offsets
    }
}

impl Builder {
    /// Whether `position`, a number of any integer type, lies inside an axis; and that position, or 0 if it does not.
    pub fn within<'b>(&'b self, position: Expr<'b>, extent: Expr<'b>) -> (Expr<'b>, Expr<'b>) {
        let unsigned = if position.ty.size() == 8 { Ty::U64 } else { Ty::U32 };
        let inside = position.cast(unsigned).lt(extent.cast(unsigned));
        (inside, inside.select(position, 0).cast(self.index_ty()))
    }

    /// [`Builder::within`] for the position of a lookup.
    pub fn position<'b>(&'b self, point: Point<'_, 'b>, lookup: &Lookup, extent: Expr<'b>) -> (Expr<'b>, Expr<'b>) {
        let (access, at) = (&point.step.inputs[lookup.positions].access, (point.offset)(lookup.positions));
        match lookup.kind {
            Positions::Affine(first) => self.within(at + first, extent),
            _ => self.within(self.tensor(access).load_if(point.exists, at, 1)[0].re, extent),
        }
    }

    /// The element of an input before its prologue, through any gathers. One that the term does not read is not loaded.
    pub fn element<'b>(&'b self, point: Point<'_, 'b>, input: usize) -> Value<'b> {
        let access = &point.step.inputs[input].access;
        if !point.step.term_reads(input) {
            return self.value(access.dtype.accumulator(), 0);
        }
        let (exists, offset) = self.locate(point, input);
        self.tensor(access).load_if(exists, offset, 1)[0]
    }

    /// Whether an input has an element at `point`, and its offset after any gathers.
    pub fn locate<'b>(&'b self, point: Point<'_, 'b>, input: usize) -> (Expr<'b>, Expr<'b>) {
        let (mut exists, mut offset) = (point.exists, (point.offset)(input));
        for (number, lookup) in point.step.lookups.iter().enumerate().filter(|(_, lookup)| lookup.tensor == input) {
            let [extent, stride] = (point.axis)(number);
            let (inside, position) = self.position(point, lookup, extent);
            (exists, offset) = (exists & inside, offset + position * stride);
        }
        (exists, offset)
    }
}
