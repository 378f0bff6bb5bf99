//! Each validation error, raised through the public API, with its facts.

use einfold::{DType, Device, Einsum, Error, Label, Plan, ResultLayout, Tensor, TensorDesc, View, ViewMut};
use einfold::{contract, contract_into};

use crate::devices::devices;

/// Asserts that a call fails with an error of this pattern, and gives its message.
macro_rules! refused {
    ($call:expr, $pattern:pat $(if $guard:expr)?) => {{
        let error = $call.map(drop).expect_err(stringify!($call));
        assert!(matches!(&error, $pattern $(if $guard)?), "{} gave {error:?}", stringify!($call));
        error.to_string()
    }};
}

fn ones(shape: &[usize]) -> Tensor {
    Tensor::from_vec(vec![1.0f32; shape.iter().product()], shape).unwrap()
}

/// Ones that share their storage with no other tensor.
fn ones_on(device: &Device, shape: &[usize]) -> Tensor {
    ones(shape).to(device).unwrap()
}

fn product(device: &Device) -> (Plan, Tensor, Tensor) {
    let (a, b) = (ones_on(device, &[2, 3]), ones_on(device, &[3, 2]));
    (Einsum::parse("ij,jk->ik").unwrap().plan(&[a.desc(), b.desc()], device).unwrap(), a, b)
}

#[test]
fn a_bad_expression_gets_a_caret_under_the_fault() {
    let message = refused!(Einsum::parse("αj,j9->α"), Error::Expression { span, .. } if *span == (4..5));
    assert!(message.ends_with("\n    αj,j9->α\n        ^"), "{message}");
    for (text, position) in
        [("i->ii", 4), ("i->j", 3), ("i- >i", 1), ("(i,j", 0), ("i)", 1), ("..i", 0), ("i->i->i", 4)]
    {
        refused!(Einsum::parse(text), Error::Expression { span, .. } if span.start == position);
    }
}

#[test]
fn a_pasted_expression_is_told_what_to_type() {
    let table =
        [("'ij->i'", "without quotes"), ("“ij->i”", "without quotes"), ("ij→i", "`->`"), ("ij–>i", "plain hyphen")];
    for (text, advice) in
        table.into_iter().chain([("ij−>i", "plain hyphen"), ("…i", "three dots"), ("\u{FEFF}i", "invisible")])
    {
        let message = refused!(Einsum::parse(text), Error::Expression { .. });
        assert!(message.contains(advice), "{message}");
    }
}

#[test]
fn bad_descriptors() {
    let a = ones(&[2, 3]);
    refused!(TensorDesc::strided(&[2, 3], &[1], DType::F32), Error::Descriptor { .. });
    refused!(Tensor::from_vec(vec![0; 7], &[2, 3]), Error::Descriptor { .. });
    refused!(Tensor::from_bytes(&[0; 7], &[2], DType::F32), Error::Descriptor { .. });
    refused!(a.permute(&[0, 0]), Error::Descriptor { .. });
    refused!(a.slice(1, 2..4), Error::Descriptor { .. });
    refused!(a.select(2, 0), Error::Descriptor { .. });
    refused!(a.step_by(0, 0), Error::Descriptor { .. });
    refused!(a.reshape(&[4]), Error::Descriptor { .. });
    refused!(a.permute(&[1, 0]).unwrap().reshape(&[6]), Error::Descriptor { .. });
    refused!(a.broadcast(&[4, 3]), Error::Descriptor { .. });
    refused!(Einsum::from_labels(&[[0, 1]], Some(&[2])), Error::Descriptor { .. });
    refused!("tpu".parse::<Device>(), Error::Descriptor { .. });
    refused!(Device::cpu_with_threads(0), Error::Descriptor { .. });
}

#[test]
fn ranks_and_extents_that_do_not_fit() {
    refused!(contract("i,ijk", &[&ones(&[2]), &ones(&[2, 3])]), Error::Rank { operand: 1, rank: 2, labels: 3, .. });
    let message = refused!(
        contract("ij,jk", &[&ones(&[2, 3]), &ones(&[4, 5])]),
        Error::Extent { label: Label::Char('j'), operands: [0, 1], extents: [3, 4], .. }
    );
    assert_eq!(message, "label j has extent 3 in operand 0 but 4 in operand 1");
    refused!(contract("ii", &[&ones(&[1, 3])]), Error::Extent { operands: [0, 0], extents: [1, 3], .. });
    refused!(contract("...,...", &[&ones(&[2, 5]), &ones(&[3, 5])]), Error::Extent { label: Label::Ellipsis(1), .. });
    for text in ["i,i", "...,..."] {
        let (einsum, descs) = (Einsum::parse(text).unwrap(), [ones(&[1]).desc(), ones(&[3]).desc()]);
        einsum.plan(&descs, &Device::cpu()).unwrap();
        refused!(einsum.strict(true).plan(&descs, &Device::cpu()), Error::Extent { extents: [1, 3], .. });
    }
}

#[test]
fn calls_that_differ_from_the_plan_leave_the_output_alone() {
    for device in devices() {
        let (plan, a, b) = product(&device);
        let mut out = ones_on(&device, &[2, 2]);
        refused!(contract("ij,jk", &[&a]), Error::InputCount { expected: 2, actual: 1, .. });
        refused!(contract("", &[]), Error::InputCount { expected: 1, actual: 0, .. });
        refused!(plan.run_into(&[&a, &b, &b], &mut out), Error::InputCount { expected: 2, actual: 3, .. });
        refused!(
            plan.run_scaled_into(&[&a, &b], &[2.into()], &mut out),
            Error::ScalarCount { expected: 2, actual: 1, .. }
        );
        refused!(plan.run_into(&[&a, &a], &mut out), Error::OperandMismatch { operand: 1, .. });
        refused!(
            plan.run_into(&[&b.permute(&[1, 0]).unwrap(), &b], &mut out),
            Error::OperandMismatch { operand: 0, .. }
        );
        let integers = Tensor::from_vec(vec![1; 6], &[2, 3]).unwrap().to(&device).unwrap();
        refused!(plan.run_into(&[&integers, &b], &mut out), Error::OperandMismatch { operand: 0, .. });
        refused!(plan.run_into(&[&a, &b], &mut ones_on(&device, &[4])), Error::OutputMismatch { .. });
        refused!(contract_into("ij,jk->ij", &[&a, &b], 1, 0, &mut out), Error::OutputMismatch { .. });
        let complex = einfold::Scalar::complex(0.0, 1.0);
        refused!(
            contract_into("ij,jk", &[&a, &b], complex, 0, &mut out),
            Error::UnsupportedDType { dtype: DType::F32, .. }
        );
        assert_eq!(out.to_vec::<f32>().unwrap(), [1.0; 4]);
    }
}

#[test]
fn operands_on_different_devices() {
    for device in devices().iter().filter(|device| !device.is_cpu()) {
        let (plan, a, b) = product(device);
        let message = refused!(contract("ij,jk", &[&a, &ones(&[3, 2])]), Error::DeviceMismatch { .. });
        assert!(message.contains("cpu") && message.contains(device.name()), "{message}");
        refused!(plan.run(&[&ones(&[2, 3]), &b]), Error::DeviceMismatch { .. });
        refused!(plan.run_into(&[&a, &b], &mut ones(&[2, 2])), Error::DeviceMismatch { .. });
        refused!(a.as_slice::<f32>(), Error::DeviceMismatch { .. });
    }
}

#[test]
fn dtypes_that_do_not_fit() {
    refused!(ones(&[2]).to_vec::<f64>(), Error::DTypeMismatch { requested: DType::F64, actual: DType::F32, .. });
    let mut integer = Tensor::from_vec(vec![1], &[]).unwrap();
    refused!(
        contract_into("i->", &[&View::new(&[1], &[1]).unwrap()], 0.5, 0, &mut integer),
        Error::UnsupportedDType { .. }
    );
    for device in devices() {
        for &lacked in DType::ALL.iter().filter(|&&dtype| !device.supports(dtype)) {
            refused!(Tensor::zeros(&[2], lacked, &device), Error::UnsupportedDType { dtype, .. } if *dtype == lacked);
        }
    }
}

#[test]
fn sizes_that_overflow() {
    refused!(TensorDesc::new(&[1 << 32, 1 << 32], DType::U8), Error::SizeOverflow { .. });
    refused!(TensorDesc::new(&[1 << 61], DType::F64), Error::SizeOverflow { .. });
    refused!(TensorDesc::strided(&[3], &[isize::MIN], DType::U8), Error::SizeOverflow { .. });
    let long = ones(&[1]).broadcast(&[1 << 40]).unwrap();
    refused!(contract("i,j", &[&long, &long]), Error::SizeOverflow { shape, .. } if *shape == [1 << 40, 1 << 40]);
}

/// Where strides overlap, a tensor has more elements than any memory has bytes.
#[test]
fn an_operand_of_more_bytes_than_can_be_counted_is_priced() {
    let [i, j, k, l] = [8193, 131_071, 8, (1 << 45) - 1];
    let descs = [([i, j], [j as isize, 1]), ([k, l], [0, 0]), ([i, k], [-1, -1]), ([j, l], [3, 3])]
        .map(|(shape, strides)| TensorDesc::strided(&shape, &strides, DType::F64).unwrap());
    let plan = Einsum::parse("ij,kl,ik,jl->").unwrap().plan(&descs, &Device::cpu()).unwrap();
    assert!(plan.flops() >= j as f64 * l as f64, "{plan}");
}

#[test]
fn buffers_too_small_for_their_strides() {
    refused!(Tensor::from_vec(vec![0; 5], &[2, 3]), Error::BufferTooSmall { last: 5, capacity: 5, .. });
    refused!(View::strided(&[0; 6], &[2, 3], &[4, 1], 0), Error::BufferTooSmall { last: 6, capacity: 6, .. });
    refused!(ViewMut::strided(&mut [0; 6], &[3], &[-1], 1), Error::BufferTooSmall { first: -1, .. });
    refused!(ones(&[6]).as_strided(&[1], &[1], usize::MAX), Error::BufferTooSmall { .. });
}

#[test]
fn outputs_that_are_shared_or_overlap() {
    for device in devices() {
        let (plan, a, b) = product(&device);
        let mut out = plan.run(&[&a, &b]).unwrap();
        let twin = out.clone();
        refused!(plan.run_into(&[&a, &b], &mut out), Error::OutputShared);
        refused!(out.view_mut(), Error::OutputShared);
        refused!(
            contract_into("ij,jk", &[&plan.run(&[&a, &b]).unwrap(), &twin], 1, 0, &mut out),
            Error::OutputOverlapsInput { operand: 1, .. }
        );
        drop(twin);
        plan.run_into(&[&a, &b], &mut out).unwrap();

        let mut repeated = ones_on(&device, &[2]).broadcast(&[2, 2]).unwrap();
        refused!(plan.run_into(&[&a, &b], &mut repeated), Error::OutputOverlapsItself { strides, .. } if *strides == [0, 1]);
        let sliding = ResultLayout::Like(TensorDesc::strided(&[2, 2], &[1, 1], DType::F32).unwrap());
        let einsum = Einsum::parse("ij,jk").unwrap().result_layout(sliding);
        refused!(einsum.plan(&[a.desc(), b.desc()], &device), Error::OutputOverlapsItself { .. });
    }
}

#[test]
fn an_absent_device_says_why_and_what_to_do() {
    for (name, error) in [("cuda", Device::cuda(9999)), ("wgpu", Device::wgpu(9999))] {
        assert!(!error.as_ref().unwrap_err().is_bad_input());
        refused!(error, Error::BackendUnavailable { backend, reason, remedy, .. }
            if *backend == name && !reason.is_empty() && !remedy.is_empty());
    }
}

#[test]
fn a_result_too_large_for_memory_is_an_error_and_the_next_call_works() {
    for device in devices() {
        let long = ones_on(&device, &[1 << 16]);
        refused!(contract("i,j,k", &[&long, &long, &long]), Error::OutOfMemory { requested, total, .. } if requested > total);
        refused!(Tensor::zeros(&[1 << 45], DType::F32, &device), Error::OutOfMemory { .. });
        assert_eq!(contract("i,i", &[&long, &long]).unwrap().to_vec::<f32>().unwrap(), [65536.0]);
    }
}
