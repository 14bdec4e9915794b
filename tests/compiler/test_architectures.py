"""The table of architectures, held to ptxas, and what it drives."""

import ctypes
import re
from types import SimpleNamespace

import pytest
import torch

from agent_harness import Buffer, HarnessError, Kernel, Ptx, check, compile, knowledge, load_kernel
from agent_harness.analysis import simulate
from agent_harness.compiler.frontends.cuda import module_from_ptx
from agent_harness.compiler.kernel_file import best_kernels
from agent_harness.compiler.needs import needed_by
from agent_harness.compiler.toolkit import NotOnTarget, assemble
from agent_harness.errors import CompileError
from agent_harness.knowledge.targets import LABELS
from agent_harness.plan import ARCHS, TensorMap, launch
from agent_harness.plan.architectures import FEATURES, arch_for, flops_per_cycle, known_arch, runs_on
from agent_harness.task import zoo_tasks
from tests.compiler import architectures_table

MMA = "mma.sync.aligned.{}.f32 {{f,f,f,f}}, {{r,r,r,r}}, {{r,r}}, {{f,f,f,f}}"
SAMPLES = {
    "cp.async": "cp.async.commit_group",
    "mbarrier": "mbarrier.init.shared.b64 [r], 1",
    "bf16": MMA.format("m16n8k16.row.col.f32.bf16.bf16"),
    "fp8": MMA.format("m16n8k32.row.col.f32.e4m3.e4m3"),
    "fp4": "cvt.rn.satfinite.e2m1x2.f32 b, f, f",
    "clusters": "barrier.cluster.arrive",
    "TMA": "cp.async.bulk.commit_group",
    "stmatrix": "stmatrix.sync.aligned.m8n8.x1.shared.b16 [r], {r}",
    "setmaxnreg": "setmaxnreg.dec.sync.aligned.u32 40",
    "wgmma": "wgmma.fence.sync.aligned",
    "tcgen05": "tcgen05.fence::before_thread_sync",
    "clusterlaunchcontrol": "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, q",
}
GEMM = {"M": 128, "N": 256, "K": 64}


def ptx(arch, body="bar.sync 0", bounds=".maxntid 128 .minnctapersm 1"):
    types = {"r": "b32", "f": "f32", "b": "b8", "p": "pred", "q": "b128"}  # unused ones can crash ptxas
    registers = " ".join(
        f".reg .{kind} {name};" for name, kind in types.items() if re.search(rf"\b{name}\b", body)
    )
    return f".version 9.0\n.target {arch}\n.address_size 64\n.entry k() {bounds} {{\n{registers}\n{body};\n}}"


def assembled(arch, **parts):
    return assemble(module_from_ptx(ptx(arch, **parts), "k.ptx"), arch, {})


def takes_bounds(arch, threads, ctas):
    """ptxas warns of launch bounds that an SM cannot hold."""
    return not assembled(arch, bounds=f".maxntid {threads} .minnctapersm {ctas}").notes


@pytest.mark.parametrize("name", ARCHS)
def test_ptxas_agrees_with_the_table(name):
    arch = ARCHS[name]
    assert assembled(
        name, body=";\n".join(SAMPLES[feature] for feature in FEATURES if arch.has(feature)) or "bar.sync 0"
    )
    for feature in FEATURES:
        if not arch.has(feature):
            with pytest.raises(NotOnTarget):
                assembled(name, body=SAMPLES[feature])
    for threads, ctas in ((32, arch.sm_ctas), (128, arch.sm_warps // 4)):
        assert takes_bounds(name, threads, ctas) and not takes_bounds(name, threads, ctas + 1)


def test_the_page_is_current():
    current = architectures_table.PAGE.read_text("utf-8") == architectures_table.page()
    assert current, "run python -m tests.compiler.architectures_table"


@pytest.mark.parametrize(
    ("arch", "spellings"),
    [
        ("sm_90a", ["sm_90", "SM90A", "9.0", "90", 9.0]),
        ("sm_120a", ["sm_120", "SM_120A", " 12.0", "sm_120f", "compute_120"]),
        ("sm_86", ["8.6", "sm86", 86]),
    ],
)
def test_ordinary_spellings(arch, spellings):
    assert set(map(known_arch, spellings)) == {arch}


@pytest.mark.parametrize("name", ["sm_70", "sm_87", "12", "sm_9", "", "blackwell", "sm_90ab", "9.00"])
def test_any_other_name_gets_the_choices(name):
    with pytest.raises(HarnessError, match=r"unknown architecture .* choose sm_75, sm_80"):
        known_arch(name)


@pytest.mark.parametrize(
    ("gpu", "runs"),
    [
        ("sm_70", ""),
        ("sm_80", "sm_75 sm_80"),
        ("sm_87", "sm_75 sm_80 sm_86"),
        ("sm_103a", "sm_75 sm_80 sm_86 sm_89 sm_103a"),
        ("sm_110", "sm_75 sm_80 sm_86 sm_89"),
        ("sm_121a", "sm_75 sm_80 sm_86 sm_89 sm_121a"),
        ("sm_130", "sm_75 sm_80 sm_86 sm_89"),
    ],
)
def test_which_plans_a_gpu_runs(gpu, runs):
    assert [arch for arch in ARCHS if runs_on(arch, gpu)] == runs.split()
    assert arch_for(gpu) == (runs.rpartition(" ")[2] or None)


@pytest.mark.parametrize(
    ("name", "arch", "sms", "mhz", "kind", "tflops"),
    [
        ("A100-SXM4-80GB", "sm_80", 108, 1410, "bf16", 312),
        ("GeForce RTX 4090", "sm_89", 128, 2520, "fp8", 330.3),
        ("GeForce RTX 5090", "sm_120a", 170, 2407, "bf16", 209.5),
        ("GeForce RTX 5090", "sm_120a", 170, 2407, "fp4", 1676),
        ("RTX PRO 6000 Blackwell", "sm_120a", 188, 2617, "bf16", 503.8),
    ],
)
def test_rates_give_the_published_peaks_with_fp32_accumulators(name, arch, sms, mhz, kind, tflops):
    assert flops_per_cycle(arch, kind, name) * sms * mhz / 1e6 == pytest.approx(tflops, rel=1e-3)


def test_a_rate_that_is_not_known_is_none():
    cases = [("sm_130", "bf16"), ("sm_121a", "bf16"), ("sm_80", "fp8"), ("sm_75", "fp16", "GeForce GTX 1660")]
    assert [flops_per_cycle(*case) for case in cases] == [None] * 4
    assert flops_per_cycle("sm_75", "fp16", "Tesla T4") == 1024


@pytest.mark.parametrize(
    ("arch", "fits", "too_much", "error"),
    [
        ("sm_75", {"shared_bytes": 65536}, {"shared_bytes": 65537}, "can have 65536 on sm_75"),
        ("sm_120a", {"shared_bytes": 101376}, {"shared_bytes": 101377}, "can have 101376 on sm_120a"),
        ("sm_89", {}, {"cluster": 2}, "sm_89 has none"),
        ("sm_121a", {"cluster": 8}, {"cluster": 16}, "over 8 CTAs"),
    ],
)
def test_a_plan_keeps_its_architectures_limits(arch, fits, too_much, error):
    def plan(**sizes):
        return compile(Ptx(ptx("sm_75"), grid=16, block=32, args=[], **sizes), arch=arch)

    assert plan(**fits).arch == arch
    with pytest.raises(CompileError, match=error):
        plan(**too_much)


def test_what_an_architecture_lacks_is_named_with_the_kernel_to_use():
    with pytest.raises(CompileError, match=r"wgmma, which sm_86 does not .* for sm_90a\. .* gemm/portable"):
        compile("gemm/wgmma", GEMM, arch="sm_86")
    with pytest.raises(CompileError, match=r"(?s)'redux' requires .* gemm/tiled"):
        compile(Ptx(ptx("sm_80", "redux.sync.add.s32 r, r, -1"), grid=1, block=32, args=[]), arch="sm_75")


def test_the_zoo_and_its_entries_agree_with_the_code():
    for task in zoo_tasks():
        for arch, name in best_kernels(task).items():
            assert arch in needed_by(load_kernel(name, task))
            assert f"{task}/{name}" in {
                hit.id for hit in knowledge.search(arch=arch, kind="kernel", limit=None)
            }
    for entry in knowledge.entries().values():
        if entry.kind == "kernel":
            assert {LABELS[label] for label in entry.arch} <= set(needed_by(load_kernel(entry.path))), (
                entry.id
            )


@pytest.mark.parametrize(("kernel", "arch"), [("portable", "sm_120a"), ("blackwell_tile", "sm_103a")])
def test_a_gemm_checks_on_a_newer_blackwell(kernel, arch):
    assert check("gemm", kernel, shapes=[GEMM], arch=arch).verdict == "clean"


TMA_COPY = """
from tvm.backend.cuda.lang.pipeline import TMABar
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

@T.prim_func
def first_column(x: T.Buffer((32, 64), "bfloat16"), y: T.Buffer((32,), "bfloat16")):
    T.device_entry()
    cta = T.cta_id([1])
    row = T.thread_id([32])
    pool = T.SMEMPool()
    tile = pool.alloc((32, 64), "bfloat16", align=128)
    full = TMABar(pool, 1)
    pool.commit()
    full.init(1)
    T.ptx.fence.proxy.async_.shared__cta()
    T.cuda.cta_sync()
    if row == 0:
        full.arrive(0, 32 * 64 * 2)
        Tx.copy_async(tile[:, :], x[:, :], mbar=full.ptr_to([0]), dispatch="tma_explicit")
    full.wait(0, 0)
    y[row] = tile[row, 0]

def build():
    return first_column
"""


def test_tirx_copies_with_tma_on_an_rtx_card():
    kernel = Kernel("k", "k.py", TMA_COPY)
    assert needed_by(kernel)[0] == "sm_90a"
    x = torch.randn(32, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert simulate(compile(kernel, arch="sm_120a"), {"x": x}, expected={"y": x[:, 0]}).verdict == "clean"


@pytest.fixture
def driver(monkeypatch):
    """A GPU of any compute capability, whose tensor maps have every bit set."""
    state = SimpleNamespace(capability=(9, 0), images=[], map=ctypes.create_string_buffer(b"\xff" * 128))

    def call(name, *arguments):
        if name == "cuDeviceGetAttribute":
            last = arguments[0].name.rpartition("_")[2]
            return {"MAJOR": state.capability[0], "MINOR": state.capability[1], "OPTIN": 99 * 1024}[last]
        if name == "cuModuleLoadData":
            state.images.append(arguments[0])
        if name == "cuLaunchKernelEx":
            state.first = ctypes.string_at(ctypes.c_void_p.from_address(arguments[2]).value, 128)
        return SimpleNamespace(getPtr=lambda: ctypes.addressof(state.map))

    monkeypatch.setattr("agent_harness.plan.driver.call", call)
    return state


def test_a_later_gpu_gets_the_ptx_if_it_has_the_shared_memory(driver):
    def load(capability, shared_bytes=0):
        driver.capability = capability
        plan = compile(Ptx(ptx("sm_80"), grid=1, block=32, args=[], shared_bytes=shared_bytes), arch="sm_80")
        launch.LoadedPlan(plan, 0)
        return {plan.modules[0].cubin: "cubin", plan.modules[0].ptx.encode() + b"\0": "ptx"}[
            driver.images[-1]
        ]

    assert [load((8, 0), 120_000), load((8, 7)), load((12, 0)), load((13, 0))] == [
        "cubin",
        "ptx",
        "ptx",
        "ptx",
    ]
    with pytest.raises(HarnessError, match=r'120000 bytes .* 101376\. Compile it with arch="sm_86"'):
        load((8, 6), 120_000)
    with pytest.raises(HarnessError, match=r'is an sm_75\. Compile it with arch="sm_75"'):
        load((7, 5))


@pytest.mark.parametrize(
    ("arch", "rows", "stride", "cleared"),
    [
        ("sm_100a", 512, 256, True),  # its last element starts below 128 KB
        ("sm_100a", 513, 256, False),
        ("sm_120a", 8, 256, True),
        ("sm_103a", 8, 32768, False),  # few elements, far apart
        ("sm_90a", 8, 256, False),
    ],
)
def test_the_map_of_a_small_tensor_is_mended_on_blackwell(driver, arch, rows, stride, cleared):
    x = Buffer("x", (2**20,), "bfloat16")
    tile = TensorMap("x", "bfloat16", (64, rows), (stride,), (64, 8))
    source = ptx(arch).replace("k()", "k(.param .align 64 .b8 map[128])")
    plan = compile([x, Ptx(source, grid=1, block=32, args=[tile])], arch=arch)
    driver.capability = divmod(ARCHS[arch].capability, 10)
    launch.LoadedPlan(plan, 0).bind({"x": 4096})(0)
    assert int.from_bytes(driver.first, "little") == 2**1024 - 1 - (cleared << 85)
