"""The Bagua fix on stand-ins. Bagua itself needs its original stack: `ddp-repro run ID --original`."""

import sys
import types

import pytest

from repro import fixes

BUG = "bagua-manual-optimization"


class Wrapper:
    def __init__(self):
        self.inner = types.SimpleNamespace(require_backward_grad_sync=True)

    @property
    def require_backward_grad_sync(self):
        return self.inner.require_backward_grad_sync


class Strategy:
    """Sets the flag around a manual step, as Lightning 1.6 does."""

    def __init__(self):
        self.model = Wrapper()

    def training_step(self, batch):
        self.model.require_backward_grad_sync = False
        return batch, self.model.inner.require_backward_grad_sync

    def post_training_step(self):
        self.model.require_backward_grad_sync = True


@pytest.fixture
def bagua(monkeypatch):
    strategies = types.SimpleNamespace(BaguaStrategy=type("BaguaStrategy", (Strategy,), {}))
    monkeypatch.setitem(sys.modules, "pytorch_lightning.strategies", strategies)
    return strategies.BaguaStrategy


@pytest.mark.parametrize("subclassed", [False, True])
def test_the_flag_reaches_the_inner_wrapper_only_under_the_fix(bagua, subclassed):
    strategy = type("Own", (bagua,), {})() if subclassed else bagua()
    with pytest.raises(AttributeError):
        strategy.training_step("batch")
    with fixes.applied(BUG):
        for _ in range(2):
            assert strategy.training_step("batch") == ("batch", False)
            strategy.post_training_step()
            assert strategy.model.inner.require_backward_grad_sync is True
    with pytest.raises(AttributeError):
        bagua().training_step("batch")


def test_a_strategy_that_has_the_upstream_fix_is_left_alone(bagua):
    bagua.post_training_step = Strategy.post_training_step
    with fixes.applied(BUG):
        assert bagua.training_step is Strategy.training_step
