"""Jobs for large programs, which have megabytes of code and hundreds of allocation sites."""

from collections.abc import Iterator

from workloads import Source, Workload, script


def expression(source: Source, names: list[str], depth: int = 3) -> str:
    """Integer arithmetic that C and Python spell alike."""
    if depth == 0 or source.random() < 0.25:
        number = str(source.randint(1, 999))
        return source.choice(names) if source.random() < 0.7 else number
    left, right = (expression(source, names, depth - 1) for _ in range(2))
    return f"({left} {source.choice('+-*&|^')} {right})"


def c_statements(
    source: Source, names: list[str], function: int, depth: int = 2
) -> Iterator[str]:
    for _ in range(source.randint(1, 3)):
        name, value = source.choice(names), expression(source, names)
        kind = source.random()
        if depth and kind < 0.35:
            head = source.choice(
                [
                    f"if ({name} < {value})",
                    f"for (struct item *at = list; at; at = at->next, {name}++)",
                ]
            )
            yield head + " {\n"
            yield from c_statements(source, names, function, depth - 1)
            yield "}\n"
        elif function and kind < 0.5:
            callee = source.randrange(function)
            yield f"{name} += step{callee}(list->next, {value}, list->weight);\n"
        else:
            yield f"{name} {source.choice('+^|')}= {value};\n"


def c_module(source: Source, count: int) -> Iterator[str]:
    yield "struct item { struct item *next; unsigned weight; };\n"
    for function in range(count):
        yield f"unsigned step{function}(struct item *list, unsigned a, unsigned b) {{\n"
        names = ["a", "b"]
        for index in source.few(3):
            name = f"{source.word()}_{index}"
            yield f"unsigned {name} = {expression(source, names)};\n"
            names.append(name)
        yield from c_statements(source, names, function)
        yield f"return {' ^ '.join(names)};\n}}\n"


def cpp_module(source: Source, count: int) -> Iterator[str]:
    """Each record has containers of its own, so that templates are instantiated anew."""
    for header in ["algorithm", "map", "memory", "string", "vector"]:
        yield f"#include <{header}>\n"
    for index in range(count):
        name = f"Record{index}"
        fields = [f"{source.word()}_{it}" for it in range(source.randint(1, 5))]
        yield f"struct {name} {{\n  long {', '.join(fields)};\n  std::string label;\n"
        if index:
            holder = source.choice(["vector", "shared_ptr"])
            yield f"  std::{holder}<Record{source.randrange(index)}> earlier;\n"
        yield f"  long key() const {{ return {expression(source, fields)}; }}\n}};\n"
        yield f"long use(std::vector<{name}> &all) {{\n"
        yield source.choice(
            [
                (
                    f"  std::map<long, {name}> by_key;\n"
                    "  for (auto &it : all) by_key[it.key()] = it;\n  return by_key.size();\n"
                ),
                (
                    "  std::sort(all.begin(), all.end(),\n"
                    "    [](auto &a, auto &b) { return a.key() < b.key(); });\n  return 0;\n"
                ),
                f'  all.push_back({{}});\n  return all[0].label == "{source.words(3)}";\n',
            ]
        )
        yield "}\n"


def cmake_script(source: Source, count: int) -> Iterator[str]:
    yield "function(component name)\n"
    yield '  cmake_parse_arguments(THE "" "KIND" "FILES;NEEDS" ${ARGN})\n'
    yield "  list(SORT THE_FILES)\n"
    yield '  set_property(GLOBAL PROPERTY files_${name} "${THE_FILES}")\n'
    yield '  set(needs_${name} "${THE_KIND};${THE_NEEDS}" PARENT_SCOPE)\n'
    yield "endfunction()\n"
    for index in range(count):
        kind = source.choice(["static", "shared", "tool"])
        files = " ".join(f"{source.word()}.c" for _ in range(source.randint(1, 6)))
        needs = " ".join(f"part{source.randint(0, index)}" for _ in source.few(3))
        call = f"component(part{index} KIND {kind} FILES {files} NEEDS {needs})\n"
        if source.random() < 0.3:
            call = f"if(NOT WITHOUT_{source.word()})\n  {call}endif()\n"
        yield call
    yield f'message("${{needs_part{count - 1}}}")\n'


def python_parser(source: Source, count: int) -> Iterator[str]:
    """A program that parses the modules that it holds as strings, and keeps their trees."""
    yield "import ast, collections\nmodules = ['''\n"
    for index in range(count):
        names = ["self.size", "first", "second"]
        if source.random() < 0.05:
            yield "''', '''\n"
        yield f"class Part{index}(Part{source.randint(0, index)}):\n"
        for _ in range(source.randint(1, 4)):
            yield f"  def {source.word()}_(self, first, second=None):\n"
            yield f'    "{source.words(8)}"\n'
            for _ in source.few(3):
                value = expression(source, names)
                yield source.choice(
                    [
                        f"    first = [{value} for second in self.{source.word()}_]\n",
                        f"    if first > {value}: raise KeyError('{source.word()}')\n",
                        f"    self.{source.word()}_({value}, key=second)\n",
                    ]
                )
            yield f"    return {expression(source, names)}\n"
    yield "''']\ntrees = [ast.parse(text) for text in modules]\n"
    yield "kinds = (type(node).__name__ for tree in trees for node in ast.walk(tree))\n"
    yield "print(sorted(collections.Counter(kinds).items()))\n"


PYTHON_GRAPH = """
import heapq, random

class Town:
    def __init__(self, number):
        self.number, self.name, self.roads, self.distance = number, f"town {number}", [], None

chance = random.Random(2005)
towns = [Town(number) for number in range(COUNT)]
for town in towns[1:]:
    for _ in range(chance.randint(1, 3)):
        other = towns[max(0, town.number - 1 - int(chance.expovariate(1 / 300)))]
        length = chance.uniform(1, 90)
        town.roads.append((length, other))
        other.roads.append((length, town))
queue = [(0.0, 0)]
while queue:
    distance, number = heapq.heappop(queue)
    town = towns[number]
    if town.distance is None:
        town.distance = distance
        for length, other in town.roads:
            if other.distance is None:
                heapq.heappush(queue, (distance + length, other.number))
print(max((town.distance, town.name) for town in towns))
"""
ON_MALLOC = {"PYTHONMALLOC": "malloc"}

LARGE_WORKLOADS = [
    Workload("clang", "clang", "clang -x c++ -std=c++17 -g -S -o - {}", cpp_module, 35),
    Workload("cppcheck", "cppcheck", "cppcheck --quiet --language=c {}", c_module, 900),
    Workload("cmake", "cmake", "cmake -P {}", cmake_script, 50_000),
    Workload("python3-parse", "python3", "python3 {}", python_parser, 2_000, ON_MALLOC),
    Workload(
        "python3-graph",
        "python3",
        "python3 {}",
        script(PYTHON_GRAPH),
        150_000,
        ON_MALLOC,
    ),
]
