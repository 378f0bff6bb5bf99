//! One random call of the engine, and its verdict.

use einfold::{DType, Device, Einsum, Error, Operand, Plan, ResultLayout, Scalar, Tensor, TensorDesc};
use num_complex::Complex64;

use super::network::Network;
use super::{Array, Dice, Fill, Oracle, Value};

/// Where the result goes.
#[derive(Debug)]
enum Target {
    /// A new tensor.
    Fresh(ResultLayout),
    /// `alpha · result + beta · old`, in a block of a larger buffer.
    Block { old: Array, alpha: Value, beta: Value },
}

/// An expression, operands with any layouts, and a place for the result.
#[derive(Debug)]
pub struct Case {
    pub expression: String,
    pub operands: Vec<Array>,
    target: Target,
}

impl Case {
    /// A case of about `work` terms at most.
    pub fn draw(dice: &mut Dice, work: usize) -> Case {
        let (expression, shapes) = Network::draw(dice, work).spell(dice);
        let operands = operands(dice, &shapes, None);
        Case::with_target(dice, expression, operands)
    }

    /// A product of two matrices with a few billion terms.
    pub fn large_product(dice: &mut Dice) -> Case {
        use DType::*;
        let (expression, shapes) = Network::matrices(dice).spell(dice);
        let dtype = dice.pick(&[F32, F32, F32, F16, BF16, BF16, F64, C64, I32, F8E4M3, I8]);
        let operands = operands(dice, &shapes, Some(dtype));
        Case::with_target(dice, expression, operands)
    }

    fn with_target(dice: &mut Dice, expression: String, operands: Vec<Array>) -> Case {
        let target = match dice.between(0, 7) {
            0..=2 => Target::Fresh(ResultLayout::RowMajor),
            3 => Target::Fresh(ResultLayout::ColumnMajor),
            4 => Target::Fresh(ResultLayout::Free),
            _ => {
                let (shape, dtype) = Oracle::result(&expression, &operands);
                let alpha = if dice.one_in(3) { Value::Integer(1) } else { scalar(dice, dtype) };
                let (beta, fill) = if dice.one_in(3) {
                    (Value::Integer(0), Fill::Poison)
                } else {
                    (scalar(dice, dtype), Fill::Random)
                };
                Target::Block { old: Array::scattered(&shape, dtype, fill, true, dice), alpha, beta }
            }
        };
        Case { expression, operands, target }
    }

    /// Runs the case with the options that `configure` sets, and compares it with the oracle. Gives the plan, or
    /// `None` if the device lacks a dtype or no plan fits a memory limit, and the engine said so.
    pub fn check(&self, device: &Device, configure: impl Fn(Einsum) -> Einsum) -> Result<Option<Plan>, String> {
        let oracle = Oracle::new(&self.expression, &self.operands);
        let supported = self.operands.iter().map(|x| x.dtype).chain([oracle.dtype]).all(|dtype| device.supports(dtype));
        let einsum = Einsum::parse(&self.expression).map(configure);
        match einsum.and_then(|einsum| self.run(einsum, device, &oracle)) {
            Ok((plan, Ok(()))) => Ok(Some(plan)),
            Ok((plan, Err(fault))) => Err(format!("{fault}\n{self:?}\n{plan}")),
            Err(Error::UnsupportedDType { .. }) if !supported => Ok(None),
            Err(Error::MemoryLimit { limit, needed, .. }) if needed > limit => Ok(None),
            Err(error) => Err(format!("{error}\n{self:?}")),
        }
    }

    fn run(&self, einsum: Einsum, device: &Device, oracle: &Oracle) -> einfold::Result<(Plan, Result<(), String>)> {
        let tensors: Vec<Tensor> = self.operands.iter().map(|operand| operand.to(device)).collect::<Result<_, _>>()?;
        let descs: Vec<TensorDesc> = tensors.iter().map(Tensor::desc).collect();
        let inputs: Vec<&dyn Operand> = tensors.iter().map(|tensor| tensor as &dyn Operand).collect();
        match &self.target {
            Target::Fresh(layout) => {
                let plan = einsum.result_layout(layout.clone()).plan(&descs, device)?;
                let (result, again) = (plan.run(&inputs)?, plan.run(&inputs)?);
                let desc = result.desc();
                let laid_out = match layout {
                    ResultLayout::RowMajor => desc.is_row_major(),
                    ResultLayout::ColumnMajor => desc.is_column_major(),
                    _ => true,
                };
                let verdict = oracle
                    .check(&result)
                    .and(ensure(laid_out && desc == plan.output_desc(), "the result has the wrong layout"))
                    .and(ensure(result.to_bytes()? == again.to_bytes()?, "a second run gave other bits"));
                Ok((plan, verdict))
            }
            Target::Block { old, alpha, beta } => {
                let mut block = old.to(device)?;
                let plan = einsum.result_layout(ResultLayout::Like(block.desc())).plan(&descs, device)?;
                let scalar = |value: &Value| match *value {
                    Value::Integer(value) => Scalar::from(value as i64),
                    Value::Complex(value) => Scalar::complex(value.re, value.im),
                };
                plan.run_scaled_into(&inputs, &[scalar(alpha), scalar(beta)], &mut block)?;
                let new = Array { bytes: block.as_strided(&[old.capacity()], &[1], 0)?.to_bytes()?, ..old.clone() };
                let around = |array: &Array| {
                    let mut array = array.clone();
                    old.positions().into_iter().for_each(|position| array.set(position, Value::Integer(0)));
                    array.bytes
                };
                let verdict = oracle
                    .check_scaled(&new, *alpha, (*beta != Value::Integer(0)).then_some((*beta, old)))
                    .and(ensure(around(old) == around(&new), "bytes outside the block changed"));
                Ok((plan, verdict))
            }
        }
    }
}

fn ensure(holds: bool, fault: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault.to_owned()) }
}

fn operands(dice: &mut Dice, shapes: &[Vec<usize>], dtype: Option<DType>) -> Vec<Array> {
    use DType::*;
    let common = [F32, F32, F64, F16, BF16, C64, C128, F8E4M3];
    let usual = if dice.one_in(4) { dice.pick(DType::ALL) } else { dice.pick(&common) };
    let (usual, mixed) = (dtype.unwrap_or(usual), dice.one_in(6));
    let dtypes: Vec<DType> = shapes.iter().map(|_| if mixed { dice.pick(DType::ALL) } else { usual }).collect();
    // Products of many full-range integers would overflow a float.
    let may_overflow = mixed && shapes.len() > 3;
    let fill = match dice.between(0, 7) {
        _ if may_overflow => Fill::Positive,
        _ if usual == Bool => dice.pick(&[Fill::Sparse, Fill::Random]),
        0 => Fill::Positive,
        _ => Fill::Random,
    };
    let scattered = dice.one_in(2);
    let mut draw = |(shape, &dtype): (&Vec<usize>, &DType)| {
        let array = if scattered && !dice.one_in(3) {
            Array::scattered(shape, dtype, fill, false, dice)
        } else {
            Array::dense(shape, dtype, fill, &mut dice.rng)
        };
        Array { conjugated: dtype.is_complex() && dice.one_in(3), ..array }
    };
    let mut operands: Vec<Array> = shapes.iter().zip(&dtypes).map(&mut draw).collect();
    // Among positive reals an infinity stays one in any order, and never turns into NaN.
    let victim = &mut operands[dice.between(0, shapes.len() - 1)];
    if fill == Fill::Positive && (victim.dtype.is_float() || victim.dtype.is_complex()) && dice.one_in(2) {
        let real = dtypes.iter().all(|dtype| !dtype.is_complex());
        let special = if real && dice.one_in(2) { f64::INFINITY } else { f64::NAN };
        if let Some(position) = dice.rng.choice(victim.positions()) {
            victim.set(position, Value::Complex(special.into()));
        }
    }
    operands
}

/// A factor other than zero that `dtype` holds exactly.
fn scalar(dice: &mut Dice, dtype: DType) -> Value {
    let re = dice.pick(&[1.0, -1.0, 2.0, 0.5, -1.75]);
    match dtype {
        DType::Bool => Value::Integer(1),
        _ if dtype.is_complex() => Value::Complex(Complex64::new(re, dice.pick(&[0.0, 1.0, -0.25]))),
        _ if dtype.is_float() => Value::Complex(re.into()),
        _ => Value::Integer(dice.pick(&[1, -1, 3, 101])),
    }
}
