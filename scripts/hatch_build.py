"""The two things that pyproject.toml cannot say by itself."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface


class Dependencies(MetadataHookInterface):
    """requirements.txt is the one list of dependencies."""

    def update(self, metadata: dict[str, Any]) -> None:
        metadata["dependencies"] = Path(self.root, "requirements.txt").read_text().splitlines()


class PackageInit(BuildHookInterface):
    """hcsoinn.py becomes the package's `__init__.py`. An editable install imports it where it lies."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            build_data["force_include"]["hcsoinn.py"] = "__init__.py"  # `sources` puts it under hcsoinn/
