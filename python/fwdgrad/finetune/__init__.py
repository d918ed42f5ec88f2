"""Fine-tunes a causal language model on text, on chats or on a reward.

    python -m fwdgrad.finetune --model distilbert/distilgpt2 --text plays.txt --out tuned

It is a program, and has no public functions. In your own, use `fwdgrad.transformers` or
`fwdgrad.optim.LeanES`.
"""
