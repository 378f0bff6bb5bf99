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
