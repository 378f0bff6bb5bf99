//! WGSL, with 32-bit indices.
//!
//! Binding 0 is a uniform buffer of words: the number of blocks, the origin of each buffer in elements from the start
//! of its binding, then the parameters, low word first, and from the next multiple of four words on the table. The buffers follow as bindings 1, 2, and so on. Blocks are
//! numbered row by row over a two-dimensional grid, and those past the count return at once.

mod library;
#[cfg(test)]
mod snapshots;
mod storage;

use self::library::Library;
use self::storage::Storage;
use super::{Dialect, Unrolling};
use crate::backend::gpu::kernel::{Kernel, MatrixOp, Op, Transfer, Ty};

/// The word of the kernel's uniform buffer at which its table starts.
pub(crate) fn table_start(kernel: &Kernel) -> usize {
    let parameters: usize = kernel.parameters.iter().map(|ty| ty.size() / 4).sum();
    (1 + kernel.buffers.len() + parameters).next_multiple_of(4)
}

/// What the adapter has and wants.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// Whether the module may use 64-bit integers for its own ends.
    pub has_int64: bool,
    /// Whether loops that ask for it are written out, which a software adapter takes too long to compile.
    pub unrolls: bool,
}

/// The whole module.
pub(crate) fn source(kernel: &Kernel, target: Target) -> String {
    let storage = Storage::new(kernel);
    let mut dialect = Wgsl {
        storage,
        library: Library::new(target.has_int64),
        unrolls: target.unrolls,
        table: table_start(kernel),
        floats: Vec::new(),
    };
    let body = super::body(kernel, &mut dialect);
    let mut text = String::new();
    if kernel.nodes.iter().any(|&(ty, _)| ty == Ty::F64) {
        text += "enable wgpu_f64;\n";
    }
    if dialect.storage.has_factors() {
        text += "enable f16;\nenable wgpu_cooperative_matrix;\n";
    }
    text += &format!(
        "@group(0) @binding(0) var<uniform> words: array<vec4<u32>, {}>;\n",
        (table_start(kernel) + kernel.table) / 4
    );
    text += &dialect.storage.declarations();

    let mut words = (0..).map(|word: usize| format!("words[{}].{}", word / 4, ["x", "y", "z", "w"][word % 4]));
    let mut word = || words.next().unwrap_or_default();
    let mut head = format!("  if (u32(block) >= {}) {{ return; }}\n", word());
    for buffer in 0..kernel.buffers.len() {
        head += &format!("  let o{buffer} = i32({});\n", word());
    }
    for (number, &ty) in kernel.parameters.iter().enumerate() {
        let value = match ty {
            Ty::F64 => format!("{}({}, {})", dialect.library.function("from_words", ty), word(), word()),
            Ty::I64 | Ty::U64 => format!("{}(u64({}) | (u64({}) << 32u))", name(ty), word(), word()),
            _ => format!("bitcast<{}>({})", name(ty), word()),
        };
        head += &format!("  let p{number} = {value};\n");
    }
    for (number, value) in dialect.floats.iter().enumerate() {
        head += &format!("  let k{number} = {value};\n");
    }
    text += &dialect.library.text();
    text += &format!(
        "\n@compute @workgroup_size({})\nfn {}(\n  @builtin(local_invocation_index) lane: u32,\n  \
         @builtin(workgroup_id) group: vec3<u32>,\n  @builtin(num_workgroups) grid: vec3<u32>,\n) {{\n  \
         let thread = i32(lane);\n  let block = i32(group.y * grid.x + group.x);\n",
        kernel.threads,
        entry_point(kernel)
    );
    text + &head + &body + "}\n"
}

/// The suffix keeps a family's name clear of the language's reserved words.
fn entry_point(kernel: &Kernel) -> String {
    format!("{}_kernel", kernel.name)
}

fn name(ty: Ty) -> &'static str {
    match ty {
        Ty::Bool => "bool",
        Ty::I32 => "i32",
        Ty::U32 => "u32",
        Ty::I64 => "i64",
        Ty::U64 => "u64",
        Ty::F32 => "f32",
        Ty::F64 => "f64",
    }
}

struct Wgsl<'a> {
    storage: Storage<'a>,
    library: Library,
    unrolls: bool,
    /// The word at which the table starts.
    table: usize,
    /// Float constants get names: an infinite result of constants alone would be an error in the shader.
    floats: Vec<String>,
}

impl Dialect for Wgsl<'_> {
    fn constant(&mut self, ty: Ty, bits: u64) -> String {
        let float = f64::from_bits(bits);
        let value = match ty {
            Ty::Bool => return (bits != 0).to_string(),
            Ty::I32 if (bits as i64) >= 0 => return format!("{bits}i"),
            // Its magnitude is too large for a literal.
            Ty::I64 if bits as i64 == i64::MIN => return format!("(-{}li - 1li)", i64::MAX),
            Ty::I32 | Ty::I64 => return format!("{}({})", name(ty), bits as i64),
            Ty::U32 => return format!("{bits}u"),
            Ty::U64 => return format!("{bits}lu"),
            _ if float.is_finite() => format!("{}({float:?})", name(ty)),
            _ => format!("{}({:#x}u)", self.library.function("from_bits", ty), (float as f32).to_bits()),
        };
        self.floats.push(value);
        format!("k{}", self.floats.len() - 1)
    }

    fn apply(&mut self, op: Op, ty: Ty, from: Ty, operands: &[&str]) -> String {
        let mut library = |function| self.library.function(function, from);
        let function = match op {
            Op::ShiftLeft | Op::ShiftRight => {
                let symbol = if op == Op::ShiftLeft { "<<" } else { ">>" };
                let count = if from == Ty::U32 { operands[1].into() } else { format!("u32({})", operands[1]) };
                return format!("({} {symbol} {count})", operands[0]);
            }
            Op::Select => return format!("select({}, {}, {})", operands[2], operands[1], operands[0]),
            Op::Opaque => return format!("({} * {})", operands[0], operands[1]),
            Op::Entry => {
                return format!("bitcast<i32>(words[{0} + ({1} >> 2u)][{1} & 3])", self.table / 4, operands[0]);
            }
            Op::Cast => name(ty).into(),
            Op::Bitcast => format!("bitcast<{}>", name(ty)),
            Op::MultiplyAdd => "fma".into(),
            Op::Min => "min".into(),
            Op::Max => "max".into(),
            Op::Abs => "abs".into(),
            Op::Sqrt => "sqrt".into(),
            Op::UnpackF16 => return format!("unpack2x16float({}).x", operands[0]),
            Op::Exp if ty == Ty::F32 => "exp".into(),
            Op::MultiplyHigh => library("high"),
            Op::IsNan => library("is_nan"),
            Op::UnpackE4m3 => library("unpack_e4m3"),
            Op::UnpackByte => return format!("f32(i32(({0} & 0xffu) ^ {1}) - i32({1}))", operands[0], operands[1]),
            Op::PackF16 => library("pack_f16"),
            Op::PackBf16 => library("pack_bf16"),
            Op::Exp => library("exp"),
            Op::Log => library("log"),
            Op::Sin => return format!("{}({}, 0)", library("sine"), operands[0]),
            Op::Cos => return format!("{}({}, 1)", library("sine"), operands[0]),
            Op::Tanh => library("tanh"),
            Op::Erf => library("erf"),
            Op::Atan2 => library("atan2"),
            _ => unreachable!("{op:?} is a symbol"),
        };
        format!("{function}({})", operands.join(", "))
    }

    fn shuffle_xor(&mut self, ty: Ty, value: &str, mask: usize) -> String {
        if matches!(ty, Ty::I64 | Ty::U64) {
            return format!("{}({}(u64({value}), {mask}u))", name(ty), self.library.function("shuffle", Ty::U64));
        }
        format!("subgroupShuffleXor({value}, {mask}u)")
    }

    fn define(&self, mutable: bool, _: Ty, name: &str, value: &str) -> String {
        format!("{} {name} = {value};", if mutable { "var" } else { "let" })
    }

    fn load(&mut self, name: &str, transfer: &Transfer, index: &str, guard: Option<&str>) -> String {
        let (ty, value) = self.storage.load(transfer, index);
        match guard {
            Some(guard) => format!("var {name} = {ty}();\nif ({guard}) {{ {name} = {value}; }}"),
            None => format!("let {name} = {value};"),
        }
    }

    fn store(&mut self, transfer: &Transfer, index: &str, lanes: &[&str]) -> String {
        self.storage.store(transfer, index, lanes)
    }

    fn count(&mut self, transfer: &Transfer, index: &str) -> String {
        self.storage.count(transfer, index)
    }

    fn unroll(&self, _: usize) -> Unrolling {
        if self.unrolls { Unrolling::WrittenOut } else { Unrolling::Hint(String::new()) }
    }

    fn barrier(&self) -> &'static str {
        "workgroupBarrier();"
    }

    fn matrix(&self, op: &MatrixOp, index: &str) -> String {
        let place = op.submatrix().map(|place| self.storage.submatrix(place, index)).unwrap_or_default();
        let order = if op.submatrix().is_some_and(|place| place.row_major) { "T" } else { "" };
        match *op {
            MatrixOp::Zero { matrix, side } => format!("var m{matrix} = coop_mat{side}x{side}<f32, C>();"),
            MatrixOp::Load { matrix, side, right, .. } => {
                let role = if right { "B" } else { "A" };
                format!("let m{matrix} = coopLoad{order}<coop_mat{side}x{side}<f16, {role}>>({place});")
            }
            MatrixOp::AddProduct { sum, left, right } => {
                format!("m{sum} = coopMultiplyAdd(m{left}, m{right}, m{sum});")
            }
            MatrixOp::Store { matrix, .. } => format!("coopStore{order}(m{matrix}, {place});"),
        }
    }
}
