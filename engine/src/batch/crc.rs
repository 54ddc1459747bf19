//! CRC-32C, and a way to update it after a small change without reading the batch again.
//!
//! A CRC is linear: flipping some bits of a message flips the CRC by the remainder of those bits,
//! multiplied by x^8 for each byte that follows them.

/// Castagnoli's polynomial, reflected: the top bit is x^0.
const POLYNOMIAL: u32 = 0x82f6_3b78;
const ONE: u32 = 1 << 31;
/// Below this size, reading the bytes again is faster than the multiplications.
const PATCH_SIZE_MIN: usize = 4096;

/// `SHIFTS[k][n]` is the factor for `n * 256^k` following bytes.
static SHIFTS: [[u32; 256]; 4] = {
    let mut table = [[ONE; 256]; 4];
    let mut step = ONE >> 8;
    let mut digit = 0;
    while digit < 4 {
        let mut value = 1;
        while value < 256 {
            table[digit][value] = multiply(table[digit][value - 1], step);
            value += 1;
        }
        step = multiply(table[digit][255], step);
        digit += 1;
    }
    table
};

pub(super) fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The checksum of `bytes`, given the one from before `flipped` was XORed into them at `position`.
pub(super) fn after_change(before: u32, bytes: &[u8], position: usize, flipped: [u8; 8]) -> u32 {
    if bytes.len() < PATCH_SIZE_MIN {
        return checksum(bytes);
    }
    // Starting from all ones undoes the CRC's own inversions, which leaves the plain remainder.
    let mut change = !crc32c::crc32c_append(!0, &flipped);
    let following = (bytes.len() - position - flipped.len()) as u32;
    for (shifts, digit) in
        SHIFTS.iter().zip(following.to_le_bytes()).filter(|(_, digit)| *digit != 0)
    {
        change = multiply(change, shifts[usize::from(digit)]);
    }
    before ^ change
}

const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    while left != 0 {
        product ^= right & (left >> 31).wrapping_neg();
        right = (right >> 1) ^ (POLYNOMIAL & (right & 1).wrapping_neg());
        left <<= 1;
    }
    product
}
