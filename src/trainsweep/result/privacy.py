"""Removes paths and host names from error text, because results get shared."""

import platform
import re
from pathlib import Path

_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/)\]-])/(?:[^\s/'\"`:,()]+/)+(?=[^\s/])")
_QUOTED_PATH = re.compile(r"""(['"])/[^'"\n]*/([^/'"\n]+)/?\1""")


def scrub(text: str) -> str:
    """Keep only the last part of each absolute path, and drop the home folder and host name."""
    for folder, short in ((Path.cwd(), "."), (Path.home(), "~")):
        if len(folder.parts) > 1:
            text = re.sub(rf"(?<![\w/]){re.escape(str(folder))}(?![\w.-])", short, text)
    text = _QUOTED_PATH.sub(r"\1\2\1", text)
    text = _ABSOLUTE_PATH.sub(lambda m: m[0] if m[0].startswith("/dev/") else "", text)
    host = platform.node()
    return re.sub(rf"\b{re.escape(host)}\b", "HOST", text) if len(host) > 4 else text
