//! Tests of routes. Those from `every_route` on need a card.

mod addresses;
mod bytes;
mod dynamic_shapes;
mod lookups;
pub(super) mod oracle;
mod tiers;

use std::io::Write;

use fastrand::Rng;
use rustc_hash::FxHashSet;

use super::graph::Graphs;
use super::hardware::Hardware;
use super::kernels::Function;
use super::nvrtc::Compiler;
use super::operation::{Code, Operation};
use super::queue::Queue;
use super::route::{Allowance, Model, Part, Route};
use super::tile::Math;
use super::tile::bf16x3::Bf16x3;
use super::{Card, gemm, pack, tile};
use crate::program::{Access, Epilogue, Group, Input, Place, Pointwise, Step};
use crate::types::DType::{self, *};
use crate::types::{Precision, Strides};
use oracle::check_routes;

pub(super) const PLENTY: Allowance = Allowance { workspace: 1 << 33, library: true };

/// Says that a test skips `what`, or fails it if `EINFOLD_REQUIRE` demands that.
pub(super) fn skip(what: &str, reason: impl std::fmt::Display) {
    let required = std::env::var("EINFOLD_REQUIRE").unwrap_or_default();
    assert!(!required.split(',').any(|entry| entry.trim() == what), "EINFOLD_REQUIRE demands {what}, but {reason}");
    writeln!(std::io::stderr(), "skipped {what}: {reason}").unwrap();
}

/// The first card, unless there is none and the test skips.
pub(super) fn card() -> Option<&'static Card> {
    Card::get(0).map_err(|error| skip("cuda", error)).ok()
}

/// The same as a device.
pub(super) fn device() -> Option<crate::Device> {
    crate::Device::cuda(0).map_err(|error| skip("cuda", error)).ok()
}

/// NVRTC, unless it is missing and the test skips.
pub(super) fn compiler() -> Option<Compiler> {
    Compiler::load(13).map_err(|error| skip("nvrtc", error)).ok()
}

/// Fails with the compiler's log unless `code` compiles for cards of this compute capability.
pub(super) fn assert_compiles(compiler: &Compiler, code: &Code, arch: u32) {
    let target = compiler.target(arch).unwrap() + if code.is_specific() { "a" } else { "" };
    let image = compiler.compile(code.name(), &code.source(), &target).unwrap_or_else(|error| panic!("{error}"));
    assert!(!image.is_empty());
}

/// An expression over row-major tensors. Inputs are arguments 0 and 1, and the result is argument 2.
pub(super) fn step(expression: &str, extents: &[(char, usize)], dtype: DType) -> Step {
    let (inputs, output) = expression.split_once("->").unwrap();
    let mut axes = extents.to_vec();
    axes.sort_by_key(|&(label, _)| !output.contains(label));
    let access = |index: usize, term: &str| {
        let (mut strides, mut next) = (Strides::from_elem(0, axes.len()), 1);
        for axis in term.chars().rev().map(|label| axes.iter().position(|axis| axis.0 == label).unwrap()) {
            strides[axis] = next;
            next *= axes[axis].1 as isize;
        }
        Access { place: Place::Argument(index), dtype, strides, aligned: true }
    };
    let inputs = inputs.split(',').enumerate().map(|(index, term)| Input::plain(access(index, term)));
    Step::new(axes.iter().map(|axis| axis.1).collect(), output.len(), inputs, access(2, output)).canonical(0)
}

/// A product of at most `most` terms in all, with any axis order, gaps, reversals, conjugates and an epilogue.
pub(super) fn random_product(rng: &mut Rng, most: usize) -> Step {
    let dtype = rng.choice([F16, BF16, BF16, F32, F32, F64, C64, C128]).unwrap();
    // Each axis is named by the tensor that lacks it; 3 stands for none.
    let counts = [(3, rng.usize(0..2)), (1, rng.usize(1..4)), (0, rng.usize(1..3)), (2, rng.usize(1..3))];
    let axes: Vec<usize> = counts.iter().flat_map(|&(lacking, count)| std::iter::repeat_n(lacking, count)).collect();
    let sizes: &[usize] = if rng.bool() { &[4, 8, 16, 20, 24, 64, 136] } else { &[2, 3, 5, 6, 13, 31, 70, 131] };
    let extents: Vec<usize> = axes.iter().map(|_| *rng.choice(sizes).unwrap()).collect();
    if extents.iter().map(|&extent| extent as f64).product::<f64>() > most as f64 {
        return random_product(rng, most);
    }
    let mut input = |index: usize| {
        let mut order: Vec<usize> = (0..axes.len()).filter(|&axis| axes[axis] != index.min(2)).collect();
        rng.shuffle(&mut order);
        let (mut strides, mut next) = (Strides::from_elem(0, axes.len()), 1 + usize::from(rng.u8(..12) == 0));
        let padding = rng.choice([1, 1, 1, 8]).unwrap();
        for axis in order {
            strides[axis] = next as isize * if rng.u8(..16) == 0 { -1 } else { 1 };
            next = (next * extents[axis]).next_multiple_of(padding);
        }
        let access = Access { place: Place::Argument(index), dtype, strides, aligned: rng.u8(..8) > 0 };
        Input { conjugate: dtype.is_complex() && rng.bool(), ..Input::plain(access) }
    };
    let [a, b, output, addend] = [0, 1, 2, 3].map(&mut input);
    let addend = if rng.bool() { addend } else { Input::plain(output.access.clone()) };
    let addend = Input { prologue: Pointwise::default().scaled(Some(1)), ..addend };
    Step {
        precision: if rng.u8(..3) == 0 { Precision::Tf32 } else { Precision::Full },
        epilogue: Epilogue::linear(rng.bool().then_some(0), (rng.u8(..3) == 0).then_some(addend)),
        ..Step::new(extents.into(), axes.len() - counts[3].1, [a, b], output.access)
    }
    .canonical(0)
}

/// A tile route with random choices, whatever its price.
pub(super) fn random_tile_route(model: &Model, step: &Step, rng: &mut Rng) -> Option<Route> {
    let packed = pack::pack(step, [(); 3].map(|()| rng.u8(..5) == 0))?;
    let math = tile::math(&packed.product, &model.hardware)?;
    if let Some(planes) = Bf16x3::new(&packed.product, packed.bytes, &model.hardware).filter(|_| rng.u8(..3) > 0) {
        let product = planes.product(&packed.product);
        return model.planar(
            &packed,
            &planes,
            tile::tests::random_choice(&product, Math::Bf16x3, &model.hardware, rng),
        );
    }
    model.tiled(&packed, tile::tests::random_choice(&packed.product, math, &model.hardware, rng))
}

/// Calls that few random kernels have: for TMA and a producer on sm_90, for misaligned results and inputs, and for rasterisation.
const TMA: &str = "copy_box(stage";
const PRODUCER: &str = "HAS_PRODUCER = true";
const MISALIGNED_RESULT: &str = ") store_realigned(to";
const MISALIGNED_INPUT: &str = ") copy_around(";
const RASTERIZED: &str = "= rasterize(";

/// A random product, and some routes for it whose kernels call `function`.
fn routes_that_call(function: &str, model: &Model, rng: &mut Rng) -> (Step, Vec<Route>) {
    let calls = |route: &Route| {
        codes(model, route).any(|code| matches!(code, Code::Tile(_)) && code.source().contains(function))
    };
    loop {
        let step = random_product(rng, 1 << 22);
        let routes: Vec<Route> =
            (0..6).filter_map(|_| random_tile_route(model, &step, rng)).filter(calls).take(3).collect();
        if !routes.is_empty() {
            return (step, routes);
        }
    }
}

/// The library route with the fewest copies, whatever its price.
pub(super) fn library_route(model: &Model, step: &Step) -> Option<Route> {
    pack::all_copies().find_map(|copies| {
        pack::pack(step, copies).filter(|packed| gemm::suits(&packed.product, &model.hardware))?;
        model.library(step, copies, 0)
    })
}

pub(super) fn codes(model: &Model, route: &Route) -> impl Iterator<Item = Code> + use<> {
    model.operations(route).unwrap().into_iter().filter_map(|operation| match operation {
        Operation::Kernel(launch) => Some(launch.code),
        Operation::Library(_) => None,
    })
}

pub(super) fn best_within(model: &Model, step: Step, allowance: Allowance) -> Route {
    let group = Group::single(step);
    model.route(&group, &model.quote(&group, allowance).unwrap()).unwrap()
}

pub(super) fn best(model: &Model, step: Step) -> Route {
    best_within(model, step, PLENTY)
}

/// The routes of every quote for `step`, each with the workspace that its quote declares.
fn all_routes(model: &Model, step: Step, breadth: usize) -> Vec<(Route, usize)> {
    let group = Group::single(step);
    let routes = |quote: &super::quote::Quote| {
        let routes = model.routes(&group, quote, breadth);
        assert!(!routes.is_empty(), "{group:?} has no route for {quote:?}");
        routes.into_iter().map(|route| (route, quote.estimate.workspace)).collect::<Vec<_>>()
    };
    let rough = || super::quote::quotes(&group, true, &model.hardware, &model.limits);
    model.reviewed(&group, true).unwrap_or_else(rough).iter().flat_map(routes).collect()
}

#[test]
fn a_sample_of_every_family_compiles_for_every_architecture() {
    let Some(compiler) = compiler() else { return };
    let (mut rng, mut names) = (Rng::with_seed(1), FxHashSet::default());
    for (arch, products) in [(75, 4), (80, 6), (89, 3), (90, 14), (100, 3), (120, 3)] {
        let (model, mut sample) = (Model::new(Hardware::example(arch)), FxHashSet::default());
        while sample.iter().filter(|code| matches!(code, Code::Tile(_))).count() < products {
            let step = random_product(&mut rng, 1 << 22);
            sample.extend(random_tile_route(&model, &step, &mut rng).iter().flat_map(|route| codes(&model, route)));
        }
        for function in if arch == 90 {
            &[TMA, PRODUCER, MISALIGNED_RESULT, MISALIGNED_INPUT, RASTERIZED][..]
        } else {
            &[MISALIGNED_RESULT, MISALIGNED_INPUT]
        } {
            sample.extend(codes(&model, &routes_that_call(function, &model, &mut rng).1[0]));
        }
        for expression in ["ijk->kji", "ijk->j", "ijk,ik->ij", "ij,jk->ik", "ij,ji->"] {
            let extents = [('i', 1000), ('j', 300), ('k', 12)].into_iter().filter(|axis| expression.contains(axis.0));
            let step = step(expression, &extents.collect::<Vec<_>>(), *rng.choice(DType::ALL).unwrap());
            let route = best_within(&model, step, Allowance { library: false, ..PLENTY });
            sample.extend(codes(&model, &route));
        }
        for code in sample {
            assert_compiles(&compiler, &code, arch);
            names.insert((code.name(), code.is_specific()));
        }
    }
    assert!(names.len() >= 4 && names.contains(&(tile::ENTRY, true)), "{names:?}");
    let broken = compiler.compile("broken", "void f() { missing(); }", "sm_80").unwrap_err();
    assert!(compiler.compile("next", &Code::Bf16x3.source(), "sm_90").is_ok());
    assert!(matches!(&broken, crate::Error::Compilation { log, .. } if log.contains("missing")), "{broken}");
}

#[test]
fn a_quote_is_found_again_from_its_own_workspace() {
    let (model, mut rng) = (Model::new(Hardware::example(90)), Rng::with_seed(2));
    for _ in 0..400 {
        let extents = [('i', rng.usize(60..700)), ('j', rng.usize(1000..9000)), ('k', rng.usize(60..700))];
        let deep = step("ji,jk->ik", &extents, rng.choice([BF16, F32, F64, C64, C128]).unwrap());
        for step in [deep, random_product(&mut rng, 1 << 34)] {
            let group = Group::single(step);
            let planned = model.quote(&group, PLENTY).unwrap();
            let allowance = Allowance { workspace: planned.estimate.workspace, ..PLENTY };
            let found = model.quote(&group, allowance).unwrap();
            assert_eq!(format!("{found:?}"), format!("{planned:?}"));
        }
    }
}

#[test]
fn a_sum_of_more_terms_than_can_be_counted_is_priced() {
    let sum = step("ij,ik,il->i", &[('i', 4), ('j', (1 << 21) - 1), ('k', 4), ('l', (1 << 45) - 1)], DType::F32);
    let quote = Model::new(Hardware::example(90)).quote(&Group::single(sum), PLENTY).unwrap();
    assert!(quote.estimate.seconds > 1.0);
}

#[test]
fn the_parts_of_a_sum_are_merged_by_one_family() {
    let (model, mut rng, mut merges) = (Model::new(Hardware::example(90)), Rng::with_seed(4), 0);
    for _ in 0..200 {
        let [i, j, k] = [(); 3].map(|()| rng.usize(129..512));
        let deep = step("ji,jk->ik", &[('i', i), ('j', 4 * j), ('k', k)], C128);
        let route = best_within(&model, deep, Allowance { library: false, ..PLENTY });
        if let [Part::Tile(..), Part::Kernels(_)] = route.parts[..] {
            assert_eq!(codes(&model, &route).last().unwrap().name(), "reduce");
            merges += 1;
        }
    }
    assert!(merges >= 20, "{merges}");
}

#[test]
fn the_model_picks_the_family_that_suits() {
    let model = Model::new(Hardware::example(90));
    let square = step("ij,jk->ik", &[('i', 4096), ('j', 4096), ('k', 4096)], BF16);
    assert!(matches!(best(&model, square.clone()).parts[..], [Part::Library(_)]));
    let alone = best_within(&model, square, Allowance { library: false, ..PLENTY });
    assert_eq!(alone.estimate.family, "tensor");
    // The library would gain 2% on the first, after a copy. Tiles would sum the second in shallow blocks.
    let ladder = [('a', 113), ('b', 113), ('c', 113), ('d', 113), ('e', 441)];
    assert_eq!(best(&model, step("bdac,ecd->eab", &ladder, F64)).estimate.family, "tensor");
    let shallow = [('a', 96), ('b', 84), ('c', 84), ('d', 84), ('e', 84), ('f', 96)];
    assert_eq!(best(&model, step("fbea,cedf->dcba", &shallow, BF16)).estimate.family, "library");
    let skinny = step("adb,cd->cba", &[('a', 400), ('b', 400), ('c', 24), ('d', 400)], F16);
    // Only its small result may be copied.
    let parts = best(&model, skinny).parts;
    assert!(matches!(
        parts[..],
        [Part::Tile(..) | Part::Patch(_)] | [Part::Tile(..) | Part::Patch(_), Part::Kernels(_)]
    ));
    // The library would not split this sum, and take twenty times as long.
    let odd = best(&model, step("ij,jk->ik", &[('i', 232), ('j', 7586), ('k', 228)], BF16));
    assert!(odd.estimate.family == "tensor", "{odd:?}");
    let long = best(&model, step("ik,jk->ij", &[('i', 64), ('j', 64), ('k', 20_000_000)], BF16));
    assert!(matches!(&long.parts[..], [Part::Tile(_, choice, _), Part::Kernels(_)] if choice.schedule.parts() >= 300));
}

#[test]
fn tiles_are_rasterized_where_the_cache_cannot_keep_an_input() {
    let model = Model::new(Hardware::example(90));
    for (columns, rasterized) in [(50_001, true), (2001, false)] {
        let step = step("ij,kj->ik", &[('i', 3000), ('j', 1024), ('k', columns)], BF16);
        let route = best_within(&model, step, Allowance { library: false, ..PLENTY });
        assert_eq!(codes(&model, &route).any(|code| code.source().contains(RASTERIZED)), rasterized);
    }
}

#[test]
fn every_route_of_a_split_16_bit_sum_can_be_built() {
    let model = Model::new(Hardware::example(90));
    for (a, b, c) in [(384, 376, 376), (376, 384, 100), (130, 250, 640), (512, 512, 64)] {
        let step = step("dca,cbd->ba", &[('a', a), ('b', b), ('c', c), ('d', 384)], BF16);
        for (route, _) in all_routes(&model, step, 4) {
            assert!(model.operations(&route).is_some(), "{route:?}");
        }
    }
}

#[test]
fn routes_stay_inside_the_workspace_that_they_declare() {
    let (model, mut rng) = (Model::new(Hardware::example(90)), Rng::with_seed(3));
    for _ in 0..40 {
        let step = random_product(&mut rng, 1 << 34);
        for (route, declared) in all_routes(&model, step, 1) {
            assert!(model.operations(&route).is_some() && route.estimate.workspace <= declared, "{route:?}");
            for part in &route.parts {
                let step = match part {
                    Part::Tile(step, ..) => step,
                    Part::Kernels(_) | Part::Patch(_) => continue,
                    Part::Library(gemm) => {
                        assert!(gemm.workspace_offset + gemm.workspace <= declared);
                        continue;
                    }
                };
                for access in step.accesses() {
                    let bytes = (step.reach(access).1 + 1) * access.dtype.size();
                    assert!(!matches!(access.place, Place::Workspace(offset) if offset + bytes > declared));
                }
            }
        }
    }
}

#[test]
fn every_route_of_tiles_gives_the_exact_result_and_writes_nothing_else() {
    check_routes(|model, seed, rng| {
        let (step, mut routes) = match seed % 6 {
            5 => routes_that_call(RASTERIZED, model, rng),
            4 => routes_that_call(MISALIGNED_INPUT, model, rng),
            3 if model.hardware.arch == 90 => routes_that_call(TMA, model, rng),
            2 => routes_that_call(MISALIGNED_RESULT, model, rng),
            1 if model.hardware.arch == 90 => routes_that_call(PRODUCER, model, rng),
            _ => (random_product(rng, 1 << 21), Vec::new()),
        };
        routes.extend((routes.len()..4).filter_map(|_| random_tile_route(model, &step, rng)));
        (step, routes)
    });
}

#[test]
fn every_route_of_the_library_does_so_too() {
    check_routes(|model, _, rng| {
        let step = random_product(rng, 1 << 21);
        let routes = library_route(model, &step).into_iter().collect();
        (step, routes)
    });
}

#[test]
#[cfg(feature = "num-complex-0-4")]
fn a_zero_alpha_does_not_hide_a_nan() {
    let Some(device) = device() else { return };
    let mut families = FxHashSet::default();
    for (dtype, n) in [BF16, F32, F64, C64, C128].into_iter().flat_map(|dtype| [(dtype, 300), (dtype, 2048)]) {
        let ones = |first: f32| {
            let values = (0..n * n).map(|at| if at == 0 { first } else { 1.0 }).collect();
            crate::Tensor::from_vec(values, &[n, n]).unwrap().to(&device).unwrap().cast(dtype).unwrap()
        };
        let (a, b, mut out) = (ones(f32::NAN), ones(1.0), ones(1.0));
        let plan = crate::Einsum::parse("ij,jk->ik").unwrap().plan(&[a.desc(), b.desc()], &device).unwrap();
        plan.run_scaled_into(&[&a, &b], &[0.into(), 1.into()], &mut out).unwrap();
        families.extend(plan.families());
        let got = out.cast(C128).unwrap().to_vec::<oracle::Complex>().unwrap();
        assert!(got[..n].iter().all(|x| x.is_nan()) && got[n..].iter().all(|&x| x == 1.0.into()), "{dtype} {plan}");
    }
    assert!(families.contains("library") || Card::get(0).unwrap().library().is_none(), "{families:?}");
}

#[test]
fn a_thread_that_had_no_context_has_none_after_a_call() {
    let Some(card) = card() else { return };
    let call = move || {
        let queue = Queue::new(card).unwrap();
        queue.synchronize().unwrap();
        let mut current = std::ptr::null_mut();
        // SAFETY: the driver is loaded, and writes one handle.
        unsafe { cudarc::driver::sys::cuCtxGetCurrent(&mut current) }.result().unwrap();
        current.is_null()
    };
    assert!(std::thread::spawn(call).join().unwrap());
}

#[test]
fn a_graph_replays_once_the_same_addresses_come_again() {
    let Some(card) = card() else { return };
    let (queue, _entered) = (Queue::new(card).unwrap(), card.context.enter());
    let (graphs, word, calls) = (Graphs::new(100, 0.0), queue.lease(4).unwrap(), std::cell::Cell::new(0));
    for value in [1, 2, 1, 1, 2, 2, 1, 2] {
        let fill = |stream| {
            calls.set(calls.get() + 1);
            // SAFETY: the lease has one word.
            card.context
                .check("filling", unsafe { cudarc::driver::sys::cuMemsetD32Async(word.address, value, 1, stream) })
        };
        graphs.run(&queue, &[word.address], &[value.into()], fill).unwrap();
        let mut got = [0; 4];
        // SAFETY: as above.
        unsafe { queue.download(word.address, &mut got) }.unwrap();
        assert_eq!(u32::from_le_bytes(got), value);
    }
    // Each value is queued once and recorded once.
    assert_eq!(calls.get(), 4);
}

#[test]
fn graphs_are_recorded_while_another_thread_unloads_kernels() {
    let Some(card) = card() else { return };
    let (context, code) = (&card.context, Code::Bf16x3);
    let compiler = Compiler::load(context.version / 1000).unwrap();
    let image =
        compiler.compile(code.name(), &code.source(), &compiler.target(context.hardware.arch).unwrap()).unwrap();
    let (queue, _entered) = (Queue::new(card).unwrap(), context.enter());
    let word = queue.lease(4).unwrap();
    std::thread::scope(|scope| {
        let unloader = scope.spawn(|| {
            for _ in 0..200 {
                drop(Function::load(context, &code, &image).unwrap());
                context.unload_retired(1, || true);
            }
        });
        while !unloader.is_finished() {
            let (graphs, calls) = (Graphs::new(100, 0.0), std::cell::Cell::new(0));
            let fill = |stream| {
                calls.set(calls.get() + 1);
                // SAFETY: the lease has one word.
                let status = || unsafe { cudarc::driver::sys::cuMemsetD32Async(word.address, 1, 1, stream) };
                (0..20).try_for_each(|_| context.check("filling", status()))
            };
            (0..3).for_each(|_| graphs.run(&queue, &[word.address], &[], fill).unwrap());
            assert_eq!(calls.get(), 2, "the recording was lost");
        }
    });
}
