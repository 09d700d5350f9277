//! Merging adapters.
