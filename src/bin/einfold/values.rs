//! Shapes, sizes and dtypes as people type them. Each parser suits clap's `value_parser`.

use einfold::DType;

/// The extents of one operand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShapeArgument(pub Vec<usize>);

/// Reads `2x3`, `2×3`, `2,3`, `(2, 3)`, `[2, 3]` and `(5,)`. `()` and the empty string are a 0-d operand.
pub fn shape(text: &str) -> Result<ShapeArgument, String> {
    let text = text.trim();
    let inside = |open, close| text.strip_prefix(open).and_then(|rest: &str| rest.strip_suffix(close));
    let list = inside('(', ')').or_else(|| inside('[', ']')).unwrap_or(text).trim();
    if list.is_empty() {
        return Ok(ShapeArgument(Vec::new()));
    }
    let extents = list.strip_suffix(',').unwrap_or(list).split(['x', 'X', '×', ',']).map(|part| part.trim().parse());
    extents.collect::<Result<_, _>>().map(ShapeArgument).map_err(|_| "type a shape as 2x3, 2,3 or (2, 3)".to_owned())
}

/// Reads a number of bytes: `400000`, `1e9`, `2GB` (powers of 1,000) or `1.5 GiB` (powers of 1,024), in any case.
pub fn size(text: &str) -> Result<usize, String> {
    let advice = || "type a size as 400000, 512MiB or 2GB".to_owned();
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = &text[number.len()..];
    let prefix = unit.strip_suffix('b').unwrap_or(unit);
    let (prefix, base) = prefix.strip_suffix('i').filter(|p| !p.is_empty()).map_or((prefix, 1000u64), |p| (p, 1024));
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == prefix).ok_or_else(advice)?;
    let (number, unit) = (number.trim(), base.pow(power as u32));
    let bytes = match (number.parse::<u64>(), number.parse::<f64>()) {
        (Ok(whole), _) => u128::from(whole) * u128::from(unit),
        (_, Ok(real)) if real >= 0.0 => (real * unit as f64) as u128,
        _ => return Err(advice()),
    };
    usize::try_from(bytes).map_err(|_| "that is more bytes than an address can count".to_owned())
}

/// Reads a dtype's short name, or the one that NumPy or PyTorch has for it, with or without the module's.
pub fn dtype(text: &str) -> Result<DType, String> {
    let lower = text.trim().to_ascii_lowercase();
    let name = ["np.", "numpy.", "torch."].iter().find_map(|module| lower.strip_prefix(module)).unwrap_or(&lower);
    let kinds = [("bfloat", "bf"), ("float", "f"), ("complex", "c"), ("uint", "u"), ("int", "i")];
    let short = match name {
        "float8_e4m3fn" | "e4m3" => "f8e4m3".to_owned(),
        "float8_e5m2" | "e5m2" => "f8e5m2".to_owned(),
        "half" => "f16".to_owned(),
        "single" => "f32".to_owned(),
        "double" => "f64".to_owned(),
        _ => kinds
            .iter()
            .find_map(|(long, short)| Some(format!("{short}{}", name.strip_prefix(long)?)))
            .unwrap_or(name.into()),
    };
    let names = || DType::ALL.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(", ");
    DType::from_name(&short)
        .ok_or_else(|| format!("`{text}` is no dtype; use a name such as float32, or one of {}", names()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_read_as_people_type_them() {
        for text in ["2x3", "2,3", "(2, 3)", "[2,3]", " 2 × 3 ", "(2, 3,)"] {
            assert_eq!(shape(text), Ok(ShapeArgument(vec![2, 3])), "{text}");
        }
        assert_eq!(shape("(5,)"), Ok(ShapeArgument(vec![5])));
        assert_eq!(shape("()"), Ok(ShapeArgument(vec![])));
        for text in ["2x", "x", "(2,3", "-1", "2.5", ",", "99999999999999999999"] {
            assert!(shape(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_read_as_people_type_them() {
        let table = [("0", 0), ("400_000", 400_000), ("512MiB", 512 << 20), ("2GB", 2_000_000_000), ("7b", 7)];
        for (text, bytes) in table.into_iter().chain([("1.5 kib", 1536), ("1e6", 1_000_000), ("3M", 3_000_000)]) {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "GB", "-1", "2iB", "2 bits", "nan", "inf", "1e30", "99999999PB"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
