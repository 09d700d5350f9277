//! The shape of the code: imports point one way, and the engine knows no format.

mod crate_order;
mod cycles;
mod modules;
mod sources;
mod vocabulary;
