//! Einsum as a plain loop over all labels, in c128 or exact integers.

use std::collections::BTreeMap;

use einfold::{DType, Tensor};
use num_complex::Complex64;

use super::{Array, Value};

/// Past this many factors in all terms, only a sample of a result is compared.
const MOST_FACTORS: usize = 1 << 21;

/// One label: its extent, and how far a step along it moves in each operand.
struct Axis {
    extent: usize,
    strides: Vec<isize>,
}

/// The right answer to one valid expression on some operands.
pub struct Oracle {
    shape: Vec<usize>,
    pub dtype: DType,
    kept: Vec<Axis>,
    summed: Vec<Axis>,
    /// By operand: the origin, and the whole buffer.
    buffers: Vec<(isize, Vec<Value>)>,
    /// How many times a plan may round a partial result to bf16.
    intermediates: usize,
    /// Whether two operands are fp8, and the product is large enough for the instructions that sum those with 14 bits.
    may_truncate: bool,
}

impl Oracle {
    pub fn new(expression: &str, operands: &[Array]) -> Oracle {
        let buffer = |x: &Array| (x.offset as isize, (0..x.capacity()).map(|position| x.get(position)).collect());
        Oracle { buffers: operands.iter().map(buffer).collect(), ..Oracle::without_elements(expression, operands) }
    }

    /// The shape and the dtype of the result.
    pub fn result(expression: &str, operands: &[Array]) -> (Vec<usize>, DType) {
        let Oracle { shape, dtype, .. } = Oracle::without_elements(expression, operands);
        (shape, dtype)
    }

    fn without_elements(expression: &str, operands: &[Array]) -> Oracle {
        let (terms, output) = read(expression, operands);
        let mut axes: BTreeMap<i64, Axis> = BTreeMap::new();
        for (index, (term, operand)) in terms.iter().zip(operands).enumerate() {
            for ((label, &extent), stride) in term.iter().zip(&operand.shape).zip(&operand.strides) {
                let axis = axes.entry(*label).or_insert(Axis { extent: 1, strides: vec![0; operands.len()] });
                if extent != 1 {
                    axis.extent = extent;
                    axis.strides[index] += stride;
                }
            }
        }
        let kept: Vec<Axis> = output.iter().map(|label| axes.remove(label).unwrap()).collect();
        let summed: Vec<Axis> = axes.into_values().collect();
        // An axis that not every operand moves along can be summed before the last product.
        let summed_early = summed.iter().any(|axis| axis.strides.contains(&0));
        let terms: f64 = kept.iter().chain(&summed).map(|axis| axis.extent as f64).product();
        let fp8 = operands.iter().filter(|x| matches!(x.dtype, DType::F8E4M3 | DType::F8E5M2)).count();
        Oracle {
            may_truncate: fp8 >= 2 && terms >= f64::from(1 << 27),
            shape: kept.iter().map(|axis| axis.extent).collect(),
            dtype: result_type(operands),
            kept,
            summed,
            buffers: Vec::new(),
            intermediates: operands.len().saturating_sub(2) + if summed_early { operands.len() } else { 0 },
        }
    }

    /// Compares a fresh result.
    pub fn check(&self, result: &Tensor) -> Result<(), String> {
        self.check_scaled(&Array::of(result).map_err(|error| error.to_string())?, Value::Integer(1), None)
    }

    /// Compares `got` with `alpha · einsum + beta · old`, where `old` has the layout of `got`.
    pub fn check_scaled(&self, got: &Array, alpha: Value, addend: Option<(Value, &Array)>) -> Result<(), String> {
        if (got.dtype, &got.shape) != (self.dtype, &self.shape) {
            return Err(format!("got {got:?}, want {}{:?}", self.dtype, self.shape));
        }
        let (positions, terms) = (got.positions(), self.summed.iter().map(|axis| axis.extent).product::<usize>());
        let mut rng = fastrand::Rng::with_seed(0);
        let rarity = (positions.len() * terms * self.buffers.len() / MOST_FACTORS).max(1);
        let mut faults = Vec::new();
        for (index, &position) in positions.iter().enumerate() {
            let value = got.get(position);
            // An element that was never written is likely to be NaN, so those are looked at more often.
            let suspect = value.complex().is_nan() && faults.is_empty() && rng.usize(..rarity.isqrt()) == 0;
            if suspect || index == 0 || index + 1 == positions.len() || rng.usize(..rarity) == 0 {
                let addend = addend.map_or([Value::Integer(0); 2], |(beta, old)| [beta, old.get(position)]);
                let verdict = match value {
                    Value::Integer(value) => self.compare_exactly(index, value, alpha, addend),
                    Value::Complex(value) => self.compare_closely(index, value, alpha, addend, terms),
                };
                faults.extend(verdict.err().map(|fault| format!("element {index} is {fault}")));
            }
        }
        faults.first().map_or(Ok(()), |first| Err(format!("{} of {} wrong; {first}", faults.len(), positions.len())))
    }

    fn compare_exactly(&self, index: usize, got: i128, alpha: Value, [beta, old]: [Value; 2]) -> Result<(), String> {
        let mut sum = 0i128;
        self.for_each_term(index, |positions| {
            sum = sum.wrapping_add(
                self.factors(positions).fold(1i128, |product, factor| product.wrapping_mul(factor.integer())),
            );
        });
        let exact = alpha.integer().wrapping_mul(sum).wrapping_add(beta.integer().wrapping_mul(old.integer()));
        let bytes = &mut [0; 8][..self.dtype.size()];
        Value::Integer(exact).encode(self.dtype, bytes);
        let want = Value::decode(self.dtype, bytes).integer();
        if got == want { Ok(()) } else { Err(format!("{got}, not {want}")) }
    }

    /// The bound is that of `tests/conformance/conform.py`, with bf16 and the scalars added.
    fn compare_closely(
        &self,
        index: usize,
        got: Complex64,
        alpha: Value,
        [beta, old]: [Value; 2],
        terms: usize,
    ) -> Result<(), String> {
        // Real numbers multiply as such, or an infinity would meet an imaginary zero.
        let is_complex = self.dtype.is_complex();
        let times = |a: Complex64, b: Complex64| if is_complex { a * b } else { (a.re * b.re).into() };
        let (mut sum, mut lost, mut magnitude) = (Complex64::ZERO, Complex64::ZERO, 0.0);
        self.for_each_term(index, |positions| {
            let term = self.factors(positions).map(Value::complex).reduce(times).unwrap();
            // Kahan's compensation keeps the oracle's own error below that of an f64 result.
            let next = sum + (term - lost);
            lost = if next.is_finite() { (next - sum) - (term - lost) } else { Complex64::ZERO };
            sum = next;
            magnitude += if is_complex { term.norm_sqr().sqrt() } else { term.re.abs() };
        });
        let addend = times(beta.complex(), old.complex());
        let want = times(alpha.complex(), sum) + addend;
        let magnitude = alpha.complex().norm() * magnitude + addend.norm();
        let epsilon = if matches!(self.dtype, DType::F64 | DType::C128) { f64::EPSILON } else { f32::EPSILON.into() };
        let stored = match self.dtype {
            DType::F16 => want.norm() / 1024.0 + 2f64.powi(-24),
            DType::BF16 => (want.norm() + self.intermediates as f64 * magnitude) / 256.0,
            _ => 0.0,
        };
        let bound =
            (8.0 + 4.0 * self.buffers.len() as f64 + (terms as f64).sqrt().min(256.0)) * epsilon * magnitude + stored;
        let bound = bound + if self.may_truncate { magnitude / 64.0 } else { 0.0 };
        let overflowed = self.dtype == DType::F16
            && want.norm() + bound > half::f16::MAX.to_f64()
            && got.re == want.re * f64::INFINITY;
        let good = if want.is_finite() {
            (got - want).norm() <= bound || overflowed
        } else {
            got == want || (got.is_nan() && want.is_nan())
        };
        if good { Ok(()) } else { Err(format!("{got}, not {want} within {bound:.1e}")) }
    }

    #[inline(always)]
    fn factors(&self, positions: &[isize]) -> impl Iterator<Item = Value> {
        (0..positions.len()).map(move |operand| self.buffers[operand].1[positions[operand] as usize])
    }

    /// Calls `visit` with the positions of the factors of each term of the element at row-major `index`.
    fn for_each_term(&self, mut index: usize, mut visit: impl FnMut(&[isize])) {
        let mut positions: Vec<isize> = self.buffers.iter().map(|buffer| buffer.0).collect();
        let advance = |positions: &mut [isize], axis: &Axis, steps: isize| {
            positions.iter_mut().zip(&axis.strides).for_each(|(position, stride)| *position += steps * stride);
        };
        for axis in self.kept.iter().rev() {
            advance(&mut positions, axis, (index % axis.extent) as isize);
            index /= axis.extent;
        }
        let mut counters = vec![0; self.summed.len()];
        for _ in 0..self.summed.iter().map(|axis| axis.extent).product() {
            visit(&positions);
            for (counter, axis) in counters.iter_mut().zip(&self.summed) {
                *counter += 1;
                if *counter < axis.extent {
                    advance(&mut positions, axis, 1);
                    break;
                }
                *counter = 0;
                advance(&mut positions, axis, 1 - axis.extent as isize);
            }
        }
    }
}

/// The labels of each operand and of the result: code points and, below zero, the axes under an ellipsis.
fn read(expression: &str, operands: &[Array]) -> (Vec<Vec<i64>>, Vec<i64>) {
    let text = expression.replace(|c: char| c.is_whitespace() || c == '(' || c == ')', "").replace("...", ".");
    let expand = |term: &str, hidden: usize| -> Vec<i64> {
        term.chars().flat_map(|c| if c == '.' { -(hidden as i64)..0 } else { c as i64..c as i64 + 1 }).collect()
    };
    let (left, right) = text.split_once("->").map_or((text.as_str(), None), |(left, right)| (left, Some(right)));
    let hidden = |(term, operand): (&str, &Array)| operand.shape.len() - term.chars().filter(|&c| c != '.').count();
    let terms = left.split(',').zip(operands).map(|pair| expand(pair.0, hidden(pair))).collect();
    let mut once: Vec<char> = left.chars().filter(|&c| c != '.' && c != ',' && left.matches(c).count() == 1).collect();
    once.sort_unstable();
    let implicit = format!(".{}", String::from_iter(once));
    (terms, expand(right.unwrap_or(&implicit), left.split(',').zip(operands).map(hidden).max().unwrap()))
}

/// NumPy's rule: the first dtype to which every operand casts safely.
fn result_type(operands: &[Array]) -> DType {
    use DType::*;
    let casts_to = |dtype: DType| match dtype {
        Bool => &[Bool][..],
        I8 => &[Bool, I8],
        U8 => &[Bool, U8],
        I16 => &[Bool, I8, U8, I16],
        U16 => &[Bool, U8, U16],
        I32 => &[Bool, I8, U8, I16, U16, I32],
        U32 => &[Bool, U8, U16, U32],
        I64 => &[Bool, I8, U8, I16, U16, I32, U32, I64],
        U64 => &[Bool, U8, U16, U32, U64],
        F16 => &[Bool, I8, U8, F16],
        BF16 => &[Bool, I8, U8, BF16],
        F32 => &[Bool, I8, U8, I16, U16, F16, BF16, F32],
        C64 => &[Bool, I8, U8, I16, U16, F16, BF16, F32, C64],
        F64 => &[Bool, I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64],
        _ => DType::ALL,
    };
    // An 8-bit float counts as f16 beside f16, and otherwise as bf16.
    let half = if operands.iter().any(|x| x.dtype == F16) { F16 } else { BF16 };
    let own = |x: &Array| if matches!(x.dtype, F8E4M3 | F8E5M2) { half } else { x.dtype };
    let candidates = [Bool, I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64, C64, C128];
    candidates.into_iter().find(|&wide| operands.iter().all(|x| casts_to(wide).contains(&own(x)))).unwrap()
}
