//! The whole program's DS Graph, which is what the analysis hands on.
//!
//! A node is a set of objects, and a pointer field has one outgoing edge. Heap nodes come first.
//! What lies outside the heap is drawn as one node for each mix of stack, global and unknown memory
//! that some field points to. An address is a link-time one in the analysed file, or an [`Address`]
//! in one of its libraries.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use crate::layout::MAX_OBJECT_BYTES;
use crate::site::Site;

/// User addresses end here, unless a process asks for five-level paging.
const MODULE_SHIFT: u32 = 47;
/// The analysed file and its libraries. The largest programs load a few hundred.
pub const MAX_MODULES: usize = 2048;

/// A link-time address in one of the modules, of which the analysed file is the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub module: usize,
    pub file: u64,
}

impl Address {
    pub fn split(address: u64) -> Address {
        Address {
            module: (address >> MODULE_SHIFT) as usize,
            file: address % (1 << MODULE_SHIFT),
        }
    }

    /// Its name, given that of each module by number.
    pub fn site<'a>(self, name_of: impl FnOnce(usize) -> &'a str) -> Site {
        Site {
            module: name_of(self.module).to_owned(),
            address: self.file,
        }
    }

    pub fn join(self) -> u64 {
        ((self.module as u64) << MODULE_SHIFT).wrapping_add(self.file)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// In address order. A site that feeds several nodes is listed for each of its call paths.
    pub sites: Vec<Allocation>,
    pub nodes: Vec<Node>,
    /// By address, the indirect calls whose destinations are all known functions, and their entries.
    pub destinations: BTreeMap<u64, BTreeSet<u64>>,
}

#[derive(Clone, Debug)]
pub struct Allocation {
    /// The site, then the callers' return addresses that select this node.
    pub path: Vec<u64>,
    /// The library function that the site reaches through any wrappers.
    pub allocator: &'static str,
    /// The entry of the function that holds the site.
    pub function: u64,
    pub node: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub extent: Extent,
    pub flags: Flags,
    /// Sorted and disjoint. Bytes that no field covers only ever hold zero or go unused.
    pub fields: Vec<Field>,
    /// What keeps the node wide, and the instruction that shows it.
    pub obstacle: Option<(Obstacle, u64)>,
    /// The instructions that touch the node, in address order.
    pub accesses: Vec<Access>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extent {
    Fixed(u64),
    /// A header, which may be empty, and then any number of elements.
    Growing {
        header: u64,
        element: u64,
    },
    #[default]
    Unknown,
}

/// How the objects of a node are cut up, if each is an array of like *cells* that have pointers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cells {
    pub bytes: u64,
    pub header_bytes: u64,
}

/// The paper's flags, printed as the letters `HSGUAMR`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Flags {
    pub heap: bool,
    pub stack: bool,
    pub global: bool,
    pub unknown: bool,
    pub array: bool,
    pub modified: bool,
    pub read: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub offset: u64,
    pub size: u64,
    pub kind: Kind,
    /// In a node too large or too variable to list each element, the distance to the next one.
    pub stride: Option<u64>,
    /// Whether parts of it are also written by themselves, as in a union.
    pub overlaid: bool,
    /// Whether it is taken for a pointer only because nothing shows it to be a number.
    pub guessed: bool,
    /// Whether anything but zero is seen to be stored in it.
    pub written: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `to_starts` says that it holds only null and the starts of `node`'s heap objects.
    Pointer {
        node: usize,
        to_starts: bool,
    },
    Integer,
    Float,
    /// Text, or bytes that are used in more than one way.
    Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Access {
    pub at: u64,
    /// Where in the object the memory operand starts, unless that varies.
    pub offset: Option<u64>,
    pub function: u64,
}

/// Why the graph gives a node no layout. A [`crate::reason::Reason`] says the same at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Obstacle {
    NotHeap,
    Collapsed,
    SystemCall,
    UnknownCode,
    VariableSize,
    TooLarge,
    NoFields,
    LittleSaved,
}

impl Obstacle {
    pub fn explanation(self) -> &'static str {
        match self {
            Self::NotHeap => "it is not on the heap",
            Self::Collapsed => "its accesses disagree about where its fields are",
            Self::SystemCall => "an address in it is handed to the kernel",
            Self::UnknownCode => "an address in it is handed to code that the analysis cannot see",
            Self::VariableSize => "its size is not a constant",
            Self::TooLarge => "its objects are too large for a pool",
            Self::NoFields => "no code that was analysed uses its contents",
            Self::LittleSaved => "its fields need nearly all of their bytes",
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(out)
    }
}

impl fmt::Display for Flags {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let set = [
            self.heap,
            self.stack,
            self.global,
            self.unknown,
            self.array,
            self.modified,
            self.read,
        ];
        let letters = "HSGUAMR".chars().zip(set).filter(|it| it.1);
        out.pad(&letters.map(|it| it.0).collect::<String>())
    }
}

impl Node {
    pub fn size(&self) -> Option<u64> {
        match self.extent {
            Extent::Fixed(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// The node's objects that have this many bytes, as a node of their own.
    pub fn with_size(&self, bytes: u64) -> Node {
        let elements = |field: &Field| {
            let field = *field;
            let offsets = (field.offset..bytes).step_by(field.stride.unwrap_or(u64::MAX) as usize);
            offsets.map(move |offset| Field {
                offset,
                stride: None,
                ..field
            })
        };
        let mut fields: Vec<Field> = self.fields.iter().flat_map(elements).collect();
        fields.retain(|field| field.offset + field.size <= bytes);
        fields.sort_by_key(|field| field.offset);
        fields.dedup_by(|next, kept| next.offset < kept.offset + kept.size);
        let mut accesses = self.accesses.clone();
        accesses.retain(|it| it.offset.is_none_or(|it| it < bytes));
        Node {
            extent: Extent::Fixed(bytes),
            fields,
            accesses,
            ..*self
        }
    }

    /// An object that ends in a few elements, as in a skip list, is no array, but `new[]` may put a count first.
    pub fn cells(&self) -> Option<Cells> {
        let strides = self.fields.iter().filter_map(|it| it.stride);
        let votes = |&stride: &u64| {
            (
                stride > 8,
                strides.clone().filter(|&it| it == stride).count(),
                stride,
            )
        };
        let usual = strides
            .clone()
            .max_by_key(votes)
            .filter(|&it| it <= MAX_OBJECT_BYTES as u64)?;
        // An unrolled loop over a slab steps by several cells.
        let repeats_after = |step: &u64| {
            let has_twin = |it: &Field| {
                let is_twin = |other: &Field| {
                    (other.size, other.kind) == (it.size, it.kind)
                        && other.offset % usual == (it.offset + step) % usual
                };
                self.fields.iter().any(is_twin)
            };
            self.size().is_some() && usual.is_multiple_of(*step) && self.fields.iter().all(has_twin)
        };
        let bytes = (16..usual).step_by(8).find(repeats_after).unwrap_or(usual);
        let header_bytes = match self.extent {
            Extent::Fixed(all) if all > MAX_OBJECT_BYTES as u64 => {
                let single = self.fields.iter().filter(|it| it.stride.is_none());
                let used = single.map(|it| it.offset + it.size).max().unwrap_or(0);
                used + all.checked_sub(used)? % bytes
            }
            Extent::Growing { header, element } if header == 0 || header == 8 && element > 8 => {
                header
            }
            _ => return None,
        };
        let is_regular = |it: &Field| match it.stride {
            Some(stride) => bytes.is_multiple_of(stride) || stride.is_multiple_of(bytes),
            None => it.offset + it.size <= header_bytes,
        };
        let has_pointer =
            (self.fields.iter()).any(|it| it.stride.is_some() && it.points_to().is_some());
        ((bytes | header_bytes).is_multiple_of(8)
            && has_pointer
            && self.fields.iter().all(is_regular))
        .then_some(Cells {
            bytes,
            header_bytes,
        })
    }

    /// One of those cells, as a node of its own.
    pub fn cell(
        &self,
        Cells {
            bytes,
            header_bytes,
        }: Cells,
    ) -> Node {
        let within = |offset: u64, step: u64| {
            (offset as i64 - header_bytes as i64).rem_euclid(step as i64) as u64
        };
        let mut cell = self.clone();
        cell.fields.retain(|it| it.stride.is_some());
        for field in &mut cell.fields {
            field.offset = within(field.offset, field.stride.unwrap_or(bytes).min(bytes));
        }
        cell.accesses
            .retain(|it| it.offset.is_none_or(|it| it >= header_bytes));
        for access in &mut cell.accesses {
            access.offset = access.offset.map(|it| within(it, bytes));
        }
        cell.with_size(bytes)
    }

    pub fn is_collapsed(&self) -> bool {
        matches!(self.obstacle, Some((Obstacle::Collapsed, _)))
    }
}

impl Field {
    pub fn points_to(&self) -> Option<usize> {
        match self.kind {
            Kind::Pointer { node, .. } => Some(node),
            _ => None,
        }
    }
}
