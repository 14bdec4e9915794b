"""The ladder's last kernel with its choices left open: the tile, which operand is which, and who shares K.

It computes X Yᵀ, of P rows and Q columns. That is D with X = A, or with `swap` its transpose, with X = B.
wgmma takes X 64 rows at a time but Y in finer steps, so a short A wastes less as Y. adaptive.py chooses.
Any size takes one launch, with one before it if A and B must be padded, and one after it for `parts`.
"""

import math

from tvm.backend.cuda.lang.pipeline import MBarrier, PipelineState, TMABar
from tvm.backend.cuda.tile_primitive.tma_utils import SwizzleMode
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from agent_harness import Buffer, Tirx

BK = 64  # one 128-byte swizzled row
SHARED = 226 * 1024  # what a CTA may have, less 1 KiB for the barriers
GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)  # of 132 SMs: a cluster of over two CTAs must fit within one
TMA = {"dispatch": "tma_explicit", "prefetch_tensormap": True, "tensormap_l2_promotion": "L2::128B"}
SEND = "st_async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
# A release at cluster scope waits for all of the thread's memory traffic. This covers only shared memory.
FENCE = """__device__ __forceinline__ void release_shared() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}"""


def descriptor(pointer):
    """How wgmma names a tile: address / 16, then 1024 bytes for each 8 rows, then the 128-byte swizzle."""
    address = T.cuda.cvta_generic_to_shared(pointer) % 2**18
    return T.cast(address // 16, "uint64") | T.uint64(1024 // 16 << 32 | 1 << 62)


def in_cta(pointer, rank):
    """The address of the same place in the shared memory of the cluster's CTA `rank`."""
    mapped = T.alloc_local((1,), "uint32")
    local = T.cuda.cvta_generic_to_shared(pointer)
    T.evaluate(T.ptx.mapa.shared__cluster.u32(mapped[0], local, T.cast(rank, "uint32")))
    return mapped[0]


def position(tile, rows, cols, band):
    """Tiles run down a band of rows, across D and back, so that those in flight share their inputs in L2."""
    band = -(-rows // -(-rows // band))  # as many bands, but of nearly equal height
    strip, place = tile // (band * cols), tile % (band * cols)
    height = T.min(band, rows - strip * band) if rows % band else band
    col = place // height
    return strip * band + place % height, T.Select(strip % 2 == 0, col, cols - 1 - col)


@T.inline
def fetch(values, i, source, row, k):
    """Load two neighbours of a row that may start at any address, or zeros if they lie outside the matrix."""
    height, length = T.meta_var([int(size) for size in source.shape])
    for e in T.unroll(1 + length % 2):  # in one piece if all rows start at multiples of 4 bytes
        values[i, e] = T.uint32(0)
        if row < height and k + e < length:
            if length % 2 == 0:
                values[i, e] = T.reinterpret("uint32", source.vload([row, k], "bfloat16x2"))
            else:
                values[i, e] = T.cast(T.reinterpret("uint16", source[row, k + e]), "uint32")


def word(values, i, K):
    """What `fetch` loaded, as it lay in memory."""
    return values[i, 0] + values[i, 1] * 2**16 if K % 2 else values[i, 0]


def padding(A, B):
    """One launch that copies A and B into rows of whole cache lines, and the two copies."""
    (M, K), (N, _), lines = A.shape, B.shape, -(-A.shape[1] // BK)
    ctas = [-(-height * lines // 64) for height in (M, N)]  # eight warps of eight lines each
    copies = [Buffer(f"workspace_{x.name}", (x.shape[0], lines * BK), "bfloat16") for x in (A, B)]

    @T.inline
    def copy(source, target, first, lane):
        values = T.alloc_local((8, 2), "uint32")
        for i in T.unroll(8):
            fetch(values, i, source, (first + i) // lines, (first + i) % lines * BK + 2 * lane)
        for i in T.unroll(8):
            row, k = T.meta_var(((first + i) // lines, (first + i) % lines * BK + 2 * lane))
            T.ptx.st.global_.u32(target.ptr_to([row, k]), word(values, i, K), pred=row < source.shape[0])

    @T.prim_func
    def pad(
        A: T.Buffer((M, K), "bfloat16"),
        B: T.Buffer((N, K), "bfloat16"),
        long_A: T.Buffer((M, lines * BK), "bfloat16"),
        long_B: T.Buffer((N, lines * BK), "bfloat16"),
    ):
        T.device_entry()
        cta = T.cta_id([sum(ctas)])
        thread = T.thread_id([256])
        T.ptx.griddepcontrol.launch_dependents()  # the next launch may start, and wait
        if cta < ctas[0]:
            copy(A, long_A, cta * 64 + thread // 32 * 8, thread % 32)
        else:
            copy(B, long_B, (cta - ctas[0]) * 64 + thread // 32 * 8, thread % 32)

    return [Tirx(pad, args=[A, B, *copies])], copies


def count_clusters(sms, size):
    """How many clusters of this size can run at once."""
    return sms // size if size <= 2 else sum(group // size for group in GROUPS) * sms // 132


def shares(BQ, mates):
    """The rows of Y that each of a cluster's CTAs loads but the last, and the rest. A swizzle spans eight."""
    most = -(-BQ // (8 * mates)) * 8
    return most, BQ - (mates - 1) * most


def count_stages(tile, split, depth, gather, work):
    """How many stages a CTA has that runs `work` steps, and whether its epilogue must take them over."""
    (BP, BQ), warps = tile, tile[0] // 16
    stage = 2 * (BP + BQ) * BK * depth
    epilogue = warps * (2 if BQ > 64 else 1) * 16 * 64 * 2 + -(-warps // split) * (split - 1) * 16 * BQ * 4
    useful = max(work, 2)  # a consumer holds one stage while it waits for the next
    reuse = split > 1 and (SHARED - epilogue) // stage < min(6, useful)
    most = 3 if gather else 12  # what shared memory leaves is L1, through which threads load
    return min(most, (SHARED - epilogue * (not reuse)) // stage, useful), reuse


def build(
    M,
    N,
    K,
    sms,
    tile=(128, 128),
    swap=False,
    mates=1,  # This many CTAs of a cluster multicast Y to each other,
    split=1,  # or this many share a tile's K.
    parts=1,  # So do this many clusters, whose results a further launch adds up.
    depth=1,  # A stage holds this many times 64 columns of K,
    stages=12,  # and there are at most this many.
    gather=False,  # Threads load the stages, where otherwise TMA does.
):
    A, B, D = (Buffer(*named, "bfloat16") for named in (("A", (M, K)), ("B", (N, K)), ("D", (M, N))))
    pad = K % 8 > 0 and not gather  # TMA needs each row to start at a multiple of 16 bytes, so copy them
    launches, operands = padding(A, B) if pad else ([], [A, B])

    (BP, BQ), (P, Q) = tile, (N, M) if swap else (M, N)
    rows, cols, steps = -(-P // (BP * mates)), -(-Q // BQ), -(-K // (BK * depth))
    warps, slices, size = BP // 16, split * parts, mates * split
    assert BP in (64, 128) and BQ in range(8, 257, 8), "a tile is 64 or 128 by a multiple of 8 up to 256"
    assert min(mates, split) == 1 <= size <= 8, "a cluster is up to 8 CTAs, which multicast or split K"
    most, rest = shares(BQ, mates)
    assert rest > 0, f"a tile of {BQ} columns is too narrow for {mates} CTAs to share"
    assert not gather or (BQ in range(16, 129, 16) and mates == 1), (
        "gather needs a width that is a multiple of 16 up to 128, and cannot multicast"
    )
    assert 1 <= slices <= steps, f"each of the {slices} slices of K needs a step, and there are {steps}"
    waves = -(-rows * cols // max(count_clusters(sms, mates), 1)) if slices == 1 else 1
    clusters = -(-rows * cols // waves)  # no more than it takes: an idle SM leaves its power to the others

    large = BP * BQ > 128 * 128  # its consumers need the producer's registers
    loaders = 16 if BP + BQ <= 128 else 8  # the warps that gather: as many as there are registers for
    # A tile is stored in pieces of 64 columns, through a ring of buffers. A warp has 16 of its rows, which
    # `swap` makes a quarter of a cache line, so then a team of four warps stores them together.
    pieces, slots, team = -(-BQ // 64), min(-(-BQ // 64), 2), 4 if swap and split == 1 else 1
    box = (64, 16 * team) if swap else (16, 64)
    unit = math.gcd(N, 8)  # rows of D start at multiples of this many elements, and TMA needs 8
    owned = -(-warps // split)  # the warps' results that each CTA adds up
    room, reuse = count_stages(tile, split, depth, gather, work=-(-steps // slices) * waves)
    stages = min(stages, room)
    assert stages >= 2, f"the ring needs two stages, and has {stages}"
    wgmma = f"wgmma.mma_async.sync.aligned.m64n{BQ}k16.f32.bf16.bf16"
    stmatrix = f"stmatrix.sync.aligned.m8n8.x{{}}{'.trans' if swap else ''}.shared.b16"
    # TMA is slow to make up zeros for rows past an edge, so we leave those rows out. Not so in a multicast:
    # only the copy that each CTA makes for the others keeps them in step.
    trim_x, trim_y = not gather and P % (BP * mates) > 0, not gather and mates == 1 and Q % BQ > 0
    # Slices take steps in turn, and so read neighbouring memory, unless steps would then share cache lines.
    stride = 1 if K % BK and not pad else slices
    tma = TMA | {"prefetch_tensormap": not pad}  # a launch starts early only if its wait comes first
    # What only one cluster reads should not push anything else out of L2, unless two steps share a sector.
    once = "evict_first" if pad or K % 16 == 0 else ""
    from_x, from_y = (tma | {"cache_hint": once if n == 1 else ""} for n in (cols, rows))

    def corner(tile, rank):
        """Where a CTA's tile begins. Neighbours in the order share rows of the larger operand."""
        if Q < P:
            col, row = position(tile, cols, rows, 2048 // BQ)
        else:
            row, col = position(tile, rows, cols, 2048 // (BP * mates))
        return (row * mates + rank % mates) * BP, col * BQ

    def inside(p, q):
        """How many rows of X and of Y TMA is asked for, in the tile that begins at p, q."""
        return T.max(T.min(P - p, BP), 0) if trim_x else BP, T.min(Q - q, BQ) if trim_y else BQ

    @T.inline
    def load(ring, s, source, row, k, trim, options):
        """Fill a stage from `row` on, or with `trim` as much of it as there are rows left."""
        height, total = T.meta_var((int(ring.shape[1]), int(source.shape[0])))
        edge = T.meta_var(total % height if trim else 0)
        for d in T.unroll(depth):
            cut = T.meta_var(slice(k + d * BK, k + d * BK + BK))
            if edge < total:
                if not trim or row < total - edge:
                    Tx.copy_async(ring[s * depth + d, :, :], source[row : row + height, cut], **options)
            if edge > 0:
                if row == total - edge:
                    Tx.copy_async(ring[s * depth + d, :edge, :], source[total - edge : total, cut], **options)

    @T.inline
    def multicast(ring, s, source, row, k, at, height, options):
        """Fill `height` rows of a stage, from its row `at` on, in every CTA of the cluster."""
        for d in T.unroll(depth):
            share = T.meta_var(source[row + at : row + at + height, k + d * BK : k + d * BK + BK])
            Tx.copy_async(ring[s * depth + d, at : at + height, :], share, cta_mask=2**mates - 1, **options)

    @T.inline
    def gather_stage(Xs, Ys, X, Y, full, empty, slot, p, q, k, warp, lane):
        """Warps load a stage's rows in turn, into registers, and store them once the stage is free."""
        xs = T.alloc_local((BP // loaders * depth, 2), "uint32")
        ys = T.alloc_local((BQ // loaders * depth, 2), "uint32")
        for i in T.unroll(BP // loaders * depth):
            fetch(xs, i, X, p + i // depth * loaders + warp, k + i % depth * BK + 2 * lane)
        for i in T.unroll(BQ // loaders * depth):
            fetch(ys, i, Y, q + i // depth * loaders + warp, k + i % depth * BK + 2 * lane)
        r: T.let = p + lane // depth * loaders + warp
        c: T.let = k + (stride * depth + lane % depth + 1) * BK - 1
        if lane < BP // loaders * depth and r < P and c < K:  # have L2 fetch the next step's X meanwhile
            T.ptx.prefetch.global_.L2(X.ptr_to([r, c]))
        empty.wait(slot.stage, slot.phase)
        for i in T.unroll(BP // loaders * depth):
            place = T.meta_var([slot.stage * depth + i % depth, i // depth * loaders + warp, 2 * lane])
            T.ptx.st.shared.u32(Xs.ptr_to(place), word(xs, i, K))
        for i in T.unroll(BQ // loaders * depth):
            place = T.meta_var([slot.stage * depth + i % depth, i // depth * loaders + warp, 2 * lane])
            T.ptx.st.shared.u32(Ys.ptr_to(place), word(ys, i, K))
        T.ptx.fence.proxy.async_.shared__cta()  # each lane's writes, before wgmma reads them
        T.cuda.warp_sync()
        if lane == 0:
            full.arrive(slot.stage)

    @T.inline
    def clear(ring, s, filled, thread):
        """Write zeros in the rows of a stage that TMA skips."""
        for d in T.unroll(depth):
            for i in T.serial(filled * 8 + thread, int(ring.shape[1]) * 8, step=warps * 32, unroll=False):
                T.ptx.st.shared.v4.u32(ring.ptr_to([s * depth + d, i // 8, i % 8 * 8]), *[T.uint32(0)] * 4)

    @T.inline
    def release(empty, s, lane):
        """Tell each producer that fills a stage that this warp is done with it."""
        if mates > 1:
            remote: T.let = in_cta(empty.ptr_to([s]), lane % mates)
            T.cuda.func_call("release_shared", source_code=FENCE)
            T.ptx["mbarrier.arrive.relaxed.cluster.shared::cluster.b64"](remote, pred=lane < mates)
        else:
            empty.arrive(s, pred=lane == 0)

    @T.inline
    def wait_until_free(empty, slot):
        if mates > 1:
            T.cuda.mbarrier_wait_acquire_cluster(empty.ptr_to([slot.stage]), slot.phase)
        else:
            empty.wait(slot.stage, slot.phase)

    @T.inline
    def multiply(acc, Xs, Ys, s, warp, accumulate):
        """Start acc (+)= x yᵀ on the tensor cores, 16 columns at a time. It returns before they finish."""
        x: T.let = descriptor(Xs.ptr_to([s * depth, warp // 4 * 64, 0]))
        y: T.let = descriptor(Ys.ptr_to([s * depth, 0, 0]))
        T.ptx.wgmma.fence.sync.aligned()
        for i in T.unroll(4 * depth):
            dx, dy = T.meta_var([i % 4 * 2 + i // 4 * height * 8 for height in (BP, BQ)])  # in 16 bytes
            T.ptx[wgmma](*[acc[r] for r in range(BQ // 2)], x + dx, y + dy, accumulate or i > 0, 1, 1, 0, 0)
        T.ptx.wgmma.commit_group.sync.aligned()

    @T.inline
    def reduce(acc, Rs, arrived, rank, warp, lane):
        """Warp w of each CTA sends its accumulator to warp w of CTA w % split, which adds them in order."""
        if reuse:  # every warp of the cluster must be done with its stages
            T.cuda.func_call("release_shared", source_code=FENCE)
            T.ptx.barrier.cluster.arrive.relaxed.aligned()
        T.ptx.barrier.cluster.wait.aligned()
        owner: T.let = warp % split
        if rank != owner:
            sender: T.let = T.Select(rank > owner, rank - 1, rank)
            there: T.let = in_cta(Rs.ptr_to([warp // split, sender, 0, lane, 0]), owner)
            signal: T.let = in_cta(arrived.ptr_to([warp]), owner)
            for j in T.unroll(BQ // 8):
                T.ptx[SEND](there + T.cast(j * 512, "uint32"), *[acc[4 * j + r] for r in range(4)], signal)
        else:
            term = T.alloc_local((4,), "float32")
            if lane == 0:
                arrived.arrive(warp, (split - 1) * 16 * BQ * 4)
            T.cuda.mbarrier_wait_acquire_cluster(arrived.ptr_to([warp]), 0)
            for sender in range(split - 1):
                for j in T.unroll(BQ // 8):
                    here = T.meta_var(Rs.ptr_to([warp // split, sender, j, lane, 0]))
                    T.ptx.ld.shared.v4.f32(*[term[r] for r in range(4)], here)
                    for r in T.unroll(4):
                        acc[4 * j + r] += term[r]

    @T.inline
    def sync_team(warp):
        if team == 1:
            T.cuda.warp_sync()
        else:
            T.ptx.bar.sync(T.cast(2 + warp // team, "uint32"), T.uint32(32 * team))

    @T.inline
    def scatter(D, Ds, d, m, n, height, width, thread):
        """Store a buffer without TMA: neighbouring threads write neighbouring parts of a row."""
        values = T.alloc_local((8,), f"uint{16 * unit}")
        span = T.meta_var(32 * team * unit)  # the elements that the team writes at once
        for batch in T.serial(-(-height * box[1] // (8 * span)), unroll=False):
            top: T.let = batch * (8 * span // box[1]) + thread * unit // box[1]
            left: T.let = thread * unit % box[1]
            for i in T.unroll(8):
                here = T.meta_var([d, top + i * span // box[1], left + i * span % box[1]])
                T.ptx[f"ld.shared.u{16 * unit}"](values[i], Ds.ptr_to(here))
            for i in T.unroll(8):
                r, c = T.meta_var((top + i * span // box[1], left + i * span % box[1]))
                exists = T.meta_var((height == box[0] or r < height) and (width == box[1] or c < width))
                there = T.meta_var(D.ptr_to([m + r, n + c]))
                T.ptx[f"st.global.u{16 * unit}"](there, values[i], pred=exists and m + r < M and n + c < N)

    @T.inline
    def store_piece(D, Ds, packed, piece, W, p, q, warp, lane):
        """Write W columns of a team's rows: registers to shared memory, and from there to D."""
        d: T.let = warp // team * slots + piece % slots
        thread: T.let = warp % team * 32 + lane
        drain = T.meta_var(pieces % slots > 0)  # a tile then starts by waiting for all of the last one's
        if piece >= slots or (waves > 1 and (piece == 0 or not drain)):
            if unit == 8 and thread == 0:  # the store that last used this buffer has left it
                T.ptx.cp.async_.bulk.wait_group.read(0 if drain and piece == 0 else slots - 1)
            sync_team(warp)
        for j in T.unroll(-(-W // 16)):
            across = T.meta_var(j * 16 + lane // 16 * 8)
            turned = T.meta_var([d, across + lane % 8, warp % team * 16 + lane // 8 % 2 * 8])
            place = T.meta_var(Ds.ptr_to(turned if swap else [d, lane % 16, across]))
            if j < W // 16:
                T.ptx[stmatrix.format(4)](place, *[packed[piece * 16 + j * 4 + r] for r in range(4)])
            else:
                T.ptx[stmatrix.format(2)](place, *[packed[piece * 16 + j * 4 + r] for r in range(2)])
        m, n = T.meta_var((q + piece * 64, p - warp % team * 16) if swap else (p, q + piece * 64))
        height, width = T.meta_var((W, 16 * team) if swap else (16, W))
        if unit == 8:
            T.ptx.fence.proxy.async_.shared__cta()  # each lane's writes, before TMA reads them
            sync_team(warp)
            if thread == 0:
                Tx.copy_async(D[m : m + height, n : n + width], Ds[d, :height, :], **tma)
                T.ptx.cp.async_.bulk.commit_group()
        else:
            sync_team(warp)
            scatter(D, Ds, d, m, n, height, width, thread)

    @T.inline
    def store(D, Ds, Es, packed, piece, p, q, warp, lane):
        if BQ >= 64:
            if piece < BQ // 64:
                store_piece(D, Ds, packed, piece, 64, p, q, warp, lane)
        if BQ % 64 > 0:
            if piece == BQ // 64:
                store_piece(D, Ds if swap else Es, packed, piece, BQ % 64, p, q, warp, lane)

    down, across = rows * mates * warps, cols * BQ // 8  # blocks of 16 x 8, of which a lane holds four values
    result = D if parts == 1 else Buffer("workspace", (parts, down, across, 32, 4), "float32")

    @T.prim_func
    def gemm(
        A: T.Buffer(operands[0].shape, "bfloat16"),
        B: T.Buffer(operands[1].shape, "bfloat16"),
        out: T.Buffer(result.shape, result.dtype),
    ):
        T.device_entry()
        if pad:
            T.ptx.griddepcontrol.wait()  # until the copies are made
        X, Y = T.meta_var((B, A) if swap else (A, B))
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})  # without this, ptxas ignores setmaxnreg
        cta = T.cta_id([clusters * parts * size])
        if size > 1:
            _ = T.cta_id_in_cluster([size])
        warp = T.warp_id([warps + (loaders if gather else 4 if large else 1)])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        leader = T.meta_var(warp == warps and lane == 0)  # warp 0 is busy fetching the tensor maps
        full = TMABar(pool, stages, leader=leader)
        empty = MBarrier(pool, stages, leader=leader)
        arrived = TMABar(pool, warps, leader=leader)
        Xs = pool.alloc_tcgen05_mma_AB((stages * depth, BP, BK), "bfloat16")
        Ys = pool.alloc_tcgen05_mma_AB((stages * depth, BQ, BK), "bfloat16")
        if reuse:
            pool.move_base_to(1024)
        Rs = pool.alloc((owned, split - 1, BQ // 8, 32, 4) if split > 1 else (0,), "float32", align=16)
        buffers, base = T.meta_var((warps // team * slots, pool.offset))
        narrow = T.meta_var(T.TileLayout(T.S[(buffers, 16, BQ % 64) : (16 * 64, BQ % 64, 1)]))
        Es = pool.alloc((buffers, 16, BQ % 64), "bfloat16", align=1024, layout=narrow)  # for the last piece
        pool.move_base_to(base)  # the same memory
        swizzle = T.meta_var("auto" if box[1] == 64 else SwizzleMode.SWIZZLE_32B_ATOM)
        Ds = pool.alloc_tcgen05_mma_AB((buffers, *box), "bfloat16", swizzle)
        pool.commit()
        full.init(loaders if gather else 1)
        empty.init(warps * mates)
        if split > 1:
            arrived.init(1)
        if size > 1:
            T.ptx.fence.mbarrier_init.release.cluster()  # the other CTAs must see the initialised barriers
        if mates > 1:
            T.ptx.barrier.cluster.arrive.relaxed.aligned()
            T.ptx.barrier.cluster.wait.aligned()
        else:
            T.cuda.cta_sync()
            if split > 1 and not reuse:  # nobody waits for this until there is something to send
                T.ptx.barrier.cluster.arrive.relaxed.aligned()
        rank: T.let = cta % size
        start: T.let = cta // size % clusters
        part: T.let = cta // size // clusters
        share: T.let = part * split + rank % split
        count: T.let = T.ceildiv(steps - share, slices)
        first: T.let = share if stride > 1 else share * (steps // slices) + T.min(share, steps % slices)
        turns = T.meta_var(T.ceildiv(rows * cols - start, clusters) if waves > 1 else 1)

        if warp >= warps:  # the producer
            if large:
                T.ptx.setmaxnreg.dec.sync.aligned.u32(40)
            if gather:
                slot = PipelineState(stages, 1)
                for turn in range(turns):
                    p, q = T.meta_var(corner(start + turn * clusters, rank))
                    for step in T.serial(count, unroll=False):
                        k: T.let = (first + step * stride) * BK * depth
                        gather_stage(Xs, Ys, X, Y, full, empty, slot, p, q, k, warp - warps, lane)
                        slot.advance()
            elif warp == warps:
                if T.cuda.elect_sync():
                    slot = PipelineState(stages, 1)  # phase 1 passes at once: every stage starts free
                    for turn in range(turns):
                        place = T.meta_var(corner(start + turn * clusters, rank))
                        p: T.int32 = place[0]
                        q: T.int32 = place[1]
                        nbytes: T.int32 = 2 * sum(inside(p, q)) * BK * depth
                        for step in T.serial(count, unroll=False):
                            # Odd turns run backwards, so as to begin with what is still in L2.
                            which: T.let = first + T.Select(turn % 2 == 0, step, count - 1 - step) * stride
                            k: T.let = which * BK * depth
                            s: T.let = slot.stage
                            wait_until_free(empty, slot)
                            full.arrive(s, nbytes)
                            bar = T.meta_var({"mbar": full.ptr_to([s])})
                            load(Xs, s, X, p, k, trim_x, from_x | bar)
                            if mates == 1:
                                load(Ys, s, Y, q, k, trim_y, from_y | bar)
                            elif most == rest or rank < mates - 1:
                                multicast(Ys, s, Y, q, k, rank * most, most, from_y | bar)
                            else:
                                multicast(Ys, s, Y, q, k, BQ - rest, rest, from_y | bar)
                            slot.advance()
                    if mates > 1:
                        for _ in range(stages):  # stay until the other CTAs have no more to send here
                            wait_until_free(empty, slot)
                            slot.advance()
        else:  # the consumers
            if large:
                T.ptx.setmaxnreg.inc.sync.aligned.u32(232)
            if trim_x or trim_y:
                for s in T.serial(stages, unroll=False):  # for the first tile that uses each stage
                    p, q = T.meta_var(corner(start + T.min(s // count, turns - 1) * clusters, rank))
                    clear(Xs, s, inside(p, q)[0], warp * 32 + lane)
                    clear(Ys, s, inside(p, q)[1], warp * 32 + lane)
                T.ptx.fence.proxy.async_.shared__cta()  # the zeros, before wgmma reads them
                T.ptx.bar.sync(T.uint32(1), T.uint32(warps * 32))
            acc = T.alloc_local((BQ // 2,), "float32")
            packed = T.alloc_local((BQ // 4,), "uint32")  # the last tile in bf16, bound for row, col
            slot = PipelineState(stages, 0)
            previous: T.int32 = 0
            row: T.int32 = 0
            col: T.int32 = 0
            for turn in range(turns):
                T.cuda.iket.range_push("main loop")
                for step in T.serial(count, unroll=False):
                    T.cuda.iket.range_push("wait for data")
                    full.wait(slot.stage, slot.phase)
                    T.cuda.iket.range_pop()
                    multiply(acc, Xs, Ys, slot.stage, warp, step > 0)
                    T.ptx.wgmma.wait_group.sync.aligned(1)  # this step runs on; the one before is done
                    if step > 0:
                        release(empty, previous, lane)
                    if waves > 1:  # the last tile is stored during this one's first steps
                        for piece in T.unroll(pieces):
                            if turn > 0 and step == T.min(piece + 1, count - 1):
                                store(out, Ds, Es, packed, piece, row, col, warp, lane)
                    previous = slot.stage
                    slot.advance()
                p, q = T.meta_var(corner(start + turn * clusters, rank))
                row = p + warp * 16
                col = q
                T.ptx.wgmma.wait_group.sync.aligned(0)
                if waves > 1 or mates > 1:
                    release(empty, previous, lane)
                T.cuda.iket.range_pop()
                T.cuda.iket.range_push("epilogue")
                if parts > 1:
                    T.ptx.griddepcontrol.launch_dependents()  # the second launch may start, and wait
                if split > 1:
                    reduce(acc, Rs, arrived, rank, warp, lane)
                if warp % split == rank % split:
                    if parts > 1:  # in the order of the registers, so that a warp writes whole lines
                        for j in T.unroll(BQ // 8):
                            four = T.meta_var([acc[4 * j + r] for r in range(4)])
                            T.ptx.st.global_.v4.f32(
                                out.ptr_to([part, row // 16, col // 8 + j, lane, 0]), *four
                            )
                    else:
                        for r in T.unroll(BQ // 4):
                            T.ptx.cvt.rn.bf16x2.f32(packed[r], acc[2 * r + 1], acc[2 * r])
                T.cuda.iket.range_pop()
            if parts == 1 and warp % split == rank % split:
                for piece in T.unroll(pieces):
                    store(out, Ds, Es, packed, piece, row, col, warp, lane)
                if unit == 8 and lane == 0:
                    T.ptx.cp.async_.bulk.wait_group.read(0)  # shared memory must outlive the last stores

    launches.append(Tirx(gemm, args=[*operands, result]))
    if parts == 1:
        return launches

    @T.prim_func
    def add_parts(workspace: T.Buffer(result.shape, "float32"), D: T.Buffer((M, N), "bfloat16")):
        T.device_entry()
        cta = T.cta_id([down * across // 2])
        thread = T.thread_id([256])
        T.ptx.griddepcontrol.wait()  # until the first launch has ended
        block: T.let = cta * 2 + thread // 128
        lane, r = T.meta_var((thread // 4 % 32, thread % 4))
        terms = T.alloc_local((parts,), "float32")
        for part in T.unroll(parts):
            T.ptx.ld.global_.cg.f32(
                terms[part], workspace.ptr_to([part, block // across, block % across, lane, r])
            )
        for part in T.unroll(1, parts):
            terms[0] += terms[part]
        p: T.let = block // across * 16 + r // 2 * 8 + lane // 4
        q: T.let = block % across * 8 + lane % 4 * 2 + r % 2
        if p < P and q < Q:
            D[(q, p) if swap else (p, q)] = T.cast(terms[0], "bfloat16")

    return [*launches, add_parts]
