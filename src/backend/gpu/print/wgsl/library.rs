//! The functions that WGSL lacks, lacks for f64, or allows to be far less accurate than their type.
//!
//! A shader compiler may assume that no NaN or infinity occurs, so those are made and tested by their bits.

use super::name;
use crate::backend::gpu::kernel::Ty;

/// Each function, after those that it calls. `$T` stands for the type, and `$N` for the terms of a series.
const FUNCTIONS: &[(&str, &str)] = &[
    (
        "high",
        "(a: u32, b: u32) -> u32 {
  let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let carry = ((a & 0xffffu) * (b >> 16u) + (middle & 0xffffu)) >> 16u;
  return (a >> 16u) * (b >> 16u) + (middle >> 16u) + carry;",
    ),
    (
        "shuffle",
        "(x: u64, mask: u32) -> u64 {
  return u64(subgroupShuffleXor(u32(x), mask)) | (u64(subgroupShuffleXor(u32(x >> 32u), mask)) << 32u);",
    ),
    ("from_bits", "(bits: u32) -> $T {\n  return $T(bitcast<f32>(bits));"),
    (
        "from_words",
        "(low: u32, high: u32) -> f64 {
  let exponent = i32((high >> 20u) & 0x7ffu);
  let fraction = f64(high & 0xfffffu) * 0x1p-20 + f64(low) * 0x1p-52;
  var size = ldexp(fraction + f64(min(exponent, 1)), max(exponent, 1) - 1023);
  if (exponent == 0x7ff) { size = from_bits_$T(select(0x7fc00000u, 0x7f800000u, fraction == 0.0)); }
  return select(size, -size, high >= 0x80000000u);",
    ),
    ("is_nan", "(x: $T) -> bool {\n  return (bitcast<u32>(f32(x)) & 0x7fffffffu) > 0x7f800000u;"),
    (
        "to_half",
        "(x: f32) -> u32 {
  let size = bitcast<u32>(x) & 0x7fffffffu;
  var bits = (size - 0x37fff001u + ((size >> 13u) & 1u)) >> 13u;
  if (size < 0x38800000u) { bits = bitcast<u32>(bitcast<f32>(size) + 0.5) - 0x3f000000u; }
  if (size >= 0x47800000u) { bits = select(0x7c00u, 0x7e00u, size > 0x7f800000u); }
  return bits | ((bitcast<u32>(x) >> 16u) & 0x8000u);",
    ),
    (
        "unpack_e4m3",
        "(word: u32, byte: u32) -> f32 {
  let code = word >> (8u * byte);
  let size = code & 0x7fu;
  let finite = select((size << 20u) + 0x3c000000u, bitcast<u32>(f32(size) * 0x1p-9), size < 8u);
  return bitcast<f32>(select(finite, 0x7fc00000u, size == 0x7fu) | ((code & 0x80u) << 24u));",
    ),
    ("pack_f16", "(low: f32, high: f32) -> u32 {\n  return to_half_$T(low) | (to_half_$T(high) << 16u);"),
    (
        "pack_bf16",
        "(low: f32, high: f32) -> u32 {
  let bits = bitcast<vec2<u32>>(vec2(low, high));
  let rounded = (bits + 0x7fffu + ((bits >> vec2(16u)) & vec2(1u))) >> vec2(16u);
  return select(rounded.x, 0x7fffu, is_nan_$T(low)) | (select(rounded.y, 0x7fffu, is_nan_$T(high)) << 16u);",
    ),
    (
        "small_expm1",
        "(x: $T) -> $T {
  var sum = $T(1);
  for (var n = $N + 2; n > 1; n--) { sum = fma(sum, x / $T(n), $T(1)); }
  return sum * x;",
    ),
    (
        "exp",
        "(x: $T) -> $T {
  let bounded = clamp(x, $T(-800), $T(800));
  let turns = round(bounded * 1.4426950408889634);
  let rest = fma(turns, $T(-1.9082149292705877e-10), min(fma(turns, $T(-0.6931471803691238), bounded), $T(1)));
  let first = i32(turns) / 2;
  return select(ldexp(small_expm1_$T(rest) + 1.0, first) * ldexp($T(1), i32(turns) - first), x, is_nan_$T(x));",
    ),
    (
        "log",
        "(x: $T) -> $T {
  let infinity = from_bits_$T(0x7f800000u);
  if (is_nan_$T(x) || x < 0.0) { return from_bits_$T(0x7fc00000u); }
  if (x == 0.0) { return -infinity; }
  if (x == infinity) { return x; }
  // naga gives `frexp` of an f64 the wrong type.
  var fraction = select(x, x * 0x1p60, x < 1e-30);
  var exponent = select(0, -60, x < 1e-30);
  for (var n = select(64, 512, $N > 6); n > 0; n /= 2) {
    let scale = ldexp($T(1), n);
    let shift = select(select(0, -n, fraction * scale < 1.4142), n, fraction > 0.7071 * scale);
    fraction = ldexp(fraction, -shift);
    exponent += shift;
  }
  let ratio = (fraction - 1.0) / (fraction + 1.0);
  var sum = $T(0);
  for (var n = $N; n >= 0; n--) { sum = fma(sum, ratio * ratio, 2.0 / $T(2 * n + 1)); }
  return fma($T(exponent), $T(0.6931471805599453), sum * ratio);",
    ),
    (
        "sine",
        "(x: $T, quarters: i32) -> $T {
  let turns = round(x * 0.6366197723675814);
  // A quarter turn in parts whose multiples are exact. The bounds stop a compiler from adding the parts up.
  var rest = min(fma(turns, $T(-1.5703125), x), $T(1e30));
  rest = min(fma(turns, $T(-4.837512969970703e-4), rest), $T(1e30));
  rest = min(fma(turns, $T(-7.549533620476723e-8), rest), $T(1e30));
  rest = clamp(fma(turns, $T(-2.563344151594519e-12), rest), $T(-1), $T(1));
  let quadrant = i32(turns - 4.0 * floor(turns * 0.25)) + quarters;
  let odd = quadrant & 1;
  var sum = $T(1);
  for (var n = 2 * $N - odd; n > 0; n -= 2) { sum = fma(sum, -rest * rest / $T(n * (n + 1)), $T(1)); }
  sum *= select(rest, $T(1), odd == 1);
  let undefined = is_nan_$T(x) || abs(x) == from_bits_$T(0x7f800000u);
  return select(select(sum, -sum, (quadrant & 2) != 0), from_bits_$T(0x7fc00000u), undefined);",
    ),
    (
        "tanh",
        "(x: $T) -> $T {
  let twice = 2.0 * min(abs(x), $T(20));
  let less = select(exp_$T(twice) - 1.0, small_expm1_$T(twice), twice < 0.4);
  return select(sign(x) * less / (less + 2.0), x, is_nan_$T(x));",
    ),
    (
        "erf",
        "(x: $T) -> $T {
  // Beyond this size the value rounds to 1. The series has only positive terms, so nothing cancels.
  let size = min(abs(x), $T(select(4, 6, $N > 6)));
  var sum = $T(1);
  for (var n = 8 * $N; n > 0; n--) { sum = fma(sum, size * size / ($T(n) + 0.5), $T(1)); }
  let value = min(1.1283791670955126 * size * sum * exp_$T(-size * size), $T(1));
  return select(select(value, -value, x < 0.0), x, is_nan_$T(x));",
    ),
    (
        "atan2",
        "(y: $T, x: $T) -> $T {
  let large = max(abs(x), abs(y));
  let small = min(abs(x), abs(y));
  var ratio = select(small / large, sign(large), small == large);
  for (var n = 0; n < 2; n++) { ratio /= 1.0 + sqrt(fma(ratio, ratio, $T(1))); }
  var sum = $T(0);
  for (var n = $N; n >= 0; n--) { sum = fma(sum, -ratio * ratio, 4.0 / $T(2 * n + 1)); }
  var angle = select(sum * ratio, 1.5707963267948966 - sum * ratio, abs(y) > abs(x));
  angle = select(angle, 3.141592653589793 - angle, bitcast<i32>(f32(x)) < 0);
  return select(select(angle, -angle, bitcast<i32>(f32(y)) < 0), x + y, is_nan_$T(x) || is_nan_$T(y));",
    ),
];

/// Shorter forms for adapters with 64-bit integers.
const WITH_INT64: &[(&str, &str)] = &[
    ("high", "(a: u32, b: u32) -> u32 {\n  return u32((u64(a) * u64(b)) >> 32u);"),
    ("from_words", "(low: u32, high: u32) -> f64 {\n  return bitcast<f64>(u64(low) | (u64(high) << 32u));"),
];

/// The functions that one module uses.
pub(super) struct Library {
    has_int64: bool,
    /// Each function's name and definition.
    used: Vec<(String, String)>,
}

impl Library {
    pub fn new(has_int64: bool) -> Library {
        Library { has_int64, used: Vec::new() }
    }

    /// The name of `function` for this type. It and all that it calls are then part of the text.
    pub fn function(&mut self, function: &str, ty: Ty) -> String {
        let full = format!("{function}_{}", name(ty));
        let mut forms = WITH_INT64.iter().filter(|_| self.has_int64).chain(FUNCTIONS);
        if let Some((_, template)) = forms.find(|(other, _)| *other == function)
            && !self.used.iter().any(|(other, _)| *other == full)
        {
            for (callee, _) in FUNCTIONS.iter().filter(|(callee, _)| template.contains(&format!("{callee}_$T("))) {
                self.function(callee, ty);
            }
            let rest = template.replace("$T", name(ty)).replace("$N", if ty == Ty::F64 { "12" } else { "6" });
            self.used.push((full.clone(), format!("\nfn {full}{rest}\n}}\n")));
        }
        full
    }

    pub fn text(&self) -> String {
        self.used.iter().map(|(_, definition)| definition.as_str()).collect()
    }
}
