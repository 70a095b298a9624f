//! A small program, as the emitter sees it.
//!
//! The region's entry is the label `start`, and a label `got.NAME` is the GOT slot of an import.
//! Each setting is one line, and a line that starts with `#` is a comment.
//!
//! | Setting | Meaning |
//! |---|---|
//! | `pool STRIDE` | the next pool, counting from 0 |
//! | `cells` | that pool's objects are cells |
//! | `field OFFSET SIZE ENCODING` | a field of that pool: `raw`, `window`, `palette NUMBER`, `hop POOL [USUAL]`, `constant VALUE`, `unsigned BYTES`, `signed BYTES`, `index POOL BYTES` or `outliers POOL` |
//! | `fact LABEL POOL EXTENT OFFSET...` | what the instruction touches, as for [`Fact::add`]; it is patched too |
//! | `foresee REGISTER POOL` | at `start`, the register with this number points to an object |
//! | `site LABEL SIZE POOL` | the call that returns there allocates |
//! | `cases LABEL TARGET...` | a jump table |
//! | `calls LABEL TARGET...` | where an indirect call has gone |
//! | `tier TIER` | `warm` or `hot`, in place of `full` |
//! | `patched LABEL`, `threaded`, `metered`, `disable PASS` | as they say |

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;

use analysis::layout::{Encoding, Field, Layout, Packing};
use object::{Object, ObjectSection, ObjectSymbol};
use ptrpress_emitter::{
    Compressed, Destination, Destinations, Fact, Options, Pass, PoolId, Program, Tier, foresee,
};

#[derive(Clone, Default)]
pub struct Case {
    pub entries: Vec<u64>,
    pub options: Options,
    tier: Tier,
    is_metered: bool,
    with_cells: BTreeSet<usize>,
    base: u64,
    code: Vec<u8>,
    labels: BTreeMap<String, u64>,
    layouts: Vec<Layout>,
    facts: BTreeMap<u64, Fact>,
    patched: BTreeSet<u64>,
    pointers: [Option<(PoolId, i32)>; 16],
    sites: BTreeMap<u64, (usize, PoolId)>,
    cases: BTreeMap<u64, Vec<u64>>,
    calls: BTreeMap<u64, Vec<Destination>>,
}

fn number<T: TryFrom<u64>>(word: &str) -> T {
    let parsed = match word.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => word.parse(),
    };
    let number = parsed.ok().and_then(|it| it.try_into().ok());
    number.unwrap_or_else(|| panic!("{word:?} is not a number that fits"))
}

fn encoding(words: &[&str]) -> Encoding {
    let index = |target, bytes, outliers| Encoding::Index {
        target: number(target),
        bytes,
        outliers,
    };
    match *words {
        ["raw"] => Encoding::Raw,
        ["window"] => Encoding::Window,
        ["palette", palette] => Encoding::Palette {
            palette: number(palette),
        },
        ["hop", pool, ref usual @ ..] => Encoding::Hop {
            target: number(pool),
            usual: usual.first().map(|it| number(it)),
        },
        ["constant", value] => Encoding::Constant {
            value: number(value),
        },
        [sign @ ("signed" | "unsigned"), bytes] => Encoding::Narrow {
            bytes: number(bytes),
            signed: sign == "signed",
        },
        ["index", pool, bytes] => index(pool, number(bytes), false),
        ["outliers", pool] => index(pool, 4, true),
        _ => panic!("{words:?} is not an encoding"),
    }
}

impl Case {
    /// The program is at `base`, and its scratch area is `scratch` from the thread pointer.
    pub fn new(settings: &str, assembly: &str, base: u64, scratch: i32) -> Self {
        let mut case = Self::assemble(assembly, base);
        case.entries = vec![case.labels["start"]];
        case.options.scratch = scratch;
        let mut pools: Vec<(usize, Vec<Field>)> = Vec::new();
        for line in settings.lines().filter(|line| !line.starts_with('#')) {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [] => {}
                ["pool", stride] => pools.push((number(stride), Vec::new())),
                ["cells"] => _ = case.with_cells.insert(pools.len() - 1),
                ["field", offset, size, ref rest @ ..] => {
                    let field = Field::new(number(offset), number(size), encoding(rest));
                    pools.last_mut().expect("a pool comes first").1.push(field);
                }
                ref words => case.set(words),
            }
        }
        let packing = match case.options.threaded {
            true => Packing::Aligned,
            false => Packing::Tight,
        };
        let layout = |(stride, fields): &(_, Vec<_>)| Layout::new(*stride, fields, packing);
        case.layouts = pools.iter().map(|pool| layout(pool).unwrap()).collect();
        case
    }

    fn assemble(assembly: &str, base: u64) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [source, output] = ["case.s", "case.o"].map(|name| folder.path().join(name));
        fs::write(&source, format!(".intel_syntax noprefix\n{assembly}")).unwrap();
        let status = Command::new("as")
            .arg(source)
            .arg("-o")
            .arg(&output)
            .status();
        assert!(status.expect("binutils is installed").success());
        let bytes = fs::read(output).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let text = file.section_by_name(".text").unwrap();
        assert_eq!(text.relocations().count(), 0, "a label is missing");
        let labels = file.symbols().filter(|it| it.is_definition());
        Self {
            base,
            code: text.data().unwrap().to_vec(),
            labels: (labels.map(|it| (it.name().unwrap().into(), base + it.address()))).collect(),
            ..Self::default()
        }
    }

    fn set(&mut self, words: &[&str]) {
        let at = |label: &str| self.labels[label];
        match *words {
            ["fact", label, pool, extent, ref offsets @ ..] => {
                self.patched.insert(at(label));
                let fact = self.facts.entry(at(label)).or_default();
                for offset in offsets {
                    fact.add(number(pool), number(offset), number(extent));
                }
            }
            ["foresee", register, pool] => {
                self.pointers[number::<usize>(register)] = Some((number(pool), 0));
            }
            ["site", label, size, pool] => {
                self.sites.insert(at(label), (number(size), number(pool)));
            }
            ["cases", label, ref targets @ ..] => {
                (self.cases).insert(at(label), targets.iter().map(|it| at(it)).collect());
            }
            ["calls", label, ref targets @ ..] => {
                let destination = |target: &&str| Destination {
                    address: at(target),
                    receiver: None,
                };
                (self.calls).insert(at(label), targets.iter().map(destination).collect());
            }
            ["patched", label] => _ = self.patched.insert(at(label)),
            ["threaded"] => self.options.threaded = true,
            ["metered"] => self.is_metered = true,
            ["tier", name] => {
                let tier = Tier::ALL.iter().find(|tier| tier.0 == name);
                self.tier = tier.expect("a tier").1;
            }
            ["disable", name] => {
                let pass = Pass::ALL.iter().find(|pass| pass.0 == name);
                self.options.disabled.push(pass.expect("a pass").1);
            }
            _ => panic!("{words:?} is not a setting"),
        }
    }

    /// With the facts that the runtime would guess after a fault at the entry.
    pub fn with_foresight(&self, options: &Options) -> Self {
        let mut case = self.clone();
        if !options.disabled.contains(&Pass::Foresight) {
            for it in foresee(self, self.entries[0], self.pointers) {
                let guess = Fact::guess(it.pool, it.offset as u16, it.base_offset);
                case.facts.entry(it.address).or_insert(guess);
            }
        }
        case
    }

    pub fn name_of(&self, address: u64) -> String {
        let below = self.labels.iter().filter(|label| *label.1 <= address);
        match below.max_by_key(|label| label.1).expect("a label is first") {
            (name, &start) if start == address => name.clone(),
            (name, start) => format!("{name}+{}", address - start),
        }
    }
}

impl Program for Case {
    fn code(&self, address: u64, bytes: &mut [u8; 15]) -> usize {
        let code = self.code.get(address.wrapping_sub(self.base) as usize..);
        let code = code.map_or(&[][..], |code| &code[..code.len().min(bytes.len())]);
        bytes[..code.len()].copy_from_slice(code);
        code.len()
    }

    fn is_patched(&self, address: u64) -> bool {
        self.patched.contains(&address)
    }

    fn fact(&self, address: u64) -> Option<&Fact> {
        self.facts.get(&address)
    }

    fn compressed(&self, pool: PoolId) -> Option<Compressed<'_>> {
        Some(Compressed {
            generation: pool.into(),
            layout: &self.layouts[usize::from(pool)],
        })
    }

    fn stride(&self, pool: PoolId) -> usize {
        self.layouts[usize::from(pool)].stride()
    }

    fn import(&self, _: u64, slot: u64) -> Option<&[u8]> {
        let mut names = self.labels.iter().filter(|label| *label.1 == slot);
        names.find_map(|label| Some(label.0.strip_prefix("got.")?.as_bytes()))
    }

    /// As in compiled code, which keeps the saving of flags to the cases that are about it.
    fn returns_no_flags(&self, _: u64) -> bool {
        true
    }

    fn site(&self, address: u64) -> Option<(usize, PoolId)> {
        self.sites.get(&address).copied()
    }

    fn cases(&self, address: u64) -> Vec<u64> {
        self.cases.get(&address).cloned().unwrap_or_default()
    }

    fn tier(&self) -> Tier {
        self.tier
    }

    fn has_cells(&self, pool: PoolId) -> bool {
        self.with_cells.contains(&pool.into())
    }

    fn is_metered(&self) -> bool {
        self.is_metered
    }

    fn destinations(&self, address: u64) -> Destinations<'_> {
        (self.calls.get(&address)).map_or(Destinations::Open, |seen| Destinations::Seen(seen))
    }
}
