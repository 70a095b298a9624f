//! Allocation sites, DS Graphs, layouts and plans for ptrpress.
