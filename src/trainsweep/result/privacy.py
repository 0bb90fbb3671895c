"""Removes paths and host names from error text, because results get shared."""

import os
import platform
import re
from pathlib import Path

_PATH_START = re.compile(
    r"""
      \bfile://[\w.-]*/ | \bfile:/ | \b\w+:///+      # a URL of a local file
    | (?<![\w./)\]~-])/(?![/\s])                     # /srv, but not 3/4 or https://host/page
    | (?<=\s-[IL])/                                  # a compiler's -I/srv
    | (?<![\w/])~[\w.-]*/                            # ~/ and ~ann/
    | (?<![\w/])[A-Za-z]:(?:\\+|/(?!/)) | (?<!\S)\\\\ # Windows, as seen from WSL2
    """,
    re.VERBOSE,
)
_QUOTED_PATH = re.compile(r"""(?<!\w)(['"`])/(?!dev/\w+\1)(?:(?!\1).)*/((?:(?!\1)[^/\n])+)/?\1""")
_WORD = r"""(?:[^\s/\\"`']|(?<=\w)'(?=\w))+"""
_FOLDER = re.compile(rf"({_WORD}(?:(?:\\ | {{1,2}}){_WORD}){{0,7}})[/\\]+(?=[^\s/\\])")
# Signs that a path has ended before the next slash: a file's ending, punctuation, or words that
# hold a slash of their own.
_PROSE = re.compile(
    r"\.[a-z]\w{0,11}\W* |[:;] | -\w/|[:,;=(]/|\w{3}\. | (and|I|[nN])/$| \d{1,3}/\d+\b"
)
_CREDENTIALS = re.compile(r"(?<=://)[^\s/@]+@")


def scrub(text: str) -> str:
    """Keep only the last part of each absolute path, and drop the host name and logins in URLs."""
    for folder, short in ((Path.cwd(), "."), (Path.home(), "~")):
        if len(folder.parts) > 1:
            text = re.sub(rf"(?<![\w/]){re.escape(str(folder))}/?(?=$|['\"]|[.,:;]\s)", short, text)
    text = _without_folders(_QUOTED_PATH.sub(r"\1\2\1", _CREDENTIALS.sub("", text)))
    host = platform.node()
    return re.sub(rf"\b{re.escape(host)}\b", "HOST", text) if len(host) > 4 else text


def _without_folders(text: str) -> str:
    kept, place = [], 0
    while start := _PATH_START.search(text, place):
        end = _end_of_folders(text, start.end())
        # /tmp and /dev/shm tell nothing of the user, and advice names them.
        public = start[0] == "/" and text[start.end() : end] in ("", "dev/")
        kept.append(text[place : end if public else start.start()])
        place = end
    return "".join(kept) + text[place:]


def _end_of_folders(text: str, start: int) -> int:
    """Where the last part begins, of a path whose first part begins at `start`.

    Nothing marks the end of a path with spaces. It goes on unless the words look like prose, and
    in any case through a folder that exists.
    """
    end = start
    while folder := _FOLDER.match(text, end):
        ahead = text[end : folder.end() + (4 if re.search(r" \d+$", folder[1]) else 0)]
        if _PROSE.search(ahead) and not os.path.isdir(f"/{text[start : folder.end()]}"):  # noqa: PTH112
            break
        end = folder.end()
    return end
