//! Lifts stripped x86-64 ELF files to SSA.
