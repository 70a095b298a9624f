//! Which of the runtimes in [`ADVICE`] the program has, by the symbols of its modules.

use std::ffi::CStr;

use goblin::elf::dynamic::{DT_GNU_HASH, DT_STRTAB, DT_SYMTAB};

use crate::host::environment::Environment;
use crate::host::symbols::{LinkMap, link_maps};
use crate::stats::{ADVICE, Advice};

/// For the constructor, while the list of modules cannot change.
pub fn advice(environment: &Environment) -> Vec<&'static Advice> {
    let applies = |advice: &&Advice| {
        let has_switch = |map: &LinkMap| {
            exports(map, advice.exports) && !advice.until.is_some_and(|name| exports(map, name))
        };
        let mut entries = environment.entries();
        link_maps().any(has_switch) && !entries.any(|entry| advice.is_taken_by(entry.to_bytes()))
    };
    ADVICE.iter().filter(applies).collect()
}

/// By the module's GNU hash table: a `dlsym` that fails allocates and leaves an error for `dlerror`,
/// and a search of the names would make all of them resident.
fn exports(map: &LinkMap, name: &str) -> bool {
    let tables = [DT_GNU_HASH, DT_SYMTAB, DT_STRTAB].map(|tag| map.address(tag));
    let [Some(table), Some(symbols), Some(names)] = tables else {
        return false;
    };
    let hash = (name.bytes()).fold(5381u32, |hash, byte| {
        hash.wrapping_mul(33).wrapping_add(byte.into())
    });
    // SAFETY: this reads only what the loader would to look up the same name.
    unsafe {
        let [bucket_count, first_hashed, filter_words] = *(table as *const [u32; 3]);
        let buckets = (table + 16 + 8 * u64::from(filter_words)) as *const u32;
        let chains = buckets.add(bucket_count as usize);
        let start = (hash.checked_rem(bucket_count)).map_or(0, |it| *buckets.add(it as usize));
        if start < first_hashed.max(1) {
            return false;
        }
        for position in start.. {
            let link = *chains.add((position - first_hashed) as usize);
            if link | 1 == hash | 1 {
                let symbol = &*(symbols as *const libc::Elf64_Sym).add(position as usize);
                let found = CStr::from_ptr((names + u64::from(symbol.st_name)) as _);
                if symbol.st_shndx != 0 && found.to_bytes() == name.as_bytes() {
                    return true;
                }
            }
            if link & 1 != 0 {
                break;
            }
        }
    }
    false
}
