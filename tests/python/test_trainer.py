"""`fwdgrad.transformers.Trainer` and the lean step, on tiny models with random weights."""

import math

import peft
import pytest
import torch
import transformers

import fwdgrad
from fwdgrad import _recipes
from fwdgrad._recipes import RECIPES
from fwdgrad.transformers import Seq2SeqTrainer, Trainer
from support import flat

SIZES = {"vocab_size": 12, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
SEQUENCES = (torch.arange(16).unsqueeze(1) + torch.arange(8)) % 11 + 1


def gpt2():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_positions=32))


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=24))


def llama_with_lora(**more):
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules="all-linear", **more))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "dropout_rate": 0}
    config = transformers.T5Config(vocab_size=12, num_heads=4, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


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


DEFAULT_RATE = transformers.TrainingArguments.learning_rate


def head_alone():
    model = bert_classifier()
    model.bert.requires_grad_(False)
    return model


def with_default_lora(make, task):
    return lambda: peft.get_peft_model(make(), peft.LoraConfig(task_type=task))


@pytest.mark.parametrize(
    ("make", "method", "trained"),
    [
        (gpt2, "head-bp", ["c_proj"]),
        (t5, "head-bp", ["wo"]),
        (lambda: llama_with_lora(modules_to_save=["lm_head"]), "head-bp", ["lora_B", "lm_head"]),
        (head_alone, None, ["classifier"]),
        (with_default_lora(bert_classifier, "SEQ_CLS"), None, ["classifier"]),
        (with_default_lora(llama, "CAUSAL_LM"), "so causal credit", ["q_proj.lora_B"]),
        (with_default_lora(t5, "SEQ_2_SEQ_LM"), "so mezo", ["lora_B"]),
    ],
)
def test_the_defaults_train_ordinary_set_ups_and_say_how(tmp_path, caplog, make, method, trained):
    model = make()
    data = examples(classify=hasattr(model, "classifier"))
    before = {name: each.detach().clone() for name, each in model.named_parameters()}
    trainer = trainer_of(model, tmp_path, data=data, learning_rate=DEFAULT_RATE, max_steps=12)
    first = trainer.evaluate()["eval_loss"]
    assert "epoch" in trainer.train().metrics
    assert trainer.evaluate()["eval_loss"] < first
    (message,) = [each.message for each in caplog.records if each.name == "fwdgrad.transformers"]
    summary, listed, idle = message.splitlines()
    assert f"{method or ''} trains at a rate of" in summary
    assert all(part in listed for part in trained)
    for name, each in model.named_parameters():
        if each.requires_grad:
            pattern = ".".join("*" if part.isdigit() else part for part in name.split("."))
            assert pattern in (idle if torch.equal(each, before[name]) else listed)


def test_own_credit_moves_only_the_later_feed_forward_outputs_of_a_large_model(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(_recipes, "_MANY_OUTPUTS", 100)
    model, start = llama(), llama().state_dict()
    trainer_of(model, tmp_path, "own-credit", max_steps=2, weight_decay=0.1).train()
    moved = [name for name, each in model.named_parameters() if not each.equal(start[name])]
    assert moved == ["model.layers.1.mlp.down_proj.weight"]
    assert all(each.requires_grad for each in model.parameters())


def test_the_default_rate_and_its_fall_are_the_commands(tmp_path):
    recipe = RECIPES["head-bp"]
    trainer = trainer_of(gpt2(), tmp_path, learning_rate=DEFAULT_RATE, max_steps=2, logging_steps=1)
    trainer.train()
    first = recipe.default_rate(gpt2(), lora=False)
    logged = [entry["learning_rate"] for entry in trainer.state.log_history[:2]]
    assert logged == pytest.approx([first, first * recipe.decay(1) / 2])


def test_a_saved_output_layer_beside_adapters_gets_a_far_lower_rate(tmp_path):
    model = llama_with_lora(modules_to_save=["lm_head"])
    head, adapter = (
        trainer_of(model, tmp_path, learning_rate=DEFAULT_RATE).create_optimizer().param_groups[:2]
    )
    assert "lm_head" in head["param_names"][0]
    assert head["lr"] < adapter["lr"] / 100


def test_the_seq2seq_trainer_takes_lean_steps_and_generates(tmp_path):
    arguments = transformers.Seq2SeqTrainingArguments(
        tmp_path, max_steps=1, use_cpu=True, predict_with_generate=True
    )
    trainer = Seq2SeqTrainer(t5(), arguments, train_dataset=examples())
    trainer.train()
    assert isinstance(trainer.optimizer.optimizer, fwdgrad.optim.LeanES)
    assert trainer.predict(examples()).predictions.dtype.kind == "i"  # Tokens, and not logits.


@pytest.mark.parametrize("labels", [0, 2])
def test_accumulated_batches_share_a_step_by_their_labels(tmp_path, labels):
    data = examples()[:2]
    data[0]["labels"][: 8 - labels] = -100

    def move(data):
        model = llama().double()
        split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(data)}
        trainer_of(model, tmp_path, data=data, max_steps=1, learning_rate=1e-7, **split).train()
        return flat(model.parameters()) - flat(llama().parameters())

    expected = (labels * move(data[:1]) + 6 * move(data[1:])) / (labels + 6)
    assert (move(data) - expected).norm() < 1e-3 * expected.norm()


class Wrapped(torch.nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.inner, self.scale = llama(), scale

    def forward(self, input_ids, labels=None):
        outputs = self.inner(input_ids=input_ids, labels=labels)
        if labels is not None:
            outputs.loss = self.scale * outputs.loss
        return outputs


def bart_decoder():
    """Its labels come shifted."""
    torch.manual_seed(0)
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "dropout": 0.0}
    config = transformers.BartConfig(vocab_size=12, decoder_ffn_dim=24, init_std=0.2, **sizes)
    return transformers.BartForCausalLM(config)


@pytest.mark.parametrize(
    ("make", "more"), [(Wrapped, {}), (bart_decoder, {}), (llama, {"shift_labels": SEQUENCES[3]})]
)
def test_own_credit_trains_on_the_models_own_loss(tmp_path, make, more):
    data = [example | more for example in examples()]
    trainer = trainer_of(
        make(), tmp_path, "own-credit", data, max_steps=1, remove_unused_columns=False
    )
    stock = transformers.Trainer(make(), trainer.args, train_dataset=data)
    assert trainer.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-5)


def test_own_credit_refuses_a_model_with_another_loss(tmp_path):
    with pytest.raises(ValueError, match="is neither"):
        trainer_of(Wrapped(scale=2), tmp_path, "own-credit").train()


def test_a_loss_that_says_it_is_a_mean_is_averaged_over_the_batches(tmp_path):
    trainer = trainer_of(
        llama(), tmp_path, "mezo", max_steps=1, learning_rate=0, gradient_accumulation_steps=2
    )
    expected = trainer.evaluate()["eval_loss"]
    trainer.loss_is_scaled_for_ga = False
    trainer.compute_loss = lambda model, inputs, **_: model(**inputs).loss
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-3)


def test_divergence_is_logged_as_nan(tmp_path):
    trainer = trainer_of(
        llama(), tmp_path, "mezo", learning_rate=1e38, max_steps=4, logging_steps=1
    )
    assert math.isnan(trainer.train().metrics["train_loss"])
    losses = [entry["loss"] for entry in trainer.state.log_history[:4]]
    assert math.isfinite(losses[0])
    assert math.isnan(losses[-1])


@pytest.mark.parametrize(
    ("make", "method"),
    [(gpt2, "head-bp"), (gpt2, "own-credit"), (with_default_lora(llama, "CAUSAL_LM"), "head-bp")],
)
def test_it_resumes_from_a_checkpoint_exactly(tmp_path, monkeypatch, make, method):
    monkeypatch.setattr(_recipes, "_MANY_OUTPUTS", 100)  # So own credit spares some layers.
    whole, resumed = make(), make()
    arguments = {"max_steps": 5, "learning_rate": DEFAULT_RATE}
    trainer_of(whole, tmp_path, method, save_steps=3, **arguments).train()
    trainer = trainer_of(resumed, tmp_path / "again", method, **arguments)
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


def test_a_loss_of_your_own_gets_the_number_of_labels(tmp_path):
    def summed(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].flatten(0, 1)
        total = torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")
        return total / num_items_in_batch

    losses = []
    for function in (None, summed):
        trainer = trainer_of(gpt2(), tmp_path, max_steps=2, gradient_accumulation_steps=2)
        trainer.compute_loss_func = function
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def guess_and_gradient(model):
    """Returns both for each matrix that the residual guess moves."""
    model.double().eval()
    named = {name: weight for name, weight in model.named_parameters() if weight.dim() == 2}
    guess = fwdgrad.HeadBackpropGuess()
    options = {"perturb": "activations", "guess": guess, "guess_use": fwdgrad.GuessAlone()}

    def loss():
        return model(input_ids=SEQUENCES, labels=SEQUENCES).loss

    guesses = fwdgrad.Estimator(named, **options).estimate(loss).gradients
    gradients = torch.autograd.grad(loss(), list(named.values()))
    pairs = dict(zip(named, zip(guesses, gradients, strict=True), strict=True))
    return {name: pair for name, pair in pairs.items() if pair[0].any()}


def test_the_residual_guess_follows_a_branch_through_a_norm_with_negative_gains():
    torch.manual_seed(0)
    model = transformers.Olmo2ForCausalLM(transformers.Olmo2Config(**SIZES, intermediate_size=24))
    model.model.layers[1].post_feedforward_layernorm.weight.data[::2] = -1
    found = guess_and_gradient(model)
    assert {name.split(".")[-2] for name in found} == {"o_proj", "down_proj", "lm_head"}
    guess, gradient = found["model.layers.1.mlp.down_proj.weight"]
    assert torch.cosine_similarity(guess.flatten(), gradient.flatten(), 0) > 0.7


def test_the_residual_guess_takes_a_short_decoder_for_the_stream_and_not_for_the_head():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 4, "num_decoder_layers": 1}
    config = transformers.T5Config(vocab_size=12, num_heads=4, decoder_start_token_id=0, **sizes)
    found = guess_and_gradient(transformers.T5ForConditionalGeneration(config))
    assert sorted(name.split(".")[-2] for name in found if "block" in name) == ["o", "o", "wo"]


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
        model,
        lr=0.05,
        population=6,
        sigma=0.1,
        rank=1,
        rule=fwdgrad.StandardisedLosses(),
    )
    for _ in range(6):
        optimizer.step(length)
    assert length() < before / 2
