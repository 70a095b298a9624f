//! A program with the libraries that it would load, and their one DS Graph.
//!
//! A library that cannot be used gets a line on standard error, and costs only precision.

mod search;

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use analysis::dsa::{self, Part, Summaries};
use analysis::graph::{Address, Graph, MAX_MODULES};
use analysis::plan::{self, Plan};
use analysis::site::Site;
use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use lifter::model::is_modelled_library;
use lifter::{Image, Program};
use runtime::program::Mapped;

use crate::units::printable;
use crate::{binary, cache};
use search::{Folders, Search};

/// A file with fewer functions is done before a progress bar could be read.
const QUIET_FUNCTIONS: usize = 1000;

pub struct Module {
    /// As sites have it.
    pub name: String,
    pub path: PathBuf,
    file: Mapped,
    /// Some libraries are only tables, of tens of megabytes.
    exports_code: bool,
}

/// The program first, and then its libraries in the order in which the loader searches them for symbols.
pub struct Modules(Vec<Module>);

impl Module {
    fn open(path: &Path) -> anyhow::Result<Module> {
        let file = binary::map(path)?;
        let image = Image::parse(file.bytes())?;
        Ok(Module {
            exports_code: (image.linkage().exports.iter()).any(|it| image.is_code(it.1)),
            name: binary::module_name(path)?,
            path: path.to_owned(),
            file,
        })
    }

    pub fn bytes(&self) -> &[u8] {
        self.file.bytes()
    }

    pub fn image(&self) -> Result<Image<'_>, lifter::Error> {
        Image::parse(self.bytes())
    }

    /// How a plan names this build.
    pub fn planned(&self) -> plan::Module {
        plan::Module::of(&self.name, self.bytes())
    }

    fn summaries(&self) -> Result<Summaries<'static>, lifter::Error> {
        let entry = cache::Entry::new("summaries", self.bytes());
        if let Some(Ok(cached)) = entry.read().map(|it| postcard::from_bytes(&it)) {
            return Ok(cached);
        }
        let program = Program::parse(self.bytes())?;
        let bar = bar(program.functions().len()).with_message(printable(&self.name));
        let summaries = Summaries::of(&program, &mut |done| bar.set_position(done as u64));
        bar.finish_and_clear();
        entry.write(postcard::to_allocvec(&summaries).expect("summaries are plain data"));
        Ok(summaries)
    }
}

impl Modules {
    pub fn alone(path: &Path) -> anyhow::Result<Modules> {
        Ok(Modules(vec![Module::open(path)?]))
    }

    pub fn with_libraries(path: &Path) -> anyhow::Result<Modules> {
        let mut modules = Modules::alone(path)?;
        // `$ORIGIN` is after links for the program, and not for a library.
        modules.0[0].path = path.canonicalize()?;
        let search = Search::new(&modules.0[0].path);
        let mut asked = BTreeSet::new();
        let mut pending = VecDeque::from([(0, Folders::default())]);
        while let Some((position, inherited)) = pending.pop_front() {
            let module = &modules.0[position];
            let image = module.image()?;
            let folders = inherited.of_next(&module.path, image.linkage());
            let needed = Vec::from_iter(image.linkage().needed.iter().map(|it| it.to_vec()));
            for name in needed {
                if asked.len() + 1 == MAX_MODULES {
                    warn(format!(
                        "only the first {} libraries are analysed",
                        asked.len()
                    ));
                    return Ok(modules);
                }
                if is_modelled_library(&name) || !asked.insert(name.clone()) {
                    continue;
                }
                match first_library(&search.candidates(&name, &folders)) {
                    Ok(library) if modules.named(&library.name).is_some() => {}
                    Ok(library) => {
                        pending.push_back((modules.0.len(), folders.clone()));
                        modules.0.push(library);
                    }
                    Err(cause) => leave_out(&String::from_utf8_lossy(&name), cause),
                }
            }
        }
        let libraries = modules.0.split_off(1).into_iter();
        modules.0.extend(libraries.filter(|it| it.exports_code));
        Ok(modules)
    }

    pub fn all(&self) -> &[Module] {
        &self.0
    }

    pub fn named(&self, name: &str) -> Option<&Module> {
        self.0.iter().find(|it| it.name == name)
    }

    /// The name of one of the graph's addresses.
    pub fn site(&self, address: u64) -> Site {
        Address::split(address).site(|it| &self.0[it].name)
    }

    /// Also drops the libraries whose code turns out to be damaged.
    pub fn graph(&mut self) -> anyhow::Result<Graph> {
        let mut summaries = vec![self.0[0].summaries()?];
        for library in self.0.split_off(1) {
            match library.summaries() {
                Ok(own) => {
                    summaries.push(own);
                    self.0.push(library);
                }
                Err(cause) => leave_out(&library.name, cause.into()),
            }
        }
        let images: Vec<Image> = self.0.iter().map(Module::image).collect::<Result<_, _>>()?;
        let parts =
            (images.iter().zip(summaries)).map(|(image, summaries)| Part { image, summaries });
        let (mut shown, mut phase) = (None, "");
        let graph = dsa::analyze_together(parts.collect(), &mut |progress| {
            let bar = shown.get_or_insert_with(|| bar(progress.total));
            if std::mem::replace(&mut phase, progress.phase) != progress.phase {
                bar.set_message(progress.phase);
                bar.set_length(progress.total as u64);
            }
            bar.set_position(progress.done as u64);
        });
        shown.inspect(ProgressBar::finish_and_clear);
        Ok(graph)
    }

    pub fn plan(&self, graph: &Graph) -> Plan {
        Plan::from_whole_graph(self.0.iter().map(Module::planned).collect(), graph)
    }
}

/// The loader passes over a file for another machine, and stops at any other.
fn first_library(candidates: &[PathBuf]) -> anyhow::Result<Module> {
    let is_foreign =
        |it: &anyhow::Error| matches!(it.downcast_ref(), Some(lifter::Error::WrongMachine));
    let open = |path: &PathBuf| Module::open(path).with_context(|| path.display().to_string());
    let mut opened = candidates.iter().map(open);
    (opened.find(|it| !it.as_ref().is_err_and(is_foreign))).context("it was not found")?
}

fn leave_out(library: &str, cause: anyhow::Error) {
    warn(format!("the library {library} is not analysed: {cause:#}"));
}

pub fn warn(line: String) {
    let _ = writeln!(io::stderr(), "ptrpress: {}", printable(&line));
}

/// It is drawn on standard error, and only if that is a terminal.
fn bar(functions: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} functions");
    match functions {
        ..QUIET_FUNCTIONS => ProgressBar::hidden(),
        _ => ProgressBar::new(functions as u64).with_style(style.expect("the template is fixed")),
    }
}
