"""y = x + 1 on [B, R, C], in the ways that people index TIRx buffers."""

from tvm.backend.cuda.lang.pipeline import TMABar
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from agent_harness import Buffer, Tirx

C = 128


def by_dimension(B, R):
    @T.prim_func
    def kernel(x: T.Buffer((B, R, C), "int32"), y: T.Buffer((B, R, C), "int32")):
        T.device_entry()
        b, r = T.cta_id([B, R])  # too tall to launch
        c = T.thread_id([C])
        y[b, r, c] = x[b, r, c] + 1

    return kernel


def flat(B, R):
    n = B * R * C

    @T.prim_func
    def kernel(x: T.Buffer((n,), "int32"), y: T.Buffer((n,), "int32")):
        T.device_entry()
        cta = T.cta_id([T.ceildiv(n, 96)])
        thread = T.thread_id([96])
        i = cta * 96 + thread
        if i < n:
            y[i] = x[i] + 1

    return kernel


def sizes_from_the_buffer(B, R):
    @T.prim_func
    def kernel(x: T.Buffer((B * R, C), "int32"), y: T.Buffer((B * R, C), "int32")):
        T.device_entry()
        cta = T.cta_id([T.ceildiv(x.shape[0] * x.shape[1], 256)])
        thread = T.thread_id([256])
        i: T.let = cta * 256 + thread
        if i < x.shape[0] * x.shape[1]:
            y[i // C, i % C] = x[i // C, i % C] + 1

    return kernel


def stepping(B, R):
    n = B * R * C

    @T.prim_func
    def kernel(x: T.Buffer((n,), "int32"), y: T.Buffer((n,), "int32")):
        T.device_entry()
        r = T.cta_id([R])
        c = T.thread_id([C])
        i: T.int32 = r * C + c
        while i < n:
            y[i] = x[i] + 1
            i += R * C

    return kernel


def strided_loop(B, R):
    n = B * R * C

    @T.prim_func
    def kernel(x: T.Buffer((n,), "int32"), y: T.Buffer((n,), "int32")):
        T.device_entry()
        r = T.cta_id([B * R])
        lane = T.thread_id([32])
        for i in T.serial(r * C + lane, r * C + C, step=32):
            y[i] = x[i] + 1

    return kernel


def offsets_in_registers(B, R):
    n = B * R * C

    @T.prim_func
    def kernel(x: T.Buffer((n,), "int32"), y: T.Buffer((n,), "int32")):
        T.device_entry()
        r = T.cta_id([B * R])
        lane = T.thread_id([16])
        starts = T.alloc_local((2,), "int32")
        for half in T.unroll(2):
            starts[half] = (r << 7) + half * 64 + lane * 4
        for half in T.unroll(2):
            for j in T.vectorized(4):
                y[starts[half] + j] = x[starts[half] + j] + 1

    return kernel


def views(B, R):
    @T.prim_func
    def kernel(x: T.Buffer((B, R, C), "int32"), y: T.Buffer((B, R, C), "int32")):
        T.device_entry()
        r, b = T.cta_id([R, B])
        c = T.thread_id([C])
        mine = x.sub[b]
        rows = y.view(-1, C)
        rows[b * R + r, c] = mine[r, c] + 1

    return kernel


def declared_offset(B, R):
    @T.prim_func
    def kernel(x: T.Buffer((B, R, C), "int32"), y: T.Buffer((B, R, C), "int32")):
        T.device_entry()
        r, b = T.cta_id([R, B])
        c = T.thread_id([C])
        row = T.decl_buffer((C,), "int32", data=x.data, elem_offset=(b * R + r) * C)
        T.ptx.st.global_.b32(T.ptr_byte_offset(y.data, ((b * R + r) * C + c) * 4, "int32"), row[c] + 1)

    return kernel


def open_sizes(B, R):
    rows, cols = T.int32(), T.int32()

    @T.prim_func
    def kernel(x: T.Buffer((rows, cols), "int32"), y: T.Buffer((rows, cols), "int32"), width: T.int32):
        T.device_entry()
        cta = T.cta_id([T.ceildiv(rows * cols, 256)])
        thread = T.thread_id([256])
        i: T.let = cta * 256 + thread
        if i < rows * width:
            y[i // width, i % width] = x[i // width, i % width] + 1

    return Tirx(kernel, args=[*(Buffer(name, (B * R, C), "int32") for name in "xy"), C])


def _through_shared(copy):
    def build(B, R):
        @T.prim_func
        def kernel(x: T.Buffer((B, R, C), "int32"), y: T.Buffer((B, R, C), "int32")):
            T.device_entry()
            block, b = T.cta_id([R // 8, B])
            c = T.thread_id([C])
            pool = T.SMEMPool()
            tile = pool.alloc((8, C), "int32", align=128)
            full = TMABar(pool, 1)
            pool.commit()
            copy(tile, x[b, block * 8 : block * 8 + 8, :], full, c)
            T.cuda.cta_sync()
            for r in range(8):
                tile[r, c] = tile[r, c] + 1
            T.cuda.cta_sync()
            Tx.cta.copy(y[b, block * 8 : block * 8 + 8, :], tile[:, :])

        return kernel

    return build


@T.inline
def _plain(tile, source, full, thread):
    Tx.cta.copy(tile[:, :], source)


@T.inline
def _asynchronous(tile, source, full, thread):
    Tx.cta.copy_async(tile[:, :], source, dispatch="ldgsts")
    T.ptx.cp.async_.wait_all()


def _tma(dispatch):
    @T.inline
    def copy(tile, source, full, thread):
        full.init(1)
        T.ptx.fence.proxy.async_.shared__cta()
        T.cuda.cta_sync()
        if thread == 0:
            full.arrive(0, 8 * C * 4)
            Tx.copy_async(tile[:, :], source, mbar=full.ptr_to([0]), dispatch=dispatch)
        full.wait(0, 0)

    return copy


def through_registers(B, R):
    @T.prim_func
    def kernel(x: T.Buffer((B, R, C), "int32"), y: T.Buffer((B, R, C), "int32")):
        T.device_entry()
        r, b = T.cta_id([R, B])
        lane = T.thread_id([32])
        four = T.alloc_local((4,), "int32")
        Tx.copy(four[:], x[b, r, lane * 4 : lane * 4 + 4])
        for j in T.unroll(4):
            four[j] = four[j] + 1
        Tx.copy(y[b, r, lane * 4 : lane * 4 + 4], four[:])

    return kernel


def gathered(B, R):
    """The row comes from memory: the last of x's elements names it."""
    n = B * R * C

    @T.prim_func
    def kernel(x: T.Buffer((n,), "int32"), y: T.Buffer((n,), "int32")):
        T.device_entry()
        cta = T.cta_id([2])
        c = T.thread_id([C])
        row = x[n - 1] * cta
        y[row * C + c] = x[row * C + c] + 1

    return kernel


RIGHT = {
    **{f.__name__: f for f in (by_dimension, flat, sizes_from_the_buffer, stepping, strided_loop, gathered)},
    **{f.__name__: f for f in (offsets_in_registers, views, declared_offset, open_sizes, through_registers)},
    "tile copy": _through_shared(_plain),
    "cp.async": _through_shared(_asynchronous),
    "tma_explicit": _through_shared(_tma("tma_explicit")),
    "tma_auto": _through_shared(_tma("tma_auto")),
}


def through_shared_memory(B, R):
    n = B * R * C

    @T.prim_func
    def kernel(x: T.Buffer((n,), "int32"), y: T.Buffer((n,), "int32")):
        T.device_entry()
        r = T.cta_id([B * R])
        c = T.thread_id([C])
        start = T.alloc_shared((1,), "int32")
        if c == 0:
            start[0] = r * C  # too narrow
        T.cuda.cta_sync()
        y[start[0] + c] = x[start[0] + c] + 1

    return kernel


def fed_back(shrink, start=lambda row: row):
    """`row` feeds back into itself, and what it begins as has passed through a 32-bit shuffle."""

    def build(B, R):
        @T.prim_func
        def kernel(x: T.Buffer((B * R, C), "int32"), y: T.Buffer((B * R, C), "int32")):
            T.device_entry()
            cta = T.cta_id([2])
            c = T.thread_id([C])
            row: T.int32 = T.tvm_warp_shuffle(T.uint32(0xFFFFFFFF), start(x[0, 0] * cta), 0, 32, 32)
            while row >= B * R:
                row = shrink(row)
            y[row, c] = x[row, c] + 1

        return kernel

    return build


def gathered_by_a_shuffle(B, R):
    n = B * R * C

    @T.prim_func
    def kernel(x: T.Buffer((n,), "int32"), y: T.Buffer((n,), "int32")):
        T.device_entry()
        T.cta_id([1])
        c = T.thread_id([C])
        i: T.int32 = T.tvm_warp_shuffle(T.uint32(0xFFFFFFFF), x[0] * C, 0, 32, 32)  # too narrow
        y[i + c] = 1

    return kernel


def unsigned(B, R):
    n = B * R * C

    @T.prim_func
    def kernel(x: T.Buffer((n,), "int32"), y: T.Buffer((n,), "int32")):
        T.device_entry()
        r = T.cta_id([B * R])
        c = T.thread_id([C])
        i: T.let = T.cast(r, "uint32") * T.uint32(C) + T.cast(c, "uint32")  # too narrow
        y[i] = x[i] + 1

    return kernel


def hashed(B, R):
    @T.prim_func
    def kernel(x: T.Buffer((B * R * C,), "int32"), y: T.Buffer((B * R * C,), "int32")):
        T.device_entry()
        r = T.cta_id([B * R])
        c = T.thread_id([C])
        i: T.let = r * C + c
        y[i] = i * 1103515245 >> 8

    return kernel


def triangular(B, R):
    """Small buffers, and a product that outgrows int32 on the way to an index."""

    @T.prim_func
    def kernel(x: T.Buffer((R,), "int32"), y: T.Buffer((R,), "int32")):
        T.device_entry()
        r = T.cta_id([R])
        T.thread_id([1])
        y[r * R // R] = x[r * (r + 1) // (R + 1) + 1] + 1

    return kernel
