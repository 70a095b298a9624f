//! The extents of code, from `.eh_frame`, which `strip` leaves in place.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, LittleEndian, UnwindContext,
    UnwindSection, X86_64,
};

use super::image::Image;
use crate::error::Error;

/// The code that one frame description entry covers.
pub(crate) struct Extent {
    pub range: Range<u64>,
    /// Not the start of a function but a piece of one, such as GCC's `.cold` parts.
    pub is_part: bool,
}

/// The file's extents, sorted and disjoint.
pub(crate) fn extents(image: &Image) -> Result<Vec<Extent>, Error> {
    let Some((address, bytes)) = locate(image)? else {
        return Ok(Vec::new());
    };
    let mut table = EhFrame::new(bytes, LittleEndian);
    table.set_address_size(8);
    let bases = BaseAddresses::default().set_eh_frame(address);
    let mut context = UnwindContext::new();
    let mut extents = Vec::new();
    let mut entries = table.entries(&bases);
    while let Some(entry) = entries.next()? {
        let CieOrFde::Fde(partial) = entry else {
            continue;
        };
        let entry = partial.parse(EhFrame::cie_from_offset)?;
        let range = entry.initial_address()..entry.end_address();
        if range.is_empty() || !image.is_code(range.start) {
            continue;
        }
        // A function starts with just its return address on the stack.
        let just_called = CfaRule::RegisterAndOffset {
            register: X86_64::RSP,
            offset: 8,
        };
        let mut rows = entry.rows(&table, &bases, &mut context)?;
        let is_part = rows.next_row()?.is_some_and(|it| *it.cfa() != just_called);
        extents.push(Extent { range, is_part });
    }
    extents.sort_by_key(|extent| extent.range.start);
    extents.dedup_by(|next, kept| next.range.start < kept.range.end);
    Ok(extents)
}

fn locate<'a>(image: &Image<'a>) -> Result<Option<(u64, &'a [u8])>, Error> {
    let (None, Some(header)) = (image.eh_frame, image.eh_frame_hdr) else {
        return Ok(image.eh_frame);
    };
    let bases = BaseAddresses::default().set_eh_frame_hdr(header);
    let header = EhFrameHdr::new(image.bytes_at(header), LittleEndian).parse(&bases, 8)?;
    let address = header.eh_frame_ptr().direct()?;
    // The table ends itself with an entry of length zero.
    Ok(Some((address, image.bytes_at(address))))
}
