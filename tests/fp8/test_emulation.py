import pytest
import torch

from optimum_gaudi.fp8.emulation import Emulation
from optimum_gaudi.fp8.recipe import Recipe

pytestmark = pytest.mark.host


def calibrated(amax, **recipe):
    engine = Emulation(Recipe(**{"margin": 0, "interval": 1} | recipe), torch.device("cpu"))
    kernel = engine.kernel(1, 1, bias=False)
    kernel.calibrate(torch.tensor(amax), torch.float32)
    return engine, kernel


@pytest.mark.parametrize(("card", "scale", "limit"), [("gaudi2", 128, 240), ("gaudi3", 256, 448)])
def test_scales_are_powers_of_two_and_casts_saturate(card, scale, limit):
    _, kernel = calibrated([1.0, 1.0, 1e-3], emulate=card)
    assert kernel.scales[0, :2].tolist() == [scale, scale]
    assert kernel.scales[1].tolist() == [2**15, 2**15, 2**25]
    assert kernel(torch.tensor([[1000.0]]), torch.ones(1, 1), None).item() == limit / scale


def test_forward_has_three_mantissa_bits_and_gradients_two():
    _, kernel = calibrated([2.0, 1.0, 2.0])
    inputs = torch.tensor([[1.11]], requires_grad=True)
    output = kernel(inputs, torch.ones(1, 1), None)
    output.backward(torch.tensor([[1.11]]))
    assert (output.item(), inputs.grad.item()) == (1.125, 1.0)


def test_scales_follow_the_history_one_micro_batch_late():
    engine, kernel = calibrated([1.0, 1.0, 1.0], amax_history_len=2, margin=1)
    used = []
    for size in (8.0, 1.0, float("inf"), 1.0, 1.0):
        used.append(kernel.scales[0, 0].item())
        with engine.micro_batch():
            kernel(torch.tensor([[size]]), torch.ones(1, 1), None)
    assert used == [64, 8, 8, 64, 64]


@pytest.mark.parametrize("seed", range(10))
def test_any_size_stays_close_to_full_precision(seed):
    generator = torch.Generator().manual_seed(seed)
    rows, inner, outer = torch.randint(3, 40, (3,), generator=generator).tolist()
    shapes = [(2, rows, inner), (outer, inner), (outer,)]
    tensors = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    gradient = torch.randn(2, rows, outer, generator=generator) * 1e-9  # all zeros in E5M2 at scale 1
    _, kernel = calibrated([tensor.abs().max().item() for tensor in (*tensors[:2], gradient)], interval=seed + 1)
    ours, exact = kernel(*tensors), torch.nn.functional.linear(*tensors)
    pairs = zip(*(torch.autograd.grad(output, tensors, gradient) for output in (ours, exact)), strict=True)
    for value, truth in [(ours, exact), *pairs]:
        assert (value - truth).norm() < 0.12 * truth.norm()
