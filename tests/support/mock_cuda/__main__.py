"""Runs Python on the mock driver."""

import argparse
import os
import subprocess
import sys

from tests.support import mock_cuda

parser = argparse.ArgumentParser(prog="python -m tests.support.mock_cuda", description=__doc__)
parser.add_argument("--card", choices=mock_cuda.MODELS, default="a100")
parser.add_argument("--count", type=int, default=1, help="how many cards there are")
parser.add_argument("--memory", type=int, default=1 << 30, help="bytes on each")
parser.add_argument("--log", default=os.devnull, help="a file for the loads and launches")
parser.add_argument("arguments", nargs="+", help="for Python; put -- before them")
options = vars(parser.parse_args())
command = [sys.executable, *options.pop("arguments")]
variables = os.environ | mock_cuda.environment(sys.executable, **options)
sys.exit(subprocess.run(command, env=variables).returncode)
