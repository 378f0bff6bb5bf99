//! The two 8-bit floats of the OCP standard, and their conversions.

/// The layout of an 8-bit float: a sign, an exponent and a fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fp8 {
    pub fraction_bits: u32,
    pub bias: u32,
    /// The code after that of the greatest finite number: infinity, or NaN in a format that has no infinity.
    pub overflow: u32,
}

impl Fp8 {
    pub const E4M3: Fp8 = Fp8 { fraction_bits: 3, bias: 7, overflow: 0x7f };
    pub const E5M2: Fp8 = Fp8 { fraction_bits: 2, bias: 15, overflow: 0x7c };
    /// A code that is NaN in both formats.
    pub const NAN: u32 = 0x7f;

    /// The format of `dtype`, if it is an 8-bit float.
    #[cfg(any(feature = "cuda", feature = "wgpu", test))]
    pub const fn of(dtype: super::DType) -> Option<Fp8> {
        match dtype {
            super::DType::F8E4M3 => Some(Fp8::E4M3),
            super::DType::F8E5M2 => Some(Fp8::E5M2),
            _ => None,
        }
    }

    /// The distance between subnormal numbers, which is also the least positive number.
    #[inline(always)]
    pub fn least(self) -> f32 {
        f32::from_bits((128 - self.bias - self.fraction_bits) << 23)
    }

    /// The number that a code stands for. Every choice is a selection, so that loops vectorise.
    #[inline(always)]
    pub fn decode(self, code: u8) -> f32 {
        let (sign, size) = (u32::from(code & 0x80) << 24, u32::from(code & 0x7f));
        let normal = (size << (23 - self.fraction_bits)) + ((127 - self.bias) << 23);
        let subnormal = (size as i32 as f32 * self.least()).to_bits();
        let finite = if size >> self.fraction_bits == 0 { subnormal } else { normal };
        let special = if size == self.overflow && size != Fp8::NAN { f32::INFINITY } else { f32::NAN };
        f32::from_bits(sign | if size < self.overflow { finite } else { special.to_bits() })
    }

    /// The code of the nearest number, with ties to even. Nothing saturates: too large a value gives `overflow`.
    #[inline(always)]
    pub fn encode(self, value: f64) -> u8 {
        let (size, dropped, least) = (value.abs(), 52 - self.fraction_bits, f64::from(self.least()));
        // The last bit of this number is worth the least subnormal one, so an addition rounds to a multiple of that.
        let anchor = least * (1u64 << 52) as f64;
        let subnormal = (size + anchor).to_bits().wrapping_sub(anchor.to_bits());
        let rounded = (size.to_bits() + (1 << (dropped - 1)) - 1 + (size.to_bits() >> dropped & 1)) >> dropped;
        let normal = rounded.wrapping_sub(u64::from((1023 - self.bias) << self.fraction_bits));
        let code = if size < least * f64::from(1 << self.fraction_bits) { subnormal } else { normal };
        let code = if value.is_nan() { Fp8::NAN.into() } else { code.min(self.overflow.into()) };
        code as u8 | u8::from(value.is_sign_negative()) << 7
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_number_is_the_nearest_up_to_the_ties_beside_it() {
        for (format, least, greatest) in [(Fp8::E4M3, 0.5f32.powi(9), 448.0), (Fp8::E5M2, 0.5f32.powi(16), 57344.0)] {
            let last = format.overflow as u8 - 1;
            assert_eq!([0, 1, last].map(|code| format.decode(code)), [0.0, least, greatest]);
            for code in 0..last {
                let [low, high] = [code, code + 1].map(|code| f64::from(format.decode(code)));
                let tie = low.midpoint(high);
                let codes = [low, tie.next_down(), tie, tie.next_up(), -high].map(|value| format.encode(value));
                assert_eq!(codes, [code, code, code + code % 2, code + 1, (code + 1) | 0x80]);
            }
            assert!(format.decode(format.encode(f64::NAN)).is_nan());
        }
        assert_eq!([464.0, 464.1, f64::INFINITY].map(|value| Fp8::E4M3.encode(value)), [0x7e, 0x7f, 0x7f]);
        assert_eq!(Fp8::E5M2.decode(Fp8::E5M2.encode(-61440.0)), f32::NEG_INFINITY);
    }
}
