//! Which of an object's accesses to believe, where one pointer leads to many types and each has got them all.

use rustc_hash::FxHashMap;

use super::solver::Field;
use super::uses::Uses;
use super::word::Word;

/// A tagged node has a word or so that its cases disagree on, and all its accesses are worth having.
const DISPUTED_WORDS: usize = 2;
/// A node with so many pointers is hardly gone through byte by byte. Text that it is confused with is.
const LINKS: usize = 3;

/// All `fields`, or else the object's own and those on which all the types agree.
pub fn fields(fields: &[Field]) -> Vec<Field> {
    let mut words: FxHashMap<i64, [Word; 2]> = FxHashMap::default();
    let is_single = |it: &Field| it.stride == 0 && it.size > 0;
    for field in fields.iter().filter(|it| is_single(it)) {
        let [all, own] = words.entry(field.offset >> 3).or_default();
        all.add(field.offset, field.size, field.uses);
        own.add(field.offset, field.size, field.own);
    }
    let count =
        |is_counted: fn(Word) -> bool| words.values().filter(|it| is_counted(it[0])).count();
    let is_crowded = count(Word::is_both) >= DISPUTED_WORDS;
    let is_linked = count(Word::is_pointer) >= LINKS;
    let credible = |&field: &Field| {
        let uses = if !is_single(&field) {
            let word = words.get(&(field.offset >> 3));
            let is_text = field.stride == 1 && word.is_some_and(|it| it[0].is_pointer());
            let uses = if is_crowded { field.own } else { field.uses };
            uses.when(!(is_text && is_linked))
        } else {
            let [all, own] = words[&(field.offset >> 3)];
            match field.offset % i64::from(field.size) == 0 {
                _ if !is_crowded => field.uses,
                // A layout can still split a pointer, should the program turn out to do so.
                _ if own.is_both() => field.own.when(field.size == 8 && field.offset % 8 == 0),
                true if !all.is_both() => field.uses,
                _ => field.own,
            }
        };
        (uses != Uses::NONE).then_some(Field { uses, ..field })
    };
    fields.iter().filter_map(credible).collect()
}
