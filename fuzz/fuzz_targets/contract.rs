//! Plans and runs a case that the bytes choose, and compares it with the oracle.
#![no_main]

use einfold::Device;
use einfold_fuzz::reference::{Case, Dice};

libfuzzer_sys::fuzz_target!(|tape: &[u8]| {
    let dice = &mut Dice::new(tape.len() as u64, tape);
    let work = 1 << dice.pick(&[8, 10, 10, 12, 12, 12, 14, 16]);
    if let Err(fault) = Case::draw(dice, work).check(&Device::cpu(), |einsum| einsum) {
        panic!("{fault}");
    }
});
