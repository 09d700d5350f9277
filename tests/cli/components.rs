//! Pipelines and all-in-one files.
