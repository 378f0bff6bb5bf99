//! Tests of products with 8-bit factors.

use std::sync::Arc;

use fastrand::Rng;
use rayon::prelude::*;

use super::oracle::{Data, check_routes, run};
use super::{assert_compiles, best, card, codes, compiler, random_product, step};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::operation::Code;
use crate::backend::cuda::pack;
use crate::backend::cuda::queue::Queue;
use crate::backend::cuda::quote::{Engine, quotes};
use crate::backend::cuda::route::{Model, Part, Route};
use crate::backend::cuda::tile::tests::random_choice;
use crate::backend::cuda::tile::{self, Math};
use crate::program::{Access, Epilogue, Group, Input, Place, Pointwise, Step};
use crate::types::DType::{self, *};
use crate::types::Strides;

const BYTES: [DType; 4] = [I8, U8, F8E4M3, F8E5M2];

#[derive(Clone, Copy)]
pub(super) enum Form {
    Widened,
    Scaled,
    Integers,
    Floats,
}

const FORMS: [Form; 4] = [Form::Widened, Form::Scaled, Form::Integers, Form::Floats];

pub(super) fn typed(mut step: Step, [a, b, result]: [DType; 3]) -> Step {
    step.accesses_mut().for_each(|access| access.dtype = result);
    (step.inputs[0].access.dtype, step.inputs[1].access.dtype, step.compute) = (a, b, result.accumulator());
    step.inputs.iter_mut().chain(&mut step.epilogue.inputs).for_each(|input| input.conjugate = false);
    step
}

/// `step` with a third input: dense scales over some of the axes of its input of bytes.
fn with_scales(mut step: Step, mut has: impl FnMut(usize) -> bool) -> Step {
    let weight = &step.inputs.iter().find(|input| input.access.dtype.is_byte()).unwrap().access;
    let mut axes: Vec<usize> = (0..step.extents.len()).filter(|&axis| weight.strides[axis] != 0 && has(axis)).collect();
    axes.sort_by_key(|&axis| weight.strides[axis].abs());
    let (mut strides, mut next) = (Strides::from_elem(0, step.extents.len()), 1);
    for axis in axes {
        strides[axis] = next;
        next *= step.extents[axis] as isize;
    }
    step.inputs.push(Input::plain(Access { place: Place::Argument(3), dtype: BF16, strides, aligned: true }));
    Step { term: Pointwise::product(3), epilogue: Epilogue::default(), ..step }
}

/// A random product of this form. Most are matrices with aligned rows, which few of any layout are.
pub(super) fn random_step(form: Form, rng: &mut Rng) -> Step {
    let mut extent = |label| (label, rng.choice([16, 48, 64, 80, 144, 272, 31, 70]).unwrap());
    let extents = [extent('i'), extent('j'), extent('k'), ('g', rng.usize(1..4))];
    let expression = rng.choice(["igk,jgk->ij", "igk,gkj->ij", "gki,gkj->ji", "gik,gjk->gij"]).unwrap();
    let shape = if rng.u8(..3) == 0 { random_product(rng, 1 << 21) } else { step(expression, &extents, F32) };
    let mut pick = |dtypes: &[DType]| *rng.choice(dtypes).unwrap();
    let mut dtypes = match form {
        Form::Widened => [pick(&BYTES), pick(&[BF16, BF16, F16, F8E4M3, I8]), pick(&[BF16, F32])],
        Form::Scaled => [pick(&BYTES), BF16, BF16],
        Form::Integers => [pick(&BYTES[..2]), pick(&BYTES[..2]), pick(&[I32, I32, I8, U16, I64])],
        Form::Floats => [pick(&BYTES[2..]), pick(&BYTES[2..]), pick(&[BF16, F32, F8E4M3])],
    };
    rng.shuffle(&mut dtypes[..2]);
    let step = typed(shape, dtypes);
    if matches!(form, Form::Scaled) { with_scales(step, |_| rng.bool()) } else { step }
}

/// A random product of this form, and routes for it with random choices.
fn random_routes(form: Form, model: &Model, rng: &mut Rng) -> (Step, Vec<Route>) {
    let math = if matches!(form, Form::Widened | Form::Scaled) { Math::Half } else { Math::Bytes };
    loop {
        let step = random_step(form, rng);
        let route = |_| {
            let copies = [(); 3].map(|()| !matches!(form, Form::Scaled) && rng.u8(..3) == 0);
            let packed = pack::pack_for(&step, copies, math)?;
            let suits = match math {
                Math::Bytes => tile::takes_pairs(&packed.product, &model.hardware),
                _ => tile::math(&packed.product, &model.hardware) == Some(math),
            };
            model.tiled(&packed, suits.then(|| random_choice(&packed.product, math, &model.hardware, rng))?)
        };
        let routes: Vec<Route> = (0..12).filter_map(route).take(3).collect();
        if !routes.is_empty() {
            return (step, routes);
        }
    }
}

/// The forms that cards of this compute capability have.
fn forms(arch: u32) -> impl Iterator<Item = Form> + Clone {
    FORMS.into_iter().filter(move |form| match form {
        Form::Scaled => arch >= 80,
        Form::Floats => arch == 90,
        _ => true,
    })
}

#[test]
fn every_form_compiles_for_every_architecture() {
    let Some(compiler) = compiler() else { return };
    let rng = &mut Rng::with_seed(1);
    for (arch, count) in [(75, 2), (80, 3), (90, 12), (120, 3)] {
        let model = Model::new(Hardware::example(arch));
        for form in forms(arch).cycle().take(count) {
            for code in codes(&model, &random_routes(form, &model, rng).1[0]) {
                assert_compiles(&compiler, &code, arch);
            }
        }
    }
}

#[test]
fn every_quote_on_tensor_cores_has_a_route_within_its_workspace() {
    let (model, rng, mut count) = (Model::new(Hardware::example(90)), &mut Rng::with_seed(2), 0);
    for form in FORMS.into_iter().cycle().take(40) {
        let group = Group::single(random_step(form, rng));
        let all = quotes(&group, false, &model.hardware, &model.limits);
        for quote in all.iter().filter(|quote| matches!(quote.engine, Engine::Tensor { .. })) {
            let route = model.route(&group, quote).unwrap_or_else(|| panic!("{group:?} has no route for {quote:?}"));
            assert!(model.operations(&route).is_some(), "{route:?}");
            count += 1;
        }
    }
    assert!(count > 40, "{count}");
}

#[test]
fn the_model_picks_the_form_that_suits() {
    let model = Model::new(Hardware::example(90));
    let product = |expression, rows, dtypes| {
        typed(step(expression, &[('i', rows), ('j', 8192), ('g', 64), ('k', 128)], F32), dtypes)
    };
    let calls = |step: Step, text: &str| {
        let route = best(&model, step);
        codes(&model, &route).any(|code| matches!(code, Code::Tile(_)) && code.source().contains(text))
    };
    for expression in ["igk,jgk->ij", "igk,gkj->ij"] {
        assert!(calls(product(expression, 8192, [I8, I8, I32]), "k32.s32.s8.s8"));
        assert!(calls(product(expression, 8192, [F8E4M3, F8E4M3, BF16]), "k32.f32.e4m3.e4m3"));
        let skinny = best(&model, product(expression, 32, [BF16, F8E4M3, BF16]));
        assert!(codes(&model, &skinny).any(|code| code.source().contains("mma")), "{skinny:?}");
        assert!(skinny.estimate.workspace < 8192 * 8192 / 2, "{skinny:?}");
    }
    let mut shifted = product("igk,gkj->ij", 32, [F8E4M3, F8E4M3, BF16]);
    shifted.inputs.iter_mut().for_each(|input| input.access.aligned = false);
    assert!(model.operations(&best(&model, shifted)).is_some());
    let mut quantised = product("igk,jgk->ij", 32, [BF16, I8, BF16]);
    quantised.extents = [32, 8192, 64, 128].into_iter().collect();
    for (access, strides) in quantised.accesses_mut().zip([[8192, 0, 128, 1], [0, 8192, 128, 1], [8192, 1, 0, 0]]) {
        access.strides = strides.into_iter().collect();
    }
    let route = best(&model, with_scales(quantised, |axis| axis != 3));
    assert!(matches!(route.parts[0], Part::Tile(..)) && route.estimate.workspace < 8192 * 8192 / 4, "{route:?}");
}

#[test]
fn every_route_gives_the_exact_result_and_writes_nothing_else() {
    check_routes(|model, seed, rng| {
        random_routes(forms(model.hardware.arch).cycle().nth(seed as usize).unwrap(), model, rng)
    });
}

#[test]
fn generic_kernels_give_the_bits_of_widening_loaders() {
    let Some(card) = card() else { return };
    let compare = |seed: u64| {
        let (queue, rng, model) = (Arc::new(Queue::new(card).unwrap()), &mut Rng::with_seed(seed), &card.model);
        let group = Group::single(random_step(Form::Widened, rng));
        let all = quotes(&group, false, &model.hardware, &model.limits);
        let quote = all.iter().find(|quote| matches!(quote.engine, Engine::Tensor { math: Math::Half, .. }))?;
        let step = &group.steps[0];
        let accesses = (0..).map_while(|index| step.accesses().find(|access| access.place == Place::Argument(index)));
        let data: Vec<Data> = accesses.map(|access| Data::new(step, access, rng).with_fractions(rng)).collect();
        let generic = model.generic(&group, quote).unwrap();
        let expected = run(&queue, generic.operations, generic.workspace, &data);
        let mut routes = model.routes(&group, quote, 100);
        rng.shuffle(&mut routes[1..]);
        for route in routes.iter().take(2) {
            let got = run(&queue, model.operations(route).unwrap(), route.estimate.workspace, &data);
            assert!(got == expected, "seed {seed}: {step:?} by {route:?}");
        }
        Some(())
    };
    assert!((0..30).into_par_iter().filter_map(compare).count() > 15);
}
