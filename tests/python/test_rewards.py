"""`fwdgrad.transformers.ESTrainer`, on tiny models with random weights."""

import functools
import math
import sys

import datasets
import peft
import pytest
import torch
import transformers

import letters
import rewards_rank
from fwdgrad.transformers import ESConfig, ESTrainer
from fwdgrad.transformers._signs import Signs
from letters import PROMPTS, count_letters
from support import flat
from test_programs import python

LORA = functools.partial(peft.LoraConfig, r=4, target_modules="all-linear")


@pytest.fixture
def trainer_of(tmp_path):
    def make(model=None, reward=count_letters, data=PROMPTS, adapters=None, **settings):
        defaults = {"max_steps": 1, "max_completion_length": 4, "save_strategy": "no"}
        arguments = ESConfig(tmp_path, use_cpu=True, disable_tqdm=True, **defaults | settings)
        model = model or letters.model()
        tokenizer = None if isinstance(model, str) else letters.tokenizer()
        return ESTrainer(model, reward, arguments, data, data, tokenizer, peft_config=adapters)

    return make


def weights_of(trainer):
    return flat(trainer.model.parameters())


def assert_it_learns(trainer):
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    assert trainer.evaluate()["eval_reward"] > before + 0.5  # It starts near 2, of 4.


@pytest.mark.parametrize(
    ("family", "dtype", "settings", "moved"),
    [
        ("llama", torch.float32, {}, {"o_proj", "down_proj"}),
        ("gpt2", torch.float32, {}, {"c_proj"}),
        ("llama", torch.bfloat16, {"target_modules": ["all-linear"], "share_prompts": False}, None),
        ("llama", torch.float32, {"target_modules": ["down_proj"], "bf16": True}, {"down_proj"}),
    ],
)
def test_it_raises_the_reward_with_no_gradient(trainer_of, family, dtype, settings, moved):
    model, start = letters.model(family).to(dtype), letters.model(family).to(dtype).state_dict()
    assert_it_learns(trainer_of(model, max_steps=12, **settings))
    changed = {name for name, each in model.named_parameters() if not each.equal(start[name])}
    every_matrix = {name.split(".")[-2] for name in start if "_proj" in name}
    assert {name.split(".")[-2] for name in changed} == (moved or every_matrix)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_later_half_of_the_blocks_train_by_default(trainer_of):
    config = letters.model().config
    config.num_hidden_layers = 5
    moved = trainer_of(transformers.LlamaForCausalLM(config)).create_optimizer().moved
    assert [name.split(".")[2] for name in moved] == ["2", "2", "3", "3", "4", "4"]


@pytest.mark.parametrize("bits", [8, 4])
def test_it_trains_a_lora_on_a_quantised_model(trainer_of, tmp_path, bits):
    name = letters.save(tmp_path / "base", bits)
    assert_it_learns(trainer := trainer_of(name, adapters=LORA(), max_steps=12))
    assert all("lora_B" in name for name in trainer.optimizer.optimizer.moved)
    with pytest.raises(ValueError, match="adapters"):
        trainer_of(name)


def test_a_quantised_weight_with_an_output_for_each_row_is_not_taken_for_rows(trainer_of, tmp_path):
    width = letters.model().config.hidden_size
    name = letters.save(tmp_path / "base", 8)
    assert_it_learns(
        trainer_of(name, adapters=LORA(), max_steps=20, per_device_train_batch_size=width)
    )


@pytest.mark.parametrize("share_prompts", [False, True])
def test_a_step_follows_the_replies_of_members_that_are_formed_whole(trainer_of, share_prompts):
    seen = {}

    def reward(prompts, completion_ids, **_):
        seen.update(prompts=prompts, ids=completion_ids)
        return [sum(ids) for ids in completion_ids]

    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "share_prompts": share_prompts}
    data = [{"prompt": "a"}, {"prompt": "bdde"}]
    trainer = trainer_of(letters.model().double(), reward, data, **sizes)
    optimizer = trainer.create_optimizer()
    members = [weights[: len(optimizer.moved)] for weights in optimizer.ask()]
    start = flat(optimizer.moved.values())
    trainer.train()
    plain, member = letters.model().double(), letters.model().double()
    for weights, prompt, ids in zip(members, seen["prompts"], seen["ids"], strict=True):
        member.load_state_dict(dict(zip(optimizer.moved, weights, strict=True)), strict=False)
        tokens = letters.tokenizer().encode(prompt, return_tensors="pt")
        with torch.no_grad():
            cache = (plain if share_prompts else member)(tokens[:, :-1]).past_key_values
        reply = member.generate(tokens, past_key_values=cache, max_new_tokens=4, pad_token_id=2)
        assert reply[0, tokens.size(1) :].tolist() == ids

    pairs = torch.tensor([sum(ids) for ids in seen["ids"]]).double().view(4, 2)
    votes = (pairs - pairs.flip(1)).sign().flatten()
    # Sigma and the rate are shares of one size, and 4 pairs take the rate times sqrt(4 / 32).
    noise = torch.stack([flat(weights) - start for weights in members]) / 0.2
    expected = 0.3 * math.sqrt(4 / 32) * (votes / votes.std()) @ noise / 8
    assert expected.norm() > 0
    torch.testing.assert_close(flat(optimizer.moved.values()) - start, expected)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_ended_replies_leave_the_batch_and_change_no_other(trainer_of, family):
    def rollouts(**settings):
        replies, batches = [], []

        def reward(completion_ids, **_):
            replies.extend(completion_ids)
            return [len(ids) for ids in completion_ids]

        model = letters.model(family).double()
        model.generation_config.eos_token_id = [2, 5, 6, 7]
        model.register_forward_hook(lambda _, __, output: batches.append(len(output.logits)))
        trainer_of(model, reward, max_completion_length=20, sigma=0.5, **settings).train()
        return replies, batches[1:]

    replies, batches = rollouts()
    # Any setting that counts tokens keeps the batch whole.
    expected, whole = rollouts(generation_kwargs={"min_new_tokens": 0})
    assert replies == expected
    assert set(whole) == {64}
    assert len(set(batches)) > 1


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 3.0}])
def test_a_reply_does_not_depend_on_the_other_prompts(trainer_of, settings):
    """One prompt leaves room for a single token, and pads the others."""

    def rewards(data):
        model = letters.model("gpt2").double()
        model.generation_config.update(repetition_penalty=9.0, num_beams=2)
        trainer = trainer_of(
            model,
            lambda completion_ids, **_: [hash(tuple(ids)) % 10**6 for ids in completion_ids],
            max_completion_length=12,
            generation_kwargs=settings,
        )
        return trainer.predict(data).predictions.tolist()

    data = [*PROMPTS[::3], {"prompt": "a" * 30}]
    assert rewards(data) == [rewards([row])[0] for row in data]


def test_a_reward_may_change_its_arguments(trainer_of):
    def reward(prompts, completions, tests, **_):
        for prompt, completion in zip(prompts, completions, strict=True):
            prompt.extend(completion)
        return [len(prompt) + each.pop() for prompt, each in zip(prompts, tests, strict=True)]

    data = [{"prompt": [{"role": "user", "content": "a"}], "tests": [0, 10]}]
    (trainer := trainer_of(None, [reward, reward], data, max_steps=2, logging_steps=2)).train()
    log = trainer.state.log_history[0]
    assert (log["rewards/reward_0/mean"], log["rewards/reward_1/mean"]) == (12, 12)


def test_the_replies_that_do_not_fail_are_scored_together(trainer_of, caplog):
    def reward(prompts, **_):
        return [len(prompts) / (prompt != "a") for prompt in prompts]

    metrics = trainer_of(None, reward, [{"prompt": prompt} for prompt in "abde"]).evaluate()
    assert (metrics["eval_reward"], metrics["eval_frac_unscored"]) == (3, 0.25)
    assert "ZeroDivisionError" in caplog.text


def test_the_rate_warms_up(trainer_of):
    (trainer := trainer_of(max_steps=2, warmup_steps=4, logging_steps=1)).train()
    assert trainer.state.log_history[1]["learning_rate"] == pytest.approx(0.3 / 4 / (1 + 1 / 15))


@pytest.mark.parametrize("family", ["mixtral", "mamba", "falcon"])
def test_a_model_whose_rows_cannot_be_followed_is_refused(trainer_of, family):
    with pytest.raises(ValueError, match="mixtures of experts"):
        trainer_of(letters.model(family, num_key_value_heads=2)).train()


def test_rewards_are_called_and_summed_as_in_trl(trainer_of, caplog):
    seen = {}

    def first(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, tag):
        seen.update(prompt=prompts[0], reply=completions[0], ids=completion_ids, tag=tag[0])
        log_metric("own", trainer_state.global_step)
        log_extra("tag", tag)
        return [1.0] * len(prompts)

    async def second(completions, **_):
        return [None if row % 2 else 3 for row in range(len(completions))]

    chat = [{"role": "user", "content": "ab"}]
    data = datasets.Dataset.from_list([{"prompt": chat, "tag": 7}] * 4)
    settings = {"reward_weights": [2, 10], "max_steps": 2, "logging_steps": 1}
    trainer = trainer_of(None, [first, functools.partial(second)], data, **settings)
    trainer.train()
    text = letters.tokenizer().decode(seen["ids"][0], skip_special_tokens=True)
    assert (seen["prompt"], seen["tag"]) == (chat, 7)
    assert seen["reply"] == [{"role": "assistant", "content": text}]
    assert all(2 not in ids[:-1] and (len(ids) == 4 or ids[-1] == 2) for ids in seen["ids"])
    expected = {"reward": 17, "loss": -17, "rewards/first/mean": 1, "rewards/second/mean": 3}
    expected |= {"own": 1, "sigma": 0.2 / 1.1, "learning_rate": 0.3 / (1 + 1 / 15)}
    assert {key: trainer.state.log_history[1][key] for key in expected} == pytest.approx(expected)
    assert f"'ab' -> {text!r}, reward 32, tag 7" in caplog.text


def test_a_model_can_be_the_reward(trainer_of, tmp_path):
    config = letters.model().config
    config.num_labels, config.pad_token_id = 1, 0
    judge = transformers.LlamaForSequenceClassification(config)
    judge.save_pretrained(tmp_path / "judge")
    tokenizer = letters.tokenizer()
    tokenizer.save_pretrained(tmp_path / "judge")

    def one_at_a_time(prompts, completions, **_):
        texts = map(str.__add__, prompts, completions)
        rows = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        return [judge(torch.tensor([row])).logits.item() for row in rows]

    metrics = trainer_of(None, [str(tmp_path / "judge"), one_at_a_time]).evaluate()
    expected = metrics["eval_rewards/one_at_a_time/mean"]
    assert metrics["eval_rewards/judge/mean"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("adapters", [None, LORA])
def test_it_resumes_exactly_inside_a_later_epoch(trainer_of, tmp_path, adapters):
    def make(**more):
        return trainer_of(adapters=adapters and adapters(), max_steps=7, **more)

    (whole := make(save_strategy="steps", save_steps=5)).train()
    (resumed := make()).train(resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    assert torch.equal(weights_of(resumed), weights_of(whole))
    assert resumed.optimizer.optimizer.signs == whole.optimizer.optimizer.signs


def test_it_keeps_the_best_model_and_takes_a_stream(trainer_of):
    stream = datasets.Dataset.from_list(PROMPTS).to_iterable_dataset()
    strategies = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    settings = {"eval_steps": 1, "max_steps": 3, "load_best_model_at_end": True}
    (trainer := trainer_of(data=stream, **strategies, **settings)).train()
    rewards = [log["eval_reward"] for log in trainer.state.log_history if "eval_reward" in log]
    assert len(rewards) == 3
    assert trainer.predict(PROMPTS).predictions.mean() == pytest.approx(max(rewards))


def test_two_processes_and_accumulation_take_the_steps_of_one_batch(tmp_path):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    run = python(*launch, rewards_rank.__file__, tmp_path)
    assert run.returncode == 0, run.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    for calls in (1, 3):
        sizes = {"per_device_train_batch_size": 48 // calls, "gradient_accumulation_steps": calls}
        weights, replies, reward = rewards_rank.train(tmp_path, **sizes)
        torch.testing.assert_close((weights, replies // 2, reward), first)
    assert not torch.equal(flat(weights.values()), flat(letters.model().double().parameters()))


def test_a_reply_with_no_reward_costs_only_its_pair(trainer_of, caplog):
    def weights_after(failure):
        def reward(completions, **_):
            return [failure() if "a" in text else len(set(text)) for text in completions]

        (trainer := trainer_of(reward=reward, max_steps=2, logging_steps=1)).train()
        assert 0 < trainer.state.log_history[0]["frac_unscored"] < 1
        return weights_of(trainer)

    expected = weights_after(lambda: None)
    assert not torch.equal(expected, flat(letters.model().parameters()))
    for failure in (lambda: math.nan, lambda: math.inf, lambda: 1 / 0, sys.exit):
        assert torch.equal(weights_after(failure), expected)
    assert caplog.text.count("ZeroDivisionError") == 1


def test_a_reward_that_keeps_failing_stops_the_run_with_a_checkpoint(trainer_of, tmp_path, caplog):
    def reward(trainer_state, **keywords):
        if trainer_state.global_step >= 2:
            raise ConnectionError("the judge is down")
        return count_letters(**keywords)

    (broken := trainer_of(reward=reward, max_steps=50)).train()
    (short := trainer_of(max_steps=2)).train()
    assert torch.equal(weights_of(broken), weights_of(short))
    assert "Training stops" in caplog.text
    (mended := trainer_of(max_steps=14)).train(str(tmp_path / "checkpoint-12"))
    assert mended.state.global_step == 14


def test_tied_rewards_move_nothing_widen_the_noise_and_are_reported(trainer_of, caplog):
    def by_prompt(prompts, **_):
        return [len(prompt) / 7 for prompt in prompts]

    (trainer := trainer_of(reward=by_prompt, max_steps=11, logging_steps=1)).train()
    assert torch.equal(weights_of(trainer), flat(letters.model().parameters()))
    sigmas = [log["sigma"] for log in trainer.state.log_history[:11]]
    assert sigmas == pytest.approx([min(0.2 * 1.1**step, 0.5) for step in range(11)])
    assert caplog.text.count("have tied") == 1


@pytest.mark.parametrize("sign", [1, -1])
def test_members_are_compared_on_other_prompts(trainer_of, sign):
    """The reward is the member's number, or on one of the two prompts minus that."""

    def reward(factor, **_):
        return [row * each for row, each in enumerate(factor)]

    data = [{"prompt": "a", "factor": 1}, {"prompt": "b", "factor": sign}]
    settings = {"max_steps": 10, "max_completion_length": 1}
    (trainer := trainer_of(reward=reward, data=data, **settings)).train()
    assert trainer.state.log_history[0]["agreement"] == sign


@pytest.mark.parametrize(("agreeing", "messages"), [(16, 1), (20, 0)])
def test_rankings_that_agree_only_by_chance_are_reported(agreeing, messages):
    signs, said = Signs(), []
    for _ in range(4):
        signs.note_repeat(torch.ones(32), agreeing - 0.5 - torch.arange(32), said.append)
    assert len(said) == messages


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rate": 1e-6}, "suits GRPO"),
        ({"num_generations": 3}, "even"),
        ({"per_device_train_batch_size": 8}, "multiple of num_generations"),
        ({"per_device_train_batch_size": 2**40}, "up to 65,536"),
        ({"sigma": 1e-3}, "from 0.01"),
        ({"reward_weights": [1, 2]}, "2 entries, for 1"),
        ({"target_modules": "dense"}, "'dense', which is no trainable layer"),
        ({"generation_kwargs": {"max_new_tokens": 2}}, "must be without .*max_new_tokens"),
        ({"reward": lambda **_: [1.0]}, "a number for each reply"),
        ({"data": []}, "empty"),
        ({"data": [{"question": "a"}]}, "row 0 .* no column 'prompt'"),
        ({"data": [*PROMPTS, {"prompt": "a" * 40}]}, "row 16 .* the model takes 32"),
        ({"data": [{"prompt": [{"role": "user"}]}]}, "needs a 'role' and a 'content'"),
        ({"reward": lambda completions: 0}, "unexpected keyword"),
        ({"reward": lambda **_: 1.0}, "a number for each reply"),
    ],
)
def test_bad_input_is_refused_by_name(trainer_of, arguments, message):
    with pytest.raises(ValueError, match=f"^fwdgrad.transformers.ES.*{message}"):
        trainer_of(**arguments).train()
