"""Print the versions of what is installed, then the GPU that PyTorch sees."""

import platform
import tomllib
from importlib import metadata
from pathlib import Path

from trainsweep.version import VERSION


def main() -> None:
    print(f"trainsweep {VERSION}, Python {platform.python_version()}")
    print(f"{platform.system()} {platform.release()}, {platform.machine()}")
    file = Path(__file__).resolve().parents[2] / "pyproject.toml"
    for requirement in tomllib.loads(file.read_text("utf-8"))["project"]["dependencies"]:
        name = requirement.partition(">=")[0]
        print(name, next((d.version for d in metadata.distributions(name=name)), "is missing"))
    import torch

    print(f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}")


if __name__ == "__main__":
    main()
