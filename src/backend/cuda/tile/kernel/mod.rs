//! A tile kernel, composed of a scheduler, two loaders, an MMA atom, a main loop and an epilogue.
//!
//! Each part has a Rust file here. It states the part's compile-time choices, declares its arguments, generates its
//! address arithmetic, and appends those of the `.cuh` files beside it that the choices call for.

mod epilogue;
mod jumps;
mod loader;
mod mainloop;
mod mma;
mod scheduler;
pub(super) mod staging;
mod widening;
mod writer;

use smallvec::SmallVec;

use super::arguments::{Arguments, Layout};
use super::atom::Atom;
use super::bf16x3::Gate;
use super::jump::JumpSpec;
use super::problem::{A, B, C, Order, Problem};
use super::registers::WARPGROUP;
use super::thread_map::ThreadMap;
use super::tiling::{G, K, M, N, ROLES, Tiling};
use crate::backend::cuda::operation::Argument;
use crate::program::{Access, Role, Step};
use crate::types::DType;
use epilogue::Epilogue;
use loader::Loader;
use scheduler::Scheduler;
use writer::{Writer, emit};

/// The name of the entry point.
pub(crate) const ENTRY: &str = "einfold_tile";

pub(super) use self::mma::warp_atom;

/// What every hand-written kernel starts with.
pub(crate) const PRELUDE: &str = concat!(
    include_str!("../../../gpu/print/await_previous.cuh"),
    include_str!("ptx.cuh"),
    include_str!("elements.cuh")
);

/// A product with all its choices made, from which a kernel and its arguments follow.
pub(super) struct Instance<'a> {
    pub step: &'a Step,
    pub problem: &'a Problem,
    pub tiling: &'a Tiling,
    pub atom: Atom,
    /// The parts of each sum.
    pub split_k: usize,
    /// The columns of tiles in a group of the rasterisation, if there is one.
    pub raster_width: Option<usize>,
    pub gate: Option<Gate>,
}

impl Instance<'_> {
    /// A, B, the result, and then the epilogue's inputs.
    fn accesses(&self) -> impl Iterator<Item = &Access> {
        let factors = [A, B].map(|tensor| &self.problem.factor(self.step, tensor).access);
        factors.into_iter().chain([&self.step.output]).chain(self.step.epilogue.inputs.iter().map(|x| &x.access))
    }

    /// Whether offsets need 64 bits. They are also computed, though never followed, for tiles' parts outside a tensor.
    fn is_wide(&self) -> bool {
        let reach = |access: &Access| -> f64 {
            let covered = |axis: usize| self.step.extents[axis] + 2 * self.tiling.tile[axis] - 2;
            access.strides.iter().enumerate().map(|(axis, stride)| covered(axis) as f64 * stride.abs() as f64).sum()
        };
        let jumps = self.problem.jumps.iter();
        let jumped: f64 = jumps
            .map(|it| (it.lookup.extent as f64 + f64::from(it.spec.first).abs()) * it.lookup.stride.abs() as f64)
            .sum();
        let positions = self.problem.jumps.iter().map(|jump| &jump.positions);
        let scales = self.problem.scales.iter().map(|scales| &scales.1);
        self.accesses().chain(positions).chain(scales).any(|access| reach(access) + jumped >= f64::from(i32::MAX))
            || (self.split_k > 1 && self.step.outputs().saturating_mul(self.split_k) >= 1 << 30)
    }
}

/// What a kernel's source knows of a stride.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Stride {
    Zero,
    One,
    Argument,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct AxisSpec {
    pub role: Role,
    /// Whether a tile may reach past the end of the axis.
    pub ragged: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct TensorSpec {
    pub dtype: DType,
    strides: SmallVec<[Stride; 8]>,
}

/// All that a kernel's source depends on, and so its key in the cache. Large extents and most strides are arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spec {
    pub(super) tiling: Tiling,
    pub(super) axes: SmallVec<[AxisSpec; 8]>,
    /// A, B, the result, and then the epilogue's inputs.
    pub(super) tensors: Vec<TensorSpec>,
    /// The axes of A, B and the result, fastest first.
    orders: [Order; 3],
    complex: bool,
    /// Whether A is the step's second input, where that decides the order of a sum's instructions.
    swapped: bool,
    /// Whether offsets have 64 bits.
    wide: bool,
    atom: Atom,
    pub(super) scheduler: Scheduler,
    pub(super) loaders: [Loader; 2],
    pub(super) jumps: Vec<JumpSpec>,
    pub(super) epilogue: Epilogue,
    layout: Layout,
}

/// Where each part's shared memory starts. That of A's loader starts at 0.
struct SharedStorage {
    loader_b: usize,
    epilogue: usize,
    mainloop: usize,
    end: usize,
}

impl Spec {
    /// The kernel for `instance`, and the words of its arguments.
    pub(super) fn new(instance: &Instance<'_>) -> (Spec, Vec<Argument>) {
        let &Instance { step, problem, tiling, .. } = instance;
        let axis = |axis: usize| AxisSpec { role: problem.axes[axis].role, ragged: tiling.is_ragged(problem, axis) };
        let stride = |&stride: &isize| match stride {
            0 => Stride::Zero,
            1 => Stride::One,
            _ => Stride::Argument,
        };
        let tensor = |x: &Access| TensorSpec { dtype: x.dtype, strides: x.strides.iter().map(stride).collect() };
        let (mut arguments, wide) = (Arguments::default(), instance.is_wide());
        let spec = Spec {
            tiling: tiling.clone(),
            axes: (0..problem.axes.len()).map(axis).collect(),
            tensors: instance.accesses().map(tensor).collect(),
            orders: [A, B, C].map(|tensor| problem.tensors[tensor].order.clone()),
            complex: step.compute.is_complex(),
            swapped: problem.swapped && (step.compute.is_complex() || tiling.math.planes() > 1),
            wide,
            atom: instance.atom.clone(),
            scheduler: Scheduler::new(instance, &mut arguments),
            loaders: [A, B].map(|tensor| Loader::new(instance, tensor, wide, &mut arguments)),
            jumps: problem.jumps.iter().map(|jump| jump.spec.clone()).collect(),
            epilogue: Epilogue::new(instance, wide, &mut arguments),
            layout: arguments.layout,
        };
        (spec, arguments.words)
    }

    /// The threads of a block, with those of a producer.
    pub fn threads(&self) -> usize {
        self.tiling.threads() + self.tiling.producer.map_or(0, |_| WARPGROUP)
    }

    pub fn shared_bytes(&self) -> usize {
        self.storage().end
    }

    /// Whether the kernel uses instructions that only this exact architecture has.
    pub fn is_specific(&self) -> bool {
        self.tiling.math.is_warpgroup()
    }

    fn storage(&self) -> SharedStorage {
        let epilogue = self.tiling.operand_bytes();
        let mainloop = epilogue + self.epilogue.staging_bytes;
        SharedStorage {
            loader_b: self.tiling.ring_bytes(A),
            epilogue,
            mainloop,
            end: mainloop + self.tiling.barrier_bytes(),
        }
    }

    /// The axes of a role along which the box has more than one element.
    fn axes_in(&self, role: usize) -> impl Iterator<Item = usize> + '_ {
        (0..self.axes.len()).filter(move |&axis| self.axes[axis].role == ROLES[role] && self.tiling.tile[axis] > 1)
    }

    pub(super) fn thread_map(&self, tensor: usize) -> ThreadMap {
        self.tiling.thread_map(tensor, &self.orders[tensor])
    }

    /// The bytes between an operand's neighbours along a role in shared memory, before any swizzle.
    pub(super) fn role_stride(&self, tensor: usize, role: usize) -> usize {
        let operand = &self.tiling.operands[tensor];
        match role {
            G => operand.matrix,
            M | N if !operand.k_minor => self.loaders[tensor].staged.size(),
            K if operand.k_minor => self.loaders[tensor].staged.size(),
            // `swizzle` takes the row in the high half of a position.
            _ if self.is_specific() => 1 << 16,
            _ => operand.pitch,
        }
    }

    /// The bytes between an operand's neighbours along an axis in shared memory, before any swizzle.
    pub(super) fn axis_stride(&self, tensor: usize, axis: usize) -> usize {
        self.tiling.weights[axis] * self.role_stride(tensor, self.axes[axis].role as usize)
    }
}

/// The CUDA C of a kernel.
pub(crate) fn source(spec: &Spec) -> String {
    let mut writer = Writer { spec, text: PRELUDE.into(), helpers: Vec::new() };
    if spec.tensors.iter().any(|tensor| tensor.dtype.is_integer() || tensor.dtype.is_fp8()) {
        writer.text += concat!(include_str!("integers.cuh"), include_str!("bytes.cuh"));
    }
    writer.tile();
    emit!(writer, "{}", spec.layout);
    writer.scheduler();
    writer.loaders();
    writer.mma();
    writer.mainloop();
    writer.epilogue();
    writer.text += include_str!("kernel.cuh");
    writer.entry();
    writer.helpers.concat() + &writer.text
}

impl Writer<'_> {
    /// The shape of the tile and of the block, which all the parts share.
    fn tile(&mut self) {
        let (spec, tiling) = (self.spec, &self.spec.tiling);
        emit!(self, "typedef {} Real;", spec.atom.accumulator);
        emit!(self, "typedef {} Index;", if spec.wide { "long long" } else { "int" });
        self.constants([("AXES", spec.axes.len()), ("TENSORS", spec.tensors.len()), ("RESULT", C)]);
        self.constants([("THREADS", tiling.threads()), ("PARTS", 1 + usize::from(spec.complex))]);
        self.constants([("SIZE_G", G), ("SIZE_M", M), ("SIZE_N", N)].map(|(name, role)| (name, tiling.sizes[role])));
        self.constants([("WARPS_G", G), ("WARPS_M", M), ("WARPS_N", N)].map(|(name, role)| (name, tiling.warps[role])));
        self.constants([("EACH_G", G), ("EACH_M", M), ("EACH_N", N)].map(|(name, role)| (name, tiling.each[role])));
        self.constants([("DEPTH", tiling.padded(K)), ("JUMPS", spec.jumps.len())]);
        self.flags([("HAS_PRODUCER", tiling.producer.is_some())]);
        self.text += include_str!("tile.cuh");
    }

    fn entry(&mut self) {
        let tiling = &self.spec.tiling;
        let (maps, addresses) = match tiling.uses_tma() {
            true => (", const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b", "{&a, &b}"),
            false => ("", ""),
        };
        emit!(self, "extern \"C\" __global__ void __launch_bounds__({}, {})", self.spec.threads(), tiling.blocks);
        emit!(
            self,
            "{ENTRY}(const Arguments p{maps}) {{\n    Mainloop mainloop{addresses};\n    run(p, mainloop);\n}}"
        );
    }
}
