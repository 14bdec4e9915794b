"""GEMM at any shape: predict the time of each schedule that flexible.py can build, and build the quickest.

The constants are in µs, and bytes or FLOPs for each µs. They were fitted to an H200 with a cold L2.
"""

import math
from itertools import product
from typing import NamedTuple

import flexible
from flexible import BK

START, FILL = 5.4, 0.00012  # from the launch to the first bytes and on from the last store; a row of a stage
TENSOR, CROWDING = 7.52e6, 0.074  # one SM's FLOPs, and how much longer they take when all SMs draw power
NARROW = 42  # a narrow wgmma waits for shared memory: as long as for this many columns, and half of its own
STEP, TURN = 0.014, 0.58  # a stage's barriers; and to end a tile and begin the next
FEED, LATENCY = 187e3, 0.79  # the bytes that TMA brings to one SM, and how long the first of them take
GATHER, ROW, ODD = 0.2, 0.0027, 0.38  # a stage that threads load; each row; and how much longer for an odd K
L2, STRADDLE = 13.9e6, 2  # the cache's bytes, and how much longer for rows that start within a sector
HOT, SKEW = 0.00028, 0.0008  # each reader of rows that straddle lines; and in an SM, a row within a sector
MEMORY, IDLE = 4.57e6, 0.25  # the memory's bytes, and how much longer they take as SMs stand idle
APART = 0.89  # extra bytes of memory, for one that clusters share
WRITE, RAGGED = 6.63e6, 1.6  # the bytes of D, and how much longer they take in parts of sectors
SCATTER, BLANK = 5.3e-5, 0.00036  # a store of one thread; and a row of a stage that it clears
MEET, EXCHANGE, SEND = 0.16, 0.42, 0.0044  # to meet for a multicast, or to split K; and 16 values sent
LAUNCH, PARTIAL = 0.82, 1.96e6  # the launch that adds up parts, and its bytes
PAD, COPY = 1.4, 3.74e6  # the launch that pads, and its bytes


class Schedule(NamedTuple):
    """The knobs of flexible.py."""

    tile: tuple[int, int]
    swap: bool = False
    mates: int = 1
    split: int = 1
    parts: int = 1
    depth: int = 1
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
    (BP, BQ), swap, mates, split, parts, depth, gather = schedule
    P, Q = (N, M) if swap else (M, N)
    rows, cols = ceildiv(P, BP * mates), ceildiv(Q, BQ)
    ctas = rows * cols * mates * split * parts
    waves = ceildiv(ctas, mates * split * flexible.count_clusters(sms, mates * split))
    busy = ctas / waves / sms
    steps = waves * ceildiv(K, BK * depth * split * parts)  # of one SM
    stages, _ = flexible.count_stages((BP, BQ), split, depth, gather, steps)

    width = max(BQ, NARROW + BQ / 2)
    multiply = steps * (STEP + 2 * BP * width * BK * depth / TENSOR * (1 + CROWDING * busy))
    multiply += (waves - 1) * TURN

    pad = K % 8 > 0 and not gather
    pitch = BK if pad or gather else K  # of the rows that TMA loads
    # In a multicast TMA makes up the rows past Y's edge, which takes about twice as long as loading them.
    height = min(BP, P) + min(BQ, Q) + (mates > 1) * (cols * BQ - Q)
    if gather:  # START covers the first step
        feed = (steps - 1) * (GATHER + ROW * (height + BP + BQ) / 2 * depth * (1 + ODD * (K % 2)))
    else:
        feed = steps * max(2 * height * BK * depth / FEED, LATENCY / (stages - 1) * (steps > stages))
        feed += steps * depth * SKEW * (min(BP, P) + min(BQ, Q) / mates) * (pitch % 16 > 0)

    # A cluster asks L2 only once for what it shares. Single CTAs that are neighbours gain about as much
    # unasked, if the rows that they share are whole cache lines. If not, all who read a line queue for it.
    requested = 2 * K * (P * cols + Q * rows)
    if mates * split == 1 and (pad or K % BK == 0):
        requested -= 2 * K * (P * (cols // 2) if Q < P else Q * (rows // 2))
    cache = requested / L2 * (STRADDLE if pitch % 16 else 1)
    cache += steps * depth * HOT * max(rows, cols / mates) / waves * (pitch % BK > 0)

    written = 2 * M * N * (RAGGED if N % 16 or (BQ % 16 and not swap) else 1)
    early = written * (waves - 1) / waves  # while other tiles are being multiplied
    apart = (P * (cols > 1) + Q * (rows > 1)) * (mates * split > 1)
    fetched = 2 * K * (M + N + APART * apart)

    fixed = START + FILL * height * depth * min(steps, stages) + (written - early) / WRITE
    if not gather:  # the rows of a tile that TMA skips must be cleared
        fixed += BLANK * stages * depth * (min(rows * mates * BP - P, BP) + (mates == 1) * (cols * BQ - Q))
    if mates > 1:
        fixed += MEET
    if split > 1:
        fixed += EXCHANGE + SEND * (split - 1) * ceildiv(BP // 16, split) * BQ
    if parts > 1:
        fixed += LAUNCH + 4 * parts * M * N / PARTIAL
    elif N % 8:
        fixed += SCATTER * waves * BP * BQ / math.gcd(N, 8)
    if pad:
        fixed += PAD + 4 * K * (M + N) / COPY
    return Cost(
        multiply=multiply,
        feed=feed,
        cache=cache + early / WRITE,
        memory=(fetched + early) / MEMORY * (1 + IDLE * (1 - busy)),
        fixed=fixed,
    )


def depths(rows: int, steps: int) -> list[int]:
    """A stage of few rows may take more of K, to spend less on barriers, as long as five stages fit."""
    return [1, *(depth for depth in (2, 4) if depth <= steps and rows * depth <= 320)]


def schedules(M: int, N: int, K: int, sms: int) -> list[Schedule]:
    """All that are worth predicting. K is split only while all CTAs fit in a wave, or two with `gather`."""
    found, steps = [], ceildiv(K, BK)
    clusters = [(1, split) for split in (1, 2, 3, 4, 8)] + [(2, 1), (4, 1)]
    choices = product((False, True), (64, 128), range(8, 257, 8), clusters, (False, True))
    for swap, BP, BQ, (mates, split), gather in choices:
        P, Q = (N, M) if swap else (M, N)
        tiles, room = ceildiv(P, BP * mates) * ceildiv(Q, BQ), flexible.count_clusters(sms, mates * split)
        if BQ - 24 >= Q or not room or (split > 1 and tiles > room):
            continue
        if BP * (mates - 1) >= P or flexible.shares(BQ, mates)[1] <= 0:  # a mate would have nothing to do
            continue
        if 2 * P <= BP and BQ > 128:  # too few stages would be left, and much of each would be padding
            continue
        if gather and (K % 8 == 0 or mates > 1 or BQ % 16 or BQ > 128):
            continue
        for depth in depths(BP + BQ, steps):
            most = ceildiv(steps, depth) // split  # each slice of K needs a step
            fills = (1, room // tiles // 2, room // tiles, 2 * room // tiles * gather)
            for parts in sorted({min(count, most) for count in fills} - {0}):
                found.append(Schedule((BP, BQ), swap, mates, split, parts, depth, gather))
    return found


def choose(M: int, N: int, K: int, sms: int) -> Schedule:
    return min(schedules(M, N, K, sms), key=lambda schedule: cost(M, N, K, sms, schedule).total)


def build(M, N, K, sms):
    return flexible.build(M, N, K, sms, **choose(M, N, K, sms)._asdict())
