//! Any text is refused, or is a saved order that can be shown, and that is refused for a network or contracts it rightly.

use einfold::{DType, Device, Einsum, Order};

use crate::reference::{Array, Fill, Oracle};

/// The network of the corpus's `ring` files.
const RING: &str = "ab,bc,cd,dae->e";
const SHAPES: [&[usize]; 4] = [&[2, 3], &[3, 4], &[4, 5], &[5, 2, 3]];

pub fn check(bytes: &[u8]) {
    let Ok(order) = Order::from_json(&String::from_utf8_lossy(bytes)) else { return };
    assert_eq!(Order::from_json(&order.to_json()).unwrap(), order);
    describe(&order);

    let mut rng = fastrand::Rng::with_seed(0);
    let arrays = SHAPES.map(|shape| Array::dense(shape, DType::I64, Fill::Random, &mut rng));
    let [a, b, c, d] = arrays.each_ref().map(|array| array.to(&Device::cpu()).unwrap());
    let descs = [a.desc(), b.desc(), c.desc(), d.desc()];
    if let Ok(plan) = Einsum::parse(RING).unwrap().order(&order).plan(&descs, &Device::cpu()) {
        Oracle::new(RING, &arrays).check(&plan.run(&[&a, &b, &c, &d]).unwrap()).unwrap();
    }
}

/// Shows the order in every way. Whatever its labels, they add no element to the picture.
pub fn describe(order: &Order) {
    assert!(order.to_string().contains("operands"));
    assert_eq!(order.path().len(), order.ssa_path().len());
    let picture = order.to_svg();
    let mut tags = picture.split('<').skip(1).map(|tag| tag.trim_start_matches('/'));
    assert!(tags.all(|tag| tag.starts_with(|c: char| c.is_ascii_lowercase() || c == '?') && tag.contains('>')));
    assert!(!picture.contains(|c: char| c < ' ' && !c.is_ascii_whitespace()));
}
