"""What each process runs for test_rewards.py. It saves its weights and the replies it scored."""

import os
import sys

import torch

import letters
from fwdgrad.transformers import ESConfig, ESTrainer


def train(folder, **settings):
    """Returns the weights, the held-out reward and the number of replies that were scored here."""
    replies = []

    def reward(completions, **keywords):
        replies.extend(completions)
        return letters.count_letters(completions, **keywords)

    model = letters.model().double()
    arguments = ESConfig(folder, max_steps=3, max_completion_length=4, use_cpu=True, **settings)
    data = letters.PROMPTS
    trainer = ESTrainer(model, reward, arguments, data, data[:5], letters.tokenizer())
    trainer.train()
    assert not any(
        isinstance(part, torch.nn.parallel.DistributedDataParallel)
        for part in trainer.model_wrapped.modules()
    )
    return model.state_dict(), len(replies), trainer.evaluate()["eval_reward"]


if __name__ == "__main__":
    results = train(sys.argv[1], per_device_train_batch_size=24, ddp_backend="gloo")
    torch.save(results, f"{sys.argv[1]}/rank{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
