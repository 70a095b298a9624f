//! The node types of a program, as its DWARF has them, and how many a graph recovers.
//!
//! A node type is a structure from which pointers lead back to it or to one of its parts, and which
//! is not itself inside another structure. Its parts are its bases, and in C its members too.

use std::collections::{BTreeMap, BTreeSet};

use gimli::{AttributeValue, DwTag, EndianSlice, LittleEndian, constants as dw};
use object::{Object, ObjectSection};
use ptrpress_analysis::graph::{Extent, Graph, Node};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeType {
    pub name: String,
    pub size: u64,
    /// The offsets of its pointers, with one element of a flexible array.
    pub pointers: Vec<u64>,
    /// The offset of a flexible array.
    pub tail: Option<u64>,
}

/// A debugging information entry, named by its offset in the section.
struct Entry {
    tag: DwTag,
    name: Option<String>,
    size: Option<u64>,
    of: Option<usize>,
    offset: Option<u64>,
    count: Option<u64>,
    children: Vec<usize>,
    in_c: bool,
}

struct Types {
    entries: BTreeMap<usize, Entry>,
    /// A definition of each structure, for the units that only declare it.
    defined: BTreeMap<String, usize>,
}

fn read(file: &[u8]) -> gimli::Result<BTreeMap<usize, Entry>> {
    let elf = object::File::parse(file).unwrap();
    let dwarf = gimli::Dwarf::load(|id| {
        let data = elf
            .section_by_name(id.name())
            .map_or(&[][..], |it| it.data().unwrap());
        gimli::Result::Ok(EndianSlice::new(data, LittleEndian))
    })?;
    let mut entries: BTreeMap<usize, Entry> = BTreeMap::new();
    let mut headers = dwarf.units();
    while let Some(header) = headers.next()? {
        let unit = dwarf.unit(header)?;
        let global =
            |offset: gimli::UnitOffset| offset.to_debug_info_offset(&unit.header).unwrap().0;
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
            let of = match entry.attr_value(dw::DW_AT_type) {
                Some(AttributeValue::UnitRef(offset)) => Some(global(offset)),
                Some(AttributeValue::DebugInfoRef(offset)) => Some(offset.0),
                _ => None,
            };
            let described = Entry {
                tag: entry.tag(),
                name: name.map(|it| it.to_string_lossy().into_owned()),
                size: number(dw::DW_AT_byte_size),
                of,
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

    /// Each pointer in a type at `offset`, with what it points to.
    fn pointers(&self, id: usize, offset: u64, found: &mut Vec<(u64, Option<usize>)>) {
        let entry = &self.entries[&id];
        match (entry.tag, self.plain(entry.of)) {
            (tag, target) if is_pointer(tag) => found.push((offset, target)),
            (dw::DW_TAG_array_type, Some(element)) => {
                for index in 0..self.length(entry).unwrap_or(1).min(4096) {
                    self.pointers(element, offset + index * self.size(element), found);
                }
            }
            (tag, _) if is_structure(tag) => {
                for (member, of) in self.members(id) {
                    self.pointers(of, offset + member.offset.unwrap_or(0), found);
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
            self.pointers(next, 0, &mut pointers);
            let targets = pointers
                .into_iter()
                .filter_map(|it| self.innermost(it.1, is_pointer));
            pending.extend(
                targets.filter(|&it| is_structure(self.entries[&it].tag) && seen.insert(it)),
            );
        }
        !parts.is_disjoint(&seen)
    }
}

pub fn node_types(file: &[u8]) -> BTreeSet<NodeType> {
    let entries = read(file).unwrap();
    let structures: Vec<usize> = (entries.iter())
        .filter_map(|(&id, entry)| (is_structure(entry.tag) && entry.size.is_some()).then_some(id))
        .collect();
    let defined = structures
        .iter()
        .filter_map(|id| Some((entries[id].name.clone()?, *id)))
        .collect();
    let types = Types { entries, defined };
    let identity = |id: usize| (&types.entries[&id].name, types.entries[&id].size);
    let inside: BTreeSet<_> = (structures.iter().flat_map(|&id| types.members(id)))
        .filter_map(|(_, of)| types.innermost(Some(of), |tag| tag == dw::DW_TAG_array_type))
        .map(identity)
        .collect();
    let nodes = structures.iter().filter(|&&id| {
        types.entries[&id].tag != dw::DW_TAG_union_type
            && !inside.contains(&identity(id))
            && types.is_linked(id)
    });
    let describe = |&id: &usize| {
        let mut pointers = Vec::new();
        types.pointers(id, 0, &mut pointers);
        let pointers: BTreeSet<u64> = pointers.into_iter().map(|it| it.0).collect();
        let is_flexible =
            |of| types.entries[&of].tag == dw::DW_TAG_array_type && types.size(of) == 0;
        NodeType {
            name: types.entries[&id].name.clone().unwrap_or_default(),
            size: types.size(id),
            pointers: pointers.into_iter().collect(),
            tail: types
                .members(id)
                .last()
                .filter(|it| is_flexible(it.1))
                .and_then(|it| it.0.offset),
        }
    };
    // libc's `FILE`s are linked, but only libc allocates them.
    nodes
        .map(describe)
        .filter(|it| it.name != "_IO_FILE")
        .collect()
}

#[derive(Default)]
pub struct Score {
    pub types: usize,
    /// The types whose size some heap node has.
    pub sized: usize,
    /// The types with a heap node that has their size and exactly their pointers.
    pub exact: usize,
}

impl Score {
    /// Adds one build, and prints what its graph misses.
    pub fn add(&mut self, label: &str, types: &BTreeSet<NodeType>, graph: &Graph) {
        // Types of one size in one structure share a node, which then has a site for each.
        let mut spare_sites = vec![0; graph.nodes.len()];
        graph
            .sites
            .iter()
            .for_each(|site| spare_sites[site.node] += 1);
        let slab_cell = |node: &Node| {
            node.cells()
                .filter(|_| node.size().is_some())
                .map(|it| node.cell(it))
        };
        let nodes: Vec<Node> = (graph
            .nodes
            .iter()
            .map(|it| slab_cell(it).unwrap_or_else(|| it.clone())))
        .collect();
        for wanted in types {
            let has_size = |extent| match (extent, wanted.tail) {
                (Extent::Fixed(size), None) => size == wanted.size,
                (Extent::Growing { header, .. }, Some(tail)) => header == tail,
                (Extent::Growing { header: 0, element }, None) => element == wanted.size,
                _ => false,
            };
            let sized = nodes
                .iter()
                .enumerate()
                .filter(|(_, node)| has_size(node.extent));
            let found: Vec<(usize, Vec<u64>)> = sized
                .map(|(id, node)| (id, super::edges(node).into_iter().map(|it| it.0).collect()))
                .collect();
            self.types += 1;
            self.sized += usize::from(!found.is_empty());
            if let Some((id, _)) = found
                .iter()
                .find(|it| it.1 == wanted.pointers && spare_sites[it.0] > 0)
            {
                spare_sites[*id] -= 1;
                self.exact += 1;
            } else {
                println!("{label}: missed {wanted:?}; nodes of that size have {found:?}");
            }
        }
    }

    pub fn percent(&self, label: &str) -> usize {
        println!(
            "{label}: {} of {} types exact, {} with the right size",
            self.exact, self.types, self.sized
        );
        100 * self.exact / self.types
    }
}
