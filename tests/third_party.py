#!/usr/bin/env python3
"""Runs CPython's tests and jobs for Debian's programs natively and under ptrpress, and compares.

Every pool is compressed from its first object, in every child process too.
"""

import argparse
import hashlib
import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

REPOSITORY = Path(__file__).resolve().parent.parent

# Modules of libpython3.11-testsuite that are quick and use no network. A line shares one process,
# because emitting code for the test runner takes longer than most modules do.
MODULES = """
    abc atexit augassign base64 baseexception binascii binop bisect bool call class cmath code codeop
    collections compare complex contains context contextlib copy copyreg coroutines csv dataclasses
    decorators defaultdict deque descr descrtut dict dictcomps dictviews dis dynamic enum enumerate
    errno exception_group float fnmatch format fractions frame funcattrs generators genexps getopt
    grammar heapq hmac index int iter keywordonlyarg list listcomps marshal memoryio minidom opcodes
    operator ordered_dict patma pow pprint property pyexpat raise range richcmp scope setcomps shlex
    slice sort string struct super syntax textwrap types unpack weakset with yield_from
    fcntl fileio glob grp ioctl mmap pipes popen posix pwd resource select epoll
    thread threading_local threadsignals threading fork1
    signal
    subprocess
    ctypes
"""

# `in` holds what `write_inputs` makes, and `samples` is the repository's.
JOBS = """
    apt-cache depends --recurse --installed perl
    as in/tree.s -o tree.o
    bash -c 'declare -A n; while read a b; do ((n[$a]++)); done <in/edges; declare -p n | sort'
    bc -l in/pi.bc
    bzip2 -c in/text
    clang -O2 -S samples/rbtree.c -o -
    cmark in/text
    column -t in/edges
    dash -c 'n=0; while read a b; do eval "$a=$b"; n=$((n+1)); done <in/edges; set | grep ^n'
    diff in/text in/other
    dot -Tsvg in/graph.dot
    dpkg-query --show
    du -a /usr/include
    find /usr/include -name '*.h' -size +8k
    g++ -O1 -S samples/map.cpp -o -
    gawk '{for (i = 1; i <= NF; i++) n[$i]++} END {for (w in n) print w, n[w]}' in/text
    gcc -O2 samples/mst.c -lm -o mst
    gdb -nx -batch -ex 'info functions' -ex 'disassemble main' in/tree
    git diff --no-index --word-diff in/text in/other
    grep -cE '(a|b)[a-z]{3}(c|d) +[e-k]+' in/text
    jq -c 'group_by(.rank) | map(map(.words) | add | unique)' in/items.json
    ld.lld -r in/tree.o -o linked.o
    ls -R /usr/include
    lua5.4 -e 'n={} for l in io.lines"in/text" do n[#n+1]={l:match"(%a+) (%a+)"} end print(#n)'
    m4 in/count.m4
    make -n -f in/Makefile
    mawk '{next_of[$1] = next_of[$1] " " $2} END {for (n in next_of) print n next_of[n]}' in/edges
    objdump -d /usr/bin/tsort
    perl -ne '$n{$_}++ for split; END {print map "$_ $n{$_}\\n", sort keys %n}' in/text
    ptx in/other
    readelf --debug-dump=info in/tree
    sed -E 's/([a-z]+) ([a-z]+)/\\2 \\1/g' in/text
    sort --parallel=2 -k2 in/edges
    sqlite3 :memory: 'create table e(a, b)' '.separator " "' '.import in/edges e' 'select b, count(*) from e group by b'
    tar -cz -C /usr/include linux
    tclsh in/count.tcl
    tidy -q -xml -indent in/items.xml
    tsort in/edges
    vim -Nu NONE -i NONE -es -c '%s/a\\(.\\)/\\1A/g' -c sort -c 'w! edited' -c 'q!' in/text
    xmllint --format in/items.xml
    xsltproc in/sort.xsl in/items.xml
    xz -T2 -c in/text
    zstd -T2 -c in/text
"""

SORT_XSL = """<stylesheet version="1.0" xmlns="http://www.w3.org/1999/XSL/Transform">
<template match="/"><for-each select="//item"><sort select="@rank"/><copy-of select="."/></for-each>
</template></stylesheet>"""
COUNT_M4 = "define(`up',`ifelse($1,3000,,`define(`n$1',$1)n$1 up(incr($1))')')up(0)\n"
COUNT_TCL = "foreach w [read [open in/text]] {dict incr n $w}; puts [lsort -stride 2 $n]\n"


def write_inputs(folder: Path) -> None:
    source = random.Random(2005)
    words = ["".join(source.choices("abcdefghijklmn", k=source.randint(2, 9))) for _ in range(4000)]
    lines = [" ".join(source.choices(words, k=source.randint(2, 12))) for _ in range(5000)]
    edges = [(i // 5, i // 5 + source.randint(1, 300)) for i in range(20_000)]
    items = "".join(f"<item rank='{len(line)}'><p>{line}</p></item>" for line in lines)
    files = {
        "text": "\n".join(line + "\n" * (len(line) % 2) for line in lines),
        "other": "\n".join(line for line in lines[:2000] if len(line) % 7),
        "edges": "".join(f"n{a} n{b}\n" for a, b in edges),
        "graph.dot": "digraph {" + "".join(f"{a}->{b % 60};" for a, b in edges[:150]) + "}",
        "Makefile": "".join(f"n{a}: n{b}\n" for a, b in edges) + "n%:\n\techo $@\n",
        "items.json": json.dumps([{"rank": len(line), "words": line.split()} for line in lines]),
        "items.xml": f"<items>{items}</items>",
        "sort.xsl": SORT_XSL,
        "pi.bc": "scale = 500; 4 * a(1)\n",
        "count.m4": COUNT_M4,
        "count.tcl": COUNT_TCL,
    }
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    for flags in ("-S -o tree.s", "-c -o tree.o", "-o tree"):
        command = ["gcc", "-g", "-O2", str(REPOSITORY / "samples/tree.c"), *flags.split()]
        subprocess.run(command, cwd=folder, check=True)


def files_written(folder: Path) -> dict[str, str]:
    files = (path for path in folder.iterdir() if path.is_file())
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def verdicts(folder: Path) -> dict[str, str]:
    """What became of each of a module's tests. Its output has times in it."""
    if not (folder / "junit.xml").exists():
        return {}
    return {
        case.attrib["name"]: " ".join(part.tag for part in case if "system" not in part.tag)
        for case in ElementTree.parse(folder / "junit.xml").iter("testcase")
        if "name" in case.attrib
    }


@dataclass
class Job:
    group: str
    name: str
    command: list[str]
    variables: dict[str, str]
    observe: Callable[[Path], dict[str, str]]
    count: int = 1  # of modules or programs


def jobs() -> Iterator[Job]:
    for line in JOBS.strip().splitlines():
        command = shlex.split(line)
        yield Job("debian", command[0], command, {}, files_written)
    for group, allocator in (("cpython", ""), ("cpython-malloc", "malloc")):
        for line in MODULES.strip().splitlines():
            modules = line.split()
            command = ["/usr/bin/python3", "-m", "test", "--junit-xml", "junit.xml"]
            command += [f"test_{module}" for module in modules]
            variables = {"PYTHONMALLOC": allocator}
            yield Job(group, modules[0], command, variables, verdicts, len(modules))


def run(job: Job, launcher: list[str], folder: Path, inputs: Path, seconds: int) -> dict[str, str]:
    folder.mkdir(parents=True)
    (folder / "in").symlink_to(inputs)
    (folder / "samples").symlink_to(REPOSITORY / "samples")
    with open(folder / "stdout", "wb") as stdout, open(folder / "stderr", "wb") as stderr:
        process = subprocess.Popen(
            launcher + job.command,
            cwd=folder,
            env=os.environ | job.variables,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
    return job.observe(folder) | {"exit status": str(status)}


def compare(job: Job, ptrpress: Path, root: Path, seconds: int) -> tuple[list[str], bool]:
    """The differences, and whether any of the job's processes had a pool compressed."""
    folder = root / job.group / job.name
    stats = folder / "stats"
    stats.mkdir(parents=True)
    # Some tests give up root before they exit.
    stats.chmod(0o777)
    launcher = [str(ptrpress), "run", "--threshold", "0", "--follow-exec"]
    launcher += ["--stats", str(stats / "stats"), "--"]
    native = run(job, [], folder / "native", root / "in", seconds)
    ours = run(job, launcher, folder / "ptrpress", root / "in", seconds)
    differences = [name for name in native | ours if native.get(name) != ours.get(name)]
    if len(native) == 1 or not 0 <= int(native["exit status"]) <= 2:
        differences.append("the native run is no reference")
    reports = (path for path in stats.iterdir() if path.suffix != ".partial")
    pools = (pool for path in reports for pool in json.loads(path.read_text())["pools"])
    compressed = any(pool["compressions"] for pool in pools)
    if not differences:
        shutil.rmtree(folder)
    return differences, compressed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ptrpress", type=Path, default=REPOSITORY / "target/release/ptrpress")
    parser.add_argument("--timeout", type=int, default=600, help="seconds for one run")
    parser.add_argument("only", nargs="*", help="debian, cpython, cpython-malloc, or GROUP/NAME")
    options = parser.parse_args()
    chosen = [
        job
        for job in jobs()
        if not options.only or {job.group, f"{job.group}/{job.name}"} & set(options.only)
    ]
    missing = {job.command[0] for job in chosen if not shutil.which(job.command[0])}
    if missing or not chosen:
        parser.error(f"not installed: {', '.join(sorted(missing))}" if missing else "no such job")

    root = Path(tempfile.mkdtemp(prefix="ptrpress-"))
    root.chmod(0o755)
    write_inputs(root / "in")
    results: dict[str, list[tuple[bool, bool]]] = {}
    for job in chosen:
        start = time.monotonic()
        differences, compressed = compare(job, options.ptrpress.resolve(), root, options.timeout)
        results.setdefault(job.group, []).extend([(not differences, compressed)] * job.count)
        verdict = f"DIFFERS: {', '.join(differences[:8])}" if differences else "same"
        state = "compressed" if compressed else "wide"
        seconds = time.monotonic() - start
        print(f"{job.group}/{job.name}: {state}, {seconds:.1f} s, {verdict}", flush=True)
    for group, rows in results.items():
        same, count = (sum(column) for column in zip(*rows, strict=True))
        print(f"{group}: {same} of {len(rows)} as native, {count} with a pool compressed")
    if all(same for rows in results.values() for same, _ in rows):
        shutil.rmtree(root)
        return 0
    print(f"the runs that differ are in {root}")
    return 1


if __name__ == "__main__":
    sys.exit(main())
