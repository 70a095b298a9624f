//! The allocator, fault handler and JIT that ptrpress loads into a program.
