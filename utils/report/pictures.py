"""Saving a figure: with fonts that can draw its text, and with a mark that says which kind of picture it is."""

import io
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from matplotlib import font_manager, patheffects, rc_context
from matplotlib.figure import Figure
from matplotlib.text import Text
from noto_cjk_sans_jp_regular import FONT_PATH  # type: ignore[import-untyped]

from hcsoinn.utils.report.log import log
from hcsoinn.utils.storage.files import replacing

USUAL_FONT = "DejaVu Sans"  # it comes with Matplotlib


def save_picture(figure: Figure, path: Path, kind: str, **options: Any) -> None:
    """Write a PNG, or an SVG if the name ends so. `options` are those of `savefig`."""
    is_svg, outlined, lacking = path.suffix.lower() == ".svg", {}, set()
    for number, text in enumerate(figure.findobj(Text)):
        families, missing = _fonts_for(text.get_text())
        lacking |= missing
        if families != [USUAL_FONT]:
            text.set_fontfamily(families)
            if is_svg and not missing:  # the viewer may lack these fonts, so the letters are saved as outlines
                text.set(path_effects=[patheffects.Normal()], gid=f"name_{number}")
                outlined[f'<g id="name_{number}">'] = text.get_text()
    if lacking and not is_svg:
        letters = "".join(sorted(lacking)[:10])
        log.warning(f"No font here has {letters!r}. In a plot ending in .svg, the viewer's fonts draw the names.")

    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # as told above
        drawn = io.BytesIO()
        figure.savefig(drawn, format="svg" if is_svg else "png", metadata={"Description": _mark(kind)}, **options)
    content = drawn.getvalue()
    for group, name in outlined.items():  # an outline can still be found by its text
        content = content.replace(group.encode(), f"{group}<title>{escape(name)}</title>".encode())
    with replacing(path) as file:
        file.write(content)


def has_mark(path: Path, kind: str) -> bool:
    """Whether `save_picture` wrote this file as that kind. Both formats keep their metadata at the start."""
    with path.open("rb") as file:
        start = file.read(4096)
    return any(f"{field}{_mark(kind)}".encode() in start for field in ("tEXtDescription\0", "<dc:description>"))


def _mark(kind: str) -> str:
    return f"A {kind} drawn by hcsoinn"


def _fonts_for(text: str) -> tuple[list[str], set[str]]:
    """Font families that together draw the text, and the characters that none has."""
    families, lacking = [], set(filter(str.isprintable, text))
    for family in _families():
        font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        drawn = {letter for letter in lacking if font.get_char_index(ord(letter))}
        if drawn or family == USUAL_FONT:
            families.append(family)
        if not (lacking := lacking - drawn):
            break
    return families, lacking


def _families() -> Iterator[str]:
    yield USUAL_FONT
    yield _east_asian_font()
    yield from sorted({font.name for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name})


@cache
def _east_asian_font() -> str:
    """Noto Sans CJK, which is installed with hcsoinn. Its Japanese edition also covers Chinese and Korean."""
    font_manager.fontManager.addfont(str(FONT_PATH))
    return font_manager.get_font(str(FONT_PATH)).family_name
