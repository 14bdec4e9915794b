"""FP8 Grouped GEMM: the tensor cores sum one block of 128 at a time, which is then scaled and added in fp32.

That addition is the promotion. While one warpgroup promotes, the tensor cores work for the other.
"""

from tvm.backend.cuda.lang.pipeline import MBarrier, PipelineState, TMABar
from tvm.backend.cuda.tile_primitive.tma_utils import SwizzleMode
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from agent_harness import padded

BLOCK = 128  # the scales' block. It is also a step along K, and one swizzled row of shared memory
UNIT, BM = 64, 128  # wgmma's M, and the most rows in a tile
ROOM, SPARE = 1536, 128  # rows in the ring of stages, and more for a finished tile
FETCHERS = 2 * 32  # threads that fetch scales
FP8 = "float8_e4m3fn"
TMA = {"dispatch": "tma_explicit", "tensormap_l2_promotion": "L2::128B"}
STMATRIX = "stmatrix.sync.aligned.m8n8.x4.shared.b16"
COPY, ARRIVE = "cp.async.ca.shared.global", "cp.async.mbarrier.arrive.noinc.shared.b64"
TEST, EXPECT = "mbarrier.test_wait.parity.shared.b64", "mbarrier.expect_tx.relaxed.cta.shared.b64"
ALL = T.uint32(0xFFFFFFFF)
KNOBS = {"width": [64, 128, 256], "claim": [False, True], "stream": [False, True], "band": [8, 16, 32]}
shared = T.cuda.cvta_generic_to_shared


def from_lane(value, lane):
    return T.tvm_warp_shuffle(ALL, value, lane, 32, 32)


def descriptor(address):
    """How wgmma names a tile: its address / 16, then 1024 bytes for each 8 rows, and the 128-byte swizzle."""
    return T.cast(T.cast(address, "uint32"), "uint64") | T.uint64(1024 // 16 << 32 | 1 << 62)


def each(items, emit, *arguments):
    """A loop that runs while the kernel is parsed."""
    for item in items:
        emit(item, *arguments)


@T.meta_class
class Walk:
    """A warp's way through the tiles, which are numbered group by group. Each lane looks at one group.

    The tile at hand has `rows` rows from row `m`, and is in column `col` of the tiles. Its `group` is `tall`
    tiles high. Past the last tile, `rows` is 0.
    """

    def __init__(self, offsets, cols, band, lane):
        self.offsets, self.cols, self.band, self.lane = offsets, cols, band, lane
        self.groups = offsets.shape[0]
        self.base, self.start, self.size, self.upto, self.total = (T.local_scalar("int32") for _ in range(5))
        self.group, self.tall, self.m, self.rows, self.col = (T.local_scalar("int32") for _ in range(5))

    def edge(self, group):
        """Where a group starts. Those past the last are empty."""
        end, before = T.alloc_local((1,), "int32"), T.max(T.min(group, self.groups) - 1, 0)
        T.evaluate(T.ptx.ld.global_.s32(end[0], self.offsets.ptr_to([before])))  # .nc forbids an early start
        return T.Select(group > 0, end[0], 0)

    @T.inline
    def count(self, tiles):
        mine: T.int32 = 0
        for batch in T.serial(T.ceildiv(self.groups, 256), unroll=False):
            for i in T.unroll(8):  # so that these loads are in flight together
                group: T.let = batch * 256 + i * 32 + self.lane
                mine = mine + T.ceildiv(self.edge(group + 1) - self.edge(group), BM)
        T.ptx.redux_sync.add.s32(tiles, mine * self.cols, ALL)

    @T.inline
    def begin(self):
        self.base = -32
        self.total = 0

    @T.inline
    def seek(self, ticket):
        while ticket >= self.total and self.base + 32 < self.groups:
            self.base = self.base + 32
            self.start = self.edge(self.base + self.lane)
            self.size = self.edge(self.base + self.lane + 1) - self.start
            self.upto = T.ceildiv(self.size, BM) * self.cols
            for i in T.unroll(5):  # sum over this lane and those below it
                below: T.int32 = T.tvm_warp_shuffle_up(ALL, self.upto, 1 << i, 32, 32)
                self.upto = self.upto + T.Select(self.lane >= 1 << i, below, 0)
            self.upto = self.upto + self.total
            self.total = from_lane(self.upto, 31)
        self.rows = 0
        if ticket < self.total:
            owner = T.local_scalar("int32")
            T.ptx.redux_sync.add.s32(owner, T.Select(self.upto <= ticket, 1, 0), ALL)
            self.group = self.base + owner
            self.m = from_lane(self.start, owner)
            self.rows = from_lane(self.size, owner)
            self.tall = T.ceildiv(self.rows, BM)
            tile: T.int32 = ticket - from_lane(self.upto, owner) + self.tall * self.cols
            self.col = tile
            if self.tall > 1:
                # Down a band of rows and then across, so that the tiles in flight share their inputs in L2.
                top: T.int32 = T.truncdiv(tile, self.band * self.cols) * self.band
                deep: T.int32 = T.min(self.band, self.tall - top)
                self.col = T.truncdiv(tile - top * self.cols, deep)
                skip: T.int32 = (top + tile - top * self.cols - self.col * deep) * BM
                self.m = self.m + skip
                self.rows = T.min(self.rows - skip, BM)


@T.meta_class
class Tiles:
    """Tile after tile, from the producer to the other warps. After the last comes one with no rows."""

    def __init__(self, pool, depth=8):
        self.box = pool.alloc((depth, 4), "int32", align=16)
        self.posted, self.taken = MBarrier(pool, depth), MBarrier(pool, depth)
        self.slot = PipelineState(depth)
        self.group, self.m, self.rows, self.n = (T.local_scalar("int32") for _ in range(4))

    @T.inline
    def post(self, group, m, rows, n):
        self.taken.wait(self.slot.stage, self.slot.phase ^ 1)
        self.box[self.slot.stage, 0] = group
        self.box[self.slot.stage, 1] = m
        self.box[self.slot.stage, 2] = rows
        self.box[self.slot.stage, 3] = n
        self.posted.arrive(self.slot.stage)
        self.slot.advance()

    @T.inline
    def take(self, lane):
        words = T.alloc_local((4,), "int32")
        self.posted.wait(self.slot.stage, self.slot.phase)
        for i in T.unroll(4):
            words[i] = T.if_then_else(lane == 0, self.box[self.slot.stage, i], 0)
        self.taken.arrive(self.slot.stage, pred=lane == 0)
        self.group = from_lane(words[0], 0)  # so ptxas knows that all lanes agree
        self.m = from_lane(words[1], 0)
        self.rows = from_lane(words[2], 0)
        self.n = from_lane(words[3], 0)
        self.slot.advance()


@T.meta_class
class Ring:
    """Stages of two sizes, end to end in shared memory: the shorter the tiles, the more are in flight.

    A stage holds rows of A, then `width` rows of W. Producer and consumers each work out where it begins.
    """

    def __init__(self, pool, width):
        self.width, self.depth = width, ROOM // (UNIT + width) + 1
        self.data = pool.alloc_tcgen05_mma_AB((ROOM + SPARE, BLOCK), FP8)  # swizzled, as wgmma takes it
        pool.move_base_to(pool.offset - (ROOM + SPARE) * BLOCK)
        self.bf16 = pool.alloc_tcgen05_mma_AB((ROOM + SPARE, 64), "bfloat16")  # the same memory
        self.full, self.empty = TMABar(pool, self.depth), MBarrier(pool, self.depth)
        self.taken = pool.alloc((self.depth,), "int32")  # each stage's rows, and those that it skipped
        self.slot, self.oldest = PipelineState(self.depth), PipelineState(self.depth)
        self.head, self.free = T.local_scalar("int32"), T.local_scalar("int32")

    @T.inline
    def begin(self):
        self.slot.init(0)
        self.oldest.init(0)
        self.head = 0
        self.free = ROOM

    def at(self, row=0):
        return (self.head + row // 8) * 8  # the swizzle repeats every 8 rows

    def address(self):
        """Where the stage begins, in units of 16 bytes: a row takes 8."""
        return T.cast(shared(self.data.ptr_to([0, 0])) % 2**18 // 16, "int32") + self.at() * 8

    @T.inline
    def place(self, size):
        self.head = T.Select(self.at() + size > ROOM, 0, self.head)

    @T.inline
    def advance(self, size):
        self.head = self.head + size // 8
        self.slot.advance()

    @T.inline
    def reserve(self, size):
        need: T.int32 = size + T.Select(self.at() + size > ROOM, ROOM - self.at(), 0)
        while self.free < need:
            self.empty.wait(self.oldest.stage, self.oldest.phase)
            self.free = self.free + self.taken[self.oldest.stage]
            self.oldest.advance()
        self.free = self.free - need
        self.taken[self.slot.stage] = need
        self.place(size)


@T.inline
def load_rows(box, ring, A, m, rows, k, bar):
    """TMA's boxes have fixed sizes, so a tile's rows come in one box for each bit of their count."""
    if rows & box != 0:
        skip: T.let = rows // (2 * box) * (2 * box)
        to = T.meta_var(ring.data[ring.at(skip) : ring.at(skip) + box, :])
        Tx.copy_async(to, A[m + skip : m + skip + box, k : k + BLOCK], mbar=bar, **TMA)


@T.meta_class
class Scales:
    """Scales come for a `run` of steps at a time, as a row's lie side by side. There is room for two runs.

    Where tiles are `tall`, copying A's one by one slows the tensor cores. So TMA fetches them `in_bulk`,
    if each row starts at a multiple of 16 bytes.
    """

    def __init__(self, pool, steps, tall):
        self.in_bulk, self.run = tall and steps % 4 == 0, 16 if tall and steps > 8 else 8
        swizzle = SwizzleMode.SWIZZLE_64B_ATOM if self.run == 16 else SwizzleMode.SWIZZLE_32B_ATOM
        self.of_a = pool.alloc_tcgen05_mma_AB((2, BM, self.run), "float32", swizzle)
        self.of_w = pool.alloc((2, self.run, 2), "float32", align=8)
        self.full, self.empty, self.slot = TMABar(pool, 2), MBarrier(pool, 2), PipelineState(2)

    @T.inline
    def fetch(self, A_scales, W_scales, tile, blocks, first, thread):
        stage, run, bar = T.meta_var((self.slot.stage, self.run, self.full.ptr_to([self.slot.stage])))
        step: T.let = first + thread % run
        self.empty.wait(stage, self.slot.phase ^ 1)
        if self.in_bulk:
            if thread == 0:
                T.ptx.fence.proxy.async_.shared__cta()  # the consumers' reads, before TMA writes
                T.ptx[EXPECT](bar, T.uint32(BM * run * 4))
                rows = T.meta_var(A_scales[tile.m : tile.m + BM, first : first + run])
                Tx.copy_async(self.of_a[stage, :, :], rows, mbar=bar, **TMA)
        if step < A_scales.shape[1]:
            if not self.in_bulk:
                whole: T.let = T.ceildiv(tile.rows, UNIT) * UNIT
                for row in T.serial(thread // run, whole, step=FETCHERS // run, unroll=False):
                    scale = T.meta_var(A_scales.ptr_to([tile.m + T.min(row, tile.rows - 1), step]))
                    T.ptx[COPY](self.of_a.ptr_to([stage, row, thread % run]), scale, 4)
            if thread // run < blocks:
                block: T.let = T.min(tile.n // BLOCK + thread // run, W_scales.shape[1] - 1)
                to = T.meta_var(self.of_w.ptr_to([stage, thread % run, thread // run]))
                T.ptx[COPY](to, W_scales.ptr_to([tile.group, block, step]), 4)
        T.ptx[ARRIVE](bar)  # once this thread's copies have landed
        self.slot.advance()


@T.meta_class
class Outbox:
    """A finished tile waits in bf16 for a warp that stores it, while the consumers go on to the next.

    It is cut into strips of 16 rows, and those into pieces of 64 columns. The first strips lie in the ring's
    spare rows. The others take over the tile's last stage, which stays out of use until they are stored.
    """

    def __init__(self, pool, ring):
        self.ring, self.pieces = ring, ring.width // 64
        self.lent = pool.alloc((2,), "int32", align=8)  # that stage, and where it begins
        self.empty, self.slot = MBarrier(pool, 1), PipelineState(1)

    def borrows(self, rows):
        """Does a tile of this height need its last stage too?"""
        return rows * self.pieces > SPARE

    def at(self, head, strip, piece):
        """The first of a piece's 16 rows in the ring."""
        skip = strip * self.pieces * 2
        return (T.Select(skip < SPARE // 8, ROOM // 8, head - SPARE // 8) + skip + piece * 2) * 8

    @T.inline
    def write(self, share, head, top, left, lane):
        words = T.alloc_local((4,), "uint32")
        for j in T.unroll(share.width // 16):
            for r in T.unroll(4):
                T.ptx.cvt.rn.bf16x2.f32(words[r], share.acc[8 * j + 2 * r + 1], share.acc[8 * j + 2 * r])
            col = T.meta_var(left + share.col + j * 16)
            row = T.meta_var(self.at(head, top // 16, col // 64) + lane % 16)
            to = T.meta_var(self.ring.bf16.ptr_to([row, col % 64 + lane // 16 * 8]))
            T.ptx[STMATRIX](to, *[words[r] for r in range(4)])

    @T.inline
    def fill(self, shares, lends, stage, head, rows, top, left, warp, lane):
        self.empty.wait(0, self.slot.phase ^ 1)
        if lends:
            T.ptx.bar.sync(1, 256)  # both warpgroups have read the stage
        if top < rows:
            each(shares, self.write, head, top, left, lane)
        T.ptx.st.shared.v2.s32(self.lent.ptr_to([0]), stage, head, pred=warp == 0 and lane == 0)
        T.ptx.fence.proxy.async_.shared__cta()  # each lane's writes, before TMA reads them
        T.ptx.bar.arrive(2, 256 + 32)  # the storing warp waits there
        self.slot.advance()

    @T.inline
    def store(self, D, tile, lane):
        """TMA would not stop at the group's end, so a partial last strip goes by ordinary stores."""
        T.ptx.bar.sync(2, 256 + 32)
        stage: T.int32 = self.lent[0]
        head: T.int32 = from_lane(self.lent[1], 0)
        whole: T.let = tile.rows // 16
        if T.cuda.elect_sync():
            for strip in T.serial(whole, unroll=False):
                for piece in T.unroll(self.pieces):
                    at = T.meta_var(self.at(head, strip, piece))
                    m, n = T.meta_var((tile.m + strip * 16, tile.n + piece * 64))
                    if n < D.shape[1]:
                        Tx.copy_async(D[m : m + 16, n : n + 64], self.ring.bf16[at : at + 16, :], **TMA)
            T.ptx.cp.async_.bulk.commit_group()
        words = T.alloc_local((4,), "uint32")
        four, across = T.meta_var(([words[r] for r in range(4)], self.pieces * 8))  # so many lanes to a row
        col: T.let = lane % across * 8
        if tile.n + col < D.shape[1]:
            for row in T.serial(lane // across, tile.rows % 16, step=32 // across, unroll=False):
                place = T.meta_var([self.at(head, whole, col // 64) + row, col % 64])
                T.ptx.ld.shared.v4.u32(*four, self.ring.bf16.ptr_to(place))
                T.ptx.st.global_.v4.u32(D.ptr_to([tile.m + whole * 16 + row, tile.n + col]), *four)
        T.ptx.cp.async_.bulk.wait_group.read(0)
        T.ptx.fence.proxy.async_.shared__cta()  # each lane's reads, before TMA writes the stage again
        T.cuda.warp_sync()
        borrowed = T.meta_var(self.borrows(T.ceildiv(tile.rows, UNIT) * UNIT))
        self.ring.empty.arrive(stage, pred=lane < 8 and borrowed)  # in place of each consumer warp
        self.empty.arrive(0, pred=lane == 0)
        self.slot.advance()


@T.meta_class
class Share:
    """A warpgroup's sums for `width` columns of a tile, from `col`."""

    def __init__(self, col, partial):
        self.col, self.width, self.partial = col, 2 * int(partial.shape[0]), partial
        self.acc, self.scale = T.alloc_local(partial.shape, "float32"), T.alloc_local((2,), "float32")

    @T.inline
    def clear(self):
        for r in T.unroll(self.width // 2):
            self.acc[r] = 0

    @T.inline
    def multiply(self, a, w):
        """Start partial = a wᵀ, over one block."""
        wgmma = T.meta_var(f"wgmma.mma_async.sync.aligned.m64n{self.width}k32.f32.e4m3.e4m3")
        sums = T.meta_var([self.partial[r] for r in range(self.width // 2)])
        T.ptx.wgmma.fence.sync.aligned()
        for i in T.unroll(BLOCK // 32):
            T.ptx[wgmma](*sums, a + 2 * i, w + self.col * 8 + 2 * i, i > 0, 1, 1)
        T.ptx.wgmma.commit_group.sync.aligned()

    @T.inline
    def rescale(self, of_rows, of_blocks):
        for i in T.unroll(2):  # a thread's sums lie in two rows
            self.scale[i] = of_rows[i] * of_blocks[self.col // BLOCK]

    @T.inline
    def promote(self):
        for r in T.unroll(self.width // 2):
            self.acc[r] = self.acc[r] + self.partial[r] * self.scale[r // 2 % 2]


def consume(units, columns, ring, scales, outbox, tile, steps, warp, lane):
    """A warpgroup's part in a tile: one of two units of rows, or half the `columns` of a single unit."""
    side, size = warp // 4, units * UNIT + ring.width
    row, col, width = (side * UNIT, 0, columns) if units == 2 else (0, side * columns // 2, columns // 2)
    top = row + warp % 4 * 16
    # Two blocks of columns take turns with one partial sum, as there are no registers for a second.
    partial = T.alloc_local((min(width, BLOCK) // 2,), "float32")
    shares = [Share(skip, partial) for skip in range(0, width, BLOCK)]
    first, last = shares[0], shares[-1]
    lends = outbox.borrows(units * UNIT)  # if so, the storing warp releases the last stage
    of_rows, of_blocks = (T.alloc_local((2,), "float32") for _ in range(2))  # a step's scales
    tiles = T.alloc_local((2,), "uint64")  # the descriptors of A and W

    @T.inline
    def aim():
        """Rows past those that were loaded are W's. They give sums that are never stored."""
        ring.place(size)
        tiles[0] = descriptor(ring.address() + row * 8)
        tiles[1] = descriptor(ring.address() + (T.ceildiv(tile.rows, 16) * 16 + col) * 8)

    @T.inline
    def compute():
        each(shares, lambda share: share.clear())
        ready: T.uint32 = 0
        stage: T.int32 = 0
        head: T.int32 = 0
        aim()
        for run in T.serial(0, steps, step=scales.run, unroll=False):
            scales.full.wait(scales.slot.stage, scales.slot.phase)
            of_a: T.uint32 = shared(scales.of_a.ptr_to([scales.slot.stage, top + lane // 4, 0]))
            of_w: T.uint32 = shared(scales.of_w.ptr_to([scales.slot.stage, 0, col // BLOCK]))
            for step in T.serial(T.min(scales.run, steps - run), unroll=False):
                stage = ring.slot.stage
                head = ring.head
                if ready == 0:
                    ring.full.wait(stage, ring.slot.phase)
                first.multiply(tiles[0], tiles[1])
                for i in T.unroll(2):
                    T.ptx.ld.shared.f32(of_rows[i], of_a + T.cast(i * 8 * scales.run * 4, "uint32"))
                if len(shares) == 2:
                    T.ptx.ld.shared.v2.f32(of_blocks[0], of_blocks[1], of_w)
                else:
                    T.ptx.ld.shared.f32(of_blocks[0], of_w)
                of_a = of_a ^ T.cast((step ^ (step + 1)) * 4, "uint32")  # the swizzle is an exclusive or
                of_w = of_w + T.uint32(8)
                each(shares, lambda share: share.rescale(of_rows, of_blocks))
                ring.advance(size)
                if len(shares) == 2:
                    T.ptx.wgmma.wait_group.sync.aligned(0)
                    first.promote()
                    last.multiply(tiles[0], tiles[1])
                aim()
                # Has the next stage landed? Asking now saves the time of asking later.
                T.ptx[TEST](ready, ring.full.ptr_to([ring.slot.stage]), T.cast(ring.slot.phase, "uint32"))
                T.ptx.wgmma.wait_group.sync.aligned(0)
                ring.empty.arrive(stage, pred=lane == 0 and step < steps - run - int(lends))
                last.promote()
            T.cuda.warp_sync()  # every lane has read its scales
            scales.empty.arrive(scales.slot.stage, pred=lane == 0)
            scales.slot.advance()
        ring.head = head + size // 8  # the next tile's stages may be of the other size
        outbox.fill(shares, lends, stage, head, tile.rows, top, col, warp, lane)

    compute()


def reset(first):
    """A launch that sets the counter of tiles: workspace holds nothing when a call begins."""

    @T.prim_func
    def reset_counter(workspace_next: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        T.ptx.griddepcontrol.launch_dependents()
        workspace_next[0] = first

    return reset_counter


def choose(G, M, N, sms):
    """Only the mean size of a group is known before the launch, so the schedule follows from that."""
    rows, narrow, wide = M / G, -(-N // BLOCK), -(-N // (2 * BLOCK))
    # A counter evens out tiles that differ in cost, for the price of a launch. Tiles of a few rows hardly
    # differ, and two short tiles for each CTA leave little to even out.
    even = rows <= 16 or (rows <= BM and G * narrow <= 2 * sms)
    # Wide tiles load less for each product. They must fill the GPU.
    fills = max(G, M / BM) * wide >= 0.9 * sms and wide < narrow
    width = 2 * BLOCK if rows > UNIT and fills and not even else BLOCK
    most = min(M, G + M // BM)  # rows of tiles
    if 2 * most * narrow <= sms:  # too few to draw the memory's full speed
        width = BLOCK // 2
    claim = not even and most * -(-N // width) > sms
    return {"width": width, "claim": claim, "stream": rows <= 2 * BM}


@padded("MK,M_,GNK,G__,G->MN", N=8, K=16)  # rows are moved 16 bytes at a time
def build(G, M, N, K, sms, width=None, claim=None, stream=None, band=16):
    """A tile is `width` columns wide. CTAs `claim` tiles from a counter, or else take them in turn.
    With `stream`, weights that only one tile reads are the first to leave L2.
    """
    given = {"width": width, "claim": claim, "stream": stream}
    width, claim, stream = (choose(G, M, N, sms)[name] if x is None else x for name, x in given.items())
    assert width in KNOBS["width"], "a warpgroup has registers for the sums of at most two blocks"
    blocks = -(-width // BLOCK)
    overhangs = 0 < N % width <= width - BLOCK  # the last tile's second block lies outside D
    cols, steps = (N + width - 1) // width, (K + BLOCK - 1) // BLOCK

    @T.prim_func
    def grouped_gemm_fp8(
        A: T.Buffer((M, K), FP8),
        A_scales: T.Buffer((M, steps), "float32"),
        W: T.Buffer((G, N, K), FP8),
        W_scales: T.Buffer((G, -(-N // BLOCK), steps), "float32"),
        offsets: T.Buffer((G,), "int32"),
        D: T.Buffer((M, N), "bfloat16"),
        workspace_next: T.Buffer((1,), "int32"),
    ):
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})  # without this, ptxas ignores setmaxnreg
        if claim:
            T.ptx.griddepcontrol.wait()  # so this launch may start before the counter is set
        cta = T.cta_id([sms])
        warp = T.warp_id([12])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        ring = Ring(pool, width)
        scales = Scales(pool, steps, tall=M > 16 * G)
        outbox = Outbox(pool, ring)
        tile = Tiles(pool)
        pool.commit()
        ring.full.init(1)
        ring.empty.init(8)  # a stage is free once every consumer warp has released it
        scales.full.init(FETCHERS)
        scales.empty.init(8)
        outbox.empty.init(1)
        tile.posted.init(1)
        tile.taken.init(11)
        T.ptx.fence.proxy.async_.shared__cta()  # TMA must see the initialised barriers
        T.cuda.cta_sync()
        ring.begin()
        scales.slot.init(0)
        outbox.slot.init(0)
        tile.slot.init(0)

        if warp >= 8:
            T.ptx.setmaxnreg.dec.sync.aligned.u32(40 if blocks == 2 else 104)
            if warp == 8:  # the producer
                walk = Walk(offsets, cols, band, lane)
                ticket: T.int32 = cta
                stride: T.int32 = 0
                if not claim:  # no more CTAs than it takes, so that all of them end together
                    total = T.local_scalar("int32")
                    walk.count(total)
                    stride = T.ceildiv(total, T.max(T.ceildiv(total, sms), 1))
                    ticket = T.Select(ticket < stride, ticket, total)
                walk.begin()
                while True:
                    walk.seek(ticket)
                    if walk.rows == 0:
                        break
                    if T.cuda.elect_sync():
                        n: T.let = walk.col * width
                        rows: T.let = T.ceildiv(walk.rows, 16) * 16
                        size: T.let = T.ceildiv(walk.rows, UNIT) * UNIT + width
                        tile.post(walk.group, walk.m, walk.rows, n)
                        for step in T.serial(steps, unroll=False):
                            k: T.let = step * BLOCK
                            if claim and step == T.max(steps - 2, 0):  # early enough to hide the round trip
                                ticket = T.cuda.atomic_add(workspace_next.ptr_to([0]), 1)
                            ring.reserve(size)
                            ring.full.arrive(ring.slot.stage, (rows + width) * BLOCK)
                            bar = T.meta_var(ring.full.ptr_to([ring.slot.stage]))
                            to = T.meta_var(ring.data[ring.at(rows) : ring.at(rows) + width, :])
                            weights = T.meta_var(W[walk.group, n : n + width, k : k + BLOCK])
                            if stream and walk.tall == 1:
                                Tx.copy_async(to, weights, mbar=bar, cache_hint="evict_first", **TMA)
                            else:
                                Tx.copy_async(to, weights, mbar=bar, **TMA)
                            each((128, 64, 32, 16), load_rows, ring, A, walk.m, rows, k, bar)
                            ring.advance(size)
                    if claim:
                        T.ptx.redux_sync.max.s32(ticket, ticket, ALL)  # the elected lane's is the latest
                    else:
                        ticket = ticket + stride
                if T.cuda.elect_sync():
                    tile.post(0, 0, 0, 0)
            elif warp == 11:  # stores the finished tiles
                tile.take(lane)
                while tile.rows > 0:
                    outbox.store(D, tile, lane)
                    tile.take(lane)
            else:  # two warps fetch the scales
                tile.take(lane)
                while tile.rows > 0:
                    for first in T.serial(0, steps, step=scales.run, unroll=False):
                        scales.fetch(A_scales, W_scales, tile, blocks, first, (warp - 9) * 32 + lane)
                    tile.take(lane)
        else:  # two consumer warpgroups
            T.ptx.setmaxnreg.inc.sync.aligned.u32(232 if blocks == 2 else 200)
            tile.take(lane)
            while tile.rows > 0:
                rest = T.meta_var((ring, scales, outbox, tile, steps, warp, lane))
                if tile.rows <= UNIT:
                    consume(1, width, *rest)
                elif overhangs and tile.n + BLOCK >= N:
                    consume(2, BLOCK, *rest)
                else:
                    consume(2, width, *rest)
                tile.take(lane)

    return [reset(sms), grouped_gemm_fp8] if claim else grouped_gemm_fp8
