#!/usr/bin/env python3
"""Make the docs' figures with `ptrpress compare`, as Markdown tables on stdout.

sections:
  samples    every sample beside pool-only, each allocator and a -m32 rebuild
  blocks     the same for the samples that keep their nodes in arrays and blocks
  static     the samples and some of Debian's programs in static mode
  graph      what a cached DS Graph gives the default mode
  passes     what each of the emitter's passes contributes
  launch     what programs that never compress pay, with and without the cache
  sizes      time and memory against the size of the heap
  threshold  the default threshold beside others
  large      one run of a heap of 12 GiB, and one of a tenth of that
  debian     Debian's own programs, on seeded inputs
  programs   large programs: a compiler, an analyser, a build tool and Python on malloc
  servers    Debian's servers, through `compare --drive`
  rewrite    rewritten files beside the launcher

If several of samples, blocks, debian and programs are made, a last table has their means together.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from large_workloads import LARGE_WORKLOADS
from servers import SERVERS
from workloads import WORKLOADS, Source, Workload

SAMPLES = Path(__file__).resolve().parent
COMPILERS = {
    ".c": ["gcc", "-O2", "-s", "-pthread"],
    ".cpp": ["g++", "-O2", "-s", "-pthread"],
    ".rs": ["rustc", "--edition=2021", "-O", "-Cstrip=symbols"],
}
SOURCES = sorted(path for path in SAMPLES.iterdir() if path.suffix in COMPILERS)
BLOCK_SAMPLES = ["array", "bump", "probing", "slabs", "vector"]
PEERS = ["mimalloc", "jemalloc", "tcmalloc"]
# What every group of programs is measured with.
VARIANTS = ["compressed", "pool-only", *PEERS]
ALL_WORKLOADS = [*WORKLOADS, *LARGE_WORKLOADS]
OTHER_PACKAGES = [
    "libmimalloc2.0",
    "libjemalloc2",
    "libtcmalloc-minimal4",
    "gcc-multilib",
    "g++-multilib",
]
# With x87 arithmetic, the default for -m32, the samples would print other digits.
M32 = ["-m32", "-msse2", "-mfpmath=sse"]
SCAN_SIZES = [1 << 14, 1 << 17, 1 << 20]
THRESHOLDS = ["256K", "1M", "16M", "64M"]
LARGE_SIZE = 400_000_000
# The Debian programs that are also run in static mode and rewritten.
PLANNED = ["tsort", "xmllint", "tidy", "cmark", "lua5.4", "jq"]


@dataclass(frozen=True)
class Result:
    """One variant of one comparison. `time` and `memory` are ratios to native.

    A server's are of its CPU time and its steady memory.
    """

    time: float
    memory: float
    seconds: float
    mebibytes: float
    stats: dict[str, Any] | None


Comparison = dict[str, Result]
Cell = Result | str


@dataclass
class Bench:
    ptrpress: Path
    folder: Path
    runs: int
    scale: float
    only: list[str]
    failures: list[str] = field(default_factory=list)
    # By title, the groups that count towards the overall means.
    groups: dict[str, list[Comparison]] = field(default_factory=dict)

    def wants(self, name: str) -> bool:
        return not self.only or name in self.only

    def sources(self) -> list[Path]:
        return [source for source in SOURCES if self.wants(source.stem)]

    def build(self, source: Path, flags: Sequence[str] = ()) -> str:
        binary = self.folder / (source.stem + "".join(flags))
        if not binary.exists():
            libraries = ["-lm"] if source.suffix == ".c" else []
            compiler = [*COMPILERS[source.suffix], *flags]
            subprocess.run([*compiler, "-o", binary, source, *libraries], check=True)
        return str(binary)

    def sample(
        self, source: Path, size: int | None = None, flags: Sequence[str] = ()
    ) -> list[str]:
        """The command that runs a sample. A scaled run takes a million as every default size."""
        if size is None and self.scale == 1:
            return [self.build(source, flags)]
        return [self.build(source, flags), str(self.scaled(size or 1_000_000))]

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def job(self, workload: Workload) -> list[str] | None:
        """The command that runs a workload, whose input is written to `self.input`."""
        words = shlex.split(workload.command)
        # A version manager's shim further up the PATH would be measured in place of Debian's build.
        program = shutil.which(words[0], path=os.defpath)
        if not program:
            self.failures.append(
                f"{workload.name}, which needs the package {workload.package}"
            )
            return None
        with self.input.open("w") as file:
            count = self.scaled(workload.count)
            file.writelines(workload.generate(Source(), count))
        return [program, *(word.replace("{}", str(self.input)) for word in words[1:])]

    @property
    def input(self) -> Path:
        return self.folder / "input"

    def launched(self, command: list[str], *options: str) -> list[str]:
        return [str(self.ptrpress), "run", *options, "--", *command]

    def compare(
        self,
        command: list[str],
        options: Sequence[str] = (),
        also: dict[str, list[str]] | None = None,
        runs: int | None = None,
        environment: dict[str, str] | None = None,
    ) -> Comparison:
        """Each variant's result by name, or none if the comparison failed."""
        print("measuring", shlex.join(command), file=sys.stderr)
        if not any(option.startswith("--drive") for option in options):
            # What the first long run would leave for the others, if a core were idle.
            cache = [str(self.ptrpress), "cache", "--detached", command[0]]
            subprocess.run(cache, check=True)
        names = {shlex.join(words): name for name, words in (also or {}).items()}
        compare = [
            str(self.ptrpress),
            "compare",
            "--format=json",
            "--timeout=10m",
            # The files were written just now, so they are in the page cache.
            "--warmup=0",
            f"--runs={runs or self.runs}",
        ]
        finished = subprocess.run(
            [*compare, *options, *(f"--also={text}" for text in names), "--", *command],
            stdout=subprocess.PIPE,
            env={**os.environ, "LC_ALL": "C", **(environment or {})},
            check=False,
        )
        report = json.loads(finished.stdout) if finished.returncode == 0 else None
        if report is None or report["variants"][0]["exit_code"] != 0:
            self.failures.append(shlex.join(command))
            return {}
        return {
            names.get(variant["name"], variant["name"]): result_of(
                variant, report["variants"][0]
            )
            for variant in report["variants"]
        }


def result_of(variant: dict[str, Any], native: dict[str, Any]) -> Result:
    time = "cpu_seconds" if variant["steady"] else "seconds"
    memory = variant["steady"] or {
        "ratio": variant["memory_ratio"],
        "bytes": variant["peak_rss_bytes"],
    }
    return Result(
        variant[time] / native[time],
        memory["ratio"],
        variant[time],
        memory["bytes"] / 2**20,
        variant["stats"],
    )


def show(cell: Cell) -> str:
    return cell if isinstance(cell, str) else f"{cell.time:.2f} / {cell.memory:.2f}"


def mean(column: Sequence[Cell]) -> str:
    results = [cell for cell in column if isinstance(cell, Result)]
    if not results:
        return ""
    time = geometric_mean(result.time for result in results)
    memory = geometric_mean(result.memory for result in results)
    some = f" (of {len(results)})" if len(results) < len(column) else ""
    return f"**{time:.2f} / {memory:.2f}**{some}"


def print_rows(
    title: str, heading: Sequence[str], rows: Sequence[Sequence[Cell]]
) -> None:
    print(f"\n## {title}\n")
    for cells in [heading, ["---"] * len(heading), *rows]:
        print("|", " | ".join(map(show, cells)), "|", flush=True)


def print_table(
    title: str, heading: Sequence[str], rows: Sequence[Sequence[Cell]]
) -> None:
    """Results show as time / memory, and each column of them ends with its geometric means."""
    if rows:
        means = ["**geometric mean**", *map(mean, list(zip(*rows, strict=True))[1:])]
        print_rows(title, heading, [*rows, means])


def row(name: str, comparison: Comparison, variants: Sequence[str]) -> list[Cell]:
    """A name, the native figures, and a cell for each variant."""
    native = comparison.get("native")
    figures = (
        f"{native.seconds:.2f} s, {native.mebibytes:.0f} MiB" if native else "failed"
    )
    return [name, figures, *(comparison.get(variant, "") for variant in variants)]


def sample_table(bench: Bench, title: str, sources: Sequence[Path]) -> None:
    variants = [*VARIANTS, "-m32"]
    rows = []
    for source in sources:
        is_rebuilt = source.suffix == ".c" or source.stem in BLOCK_SAMPLES
        also = {"-m32": bench.sample(source, flags=M32)} if is_rebuilt else {}
        comparison = bench.compare(bench.sample(source), ["--peers"], also)
        bench.groups.setdefault(title, []).append(comparison)
        rows.append(row(source.stem, comparison, variants))
    print_table(title, ["sample", "native", *variants], rows)


def samples(bench: Bench) -> None:
    sources = [it for it in bench.sources() if it.stem not in BLOCK_SAMPLES]
    sample_table(bench, "Samples", sources)


def blocks(bench: Bench) -> None:
    sources = [it for it in bench.sources() if it.stem in BLOCK_SAMPLES]
    sample_table(bench, "Arrays and blocks", sources)


def planned_jobs(bench: Bench) -> Iterator[tuple[str, list[str]]]:
    """Names and commands. Each has its input only until the next is asked for."""
    for workload in WORKLOADS:
        is_wanted = workload.name in PLANNED and bench.wants(workload.name)
        if is_wanted and (command := bench.job(workload)):
            yield workload.name, command


def sample_jobs(bench: Bench) -> Iterator[tuple[str, list[str]]]:
    return ((source.stem, bench.sample(source)) for source in bench.sources())


def faults(comparison: Comparison) -> str:
    stats = comparison["compressed"].stats if comparison else None
    return str(stats["faults"]) if stats else ""


def static(bench: Bench) -> None:
    for jobs in sample_jobs, planned_jobs:
        rows = []
        for name, command in jobs(bench):
            subprocess.run([str(bench.ptrpress), "cache", command[0]], check=True)
            comparison = bench.compare(command, ["--mode=static"])
            rows.append([*row(name, comparison, ["compressed"]), faults(comparison)])
        print_table("Static mode", ["program", "native", "compressed", "faults"], rows)


def graph(bench: Bench) -> None:
    stats = bench.folder / "stats.json"
    for jobs in sample_jobs, planned_jobs:
        rows = []
        for name, command in jobs(bench):
            # A relative path turns the cache off.
            launched = bench.launched(command, "--no-detach", f"--stats={stats}")
            without = ["env", "XDG_CACHE_HOME=none", *launched]
            comparison = bench.compare(command, also={"without": without})
            counts = faults(comparison), str(json.loads(stats.read_text())["faults"])
            rows.append([*row(name, comparison, ["compressed", "without"]), *counts])
        heading = ["program", "native", "with a graph", "without", "faults with", "without"]
        print_table("The graph's worth", heading, rows)


def pass_names(ptrpress: Path) -> list[str]:
    usage = subprocess.check_output([ptrpress, "run", "-h"], text=True)
    listed = re.search(
        r"--disable-pass(?:(?!\n\s*-).)*?\[possible\s+values:([^]]*)\]",
        usage,
        re.DOTALL,
    )
    if not listed:
        sys.exit("`ptrpress run -h` lists no values for --disable-pass")
    return listed[1].replace(",", " ").split()


def passes(bench: Bench) -> None:
    names = pass_names(bench.ptrpress)
    disabled = {f"without {name}": [name] for name in names} | {"no passes": names}
    variants = ["compressed", *disabled]
    rows = []
    for source in bench.sources():
        command = bench.sample(source)
        also = {
            label: bench.launched(command, *(f"--disable-pass={name}" for name in off))
            for label, off in disabled.items()
        }
        rows.append(row(source.stem, bench.compare(command, also=also), variants))
    print_table("Passes", ["sample", "native", *variants], rows)


def launch(bench: Bench) -> None:
    rows: list[list[Cell]] = []
    for command in ["true"], ["ls", "/"]:
        command[0] = str(shutil.which(command[0]))
        cells: list[Cell] = [Path(command[0]).name]
        # A relative path turns the cache off.
        for environment in {}, {"XDG_CACHE_HOME": "none"}:
            also = {"launched": bench.launched(command)}
            comparison = bench.compare(command, [], also, 60 * bench.runs, environment)
            native, ours = comparison["native"], comparison["launched"]
            time, memory = ours.seconds - native.seconds, ours.mebibytes - native.mebibytes
            cells.append(f"+{1e3 * time:.1f} ms, +{memory:.1f} MiB")
        rows.append(cells)
    print_rows("A launch", ["program", "from the cache", "from a memfd"], rows)


def sizes(bench: Bench) -> None:
    heading = ["sample"]
    for size in SCAN_SIZES:
        heading += [f"native at {bench.scaled(size):,}", "compressed"]
    rows = []
    for source in bench.sources():
        cells: list[Cell] = [source.stem]
        for size in SCAN_SIZES:
            cells += row("", bench.compare(bench.sample(source, size)), ["compressed"])[
                1:
            ]
        rows.append(cells)
    print_table("Heap size", heading, rows)


def threshold(bench: Bench) -> None:
    variants = ["compressed", *THRESHOLDS]
    rows = []
    for source in bench.sources():
        command = bench.sample(source, 1_000_000)
        also = {
            size: bench.launched(command, f"--threshold={size}") for size in THRESHOLDS
        }
        rows.append(row(source.stem, bench.compare(command, also=also), variants))
    print_table("Threshold", ["sample", "native", "default", *THRESHOLDS], rows)


def large(bench: Bench) -> None:
    rows = []
    for size in [LARGE_SIZE // 10, LARGE_SIZE] if bench.wants("list") else []:
        comparison = bench.compare(bench.sample(SAMPLES / "list.cpp", size), runs=1)
        name = f"list {bench.scaled(size):,}"
        rows.append([*row(name, comparison, ["compressed"]), largest_pool(comparison)])
    print_table(
        "A large heap", ["sample", "native", "compressed", "largest pool"], rows
    )


def largest_pool(comparison: Comparison) -> str:
    stats = comparison["compressed"].stats if comparison else None
    if not stats:
        return ""
    if not stats["pools"]:
        return stats["reason"] or "none"
    pool = max(
        stats["pools"], key=lambda pool: pool["peak_objects"] * pool["object_bytes"]
    )
    if pool["state"] == "compressed":
        return f"{pool['object_bytes']} to {pool['record_bytes']} bytes"
    return f"wide: {stats['reason'] or pool['reason'] or 'below the threshold'}"


def group(bench: Bench, title: str, workloads: Sequence[Workload]) -> None:
    rows = []
    for workload in (workload for workload in workloads if bench.wants(workload.name)):
        if not (command := bench.job(workload)):
            continue
        options = ["--peers", f"--input={bench.input}"]
        comparison = bench.compare(command, options, environment=workload.environment)
        bench.groups.setdefault(title, []).append(comparison)
        rows.append(
            [*row(workload.name, comparison, VARIANTS), largest_pool(comparison)]
        )
    print_table(title, ["program", "native", *VARIANTS, "largest pool"], rows)


def debian(bench: Bench) -> None:
    group(bench, "Debian's programs", WORKLOADS)


def programs(bench: Bench) -> None:
    group(bench, "Large programs", LARGE_WORKLOADS)


def servers(bench: Bench) -> None:
    rows = []
    for server in (server for server in SERVERS if bench.wants(server.name)):
        folder, count = bench.folder / server.name, bench.scaled(server.count)
        folder.mkdir()
        client = [sys.executable, SAMPLES / "servers.py", server.name, folder, count]
        drive = f"--drive={shlex.join(map(str, client))}"
        comparison = bench.compare(server.prepare(folder, count), [drive])
        stats = comparison["compressed"].stats if comparison else None
        pause = (
            f"{1e3 * stats['ledger']['longest_pause_seconds']:.0f} ms" if stats else ""
        )
        cells = row(server.name, comparison, VARIANTS[:2])
        rows.append([*cells, pause, largest_pool(comparison)])
    heading = ["server", "native", *VARIANTS[:2], "longest pause", "largest pool"]
    print_table("Servers", heading, rows)


def overall(groups: dict[str, list[Comparison]]) -> None:
    """In the last row each program counts once, whatever the size of its group."""
    everything = [comparison for members in groups.values() for comparison in members]
    rows = [
        [
            title,
            str(len(members)),
            *(mean([it.get(variant, "") for it in members]) for variant in VARIANTS),
        ]
        for title, members in {**groups, "**all**": everything}.items()
    ]
    print_rows("Geometric means", ["group", "programs", *VARIANTS], rows)


def rewritten_row(bench: Bench, name: str, command: list[str]) -> list[Cell]:
    output, stats = bench.folder / "rewritten", bench.folder / "stats.json"
    rewrite = [str(bench.ptrpress), "rewrite", command[0], "-o", str(output)]
    subprocess.run(rewrite, stdout=subprocess.DEVNULL, check=True)
    rewritten = [str(output), *command[1:]]
    subprocess.run(
        rewritten,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PTRPRESS_STATS": str(stats)},
        check=True,
    )
    emitted = json.loads(stats.read_text())["functions_emitted"]
    comparison = bench.compare(command, also={"rewritten": rewritten})
    return [*row(name, comparison, ["compressed", "rewritten"]), str(emitted)]


def rewrite(bench: Bench) -> None:
    rows = [
        rewritten_row(bench, source.stem, bench.sample(source))
        for source in bench.sources()
        if source.suffix == ".c"
    ]
    rows += [rewritten_row(bench, *job) for job in planned_jobs(bench)]
    heading = ["program", "native", "compressed", "rewritten", "`functions_emitted`"]
    print_table("Rewritten files", heading, rows)


SECTIONS: dict[str, Callable[[Bench], None]] = {
    section.__name__: section
    for section in [
        samples,
        blocks,
        static,
        graph,
        passes,
        launch,
        sizes,
        threshold,
        large,
        debian,
        programs,
        servers,
        rewrite,
    ]
}


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else "x86-64"
    return f"{processor}, {os.cpu_count()} cores, Linux {os.uname().release}, {os.confstr('CS_GNU_LIBC_VERSION')}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [source.stem for source in SOURCES]
    names += [it.name for it in ALL_WORKLOADS] + [it.name for it in SERVERS]
    built = SAMPLES.parent / "target/release/ptrpress"
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help="default: all of them"
    )
    parser.add_argument(
        "--ptrpress", type=Path, default=built, help="default: the release build"
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        choices=names,
        metavar="NAME",
        help="a sample or program; may be repeated",
    )
    parser.add_argument(
        "--runs", type=int, default=5, help="measured rounds (default: 5)"
    )
    parser.add_argument(
        "--scale", type=float, default=1, help="shrink every input, for a trial: 0.01"
    )
    parser.add_argument(
        "--packages", action="store_true", help="list the Debian packages needed"
    )
    args = parser.parse_args()
    if args.packages:
        packages = {it.package for it in ALL_WORKLOADS} | {it.package for it in SERVERS}
        print(*OTHER_PACKAGES, *sorted(packages))
        return 0
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no section {min(unknown)}: choose from {', '.join(SECTIONS)}")
    if args.runs < 1 or not 0 < args.scale <= 1000:
        parser.error("--runs must be positive, and --scale above 0 and at most 1000")
    if not args.ptrpress.is_file():
        parser.error(f"{args.ptrpress} is missing: run `cargo build --release`")

    print(
        f"Time / peak RSS, as shares of the native run's. Medians of {args.runs} on {machine()}."
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        bench = Bench(
            args.ptrpress.resolve(), Path(folder), args.runs, args.scale, args.only
        )
        try:
            for name in args.sections or SECTIONS:
                SECTIONS[name](bench)
        except (subprocess.CalledProcessError, FileNotFoundError) as error:
            sys.exit(
                f"{error}\n--packages lists what is needed besides gcc, g++ and rustc"
            )
    if len(bench.groups) > 1:
        overall(bench.groups)
    for failure in bench.failures:
        print("failed:", failure, file=sys.stderr)
    return 1 if bench.failures else 0


if __name__ == "__main__":
    sys.exit(main())
