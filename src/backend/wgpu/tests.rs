//! Runs chosen kernels on an adapter, against the CPU backend. The integration tests see only those that plans pick.

use std::sync::Arc;

use super::{DeviceBuffer, Wgpu, cut, executable};
use crate::backend::gpu::{self, kernel::Builder};
use crate::backend::{self, Backend, Binding, CompileOptions, Executable};
use crate::error::Error;
use crate::program::{Access, Arg, Epilogue, Group, Input, Place, Pointwise, Program, Step};
use crate::types::{Binary, DType, Layout, Reducer, Scalar};

fn adapter() -> Option<Arc<Wgpu>> {
    let required = std::env::var("EINFOLD_REQUIRE").is_ok_and(|list| list.contains("wgpu"));
    if std::env::var("EINFOLD_TEST_DEVICES").is_ok_and(|list| !list.is_empty() && !list.contains("wgpu")) {
        return None;
    }
    let backend: Arc<dyn std::any::Any + Send + Sync> = match super::open(0) {
        Ok(backend) => backend,
        Err(error) if required => panic!("{error}"),
        Err(_) => return None,
    };
    backend.downcast().ok()
}

/// Small whole numbers, with which every order of summation gives the same bits.
fn whole_numbers(dtype: DType, count: usize, rng: &mut fastrand::Rng) -> Vec<u8> {
    let parts = count * if dtype.is_complex() { 2 } else { 1 };
    let part = |number: i8| match dtype.real() {
        DType::Bool => vec![u8::from(number == 3)],
        _ if dtype.is_fp8() => vec![crate::types::Fp8::of(dtype).unwrap().encode(number.into())],
        DType::F16 => half::f16::from(number).to_ne_bytes().into(),
        DType::BF16 => half::bf16::from(number).to_ne_bytes().into(),
        DType::F32 => f32::from(number).to_ne_bytes().into(),
        DType::F64 => f64::from(number).to_ne_bytes().into(),
        _ => i64::from(number).to_le_bytes()[..dtype.size()].into(),
    };
    (0..parts).flat_map(|_| part(rng.choice([-3, -2, -1, 1, 2, 3]).unwrap())).collect()
}

/// A contraction with one to three axes of each role, each tensor dense in an order of its own.
fn contraction(dtype: DType, rng: &mut fastrand::Rng) -> Step {
    let (mut extents, mut roles) = (Vec::new(), Vec::new());
    for role in 0..4 {
        let count = if role == 0 { rng.usize(0..2) } else { rng.usize(1..4) };
        let pool: &[usize] =
            [&[3, 8, 12][..], &[9, 16, 36, 67, 132], &[4, 7, 8, 11, 20], &[2, 3, 4, 8]][count * role.min(1)];
        extents.extend((0..count).map(|_| rng.choice(pool).unwrap()));
        roles.resize(extents.len(), role);
    }
    let mut access = |number: usize, lacks: usize| {
        let mut axes: Vec<usize> = (0..extents.len()).filter(|&axis| roles[axis] != lacks).collect();
        rng.shuffle(&mut axes);
        let strides = Layout::dense(&extents, axes.into_iter()).unwrap().strides;
        Access { place: Place::Argument(number), dtype, strides, aligned: true }
    };
    let (inputs, kept) = ([access(0, 2), access(1, 1)], roles.iter().filter(|&&role| role != 3).count());
    let mut step = Step::new(extents[..].into(), kept, inputs.map(Input::plain), access(2, 3));
    match rng.usize(..6) {
        0 if dtype != DType::Bool => step.epilogue = Epilogue::linear(Some(0), Some(Input::plain(step.output.clone()))),
        1 if dtype.is_complex() => step.inputs[0].conjugate = true,
        1 if dtype != DType::Bool => (step.term, step.reducer) = (Pointwise::fold([Binary::Subtract]), Reducer::Min),
        2 if dtype != DType::Bool => step.inputs[1].prologue = Pointwise::default().scaled(Some(0)),
        3 if dtype != DType::Bool => {
            // max(value, a) · b - value: the epilogue has two inputs, and uses the value twice.
            let old =
                |scalar| Input { prologue: Pointwise::default().scaled(scalar), ..Input::plain(step.output.clone()) };
            let expression = Pointwise::fold([Binary::Max, Binary::Multiply]).binary(Binary::Subtract, Arg::Operand(0));
            step.epilogue = Epilogue { inputs: vec![old(None), old(Some(0))], expression };
        }
        _ => {}
    }
    step.canonical(0)
}

/// The bytes of the last tensor after a run.
fn result(backend: &dyn Backend, executable: &dyn Executable, tensors: &[Vec<u8>]) -> Vec<u8> {
    let buffers: Vec<_> = tensors.iter().map(|bytes| backend.upload(bytes).unwrap()).collect();
    let arguments: Vec<_> = buffers.iter().map(|buffer| Binding { memory: buffer.memory(), offset: 0 }).collect();
    let mut bytes = tensors[tensors.len() - 1].clone();
    // SAFETY: the tensors are new, and as large as the step's dense layouts.
    unsafe {
        executable.run(&arguments, &[Scalar::from(2)]).unwrap();
        backend.download(buffers[buffers.len() - 1].memory(), 0, &mut bytes).unwrap();
    }
    bytes
}

fn on_cpu(program: &Program, tensors: &[Vec<u8>]) -> Vec<u8> {
    let cpu = backend::cpu::open(Some(1));
    let estimates = program.groups.iter().map(|group| cpu.estimate(group).unwrap()).collect();
    let executable = cpu.compile(&Program { estimates, ..program.clone() }, CompileOptions::default()).unwrap();
    result(cpu.as_ref(), executable.as_ref(), tensors)
}

/// Runs any candidate of a family for a random contraction, if it has one, and returns the number of its launches.
fn check_family(wgpu: &Wgpu, family: &str, dtype: DType, rng: &mut fastrand::Rng) -> Option<usize> {
    let step = std::iter::repeat_with(|| contraction(dtype, rng)).find(|step| step.outputs() * step.terms() < 1 << 22);
    let group = Group::single(step?);
    let quotes = gpu::quotes(&group, &wgpu.0.limits);
    let mut candidates: Vec<_> =
        quotes.iter().flat_map(|quote| gpu::candidates(&group, &quote.schedule, &wgpu.0.limits, 300)).collect();
    candidates.retain(|candidate| candidate.family == family);
    let recipe = rng.choice(candidates)?.recipe();
    let step = &group.steps[0];
    let accesses = [&step.inputs[0].access, &step.inputs[1].access, &step.output];
    let tensors = accesses.map(|access| whole_numbers(dtype, step.elements(access), rng));
    let program = Program { groups: vec![group.clone()], ..Program::default() };
    // The pieces of a program number their arguments in the same order.
    let executable = executable::compile(&wgpu.0, &program, &|_| Some(recipe.clone())).unwrap();
    assert!(result(wgpu, &executable, &tensors) == on_cpu(&program, &tensors), "{step:?}");
    Some(recipe.launches.len())
}

#[test]
fn tiles_of_every_dtype_and_shape_agree_with_the_cpu() {
    let Some(wgpu) = adapter() else { return };
    let cases = if super::has_hardware() { 90 } else { 30 };
    let has = |dtype: &&DType| wgpu.capabilities().unsupported.iter().all(|(lacked, _)| lacked != *dtype);
    let check = |(seed, &dtype)| check_family(&wgpu, "simt", dtype, &mut fastrand::Rng::with_seed(seed as u64));
    let launches: Vec<_> = (0..cases).zip(DType::ALL.iter().rev().filter(has).cycle()).filter_map(check).collect();
    assert!(launches.len() > cases / 2 && launches.contains(&2), "{launches:?}");
}

#[test]
fn tiles_fit_odd_extents_and_follow_the_large_tensor() {
    let limits = gpu::Limits { workgroup_memory: 48 << 10, ..gpu::Limits::H100 };
    let seconds = |terms: [&[usize]; 3], extents: &[usize]| {
        let group = Group::single(gpu::tune::dense_step(&terms.map(<[_]>::to_vec), extents, DType::F32));
        let quote = gpu::quotes(&group, &limits).into_iter().find(|quote| quote.estimate.family == "simt").unwrap();
        gpu::candidates(&group, &quote.schedule, &limits, 1).iter().find(|it| it.family == "simt").unwrap().seconds
    };
    // Eighty columns are five for each of sixteen threads, and cost less than the next power of two.
    let product = |columns| seconds([&[0, 2], &[2, 1], &[0, 1]], &[1 << 16, columns, 2048]);
    assert!(product(80) < 0.8 * product(128));
    // The order of a small result's axes has next to no say in how a large input is read.
    let summed = |result: &[usize]| seconds([&[3, 0, 1], &[3, 2], result], &[500, 300, 5, 400]);
    assert!(summed(&[2, 1, 0]) < 1.2 * summed(&[2, 0, 1]));
}

#[test]
fn cooperative_matrices_agree_with_the_cpu() {
    let Some(wgpu) = adapter().filter(|wgpu| wgpu.0.limits.matrices.is_some()) else {
        let required = std::env::var("EINFOLD_REQUIRE").is_ok_and(|list| list.contains("matrices"));
        return assert!(!required, "EINFOLD_REQUIRE demands cooperative matrices, but the adapter has none");
    };
    let cases = if super::has_hardware() { 60 } else { 16 };
    let (rng, mut launches) = (&mut fastrand::Rng::with_seed(7), Vec::new());
    while launches.len() < cases {
        launches.extend(check_family(&wgpu, "coop-matrix", DType::F16, rng));
    }
    assert!(launches.contains(&2), "no sum was split");
}

#[test]
fn scratch_memory_is_not_rounded_up() {
    let Some(wgpu) = adapter() else { return };
    let bytes = (1 << 20) + 16;
    assert!(DeviceBuffer::lease(&wgpu.0, bytes).unwrap().raw.size() > bytes as u64);
    assert_eq!(DeviceBuffer::scratch(&wgpu.0, bytes).unwrap().raw.size(), bytes as u64);
}

#[test]
fn a_shader_that_does_not_compile_is_an_error_and_the_next_one_works() {
    let Some(wgpu) = adapter() else { return };
    let kernel = Builder::new("empty", 32, false).finish(1).kernel;
    let Err(Error::Compilation { kernel: name, log }) = wgpu.0.compile(&kernel, "fn f() { nonsense(); }".into()) else {
        panic!("the shader was accepted")
    };
    assert!(name == "empty" && log.contains("nonsense"), "{log}");
    assert!(Arc::ptr_eq(&wgpu.0.pipeline(&kernel).unwrap(), &wgpu.0.pipeline(&kernel).unwrap()));
}

#[test]
fn long_work_is_cut_into_pieces_that_cover_it_once() {
    let Some(wgpu) = adapter() else { return };
    let bounds = cut::Bounds { seconds: 1e-5 * 2e11 / wgpu.0.limits.flops_32, ..wgpu.0.bounds.clone() };
    let rng = &mut fastrand::Rng::with_seed(5);
    let points = |step: &Step| step.outputs() * step.terms();
    for step in std::iter::repeat_with(|| contraction(DType::F32, rng)).take(50) {
        let group = Group::single(step);
        let cut = cut::Cut::new(&group, &wgpu.0.limits, &bounds).unwrap();
        let pieces = cut.pieces().filter(|piece| piece.group.steps[0].inputs.len() == 2);
        let sizes: Vec<usize> = pieces.map(|piece| points(&piece.group.steps[0])).collect();
        assert_eq!(sizes.iter().sum::<usize>(), points(&group.steps[0]));
        assert!(sizes.iter().all(|&size| size <= 1_000_000), "{sizes:?}");
    }
}

#[test]
fn a_piece_in_f64_ends_before_the_watchdog_on_a_small_card() {
    let limits = gpu::Limits { has_watchdog: true, wide_indices: false, ..gpu::Limits::H100 };
    let bounds = cut::Bounds { binding: 1 << 30, alignment: 256, seconds: 0.02, terms: 1 << 30 };
    let access = |at, strides: [isize; 3]| Access {
        place: Place::Argument(at),
        dtype: DType::F64,
        strides: strides[..].into(),
        aligned: true,
    };
    let inputs = [access(0, [8192, 0, 1]), access(1, [0, 1, 8192])].map(Input::plain);
    let group = Group::single(Step::new([8192; 3][..].into(), 2, inputs, access(2, [8192, 1, 0])));
    // A small card makes 50 billion such operations a second.
    let is_short = |piece: cut::Piece| piece.group.flops() / 50e9 < 1.0;
    assert!(cut::Cut::new(&group, &limits, &bounds).unwrap().pieces().all(is_short));
}

#[test]
fn many_shapes_make_few_pipelines_in_the_callers_thread() {
    let Some(device) = gpu::tests::devices().find(|device| device.name().starts_with("wgpu")) else { return };
    let (rng, mut seen, before) = (
        &mut fastrand::Rng::with_seed(3),
        rustc_hash::FxHashSet::default(),
        super::pipeline::BUILT.with_borrow(Vec::len),
    );
    while seen.len() < 300 {
        let most = rng.choice([1 << 10, 1 << 15, 1 << 19]).unwrap();
        let (expression, shapes) = gpu::tests::tiers::random_network(rng, most);
        let ones = |shape: &Vec<usize>| crate::Tensor::from_vec(vec![1f32; shape.iter().product()], shape).unwrap();
        let host: Vec<_> = shapes.iter().map(ones).collect();
        let there: Vec<_> = host.iter().map(|tensor| tensor.to(&device).unwrap()).collect();
        let [got, want] = [&there, &host].map(|tensors| {
            let inputs: Vec<_> = tensors.iter().map(|tensor| tensor as _).collect();
            crate::contract(&expression, &inputs).unwrap().to_vec::<f32>().unwrap()
        });
        assert!(got == want, "{expression} {shapes:?}");
        seen.insert((expression, shapes));
    }
    let built = super::pipeline::BUILT.with_borrow(Vec::len) - before;
    assert!(built <= 30, "{built} pipelines");
}

#[test]
fn shaders_translate_for_metal_and_dx12() {
    use naga::back::{hlsl, msl};
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    use crate::backend::gpu::print::wgsl;
    use crate::{Device, Formula, TensorDesc};

    let Some(device) = adapter().and_then(|_| Device::wgpu(0).ok()) else { return };
    let texts = [
        "Y[i,k] = gelu(sum[j](A[i,j] * A[k,j]))",
        "Y[j] = sum[i](sin(A[i,j]))",
        "Y[j,i] = A[i,j] * 2",
        "Y[i,j] = softmax[j](A[i,j])",
        "Y[i] = argmax[j](A[i,j])",
        "Y[i,j] = sum[k](softmax[k](where(k <= i, sum[j](A[i,j] * A[k,j]), -inf)) * A[k,j])",
        "Y[at[e]:i, j] = A[at[e], j] * e\n Z[i] = sum[j](Y[i,j] * A[i,j])",
    ];
    for (text, (dtype, specialize)) in
        texts.into_iter().flat_map(|text| [(text, (DType::F32, true)), (text, (DType::BF16, false))])
    {
        let descs = [
            ("A", TensorDesc::new(&[8192, 24], dtype).unwrap()),
            ("at", TensorDesc::new(&[5000], DType::I32).unwrap()),
        ];
        let formula = Formula::parse(text).unwrap().specialize(specialize);
        formula.plan(&descs[..1 + usize::from(text.contains("at["))], &device).unwrap();
    }
    let kernels = super::pipeline::BUILT.take();
    for kernel in &kernels {
        let source = wgsl::source(kernel, wgsl::Target { has_int64: false, unrolls: true });
        let module = naga::front::wgsl::parse_str(&source).unwrap();
        let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
        let options = msl::Options { lang_version: (2, 4), ..Default::default() };
        let metal = msl::write_string(&module, &info, &options, &Default::default()).unwrap().1.entry_point_names;
        let (options, pipeline) =
            (hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() }, Default::default());
        let dx12 = hlsl::Writer::new(String::new(), &options, &pipeline)
            .write(&module, &info, None)
            .unwrap()
            .entry_point_names;
        assert!(matches!((&metal[..], &dx12[..]), ([Ok(_)], [Ok(_)])), "{}: {metal:?}, {dx12:?}", kernel.name);
    }
    let names: std::collections::BTreeSet<_> = kernels.iter().map(|kernel| kernel.name).collect();
    assert!(names.len() >= 10 && names.contains("sweep"), "{names:?}");
}
