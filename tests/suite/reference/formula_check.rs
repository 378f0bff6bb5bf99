//! Holds the engine against the oracle on one random formula.

use einfold::{DType, Device, Error, Formula, FormulaPlan, Operand, Tensor};

use super::evaluator::{Doubt, Evaluator};
use super::formula::{INDICES, RandomFormula};
use super::{Array, Dice, Fill};

/// What was compared.
#[derive(Default)]
pub struct Coverage {
    pub values: bool,
    pub gradients: bool,
    pub slices: bool,
    /// Whether those values were gathered or scattered, and whether a position out of range was reported.
    pub positions: bool,
    pub strays: bool,
}

fn elements(array: &Array) -> Vec<f64> {
    array.positions().into_iter().map(|at| array.get(at).complex().re).collect()
}

/// The results of a plan, within a tight memory limit if `is_tight` and one can be kept.
fn run(
    formula: &Formula,
    arrays: &[(String, Array)],
    numbers: &[(&str, einfold::Scalar)],
    is_tight: bool,
    device: &Device,
) -> einfold::Result<(Vec<Array>, FormulaPlan)> {
    let tensors = arrays.iter().map(|array| array.1.to(device)).collect::<einfold::Result<Vec<Tensor>>>()?;
    let descs: Vec<_> = arrays.iter().zip(&tensors).map(|(array, tensor)| (array.0.as_str(), tensor.desc())).collect();
    let mut plan = formula.plan(&descs, device)?;
    let limit = plan.peak_memory() * 2 / 3;
    match is_tight.then(|| formula.clone().memory_limit(limit).plan(&descs, device)) {
        None | Some(Err(Error::MemoryLimit { .. })) => {}
        Some(tight) => {
            plan = tight?;
            assert!(plan.peak_memory() <= limit, "{plan}");
        }
    }
    let results = plan.run(&tensors.iter().map(|tensor| tensor as &dyn Operand).collect::<Vec<_>>(), numbers)?;
    Ok((results.iter().map(Array::of).collect::<einfold::Result<_>>()?, plan))
}

/// Compares an array with values that each have a tolerance.
fn compare(name: &str, got: &Array, want: Vec<(f64, f64)>, plan: &FormulaPlan) -> Result<(), String> {
    let got = elements(got);
    let is_right = |at: usize| got[at] == want[at].0 || (got[at] - want[at].0).abs() <= want[at].1;
    if got.len() != want.len() {
        return Err(format!("{name} has {} elements, not {}", got.len(), want.len()));
    }
    let fault = |at: usize| Err(format!("{name} has {} at {at}, not {} ± {}\n{plan}", got[at], want[at].0, want[at].1));
    (0..got.len()).find(|&at| !is_right(at)).map_or(Ok(()), fault)
}

impl RandomFormula {
    /// Checks the values, and then the gradients of some operands.
    pub fn check(&self, device: &Device, dice: &mut Dice) -> Result<Coverage, String> {
        let text = self.text();
        let RandomFormula { extents, results, operands, positions, .. } = self;
        let describe = |fault: String| format!("{fault}\n{text}\n{extents:?} {results:?} {operands:?} {positions:?}");
        self.check_text(&text, device, dice).map_err(describe)
    }

    fn check_text(&self, text: &str, device: &Device, dice: &mut Dice) -> Result<Coverage, String> {
        let occurs = |word: &str| text.split(|c: char| !c.is_alphanumeric()).any(|own| own == word);
        let names: Vec<String> = self.results.iter().map(|result| format!("T{result}")).collect();
        let mut formula = Formula::parse(text).map_err(|error| error.to_string())?.outputs(&names);
        for (index, &extent) in INDICES.iter().zip(&self.extents).filter(|(index, _)| occurs(index)) {
            formula = formula.extent(index, extent);
        }
        let numbers = &[("gain", self.given.into())][..usize::from(occurs("gain"))];
        let mut arrays: Vec<_> = (0..).map(|at| format!("X{at}")).zip(self.operands.iter().cloned()).collect();
        arrays.extend((0..).map(|at| format!("P{at}")).zip(self.positions.iter().cloned()));
        let roundoff = match self.dtype {
            DType::BF16 => 2f64.powi(-8),
            DType::F16 => 2f64.powi(-10),
            DType::F64 if !occurs("f32") => 8.0 * f64::EPSILON,
            _ => 8.0 * f64::from(f32::EPSILON),
        };
        let oracle = Evaluator::new(self, roundoff);
        if matches!(oracle, Err(Doubt::Unstable)) {
            return Ok(Coverage::default());
        }
        let is_tight = self.statements.len() < 4 && dice.one_in(4);
        let (oracle, (results, plan)) = match (oracle, run(&formula, &arrays, numbers, is_tight, device)) {
            (Ok(oracle), Ok(outcome)) if self.stray.is_none() => (oracle, outcome),
            (Ok(_), Err(Error::Position { position, .. })) if self.stray == Some(position) => {
                return Ok(Coverage { strays: true, ..Coverage::default() });
            }
            (Err(Doubt::Empty), Err(Error::EmptyReduction { .. })) => return Ok(Coverage::default()),
            (_, Err(Error::UnsupportedDType { dtype, .. })) if !device.supports(dtype) => {
                return Ok(Coverage::default());
            }
            (oracle, outcome) => {
                return Err(format!("the oracle has {:?}, and the engine {:?}", oracle.err(), outcome.err()));
            }
        };
        let mut coverage = Coverage { values: true, slices: plan.slices() > 1, ..Coverage::default() };
        coverage.positions = ["gather", "scatter"].iter().any(|family| plan.to_string().contains(family));
        let mut seeds = Vec::new();
        for ((name, result), &statement) in names.iter().zip(&results).zip(&self.results) {
            let scalars = oracle.statements[statement].iter().map(|&at| &oracle.scalars[at]);
            compare(name, result, scalars.map(|it| (it.value, it.error + roundoff * it.value.abs())).collect(), &plan)?;
            if result.dtype.is_float() {
                let cotangent = Array::scattered(&result.shape, result.dtype, Fill::Random, false, dice);
                seeds.extend(oracle.statements[statement].iter().copied().zip(elements(&cotangent)));
                arrays.push((format!("{name}'"), cotangent));
            }
        }

        let wanted: Vec<usize> = (0..self.operands.len()).filter(|_| !dice.one_in(3)).collect();
        // Derivatives are as uncertain as the values that they are made of.
        let uncertainty = oracle.scalars.iter().map(|it| it.error / (it.value.abs() + 1.0)).fold(roundoff, f64::max);
        if oracle.is_kinked || wanted.is_empty() || uncertainty > 0.03 {
            return Ok(coverage);
        }
        let names: Vec<&str> = wanted.iter().map(|&operand| arrays[operand].0.as_str()).collect();
        let outcome = formula.gradient(&names).and_then(|gradient| run(&gradient, &arrays, numbers, is_tight, device));
        let ((gradients, plan), adjoints) = (outcome.map_err(|error| error.to_string())?, oracle.gradients(&seeds));
        let scale = adjoints.iter().map(|adjoint| adjoint[1]).fold(1.0, f64::max);
        // A sum of terms with such magnitudes may overflow.
        if self.dtype == DType::F16 && scale > half::f16::MAX.to_f64() {
            return Ok(coverage);
        }
        for ((name, gradient), &operand) in names.iter().zip(&gradients).zip(&wanted) {
            let want = oracle.operands[operand].iter().map(|&at| (adjoints[at][0], 2.0 * uncertainty * scale));
            compare(&format!("the gradient of {name}"), gradient, want.collect(), &plan)?;
        }
        (coverage.gradients, coverage.slices) = (true, coverage.slices || plan.slices() > 1);
        Ok(coverage)
    }
}
