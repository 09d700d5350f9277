//! What a rename does to a tensor besides naming it.

#[derive(Clone, Copy)]
pub enum Operation {
    Unstack,
    Split,
    Deinterleave,
    Rope,
    SwapHalves,
    Join,
    Interleave,
    Transpose,
    Reshape,
    Stack,
}

/// As the summary calls each [`Operation`].
const WORDS: [&str; 10] = [
    "unstack",
    "split",
    "de-interleave",
    "rope permute",
    "swap halves",
    "join",
    "interleave",
    "transpose",
    "reshape",
    "stack",
];

/// A set of operations. It is small, since every tensor has one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Operations(u16);

impl FromIterator<Operation> for Operations {
    fn from_iter<I: IntoIterator<Item = Operation>>(operations: I) -> Operations {
        Operations(operations.into_iter().fold(0, |bits, operation| bits | 1 << operation as u16))
    }
}

impl Operations {
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn has(self, operation: Operation) -> bool {
        self.0 & 1 << operation as u16 != 0
    }

    pub fn words(self) -> Vec<&'static str> {
        (0..WORDS.len()).filter(|bit| self.0 & 1 << bit != 0).map(|bit| WORDS[bit]).collect()
    }
}
