//! The part of a tile kernel's source that finds the result's elements, and moves staged ones out.

use super::problem::{C, D};
use super::source::{Pass, Writer, all, bits, emit, sum};
use super::staging;
use super::tiling::{G, M, N};
use super::walk::Walk;

impl Writer<'_> {
    /// The coordinate along `axis` of the element `index` of its role.
    fn coordinate(&self, axis: usize) -> String {
        let tiling = &self.spec.tiling;
        let (weight, length) = (tiling.weights[axis], tiling.tile[axis]);
        let is_slowest = weight * length == tiling.sizes[self.spec.axes[axis].role as usize];
        if is_slowest { format!("(int)(index / {weight})") } else { format!("(int)(index / {weight} % {length})") }
    }

    /// The function that finds a matrix, a row or a column of the tile in the result and the addend.
    pub(super) fn spot(&mut self, role: usize) {
        let (spec, name) = (self.spec, ["g", "m", "n"][role]);
        let [c, d] = [C, D].map(|tensor| {
            sum(spec.axes_in(role).map(|axis| format!("{} * {}", self.coordinate(axis), self.stride(tensor, axis))))
        });
        let ragged = spec.axes_in(role).filter(|&axis| spec.axes[axis].ragged);
        let size = spec.tiling.sizes[role];
        let in_box = (spec.tiling.padded(role) > size).then(|| format!("index < {size}"));
        let inside = all(ragged.map(|axis| format!("{} < at.left[{axis}]", self.coordinate(axis))).chain(in_box));
        emit!(self, "DEVICE Spot spot_{name}(const Parameters& p, const Corner& at, unsigned index) {{");
        emit!(self, "    return Spot{{{c}, {d}, {inside}}};\n}}");
    }

    /// The functions that find the result's elements in shared memory.
    pub(super) fn staging(&mut self, strides: &[usize]) {
        let (spec, tiling) = (self.spec, &self.spec.tiling);
        for (role, name) in [(G, "g"), (M, "m"), (N, "n")] {
            let offset = sum(spec.axes_in(role).map(|axis| format!("{} * {}", self.coordinate(axis), strides[axis])));
            emit!(self, "DEVICE int staged_{name}(unsigned index) {{ return {offset}; }}");
        }
        // Where a thread's elements lie at constant distances, the compiler is told so and keeps one address.
        let rows = (0..tiling.warps[M] * 16).filter(|row| row % 16 < 8).collect();
        let columns = (0..tiling.warps[N] * 4).map(|at| at / 4 * tiling.each[N] * 8 + at % 4 * 2).collect();
        let downs = (0..tiling.each[M] * 2).map(|at| at / 2 * tiling.warps[M] * 16 + at % 2 * 8).collect();
        let rights = (0..tiling.each[N] * 2).map(|at| at / 2 * 8 + at % 2).collect();
        let roles: [(_, _, Vec<usize>, Vec<usize>); 2] = [(M, "m", rows, downs), (N, "n", columns, rights)];
        for (role, name, firsts, distances) in roles {
            let offset = |index: usize| staging::offset(spec, strides, role, index);
            let adds = |x: usize, y: usize| x + y >= tiling.sizes[role] || offset(x + y) == offset(x) + offset(y);
            let constant = firsts.iter().all(|&first| distances.iter().all(|&distance| adds(first, distance)));
            let between = if constant { format!(") + staged_{name}(") } else { " + ".into() };
            emit!(
                self,
                "#define STAGED_{}(first, distance) staged_{name}(first{between}distance)",
                name.to_uppercase()
            );
        }
    }

    /// The function that moves staged results out: the batches of them from `first` to before `end`.
    pub(super) fn drain(&mut self, strides: &[usize]) {
        let (spec, tiling, walk) = (self.spec, &self.spec.tiling, self.spec.walk(C));
        let shifted = !tiling.shifted.is_empty();
        if shifted {
            self.drain_ends(strides);
        }
        // Loads go ahead in batches, as the compiler will not move one past a store that might alias it.
        let batch = if tiling.defers { walk.passes().div_ceil(4) } else { 8 }.min(if shifted { 4 } else { 8 });
        self.define("BATCHES", walk.passes().div_ceil(batch));
        emit!(self, "DEVICE void drain(const Parameters& p, const Corner& at, unsigned first, unsigned end) {{");
        if shifted {
            emit!(self, "    if (first == 0) drain_ends(p, at);");
        }
        let passes = self.begin_walk(C, &walk, strides);
        let vector = bits(tiling.vector * spec.dtypes[C].size());
        for (number, passes) in passes.chunks(batch).enumerate() {
            emit!(self, "    if (first <= {number} && {number} < end) {{");
            emit!(self, "        C* to = p.c + (at.c + offset + {});", self.start(&walk, number * batch));
            for (number, Pass { in_box, place, .. }) in passes.iter().enumerate() {
                emit!(self, "        {vector} v{number} = {{}};");
                emit!(self, "        if ({in_box}) v{number} = *(const {vector}*)(shared + C_START + {place});");
            }
            for (number, Pass { in_box, inside, advance, place, along }) in passes.iter().enumerate() {
                emit!(self, "        to += {};", if number == 0 { "0" } else { advance });
                let store = match shifted {
                    true => {
                        let left = format!("RUN(at) - x{} - {along}", walk.legs[0].axis);
                        format!("store_shifted(to, v{number}, C_START + {place} + 16, {left})")
                    }
                    false => format!("*({vector}*)to = v{number}"),
                };
                emit!(self, "        if ({in_box} && {inside}) {store};");
            }
            emit!(self, "    }}");
        }
        emit!(self, "}}");
    }

    /// The distance in the result from a walk's first pass to this one.
    fn start(&self, walk: &Walk, pass: usize) -> String {
        sum(walk.legs.iter().zip(walk.pass(pass)).map(|(leg, at)| format!("{at} * {}", self.stride(C, leg.axis))))
    }

    /// The function that stores the elements before the first aligned vector of each shifted run, and after its last.
    fn drain_ends(&mut self, strides: &[usize]) {
        let (spec, tiling) = (self.spec, &self.spec.tiling);
        let [first, last] = [0, tiling.shifted.len() - 1].map(|at| usize::from(tiling.shifted[at]));
        let (tile, size) = (tiling.tile[last], spec.dtypes[C].size());
        emit!(self, "#define RUN(at) (min(at.left[{last}], {tile}) * {})", tiling.shifted_length() / tile);
        emit!(self, "DEVICE void drain_ends(const Parameters& p, const Corner& at) {{");
        let walk = tiling.walk_runs(&spec.orders[C], 2 * tiling.vector, 1);
        let passes = self.begin_walk(C, &walk, strides);
        emit!(self, "    C* run = p.c + (at.c + offset - x{first});");
        emit!(self, "    place -= x{first} * {size};");
        for Pass { in_box, inside, place, advance, .. } in passes {
            emit!(self, "    run += {advance};");
            emit!(self, "    if ({in_box} && {inside}) store_end(run, C_START + {place}, x{first}, RUN(at));");
        }
        emit!(self, "}}");
    }
}
