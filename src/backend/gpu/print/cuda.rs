//! CUDA C that needs no header.
//!
//! The entry point is `extern "C"` and has the kernel's name. Its parameters are a pointer to the *origin* of each
//! buffer, in order, and then the kernel's parameters, in order, of four or eight bytes each, and any table. Blocks and threads use
//! the x dimension only. All workgroup memory is dynamic: launch with [`shared_bytes`], and past 48 KiB raise the
//! function's limit first.

use super::{Dialect, Unrolling};
use crate::backend::gpu::kernel::{Array, Function, Kernel, MatrixOp, Op, Space, Transfer, Ty};
use crate::types::DType;

/// Unlike `isnan`, this comparison merges with one beside it, so that a maximum that keeps NaN takes two instructions.
const IS_NAN: &str = "template <class T> __device__ __forceinline__ bool is_nan(T x) { return x != x; }\n";

const QUICK_DIVIDE: &str = r#"__device__ __forceinline__ float quick_divide(float x, float y) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return x * y;
}
"#;

pub(crate) const QUICK_EXP: &str = r#"__device__ __forceinline__ float quick_exp(float x) {
  x *= 1.442695041f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
"#;

const UNPACK_F16: &str = r#"__device__ __forceinline__ float unpack_f16(unsigned word) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)word));
  return x;
}
"#;

/// The two bytes of a pair share the instruction that makes them f16. Older cards move the bits into an f16's places.
const UNPACK_E4M3: &str = r#"__device__ __forceinline__ float unpack_e4m3(unsigned word, unsigned byte) {
  float x;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"((unsigned short)(word >> byte / 2 * 16)));
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)(word >> byte % 2 * 16)));
  return x;
#else
  word >>= 8 * byte;
  word = (word & 0x7f) == 0x7f ? 0x7fff : (word & 0x80) << 8 | (word & 0x7f) << 7;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)word));
  return x * 256.0f;
#endif
}
"#;

/// A byte under the exponent of 2²³ adds itself to that number. The instruction that converts is eight times as slow as an
/// addition.
const UNPACK_BYTE: &str = r#"__device__ __forceinline__ float unpack_byte(unsigned word, unsigned sign) {
  return __uint_as_float((word & 0xff) ^ (0x4b000000 | sign)) - (8388608.0f + sign);
}
"#;

const PACK_F16: &str = r#"__device__ __forceinline__ unsigned pack_f16(float low, float high) {
  unsigned word;
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(word) : "f"(low), "f"(high));
  return word;
}
"#;

const PACK_BF16: &str = r#"__device__ __forceinline__ unsigned pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  unsigned l = __float_as_uint(low), h = __float_as_uint(high);
  l = low != low ? 0x7fffu : (l + 0x7fffu + (l >> 16 & 1u)) >> 16;
  h = high != high ? 0x7fffu : (h + 0x7fffu + (h >> 16 & 1u)) >> 16;
  return l | h << 16;
#endif
}
"#;

/// The dynamic shared memory that a launch of `kernel` needs.
pub(crate) fn shared_bytes(kernel: &Kernel) -> usize {
    kernel.arrays.iter().map(Array::bytes).sum()
}

/// The whole translation unit.
pub(crate) fn source(kernel: &Kernel) -> String {
    let mut dialect = Cuda { kernel, helpers: Vec::new() };
    let body = super::body(kernel, &mut dialect);
    let buffers = kernel.buffers.iter().enumerate().map(|(number, buffer)| {
        format!("{}{}* g{number}", if buffer.written { "" } else { "const " }, element(buffer.dtype))
    });
    let parameters = kernel.parameters.iter().enumerate().map(|(number, &ty)| format!("{} p{number}", name(ty)));
    let table = (kernel.table > 0).then(|| "const __grid_constant__ Table table".into());
    let signature = buffers.chain(parameters).chain(table).collect::<Vec<_>>().join(", ");
    let resident = kernel.resident_blocks.map_or(String::new(), |blocks| format!(", {blocks}"));
    let mut text = include_str!("await_previous.cuh").to_owned() + &dialect.helpers.concat();
    if kernel.table > 0 {
        text += &format!("struct Table {{ {} at[{}]; }};\n", name(kernel.index), kernel.table);
    }
    text += &format!("extern \"C\" __global__ void __launch_bounds__({}{resident})\n", kernel.threads);
    text += &format!("{}({signature}) {{\n", kernel.name);
    text += "  await_previous();\n";
    text += &format!("  const {} thread = threadIdx.x, block = blockIdx.x;\n", name(kernel.index));
    text += &format!("  __builtin_assume(threadIdx.x < {}u);\n", kernel.threads);
    if !kernel.arrays.is_empty() {
        text += "  extern __shared__ uint4 shared[];\n";
    }
    let mut offset = 0;
    for (number, array) in kernel.arrays.iter().enumerate() {
        text += &format!("  {0}* const s{number} = ({0}*)(shared + {1});\n", element(array.dtype), offset / 16);
        offset += array.bytes();
    }
    text + &body + "}\n"
}

/// A device function with this name. It takes a reference for each part of its value, and then its parameters.
/// `helpers` gains the definitions that must come before it.
pub(crate) fn function(title: &str, function: &Function, helpers: &mut Vec<&'static str>) -> String {
    let mut dialect = Cuda { kernel: &function.tree, helpers: std::mem::take(helpers) };
    let body = super::body(&function.tree, &mut dialect);
    *helpers = dialect.helpers;
    let results = function.results.iter().enumerate().map(|(number, &ty)| format!("{}& r{number}", name(ty)));
    let parameters = function.tree.parameters.iter().enumerate().map(|(number, &ty)| format!("{} p{number}", name(ty)));
    let signature = results.chain(parameters).collect::<Vec<_>>().join(", ");
    format!("static __device__ __forceinline__ void {title}({signature}) {{\n{body}}}\n")
}

pub(crate) fn name(ty: Ty) -> &'static str {
    match ty {
        Ty::Bool => "bool",
        Ty::I32 => "int",
        Ty::U32 => "unsigned",
        Ty::I64 => "long long",
        Ty::U64 => "unsigned long long",
        Ty::F32 => "float",
        Ty::F64 => "double",
    }
}

/// The type that moves `bytes` of `dtype` in one instruction.
fn vector(dtype: DType, bytes: usize) -> &'static str {
    match (Ty::lane(dtype), bytes) {
        (_, 1) => "unsigned char",
        (_, 2) => "unsigned short",
        (Ty::U32, 8) => "uint2",
        (Ty::U32, 16) => "uint4",
        (Ty::F32, 8) => "float2",
        (Ty::F32, 16) => "float4",
        (Ty::U64, 16) => "ulonglong2",
        (Ty::F64, 16) => "double2",
        (lane, _) => name(lane),
    }
}

fn element(dtype: DType) -> &'static str {
    vector(dtype, dtype.size())
}

struct Cuda<'a> {
    kernel: &'a Kernel,
    helpers: Vec<&'static str>,
}

impl Cuda<'_> {
    /// The vector's type and a pointer to it.
    fn pointer(&self, transfer: &Transfer, index: &str) -> (&'static str, String) {
        let ty = vector(self.kernel.dtype(transfer.space), transfer.bytes);
        let index = if transfer.offset == 0 { index.into() } else { format!("{index} + {}", transfer.offset) };
        match transfer.space {
            Space::Global(number) => (ty, format!("({ty}*)(g{number} + {index})")),
            Space::Workgroup(number) => (ty, format!("({ty}*)(s{number} + {index})")),
        }
    }

    fn helper(&mut self, name: &'static str, text: &'static str) -> &'static str {
        if !self.helpers.contains(&text) {
            self.helpers.push(text);
        }
        name
    }
}

impl Dialect for Cuda<'_> {
    fn constant(&mut self, ty: Ty, bits: u64) -> String {
        let float = f64::from_bits(bits);
        match ty {
            Ty::Bool => (bits != 0).to_string(),
            Ty::I32 if (bits as i64) >= 0 => bits.to_string(),
            Ty::I32 => format!("(int)({})", bits as i64),
            Ty::U32 => format!("{bits}u"),
            Ty::I64 if (bits as i64) >= 0 => format!("{bits}ll"),
            Ty::I64 => format!("(long long){bits:#x}ull"),
            Ty::U64 => format!("{bits}ull"),
            Ty::F32 if float.is_finite() => format!("({:?}f)", float as f32),
            Ty::F32 => format!("__uint_as_float({:#x}u)", (float as f32).to_bits()),
            Ty::F64 if float.is_finite() => format!("({float:?})"),
            Ty::F64 => format!("__longlong_as_double((long long){bits:#x}ull)"),
        }
    }

    fn apply(&mut self, op: Op, ty: Ty, from: Ty, operands: &[&str]) -> String {
        let pick = |single, double| if from.size() == 4 { single } else { double };
        let function = match op {
            Op::ShiftLeft => return format!("({} << {})", operands[0], operands[1]),
            Op::ShiftRight => return format!("({} >> {})", operands[0], operands[1]),
            Op::Select => return format!("({} ? {} : {})", operands[0], operands[1], operands[2]),
            Op::Cast => return format!("(({}){})", name(ty), operands[0]),
            // NVRTC keeps the order of floating-point operations.
            Op::Opaque => return operands[0].into(),
            Op::Entry => return format!("table.at[{}]", operands[0]),
            Op::Bitcast if ty == Ty::U32 => "__float_as_uint",
            Op::Bitcast => "__uint_as_float",
            Op::MultiplyHigh => pick("__umulhi", "__umul64hi"),
            Op::MultiplyAdd => pick("fmaf", "fma"),
            Op::Min if ty.is_float() => pick("fminf", "fmin"),
            Op::Max if ty.is_float() => pick("fmaxf", "fmax"),
            Op::Min => "min",
            Op::Max => "max",
            Op::IsNan => self.helper("is_nan", IS_NAN),
            Op::UnpackF16 => self.helper("unpack_f16", UNPACK_F16),
            Op::UnpackE4m3 => self.helper("unpack_e4m3", UNPACK_E4M3),
            Op::UnpackByte => self.helper("unpack_byte", UNPACK_BYTE),
            Op::PackF16 => self.helper("pack_f16", PACK_F16),
            Op::PackBf16 => self.helper("pack_bf16", PACK_BF16),
            Op::Abs => pick("fabsf", "fabs"),
            Op::Sqrt => pick("sqrtf", "sqrt"),
            Op::Exp => pick("expf", "exp"),
            Op::Log => pick("logf", "log"),
            Op::Sin => pick("sinf", "sin"),
            Op::Cos => pick("cosf", "cos"),
            Op::Tanh => pick("tanhf", "tanh"),
            Op::Erf => pick("erff", "erf"),
            Op::QuickDivide => self.helper("quick_divide", QUICK_DIVIDE),
            Op::QuickExp => self.helper("quick_exp", QUICK_EXP),
            Op::Atan2 => pick("atan2f", "atan2"),
            _ => unreachable!("{op:?} is a symbol"),
        };
        format!("{function}({})", operands.join(", "))
    }

    fn shuffle_xor(&mut self, _: Ty, value: &str, mask: usize) -> String {
        format!("__shfl_xor_sync(0xffffffffu, {value}, {mask})")
    }

    fn define(&self, mutable: bool, ty: Ty, variable: &str, value: &str) -> String {
        format!("{}{} {variable} = {value};", if mutable { "" } else { "const " }, name(ty))
    }

    fn load(&mut self, name: &str, transfer: &Transfer, index: &str, guard: Option<&str>) -> String {
        let (ty, pointer) = self.pointer(transfer, index);
        let ty = if transfer.bytes < 4 { "unsigned" } else { ty };
        let value = match transfer.space {
            Space::Global(number) if !self.kernel.buffers[number].written => format!("__ldca({pointer})"),
            _ => format!("*{pointer}"),
        };
        match guard {
            Some(guard) => format!("{ty} {name} = {{}};\nif ({guard}) {name} = {value};"),
            None => format!("const {ty} {name} = {value};"),
        }
    }

    fn store(&mut self, transfer: &Transfer, index: &str, lanes: &[&str]) -> String {
        match (self.pointer(transfer, index), lanes) {
            ((_, pointer), [lane]) => format!("*{pointer} = {lane};"),
            // A plain assignment of a vector is sometimes split into one store for each lane.
            ((ty, pointer), _) if matches!(transfer.space, Space::Global(_)) => {
                format!("__stwb({pointer}, make_{ty}({}));", lanes.join(", "))
            }
            ((ty, pointer), _) => format!("*{pointer} = make_{ty}({});", lanes.join(", ")),
        }
    }

    fn count(&mut self, transfer: &Transfer, index: &str) -> String {
        format!("atomicAdd({}, 1u);", self.pointer(transfer, index).1)
    }

    fn unroll(&self, factor: usize) -> Unrolling {
        Unrolling::Hint(format!("#pragma unroll {factor}"))
    }

    fn barrier(&self) -> &'static str {
        "__syncthreads();"
    }

    fn matrix(&self, _: &MatrixOp, _: &str) -> String {
        unreachable!("CUDA's limits offer no cooperative matrices, as it has its own tensor family")
    }
}
