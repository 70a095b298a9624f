//! Each large pool's object and record, drawn as rows of bytes that are coloured by encoding.

use maud::{Markup, html};

use crate::stats::{Field, Pool};
use crate::units::{self, printable};

const BYTES_PER_ROW: u64 = 64;
const BYTE_WIDTH: u64 = 13;
const ROW_HEIGHT: u64 = 30;
const ENCODINGS: [(&str, &str); 7] = [
    ("index", "an object in a pool"),
    ("hop", "an object nearby"),
    ("palette", "one of a few pointers"),
    ("window", "any other pointer"),
    ("narrow", "a small integer"),
    ("constant", "not stored"),
    ("raw", "as it is"),
];

pub fn pools(pools: &[&Pool]) -> Markup {
    html! {
        p.legend { @for (encoding, meaning) in ENCODINGS { span { i.(encoding) {} (encoding) ": " (meaning) } } }
        p.note { "Each notch is a byte. Fields are labelled with their offset in the object." }
        @for pool in pools { (section(pool)) }
    }
}

fn section(pool: &Pool) -> Markup {
    let total = |bytes| units::bytes(pool.peak_objects * bytes);
    html! {
        section.pool {
            h3 title=(printable(&pool.sites.join(", "))) { "Pool " (pool.id) " " code { (printable(&pool.label())) } }
            p.note {
                (pool.contents()) " at the peak: " (total(pool.stride_bytes))
                @if pool.is_compressed() {
                    " wide, " (total(pool.record_bytes)) " compressed."
                } @else {
                    ". Wide: " (printable(&pool.why_wide())) "."
                    @if !pool.fields.is_empty() { " This was its last layout." }
                }
            }
            div.layout {
                span { "wide, " (pool.stride_bytes) " B" }
                (bytes(pool.stride_bytes, &pool.fields, |field| (field.offset, field.size)))
                @if !pool.fields.is_empty() {
                    span { "record, " (pool.record_bytes) " B" }
                    (bytes(pool.record_bytes, &pool.fields, |field| (field.record_offset, field.bytes)))
                }
            }
        }
    }
}

/// `place` gives the offset and the length of a field among these `length` bytes.
fn bytes(length: u64, fields: &[Field], place: fn(&Field) -> (u64, u64)) -> Markup {
    let view = format!(
        "-1 -1 {} {}",
        BYTES_PER_ROW * BYTE_WIDTH + 2,
        length.div_ceil(BYTES_PER_ROW) * ROW_HEIGHT
    );
    let x = |offset: u64| offset % BYTES_PER_ROW * BYTE_WIDTH;
    let y = |offset: u64| offset / BYTES_PER_ROW * ROW_HEIGHT;
    let height = ROW_HEIGHT - 4;
    // One box for each row that the bytes touch, with a notch between bytes.
    let cells = |start: u64, length: u64| {
        let offsets: Vec<u64> = (start..start + length).collect();
        html! {
            @for row in offsets.chunk_by(|&a, &b| y(a) == y(b)) {
                rect x=(x(row[0])) y=(y(row[0])) width=(row.len() as u64 * BYTE_WIDTH) height=(height) {}
                path d={ @for &at in &row[1..] { "M" (x(at)) " " (y(at) + height) "v-7" } } {}
            }
        }
    };
    html! {
        svg.bytes viewBox=(view) {
            g.unused { (cells(0, length)) }
            @for field in fields {
                @let (start, length) = place(field);
                @if length > 0 {
                    g.(field.encoding) {
                        title {
                            "+" (field.offset) ": " (field.encoding)
                            @if let Some(target) = field.target { " into pool " (target) }
                            ", " (field.size) " to " (field.bytes) " bytes"
                        }
                        (cells(start, length))
                        text.small[length == 1] x=(x(start) + 1 + u64::from(length > 1)) y=(y(start) + 13) { (field.offset) }
                    }
                }
            }
        }
    }
}
