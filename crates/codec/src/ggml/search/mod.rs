//! The searches for a group's scale. Each tries several factors, codes the values with each, fits a scale to
//! those codes by weighted least squares, and keeps the best fit.

pub mod affine;
pub mod nonlinear;
mod polish;
pub mod positive;
pub mod symmetric;
pub mod three_bits;
