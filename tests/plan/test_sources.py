from pathlib import Path

from trainsweep.plan.sources import with_imports


def test_imports_that_have_not_run_yet_are_followed(tmp_path):
    files = {
        "w.py": "import json, library\ndef loss():\n    import lazy\n    from pack import part",
        "lazy.py": "import w",
        "pack/__init__.py": "",
        "pack/part.py": "from .deep import *\nfrom ........................ import nothing",
        "pack/deep.py": "def broken(",
        "pack/unused.py": "",
        "library.py": "",
    }
    (tmp_path / "pack").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    found = with_imports(
        [str(tmp_path / "w.py")], [str(tmp_path)], lambda name: Path(name).stem != "library"
    )
    assert found == {str(tmp_path / name) for name in list(files)[:5]}
