"""The report: one HTML file that loads nothing and runs nothing."""

import base64
import io
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import jinja2
from matplotlib import rc_context
from matplotlib.figure import Figure

from ibunet import __version__
from ibunet.comparisons.comparison import Comparison
from ibunet.comparisons.curves import draw_cases, draw_sizes, draw_strengths
from ibunet.comparisons.trials import SCORES
from ibunet.comparisons.worst import draw_worst
from ibunet.metrics.scores import DEFINITIONS
from ibunet.outputs import require_writable, write_output

_BEGINNING = "<!doctype html>\n<!-- ibunet report -->\n"
_MEDIA = {"svg": "image/svg+xml", "png": "image/png"}


def require_room(path: Path) -> None:
    """Refuse to replace anything but an earlier, unedited report."""
    require_writable([path], overwrite=True)


def write_report(comparison: Comparison, path: Path) -> None:
    """Draw the figures and write the page."""
    require_room(path)
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    # Names are the user's text, never formulae; and the same scores give the same file.
    with rc_context({"text.parse_math": False, "svg.hashsalt": "ibunet", "font.size": 9}):
        page = template.render(
            comparison=comparison,
            cases=_address(draw_cases(comparison), "svg"),
            sizes=_addresses(draw_sizes(comparison), "svg"),
            strengths={
                name: _addresses(draw_strengths(comparison, score), "svg")
                for score, name in SCORES.items()
            },
            worst=_addresses(draw_worst(comparison.trials), "png"),
            tolerance_mm=comparison.trials[0].evaluation.tolerance_mm,
            definitions=DEFINITIONS,
            version=__version__,
        )
    with write_output(path) as partial:
        partial.write_text(_BEGINNING + page, encoding="utf-8", newline="\n")


def _addresses(figures: Iterable[tuple[str, Figure]], format: str) -> list[tuple[str, str]]:
    return [(caption, _address(figure, format)) for caption, figure in figures]


def _address(figure: Figure, format: str) -> str:
    data, cropped = io.BytesIO(), None if figure.get_layout_engine() else "tight"
    figure.savefig(data, format=format, dpi=130, bbox_inches=cropped, metadata={"Date": None})
    return f"data:{_MEDIA[format]};base64,{base64.b64encode(data.getvalue()).decode()}"
