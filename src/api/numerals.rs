//! The elements of a printed tensor as texts of one width, with their decimal points in line, by NumPy's rules.

use bytemuck::pod_collect_to_vec as elements;
use half::{bf16, f16};

use crate::types::{DType, Fp8};

/// The text of each element in `bytes`. A float has the fewest digits that identify it, up to `decimals` after the point.
pub(super) fn numerals(bytes: &[u8], dtype: DType, decimals: Option<usize>) -> Vec<String> {
    fn integers<T: bytemuck::Pod + ToString>(bytes: &[u8]) -> Vec<String> {
        right_aligned(elements::<u8, T>(bytes).iter().map(T::to_string).collect())
    }
    fn widened<T: bytemuck::Pod + Into<f64>>(bytes: &[u8]) -> Vec<f64> {
        elements::<u8, T>(bytes).into_iter().map(T::into).collect()
    }
    let values = match dtype {
        DType::Bool => return bytes.iter().map(|&byte| if byte == 0 { "False" } else { " True" }.into()).collect(),
        DType::I8 => return integers::<i8>(bytes),
        DType::I16 => return integers::<i16>(bytes),
        DType::I32 => return integers::<i32>(bytes),
        DType::I64 => return integers::<i64>(bytes),
        DType::U8 => return integers::<u8>(bytes),
        DType::U16 => return integers::<u16>(bytes),
        DType::U32 => return integers::<u32>(bytes),
        DType::U64 => return integers::<u64>(bytes),
        DType::F8E4M3 => bytes.iter().map(|&code| Fp8::E4M3.decode(code).into()).collect(),
        DType::F8E5M2 => bytes.iter().map(|&code| Fp8::E5M2.decode(code).into()).collect(),
        DType::F16 => widened::<f16>(bytes),
        DType::BF16 => widened::<bf16>(bytes),
        DType::F32 | DType::C64 => widened::<f32>(bytes),
        DType::F64 | DType::C128 => widened::<f64>(bytes),
    };
    // The shortest text that identifies an 8-bit float is far from it, so those are shown as the f32 that they equal.
    let style = Style {
        dtype: if dtype.is_fp8() { DType::F32 } else { dtype.real() },
        decimals: decimals.unwrap_or(usize::MAX),
        plus: "",
    };
    if !dtype.is_complex() {
        return style.column(&values);
    }
    let (real, imaginary): (Vec<f64>, Vec<f64>) = values.chunks_exact(2).map(|parts| (parts[0], parts[1])).unzip();
    let join = |(real, imaginary): (String, String)| {
        let digits = imaginary.trim_end();
        format!("{real}{digits}j{}", &imaginary[digits.len()..])
    };
    style.column(&real).into_iter().zip(Style { plus: "+", ..style }.column(&imaginary)).map(join).collect()
}

fn right_aligned(texts: Vec<String>) -> Vec<String> {
    let width = texts.iter().map(String::len).max().unwrap_or(0);
    texts.iter().map(|text| format!("{text:>width$}")).collect()
}

#[derive(Clone, Copy)]
struct Style {
    dtype: DType,
    decimals: usize,
    /// What stands before a number that is not negative.
    plus: &'static str,
}

impl Style {
    fn column(self, values: &[f64]) -> Vec<String> {
        let finite = || values.iter().copied().filter(|value| value.is_finite());
        let sizes = || finite().map(f64::abs).filter(|&size| size > 0.0);
        let (least, most) = (sizes().fold(f64::INFINITY, f64::min), sizes().fold(0.0, f64::max));
        let too_large = match self.dtype {
            DType::F64 => 1e8,
            DType::F32 => 1e6,
            _ => 1e3,
        };
        let is_scientific = most >= too_large || least < self.rounded(1e-4) || self.rounded(most / least) > 1e3;
        let texts = finite().map(|value| if is_scientific { self.mantissa(value) } else { self.positional(value) });
        let places = |text: &str| text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
        let decimals = texts.map(|text| places(&text)).max().unwrap_or(0);
        let scientific = |value: f64| {
            let shortest = self.shortest(value);
            let exact = format!("{value:.decimals$e}");
            let is_as_long = shortest.split_once('e').is_some_and(|(mantissa, _)| places(mantissa) == decimals);
            split_exponent(if is_as_long { &shortest } else { &exact })
        };
        let digits = finite().filter(|_| is_scientific).map(|value| scientific(value).1.abs().to_string().len());
        let exponent_width = 1 + digits.fold(2, usize::max);
        let text = |&value: &f64| {
            let sign = if value.is_sign_negative() && !value.is_nan() { "-" } else { self.plus };
            match value.abs() {
                size if size.is_nan() => format!("{sign}nan"),
                f64::INFINITY => format!("{sign}inf"),
                size if is_scientific => {
                    let (mantissa, exponent) = scientific(size);
                    format!("{sign}{mantissa}e{exponent:+0exponent_width$}")
                }
                size => {
                    let text = self.positional(size);
                    format!("{sign}{text}{}", " ".repeat(decimals - places(&text)))
                }
            }
        };
        right_aligned(values.iter().map(text).collect())
    }

    /// `value` rounded to the dtype.
    fn rounded(self, value: f64) -> f64 {
        match self.dtype {
            DType::F16 => f16::from_f64(value).into(),
            DType::BF16 => bf16::from_f64(value).into(),
            DType::F32 => (value as f32).into(),
            _ => value,
        }
    }

    /// The shortest scientific text that reads back as `value` in the dtype.
    fn shortest(self, value: f64) -> String {
        let reads_back = |text: &String| text.parse().is_ok_and(|read| self.rounded(read) == value);
        let mut narrow = (0..9).filter(|_| self.dtype != DType::F64).map(|decimals| format!("{value:.decimals$e}"));
        narrow.find(reads_back).unwrap_or_else(|| format!("{value:e}"))
    }

    fn positional(self, value: f64) -> String {
        let shortest = self.shortest(value).parse().unwrap_or(value).to_string();
        self.capped(shortest, |decimals| format!("{value:.decimals$}"))
    }

    fn mantissa(self, value: f64) -> String {
        self.capped(split_exponent(&self.shortest(value)).0, |decimals| {
            split_exponent(&format!("{value:.decimals$e}")).0
        })
    }

    /// `shortest` or, if it has too many decimals, what `round` makes; with a point, and no zeros at its end.
    fn capped(self, shortest: String, round: impl Fn(usize) -> String) -> String {
        let is_long = shortest.split_once('.').is_some_and(|(_, fraction)| fraction.len() > self.decimals);
        let text = if is_long { round(self.decimals) } else { shortest };
        if text.contains('.') { text.trim_end_matches('0').to_owned() } else { text + "." }
    }
}

/// The mantissa, with a point, and the exponent of a text such as `1e-7`.
fn split_exponent(text: &str) -> (String, i32) {
    let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
    (format!("{mantissa}{}", if mantissa.contains('.') { "" } else { "." }), exponent.parse().unwrap_or(0))
}
