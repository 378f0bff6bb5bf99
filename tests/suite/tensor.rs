//! The everyday `Tensor`: making, reading, joining, arithmetic, printing and saving.

use einfold::{DType, Device, Error, Scalar, Tensor, View, contract, contract_iter};

use crate::devices::devices;

fn counting(shape: &[usize], dtype: DType, device: &Device) -> Tensor {
    Tensor::arange(0..shape.iter().product::<usize>() as i64, dtype, device).unwrap().reshape(shape).unwrap()
}

#[test]
fn constants_have_their_values_in_every_dtype() {
    for device in devices() {
        for &dtype in DType::ALL.iter().filter(|&&dtype| device.supports(dtype)) {
            let expect = |tensor: einfold::Result<Tensor>, values: &[u8], shape: &[usize]| {
                let (tensor, want) = (tensor.unwrap(), Tensor::from_vec(values.to_vec(), shape).unwrap());
                assert_eq!((tensor.shape(), tensor.dtype(), tensor.device()), (shape, dtype, &device));
                assert_eq!(tensor.to_bytes(), want.cast(dtype).unwrap().to_bytes(), "{dtype} on {device}");
            };
            expect(Tensor::ones(&[2, 3], dtype, &device), &[1; 6], &[2, 3]);
            expect(Tensor::eye(3, dtype, &device), &[1, 0, 0, 0, 1, 0, 0, 0, 1], &[3, 3]);
            expect(Tensor::arange(0..2, dtype, &device), &[0, 1], &[2]);
        }
        let mut sevens = Tensor::full(&[1], 7, DType::F32, &device).unwrap();
        assert!(sevens.view_mut().is_ok() && sevens.item() == Ok(7f32));
        assert_eq!(Tensor::eye(0, DType::F32, &device).unwrap().shape(), [0, 0]);
        assert_eq!(Tensor::ones(&[0, 2], DType::F32, &device).unwrap().shape(), [0, 2]);
    }
}

#[test]
fn a_value_that_the_dtype_cannot_hold_is_refused() {
    let cpu = Device::cpu();
    let refused: [(Scalar, DType); 8] = [
        (256.into(), DType::U8),
        ((-1).into(), DType::U64),
        (128.into(), DType::I8),
        (u64::MAX.into(), DType::I64),
        (2.into(), DType::Bool),
        (0.5.into(), DType::I32),
        (f64::NAN.into(), DType::I32),
        (Scalar::complex(0.0, 1.0), DType::F64),
    ];
    for (value, dtype) in refused {
        assert!(matches!(Tensor::full(&[], value, dtype, &cpu), Err(Error::UnsupportedDType { .. })), "{value:?}");
    }
    assert_eq!(Tensor::full(&[], u64::MAX, DType::U64, &cpu).unwrap().item(), Ok(u64::MAX));
    assert_eq!(Tensor::arange(i64::MAX - 1..i64::MAX, DType::I64, &cpu).unwrap().item(), Ok(i64::MAX - 1));
    assert_eq!(Tensor::arange(0..256, DType::U8, &cpu).unwrap().get(&[255]), Ok(255u8));
    assert!(Tensor::arange(0..257, DType::U8, &cpu).unwrap_err().to_string().ends_with("cannot hold 256"));
    assert_eq!(Tensor::arange(std::ops::Range { start: 5, end: 2 }, DType::I8, &cpu).unwrap().shape(), [0]);
    assert!(matches!(Tensor::arange(i64::MIN..i64::MAX, DType::I64, &cpu), Err(Error::SizeOverflow { .. })));
    assert!(matches!(Tensor::eye(usize::MAX, DType::U8, &cpu), Err(Error::SizeOverflow { .. })));
    assert!(matches!(Tensor::eye(1 << 28, DType::F64, &cpu), Err(Error::OutOfMemory { .. })));
}

#[test]
fn random_tensors_follow_their_seed_and_their_distribution() {
    let (cpu, count) = (Device::cpu(), 20_000);
    // This is SplitMix64's published first output for the seed 0.
    let first = Tensor::random_uniform(&[], 0, DType::F64, &cpu).unwrap().item();
    assert_eq!(first, Ok((0xE220_A839_7B1D_CDAF_u64 >> 11) as f64 / (1u64 << 53) as f64));
    let draw = |seed, device: &Device| Tensor::random_normal(&[9], seed, DType::F32, device).unwrap().to_bytes();
    assert!(devices().iter().all(|device| draw(1, device) == draw(1, &cpu)) && draw(1, &cpu) != draw(2, &cpu));

    let wide = |tensor: &Tensor| tensor.cast(DType::F64).unwrap();
    let mean = |tensor: &Tensor| tensor.mean(&[0]).unwrap().item::<f64>().unwrap();
    for dtype in [DType::BF16, DType::F16, DType::F32] {
        let uniform = wide(&Tensor::random_uniform(&[count], 3, dtype, &cpu).unwrap());
        assert!(uniform.as_slice::<f64>().unwrap().iter().all(|value| (0.0..1.0).contains(value)));
        assert!((mean(&uniform) - 0.5).abs() < 0.01);
    }
    for (dtype, fourth_moment) in [(DType::F64, 3.0), (DType::C128, 2.0)] {
        let size = Tensor::random_normal(&[count], 4, dtype, &cpu).unwrap().map(einfold::Unary::Abs).unwrap();
        let square = (&size * &size).unwrap();
        assert!(
            (mean(&square) - 1.0).abs() < 0.04 && (mean(&(&square * &square).unwrap()) - fourth_moment).abs() < 0.3
        );
    }
    assert!(matches!(Tensor::random_normal(&[1], 0, DType::I32, &cpu), Err(Error::UnsupportedDType { .. })));
}

#[test]
fn elements_and_unit_axes() {
    for device in devices() {
        let a = counting(&[2, 3], DType::I32, &device).step_by(1, -1).unwrap();
        assert_eq!((a.get(&[0, 0]), a.get(&[1, 2])), (Ok(2), Ok(3)));
        assert!(a.get::<i32>(&[0, 3]).is_err() && a.get::<i32>(&[0]).is_err() && a.item::<i32>().is_err());
        assert!(matches!(a.get::<f32>(&[0, 0]), Err(Error::DTypeMismatch { .. })));
        let padded = a.unsqueeze(2).unwrap().unsqueeze(0).unwrap();
        assert_eq!((padded.shape(), padded.get(&[0, 1, 0, 0])), (&[1, 2, 3, 1][..], Ok(5)));
        assert_eq!(padded.squeeze(3).unwrap().squeeze(0).unwrap().desc(), a.desc());
        assert!(a.squeeze(0).is_err() && a.squeeze(2).is_err() && a.unsqueeze(3).is_err());
    }
}

#[test]
fn concatenation() {
    for device in devices() {
        let (a, b) = (counting(&[2, 2], DType::F32, &device), counting(&[1, 2], DType::F32, &device));
        let parts = [a.transpose().unwrap(), a.slice(0, ..0).unwrap(), b.clone()];
        assert_eq!(Tensor::concat(&parts, 0).unwrap().to_string(), "[[0. 2.]\n [1. 3.]\n [0. 1.]]");
        assert_eq!(Tensor::concat([&b, &b], 1).unwrap().to_string(), "[[0. 1. 0. 1.]]");
        assert!(matches!(Tensor::concat([&a, &b], 1), Err(Error::Extent { extents: [2, 1], .. })));
        assert!(matches!(Tensor::concat([&a, &b.squeeze(0).unwrap()], 0), Err(Error::Rank { operand: 1, .. })));
        assert!(matches!(Tensor::concat([&a], 2), Err(Error::Axis { .. })));
    }
    let (bytes, signed) = (Tensor::from_vec(vec![200u8], &[1]).unwrap(), Tensor::from_vec(vec![-1i8], &[1]).unwrap());
    assert_eq!(Tensor::concat([&bytes, &signed], 0).unwrap().to_vec(), Ok(vec![200i16, -1]));
    assert!(matches!(Tensor::concat([], 0), Err(Error::InputCount { .. })));
}

#[test]
fn operators_broadcast_and_promote_as_in_numpy() -> einfold::Result<()> {
    for device in devices() {
        let (a, row) = (counting(&[2, 2], DType::F32, &device), Tensor::arange(1..3, DType::F32, &device)?);
        assert_eq!((((&a + &row)? * 2)? - a.clone())?.to_vec::<f32>()?, [2.0, 5.0, 4.0, 7.0]);
        assert_eq!((-(1.0 - (&a / row.clone())?)?)?.to_vec::<f32>()?, [-1.0, -0.5, 1.0, 0.5]);
        assert_eq!((4 / &row)?.to_vec::<f32>()?, [4.0, 2.0]);
        assert!(matches!(&a + counting(&[3], DType::F32, &device), Err(Error::Extent { .. })));
    }
    let bytes = Tensor::from_vec(vec![150u8], &[])?;
    assert_eq!(
        ((&bytes + 200)?.item(), (&bytes * 0.5)?.item(), (&bytes / 300)?.item()),
        (Ok(94u8), Ok(75f64), Ok(0.5))
    );
    assert!(matches!(&bytes + 300, Err(Error::UnsupportedDType { .. })));
    assert_eq!((Tensor::from_vec(vec![true], &[])? + 1)?.item(), Ok(2i64));
    #[cfg(feature = "num-complex-0-4")]
    {
        let turned = (Tensor::from_vec(vec![2f32], &[])? * num_complex::Complex64::i())?;
        assert_eq!(turned.conj().get(&[]), Ok(num_complex::Complex32::new(0.0, -2.0)));
    }
    Ok(())
}

#[test]
fn sequences_of_operands() -> einfold::Result<()> {
    let chain: Vec<Tensor> = (1..=6).map(|factor| Tensor::from_vec(vec![factor, 1], &[2])).collect::<Result<_, _>>()?;
    assert_eq!(contract_iter("i,i,i,i,i,i->", &chain)?.item(), Ok(721));
    assert_eq!(contract_iter("i,i", chain.iter().skip(4).map(Tensor::view))?.item(), Ok(31));
    assert_eq!(contract_iter("i,i", [&chain[1] as &dyn einfold::Operand, &View::new(&[3, 4], &[2])?])?.item(), Ok(10));
    assert!(matches!(contract_iter("i,i", chain), Err(Error::InputCount { .. })));
    Ok(())
}

#[test]
fn printing() {
    for device in devices() {
        let a = (counting(&[2, 2], DType::F32, &device) / 3).unwrap();
        assert_eq!(format!("{a:.2}"), "[[0.   0.33]\n [0.67 1.  ]]");
        assert_eq!(format!("{a:.1?}"), format!("Tensor([[0. , 0.3],\n        [0.7, 1. ]], f32[2, 2] on {device})"));
        let backwards = counting(&[2000], DType::I32, &device).step_by(0, -1).unwrap();
        assert_eq!(backwards.to_string(), "[1999 1998 1997 ...    2    1    0]");
    }
    let third = Tensor::from_vec(vec![1.0 / 3.0], &[]).unwrap();
    assert_eq!(third.to_string(), "0.3333333333333333");
    assert_eq!(contract("", &[&third]).unwrap().broadcast(&[1 << 40]).unwrap().to_string().len(), 71);
    assert!(third.broadcast(&[2; 50]).unwrap().to_string().len() < 1 << 20);
    assert_eq!(third.broadcast(&[1; 1024]).unwrap().to_string().len(), 2058);
    assert_eq!(format!("{:?}", third.broadcast(&[0, 2]).unwrap()), "Tensor([], f64[0, 2] on cpu)");
}

#[cfg(feature = "ndarray-0-17")]
mod arrays {
    use einfold::{DType, Device, Tensor, contract, contract_into};
    use ndarray::{Array, ArrayRef2, Axis, array, s};

    use super::counting;

    #[test]
    fn a_reference_is_an_operand_and_an_output() {
        fn square(a: &ArrayRef2<i32>, mut out: &mut ArrayRef2<i32>) {
            contract_into("ij,jk->ik", &[&a, &a], 1, 0, &mut out).unwrap();
        }
        let mut out = ndarray::ArcArray2::zeros((2, 2));
        let shared = out.clone();
        square(&array![[1, 2], [3, 4]].t(), &mut out);
        assert_eq!((out, shared.sum()), (array![[7, 15], [10, 22]].into_shared(), 0));
    }

    #[test]
    fn owned_arrays_go_there_and_back_in_their_own_memory() {
        let mut array = Array::from_iter(0..48).into_shape_with_order((4, 3, 4)).unwrap();
        array = array.slice_move(s![1..3, .., ..]).permuted_axes([2, 0, 1]);
        array.invert_axis(Axis(1));
        let (want, address) = (array.clone().into_dyn(), array.as_ptr());
        let tensor = Tensor::try_from(array).unwrap();
        assert_eq!(tensor.to_vec(), Ok(want.iter().copied().collect::<Vec<i32>>()));
        let back = tensor.into_array::<i32>().unwrap();
        assert_eq!((back.as_ptr(), &back), (address, &want));
        let empty = Tensor::try_from(Array::<f32, _>::zeros((0, 2))).unwrap();
        assert_eq!(empty.into_array::<f32>().unwrap().shape(), [0, 2]);
    }

    /// The sizes reach each kind of host memory: small, on a cache line, pooled, and on huge pages.
    #[test]
    fn results_become_arrays_with_no_copy() {
        for len in [1, 5, 1001, 50_001, 600_001] {
            let result = contract("i->i", &[&counting(&[len], DType::F32, &Device::cpu())]).unwrap();
            let address = result.as_slice::<f32>().unwrap().as_ptr();
            let array = result.into_array::<f32>().unwrap();
            assert_eq!(array.as_ptr(), address, "{len}");
            assert!(array.clone().iter().copied().eq((0..len).map(|at| at as f32)));
        }
    }

    #[test]
    fn tensors_that_cannot_give_their_memory_away_are_copied() {
        for device in crate::devices::devices() {
            let a = counting(&[2, 2], DType::I32, &device);
            assert_eq!(a.transpose().unwrap().into_array(), Ok(array![[0, 2], [1, 3]].into_dyn()));
            assert!(a.clone().into_array::<f32>().is_err());
            let overlapping = counting(&[8], DType::I32, &device).as_strided(&[2, 2, 2], &[1, 1, 5], 0).unwrap();
            assert_eq!(overlapping.into_array(), Ok(array![[[0, 5], [1, 6]], [[1, 6], [2, 7]]].into_dyn()));
        }
    }
}

#[cfg(feature = "files")]
mod files {
    use std::io::Cursor;

    use einfold::{DType, Device, Error, Tensor, TensorFile};

    use super::counting;

    #[test]
    fn tensors_print_as_numpy_printed_them() {
        let bytes = Cursor::new(include_bytes!("../fixtures/tensors/printed.npz"));
        let mut file = TensorFile::from_reader(bytes, "printed.npz").unwrap();
        assert!(file.names().len() > 100);
        for number in 0..file.names().len() / 2 {
            let [array, text] = ["array", "text"].map(|kind| file.read(&format!("{kind} {number}")).unwrap());
            assert_eq!(file.desc(&format!("array {number}")), Ok(array.desc()));
            assert_eq!(array.to_string(), String::from_utf8(text.to_bytes().unwrap()).unwrap(), "{}", array.desc());
        }
    }

    #[test]
    fn every_dtype_survives_every_format_that_holds_it() {
        let folder = tempfile::tempdir().unwrap();
        let narrow = &[DType::BF16, DType::F8E4M3, DType::F8E5M2][..];
        for (name, lacking) in [("a.npy", narrow), ("a.npz", narrow), ("a.safetensors", &[DType::C128])] {
            let path = folder.path().join(name);
            for &dtype in DType::ALL {
                let tensor = counting(&[2, 3], DType::U8, &Device::cpu()).cast(dtype).unwrap().transpose().unwrap();
                assert_eq!(tensor.save(&path), TensorFile::check_destination(&path, dtype));
                assert_eq!(matches!(tensor.save(&path), Err(Error::File { .. })), lacking.contains(&dtype));
                if !lacking.contains(&dtype) {
                    let read = Tensor::load(&path).unwrap();
                    assert_eq!((read.shape(), read.dtype(), read.to_bytes()), (&[3, 2][..], dtype, tensor.to_bytes()));
                }
            }
        }
    }

    #[test]
    fn archives_keep_their_names_and_a_refusal_keeps_the_old_file() {
        let (folder, device) = (tempfile::tempdir().unwrap(), crate::devices::devices().pop().unwrap());
        let (mask, weight) = (Tensor::from_vec(vec![true], &[1]).unwrap(), counting(&[3], DType::F32, &device));
        let odd = "layer/0 \"é\".npy";
        for path in ["a.npz", "a.SafeTensors"].map(|name| folder.path().join(name)) {
            TensorFile::write(&path, [("mask", &mask), (odd, &weight)]).unwrap();
            let error = TensorFile::write(&path, [("x", &mask), ("x", &weight)]).unwrap_err();
            assert!(error.is_bad_input() && error.to_string().ends_with("two tensors are named \"x\""));
            let mut file = TensorFile::open(&path).unwrap();
            assert_eq!(file.read(odd).unwrap().to_vec(), Ok(vec![0f32, 1.0, 2.0]));
            assert_eq!(file.read("mask").unwrap().item(), Ok(true));
            assert!(matches!(file.read("bias"), Err(Error::File { file, .. }) if file == path));
            assert!(Tensor::load(&path).unwrap_err().to_string().contains("2 arrays"));
        }
        assert!(TensorFile::write(folder.path().join("b.npy"), [("x", &mask)]).is_err());
        assert!(TensorFile::write(folder.path().join("b.safetensors"), [("__metadata__", &mask)]).is_err());
        assert!(matches!(Tensor::load(folder.path().join("missing.npy")), Err(Error::Io { .. })));
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
    }
}
