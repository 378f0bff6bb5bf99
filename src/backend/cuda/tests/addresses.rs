//! No address changes a sum. The last three tests need a card.

use std::sync::Arc;

use fastrand::Rng;

use super::bytes::{self, Form, typed};
use super::oracle::{Data, check_routes, run};
use super::{PLENTY, card, device, lookups, step};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::queue::Queue;
use crate::backend::cuda::quote::{Engine, Quote, quotes};
use crate::backend::cuda::realign;
use crate::backend::cuda::route::{Allowance, Model};
use crate::backend::cuda::tile::Math;
use crate::program::{Epilogue, Group, Input, Place, Step};
use crate::types::DType::*;
use crate::{Einsum, Tensor};

/// `step` with these arguments off the alignment, as bits.
fn shifted(step: &Step, arguments: usize) -> Group {
    let mut step = step.clone();
    for access in step.accesses_mut() {
        access.aligned = !matches!(access.place, Place::Argument(number) if arguments >> number & 1 == 1);
    }
    Group::single(step)
}

/// Products for the fp8 instructions and for the library, of which one is added to its result and one has windows.
fn large_products() -> [Step; 4] {
    let product = |side, dtype| step("ik,jk->ij", &[('i', side), ('j', side), ('k', side)], dtype);
    let (mut added, mut windows) = (product(2048, F64), typed(product(2048, F32), [F8E4M3, F8E4M3, BF16]));
    added.epilogue = Epilogue::linear(Some(0), Some(Input::plain(added.output.clone())));
    windows.inputs[0].access.strides[0] = 64;
    [typed(product(2048, F32), [F8E4M3, F8E5M2, F32]), windows, added, product(4096, BF16)]
}

/// A small step with some tensors misaligned, and a quote of it that needs stand-ins.
fn random_quote(model: &Model, seed: u64, rng: &mut Rng) -> (Group, Quote) {
    loop {
        let step = match seed % 3 {
            0 => lookups::random_step(rng),
            1 => bytes::random_step(Form::Scaled, rng),
            _ => bytes::random_step(Form::Integers, rng),
        };
        let group = shifted(&step, rng.usize(1..16));
        let mut all = quotes(&group, false, &model.hardware, &model.limits).into_iter();
        if let Some(quote) = all.find(|quote| realign::stand_ins(&group.steps[0], quote, &model.hardware).is_some()) {
            return (group, quote);
        }
    }
}

#[test]
fn misaligned_tensors_get_the_quotes_of_aligned_ones() {
    let (model, rng) = (Model::new(Hardware::example(90)), &mut Rng::with_seed(1));
    let sum = |quote: Quote| format!("{:?} in {} s", quote.engine, quote.estimate.seconds);
    let all = |group: &Group| Vec::from_iter(quotes(group, true, &model.hardware, &model.limits).into_iter().map(sum));
    let mut cases: Vec<_> = (0..18).map(|seed| random_quote(&model, seed, rng)).collect();
    for (step, arguments) in large_products().iter().flat_map(|step| [(step, 1), (step, 7)]) {
        let group = shifted(step, arguments);
        let quote = model.quote(&group, PLENTY).unwrap();
        assert!(matches!(quote.engine, Engine::Library { .. } | Engine::Tensor { math: Math::Bytes, .. }), "{quote:?}");
        assert!(model.generic(&group, &quote).is_none_or(|generic| generic.workspace == quote.estimate.workspace));
        assert_eq!(model.quote(&group, Allowance { workspace: 0, ..PLENTY }).unwrap().estimate.workspace, 0);
        cases.push((group, quote));
    }
    for (group, quote) in cases {
        assert_eq!(all(&group), all(&shifted(&group.steps[0], 0)), "{group:?}");
        let route = model.route(&group, &quote).unwrap_or_else(|| panic!("{group:?} has no route for {quote:?}"));
        assert!(model.operations(&route).is_some() && route.estimate.workspace == quote.estimate.workspace);
    }
}

#[test]
fn every_route_with_stand_ins_gives_the_exact_result() {
    check_routes(|model, seed, rng| {
        let (group, quote) = random_quote(model, seed, rng);
        (group.steps[0].clone(), vec![model.route(&group, &quote).unwrap()])
    });
}

#[test]
fn a_large_product_gives_the_same_bits_at_any_address() {
    let Some(card) = card() else { return };
    let (queue, model) = (Arc::new(Queue::new(card).unwrap()), &card.model);
    // The data of the last would take long to make.
    for step in large_products().into_iter().take(3) {
        let (rng, places) = (&mut Rng::with_seed(1), [&step.inputs[0].access, &step.inputs[1].access, &step.output]);
        let aligned = places.map(|access| Data::new(&step, access, rng).with_fractions(rng));
        let result = |arguments: usize, is_generic: bool| {
            let group = shifted(&step, arguments);
            let quote = card.quote(&group, PLENTY.workspace).unwrap();
            let data = [0, 1, 2].map(|at| aligned[at].clone().shifted(arguments >> at & 1));
            let operations = match model.generic(&group, &quote).filter(|_| is_generic) {
                Some(generic) => generic.operations,
                None => model.operations(&model.route(&group, &quote).unwrap()).unwrap(),
            };
            let bytes = run(&queue, operations, quote.estimate.workspace, &data).unwrap();
            bytes[(arguments >> 2) * step.output.dtype.size()..].to_vec()
        };
        let expected = result(0, false);
        assert!(result(1, false) == expected && result(7, true) == expected, "{step:?}");
    }
}

#[test]
fn a_limit_with_no_room_for_stand_ins_is_still_met() {
    let Some(device) = device() else { return };
    let side = 2048;
    let ones = Tensor::ones(&[side * side + 1], F64, &device).unwrap();
    let shifted = ones.slice(0, 1..).unwrap().reshape(&[side, side]).unwrap();
    let plan =
        Einsum::parse("ik,jk->ij").unwrap().memory_limit(0).plan(&[shifted.desc(), shifted.desc()], &device).unwrap();
    assert!(plan.run(&[&shifted, &shifted]).unwrap().to_vec::<f64>().unwrap().iter().all(|&sum| sum == side as f64));
}
