"""Jobs for Debian's own programs, on seeded and deliberately irregular inputs.

Each generator yields the text of one input file that holds about `count` items.
"""

import json
import random
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


class Source(random.Random):
    """Numbers and made-up words. A few words are common and most are rare, as in real text."""

    def __init__(self) -> None:
        super().__init__(2005)
        self.vocabulary = [
            "".join(self.choices(string.ascii_lowercase, k=self.randint(2, 12)))
            for _ in range(20_000)
        ]

    def word(self) -> str:
        return self.vocabulary[int(len(self.vocabulary) * self.random() ** 3)]

    def words(self, most: int) -> str:
        return " ".join(self.word() for _ in range(self.randint(1, most)))

    def few(self, most: int) -> range:
        return range(self.randint(0, most))


def edges(source: Source, count: int) -> Iterator[tuple[str, str]]:
    """An acyclic graph with about five edges for each vertex."""
    names = [f"{source.word()}_{index}" for index in range(count // 5 + 2)]
    for _ in range(count):
        later = source.randrange(1, len(names))
        earlier = max(0, later - 1 - int(source.expovariate(1 / 500)))
        yield names[earlier], names[later]


def dependencies(source: Source, count: int) -> Iterator[str]:
    return (f"{first} {second}\n" for first, second in edges(source, count))


def dot_graph(source: Source, count: int) -> Iterator[str]:
    yield "digraph all {\n"
    yield from (f"{first} -> {second};\n" for first, second in edges(source, count))
    yield "}\n"


def orders_xml(source: Source, count: int) -> Iterator[str]:
    yield "<orders>\n"
    for index in range(count):
        yield f'<order number="{index}"><customer>{source.words(3)}</customer>\n'
        for _ in source.few(4):
            yield f'  <line units="{source.randint(1, 99)}">{source.words(5)}</line>\n'
        if source.random() < 0.1:
            yield f"  <!-- {source.words(12)} -->\n"
        yield "</order>\n"
    yield "</orders>\n"


def article_html(source: Source, count: int) -> Iterator[str]:
    yield "<!DOCTYPE html>\n<html><head><title>Article</title></head><body>\n<div>\n"
    for index in range(count):
        if source.random() < 0.02:
            yield f'</div>\n<div id="part{index}"><h2>{source.words(4)}</h2>\n'
        yield f"<p>{source.words(8)}"
        for _ in source.few(4):
            tag = source.choice(["em", "strong", "code", "span"])
            yield f' <{tag} class="{source.word()}">{source.words(2)}</{tag}> {source.words(4)}'
        yield "</p>\n"
    yield "</div></body></html>\n"


def article_markdown(source: Source, count: int) -> Iterator[str]:
    marks = ["*{}*", "**{}**", "`{}`", "[{}](notes.md)"]
    for _ in range(count):
        yield source.choice(["", "", "", "### ", "> "]) + source.words(6)
        for _ in source.few(4):
            yield f" {source.choice(marks).format(source.words(2))} {source.words(4)}"
        yield "\n\n"
        yield from (f"* {source.words(5)}\n" for _ in source.few(3))
        yield "\n"


def events_json(source: Source, count: int) -> Iterator[str]:
    for index in range(count):
        event: dict[str, object] = {"serial": index, "user": source.words(2)}
        event["labels"] = [source.word() for _ in source.few(4)]
        if source.random() < 0.4:
            event["place"] = {"floor": source.randint(0, 40), "room": source.word()}
        yield ("[" if index == 0 else ",\n") + json.dumps(event)
    yield "]\n"


def translations(source: Source, count: int) -> Iterator[str]:
    yield 'msgid ""\nmsgstr "Content-Type: text/plain; charset=UTF-8\\n"\n\n'
    for index in range(count):
        yield f"#: {source.word()}.c:{source.randint(1, 3000)}\n"
        yield f'msgid "{source.words(6)} {index}"\nmsgstr "{source.words(7)}"\n\n'


def m4_macros(source: Source, count: int) -> Iterator[str]:
    yield "changequote([,])"
    for index in range(count):
        yield f"define([M{index}], [[{source.words(4)}]])M{source.randint(0, index)}\n"


def assembly(source: Source, count: int) -> Iterator[str]:
    yield "bits 64\n"
    for index in range(count):
        yield f"%define value{index} {source.randrange(10**6)}\n"
        yield f"label{index}: dd value{source.randint(0, index)}\n"


def readings(source: Source, count: int) -> Iterator[str]:
    for _ in range(count):
        yield f"{source.word()}-{source.randrange(count)} {source.randrange(10**5)}\n"


def script(text: str) -> Callable[[Source, int], Iterator[str]]:
    """A program for an interpreter, in which COUNT stands for the number of items."""
    return lambda _, count: iter([text.replace("COUNT", str(count))])


LUA_SEARCH_TREE = """
local root, key = {key = 1 << 30}, 1
for _ = 1, COUNT do
  key = key * 48271 % 2147483647
  local node, side = root, nil
  while true do
    side = key < node.key and "left" or "right"
    if not node[side] then break end
    node = node[side]
  end
  node[side] = {key = key}
end
local function height(node)
  return node and 1 + math.max(height(node.left), height(node.right)) or 0
end
print(height(root))
"""
PERL_RECORDS = """
my (%by_key, $sum);
$by_key{$_ * 7919 % 1000003} = {serial => $_, parts => [1 .. $_ % 4]} for 1 .. COUNT;
$sum += $_->{serial} + @{$_->{parts}} for values %by_key;
print "$sum\\n";
"""
TCL_ARRAY = """
for {set i 0} {$i < COUNT} {incr i} { set row([expr {$i * 7919 % 1000003}]) [list $i x] }
puts [array size row]
"""
PYTHON_RECORDS = """
rows = {i * 7919 % 1000003: (i, [i % 7]) for i in range(COUNT)}
print(sum(serial + parts[0] for serial, parts in rows.values()))
"""
SQL_INDEX = """
create table item(name text);
insert into item select printf('item %030d', value * 48271 % 2147483647)
  from generate_series(1, COUNT);
create index by_name on item(name);
select min(name), max(name) from item;
"""


@dataclass(frozen=True)
class Workload:
    name: str
    package: str
    command: str  # the input is its standard input, and {} is the input's path
    generate: Callable[[Source, int], Iterator[str]]
    count: int
    environment: dict[str, str] = field(default_factory=dict)  # native runs too


WORKLOADS = [
    Workload("tsort", "coreutils", "tsort {}", dependencies, 2_200_000),
    Workload("xmllint", "libxml2-utils", "xmllint --nonet {}", orders_xml, 110_000),
    Workload(
        "xmllint-nocompact",
        "libxml2-utils",
        "xmllint --nonet --nocompact {}",
        orders_xml,
        110_000,
    ),
    Workload("tidy", "tidy", "tidy -q {}", article_html, 110_000),
    Workload("cmark", "cmark", "cmark {}", article_markdown, 80_000),
    Workload("lua5.4", "lua5.4", "lua5.4 {}", script(LUA_SEARCH_TREE), 1_000_000),
    Workload("jq", "jq", "jq length {}", events_json, 160_000),
    Workload("cmark-gfm", "cmark-gfm", "cmark-gfm {}", article_markdown, 60_000),
    Workload("lowdown", "lowdown", "lowdown {}", article_markdown, 60_000),
    Workload("discount", "discount", "markdown {}", article_markdown, 100_000),
    Workload(
        "hxnormalize", "html-xml-utils", "hxnormalize -x {}", article_html, 120_000
    ),
    Workload("jshon", "jshon", "jshon -l", events_json, 160_000),
    Workload("gc", "graphviz", "gc -n -e", dot_graph, 350_000),
    Workload("msgcat", "gettext", "msgcat --no-wrap {}", translations, 200_000),
    Workload("m4", "m4", "m4 -H 1000003 {}", m4_macros, 700_000),
    Workload("nasm", "nasm", "nasm -o /dev/null {}", assembly, 140_000),
    Workload("perl", "perl", "perl {}", script(PERL_RECORDS), 250_000),
    Workload("tclsh", "tcl", "tclsh {}", script(TCL_ARRAY), 500_000),
    Workload(
        "gawk",
        "gawk",
        "gawk '{sum[$1] += $2} END {print length(sum)}'",
        readings,
        700_000,
    ),
    Workload("sqlite3", "sqlite3", "sqlite3 :memory:", script(SQL_INDEX), 1_000_000),
    Workload("python3", "python3", "python3 {}", script(PYTHON_RECORDS), 500_000),
]
