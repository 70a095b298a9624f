//! Why a file cannot be lifted.

/// Each message completes a sentence that starts with the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not an ELF file")]
    NotElf,
    #[error("not an x86-64 ELF file")]
    WrongMachine,
    #[error("not an executable or a shared library")]
    NotLoadable,
    #[error("truncated or damaged ELF file: {0}")]
    Damaged(&'static str),
    #[error("damaged unwind table: {0}")]
    UnwindTable(#[from] gimli::Error),
    #[error("its functions overlap too much to be compiled code")]
    Tangled,
}
