"""The docs' examples run, and the package keeps to its own design."""

import ast
import graphlib
import inspect
import re
import typing
from importlib.util import resolve_name
from pathlib import Path

import jax
import pytest

import qjax

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, examples in EXAMPLES.items() if examples])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(qjax.formats.registry, "_FORMATS", {**qjax.formats.registry._FORMATS})
    namespace = {}
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        # transformers 4 cannot be installed beside the tests' packages. A benchmark runs those.
        for example in (code for code in EXAMPLES[page] if "from transformers" not in code):
            exec(compile(example, page, "exec"), namespace)


def mentions(pattern, *folders):
    return [
        f"{file.relative_to(ROOT)}: {match}"
        for folder in folders
        for file in (ROOT / "qjax" / folder).rglob("*.py")
        for match in re.findall(pattern, file.read_text("utf-8"), re.I | re.M)
    ]


def test_kernels_and_lowerings_name_no_format():
    pattern = r"\b(?:[it]?q\d_\w+|[mn][xv]fp4)\b"
    assert mentions(pattern, "formats")
    assert mentions(pattern, "pallas", "lowering") == []


def test_formats_name_no_device():
    pattern = r"\b(?:cuda|rocm|metal|triton|mosaic|avx\w*|neon|llvm)\b"
    assert mentions(pattern, "lowering")
    assert mentions(pattern, "formats") == []


def imports_in(root):
    """For each module of qjax, those that it imports: anywhere in its text, and by any means."""
    files = {
        ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
        for file in (root / "qjax").rglob("*.py")
    }

    def named_by(node, module, tree):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            package = ".".join(files[module].parent.relative_to(root).parts)
            base = resolve_name("." * node.level + (node.module or ""), package)
            return [n if (n := f"{base}.{alias.name}") in files else base for alias in node.names]
        if not (isinstance(node, ast.Call) and DYNAMIC_IMPORT.search(ast.unparse(node.func))):
            return []
        # A name that is computed may be made of any strings in the file.
        strings = [n.value for n in ast.walk(tree) if isinstance(n, ast.Constant)]
        names, given = {""}, node.args[0]
        for part in given.values if isinstance(given, ast.JoinedStr) else [given]:
            choices = [part.value] if isinstance(part, ast.Constant) else [module, *strings]
            names = {f"{name}{choice}" for name in names for choice in choices}
        assert names & files.keys(), f"What does {module} import by {ast.unparse(node)}?"
        return names

    trees = {module: ast.parse(file.read_bytes()) for module, file in files.items()}
    return {
        module: {n for node in ast.walk(tree) for n in named_by(node, module, tree) if n in files}
        for module, tree in trees.items()
    }


DYNAMIC_IMPORT = re.compile(r"\b(?:import_module|__import__)$")
# From the bottom up. "" is the package itself, with the public names.
LAYERS = [
    ("_compat", "_cores", "_llvm", "_mover", "_table", "_files.replace"),
    ("formats",),
    ("pallas",),
    ("lowering",),
    ("_ops",),
    ("_files",),
    ("kernels", "testing"),
    ("_tuning",),
    ("",),
    ("nnx", "_cli", "__main__"),
]


@pytest.fixture(scope="module")
def imports():
    return imports_in(ROOT)


def test_imports_point_down(imports):
    heights = {name: height for height, layer in enumerate(LAYERS) for name in layer}

    def height(module):
        name = module.partition(".")[2]
        return heights[name if name in heights else name.partition(".")[0]]

    assert [(a, b) for a in imports for b in imports[a] if height(a) < height(b)] == []


def test_no_modules_import_each_other_in_a_circle(imports):
    graphlib.TopologicalSorter(imports).prepare()


@pytest.mark.parametrize(
    "source",
    [
        "import qjax",
        "def f():\n    from qjax.part import b",
        "if TYPE_CHECKING:\n    from .b import B",
        "importlib.import_module('qjax.part.b')",
        "[import_module(f'qjax.part.{name}') for name in ['b']]",
    ],
)
def test_a_hidden_import_closes_a_circle(source, tmp_path):
    (part := tmp_path / "qjax/part").mkdir(parents=True)
    (part.parent / "__init__.py").write_text("import qjax.part.b")
    (part / "b.py").write_text("from qjax.part.a import A")
    (part / "a.py").write_text(source)
    with pytest.raises(graphlib.CycleError):
        test_no_modules_import_each_other_in_a_circle(imports_in(tmp_path))


def test_only_its_own_package_reads_a_qarrays_leaves():
    found = mentions(r"\._(?:words|structure|index)\b|import .*\bStructure\b", "")
    assert found and [place for place in found if "formats/qarray/" not in place] == []


def test_the_types_that_public_functions_return_are_public():
    functions = [getattr(qjax, name) for name in qjax.__all__] + [qjax.QArray.T.fget]
    returned = [typing.get_type_hints(f).get("return") for f in functions if inspect.isfunction(f)]
    classes = {typing.get_origin(type) or type for type in returned}
    names = {c.__name__ for c in classes if getattr(c, "__module__", "").startswith("qjax")}
    assert {"Explanation", "Model", "QArray", "Search"} <= names <= set(qjax.__all__)


def test_the_table_of_formats_has_their_sizes():
    rows = re.findall(
        r"^\| (`.*`) \| [\d, ]+ \| ([\d., ]+) \| ([\d., ]+) \|",
        (ROOT / "docs/formats.md").read_text("utf-8"),
        re.M,
    )
    listed = [
        entry for row in rows for entry in zip(*(cell.split(", ") for cell in row), strict=True)
    ]
    assert len(listed) == 25
    for name, *bits in listed:
        w = qjax.testing.random_qarray(name.strip("`"), (16, 256))
        actual = [8 * size / w.size for size in (qjax.to_bytes(w).size, w.nbytes)]
        assert list(map(float, bits)) == pytest.approx(actual, abs=0.006)
