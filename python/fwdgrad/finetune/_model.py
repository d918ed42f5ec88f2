"""Loading, recognising and saving the command's model."""

import hashlib
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils.peft_utils import find_adapter_config_file

from fwdgrad._recipes import positions_of
from fwdgrad.finetune._settings import Refusal, Settings, one_line


@torch.no_grad()
def _looks_ahead(model: torch.nn.Module) -> bool:
    """An encoder such as BERT loads as a causal model, and would learn to copy the next token."""
    one, other = (model(input_ids=torch.tensor([[0, last]])).logits[0] for last in (0, 1))
    change = (one - other).abs().amax(1)
    return bool(change[0] > 1e-4 * change[1])


def digest_of(model: torch.nn.Module) -> str:
    """Returns a hash of every thousandth weight, but for those of adapters."""
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if "lora_" not in name:
            digest.update(repr(weight.detach().dequantize().flatten()[::1000].tolist()).encode())
    return digest.hexdigest()


def load_model(settings: Settings, device: torch.device) -> tuple[Any, Any]:
    """Returns the model, with any adapters and with dropout off, and its tokenizer."""
    if settings.model.startswith((".", "/")) and not Path(settings.model).is_dir():
        raise Refusal(f"cannot load the model {settings.model}: there is no such folder.")
    try:
        if find_adapter_config_file(settings.model):
            raise ValueError("it is an adapter. Merge it first, with PEFT's merge_and_unload.")
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            settings.model, dtype=settings.dtype, output_loading_info=True, trust_remote_code=False
        )
        tokenizer = AutoTokenizer.from_pretrained(settings.model, trust_remote_code=False)
    except (ImportError, OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise Refusal(f"cannot load the model {settings.model}: {one_line(error)}") from None
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise Refusal(f"{settings.model} is no whole causal language model: it lacks {missing[0]}.")
    if not tokenizer.encode("a word", add_special_tokens=False):
        raise Refusal(f"{settings.model} has no tokenizer.")
    if _looks_ahead(model):
        raise Refusal(f"{settings.model} sees later tokens, so it is not a causal language model.")
    if settings.text and (positions := positions_of(model)) < settings.context:
        raise Refusal(f"--context is {settings.context}, but the model takes {positions} tokens.")
    if _is_quantised(model) and not settings.lora:
        raise Refusal(f"{settings.model} is quantised, so its own weights cannot move. Add --lora.")
    if settings.lora:
        torch.manual_seed(settings.seed)
        adapters = peft.LoraConfig(
            r=settings.lora,
            lora_alpha=2 * settings.lora,
            target_modules="all-linear",
            fan_in_fan_out=any(isinstance(part, Conv1D) for part in model.modules()),
        )
        return peft.get_peft_model(model, adapters).to(device).eval(), tokenizer
    return model.to(device).eval(), tokenizer


def _is_quantised(model: torch.nn.Module) -> bool:
    return bool(getattr(model, "is_quantized", False))


def save_model(model: Any, tokenizer: Any, folder: Path, *, merge: bool) -> None:  # noqa: ANN401
    """Writes it for `from_pretrained`, with any adapters merged. No step can follow a merge.

    Quantised weights would round a merge away, so then only the adapters are written. They name
    their base, which PEFT's `AutoPeftModelForCausalLM` loads with them.
    """
    if isinstance(model, peft.PeftModel) and _is_quantised(model):
        model.save_pretrained(str(folder), save_embedding_layers=False)
        (folder / "README.md").unlink()  # PEFT's blank model card would replace the user's own.
    else:
        if isinstance(model, peft.PeftModel):
            model = model.merge_and_unload() if merge else model.get_base_model()
        # transformers refuses to save some settings for generation that it has loaded itself.
        generation, model.generation_config = model.generation_config, GenerationConfig()
        model.save_pretrained(folder)
        model.generation_config = generation
        generation.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
