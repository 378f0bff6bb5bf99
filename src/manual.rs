//! Runs the manual's Rust samples as doctests.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[doc = include_str!($path)]
        mod $name {}
    )*};
}

pages! {
    readme: "../README.md",
    api: "../docs/api.md",
    blocks: "../docs/blocks.md",
    cpu: "../docs/cpu.md",
    devices: "../docs/devices.md",
    eight_bits: "../docs/eight-bits.md",
    formulas: "../docs/formulas.md",
    planner: "../docs/planner.md",
    semantics: "../docs/semantics.md",
    tensors: "../docs/tensors.md",
    toolkit: "../docs/toolkit.md",
}
