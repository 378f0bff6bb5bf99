//! The source of a patch kernel and its arguments. What lies in shared memory is constant, while the strides in device
//! memory and the numbers of patches and steps are arguments.

use std::fmt::Write;

use super::digits::{Fields, digits};
use super::patching::{CORNERS, Patching};
use super::problem::{PARTIAL, Problem};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::operation::{Code, KernelLaunch};
use crate::backend::cuda::tile::arguments::{Arguments, Divisor};
use crate::backend::cuda::tile::kernel::{PRELUDE, warp_atom};
use crate::backend::cuda::tile::problem::{A, B, C};
use crate::backend::cuda::tile::tiling::{G, K, M, N};
use crate::backend::gpu::timing::WARP;
use crate::program::{ALIGNMENT, Step};

pub(crate) const ENTRY: &str = "einfold_patch";

/// The loop over slices of terms is unrolled until a turn has about so many instructions of the tensor cores, or so
/// many slices.
const UNROLLED_ATOMS: usize = 32;
const UNROLLED_SLICES: usize = 4;

/// All that the kernel depends on, and the resources of its blocks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    /// The types, the constants and the arguments that the hand-written files refer to.
    header: String,
    is_copy: bool,
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Signature {
    pub fn source(&self) -> String {
        let files = concat!(
            include_str!("../kernel/loader_cp_async.cuh"),
            include_str!("tables.cuh"),
            include_str!("copies.cuh"),
            include_str!("job.cuh"),
        );
        let product = concat!(include_str!("../kernel/mma_parts.cuh"), include_str!("job_product.cuh"));
        let work = if self.is_copy { include_str!("job_copy.cuh") } else { product };
        [PRELUDE, &self.header, files, work, include_str!("kernel.cuh")].concat()
    }
}

#[derive(Default)]
struct Header(String);

impl Header {
    fn number(&mut self, name: &str, value: usize) {
        _ = writeln!(
            self.0,
            "constexpr {} {name} = {value};",
            if value > i32::MAX as usize { "unsigned" } else { "int" }
        );
    }

    fn array(&mut self, name: &str, values: impl IntoIterator<Item = impl ToString>) {
        let values: Vec<String> = values.into_iter().map(|value| value.to_string()).collect();
        _ = writeln!(self.0, "__device__ constexpr int {name}[] = {{{}}};", values.join(", "));
    }

    fn types(&mut self, step: &Step, problem: &Problem, patching: &Patching) {
        let result = step.output.dtype;
        let bits = ["unsigned char", "unsigned short", "unsigned", "uint2", "uint4"];
        let [a, b] = [A, B].map(|tensor| patching.tensor(problem, tensor).dtype);
        if a.is_byte() || b.is_byte() {
            self.0 += concat!(include_str!("../kernel/integers.cuh"), include_str!("../kernel/bytes.cuh"));
        }
        for (dtype, name) in [
            (a.name(), "StoredA"),
            (b.name(), "StoredB"),
            (problem.held.name(), "Element"),
            (result.name(), "Result"),
            (bits[(patching.job.vectors[C].width * result.size()).ilog2() as usize], "ResultBits"),
            (problem.compute.real().name(), "Compute"),
            (problem.atom.map_or("f32", |atom| atom.accumulator), "Real"),
        ] {
            _ = writeln!(self.0, "typedef {dtype} {name};");
        }
        self.0.extend(problem.atom.map(|atom| warp_atom(atom, problem.math)));
    }

    /// How warps share the box, and find their elements.
    fn jobs(&mut self, problem: &Problem, patching: &Patching, fields: &Fields) {
        let (job, tile, roles) = (&patching.job, &patching.knobs.tile, [G, M, N, K]);
        for (name, each) in ["G", "M", "N"].into_iter().zip(job.each) {
            self.number(&format!("EACH_{name}"), each);
        }
        for (name, vector) in ["A", "B", "C"].into_iter().zip(job.vectors) {
            self.number(&format!("{name}_ROLE"), vector.role);
            self.number(&format!("{name}_WIDTH"), vector.width);
        }
        self.array("JOBS", patching.jobs);
        self.array("SIZES", patching.sizes);
        self.array("SLOTS", roles.map(|role| patching.slots(problem, role)));
        self.array("SPANS", patching.spans);
        self.array("WIDESTS", roles.map(|role| job.vectors.iter().fold(1, |widest, it| it.along(role).max(widest))));
        let stride = |tensor: usize, role: usize| patching.stride(problem, tensor, role);
        let strides = [A, B, C].into_iter().flat_map(|tensor| roles.map(|role| stride(tensor, role)));
        self.array("STRIDES", strides.map(|stride| stride.map_or(-1, |bytes| bytes as isize)));
        let has_holes = patching.has_holes(problem);
        let is_listed = |role: usize| {
            [A, B, C].into_iter().any(|t| stride(t, role).is_none())
                || if role == K { has_holes } else { patching.knobs.direct }
        };
        self.array("LISTED", roles.map(is_listed));
        self.number("HAS_HOLES", has_holes.into());
        self.number("TERM_FIELDS", problem.summed().iter().fold(0, |bits, &axis| bits | fields.mask(tile, axis)));
        self.number("SHALLOW", patching.is_shallow(problem).into());
        let atoms = job.each.iter().product::<usize>() * problem.parts().pow(2);
        self.number("UNROLL", (UNROLLED_ATOMS / atoms).clamp(1, UNROLLED_SLICES));
    }

    /// Where each table and each image lies.
    fn memory(&mut self, problem: &Problem, patching: &Patching) {
        let mut end = 0;
        let mut take = |bytes: usize| (end, end += bytes).0;
        let fixed = patching.fixed_bytes(problem).map(&mut take);
        let streams = |t: usize| t != C && !patching.resident[t];
        let [a, b] = [A, B].map(|t| take(patching.images[t].bytes * if streams(t) { patching.stages } else { 1 }));
        for (name, tables) in [("PIECE_TABLES", 1..4), ("NEAR_TABLES", 4..8), ("FAR_TABLES", 8..12)] {
            self.array(name, &fixed[tables]);
        }
        self.array("IMAGES", [a, b, fixed[12]]);
        self.array("STAGE_BYTES", [A, B, C].map(|t| if streams(t) { patching.images[t].bytes } else { 0 }));
    }

    /// How the images are copied.
    fn copies(&mut self, problem: &Problem, patching: &Patching, fields: &Fields) {
        let (tile, pieces) = (&patching.knobs.tile, patching.images.map(|image| image.piece));
        let axes = [A, B, C].map(|t| patching.tensor(problem, t).order.split_at(pieces[t].axes));
        self.array("PIECES", patching.images.map(|image| image.pieces));
        self.array("TEAMS", [A, B, C].map(|t| patching.team(t).0));
        self.array("VECTORS_EACH", [A, B, C].map(|t| patching.team(t).1));
        // A piece that starts on its boundary needs no arithmetic for that.
        self.array(
            "BOUNDARIES",
            pieces.map(|piece| Some(piece.vectors().0).filter(|&it| it > piece.alignment).unwrap_or(1)),
        );
        self.array("HAS_RAGGED_PIECES", axes.map(|(_, outer)| outer.iter().any(|&axis| fields.units[axis] > 0)));
        self.number("ENDS", patching.ends(problem));
        // The length of a piece, and that of the terms, follows the limit of its last axis if that is ragged.
        let wholes = [A, B, C].map(|t| (axes[t].0.last().copied(), pieces[t].bytes));
        let length = |(last, whole): (Option<usize>, usize)| match last.filter(|&axis| fields.units[axis] > 0) {
            Some(axis) => {
                let shift = fields.units[axis].ilog2() as usize;
                [shift, fields.mask(tile, axis) >> shift, whole / tile[axis]]
            }
            None => [0, 0, whole],
        };
        let lengths = wholes.into_iter().chain([(patching.axes(problem, K).last(), patching.sizes[K])]).map(length);
        for (at, name) in ["LENGTH_SHIFTS", "LENGTH_MASKS", "LENGTH_UNITS"].into_iter().enumerate() {
            self.array(name, lengths.clone().map(|length| length[at]));
        }
    }
}

fn arguments(step: &Step, problem: &Problem, patching: &Patching, fields: &Fields) -> Arguments {
    let (knobs, mut arguments) = (&patching.knobs, Arguments::default());
    arguments.begin("Patch", "patch");
    arguments.pointer("const StoredA", "a", step.inputs[usize::from(knobs.swapped)].access.place);
    arguments.pointer(
        "const StoredB",
        "b",
        step.inputs[usize::from(!knobs.swapped && !problem.is_copy())].access.place,
    );
    arguments.pointer("Result", "c", step.output.place);
    arguments.number("items", (patching.patches * patching.parts) as u32);
    arguments.number("steps", patching.steps as u32);
    arguments.number("steps_each", Divisor(patching.steps_each));
    arguments.number("part_stride", problem.tensors[PARTIAL].apart as u32);
    // From this offset of its corner on, a box's last vector may reach past the tensor's last element.
    let last_corner = |t: usize| {
        let (tensor, piece) = (patching.tensor(problem, t), patching.images[t].piece);
        let spare = tensor.order.iter().map(|&axis| (problem.extents[axis] - knobs.tile[axis]) * tensor.strides[axis]);
        let first = spare.sum::<usize>().saturating_sub(ALIGNMENT / tensor.dtype.size());
        if piece.is_whole_vectors(problem, tensor) { u32::MAX } else { first as u32 }
    };
    arguments.array("last_corners", [A, B].map(last_corner));
    let digits = digits(problem, patching, fields);
    arguments.array("lists", digits.starts);
    arguments.array("radices", digits.radices);
    arguments.array("values", digits.values);
    arguments
}

/// The launch of a patching, if the kernel can count its turns. With split-K, the output of `step` is the first of the
/// dense parts.
pub(super) fn launch(step: &Step, problem: &Problem, patching: &Patching, hardware: &Hardware) -> Option<KernelLaunch> {
    let (knobs, fields, mut header) = (&patching.knobs, Fields::new(problem, &patching.knobs.tile), Header::default());
    let arguments = patching.is_countable().then(|| arguments(step, problem, patching, &fields))?;
    let (threads, is_complex) = (WARP * knobs.form.warps, problem.parts() == 2);
    header.types(step, problem, patching);
    for (name, value) in [
        ("THREADS", threads),
        ("BLOCKS", knobs.form.blocks),
        ("STAGES", patching.stages),
        ("CORNERS", CORNERS),
        ("GUARDS", fields.guards),
        ("LIMITS", fields.limits),
        ("PARTS", problem.parts()),
    ] {
        header.number(name, value);
    }
    for (name, holds) in [
        ("A_CONJUGATE", is_complex && step.inputs[usize::from(knobs.swapped)].conjugate),
        ("B_CONJUGATE", is_complex && step.inputs[usize::from(!knobs.swapped)].conjugate),
        // Which input gives the rows decides the order of a complex sum's instructions.
        ("SWAPPED", is_complex && knobs.swapped),
        ("IS_COPY", problem.is_copy()),
        ("DIRECT", knobs.direct),
        ("ONE_STEP", patching.steps_each == 1),
        ("HAS_EMPTY_STEPS", patching.parts * patching.steps_each > patching.steps),
    ] {
        header.number(name, holds.into());
    }
    header.jobs(problem, patching, &fields);
    header.copies(problem, patching, &fields);
    header.memory(problem, patching);
    // A block asks for its whole share, so that no multiprocessor gets more blocks than another.
    let shared_bytes = knobs.form.shared_bytes(hardware);
    let signature = Signature {
        header: header.0 + &arguments.layout.to_string(),
        is_copy: problem.is_copy(),
        threads,
        shared_bytes,
    };
    Some(KernelLaunch::new(Code::Patch(Box::new(signature)), patching.grid, arguments.words))
}
