"""How far apart rounding lets two trainings be."""

import numpy as np
import pytest

from trainsweep.training.checks.finding import Differs
from trainsweep.training.checks.rounding import Trained, require_alike


def trained(weights_apart=0.0, loss_apart=0.0):
    return Trained([1, 1 + loss_apart], np.array([1, weights_apart]), is_random=False)


def test_where_rounding_sends_the_weights_apart_it_explains_the_loss_too():
    assert require_alike(trained(0.34, 0.09), trained(), lambda _: trained(0.31, 0.01), "fp32", "")


@pytest.mark.parametrize(("loss_apart", "control"), [(0.09, 0.01), (2.0, 0.31)])
def test_a_loss_beyond_that_differs(loss_apart, control):
    with pytest.raises(Differs, match="Its loss is up to"):
        require_alike(trained(0, loss_apart), trained(), lambda _: trained(control), "fp32", "")
