"""Kimi Delta Attention over packed sequences, forward: the task `kda`, for B sequences of different lengths.

The sequences lie end to end in N tokens: number b is tokens offsets[b] to offsets[b + 1] - 1. `offsets` is on
the device. It starts at 0, never falls and ends at N. Each sequence has its own state for each head, and an
empty one hands its initial state on.

S = diag(decay) S;  S += beta k (v - Sᵀk)ᵀ;  o = Sᵀq / √128       for each token in turn
"""

import math
import os
from dataclasses import dataclass, replace
from functools import partial

import torch

from agent_harness import Baseline, Buffer, HarnessError, Task, Tolerance

D = 128
LOWER_BOUND = -5.0  # the log of the steepest decay that one token can apply


def inputs(B, N, H):
    if min(B, N, H) < 1:
        raise HarnessError(f"B, N and H must be at least 1; got B={B}, N={N}, H={H}")
    return [
        *(Buffer(name, (N, H, D), "bfloat16") for name in "qkvg"),
        Buffer("beta", (N, H), "bfloat16"),
        Buffer("A_log", (H,), "float32"),
        Buffer("dt_bias", (H, D), "float32"),
        Buffer("initial_state", (B, H, D, D), "float32"),  # key by value
        Buffer("offsets", (B + 1,), "int32"),
    ]


def lognormal(B, N, on):
    """Many short sequences and a few long ones, in any order. They are quantiles, so timings are alike."""
    shares = (0.8 * torch.special.ndtri((torch.randperm(B, **on).double() + 0.5) / B)).exp()
    return (N * shares.cumsum(0) / shares.sum()).round()[:-1]


def awkward(B, N, on):
    """Cuts within a token of a multiple of 16. Some coincide, which leaves a sequence empty or very short."""
    cuts = 16 * torch.randint(N // 16 + 1, (B - 1,), **on)
    cuts[1::3] = cuts[::3][: len(cuts[1::3])]
    return (cuts + torch.randint(-1, 2, (B - 1,), **on)).clamp(0, N).sort().values


def lopsided(B, N, on, most=2):
    """One sequence, anywhere in the batch, has nearly all the tokens. Each of the others has up to `most`."""
    lengths = torch.randint(min(most, N // B) + 1, (B,), **on)
    lengths[torch.randint(B, (1,), **on)] += N - lengths.sum()
    return lengths.cumsum(0)[:-1]


def case(draw_cuts, bias, spread=1.0, beta=0.0, state=0.0, keys=None):
    """Inputs with each channel's gate bias in the range `bias`, and at most `keys` different keys a head."""

    def draw(rng, B, N, H):
        on = {"generator": rng, "device": rng.device}
        offsets = torch.full((B + 1,), N, device=rng.device)
        offsets[0], offsets[1:B] = 0, draw_cuts(B, N, on)
        q, k, v, g = (torch.randn(N, H, D, **on) for _ in range(4))
        if keys:
            k = k[torch.randint(min(keys, N), (N,), **on)]
        return {
            **{name: x.bfloat16() for name, x in zip("qkvg", (q, k, v, g * spread), strict=True)},
            "beta": (torch.randn(N, H, **on) + beta).bfloat16(),
            "A_log": torch.rand(H, **on) * 0.5,
            "dt_bias": bias[0] + (bias[1] - bias[0]) * torch.rand(H, D, **on),
            "initial_state": torch.randn(B, H, D, D, **on) * state,
            "offsets": offsets.int(),
        }

    return draw


def reference(q, k, v, g, beta, A_log, dt_bias, initial_state, offsets):
    """The recurrence in float64. Step t takes token t of every sequence that has one, longest first."""
    lengths, order = offsets.diff().long().sort(descending=True)
    step = torch.arange(int(lengths[0]), device=q.device)[:, None]
    tokens, counts = (offsets[order] + step)[step < lengths], (step < lengths).sum(1).tolist()
    q, k, v, g, beta = (x[tokens].double() for x in (q, k, v, g, beta))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    decay = (LOWER_BOUND * (A_log.double().exp()[:, None] * (g + dt_bias.double())).sigmoid()).exp()
    written = k * beta.sigmoid()[..., None]
    states, o = initial_state[order].double(), []
    rows, columns = (x.unsqueeze(-2) for x in (q, k, v)), (x.unsqueeze(-1) for x in (decay, written))
    for q_t, k_t, v_t, decay_t, written_t in zip(*(x.split(counts) for x in (*rows, *columns)), strict=True):
        S = states[: len(q_t)].mul_(decay_t)
        S.addcmul_(written_t, v_t - k_t @ S)
        o.append(q_t @ S)
    return {"o": torch.cat(o).squeeze(-2)[tokens.argsort()] * D**-0.5, "final_state": states[order.argsort()]}


def prepared(name, run):
    def prepare(offsets, dt_bias, **x):
        """An untimed call caches fla's index tables for these offsets, as a model's first layer would."""
        x |= {each: x[each][None] for each in ("q", "k", "v", "g", "beta")} | {"dt_bias": dt_bias.flatten()}
        x |= {"cu_seqlens": offsets.long(), "cu_seqlens_cpu": offsets.long().cpu()}
        run(x)
        return {"x": x}

    return Baseline(name, run, prepare=prepare)


def fla(x, mode=torch.no_grad):
    os.environ["FLA_FLASH_KDA"] = "0"  # its own Triton kernels, even where FlashKDA is installed
    from fla.ops.kda import chunk_kda  # pip install fla-core==0.6.2, on the GPU host only

    fused = {f"use_{step}_in_kernel": True for step in ("qk_l2norm", "gate", "beta_sigmoid")}
    with mode():
        o, S = chunk_kda(**x, **fused, safe_gate=True, lower_bound=LOWER_BOUND, output_final_state=True)
    return {"o": o[0], "final_state": S}


def fla_split(x):
    """With few heads, fla can be told to share a long sequence among SMs, but only in inference mode."""
    os.environ["FLA_INTRACARD_CP"] = "1"
    return fla(x, torch.inference_mode if len(x["A_log"]) <= 8 else torch.no_grad)


# The tolerance is that of the task `kda`: twice fla's (RMS error, largest error) there.
FLA_ERRORS = {
    "mixed": (0.0050, 0.047),
    "weak decay": (0.0055, 0.036),
    "saturated decay": (0.0039, 0.15),
    "repeated keys": (0.033, 0.45),
    "large state": (0.0029, 0.028),
}


@dataclass(frozen=True)
class Overall(Tolerance):
    """Limits on the RMS error and on the largest error (`of_scale`), as shares of the whole output's RMS.

    A row's own RMS is no guide: under steep decay a row of o is v times the one number q·k, which can cancel.
    """

    rms: float
    by_state: bool = False  # whether a sequence's state is its own scale, if it is above the whole's

    def usage(self, actual, expected):
        expected, count = expected.double(), expected.numel()
        # A few rows can cancel together, so an output of under 128 rows may hold the squared error of 128.
        scale = expected.norm() / count * math.sqrt(max(count, 128 * D))
        error = (actual.double() - expected).abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
        # After one token the state is an outer product, whose largest elements are far above its RMS.
        unit = scale
        if self.by_state and expected.ndim == 4:
            unit = (expected.flatten(1).norm(dim=1) / math.sqrt(count / len(expected))).clamp(min=scale)
            unit = unit.view(-1, 1, 1, 1)
        each = error / expected.abs().mul_(self.relative).clamp_(min=self.of_scale * unit)
        error.nan_to_num_(posinf=0)
        overall = error.norm() / math.sqrt(count) / (self.rms * scale)
        # The worst elements take the blame for the RMS error.
        return torch.fmax(each, error.mul_(overall / error.max())).nan_to_num_(nan=0, posinf=math.inf)

    def describe(self):
        return (
            f"The RMS error may be {self.rms:.3g} of the output's RMS. An element may be off by "
            f"{self.of_scale:.3g} of that RMS, or by {self.relative:.3g} of its own value."
        ) + " For an element of a state, that state's RMS counts if it is larger." * self.by_state


TOLERANCE = {name: Overall(2**-6, 2 * largest, 2 * rms) for name, (rms, largest) in FLA_ERRORS.items()}
# Beside many empty states, a full one is several times the batch's RMS, and so are its rounding errors.
TOLERANCE["empty states"] = replace(TOLERANCE["weak decay"], by_state=True)

task = Task(
    name="kda_packed",
    inputs=inputs,
    outputs=lambda B, N, H: [
        Buffer("o", (N, H, D), "bfloat16"),
        Buffer("final_state", (B, H, D, D), "float32"),
    ],
    distributions={
        "mixed": case(lognormal, (-7, 1), state=0.1),  # channels remember for one token, or for hundreds
        "weak decay": case(lopsided, (-12, -8), state=0.5),  # history matters for thousands of tokens
        "saturated decay": case(awkward, (4, 12), spread=3, state=1),  # e^-5 on almost every token
        "repeated keys": case(lognormal, (-9, -5), beta=4, keys=2),  # each token undoes an earlier one
        "large state": case(awkward, (-14, -10), beta=-5, state=8),  # the initial state is most of the output
        "empty states": case(partial(lopsided, most=5), (-12, -8)),  # weak decay from zero, as in a prompt
    },
    reference=reference,
    tolerance=TOLERANCE,
    flops=lambda B, N, H: 6 * N * H * D * D,  # Sᵀk, the update, and Sᵀq
    bytes=lambda B, N, H: H * (N * (5 * D + 1) * 2 + B * 2 * D * D * 4),
    baseline=prepared("fla", fla),
    timed=[{"B": 8, "N": 8192, "H": 32}],
    checked=[{"B": 300, "N": 2003, "H": 3}, {"B": 3, "N": 2500, "H": 2}, {"B": 3, "N": 1, "H": 2}],
    holdout=lambda rng: [{"B": rng.randint(1, 12), "N": rng.randint(2, 2000), "H": rng.randint(1, 48)}],
    large=[{"B": 600, "N": 270000, "H": 64}, {"B": 2100, "N": 4000, "H": 64}],
    simulated=[{"B": 3, "N": 230, "H": 1}],
    rivals=[prepared("fla, split", fla_split)],
    # Kimi Linear has 32 heads, which tensor parallelism divides among GPUs.
    suite={
        "Kimi Linear, a step of prefill": {"B": 8, "N": 8192, "H": 32},
        "Kimi Linear, a small step": {"B": 4, "N": 2048, "H": 32},
        "Kimi Linear, two documents": {"B": 2, "N": 16384, "H": 32},
        "Kimi Linear, training": {"B": 16, "N": 32768, "H": 32},
        "Kimi Linear, short chats": {"B": 64, "N": 16384, "H": 32},
        "Kimi Linear, follow-up turns": {"B": 128, "N": 4096, "H": 32},
        "96 heads, a step of prefill": {"B": 6, "N": 8192, "H": 96},
        "96 heads, short chats": {"B": 32, "N": 8192, "H": 96},
        "Kimi Linear on 4 GPUs, documents": {"B": 3, "N": 32768, "H": 8},
        "Kimi Linear on 4 GPUs, a step of prefill": {"B": 12, "N": 16384, "H": 8},
        "Kimi Linear on 4 GPUs, two prompts": {"B": 2, "N": 8192, "H": 8},
        "Kimi Linear on 4 GPUs, chats": {"B": 48, "N": 32768, "H": 8},
    },
)
