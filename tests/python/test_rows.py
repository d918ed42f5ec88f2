"""With members as rows, each row's result is that of its candidate formed whole."""

import peft
import pytest
import torch
import transformers
from torch import nn

import fwdgrad
from fwdgrad.optim import LeanES
from support import flat

MEMBERS = [3, 0, 1, 5, 3]


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config)


def llama():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def formed_whole(model, candidates, index, run):
    """Returns `run()` while the model's own parameters hold one candidate."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before = [parameter.data for parameter in trained]
    for parameter, values in zip(trained, candidates[index], strict=True):
        parameter.data = values
    with torch.no_grad():
        result = run()
    for parameter, values in zip(trained, before, strict=True):
        parameter.data = values
    return result


def assert_rows_are_candidates(model, candidates, run, members=MEMBERS, tolerance=1e-9):
    with candidates.by_rows(members):
        rows = run()
    for row, member in enumerate(members):
        expected = formed_whole(model, candidates, member, run)[row]
        torch.testing.assert_close(rows[row], expected, atol=tolerance, rtol=0)
    with torch.no_grad():
        assert not torch.equal(rows, run())


def left_padded(length):
    lengths = torch.tensor([[length], [2], [3], [length], [1]])
    mask = (torch.arange(length).flip(0) < lengths).long()
    return {"input_ids": torch.randint(3, 50, mask.shape) * mask, "attention_mask": mask}


# With as many tokens as rows, no dimension can be told from its size.
@pytest.mark.parametrize("length", [len(MEMBERS), 7])
@pytest.mark.parametrize("make", [gpt2, llama, lora])
def test_rows_generate_and_score_as_their_candidates_do(make, length):
    torch.manual_seed(0)
    model, prompts = make().double().eval(), left_padded(length)
    candidates = LeanES(model, 0.1, population=3, rank=2, sigma=0.5 if make is lora else 0.05).ask()

    def generate():
        return model.generate(**prompts, min_new_tokens=6, max_new_tokens=6, pad_token_id=0)

    def losses():
        logits = model(**prompts).logits.transpose(1, 2)
        each = nn.functional.cross_entropy(logits, prompts["input_ids"], reduction="none")
        return (each * prompts["attention_mask"]).sum(1)

    assert_rows_are_candidates(model, candidates, generate)
    assert_rows_are_candidates(model, candidates, losses, tolerance=1e-5)


@pytest.mark.parametrize("rows", [2, 5, 16])
def test_rows_are_followed_through_a_padding_mask(rows):
    # With noise on no earlier layer, only the mask carries the rows into the first attention.
    torch.manual_seed(0)
    model, prompts = llama().double().eval(), left_padded(len(MEMBERS))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("o_proj" in name)
    # The rotary frequencies and the frozen weights, which the list lacks, have 2 and 16 rows.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    candidates = LeanES(trained, 0.1, population=3, rank=1, sigma=0.05).ask()
    batch = {name: values[torch.arange(rows) % 5] for name, values in prompts.items()}
    members = [row % 6 for row in range(rows)]
    assert_rows_are_candidates(model, candidates, lambda: model(**batch).logits, members, 1e-7)


def test_rows_follow_a_static_cache_and_sampling():
    torch.manual_seed(0)
    model, prompts = llama().double().eval(), left_padded(5)
    candidates = LeanES(model, 0.1, population=3, rank=1, sigma=0.05).ask()

    def generate():
        torch.manual_seed(1)
        settings = {"do_sample": True, "top_k": 9, "top_p": 0.9, "cache_implementation": "static"}
        return model.generate(**prompts, **settings, max_new_tokens=4, pad_token_id=0)

    assert_rows_are_candidates(model, candidates, generate)


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.tolist])
def test_a_batch_may_be_made_inside(convert):
    layer, values = nn.Linear(3, 2).double(), convert(torch.randn(len(MEMBERS), 3).double())
    candidates = LeanES(layer, 0.1, population=4, rank=1, sigma=0.5).ask()
    assert_rows_are_candidates(
        layer, candidates, lambda: layer(torch.tensor(values, dtype=torch.float64))
    )


def test_rows_may_be_repeated_inside():
    torch.manual_seed(0)
    model, prompts = lora().double().eval(), torch.randint(3, 50, (2, 4))
    candidates = LeanES(model, 0.1, population=2, rank=1, sigma=0.5).ask()

    def generate():
        torch.manual_seed(1)
        settings = {"do_sample": True, "num_return_sequences": 2, "output_logits": True}
        output = model.generate(prompts, **settings, max_new_tokens=3, return_dict_in_generate=True)
        return output.logits[0]

    assert_rows_are_candidates(model, candidates, generate, [0, 1, 2, 3], tolerance=1e-5)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2)
        self.recurrent = nn.LSTM(4, 3, num_layers=5)
        self.cell = nn.GRUCell(3, 3)

    def forward(self, inputs):
        steps = inputs.transpose(0, 1)
        return self.cell(self.recurrent(self.attention(steps, steps, steps)[0])[0][-1])


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)


def convolutions():
    return nn.Sequential(
        nn.Conv1d(5, 4, 2),
        nn.GroupNorm(2, 4),
        nn.Conv1d(4, 4, 2, groups=2),
        nn.Hardswish(),
        nn.BatchNorm1d(4),
        nn.Flatten(),
    )


@pytest.mark.parametrize("members", [MEMBERS, [2]])
@pytest.mark.parametrize("make", [TimeFirst, encoder, convolutions])
def test_rows_are_followed_through_stock_modules(make, members):
    torch.manual_seed(0)
    model, inputs = make().double().eval(), torch.randn(len(members), 5, 4).double()
    # Candidate 5 is the centre.
    probe = fwdgrad.OneSided(sigma=0.1)
    candidates = fwdgrad.Estimator(model, population=5, rank=2, probe=probe).ask()
    with torch.inference_mode():
        assert_rows_are_candidates(model, candidates, lambda: model(inputs), members)


def test_rows_of_16_bits_keep_a_small_offset():
    torch.manual_seed(0)
    layer, inputs = nn.Linear(64, 64).bfloat16(), torch.randn(2, 9, 64).bfloat16()
    candidates = LeanES(layer, 0.1, rank=1, sigma=0.05).ask()
    with candidates.by_rows([0, 1]):
        rows = layer(inputs)
    exact = nn.Linear(64, 64)
    exact.load_state_dict(layer.state_dict())
    wide = LeanES(exact, 0.1, rank=1, sigma=0.05).ask()
    with wide.by_rows([0, 1]):
        torch.testing.assert_close(rows.float(), exact(inputs.float()), atol=0.04, rtol=0)


def test_telling_the_losses_of_rows_takes_the_step_of_a_closure():
    torch.manual_seed(0)
    inputs = torch.randint(0, 6, (1, 5))
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(nn.Sequential(nn.Embedding(7, 4, padding_idx=6), nn.Linear(4, 2)).double())
    stepped, told = (LeanES(model, 0.1, population=3, rank=1) for model in models)
    stepped.step(lambda: models[0](inputs).sin().sum())
    candidates = told.ask()
    with candidates.by_rows(range(len(candidates))):
        losses = models[1](inputs.expand(len(candidates), -1)).sin().sum((1, 2))
    told.tell(candidates, losses)
    torch.testing.assert_close(flat(models[1].parameters()), flat(models[0].parameters()))
    assert not models[1][0].weight[6].any()


def time_first_copy(inputs):
    copy = torch.zeros(3, 3)
    for time in range(3):
        copy[time] = inputs[:, time]
    return copy


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda layer, x: layer(x[torch.tensor([1, 0, 2])]), "cannot be traced"),
        (lambda layer, x: layer(layer(x).flip(0)), "cannot be traced"),
        (lambda layer, x: layer(layer(x) - layer(x).mean(0)), "cannot be traced"),
        (lambda layer, x: layer(layer(x) + layer(x).t()), "cannot be traced"),
        (lambda layer, x: layer(x.t()), "mixes the rows"),
        (lambda layer, x: layer(x.t().data), "mixes the rows"),
        (lambda layer, x: layer(torch.from_numpy(x.flip(0).numpy())), "cannot be traced"),
        (lambda layer, x: layer(time_first_copy(x)), "mixes the rows"),
        # Sizes that happen to be that of the batch must not be taken for it.
        (lambda layer, x: x @ layer(torch.eye(3)).t(), "cannot be traced"),
        (lambda layer, x: x[:, None] + layer(torch.ones(3, 3)), "cannot be traced"),
        (lambda layer, x: x + layer(torch.ones(1, 3))[0], "cannot be traced"),
        (lambda layer, x: layer(torch.ones(1, 3)), "never meets the batch"),
        (lambda layer, x: torch.vmap(layer)(x), "torch.func"),
        (lambda layer, x: x @ layer.weight.exp(), "before it meets the batch"),
        (lambda layer, x: x @ layer.weight.data, "through its data"),
        (lambda layer, x: torch.einsum("bi,oi->bo", x, layer.weight), "aten::einsum"),
    ],
)
def test_a_layer_whose_rows_cannot_be_traced_is_refused_by_name(run, reason):
    layer, inputs = nn.Linear(3, 3), torch.randn(3, 3)
    candidates = LeanES(layer, 0.1, population=2, rank=1).ask()
    refusal = f"Candidates[.]by_rows: (weight|bias) cannot have a value for each row.*{reason}"
    with pytest.raises(ValueError, match=refusal), candidates.by_rows([0, 1, 2]):
        run(layer, inputs)
    assert torch.equal(layer(inputs), nn.functional.linear(inputs, layer.weight, layer.bias))


def test_rows_refuse_what_would_be_silently_wrong():
    layer = nn.Linear(3, 2)
    with pytest.raises(ValueError, match="`rank`"), LeanES(layer, 0.1).ask().by_rows([0]):
        pass
    candidates = fwdgrad.Estimator(layer, method="es", rank=1).ask()
    with pytest.raises(IndexError, match="from 0 to 1"), candidates.by_rows([2]):
        pass
    with pytest.raises(ValueError, match="ran unperturbed"), candidates.by_rows([0, 1]):
        pass
    with pytest.raises(ValueError, match="2 rows"), candidates.by_rows([0, 1]):
        layer(torch.ones(4, 3))
    other = LeanES(nn.Linear(3, 2), 0.1, rank=1).ask()
    with pytest.raises(ValueError, match="Leave it first"), candidates.by_rows([0, 1]):
        other.by_rows([0, 1]).__enter__()
    layer.bias.data.add_(1)
    with pytest.raises(ValueError, match="changed since"), candidates.by_rows([0, 1]):
        pass


def test_lean_candidates_refuse_weights_that_have_moved():
    layer = nn.Linear(3, 2)
    candidates = LeanES(layer, 0.1, rank=1).ask()
    layer.load_state_dict(nn.Linear(3, 2).state_dict())
    with pytest.raises(ValueError, match="the weights have changed"):
        candidates[0]
