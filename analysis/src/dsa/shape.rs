//! From the accesses to a heap object, which overlap, to its fields, which do not.
//!
//! An indexed access says where an array starts and not where it ends. The array is taken to run
//! until it meets an access that cannot be to one of its elements. Accesses *disagree*, and the
//! node collapses, when pointers overlap or a wider field is written through a byte index.

use super::credible;
use super::gcd;
use super::size::Size;
use super::solver::{self, Id, Solver, same_shape};
use super::top_down::{Place, Reach};
use super::uses::Uses;
use crate::layout::MAX_OBJECT_BYTES;

/// An array is looked for this many elements past where an access seems to start it, because
/// compilers fold the constant part of an index into the displacement.
const MAX_SLIDE: usize = 8;

/// `size` bytes at `offset`, repeated every `stride` bytes up to `end` if that is not 0.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub offset: i64,
    pub size: i64,
    pub stride: i64,
    pub end: i64,
    pub uses: Uses,
    /// The class of its values, if they are pointers.
    pub pointer: Option<Id>,
    /// Whether it is taken for a pointer only because nothing shows it to be a number.
    pub is_guessed: bool,
    is_own: bool,
    target: Option<Id>,
    at: u64,
}

#[derive(Default)]
pub struct Shape {
    /// Sorted and disjoint.
    pub pieces: Vec<Piece>,
    /// Where accesses disagree.
    pub conflict: Option<u64>,
    pub has_array: bool,
    /// Classes that turn out to be held in one array.
    merges: Vec<(Id, Id)>,
}

/// The nodes that the shapes show to be one: the targets of an array's elements, the objects of
/// one size that a field points to, and a structure's head with its nodes.
pub fn merges(solver: &Solver, reach: &Reach) -> Vec<(Id, Id)> {
    let mut merges = Vec::new();
    for &object in reach.objects() {
        let shape = Shape::of(solver, reach, object);
        merges.extend(shape.merges);
        for piece in &shape.pieces {
            let places = piece.pointer.map_or(&[][..], |class| reach.places(class));
            if let [Place::Heap(node, Some(0))] = *places
                && same_shape(solver.node(node).kind, solver.node(object).kind)
            {
                let is_same_link = |it: &solver::Field| {
                    it.offset == piece.offset
                        && it.target.map(|it| solver.find(it)) == piece.pointer
                };
                if solver.node(node).fields.iter().any(is_same_link) {
                    merges.push((object, node));
                }
            }
            for (position, &place) in places.iter().enumerate() {
                let Place::Heap(object, offset @ Some(_)) = place else {
                    continue;
                };
                merges.extend(places[..position].iter().find_map(|&it| match it {
                    Place::Heap(other, at)
                        if at == offset && are_one_type(solver, other, object) =>
                    {
                        Some((other, object))
                    }
                    _ => None,
                }));
            }
        }
    }
    merges.retain(|(first, second)| first != second);
    merges
}

/// Whether two objects have one size, or one is a length of the other, as when a compiler
/// specialises a constructor for the shortest array.
fn are_one_type(solver: &Solver, first: Id, second: Id) -> bool {
    let Some((first, second)) = solver.node(first).size().zip(solver.node(second).size()) else {
        return false;
    };
    let is_length = |fixed: Size, growing: Size| {
        let tail = i64::from(fixed.constant) - i64::from(growing.constant);
        fixed.scale == 0
            && growing.constant > 0
            && growing.scale >= 8
            && tail % i64::from(growing.scale) == 0
    };
    first.fixed() == second.fixed() || is_length(first, second) || is_length(second, first)
}

impl Piece {
    fn overlaps(&self, other: &Piece) -> bool {
        self.offset < other.offset + other.size && other.offset < self.offset + self.size
    }

    /// Whether its size and type are known, as opposed to its being copied with its neighbours.
    fn is_definite(&self) -> bool {
        self.pointer.is_some() || self.uses.any(Uses::EXACT | Uses::TEXT)
    }

    fn is_number(&self) -> bool {
        self.pointer.is_none() && self.uses.any(Uses::INTEGER | Uses::FLOAT | Uses::TEXT)
    }

    /// Which piece gets the bytes that several cover. A read can be of part of a field, and a
    /// vector move of several.
    fn precedence(&self) -> (u8, i64) {
        let rank = match () {
            _ if self.uses == Uses::TEXT => return (2, 0),
            _ if self.pointer.is_some() => 0,
            _ if self.uses.any(Uses::EXACT_WRITE) => 1,
            _ if self.uses.any(Uses::EXACT_READ) => 2,
            _ => 3,
        };
        (rank, self.size)
    }
}

struct Finder<'f> {
    solver: &'f Solver<'f>,
    reach: &'f Reach,
    size: Size,
    shape: Shape,
}

impl Shape {
    pub fn of(solver: &Solver, reach: &Reach, object: Id) -> Shape {
        let Some(size) = solver.node(object).size() else {
            return Shape::default();
        };
        let mut finder = Finder {
            solver,
            reach,
            size,
            shape: Shape::default(),
        };
        let fields = &credible::fields(&solver.node(object).fields);
        let is_used = |it: &&solver::Field| it.size > 0 && it.uses.any(Uses::READ | Uses::WRITE);
        let used = fields.iter().filter(is_used);
        let mut pieces: Vec<Piece> = used.filter_map(|field| finder.piece(field)).collect();
        // A word that is only ever moved as a whole is its members, whatever else is moved with it.
        let members = Vec::from_iter(
            pieces
                .iter()
                .copied()
                .filter(|it| it.is_own && it.size < 8 && it.stride == 0 && it.is_number()),
        );
        for piece in pieces.iter_mut().filter(|it| !it.uses.any(Uses::ADDRESS)) {
            if piece.stride == 0 && members.iter().any(|it| it.overlaps(piece)) {
                piece.pointer = None;
            }
        }
        let mut own = pieces.clone();
        own.retain(|it| it.is_own && it.stride == 0 && it.is_definite());
        pieces.retain(|piece| {
            let clashes = |it: &Piece| it.overlaps(piece) && it.size != piece.size;
            piece.is_own || !own.iter().any(clashes)
        });
        finder.place_arrays(&mut pieces);
        let pieces = finder.extend_arrays(pieces);
        finder.partition(pieces);
        finder.guess_pointers(fields);
        finder.shape
    }
}

impl Finder<'_> {
    fn end(&self) -> i64 {
        self.size
            .fixed()
            .map_or(i32::MAX.into(), |bytes| bytes as i64)
    }

    fn is_small(&self) -> bool {
        self.end() <= MAX_OBJECT_BYTES as i64
    }

    fn is_pointer(&self, class: Id) -> bool {
        let is_followed = || self.solver.node(class).first_use(Uses::SURE).is_some();
        !self.reach.places(class).is_empty() || is_followed()
    }

    fn piece(&self, field: &solver::Field) -> Option<Piece> {
        let (mut size, mut stride) = (i64::from(field.size), i64::from(field.stride));
        let mut target = field.target.map(|it| self.solver.find(it));
        let is_untyped = self.size.scale == 1 && !target.is_some_and(|it| self.is_pointer(it));
        if self.is_small() && (1..size).contains(&stride) {
            // A member at an offset that the program keeps in a variable could be any member.
            return None;
        } else if field.uses.any(Uses::BULK) && (self.is_small() || is_untyped) {
            // A run of unknown length is text, unless it is seen to be an array.
            (size, stride, target) = (1, 1, None);
        } else if stride != 0 {
            // An unrolled loop steps over several elements, and an unscaled index by whole ones.
            let element = Some(self.size.scale).filter(|&it| i64::from(it) >= size && it > 1);
            let step = if stride < size && element.is_some() {
                0
            } else {
                stride
            };
            stride = (gcd(step as u64, element.unwrap_or(0).into()) as i64).max(size);
        }
        let offset = if field.offset < 0 && stride != 0 {
            field.offset.rem_euclid(stride)
        } else {
            field.offset
        };
        // A sentinel lends its neighbours' targets to the fields of the nodes that it stands among.
        let numbers = Uses::INTEGER | Uses::FLOAT;
        let is_number = field.own.is_only(numbers) || field.uses.is_only(numbers);
        let is_placed =
            offset % 8 == 0 || field.own.any(Uses::EXACT_READ) && field.own.any(Uses::ADDRESS);
        let pointer = target.filter(|&class| !is_number && is_placed && self.is_pointer(class));
        let piece = Piece {
            offset,
            size,
            stride,
            end: self.end(),
            uses: field.uses,
            pointer,
            is_guessed: false,
            is_own: field.own != Uses::NONE,
            target,
            at: field.at,
        };
        (0..=self.end() - size).contains(&offset).then_some(piece)
    }

    /// Whether `other` can be an element of `array`.
    fn fits(&self, array: &Piece, other: &Piece) -> bool {
        let is_aligned =
            other.size == array.size && (other.offset - array.offset) % array.stride == 0;
        let is_float = |piece: &Piece| piece.uses.any(Uses::FLOAT);
        match (array.pointer, other.pointer) {
            _ if !other.is_definite() => true,
            // Inlined string functions move text by words.
            _ if array.uses.any(Uses::BULK) && array.size == 1 => {
                other.size == 1 || other.uses.any(Uses::TEXT)
            }
            _ if !is_aligned => false,
            (Some(first), Some(second)) => self.may_share_objects(first, second),
            // A value that is stored, and is never seen to point anywhere, is a number.
            (Some(_), None) => !other.is_number() && !other.uses.any(Uses::EXACT_WRITE),
            (None, Some(_)) => {
                !array.is_number() && (other.offset == array.offset || !array.is_definite())
            }
            (None, None) => {
                !array.is_number() || !other.is_number() || is_float(array) == is_float(other)
            }
        }
    }

    fn may_share_objects(&self, first: Id, second: Id) -> bool {
        let kind = |place: &Place| match place {
            Place::Heap(object, _) => Some(self.solver.node(*object).kind),
            _ => None,
        };
        let kinds = |class| self.reach.places(class).iter().filter_map(kind);
        let is_open = |class| self.reach.places(class).is_empty();
        is_open(first)
            || is_open(second)
            || kinds(first).chain(kinds(second)).next().is_none()
            || kinds(first).any(|one| kinds(second).any(|other| same_shape(one, other)))
    }

    /// Moves each array to its first possible element.
    fn place_arrays(&mut self, pieces: &mut Vec<Piece>) {
        let single: Vec<Piece> = pieces.iter().filter(|it| it.stride == 0).copied().collect();
        pieces.retain_mut(|array| {
            if array.stride == 0 {
                return true;
            }
            for _ in 0..=MAX_SLIDE {
                let mut under = single.iter().filter(|it| it.overlaps(array));
                let Some(other) = under.find(|other| !self.fits(array, other)) else {
                    return array.offset + array.size <= array.end;
                };
                if array.size == 1 && other.offset == array.offset && other.size > 1 {
                    // Library calls on a whole object, such as `memcmp`, say nothing of its type.
                    let is_typed = other.pointer.is_some()
                        || other.is_number()
                        || other.uses.any(Uses::EXACT_WRITE);
                    let is_written = array.uses.any(Uses::WRITE) && !array.uses.any(Uses::BULK);
                    if is_typed && is_written && array.is_own {
                        self.shape.conflict.get_or_insert(array.at);
                    }
                    return false;
                }
                array.offset += array.stride;
            }
            false
        });
        // An array comes before its first element, and before coarser ones at the same place.
        pieces.sort_by_key(|it| {
            let vagueness = (it.pointer.is_none(), !it.is_definite());
            (it.offset, it.stride == 0, vagueness, it.stride)
        });
    }

    /// Finds where each array ends, and takes its elements' accesses into it.
    fn extend_arrays(&mut self, pieces: Vec<Piece>) -> Vec<Piece> {
        let mut rest = std::collections::VecDeque::from(pieces);
        let mut done = Vec::new();
        while let Some(mut array) = rest.pop_front() {
            if array.stride != 0 {
                self.shape.has_array = true;
                rest.retain(|other| !self.absorb(&mut array, other));
            }
            done.push(array);
        }
        done
    }

    /// Says whether `other` is an element of `array`, and ends the array if it is in the way.
    fn absorb(&mut self, array: &mut Piece, other: &Piece) -> bool {
        let phase = (other.offset - array.offset) % array.stride;
        let touches = phase < array.size || phase + other.size > array.stride;
        if !touches || other.offset >= array.end {
            return false;
        }
        if !self.fits(array, other) {
            array.end = other.offset;
            return false;
        }
        if phase != 0 || other.size != array.size {
            return false;
        }
        array.uses |= other.uses;
        if let (Some(first), Some(second)) = (array.target, other.target)
            && !array.is_number()
        {
            self.shape.merges.push((first, second));
        }
        array.target = array.target.or(other.target);
        array.pointer = array.pointer.or(other.pointer);
        // An array that starts inside another, with a finer stride, is the same array.
        other.stride % array.stride == 0
    }

    /// The pieces that stand for an array: its elements if they are few, or else itself.
    fn elements(&self, array: Piece) -> Vec<Piece> {
        match array.stride {
            0 => vec![array],
            1 if array.end < i32::MAX.into() => {
                let text = Piece {
                    size: array.end - array.offset,
                    stride: 0,
                    uses: Uses::TEXT,
                    ..array
                };
                (text.size > 0).then_some(text).into_iter().collect()
            }
            stride if self.is_small() => (array.offset..=array.end - array.size)
                .step_by(stride as usize)
                .map(|offset| Piece {
                    offset,
                    stride: 0,
                    ..array
                })
                .collect(),
            _ => vec![array],
        }
    }

    /// In a node with pointers, most words that are only stored, copied or cleared are pointers too: a caller's data,
    /// a callback, or a link that only another file follows.
    fn guess_pointers(&mut self, fields: &[solver::Field]) {
        let (solver, end) = (self.solver, self.end());
        let pieces = &mut self.shape.pieces;
        if !pieces.iter().any(|it| it.pointer.is_some()) {
            return;
        }
        let is_word = |offset: i64, size: i64| size == 8 && offset % 8 == 0;
        for piece in pieces.iter_mut().filter(|it| it.pointer.is_none()) {
            piece.is_guessed = is_word(piece.offset, piece.size)
                && !piece.uses.any(Uses::NUMBER | Uses::TEXT)
                && piece.target.is_none_or(|it| !solver.node(it).has_numbers);
        }
        let is_cleared = |it: &&solver::Field| {
            it.own.any(Uses::CLEAR)
                && it.stride == 0
                && is_word(it.offset, it.size.into())
                && it.offset + 8 <= end
        };
        for field in fields.iter().filter(is_cleared) {
            let word = Piece {
                offset: field.offset,
                size: 8,
                stride: 0,
                end,
                uses: field.uses,
                pointer: None,
                is_guessed: true,
                is_own: true,
                target: None,
                at: field.at,
            };
            let covers = |it: &Piece| {
                it.overlaps(&word) || it.stride != 0 && (it.offset..it.end).contains(&word.offset)
            };
            if !pieces.iter().any(covers) {
                pieces.insert(pieces.partition_point(|it| it.offset < word.offset), word);
            }
        }
    }

    fn partition(&mut self, pieces: Vec<Piece>) {
        let mut pieces: Vec<Piece> = pieces.iter().flat_map(|&it| self.elements(it)).collect();
        pieces.sort_by_key(Piece::precedence);
        let placed = &mut self.shape.pieces;
        for piece in pieces {
            let first = placed.partition_point(|it| it.offset + it.size <= piece.offset);
            let overlapping = placed[first..].iter().take_while(|it| it.overlaps(&piece));
            let count = overlapping.count();
            let mut gaps = Vec::new();
            let mut free = piece.offset;
            for other in &mut placed[first..first + count] {
                if (other.offset, other.size) == (piece.offset, piece.size) {
                    other.uses |= piece.uses;
                    self.shape.merges.extend(other.pointer.zip(piece.target));
                } else if other.pointer.is_some() && piece.pointer.is_some() {
                    if other.is_own && piece.is_own {
                        self.shape.conflict.get_or_insert(piece.at);
                    }
                } else if other.pointer.is_some() && piece.uses.any(Uses::EXACT_WRITE) {
                    // A union. Only this word is in doubt, so the rest of the node keeps its fields.
                    other.uses |= Uses::TEXT;
                } else if other.pointer.is_none() && piece.size < other.size {
                    // Its parts are used by themselves.
                    other.uses |= Uses::TEXT
                        .when(piece.offset != other.offset || piece.uses.any(Uses::FLOAT));
                }
                gaps.push((free, other.offset));
                free = other.offset + other.size;
            }
            gaps.push((free, piece.offset + piece.size));
            for (start, end) in gaps.into_iter().filter(|(start, end)| start < end) {
                let mut part = piece;
                (part.offset, part.size) = (start, end - start);
                if count > 0 {
                    (part.uses, part.pointer) = (Uses::TEXT, None);
                }
                placed.insert(placed.partition_point(|it| it.offset < start), part);
            }
        }
    }
}
