"""`trainsweep merge`."""

from pathlib import Path
from typing import Annotated

from trainsweep.cli.options import Files, option
from trainsweep.textfile import printable, warn


def merge(files: Files, out: Annotated[Path, option("FILE", "The whole result.")]) -> None:
    """Join the shards of `run --shard I/N` into one result."""
    from trainsweep.result import merging
    from trainsweep.result.read import read_document, result_files

    shards = {str(file): read_document(file)[0] for file in result_files(files) if file != out}
    documents = merging.merge(shards or {str(out): read_document(out)[0]})
    if len(documents) > 1:
        warn(["the shards ran on unlike machines, so each kind has a result."])
    for path in merging.write_kinds(documents, out):
        print(printable(path))
