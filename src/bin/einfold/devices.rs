//! `einfold devices`, and the device that the other commands use.

use einfold::{DType, Device};

use crate::failure::{Outcome, say};

/// The device that `--device` names, or else the process's default.
pub fn open(name: Option<&str>) -> Outcome<Device> {
    Ok(name.map_or_else(Device::get_default, str::parse)?)
}

pub fn main() -> Outcome {
    describe(&Device::cpu())?;
    for (backend, nth) in [("cuda", Device::cuda as fn(usize) -> _), ("wgpu", Device::wgpu)] {
        match nth(0) {
            Ok(_) => (0..).map_while(|index| nth(index).ok()).try_for_each(|device| describe(&device))?,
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
