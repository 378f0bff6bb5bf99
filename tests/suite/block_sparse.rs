//! Block-sparse contractions against dense ones. Elements are small integers, so every result is exact.

use std::collections::BTreeMap;

use einfold::DType::{self, *};
use einfold::{
    BlockDesc, BlockOperand, BlockStructure, BlockTensor, Device, Einsum, Error, Operand, Tensor, contract,
    contract_blocks, contract_each, contract_iter,
};
use fastrand::Rng;

use crate::devices::{devices, setting};

type Sections = BTreeMap<char, Vec<usize>>;

fn draw(shape: &[usize], dtype: DType, rng: &mut Rng) -> Tensor {
    let wide = if dtype.is_complex() { C128 } else { F64 };
    let parts =
        (0..wide.size() / 8 * shape.iter().product::<usize>()).flat_map(|_| f64::from(rng.i8(-1..=1)).to_le_bytes());
    Tensor::from_bytes(&parts.collect::<Vec<_>>(), shape, wide).unwrap().cast(dtype).unwrap()
}

fn tensor(term: &str, sections: &Sections, share: f64, dtype: DType, rng: &mut Rng) -> BlockTensor {
    let axes: Vec<_> = term.chars().map(|label| &sections[&label]).collect();
    let all = axes.iter().fold(vec![vec![]], |blocks, axis| {
        blocks.iter().flat_map(|block| (0..axis.len()).map(move |at| [block, &[at][..]].concat())).collect::<Vec<_>>()
    });
    let structure = BlockStructure::new(&axes, all.into_iter().filter(|_| rng.f64() < share)).unwrap();
    BlockTensor::new(&structure, draw(&[structure.elements()], dtype, rng)).unwrap()
}

/// The dense tensor on the CPU, put together from the blocks without the code under test.
fn dense(tensor: &BlockTensor) -> Tensor {
    let (tensor, structure) = (tensor.to(&Device::cpu()).unwrap(), tensor.structure());
    let mut whole = Tensor::zeros(&structure.shape(), tensor.values().dtype(), &Device::cpu()).unwrap();
    for (coordinates, _) in structure.blocks().filter(|block| !block.1.is_empty()) {
        let mut part = whole.view_mut().unwrap();
        for (axis, (&at, sections)) in coordinates.iter().zip(structure.sections()).enumerate() {
            let start: usize = sections[..at].iter().sum();
            part = part.slice(axis, start..start + sections[at]).unwrap();
        }
        einfold::contract_into("...", &[&tensor.block(coordinates).unwrap()], 1, 0, &mut part).unwrap();
    }
    whole
}

fn numbers(tensor: &Tensor) -> (Vec<usize>, DType, Vec<f64>) {
    let bytes = tensor.to(&Device::cpu()).unwrap().cast(C128).unwrap().to_bytes().unwrap();
    (tensor.shape().to_vec(), tensor.dtype(), bytes.as_chunks().0.iter().map(|&own| f64::from_le_bytes(own)).collect())
}

/// Contracts on `device`, checks the result against dense tensors on the CPU, and returns it.
fn check(einsum: &Einsum, expression: &str, operands: &[BlockTensor], device: &Device) -> BlockTensor {
    let moved: Vec<_> = operands.iter().map(|operand| operand.to(device).unwrap()).collect();
    let result = einsum.contract_blocks(&moved.iter().map(|own| own as &dyn BlockOperand).collect::<Vec<_>>()).unwrap();
    let wide = operands.iter().map(|own| dense(own).cast(DType::promote([own.values().dtype(), F64])).unwrap());
    let expected = contract_iter(expression, wide).unwrap().cast(result.values().dtype()).unwrap();
    assert!(numbers(&dense(&result)) == numbers(&expected), "{expression} on {operands:?} on {device}");
    result
}

fn network(rng: &mut Rng, dtype: DType) -> (String, Vec<BlockTensor>) {
    let labels = &['a', 'b', 'c', 'd', 'e', 'f'][..rng.usize(1..=6)];
    let mut axis = |&label: &char| {
        let extents = [&[1][..], &[0, 1, 2, 3], &[1, 2, 4]][rng.usize(..3)];
        (label, (0..rng.usize(1..=3)).map(|_| *rng.choice(extents).unwrap()).collect())
    };
    let sections: Sections = labels.iter().map(&mut axis).collect();
    let terms: Vec<String> =
        (0..rng.usize(1..=4)).map(|_| (0..rng.usize(..=4)).map(|_| *rng.choice(labels).unwrap()).collect()).collect();
    let mut output: Vec<char> =
        labels.iter().copied().filter(|&label| terms.concat().contains(label) && rng.bool()).collect();
    rng.shuffle(&mut output);
    let operands = terms.iter().map(|term| {
        let operand = tensor(term, &sections, [0.0, 0.3, 0.7, 0.7, 1.0, 1.0][rng.usize(..6)], dtype, rng);
        if rng.bool() { operand.conj() } else { operand }
    });
    (format!("{}->{}", terms.join(","), String::from_iter(output)), operands.collect())
}

#[test]
fn random_structures_agree_with_dense_tensors() {
    for device in devices() {
        let mut rng = Rng::with_seed(setting("EINFOLD_TEST_SEED").unwrap_or(0));
        let dtypes: Vec<_> =
            [F32, C64, F64, C128, F16, BF16].into_iter().filter(|&dtype| device.supports(dtype)).collect();
        let mut blockless = 0;
        for case in 0..setting("EINFOLD_TEST_CASES").unwrap_or(if device.is_cpu() { 300 } else { 36 }) as usize {
            let (expression, operands) = network(&mut rng, dtypes[case % dtypes.len()]);
            let result = check(&Einsum::parse(&expression).unwrap(), &expression, &operands, &device);
            assert_eq!(numbers(&result.to_dense().unwrap()), numbers(&dense(&result)));
            blockless += usize::from(result.structure().blocks().len() == 0);
        }
        assert!(blockless > 0);
    }
}

#[test]
fn products_and_long_sums_agree_with_dense_tensors() {
    let sections = [('i', vec![150, 1, 37]), ('j', vec![3, 401, 64, 18]), ('k', vec![70, 2, 5]), ('b', vec![2, 1])];
    let sections: Sections = sections.into_iter().chain([('l', vec![20_000, 3]), ('w', vec![1, 2, 1])]).collect();
    let expressions =
        ["ij,jk->ik", "ji,kj->ki", "ij,kj->ik", "ji,jk->ik", "bkj,bji->kbi", "kwj,ji,wb->kbi", "lw,lb->wb", "l,l->"];
    for device in devices() {
        let (mut rng, dtypes) =
            (Rng::with_seed(1), [F32, C64, F64, C128].into_iter().filter(|&own| device.supports(own)));
        for (dtype, expression) in dtypes.flat_map(|dtype| expressions.map(|expression| (dtype, expression))) {
            let terms = expression.split_once("->").unwrap().0.split(',');
            let operands: Vec<_> = terms.map(|term| tensor(term, &sections, 0.9, dtype, &mut rng)).collect();
            check(&Einsum::parse(expression).unwrap(), expression, &operands, &device);
        }
    }
}

#[test]
fn the_bits_repeat_on_any_number_of_threads() {
    let sections: Sections = [('i', vec![300, 30]), ('j', vec![90, 500, 7]), ('w', vec![1, 1])].into();
    let mut rng = Rng::with_seed(2);
    let [x, y] = ["iwj", "ji"].map(|term| {
        let structure = tensor(term, &sections, 0.9, F32, &mut rng).structure().clone();
        BlockTensor::new(&structure, Tensor::random_normal(&[structure.elements()], 0, F32, &Device::cpu()).unwrap())
            .unwrap()
    });
    let bits = |device: &Device| {
        let (x, y) = (x.to(device).unwrap(), y.to(device).unwrap());
        contract_blocks("iwj,jk,kwl->il", &[&x, &y, &x]).unwrap().values().to_bytes().unwrap()
    };
    devices().iter().for_each(|device| assert!(bits(device) == bits(device)));
    assert!(bits(&Device::cpu_with_threads(1).unwrap()) == bits(&Device::cpu_with_threads(3).unwrap()));
}

fn descs(operands: &[BlockTensor]) -> Vec<BlockDesc> {
    operands.iter().map(|own| BlockDesc::new(own.structure(), own.values().desc()).unwrap()).collect()
}

#[test]
fn the_memory_limit_slices_or_refuses() {
    let (sections, mut rng): (Sections, _) =
        ("abcdef".chars().map(|label| (label, vec![5, 9, 0, 4])).collect(), Rng::with_seed(3));
    for (device, expression) in devices().iter().flat_map(|own| [(own, "abc,cfd,dbe,efa->"), (own, "abc,cfd,dbe->afe")])
    {
        let terms = expression.split_once("->").unwrap().0.split(',');
        let operands: Vec<_> = terms.map(|term| tensor(term, &sections, 0.6, F32, &mut rng)).collect();
        let limited = |bytes: usize| Einsum::parse(expression).unwrap().memory_limit(bytes);
        let Err(Error::MemoryLimit { limit: 1, needed, .. }) = limited(1).plan_blocks(&descs(&operands), device) else {
            panic!("one byte is enough");
        };
        assert_eq!(limited(needed).plan_blocks(&descs(&operands), device).unwrap().peak_memory(), needed);
        assert!(limited(needed / 5).plan_blocks(&descs(&operands), device).unwrap().peak_memory() <= needed / 5);
        check(&limited(needed / 5), expression, &operands, device);
    }
}

#[test]
fn a_large_product_on_the_cpu_runs_charge_by_charge() {
    let (mut rng, charges): (_, Vec<i64>) = (Rng::with_seed(8), (0..8).collect());
    let structure = BlockStructure::from_charges(&[[8; 8]; 4], &[&charges; 4], &[8], &[0]).unwrap();
    // One charge is missing from the first operand, so the second's gradient is zero there.
    let some = structure.blocks().map(|block| block.0).filter(|block| (block[0] + block[2]) % 8 != 3);
    let operands = [BlockStructure::new(structure.sections(), some).unwrap(), structure.clone()]
        .map(|own| BlockTensor::new(&own, draw(&[own.elements()], F64, &mut rng)).unwrap());
    let (einsum, bytes) = (Einsum::parse("kjcb,akic->ijab").unwrap(), 8 * structure.elements());
    // A limit that the whole product misses gives slices instead.
    let [parts, slices] = [einsum.clone(), einsum.memory_limit(2 * bytes)]
        .map(|einsum| einsum.plan_blocks(&descs(&operands), &Device::cpu()).unwrap());
    assert!(std::thread::available_parallelism().unwrap().get() > 8 || parts.peak_memory() < 2 * bytes, "{parts}");
    let run = |plan: &einfold::BlockPlan| {
        let result = plan.run(&[operands[0].values(), operands[1].values()]).unwrap();
        [plan.gradient(1).unwrap().run(&[operands[0].values(), &result]).unwrap(), result]
            .map(|own| own.to_vec::<f64>())
    };
    assert!(run(&parts) == run(&slices));
}

#[test]
fn gradients_are_adjoint_to_their_contraction() {
    for device in devices() {
        let mut rng = Rng::with_seed(4);
        for _ in 0..if device.is_cpu() { 100 } else { 12 } {
            let (expression, operands) = network(&mut rng, C64);
            let plan = Einsum::parse(&expression).unwrap().plan_blocks(&descs(&operands), &device).unwrap();
            let values: Vec<_> = operands.iter().map(|own| own.values().to(&device).unwrap()).collect();
            let run = |plan: &einfold::BlockPlan, values: &[Tensor]| {
                plan.run(&values.iter().map(|own| own as &dyn Operand).collect::<Vec<_>>()).unwrap()
            };
            let dot = |x: &Tensor, y: &Tensor| numbers(&contract("i,i", &[&x.conj(), y]).unwrap());
            let (operand, cotangent) = (rng.usize(..values.len()), draw(plan.output_desc().shape(), C64, &mut rng));
            let (mut varied, mut others): (_, Vec<_>) = (values.clone(), values.iter().map(Tensor::conj).collect());
            varied[operand] = draw(values[operand].shape(), C64, &mut rng).to(&device).unwrap();
            others[operand] = cotangent.to(&device).unwrap();
            let gradient = run(&plan.gradient(operand).unwrap(), &others);
            assert_eq!(dot(&gradient, &varied[operand]), dot(&others[operand], &run(&plan, &varied)), "{expression}");
        }
    }
}

#[test]
fn launches_do_not_grow_with_the_blocks() {
    for device in devices() {
        let plan = |count: i64| {
            let (sections, charges): (Vec<_>, Vec<_>) = (0..count).map(|at| (1 + at as usize % 5, at % 5)).unzip();
            let structure = BlockStructure::from_charges(&[&sections; 3], &[&charges; 3], &[5], &[0]).unwrap();
            let desc =
                BlockDesc::new(&structure, einfold::TensorDesc::new(&[structure.elements()], F32).unwrap()).unwrap();
            Einsum::parse("abc,cde->abde").unwrap().plan_blocks(&[desc.clone(), desc], &device).unwrap()
        };
        assert!([5, 10].map(plan).iter().all(|plan| plan.launches() <= 4));
    }
}

#[test]
fn arithmetic_agrees_with_dense_tensors() {
    let (sections, mut rng): (Sections, _) =
        ([('i', vec![2, 0, 3]), ('j', vec![1, 4]), ('k', vec![3, 2])].into(), Rng::with_seed(5));
    let [x, y] = [C64, F32].map(|dtype| tensor("ijk", &sections, 0.5, dtype, &mut rng));
    let (a, b) = (dense(&x), dense(&y));
    for device in devices() {
        let (x, y, vector) = (x.to(&device).unwrap(), y.to(&device).unwrap(), draw(&[5], F32, &mut rng));
        let pairs = [
            (dense(&x.conj().add(&y.scale(2).unwrap()).unwrap()), (&a.conj() + &b.scale(2).unwrap()).unwrap()),
            (dense(&x.permute(&[2, 0, 1]).unwrap()), a.permute(&[2, 0, 1]).unwrap()),
            (x.dot(&y).unwrap(), contract("ijk,ijk", &[&a.conj(), &b]).unwrap()),
            (dense(&BlockTensor::from_dense(&a.to(&device).unwrap(), x.structure()).unwrap()), a.clone()),
            (
                dense(&contract_blocks("...k,k", &[&x, &vector.to(&device).unwrap().step_by(0, -1).unwrap()]).unwrap()),
                contract("...k,k", &[&a, &vector.step_by(0, -1).unwrap()]).unwrap(),
            ),
        ];
        pairs.iter().for_each(|(got, expected)| assert_eq!(numbers(got), numbers(expected)));
        assert_eq!(x.norm().unwrap(), numbers(&a).2.iter().map(|part| part * part).sum::<f64>().sqrt());
    }
}

#[test]
fn unrelated_contractions_agree_with_single_calls() {
    for device in devices() {
        let (mut rng, mut lists) = (Rng::with_seed(6), Vec::new());
        for at in 0..24 {
            let [i, j, k] = [(); 3].map(|()| rng.usize(..30));
            let shapes = [("ij,jk", [[i, j], [j, k]]), ("ii,ij->j", [[i, i], [i, j]]), ("ij,ij->i", [[i, j], [1, j]])];
            let (expression, shapes) = shapes[at % 3];
            lists.push((expression, shapes.map(|shape| draw(&shape, F32, &mut rng).to(&device).unwrap())));
        }
        let borrowed: Vec<_> = lists.iter().map(|(expression, operands)| (*expression, operands.each_ref())).collect();
        let results = contract_each(&borrowed.iter().map(|own| (own.0, &own.1[..])).collect::<Vec<_>>()).unwrap();
        for ((expression, operands), result) in lists.iter().zip(&results) {
            let on_cpu = operands.iter().map(|own| own.to(&Device::cpu()).unwrap());
            assert_eq!(numbers(result), numbers(&contract_iter(expression, on_cpu).unwrap()));
        }
        assert!(results[21].offset() > 0, "the results share no buffer");
    }
}

#[test]
fn bad_input_names_its_cause() {
    let x = tensor("ij", &[('i', vec![1, 2]), ('j', vec![2, 1])].into(), 1.0, F64, &mut Rng::with_seed(7));
    let (huge, integers) = (vec![vec![1usize; 4]; 30], Tensor::zeros(&[9], I32, &Device::cpu()).unwrap());
    let plan = Einsum::parse("ij->ji").unwrap().plan_blocks(&descs(std::slice::from_ref(&x)), &Device::cpu()).unwrap();
    let errors = [
        (contract_blocks("ij,jk", &[&x, &x]).err(), "label j has other sections in operand 0 than in operand 1"),
        (contract_blocks("ij,j", &[&x, &integers]).err(), "label j has extent 3 in operand 0 but 9 in operand 1"),
        (contract_blocks("ij,jk", &[&x]).err(), "expected 2 operands"),
        (BlockTensor::new(x.structure(), integers.clone()).err(), "floats or complex"),
        (BlockTensor::from_blocks(&[[3]], &[([0], integers.clone())]).err(), "block [0] has shape [9]"),
        (BlockStructure::new(&[[1]], [[0], [0]]).err(), "given twice"),
        (BlockStructure::new(&[[1 << 30]; 3], [[0; 3]]).err(), "too large"),
        (BlockStructure::from_charges(&huge, &[[0; 4]; 30], &[1], &[0]).err(), "more than 16777216 blocks"),
        (x.add(&x.permute(&[1, 0]).unwrap()).err(), "label 0 has other sections"),
        (plan.run(&[&integers.slice(0, 1..).unwrap()]).err(), "operand 0 is i32[8]"),
        (plan.gradient(1).err(), "no operand 1"),
    ];
    for (error, expected) in errors {
        let error = error.expect(expected);
        assert!(error.is_bad_input() && error.to_string().contains(expected), "{error}");
    }
}
