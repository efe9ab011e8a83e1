"""The options that several commands share."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

from hcsoinn.utils.errors import UserError

if TYPE_CHECKING:
    from hcsoinn.utils.machine import Machine


class Parser(argparse.ArgumentParser):
    @classmethod
    def of(cls, command: Callable[..., Any]) -> Self:
        """The parser of a command, which has the function's name and docstring."""
        return cls(prog=f"{Path(sys.argv[0]).name} {command.__name__}", description=command.__doc__)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")

    def add_settings_options(self) -> None:
        self.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a config key")

    def add_data_options(self) -> None:
        self.add_argument("--data-root", type=Path, default="data", metavar="DIR", help="where named data sets are")

    def add_device_option(self) -> None:
        self.add_argument("--device", metavar="D", help="cpu, cuda or a GPU's index (default: the best one present)")

    def add_machine_options(self) -> None:
        self.add_device_option()
        self.add_argument("--workers", type=count, metavar="N", help="processes that decode images")


def count(text: str) -> int:
    if int(text) < 0:
        raise ValueError
    return int(text)


def positive(text: str) -> int:
    if count(text) == 0:
        raise ValueError
    return int(text)


def choose_machine(args: argparse.Namespace, devices: list[str] | None, ignored: list[str]) -> Machine:
    from hcsoinn.utils.machine import Machine

    machine = Machine.choose(devices, args.device, args.workers)
    for notice in filter(None, (ignored_notice(ignored), machine.notice)):
        print(notice)
    return machine


def ignored_notice(keys: list[str]) -> str:
    return f"These keys have no effect: {', '.join(keys)}" if keys else ""
