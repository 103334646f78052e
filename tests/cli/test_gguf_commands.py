"""`qjax inspect` and `qjax quantize`."""

import re
import subprocess
import sys

import gguf
import numpy as np
import pytest

from qjax._cli import main, quantize
from tests.gguf_files import Type, build, normal, rounded, tensor, uint32

MATRICES = {
    "wide.weight": normal(16, 256),
    "narrow.weight": normal(16, 64),
    "odd.weight": normal(16, 7),
}
KEPT = {name: normal(16, 64) for name in ("a_norm.weight", "ffn_gate_inp.weight", "a.bias")}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = [tensor(name, values) for name, values in {**MATRICES, **KEPT}.items()]
    metadata = [("general.file_type", uint32(0)), ("layers", uint32(3))]
    (tmp_path / "in.gguf").write_bytes(build(tensors, metadata))
    return tmp_path


def read(path):
    return {t.name: t for t in gguf.GGUFReader(path).tensors}


def test_inspect_lists_tensors_totals_and_faults(folder, capsys):
    tensors = [tensor("w", normal(3, 10, 64), Type.Q4_0), ("new", (8,), 77, bytes(32))]
    (folder / "m.gguf").write_bytes(build([*tensors, tensor("b", normal(8))], [("k", uint32(3))]))
    assert main(["inspect", "m.gguf", "--metadata"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"k = 3", "w q4_0 [3, 10, 64] 4.50 1,080", "total 3 1,936 4.73 1,144"} <= set(lines)
    assert "'new' (type id 77)" in lines[-1]


def test_names_cannot_drive_the_terminal(folder, capsys):
    name = "\x1b[2J\x9b\u202e\n".encode() + b"\xff.weight"
    (folder / "m.gguf").write_bytes(build([tensor(name, normal(16, 64))], [(name, uint32(1))]))
    assert main(["inspect", "m.gguf", "--metadata"]) == 0
    assert main(["quantize", "m.gguf", "out.gguf", "--format=q5_0"]) == 0
    output = capsys.readouterr().out
    assert output.isascii() and output.count(r"\x1b[2J\x9b\u202e\n\udcff.weight") == 3


def test_quantize_falls_back_copies_the_rest_and_reports_errors(capsys):
    assert main(["quantize", "in.gguf", "out.gguf", "--format", "Q4_K"]) == 0
    output, tensors = capsys.readouterr().out, read("out.gguf")
    assert [tensors[name].tensor_type for name in MATRICES] == [Type.Q4_K, Type.Q5_0, Type.F16]
    for name, values in MATRICES.items():
        error = gguf.dequantize(tensors[name].data, tensors[name].tensor_type) - values
        nmse = np.square(error).sum() / np.square(values).sum()
        assert nmse < 0.01
        assert float(re.search(rf"{name} .* NMSE (\S+)", output)[1]) == pytest.approx(
            nmse, rel=0.01
        )
    for name, values in KEPT.items():
        np.testing.assert_array_equal(tensors[name].data, values, strict=True)
    fields = gguf.GGUFReader("out.gguf").fields
    assert fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_S
    assert fields["layers"].contents() == 3


def test_requantizing_experts_in_place_and_in_pieces(folder, monkeypatch):
    monkeypatch.setattr(quantize, "_PIECE_WEIGHTS", 16 * 64)
    values = normal(2, 24, 64)
    tensors = [tensor(name, values, Type.Q8_0) for name in ("up.weight", "down.weight")]
    (folder / "m.gguf").write_bytes(build(tensors))
    assert main(["quantize", "m.gguf", "m.gguf", "--format=q5_0", "--tensor-format=^d=q8_0"]) == 0
    up, down = read("m.gguf").values()
    np.testing.assert_array_equal(up.data, gguf.quantize(rounded(values, Type.Q8_0), Type.Q5_0))
    np.testing.assert_array_equal(down.data, gguf.quantize(values, Type.Q8_0))


def importance_file(name, sums, counts):
    return build(
        [tensor(f"{name}.in_sum2", np.float32(sums)), tensor(f"{name}.counts", np.float32(counts))]
    )


def test_each_expert_is_quantized_by_its_own_importance(folder, monkeypatch, capsys):
    monkeypatch.setattr(quantize, "_PIECE_WEIGHTS", 16 * 64)
    values = normal(3, 24, 64)
    (folder / "m.gguf").write_bytes(build([tensor(n, values) for n in ("up.weight", "b.weight")]))
    # The first expert's first columns count, the second's last, and the third saw no token.
    sums = np.ones((3, 64))
    sums[0, 0::32], sums[1, 31::32], sums[2] = 1e4, 1e4, 0
    (folder / "i.gguf").write_bytes(importance_file("up.weight", sums, [[5], [9], [0]]))
    assert main(["quantize", "m.gguf", "out.gguf", "--format=q4_0", "--imatrix=i.gguf"]) == 0
    assert capsys.readouterr().out.endswith("has nothing for b.weight.\n")

    up, other = read("out.gguf").values()
    np.testing.assert_array_equal(other.data, gguf.quantize(values, Type.Q4_0))
    ours = np.square(gguf.dequantize(up.data, Type.Q4_0) - values)
    plain = np.square(rounded(values, Type.Q4_0) - values)
    assert ours[0, :, 0::32].sum() < 0.1 * plain[0, :, 0::32].sum()
    assert ours[1, :, 31::32].sum() < 0.1 * plain[1, :, 31::32].sum()
    assert ours[2].sum() < plain[2].sum()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"\x01\0\0\0\x0b\0\0\0wide.weight", "--in-file"),
        (build([tensor("wide.weight", normal(16, 256))]), "no importance matrix"),
        (importance_file("other.weight", np.ones(256), [1]), "names none"),
        (importance_file("wide.weight", np.ones(64), [1]), "(1, 64) for 'wide.weight'"),
        (importance_file("wide.weight", np.ones((2, 256)), [1, 1]), "(2, 256) for 'wide.weight'"),
        (importance_file("wide.weight", np.ones(256), [1, 1]), "corrupt"),
        (importance_file("wide.weight", np.full(256, np.inf), [1]), "corrupt"),
    ],
    ids=["older layout", "model", "names", "columns", "experts", "counts", "infinite"],
)
def test_the_wrong_importance_matrix_is_refused(folder, capsys, contents, message):
    (folder / "i.gguf").write_bytes(contents)
    assert main(["quantize", "in.gguf", "out.gguf", "--format=q4_0", "--imatrix=i.gguf"]) == 1
    assert message in capsys.readouterr().err and not (folder / "out.gguf").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect absent.gguf", "absent.gguf"),
        ("quantize in.gguf out.gguf --format=q4k", "Did you mean 'q4_k'"),
        ("quantize in.gguf out.gguf --format=Q4_K_M", "Use q4_k"),
        ("quantize in.gguf out.gguf --format=int4", "no type for int4"),
        ("quantize in.gguf out.gguf --format=q4_0 --tensor-format=(=q8_0", "regular expression"),
        ("quantize in.gguf out.gguf --format=q4_0 --tensor-format=q8_0", "REGEX=FORMAT"),
        ("quantize in.gguf out.gguf --format=q4_0 --tensor-format=typo=q8_0", "matches no matrix"),
        ("quantize in.gguf absent/out.gguf --format=q4_0", "folder does not exist"),
        ("quantize nan.gguf out.gguf --format=q5_0", "'w.weight': weights[3, 5] is nan"),
    ],
)
def test_a_mistake_gets_one_line_and_loses_nothing(folder, capsys, command, message):
    values = normal(16, 64)
    values[3, 5] = np.nan
    (folder / "nan.gguf").write_bytes(build([tensor("w.weight", values)]))
    (folder / "out.gguf").write_bytes(b"old")
    assert main(command.split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert (folder / "out.gguf").read_bytes() == b"old" and len(list(folder.iterdir())) == 3


def test_the_program_ends_quietly_when_its_reader_does(folder):
    (folder / "m.gguf").write_bytes(build([(f"t{i}", (0,), 0, b"") for i in range(5000)]))
    command = [sys.executable, "-m", "qjax", "inspect", "m.gguf"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"tensor")
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
