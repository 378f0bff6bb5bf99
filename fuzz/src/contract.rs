//! Plans and runs a case that the bytes choose, and compares it with the oracle.

use crate::reference::{Case, Dice, Slicing};
use einfold::Device;

pub fn check(tape: &[u8]) {
    let dice = &mut Dice::new(tape.len() as u64, tape);
    let work = 1 << dice.pick(&[8, 10, 10, 12, 12, 12, 14, 16]);
    let (slicing, case) = (Slicing::draw(dice), Case::draw(dice, work));
    if let Err(fault) = slicing.check(&case, &Device::cpu()) {
        panic!("{fault}");
    }
}
