//! The searches for a group's scale. Each tries several factors, codes the values with each, fits a scale to
//! those codes by weighted least squares, and keeps the best fit.

pub mod affine;
pub mod nonlinear;
pub mod polish;
pub mod symmetric;
