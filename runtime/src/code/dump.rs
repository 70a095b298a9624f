//! `--dump-code` and `--perf-map`.

use crate::engine::Engine;
use crate::report::with_suffix;
use crate::sys;

impl Engine {
    pub(super) fn describe(&self, origin: u64) {
        let loaded = &self.code.regions[&origin];
        let name = |address: u64| {
            self.code.modules.at(address).map_or_else(
                || format!("{address:#x}"),
                |module| module.site(address).to_string(),
            )
        };
        let entry = || name(loaded.entries[0]).escape_debug().to_string();
        if let Some(directory) = &self.config.dump_code {
            let file = format!(
                "/{}-{:05}-{}.s",
                sys::process_id(),
                self.code.regions_emitted,
                entry()
            );
            self.save(
                &with_suffix(directory, &file),
                emitter::listing(&loaded.region, origin, name).as_bytes(),
            );
        }
        if self.config.perf_map {
            let (cold, end) = (loaded.region.cold, loaded.region.tables);
            let lines = format!(
                "{origin:x} {cold:x} {0}\n{1:x} {2:x} {0}.cold\n",
                entry(),
                origin + cold as u64,
                end - cold
            );
            let path = with_suffix(c"/tmp/perf-", &format!("{}.map", sys::process_id()));
            crate::file::File::open(
                &path,
                libc::O_WRONLY | libc::O_CREAT | libc::O_APPEND | libc::O_NOFOLLOW,
            )
            .and_then(|file| crate::file::write_all(file.0, lines.as_bytes()));
        }
    }
}
