"""Arguments that several commands have in common."""

import argparse

ACTIVATIONS = {"float": None, "int8": "int8"}


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def add_activations(parser: argparse.ArgumentParser, rows: list[int]) -> None:
    """Adds the arguments that describe x."""
    parser.add_argument(
        "--m", type=positive, nargs="+", default=rows, help="rows of x (default: %(default)s)"
    )
    parser.add_argument(
        "--activations",
        choices=ACTIVATIONS,
        nargs="+",
        default=list(ACTIVATIONS),
        help="(default: both)",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="the type of x (default: %(default)s)",
    )
