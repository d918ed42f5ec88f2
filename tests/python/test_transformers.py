"""Slopes equal backprop's on unmodified models from transformers, with random weights."""

import peft
import pytest
import torch
import transformers

import fwdgrad
from support import FG, assert_slopes_are_backprops, backprop, flat

TEXT = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def tokens():
    """Three sequences, of which two are padded on the right."""
    ids = torch.randint(3, 50, (3, 7))
    mask = (torch.arange(7) < torch.tensor([[7], [5], [3]])).long()
    labels = ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}


def images():
    return {
        "pixel_values": torch.randn(4, 3, 16, 16).double(),
        "labels": torch.tensor([0, 1, 2, 1]),
    }


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=2, n_head=4, n_positions=8, bos_token_id=1, eos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config), tokens()


def llama():
    config = transformers.LlamaConfig(**TEXT, num_key_value_heads=2, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    return model, tokens()


def t5():
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=4
    )
    config.decoder_start_token_id = 0
    config.feed_forward_proj, config.dense_act_fn = "gelu", "gelu"
    return transformers.T5ForConditionalGeneration(config), tokens()


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**TEXT)), tokens()


def vit():
    sizes = {name: size for name, size in TEXT.items() if name != "vocab_size"}
    config = transformers.ViTConfig(**sizes, image_size=16, patch_size=8, num_labels=3)
    return transformers.ViTForImageClassification(config), images()


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3
    )
    return transformers.ResNetForImageClassification(config), images()


def mixtral():
    config = transformers.MixtralConfig(
        **TEXT, num_key_value_heads=2, num_local_experts=4, num_experts_per_tok=2
    )
    return transformers.MixtralForCausalLM(config), tokens()


def lora():
    model, batch = llama()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config), batch


def checkpointed_lora():
    model, batch = lora()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()
    return model, batch


MODELS = [gpt2, llama, t5, bert, vit, resnet, mixtral, lora, checkpointed_lora]
# The experts' shares of the batch differ between members. Older checkpointing calls a Function.
MAY_LOOP = [mixtral, checkpointed_lora] if torch.__version__ < "2.14" else [mixtral]


def prepared(make, dtype):
    torch.manual_seed(0)
    model, batch = make()
    batch = {k: v.to(dtype) if v.is_floating_point() else v for k, v in batch.items()}
    return model.to(dtype).train(), lambda: model(**batch).loss


@pytest.mark.filterwarnings("ignore::fwdgrad.FallbackWarning")
@pytest.mark.parametrize("make", MODELS)
def test_fg_slopes_equal_backprops(make):
    if make is checkpointed_lora and make in MAY_LOOP:
        pytest.skip("That Function has no jvp, so FG refuses it.")
    model, loss = prepared(make, torch.float32)
    estimate = assert_slopes_are_backprops(model, loss, FG, tolerance=1e-4)
    assert not estimate.looped or make in MAY_LOOP


@pytest.mark.filterwarnings("ignore::fwdgrad.FallbackWarning")
@pytest.mark.parametrize("make", MODELS)
def test_es_slopes_equal_backprops(make):
    # These models take their loss and their norms in float32 whatever their weights are. Over a
    # difference of 2e-4 that rounding is about 0.001, beside slopes of 0.1 to 10.
    model, loss = prepared(make, torch.float32 if make is mixtral else torch.float64)
    sigma = 1e-6 if make in (resnet, vit) else 1e-4
    estimate = assert_slopes_are_backprops(model, loss, fwdgrad.Antithetic(sigma), tolerance=0.02)
    assert not estimate.looped or make in MAY_LOOP


@pytest.mark.filterwarnings("ignore::fwdgrad.FallbackWarning")
@pytest.mark.parametrize("make", [gpt2, llama, t5, bert, vit, resnet, mixtral, lora])
def test_low_rank_offsets_give_backprops_slopes(make):
    model, loss = prepared(make, torch.float32)
    estimate = assert_slopes_are_backprops(model, loss, FG, tolerance=1e-4, rank=2)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    formed = [p for p, why in zip(trainable, estimate.dense_reasons, strict=True) if why]
    # ViT adds its class token and its positions, and Mixtral keeps its experts in one tensor.
    assert all(parameter.dim() == 1 for parameter in formed) or make in (vit, mixtral)


@pytest.mark.parametrize("make", [gpt2, llama, lora])
def test_lean_es_with_a_rank_measures_backprops_slopes(make):
    model, loss = prepared(make, torch.float64)
    model.eval()
    options = {"population": 3, "probe": fwdgrad.Antithetic(1e-4), "rank": 1}
    expected = fwdgrad.Estimator(model, **options).directions().project(backprop(model, loss))
    estimate = fwdgrad.optim.LeanES(model, lr=0.01, **options).descend(loss)
    assert (estimate.slopes - expected).norm() < 0.02 * expected.norm()
    assert "" in estimate.dense_reasons


@pytest.mark.parametrize("make", [gpt2, llama, bert])
def test_the_reduced_draw_keeps_the_law_of_the_estimate(make):
    torch.manual_seed(0)
    model, batch = make()
    first = {name: values[1:2, 2:] for name, values in batch.items()}
    estimator = fwdgrad.Estimator(model.double(), population=64)

    def loss():
        return model(**first).loss

    reasons = estimator.estimate(loss).dense_reasons
    assert reasons.count("") >= 8
    found = fwdgrad.diagnose(estimator, loss, samples=40)
    assert abs(found.gain.value - 1) < 5 * found.gain.standard_error
    assert abs(found.variance.value - found.predicted_variance) < 5 * found.variance.standard_error


def test_a_resnets_running_statistics_advance_as_in_one_pass():
    (probed, probed_loss), (plain, plain_loss) = (prepared(resnet, torch.float64) for _ in range(2))
    fwdgrad.Estimator(probed, method="es", population=4, chunk_size=2).estimate(probed_loss)
    plain_loss()
    assert torch.equal(flat(probed.buffers()), flat(plain.buffers()))


def test_lean_es_moves_only_the_adapters_of_lora():
    model, loss = prepared(lora, torch.float32)
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    fwdgrad.optim.LeanES(model, lr=0.01, population=2).step(loss)
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, before[name]) == ("lora_" not in name)
