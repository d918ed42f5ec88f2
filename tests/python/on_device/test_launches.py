"""On a GPU, a small model's step costs what its kernels cost to launch."""

import pytest
import torch

import fwdgrad
from devices import count_launches

transformers = pytest.importorskip("transformers")


def launches(device, width, **options):
    """Returns those of inference and those of a lean step, on a Llama in bfloat16."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=width, num_attention_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16).eval()
    tokens = torch.arange(4).view(1, 4).to(device)

    def loss():
        return model(tokens, labels=tokens, use_cache=False).loss

    optimizer = fwdgrad.optim.LeanES(model, 1e-5, sigma=1e-2, **options)
    optimizer.step(loss)
    return count_launches(torch.no_grad()(loss)), count_launches(lambda: optimizer.step(loss))


@pytest.mark.parametrize(("rank", "most"), [(1, 3.5), (0, 5)])
def test_a_lean_step_launches_a_few_times_what_inference_does(device, rank, most):
    if device.type != "simulated":
        pytest.skip("only the simulated device counts its launches")
    inference, step = launches(device, 16, rank=rank)
    assert 2 * inference < step <= most * inference
    # A CPU would take each matrix of this width in several blocks.
    assert launches(device, 512, rank=rank) == (inference, step)
