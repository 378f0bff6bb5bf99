//! Tests of prologues and epilogues. Those that run kernels need a card.

use fastrand::Rng;
use rustc_hash::FxHashSet;

use super::specs_of;
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::operation::Code;
use crate::backend::cuda::route::{Model, Part, Route};
use crate::backend::cuda::tests::oracle::check_routes;
use crate::backend::cuda::tests::{
    assert_compiles, best, compiler, device, library_route, random_product, random_tile_route, step,
};
use crate::program::{Access, Arg, Epilogue, Input, Op, Place, Pointwise, Step};
use crate::types::DType::{self, *};
use crate::types::{Binary, Strides, Unary};
use crate::{Device, OperandDesc, Operation, Tensor};

/// With no more terms than this, the sums of the functions below stay whole numbers that f32 holds.
const MOST_TERMS: usize = 2048;

/// Appends an operation on the expression's value, and perhaps on `other`, that adds little to its magnitude.
fn extend(expression: &mut Pointwise, other: Arg, is_complex: bool, may_skip_other: bool, rng: &mut Rng) {
    let (value, real) = (expression.result(), usize::from(!is_complex));
    let unaries = &[Unary::Negate, Unary::Abs, Unary::Relu][..1 + 2 * real];
    let binaries = &[Binary::Add, Binary::Subtract, Binary::Min, Binary::Max][..2 + 2 * real];
    expression.push(match rng.u8(..if may_skip_other { 4 } else { 2 }) {
        0 => Op::Binary(*rng.choice(binaries).unwrap(), value, other),
        1 => Op::Binary(*rng.choice(binaries).unwrap(), other, value),
        _ => Op::Unary(*rng.choice(unaries).unwrap(), value),
    });
}

/// Many of these do not map zero to zero, which the padding of a tile must survive.
fn random_prologue(is_complex: bool, rng: &mut Rng) -> Pointwise {
    let mut prologue = Pointwise::default().scaled((rng.u8(..6) == 0).then_some(0));
    for _ in 0..rng.usize(..3) {
        extend(
            &mut prologue,
            rng.choice([Arg::Operand(0), Arg::Scalar(0), Arg::Scalar(1)]).unwrap(),
            is_complex,
            true,
            rng,
        );
    }
    prologue
}

/// An input of an epilogue, in any dtype, that is broadcast along some axes.
fn random_input(step: &Step, argument: usize, rng: &mut Rng) -> Input {
    let dtype = rng.choice([step.output.dtype, step.output.dtype, step.compute, F16, I8, I64, Bool]).unwrap();
    let mut order: Vec<usize> = (0..step.kept).rev().filter(|_| rng.u8(..3) > 0).collect();
    if rng.u8(..4) == 0 {
        rng.shuffle(&mut order);
    }
    let (mut strides, mut next) = (Strides::from_elem(0, step.extents.len()), 1);
    for axis in order {
        strides[axis] = next as isize * if rng.u8(..16) == 0 { -1 } else { 1 };
        next *= step.extents[axis];
    }
    let access = Access { place: Place::Argument(argument), dtype, strides, aligned: rng.u8(..8) > 0 };
    Input { access, conjugate: dtype.is_complex() && rng.bool(), prologue: Pointwise::default() }
}

/// `step` with an epilogue of up to four inputs, one of which may be the output.
fn with_random_epilogue(mut step: Step, rng: &mut Rng) -> Step {
    let is_complex = step.compute.is_complex();
    let mut inputs: Vec<Input> = (0..rng.usize(..4)).map(|number| random_input(&step, 3 + number, rng)).collect();
    inputs.extend((rng.u8(..4) == 0).then(|| Input::plain(step.output.clone())));
    let mut expression = Pointwise::default();
    for (number, input) in inputs.iter_mut().enumerate() {
        input.prologue = random_prologue(is_complex, rng);
        if number == 0 && rng.bool() {
            expression = expression.binary(Binary::Multiply, Arg::Operand(1));
        } else {
            extend(&mut expression, Arg::operand(1 + number), is_complex, false, rng);
        }
    }
    extend(&mut expression, rng.choice([Arg::Operand(0), Arg::Scalar(1)]).unwrap(), is_complex, true, rng);
    step.epilogue = Epilogue { inputs, expression };
    step
}

pub(crate) fn random_fused_product(rng: &mut Rng) -> Step {
    let mut step = std::iter::repeat_with(|| random_product(rng, 1 << 21)).find(|x| x.terms() <= MOST_TERMS).unwrap();
    for input in &mut step.inputs {
        input.prologue = random_prologue(step.compute.is_complex(), rng);
    }
    with_random_epilogue(step, rng)
}

fn fused_routes(model: &Model, rng: &mut Rng) -> (Step, Vec<Route>) {
    loop {
        let step = random_fused_product(rng);
        let routes: Vec<Route> = (0..12).filter_map(|_| random_tile_route(model, &step, rng)).take(3).collect();
        if !routes.is_empty() {
            return (step, routes);
        }
    }
}

#[test]
fn random_prologues_and_epilogues_give_the_exact_result() {
    check_routes(|model, _, rng| {
        let (step, mut routes) = fused_routes(model, rng);
        routes.extend(library_route(model, &step));
        (step, routes)
    });
}

#[test]
fn each_way_to_load_compiles_with_a_prologue_and_an_epilogue() {
    let Some(compiler) = compiler() else { return };
    let (model, mut rng, mut ways) = (Model::new(Hardware::example(90)), Rng::with_seed(7), FxHashSet::default());
    for _ in 0..400 {
        for spec in fused_routes(&model, &mut rng).1.iter().flat_map(|route| specs_of(&model, route)) {
            let (operand, inputs) = (spec.tiling.operands[0], &spec.epilogue.paired_inputs);
            let is_fused = spec.loaders[0].prologue.is_some() && inputs.contains(&false);
            if is_fused && ways.insert((operand.via_registers, operand.realigned, spec.is_specific())) {
                assert_compiles(&compiler, &Code::Tile(Box::new(spec)), 90);
            }
        }
    }
    assert!(ways.len() >= 5, "{ways:?}");
}

/// `last(first(A)·B + bias)` on square matrices.
fn layer(side: usize, dtype: DType, first: Pointwise, last: Pointwise) -> Step {
    let mut step = step("ij,jk->ik", &[('i', side), ('j', side), ('k', side)], dtype);
    let bias = Access { place: Place::Argument(3), strides: [0, 1, 0][..].into(), ..step.output.clone() };
    step.inputs[0].prologue = first;
    step.epilogue = Epilogue::linear(None, Some(Input::plain(bias))).then(last.into());
    step
}

#[test]
fn a_function_around_a_product_keeps_the_tensor_cores() {
    let (model, none) = (Model::new(Hardware::example(90)), Pointwise::default);
    let relu = || none().unary(Unary::Relu);
    let fused = best(&model, layer(4096, BF16, none(), relu()));
    assert!(matches!(fused.parts[..], [Part::Tile(..)]), "{fused:?}");
    assert!(specs_of(&model, &fused).all(|spec| spec.tiling.uses_tma() && spec.tiling.staged), "{fused:?}");
    // This function is too long for an epilogue, and bf16 does not hold its values for a prologue.
    let long = || (0..4).fold(none(), |function, _| function.unary(Unary::Sin));
    for dtype in [BF16, F32, F64, C64] {
        for (first, last) in [(relu(), none()), (long(), none()), (none(), relu()), (none(), long())] {
            let route = best(&model, layer(2048, dtype, first, last));
            assert!(route.parts.iter().any(|part| matches!(part, Part::Tile(..) | Part::Library(_))), "{route:?}");
        }
    }
}

#[test]
fn every_operator_around_a_product_agrees_with_the_cpu() {
    let Some(device) = device() else { return };
    use Unary::*;
    let (mut rng, [rows, terms, columns]) = (Rng::with_seed(8), [300, 200, 322]);
    let mut random = |shape: &[usize], scale: f32| {
        // Positive numbers suit every operator. The first makes a row or a column of the result NaN.
        let number = |at: usize| if at == 0 { f32::NAN } else { scale * (0.5 + rng.f32()) };
        Tensor::from_vec((0..shape.iter().product()).map(number).collect(), shape).unwrap()
    };
    let tensors = [random(&[rows, terms], 1.0), random(&[terms, columns], 1.0 / terms as f32), random(&[columns], 1.0)];
    let operators = [Relu, Sqrt, Exp, Log, Sin, Cos, Tanh, Sigmoid, Reciprocal, Abs, Negate];
    for (dtype, tolerance) in [(BF16, 1e-2), (F32, 1e-4), (F64, 1e-11)] {
        for (first, last) in operators.into_iter().flat_map(|unary| [(unary, Identity), (Identity, unary)]) {
            let run = |device: &Device| {
                let [a, b, bias] = tensors.each_ref().map(|x| x.cast(dtype).unwrap().to(device).unwrap());
                let factors = [
                    OperandDesc::new(a.desc(), &[0, 2]).unwrap().unary(first),
                    OperandDesc::new(b.desc(), &[2, 1]).unwrap(),
                ];
                let output =
                    OperandDesc::new(crate::TensorDesc::new(&[rows, columns], dtype).unwrap(), &[0, 1]).unwrap();
                let addend = OperandDesc::new(bias.desc(), &[1]).unwrap();
                let plan = Operation::contraction(&factors, Some(&addend), &output.unary(last)).plan(device).unwrap();
                let result = plan.run(&[&a, &b, &bias], &[0.5.into(), 2.into()]).unwrap();
                result.cast(F64).unwrap().to_vec::<f64>().unwrap()
            };
            for (got, wanted) in run(&device).into_iter().zip(run(&Device::cpu())) {
                let agrees =
                    (got - wanted).abs() <= tolerance * wanted.abs().max(1.0) || (got.is_nan() && wanted.is_nan());
                assert!(agrees, "{last:?}({first:?}(A)·B + bias) in {dtype}: {got} for {wanted}");
            }
        }
    }
}
