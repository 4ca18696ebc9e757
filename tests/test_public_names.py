"""Everything in public_names.txt exists with a compatible signature, and the user docs show it.

The code may have more than is listed. Such names are private, and may change.
"""

import ast
import enum
import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import gradwood
from gradwood.cli import main

ROOT = Path(__file__).parents[1]
LISTING = re.sub(r"\n {8}", " ", (ROOT / "tests" / "public_names.txt").read_text("utf-8"))
# An entry is a line in the margin, with its members indented below it.
ENTRIES = [
    [line.strip() for line in block.splitlines()]
    for block in re.findall(r"^[^#\s].*\n(?: {4}.*\n)*", LISTING, re.MULTILINE)
]
COMMANDS = {head[2:]: flags for head, *flags in ENTRIES if head[0] == "$"}
NAMES = {
    re.search(r"gradwood[\w.]*", head)[0]: (head, members)
    for head, *members in ENTRIES
    if head[0] != "$"
}


def listed_arguments(line):
    """Return the arguments of a listed call, or None if the line has no signature."""
    call = re.search(r"\w(\(.*\))", line)
    return call and ast.parse(f"def _{call[1]}: ...").body[0].args


def default_as_text(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return value.__name__ if inspect.isroutine(value) else repr(value)


def check_signature(function, listed, line):
    """Check that every call which fits the listed arguments fits the function, and as before."""
    parameters = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    signature = inspect.Signature(parameters)
    positional = [argument.arg for argument in (*listed.posonlyargs, *listed.args)]
    actual = [parameter.name for parameter in parameters[: len(positional)]]
    assert actual[len(listed.posonlyargs) :] == [argument.arg for argument in listed.args], line

    keywords = [argument.arg for argument in listed.kwonlyargs]
    defaults = dict(zip(reversed(actual), reversed(listed.defaults), strict=False))
    defaults |= {name: it for name, it in zip(keywords, listed.kw_defaults, strict=True) if it}
    signature.bind(*actual, **dict.fromkeys(keywords))
    signature.bind(**{name: None for name in actual + keywords if name not in defaults})
    for name, default in defaults.items():
        if name in signature.parameters and ast.unparse(default) != "...":
            assert default_as_text(signature.parameters[name].default) == ast.unparse(default), line

    kinds = {parameter.kind for parameter in parameters}
    assert not listed.vararg or inspect.Parameter.VAR_POSITIONAL in kinds, line
    assert not listed.kwarg or inspect.Parameter.VAR_KEYWORD in kinds, line


def is_in_the_package(function):
    return inspect.getfile(function).startswith(gradwood.__path__[0])


def instance_attributes(cls):
    """Return the names that the class annotates, or that its methods assign to `self`."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("gradwood")]
    methods = [inspect.unwrap(it) for base in ours for it in vars(base).values() if callable(it)]
    # The methods that dataclasses and scikit-learn generate have no source here.
    written = [it for it in methods if inspect.isfunction(it) and is_in_the_package(it)]
    source = "".join(map(inspect.getsource, written))
    return {name for base in ours for name in inspect.get_annotations(base)} | {
        node.attr
        for node in ast.walk(ast.parse(f"class Methods:\n    pass\n{source}"))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def check_member(cls, line):
    name = re.match(r"\w+", line)[0]
    assert hasattr(cls, name) or name in instance_attributes(cls), line
    member = getattr(cls, name, None)
    if arguments := listed_arguments(line):
        check_signature(member, arguments, line)
    elif " = " in line:
        assert member.value == ast.literal_eval(line.partition(" = ")[2]), line
    elif line.endswith("(settable)") and isinstance(member, property):
        assert member.fset, line


@pytest.mark.parametrize("name", NAMES)
def test_a_listed_name_exists_with_a_compatible_signature(name):
    pytest.importorskip("torch")
    head, members = NAMES[name]
    value = resolve_name(name)

    if arguments := listed_arguments(head):
        check_signature(value, arguments, head)
    if base := head.partition(" < ")[2]:
        assert issubclass(value, resolve_name(base if "." in base else f"builtins.{base}"))
    if original := head.partition(" = ")[2]:
        assert value is resolve_name(original)
    for line in members:
        check_member(value, line)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_listed_command_takes_its_flags(name):
    command = main.commands[name.split()[1]] if " " in name else main
    options = {flag: it for it in command.params for flag in (*it.opts, *it.secondary_opts)}

    for line in COMMANDS[name]:
        option = options[line.split()[0]]
        assert option.multiple or "(repeats)" not in line, line
        if default := re.search(r"\(default (.*?)\)", line):
            assert str(option.default) == default[1], line


def test_the_user_docs_show_every_listed_name():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    text = "".join(page.read_text("utf-8") for page in pages if page.name != "architecture.md")
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", text, re.DOTALL))
    shown = set(re.findall(r"--[\w-]+|\w+", code))

    listed = {word for name in COMMANDS for word in name.split()}
    listed |= {line.split()[0] for flags in COMMANDS.values() for line in flags}
    for name, (head, members) in NAMES.items():
        listed.add(name.rpartition(".")[2])
        if name.startswith("gradwood.xgb."):  # XGBoost documents the members and arguments
            continue
        listed |= {re.match(r"\w+", line)[0] for line in members if not line.startswith("__")}
        for arguments in filter(None, map(listed_arguments, [head, *members])):
            listed |= {argument.arg for argument in (*arguments.args, *arguments.kwonlyargs)}

    assert listed - shown == set()


@pytest.mark.parametrize(
    "changed",
    [
        lambda b, a=1, *, c=2: None,
        lambda a, b=0, *, c=2: None,
        lambda a, b=1: None,
        lambda a, b=1, *, c=2, required: None,
        lambda a, *, b=1, c=2: None,
    ],
    ids=["reordered", "other default", "removed", "newly required", "keyword only"],
)
def test_an_incompatible_signature_is_caught(changed):
    line = "f(a, b=1, *, c=2)"
    check_signature(lambda a, b=1, added=0, c=2: None, listed_arguments(line), line)
    with pytest.raises((AssertionError, TypeError)):
        check_signature(changed, listed_arguments(line), line)


def test_the_stub_for_editors_has_the_top_level_names():
    pytest.importorskip("torch")
    stub = Path(gradwood.__file__).with_suffix(".pyi").read_text("utf-8")
    listed = ast.literal_eval(stub.partition("__all__ =")[2].strip())

    assert {*listed, "__version__"} == set(dir(gradwood))
