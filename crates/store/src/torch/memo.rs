//! The objects that a pickle has numbered, so that it can refer to them again.

use std::collections::HashMap;

use super::heap::Id;

/// Python numbers nearly every object, in order from 0. A list of those takes a fraction of a hash table's memory.
#[derive(Default)]
pub(super) struct Memo {
    in_order: Vec<Id>,
    /// Once a key is skipped, all new keys go here.
    others: HashMap<u64, Id>,
}

impl Memo {
    pub fn len(&self) -> u64 {
        (self.in_order.len() + self.others.len()) as u64
    }

    pub fn get(&self, key: u64) -> Option<Id> {
        self.in_order.get(key as usize).or_else(|| self.others.get(&key)).copied()
    }

    pub fn insert(&mut self, key: u64, id: Id) {
        if let Some(known) = self.in_order.get_mut(key as usize) {
            *known = id;
        } else if self.others.is_empty() && key == self.len() {
            self.in_order.push(id);
        } else {
            self.others.insert(key, id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_in_any_order_behave_as_in_a_hash_table() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut memo = Memo::default();
            let mut table = HashMap::new();
            for id in 0..20 {
                let key = if random.u8(..4) == 0 { random.u64(..12) } else { memo.len() };
                memo.insert(key, id);
                table.insert(key, id);
                assert_eq!(memo.len(), table.len() as u64);
                assert!((0..24).all(|key| memo.get(key) == table.get(&key).copied()), "seed {seed}");
            }
        }
    }
}
