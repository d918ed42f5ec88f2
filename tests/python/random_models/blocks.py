"""Random blocks, each of which maps [batch, tokens, d] to the same shape.

A maker takes a `random.Random` and the width `d`. In its table of forms, `s` is the block, which
holds the parameters, and `h` is the block's input.
"""

import torch
from torch import nn
from torch.nn import functional as F


def weight(*shape):
    return nn.Parameter(torch.randn(*shape) / shape[-1] ** 0.5)


class Block(nn.Module):
    """Maps [B, T, D] to the same shape by `function(self, h)`."""

    def __init__(self, name, function, **parts):
        super().__init__()
        self.name, self.function = name, function
        for key, part in parts.items():
            setattr(self, key, part)

    def forward(self, h):
        return self.function(self, h)


def added_in_place(z, b):
    z += b
    return z


def product(rng, d):
    """Returns one of the ways to use a matrix, as a layer's weight or otherwise."""
    k = d // 2

    def rows(h):
        return h.reshape(-1, d)

    forms = {
        "linear": lambda s, h: F.linear(h, s.w, s.b),
        "h@w": lambda s, h: h @ s.w,
        "h@w.t": lambda s, h: h @ s.w.t() + s.b,
        "h@w.T.T": lambda s, h: h @ s.w.T.T,
        "w@h": lambda s, h: (s.w @ h.mT).mT,
        "w.mT@h": lambda s, h: (s.w.mT @ rows(h).t()).t().reshape(h.shape),
        "addmm": lambda s, h: torch.addmm(s.b, rows(h), s.w).view(h.shape),
        "addmm_left": lambda s, h: torch.addmm(s.b[:, None], s.w, rows(h).t()).t().reshape(h.shape),
        "addmm_skip": lambda s, h: torch.addmm(rows(h), rows(h), s.w.t()).view(h.shape),
        "addmm_scaled": lambda s, h: torch.addmm(s.b, rows(h), s.w, beta=0.5, alpha=2).view(
            h.shape
        ),
        "einsum": lambda s, h: torch.einsum("btd,ed->bte", h, s.w),
        "late_bias": lambda s, h: added_in_place(h @ s.w.t(), s.b),
        "bias_twice": lambda s, h: added_in_place(F.linear(h, s.w, s.b), s.b),
        "row_parts": lambda s, h: torch.cat([F.linear(h, s.w[k:]), F.linear(h.sin(), s.w[:k])], -1),
        "row_overlap": lambda s, h: torch.cat(
            [F.linear(h, s.w[1 : k + 1]), F.linear(h, s.w[2 : k + 2], s.b[:k])], -1
        ),
        "chunks": lambda s, h: torch.cat([h @ part.t() for part in s.w.chunk(2)], -1),
        "rows_as_inputs": lambda s, h: h[..., :k] @ s.w[k:],
        "columns": lambda s, h: F.linear(h[..., :k], s.w[:, k:]),
        "every_other": lambda s, h: F.linear(h, s.w[::2]).repeat(1, 1, 2),
        "reshaped": lambda s, h: F.linear(h[..., :k], s.w.view(2 * d, k))[..., ::2],
        "flat_part": lambda s, h: F.linear(h, s.w.view(-1)[3 : 3 + k * d].view(k, d)).repeat(
            1, 1, 2
        ),
        "twice": lambda s, h: F.linear(F.linear(h, s.w, s.b).tanh(), s.w, s.b),
        "same_input": lambda s, h: F.linear(h, s.w).tanh() * F.linear(h, s.w, s.b),
        "both_ways": lambda s, h: F.linear(h, s.w).tanh() @ s.w,
        "masked": lambda s, h: F.linear(h, s.w.tril(), s.b),
        "normalised": lambda s, h: F.linear(h, F.normalize(s.w, dim=1)),
        "one_row_too": lambda s, h: F.linear(h, s.w) + s.w[3],
        "squared": lambda s, h: h @ (s.w @ s.w),
        "cast": lambda s, h: F.linear(h, s.w.to(h.dtype).contiguous(), s.b.type_as(h)),
        "expanded": lambda s, h: torch.bmm(h, s.w.expand(len(h), -1, -1)),
        "unsqueezed": lambda s, h: h @ s.w.unsqueeze(0),
        "by_vector": lambda s, h: h + s.w @ h[0, 0],
        "by_bias": lambda s, h: h + F.linear(s.b, s.w),
        "by_token": lambda s, h: torch.stack([F.linear(x, s.w, s.b) for x in h.unbind(1)], 1),
        "by_example": lambda s, h: torch.stack([F.linear(x, s.w, s.b) for x in h]),
        "time_major": lambda s, h: F.linear(h.transpose(0, 1), s.w, s.b).transpose(0, 1),
        "time_major_rows": lambda s, h: (
            F.linear(rows(h.transpose(0, 1)), s.w).view(-1, len(h), d).transpose(0, 1)
        ),
        "flipped": lambda s, h: F.linear(h.flip(0), s.w, s.b).flip(0),
        "pooled": lambda s, h: h + F.linear(h.mean(1, keepdim=True), s.w, s.b),
        "broadcast_input": lambda s, h: h + F.linear(h[:, :1].expand_as(h), s.w),
        "as_conv": lambda s, h: F.conv1d(h.mT, s.w.unsqueeze(2), s.b).mT,
        "as_table": lambda s, h: F.linear(h, s.w) + F.embedding(torch.arange(h.size(1)) % 3, s.w),
        "only_in_training": lambda s, h: F.linear(h, s.w, s.b) if s.training else h * s.w[0],
        "unused": lambda s, h: (F.linear(h, s.w), h)[1],
    }
    name = rng.choice(list(forms))
    w = weight(d, d)
    needs_contiguous_weight = "view" in forms[name].__code__.co_names
    if not needs_contiguous_weight and rng.random() < 0.15:
        w = nn.Parameter(w.detach().t())
    return Block(name, forms[name], w=w, b=weight(d))


def written(h, write):
    """Returns a copy of `h` that `write` has changed in place."""
    h = h * 1
    write(h)
    return h


def pointwise(rng, d):
    """Returns a block with no matrix: an activation, a norm or a write in place."""
    forms = {
        "relu": lambda s, h: h.relu(),
        "relu_skip": lambda s, h: F.relu(h) + h,
        "relu_": lambda s, h: written(h, torch.relu_),
        "gelu": lambda s, h: F.gelu(h, approximate="tanh" if s.training else "none"),
        "gated": lambda s, h: F.silu(h) * h.sigmoid(),
        "rarer_activations": lambda s, h: (
            F.mish(h) - F.elu(h, 0.7) / 3 + F.softplus(h, 2, 1) ** 1.5
        ),
        "alpha": lambda s, h: (
            torch.sub(s.g, h, alpha=0.3) + torch.add(h, h.mean(-1, True), alpha=2)
        ),
        "zeroed": lambda s, h: written(h, lambda x: x[:, 0, ::3].zero_()),
        "view_mul_": lambda s, h: written(h, lambda x: x.mT[:, 1].mul_(-2)),
        "masked_fill_": lambda s, h: written(h, lambda x: x.masked_fill_(x > 0.5, 0.5)),
        "copied": lambda s, h: written(h, lambda x: x[..., :2].copy_(h[..., 2:4] * s.g[:2])),
        "into_zeros": lambda s, h: torch.zeros(h.shape, dtype=h.dtype).add_(h).mul(s.g),
        "where": lambda s, h: torch.where(h > 0, h, h * s.g),
        "cumsum": lambda s, h: h.cumsum(1) / 2,
        "roll": lambda s, h: h + h.roll(1, 1),
        "layer_norm": lambda s, h: F.layer_norm(h, (d,), s.g + 1, s.g),
        "layer_norm_2": lambda s, h: F.layer_norm(h, h.shape[1:]),
        "rms_norm": lambda s, h: F.rms_norm(h, (d,), s.g + 1, 1e-5),
        "own_rms": lambda s, h: h * (h.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt() * (s.g + 1),
        "group_norm": lambda s, h: F.group_norm(h.mT, 2, s.g + 1, s.g).mT,
        "softmax": lambda s, h: h.softmax(-1) * d,
    }
    name = rng.choice(list(forms))
    return Block(name, forms[name], g=weight(d))


def attention(rng, d):
    """Returns attention with four heads of size `e`, and `kv` heads of keys and values."""
    kv = rng.choice([4, 2, 1])
    mask = rng.choice(["none", "causal", "bool", "float", "keys", "learned", "empty_row"])
    scale = rng.choice([None, 0.3])
    form = rng.choice(["gqa", "repeat", "3d", "own", "fixed_query", "narrow_value"])
    e = d // 4

    def run(s, h):
        b, t, _ = h.shape
        q, k, v = s.qkv(h).split([d, kv * e, kv * e], -1)
        q, k, v = (x.reshape(b, t, -1, e).transpose(1, 2) for x in (q, k, v))
        pattern = (torch.arange(b * t * t).view(b, 1, t, t) % 3 > 0) | torch.eye(
            t, dtype=torch.bool
        )
        given = {
            "bool": lambda: pattern,
            "float": lambda: pattern[0, 0].to(h.dtype),
            "keys": lambda: (torch.arange(t) <= torch.arange(b)[:, None]).view(b, 1, 1, t),
            "learned": lambda: s.table[:t, :t],
            "empty_row": lambda: pattern & (torch.arange(t) > 0)[:, None],
        }.get(mask, lambda: None)()
        options = {"attn_mask": given, "is_causal": mask == "causal", "scale": scale}
        if form not in ("gqa", "narrow_value"):
            k, v = (x.repeat_interleave(4 // kv, 1) for x in (k, v))
        if form == "own":
            o = (q @ k.mT / 3).masked_fill(~pattern, -torch.inf).softmax(-1) @ v
        elif form == "3d":
            o = F.scaled_dot_product_attention(*(x.flatten(0, 1) for x in (q, k, v))).view(q.shape)
        elif form == "narrow_value":
            o = F.scaled_dot_product_attention(q, k, v[..., :1], enable_gqa=True, **options) * q
        else:
            q = torch.ones(q.shape, dtype=h.dtype) if form == "fixed_query" else q
            o = F.scaled_dot_product_attention(q, k, v, enable_gqa=form == "gqa", **options)
        return h + s.out(o.transpose(1, 2).reshape(b, t, d))

    parts = {
        "qkv": nn.Linear(d, d + 2 * kv * e),
        "out": nn.Linear(d, d, bias=False),
        "table": weight(9, 9),
    }
    return Block(f"attention({form},{mask},{kv})", run, **parts)


def stock(rng, d):
    """Returns a block made of PyTorch's own modules."""

    def experts(s, h):
        rows = h.reshape(-1, d)
        gates = s.m[0](rows).softmax(-1)
        out = torch.zeros_like(rows)
        for i in (0, 1):
            chosen = (gates.argmax(-1) == i).nonzero()[:, 0]
            out = out.index_add(0, chosen, s.m[i + 1](rows[chosen]) * gates[chosen, i, None])
        return h + out.view(h.shape)

    batch_first = in_place = rng.random() < 0.5

    def turned(h):
        return h if batch_first else h.transpose(0, 1)

    # Each form has a function that makes the module `s.m`, and a function that runs the block.
    forms = {
        "attention_stock": (
            lambda: nn.MultiheadAttention(
                d, 2, batch_first=batch_first, add_bias_kv=rng.random() < 0.3
            ),
            lambda s, h: h + turned(s.m(*[turned(h)] * 3, need_weights=s.training)[0]),
        ),
        "attention_cross": (
            lambda: nn.MultiheadAttention(d, 2, batch_first=True),
            lambda s, h: s.m(h, *[h[:, :2].sin()] * 2)[0],
        ),
        "attention_encoder": (
            lambda: nn.TransformerEncoderLayer(
                d, 2, d, 0, batch_first=batch_first, norm_first=rng.random() < 0.5
            ),
            lambda s, h: turned(s.m(turned(h))),
        ),
        "gru": (lambda: nn.GRU(d, d, batch_first=True), lambda s, h: s.m(h)[0]),
        "lstm_cell": (
            lambda: nn.LSTMCell(d, d),
            lambda s, h: h + s.m(h[:, 0], s.m(h[:, 1]))[0][:, None],
        ),
        "batch_norm": (
            lambda: nn.BatchNorm1d(d, momentum=rng.choice([0.1, None])),
            lambda s, h: s.m(h.mT).mT,
        ),
        "weight_norm": (
            lambda: nn.utils.parametrizations.weight_norm(nn.Linear(d, d)),
            lambda s, h: s.m(h),
        ),
        "mlp": (
            lambda: nn.Sequential(nn.Linear(d, d), nn.ReLU(in_place), nn.Linear(d, d)),
            lambda s, h: h + s.m(h),
        ),
        "lora": (
            lambda: nn.Sequential(nn.Linear(d, 2, False), nn.Linear(2, d, False)),
            lambda s, h: h + s.m(h),
        ),
        "experts": (
            lambda: nn.ModuleList([nn.Linear(d, 2), nn.Linear(d, d), nn.Linear(d, d)]),
            experts,
        ),
        "dropout": (lambda: nn.Dropout(0.3), lambda s, h: s.m(h)),
    }
    name = rng.choice(list(forms))
    make_module, function = forms[name]
    return Block(name, function, m=make_module())
