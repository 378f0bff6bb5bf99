//! Runs hand-built steps with every instruction set and every family against a plain loop.

mod graphs;
mod large;
mod promises;
mod settling;
#[cfg(target_arch = "x86_64")]
mod words;

use fastrand::Rng;
use half::{bf16, f16};
use num_complex::Complex64;
use smallvec::SmallVec;

use super::*;
use crate::backend::Binding;
use crate::program::{Access, Arg, Epilogue, Input, Op, Pointwise, Step};
use crate::types::{Binary, DType, Reducer, Scalar, Strides, Unary};

/// Elements that every dtype holds exactly, so that results can be compared for equality.
struct Data {
    dtype: DType,
    values: Vec<Complex64>,
    origin: usize,
}

fn encode(dtype: DType, value: Complex64) -> Vec<u8> {
    let Complex64 { re, im } = value;
    match dtype {
        DType::Bool => vec![u8::from(re != 0.0)],
        _ if dtype.is_fp8() => vec![crate::types::Fp8::of(dtype).unwrap().encode(re + 0.0)],
        DType::F16 => f16::from_f64(re + 0.0).to_le_bytes().into(),
        DType::BF16 => bf16::from_f64(re + 0.0).to_le_bytes().into(),
        DType::F32 => (re as f32 + 0.0).to_le_bytes().into(),
        DType::F64 => (re + 0.0).to_le_bytes().into(),
        DType::C64 | DType::C128 => [re, im].iter().flat_map(|&x| encode(dtype.real(), x.into())).collect(),
        _ => (re as i64).to_le_bytes()[..dtype.size()].into(),
    }
}

/// Bytes with negative zeros made positive, since their sign depends on the order of a sum.
fn normalised(dtype: DType, mut bytes: Vec<u8>) -> Vec<u8> {
    if dtype.real().is_float() {
        for part in bytes.chunks_mut(dtype.real().size()) {
            if let [low @ .., high @ 0x80] = part
                && low.iter().all(|&byte| byte == 0)
            {
                *high = 0;
            }
        }
    }
    bytes
}

impl Data {
    fn new(rng: &mut Rng, extents: &[usize], access: &Access) -> Data {
        let reach = |sign: isize| -> usize {
            extents.iter().zip(&access.strides).map(|(e, s)| (e - 1) * (s * sign).max(0) as usize).sum()
        };
        let dtype = access.dtype;
        let mut draw = || match dtype {
            DType::Bool => f64::from(u8::from(rng.u8(..8) == 0)),
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => f64::from(rng.u8(..4)),
            _ => f64::from(rng.i8(-3..4)),
        };
        let mut value = |_| Complex64::new(draw(), if dtype.is_complex() { draw() } else { 0.0 });
        Data { dtype, values: (0..=reach(-1) + reach(1)).map(&mut value).collect(), origin: reach(-1) }
    }

    fn bytes(&self) -> Vec<u8> {
        self.values.iter().flat_map(|&value| encode(self.dtype, value)).collect()
    }
}

const SCALARS: [f64; 2] = [2.0, 3.0];

fn index(data: &[Data], access: &Access, extents: &[usize], mut flat: usize) -> (usize, usize) {
    let (Place::Argument(tensor) | Place::Temporary(tensor) | Place::Local(tensor) | Place::Workspace(tensor)) =
        access.place;
    let mut at = data[tensor].origin as isize;
    for (extent, stride) in extents.iter().zip(&access.strides).rev() {
        at += (flat % extent) as isize * stride;
        flat /= extent;
    }
    (tensor, at as usize)
}

fn apply(expression: &Pointwise, operands: &[Complex64]) -> Complex64 {
    let mut results = Vec::new();
    let get = |results: &[Complex64], arg| match arg {
        Arg::Operand(index) => operands[usize::from(index)],
        Arg::Scalar(index) => SCALARS[usize::from(index)].into(),
        Arg::Result(index) => results[usize::from(index)],
    };
    for &op in expression.ops() {
        results.push(match op {
            Op::Unary(Unary::Negate, x) => -get(&results, x),
            Op::Unary(Unary::Conjugate, x) => get(&results, x).conj(),
            Op::Binary(Binary::Add, x, y) => get(&results, x) + get(&results, y),
            Op::Binary(Binary::Subtract, x, y) => get(&results, x) - get(&results, y),
            Op::Binary(Binary::Multiply, x, y) => get(&results, x) * get(&results, y),
            _ => unreachable!(),
        });
    }
    get(&results, expression.result())
}

/// The plain loop.
fn evaluate(step: &Step, data: &mut [Data]) {
    for output in 0..step.outputs() {
        let load = |input: &Input, term: usize| {
            let (tensor, at) = index(data, &input.access, &step.extents, output * step.terms() + term);
            let x = data[tensor].values[at];
            apply(&input.prologue, &[if input.conjugate { x.conj() } else { x }])
        };
        let terms = (0..step.terms()).filter(|_| !step.inputs.is_empty()).map(|term| {
            apply(&step.term, &step.inputs.iter().map(|input| load(input, term)).collect::<SmallVec<[_; 4]>>())
        });
        let total = match step.reducer {
            Reducer::Max => terms.map(|x| x.re).fold(f64::MIN, f64::max).into(),
            _ => terms.sum::<Complex64>(),
        };
        let operands: Vec<_> = [total].into_iter().chain(step.epilogue.inputs.iter().map(|c| load(c, 0))).collect();
        let (tensor, at) = index(data, &step.output, &step.extents, output * step.terms());
        data[tensor].values[at] = apply(&step.epilogue.expression, &operands);
    }
}

fn cost_of(isa: Isa, group: &Group) -> cost::Cost {
    let planner = Planner::new(isa);
    GroupPlan::new(&planner, group).unwrap().cost(&planner, group)
}

fn cpu(isa: Isa, threads: usize) -> Cpu {
    Cpu::new(isa, Threads::Own(ThreadPool::new(threads)))
}

/// The bytes of the last argument after a run.
fn run(cpu: &Cpu, group: &Group, arguments: &[(Vec<u8>, usize)]) -> Vec<u8> {
    let buffers: Vec<_> = arguments.iter().map(|(bytes, _)| cpu.upload(bytes).unwrap()).collect();
    let bindings: Vec<_> =
        buffers.iter().zip(arguments).map(|(b, a)| Binding { memory: b.memory(), offset: a.1 }).collect();
    let program = Program { groups: vec![group.clone()], ..Program::default() };
    let mut result = vec![0; arguments.last().unwrap().0.len()];
    // SAFETY: each buffer holds all that its strides reach.
    unsafe {
        cpu.compile(&program, CompileOptions::default()).unwrap().run(&bindings, &SCALARS.map(Scalar::from)).unwrap();
        cpu.download(buffers.last().unwrap().memory(), 0, &mut result).unwrap();
    }
    result
}

fn access(tensor: usize, dtype: DType, strides: Strides) -> Access {
    Access { place: Place::Argument(tensor), dtype, strides, aligned: false }
}

/// The output times β.
fn old_output(step: &Step) -> Input {
    Input { prologue: Pointwise::default().scaled(Some(1)), ..Input::plain(step.output.clone()) }
}

/// `expression` with one value used again, or a scalar added, as no chain of operators has them.
fn branched(rng: &mut Rng, expression: Pointwise) -> Pointwise {
    match rng.u8(..6) {
        0 => expression.binary(Binary::Add, Arg::Scalar(1)),
        1 => expression.unary(Unary::Negate).binary(Binary::Subtract, Arg::Operand(0)),
        _ => expression,
    }
}

/// A sum of products of tensors with these strides. The last is the output.
pub(super) fn product(dtype: DType, extents: &[usize], kept: usize, strides: &[&[isize]]) -> Step {
    let mut accesses: Vec<_> = strides.iter().enumerate().map(|(t, &s)| access(t, dtype, s.into())).collect();
    let output = accesses.pop().unwrap();
    Step::new(extents.into(), kept, accesses.into_iter().map(Input::plain), output)
}

/// The axes in a random order, now and then with gaps or reversed.
fn random_strides(rng: &mut Rng, extents: &[usize], has: impl Fn(usize) -> bool) -> Strides {
    let mut order: Vec<_> = (0..extents.len()).filter(|&axis| has(axis)).collect();
    rng.shuffle(&mut order);
    let (mut strides, mut next, odd) = (Strides::from_elem(0, extents.len()), 1, rng.u8(..4) == 0);
    for axis in order {
        next += isize::from(odd && rng.bool());
        strides[axis] = if odd && rng.bool() { -next } else { next };
        next *= extents[axis] as isize;
    }
    strides
}

fn random_step(rng: &mut Rng, inputs: usize, most: usize) -> Step {
    let common = [DType::F32, DType::F64, DType::C64, DType::C128];
    let dtype = *rng.choice(if rng.clone().bool() { &common } else { DType::ALL }).unwrap();
    let mut extents = Vec::new();
    for _ in 0..rng.usize(..8) {
        let limit = *rng.choice(&[3, 6, 20, 40, 100, 700]).unwrap();
        let extent = if rng.u8(..4) == 0 { 1 << rng.u8(1..6) } else { rng.usize(2..limit) };
        if extents.iter().product::<usize>() * extent <= most {
            extents.push(extent);
        }
    }
    rng.shuffle(&mut extents);
    let kept = if inputs == 0 { extents.len() } else { rng.usize(..=extents.len()).max(rng.usize(..=extents.len())) };
    let owners: Vec<_> =
        (0..extents.len()).map(|a| if a < kept { rng.u8(..) } else { rng.u8(..) | rng.u8(..) | rng.u8(..) }).collect();
    let mut strides: Vec<_> = (0..inputs)
        .map(|t| {
            random_strides(rng, &extents, |a| owners[a] >> t & 1 == 1 || t == 0 && owners[a] & 3 == 0 && owners[a] > 32)
        })
        .collect();
    strides.push(random_strides(rng, &extents, |axis| axis < kept));
    let mut step = product(dtype, &extents, kept, &strides.iter().map(|s| &s[..]).collect::<Vec<_>>());
    for input in &mut step.inputs {
        input.conjugate = dtype.is_complex() && rng.bool();
    }
    if dtype != DType::Bool && rng.u8(..3) == 0 {
        for input in &mut step.inputs {
            let unary = if rng.bool() { Unary::Negate } else { Unary::Identity };
            let prologue = Pointwise::default().unary(unary).scaled(rng.bool().then_some(0));
            input.prologue = branched(rng, prologue);
            if !input.conjugate && rng.bool() {
                input.access.dtype = *rng.choice(&[DType::I8, DType::U8, DType::Bool, DType::I64]).unwrap();
            }
        }
        let last =
            Pointwise::default().unary(*rng.choice(&[Unary::Identity, Unary::Negate, Unary::Conjugate]).unwrap());
        step.epilogue =
            Epilogue::linear(rng.bool().then_some(0), rng.bool().then(|| old_output(&step))).then(last.into());
        step.epilogue.expression = branched(rng, step.epilogue.expression);
        if inputs > 0 {
            step.term = branched(rng, step.term);
        }
        if inputs > 0 && dtype.is_float() && rng.u8(..4) == 0 {
            step.reducer = Reducer::Max;
            step.term = Pointwise::fold((1..inputs).map(|_| Binary::Add));
        }
    }
    step.canonical(0)
}

/// The arguments, and the bytes that the output must then have.
fn expectation(rng: &mut Rng, step: &Step) -> (Vec<(Vec<u8>, usize)>, Vec<u8>) {
    let accesses = step.inputs.iter().map(|input| &input.access).chain([&step.output]);
    let mut data: Vec<_> = accesses.map(|access| Data::new(rng, &step.extents, access)).collect();
    let arguments = data.iter().map(|data| (data.bytes(), data.origin)).collect();
    evaluate(step, &mut data);
    (arguments, data.last().unwrap().bytes())
}

#[test]
fn random_steps_match_a_plain_loop() {
    let devices: Vec<_> = Isa::available().into_iter().map(|isa| cpu(isa, 3)).collect();
    for seed in 0..1200 {
        let rng = &mut Rng::with_seed(seed);
        let step =
            random_step(rng, [1, 2, 1, 2, 3, 1, 0][seed as usize % 7], if seed % 8 == 0 { 100_000 } else { 5_000 });
        let (arguments, want) = expectation(rng, &step);
        for device in &devices {
            let got = normalised(step.output.dtype, run(device, &Group::single(step.clone()), &arguments));
            assert!(got == want, "seed {seed} on {:?}: {step:?}", device.planner.isa);
        }
    }
}

#[test]
fn long_sums_of_ones_are_exact() {
    let one = (1f32.to_le_bytes().into(), 0);
    let ones = (1f32.to_le_bytes().repeat(8000), 0);
    let device = cpu(Isa::best(), 2);
    let sum = product(DType::F32, &[20_000_000], 0, &[&[0], &[0]]);
    assert_eq!(run(&device, &Group::single(sum), &[one.clone(), one.clone()]), 2e7f32.to_le_bytes());
    let dot = product(DType::F32, &[4000, 5000], 0, &[&[0, 1], &[0, 1], &[0, 0]]);
    assert_eq!(run(&device, &Group::single(dot), &[ones.clone(), ones.clone(), one]), 2e7f32.to_le_bytes());
    let matrix = product(DType::F32, &[2, 2, 8000, 2500], 2, &[&[1, 0, 0, 2], &[0, 1, 0, 2], &[2, 1, 0, 0]]);
    let result = run(&device, &Group::single(matrix), &[ones.clone(), ones, (vec![0; 16], 0)]);
    assert_eq!(result, 2e7f32.to_le_bytes().repeat(4));
}

#[test]
fn more_memory_than_the_machine_has_is_an_error() {
    let device = cpu(Isa::best(), 1);
    for bytes in [host::total_memory().saturating_add(1), usize::MAX] {
        assert!(matches!(device.allocate(bytes), Err(Error::OutOfMemory { requested, .. }) if requested == bytes));
    }
}

/// The output's bytes after each task of `kernel` has run, always the last that may, with guards behind the scratch memory.
fn run_kernel(kernel: &dyn kernel::Kernel, cost: cost::Cost, step: &Step, arguments: &[(Vec<u8>, usize)]) -> Vec<u8> {
    const GUARD: usize = 256;
    let device = cpu(Isa::Portable, 1);
    let buffers: Vec<_> = arguments.iter().map(|(bytes, _)| device.upload(bytes).unwrap()).collect();
    let workspace = HostBuffer::initialised(cost.shared + cost.scratch + GUARD).unwrap();
    let scalars = SCALARS.map(Scalar::from);
    let mut call = kernel::KernelArgs {
        origins: Default::default(),
        scalars: &scalars,
        shared: workspace.as_ptr(),
        stop: Default::default(),
    };
    for (origin, access) in call.origins.iter_mut().zip(step.accesses()) {
        let Place::Argument(at) = access.place else { unreachable!() };
        let Memory::Host(start) = buffers[at].memory() else { unreachable!() };
        *origin = start.wrapping_add(arguments[at].1 * access.dtype.size());
    }
    let mut result = vec![0; arguments.last().unwrap().0.len()];
    // SAFETY: each buffer holds all that its strides reach, and the workspace is as the cost says.
    unsafe {
        // These bytes are NaN in every float, so padding that reached a result would show.
        call.shared.write_bytes(0xff, cost.shared + cost.scratch + GUARD);
        let scratch = call.shared.add(cost.shared);
        let mut waiting: Vec<_> = (0..kernel.tasks()).collect();
        while let Some(at) = waiting.iter().rposition(|&task| kernel.waits_for(task).unwrap_or(0) <= waiting[0]) {
            kernel.run(&call, waiting.remove(at), scratch, &Default::default());
        }
        assert!(waiting.is_empty());
        if cost.shared > 0 {
            kernel.finish(&call, scratch);
        }
        assert_eq!(std::slice::from_raw_parts(scratch.add(cost.scratch), GUARD), [0xff; GUARD]);
        device.download(buffers.last().unwrap().memory(), 0, &mut result).unwrap();
    }
    normalised(step.output.dtype, result)
}

#[test]
fn every_way_to_run_a_product_matches_a_plain_loop() {
    let mut families = std::collections::BTreeMap::<_, usize>::new();
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        let step = random_step(rng, 2, if seed % 64 == 0 { 600_000 } else { 10_000 });
        let (arguments, want) = expectation(rng, &step);
        for isa in Isa::available() {
            product::all(isa, &step, &mut |plan| {
                let got = run_kernel(&*plan.compile(isa, &step, rng.usize(1..5)), plan.cost, &step, &arguments);
                assert!(got == want, "seed {seed} on {isa:?} by {:?}: {step:?}", plan.cost);
                *families.entry(plan.cost.family).or_default() += 1;
            });
        }
    }
    assert!(families.len() == 4 && families.values().all(|&count| count > 30), "{families:?}");
}

#[test]
fn the_search_that_stops_at_a_lower_bound_loses_next_to_nothing() {
    let mut losses = Vec::new();
    for seed in 0..300 {
        let (step, mut least) = (random_step(&mut Rng::with_seed(seed), 2, 5_000_000), f64::INFINITY);
        product::all(Isa::best(), &step, &mut |plan| least = least.min(plan.cost.cycles));
        losses.extend(product::cheapest(Isa::best(), &step).map(|plan| (plan.cost.cycles / least).ln()));
    }
    assert!(losses.len() > 200 && losses.iter().sum::<f64>() < 0.01 * losses.len() as f64, "{losses:?}");
}
