//! What the planner makes of a formula: its order, its sharing, its steps and its memory.

use einfold::{DType, Device, Formula, FormulaPlan, Operand, Tensor, TensorDesc};

use crate::devices::devices;
use crate::reference::{Array, Fill};

const ATTENTION: &str = "
    S[h,q,k] = sum[d](Q[h,q,d] * K[h,k,d]) * 0.125
    P[h,q,k] = softmax[k](where(k <= q, S[h,q,k], -inf))
    O[h,q,d] = sum[k](P[h,q,k] * V[h,k,d])";

fn plan(text: &str, shapes: &[(&str, &[usize])]) -> FormulaPlan {
    let descs: Vec<_> =
        shapes.iter().map(|(name, shape)| (*name, TensorDesc::new(shape, DType::F32).unwrap())).collect();
    Formula::parse(text).unwrap().plan(&descs, &Device::cpu()).unwrap()
}

fn steps(plan: &FormulaPlan) -> usize {
    plan.to_string().matches('→').count() - 1
}

#[test]
fn products_are_ordered_across_statements_and_shared_under_other_indices() {
    let (square, product) = (&[300, 300][..], 2.0 * 300f64.powi(3));
    let chain =
        plan("T[i,j] = sum[k](A[i,k] * A[k,j]) / 2; y[i] = sum[k](T[i,k] * x[k])", &[("A", square), ("x", &[300])]);
    assert_eq!(chain.flops(), 4.0 * 300.0 * 300.0, "{chain}");
    let twice =
        plan("Y[i,j] = exp(sum[k](A[i,k] * B[k,j])) + sum[m](A[j,m] * B[m,i])", &[("A", square), ("B", square)]);
    assert!(twice.flops() < 1.1 * product, "{twice}");
}

#[test]
fn functions_and_sums_join_the_steps_of_their_products() {
    let shapes = [("A", &[300, 300][..]), ("B", &[300, 300]), ("c", &[300])];
    let layer = plan("H[i,j] = sum[k](A[i,k] * B[k,j]) + c[j]; Y[i,j] = gelu(H[i,j]) * (j <= i)", &shapes);
    assert!(steps(&layer) == 1 && layer.to_string().contains("{H, Y}"), "{layer}");
    let sums = plan("Y[i,j] = sum[k](A[i,k] * B[k,j] - B[i,k] * A[k,j]) + sum[k](A[k,i] * A[k,j]) * c[j]", &shapes);
    assert_eq!(steps(&sums), 3, "{sums}");
}

/// Checks that a formula gives the same within `limit` bytes as with no limit, on each device.
fn keeps_limit(formula: &Formula, shapes: &[(&str, &[usize])], limit: usize) {
    let mut rng = fastrand::Rng::with_seed(1);
    let arrays: Vec<Array> = shapes.iter().map(|it| Array::dense(it.1, DType::F32, Fill::Random, &mut rng)).collect();
    let run = |formula: &Formula, device: &Device| {
        let tensors: Vec<Tensor> = arrays.iter().map(|array| array.to(device).unwrap()).collect();
        let descs: Vec<_> = shapes.iter().zip(&tensors).map(|(shape, tensor)| (shape.0, tensor.desc())).collect();
        let plan = formula.plan(&descs, device).unwrap();
        let results = plan.run(&tensors.iter().map(|tensor| tensor as &dyn Operand).collect::<Vec<_>>(), &[]).unwrap();
        (results.iter().flat_map(|result| result.to_vec::<f32>().unwrap()).collect::<Vec<_>>(), plan)
    };
    let (want, _) = run(formula, &Device::cpu());
    let scale = want.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
    for device in devices() {
        let (got, plan) = run(&formula.clone().memory_limit(limit), &device);
        assert!(plan.peak_memory() <= limit, "{plan}");
        assert!(got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= 1e-4 * scale), "{formula}\n{plan}");
    }
}

#[test]
fn attention_and_its_gradients_keep_a_limit_far_below_their_scores() {
    let (attention, shape) = (Formula::parse(ATTENTION).unwrap(), &[2, 300, 8][..]);
    let shapes = [("Q", shape), ("K", shape), ("V", shape), ("O'", shape)];
    keeps_limit(&attention, &shapes[..3], 200_000);
    keeps_limit(&attention.gradient(&["Q", "K", "V"]).unwrap(), &shapes, 300_000);
}

#[test]
fn the_limit_holds_through_transposed_reads_and_totals_in_the_middle() {
    let energy = "g[i,a,j,b] = sum[p](L[p,i,a] * L[p,j,b]); gap[i,a] = abs(e[i,a]) + 1
        energy = sum[i,a,j,b](g[i,a,j,b] * (2 * g[i,a,j,b] - g[i,b,j,a]) / (gap[i,a] + gap[j,b]))";
    keeps_limit(&Formula::parse(energy).unwrap(), &[("L", &[5, 12, 30]), ("e", &[12, 30])], 150_000);
    let shares = "E[i,j] = exp(sum[d](X[i,d] * X[j,d])); y[i] = max[j](E[i,j] + E[j,i]) / sum[i,j](E[i,j])";
    keeps_limit(&Formula::parse(shares).unwrap(), &[("X", &[400, 6])], 150_000);
}

/// Checks that `text` gives what it gives with `plain` in place of `special`, on each device. Returns the two CPU plans.
fn agrees_with_variant(text: &str, [special, plain]: [&str; 2], shapes: &[(&str, &[usize])]) -> [FormulaPlan; 2] {
    let mut rng = fastrand::Rng::with_seed(2);
    let arrays: Vec<Array> = shapes.iter().map(|it| Array::dense(it.1, DType::F32, Fill::Random, &mut rng)).collect();
    let run = |text: &str, device: &Device| {
        let tensors: Vec<Tensor> = arrays.iter().map(|array| array.to(device).unwrap()).collect();
        let named: Vec<_> = shapes.iter().zip(&tensors).map(|(it, tensor)| (it.0, tensor as &dyn Operand)).collect();
        Formula::parse(text).unwrap().run(&named, &[]).unwrap()[0].to_vec::<f32>().unwrap()
    };
    let variant = text.replace(special, plain);
    let want = run(&variant, &Device::cpu());
    for device in devices() {
        let is_near = |(got, want): (&f32, &f32)| (got - want).abs() <= 1e-4 * (1.0 + want.abs());
        assert!(run(text, &device).iter().zip(&want).all(is_near), "{text} on {device}");
    }
    [plan(text, shapes), plan(&variant, shapes)]
}

#[test]
fn masked_work_is_skipped_and_no_other() {
    let shapes = [("Q", &[2, 333, 4][..]), ("K", &[2, 400, 4]), ("V", &[2, 400, 4])];
    // The planner cannot see through a sine, so the variant does all the work.
    let hidden = ["(k", "(sin(0 * q) + k"];
    for (weights, most) in [
        ("softmax[k](where((k <= q), S[h,q,k], -inf))", 0.6),
        ("softmax[k](where((k > q + 1) | (q - 70 > k), -inf, S[h,q,k]) * 2)", 0.6),
        ("exp(S[h,q,k]) * (k >= q + 63)", 0.7),
        ("where((k <= q), S[h,q,k], 1)", 1.0),
        ("exp(where((k <= q), S[h,q,k], 0))", 1.0),
    ] {
        let text = format!("S[h,q,k] = sum[d](Q[h,q,d] * K[h,k,d]); O[h,q,d] = sum[k]({weights} * V[h,k,d])");
        let [masked, whole] = agrees_with_variant(&text, hidden, &shapes);
        let share = masked.flops() / whole.flops();
        assert!(share <= 1.1 * most && (most < 1.0 || share > 0.8), "{weights}\n{masked}");
    }
}

#[test]
fn the_cpu_keeps_a_large_intermediate_in_blocks_on_any_threads() {
    // A sweep computes in one dtype, so the cast rules it out.
    let formula = Formula::parse("best[n] = argmin[c](f64(sum[d](X[n,d] * C[c,d])))").unwrap();
    let (count, centres) = (12_001, 400);
    // Each point is one of the centres, negated. All lie on the unit circle, so that centre is its best.
    let circle = |at: usize, sign: f32| {
        [0.0, 0.25].map(|turn| sign * ((at as f32 / 400.0 + turn) * std::f32::consts::TAU).sin())
    };
    let x = Tensor::from_vec((0..count).flat_map(|at| circle(at * 7 % centres, -1.0)).collect(), &[count, 2]).unwrap();
    let c = Tensor::from_vec((0..centres).flat_map(|at| circle(at, 1.0)).collect(), &[centres, 2]).unwrap();
    for threads in [1, 3] {
        let plan =
            formula.plan(&[("X", x.desc()), ("C", c.desc())], &Device::cpu_with_threads(threads).unwrap()).unwrap();
        assert!(plan.to_string().contains("blocks, each in a core's cache"), "{plan}");
        let best = plan.run(&[&x, &c], &[]).unwrap()[0].to_vec::<i64>().unwrap();
        assert!(best.into_iter().eq((0..count).map(|at| (at * 7 % centres) as i64)));
    }
}
