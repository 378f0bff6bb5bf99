//! What random real formulas leave out: dtypes, integers, complex numbers, special values and higher derivatives.

use einfold::{DType, Device, Error, Formula, Operand, Tensor, TensorDesc};
use num_complex::Complex64;

use crate::devices::devices;
use crate::reference::Array;

const NAN: f64 = f64::NAN;
const INF: f64 = f64::INFINITY;

/// The elements of the first result, unless the device lacks a dtype.
fn run(formula: &Formula, tensors: &[(&str, &Tensor)], device: &Device) -> Option<Vec<Complex64>> {
    let moved = || tensors.iter().map(|tensor| tensor.1.to(device)).collect::<einfold::Result<Vec<_>>>();
    let outcome = moved().and_then(|moved| {
        let named: Vec<_> = tensors.iter().zip(&moved).map(|(it, moved)| (it.0, moved as &dyn Operand)).collect();
        Array::of(&formula.run(&named, &[])?[0])
    });
    match outcome {
        Err(Error::UnsupportedDType { dtype, .. }) if !device.supports(dtype) => None,
        outcome => {
            let array = outcome.unwrap_or_else(|error| panic!("{formula}: {error}"));
            Some(array.positions().into_iter().map(|at| array.get(at).complex()).collect())
        }
    }
}

fn check(formula: &Formula, tensors: &[(&str, &Tensor)], want: &[impl Into<Complex64> + Copy]) {
    let is_near =
        |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= 1e-5 * a.abs().min(b.abs()) + 1e-7;
    for device in devices() {
        let Some(got) = run(formula, tensors, &device) else { continue };
        let agrees = |(got, &want): (&Complex64, &_)| {
            let want: Complex64 = Into::into(want);
            is_near(got.re, want.re) && is_near(got.im, want.im)
        };
        assert!(got.len() == want.len() && got.iter().zip(want).all(agrees), "{formula:?} on {device}: {got:?}");
    }
}

fn vector(values: &[f64], dtype: DType) -> Tensor {
    Tensor::from_vec(values.to_vec(), &[values.len()]).unwrap().cast(dtype).unwrap()
}

#[test]
fn dtypes_promote_as_in_numpy() {
    use DType::*;
    for (expression, operand, want) in [
        ("x[i] * 2.5", F16, F16),
        ("x[i] * 2", I8, I8),
        ("x[i] * 2.5", I8, F64),
        ("x[i] + 1", Bool, I64),
        ("x[i] + i", I8, I64),
        ("x[i] * exp(-i / 2)", BF16, BF16),
        ("x[i] * 1j", F32, C64),
        ("x[i] / x[i]", I8, F64),
        ("exp(x[i])", I8, F16),
        ("abs(x[i])", C64, F32),
        ("i / 2 + 0 * (x[i] > 0)", F32, F64),
        ("where(x[i] > 0, x[i], -inf)", F32, F32),
        ("x[i] > 300", U8, Bool),
        ("sum[i](x[i])", U8, U64),
        ("sum[i](x[i])", Bool, I64),
        ("mean[i](x[i])", I32, F64),
        ("max[i](x[i])", I16, I16),
        ("argmin[i](x[i])", F16, I64),
        ("softmax[i](x[i])", BF16, BF16),
        ("f32(x[i]) * x[i]", I8, F32),
    ] {
        let formula = Formula::parse(&format!("y[i] = {expression}")).unwrap();
        let descs = formula.result_descs(&[("x", TensorDesc::new(&[3], operand).unwrap())]).unwrap();
        assert_eq!(descs[0].dtype(), want, "{expression} of {operand}");
    }
}

#[test]
fn each_dtype_keeps_its_own_arithmetic() {
    use DType::*;
    let table: &[(&str, DType, [f64; 3], [f64; 3])] = &[
        ("sum[i](x[i] * x[i])", I8, [100., -3., 2.], [29.; 3]),
        ("sum[i](i64(x[i]) * x[i])", I8, [100., -3., 2.], [10013.; 3]),
        ("f32(x[i] + 200) / 2", U8, [100., 0., 56.], [22., 100., 0.]),
        ("x[i] * 2 < 0", I8, [100., -3., 2.], [1., 1., 0.]),
        ("x[i] > -1", U8, [255., 0., 1.], [1.; 3]),
        ("x[i] ** x[2 - i]", I32, [-2., 5., 3.], [-8., 3125., 0.]),
        ("2 ** i - x[i] ** 0", I32, [0., 5., 3.], [0., 1., 3.]),
        ("i32(x[i]) * 1.5", F32, [1.75, -2.5, 0.5], [1.5, -3., 0.]),
        ("f32(bf16(x[i])) - x[i]", F32, [257., 1., 259.], [-1., 0., 1.]),
        ("sum[i](bf16(x[i]) * 1.0 * x[i] / x[i])", F32, [257., 257., 257.], [768.; 3]),
        ("x[i] + x[2 - i] + 1", Bool, [1., 1., 0.], [2.; 3]),
        ("(~x[i] | (i == 0)) * 3", Bool, [1., 1., 0.], [3., 0., 3.]),
        ("x[i] < x[2 - i]", Bool, [1., 1., 0.], [0., 0., 1.]),
        ("sum[i](x[i] & x[2 - i]) + max[i](x[i])", Bool, [1., 1., 0.], [2.; 3]),
        ("where(x[i], 1, 2)", F32, [NAN, 0., -1.], [1., 2., 1.]),
        ("(x[i] != x[i]) + 2 * (x[i] <= 1) + 4 * (x[i] == inf)", F32, [NAN, 1., INF], [1., 2., 4.]),
        ("where(x[i] > 0, log(x[i]), 7)", F32, [-1., 1., 0.], [7., 0., 7.]),
        ("x[i] ** 2.5", F32, [-1., 0., 4.], [NAN, 0., 32.]),
        ("(-2) ** x[i]", F32, [3., 0., -2.], [-8., 1., 0.25]),
        ("erf(x[i])", F32, [-INF, 1e-3, 2.], [-1., 1.128_378_8e-3, 0.995_322_3]),
        ("logsumexp[i](x[i])", F32, [-INF; 3], [-INF; 3]),
        ("logsumexp[i](x[i])", F32, [INF, 0., INF], [INF; 3]),
        ("logsumexp[i](x[i])", F32, [1000., -INF, 1000.], [1_000.693_147; 3]),
        ("argmin[i](x[i]) + 3 * argmax[i](x[i] * 0 == 0)", F32, [INF, NAN, 1.], [7.; 3]),
        ("x[i] * (i + 16777216 > 16777216)", F32, [1., 1., 1.], [0., 1., 1.]),
    ];
    for (expression, dtype, values, want) in table {
        check(&Formula::parse(&format!("y[i] = {expression}")).unwrap(), &[("x", &vector(values, *dtype))], want);
    }
}

#[test]
fn complex_values_and_gradients_follow_the_conjugate_convention() {
    let values = [Complex64::new(3.0, 4.0), Complex64::new(0.5, -1.0)];
    let z = Tensor::from_bytes(bytemuck::cast_slice(&values), &[2], DType::C128).unwrap().cast(DType::C64).unwrap();
    let formula = Formula::parse("y[i] = real(z[i]) * z[i] + imag(z[i] * 2j) + abs(z[i]) * conj(z[i])**1.5").unwrap();
    let value = |z: Complex64| z.re * z + 2.0 * z.re + z.norm() * z.conj().powf(1.5);
    check(&formula, &[("z", &z)], &values.map(value));
    check(&formula, &[("z", &z.conj())], &values.map(|z| value(z.conj())));
    // The gradient is that of the real loss Re(conj(cotangent)·y), by central differences.
    let slope = |z: Complex64, by: Complex64| (z.conj() * (value(z + by * 1e-6) - value(z - by * 1e-6))).re / 2e-6;
    let want = values.map(|z| Complex64::new(slope(z, 1.0.into()), slope(z, Complex64::I)));
    check(&formula.gradient(&["z"]).unwrap(), &[("z", &z), ("y'", &z)], &want);
}

#[test]
fn gradients_go_to_the_first_of_equals_and_through_zeros() {
    let (x, one) = (vector(&[2.0, 0.0, 2.0], DType::F32), Tensor::from_vec(vec![1f32], &[]).unwrap());
    for (expression, want) in [
        ("max[i](x[i])", [1.0, 0.0, 0.0]),
        ("min[i,j]((x[i] - x[j] + 2)**2 + x[j])", [1.0, 0.0, 0.0]),
        ("sum[i](maximum(x[i], 2) + 10 * minimum(2, x[i]))", [1.0, 10.0, 1.0]),
        ("prod[i](x[i])", [0.0, 4.0, 0.0]),
        ("prod[i](x[i] - 2)", [0.0; 3]),
        ("sum[i](abs(x[i]) + relu(x[i]) + x[i]**2)", [6.0, 0.0, 6.0]),
    ] {
        let formula = Formula::parse(&format!("y = {expression}")).unwrap();
        check(&formula.gradient(&["x"]).unwrap(), &[("x", &x), ("y'", &one)], &want);
    }
    // The second derivative of Σx³ along x is 6x².
    let twice = Formula::parse("y = sum[i](x[i]**3)").unwrap().gradient(&["x"]).unwrap().gradient(&["x"]).unwrap();
    assert_eq!(twice.operands(), ["x", "y'", "x''"]);
    check(&twice, &[("x", &x), ("y'", &one), ("x''", &x)], &[24.0, 0.0, 24.0]);
}

#[test]
fn the_gradient_of_a_scatter_counts_an_index_that_nothing_depends_on() {
    // Neither the terms nor the cotangent of `T` vary along `r`. The positions are more, and then fewer, than the rows.
    let text = "T[r, P[i]:b] = x[i] * w[i]; y = sum[r,b](H[b] * T[r,b])";
    let formula = Formula::parse(text).unwrap().extent("r", 3).gradient(&["x"]).unwrap();
    let (h, one) = (vector(&[1.0, 10.0, 100.0], DType::F32), Tensor::from_vec(vec![1f32], &[]).unwrap());
    for (positions, want) in [(&[0, 2, 1, 2][..], &[6.0, 600.0, 60.0, 600.0][..]), (&[2, 0], &[600.0, 6.0])] {
        let p = Tensor::from_vec::<i32>(positions.to_vec(), &[positions.len()]).unwrap();
        let twos = vector(&vec![2.0; positions.len()], DType::F32);
        check(&formula, &[("P", &p), ("x", &twos), ("w", &twos), ("H", &h), ("y'", &one)], want);
    }
}

#[test]
fn an_integer_that_a_run_is_given_must_fit_the_tensor_beside_it() {
    let x = vector(&[0.0, 100.0], DType::U8);
    let run = |text: &str, s: i64| {
        let formula = Formula::parse(text).unwrap().number("s", DType::I64);
        formula.run(&[("x", &x)], &[("s", s.into())]).map(|y| y[0].cast(DType::I64).unwrap().to_vec::<i64>().unwrap())
    };
    for (text, [fitting, other], want, refused) in [
        ("y[i] = minimum(x[i], s)", [255, 256], [0, 100], 256),
        ("y[i] = x[i] + (s - 1)", [256, 0], [255, 99], -1),
        ("y[i] = where(x[i] > 0, x[i], 2**s - 1)", [8, 9], [255, 100], 511),
    ] {
        assert_eq!(run(text, fitting).unwrap(), want, "{text}");
        let message = run(text, other).unwrap_err().to_string();
        assert!(message.contains(&format!("{refused} does not fit u8")), "{message}");
    }
    assert_eq!(run("y[i] = x[i] < s", 256).unwrap(), [1, 1]);
    assert_eq!(run("y[i] = i64(x[i]) + (-1)**s + 3**s", -3).unwrap(), [-1, 99]);
}

#[test]
fn numbers_keep_their_kind_and_are_combined_in_double_precision() {
    let formula = Formula::parse("y[i] = x[i] * (1 - decay) * 1000000").unwrap();
    let x = vector(&[1.0], DType::F32);
    let y = formula.run(&[("x", &x)], &[("decay", 0.999_999.into())]).unwrap()[0].to_vec::<f32>().unwrap();
    assert!((y[0] - 1.0).abs() < 1e-6, "{y:?}");
    let (whole, x) = (formula.number("decay", DType::I64), vector(&[1.0], DType::I32));
    assert_eq!(whole.run(&[("x", &x)], &[("decay", 3.into())]).unwrap()[0].to_vec::<i32>().unwrap(), [-2_000_000]);
    for numbers in [&[("decay", 0.5.into())][..], &[], &[("decay", 1.into()), ("other", 1.into())]] {
        assert!(matches!(whole.run(&[("x", &x)], numbers), Err(Error::Descriptor { .. })));
    }
}
