//! 8-bit numbers: their conversions, the dtypes of their results, and their products.

use einfold::{DType, Device, Einsum, Error, Formula, Tensor, Unary, contract, contract_into};

use crate::devices::devices;
use crate::reference::{Array, Value};

const FP8: [DType; 2] = [DType::F8E4M3, DType::F8E5M2];

fn numbers(tensor: &Tensor) -> Vec<f64> {
    let array = Array::of(tensor).unwrap();
    array.positions().into_iter().map(|position| array.get(position).complex().re).collect()
}

/// The bits of numbers, with one pattern for every NaN.
fn bits(numbers: impl IntoIterator<Item = f64>) -> Vec<u64> {
    numbers.into_iter().map(|x| if x.is_nan() { u64::MAX } else { x.to_bits() }).collect()
}

#[test]
fn every_code_widens_exactly_and_every_f32_rounds_to_the_nearest() {
    for (device, dtype) in devices().into_iter().flat_map(|device| FP8.map(|dtype| (device.clone(), dtype))) {
        let codes = Tensor::from_bytes(&(0..=255).collect::<Vec<u8>>(), &[256], dtype).unwrap().to(&device).unwrap();
        let exact = numbers(&codes);
        assert_eq!(bits(numbers(&codes.cast(DType::F32).unwrap())), bits(exact.clone()), "{dtype} on {device}");

        // Sixteenths include every tie, and the greatest of them overflow.
        let grid = (-20..18).flat_map(|power| (16..32).map(move |count| count as f32 / 16.0 * 2f32.powi(power)));
        let mut values: Vec<f32> = grid.flat_map(|x| [x, x.next_up(), -x, -x.next_down()]).collect();
        values.extend([0.0, f32::INFINITY, f32::NAN, f32::MAX]);
        let rounded = Tensor::from_vec(values.clone(), &[values.len()]).unwrap().to(&device).unwrap().cast(dtype);
        let nearest = values.iter().map(|&value| {
            let mut code = [0];
            Value::Complex(f64::from(value).into()).encode(dtype, &mut code);
            exact[usize::from(code[0])]
        });
        assert_eq!(bits(numbers(&rounded.unwrap())), bits(nearest), "{dtype} on {device}");
    }
}

#[test]
fn a_result_is_fp8_only_on_request() {
    for (device, dtype) in devices().into_iter().flat_map(|device| FP8.map(|dtype| (device.clone(), dtype))) {
        let a = Tensor::from_vec(vec![1f32, 2.0, 3.0, 4.0], &[2, 2]).unwrap().to(&device).unwrap().cast(dtype).unwrap();
        let formula = |text: &str| Formula::parse(text).unwrap().run(&[("a", &a)], &[]).unwrap().remove(0);
        let computed = [
            (contract("ij,jk->ik", &[&a, &a]).unwrap(), vec![7.0, 10.0, 15.0, 22.0]),
            (a.scale(300).unwrap(), vec![300.0, 600.0, 900.0, 1200.0]),
            ((&a + 17.0).unwrap(), vec![18.0, 19.0, 20.0, 21.0]),
            (a.sum(&[0]).unwrap(), vec![4.0, 6.0]),
            (formula("y[i] = sum[j](a[i,j] * a[i,j])"), vec![5.0, 25.0]),
        ];
        for (result, values) in computed {
            assert_eq!((result.dtype(), numbers(&result)), (DType::BF16, values), "{dtype} on {device}");
        }
        assert_eq!([a.softmax(0), a.map(Unary::Exp)].map(|result| result.unwrap().dtype()), [DType::BF16; 2]);

        let einsum = Einsum::parse("ij,jk->ik").unwrap().result_dtype(dtype);
        let mut given = Tensor::zeros(&[2, 2], dtype, &device).unwrap();
        contract_into("ij,jk->ik", &[&a, &a], 1, 0, &mut given).unwrap();
        let asked = einsum.plan(&[a.desc(), a.desc()], &device).unwrap().run(&[&a, &a]).unwrap();
        let cast = formula(&format!("y[i,k] = {dtype}(sum[j](a[i,j] * a[j,k]))"));
        let rounded = if dtype == DType::F8E4M3 { [7.0, 10.0, 15.0, 22.0] } else { [7.0, 10.0, 16.0, 24.0] };
        for result in [given, asked, cast] {
            assert_eq!((result.dtype(), numbers(&result)), (dtype, rounded.to_vec()), "{dtype} on {device}");
        }

        let joined = Tensor::concat([&a, &a.transpose().unwrap()], 0).unwrap();
        assert_eq!((joined.dtype(), numbers(&joined)), (dtype, vec![1.0, 2.0, 3.0, 4.0, 1.0, 3.0, 2.0, 4.0]));
        assert_eq!(a.transpose().unwrap().to(&Device::cpu()).unwrap().dtype(), dtype);
    }
}

#[test]
fn a_result_dtype_that_would_lose_more_than_a_rounding_is_refused() {
    for (own, asked) in
        [(DType::I32, DType::I8), (DType::I8, DType::U32), (DType::F32, DType::I64), (DType::C64, DType::F64)]
    {
        let desc = einfold::TensorDesc::new(&[3], own).unwrap();
        let plan = Einsum::parse("i->").unwrap().result_dtype(asked).plan(&[desc], &Device::cpu());
        assert!(matches!(plan, Err(Error::UnsupportedDType { dtype, .. }) if dtype == asked), "{own} to {asked}");
    }
}

/// A matrix of bytes over their whole range, and its numbers. The first row holds the one of the greatest magnitude.
fn random_bytes(shape: [usize; 2], dtype: DType, rng: &mut fastrand::Rng) -> (Tensor, Vec<i64>) {
    let extreme = if dtype == DType::I8 { 0x80 } else { 0xff };
    let bytes: Vec<u8> = (0..shape[0] * shape[1]).map(|at| if at < shape[1] { extreme } else { rng.u8(..) }).collect();
    let numbers = bytes.iter().map(|&byte| if dtype == DType::I8 { i64::from(byte as i8) } else { byte.into() });
    (Tensor::from_bytes(&bytes, &shape, dtype).unwrap(), numbers.collect())
}

#[test]
fn products_of_bytes_are_exact_in_any_layout_and_with_any_signs() {
    use DType::{I8, I32, I64, U8};
    let rng = &mut fastrand::Rng::with_seed(1);
    for device in devices() {
        // The last two sums pass 32 bits. Only tensor cores make larger products worth their time.
        let side = if device.name().starts_with("cuda") { 8 } else { 1 };
        let cases = [
            ([I8, I8], I32, [96 * side, 272 * side, 1028], [false, false]),
            ([U8, I8], I32, [130 * side, 67 * side, 1100], [false, true]),
            ([I8, U8], I64, [33 * side, 70 * side, 515], [true, false]),
            ([U8, U8], I32, [16 * side, 8 * side, 70_000], [false, false]),
            ([U8, U8], I64, [16 * side, 8 * side, 70_000], [false, false]),
        ];
        for (dtypes, result, [rows, columns, terms], turned) in cases.into_iter().filter(|it| device.supports(it.1)) {
            let [(a, x), (b, y)] = [0, 1].map(|at| random_bytes([[rows, columns][at], terms], dtypes[at], rng));
            let [a, b] = [(a, turned[0]), (b, turned[1])].map(|(own, is_turned)| match is_turned {
                true => contract("ij->ji", &[&own]).unwrap().to(&device).unwrap().transpose().unwrap(),
                false => own.to(&device).unwrap(),
            });
            let einsum = Einsum::parse("ik,jk->ij").unwrap().result_dtype(result);
            let plan = einsum.plan(&[a.desc(), b.desc()], &device).unwrap();
            assert!(side == 1 || turned[0] || plan.families() == ["tensor"], "{plan}");
            let got =
                plan.run(&[&a, &b]).unwrap().to(&Device::cpu()).unwrap().cast(I64).unwrap().to_vec::<i64>().unwrap();
            for at in [0, rows * columns - 1].into_iter().chain((0..60).map(|_| rng.usize(..rows * columns))) {
                let sum: i64 = (0..terms).map(|k| x[at / columns * terms + k] * y[at % columns * terms + k]).sum();
                assert_eq!(got[at], if result == I32 { (sum as i32).into() } else { sum }, "{at} of {plan}");
            }
        }
    }
}

#[test]
fn products_of_fp8_keep_their_error_bound() {
    for device in devices() {
        let (side, terms) = if device.name().starts_with("cuda") { (2048, 4096) } else { (24, 512) };
        // Nothing cancels in the first, so an error that grew with the sum would show. In the second, each run of 128 terms
        // starts with one that is so large that the fp8 instructions drop the others.
        let lopsided = |at: usize| if at.is_multiple_of(128) { 128f32 } else { 1.375 };
        let inputs = [
            (Tensor::random_uniform(&[side, terms], 1, DType::F8E4M3, &Device::cpu()).unwrap(), 1.0 / 1024.0),
            (Tensor::from_vec((0..side * terms).map(lopsided).collect(), &[side, terms]).unwrap(), 1.0 / 64.0),
        ];
        for (a, bound) in inputs {
            let a = a.to(&device).unwrap().cast(DType::F8E4M3).unwrap();
            let einsum = Einsum::parse("ik,jk->ij").unwrap().result_dtype(DType::F32);
            let product = einsum.plan(&[a.desc(), a.desc()], &device).unwrap().run(&[&a, &a]).unwrap();
            let rows = [0, 1, side - 1].map(|row| numbers(&a.select(0, row).unwrap()));
            let got = numbers(&product.select(0, 1).unwrap());
            for (column, own) in [0, 1, side - 1].into_iter().zip(&rows) {
                let want: f64 = own.iter().zip(&rows[1]).map(|(x, y)| x * y).sum();
                let bound = if device.name().starts_with("cuda") { bound } else { 1e-5 };
                assert!((got[column] - want).abs() <= bound * want, "{} is not {want} on {device}", got[column]);
            }
        }
    }
}

#[test]
fn a_quantised_weight_is_widened_with_no_copy() {
    for (device, dtype) in devices().into_iter().flat_map(|it| [DType::I8, DType::F8E4M3].map(|own| (it.clone(), own)))
    {
        let (rows, columns) = if device.name().starts_with("cuda") { (16, 4096) } else { (4, 1024) };
        let random = |shape: &[usize], seed, scale: f64, dtype| {
            let normal = Tensor::random_normal(shape, seed, DType::F32, &Device::cpu()).unwrap();
            normal.scale(scale).unwrap().cast(dtype).unwrap().to(&device).unwrap()
        };
        let (x, w) = (random(&[rows, 8, 128], 1, 1.0, DType::BF16), random(&[columns, 8, 128], 2, 20.0, dtype));
        let s = random(&[columns, 8], 3, 0.05, DType::BF16);
        let plan = Einsum::parse("mgk,ngk,ng->mn").unwrap().plan(&[x.desc(), w.desc(), s.desc()], &device).unwrap();
        let formula = Formula::parse("y[m,n] = sum[g,k](x[m,g,k] * w[n,g,k] * s[n,g])").unwrap();
        let other = formula.plan(&[("x", x.desc()), ("w", w.desc()), ("s", s.desc())], &device).unwrap();
        assert!(plan.peak_memory().max(other.peak_memory()) < 2 * w.desc().len(), "{plan}\n{other}");

        let exact = [&x, &w, &s].map(|own| own.to(&Device::cpu()).unwrap().cast(DType::F64).unwrap());
        let want = numbers(&contract("mgk,ngk,ng->mn", &[&exact[0], &exact[1], &exact[2]]).unwrap());
        let spread = (want.iter().map(|x| x * x).sum::<f64>() / want.len() as f64).sqrt();
        let by_formula = other.run(&[&x, &w, &s], &[]).unwrap().remove(0);
        for result in [plan.run(&[&x, &w, &s]).unwrap(), by_formula] {
            let is_close = |(got, want): (&f64, &f64)| (got - want).abs() <= (want.abs() + 4.0 * spread) / 200.0;
            assert!(result.dtype() == DType::BF16 && numbers(&result).iter().zip(&want).all(is_close), "{plan}");
        }
    }
}

#[test]
#[cfg(feature = "files")]
fn safetensors_files_name_fp8_as_other_libraries_do() {
    let header = r#"{"a":{"dtype":"F8_E4M3","shape":[2],"data_offsets":[0,2]},
        "b":{"dtype":"F8_E5M2","shape":[1],"data_offsets":[2,3]}}"#;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.safetensors");
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0x38, 0xfe, 0x7b]].concat();
    std::fs::write(&path, bytes).unwrap();
    let mut file = einfold::TensorFile::open(&path).unwrap();
    let read = ["a", "b"].map(|name| file.read(name).map(|own| (own.dtype(), numbers(&own))).unwrap());
    assert_eq!(read, [(DType::F8E4M3, vec![1.0, -448.0]), (DType::F8E5M2, vec![57344.0])]);
}

#[test]
fn a_formula_multiplies_bytes_that_it_casts_to_i32_as_a_product() {
    let rng = &mut fastrand::Rng::with_seed(2);
    let [(a, _), (b, _)] = [DType::I8, DType::U8].map(|dtype| random_bytes([96, 128], dtype, rng));
    let wide = Einsum::parse("ik,jk->ij").unwrap().result_dtype(DType::I64);
    let want = wide.plan(&[a.desc(), b.desc()], &Device::cpu()).unwrap().run(&[&a, &b]).unwrap();
    let formula = Formula::parse("y[i,j] = sum[k](i32(a[i,k]) * i32(b[j,k]))").unwrap();
    let plan = formula.plan(&[("a", a.desc()), ("b", b.desc())], &Device::cpu()).unwrap();
    assert_eq!(plan.run(&[&a, &b], &[]).unwrap()[0].to_vec::<i64>(), want.to_vec::<i64>());
    assert!(!plan.to_string().contains("t0"), "{plan}");
}
