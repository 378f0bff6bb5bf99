//! `einfold devices`.

use einfold::{DType, Device};

use crate::failure::{Outcome, say};

pub fn main() -> Outcome {
    describe(&Device::cpu())?;
    for (backend, open) in [("cuda", Device::cuda as fn(usize) -> _), ("wgpu", Device::wgpu)] {
        match open(0) {
            Ok(_) => (0..).map_while(|index| open(index).ok()).try_for_each(|device| describe(&device))?,
            Err(error) => say(format_args!("{backend:<8}none: {error}"))?,
        }
    }
    say(format_args!("{:<8}{}", "auto", Device::auto()))
}

fn describe(device: &Device) -> Outcome {
    let gibibytes = device.total_memory() as f64 / f64::from(1 << 30);
    let lacking: Vec<&str> = DType::ALL.iter().filter(|&&dtype| !device.supports(dtype)).map(|d| d.name()).collect();
    let dtypes = if lacking.is_empty() { "every dtype".to_owned() } else { format!("no {}", lacking.join(", ")) };
    say(format_args!("{device:<8}{}; {gibibytes:.1} GiB; {dtypes}", device.description()))
}
