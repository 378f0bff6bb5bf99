//! Tests of tile layouts, on the host.

mod functions;

use fastrand::Rng;
pub(crate) use functions::random_fused_product;
use rustc_hash::FxHashSet;

use super::kernel::staging;
use super::problem::{C, Problem};
use super::tiling::{K, Knobs, M, N};
use super::*;
use crate::backend::cuda::operation::Operation;
use crate::backend::cuda::route::{Allowance, Model, Route};
use crate::backend::cuda::tests::{assert_compiles, best_within, codes, compiler, random_product, step};
use crate::types::DType;

/// Any choice that fits the card, perhaps with a split sum.
pub(crate) fn random_choice(step: &Step, math: Math, hardware: &Hardware, rng: &mut Rng) -> Choice {
    // The last axis of a product of planes is no part of its sum.
    let mut sum = problem::product(step, math).unwrap().into_owned();
    if math == Math::Bf16x3 {
        sum.extents.pop();
        sum.accesses_mut().for_each(|access| _ = access.strides.pop());
    }
    let schedule = crate::backend::cuda::quote::tensor_schedule(&sum, math).split(rng.choice([1, 1, 1, 3]).unwrap(), 1);
    loop {
        let limits = [&[1, 1, 4][..], &[16, 64, 96, 256], &[8, 24, 64, 128], &[16, 32, 48, 64, 128]];
        let knobs = Knobs {
            swapped: rng.bool(),
            warpgroup: matches!(math, Math::Half | Math::Bytes) && hardware.arch == 90 && rng.bool(),
            limits: limits.map(|limits| *rng.choice(limits).unwrap()),
            leads: [(); 4].map(|()| 1 << rng.u8(..7)),
            warps: 4 * rng.u8(1..=4),
            stages: rng.u8(2..6),
            staged: rng.bool(),
            resident_steps: rng.bool(),
            defers: rng.bool(),
            tma: rng.u8(..4) > 0,
            realigns: rng.bool(),
            even: rng.bool(),
        };
        let (schedule, features) = (schedule.clone(), Default::default());
        let choice = Choice { knobs, math, schedule, raster_width: None, features, seconds: 0.0 };
        if Tiling::new(&choice.problem(step), &knobs, hardware).is_some() {
            return Choice { raster_width: rng.bool().then(|| rng.usize(1..4)), ..choice };
        }
    }
}

fn specs_of(model: &Model, route: &Route) -> impl Iterator<Item = Spec> + use<> {
    codes(model, route).filter_map(|code| if let Code::Tile(spec) = code { Some(*spec) } else { None })
}

fn specs(count: usize) -> impl Iterator<Item = (Problem, Spec)> {
    let (hardware, mut rng) = (Hardware::example(90), Rng::with_seed(5));
    (0..count).map(move |_| {
        let step = random_product(&mut rng, 1 << 30);
        let choice = random_choice(&step, math(&step, &hardware).unwrap(), &hardware, &mut rng);
        let problem = choice.problem(&step);
        let Code::Tile(spec) = launch(&step, &choice, None, &hardware).unwrap().code else { unreachable!() };
        assert!(spec.shared_bytes() <= hardware.shared_bytes);
        (problem, *spec)
    })
}

/// The sums of coordinate times stride for the first element of each vector of a tensor's box.
fn offsets(spec: &Spec, tensor: usize, stride: impl Fn(usize) -> isize) -> Vec<isize> {
    spec.thread_map(tensor).legs.iter().fold(vec![0], |inner, leg| {
        let along = (0..leg.length).step_by(leg.width).map(|x| x as isize * stride(leg.axis));
        along.flat_map(|offset| inner.iter().map(move |inner| inner + offset)).collect()
    })
}

#[test]
fn vectors_are_contiguous_and_aligned_in_device_memory() {
    for (problem, spec) in specs(500) {
        for tensor in [A, B, C].into_iter().filter(|&tensor| !spec.tiling.is_realigned(tensor)) {
            let Some(&first) = spec.thread_map(tensor).legs.first().filter(|leg| leg.width > 1) else { continue };
            assert_eq!(problem.axes[first.axis].strides[tensor], 1);
            let offsets = offsets(&spec, tensor, |axis| problem.axes[axis].strides[tensor]);
            assert!(offsets.iter().all(|offset| offset % first.width as isize == 0));
            let may_be_short = tensor != C && spec.loaders[tensor].short && !spec.tiling.operands[tensor].via_registers;
            assert!(may_be_short || problem.axes[first.axis].extent % first.width == 0);
        }
    }
}

#[test]
fn each_element_has_its_own_aligned_place_in_shared_memory() {
    for (_, spec) in specs(500) {
        for tensor in
            [A, B, C].into_iter().filter(|&tensor| if tensor == C { spec.tiling.staged } else { !spec.is_specific() })
        {
            let (strides, bytes, scattered) = match spec.tiling.operands.get(tensor) {
                Some(operand) => (
                    (0..spec.axes.len()).map(|a| spec.axis_stride(tensor, a)).collect(),
                    operand.bytes,
                    operand.via_registers,
                ),
                None => (staging::strides(&spec), spec.epilogue.staging_bytes, false),
            };
            let (size, first) = (spec.tensors[tensor].dtype.size(), spec.thread_map(tensor).legs[0]);
            let starts = offsets(&spec, tensor, |axis| strides[axis] as isize);
            if !scattered && first.width > 1 {
                assert_eq!(strides[first.axis], size);
                assert!(starts.iter().all(|&start| (start as usize).is_multiple_of(first.width * size)));
            }
            let apart = strides[first.axis];
            let places =
                starts.iter().flat_map(|&start| (0..first.width).map(move |lane| start as usize + lane * apart));
            let places: FxHashSet<usize> =
                places.inspect(|&at| assert!(at % size == 0 && at + size <= bytes)).collect();
            let run = if tensor == C { spec.tiling.realigned_length() } else { 1 };
            let padded = if run > 1 { first.length } else { 1 };
            assert_eq!(places.len(), spec.tiling.elements(tensor) / run * padded);
        }
    }
}

#[test]
fn boxes_put_each_element_where_the_threads_would() {
    let mut checked = 0;
    for (problem, spec) in specs(6000) {
        let (tile, operands) = (&spec.tiling.tile, spec.tiling.operands);
        for (tensor, boxes) in [A, B].into_iter().filter_map(|t| Some((t, spec.tiling.boxes[t].as_ref()?))) {
            // Before the swizzle: panel, row, and byte within the panel's row.
            let (rows, width) = (operands[tensor].rows, operands[tensor].swizzle);
            let flat = |at: usize| ((at & 0xffff) / width * rows + (at >> 16)) * width + at % width;
            let mut inside = 0;
            for number in 0..boxes.count(tile) {
                let start =
                    flat(boxes.corner(tile, number).map(|(axis, at)| at * spec.axis_stride(tensor, axis)).sum());
                assert_eq!(start % (8 * width), 0);
                for element in 0..boxes.bytes(tile) / 2 / boxes.count(tile) {
                    let (mut rest, mut place, mut in_tile) = (element, 0, true);
                    for ((axis, length), (_, first)) in boxes.lengths().zip(boxes.corner(tile, number)) {
                        let at = first + rest % length;
                        assert!(at < tile[axis] || at >= problem.axes[axis].extent, "{spec:?}");
                        (place, in_tile) = (place + at * spec.axis_stride(tensor, axis), in_tile && at < tile[axis]);
                        rest /= length;
                    }
                    assert!(flat(place) == start + 2 * element && flat(place) < operands[tensor].bytes, "{spec:?}");
                    inside += usize::from(in_tile);
                }
            }
            assert_eq!(inside, spec.tiling.elements(tensor));
            checked += 1;
        }
    }
    assert!(checked > 30, "{checked}");
}

#[test]
fn factors_load_without_bank_conflicts() {
    for (_, spec) in specs(500).filter(|(_, spec)| !spec.is_specific()) {
        for (tensor, outer) in [(A, M), (B, N)] {
            let (across, down) = (spec.role_stride(tensor, outer), spec.role_stride(tensor, K));
            let (offsets, width): (Vec<usize>, _) = match spec.tiling.math {
                Math::Half => ((0..8).map(|row| row * across.max(down)).collect(), 16),
                _ => (
                    (0..32).map(|lane| lane / 4 * across + lane % 4 * down).collect(),
                    spec.tensors[tensor].dtype.size(),
                ),
            };
            assert_eq!(staging::cycles(&offsets, width), (offsets.len() * width).div_ceil(128), "{spec:?}");
        }
    }
}

#[test]
fn the_widest_tiles_compile_with_a_producer_or_get_none() {
    let Some(compiler) = compiler() else { return };
    let (hardware, mut found) = (Hardware::example(90), Vec::new());
    for (warps, columns) in [(8, 256), (12, 192), (12, 240)] {
        let step = step("ik,jk->ij", &[('i', 1024), ('j', 2 * columns), ('k', 512)], DType::BF16);
        let (limits, any) = (
            [1, 16 * warps, columns, 64].map(|limit| limit as u16),
            random_choice(&step, Math::Half, &hardware, &mut Rng::with_seed(1)),
        );
        let shape =
            Knobs { swapped: false, limits, warps: warps as u8, even: true, stages: 3, staged: false, ..any.knobs };
        let choice = Choice {
            knobs: Knobs { warpgroup: true, tma: true, ..shape },
            schedule: any.schedule.clone().split(1, 1),
            ..any
        };
        let code = launch(&step, &choice, None, &hardware).unwrap().code;
        assert_compiles(&compiler, &code, 90);
        found.push(code.threads() - 32 * warps);
    }
    assert_eq!(found, [128, 128, 0]);
}

#[test]
fn a_long_product_cuts_its_axes_evenly_and_gives_long_sums_a_block_each() {
    let model = Model::new(Hardware::example(90));
    let launch = |terms| {
        let route = best_within(
            &model,
            step("ki,kj->ij", &[('i', 100_001), ('j', 153), ('k', terms)], DType::F64),
            Allowance { workspace: 0, library: false },
        );
        let Some(Operation::Kernel(launch)) = model.operations(&route).unwrap().pop() else { panic!("{route:?}") };
        launch
    };
    let (long, short) = (launch(2000), launch(40));
    let Code::Tile(spec) = &long.code else { panic!("{long:?}") };
    assert!(153usize.next_multiple_of(spec.tiling.tile[1]) <= 168, "{spec:?}");
    assert_eq!([long.persistence, short.persistence], [Persistence::IfAlone, Persistence::Always]);

    let square = step("ik,jk->ij", &[('i', 4096), ('j', 4096), ('k', 4096)], DType::F32);
    let route = best_within(&model, square, Allowance { workspace: 1 << 30, library: false });
    let Some(Operation::Kernel(fallback)) = model.operations(&route).unwrap().pop() else { panic!("{route:?}") };
    assert_eq!((route.estimate.family, fallback.persistence), ("bf16x3", Persistence::Always));
}

#[test]
fn an_operand_that_threads_share_unevenly_leaves_room_for_the_sums() {
    // Short odd axes leave most threads without an element, and the others hold the more.
    let extents = [('a', 5), ('b', 58), ('c', 5), ('d', 13), ('e', 11), ('f', 29), ('g', 1024), ('h', 5)];
    let (model, product) = (Model::new(Hardware::example(90)), step("agbfhc,dgfeh->badce", &extents, DType::BF16));
    let schedule = crate::backend::cuda::quote::tensor_schedule(&product, Math::Half).split(22, 1);
    let mut checked = 0;
    for choice in search(&product, (Math::Half, &schedule), &model.hardware, 40) {
        let (problem, mut held) = (choice.problem(&product), 0);
        let tiling = Tiling::new(&problem, &choice.knobs, &model.hardware).unwrap();
        for tensor in [A, B].into_iter().filter(|&tensor| tiling.operands[tensor].via_registers) {
            held += tiling.thread_map(tensor, &problem.tensors[tensor].order).passes();
        }
        assert!(held + 4 * tiling.each.iter().product::<usize>() < 224, "{tiling:?}");
        checked += usize::from(held > 0);
    }
    assert!(checked > 10, "{checked}");
}
