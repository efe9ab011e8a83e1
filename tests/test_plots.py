"""Pictures and tables that open anywhere, and that can be told from the user's own files."""

from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin

from hcsoinn.utils.report.confusion import is_confusion_plot, plot_confusion
from hcsoinn.utils.report.plots import panels, save_figure
from hcsoinn.utils.report.tables import Number, Table

LABELS = np.arange(2)


def confusion(name, path):
    plot_confusion(LABELS, LABELS, ["pear", name], path)
    return path


def titled(name, path):
    figure, (axes,) = panels(1, 1, (2, 2))
    axes.set_title(name)
    save_figure(figure, path)
    return path


@pytest.mark.parametrize("plot", [confusion, titled])
@pytest.mark.parametrize("names", [("苹果", "柠檬"), ("りんご", "みかん"), ("사과", "레몬")])
def test_east_asian_names_are_drawn(plot, names, tmp_path, capsys):
    """Two names of one script would be the same row of boxes."""
    first, second = (np.array(Image.open(plot(name, tmp_path / "plot.png"))) for name in names)
    assert not np.array_equal(first, second)
    assert not capsys.readouterr().out


def test_an_svg_needs_no_font_of_the_viewer_and_keeps_its_names(tmp_path):
    tree = ElementTree.parse(confusion("苹果 & <b>", tmp_path / "plot.svg"))
    groups = [group for group in tree.findall(".//{*}g") if group.findtext("{*}title") == "苹果 & <b>"]
    assert len(groups) == 2
    assert all(group.findall(".//{*}path") and not group.findall(".//{*}text") for group in groups)
    assert "pear" in {text.text for text in tree.findall(".//{*}text")}


def test_our_confusion_plot_is_told_from_other_pictures(tmp_path):
    png, svg = (confusion("apple", tmp_path / name) for name in ("plot.png", "plot.svg"))
    assert is_confusion_plot(png)
    assert is_confusion_plot(svg)

    image = Image.open(png)  # and as release 0.1 wrote them, without the mark
    (text := PngImagePlugin.PngInfo()).add_text("Software", image.info["Software"])
    image.save(tmp_path / "old.png", pnginfo=text, dpi=image.info["dpi"])
    (tmp_path / "old.svg").write_bytes(svg.read_bytes().replace(b"hcsoinn", b""))
    assert is_confusion_plot(tmp_path / "old.png")
    assert is_confusion_plot(tmp_path / "old.svg")

    Image.effect_noise((64, 64), 50).save(tmp_path / "photo.png", dpi=(130, 130))
    (figure := Figure()).subplots().imshow(np.eye(3))
    for name in ("theirs.png", "theirs.svg"):
        figure.savefig(tmp_path / name, dpi=130)
    titled("curves", tmp_path / "curves.png")
    (tmp_path / "empty.png").touch()
    for name in ("photo.png", "theirs.png", "theirs.svg", "curves.png", "empty.png", "absent.png", "."):
        assert not is_confusion_plot(tmp_path / name)


def test_a_csv_with_accents_tells_excel_its_encoding(tmp_path):
    Table(["Name", "Top-1"], [["crème", Number(1)]]).save(tmp_path, "table")
    assert (tmp_path / "table.csv").read_bytes() == b"\xef\xbb\xbfName,Top-1\r\ncr\xc3\xa8me,1.00\r\n"
    assert (tmp_path / "table.md").read_bytes().startswith(b"| Name")
