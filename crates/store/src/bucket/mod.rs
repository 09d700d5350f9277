//! S3 and Google Cloud Storage, through the `object_store` crate.
//!
//! To the rest of ckptforge, `s3://bucket/model/config.json` is a path like any other.

mod client;
mod object;
mod upload;

pub(crate) use self::object::{Object, ObjectInfo};
