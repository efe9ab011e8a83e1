"""The commands of a user's model. Each imports what it needs when it runs, so a mistake does not wait for torch."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hcsoinn.models.saved.onnx_file import check_destination, require
from hcsoinn.models.saved.opening import check_is_folder, load, load_folder
from hcsoinn.utils.config.arguments import Parser, choose_machine, positive
from hcsoinn.utils.config.files import read_overrides
from hcsoinn.utils.errors import UserError, first_few

if TYPE_CHECKING:
    from hcsoinn.models.saved.model import Model
    from hcsoinn.models.saved.predictor import Network

FOLDER = "made by learn, or the model/ of a run"
LABELLED = "a folder of class folders, or a CSV of path,label"


def add_model_options(parser: Parser, with_head: bool = True, or_onnx: bool = False) -> None:
    if or_onnx:
        parser.add_argument("model", type=Path, metavar="MODEL", help=f"a folder {FOLDER}, or an exported .onnx file")
    else:
        parser.add_argument("model", type=Path, metavar="MODEL_DIR", help=FOLDER)
    if with_head:
        parser.add_argument("--head", metavar="NAME", help="which of the model's heads answers (default: its best)")
    parser.add_settings_options()
    parser.add_device_option()


def add_known_rate_option(parser: Parser) -> None:
    text = "the share of known classes' images that should count as known (default: %(default)s)"
    parser.add_argument("--known-rate", type=share, default=0.95, metavar="SHARE", help=text)


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a share above 0 and at most 1, got {text}")
    return float(text)


def load_model(args: argparse.Namespace) -> Model:
    return load_folder(args.model, getattr(args, "head", None), args.device, read_overrides(args.set))


def load_network(args: argparse.Namespace) -> Network:
    return load(args.model, args.head, args.device, read_overrides(args.set)).network()


def calibrate(model: Model) -> None:
    """After a change, so that `predict` need not wait. If this cannot be saved, the change itself still is."""
    with suppress(UserError, OSError):
        model.calibrate()


def learn(argv: list[str]) -> None:
    """Make a model from your own images, or teach one new classes, more images and corrected labels."""
    parser = Parser.of(learn)
    parser.add_argument("model", type=Path, metavar="MODEL_DIR", help="a new or empty folder, or a model")
    parser.add_argument("images", type=Path, metavar="IMAGES", help=LABELLED)
    parser.add_argument("--config", metavar="FILE", help="a method that trains (default: frozen, with HC-SOINN-W)")
    parser.add_argument("--keep-images", action="store_true", help="let STAR or rehearsal store images in the model")
    parser.add_settings_options()
    parser.add_machine_options()
    args = parser.parse_args(argv)
    check_is_folder(args.model)

    from hcsoinn.models.saved.keys import Request

    request = Request.of(args.config, read_overrides(args.set), args.keep_images)
    if not any(args.model.glob("*")):
        request.new_settings()  # a mistake shows before torch has loaded

    from hcsoinn.models.saved.learning import read_examples
    from hcsoinn.models.saved.model import Model
    from hcsoinn.utils.storage import model_folder

    if saved := model_folder.read(args.model) if model_folder.holds_model(args.model) else None:
        settings, ignored = request.saved_settings(args.model, saved.manifest)
    else:
        model_folder.check_vacant(args.model)
        settings, ignored = request.new_settings()
    examples = read_examples(args.images, saved.manifest.classes if saved else [])  # before any weights are fetched
    with choose_machine(args, settings.device, ignored).in_use() as machine:
        model = (
            Model.opened(saved, request, settings, machine)
            if saved
            else Model.new(args.model, request, settings, machine)
        )
        calibrate(model.learn(*examples))


def forget(argv: list[str]) -> None:
    """Take classes or single images out of a model."""
    parser = Parser.of(forget)
    add_model_options(parser, with_head=False)
    parser.add_argument("classes", nargs="*", metavar="CLASS")
    text = "files, folders, or the paths that deleted files had"
    parser.add_argument("--images", nargs="+", action="extend", default=[], metavar="PATH", help=text)
    args = parser.parse_intermixed_args(argv)
    if not args.classes and not args.images:
        parser.error("name a class, or give --images")
    calibrate(load_model(args).forget(args.classes, args.images))


def rename(argv: list[str]) -> None:
    """Give a class another name, or merge it into another class."""
    parser = Parser.of(rename)
    add_model_options(parser, with_head=False)
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")
    parser.add_argument("--merge", action="store_true", help="NEW may be another class, which takes the images of OLD")
    args = parser.parse_args(argv)
    calibrate(load_model(args).rename(args.old, args.new, args.merge))


def info(argv: list[str]) -> None:
    """Show what a model holds, its cross-validated accuracy, and the images that are probably mislabelled."""
    parser = Parser.of(info)
    add_model_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every setting, pair and suspect")
    args = parser.parse_args(argv)
    facts = load_model(args).info()

    from hcsoinn.models.saved.info import as_text

    print(json.dumps(facts, indent=1) if args.json else as_text(facts))


def predict(argv: list[str]) -> int:
    """Name the class of each image, with its probability and whether it is of a known class at all."""
    parser = Parser.of(predict)
    add_model_options(parser, or_onnx=True)
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGES", help="files, and folders at any depth")
    parser.add_argument("--top-k", type=positive, default=1, metavar="K", help="classes for each image (default: 1)")
    add_known_rate_option(parser)
    parser.add_argument("--explain", action="store_true", help="also name the nearest learned images")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--csv", type=Path, metavar="FILE", help="write a CSV file in place of the table")
    output.add_argument("--json", action="store_true", help="print JSON in place of the table")
    args = parser.parse_intermixed_args(argv)

    from hcsoinn.models.saved.predicting import Options, predict_files

    options = Options(args.top_k, args.known_rate, args.explain, args.csv, args.json)
    return 0 if predict_files(load_network(args), args.images, options) else 2


def evaluate(argv: list[str]) -> None:
    """Measure a model on labelled images: accuracy by class, unknowns turned away, and a confusion matrix."""
    parser = Parser.of(evaluate)
    add_model_options(parser, or_onnx=True)
    parser.add_argument("images", type=Path, metavar="IMAGES", help=LABELLED)
    parser.add_argument("--plot", type=Path, default="confusion.png", metavar="FILE", help="default: %(default)s")
    add_known_rate_option(parser)
    args = parser.parse_args(argv)

    from hcsoinn.models.saved.evaluating import check_plot, evaluate_files

    check_plot(args.plot)
    evaluate_files(load_network(args), args.images, args.plot, args.known_rate)


def export(argv: list[str]) -> None:
    """Write a model as one ONNX file, which answers without PyTorch."""
    parser = Parser.of(export)
    parser.add_argument("model", type=Path, metavar="MODEL_DIR", help=FOLDER)
    parser.add_argument("file", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--int8", action="store_true", help="an 8-bit backbone: smaller and faster")
    parser.add_argument("--head", metavar="NAME", help="which of the model's heads answers (default: its best)")
    text = "compare the file with the model on these files and folders (default: a few learned photos)"
    parser.add_argument("--check", nargs="+", type=Path, default=[], metavar="IMAGES", help=text)
    parser.add_settings_options()
    args = parser.parse_args(argv)
    changes = read_overrides(args.set)
    if changes.setdefault("precision", "float32") != "float32":
        parser.error("precision: an export is float32, or 8-bit with --int8")
    check_destination(args.file)
    require(args.file, "onnxruntime", "onnxscript")

    from hcsoinn.models.saved.predicting import image_files
    from hcsoinn.utils.data.folders import Search
    from hcsoinn.utils.data.images import check_images

    photos = [file for path in args.check for file in image_files(Search(), path)]
    if args.check and not photos:
        raise UserError(f"--check: no images in {first_few(args.check)}")
    check_images(photos)
    network = load_folder(args.model, args.head, "cpu", changes).network()

    from hcsoinn.models.saved.export import export_model

    export_model(network, args.file, args.int8, photos)


COMMANDS = (learn, forget, rename, info, predict, evaluate, export)
