//! The faster ways to run computed subscripts, at sizes at which the planner takes them. All sums are of whole numbers.

use einfold::{DType, Device, Error, Formula, FormulaPlan, Operand, Tensor};

use super::subscripts::{run, vector, whole};
use crate::devices::{devices, is_alone};

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.cast(DType::F32).unwrap().to_vec().unwrap()
}

fn positions(shape: &[usize], mut each: impl FnMut() -> i32) -> Tensor {
    Tensor::from_vec((0..shape.iter().product()).map(|_| each()).collect(), shape).unwrap()
}

fn plan(formula: &Formula, tensors: &[(&str, &Tensor)], device: &Device) -> FormulaPlan {
    formula.plan(&tensors.iter().map(|(name, it)| (*name, it.desc())).collect::<Vec<_>>(), device).unwrap()
}

/// The first result by the specialised kernels, which the generic ones must match, and the printed plan.
fn outcome(formula: &Formula, tensors: &[(&str, &Tensor)], device: &Device) -> (Vec<f32>, String) {
    let (plan, moved) = (plan(formula, tensors, device), tensors.iter().map(|it| it.1.to(device).unwrap()));
    let moved: Vec<Tensor> = moved.collect();
    let result = floats(&plan.run(&moved.iter().map(|it| it as &dyn Operand).collect::<Vec<_>>(), &[]).unwrap()[0]);
    assert!(result == floats(&run(formula, tensors, device).unwrap()), "{plan}");
    (result, plan.to_string())
}

/// The whole numbers as a dtype rounds them.
fn rounded(values: &[f32], dtype: DType) -> Vec<f32> {
    floats(&vector(values).cast(dtype).unwrap())
}

fn is_cuda(device: &Device) -> bool {
    device.name().starts_with("cuda")
}

#[test]
fn rows_that_pick_a_matrix_are_grouped() {
    let (rng, [rows, depth, columns, count]) = (&mut fastrand::Rng::with_seed(1), [3001, 128, 192, 7]);
    let (x, w, dy) = (whole(&[rows, depth], rng), whole(&[count, depth, columns], rng), whole(&[rows, columns], rng));
    // Matrix 2 has half of the rows, matrix 0 has none, and some rows pick none.
    let picks = positions(&[rows, 2], || if rng.bool() { 2 } else { rng.i32(1..=count as i32) });
    let ([xs, ws, dys], picked) = ([&x, &w, &dy].map(floats), picks.to_vec::<i32>().unwrap());
    let (mut first, mut both) = (vec![0.0; rows * columns], vec![0.0; rows * columns]);
    let mut dw = vec![0.0; count * depth * columns];
    for (entry, &pick) in picked.iter().enumerate().filter(|it| *it.1 < count as i32) {
        for (k, n) in (0..depth).flat_map(|k| (0..columns).map(move |n| (k, n))) {
            let (to, from, factor) =
                (entry / 2 * columns + n, (pick as usize * depth + k) * columns + n, xs[entry / 2 * depth + k]);
            both[to] += factor * ws[from];
            if entry % 2 == 0 {
                (first[to], dw[from]) = (first[to] + factor * ws[from], dw[from] + factor * dys[to]);
            }
        }
    }
    let one = Formula::parse("Y[t,n] = sum[k](X[t,k] * pad(W[pick[t,0],k,n], 0))").unwrap();
    let two = Formula::parse("Y[t,n] = sum[j,k](X[t,k] * pad(W[pick[t,j],k,n], 0))").unwrap();
    for (device, dtype) in devices().iter().flat_map(|device| [(device, DType::F32), (device, DType::BF16)]) {
        let [x, w, dy] = [&x, &w, &dy].map(|tensor| tensor.cast(dtype).unwrap());
        let tensors = [("X", &x), ("W", &w), ("pick", &picks), ("Y'", &dy)];
        for (formula, count, want) in [(&one, 3, &first), (&two, 3, &both), (&one.gradient(&["W"]).unwrap(), 4, &dw)] {
            let (got, plan) = outcome(formula, &tensors[..count], device);
            assert!(got == rounded(want, dtype), "{plan}");
            let family = if is_cuda(device) { " tensor " } else { " grouped " };
            assert!(count == 4 || device.name().starts_with("wgpu") || plan.contains(family), "{plan}");
        }
    }
}

#[test]
fn convolutions_of_any_rank_stride_dilation_and_grouping() {
    let rng = &mut fastrand::Rng::with_seed(2);
    /// The text, the shapes of the image and of the filters, and the extents of the result.
    type Case<'a> = (&'a str, &'a [usize], &'a [usize], &'a [(&'a str, usize)]);
    let cases: [Case<'_>; 5] = [
        ("Y[n,x,o] = sum[s,c](pad(X[n, 3*x + 2*s - 4, c], 0) * W[o,s,c])", &[6, 700, 40], &[72, 5, 40], &[("x", 235)]),
        (
            "Y[n,y,x,o] = relu(sum[r,s,c](pad(X[n, y+r-1, x+s-1, c], 0) * W[o,r,s,c]))",
            &[3, 20, 28, 64],
            &[64, 3, 3, 64],
            &[("y", 20), ("x", 28)],
        ),
        (
            "Y[n,y,x,g,o] = sum[r,s,c](pad(X[n, 2*y+r-1, 2*x-s+1, g, c], 0) * W[g,o,r,s,c])",
            &[4, 31, 32, 3, 32],
            &[3, 48, 3, 3, 32],
            &[("y", 16), ("x", 16)],
        ),
        ("Y[n,o,x] = sum[c,s](pad(X[n, c, x + s - 1], 0) * W[o,c,s])", &[5, 64, 301], &[64, 64, 3], &[("x", 301)]),
        (
            "Y[z,y,x,o] = sum[q,r,s,c](pad(X[z+q-1, y+r-1, x+s-1, c], 0) * W[q,r,s,c,o])",
            &[9, 12, 16, 32],
            &[3, 3, 3, 32, 64],
            &[("z", 9), ("y", 12), ("x", 16)],
        ),
    ];
    for (text, image, filters, extents) in cases {
        let formula = extents.iter().fold(Formula::parse(text).unwrap(), |formula, it| formula.extent(it.0, it.1));
        let [x, w] = [image, filters].map(|shape| whole(shape, rng).cast(DType::BF16).unwrap());
        // The CPU multiplies a copy with margins, as the random formulas have it do.
        let y = run(&formula, &[("X", &x), ("W", &w)], &Device::cpu()).unwrap();
        let (want, dy) = (floats(&y), whole(y.shape(), rng).cast(DType::BF16).unwrap());
        for device in devices().iter().filter(|device| !device.is_cpu()) {
            let (got, plan) = outcome(&formula, &[("X", &x), ("W", &w)], device);
            assert!(got == want, "{plan}");
            let is_copied = plan.contains("stored") && !text.contains("X[n, c");
            assert!(!is_cuda(device) || (plan.contains(" tensor ") && !is_copied), "{plan}");
            if text.contains("x+s") && !text.contains("relu") {
                let (gradient, tensors) = (formula.gradient(&["X"]).unwrap(), [("X", &x), ("W", &w), ("Y'", &dy)]);
                let (got, plan) = outcome(&gradient, &tensors, device);
                assert!(got == floats(&run(&gradient, &tensors, &Device::cpu()).unwrap()), "{plan}");
                assert!(!is_cuda(device) || !plan.contains("stored"), "{plan}");
            }
        }
    }
}

#[test]
fn a_stencil_pads_as_it_loads() {
    let (rng, shape) = (&mut fastrand::Rng::with_seed(3), [37, 50, 66]);
    let u = whole(&shape, rng);
    let (elements, sides) = (floats(&u), shape.map(|extent| extent as isize));
    let at = |[x, y, z]: [isize; 3]| match [x, y, z].iter().zip(sides).all(|(at, side)| (0..side).contains(at)) {
        true => elements[((x * sides[1] + y) * sides[2] + z) as usize],
        false => 0.0,
    };
    let cube = || (0..27).map(|at| [at / 9 - 1, at / 3 % 3 - 1, at % 3 - 1]);
    for taps in
        [vec![[-2, 0, 0], [0, 1, -1]], cube().filter(|tap: &[isize; 3]| tap.iter().sum::<isize>().abs() == 2).collect()]
    {
        let terms = taps.iter().map(|[x, y, z]| format!(" + pad(u[x{x:+}, y{y:+}, z{z:+}], 0)"));
        let formula = Formula::parse(&format!("v[x,y,z] = -3 * u[x,y,z]{}", terms.collect::<String>())).unwrap();
        let points =
            (0..elements.len() as isize).map(|n| [n / sides[2] / sides[1], n / sides[2] % sides[1], n % sides[2]]);
        let sum = |[x, y, z]: [isize; 3]| taps.iter().map(|tap| at([x + tap[0], y + tap[1], z + tap[2]])).sum::<f32>();
        let want: Vec<f32> = points.map(|point| sum(point) - 3.0 * at(point)).collect();
        for device in devices() {
            let (got, plan) = outcome(&formula, &[("u", &u)], &device);
            assert!(got == want, "{plan}");
            assert!(!is_cuda(&device) || (plan.matches(" gather ").count() == 1 && !plan.contains("stored")), "{plan}");
        }
    }
}

#[test]
fn neighbouring_windows_of_a_depthwise_convolution() {
    let rng = &mut fastrand::Rng::with_seed(8);
    for (text, image, filters) in [
        ("Y[y,x,c] = sum[r,s](pad(X[y+r-1, 2*x-s+1, c], 0) * W[r,s,c])", [72, 130, 16], [3, 3, 16]),
        ("Y[z,y,x] = sum[q,r,s](pad(X[z+q, y+2*r-2, x+s-1], 0) * W[q,r,s])", [16, 72, 66], [2, 3, 4]),
    ] {
        let mut formula = Formula::parse(text).unwrap().extent("y", 72).extent("x", 66);
        formula = if text.contains('z') { formula.extent("z", 15) } else { formula };
        let tensors = [("X", &whole(&image, rng)), ("W", &whole(&filters, rng))];
        let want = floats(&run(&formula, &tensors, &Device::cpu()).unwrap());
        for device in devices().iter().filter(|device| !device.is_cpu()) {
            let (got, plan) = outcome(&formula, &tensors, device);
            assert!(got == want && !plan.contains("stored"), "{plan}");
        }
    }
}

#[test]
fn a_product_is_made_on_the_side_of_a_gather_that_has_fewer_rows() {
    let (rng, width) = (&mut fastrand::Rng::with_seed(4), 128);
    let w = whole(&[width, width], rng);
    let texts = ["Y[e,o] = sum[f](X[at[e],f] * W[f,o])", "H[n,o] = sum[f](X[n,f] * W[f,o]); Y[e,o] = H[at[e],o]"];
    for (text, nodes, edges) in [(texts[0], 50, 40_000), (texts[1], 40_000, 50)] {
        let (x, at) = (whole(&[nodes, width], rng), positions(&[edges], || rng.i32(0..nodes as i32)));
        let (products, rows) =
            (floats(&einfold::contract("nf,fo->no", &[&x, &w]).unwrap()), at.to_vec::<i32>().unwrap());
        let want: Vec<f32> = rows.iter().flat_map(|&row| &products[row as usize * width..][..width]).copied().collect();
        let (formula, tensors) = (Formula::parse(text).unwrap(), [("X", &x), ("W", &w), ("at", &at)]);
        for device in devices() {
            let (got, shown) = outcome(&formula, &tensors, &device);
            assert!(got == want, "{shown}");
            assert!(plan(&formula, &tensors, &device).flops() < (4 * 50 * width * width) as f64, "{shown}");
        }
    }
}

#[test]
fn bags_of_any_width_and_length() {
    let rng = &mut fastrand::Rng::with_seed(5);
    let formula = Formula::parse("Y[b,d] = sum[s](w[b,s] * pad(T[ids[b,s],d], 0)) + c[d]").unwrap();
    for [bags, length, width] in [[40, 7, 64], [17, 4200, 13], [33, 70, 301], [701, 7, 64], [199, 130, 24]] {
        let (table, w, c) = (whole(&[90, width], rng), whole(&[bags, length], rng), whole(&[width], rng));
        let ids = positions(&[bags, length], || rng.i32(-2..92));
        let (rows, weights, mut want) = (floats(&table), floats(&w), floats(&c).repeat(bags));
        for (at, id) in ids.to_vec::<i32>().unwrap().into_iter().enumerate().filter(|it| (0..90).contains(&it.1)) {
            (0..width).for_each(|d| want[at / length * width + d] += weights[at] * rows[id as usize * width + d]);
        }
        for device in devices() {
            let (got, plan) = outcome(&formula, &[("T", &table), ("w", &w), ("ids", &ids), ("c", &c)], &device);
            assert!(got == want && plan.contains(if device.is_cpu() { " bag " } else { " gather " }), "{plan}");
        }
    }
}

#[test]
fn dot_products_of_gathered_rows() {
    let rng = &mut fastrand::Rng::with_seed(7);
    let formula = Formula::parse("S[e,h] = 2 * sum[d](Q[a[e],h,d] * pad(K[b[e],h,d], 0))").unwrap();
    for [edges, heads, depth] in [[777, 3, 32], [300, 1, 21]] {
        let [q, k] = [(); 2].map(|()| whole(&[50, heads, depth], rng));
        let [a, b] = [0..50, -1..52].map(|range| positions(&[edges], || rng.i32(range.clone())));
        let ([qs, ks], [from, to]) = ([&q, &k].map(floats), [&a, &b].map(|it| it.to_vec::<i32>().unwrap()));
        let score = |at: usize| {
            let row = |node: i32| (node as usize * heads + at % heads) * depth;
            let (from, to) = (from[at / heads], to[at / heads]);
            (0..depth).filter(|_| (0..50).contains(&to)).map(|d| 2.0 * qs[row(from) + d] * ks[row(to) + d]).sum()
        };
        let want: Vec<f32> = (0..edges * heads).map(score).collect();
        for device in devices() {
            let (got, plan) = outcome(&formula, &[("Q", &q), ("K", &k), ("a", &a), ("b", &b)], &device);
            assert!(got == want && (!device.is_cpu() || plan.contains(" dots ")), "{plan}");
        }
    }
}

#[test]
fn scatters_sort_keys_of_several_digits_in_any_order() {
    let (rng, entries) = (&mut fastrand::Rng::with_seed(6), 20_011);
    let x = whole(&[entries], rng);
    for (targets, is_sorted) in [(9, false), (256, false), (70_000, false), (70_000, true)] {
        let mut to: Vec<i32> = (0..entries).map(|_| rng.i32(0..targets as i32)).collect();
        if is_sorted {
            to.sort_unstable();
        }
        let mut want = vec![0.0; targets];
        to.iter().zip(floats(&x)).for_each(|(&to, term)| want[to as usize] += term);
        let formula = Formula::parse("y[to[e]:n] = x[e]").unwrap().extent("n", targets);
        for device in devices() {
            assert!(floats(&run(&formula, &[("x", &x), ("to", &vector(&to))], &device).unwrap()) == want, "{device}");
        }
    }
}

#[test]
fn a_scatter_of_more_than_a_cache_holds_takes_each_entry_once() {
    // A GPU takes these 30 MB in two rounds. One target has an eighth of the entries, which fill chunks of two levels.
    let (rng, entries, targets) = (&mut fastrand::Rng::with_seed(9), 2_500_003, 50_000);
    let [x, w, v] = [(); 3].map(|()| vector(&(0..entries).map(|_| f32::from(rng.i8(-2..3))).collect::<Vec<_>>()));
    let to: Vec<i32> = (0..entries).map(|_| if rng.u8(..8) == 0 { 5 } else { rng.i32(0..targets as i32) }).collect();
    let (mut want, [xs, ws, vs]) = (vec![0.0; targets], [&x, &w, &v].map(floats));
    to.iter().enumerate().for_each(|(at, &to)| want[to as usize] += xs[at] * ws[at] * vs[at]);
    let formula = Formula::parse("y[to[e]:n] = x[e] * w[e] * v[e]").unwrap().extent("n", targets);
    for device in devices() {
        let got = run(&formula, &[("x", &x), ("w", &w), ("v", &v), ("to", &vector(&to))], &device).unwrap();
        assert!(floats(&got) == want, "{device}");
    }
}

#[test]
fn constant_positions_are_computed_checked_and_sorted_once() {
    let formula = Formula::parse("at[i] = from[i] + shift; y[to[i] + 1:i] = x[at[i]]").unwrap();
    let formula = formula.number("shift", DType::I64);
    for device in devices().into_iter().filter(|device| device.supports(DType::I64) && is_alone(device)) {
        let on = |tensor: Tensor| tensor.to(&device).unwrap();
        let (x, from) = (on(vector(&[1f32, 2.0, 4.0])), on(vector(&[0, 1, 1])));
        let [to, other, bad] = [[1, -1, 1], [0, 0, 0], [0, 2, 0]].map(|positions| on(vector(&positions)));
        let plan = plan(&formula, &[("x", &x), ("from", &from), ("to", &to)], &device);
        let fixed = plan.with_constants(&[("to", &to), ("from", &from)]).unwrap();
        let result = |plan: &FormulaPlan, to: &Tensor, shift: i64| {
            floats(&plan.run(&[&x, &from, to], &[("shift", shift.into())]).unwrap()[0])
        };
        assert_eq!([0, 1].map(|shift| result(&fixed, &to, shift)), [[2.0, 0.0, 3.0], [4.0, 0.0, 6.0]]);
        // Only the first plan still reads those positions.
        assert_eq!([&plan, &fixed].map(|plan| result(plan, &other, 0)), [[0.0, 5.0, 0.0], [2.0, 0.0, 3.0]]);
        assert!(matches!(plan.with_constants(&[("to", &bad)]), Err(Error::Position { position: 3, .. })));
        assert!(plan.with_constants(&[("y", &x)]).unwrap_err().to_string().contains("no tensor named"));
        assert!(matches!(plan.with_constants(&[("to", &x)]), Err(Error::OperandMismatch { .. })));
    }
}
