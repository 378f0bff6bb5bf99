//! The CUDA C of a tile kernel: its constants and address arithmetic, between the parts that never change.

use super::planes::FLAGS;
use super::problem::{A, B, C, D, spans};
use super::spec::Spec;
use super::staging;
use super::tiling::{G, K, M, Math, N};
use super::walk::Walk;
use crate::program::Role;

/// The name of the entry point.
pub(crate) const ENTRY: &str = "einfold_tile";

pub(super) const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// Appends a formatted line.
macro_rules! emit {
    ($writer:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        $writer.text.extend([line.as_str(), "\n"]);
    }};
}

pub(super) use emit;

pub(super) struct Writer<'a> {
    pub spec: &'a Spec,
    pub text: String,
}

pub(crate) fn source(spec: &Spec) -> String {
    let text = [include_str!("instructions.cuh"), include_str!("elements.cuh")].concat();
    let mut writer = Writer { spec, text };
    if spec.tiling.is_bulk() {
        writer.text += include_str!("bulk.cuh");
    }
    writer.constants();
    writer.types();
    writer.locate(false);
    writer.locate(true);
    if [A, B, C].into_iter().any(|tensor| spec.tiling.is_shifted(tensor)) {
        writer.text += include_str!("shifted.cuh");
    }
    for tensor in [A, B] {
        writer.fetch(tensor);
        writer.deposit(tensor);
        writer.align(tensor);
        if spec.tiling.is_bulk() {
            writer.fetch_boxes(tensor);
        }
    }
    [G, M, N].into_iter().for_each(|role| writer.spot(role));
    if spec.tiling.staged {
        let strides = staging::strides(spec);
        writer.staging(&strides);
        writer.drain(&strides);
    }
    if spec.tiling.math.is_warpgroup() {
        writer.wgmma();
    }
    writer.text + include_str!("epilogue.cuh") + include_str!("products.cuh") + include_str!("kernel.cuh")
}

pub(super) fn joined(parts: impl Iterator<Item = String>, separator: &str, empty: &str) -> String {
    let parts: Vec<String> = parts.collect();
    if parts.is_empty() { empty.into() } else { parts.join(separator) }
}

pub(super) fn sum(terms: impl Iterator<Item = String>) -> String {
    joined(terms, " + ", "0")
}

pub(super) fn all(conditions: impl Iterator<Item = String>) -> String {
    joined(conditions, " && ", "true")
}

/// The type that moves this many bytes at once.
pub(super) fn bits(bytes: usize) -> &'static str {
    ["unsigned short", "unsigned", "uint2", "uint4"][bytes.ilog2() as usize - 1]
}

/// One pass of a walk, as expressions.
pub(super) struct Pass {
    /// Whether the thread has an element of the box.
    pub in_box: String,
    /// Whether that lies inside the tensor.
    pub inside: String,
    /// Its offset in shared memory.
    pub place: String,
    /// The distance in device memory from the pass before.
    pub advance: String,
    /// What the pass adds along the first axis.
    pub along: usize,
}

impl Writer<'_> {
    pub fn define(&mut self, name: &str, value: impl Into<usize>) {
        emit!(self, "#define {name} {}", value.into());
    }

    fn constants(&mut self) {
        let (spec, tiling) = (self.spec, &self.spec.tiling);
        let maths = [
            (Math::Half, "HALF"),
            (Math::Warpgroup, "WARPGROUP"),
            (Math::Planes, "PLANES"),
            (Math::Tf32, "TF32"),
            (Math::Double, "DOUBLE"),
        ];
        maths.into_iter().for_each(|(math, name)| self.define(name, math as usize));
        self.define("MATH", tiling.math as usize);
        self.define("THREADS", tiling.threads());
        self.define("BLOCKS", tiling.blocks);
        self.define("STAGES", tiling.stages);
        self.define("AHEAD", tiling.ahead());
        self.define("AXES", spec.axes.len());
        self.define("PARTS", 1 + usize::from(spec.complex));
        self.define("DEPTH", tiling.padded(K));
        self.define("PADDED_DEPTH", tiling.padded(K) > tiling.sizes[K]);
        self.define("ONE_STEP", spec.loops.iter().all(|&axis| spec.axes[usize::from(axis)].role != Role::Summed));
        for (role, name) in [(G, "G"), (M, "M"), (N, "N")] {
            self.define(&format!("SIZE_{name}"), tiling.sizes[role]);
            self.define(&format!("WARPS_{name}"), tiling.warps[role]);
            self.define(&format!("EACH_{name}"), tiling.each[role]);
        }
        for (tensor, name, outer) in [(A, "A", M), (B, "B", N)] {
            let operand = &tiling.operands[tensor];
            self.define(&format!("{name}_START"), tensor * tiling.ring_bytes(A));
            self.define(&format!("{name}_BYTES"), operand.bytes);
            self.define(&format!("{name}_ROWS"), operand.rows);
            self.define(&format!("{name}_WIDTH"), operand.width);
            self.define(&format!("{name}_K_MINOR"), operand.k_minor);
            self.define(&format!("{name}_RESIDENT"), operand.resident);
            self.define(&format!("{name}_CONJUGATE"), spec.conjugate[tensor]);
            for (role, along) in [(G, "G"), (outer, "OUTER"), (K, "K")] {
                self.define(&format!("{name}_{along}"), spec.role_stride(tensor, role));
            }
        }
        self.define("C_START", tiling.operand_bytes());
        self.define("BULK", tiling.is_bulk());
        self.define("BULK_BYTES", tiling.boxes.iter().flatten().map(|boxes| boxes.bytes(&tiling.tile)).sum::<usize>());
        self.define("BARRIERS", tiling.operand_bytes() + spec.staging_bytes);
        self.define("BANDED", spec.banded);
        self.define("FLAGS", spec.gate.map_or(0, |_| FLAGS));
        self.define("FOR_UNUSUAL", spec.gate == Some(true));
        self.define("STAGED", tiling.staged);
        self.define("DEFERS", tiling.defers);
        self.define("FETCHES_LATE", tiling.fetches_late);
        self.define("PAIRED", tiling.paired);
        self.define("ALPHA", spec.alpha);
        self.define("ADDEND", spec.addend);
        self.define("BETA", spec.beta);
        self.define("D_CONJUGATE", spec.conjugate[D]);
        emit!(self, "#define MMA_HALF mma_{}", spec.dtypes[A]);
        emit!(self, "#define LANE (threadIdx.x % 32)");
        emit!(self, "#define WARP_M (threadIdx.x / 32 % WARPS_M)");
        emit!(self, "#define WARP_N (threadIdx.x / 32 / WARPS_M % WARPS_N)");
        emit!(self, "#define WARP_G (threadIdx.x / 32 / WARPS_M / WARPS_N % WARPS_G)");
    }

    fn types(&mut self) {
        let spec = self.spec;
        for (dtype, name) in spec.dtypes.iter().zip(["A", "B", "C", "D"]) {
            emit!(self, "typedef {dtype} {name};");
        }
        emit!(self, "typedef {} Real;", if spec.tiling.math == Math::Double { "double" } else { "float" });
        emit!(self, "typedef {} Index;", if spec.wide { "long long" } else { "int" });
        self.text += include_str!("parameters.cuh");
        emit!(self, "struct Held {{");
        for tensor in [A, B].into_iter().filter(|&tensor| spec.tiling.operands[tensor].held) {
            let vector = bits(2 * spec.tiling.operands[tensor].vector);
            emit!(self, "    {vector} {}[{}];", NAMES[tensor], spec.walk(tensor).passes());
        }
        emit!(self, "    unsigned starts[2];\n}};");
    }

    pub fn stride(&self, tensor: usize, axis: usize) -> String {
        if tensor != D && self.spec.axes[axis].unit[tensor] {
            "1".into()
        } else {
            format!("p.strides[{tensor}][{axis}]")
        }
    }

    /// The function that finds the corner of a tile from its number, or moves it to a step along the sum.
    fn locate(&mut self, summed: bool) {
        let spec = self.spec;
        let name = if summed { "locate_step" } else { "locate_tile" };
        emit!(self, "DEVICE unsigned {name}(const Parameters& p, unsigned number, Corner& at) {{");
        if !summed {
            emit!(self, "    at.a = at.b = at.c = at.d = 0;");
            emit!(
                self,
                "    _Pragma(\"unroll\") for (int axis = 0; axis < AXES; axis++) at.left[axis] = p.extents[axis];"
            );
        }
        if spec.banded && !summed {
            emit!(self, "    number = unband(p, number);");
        }
        let loops = spec.loops.iter().map(|&axis| usize::from(axis));
        let loops: Vec<usize> = loops.filter(|&axis| (spec.axes[axis].role == Role::Summed) == summed).collect();
        let split = spec.split && !summed;
        for &axis in &loops {
            let last = !split && loops.last() == Some(&axis);
            let digit = if last { "number".into() } else { format!("take_digit(number, p.counts[{axis}])") };
            emit!(self, "    int x{axis} = {digit} * {};", spec.tiling.tile[axis]);
            emit!(self, "    at.left[{axis}] -= x{axis};");
            for tensor in [A, B, C, D].into_iter().filter(|&tensor| spans(tensor, spec.axes[axis].role)) {
                emit!(self, "    at.{} += x{axis} * {};", NAMES[tensor], self.stride(tensor, axis));
            }
        }
        if split {
            emit!(self, "    at.c += number * (Index)p.outputs;");
        }
        emit!(self, "    return {};\n}}", if split { "number" } else { "0" });
    }

    /// Defines a thread's coordinates, its `place` in shared memory and its `offset` in device memory.
    pub fn begin_walk(&mut self, tensor: usize, walk: &Walk, strides: &[usize]) -> Vec<Pass> {
        emit!(self, "    if (threadIdx.x >= {}) return;", walk.threads());
        let mut before = 1;
        for leg in &walk.legs {
            emit!(self, "    int x{} = threadIdx.x / {before} % {} * {};", leg.axis, leg.threads, leg.width);
            before *= leg.threads;
        }
        let axes = || walk.legs.iter().map(|leg| leg.axis);
        emit!(self, "    int place = {};", sum(axes().map(|axis| format!("x{axis} * {}", strides[axis]))));
        emit!(
            self,
            "    Index offset = {};",
            sum(axes().map(|axis| format!("x{axis} * {}", self.stride(tensor, axis))))
        );
        let pass = |number: usize| {
            let legs = || walk.legs.iter().zip(walk.pass(number));
            let cut = legs().filter(|(leg, at)| at + leg.span() > leg.length);
            // A shifted run checks its own end.
            let shifted = usize::from(self.spec.tiling.is_shifted(tensor));
            let ragged = legs().skip(shifted).filter(|(leg, _)| self.spec.axes[leg.axis].ragged);
            let moves = legs().zip(walk.pass(number.saturating_sub(1))).filter(|((_, at), before)| at != before);
            Pass {
                in_box: all(cut.map(|(leg, at)| format!("x{} < {}", leg.axis, leg.length - at))),
                inside: all(ragged.map(|(leg, at)| format!("{at} < at.left[{0}] - x{0}", leg.axis))),
                place: format!("place + {}", legs().map(|(leg, at)| at * strides[leg.axis]).sum::<usize>()),
                advance: sum(moves.map(|((leg, at), before)| {
                    format!("{} * {}", at as isize - before as isize, self.stride(tensor, leg.axis))
                })),
                along: walk.pass(number).next().unwrap_or(0),
            }
        };
        (0..walk.passes()).map(pass).collect()
    }

    /// Hopper's product of 64 rows by all the columns. The instruction names each register, so it is generated.
    fn wgmma(&mut self) {
        let (tiling, dtype) = (&self.spec.tiling, self.spec.dtypes[A]);
        let (columns, count) = (tiling.padded(N), tiling.each[N] * 4);
        let [a, b] = tiling.operands.map(|operand| u8::from(!operand.k_minor));
        let registers = joined((0..count).map(|at| format!("%{at}")), ", ", "");
        let sums = joined((0..count).map(|at| format!("\"+f\"(c[{}][{}])", at / 4, at % 4)), ", ", "");
        emit!(self, "template <int ADD>");
        emit!(self, "DEVICE void wgmma(float (&c)[EACH_N][4], unsigned long long a, unsigned long long b) {{");
        emit!(self, "    asm volatile(\"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype} \"");
        emit!(self, "        \"{{{registers}}}, %{count}, %{}, %{}, 1, 1, {a}, {b};\"", count + 1, count + 2);
        emit!(self, "        : {sums} : \"l\"(a), \"l\"(b), \"n\"(ADD));\n}}");
    }
}
