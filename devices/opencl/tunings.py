"""Stores the results of `flowengine tune`, in one file for each device and driver."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from flowengine.devices.cache import replacing
from flowengine.devices.errors import DeviceError

_VERSION = 1  # raise it when old measurements no longer say anything about the kernels


class Tunings:
    """One device's tuning file: the fastest tile that was found for each matrix product.

    `tiles` maps products to tiles, both as text. An entry that names no candidate tile is ignored.
    """

    def __init__(self, folder: Path, device: str) -> None:
        self._device = device
        self.path = folder / f"tuning-{hashlib.sha256(device.encode()).hexdigest()[:16]}.json"
        self.tiles = self._read()

    def update(self, tiles: Mapping[str, str]) -> None:
        """Saves these tiles. It rereads the file first, to keep what other processes have added."""
        self.tiles = {**self._read(), **tiles}
        contents = {"version": _VERSION, "device": self._device, "tiles": self.tiles}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as file:
                file.write(json.dumps(contents, indent=1).encode())
        except OSError as error:
            raise DeviceError(f"cannot write {str(self.path)!r}: {error.strerror}") from None

    def _read(self) -> dict[str, str]:
        try:
            contents = json.loads(self.path.read_bytes())
            if contents["version"] == _VERSION:
                return dict(contents["tiles"])
            problem = "is from another version"
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            problem = f"cannot be read ({error.strerror})"
        except (ValueError, KeyError, TypeError):
            problem = "is damaged"
        warnings.warn(
            f"the tuning file {str(self.path)!r} {problem}, and starts afresh: "
            "default tiles are used until `flowengine tune` runs again",
            stacklevel=1,
        )
        with suppress(OSError):
            self.path.unlink()
        return {}
