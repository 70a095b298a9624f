#!/usr/bin/env python3
"""Jobs for Debian's servers: `servers.py NAME FOLDER COUNT` is the client that `compare --drive` runs.

Each client waits for its server, asks seeded questions, has it load its data again or replace half of it,
and asks again. It prints a digest of the answers.
"""

import hashlib
import os
import random
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

QUESTIONS = 10_000
ZONE = "shop.test"
A, SOA, TXT = 1, 6, 16


@dataclass(frozen=True)
class Server:
    name: str
    package: str
    count: int
    # From a folder and a count: writes the server's files, and returns its command.
    prepare: Callable[[Path, int], list[str]]
    answers: Callable[[Path, int], Iterator[bytes]]


def free_port(folder: Path) -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
    (folder / "port").write_text(str(port))
    return port


def records(count: int, serial: int) -> list[str]:
    lines = [
        f"{ZONE}. SOA ns.{ZONE}. root.{ZONE}. {serial} 900 900 90000 60",
        f"{ZONE}. NS ns.{ZONE}.",
    ]
    for number in range(count):
        lines.append(
            f"n{number}.{ZONE}. A {socket.inet_ntoa(struct.pack('>I', (10 << 24) + number))}"
        )
        if number % 3 == 0:
            lines.append(f'n{number}.{ZONE}. TXT "rack{number % 977}"')
    return [*lines, f"ns.{ZONE}. A 127.0.0.1"]


def write_editions(folder: Path, count: int, line: str) -> Path:
    """Two files of records, and a link to the first, which the client moves on."""
    for serial in (1, 2):
        (folder / f"edition{serial}").write_text(
            "".join(map(line.format, records(count, serial)))
        )
    return use_edition(folder, 1)


def use_edition(folder: Path, serial: int) -> Path:
    link = folder / "records"
    link.unlink(missing_ok=True)
    link.symlink_to(f"edition{serial}")
    return link


def unbound(folder: Path, count: int) -> list[str]:
    data = write_editions(folder, count, "local-data: '{}'\n")
    (folder / "conf").write_text(f"""server:
        interface: 127.0.0.1@{free_port(folder)}
        directory: "{folder}"
        chroot: ""
        username: ""
        pidfile: ""
        use-syslog: no
        do-ip6: no
        module-config: iterator
        local-zone: . refuse
        local-zone: {ZONE}. static
        include: "{data}"
    """)
    return ["/usr/sbin/unbound", "-d", "-c", str(folder / "conf")]


def knot(folder: Path, count: int) -> list[str]:
    lines = [
        "server:",
        f"  listen: 127.0.0.1@{free_port(folder)}",
        f"  rundir: {folder}",
        *(f"  {kind}-workers: 1" for kind in ("udp", "tcp", "background")),
        "database:",
        f"  storage: {folder}",
        "zone:",
        f"  - domain: {ZONE}",
        "    file: " + str(write_editions(folder, count, "{}\n")),
        "    zonefile-sync: -1",
        "    journal-content: none",
    ]
    (folder / "conf").write_text("\n".join(lines) + "\n")
    return ["/usr/sbin/knotd", "-c", str(folder / "conf")]


def dns_answers(folder: Path, count: int) -> Iterator[bytes]:
    address, choices = (
        ("127.0.0.1", int((folder / "port").read_text())),
        random.Random(7),
    )

    def ask(name: str, kind: int, patience: float = 30) -> bytes:
        labels = b"".join(
            struct.pack(f"{len(it) + 1}p", it.encode()) for it in name.split(".")
        )
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.settimeout(patience)
            client.connect(address)
            client.send(
                struct.pack(">HHH6x", 7, 0, 1) + labels + struct.pack(">xHH", kind, 1)
            )
            return client.recv(1500)

    def wait_for(serial: int) -> None:
        while True:
            time.sleep(0.1)
            try:
                if struct.pack(">II", serial, 900) in ask(ZONE, SOA, 0.2):
                    return
            except OSError:
                pass

    for serial in (1, 2):
        if serial == 2:
            use_edition(folder, 2)
            os.kill(int(os.environ["PTRPRESS_PID"]), signal.SIGHUP)
        wait_for(serial)
        # For the next run.
        use_edition(folder, 1)
        for _ in range(QUESTIONS):
            yield ask(
                f"n{choices.randrange(count * 21 // 20)}.{ZONE}",
                choices.choice([A, TXT]),
            )
    # An old zone is freed some time after the new one has come.
    time.sleep(1)


def connect(folder: Path) -> socket.socket:
    client = socket.socket(socket.AF_UNIX)
    while client.connect_ex(str(folder / "socket")):
        time.sleep(0.05)
    return client


def haproxy(folder: Path, count: int) -> list[str]:
    (folder / "map").write_text(
        "".join(f"/item/{it} shelf{it % 311}\n" for it in range(count))
    )
    (folder / "conf").write_text(f"""global
        maxconn 50
        nbthread 2
    frontend shop
        mode http
        timeout client 1m
        bind unix@{folder}/socket
        stick-table type string len 24 size 1m store http_req_cnt
        http-request track-sc0 path
        http-request return content-type text/plain lf-string "%[path,map({folder}/map,none)] %[sc0_http_req_cnt];\\n"
""")
    return ["/usr/sbin/haproxy", "-db", "-f", str(folder / "conf")]


def haproxy_answers(folder: Path, count: int) -> Iterator[bytes]:
    stream, choices = connect(folder).makefile("rwb"), random.Random(7)
    for _ in range(4 * QUESTIONS):
        stream.write(
            b"GET /item/%d HTTP/1.1\r\nhost: shop\r\n\r\n"
            % choices.randrange(count * 21 // 20)
        )
        stream.flush()
        yield next(line for line in stream if line.endswith(b";\n"))


def redis(folder: Path, _: int) -> list[str]:
    return [
        "/usr/bin/redis-server",
        "--unixsocket",
        str(folder / "socket"),
        "--port",
        "0",
        "--save",
        "",
    ]


def redis_answers(folder: Path, count: int) -> Iterator[bytes]:
    stream, choices, shops = (
        connect(folder).makefile("rwb"),
        random.Random(7),
        range(count // 1500 + 1),
    )

    def send(*commands: str) -> bytes:
        stream.write("".join(f"{it}\n" for it in [*commands, "ECHO done"]).encode())
        stream.flush()
        return b"".join(iter(stream.readline, b"done\r\n"))

    for stocked in (shops, shops[::2]):
        for shop in stocked:
            yield send(
                f"DEL price:{shop} stock:{shop}",
                f"ZADD price:{shop} "
                + " ".join(f"{choices.randrange(9000)} item{it}" for it in range(400)),
                f"HSET stock:{shop} "
                + " ".join(f"item{it} {choices.randrange(500)}" for it in range(600)),
                "MSET "
                + " ".join(
                    f"order:{shop}:{it} item{choices.randrange(600)}"
                    for it in range(500)
                ),
            )
        for _ in range(QUESTIONS):
            shop, item = choices.choice(shops), choices.randrange(400)
            yield send(
                f"ZRANK price:{shop} item{item}",
                f"ZRANGE price:{shop} {item} {item + 4}",
                f"HINCRBY stock:{shop} item{item} 1",
                f"GET order:{shop}:{item}",
            )


SERVERS = [
    Server("unbound", "unbound", 300_000, unbound, dns_answers),
    Server("knot", "knot", 400_000, knot, dns_answers),
    Server("haproxy", "haproxy", 500_000, haproxy, haproxy_answers),
    Server("redis", "redis-server", 1_200_000, redis, redis_answers),
]

if __name__ == "__main__":
    server = next(it for it in SERVERS if it.name == sys.argv[1])
    print(
        hashlib.sha256(
            b"".join(server.answers(Path(sys.argv[2]), int(sys.argv[3])))
        ).hexdigest()
    )
