//! Says how the device's result differs from the CPU's.

use std::fmt::Debug;

use crate::encode::Encoding;

/// How a case failed, or `None` if the device and the CPU agree.
pub(super) type Disagreement = Option<String>;

/// Compares two results that are small enough to print whole.
pub(super) fn of_results<T: Debug + PartialEq>(found: &T, expected: &T) -> Disagreement {
    (found != expected).then(|| format!("the device gives {found:?}, and the CPU {expected:?}"))
}

/// Compares two arrays, and names the first index at which they differ.
pub(super) fn of_arrays<T: Debug + PartialEq>(name: &str, found: &[T], expected: &[T]) -> Disagreement {
    if found.len() != expected.len() {
        return Some(format!("{name} has length {}, and the CPU's {}", found.len(), expected.len()));
    }
    if found == expected {
        return None;
    }
    let mut differing = (0..found.len()).filter(|at| found[*at] != expected[*at]);
    let first = differing.next()?;
    Some(format!(
        "{name}[{first}] is {:#x?}, and the CPU's is {:#x?}; {} of {} differ",
        found[first],
        expected[first],
        1 + differing.count(),
        found.len()
    ))
}

pub(super) fn of_encodings(found: &Encoding, expected: &Encoding) -> Disagreement {
    match (found, expected) {
        // A wrong scale makes its codes wrong too, so the scales say more about the cause.
        (Ok(found), Ok(expected)) => of_arrays("scale bytes", &found.scales, &expected.scales)
            .or_else(|| of_arrays("code bytes", &found.codes, &expected.codes)),
        _ => of_results(&found.as_ref().map(|_| ()), &expected.as_ref().map(|_| ())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_difference_is_named() {
        assert_eq!(of_arrays("codes", &[1u8, 2], &[1, 2]), None);
        let said = of_arrays("codes", &[1u8, 0x1f, 3, 4], &[1, 2, 3, 5]).unwrap();
        assert_eq!(said, "codes[1] is 0x1f, and the CPU's is 0x2; 2 of 4 differ");
        assert_eq!(of_arrays("codes", &[1u8], &[1, 2]).unwrap(), "codes has length 1, and the CPU's 2");
    }
}
