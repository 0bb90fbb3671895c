"""What torch says of itself and of CUDA. Run in a process of its own, since torch may be broken."""

import importlib
import json
import subprocess
import warnings
from typing import Any

from trainsweep.process.jobs import python_command


def ask_torch() -> dict[str, Any]:
    try:
        done = subprocess.run(
            python_command(__name__), capture_output=True, text=True, timeout=180, check=False
        )
    except subprocess.TimeoutExpired:
        return {"error": "it did not answer in 180 s"}
    try:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (ValueError, IndexError):
        last = done.stderr.strip().rpartition("\n")[2]
        return {"error": last or f"it ended its process with status {done.returncode}"}


def torch_facts() -> dict[str, Any]:
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    facts = {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version() if gpus else None,
        # The public call answers nothing while CUDA is unavailable, which is when it matters.
        "architectures": (getattr(torch._C, "_cuda_getArchFlags", str)() or "").split(),
        "gpus": [{"name": gpu.name, "capability": [gpu.major, gpu.minor]} for gpu in gpus],
        "complaint": " ".join(str(caught[0].message).split())[:300] if caught else None,
    }
    try:
        return facts | {"torchvision": str(importlib.import_module("torchvision").__version__)}
    except Exception as error:  # a mismatch with torch raises RuntimeError
        return facts | {"torchvision_error": str(error)}


def main() -> None:
    print(json.dumps(torch_facts()))
