#!/usr/bin/env python3
"""Write the linker scripts that keep together the functions that a launch and a compression run.

The kernel maps 64 KiB of a file for each fault, so a few scattered functions make all of a
program's code resident. A script that has grown stale costs only memory.

    touch build.rs && CARGO_PROFILE_RELEASE_STRIP=debuginfo cargo build --release
    samples/link_order.py

That keeps the runtime's symbols. Another value would give the launcher other ones than a plain build has.
"""

import argparse
import ctypes
import os
import re
import signal
import subprocess
import tempfile
from bisect import bisect
from collections import Counter, defaultdict
from pathlib import Path

from figures import SAMPLES, Bench, planned_jobs, sample_jobs

LIBC = ctypes.CDLL(None)
LIBC.ptrace.restype = ctypes.c_long
# From <linux/ptrace.h>, <linux/wait.h> and <sys/user.h>.
TRACEME, PEEKUSER, CONTINUE, SYSCALL, SETOPTIONS = 0, 3, 7, 24, 0x4200
FOLLOW_FORKS_AND_EXECS, EXEC_EVENT, ALL_CHILDREN, RIP = 0x12, 4, 0x40000000, 128
# The runtime needs SIGTRAP for itself, so a function's first byte becomes one that raises SIGILL.
INVALID = b"\x06"
# What changes in a mangled name from one build to the next: crates' hashes, and references to earlier parts.
UNSTABLE = re.compile(
    r"(?<=Cs)[0-9A-Za-z]{8,12}(?=_)|(?<=B)[0-9A-Za-z]{0,2}(?=_)|\.llvm\.\d+"
)
RUNTIME_SCRIPT = "SECTIONS { .text.used : {\n%s\n} } INSERT BEFORE .text;"
# There it is a mapping of its own, beyond which no fault reaches, however large the file's folios are.
# Without the gap, GNU ld would share the data's. Before .rodata, the unwinder could not find it.
LAUNCHER_SCRIPT = (
    "SECTIONS { .text.used ALIGN(4096) + 4096 : {\n%s\n} } INSERT AFTER .bss;"
)


def ptrace(request: int, process: int, address: int = 0, data: int = 0) -> int:
    return int(
        LIBC.ptrace(request, process, ctypes.c_long(address), ctypes.c_long(data))
    )


def functions(file: str) -> dict[int, set[str]]:
    """By address. Functions that are alike have been merged, and any of the names may be their section's."""
    names = defaultdict(set)
    for row in map(
        str.split, subprocess.check_output(["nm", file], text=True).splitlines()
    ):
        if row[1] in "tT":
            names[int(row[0], 16)].add(UNSTABLE.sub("*", row[2]))
    if not names:
        raise SystemExit(f"{file} is stripped; --help says how to build it")
    return names


class Traps:
    """Tells which functions of a file run in a process."""

    def __init__(self, process: int, file: str, base: int) -> None:
        self.memory = os.open(f"/proc/{process}/mem", os.O_RDWR)
        self.names = {base + at: names for at, names in functions(file).items()}
        self.originals = {at: os.pread(self.memory, 1, at) for at in self.names}
        self.seen: set[str] = set()
        for address in self.names:
            os.pwrite(self.memory, INVALID, address)

    def catch(self, address: int) -> bool:
        if address in self.names:
            os.pwrite(self.memory, self.originals[address], address)
            self.seen |= self.names[address]
        return address in self.names


def runtime_traps(process: int) -> Traps | None:
    """None until the loader has mapped the runtime's code."""
    maps = Path(f"/proc/{process}/maps").read_text().splitlines()
    rows = [row.split() for row in maps if row.endswith(".runtime")]
    if not any(row[1] == "r-xp" for row in rows):
        return None
    return Traps(process, rows[0][5], int(rows[0][0].split("-")[0], 16))


def trace(command: list[str]) -> list[Traps]:
    """For the launcher, and for the runtime."""
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        ptrace(TRACEME, 0)
        os.execv(command[0], command)
    os.waitpid(child, 0)
    ptrace(SETOPTIONS, child, 0, FOLLOW_FORKS_AND_EXECS)
    traps, is_loading = [Traps(child, command[0], 0)], False
    ptrace(CONTINUE, child)
    while True:
        process, status = os.waitpid(-1, ALL_CHILDREN)
        if not os.WIFSTOPPED(status):
            if process == child:
                return traps
            continue
        number, event = os.WSTOPSIG(status), status >> 16
        if process == child and (is_loading or event == EXEC_EVENT):
            found = runtime_traps(child)
            traps += [found] if found else []
            is_loading = not found
            ptrace(SYSCALL if is_loading else CONTINUE, child)
            continue
        is_ours = number == signal.SIGILL and any(
            it.catch(ptrace(PEEKUSER, process, RIP)) for it in traps
        )
        is_passed_on = not (is_ours or event or number == signal.SIGSTOP)
        ptrace(CONTINUE, process, 0, number if is_passed_on else 0)


def patterns(used: set[str], unused: set[str]) -> list[str]:
    """The shortest starts of the `used` names that no `unused` one has."""
    others = ["", *sorted(unused), "~"]
    starts = set()
    for name in used:
        after = bisect(others, name)
        shared = max(
            len(os.path.commonprefix([name, it]))
            for it in others[after - 1 : after + 1]
        )
        starts.add(name[: shared + 1].rstrip("*") + "*")
    return sorted(starts)


def write_script(path: Path, frame: str, traps: Traps, tiers: list[set[str]]) -> None:
    """`tiers` are the functions that are used, from those that every run needs on."""
    # What has no section of its own is the C runtime's, and the unwinder's.
    lines, rest = (
        ["KEEP(*(.init)) KEEP(*(.fini))", "*(.plt .text)"],
        set[str]().union(*traps.names.values()),
    )
    for tier in tiers:
        lines += (f"*(.text*.{it})" for it in patterns(tier & rest, rest - tier))
        rest -= tier
    body = "\n".join(lines)
    path.write_text(f"/* Written by samples/link_order.py. */\n{frame % body}\n")


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    root = SAMPLES.parent
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/.cache"
        bench = Bench(root / "target/release/ptrpress", Path(folder), 1, 1, [])
        # The first launch writes the runtime to the cache.
        subprocess.run(bench.launched(["true"]), check=True)
        with_graph, uses = set[str](), Counter[str]()
        for jobs in sample_jobs, planned_jobs:
            for _, command in jobs(bench):
                subprocess.run([bench.ptrpress, "cache", command[0]], check=True)
                traps = trace(bench.launched(command))
                with_graph |= traps[0].seen
                uses.update(traps[1].seen)
        os.environ.update(HOME=folder, XDG_CACHE_HOME="")
        launcher, runtime = trace(bench.launched(["true"]))
        with_options, allocation = trace(bench.launched(["ls", "/"], "--threshold=4M"))
    common = {name for name, count in uses.items() if 2 * count > max(uses.values())}
    tiers = [runtime.seen, allocation.seen, common, set(uses)]
    write_script(root / "runtime/order.ld", RUNTIME_SCRIPT, runtime, tiers)
    tiers = [launcher.seen, with_options.seen, with_graph]
    write_script(root / "src/order.ld", LAUNCHER_SCRIPT, launcher, tiers)


if __name__ == "__main__":
    main()
