//! ELF files: their images, their unwind tables, their PLTs, and where they are loaded.

pub(crate) mod image;
pub(crate) mod linkage;
pub mod plt;
pub(crate) mod unwind;

/// A link-time address: the same in every run, and what plans and rewritten files store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileAddress(pub u64);

/// An address in a running process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LiveAddress(pub u64);

/// How far the loader has moved a module, which is the only way between the two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bias(pub u64);

impl Bias {
    pub fn live(self, address: FileAddress) -> LiveAddress {
        LiveAddress(address.0.wrapping_add(self.0))
    }

    pub fn file(self, address: LiveAddress) -> FileAddress {
        FileAddress(address.0.wrapping_sub(self.0))
    }
}
