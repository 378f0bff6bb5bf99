//! Passes over tiles whose rows lie along the lanes of vectors.
//!
//! A source has a step from vector to vector and one from column to column, and either may be 0. So a number, a value for
//! each row and a value for each column all take part without being spread over a tile.

use std::marker::PhantomData;

use crate::backend::cpu::elementary::Exponential;
use crate::backend::cpu::isa::{Isa, Routine};
use crate::backend::cpu::number::{Number, Wide};
use crate::program::{Comparison, Op};
use crate::types::{Binary, DType, Unary};

/// The bytes of a vector. A narrower instruction set takes each in pieces.
pub(super) const VECTOR: usize = 64;
const SOURCES: usize = 4;

/// Vectors in the scratch memory, with their start and their steps in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Vectors {
    pub start: usize,
    pub down: usize,
    pub across: usize,
}

/// A pass and its operands. The target may be one of the sources, but overlaps none in another way.
#[derive(Clone, Copy)]
pub(super) struct Instruction {
    pub pass: Pass,
    pub to: Vectors,
    pub from: [Vectors; SOURCES],
    /// The vectors of a column, and the columns.
    pub sides: [usize; 2],
}

pub(super) type Pass = unsafe fn(*mut u8, *const Instruction, (), ());

/// What a pass computes from its sources, in their order.
#[derive(Clone, Copy, Debug)]
pub(super) enum Function {
    Of(Op),
    /// The first lane of the source, in every lane. The source holds no more than that lane.
    Splat,
    /// The greater and the lesser of two, in one instruction; either if one is NaN.
    Higher,
    Lower,
    /// `exp(x - shift)`, where the shift is finite and at least any finite `x`.
    Power,
    /// `a·b + c·d`.
    Blend,
    /// The third where the first is the second or NaN, and else infinity.
    Matching,
    /// The third where the first is NaN or beats the second, which is not NaN; and else the fourth.
    Winning {
        greatest: bool,
    },
}

trait Lanewise<T> {
    const SPLATS: bool = false;
    fn apply(sources: [T; SOURCES]) -> T;
}

struct Loop<F, T, const LANES: usize>(PhantomData<(F, T)>);

impl<F: Lanewise<T>, T: Copy, const LANES: usize> Routine<*mut u8, *const Instruction, (), ()> for Loop<F, T, LANES> {
    #[inline(always)]
    unsafe fn run(scratch: *mut u8, instruction: *const Instruction, (): (), (): ()) {
        // SAFETY: the caller vouches for the instruction, and that its vectors lie in the scratch memory, which has been
        // written before. A source that the function ignores is the first once more.
        unsafe {
            let Instruction { to, from, sides: [vectors, columns], .. } = *instruction;
            for vector in 0..vectors {
                for column in 0..columns {
                    let at =
                        |own: Vectors| scratch.add(own.start + vector * own.down + column * own.across).cast::<T>();
                    let load = |own: Vectors| if F::SPLATS { [*at(own); LANES] } else { *at(own).cast::<[T; LANES]>() };
                    let (a, b, c, d) = (load(from[0]), load(from[1]), load(from[2]), load(from[3]));
                    for lane in 0..LANES {
                        *at(to).add(lane) = F::apply([a[lane], b[lane], c[lane], d[lane]]);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn number<T: Number>(value: f64) -> T {
    T::narrow(Wide::Double(value, 0.0))
}

/// The pass for a function in a real float.
pub(super) fn pass(isa: Isa, dtype: DType, function: Function) -> Pass {
    macro_rules! each {
        ($($splats:literal,)? |$sources:pat_param| $body:expr) => {{
            struct Local;
            impl<T: Number + Exponential + PartialOrd> Lanewise<T> for Local {
                $(const SPLATS: bool = $splats;)?
                #[inline(always)]
                fn apply($sources: [T; SOURCES]) -> T {
                    $body
                }
            }
            match dtype {
                DType::F32 => isa.compiled_widest::<Loop<Local, f32, { VECTOR / 4 }>, _, _, _, _>(),
                _ => isa.compiled_widest::<Loop<Local, f64, { VECTOR / 8 }>, _, _, _, _>(),
            }
        }};
    }
    /// For a function that calls the maths library, and so gains nothing by vectors.
    macro_rules! slow {
        (|$sources:pat_param| $body:expr) => {{
            struct Local;
            impl<T: Number> Lanewise<T> for Local {
                #[inline(never)]
                fn apply($sources: [T; SOURCES]) -> T {
                    $body
                }
            }
            match dtype {
                DType::F32 => Loop::<Local, f32, { VECTOR / 4 }>::run as Pass,
                _ => Loop::<Local, f64, { VECTOR / 8 }>::run,
            }
        }};
    }
    macro_rules! unary {
        ($unary:ident, $($fast:ident)*; $($slow:ident)*) => {
            match $unary {
                Unary::Identity | Unary::Conjugate => each!(|[x, ..]| x),
                $(Unary::$fast => each!(|[x, ..]| x.apply(Unary::$fast)),)*
                $(Unary::$slow => slow!(|[x, ..]| x.apply(Unary::$slow)),)*
            }
        };
    }
    #[inline(always)]
    fn is_nan<T: PartialOrd>(x: T) -> bool {
        x.partial_cmp(&x).is_none()
    }
    match function {
        Function::Of(Op::Unary(Unary::Exp, _)) if isa.has_fma() => each!(|[x, ..]| x.exponential::<true>()),
        Function::Of(Op::Unary(unary, _)) => {
            unary!(unary, Negate Abs Sqrt Exp Tanh Sigmoid Relu Reciprocal; Log Sin Cos Size)
        }
        Function::Of(Op::Binary(binary, ..)) => match binary {
            Binary::Add => each!(|[x, y, ..]| x.add(y)),
            Binary::Subtract => each!(|[x, y, ..]| x.subtract(y)),
            Binary::Multiply => each!(|[x, y, ..]| x.multiply(y)),
            Binary::Divide => each!(|[x, y, ..]| x.divide(y)),
            Binary::Min => each!(|[x, y, ..]| x.least(y)),
            Binary::Max => each!(|[x, y, ..]| x.greatest(y)),
            Binary::LogAddExp => slow!(|[x, y, ..]| x.log_add_exp(y)),
        },
        Function::Of(Op::Compare(comparison, ..)) => match comparison {
            Comparison::Less => each!(|[x, y, ..]| x.compare(Comparison::Less, y)),
            Comparison::LessOrEqual => each!(|[x, y, ..]| x.compare(Comparison::LessOrEqual, y)),
            Comparison::Equal => each!(|[x, y, ..]| x.compare(Comparison::Equal, y)),
            Comparison::NotEqual => each!(|[x, y, ..]| x.compare(Comparison::NotEqual, y)),
        },
        Function::Of(Op::Select(..)) => each!(|[condition, x, y, _]| if condition == number(0.0) { y } else { x }),
        Function::Of(Op::Power(..)) => slow!(|[x, y, ..]| x.power(y)),
        Function::Of(Op::Erf(_)) => each!(|[x, ..]| x.erf()),
        Function::Splat => each!(true, |[x, ..]| x),
        Function::Higher => each!(|[x, y, ..]| if x > y { x } else { y }),
        Function::Lower => each!(|[x, y, ..]| if x < y { x } else { y }),
        Function::Power if isa.has_fma() => each!(|[x, shift, ..]| x.subtract(shift).falling::<true>()),
        Function::Power => each!(|[x, shift, ..]| x.subtract(shift).falling::<false>()),
        Function::Blend => each!(|[a, b, c, d]| a.multiply(b).add(c.multiply(d))),
        Function::Matching => {
            each!(|[x, best, at, _]| if (x == best) | is_nan(x) { at } else { number(f64::INFINITY) })
        }
        Function::Winning { greatest: true } => {
            each!(|[x, y, a, b]| if !is_nan(y) & (is_nan(x) | (x > y)) { a } else { b })
        }
        Function::Winning { greatest: false } => {
            each!(|[x, y, a, b]| if !is_nan(y) & (is_nan(x) | (x < y)) { a } else { b })
        }
    }
}

/// Runs instructions in order.
///
/// # Safety
/// They were made for this processor, and their vectors lie in `scratch`, which has been written before.
#[inline]
pub(super) unsafe fn run(instructions: &[Instruction], scratch: *mut u8) {
    // SAFETY: as the caller vouches.
    instructions.iter().for_each(|instruction| unsafe { (instruction.pass)(scratch, instruction, (), ()) });
}
