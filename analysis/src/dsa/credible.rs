//! Which of an object's accesses to believe, where one pointer leads to many types and each has got them all.

use rustc_hash::FxHashMap;

use super::solver::Field;
use super::uses::Uses;
use super::word::Word;

/// A tagged node has a word or so that its cases disagree on, and all its accesses are worth having.
const DISPUTED_WORDS: usize = 2;

/// All `fields`, or else the object's own and those on which all the types agree.
pub fn fields(fields: &[Field]) -> Vec<Field> {
    let mut words: FxHashMap<i64, [Word; 2]> = FxHashMap::default();
    let is_single = |it: &Field| it.stride == 0 && it.size > 0;
    for field in fields.iter().filter(|it| is_single(it)) {
        let [all, own] = words.entry(field.offset >> 3).or_default();
        all.add(field.offset, field.size, field.uses);
        own.add(field.offset, field.size, field.own);
    }
    let disputed = words.values().filter(|[all, own]| all.is_both() && !own.is_both());
    if disputed.count() < DISPUTED_WORDS {
        return fields.to_vec();
    }
    let credible = |&field: &Field| {
        let is_undisputed = is_single(&field)
            && field.offset % i64::from(field.size) == 0
            && !words[&(field.offset >> 3)][0].is_both();
        let uses = if is_undisputed { field.uses } else { field.own };
        (uses != Uses::NONE).then_some(Field { uses, ..field })
    };
    fields.iter().filter_map(credible).collect()
}
