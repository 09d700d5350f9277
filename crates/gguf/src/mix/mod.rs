//! llama.cpp's mixes: which type each tensor gets, and its encoding.

mod apply;
mod choice;
pub(crate) mod denoisers;
mod encode;
mod error;
mod keys;
mod names;
mod plain;
mod rule;
mod table;
mod types;

pub use self::choice::Choice;
pub use self::plain::cast;
pub(crate) use self::plain::cast_entry;
pub use self::table::Mix;

#[cfg(test)]
mod tests {
    use super::denoisers::DENOISERS;
    use super::*;

    #[test]
    fn the_tables_name_only_mixes_that_exist() {
        assert_eq!(Mix::named("q4_k").unwrap().name, "Q4_K_M");
        for name in DENOISERS.rules.keys().chain(&DENOISERS.refused) {
            assert_eq!(&Mix::named(name).unwrap().name, name);
        }
    }
}
