"""Trainers for Hugging Face's transformers that store no activations.

`Trainer` and `Seq2SeqTrainer` follow a loss, and `ESTrainer` follows a reward on generated text.
This package needs fwdgrad's extra, `transformers`.
"""

from fwdgrad.transformers._es_config import ESConfig
from fwdgrad.transformers._es_trainer import ESTrainer
from fwdgrad.transformers._trainer import Seq2SeqTrainer, Trainer

__all__ = ["ESConfig", "ESTrainer", "Seq2SeqTrainer", "Trainer"]
