//! No result depends on where its operands start.

use einfold::{DType, Formula, Operand, Tensor};

use crate::devices::devices;

/// Formulas of `x` and perhaps `w`, with their shapes. Each reaches another kernel family.
const CASES: &[(&str, &[&[usize]])] = &[
    ("y[i,j] = softmax[j](x[i,j])", &[&[24, 640]]),
    ("y[i,j] = softmax[i](x[i,j])", &[&[96, 64]]),
    ("y[i] = argmax[j](x[i,j])", &[&[2, 12_000]]),
    ("y[j] = argmax[i](x[i,j])", &[&[3000, 8]]),
    ("y[i] = sum[j](x[i,j])", &[&[8, 4096]]),
    ("y[i,j] = sum[k](x[i,k] * w[j,k])", &[&[72, 256], &[40, 256]]),
    ("y[q,d] = sum[k](softmax[k](sum[e](x[q,e] * w[k,e])) * w[k,d])", &[&[256, 32], &[256, 32]]),
    ("y[n,t,o] = sum[r,c](pad(x[n,t+r-1,c], 0) * w[o,r,c])", &[&[4, 128, 32], &[32, 3, 32]]),
];

#[test]
fn operands_that_start_off_a_vector_give_the_same_bits() {
    for (device, dtype) in devices().iter().flat_map(|device| [(device, DType::F32), (device, DType::BF16)]) {
        for &(text, shapes) in CASES {
            let result = |shift: usize| {
                let operand = |(seed, shape): (u64, &&[usize])| {
                    let values = Tensor::random_normal(&[shape.iter().product()], seed, dtype, device)?;
                    let padding = Tensor::ones(&[shift], dtype, device)?;
                    Tensor::concat([&padding, &values], 0)?.slice(0, shift..)?.reshape(shape)
                };
                let tensors = (0..).zip(shapes).map(operand).collect::<einfold::Result<Vec<_>>>()?;
                let named: Vec<_> = ["x", "w"].into_iter().zip(tensors.iter().map(|it| it as &dyn Operand)).collect();
                let formula = Formula::parse(text)?;
                if text.contains("pad") { formula.extent("t", shapes[0][1]) } else { formula }.run(&named, &[])?[0]
                    .to_bytes()
            };
            assert!(result(0).unwrap() == result(1).unwrap(), "{text} in {dtype} on {device}");
        }
    }
}
