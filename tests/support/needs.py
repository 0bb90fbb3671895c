"""Programs that some tests need."""

import os

import pytest


def require(present, reason):
    """Skip the test without it, except in CI, where a skip would hide that nothing was tested."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
