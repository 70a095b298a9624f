//! The program under analysis: its modules' summaries, linked as the loader would link the modules.

use lifter::Image;
use lifter::cfg::Callee;
use lifter::model::pointers::{self, Model};
use rustc_hash::{FxHashMap, FxHashSet};

use super::imports::Imports;
use super::local::Summaries;
use super::summary::{Pointer, Root, Summary, Target};
use crate::graph::Address;

/// How many words of a table in the data are taken to go with its address.
const TABLE_WORDS: i64 = 48;

/// One file of a program.
pub struct Part<'a> {
    pub image: &'a Image<'a>,
    pub summaries: Summaries<'a>,
}

/// Its addresses are the graph's: see [`Address`].
pub struct Unit<'a> {
    images: Vec<&'a Image<'a>>,
    /// In address order.
    pub functions: Vec<Summary<'a>>,
    /// Whether the first module can get to each. Most of a library it cannot.
    pub is_live: Vec<bool>,
    entries: Vec<u64>,
    imports: Imports<'a>,
    /// The first definition of each symbol, which is the one that counts.
    exports: FxHashMap<&'a str, i64>,
    /// The addresses in the data whose contents are live.
    tables: FxHashSet<i64>,
}

impl<'a> Unit<'a> {
    pub fn link(parts: Vec<Part<'a>>) -> Self {
        let images: Vec<_> = parts.iter().map(|it| it.image).collect();
        let mut exports = FxHashMap::default();
        for (module, image) in images.iter().enumerate().rev() {
            let linkage = image.linkage();
            // The library's variable stands for the copy, since it has the initial value.
            let is_copy = |name| linkage.copies.iter().any(|it| it.0 == name);
            let own = linkage.exports.iter().filter(|it| !is_copy(it.0));
            exports.extend(own.map(|&(name, file)| (name, Address { module, file }.join() as i64)));
        }
        let mut unit = Unit {
            imports: Imports::new(images.iter().flat_map(|it| it.imports())),
            images,
            functions: Vec::new(),
            is_live: Vec::new(),
            entries: Vec::new(),
            exports,
            tables: FxHashSet::default(),
        };
        for (module, part) in parts.into_iter().enumerate() {
            let imports = Imports::new(part.image.imports());
            for mut summary in part.summaries.0 {
                unit.relocate(&mut summary, module, &imports);
                unit.entries.push(summary.entry);
                unit.functions.push(summary);
            }
        }
        let mut functions = std::mem::take(&mut unit.functions);
        for call in functions.iter_mut().flat_map(|it| &mut it.calls) {
            call.targets
                .extend(call.callee.and_then(|it| unit.target_at(it)));
        }
        unit.is_live = vec![false; functions.len()];
        unit.functions = functions;

        let own = unit
            .entries
            .iter()
            .take_while(|&&it| Address::split(it).module == 0);
        let mut roots: Vec<i64> = own.map(|&it| it as i64).collect();
        for (module, image) in unit.images.iter().enumerate() {
            let entries = image.entries().iter();
            roots.extend(entries.map(|&file| Address { module, file }.join() as i64));
        }
        unit.enliven(roots);
        unit
    }

    fn relocate(&self, summary: &mut Summary, module: usize, imports: &Imports) {
        let linked = |address: i64| match imports.at(address) {
            Some((name, offset)) => self.symbol(name, offset),
            None => Some(self.own(module, address as u64)),
        };
        summary.rebase(Address { module, file: 0 }.join());
        for call in &mut summary.calls {
            call.callee = call.callee.and_then(linked);
            // A hook mostly keeps the function that it starts with, or stays unset.
            if let Some(hook) = call.hook.and_then(linked) {
                call.callee = self.pointer_at(hook);
                call.prepared = call.callee.map_or(0, |_| call.prepared);
            }
        }
        for pointer in summary.pointers().filter(|it| it.base == Root::Data) {
            match linked(pointer.offset) {
                Some(offset) => pointer.offset = offset,
                None => *pointer = Pointer::at(Root::Foreign, 0),
            }
        }
    }

    /// `None` inside a variable that no module defines. A model is kept even where one does.
    fn symbol(&self, name: &str, offset: i64) -> Option<i64> {
        match self.exports.get(name) {
            Some(start) if pointers::model(name).is_none() => Some(start.wrapping_add(offset)),
            _ => self.imports.address(name, 0).filter(|_| offset == 0),
        }
    }

    /// What a module's own address comes to.
    fn own(&self, module: usize, file: u64) -> i64 {
        let mut copies = self.images[module].linkage().copies.iter();
        let original = copies
            .find(|it| it.1.contains(&file))
            .and_then(|(name, copy)| {
                Some(
                    self.exports
                        .get(name)?
                        .wrapping_add((file - copy.start) as i64),
                )
            });
        original.unwrap_or(Address { module, file }.join() as i64)
    }

    /// Marks the functions at these addresses or in these tables as live, and all that they mention.
    fn enliven(&mut self, mut pending: Vec<i64>) {
        while let Some(address) = pending.pop() {
            match self.target_at(address) {
                Some(Target::Function(function)) if !self.is_live[function] => {
                    self.is_live[function] = true;
                    let summary = &mut self.functions[function];
                    pending.extend(summary.calls.iter().filter_map(|it| it.callee));
                    let data = summary.pointers().filter(|it| it.base == Root::Data);
                    pending.extend(data.map(|it| it.offset));
                }
                None if self.tables.insert(address) => {
                    let slots = (0..TABLE_WORDS).map(|it| address.wrapping_add(8 * it));
                    pending.extend(slots.map_while(|it| self.pointer_at(it)));
                }
                _ => {}
            }
        }
    }

    pub fn add_target(&mut self, function: usize, call: usize, target: Target<'a>) {
        self.functions[function].calls[call].targets.push(target);
        if let Target::Function(callee) = target {
            self.enliven(vec![self.entries[callee] as i64]);
        }
    }

    fn locate(&self, address: i64) -> Option<(&'a Image<'a>, Address)> {
        let address = Address::split(address as u64);
        Some((self.images.get(address.module)?, address))
    }

    pub fn is_code(&self, address: i64) -> bool {
        self.imports.at(address).is_some()
            || (self.locate(address)).is_some_and(|(image, at)| image.is_code(at.file))
    }

    pub fn is_writable(&self, address: i64) -> bool {
        (self.locate(address)).is_some_and(|(image, at)| image.is_writable(at.file))
    }

    pub fn bytes_at(&self, address: u64) -> &'a [u8] {
        (self.locate(address as i64)).map_or(&[], |(image, at)| image.bytes_at(at.file))
    }

    /// The pointer that the word at `address` starts out as, if it is one.
    pub fn pointer_at(&self, address: i64) -> Option<i64> {
        let (image, at) = self.locate(address)?;
        match image.pointer_at(at.file)? {
            lifter::Pointer::Local(file) => Some(self.own(at.module, file)),
            lifter::Pointer::Import(name) => self.symbol(name, 0),
        }
    }

    /// What runs when this address, real or made up, is called.
    pub fn target_at(&self, address: i64) -> Option<Target<'a>> {
        if let Some((name, _)) = self.imports.at(address) {
            return Some(Target::Import(name));
        }
        let (image, Address { module, file }) = self.locate(address)?;
        let callee = Callee::at(image, file);
        let name = callee.name(image);
        let entry = match callee {
            // A file's own `malloc` is still the allocator.
            _ if let Some(Model::Allocate(_)) = name.and_then(pointers::model) => None,
            Callee::Function(file) => Some(Address { module, file }.join()),
            Callee::Import(name) => self.symbol(name, 0).map(|it| it as u64),
            Callee::Indirect => None,
        };
        let function = entry.and_then(|it| self.entries.binary_search(&it).ok());
        function.map(Target::Function).or(name.map(Target::Import))
    }
}
