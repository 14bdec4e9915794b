"""Kimi Delta Attention, forward: for each head, a 128 x 128 state that decays, is corrected, and is read.

S = diag(decay) S;  S += beta k (v - Sᵀk)ᵀ;  o = Sᵀq / √128       for each token in turn
"""

import math
import os
from dataclasses import dataclass

import torch

from agent_harness import Baseline, Buffer, Task, Tolerance

D = 128
LOWER_BOUND = -5.0  # the log of the steepest decay that one token can apply


def inputs(B, T, H):
    return [
        *(Buffer(name, (B, T, H, D), "bfloat16") for name in "qkvg"),
        Buffer("beta", (B, T, H), "bfloat16"),
        Buffer("A_log", (H,), "float32"),
        Buffer("dt_bias", (H, D), "float32"),
        Buffer("initial_state", (B, H, D, D), "float32"),  # key by value
    ]


def case(bias, spread=1.0, beta=0.0, state=0.0, keys=None):
    """Inputs with each channel's gate bias in the range `bias`, and at most `keys` different keys a head."""

    def draw(rng, B, T, H):
        on = {"generator": rng, "device": rng.device}
        q, k, v, g = (torch.randn(B, T, H, D, **on) for _ in range(4))
        if keys:
            k = k[:, torch.randint(min(keys, T), (T,), **on)]
        return {
            **{name: x.bfloat16() for name, x in zip("qkvg", (q, k, v, g * spread), strict=True)},
            "beta": (torch.randn(B, T, H, **on) + beta).bfloat16(),
            "A_log": torch.rand(H, **on) * 0.5,
            "dt_bias": bias[0] + (bias[1] - bias[0]) * torch.rand(H, D, **on),
            "initial_state": torch.randn(B, H, D, D, **on) * state,
        }

    return draw


def reference(q, k, v, g, beta, A_log, dt_bias, initial_state):
    """The recurrence in float64, one token at a time and all heads at once."""
    q, k, v, g, beta = (x.transpose(0, 1).contiguous().double() for x in (q, k, v, g, beta))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    decay = (LOWER_BOUND * (A_log.double().exp()[:, None] * (g + dt_bias.double())).sigmoid()).exp()
    written = k * beta.sigmoid()[..., None]
    S, o = initial_state.double(), []
    rows, columns = (x.unsqueeze(-2) for x in (q, k, v)), (x.unsqueeze(-1) for x in (decay, written))
    for q_t, k_t, v_t, decay_t, written_t in zip(*rows, *columns, strict=True):
        S.mul_(decay_t)
        S.addcmul_(written_t, v_t - k_t @ S)
        o.append(q_t @ S)
    return {"o": torch.stack(o, 1).squeeze(-2) * D**-0.5, "final_state": S}


def fla(q, k, v, g, beta, A_log, dt_bias, initial_state):
    os.environ["FLA_FLASH_KDA"] = "0"  # its own Triton kernels, even where FlashKDA is installed
    from fla.ops.kda import chunk_kda  # pip install fla-core==0.6.2, on the GPU host only

    fused = {f"use_{step}_in_kernel": True for step in ("qk_l2norm", "gate", "beta_sigmoid")}
    gate = {"A_log": A_log, "dt_bias": dt_bias.flatten(), "safe_gate": True, "lower_bound": LOWER_BOUND}
    with torch.no_grad():
        o, S = chunk_kda(
            q, k, v, g, beta, initial_state=initial_state, output_final_state=True, **fused, **gate
        )
    return {"o": o, "final_state": S}


def with_offsets(**x):
    """fla splits only packed sequences. An untimed call caches their index tables, as a first layer would."""
    B, T, H = x["beta"].shape
    if B > 1 or H > 8:
        return {"x": x, "offsets": None, "on_device": None}
    offsets = torch.tensor([0, T])
    arguments = {"x": x, "offsets": offsets, "on_device": offsets.to(x["q"].device)}
    fla_split(**arguments)
    return arguments


def fla_split(x, offsets, on_device):
    """With one sequence and few heads, fla can be told to share the sequence among SMs."""
    if offsets is None:
        return fla(**x)
    os.environ["FLA_FLASH_KDA"], os.environ["FLA_INTRACARD_CP"] = "0", "1"
    from fla.ops.kda import chunk_kda

    options = {f"use_{step}_in_kernel": True for step in ("qk_l2norm", "gate", "beta_sigmoid")}
    options |= {"safe_gate": True, "lower_bound": LOWER_BOUND, "dt_bias": x["dt_bias"].flatten()}
    with torch.inference_mode():  # it splits in no other mode
        o, S = chunk_kda(**x | options, cu_seqlens=on_device, cu_seqlens_cpu=offsets, output_final_state=True)
    return {"o": o, "final_state": S}


# fla's error at the timed shape on an H200, as a share of the output's RMS: (RMS error, largest error), each
# from the output where it is larger. The chapter "Review and Harness Improvement" measures them.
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

    def usage(self, actual, expected):
        expected, count = expected.double(), expected.numel()
        # A few rows can cancel together, so an output of under 128 rows may hold the squared error of 128.
        scale = expected.norm() / count * math.sqrt(max(count, 128 * D))
        error = (actual.double() - expected).abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
        # After one token the state is an outer product, whose largest elements are far above its RMS.
        each = error / expected.abs().mul_(self.relative).clamp_(min=self.of_scale * scale)
        error.nan_to_num_(posinf=0)
        overall = error.norm() / math.sqrt(count) / (self.rms * scale)
        # The worst elements take the blame for the RMS error.
        return torch.fmax(each, error.mul_(overall / error.max())).nan_to_num_(nan=0, posinf=math.inf)

    def describe(self):
        return (
            f"The RMS error may be {self.rms:.3g} of the output's RMS. An element may be off by "
            f"{self.of_scale:.3g} of that RMS, or by {self.relative:.3g} of its own value."
        )


task = Task(
    name="kda",
    inputs=inputs,
    outputs=lambda B, T, H: [
        Buffer("o", (B, T, H, D), "bfloat16"),
        Buffer("final_state", (B, H, D, D), "float32"),
    ],
    distributions={
        "mixed": case((-7, 1), state=0.1),  # some channels remember for hundreds of tokens, some for one
        "weak decay": case((-12, -8)),  # history matters for thousands of tokens
        "saturated decay": case((4, 12), spread=3, state=1),  # e^-5 on almost every token
        "repeated keys": case((-9, -5), beta=4, keys=2),  # each token undoes an earlier one, and errors last
        "large state": case((-14, -10), beta=-5, state=8),  # the initial state is most of every output
    },
    reference=reference,
    tolerance={name: Overall(2**-6, 2 * largest, 2 * rms) for name, (rms, largest) in FLA_ERRORS.items()},
    flops=lambda B, T, H: 6 * B * T * H * D * D,  # Sᵀk, the update, and Sᵀq
    bytes=lambda B, T, H: B * H * (T * (5 * D + 1) * 2 + 2 * D * D * 4),
    baseline=Baseline("fla", fla),
    timed=[{"B": 1, "T": 8192, "H": 96}],
    checked=[{"B": 2, "T": 1003, "H": 5}, {"B": 3, "T": 1, "H": 2}],
    holdout=lambda rng: [{"B": rng.randint(1, 4), "T": rng.randint(2, 700), "H": rng.randint(1, 48)}],
    large=[{"B": 9, "T": 30000, "H": 64}],
    simulated=[{"B": 1, "T": 198, "H": 1}],  # 13 chunks, the last ragged
    rivals=[Baseline("fla, split", fla_split, prepare=with_offsets)],
    # Kimi Linear has 32 heads, which tensor parallelism divides among GPUs.
    suite={
        "96 heads": {"B": 1, "T": 8192, "H": 96},
        "64 heads": {"B": 1, "T": 8192, "H": 64},
        "133 heads, one more than an H200 has SMs": {"B": 1, "T": 4096, "H": 133},
        "Kimi Linear, a document": {"B": 1, "T": 16384, "H": 32},
        "Kimi Linear, a short prompt": {"B": 1, "T": 1500, "H": 32},
        "Kimi Linear, two prompts": {"B": 2, "T": 4096, "H": 32},
        "Kimi Linear, five prompts": {"B": 5, "T": 3000, "H": 32},
        "Kimi Linear, training": {"B": 8, "T": 4096, "H": 32},
        "Kimi Linear, short chats": {"B": 64, "T": 256, "H": 32},
        "Kimi Linear on 4 GPUs, a document": {"B": 1, "T": 32768, "H": 8},
        "Kimi Linear on 4 GPUs, a batch": {"B": 6, "T": 4096, "H": 8},
        "Kimi Linear on 4 GPUs, one prompt": {"B": 1, "T": 4096, "H": 8},
        "Kimi Linear on 8 GPUs, a book": {"B": 1, "T": 65536, "H": 4},
    },
)
