"""The `qjax` command.

Each subcommand is the module of its name in this package, imported only when it is asked for. It
has `add_arguments(parser)`, and `run(arguments)`, which may return an exit status. It reports a
user's mistake by raising one of `_USER_ERRORS`.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from absl import flags
from absl.flags import argparse_flags

import qjax
from qjax._table import printable

_COMMANDS = {
    "bench": "time qmatmul on this machine, beside dense matmul",
    "check": "check every format on this device against float64",
    "inspect": "list a model's tensors, formats and sizes",
    "quantize": "quantize the matrices of a GGUF file or a safetensors folder",
    "tune": "find and keep the fastest configs for a model",
}

_USER_ERRORS = (ValueError, TypeError, OSError, NotImplementedError, ModuleNotFoundError)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, given without the program's name, and returns the exit status."""
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        status = arguments.run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except _USER_ERRORS as error:
        print(f"qjax {arguments.command}: {printable(str(error))}", file=sys.stderr)
        return 1
    return status


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse_flags.ArgumentParser(
        prog="qjax", description="Quantized matmul for JAX.", inherited_absl_flags=None
    )
    parser.add_argument("--version", action="version", version=f"qjax {qjax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, inherited_absl_flags=flags.FLAGS
        )
        if argv[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)
