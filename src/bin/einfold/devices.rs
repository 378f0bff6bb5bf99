//! `einfold devices`, and the device that the other commands use.

use einfold::{DType, Device};

use crate::failure::{Outcome, say};

/// The device that `--device` names, or else the process's default. Where that is `auto`, it has `dtypes`, and no GPU is
/// even looked for if the job `is_small`.
pub fn open(
    name: Option<&str>,
    dtypes: impl IntoIterator<Item = DType>,
    is_small: &dyn Fn() -> bool,
) -> Outcome<Device> {
    if is_auto(name, std::env::var("EINFOLD_DEVICE").ok().as_deref()) {
        return Ok(if is_small() { Device::cpu() } else { "auto".parse::<Device>()?.or_cpu_for(dtypes) });
    }
    Ok(name.map_or_else(Device::get_default, str::parse)?)
}

fn is_auto(flag: Option<&str>, variable: Option<&str>) -> bool {
    matches!(flag.or(variable), None | Some("" | "auto"))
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

#[cfg(test)]
mod tests {
    use super::is_auto;

    #[test]
    fn only_a_device_that_nobody_named_gives_way() {
        assert!(is_auto(None, None) && is_auto(None, Some("")) && is_auto(None, Some("auto")));
        assert!(is_auto(Some("auto"), Some("wgpu")));
        assert!(!is_auto(Some("wgpu"), None) && !is_auto(None, Some("wgpu")));
    }
}
