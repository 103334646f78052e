import sys
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _quick_repacking(monkeypatch):
    """metaljax 0.11.3 collects garbage whenever it repacks, which would take most of the time."""
    if matcher := sys.modules.get("metaljax.qmm"):
        monkeypatch.setattr(matcher, "gc", mock.Mock())
