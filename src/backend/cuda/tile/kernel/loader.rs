//! The loaders, which bring the boxes of A and B into shared memory and apply their prologues.
//!
//! A loader's threads copy with `cp.async`; or through registers, if single 16-bit elements must move; or as the
//! aligned vectors around misaligned rows, which they then realign. Otherwise TMA copies for them.

use smallvec::SmallVec;

use super::Instance;
use super::writer::{Pass, REALIGN_BATCH, Writer, bits, emit, list};
use crate::backend::cuda::tile::arguments::Arguments;
use crate::backend::cuda::tile::problem::{A, B, C, HALVES};
use crate::backend::cuda::tile::thread_map::ThreadMap;
use crate::backend::cuda::tile::tiling::{G, K, M, N};
use crate::backend::gpu::kernel::Function;
use crate::program::ALIGNMENT;
use crate::types::DType;

/// The name of each loader's type.
pub(super) const NAMES: [&str; 2] = ["A", "B"];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Loader {
    /// Whether fragments are conjugated as they are loaded. A prologue does that itself.
    conjugate: bool,
    /// Whether the last vector of a row may be cut short.
    pub short: bool,
    /// The function that replaces each element in shared memory.
    pub prologue: Option<Function>,
    /// The dtype of the elements in shared memory.
    pub staged: DType,
    /// If the elements have scales, whether those vary along each axis.
    pub scales: Option<SmallVec<[bool; 8]>>,
}

impl Loader {
    pub(super) fn new(instance: &Instance<'_>, tensor: usize, wide: bool, arguments: &mut Arguments) -> Loader {
        let &Instance { step, problem, tiling, .. } = instance;
        let input = problem.factor(step, tensor);
        let prologue = (!input.is_plain()).then(|| Function::prologue(input, step.compute));
        arguments.begin(NAMES[tensor], ["a", "b"][tensor]);
        arguments.pointer(format!("const {}", input.access.dtype), "origin", input.access.place);
        arguments.strides("strides", &input.access.strides, wide);
        prologue.iter().for_each(|prologue| arguments.scalars(prologue));
        super::jumps::declare(problem, tensor, wide, arguments);
        let ends_early = |axis: usize| !problem.axes[axis].extent.is_multiple_of(tiling.operands[tensor].vector);
        Loader {
            conjugate: input.conjugate && prologue.is_none(),
            short: problem.unit_axis(tensor).is_some_and(ends_early) && !tiling.is_realigned(tensor),
            prologue,
            staged: problem.tensors[tensor].staged,
            scales: problem.scales_of(tensor).map(|scales| super::widening::declare(scales, wide, arguments)),
        }
    }
}

impl Writer<'_> {
    pub(super) fn loaders(&mut self) {
        let tiling = &self.spec.tiling;
        self.text += include_str!("loader_cp_async.cuh");
        for (is_needed, text) in [
            (tiling.math.is_warpgroup(), include_str!("swizzle.cuh")),
            (tiling.uses_tma(), include_str!("loader_tma.cuh")),
            ([A, B, C].into_iter().any(|tensor| tiling.is_realigned(tensor)), include_str!("realign.cuh")),
        ] {
            self.text += if is_needed { text } else { "" };
        }
        for tensor in [A, B] {
            emit!(self, "struct {} {{", NAMES[tensor]);
            self.shared_layout(tensor);
            self.fetch(tensor);
            self.deposit(tensor);
            if tiling.uses_tma() {
                self.fetch_boxes(tensor);
            } else {
                self.realign(tensor);
                self.fetch_scales(tensor);
                self.widen(tensor);
                self.apply_prologue(tensor);
            }
            emit!(self, "}};");
        }
    }

    /// What the MMA and the main loop need to know of a loader's stages.
    fn shared_layout(&mut self, tensor: usize) {
        let (spec, operand, loader) = (self.spec, &self.spec.tiling.operands[tensor], &self.spec.loaders[tensor]);
        emit!(self, "typedef {} Element;", loader.staged);
        let start = [0, spec.storage().loader_b][tensor];
        if operand.narrow_bytes == 0 {
            self.constants([("START", start), ("STAGE_BYTES", operand.bytes)]);
        } else {
            let narrow_start = start + spec.tiling.widened_stages() * operand.bytes;
            self.constants([("WIDENED_START", start), ("START", narrow_start), ("STAGE_BYTES", operand.narrow_bytes)]);
        }
        let strides = [("STRIDE_G", G), ("STRIDE_OUTER", [M, N][tensor]), ("STRIDE_K", K)];
        self.constants(strides.map(|(name, role)| (name, spec.role_stride(tensor, role))));
        self.constants([("ROWS", operand.rows), ("SWIZZLE", operand.swizzle)]);
        self.flags([("K_MINOR", operand.k_minor), ("RESIDENT", operand.resident)]);
        self.flags([("CONJUGATE", loader.conjugate), ("HAS_PROLOGUE", loader.prologue.is_some())]);
    }

    pub(super) fn begin_operand(&mut self, tensor: usize, map: &ThreadMap) -> Vec<Pass> {
        let strides: Vec<usize> = (0..self.spec.axes.len()).map(|axis| self.spec.axis_stride(tensor, axis)).collect();
        self.begin_passes(tensor, map, &strides)
    }

    /// The offset of an operand's element from `shared`.
    pub(super) fn address(&self, place: &str) -> String {
        match self.spec.tiling.math.is_warpgroup() {
            true => format!("stage + swizzle<ROWS, SWIZZLE>({place})"),
            false => format!("stage + {place}"),
        }
    }

    /// The method with which the threads start to load a box.
    fn fetch(&mut self, tensor: usize) {
        let (operand, map) = (self.spec.tiling.operands[tensor], self.spec.thread_map(tensor));
        let (size, vector) = (self.spec.tensors[tensor].dtype.size(), operand.vector);
        if operand.via_registers {
            emit!(self, "{} held[{}];", bits(vector * size), map.passes());
        }
        if operand.realigned {
            emit!(self, "unsigned starts;");
        }
        emit!(self, "METHOD void fetch(const {}Arguments& p, const Corner& at, int stage) {{", NAMES[tensor]);
        if self.spec.tiling.boxes[tensor].is_some() {
            return emit!(self, "}}");
        }
        let passes = self.begin_operand(tensor, &map);
        emit!(self, "    auto from = p.origin + (at.offset[{tensor}] + offset);");
        if operand.realigned {
            self.begin_rows(tensor, &map);
            emit!(self, "    remember(starts, number, at.offset[{tensor}]);");
        }
        for (number, Pass { in_box, inside, place, advance, along }) in passes.into_iter().enumerate() {
            let to = if operand.narrow_bytes > 0 {
                self.narrow_address("stage", tensor, number)
            } else {
                self.address(&place)
            };
            let bytes = vector * size;
            emit!(self, "    from += {advance};");
            if operand.via_registers {
                emit!(self, "    held[{number}] = {{}};");
                emit!(self, "    if ({in_box} && {inside}) held[{number}] = *(const {}*)from;", bits(bytes));
            } else if operand.realigned {
                let left = format!("{inside} ? min(at.left[{0}] - x{0}, 2 * {HALVES}) : -{HALVES}", map.legs[0].axis);
                let beyond = number * map.rows() * ALIGNMENT;
                emit!(self, "    if ({in_box}) copy_around({to}, last, beyond + {beyond}, from, {left});");
            } else if self.spec.loaders[tensor].short {
                let valid = format!("min(at.left[{0}] - x{0} - {along}, {vector}) * {size}", map.legs[0].axis);
                emit!(self, "    if ({in_box}) copy_part<{bytes}>({to}, from, {inside} ? {valid} : 0);");
            } else {
                emit!(self, "    if ({in_box}) copy<{bytes}>({to}, from, {inside});");
            }
        }
        emit!(self, "}}");
    }

    /// The method with which one thread starts TMA's copies of a box. It does nothing for a resident operand.
    fn fetch_boxes(&mut self, tensor: usize) {
        let (spec, tiling) = (self.spec, &self.spec.tiling);
        let (boxes, tile) = (tiling.boxes[tensor].as_ref(), &tiling.tile);
        self.constants([("TMA_BYTES", boxes.map_or(0, |boxes| boxes.bytes(tile)))]);
        emit!(self, "DEVICE void fetch_boxes(const Corner& at, int stage, const TensorMap* map, int barrier) {{");
        for (boxes, number) in boxes.iter().flat_map(|boxes| (0..boxes.count(tile)).map(move |number| (boxes, number)))
        {
            let place: usize = boxes.corner(tile, number).map(|(axis, at)| at * spec.axis_stride(tensor, axis)).sum();
            let within: Vec<(usize, usize)> = boxes.corner(tile, number).collect();
            let corner =
                list(boxes.mapped.iter().map(|&(dimension, jump)| match (jump, within[usize::from(dimension)]) {
                    (Some(jump), _) => {
                        self.position(jump.into(), within.iter().map(|&(axis, at)| (axis, at.to_string())))
                    }
                    (None, (axis, at)) => format!("at.start[{axis}] + {at}"),
                }));
            emit!(self, "    copy_box({}, map, barrier, {corner});", self.address(&place.to_string()));
        }
        emit!(self, "}}");
    }

    /// The bytes in shared memory between the elements of one of a thread's vectors.
    fn lane_stride(&self, tensor: usize, map: &ThreadMap) -> usize {
        map.legs.first().map_or(0, |leg| self.spec.axis_stride(tensor, leg.axis))
    }

    /// The method that moves a box from registers to shared memory, if it takes that way.
    fn deposit(&mut self, tensor: usize) {
        let (operand, map) = (self.spec.tiling.operands[tensor], self.spec.thread_map(tensor));
        emit!(self, "METHOD void deposit(const {}Arguments& p, int stage) {{", NAMES[tensor]);
        if operand.via_registers {
            for (number, Pass { in_box, place, .. }) in self.begin_operand(tensor, &map).into_iter().enumerate() {
                for lane in 0..operand.vector {
                    let to = self.address(&format!("{place} + {}", lane * self.lane_stride(tensor, &map)));
                    let held = format!("held[{number}]");
                    let word = match self.spec.tensors[tensor].dtype.is_byte() {
                        true => self.widened(tensor, &held, number, lane / 2),
                        false => held,
                    };
                    emit!(self, "    if ({in_box}) *(unsigned short*)(shared + {to}) = half_of({word}, {lane});");
                }
            }
        }
        emit!(self, "}}");
    }

    /// Defines `last`, which the thread at the end of a misaligned row has; `beyond`, where that thread's further
    /// vector lies; and the `number` of the stage.
    fn begin_rows(&mut self, tensor: usize, map: &ThreadMap) {
        let (tiling, row) = (&self.spec.tiling, map.legs[0]);
        let start = tiling.operands[tensor].matrix * tiling.padded(G);
        emit!(self, "    bool last = x{} == {};", row.axis, row.length - HALVES);
        emit!(self, "    int beyond = stage + {start} + threadIdx.x / {} * {ALIGNMENT};", row.threads);
        emit!(self, "    int number = (stage - START) / STAGE_BYTES;");
    }

    /// The method that shifts the rows of a box into place once they have arrived, if they are misaligned.
    fn realign(&mut self, tensor: usize) {
        let map = self.spec.thread_map(tensor);
        emit!(self, "METHOD void realign(const {}Arguments& p, int stage) {{", NAMES[tensor]);
        if self.spec.tiling.is_realigned(tensor) {
            let passes = self.begin_operand(tensor, &map);
            self.begin_rows(tensor, &map);
            emit!(self, "    auto from = p.origin + (recall(starts, number) + offset);");
            for (batch, passes) in passes.chunks(REALIGN_BATCH).enumerate() {
                let numbered = || (REALIGN_BATCH * batch..).zip(passes);
                for (number, Pass { in_box, place, advance, .. }) in numbered() {
                    let (at, beyond) = (self.address(place), number * map.rows() * ALIGNMENT);
                    emit!(self, "    from += {advance};");
                    let row = format!("{in_box}, {at}, last, beyond + {beyond}, misalignment(from)");
                    emit!(self, "    uint4 v{number} = load_realigned<{}>({row});", map.threads());
                }
                for (number, Pass { in_box, place, .. }) in numbered() {
                    emit!(self, "    if ({in_box}) *(uint4*)(shared + {}) = v{number};", self.address(place));
                }
            }
        }
        emit!(self, "}}");
    }

    /// The method with which each thread applies the prologue to the elements that it brought itself, so that no
    /// barrier is needed. The zeros that stand for elements outside the tensor stay zeros.
    fn apply_prologue(&mut self, tensor: usize) {
        let (spec, name, map) = (self.spec, NAMES[tensor], self.spec.thread_map(tensor));
        let header = format!("METHOD void apply_prologue(const {name}Arguments& p, const Corner& at, int stage) {{");
        let Some(prologue) = &spec.loaders[tensor].prologue else { return emit!(self, "{header}}}") };
        let operand = spec.tiling.operands[tensor];
        let together = if operand.via_registers { 1 } else { operand.vector };
        self.function(prologue);
        emit!(self, "DEVICE void replace(const {name}Arguments& p, int place, int count) {{");
        emit!(self, "    auto x = *(const Vector<Element, {together}>*)(shared + place);");
        emit!(self, "    FOR(i, {together}) {{");
        emit!(self, "        {}", Writer::call(prologue, self.parts(tensor, "x.at[i]").into_iter()));
        emit!(self, "        if (i < count) put(x.at + i, r0, r1);");
        emit!(self, "    }}\n    *(Vector<Element, {together}>*)(shared + place) = x;\n}}");
        emit!(self, "{header}");
        for Pass { in_box, inside, place, along, .. } in self.begin_operand(tensor, &map) {
            for lane in (0..operand.vector).step_by(together) {
                let count = match map.legs.first().filter(|leg| spec.axes[leg.axis].ragged) {
                    Some(leg) => format!("at.left[{0}] - x{0} - {1}", leg.axis, along + lane),
                    None => together.to_string(),
                };
                let at = self.address(&format!("{place} + {}", lane * self.lane_stride(tensor, &map)));
                emit!(self, "    if ({in_box} && {inside}) replace(p, {at}, {count});");
            }
        }
        emit!(self, "}}");
    }
}
