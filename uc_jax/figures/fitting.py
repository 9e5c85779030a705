"""Fits a figure's text to its width, by measuring it: nothing is clipped, overlaps or shrinks."""

import re

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import Collection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from uc_jax import _latex

# A label that wraps takes room from its panel, whose other labels may then need to wrap.
_MOST_PASSES = 5
# In font sizes.
_LEAST_PANEL_HEIGHT = 6
_FORMULA = r"(?<!\\)\$.*?(?<!\\)\$"
# A line may end after a space or an underscore, or inside a very long word, but not in "m = 100".
_WORD = rf"(?:{_FORMULA}| = |\\\$|[^ _]){{0,16}}[ _]?"


def fit(figure: Figure) -> None:
    """Lays the figure out, with its labels wrapped and its ticks thinned as far as is needed."""
    if not isinstance(figure.canvas, FigureCanvasAgg):
        FigureCanvasAgg(figure)
    usetex = matplotlib.rcParams["text.usetex"]
    # Running LaTeX on each trial line would take minutes, and its fonts are the narrower.
    with matplotlib.rc_context({"text.usetex": False}):
        for text in figure.findobj(Text) if usetex else ():
            text.set_usetex(False)
        # The panels' first heights are near their last, so this usually saves a pass.
        for axes in figure.axes:
            wrap(axes.yaxis.label, 1.1 * _room_down(axes))
        for _ in range(_MOST_PASSES):
            if engine := figure.get_layout_engine():
                engine.execute(figure)
            wrapped = [_wrap_labels(axes) for axes in figure.axes]
            if not engine or not (_heighten(figure) or any(wrapped)):
                break
        for axes in figure.axes:
            _thin_ticks(axes.xaxis)
            _thin_ticks(axes.yaxis)
    _fix_colours(figure)
    if usetex:
        _hand_to_latex(figure)


def freeze_layout(figure: Figure) -> None:
    """Keeps the panels where they are. With the engine "none", `savefig` would still draw twice."""
    with matplotlib.rc_context(
        {"figure.constrained_layout.use": False, "figure.autolayout": False}
    ):
        figure.set_layout_engine(None)


def inches(text: Text) -> tuple[float, float]:
    """The width and height of a text along its own baseline."""
    usetex, figure = text.get_usetex(), text.get_figure(root=True)
    assert figure
    text.set_usetex(False)
    width, height = (side / figure.dpi for side in text.get_window_extent().size)
    text.set_usetex(usetex)
    return (height, width) if text.get_rotation() == 90 else (width, height)


def wrap(text: Text, room: float) -> bool:
    """Breaks the lines that are longer than `room` inches, and tells whether any was broken."""
    given = text.get_text()
    if not given or inches(text)[0] <= room:
        return False
    lines = []
    for paragraph in given.splitlines():
        lines.append("")
        for word in filter(None, re.findall(_WORD, paragraph)):
            text.set_text((lines[-1] + word).rstrip())
            if lines[-1] and inches(text)[0] > room:
                lines.append("")
            lines[-1] += word
    text.set_text("\n".join(line.rstrip() for line in lines))
    return text.get_text() != given


def _wrap_labels(axes: Axes) -> bool:
    figure = axes.get_figure(root=True)
    assert figure
    box = axes.get_position()
    centre = box.x0 + box.width / 2
    beside = [x.get_position() for x in figure.axes if x is not axes]
    pitches = [abs(x.x0 + x.width / 2 - centre) for x in beside if abs(x.y0 - box.y0) < 1e-3]
    across = min(2 * centre, 2 * (1 - centre), *pitches) * figure.get_figwidth() - 0.06
    rooms = {axes.title: across, axes.xaxis.label: across, axes.yaxis.label: _room_down(axes)}
    return sum(wrap(text, room) for text, room in rooms.items()) > 0


def _room_down(axes: Axes) -> float:
    return axes.bbox.height / axes.figure.dpi + 0.08


def _heighten(figure: Figure) -> bool:
    """Makes the figure taller if its text has left the panels too little height."""
    cells = [(x, spec) for x in figure.axes if (spec := x.get_subplotspec()) and x.get_navigate()]
    if not cells:
        return False
    missing = max(
        _least_height(axes) - axes.get_position().height * figure.get_figheight()
        for axes, _ in cells
    )
    if missing > 0.01:
        figure.set_figheight(figure.get_figheight() + missing * cells[0][1].get_gridspec().nrows)
    return missing > 0.01


def _least_height(axes: Axes) -> float:
    points = _LEAST_PANEL_HEIGHT * matplotlib.rcParams["font.size"]
    if isinstance(axes.yaxis.get_major_locator(), NamedTicks):
        points = max(points, sum(1.15 * float(x.get_fontsize()) for x in axes.get_yticklabels()))
    return points / 72


def _thin_ticks(axis: Axis) -> None:
    """Drops each numbered tick whose label would touch the one before. Names are never dropped."""
    if isinstance(axis.get_major_locator(), NamedTicks):
        return
    low, high = sorted(axis.get_view_interval())
    horizontal = axis is axis.axes.xaxis
    if not (labels := [x for x in axis.get_ticklabels() if x.get_text()]):
        return
    places = {label.get_position()[0 if horizontal else 1]: label for label in labels}
    shown = [place for place in places if low <= place <= high]
    boxes = {place: places[place].get_window_extent() for place in shown}
    boxes = {place: box.padded(0.25 * box.height * horizontal, 0) for place, box in boxes.items()}

    def apart(candidates: list[float]) -> list[float]:
        kept = candidates[:1]
        for place in candidates[1:]:
            if not boxes[place].overlaps(boxes[kept[-1]]):
                kept.append(place)
        return kept

    # The most ticks, and of those the ones that reach the axis's end.
    kept = max((apart(shown[::step]) for step in (1, 2, 3, 4)), key=lambda x: (len(x), x[-1:]))
    if kept != shown:
        axis.set_major_locator(ticker.FixedLocator(kept))


class NamedTicks(ticker.FixedLocator):
    """Ticks whose labels are names, so that a reader could not infer a missing one."""


def _fix_colours(figure: Figure) -> None:
    """Matplotlib looks up a colour such as "C0" when it draws, maybe under other settings."""
    for artist in figure.findobj():
        if isinstance(artist, Line2D | Text) and re.fullmatch(r"C\d+", str(artist.get_color())):
            artist.set_color(to_hex(artist.get_color()))
        elif isinstance(artist, Collection) and artist.get_array() is None:
            artist.set(facecolor=artist.get_facecolor(), edgecolor=artist.get_edgecolor())


def _hand_to_latex(figure: Figure) -> None:
    for text in figure.findobj(Text):
        text.set(text=_for_latex(text.get_text()), usetex=True)
    axis_by_ticks = {id(x.major): x for axes in figure.axes for x in (axes.xaxis, axes.yaxis)}
    for axis in axis_by_ticks.values():
        # A tick's label is made anew at each drawing.
        if isinstance(formatter := axis.get_major_formatter(), ticker.FuncFormatter):
            axis.set_major_formatter(_escaping(formatter))


def _escaping(formatter: ticker.Formatter) -> ticker.Formatter:
    return ticker.FuncFormatter(lambda x, place: _for_latex(formatter(x, place)))


def _for_latex(text: str) -> str:
    """The text with all but its formulas escaped."""
    lines = []
    for line in text.split("\n"):
        parts = re.split(f"({_FORMULA})", line)
        parts[::2] = (_latex.escaped(words.replace(r"\$", "$")) for words in parts[::2])
        lines.append(" ".join(filter(None, parts)))
    return "\n".join(lines)
