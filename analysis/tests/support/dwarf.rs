//! The node types of a program, as its DWARF has them.
//!
//! A node type is a structure from which pointers lead back to it or to one of its parts.
//! Its parts are its bases, and in C its members too.

use std::collections::{BTreeMap, BTreeSet};

use gimli::{AttributeValue, DwTag, EndianSlice, LittleEndian, constants as dw};
use object::{Object, ObjectSection};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeType {
    pub name: String,
    pub size: u64,
    /// The offsets of its pointers, with one element of a flexible array.
    pub pointers: BTreeSet<u64>,
    /// Those that are not in an array's later elements.
    pub pointer_fields: BTreeSet<u64>,
    /// The offset of a flexible array.
    pub tail: Option<u64>,
    /// Some function that has a pointer to it asks an allocator for its size. Only optimised builds record that.
    pub is_allocated: bool,
    /// It is a member of another structure.
    pub is_inside: bool,
}

/// A debugging information entry, named by its offset in the section.
struct Entry {
    tag: DwTag,
    name: Option<String>,
    size: Option<u64>,
    line: Option<u64>,
    of: Option<usize>,
    offset: Option<u64>,
    count: Option<u64>,
    /// What an inlined copy is of, or what a call site calls.
    origin: Option<usize>,
    /// The constant that a call site passes.
    value: Option<u64>,
    children: Vec<usize>,
    in_c: bool,
}

struct Types {
    entries: BTreeMap<usize, Entry>,
    /// A definition of each structure, for the units that only declare it.
    defined: BTreeMap<String, usize>,
}

/// Added to the offsets in the file that `dwz` has moved common entries to.
const IN_SUPPLEMENT: usize = 1 << 40;

type Dwarf<'a> = gimli::Dwarf<EndianSlice<'a, LittleEndian>>;

fn load(file: &[u8]) -> gimli::Result<Dwarf<'_>> {
    let elf = object::File::parse(file).unwrap();
    Dwarf::load(|id| {
        let data = elf
            .section_by_name(id.name())
            .map_or(&[][..], |it| it.data().unwrap());
        Ok(EndianSlice::new(data, LittleEndian))
    })
}

fn read(dwarf: &Dwarf, base: usize) -> gimli::Result<BTreeMap<usize, Entry>> {
    let mut entries: BTreeMap<usize, Entry> = BTreeMap::new();
    let mut headers = dwarf.units();
    while let Some(header) = headers.next()? {
        let unit = dwarf.unit(header)?;
        let global =
            |offset: gimli::UnitOffset| base + offset.to_debug_info_offset(&unit.header).unwrap().0;
        let (mut cursor, mut parents, mut in_c) = (unit.entries(), Vec::new(), true);
        while let Some(entry) = cursor.next_dfs()? {
            let number = |name| entry.attr_value(name).and_then(|it| it.udata_value());
            if let Some(AttributeValue::Language(language)) = entry.attr_value(dw::DW_AT_language) {
                in_c = !language.to_string().contains("plus");
            }
            let name = entry
                .attr_value(dw::DW_AT_name)
                .and_then(|it| dwarf.attr_string(&unit, it).ok());
            let id = global(entry.offset());
            parents.truncate(entry.depth() as usize);
            if let Some(parent) = parents.last() {
                entries.get_mut(parent).unwrap().children.push(id);
            }
            parents.push(id);
            let reference = |name| match entry.attr_value(name) {
                Some(AttributeValue::UnitRef(offset)) => Some(global(offset)),
                Some(AttributeValue::DebugInfoRef(offset)) => Some(base + offset.0),
                Some(AttributeValue::DebugInfoRefSup(offset)) => Some(IN_SUPPLEMENT + offset.0),
                _ => None,
            };
            let constant = |name| {
                let mut expression = entry.attr_value(name)?.exprloc_value()?.0;
                match gimli::Operation::parse(&mut expression, unit.encoding()) {
                    Ok(gimli::Operation::UnsignedConstant { value }) => Some(value),
                    _ => None,
                }
            };
            let described = Entry {
                tag: entry.tag(),
                name: name.map(|it| it.to_string_lossy().into_owned()),
                size: number(dw::DW_AT_byte_size),
                line: number(dw::DW_AT_decl_line),
                of: reference(dw::DW_AT_type),
                origin: reference(dw::DW_AT_call_origin).or(reference(dw::DW_AT_abstract_origin)),
                value: constant(dw::DW_AT_call_value).or(constant(dw::DW_AT_GNU_call_site_value)),
                offset: number(dw::DW_AT_data_member_location),
                count: number(dw::DW_AT_count)
                    .or(number(dw::DW_AT_upper_bound).and_then(|it| it.checked_add(1))),
                children: Vec::new(),
                in_c,
            };
            entries.insert(id, described);
        }
    }
    Ok(entries)
}

fn is_structure(tag: DwTag) -> bool {
    [
        dw::DW_TAG_structure_type,
        dw::DW_TAG_class_type,
        dw::DW_TAG_union_type,
    ]
    .contains(&tag)
}

fn is_pointer(tag: DwTag) -> bool {
    [dw::DW_TAG_pointer_type, dw::DW_TAG_reference_type].contains(&tag)
}

impl Types {
    /// The type under any typedefs and qualifiers.
    fn plain(&self, id: Option<usize>) -> Option<usize> {
        let entry = self.entries.get(&id?)?;
        match entry.tag {
            tag if is_structure(tag) && entry.size.is_none() => {
                self.defined.get(entry.name.as_ref()?).copied()
            }
            dw::DW_TAG_typedef
            | dw::DW_TAG_const_type
            | dw::DW_TAG_volatile_type
            | dw::DW_TAG_atomic_type => self.plain(entry.of),
            _ => id,
        }
    }

    /// The plain type of a structure's members and bases, with their entries.
    fn members(&self, id: usize) -> impl Iterator<Item = (&Entry, usize)> {
        let is_union = self.entries[&id].tag == dw::DW_TAG_union_type;
        (self.entries[&id]
            .children
            .iter()
            .map(|child| &self.entries[child]))
        .filter(|it| [dw::DW_TAG_member, dw::DW_TAG_inheritance].contains(&it.tag))
        .filter(move |it| is_union || it.offset.is_some())
        .filter_map(|member| Some((member, self.plain(member.of)?)))
    }

    /// An array's number of elements, or `None` if it is flexible.
    fn length(&self, array: &Entry) -> Option<u64> {
        let counts = array
            .children
            .iter()
            .map(|it| self.entries[it].count.filter(|&it| it > 0));
        counts.product()
    }

    fn size(&self, id: usize) -> u64 {
        let entry = &self.entries[&id];
        match (entry.tag, self.plain(entry.of)) {
            (dw::DW_TAG_array_type, Some(element)) => {
                self.length(entry).unwrap_or(0) * self.size(element)
            }
            _ => entry.size.unwrap_or(8),
        }
    }

    /// Each pointer in a type at `offset` with what it points to, in so many `elements` of each array.
    fn pointers(
        &self,
        id: usize,
        offset: u64,
        elements: u64,
        found: &mut Vec<(u64, Option<usize>)>,
    ) {
        let entry = &self.entries[&id];
        match (entry.tag, self.plain(entry.of)) {
            (tag, target) if is_pointer(tag) => found.push((offset, target)),
            (dw::DW_TAG_array_type, Some(element)) => {
                for index in 0..self.length(entry).unwrap_or(1).min(elements) {
                    self.pointers(
                        element,
                        offset + index * self.size(element),
                        elements,
                        found,
                    );
                }
            }
            (tag, _) if is_structure(tag) => {
                for (member, of) in self.members(id) {
                    self.pointers(of, offset + member.offset.unwrap_or(0), elements, found);
                }
            }
            _ => {}
        }
    }

    /// The type under any pointers and arrays.
    fn innermost(&self, id: Option<usize>, through: fn(DwTag) -> bool) -> Option<usize> {
        let entry = &self.entries[&id?];
        if through(entry.tag) {
            self.innermost(self.plain(entry.of), through)
        } else {
            id
        }
    }

    fn parts(&self, id: usize, found: &mut BTreeSet<usize>) {
        found.insert(id);
        for (member, of) in self.members(id) {
            if is_structure(self.entries[&of].tag)
                && (member.in_c || member.tag == dw::DW_TAG_inheritance)
            {
                self.parts(of, found);
            }
        }
    }

    fn is_linked(&self, id: usize) -> bool {
        let mut parts = BTreeSet::new();
        self.parts(id, &mut parts);
        let (mut pending, mut seen) = (vec![id], BTreeSet::new());
        while let Some(next) = pending.pop() {
            let mut pointers = Vec::new();
            self.pointers(next, 0, 1, &mut pointers);
            let targets = pointers
                .into_iter()
                .filter_map(|it| self.innermost(it.1, is_pointer));
            pending.extend(
                targets.filter(|&it| is_structure(self.entries[&it].tag) && seen.insert(it)),
            );
        }
        !parts.is_disjoint(&seen)
    }

    /// The entry, and then those that it is a copy of.
    fn origins<'t>(&'t self, entry: &'t Entry) -> impl Iterator<Item = &'t Entry> {
        std::iter::successors(Some(entry), |it| self.entries.get(&it.origin?)).take(4)
    }

    /// The structures that a function has pointers to, and the constants that it passes to what may be allocators:
    /// functions with `alloc` or `new` in their names, and function pointers.
    fn allocations_in(&self, function: usize) -> (Vec<usize>, Vec<Vec<u64>>) {
        let (mut pending, mut pointees, mut calls) = (vec![function], Vec::new(), Vec::new());
        while let Some(entry) = pending.pop().map(|id| &self.entries[&id]) {
            if ![dw::DW_TAG_call_site, dw::DW_TAG_GNU_call_site].contains(&entry.tag) {
                let of = self.plain(self.origins(entry).find_map(|it| it.of));
                pointees.extend(self.innermost(of, is_pointer).filter(|&it| Some(it) != of));
                pending.extend(&entry.children);
            } else if (self.origins(entry).find_map(|it| it.name.as_ref()))
                .map(|name| name.to_lowercase())
                .is_none_or(|name| name.contains("alloc") || name.contains("new"))
            {
                let passed = entry.children.iter().map(|it| self.entries[it].value);
                calls.push(passed.flatten().collect());
            }
        }
        (pointees, calls)
    }

    fn tail(&self, id: usize) -> Option<u64> {
        let (member, of) = self.members(id).last()?;
        let is_flexible = self.entries[&of].tag == dw::DW_TAG_array_type && self.size(of) == 0;
        member.offset.filter(|_| is_flexible)
    }

    fn allocated(&self) -> Vec<usize> {
        let functions = (self.entries.iter()).filter(|it| it.1.tag == dw::DW_TAG_subprogram);
        let in_function = |(&function, _)| {
            let (mut pointees, calls) = self.allocations_in(function);
            pointees.retain(|&id| {
                let asks = |it: &Vec<u64>| it.contains(&self.size(id)) || self.tail(id).is_some();
                calls.iter().any(asks)
            });
            pointees
        };
        functions.flat_map(in_function).collect()
    }
}

pub fn node_types(file: &[u8], supplement: Option<&[u8]>) -> BTreeSet<NodeType> {
    let (mut dwarf, mut entries) = (load(file).unwrap(), BTreeMap::new());
    if let Some(supplement) = supplement.map(|it| load(it).unwrap()) {
        entries = read(&supplement, IN_SUPPLEMENT).unwrap();
        dwarf.set_sup(supplement);
    }
    entries.extend(read(&dwarf, 0).unwrap());
    let structures: Vec<usize> = (entries.iter())
        .filter_map(|(&id, entry)| (is_structure(entry.tag) && entry.size.is_some()).then_some(id))
        .collect();
    let defined = structures
        .iter()
        .filter_map(|id| Some((entries[id].name.clone()?, *id)))
        .collect();
    let types = Types { entries, defined };
    // Each unit has its own copy of a structure.
    let identity = |id: usize| {
        let Entry {
            name, size, line, ..
        } = &types.entries[&id];
        (name, size, line)
    };
    let structures = BTreeMap::from_iter(structures.into_iter().map(|id| (identity(id), id)));
    let inside: BTreeSet<_> = (structures.values().flat_map(|&id| types.members(id)))
        .filter_map(|(_, of)| types.innermost(Some(of), |tag| tag == dw::DW_TAG_array_type))
        .map(identity)
        .collect();
    let allocated: BTreeSet<_> = types.allocated().into_iter().map(identity).collect();
    let nodes = structures
        .values()
        .filter(|&&id| types.entries[&id].tag != dw::DW_TAG_union_type && types.is_linked(id));
    let describe = |&id: &usize| {
        let [pointers, pointer_fields] = [u64::MAX, 1].map(|elements| {
            let mut pointers = Vec::new();
            types.pointers(id, 0, elements, &mut pointers);
            BTreeSet::from_iter(pointers.into_iter().map(|it| it.0))
        });
        NodeType {
            name: types.entries[&id].name.clone().unwrap_or_default(),
            size: types.size(id),
            pointers,
            pointer_fields,
            tail: types.tail(id),
            is_inside: inside.contains(&identity(id)),
            is_allocated: allocated.contains(&identity(id)),
        }
    };
    // libc's `FILE`s are linked, but only libc allocates them.
    nodes
        .map(describe)
        .filter(|it| it.name != "_IO_FILE")
        .collect()
}
