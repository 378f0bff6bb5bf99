//! What a loader adds for 8-bit elements: it widens them to 16-bit floats, and multiplies them by any scales.
//!
//! Asynchronous copies leave the bytes in a ring of their own, in the order of the threads: copies to scattered places are
//! far slower. Each thread widens the vectors that it copied, so this needs no barrier.

use smallvec::SmallVec;

use super::loader::NAMES;
use super::writer::{COPY_BATCH, Pass, Writer, bits, emit, list, sum};
use crate::backend::cuda::tile::arguments::Arguments;
use crate::backend::cuda::tile::problem::HALVES;
use crate::backend::gpu::timing::LINE;
use crate::program::{ALIGNMENT, Access};

/// Adds the scales to the arguments of a loader, and tells for each axis whether they vary along it.
pub(super) fn declare(scales: &Access, wide: bool, arguments: &mut Arguments) -> SmallVec<[bool; 8]> {
    arguments.pointer("const bf16", "scales", scales.place);
    arguments.strides("scale_strides", &scales.strides, wide);
    scales.strides.iter().map(|&stride| stride != 0).collect()
}

impl Writer<'_> {
    /// Pair number `pair` of the bytes in `vector`, as a word of two elements. `pass` is the one that loaded them.
    pub(super) fn widened(&self, tensor: usize, vector: &str, pass: usize, pair: usize) -> String {
        let word = format!("widened({}{{}}, Element{{}}, half_of({vector}, {pair}))", self.spec.tensors[tensor].dtype);
        if self.spec.loaders[tensor].scales.is_some() { format!("scales[{pass}].apply({word}, {pair})") } else { word }
    }

    /// The offset from `shared` of the bytes that a thread copies in this pass, in the stage that a variable holds.
    pub(super) fn narrow_address(&self, stage: &str, tensor: usize, pass: usize) -> String {
        let (first, bytes) = (pass * self.spec.thread_map(tensor).threads(), self.spec.tiling.operands[tensor].vector);
        format!("{stage} + ({first} + threadIdx.x) * {bytes}")
    }

    /// The method that widens a box of bytes once it has arrived. It changes `stage` to where the elements then are.
    pub(super) fn widen(&mut self, tensor: usize) {
        let (spec, operand) = (self.spec, self.spec.tiling.operands[tensor]);
        if operand.narrow_bytes > 0 {
            emit!(self, "int turn;");
        }
        emit!(self, "METHOD void widen(const {}Arguments& p, int& stage) {{", NAMES[tensor]);
        if operand.narrow_bytes > 0 {
            emit!(self, "    int narrow_stage = stage;\n    stage = WIDENED_START + turn * {};", operand.bytes);
            emit!(self, "    turn = turn + 1 == {} ? 0 : turn + 1;", spec.tiling.widened_stages());
            let (passes, each) = (self.begin_operand(tensor, &spec.thread_map(tensor)), operand.vector.min(HALVES));
            let (narrow, wide) = (bits(operand.vector), bits(2 * each));
            // Threads that are a row of banks apart store the two halves of their vectors in opposite orders, and so in
            // different banks. A vector whose elements have their own scales keeps its order.
            let axis = spec.thread_map(tensor).legs.first().map_or(0, |leg| leg.axis);
            let may_turn = operand.vector > each && spec.loaders[tensor].scales.as_ref().is_none_or(|it| !it[axis]);
            let turned = if may_turn { format!("x{axis} / {} % 2", LINE / 2) } else { "0".into() };
            emit!(self, "    int turned = {turned};");
            for (batch, passes) in passes.chunks(COPY_BATCH).enumerate() {
                let numbered = || (COPY_BATCH * batch..).zip(passes);
                for (number, Pass { in_box, .. }) in numbered() {
                    let from = self.narrow_address("narrow_stage", tensor, number);
                    emit!(self, "    {narrow} v{number} = {{}};");
                    emit!(self, "    if ({in_box}) v{number} = *(const {narrow}*)(shared + {from});");
                }
                for (number, Pass { in_box, place, .. }) in numbered() {
                    if may_turn {
                        emit!(self, "    if (turned) v{number} = halves_swapped(v{number});");
                    }
                    for first in (0..operand.vector).step_by(each) {
                        let word = |pair: usize| self.widened(tensor, &format!("v{number}"), number, first / 2 + pair);
                        let (to, words) = (
                            self.address(&format!("{place} + ({} ^ turned * {ALIGNMENT})", 2 * first)),
                            list((0..each / 2).map(word)),
                        );
                        emit!(self, "    if ({in_box}) *({wide}*)(shared + {to}) = {wide}{{{words}}};");
                    }
                }
            }
        }
        emit!(self, "}}");
    }

    /// The method with which each thread loads the scales of its own vectors of a box, if there are any.
    pub(super) fn fetch_scales(&mut self, tensor: usize) {
        let (varies, map) = (&self.spec.loaders[tensor].scales, self.spec.thread_map(tensor));
        self.flags([("HAS_SCALES", varies.is_some())]);
        let header = format!("METHOD void fetch_scales(const {}Arguments& p, const Corner& at) {{", NAMES[tensor]);
        let Some(varies) = varies else { return emit!(self, "{header}}}") };
        let count = map.legs.first().filter(|leg| varies[leg.axis]).map_or(1, |leg| leg.width);
        emit!(self, "Scales<{count}> scales[{}];\n{header}", map.passes());
        let offset = |coordinates: Vec<(usize, String)>| {
            let moving = coordinates.into_iter().filter(|(axis, _)| varies[*axis]);
            sum(moving.map(|(axis, at)| format!("{at} * p.scale_strides[{axis}]")))
        };
        let passes = self.begin_operand(tensor, &map);
        let corner = (0..varies.len()).map(|axis| (axis, format!("at.start[{axis}]")));
        let first = offset(corner.chain(map.legs.iter().map(|leg| (leg.axis, format!("x{}", leg.axis)))).collect());
        emit!(self, "    const bf16* from = p.scales + ({first});");
        for (number, Pass { in_box, inside, .. }) in passes.into_iter().enumerate() {
            let moved =
                offset(map.legs.iter().zip(map.pass(number)).map(|(leg, at)| (leg.axis, at.to_string())).collect());
            emit!(self, "    scales[{number}].load(from + ({moved}), {in_box} && {inside});");
        }
        emit!(self, "}}");
    }
}
