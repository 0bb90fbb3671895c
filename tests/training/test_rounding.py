"""How far apart rounding lets two trainings be."""

import numpy as np
import pytest

from trainsweep.runtime.checks.finding import CannotTell, Differs
from trainsweep.runtime.checks.rounding import Trained, require_alike


def trained(weights_apart=0.0, loss_apart=0.0):
    return Trained([1, 1 + loss_apart], np.array([1, weights_apart]), is_random=False)


def test_where_rounding_sends_the_weights_apart_it_explains_the_loss_too():
    assert require_alike(trained(0.34, 0.09), trained(), lambda _: trained(0.31, 0.01), "fp32", "")


@pytest.mark.parametrize(("loss_apart", "control"), [(0.09, 0.01), (2.0, 0.31)])
def test_a_loss_beyond_that_differs(loss_apart, control):
    with pytest.raises(Differs, match="Its loss is up to"):
        require_alike(trained(0, loss_apart), trained(), lambda _: trained(control), "fp32", "")


@pytest.mark.parametrize(
    ("apart", "precision", "outcome"),
    [(0.13, "fp32", CannotTell), (0.9, "fp32", Differs), (0.13, "fp16", Differs)],
)
def test_one_control_that_stays_close_by_luck_proves_no_difference(apart, precision, outcome):
    controls = iter([trained(0.004), trained(0.11)])  # as a GAN's did, with channels-last
    with pytest.raises(outcome):
        require_alike(trained(apart), trained(), lambda _: next(controls), precision, "")
