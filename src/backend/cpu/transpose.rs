//! Transposes of small squares in registers.

use std::marker::PhantomData;

use super::isa::Isa;

/// A way to transpose `SIDE` × `SIDE` elements of `SIZE` bytes.
pub(super) trait Square {
    const SIZE: usize;
    const SIDE: usize;

    /// Row `i` is read at `from + sources[i]`, and column `j` is written at `to + targets[j]`, in bytes.
    unsafe fn transpose(to: *mut u8, targets: *const isize, from: *const u8, sources: *const isize);
}

/// A function of a type of square.
pub(super) trait User {
    type Output;
    fn with<S: Square>(self) -> Self::Output;
}

/// The side of the best square that is no longer than `most`.
pub(super) fn side(isa: Isa, size: usize, most: usize) -> Option<usize> {
    let sides: &[usize] = match (size, isa.has_256_bits()) {
        (1 | 2, _) => &[8],
        (4, true) => &[8, 4],
        (4, false) => &[4],
        (_, true) => &[4, 2],
        (8, false) => &[2],
        (_, false) => &[],
    };
    sides.iter().copied().find(|&side| side <= most)
}

/// `side` comes from [`side`].
pub(super) fn select<U: User>(isa: Isa, size: usize, side: usize, user: U) -> U::Output {
    match (isa, size, side) {
        #[cfg(target_arch = "x86_64")]
        (_, 1, _) => user.with::<x86::Bytes>(),
        #[cfg(target_arch = "x86_64")]
        (_, 2, _) => user.with::<x86::Words>(),
        #[cfg(target_arch = "x86_64")]
        (_, 4, 4) => user.with::<x86::Singles4>(),
        #[cfg(target_arch = "x86_64")]
        (Isa::Avx2 | Isa::Avx512, 4, 8) => user.with::<x86::Singles8>(),
        #[cfg(target_arch = "x86_64")]
        (Isa::Avx2 | Isa::Avx512, 8, 4) => user.with::<x86::Doubles4>(),
        #[cfg(target_arch = "x86_64")]
        (Isa::Avx2 | Isa::Avx512, 16, 4) => user.with::<x86::Complexes<4>>(),
        #[cfg(target_arch = "x86_64")]
        (Isa::Avx2 | Isa::Avx512, 16, 2) => user.with::<x86::Complexes<2>>(),
        #[cfg(not(target_arch = "x86_64"))]
        (_, 1, _) => user.with::<Plain<u8, 8>>(),
        #[cfg(not(target_arch = "x86_64"))]
        (_, 2, _) => user.with::<Plain<u16, 8>>(),
        (_, 4, _) => user.with::<Plain<u32, 4>>(),
        _ => user.with::<Plain<u64, 2>>(),
    }
}

/// Leaves the shuffles to the compiler.
struct Plain<T, const SIDE: usize>(PhantomData<T>);

impl<T: Copy + Default, const SIDE: usize> Square for Plain<T, SIDE> {
    const SIZE: usize = size_of::<T>();
    const SIDE: usize = SIDE;

    #[inline(always)]
    unsafe fn transpose(to: *mut u8, targets: *const isize, from: *const u8, sources: *const isize) {
        let mut columns = [[T::default(); SIDE]; SIDE];
        // SAFETY: the caller vouches for `SIDE` rows and columns.
        unsafe {
            for i in 0..SIDE {
                let row = from.offset(*sources.add(i)).cast::<[T; SIDE]>().read_unaligned();
                for (column, value) in columns.iter_mut().zip(row) {
                    column[i] = value;
                }
            }
            for (j, column) in columns.into_iter().enumerate() {
                to.offset(*targets.add(j)).cast::<[T; SIDE]>().write_unaligned(column);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Square;

    macro_rules! square {
        ($name:ident, $size:literal, $side:literal, |$row:ident, $column:ident| $body:block) => {
            pub struct $name;

            impl Square for $name {
                const SIZE: usize = $size;
                const SIDE: usize = $side;

                #[inline(always)]
                unsafe fn transpose(to: *mut u8, targets: *const isize, from: *const u8, sources: *const isize) {
                    // SAFETY: the caller vouches for `SIDE` rows and columns, and `select` for the instruction set.
                    unsafe {
                        let $row = |i: usize| from.offset(*sources.add(i));
                        let $column = |j: usize| to.offset(*targets.add(j));
                        $body
                    }
                }
            }
        };
    }

    square!(Bytes, 1, 8, |row, column| {
        // A vector interleaves two rows. After two more perfect shuffles it holds two columns.
        let mut pairs = [_mm_setzero_si128(); 4];
        for (i, value) in pairs.iter_mut().enumerate() {
            *value = _mm_unpacklo_epi8(_mm_loadu_si64(row(i)), _mm_loadu_si64(row(i + 4)));
        }
        for _ in 0..2 {
            let old = pairs;
            for i in 0..2 {
                pairs[2 * i] = _mm_unpacklo_epi8(old[i], old[i + 2]);
                pairs[2 * i + 1] = _mm_unpackhi_epi8(old[i], old[i + 2]);
            }
        }
        for (j, value) in pairs.into_iter().enumerate() {
            _mm_storeu_si64(column(2 * j), value);
            _mm_storeu_si64(column(2 * j + 1), _mm_unpackhi_epi64(value, value));
        }
    });

    square!(Words, 2, 8, |row, column| {
        let mut rows = [_mm_setzero_si128(); 8];
        for (i, value) in rows.iter_mut().enumerate() {
            *value = _mm_loadu_si128(row(i).cast());
        }
        // Three perfect shuffles of eight rows are a transpose.
        for _ in 0..3 {
            let old = rows;
            for i in 0..4 {
                rows[2 * i] = _mm_unpacklo_epi16(old[i], old[i + 4]);
                rows[2 * i + 1] = _mm_unpackhi_epi16(old[i], old[i + 4]);
            }
        }
        for (j, value) in rows.into_iter().enumerate() {
            _mm_storeu_si128(column(j).cast(), value);
        }
    });

    square!(Singles4, 4, 4, |row, column| {
        let (mut a, mut b) = (_mm_loadu_ps(row(0).cast()), _mm_loadu_ps(row(1).cast()));
        let (mut c, mut d) = (_mm_loadu_ps(row(2).cast()), _mm_loadu_ps(row(3).cast()));
        _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
        for (j, value) in [a, b, c, d].into_iter().enumerate() {
            _mm_storeu_ps(column(j).cast(), value);
        }
    });

    // Loading by halves leaves no shuffle that crosses the middle of a register.
    square!(Singles8, 4, 8, |row, column| {
        let rows = [row(0), row(1), row(2), row(3), row(4), row(5), row(6), row(7)];
        for half in [0, 4] {
            let mut r = [_mm256_setzero_ps(); 4];
            for (i, value) in r.iter_mut().enumerate() {
                *value = _mm256_loadu2_m128(rows[i + 4].add(4 * half).cast(), rows[i].add(4 * half).cast());
            }
            let (low, high) = (_mm256_unpacklo_ps(r[0], r[1]), _mm256_unpackhi_ps(r[0], r[1]));
            let (next_low, next_high) = (_mm256_unpacklo_ps(r[2], r[3]), _mm256_unpackhi_ps(r[2], r[3]));
            _mm256_storeu_ps(column(half).cast(), _mm256_shuffle_ps::<0x44>(low, next_low));
            _mm256_storeu_ps(column(half + 1).cast(), _mm256_shuffle_ps::<0xEE>(low, next_low));
            _mm256_storeu_ps(column(half + 2).cast(), _mm256_shuffle_ps::<0x44>(high, next_high));
            _mm256_storeu_ps(column(half + 3).cast(), _mm256_shuffle_ps::<0xEE>(high, next_high));
        }
    });

    square!(Doubles4, 8, 4, |row, column| {
        let rows = [row(0), row(1), row(2), row(3)];
        for half in [0, 2] {
            let even = _mm256_loadu2_m128d(rows[2].add(8 * half).cast(), rows[0].add(8 * half).cast());
            let odd = _mm256_loadu2_m128d(rows[3].add(8 * half).cast(), rows[1].add(8 * half).cast());
            _mm256_storeu_pd(column(half).cast(), _mm256_unpacklo_pd(even, odd));
            _mm256_storeu_pd(column(half + 1).cast(), _mm256_unpackhi_pd(even, odd));
        }
    });

    /// Left to itself, the compiler joins two elements on the stack, where a wide load must wait for two narrow stores.
    pub struct Complexes<const SIDE: usize>;

    impl<const SIDE: usize> Square for Complexes<SIDE> {
        const SIZE: usize = 16;
        const SIDE: usize = SIDE;

        #[inline(always)]
        unsafe fn transpose(to: *mut u8, targets: *const isize, from: *const u8, sources: *const isize) {
            // SAFETY: the caller vouches for `SIDE` rows and columns, and `select` for the instruction set and an even side.
            unsafe {
                let rows: [_; SIDE] = std::array::from_fn(|i| from.offset(*sources.add(i)));
                for j in 0..SIDE {
                    let column = to.offset(*targets.add(j));
                    for i in (0..SIDE / 2).map(|pair| 2 * pair) {
                        let joined = _mm256_loadu2_m128d(rows[i + 1].add(16 * j).cast(), rows[i].add(16 * j).cast());
                        _mm256_storeu_pd(column.add(16 * i).cast(), joined);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Transposes a square whose rows and columns start at odd places, with a gap after each.
    struct Check;

    impl User for Check {
        type Output = ();

        fn with<S: Square>(self) {
            let pitch = S::SIDE * S::SIZE + 1;
            let starts: Vec<isize> = (0..S::SIDE).map(|at| (at * pitch + 1) as isize).collect();
            let from: Vec<u8> = (0..=S::SIDE * pitch).map(|at| (at % 255 + 1) as u8).collect();
            let (mut got, mut want) = (vec![0; from.len()], vec![0; from.len()]);
            let element = |row: usize, column: usize| row * pitch + 1 + column * S::SIZE;
            for (i, j) in (0..S::SIDE * S::SIDE).map(|at| (at / S::SIDE, at % S::SIDE)) {
                want[element(j, i)..][..S::SIZE].copy_from_slice(&from[element(i, j)..][..S::SIZE]);
            }
            // SAFETY: each start has `SIDE` elements after it, and the square is one for an available instruction set.
            unsafe { S::transpose(got.as_mut_ptr(), starts.as_ptr(), from.as_ptr(), starts.as_ptr()) };
            assert_eq!(got, want, "{} elements of {} bytes", S::SIDE, S::SIZE);
        }
    }

    #[test]
    fn every_square_moves_its_elements_and_no_other_bytes() {
        for isa in Isa::available() {
            for size in [1, 2, 4, 8, 16] {
                for side in [2, 4, 8].into_iter().filter_map(|most| side(isa, size, most)) {
                    select(isa, size, side, Check);
                }
            }
        }
    }
}
