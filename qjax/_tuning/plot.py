"""A tuning result as a picture: time against config, a panel for each product."""

import os

from qjax._table import printable
from qjax._tuning.result import TuningResult, describe

try:
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
except ModuleNotFoundError:
    raise ModuleNotFoundError('Plots need matplotlib: pip install "qjax[plot]".') from None

_COLUMNS = 2
_BAR_INCHES = 0.22


def check_extension(path: str) -> None:
    known = FigureCanvasBase.get_supported_filetypes()
    if os.path.splitext(path)[1][1:].lower() not in known:
        raise ValueError(f"{path!r} must end in one of: .{', .'.join(known)}.")


def draw(result: TuningResult, path: str) -> None:
    searches = {key: found for key, found in result.searches.items() if found.trials}
    columns = max(1, min(_COLUMNS, len(searches)))
    rows = max(1, -(-len(searches) // columns))
    bars = max((len(found.trials) for found in searches.values()), default=0)
    figure = Figure(figsize=(8 * columns, rows * (1 + _BAR_INCHES * bars)), layout="constrained")
    for panel, (key, found) in enumerate(searches.items(), 1):
        axes = figure.add_subplot(rows, columns, panel)
        places = range(len(found.trials))
        drawn = axes.barh(
            places,
            [1e6 * (trial.seconds or 0) for trial in found.trials],
            color=["tab:green" if place == found.winner else "tab:gray" for place in places],
        )
        notes = [trial.failure and "failed" for trial in found.trials]
        axes.bar_label(drawn, [note or found.verdict(i) for i, note in enumerate(notes)], padding=3)
        labels = [printable(str(trial.config)) for trial in found.trials]
        axes.set_yticks(places, labels, parse_math=False, fontsize="small")
        axes.set_title(printable(describe(key)), parse_math=False)
        axes.set_xlabel("microseconds")
        axes.margins(x=0.25)
        axes.invert_yaxis()
    figure.savefig(path)
