"""Files that release 0.2 saved must go on loading, and a seed must give the steps that it gave."""

import functools
from pathlib import Path

import pytest
import torch

from released import finetuning, state_dicts, steps
from released.values import assert_same_sketch

RELEASED = Path(__file__).parents[1] / "released" / "0.2.0"


@functools.cache
def stored(file):
    return torch.load(RELEASED / file, weights_only=True)


@pytest.mark.parametrize("name", stored("steps.pt"))
def test_a_seed_gives_the_steps_that_it_gave_in_release_0_2(name):
    # Processors round products in bfloat16 differently. All other cases compute in float64.
    tolerance = 0.1 if name.endswith("bfloat16 layers") else 1e-8
    assert_same_sketch(steps.CASES[name](), stored("steps.pt")[name], tolerance)


@pytest.mark.parametrize("name", stored("state_dicts.pt"))
def test_a_state_dict_of_release_0_2_goes_on_as_it_did_there(name):
    released = stored("state_dicts.pt")[name]
    when_saved, later = released["values"]
    problem = state_dicts.Problem()
    run = state_dicts.CASES[name](problem, 2)  # The stored run had the seed 1.
    problem.set_weights(when_saved[: len(problem.weights())])
    run.saved.load_state_dict(released["state_dict"])

    values = state_dicts.values_now_and_later(problem, run)
    assert (values - released["values"]).abs().max() < 1e-9 * (later - when_saved).abs().max()


@pytest.mark.parametrize("name", stored("finetune/resumed.pt"))
def test_a_finetuning_folder_of_release_0_2_resumes_as_it_did_there(name, tmp_path):
    released = stored("finetune/resumed.pt")[name]
    resumed = finetuning.resume(RELEASED / "finetune", name, tmp_path)
    # The command computes in float32, and ES divides its rounding by a sigma as small as 1e-4.
    assert_same_sketch(resumed["changes"], released["changes"], 0.03)
    assert resumed["losses"] == pytest.approx(released["losses"], rel=1e-3)
