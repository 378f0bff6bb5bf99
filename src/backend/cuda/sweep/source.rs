//! Writes the part of a sweep's kernel that depends on the step, and with it the arguments of its launch.

use std::fmt::Write;

use super::{BATCH_AXES, COPYING_REGISTERS, Operand, Tiling, has_pairs, loads_pairs, operands};
use crate::backend::cuda::operation::{Argument, Code, KernelLaunch};
use crate::backend::cuda::text::{emit, list};
use crate::backend::cuda::tile::PRELUDE;
use crate::backend::gpu::kernel::Function;
use crate::backend::gpu::{Parameter, print};
use crate::program::sweep::{RowState, Swept};
use crate::program::{Access, Place};
use crate::types::{DType, Reducer};

pub(crate) const ENTRY: &str = "einfold_sweep";

/// A kernel. It holds no extent but its depths and its width, and no stride.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Source {
    generated: String,
    maps: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Source {
    pub fn text(&self) -> String {
        let parameters = list((0..self.maps).map(|at| format!("const __grid_constant__ TensorMap map{at}")));
        let maps = list((0..self.maps).map(|at| format!("&map{at}")));
        let parts = [
            PRELUDE,
            include_str!("../tile/kernel/mbarrier.cuh"),
            include_str!("../tile/kernel/loader_tma.cuh"),
            include_str!("../tile/kernel/wgmma.cuh"),
            include_str!("../tile/kernel/integers.cuh"),
            include_str!("tensors.cuh"),
            &self.generated,
            include_str!("ring.cuh"),
            include_str!("rows.cuh"),
            include_str!("kernel.cuh"),
            &format!(
                "extern \"C\" __global__ void __launch_bounds__(THREADS, BLOCKS)\n\
                 {ENTRY}(const __grid_constant__ Arguments p, {parameters}) {{\n    sweep(p, Maps{{{{{maps}}}}});\n}}\n"
            ),
        ];
        parts.concat()
    }
}

/// The text so far, and the fields of `Arguments` beside the words that they hold.
#[derive(Default)]
struct Writer {
    text: String,
    fields: String,
    words: Vec<Argument>,
}

fn number(value: impl TryInto<i64>) -> Argument {
    Argument::Value(Parameter::Bits(value.try_into().unwrap_or(i64::MAX) as u64))
}

impl Writer {
    /// Adds a field that has one word or more. A shorter one lies in the low half of its word.
    fn field(&mut self, declaration: &str, words: impl IntoIterator<Item = Argument>) {
        _ = writeln!(self.fields, "    alignas(8) {declaration};");
        self.words.extend(words);
    }

    /// Adds a field that is a `Plane`.
    fn plane(&mut self, name: &str, swept: Swept<'_>, access: &Access, axes: [usize; 2]) {
        let batch = (0..BATCH_AXES).map(|axis| if axis < swept.row { access.strides[axis] } else { 0 });
        let strides = batch.chain(axes.map(|axis| access.strides[axis])).map(number);
        self.field(&format!("Plane {name}"), [Argument::Pointer(access.place)].into_iter().chain(strides));
    }

    fn constants(&mut self, swept: Swept<'_>, tiling: &Tiling) {
        let ([rows, columns, width], scores) = (tiling.grid.tile, swept.depths().len());
        let constants = [
            ("THREADS", tiling.threads()),
            ("BLOCKS", tiling.resident_blocks),
            ("READING_REGISTERS", tiling.registers()),
            ("COPYING_REGISTERS", COPYING_REGISTERS),
            ("ROWS", rows),
            ("COLUMNS", columns),
            ("WIDTH", width.max(8)),
            ("SCORES", scores),
            ("OPERANDS", scores + 2 + swept.extras().len()),
            ("HEAD", swept.fields()[0]),
            ("SLOTS", tiling.slots),
            ("SLOT_BYTES", tiling.slot_bytes(swept)),
            ("RING", tiling.resident_bytes(scores)),
            ("IS_RESIDENT", tiling.is_resident.into()),
            ("BANKED", tiling.grid.banked(swept, 1).unwrap_or(0)),
            ("HAS_VALUES", swept.sweep.has_values.into()),
            ("HAS_SECOND", swept.step.indices.is_some().into()),
            ("STORES_PAIRS", has_pairs(swept.step, &swept.step.output, swept.across()).into()),
            ("LONGEST_LAST", (swept.sweep.band.upper[0] > 0).into()),
        ];
        constants.into_iter().for_each(|(name, value)| emit!(self, "constexpr int {name} = {value};"));
        let kind = match swept.state() {
            _ if !swept.sweep.reduces => "STORED",
            RowState::Totals(Reducer::Sum) => "SUM",
            RowState::Totals(_) => "EXTREME",
            RowState::Best(_) => "BEST",
            RowState::Online => "ONLINE",
        };
        emit!(self, "constexpr Kind KIND = {kind};\nconstexpr bool GREATEST = {};", swept.padding() == Reducer::Max);
        let second = swept.step.indices.as_deref().map_or(DType::F32, |access| access.dtype);
        emit!(self, "typedef {} Output;\ntypedef {second} Second;", swept.step.output.dtype);
    }

    /// The shapes of the factors and the values in shared memory.
    fn operands(&mut self, swept: Swept<'_>, tiling: &Tiling) {
        let name = |((access, _), Operand { k_minor, outer, terms }): ((&Access, _), &Operand)| {
            let axes =
                access.strides[..swept.row].iter().rev().fold(0, |bits, &stride| 2 * bits + u8::from(stride != 0));
            format!("Operand<{k_minor}, {outer}, {terms}, {axes}>")
        };
        let names: Vec<String> = operands(swept).zip(&tiling.operands).map(name).collect();
        for (score, [a, b]) in names.as_chunks().0.iter().enumerate() {
            let at = tiling.resident_bytes(score);
            emit!(self, "template <> struct Score<{score}> {{ typedef {a} A; typedef {b} B; enum {{ AT = {at} }}; }};");
        }
        let scores =
            (0..swept.depths().len()).map(|score| format!(" {{ constexpr int SCORE = {score}; __VA_ARGS__ }}"));
        emit!(self, "#define EACH_SCORE(...){}", scores.collect::<String>());
        emit!(self, "typedef {} Values;", names[names.len() - 1]);
    }

    /// `wgmma` for the scores, and for the second product, whose first factor is in registers.
    fn atoms(&mut self, dtype: DType, [_, columns, width]: [usize; 3]) {
        let accumulators = |count: usize| {
            let instruction = format!("wgmma.mma_async.sync.aligned.m64n{count}k16.f32.{dtype}.{dtype}");
            let names = list((0..count / 2).map(|at| format!("%{at}")));
            (
                format!("{instruction} {{{names}}}"),
                list((0..count / 2).map(|at| format!("\"+f\"(c[{}][{}])", at / 4, at % 4))),
            )
        };
        let ((start, sums), [a, b, adds, left, right]) =
            (accumulators(columns), std::array::from_fn(|at| columns / 2 + at));
        emit!(self, "template <int A_MAJOR, int B_MAJOR>");
        emit!(
            self,
            "DEVICE void score_atom(float (&c)[COLUMNS / 8][4], unsigned long long a, unsigned long long b, int adds) {{"
        );
        emit!(
            self,
            "    asm volatile(\"{{ .reg .pred p; setp.ne.b32 p, %{adds}, 0; {start}, %{a}, %{b}, p, 1, 1, %{left}, %{right}; }}\""
        );
        emit!(self, "        : {sums} : \"l\"(a), \"l\"(b), \"r\"(adds), \"n\"(A_MAJOR), \"n\"(B_MAJOR));\n}}");
        let ((start, sums), [w, x, y, z, b, right]) =
            (accumulators(width.max(8)), std::array::from_fn(|at| width.max(8) / 2 + at));
        emit!(self, "template <int B_MAJOR>");
        emit!(self, "DEVICE void value_atom(float (&c)[WIDTH / 8][4], const unsigned* a, unsigned long long b) {{");
        emit!(self, "    asm volatile(\"{start}, {{%{w}, %{x}, %{y}, %{z}}}, %{b}, 1, 1, 1, %{right};\" : {sums}");
        emit!(self, "        : \"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3]), \"l\"(b), \"n\"(B_MAJOR));\n}}");
        emit!(self, "DEVICE unsigned round_pair(float low, float high) {{ return round_{dtype}(low, high); }}");
    }

    fn arguments(&mut self, swept: Swept<'_>, tiling: &Tiling) {
        let (grid, [rows, columns, width], band) = (tiling.grid, swept.sides(), swept.sweep.band);
        let counts = [("rows", rows), ("columns", columns), ("width", width), ("entries", swept.entries())];
        let cuts = [("down", grid.down), ("across", grid.across), ("parts", grid.parts), ("chunk", grid.chunk)];
        for (name, count) in counts.into_iter().chain(cuts) {
            self.field(&format!("int {name}"), [number(count)]);
        }
        let batch = (0..BATCH_AXES).map(|axis| number(*swept.batch().get(axis).unwrap_or(&1)));
        self.field("Word batch[BATCH_AXES]", batch);
        self.field("Word depths[SCORES]", swept.depths().iter().copied().map(number));
        self.field("Word lower[2]", band.lower.map(number));
        self.field("Word upper[2]", band.upper.map(number));
        self.field("float* states", [Argument::Pointer(Place::Workspace(0))]);
        self.plane("output", swept, &swept.step.output, [swept.row, swept.across()]);
        self.plane(
            "second",
            swept,
            swept.step.indices.as_deref().unwrap_or(&swept.step.output),
            [swept.row, swept.width],
        );
        for (at, extra) in swept.extras().iter().enumerate() {
            self.plane(&format!("extra{at}"), swept, &extra.access, [swept.row, swept.column]);
        }
    }

    /// The term, as it is and inside the band, and the end of `Arguments`, which holds their scalars.
    fn term(&mut self, swept: Swept<'_>) {
        let (count, mut helpers) = (swept.depths().len() + 2 + swept.extras().len(), vec![print::cuda::QUICK_EXP]);
        let mut print = |(name, term)| {
            let function = Function::of_singles(term, count);
            let mut arguments: Vec<String> = (0..count).map(|at| format!("x[{at}]")).collect();
            for (at, &scalar) in function.scalars.iter().enumerate() {
                self.field(&format!("float {name}{at}"), [Argument::Value(scalar)]);
                arguments.push(format!("p.{name}{at}"));
            }
            (print::cuda::function(name, &function, &mut helpers), format!("{name}(y, {});", list(arguments)))
        };
        let [(whole, anywhere), (part, inside)] =
            [("anywhere", &swept.step.term), ("inside", &swept.sweep.inside)].map(&mut print);
        let fields = std::mem::take(&mut self.fields);
        emit!(self, "struct Arguments {{\n{fields}}};\nstatic_assert(sizeof(Arguments) == {});", 8 * self.words.len());
        emit!(self, "{}{whole}{part}", helpers.concat());
        emit!(self, "template <bool IS_INSIDE> DEVICE float term(const Arguments& p, const float (&x)[OPERANDS]) {{");
        emit!(self, "    float y;\n    if (IS_INSIDE) {inside}\n    else {anywhere}\n    return y;\n}}");
    }

    fn extras(&mut self, swept: Swept<'_>) {
        let mut visits = String::new();
        emit!(self, "struct Extras {{");
        for (at, extra) in swept.extras().iter().enumerate() {
            let (dtype, [down, across]) =
                (extra.access.dtype, [swept.row, swept.column].map(|axis| extra.access.strides[axis]));
            let across = match across {
                0 => "CONSTANT",
                1 if loads_pairs(swept, extra) => "PAIRED",
                1 => "CONTIGUOUS",
                _ => "STRIDED",
            };
            emit!(self, "    Extra<{dtype}, COLUMNS, {}, {across}> extra{at};", down != 0);
            let names = format!(
                "constexpr int EXTRA = {at}; auto& extra = extras.extra{at}; const Plane& plane = p.extra{at};"
            );
            _ = write!(visits, " {{ {names} __VA_ARGS__ }}");
        }
        emit!(self, "}};\n#define EACH_EXTRA(...){visits}");
    }
}

/// The launch, without its tensor maps.
pub(super) fn launch(swept: Swept<'_>, tiling: &Tiling) -> KernelLaunch {
    let mut writer = Writer::default();
    writer.constants(swept, tiling);
    writer.operands(swept, tiling);
    writer.atoms(swept.step.inputs[0].access.dtype, tiling.grid.tile);
    writer.arguments(swept, tiling);
    writer.term(swept);
    writer.extras(swept);
    let (threads, shared_bytes) = (tiling.threads(), tiling.shared_bytes(swept));
    let source = Source { generated: writer.text, maps: tiling.operands.len(), threads, shared_bytes };
    KernelLaunch::new(Code::Sweep(Box::new(source)), tiling.grid.blocks, writer.words)
}
