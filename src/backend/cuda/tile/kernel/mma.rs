//! The MMA part: the function `atom`, generated from a row of the table, and the loops that feed it.

use std::fmt::Write;

use super::writer::{Writer, emit, list};
use crate::backend::cuda::tile::atom::{Atom, Math};
use crate::backend::cuda::tile::tiling::N;

impl Writer<'_> {
    pub(super) fn mma(&mut self) {
        let tiling = &self.spec.tiling;
        self.constants([("STEPS_IN_FLIGHT", tiling.steps_in_flight())]);
        self.flags([("SWAPPED", self.spec.swapped)]);
        if tiling.math.is_warpgroup() {
            self.warpgroup_atom();
            self.text += include_str!("wgmma.cuh");
            self.text += include_str!("wgmma_tile.cuh");
        } else {
            self.text += &warp_atom(&self.spec.atom, tiling.math);
            // A warp's own loads find its rows.
            emit!(self, "DEVICE int own_rows() {{ return 0; }}");
        }
        self.text += match tiling.math {
            Math::Half | Math::Bytes => include_str!("mma_ldmatrix.cuh"),
            Math::Tf32 | Math::Double => concat!(include_str!("mma_parts.cuh"), include_str!("mma_scalar.cuh")),
            Math::Warpgroup if tiling.promotes => include_str!("mma_fp8.cuh"),
            Math::Warpgroup => include_str!("mma_wgmma.cuh"),
            Math::Bf16x3 => include_str!("mma_bf16x3.cuh"),
        };
    }

    /// `c = a·b + ADD·c` for one warpgroup's rows and all the columns. `a` and `b` are matrix descriptors.
    fn warpgroup_atom(&mut self) {
        let (tiling, atom) = (&self.spec.tiling, &self.spec.atom);
        let &Atom { factors: [left, right], accumulator, rows, depth, .. } = atom;
        let (columns, count) = (tiling.padded(N), tiling.each[N] * 4);
        let [a, b] = tiling.operands.map(|operand| u8::from(!operand.k_minor));
        // Only floats can be negated, and only 16-bit ones transposed.
        let (constraint, modifiers) = match (atom.is_integer(), atom.takes_pairs()) {
            (true, _) => ('r', String::new()),
            (_, true) => ('f', ", 1, 1".into()),
            _ => ('f', format!(", 1, 1, {a}, {b}")),
        };
        let registers = list((0..count).map(|at| format!("%{at}")));
        let sums = list((0..count).map(|at| format!("\"+{constraint}\"(c[{}][{}])", at / 4, at % 4)));
        emit!(self, "template <int ADD>");
        emit!(self, "DEVICE void atom(Real (&c)[EACH_N][4], unsigned long long a, unsigned long long b) {{");
        let instruction = format!("m{rows}n{columns}k{depth}.{accumulator}.{left}.{right}");
        emit!(self, "    asm volatile(\"wgmma.mma_async.sync.aligned.{instruction} \"");
        emit!(self, "        \"{{{registers}}}, %{count}, %{}, %{}{modifiers};\"", count + 1, count + 2);
        emit!(self, "        : {sums} : \"l\"(a), \"l\"(b), \"n\"(ADD));\n}}");
    }
}

/// `c += a·b` for one warp's fragments of 16 rows and 8 columns. A smaller instruction is repeated to cover them.
///
/// `c` has two sums of the upper 8 rows and then two of the lower. `a` has the upper and the lower rows of the
/// first half of the terms, and then those of the second half. `b` has the two halves of the terms.
pub(in crate::backend::cuda::tile) fn warp_atom(atom: &Atom, math: Math) -> String {
    let mut text = String::new();
    let &Atom { factors: [first, second], accumulator, rows, depth, .. } = atom;
    let sum = if atom.is_integer() { 'r' } else { 'f' };
    let (fragment, input, output) = if atom.is_double() { ("double", 'd', 'd') } else { ("unsigned", 'r', sum) };
    _ = writeln!(text, "typedef {fragment} Fragment;");
    _ = writeln!(text, "DEVICE void atom(Real* c, const Fragment* a, const Fragment* b) {{");
    let halves = |covers_both: bool| -> &[&[usize]] { if covers_both { &[&[0, 1]] } else { &[&[0], &[1]] } };
    for &terms in halves(depth == math.depth() << u8::from(atom.takes_pairs())) {
        for &lines in halves(rows == 16) {
            let c: Vec<usize> = lines.iter().flat_map(|line| [2 * line, 2 * line + 1]).collect();
            let a: Vec<usize> = terms.iter().flat_map(|term| lines.iter().map(move |line| 2 * term + line)).collect();
            let names = |first: usize, count: usize| list((first..first + count).map(|at| format!("%{at}")));
            let (sums, left, right) =
                (names(0, c.len()), names(c.len(), a.len()), names(c.len() + a.len(), terms.len()));
            let types = format!("{accumulator}.{first}.{second}.{accumulator}");
            _ = writeln!(text, "    asm(\"mma.sync.aligned.m{rows}n8k{depth}.row.col.{types} \"");
            _ = writeln!(text, "        \"{{{sums}}}, {{{left}}}, {{{right}}}, {{{sums}}};\"");
            _ = writeln!(text, "        : {}", list(c.iter().map(|at| format!("\"+{output}\"(c[{at}])"))));
            let factors = a.iter().map(|at| ("a", at)).chain(terms.iter().map(|at| ("b", at)));
            _ = writeln!(text, "        : {});", list(factors.map(|(name, at)| format!("\"{input}\"({name}[{at}])"))));
        }
    }
    text + "}\n"
}
