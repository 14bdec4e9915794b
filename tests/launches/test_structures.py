"""Structures, offsets and variables: laid out by the compiler, the same to the analyser and the driver."""

import ctypes
import json
import os
import shutil
import struct
from collections import namedtuple
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from agent_harness import Buffer, Cuda, HarnessError, Ptx, Scalar, TensorMap, check, compile
from agent_harness.analysis import Alias, Offset, Output, check_file, simulate
from agent_harness.cli import braces
from agent_harness.compiler.frontends import fitting
from agent_harness.compiler.frontends.cuda import CudaFile
from agent_harness.plan import Pointer, launch
from agent_harness.plan.codec import plan_from_json, plan_to_json
from agent_harness.plan.parts import Reference, Structure

X, Y = Buffer("x", (4, 8), "float32"), Buffer("y", (16,), "float32")
RAMP = np.arange(32, dtype="f4").reshape(4, 8)
SOURCE = """
#include <cuda_fp16.h>
#include <cuda_bf16.h>
enum class Mode : short { Add, Negate = -3 };
struct Nothing {};
template <class T> struct Base : Nothing { const T* in; };
template <class T, int N> struct Several { T items[N]; };
struct alignas(32) Inner { char c; double d; };
struct Job : Base<float> {
  bool flag; Inner inner[2]; int grid[2][2]; Mode mode; int low : 3; unsigned high : 9;
  union { int whole; float real; }; __half h; __nv_bfloat16 b; Several<float*, 1> out;
  void* none; Nothing op;
  static constexpr int LIMIT = 1;
};
namespace tables { __constant__ Inner chosen; }
static __device__ short steps[3];
extern "C" __global__ void show(char, const Job job, int2 pair) {
  float all[] = {*job.in, (float)job.flag, (float)job.inner[1].c, (float)job.inner[1].d,
    (float)job.grid[1][0],
    (float)job.mode, (float)job.low, (float)job.high, job.real, job.h, job.b, (float)!job.none,
    (float)pair.y, (float)tables::chosen.d, (float)steps[2]};
  for (int i = 0; i < 15; ++i) job.out.items[0][i] = all[i];
}
"""
JOB = {
    **{"in": X + 5, "flag": True, "inner": [(0, 0), {"d": 2.5, "c": -7}], "grid": [[1, 2], [3, 4]]},
    **{
        "mode": "Negate",
        "low": -4,
        "high": 511,
        "real": 0.25,
        "h": 1.5,
        "b": 3,
        "out": [Y + 1],
        "none": None,
    },
}
SHOWN = [5, 1, -7, 2.5, 3, -3, -4, 511, 0.25, 1.5, 3, 1, 9, 6.5, -2]
VARIABLES = {"chosen": {"c": 0, "d": 6.5}, "steps": np.array([0, 1, -2])}
needs_gxx = pytest.mark.skipif(not shutil.which("g++"), reason="nvcc needs g++")


@cache
def plan_of(compiler):
    source = SOURCE if compiler == "nvrtc" else "#include <cerrno>" + SOURCE.replace('extern "C" ', "")
    return compile(Cuda(source, grid=1, block=1, args=[0, JOB, (8, 9)], variables=VARIABLES))


@cache
def compiled():
    file = CudaFile(SOURCE, "show.cu", "sm_90a")
    return *file.kernel(None), file


def fitted(job):
    return fitting.arguments(*compiled(), [0, job, (8, 9)], lambda parameter, value, _: parameter.fit(value))


@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=needs_gxx)])
def test_every_kind_of_field_reaches_the_kernel(compiler):
    report = simulate(plan_from_json(plan_to_json(plan_of(compiler))), {"x": RAMP, "y": np.zeros(16, "f4")})
    assert report.verdict == "clean", str(report)
    assert report.buffers["y"].tolist() == [0, *SHOWN]


def test_fields_may_come_in_order_and_as_python_keeps_records():
    inner = np.array([(0, 0), (-7, 2.5)], [("c", "i1"), ("d", ">f8")])
    other = JOB | {"inner": inner, "grid": np.arange(1, 5), "mode": -3, "real": Scalar("f32", 0.25)}
    assert fitted(other) == fitted(JOB | {"inner": [namedtuple("I", "d c")(0, 0), inner[1]]}) == fitted(JOB)
    in_order = list((JOB | {"real": struct.unpack("<i", struct.pack("<f", 0.25))[0]}).values())
    assert fitted(in_order) == fitted([*in_order, {}]) == fitted(JOB)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({k: v for k, v in JOB.items() if k not in ("flag", "real")}, r"no value for flag, whole\|real"),
        (JOB | {"LIMIT": 1}, r"no field 'LIMIT'; it has \(in, flag, inner"),
        (JOB | {"whole": 1}, r"takes one of \(whole, real\)"),
        (JOB | {"inner": [(0, 0), (300, 0)]}, r"inner\[1\].c of argument 1 of show is .* cannot hold 300"),
        (JOB | {"grid": [1, 2, 3]}, r"is int\[2\]\[2\], and is given 3 values"),
        (JOB | {"out": 0}, r"with the fields \(items\), and is given int"),
        (JOB | {"high": Scalar("u32", 512)}, "has 9 bits"),
        (JOB | {"inner": [0, 0, Scalar("u8", 256), 0]}, "cannot hold 256"),
        (JOB | {"low": 4}, "has 3 bits"),
        (JOB | {"mode": "Sub"}, "one of Add, Negate"),
        (JOB | {"in": Buffer("x", (4,), "float64")}, "give it float32"),
        (JOB | {"flag": X}, "is given a buffer"),
        ((X, True), "is given 2 values"),
        (b"\0" * 3, "is given 3"),
    ],
)
def test_a_field_that_does_not_fit_is_named(job, message):
    with pytest.raises(HarnessError, match=message):
        fitted(job)


def test_only_a_plan_that_needs_it_has_format_2_and_its_hash_covers_the_values():
    plan = plan_of("nvrtc")
    (first,) = plan.launches
    plain = compile(Cuda("__global__ void k(float* y) { *y = 1; }", grid=1, block=1, args=[Y + 15]))
    assert [json.loads(plan_to_json(each))["format"] for each in (plan, plain)] == [2, 1]
    assert "variables" not in plan_to_json(plain)
    assert (
        replace(plan, launches=(replace(first, variables=first.variables[1:]),)).code_hash != plan.code_hash
    )
    assert "a structure of" in str(plan)


def test_a_forged_structure_or_variable_is_refused():
    plan = plan_of("nvrtc")
    (first,) = plan.launches
    job, variable = first.args[1], first.variables[0]
    for change, message in [
        ({"args": (first.args[0], replace(job, references=job.references * 2), first.args[2])}, "overlaps"),
        ({"args": (Structure(b"\0", (Reference(0, Pointer("x")),)), *first.args[1:])}, "or the end"),
        ({"variables": (replace(variable, value=Structure(b"\0" * 999)),)}, "no variable"),
    ]:
        with pytest.raises(HarnessError, match=message):
            plan_from_json(plan_to_json(replace(plan, launches=(replace(first, **change),))))


@pytest.mark.parametrize("elements", [-1, 16])
def test_an_offset_stays_inside_its_buffer(elements):
    with pytest.raises(HarnessError, match="outside y"):
        compile(Cuda("__global__ void k(float* y) {}", grid=1, block=1, args=[Y + elements]))


def test_ptx_takes_fields_by_their_offsets():
    ptx = """.version 8.0\n.target sm_90a\n.address_size 64\n.const .f32 gain;
    .visible .entry k(.param .align 8 .b8 p[16]) { .reg .b64 a; .reg .f32 v, g;
      ld.param.u64 a, [p+8]; ld.param.f32 v, [p]; ld.const.f32 g, [gain]; mul.f32 v, v, g;
      st.f32 [a], v; ret; }"""

    def build(fields, **variables):
        return compile(Ptx(ptx, grid=1, block=1, args=[fields], variables=variables))

    fields = {0: Scalar("f32", 3), 8: Y + 2}
    assert simulate(build(fields, gain=2), {"y": np.zeros(16, "f4")}).buffers["y"][2] == 6
    for wrong, message in [((3.0, Y), "not known"), ({0: 3.0}, "not known"), ({12: Y}, "overlaps")]:
        with pytest.raises(HarnessError, match=message):
            build(wrong)
    with pytest.raises(HarnessError, match="it has gain"):
        build(fields, gian=2)


def test_a_tensor_map_takes_a_buffer_and_may_be_a_field():
    source = r"""#include <cuda.h>
    struct Job { int row; CUtensorMap map; float* y; };
    __global__ void k(const __grid_constant__ Job job) {
      __shared__ alignas(128) float tile[8]; __shared__ unsigned long long full;
      unsigned to = __cvta_generic_to_shared(tile), bar = __cvta_generic_to_shared(&full);
      asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;"
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], 32;"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%1], [%2, {0, %3}], [%0];"
        "{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra W; }"
        :: "r"(bar), "r"(to), "l"(&job.map), "r"(job.row) : "memory");
      job.y[0] = tile[3];
    }"""
    tile = TensorMap(X + 8, "float32", (8, 3), (32,), (8, 1))
    assert tile == TensorMap("x", "float32", (8, 3), (32,), (8, 1), offset=32)
    plan = compile(Cuda(source, grid=1, block=1, args=[(1, replace(tile, l2_promotion=64), Y)]))
    assert simulate(plan, {"x": RAMP, "y": np.zeros(16, "f4")}).buffers["y"][0] == RAMP[2, 3]


def test_the_driver_is_given_constants_once_and_other_variables_before_each_launch(monkeypatch):
    plan, calls = plan_of("nvrtc"), []
    chosen, steps = sorted(plan.launches[0].variables, key=lambda variable: "steps" in variable.symbol)

    def call(name, *arguments):
        if name == "cuMemcpyHtoDAsync":
            calls.append(arguments[:2])
        elif name == "cuLaunchKernelEx":
            job = ctypes.cast(arguments[2], ctypes.POINTER(ctypes.c_void_p))[1]
            calls.append(ctypes.c_uint64.from_address(job).value)
        return arguments[1].decode() if name == "cuModuleGetGlobal" else 0

    monkeypatch.setattr("agent_harness.plan.driver.call", call)
    monkeypatch.setattr("agent_harness.plan.driver.arch_of", lambda device: plan.arch)
    run = launch.LoadedPlan(plan, 0).bind({"x": 4096, "y": 8192})
    run(0)
    run(0)
    each = [(steps.symbol, struct.pack("<3h", 0, 1, -2)), 4096 + 20]
    assert calls == [(chosen.symbol, chosen.value.data), *each, *each]


def test_a_kernel_file_with_all_of_it_passes_its_task():
    task, kernel = (Path(__file__).with_name(f"affine_{part}.py") for part in ("task", "kernel"))
    report = check(task, kernel, arch="sm_90a", knobs={"config": 1})
    # Triton's own code for a descriptor that is made on the device has a late fence.
    assert report.exit_code == 0 and {f.kind for f in report.findings} <= {"proxy-fence"}, str(report)


PAIR = """struct Job { const float* x; struct { float* y; int n[2]; } to; };
__constant__ struct { char c; float gain; } table;
__global__ void k(Job job, const float* z) { job.to.y[threadIdx.x] = job.x[job.to.n[1]] * table.gain + *z; }
"""


def test_check_file_finds_a_read_past_an_array_in_a_structure(tmp_path):
    (path := tmp_path / "k.cu").write_text(PAIR)
    job = (Offset(RAMP, 8), {"y": Output(RAMP), "n": np.array([0, 30])})
    report = check_file(path, grid=1, block=32, args=[job, Alias("arg0_0")], variables={"table": (0, 2)})
    assert [(finding.kind, finding.buffer) for finding in report.findings] == [("out-of-bounds", "arg0_0")]


ACCESSOR = """namespace {
template <class T, int N> class PackedTensorAccessor { T* data_; int sizes_[N], strides_[N];
  public: __device__ T& last() const { return data_[(sizes_[0] - 1) * strides_[0] + sizes_[1] - 1]; } };
template <class T> __global__ void k(PackedTensorAccessor<T, 2> x) { x.last() = -1; }
__global__ void plain(float* y) { *y = 1; }
}"""


def test_an_array_fills_an_accessor_of_a_template_in_an_anonymous_namespace(tmp_path):
    (path := tmp_path / "k.cu").write_text(ACCESSOR)
    report = check_file(path, kernel="k<float>", grid=1, block=1, args=[RAMP])
    assert np.array_equal(report.buffers["arg0"], np.where(RAMP == 31, -1, RAMP))


def test_a_kernel_in_an_anonymous_namespace_has_no_process_id_in_its_name():
    assert str(os.getpid()) not in compile(Cuda(ACCESSOR, grid=1, block=1, args=[Y])).launches[0].kernel


def test_the_command_takes_structures_and_offsets(tmp_path, monkeypatch):
    from agent_harness.cli import main

    monkeypatch.chdir(tmp_path)
    Path("k.cu").write_text(PAIR)
    np.save("x.npy", RAMP)
    job = "{x = x.npy+8, to={out:x.npy, [0, 0x3],}}"
    command = ["check", "k.cu", "--grid=1", "--block=32", "--arg", job, "--arg=alias:0_x+4", "--save=out"]
    assert main([*command, "--variable", "table={c=0, gain=2}"]) == 0
    assert np.array_equal(np.load("out/arg0_to_0.npy"), np.full((4, 8), 5 * 2 + 1))


@pytest.mark.parametrize(
    "text", ["{", "{1 , , 2}", "{a=1, 2}", "{a=1, a=2}", "{1}}", "{1]", "{a=}", "{" * 9999]
)
def test_braces_that_do_not_parse_are_refused(text):
    with pytest.raises(HarnessError, match="cannot read"):
        braces.parse(text, str)
