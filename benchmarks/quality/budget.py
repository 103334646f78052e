"""GGUF files by a bit budget, beside llama.cpp's mixes of the same size.

    python -m benchmarks.quality budget --plot=docs/quality.png

Both sides calibrate on the same 8,192 tokens of Python's reference manual: llama-imatrix and
llama-quantize, and examples/budget.py. llama-perplexity then measures each file's KL divergence
from the F16 one, on 16 pieces of 512 tokens of software licences. The programs must be on PATH.
"""

import collections
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
from absl import flags

from benchmarks.quality import language
from benchmarks.support import real_model
from benchmarks.support.tables import table

_MIXES = flags.DEFINE_list("mixes", ["Q3_K_M", "Q4_K_M"], "llama.cpp's, to match in size.")
_PLOT = flags.DEFINE_string("plot", None, "Where to save a plot of divergence against size.")
_PIECES = 16


def llama(program, *arguments):
    command = [real_model.program(f"llama-{program}"), *map(str, arguments)]
    done = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    return done.stdout + done.stderr


def bits_of(path):
    """For each quantized weight of a file. Both sides leave the same tensors in float32."""
    matrices = [t for t in gguf.GGUFReader(path).tensors if t.tensor_type.name != "F32"]
    return 8 * sum(int(t.n_bytes) for t in matrices) / sum(int(t.n_elements) for t in matrices)


def compare(name, folder):
    """For each mix: its name, and the megabytes and divergence of their file and of ours."""
    model = language.LanguageModel(name)
    seen, unseen, logits, imatrix, theirs, ours = (
        folder / each for each in ("seen", "unseen", "logits", "i.gguf", "a.gguf", "b.gguf")
    )
    source, text, context = model.path, model.calibration_text, ("-c", language.CONTEXT)
    del model
    seen.write_text(text + "\n", "utf-8")
    unseen.write_text(language.unseen(48_000), "utf-8")
    llama("imatrix", "-m", source, "-f", seen, "-o", imatrix, *context)
    scoring = "-f", unseen, *context, "--chunks", _PIECES, "--kl-divergence-base", logits
    llama("perplexity", "-m", source, *scoring)

    def measured(path):
        output = llama("perplexity", "-m", path, *scoring, "--kl-divergence")
        return path.stat().st_size / 1e6, float(re.search(r"Mean\s+KLD:\s+([\d.]+)", output)[1])

    for mix in _MIXES.value:
        llama("quantize", "--imatrix", imatrix, source, theirs, mix)
        start = time.perf_counter()
        language.example("budget").write(source, ours, text, bits_of(theirs), language.CONTEXT)
        kinds = collections.Counter(t.tensor_type.name for t in gguf.GGUFReader(ours).tensors)
        print(f"{time.perf_counter() - start:.0f} s for {dict(kinds)}", file=sys.stderr)
        yield mix, measured(theirs), measured(ours)


def plot(results, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(results), figsize=(8, 3), squeeze=False, layout="tight")
    for panel, (name, rows) in zip(panels[0], results.items(), strict=True):
        mixes, theirs, ours = zip(*rows, strict=True)
        panel.plot(*zip(*theirs, strict=True), "o-", color="gray", label="llama.cpp")
        panel.plot(*zip(*ours, strict=True), "o-", label="qjax")
        for mix, point in zip(mixes, theirs, strict=True):
            panel.annotate(mix, point, (4, 4), textcoords="offset points", fontsize=8)
        panel.margins(0.15)
        panel.set(title=name, xlabel="file, MB", ylabel="KL divergence", ylim=0)
        panel.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main():
    add_row = table("model", "mix", "MB", "KL", "qjax's MB", "qjax's KL", "ratio")
    results = collections.defaultdict(list)
    for name in language.MODELS.value:
        with tempfile.TemporaryDirectory() as folder:
            for mix, theirs, ours in compare(name, Path(folder)):
                results[name].append((mix, theirs, ours))
                figures = (text for mb, kl in (theirs, ours) for text in (f"{mb:.2f}", f"{kl:.4f}"))
                add_row(name, mix, *figures, f"{ours[1] / theirs[1]:.2f}")
    if _PLOT.value:
        plot(results, _PLOT.value)
