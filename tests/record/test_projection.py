"""The projections, which stand for a large tensor in a few hundred numbers."""

import pytest


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_pieces_of_master_weights_add_up_to_the_layers_however_they_are_cut(dtype):
    import torch

    from repro.record.projection import by_value

    generator, half = torch.Generator().manual_seed(0), dtype == "float16"
    master, gradient = torch.randn(2, 5000, generator=generator)
    layers = zip(gradient.split(700), master.to(getattr(torch, dtype)).split(700), strict=True)
    order = torch.randperm(5000, generator=generator)
    pieces = zip(gradient[order].chunk(3), master[order].chunk(3), strict=True)
    whole, pooled = (sum(by_value(*pair, half) for pair in side) for side in (layers, pieces))
    assert torch.allclose(pooled, whole, atol=1e-4)
    assert float((by_value(gradient[order], master, half) - whole).norm()) > float(whole.norm())
