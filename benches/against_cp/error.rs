//! The benchmark only prints its errors, so any error will do.

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
