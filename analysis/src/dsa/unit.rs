//! The file under analysis: its functions' summaries, and what a call to an address runs.

use std::collections::BTreeSet;

use lifter::Program;
use lifter::cfg::Callee;
use lifter::model::pointers::{self, Model};

use super::summary::{Summary, Target};

/// Imports get made-up addresses from here, so that they are function pointers like any other.
const IMPORTS: i64 = 1 << 60;

pub struct Unit<'p, 'a> {
    pub program: &'p Program<'a>,
    /// In address order.
    pub functions: Vec<Summary<'a>>,
    entries: Vec<u64>,
    imports: Vec<&'a str>,
}

impl<'p, 'a> Unit<'p, 'a> {
    pub fn new(program: &'p Program<'a>) -> Self {
        let imports = program.image().imports().collect::<BTreeSet<_>>();
        Unit {
            program,
            functions: Vec::new(),
            entries: program.functions().collect(),
            imports: imports.into_iter().collect(),
        }
    }

    pub fn import_address(&self, name: &str) -> i64 {
        IMPORTS + self.imports.partition_point(|&it| it < name) as i64
    }

    pub fn is_code(&self, address: i64) -> bool {
        address >= IMPORTS || self.program.image().is_code(address as u64)
    }

    /// What runs when this address, real or made up, is called.
    pub fn target_at(&self, address: i64) -> Option<Target<'a>> {
        match usize::try_from(address.wrapping_sub(IMPORTS)) {
            Ok(position) => self.imports.get(position).map(|name| Target::Import(name)),
            Err(_) => self.target(self.program.callee_at(address as u64)),
        }
    }

    pub fn target(&self, callee: Callee<'a>) -> Option<Target<'a>> {
        let name = self.program.name(callee);
        match callee {
            // A file's own `malloc` is still the allocator.
            Callee::Function(entry)
                if !matches!(name.and_then(pointers::model), Some(Model::Allocate(_))) =>
            {
                self.entries
                    .binary_search(&entry)
                    .ok()
                    .map(Target::Function)
            }
            _ => name.map(Target::Import),
        }
    }
}
