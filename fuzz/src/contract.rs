//! Plans and runs a case that the bytes choose, and compares it with the oracle.

use crate::reference::{Case, Dice, Slicing};
use einfold::Device;

pub fn check(tape: &[u8]) {
    let dice = &mut Dice::new(tape.len() as u64, tape);
    let work = 1 << dice.pick(&[6, 6, 7, 7, 8, 8, 8, 9, 9, 10, 10, 10, 11, 12, 12, 14]);
    // Under a tight limit each term can be a slice, and each halving on the way there is planned.
    let slicing = if work <= 1 << 8 { Slicing::draw(dice) } else { Slicing::None };
    let case = Case::draw(dice, work);
    if let Err(fault) = slicing.check(&case, &Device::cpu()) {
        panic!("{fault}");
    }
}
