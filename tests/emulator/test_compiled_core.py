"""Each .pyi says what its .pxd declares, and `make test-asan` tests the sanitized build."""

import ast
import os
import re
from pathlib import Path

import pytest

from maiaray.emulator.sim import arena
from tests.helpers.paths import ROOT

STUBS = sorted((ROOT / "maiaray/emulator").rglob("*.pyi"))
INTEGERS = ("i64", "int", "int16_t", "int32_t", "size_t", "Py_ssize_t")
PYTHON_TYPES = dict.fromkeys(INTEGERS, ("int",)) | {
    "uint8_t": ("int", "bool"),
    "bint": ("bool",),
    "void": ("None",),
    "void*": ("Address",),
    "list": ("list[Any]",),
    "object": ("list[Any]",),
}


def python_types(c_type):
    """The ways in which a stub may spell it."""
    if array := re.fullmatch(r"(\w+)\[\d+\]", c_type):
        return tuple(f"list[{each}]" for each in python_types(array[1]))
    return PYTHON_TYPES.get(c_type, (c_type,))


def read_pxd(text):
    """For each name, its members in order: pairs of a name and the types that it may have."""
    text = re.sub(r'(?s:""".*?""")|#.*|\bconst |\bcdef inline | "\w+"', "", text)
    pointers = dict(re.findall(r"^ctypedef (\w+Fields)\* (\w+)", text, re.M))
    found, constants = {}, []
    for head, body in re.findall(r"^(\S.*)((?:\n(?:[ )].*)?$)*)", text, re.M):
        lines = [line.strip() for line in body.splitlines() if line.strip()]
        if struct := re.fullmatch(r"cdef struct (\w+):", head):
            found[pointers.get(struct[1], struct[1])] = [
                (name, python_types(line.split()[0]))
                for line in lines
                for name in line.split(maxsplit=1)[1].split(", ")
            ]
        elif pointer := re.fullmatch(r"ctypedef (\w+)\* (\w+)", head):
            target, name = pointer.groups()
            if target in pointers:
                found[target] = [("=", (name,))]
            else:
                kinds = ("Any",) if target == "void" else (target, *python_types(f"{target}[0]"))
                found[name] = [("=", kinds)]
        elif head == "cdef enum:":
            constants += re.findall(r"[A-Z_]+", body)
        elif head.startswith("cdef extern"):
            constants += re.findall(r"enum: (\w+)", body)
            found |= dict(read_function(line) for line in lines if not line.startswith("enum:"))
        elif not re.match(r"from |cdef struct \w+$", head):
            found |= [read_function(head)]
    found["constants"] = [(name, ("int",)) for name in constants]
    return {name: members for name, members in found.items() if not name.startswith("_")}


def read_function(line):
    result, name, listed = re.match(r"(\w+) (\w+)\((.*)\)", line).groups()
    arguments = [each.split() for each in [*filter(None, listed.split(", ")), f"{result} ->"]]
    return name, [(argument, python_types(c_type)) for c_type, argument in arguments]


def read_pyi(text):
    """The same, with the one type that each member has."""
    found = {"constants": []}
    for node in ast.parse(text).body:
        match node:
            case ast.ClassDef(name) if name != "Pointer":
                fields = (each for each in node.body if isinstance(each, ast.AnnAssign))
                found[name] = [(each.target.id, ast.unparse(each.annotation)) for each in fields]
            case ast.FunctionDef(name):
                found[name] = [(each.arg, ast.unparse(each.annotation)) for each in node.args.args]
                found[name].append(("->", ast.unparse(node.returns)))
            case ast.AnnAssign(target, annotation, None):
                found["constants"].append((target.id, ast.unparse(annotation)))
            case ast.AnnAssign(target, _, value):
                found[target.id] = [("=", ast.unparse(value))]
    return found


def disagreements(pxd, pyi):
    declared, stubbed = read_pxd(pxd), read_pyi(pyi)

    def agree(ours, theirs):
        return len(ours) == len(theirs) and all(
            a == b and kind in kinds for (a, kinds), (b, kind) in zip(ours, theirs, strict=True)
        )

    shared = declared.keys() & stubbed.keys()
    different = {name for name in shared if not agree(declared[name], stubbed[name])}
    return different | (declared.keys() ^ stubbed.keys())


def test_declarations_without_source_have_a_stub():
    declarations = (ROOT / "maiaray").rglob("*.pxd")
    alone = [each for each in declarations if not each.with_suffix(".py").exists()]
    assert sorted(each.with_suffix(".pyi") for each in alone) == STUBS


@pytest.mark.parametrize("stub", STUBS, ids=lambda path: path.stem)
def test_a_stub_agrees_with_its_declarations(stub):
    assert not disagreements(stub.with_suffix(".pxd").read_text(), stub.read_text())


@pytest.mark.parametrize(
    ("stub", "old", "new", "blamed"),
    [
        ("sim/resource_structs", "parts, whole", "whole, parts", "Hop"),
        ("sim/resource_structs", "parts, whole", "parts, whole, more", "Hop"),
        ("sim/resource_structs", "parts, whole", "parts", "Hop"),
        ("sim/resource_structs", "bint outer", "i64 outer", "Resource"),
        ("sim/resource_structs", "int32_t[8]", "int32_t", "Resource"),
        ("sim/resource_structs", "i64 earliest_ps", "i64 start_ps", "book"),
        ("sim/resource_structs", "Hop hops(Route", "Hop hops(Hop", "hops"),
        ("sim/resource_structs", "Hop hops", "Route hops", "hops"),
        ("sim/resource_structs", "Hop hops", "Hop legs", "legs"),
        ("sim/event_struct", "bint earlier", "i64 earlier", "earlier"),
        ("chip/state_structs", "WAKE, FINISH", "FINISH, WAKE", "constants"),
        ("chip/microcode_structs", "i64* Numbers", "bint* Numbers", "Numbers"),
    ],
)
def test_a_planted_difference_is_found(stub, old, new, blamed):
    pxd, pyi = ((ROOT / f"maiaray/emulator/{stub}.{end}").read_text() for end in ("pxd", "pyi"))
    assert blamed in disagreements(pxd.replace(old, new), pyi)


def test_only_the_sanitizer_run_imports_the_sanitized_build():
    """Otherwise `make test-asan` could pass on the normal build, having checked nothing."""
    is_sanitized = b"__asan_poison_memory_region" in Path(arena.__file__).read_bytes()
    assert is_sanitized == ("MAIARAY_ASAN" in os.environ)
