//! What a file wants of other modules, and what it offers them.

use std::ops::Range;

#[derive(Default)]
pub struct Linkage<'a> {
    /// The names of its libraries, in the order in which they are searched for symbols.
    pub needed: Vec<&'a [u8]>,
    /// Lists of folders, separated by colons.
    pub rpath: Option<&'a [u8]>,
    pub runpath: Option<&'a [u8]>,
    /// The functions and variables that it defines for others.
    pub exports: Vec<(&'a str, u64)>,
    /// The libraries' variables that the loader copies into an executable, whose copies they all use.
    pub copies: Vec<(&'a str, Range<u64>)>,
}
