"""`fwdgrad.transformers.Trainer` and the lean step, on tiny models with random weights."""

import peft
import pytest
import torch
import transformers

import fwdgrad
from fwdgrad.transformers import Trainer
from support import flat

SIZES = {"vocab_size": 12, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
SEQUENCES = (torch.arange(16).unsqueeze(1) + torch.arange(8)) % 11 + 1


def gpt2():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_positions=32))


def llama_with_lora():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=24))
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))


def bert_classifier():
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, intermediate_size=24)
    return transformers.BertForSequenceClassification(config)


def examples(classify=False):
    """The first two tokens are a prompt, which has no labels."""
    prompt = torch.arange(8) < 2
    return [
        {"input_ids": ids, "labels": ids[0] % 2 if classify else ids.masked_fill(prompt, -100)}
        for ids in SEQUENCES
    ]


def trainer_of(model, folder, method="head-bp", data=None, **arguments):
    defaults = {"learning_rate": 3e-3, "max_steps": 30, "use_cpu": True, "disable_tqdm": True}
    settings = transformers.TrainingArguments(folder, **defaults | arguments)
    data = data or examples()
    return Trainer(model, settings, train_dataset=data, eval_dataset=data, method=method)


@pytest.mark.parametrize(
    ("make", "method", "arguments"),
    [
        (gpt2, "head-bp", {}),
        (gpt2, "head-bp", {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}),
        (gpt2, "head-bp", {"bf16": True}),
        (gpt2, "own-credit", {"weight_decay": 0.1}),
        (gpt2, "own-credit", {"bf16": True}),
        (gpt2, "mezo", {"learning_rate": 1e-3}),
        (gpt2, "fzoo", {}),
        (llama_with_lora, "head-bp", {}),
        (llama_with_lora, "own-credit", {}),
        (bert_classifier, "head-bp", {}),
        (bert_classifier, "own-credit", {}),
    ],
)
def test_it_trains_logs_and_evaluates_with_no_grad(tmp_path, make, method, arguments):
    model = make()
    data = examples(classify=make is bert_classifier)
    trainer = trainer_of(model, tmp_path, method, data, logging_steps=1, **arguments)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(logs) == 30
    assert logs[0]["loss"] == pytest.approx(before, rel=0.3)
    assert logs[-1]["learning_rate"] < logs[0]["learning_rate"]
    assert "grad_norm" not in logs[0]
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("method", ["head-bp", "own-credit"])
def test_it_resumes_from_a_checkpoint_exactly(tmp_path, method):
    whole, resumed = gpt2(), gpt2()
    trainer_of(whole, tmp_path, method, max_steps=5, save_steps=3).train()
    trainer = trainer_of(resumed, tmp_path / "again", method, max_steps=5)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert torch.equal(flat(resumed.parameters()), flat(whole.parameters()))


def test_it_refuses_what_it_cannot_do(tmp_path):
    with pytest.raises(ValueError, match="method must be one of"):
        trainer_of(gpt2(), tmp_path, "bp")
    with pytest.raises(ValueError, match="no other loss"):
        trainer_of(gpt2(), tmp_path, "own-credit", label_smoothing_factor=0.1)
    model = gpt2()
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    with pytest.raises(ValueError, match="its own optimiser"):
        Trainer(model, arguments, optimizers=(torch.optim.SGD(model.parameters()), None))


def test_causal_credit_is_unbiased_on_gpt2_and_own_credit_is_not():
    model = gpt2().double().eval()
    labels = SEQUENCES[:2].roll(-1, 1)
    objective = fwdgrad.Objective.cross_entropy(lambda: model(SEQUENCES[:2]).logits, labels)
    for credit in (fwdgrad.CausalCredit(), fwdgrad.OwnCredit()):
        options = {"perturb": "activations", "credit": credit, "population": 200}
        estimator = fwdgrad.Estimator([model.transformer.h[0].attn.c_attn.weight], **options)
        bias = fwdgrad.diagnose(estimator, objective, samples=40).squared_bias
        assert (bias.value < 5 * bias.standard_error) == fwdgrad.is_unbiased(**options)


def test_the_lean_step_learns_from_the_length_of_generated_text():
    model = gpt2().eval()

    def length():
        text = model.generate(SEQUENCES[:, :2], max_new_tokens=6, do_sample=False, pad_token_id=0)
        return text[:, 2:].ne(0).sum(1).float().mean().item()

    before = length()
    optimizer = fwdgrad.optim.LeanES(
        model, lr=0.05, population=6, sigma=0.1, rank=1, rule=fwdgrad.StandardisedLosses()
    )
    for _ in range(6):
        optimizer.step(length)
    assert length() < before / 2
