//! Runtimes with a documented switch that puts their objects on malloc. `-v` names the switch and
//! `compare` measures it; nothing is compressed differently for being listed here.

use serde::Serialize;

#[derive(Serialize)]
pub struct Advice {
    pub runtime: &'static str,
    pub variable: &'static str,
    pub value: &'static str,
    /// The program, or a library that it needs, exports this symbol.
    #[serde(skip)]
    pub(crate) exports: &'static str,
    /// A symbol that came with the first version without the switch.
    #[serde(skip)]
    pub(crate) until: Option<&'static str>,
}

pub static ADVICE: [Advice; 3] = [
    Advice {
        runtime: "Python",
        variable: "PYTHONMALLOC",
        value: "malloc",
        exports: "PyObject_SetArenaAllocator",
        until: None,
    },
    Advice {
        runtime: "PHP",
        variable: "USE_ZEND_ALLOC",
        value: "0",
        exports: "zend_mm_startup",
        until: None,
    },
    Advice {
        runtime: "GLib",
        variable: "G_SLICE",
        value: "always-malloc",
        exports: "g_slice_alloc",
        // From 2.76, slices always come from malloc.
        until: Some("g_string_free_and_steal"),
    },
];

impl Advice {
    /// Whether this entry of an environment has the switch on. It may list several, as
    /// `G_SLICE=always-malloc,debug-blocks` does, or go further, as `malloc_debug` does.
    pub(crate) fn is_taken_by(&self, entry: &[u8]) -> bool {
        let values =
            (entry.strip_prefix(self.variable.as_bytes())).and_then(|it| it.strip_prefix(b"="));
        let mut values = values
            .unwrap_or_default()
            .split(|byte| b",:; ".contains(byte));
        values.any(|value| value.starts_with(self.value.as_bytes()))
    }
}
