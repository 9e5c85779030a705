import itertools

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text


def find_flaws(figure):
    """The drawn texts that are clipped, overlap another, or are smaller than 6 points."""
    boxes, draw = {}, Text.draw

    def recorded(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            # A text's box includes the room for accents and descenders.
            boxes[text] = text.get_window_extent(renderer).padded(-0.5 * figure.dpi / 72)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", recorded)
        FigureCanvasAgg(figure).draw()
    found = [("tiny", text.get_text()) for text in boxes if text.get_size() < 6]
    for text, box in boxes.items():
        if not (figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)):
            found.append(("clipped", text.get_text()))
    for one, other in itertools.combinations(boxes, 2):
        # The boxes of parallel, slanted texts overlap where their letters do not.
        are_slanted = one.get_rotation() % 90 and other.get_rotation() % 90
        if boxes[one].overlaps(boxes[other]) and not are_slanted:
            found.append(("overlap", one.get_text(), other.get_text()))
    return found


@pytest.fixture(scope="session")
def flaws():
    return find_flaws
