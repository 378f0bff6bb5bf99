//! Formulas whose matrix is made and reduced tile by tile: random ones against plain loops, and their corner cases.

use std::sync::atomic::{AtomicU64, Ordering};

use einfold::{DType, Device, Formula, Operand, Tensor, TensorDesc};
use fastrand::Rng;

use crate::devices::{device, devices, report, setting};
use crate::reference::{RandomSweep, Values};

fn doubles(tensor: &Tensor) -> Vec<f64> {
    tensor.to(&Device::cpu()).unwrap().cast(DType::F64).unwrap().to_vec().unwrap()
}

fn norm(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(|value| value * value).sum::<f64>().sqrt()
}

fn distance(got: &[f64], want: &[f64]) -> f64 {
    assert_eq!(got.len(), want.len());
    norm(got.iter().zip(want).map(|(got, want)| got - want))
}

/// Random numbers in a random layout, which may start off a vector's boundary.
fn random(shape: &[usize], dtype: DType, device: &Device, rng: &mut Rng) -> Tensor {
    let mut order: Vec<usize> = (0..shape.len()).collect();
    if rng.u8(..3) == 0 {
        rng.shuffle(&mut order);
    }
    let (mut strides, mut count, offset) = (vec![0; shape.len()], 1, usize::from(rng.u8(..10) == 0));
    for &axis in order.iter().rev() {
        (strides[axis], count) = (count as isize, count * shape[axis]);
    }
    // Dot products along the last axis then have about the size 1.
    let size = 3.0 / (shape[shape.len() - 1] as f64).powf(0.25).min(3.0);
    let flat =
        Tensor::from_vec((0..count + offset).map(|_| size * (rng.f64() - 0.5)).collect(), &[count + offset]).unwrap();
    flat.cast(dtype).unwrap().to(device).unwrap().as_strided(shape, &strides, offset).unwrap()
}

/// The results, and the printed plan. So small a matrix is quickly stored on a GPU, so there it gets too little memory for
/// that, if the formula can do with so little.
fn run(formula: &Formula, tensors: &[(&str, Tensor)], device: &Device) -> (Vec<Tensor>, String) {
    let descs: Vec<_> = tensors.iter().map(|(name, tensor)| (*name, tensor.desc())).collect();
    let plan = |limit: usize| formula.clone().specialize(false).memory_limit(limit).plan(&descs, device);
    let limit = tensors.iter().map(|tensor| tensor.1.desc().len()).sum::<usize>() * 4;
    let plan = (!device.is_cpu()).then(|| plan(limit).ok()).flatten().unwrap_or_else(|| plan(1 << 30).unwrap());
    (
        plan.run(&tensors.iter().map(|tensor| &tensor.1 as &dyn Operand).collect::<Vec<_>>(), &[]).unwrap(),
        plan.to_string(),
    )
}

/// Checks one case in value and in gradient, and tells whether its plan has a sweep.
fn check(seed: u64, device: &Device, most: usize) -> bool {
    let rng = &mut Rng::with_seed(seed);
    let case = RandomSweep::draw(rng, most);
    let dtypes = [(DType::F32, 2e-5), (DType::F64, 1e-12), (DType::BF16, 2e-2), (DType::F16, 3e-3)];
    let (dtype, tolerance) =
        dtypes[if device.to_string().starts_with("cuda") && rng.bool() { rng.usize(2..4) } else { rng.usize(..4) }];
    let mut tensors: Vec<_> =
        case.operands().into_iter().map(|(name, shape)| (name, random(&shape, dtype, device, rng))).collect();
    let values: Values = tensors.iter().map(|(name, tensor)| (*name, doubles(tensor))).collect();
    let formula = Formula::parse(&case.text()).unwrap().extent("g", case.extent('g'));
    let (results, plan) = run(&formula, &tensors, device);
    let (mut got, want) = (doubles(&results[0]), case.evaluate(&values));
    if case.selects() {
        got.iter_mut().zip(case.scores(&values)).for_each(|(got, scores)| *got = scores[*got as usize]);
    }
    let context = format!(
        "EINFOLD_TEST_SEED={seed}\n{formula}\n{tensors:?}",
        tensors = Vec::from_iter(tensors.iter().map(|it| (it.1.strides(), it.1.offset())))
    );
    let error = distance(&got, &want) / norm(want);
    assert!(error <= tolerance, "off by {error:e}: {context}\n{plan}");
    assert_eq!(results[0].to_bytes().unwrap(), run(&formula, &tensors, device).0[0].to_bytes().unwrap(), "{context}");

    if case.is_smooth() && rng.bool() {
        let gradient = formula.gradient(&values.keys().collect::<Vec<_>>()).unwrap();
        tensors.push(("Y'", random(results[0].shape(), dtype, device, rng)));
        let (cotangent, (gradients, plan)) = (doubles(&tensors[tensors.len() - 1].1), run(&gradient, &tensors, device));
        // The gradient in f64 must have the oracle's slope along a random direction, and the others must be near it.
        let exact = tensors.iter().map(|(name, it)| (*name, Tensor::from_vec(doubles(it), it.shape()).unwrap()));
        let exact: Vec<_> = run(&gradient, &exact.collect::<Vec<_>>(), &Device::cpu()).0.iter().map(doubles).collect();
        let direction: Vec<Vec<f64>> = exact.iter().map(|own| own.iter().map(|_| rng.f64() - 0.5).collect()).collect();
        let dot = |x: &[f64], y: &[f64]| x.iter().zip(y).map(|(x, y)| x * y).sum::<f64>();
        let loss = |step: f64| {
            let moved = values
                .iter()
                .zip(&direction)
                .map(|((name, own), by)| (*name, own.iter().zip(by).map(|(x, by)| x + step * by).collect()));
            dot(&case.evaluate(&moved.collect()), &cotangent)
        };
        let (slope, size) = ((loss(1e-5) - loss(-1e-5)) / 2e-5, norm(exact.concat()));
        assert!(
            (dot(&exact.concat(), &direction.concat()) - slope).abs() <= 1e-6 * size,
            "the gradient in f64: {context}"
        );
        for ((got, want), name) in gradients.iter().zip(&exact).zip(values.keys()) {
            let error = distance(&doubles(got), want) / (norm(want.iter().copied()) + 0.1 * size);
            assert!(error <= 2.0 * tolerance, "the gradient of {name} is off by {error:e}: {context}\n{plan}");
        }
    }
    plan.contains("sweep")
}

/// Runs `EINFOLD_TEST_CASES` cases, or else `usual`, from seed `EINFOLD_TEST_SEED` on.
fn agree(backend: &str, usual: u64) {
    let Some(device) = device(backend) else { return };
    let (first, cases) = (setting("EINFOLD_TEST_SEED").unwrap_or(0), setting("EINFOLD_TEST_CASES").unwrap_or(usual));
    let (next, swept) = (AtomicU64::new(first), AtomicU64::new(0));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&seed| seed < first + cases) {
            swept.fetch_add(
                check(seed, &device, if cfg!(debug_assertions) { 40_000 } else { 300_000 }).into(),
                Ordering::Relaxed,
            );
        }
    };
    let threads = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let swept = swept.into_inner();
    report(format_args!("of {cases} reductions of scores on {device}, {swept} were sweeps"));
    assert!(cases < 10 || 3 * swept >= cases, "too few cases were sweeps");
}

#[test]
fn cpu_agrees_with_plain_loops() {
    agree("cpu", 120);
}

#[test]
fn cuda_agrees_with_plain_loops() {
    agree("cuda", 60);
}

#[test]
fn wgpu_agrees_with_plain_loops() {
    agree("wgpu", 16);
}

#[test]
fn nan_infinities_and_ties_come_out_as_without_a_sweep() {
    const SIDES: [usize; 2] = [256, 2100];
    let (nan, inf) = (f32::NAN, f32::INFINITY);
    // Every score is 8, and each row adds the first value to it, but in two columns the second.
    let rows = [[0.0, 0.0], [0.0, nan], [0.0, inf], [-inf, -inf], [-inf, 1.0], [-1e30, -1e30], [0.0, 2.0]];
    let [usual, odd] = [0, 1].map(|kind| (0..SIDES[0]).map(|row| rows[row % rows.len()][kind]).collect());
    let is_odd = (0..SIDES[1]).map(|column| f32::from([77, 1900].contains(&column))).collect();
    let vectors = [("usual", usual), ("odd", odd), ("mark", is_odd)];
    let vectors =
        vectors.map(|(name, all): (_, Vec<f32>)| (name, Tensor::from_vec(all.clone(), &[all.len()]).unwrap()));
    let spread = f64::ln(SIDES[1] as f64);
    let (nan, inf, peaked) = (f64::NAN, f64::INFINITY, 8.0 + f64::ln(2098.0 + 2.0 * f64::exp(2.0)));
    let spelled = "m[r] = max[c](S[r,c]); Y[r] = log(sum[c](exp(S[r,c] - m[r]))) + m[r]";
    let cases = [
        ("Y[r] = logsumexp[c](S[r,c])", [8.0 + spread, nan, inf, -inf, 9.0 + f64::ln(2.0), -1e30, peaked]),
        (spelled, [8.0 + spread, nan, nan, nan, 9.0 + f64::ln(2.0), -1e30, peaked]),
        ("Y[r,j] = sum[c](softmax[c](S[r,c]) * K[c,j])", [0.5, nan, nan, nan, 0.5, 0.5, 0.5]),
        ("Y[r] = max[c](S[r,c])", [8.0, nan, inf, -inf, 9.0, -1e30, 10.0]),
        ("Y[r] = argmax[c](S[r,c])", [0.0, 77.0, 77.0, 0.0, 77.0, 0.0, 77.0]),
    ];
    for (device, dtype) in
        devices().into_iter().flat_map(|device| [(device.clone(), DType::F32), (device, DType::BF16)])
    {
        let halves = |count: usize| Tensor::from_vec(vec![0.5f32; 32 * count], &[count, 32]).unwrap();
        let tensors = [("Q", halves(SIDES[0])), ("K", halves(SIDES[1]))].into_iter().chain(vectors.clone());
        let tensors: Vec<_> = tensors.map(|(name, it)| (name, it.cast(dtype).unwrap().to(&device).unwrap())).collect();
        for (ending, want) in cases {
            let formula = Formula::parse(&format!(
                "S[r,c] = sum[d](Q[r,d] * K[c,d]) + where(mark[c] > 0, odd[r], usual[r]); {ending}"
            ))
            .unwrap();
            let (results, plan) = run(&formula, &tensors, &device);
            let got = doubles(&results[0]);
            let tolerance = if dtype == DType::F32 { 1e-5 } else { 1e-2 };
            let agrees = |(got, want): (&f64, &f64)| {
                got == want || (got.is_nan() && want.is_nan()) || (got / want - 1.0).abs() < tolerance
            };
            let firsts: Vec<f64> = got.iter().step_by(got.len() / SIDES[0]).copied().collect();
            assert!(
                plan.contains("sweep") && firsts.iter().zip(want.iter().cycle()).all(agrees),
                "{:?}\n{plan}",
                &firsts[..7]
            );
        }
    }
}

#[test]
fn attention_and_its_gradients_store_no_scores_and_skip_masked_tiles() {
    let text = "S[h,q,k] = sum[d](Q[h,q,d] * K[h,k,d]) * 0.125
        O[h,q,d] = sum[k](softmax[k](where(k <= q, S[h,q,k], -inf)) * V[h,k,d])";
    let spelled = "S[h,q,k] = where(k <= q, sum[d](Q[h,q,d] * K[h,k,d]), -inf)
        E[h,q,k] = exp(S[h,q,k] - max[k](S[h,q,k])); O[h,q,d] = sum[k](E[h,q,k] * V[h,k,d]) / sum[k](E[h,q,k])";
    let (desc, products) = (TensorDesc::new(&[16, 4096, 64], DType::BF16).unwrap(), 16.0 * 4096f64.powi(2) * 64.0);
    let descs = ["Q", "K", "V", "O'"].map(|name| (name, desc.clone()));
    for device in devices() {
        let plan =
            |formula: Formula, count: usize| formula.memory_limit(64 << 20).plan(&descs[..count], &device).unwrap();
        for text in [text, spelled] {
            let forward = plan(Formula::parse(text).unwrap(), 3);
            assert!(forward.to_string().matches('→').count() == 2 && forward.flops() < 2.2 * products, "{forward}");
        }
        let backward = plan(Formula::parse(text).unwrap().gradient(&["Q", "K", "V"]).unwrap(), 4);
        assert!(backward.slices() == 1 && backward.flops() < 12.5 * products, "{backward}");
    }
}

/// Nearly equal terms round the same way at each step, and the peak rises all along a row. On a card, the rows are so
/// many that none is split.
#[test]
fn long_rows_keep_their_accuracy() {
    const COLUMNS: usize = 1_100_001;
    for device in devices().into_iter().filter(|it| !it.is_cpu()) {
        let (rows, cases) = match device.description().contains("software") {
            true => (16, &[(DType::F32, 2)][..]),
            false => (17_000, &[(DType::F32, 2), (DType::F32, 16), (DType::F16, 16)][..]),
        };
        for &(dtype, width) in cases {
            let ramp = |top: f64| {
                let values = (0..COLUMNS * width).map(|at| top * (0.7 + 0.3 * (at / width) as f64 / COLUMNS as f64));
                Tensor::from_vec(values.collect(), &[COLUMNS, width]).unwrap().cast(dtype).unwrap().to(&device).unwrap()
            };
            let queries = Tensor::ones(&[rows, width], dtype, &device).unwrap();
            let tensors = [("Q", queries), ("K", ramp(2.0 / width as f64)), ("V", ramp(0.0625))];
            let [keys, values] = [1, 2].map(|at| doubles(&tensors[at].1));
            let sum = |term: fn(f64, f64) -> f64| {
                (0..COLUMNS).map(|k| term(width as f64 * keys[k * width], values[k * width])).sum::<f64>()
            };
            let powers = sum(|s, _| s.exp());
            for (ending, operands, want) in [
                ("O[q,d] = sum[k](softmax[k](S[q,k]) * V[k,d])", 3, sum(|s, v| s.exp() * v) / powers),
                ("O[q,d] = sum[k](tanh(S[q,k]) * V[k,d])", 3, sum(|s, v| s.tanh() * v)),
                ("O[q] = mean[k](exp(S[q,k]))", 2, powers / COLUMNS as f64),
            ] {
                let formula = Formula::parse(&format!("S[q,k] = sum[e](Q[q,e] * K[k,e]); {ending}")).unwrap();
                let (results, plan) = run(&formula, &tensors[..operands], &device);
                let errors = doubles(&results[0]).into_iter().map(|got| (got / want - 1.0).abs());
                let error = errors.max_by(f64::total_cmp).unwrap();
                let tolerance = if dtype == DType::F32 { 1e-4 } else { 1.2e-3 };
                assert!(error <= tolerance, "off by {error:e} in {dtype}: {ending}\n{plan}");
                // Without a softmax, two products in slices may be faster.
                assert!(plan.contains("sweep") || !ending.contains("softmax"), "{plan}");
            }
        }
    }
}

#[test]
fn a_function_of_several_products_agrees_with_the_cpu() {
    let formula =
        Formula::parse("Y[b,t,f] = silu(sum[m](X[b,t,m] * G[m,f])) * sum[m](X[b,t,m] * U[f,m]) + c[f]").unwrap();
    for (device, seed) in
        devices().into_iter().filter(|it| !it.is_cpu()).flat_map(|it| (0..4).map(move |seed| (it.clone(), seed)))
    {
        let (rng, [t, f, m]) = (&mut Rng::with_seed(seed), [[300, 520, 64], [40, 333, 300]][seed as usize % 2]);
        let shapes = [("X", vec![2, t, m]), ("G", vec![m, f]), ("U", vec![f, m]), ("c", vec![f])];
        let tensors = shapes.map(|(name, shape)| (name, random(&shape, DType::F16, &device, rng)));
        let exact = tensors.clone().map(|(name, it)| (name, Tensor::from_vec(doubles(&it), it.shape()).unwrap()));
        let ((got, plan), want) =
            (run(&formula, &tensors, &device), doubles(&run(&formula, &exact, &Device::cpu()).0[0]));
        assert!(distance(&doubles(&got[0]), &want) <= 1e-3 * norm(want), "{plan}");
        // Two launches may be cheaper for the smaller shape, or for other strides.
        assert!(seed > 0 || plan.contains("tc-sweep") == device.description().contains("sm_90"), "{plan}");
    }
}

#[test]
fn usual_masks_and_losses_store_no_matrix() {
    let attention = |mask: &str| format!("O[i,d] = sum[j](softmax[j](where({mask}, S[i,j], -inf)) * X[j,d])");
    let endings = [
        attention("(j <= i) & keep[j]"),
        attention("(j <= i) & (i - j < window)"),
        attention("(j < length[i]) | (i == j)"),
        "loss = mean[i](logsumexp[j](S[i,j]) - S[i,i])".into(),
        "loss = sum[i,j](sigmoid(S[i,j]))".into(),
    ];
    let (count, rng) = (600, &mut Rng::with_seed(3));
    let x = Tensor::from_vec((0..count * 16).map(|_| rng.f32() - 0.5).collect(), &[count, 16]).unwrap();
    let keep = Tensor::from_vec((0..count).map(|at| at % 7 != 3).collect(), &[count]).unwrap();
    let length = Tensor::from_vec((0..count).map(|at| [5, 300, -1, 1i64 << 40][at % 4]).collect(), &[count]).unwrap();
    let (values, dot) = (doubles(&x), |x: &[f64], y: &[f64]| x.iter().zip(y).map(|(x, y)| x * y).sum::<f64>());
    let (rows, lengths): (Vec<_>, _) = (values.chunks(16).collect(), length.to_vec::<i64>().unwrap());
    let power = |i: usize, j: usize| dot(rows[i], rows[j]).exp();
    let attend = |mask: &dyn Fn(usize, usize) -> bool| {
        let sum = |i: usize, value: &dyn Fn(usize) -> f64| {
            (0..count).filter(|&j| mask(i, j)).map(|j| power(i, j) * value(j)).sum::<f64>()
        };
        (0..count).step_by(50).map(|i| sum(i + i % 3, &|j| rows[j][0]) / sum(i + i % 3, &|_| 1.0)).collect::<Vec<_>>()
    };
    let total = |term: &dyn Fn(usize) -> f64| (0..count).map(term).sum::<f64>();
    let wanted = [
        attend(&|i, j| j <= i && j % 7 != 3),
        attend(&|i, j| j <= i && i - j < 40),
        attend(&|i, j| (j as i64) < lengths[i] || i == j),
        vec![total(&|i| (total(&|j| power(i, j)) / power(i, i)).ln()) / count as f64],
        vec![total(&|i| total(&|j| 1.0 / (1.0 + 1.0 / power(i, j))))],
    ];
    for (ending, want) in endings.iter().zip(wanted) {
        let mut formula = Formula::parse(&format!("S[i,j] = sum[d](X[i,d] * X[j,d]); {ending}")).unwrap();
        let numbers = Vec::from_iter(ending.contains("window").then_some(("window", 40.into())));
        formula = numbers.iter().fold(formula, |formula, number| formula.number(number.0, DType::I64));
        for device in devices() {
            let given = [("X", &x), ("keep", &keep), ("length", &length)]
                .into_iter()
                .filter(|it| it.0 == "X" || ending.contains(it.0));
            let (descs, tensors): (Vec<_>, Vec<_>) =
                given.map(|(name, it)| ((name, it.desc()), it.to(&device).unwrap())).unzip();
            let limit = if device.is_cpu() { 1 << 20 } else { 200_000 };
            let plan = formula.clone().memory_limit(limit).plan(&descs, &device).unwrap();
            let got =
                doubles(&plan.run(&Vec::from_iter(tensors.iter().map(|it| it as &dyn Operand)), &numbers).unwrap()[0]);
            let got: Vec<f64> = (0..count).step_by(50).filter_map(|i| got.get(16 * (i + i % 3)).copied()).collect();
            let text = plan.to_string();
            assert!(
                text.contains("sweep")
                    && !text.contains("600×600")
                    && distance(&got, &want) <= 1e-4 * norm(want.clone()),
                "{ending}\n{text}"
            );
        }
    }
}
