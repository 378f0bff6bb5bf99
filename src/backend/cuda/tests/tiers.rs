//! The generic kernels of a quote give the bits of its specialised ones.

use std::sync::Arc;

use fastrand::Rng;
use rayon::prelude::*;

use super::oracle::{Data, run};
use super::{assert_compiles, card, compiler, random_product};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::nvrtc::Compiler;
use crate::backend::cuda::operation::Operation;
use crate::backend::cuda::queue::Queue;
use crate::backend::cuda::quote::{BF16X3_FAMILY, Engine, Quote, quotes, tensor_schedule};
use crate::backend::cuda::route::Model;
use crate::backend::cuda::tile::bf16x3::Bf16x3;
use crate::backend::cuda::tile::tests::random_fused_product;
use crate::backend::cuda::tile::{self, Math, patch};
use crate::backend::gpu::background::{self, Compilation};
use crate::program::{Estimate, Group, Place, Step};

/// A random product, and a quote for it on tensor cores, with or without parts.
fn random_quote(model: &Model, rng: &mut Rng) -> (Group, Quote) {
    if rng.u8(..4) == 0 {
        let group = Group::single(patch::tests::random_step(rng, 1 << 22));
        let mut reviewed = patch::tests::slow(model.hardware).reviewed(&group, false).unwrap_or_default();
        reviewed.retain(|quote| matches!(quote.engine, Engine::Tensor { math: Math::Half | Math::Double, .. }));
        return rng.choice(reviewed.into_vec()).map_or_else(|| random_quote(model, rng), |quote| (group, quote));
    }
    if rng.u8(..3) == 0 {
        let step = patch::tests::random_step(rng, 1 << 23);
        let Some((route, math, schedule)) = patch::tests::random_route(model, &step, rng) else {
            return random_quote(model, rng);
        };
        let engine = Engine::Patch { copies: [false; 3], math, schedule };
        return (Group::single(step), Quote { estimate: route.estimate, engine });
    }
    let step = match rng.u8(..4) {
        0 => random_fused_product(rng),
        1 => patch::tests::random_step(rng, 1 << 23),
        _ => random_product(rng, 1 << 23),
    };
    let (group, copies) = (Group::single(step.clone()), [false; 3]);
    let Some(math) = tile::math(&step, &model.hardware).filter(|_| rng.u8(..3) > 0) else {
        let all = quotes(&group, false, &model.hardware, &model.limits);
        let quote = rng
            .choice(all.iter().filter(|quote| matches!(quote.engine, Engine::Tensor { .. })).collect::<Vec<_>>())
            .cloned();
        return quote.map_or_else(|| random_quote(model, rng), |quote| (group, quote));
    };
    let math = if Bf16x3::new(&step, 0, &model.hardware).is_some() { Math::Bf16x3 } else { math };
    let schedule = tensor_schedule(&step, math);
    let granule = schedule.block_length() * rng.choice([1, 2, 6]).unwrap();
    let optional = [step.extents.len() == step.kept + 1; 3];
    let engine = Engine::Tensor {
        copies,
        optional,
        math,
        schedule: schedule.split(rng.choice([1, 1, 3, 40]).unwrap(), granule),
    };
    let quote = Quote { estimate: Estimate { family: BF16X3_FAMILY, seconds: 0.0, workspace: usize::MAX }, engine };
    // No tile fits some products in bf16x3, which the model would never quote so.
    if math == Math::Bf16x3 && model.route(&group, &quote).is_none() {
        random_quote(model, rng)
    } else {
        (group, quote)
    }
}

#[test]
fn every_tier_on_tensor_cores_gives_the_same_bits() {
    let Some(card) = card() else { return };
    let setting = |name: &str, default: u64| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    let first = setting("EINFOLD_TEST_SEED", 0);
    let case = |seed: u64| {
        let (queue, rng, model) = (Arc::new(Queue::new(card).unwrap()), &mut Rng::with_seed(seed), &card.model);
        let (group, quote) = random_quote(model, rng);
        let step: &Step = &group.steps[0];
        let accesses = (0..).map_while(|index| step.accesses().find(|access| access.place == Place::Argument(index)));
        let mut data: Vec<Data> = accesses.map(|access| Data::new(step, access, rng).with_fractions(rng)).collect();
        if rng.u8(..8) == 0 {
            // Three bf16 cannot stand for this number, so their fallback runs.
            data[0].set_first(1e-35);
        }
        let generic = model.generic(&group, &quote).unwrap();
        let expected = run(&queue, generic.operations, generic.workspace, &data);
        let mut routes = model.routes(&group, &quote, 400);
        rng.shuffle(&mut routes[1..]);
        // The patch kernel can follow most schedules of the tile kernel.
        if let Engine::Tensor { copies, math: Math::Half | Math::Double, schedule, .. } = &quote.engine {
            routes.splice(..0, model.patches(step, *copies, schedule, 1).into_iter().flatten());
        }
        let differs = routes
            .iter()
            .take(3)
            .find(|route| run(&queue, model.operations(route).unwrap(), route.estimate.workspace, &data) != expected);
        differs.map(|route| format!("seed {seed}: {step:?} by {route:?}"))
    };
    let faults: Vec<String> =
        (first..first + setting("EINFOLD_TEST_CASES", 60)).into_par_iter().filter_map(case).collect();
    assert!(faults.is_empty(), "{} cases differ:\n\n{}", faults.len(), faults.join("\n\n"));
}

#[test]
fn generic_kernels_compile_for_every_architecture() {
    let Some(compiler) = compiler() else { return };
    let (rng, mut seen) = (&mut Rng::with_seed(1), rustc_hash::FxHashSet::default());
    for (arch, cases) in [(75, 1), (80, 3), (90, 12), (120, 2)] {
        let model = Model::new(Hardware::example(arch));
        for (group, quote) in std::iter::repeat_with(|| random_quote(&model, rng)).take(cases) {
            for operation in model.generic(&group, &quote).unwrap().operations {
                let Operation::Kernel(launch) = operation else { unreachable!() };
                if seen.insert((arch, launch.code.clone())) {
                    assert_compiles(&compiler, &launch.code, arch);
                }
            }
        }
    }
    assert!(
        seen.iter().any(|(_, code)| code.name() == tile::generic::ENTRY) && seen.iter().any(|(_, code)| code.is_tree())
    );
}

/// Compiles for ever, as far as the process goes.
struct Endless(Compiler, String);

impl Compilation for Endless {
    fn urgency(&self) -> u64 {
        0
    }

    fn run(&self) {
        while !background::is_exiting() {
            self.0.compile("endless", &self.1, "sm_90").ok();
        }
    }
}

#[test]
fn a_process_exits_cleanly_in_the_middle_of_a_compilation() {
    const DELAY: &str = "EINFOLD_TEST_EXIT_AFTER_MILLISECONDS";
    let Some(compiler) = compiler() else { return };
    if let Ok(delay) = std::env::var(DELAY) {
        let job: Arc<dyn Compilation> = Arc::new(Endless(compiler, tile::bf16x3::source()));
        background::submit(Arc::downgrade(&job));
        std::thread::sleep(std::time::Duration::from_millis(delay.parse().unwrap()));
        std::process::exit(7);
    }
    for delay in [0, 3, 10, 20, 35, 60, 100, 250] {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child
            .args(["--exact", std::thread::current().name().unwrap()])
            .env(DELAY, delay.to_string())
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(7), "after {delay} ms: {output:?}");
    }
}
