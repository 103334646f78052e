"""All that a GPU should be asked when there is one, in ten minutes at most.

    python -m benchmarks.gpu trial FOLDER

In this order: `qjax check --full`, compute-sanitizer, the speed beside the baselines, tuning, a
profile, the first call, and `mosaic`'s speed. Each stage has a share of the time, and a log in
FOLDER. To try it without a GPU, add --dry_run, and use the mock driver or --backend=cpu.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from absl import flags

import qjax

_BACKEND = flags.DEFINE_string("backend", "gpu", "The backend on trial.")
_STAGE = flags.DEFINE_enum("stage", None, ["tune", "products"], "Runs only this, in this process.")
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "Little work, and ten times as long for it.")


class _Scope(NamedTuple):
    checked: tuple[str, ...]
    timed: tuple[str, ...]
    rows: tuple[int, ...]
    n: int
    k: int
    tuning_seconds: int


_FULL = _Scope(tuple(qjax.formats.names()), ("q4_0", "q4_k"), (1, 16, 64, 512), 14336, 4096, 70)
_SMALL = _Scope(("q4_0",), ("q4_0",), (16,), 128, 256, 1)


def _timed_products(scope: _Scope, most_rows: int) -> list[tuple[jax.Array, qjax.QArray]]:
    ws = [qjax.testing.random_qarray(format, (scope.n, scope.k)) for format in scope.timed]
    xs = [jnp.ones((m, scope.k), jnp.bfloat16) for m in scope.rows if m <= most_rows]
    return [(x, w) for w in ws for x in xs]


def _multiply_all(products: list[tuple[jax.Array, qjax.QArray]]) -> list[jax.Array]:
    return [qjax.qmatmul(x, w, backend=_BACKEND.value) for x, w in products]


def _run_stage(name: str, seconds: int, commands: list[list[str]], folder: Path) -> str:
    """Runs the commands side by side, and says how that ended."""
    if not shutil.which(commands[0][0]):
        return f"skipped: there is no {commands[0][0]}"
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    with (folder / f"{name}.log").open("a") as log:
        options = {"stdout": log, "stderr": log, "env": environment, "start_new_session": True}
        processes = [subprocess.Popen(command, **options) for command in commands]
    deadline = time.monotonic() + seconds
    try:
        statuses = [process.wait(deadline - time.monotonic()) for process in processes]
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return "FAILED" if any(statuses) else "passed"


def main(*folders: str) -> int:
    if len(folders) != 1:
        raise SystemExit("Name one folder for the logs.")
    folder, is_dry = Path(folders[0]), _DRY_RUN.value
    scope = _SMALL if is_dry else _FULL
    if _STAGE.value == "tune":
        products = _timed_products(scope, max(scope.rows))
        result = qjax.autotune(_multiply_all, products, budget=scope.tuning_seconds, apply=False)
        result.save(folder / "tuning.json")
        print(result, *result.searches.values(), sep="\n\n")
        return 0
    if _STAGE.value == "products":
        jax.block_until_ready(_multiply_all(_timed_products(scope, 16)))
        return 0

    formats, python = scope.checked, [sys.executable, "-m"]
    gpu = [*python, "benchmarks.gpu"]
    folder.mkdir(parents=True, exist_ok=True)
    sizes = [f"--n={scope.n}", f"--k={scope.k}", f"--m={','.join(map(str, scope.rows))}"]
    again = [*gpu, "trial", str(folder), f"--backend={_BACKEND.value}", f"--dry_run={is_dry}"]
    check = [*python, "qjax", "check", "--backends", _BACKEND.value]
    thorough = check if is_dry else [*check, "--full"]
    workers = min(len(formats), len(os.sched_getaffinity(0)))  # Most of a check is compiling.
    sanitize = ["compute-sanitizer", "--error-exitcode=1", *check, "--formats"]
    speed = [*gpu, "speed", *sizes, *["--chain=1", "--copy_mb=1"] * is_dry]
    profile = ["ncu", "--clock-control=none", "--set=detailed", "--kernel-name=regex:^qmatmul_"]
    stages = {
        "check": (140, [[*thorough, "--formats", *formats[i::workers]] for i in range(workers)]),
        "sanitizer": (50, [[*sanitize, format] for format in formats[::4]]),
        "speed": (150, [[*speed, f"--formats={','.join(scope.timed)}", "--backends=gpu,xla"]]),
        "tuning": (scope.tuning_seconds + 30, [[*again, "--stage=tune"]]),
        "profile": (45, [[*profile, *again, "--stage=products"]]),
        "first_call": (45, [[*gpu, "first_call", *sizes, scope.timed[-1]]]),
        # Apart, so that a fault in a kernel that has never run loses no other figures.
        "mosaic": (65, [[*speed, f"--formats={scope.timed[0]}", "--backends=mosaic"]]),
    }
    outcomes = []
    for name, (seconds, commands) in stages.items():
        start = time.monotonic()
        outcomes.append(_run_stage(name, seconds * (10 if is_dry else 1), commands, folder))
        print(f"{name}: {outcomes[-1]} ({time.monotonic() - start:.0f} s)", flush=True)
    return int(any(outcome.startswith("FAILED") for outcome in outcomes))
