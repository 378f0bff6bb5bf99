//! Brings a box of a tensor into a buffer through its prologue, and a buffer of results out through the epilogue.

use smallvec::SmallVec;

use super::ahead::Ahead;
use super::isa::Isa;
use super::mover::{Method, Mover, Route};
use super::pass::{self, Pass};
use crate::program::{Access, Epilogue, Input, Step};
use crate::types::{Binary, DType, Scalar, Unary};

/// The layout of a box in a buffer.
#[derive(Clone, Debug, Default)]
pub(super) struct Frame {
    /// Each axis of the step that the box has, with its extent and its stride in the buffer.
    pub axes: SmallVec<[(usize, usize, usize); 8]>,
    /// The elements of the buffer, with any padding.
    pub len: usize,
}

impl Frame {
    /// The shapes one after the other, fastest first, with no padding.
    pub fn dense(shapes: &[&[(usize, usize)]]) -> Frame {
        shapes.iter().fold(Frame { axes: SmallVec::new(), len: 1 }, |frame, shape| frame.then(shape))
    }

    /// Adds slower axes.
    pub fn then(mut self, shape: &[(usize, usize)]) -> Frame {
        for &(axis, extent) in shape {
            self.axes.push((axis, extent, self.len));
            self.len *= extent;
        }
        self
    }

    /// Whether the box lies in the tensor as it does in the buffer.
    pub fn matches(&self, access: &Access) -> bool {
        self.axes.iter().all(|&(axis, extent, stride)| extent == 1 || access.strides[axis] == stride as isize)
            && self.axes.iter().map(|&(_, extent, _)| extent).product::<usize>() == self.len
    }

    /// How to move the box from the tensor if `gathers`, else to it. `None` if there is no need.
    pub fn method(&self, isa: Isa, access: &Access, gathers: bool) -> Option<Method> {
        let routes = self.axes.iter().map(|&(axis, extent, stride)| {
            let (far, near) = (access.strides[axis], stride as isize);
            if gathers { Route { extent, from: far, to: near } } else { Route { extent, from: near, to: far } }
        });
        (!self.matches(access)).then(|| Method::new(isa, access.dtype.size(), routes))
    }
}

/// The passes that turn elements of one dtype into another.
struct Chain {
    isa: Isa,
    dtype: DType,
    /// Each with the scalar that it takes, if any, and that scalar's dtype.
    passes: Vec<(Pass, Option<(usize, DType)>)>,
}

impl Chain {
    fn new(isa: Isa, dtype: DType) -> Chain {
        Chain { isa, dtype, passes: Vec::new() }
    }

    fn convert(mut self, to: DType) -> Chain {
        if !same_bits(self.dtype, to) {
            self.passes.push((pass::convert(self.isa, self.dtype, to), None));
        }
        Chain { dtype: to, ..self }
    }

    fn unary(mut self, unary: Unary) -> Chain {
        if unary != Unary::Identity {
            self.passes.push((pass::unary(self.isa, self.dtype, unary), None));
        }
        self
    }

    fn scale(mut self, scalar: Option<usize>) -> Chain {
        self.passes.extend(scalar.map(|index| (pass::scale(self.isa, self.dtype), Some((index, self.dtype)))));
        self
    }

    fn divide(mut self, scalar: Option<usize>) -> Chain {
        self.passes.extend(scalar.map(|index| (pass::divide(self.dtype), Some((index, self.dtype)))));
        self
    }

    /// Runs the passes from `from`, back and forth between the buffers, starting with the first. The last pass writes
    /// to `last` instead, if there is one. Returns where the result is.
    #[inline]
    unsafe fn run(
        &self,
        mut from: *const u8,
        mut buffers: [*mut u8; 2],
        last: Option<*mut u8>,
        len: usize,
        scalars: &[Scalar],
    ) -> *const u8 {
        for (at, &(pass, scalar)) in self.passes.iter().enumerate() {
            let to = last.filter(|_| at + 1 == self.passes.len()).unwrap_or(buffers[0]);
            let constant = scalar.map(|(index, dtype)| pass::constant(scalars[index], dtype));
            // SAFETY: the caller vouches that each buffer holds `len` elements of every dtype on the way.
            unsafe { pass(to, from, constant.as_ref().map_or(from, |value| value.as_ptr().cast()), len) };
            from = to;
            buffers.swap(0, 1);
        }
        from
    }
}

/// Whether converting between the dtypes changes no bit.
pub(super) fn same_bits(from: DType, to: DType) -> bool {
    from == to || from.is_integer() && to.is_integer() && from.size() == to.size()
}

/// The bytes of the widest element that a step handles.
pub(super) fn widest(step: &Step) -> usize {
    step.accesses().map(|access| access.dtype.size()).fold(step.compute.size(), usize::max)
}

fn movers(isa: Isa, access: &Access, frames: &[Frame], gathers: bool) -> Vec<(Option<Mover>, usize)> {
    let mover = |frame: &Frame| frame.method(isa, access, gathers).map(|method| Mover::new(isa, method, gathers));
    frames.iter().map(|frame| (mover(frame), frame.len)).collect()
}

/// Loads boxes of one input.
pub(super) struct Loader {
    /// For each variant, with its frame's length.
    movers: Vec<(Option<Mover>, usize)>,
    chain: Chain,
}

impl Loader {
    /// The bytes of a loaded box.
    pub fn bytes(&self, variant: usize) -> usize {
        self.movers[variant].1 * self.chain.dtype.size()
    }

    /// The prologue is done in `compute`, and its result is converted to `work`.
    pub fn new(isa: Isa, input: &Input, compute: DType, work: DType, frames: &[Frame]) -> Loader {
        let chain = Chain::new(isa, input.access.dtype);
        let chain = chain.unary(if input.conjugate { Unary::Conjugate } else { Unary::Identity });
        let chain = if input.unary.is_magnitude() && input.access.dtype.is_complex() && !compute.is_complex() {
            chain.unary(input.unary).convert(compute)
        } else {
            chain.convert(compute).unary(input.unary)
        };
        Loader { movers: movers(isa, &input.access, frames, true), chain: chain.scale(input.scale).convert(work) }
    }

    /// Returns where the box is: in `buffer`, or still at `from`.
    ///
    /// # Safety
    /// `from` is the origin of a box of this variant. `buffer` holds its frame in the widest dtype, and so does
    /// `spare` unless the input is used as it is. Both have been written before.
    #[inline]
    pub unsafe fn load(
        &self,
        variant: usize,
        mut from: *const u8,
        [buffer, spare]: [*mut u8; 2],
        scalars: &[Scalar],
        ahead: &Ahead<'_>,
    ) -> *const u8 {
        let (mover, len) = &self.movers[variant];
        let buffers = if self.chain.passes.len() % 2 == 1 { [buffer, spare] } else { [spare, buffer] };
        // SAFETY: as the caller vouches.
        unsafe {
            if let Some(mover) = mover {
                mover.run(buffers[1], from, ahead);
                from = buffers[1];
            }
            self.chain.run(from, buffers, None, *len, scalars)
        }
    }
}

/// Finishes and stores boxes of the output.
pub(super) struct Storer {
    movers: Vec<(Option<Mover>, usize)>,
    /// Up to the addend, if there is one.
    before: Option<(Chain, Loader, Pass)>,
    after: Chain,
    size: usize,
}

impl Storer {
    /// Values arrive as `work`.
    pub fn new(isa: Isa, step: &Step, work: DType, frames: &[Frame]) -> Storer {
        let scaled =
            Chain::new(isa, work).convert(step.compute).divide(step.epilogue.divisor).scale(step.epilogue.alpha);
        let (before, after) = match &step.epilogue.addend {
            Some(addend) => {
                let loader = Loader::new(isa, addend, step.compute, step.compute, frames);
                (Some((scaled, loader, pass::binary(isa, step.compute, Binary::Add))), Chain::new(isa, step.compute))
            }
            None => (None, scaled),
        };
        let after = after.unary(step.epilogue.unary).convert(step.output.dtype);
        Storer { movers: movers(isa, &step.output, frames, false), before, after, size: step.output.dtype.size() }
    }

    /// Whether values of this variant may as well be made in the output.
    pub fn is_idle(&self, variant: usize) -> bool {
        self.before.is_none() && self.after.passes.is_empty() && self.movers[variant].0.is_none()
    }

    /// # Safety
    /// `to` and `addend` are the origins of a box of this variant, and `values` holds its frame. The buffers hold the
    /// frame in the widest dtype and have been written before; they are unused if the step has no epilogue and no
    /// conversion.
    #[inline]
    pub unsafe fn store(
        &self,
        variant: usize,
        mut values: *const u8,
        (to, addend): (*mut u8, *const u8),
        [first, second, third]: [*mut u8; 3],
        scalars: &[Scalar],
        ahead: &Ahead<'_>,
    ) {
        let (mover, len) = &self.movers[variant];
        // SAFETY: as the caller vouches. The addend is read whole before the output is written.
        unsafe {
            if let Some((chain, loader, add)) = &self.before {
                let addend = loader.load(variant, addend, [third, first], scalars, ahead);
                values = chain.run(values, [first, second], None, *len, scalars);
                let sum = if mover.is_none() && self.after.passes.is_empty() { to } else { third };
                add(sum, values, addend, *len);
                values = sum;
            }
            values = self.after.run(values, [first, second], mover.is_none().then_some(to), *len, scalars);
            match mover {
                Some(mover) => mover.run(to, values, ahead),
                None if values != to => to.copy_from_nonoverlapping(values, len * self.size),
                None => {}
            }
        }
    }
}

fn unary_cycles(unary: Unary, vector: f64) -> f64 {
    match unary {
        Unary::Identity => 0.0,
        Unary::Negate | Unary::Abs | Unary::Relu | Unary::Conjugate => vector,
        Unary::Sqrt | Unary::Reciprocal | Unary::Size => 6.0 * vector,
        _ => 15.0,
    }
}

/// The cycles that a prologue takes for each element.
pub(super) fn prologue_cycles(step: &Step, input: &Input) -> f64 {
    let vector = step.compute.size() as f64 / 24.0;
    let passes = [input.conjugate, !same_bits(input.access.dtype, step.compute), input.scale.is_some()];
    vector * passes.into_iter().filter(|&pass| pass).count() as f64 + unary_cycles(input.unary, vector)
}

/// The cycles that the epilogue takes for each element.
pub(super) fn epilogue_cycles(step: &Step) -> f64 {
    let vector = step.compute.size() as f64 / 24.0;
    let Epilogue { divisor, alpha, addend, unary } = &step.epilogue;
    let passes = [divisor.is_some(), alpha.is_some(), !same_bits(step.output.dtype, step.compute)];
    vector * passes.into_iter().filter(|&pass| pass).count() as f64
        + addend.as_ref().map_or(0.0, |addend| 2.0 * vector + prologue_cycles(step, addend))
        + unary_cycles(*unary, vector)
}
