"""GEMM at any shape: predict the time of each schedule that flexible.py can build, and build the quickest.

The constants are in µs, and bytes or FLOPs for each µs. They were fitted to an H200 with a cold L2.
"""

import math
from itertools import product
from typing import NamedTuple

import flexible
from flexible import BK

START, FILL = 5.5, 0.00014  # from the launch to the first bytes and on from the last store; a row of a stage
TENSOR, CROWDING = 8.14e6, 0.19  # one SM's FLOPs, and how much longer they take when all SMs draw power
NARROW = 42  # a narrow wgmma waits for shared memory, and takes as long as this many columns more
STEP, TURN = 0.013, 0.24  # a stage's barriers; and to end a tile and begin the next
FEED, LATENCY = 185e3, 0.94  # the bytes that TMA brings to one SM, and how long the first of them take
GATHER, ROW, ODD = 0.12, 0.0028, 0.31  # a stage that threads load; each row of it; and how much longer in halves
L2, STRADDLE = 15.4e6, 2.2  # the cache's bytes, and how much longer for rows that start within a sector
MEMORY, IDLE = 4.43e6, 0.046  # the memory's bytes, and how much longer they take as SMs stand idle
APART = 0.68  # extra bytes of memory, for one that clusters share
WRITE, RAGGED = 5.61e6, 1.5  # the bytes of D, and how much longer they take in parts of sectors
SCATTER, BLANK = 6e-5, 0.00041  # a store of one thread; and a row of a stage that it clears
PAIR, EXCHANGE, SEND = 0.65, 0.37, 0.0033  # to meet in a pair, or to split K; and 16 values sent
LAUNCH, PARTIAL = 0.8, 2.35e6  # the launch that adds up parts, and its bytes
PAD, COPY = 1.2, 4.4e6  # the launch that pads, and its bytes
GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)  # of 132 SMs: a cluster of over two CTAs must fit within one


class Schedule(NamedTuple):
    """The knobs of flexible.py."""

    tile: tuple[int, int]
    swap: bool = False
    pair: bool = False
    split: int = 1
    parts: int = 1
    depth: int = 1
    pad: str = ""
    gather: bool = False


class Cost(NamedTuple):
    """In µs. The first four overlap, so the longest of them decides. `fixed` comes on top."""

    multiply: float
    feed: float
    cache: float
    memory: float
    fixed: float

    @property
    def total(self) -> float:
        return self.fixed + sum(limit**5 for limit in self[:4]) ** (1 / 5)  # a maximum with rounded corners


def ceildiv(a: int, b: int) -> int:
    return -(-a // b)


def cost(M: int, N: int, K: int, sms: int, schedule: Schedule) -> Cost:
    (BP, BQ), swap, pair, split, parts, depth, pad, gather = schedule
    (P, Q), (x, y), mates = (N, M) if swap else (M, N), "BA" if swap else "AB", 2 if pair else 1
    rows, cols = ceildiv(P, BP * mates), ceildiv(Q, BQ)
    ctas = rows * cols * mates * split * parts
    waves = ceildiv(ctas, sms)
    busy = ctas / waves / sms
    steps = waves * ceildiv(K, BK * depth * split * parts)  # of one SM
    stages, _ = flexible.count_stages((BP, BQ), split, depth, gather, steps)
    unit = math.gcd(N, 8)  # of D, without TMA if it is under 8

    width = max(BQ, NARROW + BQ / 2)
    multiply = steps * (STEP + 2 * BP * width * BK * depth / TENSOR * (1 + CROWDING * busy))
    multiply += (waves - 1) * TURN

    # A pair has TMA make up the rows past an edge, which takes about twice as long as loading them.
    height = min(BP, P) + min(BQ, Q) + pair * (rows * mates * BP - P + cols * BQ - Q)
    if gather:
        feed = steps * (GATHER + ROW * (height + BP + BQ) / 2 * depth * (1 + ODD * (K % 2)))
    else:
        feed = steps * max(2 * height * BK * depth / FEED, LATENCY / (stages - 1) * (steps > stages))

    # A pair asks L2 only once for what it shares. Single CTAs that are neighbours gain about as much
    # unasked, if the rows that they share are whole cache lines.
    requested = 0.0
    for name, length, readers, is_shared in ((x, P, cols, Q < P), (y, Q, rows, Q >= P)):
        pitch = BK if name in pad else K
        merged = readers // 2 if is_shared and mates * split == 1 and pitch % BK == 0 else 0
        requested += 2 * K * length * (readers - merged) * (STRADDLE if pitch % 16 else 1)
    written = 2 * M * N * (RAGGED if N % 16 or (BQ % 16 and not swap) else 1)
    early = written * (waves - 1) / waves  # while other tiles are being multiplied
    apart = (P * (cols > 1) + Q * (rows > 1)) * (mates * split > 1)
    fetched = 2 * K * (M + N + APART * apart)

    blank = 0 if pair or gather else (rows * BP - P + cols * BQ - Q) * stages * depth
    fixed = START + FILL * height * depth * min(steps, stages) + BLANK * blank + pair * PAIR + (written - early) / WRITE
    if split > 1:
        fixed += EXCHANGE + SEND * (split - 1) * ceildiv(BP // 16, split) * BQ
    if parts > 1:
        fixed += LAUNCH + 4 * parts * M * N / PARTIAL
    elif unit < 8:
        fixed += SCATTER * waves * BP * BQ / unit
    if pad:
        fixed += PAD + 4 * K * (M * ("A" in pad) + N * ("B" in pad)) / COPY
    return Cost(
        multiply=multiply,
        feed=feed,
        cache=requested / L2 + early / WRITE,
        memory=(fetched + early) / MEMORY * (1 + IDLE * (1 - busy)),
        fixed=fixed,
    )


def loadings(M: int, N: int, K: int) -> list[tuple[str, bool]]:
    """The values of `pad` and `gather` that suit the operands' rows."""
    if K % 8:
        return [("AB", False), ("", True)]
    return [("", False), ("A" if M < N else "B", False)] if K % BK else [("", False)]


def schedules(M: int, N: int, K: int, sms: int) -> list[Schedule]:
    """All that are worth predicting. K is split only while every CTA can run at once, or in two waves."""
    found, steps = [], ceildiv(K, BK)
    clusters = [(False, split) for split in (1, 2, 3, 4, 8)] + [(True, 1)]
    for swap, BP, BQ, (pair, split) in product((False, True), (64, 128), range(8, 257, 8), clusters):
        P, Q = (N, M) if swap else (M, N)
        size, tiles = 2 * pair or split, ceildiv(P, BP * (1 + pair)) * ceildiv(Q, BQ)
        room = sms // size if size <= 2 else sum(group // size for group in GROUPS) * sms // 132
        if BQ - 24 >= Q or (pair and (P <= BP or BQ % 16)) or not room or (split > 1 and tiles > room):
            continue
        if 2 * P <= BP and BQ > 128:  # too few stages would be left, and much of each would be padding
            continue
        for (pad, gather), depth in product(loadings(M, N, K), (1, 2, 4)):
            if (BP + BQ) * depth > (320 if gather else 384) or (gather and (pair or BQ % 16 or BQ > 128)):
                continue
            most = ceildiv(steps, depth) // split  # each slice of K needs a step
            fills = {room // tiles // 2, room // tiles, 2 * room // tiles if gather else 1}
            for parts in sorted({1} | {max(min(count, most), 1) for count in fills}):
                if most and (depth == 1 or depth <= steps):
                    found.append(Schedule((BP, BQ), swap, pair, split, parts, depth, pad, gather))
    return found


def choose(M: int, N: int, K: int, sms: int) -> Schedule:
    return min(schedules(M, N, K, sms), key=lambda schedule: cost(M, N, K, sms, schedule).total)


def build(M, N, K, sms):
    return flexible.build(M, N, K, sms, **choose(M, N, K, sms)._asdict())
