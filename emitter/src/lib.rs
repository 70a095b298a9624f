//! Re-emits x86-64 code to work on compressed pools.
