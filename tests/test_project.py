"""The docs' examples run, and the package keeps to its own design."""

import re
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
        for example in EXAMPLES[page]:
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


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("formats", "formats"),
        ("pallas", "formats|pallas"),
        ("lowering", "formats|pallas|lowering|_jax_private"),
    ],
)
def test_imports_point_one_way(folder, allowed):
    assert mentions(rf"^\s*(?:from|import) qjax(?:\.| import )(?!{allowed})\w+", folder) == []
