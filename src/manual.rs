//! `ptrpress completions` and `ptrpress man`, both made from the definition of the command line.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Context;
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::atomic;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ptrpress completions bash > ~/.local/share/bash-completion/completions/ptrpress
  ptrpress completions fish > ~/.config/fish/completions/ptrpress.fish")]
pub struct CompletionsArgs {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ptrpress man | man -l -
  ptrpress man --dir ~/.local/share/man/man1")]
pub struct ManArgs {
    /// Write ptrpress.1, ptrpress-run.1 and the rest into this directory
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

pub fn completions(args: CompletionsArgs, cli: Command) -> anyhow::Result<()> {
    // The generator would offer the hidden commands too.
    let commands = cli.get_subcommands().filter(|it| !it.is_hide_set());
    let mut cli = Command::new("ptrpress")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(commands.cloned());
    // The generator panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "ptrpress", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub fn man(args: ManArgs, cli: Command) -> anyhow::Result<()> {
    let mut cli = cli.disable_help_subcommand(true);
    cli.build();
    let Some(dir) = args.dir else {
        return Ok(Man::new(cli).render(&mut io::stdout())?);
    };
    std::fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    let commands = cli
        .get_subcommands()
        .filter(|command| !command.is_hide_set());
    for command in commands.chain([&cli]) {
        let page = Man::new(command.clone());
        let mut roff = Vec::new();
        page.render(&mut roff)?;
        atomic::write(&dir.join(page.get_filename()), &roff, None)?;
    }
    Ok(())
}
