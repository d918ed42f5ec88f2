"""A tiny chat model with random weights, whose tokens are letters, and a reward for it."""

import tokenizers
import torch
import transformers

TOKENS = ["?", "<s>", "</s>", "U", "A", *"abcdefg0127"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] | upper }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}A{% endif %}"
)
PROMPTS = [{"prompt": a + b * i, "good": "abcde"} for i, a in enumerate("abde") for b in "defg"]


def tokenizer():
    vocabulary = {token: number for number, token in enumerate(TOKENS)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    inner.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def model(family="llama", **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 96, "max_position_embeddings": 32, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(TOKENS), bos_token_id=1, eos_token_id=2, **sizes | more
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def save(folder, bits=None):
    """Writes the model and its tokenizer, and returns the folder's name."""
    model().save_pretrained(folder)
    if bits:
        from torchao import quantization

        kind = quantization.Int8WeightOnlyConfig(version=2)
        if bits == 4:
            kind = quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32))
        config = transformers.TorchAoConfig(kind)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config
        )
        loaded.save_pretrained(folder := folder / "quantised")
    tokenizer().save_pretrained(folder)
    return str(folder)


def count_letters(completions, good, **_):
    return [sum(map(text.count, each)) for text, each in zip(completions, good, strict=True)]
