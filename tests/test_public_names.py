"""The public names, signatures and flags are those in public_names.txt, and are kept for good.

After adding one on purpose, rewrite the list with `python tests/test_public_names.py`.
"""

import ast
import enum
import inspect
import pkgutil
import re
import textwrap
from abc import ABC
from importlib import import_module
from pathlib import Path

import click
import pytest

import gradwood
from gradwood.cli import main

SNAPSHOT = Path(__file__).with_name("public_names.txt")
PROTOCOL = re.compile(r"__(call|contains|enter|exit|getitem|iter|len)__")


def public_modules():
    packages = [
        value for name in dir(gradwood) if inspect.ismodule(value := getattr(gradwood, name))
    ]
    names = [each.name for each in pkgutil.iter_modules(gradwood.xgb.__path__)]
    return [
        gradwood,
        *packages,
        *(import_module(f"gradwood.xgb.{n}") for n in names if n[0] != "_"),
    ]


def shown(value):
    """A default as text that is the same in every process."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else repr(value)


class Shown(str):
    __repr__ = str.__str__


def signature(function):
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else Shown(shown(each.default)),
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and each.name[0] != "_"
    ]
    return str(inspect.Signature(parameters))


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "gradwood"


def assigned_to_self(cls):
    methods = [inspect.unwrap(each) for each in vars(cls).values() if inspect.isfunction(each)]
    written = [each for each in methods if inspect.getfile(each).startswith(gradwood.__path__[0])]
    source = "".join(map(inspect.getsource, written))
    return {
        node.attr
        for node in ast.walk(ast.parse(f"class Any:\n    pass\n{source}"))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def member(cls, name):
    found = inspect.getattr_static(cls, name, None)
    if isinstance(found, enum.Enum):
        return f"{name} = {found.value!r}"
    if isinstance(found, property):
        return f"{name} (property{', settable' if found.fset else ''})"
    if inspect.isfunction(found) or isinstance(found, classmethod | staticmethod):
        return name + signature(getattr(cls, name))
    return name


def describe_class(name, cls, exported):
    """Yield a class, and the members that it does not have from an exported parent."""
    parents = [each for each in cls.__mro__[1:] if each in exported]
    inherited = {each for parent in parents for each in parent.__mro__}
    own = [each for each in cls.__mro__ if is_ours(each) and each not in inherited]
    foreign = [base for each in own for base in each.__bases__ if not is_ours(base)]
    bases = [exported[each] for each in parents[:1]]
    bases += [each.__name__ for each in foreign if each not in (object, ABC)]
    constructed = any({"__init__", "__new__"} & vars(each).keys() for each in own)
    arguments = signature(cls) if constructed and not issubclass(cls, enum.Enum) else ""
    yield f"class {name}{arguments}" + (f" < {', '.join(bases)}" if bases else "")
    names = set()
    for each in own:
        names |= {*vars(each), *inspect.get_annotations(each), *assigned_to_self(each)}
    for each in sorted(names):
        # scikit-learn adds set_fit_request and the like, which vary with its release.
        if (each[0] != "_" or PROTOCOL.fullmatch(each)) and not each.endswith("_request"):
            yield f"    {member(cls, each)}"


def describe_modules():
    values = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in public_modules()
        for name in sorted(getattr(module, "__all__", dir(module)))
        if name[0] != "_"
    }
    exported = {}
    for name, value in values.items():
        exported.setdefault(value, name)
    for name, value in values.items():
        if exported[value] != name:
            yield f"{name} = {exported[value]}"
        elif inspect.isclass(value):
            yield from describe_class(name, value, exported)
        else:
            yield f"module {name}" if inspect.ismodule(value) else f"def {name}{signature(value)}"


def describe_command(name, command):
    yield f"$ {name}"
    for parameter in command.params:
        about = parameter.to_info_dict()
        words = [*about["opts"], *about["secondary_opts"]]
        if isinstance(parameter, click.Argument):
            words = [parameter.human_readable_name]
        elif not parameter.is_flag:
            words.append(f"<{'|'.join(about['type'].get('choices', [about['type']['name']]))}>")
            if isinstance(about["default"], str | int | float):
                words.append(f"(default {about['default']})")
        words += ["(required)"] * about["required"]
        words += ["(repeats)"] * (about["multiple"] or about["nargs"] < 0)
        yield f"    {' '.join(words)}"
    for each, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(f"{name} {each}", subcommand)


def describe():
    lines = [*describe_modules(), *describe_command("gradwood", main)]
    wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 8, break_on_hyphens=False)
    return "".join(wrapper.fill(line) + "\n" for line in lines)


def test_public_names_signatures_and_flags_are_unchanged():
    pytest.importorskip("torch")

    assert describe().splitlines() == SNAPSHOT.read_text("utf-8").splitlines(), __doc__


def test_the_stub_for_editors_has_the_top_level_names():
    pytest.importorskip("torch")
    stub = Path(gradwood.__file__).with_suffix(".pyi").read_text("utf-8")
    listed = ast.literal_eval(stub.partition("__all__ =")[2].strip())

    assert {*listed, "__version__"} == set(dir(gradwood))


if __name__ == "__main__":
    SNAPSHOT.write_text(describe(), "utf-8")
