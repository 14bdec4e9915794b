"""KDA on every SM, for sequences of one length or packed ones, at any count of heads.

In a chunk of 16 tokens, let E be the decay since the chunk began, for each token and channel. Then

    A = (K E)(K / E)ᵀ and P = (Q E)(K / E)ᵀ, each cut off at the diagonal       need no state
    W = (1 / b + A below the diagonal)⁻¹, where b = beta / |k|²
    U = W (|k| V - (K E) S),  O = ((Q E) S + P U) / |q|,  S = E_last (S + (K / E)ᵀ U)       in order

Q and K stay as they came, and their norms scale rows of the small matrices.

A job takes one head's state through a run of tokens. `schedule` lists the jobs, and `walk` lays them end to
end and gives each SM an equal stretch. If that cuts a job, one SM does its beginning first and the next does
the rest last, so the state is seldom waited for.

A sequence much longer than a stretch is split instead. A segment takes any state S to M S + Z, and walking it
from the identity without values gives M, and from zero gives Z. `combine` chains these into the true state
at the start of each segment, and a second `walk` computes all the segments' outputs side by side.

The state's columns never meet. So where splitting does not pay and half the SMs would be idle, two SMs go
through each stretch, with half of the value channels each.
"""

import math

from tvm.backend.cuda.lang.pipeline import MBarrier, PipelineState, TMABar
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

C, D = 16, 128  # tokens in a chunk, channels in a head
LOG2E = math.log2(math.e)
STEEPEST = 5 * LOG2E  # -log2 of one token's decay at most, so E is between 2^-116 and 1
LIFT = 58  # E is kept times 2^LIFT and the state over 2^LIFT, which leaves both E and 1 / E room to spare
BOOST = 2**12  # gates are kept times this in fp16, so that the weakest do not underflow
ONE, UNBOOST = 0x3C00, 0x8C00  # 1 and -1 / BOOST in fp16
TF32_ONE = 0x3F800000
BF16_ONES, NO_DECAY = 0x3F803F80, 0xFF80FF80  # pairs of 1 and of -inf
TILE = C * 64 * 2  # bytes of a chunk's 64 channels
K, Q, G, V, SMALL = 0, 1, 4, 6, 8  # a slot's tiles; halves of K and Q alternate, so one wgmma reads both
SLOT, SLOTS = 9 * TILE, 12  # as many as shared memory holds
LOWER, UPPER, NORMS, DECAY = (SMALL * TILE + i for i in (0, 512, 768, 896))  # see `Ring`
PREPARERS, CARRIERS = 7, 8  # warps; one more loads. Half of the value channels need half the carriers.
OUTPUT, FIND_Z, FIND_M = 0, 1, 2  # what a job is for
CHAINS = 2  # the schedule's last table
TMA = {"dispatch": "tma_explicit", "prefetch_tensormap": True}
MMA = "mma.sync.aligned.m16n8k{0}.row.col.{1}.{2}.{2}.{1}"
WGMMA = "wgmma.mma_async.sync.aligned.m64n{0}k{1}.f32.{2}.{2}"
LDMATRIX, STMATRIX = "ldmatrix.sync.aligned.m8n8.x4{}.shared.b16", "stmatrix.sync.aligned.m8n8.x4.shared.b16"
SWIZZLED = TILE // 16 << 16 | 1024 // 16 << 32 | 1 << 62  # a wgmma descriptor's bits for one of our tiles
EVERY_LANE = 0xFFFFFFFF
HALVES = 0.73  # the time of a chunk with half of the value channels, as a share of the whole
KNOBS = {"overhead": [3, 6, 10], "link": [2, 3, 5]}


# Plain functions run while the kernel is being built: they emit instructions and return registers.
def ptx(instruction, dtype, count, *operands):
    """Emit an instruction, and return its `count` results."""
    out = registers(count, dtype)
    T.evaluate(T.ptx[instruction](*out, *operands))
    return out


def part(values, first, count):
    return [values[first + i] for i in range(count)]


def registers(count, dtype):
    return part(T.alloc_local((count,), dtype), 0, count)


def kept(value, dtype="float32"):
    """A value that is computed here and once, however often it is used."""
    register = T.alloc_local((1,), dtype)
    T.buffer_store(register, value, [0])
    return register[0]


def assign(targets, values):
    for register, value in zip(targets, values, strict=True):
        T.buffer_store(register.source, value, register.indices)


def exp2(x):
    return ptx("ex2.approx.ftz.f32", "float32", 1, x)[0]


def logistic(x, most):
    """most / (1 + 2^x)"""
    return ptx("rcp.approx.ftz.f32", "float32", 1, exp2(x) * (1 / most) + 1 / most)[0]


def packed(values, kind="bf16"):
    """fp32 values rounded to 16 bits, two in a register. An accumulator so becomes an operand."""
    pairs = zip(values[::2], values[1::2], strict=True)
    return [ptx(f"cvt.rn.{kind}x2.f32", "uint32", 1, high, low)[0] for low, high in pairs]


def unpacked(pairs):
    return [T.reinterpret("float32", x) for pair in pairs for x in (pair << 16, pair & T.uint32(0xFFFF0000))]


def scaled(pairs, factors):
    return [ptx("mul.rn.bf16x2", "uint32", 1, *both)[0] for both in zip(pairs, factors, strict=True)]


def fma(a, b, c):
    return ptx("fma.rn.bf16x2", "uint32", 1, a, b, c)[0]


def reciprocals(pair):
    """1 / x for two positive bf16 values, without the special-function unit, which is busy.

    Negating the exponent gives a guess y within 6%. If x y = 1 - e, then y (1 + e + e²) is within e³.
    """
    y = kept(T.uint32(0x7EF37EF3) - pair, "uint32")
    e = fma(ptx("neg.bf16x2", "uint32", 1, pair)[0], y, T.uint32(BF16_ONES))
    return fma(y, fma(e, e, e), y)


def shuffle(value, source, dtype="float32"):
    return kept(T.tvm_warp_shuffle(T.uint32(EVERY_LANE), value, source, 32, 32), dtype)


def pinned(value, lane, dtype="uint32"):
    """A value that stays in its register. But for the shuffle, ptxas would work it out at each use."""
    return shuffle(value, lane, dtype)


def over_lanes(operation, value):
    return ptx(f"redux_sync.{operation}.s32", "int32", 1, value, T.uint32(EVERY_LANE))[0]


def load(tensor, *index):
    """Not through the non-coherent cache, whose loads might pass the wait in `follow`."""
    kind = {"float32": "f32", "int32": "s32"}[str(tensor.dtype)]
    return ptx(f"ld.global.{kind}", str(tensor.dtype), 1, tensor.ptr_to(list(index)))[0]


def follow():
    """Wait for the launch before, and let the next one be set up meanwhile."""
    T.evaluate(T.ptx.griddepcontrol.wait())
    T.evaluate(T.ptx.griddepcontrol.launch_dependents())


def ceiling(a, b):
    return T.truncdiv(a + b - 1, b)


def fragment(place, trans=""):
    return ptx(LDMATRIX.format(trans), "uint32", 4, place)


def transposed(block):
    return ptx("movmatrix.sync.aligned.m8n8.trans.b16", "uint32", 1, block)[0]


def address(tensor, *index):
    return T.reinterpret("uint64", tensor.ptr_to(list(index)))


def shared(table, *index):
    return T.cuda.cvta_generic_to_shared(table.ptr_to(list(index)))


def right(b):
    """A fragment's four blocks in the order that the right-hand side of a product takes them."""
    return b[::2] + b[1::2]


def mma(a, b, start=None, kind="bf16"):
    return ptx(MMA.format(8 * len(b), "f32", kind), "float32", 4, *a, *b, *(start or [T.float32(0)] * 4))


def product(a, b, start=None, kind="bf16"):
    """start + a bᵀ for 16 x 16 fragments. Item i is in `row(i)` and `column(i)`."""
    return [x for n in (0, 2) for x in mma(a, b[n : n + 2], start and start[2 * n : 2 * n + 4], kind)]


def lower_product(a, b, start=()):
    """The same, for the three lower blocks of a triangular b."""
    return mma(a[:2], b[:1], start[:4]) + mma(a, b[1:], start[4:])


def row(i, lane):
    return lane // 4 + i // 2 % 2 * 8


def column(i, lane):
    return i // 4 * 8 + lane % 4 * 2 + i % 2


def descriptor(place):
    return T.cast(place % 2**18 // 16, "uint64") | T.uint64(SWIZZLED)


@T.meta_class
class Ring:
    """Each slot holds a chunk. K, Q and G turn into K E, Q E and K / E where they lie.

    The last tile has each lane's blocks of W and P (LOWER for the last 8 tokens, UPPER for the first), each
    token's |k| and output scale (NORMS), and E_last (DECAY).
    """

    def __init__(self, pool):
        self.tiles = pool.alloc_tcgen05_mma_AB((SLOTS * 9, C, 64), "bfloat16")
        self.gate = pool.alloc((SLOTS, D + 4), "float32", align=16)  # the head's shifts, then its slope
        self.chunk = pool.alloc((SLOTS, 4), "int32", align=16)  # first token, tokens, head, kind of job
        self.job = pool.alloc((SLOTS, 4), "int32", align=16)  # chunks, was begun, goes on, outputs
        self.states = pool.alloc((SLOTS, 2), "uint64", align=16)  # where the state comes from, and goes
        self.loaded = TMABar(pool, 2 * PREPARERS)  # so each is always one warp's to wait for
        self.ready, self.done = MBarrier(pool, SLOTS), MBarrier(pool, SLOTS)

    def address(self, tile, row, col):
        """In the first slot."""
        return shared(self.tiles, tile, row, col)

    def strided(self, index, size):
        return self.address(0, 0, 0) + T.cast(index * size, "uint32")


def in_slot(place, s):
    return kept(place + T.cast(s * SLOT, "uint32"), "uint32")


@T.inline
def signal(barrier, s, lane):
    T.cuda.warp_sync()
    barrier.arrive(s, pred=lane == 0)


def halves(conditions, bits):
    """A register with these 16 bits in each half whose condition holds."""
    return sum(T.Select(x, T.uint32(bits << 16 * i), T.uint32(0)) for i, x in enumerate(conditions))


class Preparer:
    """A warp that works on a chunk in the tensor cores' own layout, in blocks of 16 channels.

    A fragment here is 8 tokens of K over the same 8 of Q, so three products give the lower blocks of A and P.
    """

    def __init__(self, ring, lane):
        self.ring, self.lane = ring, lane
        keys = ring.address(K + lane // 8 % 2, lane % 8, lane // 16 * 8)
        gates = ring.address(G, lane // 16 * 8 + lane % 8, lane // 8 % 2 * 8)
        self.corners = [kept(corner, "uint32") for corner in (keys, gates)]

        def where(condition, bits, i=0):  # register i of a fragment
            holds = [condition(row(2 * i, lane), column(2 * i + half, lane)) for half in range(2)]
            return pinned(
                sum(T.Select(x, T.uint32(bits << 16 * n), T.uint32(0)) for n, x in enumerate(holds)), lane
            )

        self.triangle = [where(lambda r, c: c <= r, UNBOOST, i) for i in range(4)]
        self.joins = [where(lambda r, c, n=n: (r // n ^ 1 == c // n) & (c < r), 0xFFFF) for n in (1, 2, 4)]
        self.identity, self.lower = where(lambda r, c: c == r, ONE), where(lambda r, c: c <= r, 0xFFFF)

    def begin(self, s):
        self.s, (self.keys, self.gates) = s, (in_slot(corner, s) for corner in self.corners)
        self.slope = kept(self.ring.gate[s, D])
        self.shifts = kept(shared(self.ring.gate, s, self.lane // 4 * 4), "uint32")
        self.blocks, self.totals = ([[kept(0.0) for _ in range(4)] for _ in range(n)] for n in (3, 2))
        self.squares = [kept(T.uint32(0), "uint32") for _ in range(4)]  # of Q
        self.fetched = self.fetch(0)

    def fetch(self, i):
        """Block i of each half of G, and their shifts."""
        place = kept(self.gates ^ T.cast(32 * i, "uint32"), "uint32")
        shifts = ptx("ld.shared.v4.f32", "float32", 4, self.shifts + T.cast(128 * i, "uint32"))
        return [fragment(place + half * TILE, ".trans") for half in range(2)] + [shifts]

    def exponents(self, half, chosen):
        """log2 E + LIFT. The running sum of the gates is a triangle of ones times them.

        LIFT would cost E_last the digits of a weak decay, so its sum goes apart, in the `chosen` columns.
        """
        g, shifts = unpacked(self.fetched[half]), self.fetched[2][2 * half :]
        gates = [logistic(x * self.slope + shifts[j // 2 % 2], STEEPEST * BOOST) for j, x in enumerate(g)]
        gates = right(packed(gates, "f16"))
        sums = product(self.triangle, gates, [T.float32(LIFT)] * 8, kind="f16")
        assign(self.totals[half], mma(gates, chosen, self.totals[half], kind="f16"))
        return sums

    def apply_decay(self, i):
        """Leave K E, Q E and K / E in block i of each half."""
        keys, gates = (
            kept(corner ^ T.cast(32 * i, "uint32"), "uint32") for corner in (self.keys, self.gates)
        )
        both, none = T.uint32(UNBOOST << 16 | UNBOOST), T.uint32(0)
        chosen = [kept(T.Select(self.lane // 4 == 2 * i + n, both, none), "uint32") for n in range(2)]
        sums = [self.exponents(half, chosen) for half in range(2)]
        halves = [[fragment(keys + 2 * half * TILE + token * 128) for token in (0, 8)] for half in range(2)]
        for old, new in zip(self.fetched, self.fetch(i + 1 & 3), strict=True):
            assign(old, new)
        Es = [[exp2(x) for x in half] for half in sums]
        for half, kq in enumerate(halves):
            up = packed(Es[half])
            down = [reciprocals(x) for x in up]
            decayed = [scaled(kq[n], [up[n], up[n], up[n + 2], up[n + 2]]) for n in range(2)]
            over = [scaled(kq[n][::2], down[n::2]) for n in range(2)]
            for (m, n), block in zip(((0, 0), (1, 0), (1, 1)), self.blocks, strict=True):
                assign(block, mma(decayed[m], over[n], block))
            queries = [kq[j % 2][j // 2 * 2 + 1] for j in range(4)]
            assign(self.squares, [fma(q, q, total) for q, total in zip(queries, self.squares, strict=True)])
            for n in range(2):
                T.evaluate(T.ptx[STMATRIX](keys + 2 * half * TILE + n * 8 * 128, *decayed[n]))
            T.evaluate(T.ptx[STMATRIX](gates + half * TILE, *over[0], *over[1]))

    def put(self, instruction, place, *values, **options):
        T.evaluate(T.ptx[f"st.shared.{instruction}"](in_slot(place, self.s), *values, **options))

    def put_decay(self):
        """E_last as two tf32 terms. A row of 16 bytes has channels c and c + 8, and 8 rows take 144 bytes."""
        place = self.ring.strided(self.lane % 4 * 9 + self.lane // 4, 16)
        for half, total in enumerate(self.totals):
            decay = [exp2(total[n] + total[n + 2]) for n in range(2)]
            high = [
                T.reinterpret("float32", T.reinterpret("uint32", x) & T.uint32(0xFFFFE000)) for x in decay
            ]
            low = [x - y for x, y in zip(decay, high, strict=True)]
            self.put("v4.f32", place + (DECAY + 4 * 144 * half), *high, *low)

    def invert(self, N):
        """(I - N)⁻¹ in fp16, as three lower 8 x 8 blocks. Only what is below N's diagonal counts.

        If X inverts the diagonal blocks of some size, and N' is the part of N that joins them in pairs, then
        X + X N' X inverts blocks of twice that size. No item of the inverse exceeds 1, so little cancels.
        """
        zero = T.uint32(0)

        def times(a, b, start=(zero, zero)):  # two pairs of 8 x 8 blocks at once
            b = [x if x is zero else transposed(x) for x in b]
            return ptx(MMA.format(16, "f16", "f16"), "uint32", 2, a[0], zero, zero, a[1], *b, *start)

        X = [kept(x & self.joins[0] | self.identity, "uint32") for x in N[::2]]
        for mask in self.joins[1:]:
            X = times(times(X, [x & mask for x in N[::2]]), X, X)
        return X[0], times(times([X[1], zero], [N[1], zero]), [X[0], zero])[0], X[1]

    def put_matrices(self, beta, has_values):
        """W, P and the norms. E cancels on A's diagonal, which is therefore |k|²."""
        ring, lane = self.ring, self.lane
        A, P = ([x for block in self.blocks for x in block[n : n + 2]] for n in (0, 2))
        q_squares = mma(self.squares, [T.uint32(BF16_ONES)] * 2)[::2]
        mine = [T.Select(lane // 4 % 2 == 0, A[i], A[i + 1]) for i in (0, 4)]
        squares = [kept(shuffle(x, lane // 4 * 4 + lane // 8) + 1e-6) for x in mine]
        # With √b on both sides, A and its inverse have items of at most 1, which fp16 holds well.
        beta = [ptx("cvt.f32.bf16", "float32", 1, x)[0] for x in beta]
        roots = [kept(T.rsqrt((1 + exp2(beta[r] * -LOG2E)) * squares[r])) for r in range(2)]
        across = [shuffle(roots[i // 4], column(i, lane) % 8 * 4) for i in (0, 1, 4, 5)]
        items = (0, 1, 2, 3, 6, 7)  # of a fragment; the other two are above the diagonal in every lane
        scales = [kept(roots[i // 2 % 2] * across[i // 4 * 2 + i % 2]) for i in items]
        N = packed([-x * scale for x, scale in zip(A, scales, strict=True)], "f16")
        X = [T.cast(pair >> shift, "uint16") for pair in self.invert(N) for shift in (0, 16)]
        W = packed([ptx("cvt.f32.f16", "float32", 1, x)[0] * y for x, y in zip(X, scales, strict=True)])
        P = [x if i == 1 else x & self.lower for i, x in enumerate(packed(P))]
        self.put("v4.b32", ring.strided(lane, 16) + LOWER, *W[1:], *P[1:])
        self.put("v2.b32", ring.strided(lane, 8) + UPPER, W[0], P[0])
        norms = [T.Select(has_values, T.sqrt(x), 0.0) for x in squares]
        norms += [T.rsqrt(x * D + D * 1e-6) for x in q_squares]
        self.put("v4.f32", ring.strided(lane // 4, 16) + NORMS, *norms, pred=lane % 4 < 1)


def pad(ring, s, t, lane):
    """Make row t a token that neither decays the state nor writes to it."""
    place = in_slot(ring.address(lane // 8, t, lane % 8 * 8), s)
    for tile, pair in ((K, T.uint32(0)), (G, T.Select(lane < 16, T.uint32(NO_DECAY), T.uint32(0)))):
        T.evaluate(T.ptx.st.shared.v4.b32(place + tile * TILE, *[pair] * 4))


@T.inline
def prepare_chunks(ring, warp, lane, beta):
    """All the work that needs no state. The warps take chunks in turn."""
    preparer = T.meta_var(Preparer(ring, lane))
    s: T.int32 = warp
    turn: T.int32 = 0
    while turn >= 0:
        T.cuda.iket.range_push("wait for data")
        ring.loaded.wait(warp + (turn & 1) * PREPARERS, turn >> 1 & 1)
        T.cuda.iket.range_pop()
        token, tokens, h, kind = T.meta_var(ptx("ld.shared.v4.s32", "int32", 4, ring.chunk.ptr_to([s, 0])))
        turn = T.Select(tokens < 0, -1, turn + 1)
        if tokens >= 0:
            T.cuda.iket.range_push("decay")
            betas = T.alloc_local((2,), "uint16")  # as they come, so that nothing waits for them yet
            for r in T.unroll(2):
                betas[r] = 0
                place: T.let = beta.ptr_to([token + row(2 * r, lane), h])
                T.ptx.ld.global_.u16(betas[r], place, pred=row(2 * r, lane) < tokens, preserve_dst=True)
            if tokens < C:  # the other rows are the next sequence's, and might not even be finite
                for t in T.serial(tokens, C, unroll=False):
                    pad(ring, s, t, lane)
                T.cuda.warp_sync()
            preparer.begin(s)
            for i in T.serial(4, unroll=False):  # unrolled, it would spill
                preparer.apply_decay(i)
            T.cuda.iket.range_pop()
            T.cuda.iket.range_push("inverse")
            preparer.put_decay()
            preparer.put_matrices(part(betas, 0, 2), kind != FIND_M)
            T.ptx.fence.proxy.async_.shared__cta()  # wgmma will read the tiles
            T.cuda.iket.range_pop()
        signal(ring.ready, s, lane)
        s += T.Select(s < SLOTS - PREPARERS, PREPARERS, PREPARERS - SLOTS)


def wait(pending):
    T.evaluate(T.ptx.wgmma.wait_group.sync.aligned(pending))


@T.meta_class
class Carrier:
    """A warp that holds 16 rows of Sᵀ, so everything here is transposed.

    Any value channel may take any row. A lane's two rows are adjacent channels, which it moves together.
    """

    def __init__(self, ring, warp, lane, stride):
        self.ring, self.lane, self.stride = ring, lane, stride
        self.value = 16 * warp + lane // 4 * 2
        self.state, self.read, self.decay, self.norms = (registers(n, "float32") for n in (64, 16, 32, 8))
        self.values, self.W, self.P = (registers(n, "uint32") for n in (4, 3, 3))
        self.output, self.unwritten = T.local_scalar("uint64"), T.local_scalar("int32")
        self.choice = [
            pinned(T.Select(lane % 2 == i, T.uint32(TF32_ONE), T.uint32(0)), lane) for i in range(2)
        ]
        self.choice += [kept(T.uint32(0), "uint32") for _ in range(2)]
        places = [ring.address(V + warp // 4, column(i, lane), self.value % 64) for i in range(2)]
        places += [ring.strided(*x) for x in ((lane, 16), (lane, 8), (lane % 4, 32))]
        self.places = [pinned(place, lane) for place in places]  # of this lane's operands in the first slot
        self.s, self.offset = kept(0, "int32"), kept(0, "int32")  # the slot in use
        self.tiles = kept(descriptor(ring.address(0, 0, 0)), "uint64")

    def move_to(self, s):
        """The next slot. Adding a step to the addresses takes fewer instructions than working them out."""
        step = kept(T.Select(s == 0, (1 - SLOTS) * SLOT, SLOT), "int32")
        moved = s, self.offset + step, self.tiles + T.cast(step >> 4, "uint64")
        assign([self.s, self.offset, self.tiles], moved)

    def tile(self, tile, offset=0):
        return self.tiles + T.uint64((tile * TILE + offset) // 16)

    def pairs(self, state):
        """The state's registers in pairs, each with its address in a copy in global memory."""
        first = kept(state + T.cast(4 * (column(0, self.lane) * D + self.value), "uint64"), "uint64")
        items = [i for i in range(64) if row(i, 0) == 0]
        return [(self.state[i : i + 3 : 2], first + T.uint64(4 * column(i, 0) * D)) for i in items]

    def load_state(self, source):
        for pair, place in self.pairs(source):
            assign(pair, [x * 2.0**-LIFT for x in ptx("ld.global.v2.f32", "float32", 2, place)])

    def store_state(self, target):
        for pair, place in self.pairs(target):
            T.evaluate(T.ptx.st.global_.v2.f32(place, *(x * 2.0**LIFT for x in pair)))

    def set_diagonal(self, item):
        gap = kept(self.value - column(0, self.lane), "int32")
        assign(self.state, [T.Select(gap == column(i, 0) - i // 2 % 2, item, 0.0) for i in range(64)])

    def start_reading(self, first, count):
        """Start to add so many blocks of 16 key channels to (K E) S and (Q E) S."""
        rounded = packed(self.state[8 * first : 8 * (first + count)])
        T.evaluate(T.ptx.wgmma.fence.sync.aligned())
        for i in range(first, first + count):
            operands = *part(rounded, 4 * (i - first), 4), self.tile(K + i // 4 * 2, i % 4 * 32)
            T.evaluate(T.ptx[WGMMA.format(32, 16, "bf16")](*self.read, *operands, i > 0, 1, 1, 0))
        T.evaluate(T.ptx.wgmma.commit_group.sync.aligned())

    def load_operands(self):
        even, odd, lower, upper, norms = (place + T.cast(self.offset, "uint32") for place in self.places)
        for register, place in zip(self.values, (even, odd, even + 8 * 128, odd + 8 * 128), strict=True):
            T.evaluate(T.ptx.ld.shared.b32(register, place))
        for i in range(2):
            T.evaluate(T.ptx.ld.shared.v4.f32(*part(self.norms, 4 * i, 4), norms + (NORMS + 16 * i)))
        T.evaluate(T.ptx.ld.shared.v2.b32(self.W[0], self.P[0], upper + UPPER))
        T.evaluate(T.ptx.ld.shared.v4.b32(*self.W[1:], *self.P[1:], lower + LOWER))

    @T.inline
    def finish_reading(self, ahead):
        """Load the chunk's small operands meanwhile, and wait for the next chunk, where that is free too."""
        self.load_operands()
        ahead.advance()
        T.cuda.iket.range_push("wait for a chunk")
        self.ring.ready.wait(ahead.stage, ahead.phase)
        T.cuda.iket.range_pop()
        wait(0)

    def start_loading_decay(self):
        """Every lane needs 32 of E_last's factors, and loads would keep shared memory busy with the copies.

        A wgmma reads them once for four warps. `choice` adds up the two terms of a row's first channel in a
        lane's upper row of the product, and of its second in the lower.
        """
        table = self.tile(0, DECAY) - T.uint64(SWIZZLED - (144 // 16 << 32))  # plain rows of 16 bytes
        T.evaluate(T.ptx[WGMMA.format(64, 8, "tf32")](*self.decay, *self.choice, table, False, 1, 1))

    def start_updating(self, is_last):
        """Start to add the chunk to the state, and store its output meanwhile."""
        of_value, of_output = ([self.norms[i % 2 * 4 + i // 4 + n] for i in range(8)] for n in (0, 2))
        values = unpacked(self.values)
        wanted = [values[i // 4 * 4 + i % 2 * 2 + i // 2 % 2] * of_value[i] - self.read[i] for i in range(8)]
        U = packed(lower_product(packed(wanted), self.W))
        out = lower_product(U, self.P, self.read[8:])  # first, or it would queue behind the wgmma
        T.evaluate(T.ptx.wgmma.fence.sync.aligned())
        self.start_loading_decay()
        for half in range(2):
            state = part(self.state, 32 * half, 32)
            T.evaluate(T.ptx[WGMMA.format(64, 16, "bf16")](*state, *U, self.tile(G + half), True, 1, 1, 1))
            T.evaluate(T.ptx.wgmma.commit_group.sync.aligned())
        pairs = {
            column(i, 0): packed([x * of_output[i] for x in out[i : i + 3 : 2]])[0] for i in (0, 1, 4, 5)
        }
        for token, pair in pairs.items():
            is_wanted = (token if is_last else 0) < self.unwritten  # only the last chunk can be short
            T.evaluate(
                T.ptx.st.global_.b32(self.output + T.uint64(token * self.stride), pair, pred=is_wanted)
            )
        assign([self.output], [self.output + T.uint64(C * self.stride)])

    def apply_decay(self, half):
        for i in range(32 * half, 32 * half + 32):
            assign([self.state[i]], [self.state[i] * self.decay[i // 4 * 2 + i % 2]])

    def read_after_update(self):
        for half in range(2):  # the tensor cores work on one half while we scale and round the other
            wait(1)
            self.apply_decay(half)
            self.start_reading(4 * half, 4)

    @T.inline
    def carry(self, ahead, chunks):
        """Take the state through so many chunks. The last stays in use, and `ahead` is the one after it."""
        self.start_reading(0, 8)
        self.finish_reading(ahead)
        left: T.int32 = chunks - 1
        while left > 0:
            left -= 1
            s: T.int32 = self.s
            T.cuda.iket.range_push("update the state")
            self.start_updating(is_last=False)
            self.move_to(ahead.stage)
            T.cuda.iket.range_pop()
            T.cuda.iket.range_push("read the state")
            self.read_after_update()
            signal(self.ring.done, s, self.lane)
            T.cuda.iket.range_pop()
            self.finish_reading(ahead)
        self.unwritten -= (chunks - 1) * C
        self.start_updating(is_last=True)
        wait(0)
        self.apply_decay(0)
        self.apply_decay(1)


@T.inline
def carry_states(ring, warp, lane, cta, flags, o):
    carrier = Carrier(ring, warp, lane, 2 * o.shape[1].value * D)
    slot = PipelineState(SLOTS, 0)
    ring.ready.wait(0, 0)
    while ring.job[slot.stage, 0] > 0:
        token, h, kind = T.meta_var([kept(ring.chunk[slot.stage, i], "int32") for i in (0, 2, 3)])
        chunks, begun, outputs = T.meta_var([kept(ring.job[slot.stage, i], "int32") for i in (0, 1, 3)])
        carrier.output = address(o, token + column(0, lane), h, carrier.value)
        carrier.unwritten = pinned(outputs - column(0, lane), lane, "int32")
        missing: T.int32 = begun
        while missing != 0:  # from the same warp of the CTA before
            missing = ptx("ld.acquire.gpu.global.s32", "int32", 1, flags(cta - 1, warp))[0]
        source: T.uint64 = ring.states[slot.stage, 0]
        if source != T.uint64(0):
            carrier.load_state(source)
        else:
            carrier.set_diagonal(kept(T.Select(kind == FIND_M, 2.0**-LIFT, 0.0)))
        carrier.carry(slot, chunks)
        target: T.uint64 = ring.states[carrier.s, 1]
        goes_on: T.int32 = ring.job[carrier.s, 2]
        signal(ring.done, carrier.s, lane)
        carrier.store_state(target)
        if goes_on != 0:
            T.cuda.warp_sync()
            T.ptx.st.release.gpu.global_.s32(flags(cta, warp), 0, pred=lane == 0)
        carrier.move_to(slot.stage)


def state_address(number, h, own, spare):
    """States are numbered by sequence, and then on through the workspace."""
    B = own.shape[0]
    return T.if_then_else(number < B, address(own, number, h, 0, 0), address(spare, number - B, h, 0, 0))


def load_tiles(ring, s, barrier, tensors, t, h):
    for tile, tensor in zip((K, Q, G, V), tensors, strict=True):
        for half, count in ((0, 1), (1, 1)) if tile < G else ((0, 2),):
            first, source = 9 * s + tile + 2 * half, tensor[2 * h + half : 2 * h + half + count, t : t + C, :]
            Tx.copy_async(ring.tiles[first : first + count, :, :], source, mbar=barrier, **TMA)


def shifts_of(dt_bias, h, channels, slope):
    return [kept(load(dt_bias, h, channel) * slope) for channel in channels]


def chunks_in(tokens):
    """An empty sequence takes a chunk of padding, which copies its state."""
    return T.max((tokens + (C - 1)) // C, 1)


class Listed:
    """A walk's jobs, as `list_jobs` wrote them."""

    def __init__(self, tables, phase):
        self.tables, self.phase = tables, phase

    def header(self):
        return [load(self.tables, self.phase, 0, word) for word in range(3)]

    def start(self, j):
        return load(self.tables, self.phase, j, 0)

    def row(self, j):
        first, second = (self.tables.ptr_to([self.phase, j, word]) for word in (0, 4))
        return ptx("ld.global.v4.s32", "int32", 4, first) + ptx("ld.global.v2.s32", "int32", 2, second)


class Uncut:
    """The same for sequences of one length, if each job has a stretch to itself. That saves a launch."""

    def __init__(self, sizes):
        self.B, self.H, self.tokens = sizes.B, sizes.H, sizes.tokens[1]
        self.work = math.ceil(self.tokens / C) + sizes.overhead

    def header(self):
        return self.B, self.work, self.B * self.H * self.work

    def start(self, j):
        return (j - 1) * self.work

    def row(self, j):
        b = kept(j - 1, "int32")
        return self.start(j), b * self.tokens, T.int32(self.tokens), T.int32(OUTPUT), b, b


@T.inline
def load_chunks(ring, cta, lane, jobs, tensors, states, gates, overhead):
    """Go through this CTA's stretch from its last job to its first, and describe each chunk in its slot."""
    (initial, final, spare), (A_log, dt_bias), H = T.meta_var((states, gates, states[0].shape[1]))
    count, stretch, length = T.meta_var(jobs.header())
    begin: T.int32 = cta * stretch
    end: T.int32 = T.min(begin + stretch, length)
    j: T.int32 = 0
    for i in T.serial(lane, count, step=32, unroll=False):
        j += T.cast(jobs.start(1 + i) * H < end, "int32")
    j = over_lanes("add", j)
    slot = PipelineState(SLOTS, 1)
    turn = PipelineState(2 * PREPARERS, 0)
    while end > begin:
        start, token, tokens, kind, origin, goal = T.meta_var(jobs.row(j))
        chunks: T.int32 = chunks_in(tokens)
        h: T.int32 = T.truncdiv(end - 1 - start * H, chunks + overhead)
        place: T.int32 = start * H + h * (chunks + overhead)
        first: T.int32 = T.max(begin - place - overhead, 0)
        last: T.int32 = end - place - overhead
        end = place
        j -= T.cast(h == 0, "int32")
        target: T.uint64 = state_address(goal, h, final, spare)
        source: T.uint64 = target  # where the CTA before leaves it
        if first == 0:
            source = T.Select(kind == OUTPUT, state_address(origin, h, initial, spare), T.uint64(0))
        # A gate is a logistic function of g slope + shift. The slope is never 0, since padding has g = -inf.
        slope: T.float32 = exp2(T.max(load(A_log, h) * LOG2E, -100.0)) * -LOG2E
        channels = T.meta_var([lane // 8 * 16 + lane % 8 + i for i in (0, 8, 64, 72)])  # as they are read
        shifts = T.meta_var(shifts_of(dt_bias, h, channels, slope))
        for chunk in T.serial(first, last, unroll=False):
            s: T.int32 = slot.stage
            ring.done.wait(s, slot.phase)
            T.ptx.st.shared.v4.f32(ring.gate.ptr_to([s, 4 * lane]), *shifts)
            T.cuda.warp_sync()
            if T.cuda.elect_sync():
                ring.gate[s, D] = slope
                T.ptx.fence.proxy.async_.shared__cta()  # TMA will overwrite what the carriers have read
                t: T.let = token + chunk * C
                T.ptx.st.shared.v4.s32(ring.chunk.ptr_to([s, 0]), t, T.min(tokens - chunk * C, C), h, kind)
                cuts = T.meta_var([T.cast(cut, "int32") for cut in (first > 0, last < chunks)])
                outputs: T.let = T.Select(kind == OUTPUT, tokens - first * C, 0)
                T.ptx.st.shared.v4.s32(ring.job.ptr_to([s, 0]), last - first, *cuts, outputs)
                T.ptx.st.shared.v2.u64(ring.states.ptr_to([s, 0]), source, target)
                ring.loaded.arrive(turn.stage, 8 * TILE)
                load_tiles(ring, s, ring.loaded.ptr_to([turn.stage]), tensors, t, h)
                if chunk == 0 and kind == OUTPUT:
                    T.ptx.cp.async_.bulk.prefetch.L2.global_(source, T.uint32(4 * D * D))
            slot.advance()
            turn.advance()
    for _ in T.serial(PREPARERS, unroll=False):  # a chunk of -1 tokens ends each warp that meets it
        ring.done.wait(slot.stage, slot.phase)
        if lane == 0:
            T.ptx.st.shared.v4.s32(ring.chunk.ptr_to([slot.stage, 0]), 0, -1, 0, 0)
            ring.job[slot.stage, 0] = 0
            ring.loaded.arrive(turn.stage, 0)
        slot.advance()
        turn.advance()


class Sizes:
    def __init__(self, B, H, tokens, sms, overhead, link):
        self.B, self.H, self.tokens, self.overhead, self.link = B, H, tokens, overhead, link
        # Splitting does some work three times and takes two more launches. These times are the longest job's.
        chunks, fewest = tokens[-1] / C, H * (B if len(tokens) == 2 else 1)  # jobs of that length
        split = 3 * chunks / (sms / fewest + 2) + 7 * overhead + 2 * link * math.ceil(8 * fewest / sms)
        parts = 2 if sms >= 2 * B * H else 1
        self.split = split < chunks * (HALVES if parts == 2 else 1)
        self.parts = 1 if self.split else parts  # SMs that go through each stretch
        self.sms = sms = sms // self.parts
        self.scheduled = self.split or len(tokens) == 1 or sms < B * H  # or each job has its own stretch
        # Fewer than sms / H sequences are split, and at most as many whole segments fill the second walk.
        segments = 2 * sms // H + 1 if self.split else 0
        self.tables, self.flags = (3, 1 + B + 2 * segments, 8), (2, sms, CARRIERS)
        self.spare = (max(2 * segments, 1), H, D, D)


def walker(sizes, phase):
    B, H, N = sizes.B, sizes.H, math.prod(sizes.tokens)
    tokens, states = (*sizes.tokens, H, D), (B, H, D, D)
    # By half of a head, then by token: sequences of one length lie end to end too.
    flat = {"layout": T.TileLayout(T.S[(2 * H, N, 64) : (64, H * D, 1)])}
    parts, carriers = sizes.parts, CARRIERS // sizes.parts

    @T.prim_func
    def walk(
        q: T.Buffer(tokens, "bfloat16"),
        k: T.Buffer(tokens, "bfloat16"),
        v: T.Buffer(tokens, "bfloat16"),
        g: T.Buffer(tokens, "bfloat16"),
        beta: T.Buffer(tokens[:-1], "bfloat16"),
        A_log: T.Buffer((H,), "float32"),
        dt_bias: T.Buffer((H, D), "float32"),
        initial_state: T.Buffer(states, "float32"),
        o: T.Buffer(tokens, "bfloat16"),
        final_state: T.Buffer(states, "float32"),
        workspace_tables: T.Buffer(sizes.tables, "int32"),
        workspace_flags: T.Buffer(sizes.flags, "int32"),
        workspace_states: T.Buffer(sizes.spare, "float32"),
    ):
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})  # without this, ptxas ignores setmaxnreg
        cta = T.cta_id([sizes.sms * parts])
        warp = T.warp_id([16])
        lane = T.lane_id([32])
        follow()
        pool = T.SMEMPool()
        ring = Ring(pool)
        pool.commit()
        ring.loaded.init(1)
        ring.ready.init(1)
        ring.done.init(carriers)
        T.cuda.cta_sync()
        if warp < carriers:
            T.ptx.setmaxnreg.inc.sync.aligned.u32(152)
            flags = T.meta_var(lambda cta, warp: workspace_flags.ptr_to([phase, cta, warp]))
            carry_states(ring, cta % parts * carriers + warp, lane, cta // parts, flags, o.view(N, H, D))
        else:
            T.ptx.setmaxnreg.dec.sync.aligned.u32(104)
            if warp < carriers + PREPARERS:
                prepare_chunks(ring, warp - carriers, lane, beta.view(N, H))
            elif warp == carriers + PREPARERS:
                jobs = T.meta_var(Listed(workspace_tables, phase) if sizes.scheduled else Uncut(sizes))
                tensors = T.meta_var([x.view(2 * H, N, 64, **flat) for x in (k, q, g, v)])
                homes = T.meta_var((initial_state, final_state, workspace_states))
                load_chunks(ring, cta // parts, lane, jobs, tensors, homes, (A_log, dt_bias), sizes.overhead)

    return walk


def running_sum(total, value, lane):
    """`total` plus the values of the lanes below. All the lanes' values are then added to `total`."""
    value = upto = kept(value, "int32")
    for step in (1, 2, 4, 8, 16):
        upto = kept(upto + T.Select(lane >= step, shuffle(upto, lane - step & 31, "int32"), 0), "int32")
    mine = kept(total + upto - value, "int32")
    assign([total], [total + shuffle(upto, 31, "int32")])
    return mine


def put(tables, table, j, *words):
    for i, word in enumerate(words):
        T.buffer_store(tables, word, [table, j, i])


def put_headers(sizes, tables, rows, works, longest):
    for i in range(2):
        length = works[i] * sizes.H
        stretch = T.max(longest[i] + sizes.overhead, ceiling(length, sizes.sms))  # so no job is cut twice
        put(tables, i, 0, rows[i], stretch, length)
    put(tables, CHAINS, 0, rows[CHAINS])


@T.inline
def choose_split(sizes, chunks, longest, cuts, warp, lane):
    """Each pair of warps prices one `lead`, the most chunks of a sequence that the first walk finishes.

    The best is under twice an even share of all chunks, or else the whole of the longest sequence. `step` is
    the most chunks in a segment, and the odd warp rounds the count of segments down. Times are in chunks.
    """
    B, H, sms, overhead, link = T.meta_var((sizes.B, sizes.H, sizes.sms, sizes.overhead, sizes.link))
    offers = T.alloc_buffer((3, 32), "int32", scope="shared")
    total: T.int32 = 0
    for b in T.serial(lane, B, step=32):
        total += chunks(b)
    total = over_lanes("add", total)
    even: T.int32 = ceiling(total * H, sms)
    lead: T.int32 = T.Select(warp < 2, longest, T.min(even + (warp // 2 - 1) * ceiling(even, 14), longest))
    rest: T.int32 = 0
    chains: T.int32 = 0
    for b in T.serial(lane, B, step=32):
        rest += T.max(chunks(b) - lead, 0)
        chains += T.cast(chunks(b) > lead, "int32")
    rest = over_lanes("add", rest)
    linking: T.int32 = link * ceiling(
        8 * H * over_lanes("add", chains), sms
    )  # for each segment, in `combine`
    shortest: T.let = T.sqrt(T.cast(linking * (longest - lead), "float32"))  # any less loses more there
    step: T.int32 = T.max(T.max(ceiling(rest * H, sms), T.cast(shortest, "int32")), 1)
    if warp % 2 == 1 and longest - lead > step:
        step = ceiling(longest - lead, T.truncdiv(longest - lead, step))
    segments: T.int32 = 0
    finding: T.int32 = 0  # the work of finding M and Z
    for b in T.serial(lane, B, step=32):
        if chunks(b) > lead:
            count: T.int32 = ceiling(chunks(b) - lead, step)
            segments += count
            finding += 2 * (count - 1) * (ceiling(chunks(b) - lead, count) + overhead)
    work: T.int32 = total - rest + B * overhead + over_lanes("add", finding)
    time: T.int32 = T.max(lead + overhead, ceiling(work * H, sms))
    work = rest + over_lanes("add", segments) * overhead
    if rest > 0:
        time += T.max(step + overhead, ceiling(work * H, sms))
        time += linking * ceiling(longest - lead, step)
    if lane == 0:
        offers[0, warp] = time
        offers[1, warp] = lead
        offers[2, warp] = step
    T.cuda.cta_sync()
    least: T.int32 = over_lanes("min", offers[0, lane])
    best: T.int32 = over_lanes("min", T.Select(offers[0, lane] == least, lane, 32))
    assign(cuts, [offers[1, best], offers[2, best]])


@T.inline
def list_jobs(sizes, offset, tables, flags):
    """Write three tables, each after a header: the first walk's jobs, the second's, and chains to combine.

    A job's row stands for all heads: (the work before it for one head, first token, tokens, kind, the state
    that it starts from, the state that it ends in). States are numbered by sequence, and then on through the
    workspace, where each segment has two: its start, and M of the segment before.
    """
    B, overhead, chunks = T.meta_var(
        (sizes.B, sizes.overhead, lambda b: chunks_in(offset(b + 1) - offset(b)))
    )
    T.device_entry()
    T.cta_id([1])
    warp = T.warp_id([32])
    lane = T.lane_id([32])
    follow()
    for i in T.serial(32 * warp + lane, 2 * sizes.sms * CARRIERS, step=1024):
        flags[i // (sizes.sms * CARRIERS), i // CARRIERS % sizes.sms, i % CARRIERS] = 1
    longest: T.int32 = 0
    for b in T.serial(lane, B, step=32):
        longest = T.max(longest, chunks(b))
    longest = over_lanes("max", longest)
    lead, step = T.meta_var([kept(x, "int32") for x in (longest, 1)])
    if sizes.split:
        choose_split(sizes, chunks, longest, [lead, step], warp, lane)
    rows, works = T.meta_var([[kept(0, "int32") for _ in range(n)] for n in (3, 2)])  # of each table so far
    for group in T.serial(0, B, step=32):  # a lane for each sequence, and a warp for each of its segments
        b: T.int32 = T.min(group + lane, B - 1)
        real: T.int32 = T.cast(group + lane < B, "int32")
        token: T.int32 = offset(b)
        tokens: T.int32 = offset(b + 1) - token
        beyond: T.int32 = real * T.max(chunks(b) - lead, 0) if sizes.split else 0
        count: T.int32 = ceiling(beyond, step)
        size: T.int32 = ceiling(beyond, T.max(count, 1))
        links: T.int32 = T.max(count - 1, 0)
        leading: T.int32 = chunks(b) - beyond + overhead
        j = T.meta_var(running_sum(rows[0], real + 2 * links, lane))
        work = T.meta_var(running_sum(works[0], real * leading + 2 * links * (size + overhead), lane))
        goal: T.int32 = b
        if sizes.split:
            segment = T.meta_var(running_sum(rows[1], count, lane))
            later = T.meta_var(running_sum(works[1], beyond + count * overhead, lane))
            chain = T.meta_var(running_sum(rows[CHAINS], T.min(links, 1), lane))
            goal = T.Select(count > 0, B + 2 * segment, b)
            for i in T.serial(warp, count, step=32):
                t: T.let = (lead + i * size) * C
                run, start = T.meta_var(((token + t, T.min(tokens - t, size * C)), goal + 2 * i))
                end: T.let = T.Select(i < links, start, b)  # only the last segment's is wanted
                put(tables, 1, 1 + segment + i, later + i * (size + overhead), *run, OUTPUT, start, end)
                if i < links:
                    for m in T.unroll(2):
                        before: T.let = work + leading + (2 * i + m) * (size + overhead)
                        put(tables, 0, 2 + j + 2 * i + m, before, *run, FIND_Z + m, b, start + 2 + m)
            if warp == 0 and links > 0:
                put(tables, CHAINS, 1 + chain, 2 * segment, 2 * (segment + links))
        if warp == 0 and real > 0:
            put(tables, 0, 1 + j, work, token, T.min(tokens, lead * C), OUTPUT, b, goal)
    if warp == 0 and lane == 0:
        put_headers(sizes, tables, rows, works, (T.max(lead, step), step))


def scheduler(sizes):
    tables, flags = sizes.tables, sizes.flags

    @T.prim_func
    def schedule(workspace_tables: T.Buffer(tables, "int32"), workspace_flags: T.Buffer(flags, "int32")):
        list_jobs(sizes, lambda b: b * sizes.tokens[1], workspace_tables, workspace_flags)

    return schedule


def packed_scheduler(sizes):
    @T.prim_func
    def schedule(
        offsets: T.Buffer((sizes.B + 1,), "int32"),
        workspace_tables: T.Buffer(sizes.tables, "int32"),
        workspace_flags: T.Buffer(sizes.flags, "int32"),
    ):
        list_jobs(sizes, lambda b: offsets[b], workspace_tables, workspace_flags)

    return schedule


def two_terms(values):
    """Two bf16 fragments whose sum is within 2^-17 of these fp32 values."""
    high = packed(values)
    return high, packed([x - y for x, y in zip(values, unpacked(high), strict=True)])


def fours(space, places):
    """A fragment's values from two rows. Both operands take four adjacent keys, so their order is alike."""
    upper, lower = (ptx(f"ld.{space}.v4.f32", "float32", 4, place) for place in places)
    return upper[:2] + lower[:2] + upper[2:] + lower[2:]


@T.meta_class
class Chain:
    """A warp's 16 keys of 16 value channels, in the states of one head of a split sequence."""

    def __init__(self, spare, h, keys, values, lane):
        self.spare, self.h, self.keys, self.values, self.lane = spare, h, keys, values, lane
        self.S, self.Z, *self.M = (registers(8, "float32") for _ in range(10))

    def pairs(self, values, index):
        for i in range(0, 8, 2):
            place = [index, self.h, self.keys + row(i, self.lane), self.values + column(i, self.lane)]
            yield values[i : i + 2], self.spare.ptr_to(place)

    def load(self, values, index):
        for pair, place in self.pairs(values, index):
            T.evaluate(T.ptx.ld.global_.v2.f32(*pair, place))

    def fetch(self, index):
        self.load(self.Z, index)
        for i, block in enumerate(self.M):
            places = [
                [index + 1, self.h, self.keys + row(r, self.lane), 16 * i + self.lane % 4 * 4] for r in (0, 2)
            ]
            assign(block, fours("global", map(self.spare.ptr_to, places)))

    @T.inline
    def fetch_up_to(self, last, index):
        if index <= last:
            self.fetch(index)

    def link(self, index, last, board, turn):
        """S = M S + Z, which takes Z's place. The next M and Z are on their way meanwhile."""
        lane = self.lane
        for i, x in enumerate(self.S):
            T.buffer_store(board, x, [turn, column(i, lane), self.keys + row(i, lane)])
        M, large, small = [two_terms(block) for block in self.M], [kept(x) for x in self.Z], None
        self.fetch_up_to(last, index + 2)
        T.evaluate(T.cuda.cta_sync())
        for i, (m, m_low) in enumerate(M):
            places = [board.ptr_to([turn, row(r, lane), 16 * i + lane % 4 * 4]) for r in (0, 2)]
            s, s_low = map(right, two_terms(fours("shared", places)))
            large, small = product(m, s, large), product(m, s_low, product(m_low, s, small))
        assign(self.S, [x + y for x, y in zip(large, small, strict=True)])
        for pair, place in self.pairs(self.S, index):
            T.evaluate(T.ptx.st.global_.v2.f32(place, *pair))


def combiner(sizes):
    H = sizes.H

    @T.prim_func
    def combine(
        workspace_tables: T.Buffer(sizes.tables, "int32"), workspace_states: T.Buffer(sizes.spare, "float32")
    ):
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
        cta = T.cta_id([sizes.sms])
        warp = T.warp_id([8])
        lane = T.lane_id([32])
        board = T.alloc_buffer((2, 16, D + 16), "float32", scope="shared", align=16)  # S, value by key
        turn: T.int32 = 0
        follow()
        for item in T.serial(cta, load(workspace_tables, CHAINS, 0, 0) * H * 8, step=sizes.sms):
            chain = Chain(workspace_states, item // 8 % H, 16 * warp, item % 8 * 16, lane)
            first: T.int32 = load(workspace_tables, CHAINS, 1 + item // (8 * H), 0)
            last: T.int32 = load(workspace_tables, CHAINS, 1 + item // (8 * H), 1)
            chain.load(chain.S, first)
            chain.fetch(first + 2)
            for index in T.serial(first + 2, last + 1, step=2, unroll=False):
                turn ^= 1
                chain.link(index, last, board, turn)

    return combine


def build(B, H, sms, T=None, N=None, overhead=6, link=3):
    """For B sequences of T tokens, or packed into N. The two knobs are the schedule's cost model, in the time
    of a chunk: loading and storing a job's state, and one step of `combine`.
    """
    assert (T is None) != (N is None) and overhead > 0 and link > 0, "give T or N, and costs above 0"
    sizes = Sizes(B, H, (N,) if T is None else (B, T), sms, overhead, link)
    if not sizes.scheduled:
        return walker(sizes, 0)
    first = [(packed_scheduler if T is None else scheduler)(sizes), walker(sizes, 0)]
    return [*first, combiner(sizes), walker(sizes, 1)] if sizes.split else first
