//! Sliced plans against the oracle: memory limits, constants and rescaling, on each backend.

use einfold::{DType, Device, Einsum, Error, Operand, Semiring, Tensor, TensorDesc};

use crate::devices::devices;
use crate::reference::{Array, Case, Dice, Fill, Oracle};

/// Random operands on a device, and the right answer.
pub struct Problem {
    pub einsum: Einsum,
    pub tensors: Vec<Tensor>,
    pub oracle: Oracle,
}

impl Problem {
    pub fn new(expression: &str, shapes: &[&[usize]], dtype: DType, device: &Device) -> Problem {
        let mut rng = fastrand::Rng::with_seed(5);
        let arrays: Vec<Array> =
            shapes.iter().map(|shape| Array::dense(shape, dtype, Fill::Random, &mut rng)).collect();
        let tensors = arrays.iter().map(|array| array.to(device).unwrap()).collect();
        Problem { einsum: Einsum::parse(expression).unwrap(), tensors, oracle: Oracle::new(expression, &arrays) }
    }

    pub fn descs(&self) -> Vec<TensorDesc> {
        self.tensors.iter().map(Tensor::desc).collect()
    }

    pub fn inputs(&self) -> Vec<&dyn Operand> {
        self.tensors.iter().map(|tensor| tensor as &dyn Operand).collect()
    }
}

#[test]
fn random_cases_agree_with_the_oracle_when_sliced() {
    for device in devices() {
        let cases = if device.is_cpu() { 600 } else { 16 };
        let cases = crate::devices::setting("EINFOLD_TEST_CASES").unwrap_or(cases);
        let mut sliced = 0;
        for seed in 0..cases {
            let mut dice = Dice::new(seed, &[]);
            let case = Case::draw(&mut dice, 1 << 12);
            let (limit, slices) = (dice.pick(&[64, 400, 3000, 1 << 30]), dice.pick(&[1, 3, 10, 40]));
            let verdict = case.check(&device, |einsum| einsum.memory_limit(limit).min_slices(slices));
            if let Some(plan) = verdict.unwrap_or_else(|fault| panic!("seed {seed} on {device}: {fault}")) {
                assert!(plan.peak_memory() <= limit);
                sliced += u64::from(plan.slices() > 1);
            }
        }
        assert!(sliced > cases / 4, "only {sliced} cases were sliced");
    }
}

#[test]
fn a_limit_that_cannot_be_met_names_one_that_can() {
    for device in devices() {
        let problem = Problem::new("ab,bc,cd,da,ac,bd->", &[&[3, 3][..]; 6], DType::F32, &device);
        let plan = |limit| problem.einsum.clone().memory_limit(limit).plan(&problem.descs(), &device);
        let Err(Error::MemoryLimit { limit: 0, needed, .. }) = plan(0) else { panic!("{:?}", plan(0)) };
        problem.oracle.check(&plan(needed).unwrap().run(&problem.inputs()).unwrap()).unwrap();
    }
}

#[test]
fn with_no_limit_given_half_the_devices_memory_is_the_limit() {
    let (device, descs) = (Device::cpu(), vec![TensorDesc::new(&[2048; 3], DType::F64).unwrap(); 4]);
    let einsum = Einsum::parse("abc,cfd,dbe,efa->").unwrap();
    let (plan, half) = (einsum.plan(&descs, &device).unwrap(), device.total_memory() / 2);
    assert!(plan.slices() > 1 && plan.peak_memory() <= half);
    assert_eq!(plan.order(), einsum.memory_limit(half).plan(&descs, &device).unwrap().order());
}

#[test]
fn thousands_of_slices_add_up_in_levels_and_f16_in_f32() {
    for device in devices() {
        // 2,048 is where f16 stops counting, and 2^24 is where f32 does.
        for (dtype, first) in
            [(DType::F16, 2048.0), (DType::F32, 2f32.powi(24))].into_iter().filter(|c| device.supports(c.0))
        {
            let values = (0..3072).map(|at| if at == 0 { first } else { f32::from(at >= 1024) });
            let encode = |values: &mut dyn Iterator<Item = f32>| -> Vec<u8> {
                match dtype {
                    DType::F16 => values.flat_map(|value| half::f16::from_f32(value).to_ne_bytes()).collect(),
                    _ => values.flat_map(f32::to_ne_bytes).collect(),
                }
            };
            let x = Tensor::from_bytes(&encode(&mut values.clone()), &[3072], dtype).unwrap().to(&device).unwrap();
            let plan = Einsum::parse("i->").unwrap().min_slices(3072).plan(&[x.desc()], &device).unwrap();
            assert_eq!(plan.slices(), 3072);
            assert_eq!(plan.run(&[&x]).unwrap().to_bytes().unwrap(), encode(&mut [first + 2048.0].into_iter()));
        }
    }
}

#[test]
fn a_log_sum_exp_of_many_slices_keeps_growing() {
    for (device, count) in devices().into_iter().flat_map(|device| [17, 33, 64, 1000].map(|n| (device.clone(), n))) {
        for level in [0.0, 1e5] {
            let values: Vec<f32> = (0..2 * count).map(|at| level + (at % 3) as f32).collect();
            let x = Tensor::from_vec(values.clone(), &[2, count]).unwrap().to(&device).unwrap();
            let einsum = Einsum::parse("ij->").unwrap().semiring(Semiring::LogSumExp).min_slices(2 * count as u64);
            let plan = einsum.plan(&[x.desc()], &device).unwrap();
            assert_eq!(plan.slices(), 2 * count as u64);
            let want = values.iter().map(|&value| f64::from(value - level).exp()).sum::<f64>().ln();
            for result in [plan.run(&[&x]), plan.job(&[&x]).devices(&[device.clone(), Device::cpu()]).run()] {
                let got = f64::from(result.unwrap().to_vec::<f32>().unwrap()[0] - level);
                assert!((got - want).abs() < 1e-4 + 1e-6 * f64::from(level), "{got} for {want} on {device}");
            }
        }
    }
}

#[test]
fn slices_merge_in_any_semiring() {
    for device in devices() {
        let problem = Problem::new("ab,bc,cd->ad", &[&[3, 7], &[7, 9], &[9, 5]], DType::F32, &device);
        for semiring in [Semiring::MaxPlus, Semiring::MinPlus, Semiring::LogSumExp] {
            let plan =
                |slices| problem.einsum.clone().semiring(semiring).min_slices(slices).plan(&problem.descs(), &device);
            let (inputs, sliced) = (problem.inputs(), plan(40).unwrap());
            let whole = plan(1).unwrap().run(&inputs).unwrap().to_vec::<f32>().unwrap();
            for result in [sliced.run(&inputs), sliced.job(&inputs).devices(&[device.clone(), Device::cpu()]).run()] {
                let result = result.unwrap().to_vec::<f32>().unwrap();
                assert!(result.iter().zip(&whole).all(|(a, b)| (a - b).abs() < 1e-4), "{result:?} {whole:?}");
            }
        }
    }
}

#[test]
fn work_that_no_sliced_label_touches_is_done_once() {
    for device in devices() {
        let problem = Problem::new("(ab,bc),cd->ad", &[&[4, 30], &[30, 4], &[4, 1001]], DType::F32, &device);
        let plan = |einsum: Einsum| einsum.plan(&problem.descs(), &device).unwrap();
        let (whole, sliced) = (plan(problem.einsum.clone()), plan(problem.einsum.clone().max_elements(16)));
        assert!(sliced.slices() == 1001 && sliced.flops() <= whole.flops(), "{whole}\n{sliced}");
        problem.oracle.check(&sliced.run(&problem.inputs()).unwrap()).unwrap();
    }
}

#[test]
fn constants_are_folded_and_steer_the_order() {
    for device in devices() {
        let problem = Problem::new("ab,bc,cd,d->a", &[&[20, 20], &[20, 20], &[20, 20], &[20]], DType::F32, &device);
        let tensors = &problem.tensors;
        let einsum = (0..3).fold(problem.einsum.clone(), |einsum, at| einsum.constant(at, &tensors[at]));
        let plan = einsum.plan(&[tensors[3].desc()], &device).unwrap();
        assert_eq!(plan.flops(), 2.0 * 20.0 * 20.0);
        assert_eq!(einsum.result_desc(&[tensors[3].desc()]).unwrap(), plan.output_desc());
        assert!(plan.order().ssa_path()[2].contains(&3));
        problem.oracle.check(&plan.run(&[&tensors[3]]).unwrap()).unwrap();
        assert!(matches!(plan.run(&problem.inputs()), Err(Error::InputCount { expected: 1, .. })));
        assert!(einsum.clone().constant(4, &tensors[0]).plan(&[], &device).is_err());
        let all = einsum.constant(3, &tensors[3]).min_slices(3).plan(&[], &device).unwrap();
        problem.oracle.check(&all.run(&[]).unwrap()).unwrap();
    }
}

#[test]
fn any_operands_may_be_constants() {
    let shapes: [&[usize]; 5] = [&[3, 3, 2], &[3, 4, 1], &[4, 5], &[5, 2, 3], &[]];
    let problem = Problem::new("aax,abe,bc,cze,->ea", &shapes, DType::C64, &Device::cpu());
    for chosen in 0..32 {
        let (fixed, varying): (Vec<usize>, Vec<usize>) = (0..5).partition(|at| chosen >> at & 1 == 1);
        let einsum = fixed.iter().fold(problem.einsum.clone(), |einsum, &at| einsum.constant(at, &problem.tensors[at]));
        let descs: Vec<_> = varying.iter().map(|&at| problem.tensors[at].desc()).collect();
        let inputs: Vec<_> = varying.iter().map(|&at| problem.inputs()[at]).collect();
        let plan = einsum.min_slices(chosen % 4).plan(&descs, &Device::cpu()).unwrap();
        problem.oracle.check(&plan.run(&inputs).unwrap()).unwrap();
    }
}

/// The trace of the product of `count` copies of `matrix`, as a mantissa and a power of two.
fn rescaled_trace(matrix: &Tensor, count: i64, slices: u64) -> (Tensor, i64) {
    let ring: Vec<[i64; 2]> = (0..count).map(|at| [at, (at + 1) % count]).collect();
    let einsum = Einsum::from_labels(&ring, None).unwrap().rescale(true).min_slices(slices);
    let plan = einsum.plan(&vec![matrix.desc(); ring.len()], matrix.device()).unwrap();
    let inputs = vec![matrix as &dyn Operand; ring.len()];
    assert!(plan.slices() >= slices && plan.run(&inputs).is_err());
    plan.job(&inputs).run_rescaled().unwrap()
}

#[test]
fn rescaling_reaches_far_outside_the_dtype() {
    for device in devices() {
        for slices in [1, 4] {
            // The eigenvalues are 1e-3·i and 0, so the trace is 1e-60; and some slices are zero.
            let values = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1e-3].map(f32::to_ne_bytes);
            let matrix = Tensor::from_bytes(values.as_flattened(), &[2, 2], DType::C64).unwrap().to(&device).unwrap();
            let (mantissa, exponent) = rescaled_trace(&matrix, 20, slices);
            let mantissa = f32::from_ne_bytes(mantissa.to_bytes().unwrap()[..4].try_into().unwrap());
            assert!((f64::from(mantissa) * 2f64.powi(exponent as i32) / 1e-60 - 1.0).abs() < 1e-5, "{mantissa}");

            // The eigenvalues are 1e10 and 2e9, so the trace is 1e400.
            let matrix = Tensor::from_vec(vec![6e9f32, 4e9, 4e9, 6e9], &[2, 2]).unwrap().to(&device).unwrap();
            let (mantissa, exponent) = rescaled_trace(&matrix, 40, slices);
            let log = f64::from(mantissa.to_vec::<f32>().unwrap()[0]).log10() + exponent as f64 * 2f64.log10();
            assert!((log - 400.0).abs() < 1e-5, "{log}");
        }
    }
    let integers = TensorDesc::new(&[2], DType::I32).unwrap();
    let refusal = Einsum::parse("i->").unwrap().rescale(true).plan(&[integers], &Device::cpu());
    assert!(matches!(refusal, Err(Error::UnsupportedDType { .. })));
}

#[test]
fn rescaling_takes_the_largest_numbers_and_spares_the_neighbours_of_infinity_and_nan() {
    for (device, slices) in devices().into_iter().flat_map(|device| [(device.clone(), 1), (device, 2)]) {
        let run = |expression: &str, values: [f64; 4], dtype: DType| {
            let rank = [4 / (1 + usize::from(dtype.is_complex()))];
            let real = if [DType::F32, DType::C64].contains(&dtype) { DType::F32 } else { DType::F64 };
            let parts = Tensor::from_vec(values.to_vec(), &[4]).unwrap().cast(real).unwrap();
            let x = Tensor::from_bytes(&parts.to_bytes().unwrap(), &rank, dtype).unwrap().to(&device).unwrap();
            let two = Tensor::from_vec(vec![2.0f32; rank[0]], &rank).unwrap().to(&device).unwrap();
            let einsum = Einsum::parse(expression).unwrap().rescale(true).min_slices(slices);
            let plan = einsum.plan(&[x.desc(), two.desc(), two.desc()], &device).unwrap();
            let (mantissa, exponent) = plan.job(&[&x, &two, &two]).run_rescaled().unwrap();
            let bytes = mantissa.cast(if dtype.is_complex() { DType::C128 } else { DType::F64 }).unwrap().to_bytes();
            let log = |part: &[u8]| f64::from_ne_bytes(part.try_into().unwrap()).log2() + exponent as f64;
            bytes.unwrap().chunks(8).map(log).collect::<Vec<f64>>()
        };
        let near = |got: f64, want: f64| assert!((got - want).abs() < 1e-5, "{got} for {want} on {device}");
        for (dtype, top) in [DType::F32, DType::C64]
            .map(|dtype| (dtype, f64::from(f32::MAX)))
            .into_iter()
            .chain([DType::F64, DType::C128].map(|dtype| (dtype, f64::MAX)))
        {
            near(run("i,i,i->", [top; 4], dtype)[0], top.log2() + if dtype.is_complex() { 3.0 } else { 4.0 });
            for special in [f64::INFINITY, f64::NAN] {
                let got = run("i,i,i->i", [1.0, 8.0, special, 1.0], dtype);
                near(got[0], 2.0);
                near(got[1], 5.0);
                assert!(got[2].is_nan() || (got[2] == special && special.is_infinite()), "{got:?} on {device}");
            }
        }
    }
}

#[test]
fn a_rescaled_open_result_is_the_plain_one() {
    let problem = Problem::new("ab,bcx,cd->da", &[&[5, 7], &[7, 3, 2], &[3, 9]], DType::F64, &Device::cpu());
    let plan = problem.einsum.clone().rescale(true).max_elements(8).plan(&problem.descs(), &Device::cpu()).unwrap();
    let (mantissa, exponent) = plan.job(&problem.inputs()).run_rescaled().unwrap();
    let values = mantissa.to_vec::<f64>().unwrap().iter().map(|value| value * 2f64.powi(exponent as i32)).collect();
    problem.oracle.check(&Tensor::from_vec(values, &[9, 5]).unwrap()).unwrap();
}
