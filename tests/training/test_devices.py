"""What MPS and CUDA need, checked on a CPU. test_cuda.py has the tests that need the hardware."""

import pytest
import torch
from simulated_mps import runs_on_mps, simulated_mps
from tiny_runs import NAMES, tiny_run, too_many_waits, watch_steps

import dreamloom
from dreamloom.core.devices import tf32
from dreamloom.core.seeds import seeded


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_uses_only_what_mps_has_and_seldom_waits(name, tmp_path, tiny, language_model, monkeypatch):
    recipe, overrides = tiny_run(name, tmp_path / "data", tiny, language_model)
    with simulated_mps() as record:
        waits = watch_steps(monkeypatch, record.waits)
        dreamloom.train(recipe, overrides | {"training.device": "mps"}, tmp_path / "run", progress=False)
    operators = {operator.name().removeprefix("aten::"): caller for operator, caller in record.operators.items()}
    assert "_fused_adamw_" in operators
    assert {operator: caller for operator, caller in operators.items() if not runs_on_mps(operator)} == {}
    assert record.float64 == set()
    if name == "rae":  # Only on MPS, a resize that needs gradients goes through the CPU.
        waits["autoencoder"] = [each for each in waits["autoencoder"] if not each.endswith("vision.resize")]
    assert not (excess := too_many_waits(name, waits)), str(excess)


def test_the_simulated_device_notices_each_kind_of_fault():
    with simulated_mps() as record:
        x = torch.ones(2, device="mps")
        torch.ones(2).double().sum().item()
        assert not record.waits and not record.float64
        x.sum().item(), x.tolist(), x.cpu(), x[x > 0], x.new_tensor([1]), torch.ones(2).to(x.device), x.double()
        x[[1, 0]]
        assert len(record.waits) == 7 and record.float64
        with pytest.raises(RuntimeError, match="foreach"):
            torch.nn.utils.get_total_norm([x], foreach=True)
    assert runs_on_mps("add.Tensor") and not runs_on_mps("cudnn_convolution")


def test_a_nested_seed_does_not_replace_the_one_that_cuda_will_start_with(monkeypatch):
    """Until CUDA starts, torch keeps only the last seed that it was given."""
    seeds = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    torch.manual_seed(3)
    with seeded(7):
        with seeded(0):  # as when a pretrained model loads
            assert seeds[-1] == 0
        assert seeds[-1] == 7
    assert seeds[-1] == 3


@pytest.mark.parametrize(
    ("device", "chosen", "inside"), [("cuda", "none", "tf32"), ("cuda", "ieee", "ieee"), ("cpu", "none", "none")]
)
def test_tf32_is_on_for_cuda_unless_the_caller_chose(device, chosen, inside, request):
    matmul = torch.backends.cuda.matmul
    matmul.fp32_precision = chosen
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    with tf32(torch.device(device)):
        assert (matmul.fp32_precision, matmul.allow_tf32) == (inside, inside == "tf32")
    assert (matmul.fp32_precision, matmul.allow_tf32) == (chosen, False)
    assert torch.get_float32_matmul_precision() == "highest"
