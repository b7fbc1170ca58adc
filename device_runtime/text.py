"""Reading the text files that people save, whatever editor or spreadsheet saved them."""

import json
import stat
from pathlib import Path
from typing import BinaryIO

from device_runtime.errors import EdgeError


def open_file(path: Path, error: type[EdgeError]) -> BinaryIO:
    """Open a user's file for reading, or raise `error`. Pipes and devices are refused, since they may never end."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise error(f"{path} is {'a folder' if path.is_dir() else 'not an ordinary file'}; name a file")
        return path.open("rb")
    except FileNotFoundError:
        raise error(f"{path} does not exist; check the path") from None
    except (OSError, ValueError) as cause:
        raise error(f"cannot read {path}: {getattr(cause, 'strerror', cause)}; check the path") from cause


def read_text(path: Path, max_mebibytes: int, error: type[EdgeError]) -> str:
    """The file's text, without a byte-order mark and with every line ending in a line feed."""
    with open_file(path, error) as file:
        if path.stat().st_size > max_mebibytes * 2**20:
            raise error(f"{path} is over {max_mebibytes} MiB, the limit for a file of its kind; use a smaller one")
        content = file.read()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise error(f"{path} is damaged or is not text; save it as plain text in UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
