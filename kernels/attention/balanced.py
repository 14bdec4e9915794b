"""Step 5: attention that keeps every SM busy at any size, for sequences of one length or packed ones.

A strip is 16 queries of one head, which one warp holds. A job is 4, 8 or 12 strips that share their keys and
values. CTAs claim the long jobs first, and one job's last product starts together with the next job's first.
If there are too few jobs, each is split into segments of its keys, and another launch merges their outputs.
Tiles pass through one ring:

    Q, K0, V0, K1, V1, ...; the next Q, ...       where tile 0 holds the last keys

A packed sequence's last tile runs on into the next one. Those tokens get a weight of 0, so v must be finite.
"""

import heapq
import math
from dataclasses import dataclass, replace
from functools import reduce

from tvm.backend.cuda.lang.pipeline import MBarrier, PipelineState, TMABar
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from agent_harness import Buffer, Tirx

TILE = 128  # keys in a tile
NARROW = 64  # keys in a job's first tile, for a warpgroup that sees no more of it
LIMIT = 2.0**24  # the running maximum may lag until a lane's weights for one tile add up to this
BLOCK = TILE * 64 * 2 // 16  # a tile is blocks of 64 swizzled channels, this far apart in a descriptor
# The tensor maps are not prefetched: that would come before the wait that lets this launch start early.
TMA = {"dispatch": "tma_explicit", "tensormap_l2_promotion": "L2::128B"}
LDMATRIX, STMATRIX = (f"{op}matrix.sync.aligned.m8n8.x4.shared.b16" for op in ("ld", "st"))
ALL = 0xFFFFFFFF
# The µs that a job takes for a tile on an H200, by a head's channels and the job's strips.
TILE_TIME = {64: {4: 0.67, 8: 0.96, 12: 1.29}, 128: {4: 0.9, 8: 1.37}}
CHANGE = 0.8  # changing jobs takes as long as this many tiles
# What the producer tells each warp of a job: how many tiles it has, how many keys of the first one the
# warpgroup sees, the last of them that the strip's first query sees, where the strip's output goes, how many
# tokens are left in its sequence, and whether this is a segment that the merge must leave out.
TILES, WIDTH, LAST, HEAD, TOKEN, LEFT, EMPTY = FIELDS = range(7)
KNOBS = {"warps": [None, 4, 8], "splits": [None, 1, 2, 4], "pingpong": [None, False, True]}


def wgmma(n):
    return T.ptx[f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16"]


def part(registers, first, count):
    return [registers[first + i] for i in range(count)]


def row(i):
    """Which of a lane's two rows its accumulator item i is in. They are lane // 4, and 8 below that."""
    return i // 2 % 2


def row_maximum(S, r, keys):
    """Of a lane's items of row r, in two chains so that each hides the other's latency."""
    return T.max(*(reduce(T.max, [S[4 * i + 2 * r + c] for i in range(keys // 8)]) for c in range(2)))


def neighbour(x, distance):
    return T.tvm_warp_shuffle_xor(T.uint32(ALL), x, distance, 32, 32)


def of_lane(x, lane):
    """After this ptxas knows that all lanes agree, and can use the uniform registers that wgmma wants."""
    return T.tvm_warp_shuffle(T.uint32(ALL), x, lane, 32, 32)


def load(kind, into, source):
    """A launch may start early only if none of its loads is non-coherent, as the compiler's own would be."""
    return T.ptx[f"ld.global.{kind}"](*into, source)


@dataclass(frozen=True)
class Sizes:
    """The task's sizes, and how they are cut. If `packed`, the B sequences have `tokens` together."""

    B: int
    H: int
    G: int
    tokens: int
    D: int
    causal: bool
    packed: bool
    warps: int = 8  # strips in a job
    splits: int = 1  # segments of a job

    @property
    def group(self):
        return self.H // self.G

    @property
    def length(self):
        """Of a sequence. Of packed ones, the mean."""
        return -(-self.tokens // self.B) if self.packed else self.tokens

    @property
    def uneven(self):
        return self.packed and self.B > 1

    @property
    def queries(self):
        return math.prod(self.shape(self.H))

    def count_jobs(self, length):
        """For one head of keys. Strips are numbered by token, and then by head."""
        return ((length + 15) // 16 * self.group + self.warps - 1) // self.warps

    def count_tiles(self, job, length, least=min):
        """As many as its last strip sees."""
        whole = (length + TILE - 1) // TILE
        return least((self.warps * (job + 1) - 1) // (8 * self.group) + 1, whole) if self.causal else whole

    def shape(self, heads, copies=1):
        """Without the channels. Each segment has a copy of the output."""
        return (copies * self.tokens, heads) if self.packed else (copies * self.B, heads, self.tokens)

    def in_copy(self, copy, head, token):
        return (head, copy * self.tokens + token) if self.packed else (copy * self.B * self.H + head, token)

    def index(self, x, head, token):
        """Packed tokens are numbered through all sequences. Otherwise the heads are."""
        return [token, head] if self.packed else [head // x.shape[1], head % x.shape[1], token]

    def pointer(self, x, head, token, *channel):
        return x.ptr_to([*self.index(x, head, token), *channel])

    def box(self, x, head, token, tokens, block):
        return x[(*self.index(x, head, slice(token, token + tokens)), slice(64 * block, 64 * block + 64))]


@T.meta_class
class Ring:
    """The stages. With 12 warps the queries do not fit in registers, so they stay in buffers of their own.

    Those need no barrier to say that they are free. A job takes three stages or more, so before a buffer's
    turn comes again, the producer has waited for the stage of the last keys that its queries met.
    """

    def __init__(self, pool, stages, sizes):
        self.stages, self.blocks, self.buffers = stages, sizes.D // 64, stages // 3 + 1
        self.tiles = pool.alloc_tcgen05_mma_AB((self.blocks * stages, TILE, 64), "bfloat16")
        if sizes.warps > 8:
            self.queries = pool.alloc_tcgen05_mma_AB((self.buffers, 16 * sizes.warps, 64), "bfloat16")
        self.full, self.empty = TMABar(pool, stages), MBarrier(pool, stages)
        self.jobs = pool.alloc((stages, sizes.warps, len(FIELDS)), "int32")  # these come with the queries


def descriptor(blocks, offset):
    """How wgmma names a tile: its address, the steps to its next block and 8 rows, and the swizzle."""
    first = T.cuda.cvta_generic_to_shared(blocks.ptr_to([0, 0, 0])) % 2**18 // 16
    low = first + T.cast((BLOCK << 16) + offset, "uint32")
    return T.cast(low, "uint64") | T.uint64(1024 // 16 << 32 | 1 << 62)


@T.meta_class
class EvenSchedule:
    """Numbers the jobs of sequences of one length: by head of keys, so that those in flight share keys in L2.

    The last `tail` heads are sorted together, longest job first, so that all CTAs end on short ones.
    """

    def __init__(self, sizes, tail):
        self.heads, self.start, self.length = sizes.B * sizes.G, 0, sizes.length
        self.tail, self.each = tail, sizes.count_jobs(sizes.length)
        self.found, self.head, self.job = (T.local_scalar("int32") for _ in range(3))

    def begin(self):
        """There is nothing to look up."""

    @T.inline
    def seek(self, ticket):
        after: T.let = self.heads * self.each - 1 - ticket
        self.found = T.Select(after >= 0, 1, 0)
        if after < self.tail * self.each:
            self.head = after % self.tail
            self.job = after // self.tail
        else:
            self.head = after // self.each
            self.job = after % self.each


@T.meta_class
class PackedSchedule:
    """Numbers the jobs: by band, then by sequence, then by head of keys, and then longest first.

    A band holds the jobs that have over `band // 2` tiles and up to `band`. The last one holds all of up to
    `short` tiles. So long jobs come first, and neighbours share their keys in L2. Each lane holds one of 32
    sequences, from number `b` on. Tickets only grow, so the warp never has to turn back.
    """

    def __init__(self, sizes, offsets, short, lane):
        self.sizes, self.offsets, self.short, self.lane = sizes, offsets, short, lane
        self.found, self.head, self.job, self.start, self.length = (T.local_scalar("int32") for _ in range(5))
        self.band, self.b, self.end = (T.local_scalar("int32") for _ in range(3))
        # The lane's own sequence: where it lies, its jobs in this band, and the ticket after its last.
        self.starts, self.lengths, self.longest, self.counts, self.ends = (
            T.local_scalar("int32") for _ in range(5)
        )

    @T.inline
    def look_up(self, b):
        """The lanes take the sequences from number b on. Those past the last one are empty."""
        load("s32", [self.starts], self.offsets.ptr_to([T.min(b + self.lane, self.sizes.B)]))
        load("s32", [self.lengths], self.offsets.ptr_to([T.min(b + self.lane + 1, self.sizes.B)]))
        self.lengths = self.lengths - self.starts

    @T.inline
    def begin(self):
        most: T.int32 = 0
        for i in T.serial(T.ceildiv(self.sizes.B, 32)):
            self.look_up(32 * i)
            most = T.max(most, self.lengths)
        for i in T.unroll(5):
            most = T.max(most, neighbour(most, 1 << i))
        self.band = self.short
        while self.band * TILE < most:
            self.band = self.band * 2
        self.b = 0
        self.end = 0
        self.found = 1

    @T.inline
    def advance(self):
        """Count the next 32 sequences' jobs in this band."""
        if self.sizes.B > 32:  # else the lanes have them already
            self.look_up(self.b)
        jobs: T.let = self.sizes.count_jobs(self.lengths)
        below: T.let = T.Select(self.band > self.short, self.band // 2, 0)
        if self.sizes.causal:
            self.longest = T.min(jobs, self.sizes.count_jobs(self.band * TILE)) - 1
            self.counts = T.max(self.longest + 1 - self.sizes.count_jobs(below * TILE), 0)
        else:
            self.longest = jobs - 1
            self.counts = T.Select(below * TILE < self.lengths and self.lengths <= self.band * TILE, jobs, 0)
        self.ends = self.counts * self.sizes.G
        for i in T.unroll(5):
            earlier: T.int32 = T.tvm_warp_shuffle_up(T.uint32(ALL), self.ends, 1 << i, 32, 32)
            self.ends = self.ends + T.Select(self.lane >= 1 << i, earlier, 0)
        self.ends = self.ends + self.end
        self.end = of_lane(self.ends, 31)
        self.b = self.b + 32
        if self.b >= self.sizes.B:
            self.b = 0
            self.band = below

    @T.inline
    def seek(self, ticket):
        while ticket >= self.end and self.band > 0:
            self.advance()
        if ticket < self.end:
            passed: T.uint32 = T.cuda.ballot_sync(T.uint32(ALL), self.ends <= ticket)
            owner: T.int32 = T.cast(T.popcount(passed), "int32")
            count: T.int32 = of_lane(self.counts, owner)
            place: T.int32 = ticket - of_lane(self.ends, owner) + count * self.sizes.G
            self.start = of_lane(self.starts, owner)
            self.length = of_lane(self.lengths, owner)
            self.head = place // count
            self.job = of_lane(self.longest, owner) - place % count
        else:
            self.found = 0


@T.meta_class
class Producer:
    """One warp, which finds the jobs and loads their tiles."""

    def __init__(self, sizes, ring, schedule, lane):
        self.sizes, self.ring, self.schedule, self.lane = sizes, ring, schedule, lane
        self.slot = PipelineState(ring.stages, 1)  # phase 1 passes at once: every stage starts free
        self.buffer = PipelineState(ring.buffers, 0)

    @T.inline
    def load(self, source, token):
        """Tokens past the tensor's end arrive as zeros."""
        ring, s = T.meta_var((self.ring, self.slot.stage))
        ring.empty.wait(s, self.slot.phase)
        if T.cuda.elect_sync():
            ring.full.arrive(s, ring.blocks * TILE * 128)
            for i in T.unroll(ring.blocks):
                tile = T.meta_var(self.sizes.box(source, self.schedule.head, token, TILE, i))
                Tx.copy_async(ring.tiles[ring.blocks * s + i, :, :], tile, mbar=ring.full.ptr_to([s]), **TMA)
        self.slot.advance()

    @T.inline
    def post(self, q, tiles, key, segment, empty):
        """Describe a job whose first tile starts at `key`, and load its queries. A lane serves a strip."""
        ring, s, at, lane = T.meta_var((self.ring, self.slot.stage, self.schedule, self.lane))
        sizes = T.meta_var(self.sizes)
        strip: T.let = sizes.warps * at.job + lane
        head: T.int32 = at.head * sizes.group + strip % sizes.group
        token: T.int32 = strip // sizes.group * 16
        seen: T.let = T.min((strip | 3) // sizes.group * 16 + 16, at.length) if sizes.causal else at.length
        output = T.meta_var(sizes.in_copy(segment, head, at.start + token))
        ring.empty.wait(s, self.slot.phase)
        if lane < sizes.warps:
            ring.jobs[s, lane, TILES] = tiles
            ring.jobs[s, lane, WIDTH] = seen - key
            ring.jobs[s, lane, LAST] = (token if sizes.causal else at.length - 1) - key
            ring.jobs[s, lane, HEAD] = output[0]
            ring.jobs[s, lane, TOKEN] = output[1]
            ring.jobs[s, lane, LEFT] = at.length - token
            ring.jobs[s, lane, EMPTY] = T.Select(empty, 1, 0)
        T.cuda.warp_sync()
        if lane == 0:
            ring.full.arrive(s, sizes.warps * 16 * sizes.D * 2)
        into, first = T.meta_var((ring.queries, self.buffer.stage) if sizes.warps > 8 else (ring.tiles, s))
        for w in T.unroll(sizes.warps):
            h: T.int32 = of_lane(head, w)
            t: T.int32 = of_lane(at.start + token, w)
            if T.cuda.elect_sync():
                for i in T.unroll(ring.blocks):
                    rows = T.meta_var(into[ring.blocks * first + i, 16 * w : 16 * w + 16, :])
                    source = T.meta_var(sizes.box(q, h, t, 16, i))  # read once, so L2 need not keep it
                    Tx.copy_async(rows, source, mbar=ring.full.ptr_to([s]), cache_hint="evict_first", **TMA)
        self.slot.advance()
        self.buffer.advance()

    @T.inline
    def run(self, q, k, v, cta, ctas, claimed, counter):
        """A ticket is for one segment. Tickets are `claimed` from the counter, or dealt back and forth."""
        at, splits = T.meta_var((self.schedule, self.sizes.splits))
        ticket: T.int32 = cta
        at.begin()
        at.seek(ticket // splits)
        while at.found != 0:
            whole: T.int32 = self.sizes.count_tiles(at.job, at.length, T.min)
            segment: T.int32 = ticket % splits
            first: T.int32 = whole * segment // splits
            end: T.int32 = whole * (segment + 1) // splits
            tiles: T.int32 = T.max(end - first, 1)  # an empty one gets a tile too, like any other
            self.post(q, tiles, (first + tiles - 1) * TILE, segment, first == end)
            claim: T.int32 = T.min(tiles - 1, 1)  # late, but early enough to hide the round trip
            while tiles > 0:
                tiles -= 1
                if claimed:
                    if tiles == claim and self.lane == 0:
                        ticket = T.cuda.atomic_add(counter.ptr_to([0]), 1)
                self.load(k, at.start + (first + tiles) * TILE)
                self.load(v, at.start + (first + tiles) * TILE)
            ticket = of_lane(ticket, 0) if claimed else (ticket // ctas + 1) * 2 * ctas - 1 - ticket
            at.seek(ticket // splits)
        self.ring.empty.wait(self.slot.stage, self.slot.phase)
        if self.lane < self.sizes.warps:
            self.ring.jobs[self.slot.stage, self.lane, TILES] = 0  # there is no more
        T.cuda.warp_sync()
        if self.lane == 0:
            self.ring.full.arrive(self.slot.stage)


@T.meta_class
class Softmax:
    """What a lane holds of its two queries. Four neighbouring lanes share them.

    It computes the weights with the maximum that it has, and looks for a new one only if they are too large.
    """

    def __init__(self, D, causal, lane):
        self.D, self.causal, self.lane = D, causal, lane
        self.scale = math.log2(math.e) / math.sqrt(D)  # the hardware's exponential is 2^x
        self.P = T.alloc_local((TILE // 4,), "uint32")  # a tile's weights in bf16, two in a register
        self.O = T.alloc_local((D // 2,), "float32")  # the accumulator, not yet divided by the running sum
        self.maximum = T.alloc_local((2,), "float32")  # the running maximum, scaled
        self.sum = T.alloc_local((2,), "float32")  # this lane's share of the running sum
        self.added = T.alloc_local((2,), "float32")  # what the tile at hand adds to it

    @T.inline
    def weigh(self, S, first, end):
        """Keys `first` to `end`. An accumulator, rounded in pairs, is laid out as wgmma wants an operand."""
        pair = T.alloc_local((2,), "float32")
        for i in T.unroll(first // 4, end // 4):
            for c in T.unroll(2):
                T.ptx.ex2.approx.ftz.f32(pair[c], S[2 * i + c] * self.scale - self.maximum[i % 2])
            self.added[i % 2] = T.Select(i < 2, pair[0], self.added[i % 2] + pair[0]) + pair[1]
            T.ptx.cvt.rn.bf16x2.f32(self.P[i], pair[1], pair[0])

    @T.inline
    def find_maximum(self, S, keys, best):
        for r in T.unroll(2):
            best[r] = row_maximum(S, r, keys)
            best[r] = T.max(best[r], neighbour(best[r], 1))
            best[r] = T.max(best[r], neighbour(best[r], 2)) * self.scale

    @T.inline
    def mask(self, S, first, end, last):
        edge: T.let = last + (self.lane // 4 if self.causal else 0) - self.lane % 4 * 2
        for i in T.unroll(first // 2, end // 2):
            column: T.let = i // 4 * 8 + i % 2 - (8 * row(i) if self.causal else 0)
            S[i] = T.Select(column <= edge, S[i], T.float32(-math.inf))

    def too_large(self):
        return T.cuda.any_sync(T.uint32(ALL), T.max(self.added[0], self.added[1]) > LIMIT) != 0

    @T.inline
    def clear(self, first, end):
        for i in T.unroll(first // 4, end // 4):
            self.P[i] = 0

    @T.inline
    def begin_exactly(self, S, keys, last):
        self.mask(S, 0, keys, last)
        self.find_maximum(S, keys, self.maximum)
        self.weigh(S, 0, keys)
        for r in T.unroll(2):
            self.sum[r] = self.added[r]

    @T.inline
    def begin_with(self, S, first, last):
        """32 keys of a job's first tile. The strip sees all of them, some or none."""
        if first == 0 or first <= last:
            if last < first + 31:
                self.mask(S, first, first + 32, last)
            if first == 0:
                self.find_maximum(S, 16, self.maximum)
            self.weigh(S, first, first + 32)
        else:
            self.clear(first, first + 32)

    @T.inline
    def begin(self, S, keys, last):
        """A job's first tile is the only one that can cross the diagonal or the end of the sequence."""
        self.begin_with(S, 0, last)
        self.begin_with(S, 32, last)
        if keys == TILE:
            self.begin_with(S, 64, last)
            self.begin_with(S, 96, last)
        else:
            self.clear(keys, TILE)
        for r in T.unroll(2):
            self.sum[r] = self.added[r]
        if self.too_large():
            self.begin_exactly(S, keys, last)

    @T.inline
    def settle(self, S):
        """Accept a later tile's weights, or else rescale and compute them again."""
        if self.too_large():
            best = T.alloc_local((2,), "float32")
            factor = T.alloc_local((2,), "float32")
            self.find_maximum(S, TILE, best)
            for r in T.unroll(2):
                best[r] = T.max(best[r], self.maximum[r])
                T.ptx.ex2.approx.ftz.f32(factor[r], self.maximum[r] - best[r])
                self.maximum[r] = best[r]
                self.sum[r] = self.sum[r] * factor[r]
            for i in T.unroll(self.D // 2):
                self.O[i] = self.O[i] * factor[row(i)]
            self.weigh(S, 0, TILE)
        for r in T.unroll(2):
            self.sum[r] = self.sum[r] + self.added[r]


@T.meta_class
class Consumer:
    """One strip's warp. No product is in flight where two branches meet: ptxas would serialise them all."""

    def __init__(self, sizes, ring, Os, o, logs, pingpong, warp, lane):
        self.sizes, self.ring, self.Os, self.o, self.logs = sizes, ring, Os, o, logs
        self.D, self.pingpong, self.warp, self.lane = sizes.D, pingpong, warp, lane
        self.slot, self.rows = PipelineState(ring.stages, 0), Softmax(self.D, sizes.causal, lane)
        self.Q = T.alloc_local((self.D // 4,), "uint32")  # so that wgmma need not read them for each tile
        self.queries = T.local_scalar("int32")  # with 12 warps, where they are in place of that
        self.buffer = PipelineState(ring.buffers, 0)  # and which buffer the next job's are in
        self.job, self.ended = (T.alloc_local((len(FIELDS),), "int32") for _ in range(2))
        self.started = T.local_scalar("int32")  # whether O holds anything of this job yet
        self.ahead = T.alloc_local((2,), "int32")  # the stages of the next V, and of the K or Q after it

    @T.inline
    def take(self, into, i):
        """Wait for the next tile, and note its stage."""
        into[i] = of_lane(self.slot.stage, 0)
        self.ring.full.wait(self.slot.stage, self.slot.phase)
        self.slot.advance()

    @T.inline
    def look_ahead(self):
        self.take(self.ahead, 0)
        self.take(self.ahead, 1)

    @T.inline
    def read_job(self, s):
        for i in T.unroll(WIDTH, len(FIELDS)):
            self.ended[i] = self.job[i]
            self.job[i] = of_lane(self.ring.jobs[s, self.warp, i], 0)
        if self.sizes.warps > 8:
            self.queries = of_lane((self.buffer.stage * self.sizes.warps + self.warp // 4 * 4) * 128, 0)
            self.buffer.advance()
        else:
            for i in T.unroll(self.D // 16):
                block, token = T.meta_var((self.ring.blocks * s + i // 4, self.warp * 16 + self.lane % 16))
                place = T.meta_var(self.ring.tiles.ptr_to([block, token, i % 4 * 16 + self.lane // 16 * 8]))
                T.ptx[LDMATRIX](*part(self.Q, 4 * i, 4), place)

    @T.inline
    def wait_turn(self):
        if self.pingpong:
            T.ptx.bar.sync(T.cast(1 + self.warp // 4, "uint32"), 256)  # wait for this warpgroup's turn

    @T.inline
    def pass_turn(self):
        if self.pingpong:
            T.ptx.bar.arrive(T.cast(1 + (self.warp + 4) % self.sizes.warps // 4, "uint32"), 256)

    @T.inline
    def start_scores(self, S, s, keys):
        """S = Q Kᵀ, 16 channels at a time."""
        T.ptx.wgmma.fence.sync.aligned()
        for i in T.unroll(self.D // 16):
            k: T.let = descriptor(self.ring.tiles, (self.ring.blocks * s + i // 4) * BLOCK + i % 4 * 2)
            if self.sizes.warps > 8:
                q: T.let = descriptor(self.ring.queries, self.queries + 2 * i)
                wgmma(keys)(*part(S, 0, keys // 2), q, k, i > 0, 1, 1, 0, 0)
            else:
                wgmma(keys)(*part(S, 0, keys // 2), *part(self.Q, 4 * i, 4), k, i > 0, 1, 1, 0)
        T.ptx.wgmma.commit_group.sync.aligned()

    @T.inline
    def start_output(self, s, first, end):
        """O += P V, for keys `first` to `end`. P comes from registers, and wgmma transposes V as it reads."""
        rows = T.meta_var(self.rows)
        T.ptx.wgmma.fence.sync.aligned()
        for i in T.unroll(first // 16, end // 16):
            v: T.let = descriptor(self.ring.tiles, self.ring.blocks * s * BLOCK + 128 * i)
            adds = T.meta_var(self.started != 0 or i > 0)
            wgmma(self.D)(*part(rows.O, 0, self.D // 2), *part(rows.P, 4 * i, 4), v, adds, 1, 1, 1)
        T.ptx.wgmma.commit_group.sync.aligned()

    @T.inline
    def release(self, s):
        self.ring.empty.arrive(s, pred=self.lane == 0)

    @T.inline
    def finish(self, s, later=0):
        """Wait for the product that reads stage s, though not for the `later` ones, and release the stage."""
        T.ptx.wgmma.wait_group.sync.aligned(later)
        self.release(s)

    @T.inline
    def fence(self):
        T.ptx.fence.proxy.async_.shared__cta()  # the warp's reads of Q and writes of O, before TMA's turn
        T.cuda.warp_sync()

    @T.inline
    def write_output(self, job):
        """The strip, divided by its running sum, to shared memory."""
        rows, lane = T.meta_var((self.rows, self.lane))
        share = T.alloc_local((2,), "float32")
        four = T.alloc_local((4,), "uint32")
        for r in T.unroll(2):
            share[r] = rows.sum[r] + neighbour(rows.sum[r], 1)
            share[r] = share[r] + neighbour(share[r], 2)
            if self.sizes.splits > 1:
                log: T.let = T.Select(
                    job[EMPTY] != 0, T.float32(-math.inf), rows.maximum[r] + T.log2(share[r])
                )
                if lane % 4 == 0 and lane // 4 + 8 * r < job[LEFT]:
                    token: T.let = job[TOKEN] + lane // 4 + 8 * r
                    T.ptx.st.global_.f32(self.sizes.pointer(self.logs, job[HEAD], token), log)
            share[r] = 1.0 / share[r]
        T.ptx.cp.async_.bulk.wait_group.read(0)  # the last job's output has left this buffer
        T.cuda.warp_sync()
        for i in T.unroll(self.D // 16):
            for j in T.unroll(4):
                at: T.let = 8 * i + 2 * j
                T.ptx.cvt.rn.bf16x2.f32(four[j], rows.O[at + 1] * share[j % 2], rows.O[at] * share[j % 2])
            block = T.meta_var(self.ring.blocks * self.warp + i // 4)
            T.ptx[STMATRIX](
                self.Os.ptr_to([block, lane % 16, i % 4 * 16 + lane // 16 * 8]), *part(four, 0, 4)
            )

    @T.inline
    def send_output(self, job):
        """TMA stops at a tensor's end but not at a packed sequence's, so there the lanes do it."""
        sizes, o, first = T.meta_var((self.sizes, self.o, self.ring.blocks * self.warp))
        if not sizes.packed or job[LEFT] >= 16:
            if T.cuda.elect_sync():
                for i in T.unroll(self.ring.blocks):
                    rows = T.meta_var(sizes.box(o, job[HEAD], job[TOKEN], 16, i))
                    Tx.copy_async(rows, self.Os[first + i, :, :], **TMA)
                T.ptx.cp.async_.bulk.commit_group()
        else:
            four = T.alloc_local((4,), "uint32")
            for i in T.serial(self.lane, job[LEFT] * self.D // 8, step=32, unroll=False):
                t: T.let = i // (self.D // 8)
                c: T.let = i % (self.D // 8) * 8
                T.ptx.ld.shared.v4.u32(*part(four, 0, 4), self.Os.ptr_to([first + c // 64, t, c % 64]))
                T.ptx.st.global_.v4.u32(sizes.pointer(o, job[HEAD], job[TOKEN] + t, c), *part(four, 0, 4))

    @T.inline
    def take_first_keys(self, into):
        """Twelve strips can reach into two tiles. A warpgroup that sees none of the later one skips it."""
        job = T.meta_var(self.job)
        if self.sizes.causal and self.sizes.warps > 8:
            if job[WIDTH] <= 0:
                job[WIDTH] = job[WIDTH] + TILE
                job[LAST] = job[LAST] + TILE
                if job[TILES] > 1:
                    job[TILES] = job[TILES] - 1
                    for _ in T.unroll(2):
                        self.take(into, 0)
                        self.release(into[0])
                    self.wait_turn()
                    self.pass_turn()
                else:
                    job[EMPTY] = 1
        self.take(into, 0)

    @T.inline
    def weigh_in_halves(self, S, values, keys, width):
        """The scores run between the two halves of P V, so half of the softmax can run beside the second."""
        self.start_output(values, 0, NARROW)
        self.start_scores(S, keys, TILE)
        if width == TILE:
            self.start_output(values, NARROW, TILE)
        self.pass_turn()
        self.finish(keys, later=1 if width == TILE else 0)
        T.cuda.iket.range_push("softmax")
        self.rows.weigh(S, 0, NARROW)
        self.look_ahead()  # its loops also keep ptxas from moving the next wait up
        self.finish(values)
        self.rows.weigh(S, NARROW, TILE)

    @T.inline
    def weigh_at_once(self, S, values, keys, width):
        """With three warpgroups, the two others have enough work to run beside a softmax."""
        self.start_output(values, 0, width)
        self.start_scores(S, keys, TILE)
        self.pass_turn()
        self.look_ahead()
        self.finish(keys)
        self.release(values)
        T.cuda.iket.range_push("softmax")
        self.rows.weigh(S, 0, TILE)

    @T.inline
    def step(self, width):
        """One tile's scores and softmax, with the P V of the tile before, which has `width` keys."""
        S = T.alloc_local((TILE // 2,), "float32")
        values: T.int32 = self.ahead[0]
        keys: T.int32 = self.ahead[1]
        self.wait_turn()
        if self.sizes.warps > 8:
            self.weigh_at_once(S, values, keys, width)
        else:
            self.weigh_in_halves(S, values, keys, width)
        self.rows.settle(S)
        T.cuda.iket.range_pop()
        self.started = 1
        self.job[TILES] = self.job[TILES] - 1

    @T.inline
    def change_jobs(self, keys, width):
        """One job's last P V and its output, with the next job's first scores and softmax."""
        S = T.alloc_local((TILE // 2,), "float32")
        self.start_output(self.ahead[0], 0, TILE)
        self.start_scores(S, keys, width)
        self.pass_turn()
        self.finish(self.ahead[0], later=1)
        T.cuda.iket.range_push("epilogue")
        self.write_output(self.ended)
        self.fence()
        self.release(self.ahead[1])
        self.send_output(self.ended)
        T.cuda.iket.range_pop()
        self.finish(keys)
        T.cuda.iket.range_push("first tile")
        self.rows.begin(S, width, self.job[LAST])
        T.cuda.iket.range_pop()

    @T.inline
    def run(self):
        job, ahead = T.meta_var((self.job, self.ahead))
        keys = T.alloc_local((1,), "int32")
        for i in T.unroll(len(FIELDS)):
            job[i] = 0
        if self.warp >= self.sizes.warps - 4:
            self.pass_turn()  # the first warpgroup begins
        self.take(ahead, 1)
        job[TILES] = of_lane(self.ring.jobs[ahead[1], self.warp, TILES], 0)
        if job[TILES] > 0:
            S = T.alloc_local((TILE // 2,), "float32")
            self.read_job(ahead[1])
            self.fence()
            self.release(ahead[1])
            self.take_first_keys(keys)
            self.wait_turn()
            self.start_scores(S, keys[0], TILE)
            self.pass_turn()
            self.finish(keys[0])
            self.rows.begin_exactly(S, TILE, job[LAST])
        while job[TILES] > 0:
            self.started = 0
            self.look_ahead()
            if job[TILES] > 1 and job[WIDTH] <= NARROW:
                self.step(NARROW)
            while job[TILES] > 1:
                self.step(TILE)
            job[TILES] = of_lane(self.ring.jobs[ahead[1], self.warp, TILES], 0)
            if job[TILES] > 0:
                self.read_job(ahead[1])
                self.take_first_keys(keys)
                self.wait_turn()
                if job[WIDTH] <= NARROW:
                    self.change_jobs(keys[0], NARROW)
                else:
                    self.change_jobs(keys[0], TILE)
            else:
                self.wait_turn()
                self.start_output(ahead[0], 0, TILE)
                if self.warp < self.sizes.warps - 4:
                    self.pass_turn()
                T.ptx.wgmma.wait_group.sync.aligned(0)
                self.write_output(job)
                self.fence()
                self.send_output(job)
        T.ptx.cp.async_.bulk.wait_group.read(0)  # shared memory must outlive the last stores


def reset(first: int):
    """A launch that sets the counter of jobs: workspace holds nothing when a call begins."""

    @T.prim_func
    def reset_counter(workspace_next: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        T.ptx.griddepcontrol.launch_dependents()  # the next launch may start, and wait for this one
        workspace_next[0] = first

    return reset_counter


def merge(queries: int, D: int, splits: int):
    """A launch that averages the segments' outputs, weighted by their sums. A thread takes 8 channels."""

    @T.prim_func
    def merge_segments(
        segments: T.Buffer((splits, queries, D), "bfloat16"),
        logs: T.Buffer((splits, queries), "float32"),
        o: T.Buffer((queries, D), "bfloat16"),
    ):
        T.device_entry()
        cta = T.cta_id([T.ceildiv(queries * (D // 8), 256)])
        thread = T.thread_id([256])
        T.ptx.griddepcontrol.wait()
        query, channel = T.meta_var(((cta * 256 + thread) // (D // 8), thread % (D // 8) * 8))
        if query < queries:
            log = T.alloc_local((splits,), "float32")
            pairs = T.alloc_local((4 * splits,), "uint32")
            mean = T.alloc_local((8,), "float32")
            maximum: T.float32 = -math.inf
            total: T.float32 = 0
            for p in T.unroll(splits):
                load("f32", [log[p]], logs.ptr_to([p, query]))
                load("v4.u32", part(pairs, 4 * p, 4), segments.ptr_to([p, query, channel]))
                maximum = T.max(maximum, log[p])
            for c in T.unroll(8):
                mean[c] = 0
            for p in T.unroll(splits):
                weight: T.let = T.exp2(log[p] - maximum)
                total += weight
                for c in T.unroll(4):  # a bf16 is the upper half of a float
                    mean[2 * c] += weight * T.reinterpret("float32", pairs[4 * p + c] << 16)
                    mean[2 * c + 1] += weight * T.reinterpret("float32", pairs[4 * p + c] >> 16 << 16)
            share: T.let = 1.0 / total
            for c in T.unroll(4):
                T.ptx.cvt.rn.bf16x2.f32(pairs[c], mean[2 * c + 1] * share, mean[2 * c] * share)
            T.ptx.st.global_.v4.u32(o.ptr_to([query, channel]), *part(pairs, 0, 4))

    return merge_segments


@T.inline
def attend(sizes, stages, pingpong, schedule, ctas, claimed, q, k, v, offsets, o, logs, counter):
    T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})  # without this, ptxas ignores setmaxnreg
    cta = T.cta_id([ctas])
    warp = T.warp_id([sizes.warps + 4])
    lane = T.lane_id([32])
    T.ptx.griddepcontrol.wait()
    if sizes.splits > 1:
        T.ptx.griddepcontrol.launch_dependents()
    pool = T.SMEMPool()
    Os = pool.alloc_tcgen05_mma_AB((sizes.warps * sizes.D // 64, 16, 64), "bfloat16")  # a strip for each warp
    ring = Ring(pool, stages, sizes)
    pool.commit()
    ring.full.init(1)
    ring.empty.init(sizes.warps)  # a stage is free once every consumer warp has released it
    T.cuda.cta_sync()
    if warp >= sizes.warps:  # the producer's warpgroup
        T.ptx.setmaxnreg.dec.sync.aligned.u32(32 if sizes.warps > 8 else 40)
        if warp == sizes.warps:
            producer = Producer(sizes, ring, schedule(offsets, lane), lane)
            producer.run(q, k, v, cta, ctas, claimed, counter)
    else:
        T.ptx.setmaxnreg.inc.sync.aligned.u32(160 if sizes.warps > 8 else 232)
        consumer = Consumer(sizes, ring, Os, o, logs, pingpong, warp, lane)
        consumer.run()


def cost(sizes: Sizes, sms: int) -> float:
    """The µs that a call takes beyond its start, found by playing the schedule through."""
    lengths, splits = [sizes.length], sizes.splits
    if sizes.uneven:  # they are not known yet, so take a few, from 0 to twice the mean
        count = min(sizes.B, 16)
        lengths = [sizes.length * (2 * i + 1) // count + 1 for i in range(count)]
    jobs = [sizes.count_tiles(job, length) for length in lengths for job in range(sizes.count_jobs(length))]
    heads, busy = sizes.B * sizes.G // len(lengths), [0.0] * sms
    if heads * len(jobs) > 16 * sms:  # so many end together
        busy = [heads * sum(max(tiles, splits) + splits * CHANGE for tiles in jobs) / sms] * sms
    else:
        for tiles in sorted(jobs * heads, reverse=True):
            for segment in range(splits):
                share = max(tiles * (segment + 1) // splits - tiles * segment // splits, 1)
                heapq.heapreplace(busy, busy[0] + share + CHANGE)
    tiles = 0.85 * max(busy) + 0.15 * sum(busy) / sms  # idle SMs leave their power to the others
    merging = 1 + (splits + 1) * sizes.queries * sizes.D / 2e6 if splits > 1 else 0
    return tiles * TILE_TIME[sizes.D][sizes.warps] + merging + 1.5 * share_out(sizes, sms)[1]


def choose(sizes: Sizes, sms: int, warps: int | None = None, splits: int | None = None) -> Sizes:
    """The cheapest way to cut the work. Four warps are for small work, which uneven lengths may not be."""
    heights = [warps] if warps else [n for n in TILE_TIME[sizes.D] if n > 4 or not sizes.uneven]
    counts = [splits] if splits else range(1, 17) if sizes.queries <= 4 * sms * TILE else [1]
    options = [
        min((replace(sizes, warps=height, splits=count) for count in counts), key=lambda s: cost(s, sms))
        for height in heights
    ]

    def risk(option):
        """One of the sequences may have nearly all the tokens, and the jobs' height must suit that too."""
        return cost(replace(option, B=1, splits=1), sms) if sizes.uneven else 1

    return min(options, key=lambda option: cost(option, sms) * risk(option))


def share_out(sizes: Sizes, sms: int) -> tuple[int, bool]:
    """How many CTAs there are, and whether they claim their tickets."""
    jobs = sizes.B * sizes.count_jobs(sizes.length)
    if sizes.uneven:  # at most: each sequence may end with a strip and a job that are not full
        jobs = sizes.count_jobs(sizes.tokens + 16 * sizes.B) + sizes.B
    tickets = sizes.G * jobs * sizes.splits
    if sizes.uneven or sizes.causal:  # two rounds of sorted jobs can be dealt: a long one, and a short one
        return min(tickets, sms), tickets > (sms if sizes.uneven else 2 * sms)
    if tickets > 8 * sms:  # SMs differ in speed
        return sms, True
    # A few equal jobs take no more CTAs than they must: an idle SM leaves its power to the others.
    return -(-tickets // -(-tickets // sms)), False


def build(B, H, G, causal, sms, T=None, N=None, D=128, stages=None, warps=None, splits=None, pingpong=None):
    """For B sequences of T tokens, or packed into N."""
    assert (T is None) != (N is None), "give T or N"
    assert warps in (None, *TILE_TIME[D]), "a job has 4 or 8 strips, or 12 if they have 64 channels"
    assert splits is None or splits >= 1, "a job has at least one segment"
    sizes = choose(Sizes(B, H, G, T or N, D, bool(causal), packed=T is None), sms, warps, splits)
    stages = stages or (6 if D == 128 else 8)
    assert stages >= 4, "a step holds two stages, and waits for two more"
    assert stages >= 5 or sizes.warps < 12, "a warpgroup that skips a tile waits for three more"
    pingpong = sizes.warps * D > 512 if pingpong is None else pingpong  # else the softmax is the longer part
    return launches(sizes, sms, stages, bool(pingpong) and sizes.warps > 4)


def launches(sizes: Sizes, sms: int, stages: int, pingpong: bool):  # where T is TIRx again
    B, H, G, D, splits = sizes.B, sizes.H, sizes.G, sizes.D, sizes.splits
    ctas, claimed = share_out(sizes, sms)
    # Two tiles of keys for each SM fit in L2, and make enough work to outlast any job that began earlier.
    fitting = -(-2 * sms // -(-sizes.length // TILE))
    tail = 1 if not sizes.causal else min(B * G, fitting) if claimed else B * G
    work = sizes.queries / TILE * (sizes.length / TILE / (1 + sizes.causal) + 1) / sms  # tiles for each CTA
    short = max(1, round(work / 32))  # jobs this short may come in any order

    def schedule(offsets, lane):
        return PackedSchedule(sizes, offsets, short, lane) if sizes.uneven else EvenSchedule(sizes, tail)

    q, o = (Buffer(name, (*sizes.shape(H), D), "bfloat16") for name in "qo")
    k, v = (Buffer(name, (*sizes.shape(G), D), "bfloat16") for name in "kv")
    counter = Buffer("workspace_next", (1,), "int32")  # it also stands in for buffers that go unused
    offsets = Buffer("offsets", (B + 1,), "int32") if sizes.packed else counter
    out, logs, last = o, counter, []
    if splits > 1:
        out = Buffer("workspace_segments", (*sizes.shape(H, splits), D), "bfloat16")
        logs = Buffer("workspace_logs", sizes.shape(H, splits), "float32")  # log2 of each query's sum
        last = [Tirx(merge(sizes.queries, D, splits), args=[out, logs, o])]
    buffers = [q, k, v, offsets, out, logs, counter]
    Q, K, V, Offsets, Out, Logs, Counter = (T.Buffer(buffer.shape, buffer.dtype) for buffer in buffers)

    @T.prim_func
    def attention(q: Q, k: K, v: V, offsets: Offsets, out: Out, logs: Logs, counter: Counter):
        T.device_entry()
        attend(sizes, stages, pingpong, schedule, ctas, claimed, q, k, v, offsets, out, logs, counter)

    return [*([reset(ctas)] if claimed else []), Tirx(attention, args=buffers), *last]
