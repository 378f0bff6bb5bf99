//! Any string is refused with a place, or prints as itself and contracts as the oracle does.

use crate::reference::{Array, Fill, Oracle};
use einfold::{DType, Device, Einsum, Error, Operand, Tensor};

pub fn check(bytes: &[u8]) {
    let text = &String::from_utf8_lossy(bytes);
    match Einsum::parse(text) {
        Ok(einsum) => {
            let printed = einsum.to_string();
            assert_eq!(Einsum::parse(&printed).unwrap().to_string(), printed);
            contract(text, &printed);
        }
        Err(error) => {
            assert!(matches!(&error, Error::Expression { span, .. } if span.start < text.chars().count()));
            assert!(error.to_string().contains('^'));
        }
    }
}

/// The first eight labels get extent 2 and the others 1, which keeps any expression cheap.
fn contract(text: &str, printed: &str) {
    let inputs = printed.split("->").next().unwrap().replace(['(', ')'], "").replace("...", ".");
    if inputs.chars().count() > 300 || inputs.split(',').any(|term| term.chars().count() > 12) {
        return;
    }
    let (mut long, mut rng) = (Vec::new(), fastrand::Rng::with_seed(0));
    let mut extent = |label: char| {
        if long.len() < 8 && !long.contains(&label) {
            long.push(label);
        }
        1 + usize::from(long.contains(&label))
    };
    let shapes = inputs.split(',').map(|term| term.chars().map(&mut extent).collect::<Vec<_>>());
    let arrays: Vec<Array> = shapes.map(|shape| Array::dense(&shape, DType::I64, Fill::Random, &mut rng)).collect();
    let tensors: Vec<Tensor> = arrays.iter().map(|array| array.to(&Device::cpu()).unwrap()).collect();
    let result = einfold::contract(text, &tensors.iter().map(|x| x as &dyn Operand).collect::<Vec<_>>());
    Oracle::new(text, &arrays).check(&result.unwrap()).unwrap();
}
