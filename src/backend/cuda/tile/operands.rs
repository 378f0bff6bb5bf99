//! The part of a tile kernel's source that brings the operands into shared memory.

use super::problem::HALVES;
use super::source::{NAMES, Pass, Writer, bits, emit, joined};
use super::tiling::{G, Math};
use super::walk::Walk;
use crate::program::ALIGNMENT;

impl Writer<'_> {
    fn operand_strides(&self, tensor: usize) -> Vec<usize> {
        (0..self.spec.axes.len()).map(|axis| self.spec.axis_stride(tensor, axis)).collect()
    }

    /// The offset of an operand's element from `shared`.
    fn address(&self, tensor: usize, place: &str) -> String {
        match self.spec.tiling.math {
            Math::Warpgroup | Math::Planes => {
                let operand = &self.spec.tiling.operands[tensor];
                format!("stage + swizzle<{}, {}>({place})", operand.rows, operand.width)
            }
            _ => format!("stage + {place}"),
        }
    }

    /// The function that starts to load an operand's box.
    pub(super) fn fetch(&mut self, tensor: usize) {
        let (name, operand, walk) = (NAMES[tensor], self.spec.tiling.operands[tensor], self.spec.walk(tensor));
        let (size, vector) = (self.spec.dtypes[tensor].size(), operand.vector);
        emit!(self, "DEVICE void fetch_{name}(const Parameters& p, const Corner& at, int stage, Held& held) {{");
        let passes = self.begin_walk(tensor, &walk, &self.operand_strides(tensor));
        emit!(self, "    auto from = p.{name} + (at.{name} + offset);");
        if operand.shifted {
            self.begin_rows(tensor, &walk);
            emit!(self, "    remember(held.starts[{tensor}], number, at.{name});");
        }
        for (number, Pass { in_box, inside, place, advance, along }) in passes.into_iter().enumerate() {
            let (to, bytes) = (self.address(tensor, &place), vector * size);
            emit!(self, "    from += {advance};");
            if operand.held {
                let load = format!("*(const {}*)from", bits(bytes));
                emit!(self, "    held.{name}[{number}] = {{}};");
                emit!(self, "    if ({in_box} && {inside}) held.{name}[{number}] = {load};");
            } else if operand.shifted {
                let left = format!("{inside} ? min(at.left[{0}] - x{0}, 2 * {HALVES}) : -{HALVES}", walk.legs[0].axis);
                let beyond = number * walk.rows() * ALIGNMENT;
                emit!(self, "    if ({in_box}) copy_around({to}, last, beyond + {beyond}, from, {left});");
            } else if self.spec.short[tensor] {
                let valid = format!("min(at.left[{0}] - x{0} - {along}, {vector}) * {size}", walk.legs[0].axis);
                emit!(self, "    if ({in_box}) copy_part<{bytes}>({to}, from, {inside} ? {valid} : 0);");
            } else {
                emit!(self, "    if ({in_box}) copy<{bytes}>({to}, from, {inside});");
            }
        }
        emit!(self, "}}");
    }

    /// The same by the tensor memory accelerator. It does nothing for a resident operand.
    pub(super) fn fetch_boxes(&mut self, tensor: usize) {
        let (spec, name, tile) = (self.spec, NAMES[tensor], &self.spec.tiling.tile);
        let parameters = "const Parameters& p, const Corner& at, int stage, const Map& map, int barrier";
        emit!(self, "DEVICE void fetch_boxes_{name}({parameters}) {{");
        if let Some(boxes) = &spec.tiling.boxes[tensor] {
            for number in 0..boxes.count(tile) {
                let place: usize =
                    boxes.corner(tile, number).map(|(axis, at)| at * spec.axis_stride(tensor, axis)).sum();
                let corner =
                    boxes.corner(tile, number).map(|(axis, at)| format!("p.extents[{axis}] - at.left[{axis}] + {at}"));
                let to = self.address(tensor, &place.to_string());
                emit!(self, "    copy_box({to}, map, barrier, {});", joined(corner, ", ", ""));
            }
        }
        emit!(self, "}}");
    }

    /// The function that moves an operand's box from registers to shared memory, if it takes that way.
    pub(super) fn deposit(&mut self, tensor: usize) {
        let (name, operand, walk) = (NAMES[tensor], self.spec.tiling.operands[tensor], self.spec.walk(tensor));
        emit!(self, "DEVICE void deposit_{name}(const Parameters& p, int stage, const Held& held) {{");
        if operand.held {
            let strides = self.operand_strides(tensor);
            let apart = walk.legs.first().map_or(0, |leg| strides[leg.axis]);
            for (number, pass) in self.begin_walk(tensor, &walk, &strides).into_iter().enumerate() {
                for lane in 0..operand.vector {
                    let to = self.address(tensor, &format!("{} + {}", pass.place, lane * apart));
                    let value = format!("half_of(held.{name}[{number}], {lane})");
                    emit!(self, "    if ({}) *(unsigned short*)(shared + {to}) = {value};", pass.in_box);
                }
            }
        }
        emit!(self, "}}");
    }

    /// Defines `last`, which the thread at the end of a shifted row has, and `beyond`: where its further vector lies.
    fn begin_rows(&mut self, tensor: usize, walk: &Walk) {
        let (tiling, row) = (&self.spec.tiling, walk.legs[0]);
        let start = tiling.operands[tensor].matrix * tiling.padded(G);
        emit!(self, "    bool last = x{} == {};", row.axis, row.length - HALVES);
        emit!(self, "    int beyond = stage + {start} + threadIdx.x / {} * {ALIGNMENT};", row.threads);
        emit!(self, "    int number = (stage - {0}_START) / {0}_BYTES;", NAMES[tensor].to_uppercase());
    }

    /// The function that shifts the rows of an operand's box into place once they have arrived, if it takes that way.
    pub(super) fn align(&mut self, tensor: usize) {
        let (name, walk) = (NAMES[tensor], self.spec.walk(tensor));
        emit!(self, "DEVICE void align_{name}(const Parameters& p, int stage, const Held& held) {{");
        if self.spec.tiling.is_shifted(tensor) {
            let passes = self.begin_walk(tensor, &walk, &self.operand_strides(tensor));
            self.begin_rows(tensor, &walk);
            emit!(self, "    auto from = p.{name} + (recall(held.starts[{tensor}], number) + offset);");
            // Loads go ahead in batches, as the compiler will not move one past a store that might alias it.
            for (batch, passes) in passes.chunks(4).enumerate() {
                let numbered = || (4 * batch..).zip(passes);
                for (number, Pass { in_box, place, advance, .. }) in numbered() {
                    let (at, beyond) = (self.address(tensor, place), number * walk.rows() * ALIGNMENT);
                    emit!(self, "    from += {advance};");
                    let row = format!("{in_box}, {at}, last, beyond + {beyond}, lag(from)");
                    emit!(self, "    uint4 v{number} = load_shifted<{}>({row});", walk.threads());
                }
                for (number, Pass { in_box, place, .. }) in numbered() {
                    emit!(self, "    if ({in_box}) *(uint4*)(shared + {}) = v{number};", self.address(tensor, place));
                }
            }
        }
        emit!(self, "}}");
    }
}
