//! The text of a kernel as it is written, and the expressions that several parts need.

use std::fmt::Display;

use super::{Spec, Stride};
pub(super) use crate::backend::cuda::text::{emit, joined, list};
use crate::backend::cuda::tile::problem::C;
use crate::backend::cuda::tile::thread_map::ThreadMap;
use crate::backend::gpu::kernel::Function;
use crate::backend::gpu::print;

/// How many loads from shared memory go ahead of their stores when rows are realigned, and when they are only copied.
/// The compiler will not move a load past a store that might alias it. Each load takes up to four registers, and
/// twice as many with realignment, so either batch takes 32 of them.
pub(super) const REALIGN_BATCH: usize = 4;
pub(super) const COPY_BATCH: usize = 8;

pub(super) struct Writer<'a> {
    pub spec: &'a Spec,
    pub text: String,
    /// The definitions that printed functions rely on.
    pub helpers: Vec<&'static str>,
}

pub(super) fn sum(terms: impl Iterator<Item = String>) -> String {
    joined(terms, " + ", "0")
}

pub(super) fn all(conditions: impl Iterator<Item = String>) -> String {
    joined(conditions, " && ", "true")
}

/// The type that moves this many bytes at once.
pub(super) fn bits(bytes: usize) -> &'static str {
    ["unsigned char", "unsigned short", "unsigned", "uint2", "uint4"][bytes.ilog2() as usize]
}

/// One pass of a thread map, as expressions.
pub(super) struct Pass {
    /// Whether the thread has an element of the box.
    pub in_box: String,
    /// Whether that element lies inside the tensor.
    pub inside: String,
    /// The element's offset in shared memory.
    pub place: String,
    /// The distance in device memory from the pass before.
    pub advance: String,
    /// What the pass adds along the first axis.
    pub along: usize,
}

impl Writer<'_> {
    /// Compile-time numbers, in the scope that is open.
    pub fn constants<const COUNT: usize>(&mut self, values: [(&str, usize); COUNT]) {
        self.define("int", values);
    }

    pub fn flags<const COUNT: usize>(&mut self, values: [(&str, bool); COUNT]) {
        self.define("bool", values);
    }

    fn define<const COUNT: usize>(&mut self, ty: &str, values: [(&str, impl Display); COUNT]) {
        emit!(self, "static constexpr {ty} {};", list(values.iter().map(|(name, value)| format!("{name} = {value}"))));
    }

    /// Prints `function` under the name `compute`.
    pub fn function(&mut self, function: &Function) {
        self.text += &print::cuda::function("compute", function, &mut self.helpers);
    }

    /// Statements that call `compute` on the parts of some elements, and leave the value in `r0` and perhaps `r1`.
    pub fn call(function: &Function, parts: impl Iterator<Item = String>) -> String {
        let results = || (0..function.results.len()).map(|part| format!("r{part}"));
        let scalars = (0..function.scalars.len()).map(|number| format!("p.scalar{number}"));
        let ty = print::cuda::name(function.results[0]);
        format!("{ty} r0, r1 = 0; compute({});", list(results().chain(parts).chain(scalars)))
    }

    /// The real and any imaginary part of `element`, which belongs to this tensor.
    pub fn parts(&self, tensor: usize, element: &str) -> Vec<String> {
        let count = 1 + usize::from(self.spec.tensors[tensor].dtype.is_complex());
        ["re", "im"][..count].iter().map(|part| format!("{part}({element})")).collect()
    }

    /// A stride of a tensor, where `p` is the arguments of the part that moves the tensor.
    pub fn stride(&self, tensor: usize, axis: usize) -> String {
        self.stride_in("p", tensor, axis)
    }

    pub fn stride_in(&self, arguments: &str, tensor: usize, axis: usize) -> String {
        match self.spec.tensors[tensor].strides[axis] {
            Stride::Zero => "0".into(),
            Stride::One => "1".into(),
            Stride::Argument if tensor > C => format!("{arguments}.strides{}[{axis}]", tensor - C - 1),
            Stride::Argument => format!("{arguments}.strides[{axis}]"),
        }
    }

    /// Defines a thread's coordinates, its `place` in shared memory and its `offset` in device memory. `strides` are
    /// those in shared memory.
    pub fn begin_passes(&mut self, tensor: usize, map: &ThreadMap, strides: &[usize]) -> Vec<Pass> {
        emit!(self, "    if (threadIdx.x >= {}) return;", map.threads());
        let mut before = 1;
        for leg in &map.legs {
            emit!(self, "    int x{} = threadIdx.x / {before} % {} * {};", leg.axis, leg.threads, leg.width);
            before *= leg.threads;
        }
        let axes = || map.legs.iter().map(|leg| leg.axis);
        emit!(self, "    int place = {};", sum(axes().map(|axis| format!("x{axis} * {}", strides[axis]))));
        let offset = sum(axes().map(|axis| format!("x{axis} * {}", self.stride(tensor, axis))));
        emit!(self, "    Index offset = {offset};");
        let pass = |number: usize| {
            let legs = || map.legs.iter().zip(map.pass(number));
            let cut = legs().filter(|(leg, at)| at + leg.span() > leg.length);
            // A realigned run checks its own end.
            let realigned = usize::from(self.spec.tiling.is_realigned(tensor));
            let ragged = legs().skip(realigned).filter(|(leg, _)| self.spec.axes[leg.axis].ragged);
            let moves = legs().zip(map.pass(number.saturating_sub(1))).filter(|((_, at), before)| at != before);
            let within = legs().map(|(leg, at)| (leg.axis, format!("(x{} + {at})", leg.axis)));
            let bounds = self.bounds(tensor, within.collect());
            Pass {
                in_box: all(cut.map(|(leg, at)| format!("x{} < {}", leg.axis, leg.length - at))),
                inside: all(ragged.map(|(leg, at)| format!("{at} < at.left[{0}] - x{0}", leg.axis)).chain(bounds)),
                place: format!("place + {}", legs().map(|(leg, at)| at * strides[leg.axis]).sum::<usize>()),
                advance: sum(moves.map(|((leg, at), before)| {
                    format!("{} * {}", at as isize - before as isize, self.stride(tensor, leg.axis))
                })),
                along: map.pass(number).next().unwrap_or(0),
            }
        };
        (0..map.passes()).map(pass).collect()
    }
}
