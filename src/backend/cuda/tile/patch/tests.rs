//! Tests of the patch kernel. Those on routes need a card.

use fastrand::Rng;
use rustc_hash::FxHashSet;

use super::patching::{Knobs, Patching, Split};
use super::problem::{MOST_AXES, Problem};
use super::search::FORMS;
use super::{ENTRY, banks, launch, schedule};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::pack;
use crate::backend::cuda::quote::{Engine, PATCH_FAMILY, Quote};
use crate::backend::cuda::route::{Allowance, Model, Part, Route};
use crate::backend::cuda::tests::oracle::check_routes;
use crate::backend::cuda::tests::{PLENTY, assert_compiles, best, codes, compiler, random_product, step};
use crate::backend::cuda::tile::Math;
use crate::backend::gpu::Schedule;
use crate::program::{Epilogue, Estimate, Group, Input, Role, Step};
use crate::types::DType::{BF16, C64, F8E4M3, F8E5M2, F64, I8, U8};
use crate::types::Precision;

/// A copy between the layouts of two tensors of a random product. Its result is argument 2, as a product's is.
fn random_copy(rng: &mut Rng, most: usize) -> Step {
    let product = random_step(rng, most);
    let (input, mut output) = (&product.inputs[0].access, product.output.clone());
    let extents: Vec<usize> =
        product.extents.iter().zip(&input.strides).map(|(&n, &stride)| if stride == 0 { 1 } else { n }).collect();
    let mut order: Vec<usize> = (0..extents.len()).collect();
    rng.shuffle(&mut order);
    let (padding, mut next) = (rng.choice([1, 1, 8]).unwrap(), 1);
    for axis in order {
        (output.strides[axis], next) = (next as isize, (next * extents[axis]).next_multiple_of(padding));
    }
    output.dtype = if input.dtype.is_byte() { rng.choice([input.dtype, BF16]).unwrap() } else { input.dtype };
    let mut input = input.clone();
    if output.dtype.is_byte() {
        (input.dtype, output.dtype) = (U8, U8);
    }
    Step::new(extents[..].into(), extents.len(), [Input::plain(input)], output).canonical(0)
}

/// A product that the kernel takes. One in five has no columns.
pub(crate) fn random_step(rng: &mut Rng, most: usize) -> Step {
    let mut step = Step { epilogue: Epilogue::default(), precision: Precision::Full, ..random_product(rng, most) };
    step.accesses_mut().flat_map(|access| &mut access.strides).for_each(|stride| *stride = stride.abs());
    for input in step.inputs.iter_mut().filter(|input| input.access.dtype.size() == 2) {
        if rng.u8(..3) == 0 {
            input.access.dtype = rng.choice([I8, U8, F8E4M3, F8E5M2]).unwrap();
        }
    }
    if rng.u8(..5) == 0 {
        step.axes(Role::Right).collect::<Vec<_>>().into_iter().for_each(|axis| step.extents[axis] = 1);
    }
    step.canonical(0)
}

/// A route with random choices, whatever its price, and how it sums. `None` if the card has no tensor cores for the
/// dtype.
pub(crate) fn random_route(model: &Model, step: &Step, rng: &mut Rng) -> Option<(Route, Math, Schedule)> {
    let hardware = &model.hardware;
    let problem = Problem::new(step, hardware)?;
    let mut draw = || {
        let mut tile = [1; MOST_AXES];
        for (cut, &extent) in tile.iter_mut().zip(&problem.extents) {
            let cuts = [extent, extent, 1 << rng.u32(..6), rng.usize(1..=extent)];
            *cut = rng.choice(cuts)?.min(extent);
        }
        let split = Split::Steps(rng.choice([1, 3, 1 << 20, 1 << 20])?);
        let (form, swapped, direct) = (rng.choice(FORMS)?, rng.bool(), rng.u8(..3) == 0);
        let knobs = Knobs { tile, form, swapped, direct, split, halvings: rng.usize(..2) };
        // A few multiprocessors give each block many items.
        let few = Hardware { multiprocessors: rng.choice([1, 3, hardware.multiprocessors])?, ..*hardware };
        Patching::new(&problem, &knobs, &few).filter(|patching| patching.parts < 100)
    };
    let mut patching = std::iter::repeat_with(&mut draw).flatten().next()?;
    if rng.bool() {
        banks::arrange(&problem, &mut patching, hardware);
    }
    let (stored, total, workspace) = pack::split(step, patching.parts, 0)?;
    let kernel = Part::Kernels(vec![launch::launch(&stored, &problem, &patching, hardware)?]);
    let estimate = Estimate { family: PATCH_FAMILY, seconds: 0.0, workspace };
    let route = model.around(&pack::pack(step, [false; 3])?, estimate, [kernel], total)?;
    Some((route, problem.math, schedule(&problem, &patching)))
}

#[test]
fn every_route_of_patches_gives_the_exact_result_and_writes_nothing_else() {
    check_routes(|model, seed, rng| {
        let step = if seed % 4 == 0 { random_copy(rng, 1 << 23) } else { random_step(rng, 1 << 21) };
        let routes = (0..3).filter_map(|_| Some(random_route(model, &step, rng)?.0)).collect();
        (step, routes)
    });
}

/// A card with so little bandwidth that small products deserve a review.
pub(crate) fn slow(hardware: Hardware) -> Model {
    Model::new(Hardware {
        bandwidth: hardware.bandwidth / 2000.0,
        clock: hardware.clock / 100.0,
        multiprocessors: 6,
        ..hardware
    })
}

#[test]
fn every_route_of_a_review_gives_the_exact_result_too() {
    check_routes(|model, _, rng| {
        let model = slow(model.hardware);
        let mut groups = std::iter::repeat_with(|| Group::single(random_step(rng, 1 << 21))).take(1000);
        let Some((quotes, group)) = groups.find_map(|group| Some((model.reviewed(&group, false)?, group))) else {
            assert!(model.hardware.arch < 80, "only an old card has no patch kernel");
            return (random_step(rng, 1 << 10), Vec::new());
        };
        (
            group.steps[0].clone(),
            rng.choose_multiple(quotes.iter(), 3)
                .into_iter()
                .map(|quote| model.route(&group, quote).unwrap())
                .collect(),
        )
    });
}

#[test]
fn a_review_gives_awkward_products_to_patches_and_spares_the_others() {
    let model = Model::new(Hardware::example(90));
    let batched = |batch| step("abg,bcg->acg", &[('a', 700), ('b', 3000), ('c', 6), ('g', batch)], BF16);
    let route = best(&model, batched(37));
    assert!(codes(&model, &route).any(|code| code.name() == ENTRY), "{route:?}");
    let group = Group::single(batched(37));
    let planned = model.quote(&group, PLENTY).unwrap();
    let (estimate, rough) = (model.estimate(&group, PLENTY).unwrap(), model.rough_quote(&group, PLENTY).unwrap());
    assert_eq!((estimate.workspace, estimate.seconds), (planned.estimate.workspace, rough.estimate.seconds));
    for fresh in [&model, &Model::new(model.hardware)] {
        let found = fresh.quote(&group, Allowance { workspace: planned.estimate.workspace, ..PLENTY });
        assert_eq!(format!("{:?}", found.unwrap()), format!("{planned:?}"));
    }
    assert_eq!(model.quote(&group, Allowance { workspace: 0, ..PLENTY }).unwrap().estimate.workspace, 0);

    let square = step("ij,jk->ik", &[('i', 4096), ('j', 4096), ('k', 4096)], BF16);
    let gate = step("ij,ajb->aib", &[('i', 2), ('j', 2), ('a', 1 << 22), ('b', 2)], C64);
    assert!([square, gate, batched(3)].map(Group::single).iter().all(|group| model.doubtful(group).is_none()));
}

#[test]
fn a_review_copies_a_scattered_result_and_splits_a_sum_to_fill_the_card() {
    let model = Model::new(Hardware::example(90));
    // Tiles that follow the input would store each element of this result into a sector of its own.
    let scattered = Group::single(step("dba,dc->cab", &[('a', 700), ('b', 34), ('c', 410), ('d', 600)], F64));
    let quote = model.quote(&scattered, Allowance { library: false, ..PLENTY }).unwrap();
    assert!(matches!(quote.engine, Engine::Tensor { copies: [_, _, true], .. }), "{quote:?}");
    let deep = Group::single(step("ceda,dbe->cba", &[('a', 88), ('b', 80), ('c', 90), ('d', 96), ('e', 80)], BF16));
    let parts = |quote: &Quote| match &quote.engine {
        Engine::Tensor { copies, schedule, .. } => Some((*copies, schedule.parts())),
        _ => None,
    };
    let splits: FxHashSet<_> = model.reviewed(&deep, false).unwrap().iter().filter_map(parts).collect();
    let with = |copies| splits.iter().filter(|split| split.0 == copies).count();
    assert!(pack::all_copies().any(|copies| with(copies) > 1), "{splits:?}");
}

#[test]
fn no_address_changes_the_outcome_of_a_review() {
    let (model, rng, mut reviewed) = (slow(Hardware::example(90)), &mut Rng::with_seed(5), 0);
    while reviewed < 8 {
        let mut step = random_step(rng, 1 << 21);
        let [aligned, misaligned] = [true, false].map(|is_aligned| {
            step.accesses_mut().for_each(|access| access.aligned = is_aligned);
            let group = Group::single(step.clone());
            let quote = model.doubtful(&group).and_then(|_| model.quote(&group, PLENTY));
            assert!(quote.iter().all(|quote| model.route(&group, quote).is_some()), "{step:?}");
            quote.map(|quote| format!("{:?}", quote.engine))
        });
        assert_eq!(aligned, misaligned, "{step:?}");
        reviewed += usize::from(aligned.is_some());
    }
}

#[test]
fn odd_transpositions_are_patched_and_plain_copies_are_not() {
    let model = Model::new(Hardware::example(90));
    let family =
        |expression| best(&model, step(expression, &[('a', 331), ('b', 777), ('c', 259)], BF16)).estimate.family;
    assert_eq!(["abc->cba", "abc->abc"].map(family), [PATCH_FAMILY, "map"]);
}

#[test]
fn patch_kernels_compile_for_every_architecture() {
    let Some(compiler) = compiler() else { return };
    let rng = &mut Rng::with_seed(1);
    for (arch, count) in [(80, 2), (90, 4), (120, 1)] {
        let (model, mut sample) = (Model::new(Hardware::example(arch)), FxHashSet::default());
        while sample.len() < count {
            let step = if sample.len() == 1 { random_copy(rng, 1 << 20) } else { random_step(rng, 1 << 20) };
            sample.extend(random_route(&model, &step, rng).and_then(|(route, ..)| codes(&model, &route).next()));
        }
        for code in sample {
            assert_compiles(&compiler, &code, arch);
        }
    }
}
