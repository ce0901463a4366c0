"""Rules for the whole source that no linter checks. The files are parsed, never imported."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def source():
    files = [
        (root, file)
        for root, package in ((CHECKOUT, "dataserver"), (CHECKOUT / "client", "dataserver_client"))
        for file in (root / package).rglob("*.py")
    ]
    assert len({root for root, _ in files}) == 2
    return {
        ".".join(file.relative_to(root).with_suffix("").parts): ast.parse(file.read_bytes())
        for root, file in files
    }


def repeated_classes(trees):
    """The modules that define each repeated class name. Leading underscores do not count."""
    modules = defaultdict(list)
    for module, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                modules[node.name.lstrip("_")].append(module)
    return {name: sorted(found) for name, found in modules.items() if len(found) > 1}


def imported_by(module, trees):
    """The modules that this one names in any import, including late and type-only ones."""

    def file_of(name):
        return next((each for each in (name, f"{name}.__init__") if each in trees), None)

    for node in ast.walk(trees[module]):
        if isinstance(node, ast.Import):
            yield from (file_of(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = module.split(".")[: -node.level]
            base = ".".join([*parents, *filter(None, [node.module])])
            yield from (file_of(f"{base}.{alias.name}") or file_of(base) for alias in node.names)


def mutual_imports(trees):
    imports = {(module, other) for module in trees for other in imported_by(module, trees) if other}
    return sorted((one, other) for one, other in imports if one < other and (other, one) in imports)


def test_no_class_name_is_defined_twice(source):
    assert repeated_classes(source) == {}


def test_no_two_modules_import_each_other(source):
    assert mutual_imports(source) == []


def test_the_checks_find_hidden_offenders():
    texts = {
        "p.__init__": "from p.a import Row",
        "p.a": "class Row: ...\nif TYPE_CHECKING:\n    from p.b import late",
        "p.b": "def late():\n    class _Row: ...\n    from . import a\n    import p.c",
        "p.c": "from p import b",
    }
    trees = {name: ast.parse(text) for name, text in texts.items()}
    assert repeated_classes(trees) == {"Row": ["p.a", "p.b"]}
    assert mutual_imports(trees) == [("p.a", "p.b"), ("p.b", "p.c")]
