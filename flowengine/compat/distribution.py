"""Package metadata for a package that flowengine stands in for."""

import os
from importlib.metadata import Distribution
from pathlib import Path


class StandIn(Distribution):
    """It has a name, a version and one top-level package of that name, and no files."""

    def __init__(self, name: str, version: str) -> None:
        fields = {"Metadata-Version": "2.1", "Name": name, "Version": version}
        fields["Summary"] = f"flowengine, in the place of {name}"
        metadata = "".join(f"{key}: {value}\n" for key, value in fields.items())
        self._texts = {"METADATA": metadata, "top_level.txt": f"{name}\n"}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
