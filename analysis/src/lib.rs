//! Allocation sites, DS Graphs, layouts and plans for ptrpress.

pub mod dsa;
pub mod graph;
pub mod layout;
pub mod plan;
pub mod reason;
pub mod site;
pub mod wrapper;
