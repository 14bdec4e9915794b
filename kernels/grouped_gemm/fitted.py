"""Grouped GEMM for prefill and decode: a tile is as tall as its group needs, in steps of 16 rows.

It computes each tile transposed, as W Aᵀ. wgmma's M is always 64, but its N is any multiple of 8, and a
group's rows are now that N.
"""

from tvm.backend.cuda.lang.pipeline import MBarrier, PipelineState, TMABar
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from agent_harness import padded

UNIT, BM = 16, 256  # a tile's rows are rounded up to a multiple of the first, and are at most the second
BN, BK = 128, 64  # each of two warpgroups takes 64 rows of W; BK is one 128-byte swizzled row
ROOM = 1536  # rows in the ring of stages
LEAST = 256  # rows that a stage takes at least, lest short tiles crowd tall ones out of the memory's queues
DEPTH = ROOM // LEAST + 1
FEW = 3  # with so many waves of tiles or fewer, a last wave that is part empty costs much
TMA = {"dispatch": "tma_explicit", "tensormap_l2_promotion": "L2::128B"}
STMATRIX = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
SEND = "st_async.weak.shared::cluster.mbarrier::complete_tx::bytes.s32"
ALL = T.uint32(0xFFFFFFFF)
# A release at cluster scope waits for all of the thread's memory traffic. This fence covers only the CTA's
# shared memory, which is all that a stage needs. TIRx has no name for it, so it comes in as CUDA.
FENCE = """__device__ __forceinline__ void release_shared() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}"""
KNOBS = {"pair": [1, 2], "claim": [False, True], "stream": [False, True], "band": [4, 8, 16]}
shared = T.cuda.cvta_generic_to_shared


def from_lane(value, lane):
    return T.tvm_warp_shuffle(ALL, value, lane, 32, 32)


def descriptor(address):
    """How wgmma names a tile: its address / 16, then 1024 bytes for each 8 rows, and the 128-byte swizzle."""
    return T.cast(T.cast(address, "uint32"), "uint64") | T.uint64(1024 // 16 << 32 | 1 << 62)


def wait(barrier, slot, pair):
    """Wait for arrivals, which in a pair may come from the other CTA."""
    how = T.cuda.mbarrier_wait_acquire_cluster if pair > 1 else T.cuda.mbarrier_wait
    return how(barrier.ptr_to([slot.stage]), slot.phase)


def switch(rows, cases, emit, *arguments):
    """Emit code for each of the cases, and a binary search for the first that holds `rows`."""
    if len(cases) == 1:
        emit(cases[0], *arguments)
        return
    low, high = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    with T.If(rows <= low[-1]):
        with T.Then():
            switch(rows, low, emit, *arguments)
        with T.Else():
            switch(rows, high, emit, *arguments)


@T.meta_class
class Walk:
    """A warp's way through the tiles, which are numbered group by group. Each lane looks at one group.

    A group's rows are dealt evenly to `tall` tiles, the fewest that keep each within `limit`. The tile at
    hand has `rows` rows from row `m`, and is in column `col` of the tiles. Past the last, `rows` is 0.
    """

    def __init__(self, offsets, cols, band, lane):
        self.offsets, self.cols, self.band, self.lane = offsets, cols, band, lane
        self.groups, self.limit = offsets.shape[0], T.local_scalar("int32")
        self.base, self.start, self.size, self.upto, self.total = (T.local_scalar("int32") for _ in range(5))
        self.group, self.tall, self.m, self.rows, self.col = (T.local_scalar("int32") for _ in range(5))

    def edge(self, group):
        """Where a group starts. Those past the last are empty."""
        end, before = T.alloc_local((1,), "int32"), T.max(T.min(group, self.groups) - 1, 0)
        T.evaluate(T.ptx.ld.global_.s32(end[0], self.offsets.ptr_to([before])))  # .nc forbids an early start
        return T.Select(group > 0, end[0], 0)

    def tiles_for(self, rows):
        return T.truncdiv(rows + self.limit - 1, self.limit)

    @T.inline
    def begin(self):
        self.base = -32
        self.total = 0
        self.limit = BM

    @T.inline
    def plan(self, M, clusters, needed):
        """Fit the tiles to whole waves: find the `limit`, and how many clusters are `needed`."""
        tall: T.int32 = 0
        live: T.int32 = 0  # groups that have rows
        largest: T.int32 = 0
        for batch in T.serial(T.ceildiv(self.groups, 256), unroll=False):
            for i in T.unroll(8):  # so that these loads are in flight together
                group: T.let = batch * 256 + i * 32 + self.lane
                size: T.int32 = self.edge(group + 1) - self.edge(group)
                tall = tall + T.ceildiv(size, BM)
                live = live + T.min(size, 1)
                largest = T.max(largest, size)
        T.ptx.redux_sync.add.s32(tall, tall, ALL)
        T.ptx.redux_sync.add.s32(live, live, ALL)
        T.ptx.redux_sync.max.s32(largest, largest, ALL)
        waves: T.int32 = T.max(T.ceildiv(tall * self.cols, clusters), 1)
        needed[0] = T.truncdiv(tall * self.cols + waves - 1, waves)
        if waves <= FEW and largest > 2 * UNIT:
            # Shorter tiles give idle clusters work. A limit of h rows makes at most (M - live) // h + live
            # tiles in a column, and those must still fit the waves.
            height: T.int32 = T.truncdiv(M - live, T.truncdiv(waves * clusters, self.cols) - live + 1) + 1
            if height < T.min(largest, BM):
                self.limit = T.max(T.ceildiv(height, UNIT), 2) * UNIT
                needed[0] = clusters

    @T.inline
    def seek(self, ticket):
        while ticket >= self.total and self.base + 32 < self.groups:
            self.base = self.base + 32
            self.start = self.edge(self.base + self.lane)
            self.size = self.edge(self.base + self.lane + 1) - self.start
            self.upto = self.tiles_for(self.size) * self.cols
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
            size: T.int32 = from_lane(self.size, owner)
            self.rows = size
            self.tall = self.tiles_for(size)
            tile: T.int32 = ticket - from_lane(self.upto, owner) + self.tall * self.cols
            self.col = tile
            if self.tall > 1:
                # Down a band of rows and then across, so that the tiles in flight share their inputs in L2.
                top: T.int32 = T.truncdiv(tile, self.band * self.cols) * self.band
                deep: T.int32 = T.min(self.band, self.tall - top)
                self.col = T.truncdiv(tile - top * self.cols, deep)
                row: T.int32 = top + tile - top * self.cols - self.col * deep
                units: T.int32 = T.truncdiv(T.ceildiv(size, UNIT), self.tall)
                extra: T.int32 = T.ceildiv(size, UNIT) - units * self.tall  # so many tiles get one more
                skip: T.int32 = (row * units + T.min(row, extra)) * UNIT
                self.m = self.m + skip
                self.rows = T.min(size - skip, (units + T.Select(row < extra, 1, 0)) * UNIT)


@T.meta_class
class Relay:
    """Takes each ticket from a pair's first CTA to its second, which is at most a ring of stages behind."""

    def __init__(self, pool):
        self.tickets, self.sent = pool.alloc((DEPTH + 1,), "int32"), TMABar(pool, DEPTH + 1)
        self.slot = PipelineState(DEPTH + 1)

    @T.inline
    def share(self, ticket, rank):
        if rank == 0:
            box, bar = T.meta_var([T.local_scalar("uint32") for _ in range(2)])
            T.ptx.mapa.shared__cluster.u32(box, shared(self.tickets.ptr_to([self.slot.stage])), 1)
            T.ptx.mapa.shared__cluster.u32(bar, shared(self.sent.ptr_to([self.slot.stage])), 1)
            T.ptx[SEND](box, ticket[0], bar)
        else:
            self.sent.arrive(self.slot.stage, 4)
            wait(self.sent, self.slot, 2)
            ticket[0] = self.tickets[self.slot.stage]
        self.slot.advance()


@T.meta_class
class Ring:
    """Stages of any height, end to end in shared memory: the shorter the tiles, the more are in flight.

    A stage holds rows of A, then BN rows of W. Producer and consumers each work out where it begins.
    """

    def __init__(self, pool, pair):
        self.pair = pair
        self.data = pool.alloc_tcgen05_mma_AB((ROOM, BK), "bfloat16")  # swizzled, as wgmma takes it
        self.full, self.empty = TMABar(pool, DEPTH), MBarrier(pool, DEPTH)
        self.taken = pool.alloc((DEPTH,), "int32")  # each stage's rows, and those that it skipped
        self.slot, self.oldest = PipelineState(DEPTH), PipelineState(DEPTH)
        self.head, self.free, self.held = (T.local_scalar("int32") for _ in range(3))

    @T.inline
    def begin(self):
        self.slot.init(0)
        self.oldest.init(0)
        self.head = 0
        self.free = ROOM

    def size(self, rows):
        return T.max(rows + BN, LEAST)

    def at(self, row=0):
        return (self.head + row // 8) * 8  # the swizzle repeats every 8 rows

    def address(self):
        """Where the stage begins, in units of 16 bytes: a row takes 8."""
        return T.cast(shared(self.data.ptr_to([0, 0])) % 2**18 // 16, "int32") + self.at() * 8

    @T.inline
    def place(self, rows):
        self.head = T.Select(self.at() + self.size(rows) > ROOM, 0, self.head)

    @T.inline
    def advance(self, rows):
        self.head = self.head + self.size(rows) // 8
        self.slot.advance()

    @T.inline
    def reclaim(self):
        wait(self.empty, self.oldest, self.pair)
        self.free = self.free + self.taken[self.oldest.stage]
        self.oldest.advance()

    @T.inline
    def reserve(self, rows):
        need: T.int32 = self.size(rows) + T.Select(self.at() + self.size(rows) > ROOM, ROOM - self.at(), 0)
        while self.free < need:
            self.reclaim()
        self.free = self.free - need
        self.taken[self.slot.stage] = need
        self.place(rows)

    @T.inline
    def release(self, lane):
        """Tell each CTA's producer that this warp is done with the stage that it held."""
        if self.pair > 1:
            remote = T.local_scalar("uint32")
            local: T.let = shared(self.empty.ptr_to([self.held]))
            T.ptx.mapa.shared__cluster.u32(remote, local, T.cast(lane % 2, "uint32"))
            T.cuda.func_call("release_shared", source_code=FENCE)
            T.ptx["mbarrier.arrive.relaxed.cluster.shared::cluster.b64"](remote, pred=lane < 2)
        else:
            self.empty.arrive(self.held, pred=lane == 0)


def load_rows(ring, A, m, rows, k, bar, rank):
    """TMA's boxes have fixed sizes, so take one for each bit of the count. A pair's CTAs load half each."""
    both = {"cta_mask": 0b11} if ring.pair > 1 else {}

    @T.inline
    def load(bit, box):
        if rows & bit != 0:
            skip: T.let = rank * (rows // 2) + rows // (2 * bit) * (2 * box)
            to = T.meta_var(ring.data[ring.at(skip) : ring.at(skip) + box, :])
            Tx.copy_async(to, A[m + skip : m + skip + box, k : k + BK], mbar=bar, **both, **TMA)

    for bit in (256, 128, 64, 32, 16):
        load(bit, bit // ring.pair)


@T.inline
def multiply(rows, acc, ring, first, count, side, lane):
    """Do `count` steps of acc (+)= w aᵀ, for so many rows of a. The last runs on, and its stage is held."""
    wgmma = T.meta_var(f"wgmma.mma_async.sync.aligned.m64n{rows}k16.f32.bf16.bf16")
    sums = T.meta_var([acc[r] for r in range(rows // 2)])
    for step in T.serial(first, first + count, unroll=False):
        ring.place(rows)
        a: T.int32 = ring.address()
        w: T.int32 = a + (rows + side * 64) * 8
        T.ptx.wgmma.wait_group.sync.aligned(0)  # meanwhile the tensor cores work for the other warpgroup
        if step > 0:
            ring.release(lane)
        ring.full.wait(ring.slot.stage, ring.slot.phase)
        T.ptx.wgmma.fence.sync.aligned()
        for i in T.unroll(BK // 16):
            T.ptx[wgmma](*sums, descriptor(w + 2 * i), descriptor(a + 2 * i), step > 0 or i > 0, 1, 1, 0, 0)
        T.ptx.wgmma.commit_group.sync.aligned()
        ring.held = ring.slot.stage
        ring.advance(rows)


@T.inline
def write(D, Ds, d, top, m, end, n, lane):
    """Write 16 rows of a buffer, from `top`. TMA would not stop at the group's end, so there we do it."""
    if m + 16 <= end:
        if lane == 0:
            Tx.copy_async(D[m : m + 16, n : n + 64], Ds[d, top : top + 16, :], **TMA)
            T.ptx.cp.async_.bulk.commit_group()
    elif n + lane % 8 * 8 < D.shape[1]:
        words = T.alloc_local((4,), "uint32")
        four = T.meta_var([words[r] for r in range(4)])
        for row in T.serial(lane // 8, end - m, step=4, unroll=False):
            T.ptx.ld.shared.v4.u32(*four, Ds.ptr_to([d, top + row, lane % 8 * 8]))
            T.ptx.st.global_.v4.u32(D.ptr_to([m + row, n + lane % 8 * 8]), *four)


@T.meta_class
class Finished:
    """The last tile waits here in bf16, and is stored while the tensor cores work on the next."""

    def __init__(self, D, Ds, warp, lane):
        self.D, self.Ds, self.warp, self.lane = D, Ds, warp, lane
        self.pairs = T.alloc_local((BM // 4,), "uint32")
        self.m, self.rows, self.n, self.turn = (T.local_scalar("int32") for _ in range(4))

    @T.inline
    def store(self, part):
        """A warpgroup transposes 64 rows by 64 columns in shared memory, and writes those in the group."""
        warp, lane = T.meta_var((self.warp, self.lane))
        if part * 64 < self.rows:
            d: T.let = warp // 4 * 2 + self.turn % 2
            top: T.let = warp % 4 * 16
            for p in T.unroll(BM // 64):
                if part == p:
                    for j in T.unroll(4):
                        four = T.meta_var([self.pairs[p * 16 + j * 4 + r] for r in range(4)])
                        at = T.meta_var([d, j * 16 + lane // 16 * 8 + lane % 8, top + lane // 8 % 2 * 8])
                        T.ptx[STMATRIX](self.Ds.ptr_to(at), *four)
            T.ptx.fence.proxy.async_.shared__cta()  # each lane's writes, before TMA reads them
            T.ptx.cp.async_.bulk.wait_group.read(0)  # the other buffer, which comes next, has been read
            T.ptx.bar.sync(T.cast(1 + warp // 4, "uint32"), 128)
            write(self.D, self.Ds, d, top, self.m + part * 64 + top, self.m + self.rows, self.n, lane)
            self.turn = self.turn + 1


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
    rows, cols = M / G, -(-N // BN)
    # A counter evens out tiles that differ in cost, for the price of a launch. Tiles of a few rows hardly
    # differ, and two short tiles for each CTA leave little to even out.
    even = rows <= UNIT or (rows <= BM // 2 and G * cols <= 2 * sms)
    return {
        "pair": 2 if sms > 1 and (cols % 2 == 0 or cols > 20) else 1,  # an odd column leaves a CTA idle
        "claim": not even and (G + M // BM) * cols > sms,
        "stream": rows <= BM,
    }


@padded("MK,GNK,G->MN", N=8, K=8)  # TMA needs each row to start at a multiple of 16 bytes
def build(G, M, N, K, sms, pair=None, claim=None, stream=None, band=8):
    """A `pair` of CTAs shares its rows of A. They `claim` tiles from a counter, or else take them in turn.
    With `stream`, weights that only one tile reads are the first to leave L2.
    """
    given = {"pair": pair, "claim": claim, "stream": stream}
    pair, claim, stream = (choose(G, M, N, sms)[name] if x is None else x for name, x in given.items())
    assert pair in (1, 2) and pair <= sms, "a cluster is one CTA or two, each with an SM"
    cols, steps, clusters = (N + BN * pair - 1) // (BN * pair), (K + BK - 1) // BK, sms // pair
    few = -(-M // BM) * cols <= FEW * clusters
    heights = list(range(UNIT, BM + 1, UNIT))

    @T.prim_func
    def grouped_gemm(
        A: T.Buffer((M, K), "bfloat16"),
        W: T.Buffer((G, N, K), "bfloat16"),
        offsets: T.Buffer((G,), "int32"),
        D: T.Buffer((M, N), "bfloat16"),
        workspace_next: T.Buffer((1,), "int32"),
    ):
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})  # without this, ptxas ignores setmaxnreg
        if claim:
            T.ptx.griddepcontrol.wait()  # so this launch may start before the counter is set
        cta = T.cta_id([clusters * pair])
        if pair > 1:
            T.cta_id_in_cluster([pair])
        warp = T.warp_id([12])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        Ds = pool.alloc_tcgen05_mma_AB((2 * 2, 64, 64), "bfloat16")  # two for each consumer warpgroup
        ring = Ring(pool, pair)
        relay = Relay(pool)
        tiles = pool.alloc((DEPTH, 4), "int32", align=16)  # with a tile's first stage: its m, rows and n
        pool.commit()
        rank, slot = T.meta_var((cta % pair, ring.slot))
        ring.full.init(1)
        ring.empty.init(8 * pair)  # a stage is free once every consumer warp has released it
        relay.sent.init(1)
        T.ptx.fence.proxy.async_.shared__cta()  # TMA must see the initialised barriers
        if pair > 1:
            T.ptx.fence.mbarrier_init.release.cluster()  # and so must the other CTA
            T.ptx.barrier.cluster.arrive.relaxed.aligned()
            T.ptx.barrier.cluster.wait.aligned()
        else:
            T.cuda.cta_sync()
        ring.begin()

        if warp >= 8:  # the producer's warpgroup
            T.ptx.setmaxnreg.dec.sync.aligned.u32(56)
            if warp == 8:
                relay.slot.init(0)
                walk = Walk(offsets, cols, band, lane)
                ticket = T.alloc_local((1,), "int32")
                ticket[0] = cta // pair
                stride = T.alloc_local((1,), "int32")
                walk.begin()
                if not claim or few:
                    walk.plan(M, clusters, stride)
                if not claim:  # no more CTAs than it takes, so that all of them end together
                    ticket[0] = T.Select(ticket[0] < stride[0], ticket[0], 2**31 - 1)
                while True:
                    walk.seek(ticket[0])
                    if walk.rows == 0:
                        break
                    if T.cuda.elect_sync():
                        n: T.let = (walk.col * pair + rank) * BN
                        rows: T.let = T.ceildiv(walk.rows, UNIT) * UNIT
                        for step in T.serial(steps, unroll=False):
                            k: T.let = step * BK
                            if claim and rank == 0 and step == T.max(steps - 2, 0):  # hide the round trip
                                ticket[0] = T.cuda.atomic_add(workspace_next.ptr_to([0]), 1)
                            ring.reserve(rows)
                            if step == 0:
                                tiles[slot.stage, 0] = walk.m
                                tiles[slot.stage, 1] = walk.rows
                                tiles[slot.stage, 2] = n
                            ring.full.arrive(slot.stage, (rows + BN) * BK * 2)
                            bar = T.meta_var(ring.full.ptr_to([slot.stage]))
                            to = T.meta_var(ring.data[ring.at(rows) : ring.at(rows) + BN, :])
                            weights = T.meta_var(W[walk.group, n : n + BN, k : k + BK])
                            if stream and walk.tall == 1:
                                Tx.copy_async(to, weights, mbar=bar, cache_hint="evict_first", **TMA)
                            else:
                                Tx.copy_async(to, weights, mbar=bar, **TMA)
                            load_rows(ring, A, walk.m, rows, k, bar, rank)
                            ring.advance(rows)
                        if claim and pair > 1:
                            relay.share(ticket, rank)
                    if claim:
                        T.ptx.redux_sync.max.s32(ticket[0], ticket[0], ALL)  # the elected lane's is latest
                    else:
                        ticket[0] = ticket[0] + stride[0]
                if T.cuda.elect_sync():  # the same lane as before, which alone has followed the ring
                    tiles[slot.stage, 1] = 0
                    ring.full.arrive(slot.stage)
                    if pair > 1:
                        while ring.oldest.stage != slot.stage:  # stay until the other CTA has no more to send
                            ring.reclaim()
        else:  # two consumer warpgroups
            T.ptx.setmaxnreg.inc.sync.aligned.u32(224)
            acc = T.alloc_local((BM // 2,), "float32")
            side: T.int32 = from_lane(warp // 4, 0)  # so ptxas knows that all lanes agree
            last = Finished(D, Ds, warp, lane)
            last.rows = 0
            last.turn = 0
            ring.full.wait(slot.stage, slot.phase)
            while tiles[slot.stage, 1] > 0:
                m: T.int32 = tiles[slot.stage, 0]
                rows: T.int32 = from_lane(tiles[slot.stage, 1], 0)
                n: T.int32 = tiles[slot.stage, 2]
                T.cuda.warp_sync()  # every lane has read these before lane 0 releases the stage
                step: T.int32 = 0
                while step < steps:  # a step at a time while there is something to store, then all the rest
                    count: T.int32 = T.Select(step * 64 < last.rows, 1, steps - step)
                    switch(rows, heights, multiply, acc, ring, step, count, side, lane)
                    last.store(step)
                    step = step + count
                T.ptx.wgmma.wait_group.sync.aligned(0)
                ring.release(lane)
                for part in T.serial(steps, T.max(steps, BM // 64), unroll=False):
                    last.store(part)
                last.m = m
                last.rows = rows
                last.n = n + side * 64
                for r in T.unroll(BM // 4):
                    T.ptx.cvt.rn.bf16x2.f32(last.pairs[r], acc[2 * r + 1], acc[2 * r])
                ring.full.wait(slot.stage, slot.phase)
            for part in T.serial(BM // 64, unroll=False):
                last.store(part)
            T.ptx.cp.async_.bulk.wait_group.read(0)  # shared memory must outlive the last stores

    return [reset(clusters), grouped_gemm] if claim else grouped_gemm
