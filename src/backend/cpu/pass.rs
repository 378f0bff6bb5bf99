//! Loops over dense runs of elements, one for each operator and dtype. Dispatch is paid once a run.

use std::marker::PhantomData;
use std::slice;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use num_complex::{Complex32, Complex64};

use super::isa::{Isa, Routine};
use super::number::{E4M3, E5M2, Number, Stored, Truth, Wide};
use crate::program::Comparison;
use crate::types::{Binary, DType, Reducer, Scalar, Unary};

/// `pass(to, first, second, count)`. Each pointer is aligned for its dtype's scalar part and holds `count` elements.
/// `to` may equal a source of the same dtype, but must not overlap it otherwise.
pub(super) type VectorPass = unsafe fn(*mut u8, *const u8, *const u8, usize);

/// One element of any dtype.
pub(super) type Constant = [u64; 2];

/// Evaluates `$body` with `$T` as the Rust type of a dtype. Arithmetic is never done in floats narrower than f32.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!($dtype, $T => $body, f32, f32, f32, f32)
    };
    ($dtype:expr, $T:ident => $body:expr, $f16:ty, $bf16:ty, $e4m3:ty, $e5m2:ty) => {
        with_type!(@ $dtype, $T => $body; Bool Truth, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32,
            U64 u64, F16 $f16, BF16 $bf16, F32 f32, F64 f64, C64 Complex32, C128 Complex64,
            F8E4M3 $e4m3, F8E5M2 $e5m2)
    };
    (@ $dtype:expr, $T:ident => $body:expr; $($name:ident $rust:ty),*) => {
        match $dtype {$(DType::$name => {
            type $T = $rust;
            $body
        })*}
    };
}

/// A function of up to two elements.
trait Operator {
    type From: Copy;
    type To: Copy;
    /// Whether the second source is one element, and not a run.
    const CONSTANT: bool = false;
    fn apply(first: Self::From, second: Self::From) -> Self::To;
}

/// A loop for an operator of a few instructions.
struct Vectorised<O>(PhantomData<O>);

impl<O: Operator> Routine<*mut u8, *const u8, *const u8, usize> for Vectorised<O> {
    #[inline(always)]
    unsafe fn run(to: *mut u8, first: *const u8, second: *const u8, count: usize) {
        const CHUNK: usize = 16;
        let (to, first, second) = (to.cast::<O::To>(), first.cast::<O::From>(), second.cast::<O::From>());
        // SAFETY: every index is below `count`, and a constant is read at 0 only.
        unsafe {
            let constant = second.read();
            // Reading a whole chunk before writing it lets the compiler vectorise although the pointers may be equal.
            for at in (0..count / CHUNK).map(|chunk| chunk * CHUNK) {
                let x = first.add(at).cast::<[O::From; CHUNK]>().read();
                let y = if O::CONSTANT { [constant; CHUNK] } else { second.add(at).cast::<[O::From; CHUNK]>().read() };
                for lane in 0..CHUNK {
                    to.add(at + lane).write(O::apply(x[lane], y[lane]));
                }
            }
            for at in (0..count % CHUNK).map(|lane| count / CHUNK * CHUNK + lane) {
                let y = if O::CONSTANT { constant } else { second.add(at).read() };
                to.add(at).write(O::apply(first.add(at).read(), y));
            }
        }
    }
}

/// A loop for an operator that is rare, or too long to gain by vectors.
unsafe fn plain<O: Operator>(to: *mut u8, first: *const u8, second: *const u8, count: usize) {
    let (to, first, second) = (to.cast::<O::To>(), first.cast::<O::From>(), second.cast::<O::From>());
    for at in 0..count {
        // SAFETY: the index is below `count`, and a constant is read at 0 only.
        unsafe { to.add(at).write(O::apply(first.add(at).read(), second.add(if O::CONSTANT { 0 } else { at }).read())) }
    }
}

/// The pass that applies `$body` to elements of `$T`: vectorised for an instruction set if one is given.
macro_rules! pass {
    (@operator $constant:literal, |$x:pat_param, $y:pat_param| $body:expr) => {
        struct Instance<N>(PhantomData<N>);
        impl<N: Number> Operator for Instance<N> {
            type From = N;
            type To = N;
            const CONSTANT: bool = $constant;
            #[inline(always)]
            fn apply($x: N, $y: N) -> N {
                $body
            }
        }
    };
    (@widest $isa:ident, $T:ty, |$x:pat_param| $body:expr) => {{
        pass!(@operator true, |$x, _| $body);
        $isa.compiled_widest::<Vectorised<Instance<$T>>, _, _, _, _>()
    }};
    ($T:ty, $constant:literal, |$x:pat_param, $y:pat_param| $body:expr) => {{
        pass!(@operator $constant, |$x, $y| $body);
        plain::<Instance<$T>> as VectorPass
    }};
    ($isa:ident, $T:ty, $constant:literal, |$x:pat_param, $y:pat_param| $body:expr) => {{
        pass!(@operator $constant, |$x, $y| $body);
        $isa.compiled::<Vectorised<Instance<$T>>, _, _, _, _>()
    }};
}

/// Signed and unsigned integers add and multiply alike, so they share loops.
macro_rules! with_ring {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!(@ $dtype, $T => $body; Bool Truth, I8 u8, I16 u16, I32 u32, I64 u64, U8 u8, U16 u16, U32 u32,
            U64 u64, F16 f32, BF16 f32, F32 f32, F64 f64, C64 Complex32, C128 Complex64, F8E4M3 f32, F8E5M2 f32)
    };
}

pub(super) fn binary(isa: Isa, dtype: DType, binary: Binary) -> VectorPass {
    match binary {
        Binary::Add => with_ring!(dtype, T => pass!(isa, T, false, |x, y| x.add(y))),
        Binary::Multiply => with_ring!(dtype, T => pass!(isa, T, false, |x, y| x.multiply(y))),
        Binary::Subtract => with_ring!(dtype, T => pass!(isa, T, false, |x, y| x.subtract(y))),
        Binary::Divide if dtype == DType::F32 => pass!(isa, f32, false, |x, y| x.divide(y)),
        Binary::Divide if dtype == DType::F64 => pass!(isa, f64, false, |x, y| x.divide(y)),
        Binary::Divide => with_type!(dtype, T => pass!(T, false, |x, y| x.divide(y))),
        Binary::Min => with_type!(dtype, T => pass!(isa, T, false, |x, y| x.least(y))),
        Binary::Max => with_type!(dtype, T => pass!(isa, T, false, |x, y| x.greatest(y))),
        Binary::LogAddExp => merge(isa, dtype, Reducer::LogSumExp),
    }
}

/// Gives 1 where the comparison holds, and else 0.
pub(super) fn compare(isa: Isa, dtype: DType, comparison: Comparison) -> VectorPass {
    macro_rules! each {
        ($($name:ident)*) => {
            match (comparison, dtype) {$(
                (Comparison::$name, DType::F32) => pass!(isa, f32, false, |x, y| x.compare(Comparison::$name, y)),
                (Comparison::$name, DType::F64) => pass!(isa, f64, false, |x, y| x.compare(Comparison::$name, y)),
                (Comparison::$name, _) => with_type!(dtype, T => pass!(T, false, |x, y| x.compare(Comparison::$name, y))),
            )*}
        };
    }
    each!(Less LessOrEqual Equal NotEqual)
}

pub(super) fn power(dtype: DType) -> VectorPass {
    with_type!(dtype, T => pass!(T, false, |x, y| x.power(y)))
}

/// Its `second` must be its `first`.
pub(super) fn erf(isa: Isa, dtype: DType) -> VectorPass {
    match dtype {
        DType::F32 => pass!(@widest isa, f32, |x| Number::erf(x)),
        _ => pass!(f64, true, |x, _| Number::erf(x)),
    }
}

/// `select(to, condition, [first, second], count)`, with pointers as for a [`VectorPass`].
pub(super) type Select = unsafe fn(*mut u8, *const u8, [*const u8; 2], usize);

struct Selection<N>(PhantomData<N>);

impl<N: Number> Routine<*mut u8, *const u8, [*const u8; 2], usize> for Selection<N> {
    #[inline(always)]
    unsafe fn run(to: *mut u8, condition: *const u8, [first, second]: [*const u8; 2], count: usize) {
        const CHUNK: usize = 16;
        let (to, sources) = (to.cast::<N>(), [condition, first, second].map(<*const u8>::cast::<N>));
        let choose = |condition: N, a: N, b: N| if condition.is_zero() { b } else { a };
        // SAFETY: every index is below `count`.
        unsafe {
            for at in (0..count / CHUNK).map(|chunk| chunk * CHUNK) {
                let chunk = |source: usize| sources[source].add(at).cast::<[N; CHUNK]>().read();
                let (condition, a, b) = (chunk(0), chunk(1), chunk(2));
                for lane in 0..CHUNK {
                    to.add(at + lane).write(choose(condition[lane], a[lane], b[lane]));
                }
            }
            for at in count / CHUNK * CHUNK..count {
                let element = |source: usize| sources[source].add(at).read();
                to.add(at).write(choose(element(0), element(1), element(2)));
            }
        }
    }
}

pub(super) fn select(isa: Isa, dtype: DType) -> Select {
    with_ring!(dtype, T => isa.compiled::<Selection<T>, _, _, _, _>())
}

/// Merges two runs of partial results.
pub(super) fn merge(isa: Isa, dtype: DType, reducer: Reducer) -> VectorPass {
    match reducer {
        Reducer::Select { .. } => merge(isa, dtype, reducer.leading()),
        Reducer::Sum => binary(isa, dtype, Binary::Add),
        Reducer::Product => binary(isa, dtype, Binary::Multiply),
        Reducer::Min => binary(isa, dtype, Binary::Min),
        Reducer::Max => binary(isa, dtype, Binary::Max),
        Reducer::LogSumExp => with_type!(dtype, T => pass!(T, false, |x, y| x.log_add_exp(y))),
    }
}

/// Multiplies by the one element at `second`.
pub(super) fn scale(isa: Isa, dtype: DType) -> VectorPass {
    with_ring!(dtype, T => pass!(isa, T, true, |x, y| x.multiply(y)))
}

/// Divides by the one element at `second`.
pub(super) fn divide(isa: Isa, dtype: DType) -> VectorPass {
    match dtype {
        DType::F32 => pass!(isa, f32, true, |x, y| x.divide(y)),
        DType::F64 => pass!(isa, f64, true, |x, y| x.divide(y)),
        _ => with_type!(dtype, T => pass!(T, true, |x, y| x.divide(y))),
    }
}

/// Its `second` must be its `first`.
pub(super) fn unary(isa: Isa, dtype: DType, unary: Unary) -> VectorPass {
    macro_rules! each {
        ($($fast:ident: $($name:ident $rust:ty),*;)*) => {
            match (unary, dtype) {
                $($((Unary::$fast, DType::$name) => pass!(isa, $rust, true, |x, _| x.apply(Unary::$fast)),)*)*
                (Unary::Exp, DType::F32) => pass!(@widest isa, f32, |x| x.apply(Unary::Exp)),
                (Unary::Exp, DType::F64) => pass!(@widest isa, f64, |x| x.apply(Unary::Exp)),
                (Unary::Sigmoid, DType::F32) => pass!(@widest isa, f32, |x| x.apply(Unary::Sigmoid)),
                (Unary::Sigmoid, DType::F64) => pass!(@widest isa, f64, |x| x.apply(Unary::Sigmoid)),
                (Unary::Tanh, DType::F32) => pass!(@widest isa, f32, |x| x.apply(Unary::Tanh)),
                (other, _) => with_type!(dtype, T => any_unary::<T>(other)),
            }
        };
    }
    each! {
        Negate: F32 f32, F64 f64;
        Abs: F32 f32, F64 f64;
        Size: F32 f32, F64 f64, C64 Complex32, C128 Complex64;
        Relu: F32 f32, F64 f64;
        Sqrt: F32 f32, F64 f64;
        Reciprocal: F32 f32, F64 f64;
        Conjugate: C64 Complex32, C128 Complex64;
    }
}

fn any_unary<T: Number>(unary: Unary) -> VectorPass {
    /// One loop for all operators keeps the build short; a predictable branch is little beside a sine.
    #[inline(never)]
    unsafe fn each<T: Number>(to: *mut u8, from: *const u8, count: usize, unary: Unary) {
        for at in 0..count {
            // SAFETY: the index is below `count`.
            unsafe { to.cast::<T>().add(at).write(from.cast::<T>().add(at).read().apply(unary)) }
        }
    }
    macro_rules! select {
        ($($name:ident)*) => {
            // SAFETY: each closure is called as a `VectorPass`, whose contract is that of `each`.
            match unary {$(Unary::$name => |to, from, _, count| unsafe { each::<T>(to, from, count, Unary::$name) },)*}
        };
    }
    select!(Identity Negate Abs Sqrt Exp Log Sin Cos Tanh Sigmoid Relu Reciprocal Conjugate Size)
}

struct Conversion<F, T>(PhantomData<(F, T)>);

impl<F: Stored, T: Stored> Operator for Conversion<F, T> {
    type From = F;
    type To = T;
    const CONSTANT: bool = true;
    #[inline(always)]
    fn apply(value: F, _: F) -> T {
        T::narrow(value.widen())
    }
}

/// Its `second` must be its `first`, and `to` must overlap neither.
pub(super) fn convert(isa: Isa, from: DType, to: DType) -> VectorPass {
    match (from, to) {
        // SAFETY: the closure is called as a `VectorPass`, with runs that do not overlap.
        (DType::F16, DType::F32) => |to, from, _, count| unsafe {
            let halves = slice::from_raw_parts(from.cast::<f16>(), count);
            halves.convert_to_f32_slice(slice::from_raw_parts_mut(to.cast(), count));
        },
        // SAFETY: as above.
        (DType::F32, DType::F16) => |to, from, _, count| unsafe {
            let halves = slice::from_raw_parts_mut(to.cast::<f16>(), count);
            halves.convert_from_f32_slice(slice::from_raw_parts(from.cast(), count));
        },
        (DType::BF16, DType::F32) => isa.compiled::<Vectorised<Conversion<bf16, f32>>, _, _, _, _>(),
        (DType::F32, DType::BF16) => isa.compiled::<Vectorised<Conversion<f32, bf16>>, _, _, _, _>(),
        (DType::F8E4M3, DType::F32) => isa.compiled_widest::<Vectorised<Conversion<E4M3, f32>>, _, _, _, _>(),
        (DType::F8E5M2, DType::F32) => isa.compiled_widest::<Vectorised<Conversion<E5M2, f32>>, _, _, _, _>(),
        (DType::Bool, DType::F32) => isa.compiled::<Vectorised<Conversion<Truth, f32>>, _, _, _, _>(),
        (DType::I8, DType::F32) => isa.compiled::<Vectorised<Conversion<i8, f32>>, _, _, _, _>(),
        _ => with_type!(from, F => {
            with_type!(to, T => plain::<Conversion<F, T>> as VectorPass, f16, bf16, E4M3, E5M2)
        }, f16, bf16, E4M3, E5M2),
    }
}

fn constant_of(value: Wide, dtype: DType) -> Constant {
    let mut constant = Constant::default();
    // SAFETY: a constant is as large and as aligned as any element.
    with_type!(dtype, T => unsafe { constant.as_mut_ptr().cast::<T>().write(T::narrow(value)) });
    constant
}

pub(super) fn constant(scalar: Scalar, dtype: DType) -> Constant {
    let (re, im) = scalar.parts();
    constant_of(if dtype.is_integer() { Wide::Unsigned(scalar.wrapped()) } else { Wide::Double(re, im) }, dtype)
}

/// Writes `count` copies of the first `size` bytes of `constant`.
///
/// # Safety
/// `to` has room for them.
pub(super) unsafe fn fill(to: *mut u8, constant: &Constant, size: usize, count: usize) {
    /// With the size known, the loop stores whole vectors.
    unsafe fn repeat<T: Copy>(to: *mut u8, constant: &Constant, count: usize) {
        // SAFETY: each index is below `count`, and no element is larger or more aligned than a constant.
        unsafe {
            let element = constant.as_ptr().cast::<T>().read();
            (0..count).for_each(|at| to.cast::<T>().add(at).write_unaligned(element));
        }
    }
    // SAFETY: as the caller vouches.
    unsafe {
        match size {
            1 => repeat::<u8>(to, constant, count),
            2 => repeat::<u16>(to, constant, count),
            4 => repeat::<u32>(to, constant, count),
            8 => repeat::<u64>(to, constant, count),
            _ => repeat::<Constant>(to, constant, count),
        }
    }
}

/// The result of reducing nothing.
pub(super) fn identity(reducer: Reducer, dtype: DType) -> Constant {
    // Infinities saturate to an integer's bounds.
    let value = match reducer {
        Reducer::Select { .. } => return identity(reducer.leading(), dtype),
        Reducer::Sum => 0.0,
        Reducer::Product => 1.0,
        Reducer::Min => f64::INFINITY,
        Reducer::Max | Reducer::LogSumExp if dtype == DType::Bool => 0.0,
        Reducer::Max | Reducer::LogSumExp => f64::NEG_INFINITY,
    };
    constant_of(Wide::Double(value, 0.0), dtype)
}
