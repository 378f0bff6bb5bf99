//! The ways that only large steps take: shared blocks, and results that leave by streaming stores.

use super::*;

/// A product `out[b, i, j] = Σ a[b, i, k] · x[b, k, j]` with two axes in each of `i`, `j` and `k`, in random layouts.
fn large_product(rng: &mut Rng, dtype: DType) -> Step {
    let extents = [rng.usize(1..3), 7, rng.usize(19..40), 9, rng.usize(25..60), 5, rng.usize(52..170)];
    let strides = [[3, 4], [1, 2], [5, 6]].map(|lacks| random_strides(rng, &extents, |axis| !lacks.contains(&axis)));
    let mut step = product(dtype, &extents, 5, &strides.each_ref().map(|strides| &strides[..]));
    step.inputs[1].conjugate = dtype.is_complex();
    if rng.u8(..3) == 0 {
        step.epilogue = Epilogue::linear(None, Some(old_output(&step)));
    }
    step.canonical(0)
}

#[test]
fn products_that_share_a_block_match_the_reduce_family() {
    let (devices, mut shared) = ([cpu(Isa::best(), 2), cpu(Isa::best(), 4)], 0);
    for (seed, dtype) in (0..6).zip([DType::F32, DType::F64, DType::C64, DType::BF16, DType::I32, DType::F64]) {
        let rng = &mut Rng::with_seed(seed);
        let step = large_product(rng, dtype);
        let accesses = step.inputs.iter().map(|input| &input.access).chain([&step.output]);
        let data = accesses.map(|access| Data::new(rng, &step.extents, access));
        let arguments: Vec<_> = data.map(|data| (data.bytes(), data.origin)).collect();
        let reduce = map_reduce::Plan::new(Isa::best(), &step);
        let want = run_kernel(&*reduce.compile(Isa::best(), &step, 1), reduce.cost, &step, &arguments);
        product::all(Isa::best(), &step, &mut |plan| {
            let kernel = plan.compile(Isa::best(), &step, rng.usize(1..9));
            if kernel.waits_for(0).is_some() {
                shared += 1;
                assert!(run_kernel(&*kernel, plan.cost, &step, &arguments) == want, "seed {seed}: {step:?}");
            }
        });
        for device in &devices {
            assert!(normalised(dtype, run(device, &Group::single(step.clone()), &arguments)) == want, "seed {seed}");
        }
    }
    assert!(shared >= 6, "{shared}");
}

#[test]
fn a_task_starts_only_after_those_that_it_waits_for() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    let (threads, runs) = (Threads::Own(ThreadPool::new(4)), [const { AtomicUsize::new(0) }; 2000]);
    let (waits_for, early) = (|task: usize| task.saturating_sub(task % 5), AtomicUsize::new(0));
    schedule::in_order(&threads, 4, runs.len(), waits_for, |_, task| {
        early.fetch_add(runs[..waits_for(task)].iter().filter(|runs| runs.load(SeqCst) == 0).count(), SeqCst);
        runs[task].fetch_add(1, SeqCst);
    });
    schedule::by_ranges(&threads, 3, runs.len(), |_, task| _ = runs[task].fetch_add(1, SeqCst));
    assert_eq!(early.into_inner(), 0);
    assert!(runs.iter().all(|runs| runs.load(SeqCst) == 2));
}

#[test]
fn a_long_dot_product_takes_each_term_once() {
    for (dtype, length) in [(DType::F32, 300_007), (DType::C128, 229_501)] {
        let step = product(dtype, &[length], 0, &[&[1], &[1], &[0]]);
        let (arguments, want) = expectation(&mut Rng::with_seed(0), &step);
        for isa in Isa::available() {
            assert!(normalised(dtype, run(&cpu(isa, 2), &Group::single(step.clone()), &arguments)) == want, "{isa:?}");
        }
    }
}

#[test]
fn large_results_match_a_plain_loop() {
    let device = cpu(Isa::best(), 3);
    let mut scaled = product(DType::F64, &[4099, 263, 2], 2, &[&[2, 0, 1], &[0, 1, 263], &[263, 1, 0]]);
    scaled.epilogue = Epilogue::linear(Some(0), None);
    for step in [
        product(DType::F64, &[1031, 1033], 2, &[&[1, 1031], &[1035, 1]]),
        product(DType::C128, &[53, 200, 51], 3, &[&[1, 53, 10_600], &[10_200, 51, 1]]),
        product(DType::F64, &[1201, 23, 39], 3, &[&[23, 1, 0], &[39, 0, 1], &[897, 39, 1]]),
        scaled,
    ] {
        assert_eq!(streaming::suits(&step), cfg!(target_arch = "x86_64"));
        let (arguments, want) = expectation(&mut Rng::with_seed(0), &step);
        assert!(
            normalised(step.output.dtype, run(&device, &Group::single(step.clone()), &arguments)) == want,
            "{step:?}"
        );
    }
}

/// Checks the plan that is chosen, and every other plan for a product, with each instruction set.
fn every_way_matches_a_plain_loop(step: &Step) {
    let ((arguments, want), group) = (expectation(&mut Rng::with_seed(0), step), Group::single(step.clone()));
    for isa in Isa::available() {
        assert!(normalised(step.output.dtype, run(&cpu(isa, 2), &group, &arguments)) == want, "{isa:?}: {step:?}");
        product::all(isa, step, &mut |plan| {
            let got = run_kernel(&*plan.compile(isa, step, 1), plan.cost, step, &arguments);
            assert!(got == want, "{isa:?} by {:?}: {step:?}", plan.cost);
        });
    }
}

#[test]
fn lopsided_steps_match_a_plain_loop() {
    let mut row_maxima = product(DType::F32, &[50, 77], 1, &[&[77, 1], &[1, 0]]);
    row_maxima.reducer = Reducer::Max;
    // Rows that neither input has are tiled as any others are, and not as a batch.
    let repeated_rows = product(DType::F64, &[40, 64, 50], 2, &[&[0, 0, 1], &[0, 1, 64], &[64, 1, 0]]);
    assert_ne!(cost_of(Isa::best(), &Group::single(repeated_rows.clone())).family, "compact");
    for step in [
        // One tile whose terms are interleaved in chains, and a dot product of strided views.
        product(DType::F32, &[4, 5003], 1, &[&[1, 4], &[0, 1], &[1, 0]]),
        product(DType::F64, &[5003], 0, &[&[3], &[-2], &[0]]),
        product(DType::F64, &[1033], 0, &[&[2], &[4], &[0]]),
        product(DType::F32, &[1033], 0, &[&[2], &[3], &[0]]),
        // Terms that all fall into one set of the L1 cache.
        product(DType::F64, &[1024, 19], 1, &[&[1, 1024], &[1, 1024], &[1, 0]]),
        product(DType::Bool, &[40, 64, 50], 2, &[&[50, 0, 1], &[0, 1, 64], &[64, 1, 0]]),
        product(DType::F64, &[300, 19], 1, &[&[19, 1], &[1, 0]]),
        repeated_rows,
        row_maxima,
        product(DType::Bool, &[300, 13], 1, &[&[13, 1], &[1, 0]]),
        product(DType::Bool, &[9, 251], 1, &[&[251, 1], &[0, 1], &[1, 0]]),
    ] {
        every_way_matches_a_plain_loop(&step);
    }
}

#[test]
fn inputs_that_are_read_once_match_a_plain_loop() {
    let conjugated = |input: usize, mut step: Step| {
        step.inputs[input].conjugate = true;
        step
    };
    for step in [
        // Long and short rows times a vector, in tiles of every height, and a vector times long and narrow rows.
        conjugated(0, product(DType::C128, &[23, 2903], 1, &[&[2903, 1], &[0, 1], &[1, 0]])),
        conjugated(1, product(DType::C64, &[7001, 3, 19], 2, &[&[19, 0, 1], &[0, 19, 1], &[1, 7001, 0]])),
        product(DType::F64, &[1201, 111], 1, &[&[1, 1201], &[0, 1], &[1, 0]]),
        product(DType::F64, &[4, 33_001], 1, &[&[1, 4], &[0, 1], &[1, 0]]),
        // Runs of terms with other axes between them, and a few rows of a long batch.
        product(DType::F64, &[67, 21, 5, 19], 1, &[&[95, 6365, 19, 1], &[0, 19, 399, 1], &[1, 0, 0, 0]]),
        product(DType::F64, &[16_384, 9], 1, &[&[1, 16_384], &[1, 16_384], &[1, 0]]),
    ] {
        assert!(prefetch::is_far(&step, &step.inputs[0].access));
        every_way_matches_a_plain_loop(&step);
    }
}

#[test]
fn odd_rows_with_a_small_transposed_result_are_cut_into_equal_blocks() {
    let step = product(DType::F32, &[310, 38, 140], 2, &[&[1, 310, 11_780], &[0, 0, 1], &[38, 1, 0]]);
    every_way_matches_a_plain_loop(&step);
    let mut columns = crate::backend::cpu::tiling::Tiling::new(&step, 0..2);
    columns.fill(2048, 64);
    assert_eq!(columns.shape()[..], [(0, 310), (1, 6)]);
}

#[test]
fn a_large_result_that_is_contiguous_along_the_batch_matches_a_plain_loop() {
    // The batch ends in part of a line, and the matrices are too large for the L1 cache to hold a line of them.
    let step = product(DType::F64, &[61, 67, 37, 9], 3, &[&[9, 0, 549, 1], &[0, 1, 603, 67], &[2479, 37, 1, 0]]);
    assert!(prefetch::is_far(&step, &step.output));
    every_way_matches_a_plain_loop(&step);
}

#[test]
fn terms_in_several_even_runs_match_a_plain_loop() {
    // The first is so large that the kernels prefetch between segments. The second's windows overlap.
    let far = product(DType::F64, &[499, 16, 269], 2, &[&[269, 0, 1], &[0, 1, 16], &[16, 1, 0]]);
    assert!(prefetch::is_far(&far, &far.inputs[0].access));
    every_way_matches_a_plain_loop(&far);
    every_way_matches_a_plain_loop(&product(
        DType::F32,
        &[25, 64, 3, 22],
        2,
        &[&[11, 0, 400, 1], &[0, 1, 1408, 64], &[64, 1, 0, 0]],
    ));
}
