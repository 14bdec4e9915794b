"""The cache never gives a plan that building again would not give, and it still saves building."""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from agent_harness import compile, load_kernel
from agent_harness.compiler import cache
from agent_harness.compiler.compiling import survey

KERNEL = """
import glob, os, subprocess, sys
from pathlib import Path
from agent_harness import Buffer, Cuda
print("building")
{}
def build():
    return Cuda(Path("k.cu"), grid={}, block=1, args=[Buffer("y", (1,), "int32")])
"""
STORE = "\n__global__ void k(int* y) { *y = VALUE; }\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_HARNESS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "my project").mkdir()
    monkeypatch.chdir(tmp_path / "my project")
    write({"k.py": KERNEL.format("", 1), "k.cu": "#define VALUE 1" + STORE})


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def grid():
    return compile("k.py").launches[0].grid[0]


def stored():
    return int(re.search(r"mov\.\w32\s+%r\d+, (\d+);", compile("k.py").modules[0].ptx)[1])


def builds(capfd):
    return capfd.readouterr().err.count("building")


@pytest.mark.parametrize(
    ("size", "before", "after"),
    [
        ("3 if Path('big').exists() else 2", {}, {"big": ""}),
        ("3 if os.path.isdir('../big') else 2", {}, {"../big/a": ""}),
        ("3 if os.access('big', os.R_OK) else 2", {}, {"big": ""}),
        ("3 if os.path.lexists('big') else 2", {}, {"big": ""}),
        ("os.path.getsize('n')", {"n": "ab"}, {"n": "abc"}),
        ("sum(e.stat().st_size for e in os.scandir('d'))", {"d/n": "ab"}, {"d/n": "abc"}),
        ("2 + len(glob.glob('d/*.txt'))", {}, {"d/a.txt": ""}),
        ("2 + len(list(Path('d').rglob('*.txt')))", {"d/e/a.md": ""}, {"d/e/a.txt": ""}),
        ("1 + len(os.listdir('d'))", {"d/a": ""}, {"d/b": ""}),
        ("int(os.read(os.open(b'n', os.O_RDONLY), 9))", {"n": "2"}, {"n": "3"}),
        ("int(__import__('numpy').loadtxt('n.txt'))", {"n.txt": "2"}, {"n.txt": "3"}),
        ("getattr(__import__('colorsys'), 'N', 2)", {}, {"colorsys.py": "N = 3"}),
        ("__import__('n').N", {"n.py": "N = 2"}, {"n/__init__.py": "N = 3"}),
        ("3 if __import__('importlib.util').util.find_spec('tuned') else 2", {}, {"tuned.py": ""}),
        ("(sys.path.append('../lib'), __import__('n').N)[1]", {"../lib/n.py": "N=2"}, {"../lib/n.py": "N=3"}),
        (
            "int(__import__('concurrent.futures').futures.ThreadPoolExecutor().submit(Path('n').read_text).result())",
            {"n": "2"},
            {"n": "3"},
        ),
    ],
)
def test_what_build_looked_at_is_looked_at_again(size, before, after, capfd):
    write({"k.py": KERNEL.format("", size), **before})
    assert (grid(), grid(), builds(capfd)) == (2, 2, 1)
    write(after)
    assert grid() == 3


@pytest.mark.parametrize(
    "size",
    [
        "int(subprocess.check_output(['cat', 'n']))",
        "int(os.popen('cat n').read())",
        "(lambda c: c.lseek(c.open(b'n', 0), 0, 2))(__import__('ctypes').CDLL(None))",
    ],
)
def test_what_cannot_be_watched_is_not_cached(size):
    write({"k.py": KERNEL.format("", size), "n": "2\n"})
    assert grid() == 2
    write({"n": "03\n"})
    assert grid() == 3


@pytest.mark.parametrize(
    ("code", "cached"),
    [
        ("import time; time.time()", False),
        ("from time import perf_counter_ns as clock; clock()", False),
        ("import time; time.strftime('%H')", False),
        ("from datetime import datetime; datetime.now()", False),
        ("import random; random.random()", False),
        ("import random; random.random(); random.seed(0)", False),
        ("import random; random.Random().random()", False),
        ("import uuid; uuid.uuid4()", False),
        ("import numpy; numpy.random.default_rng().random()", False),
        ("import numpy; numpy.random.rand()", False),
        ("import random; random.seed(0); random.random(); random.Random(1).random()", True),
        ("import numpy; numpy.random.default_rng(0).random()", True),
        ("import datetime, logging, time; logging.warning('hello'); time.sleep(0)", True),
    ],
)
def test_the_clock_and_chance_are_not_cached(code, cached, capfd):
    write({"k.py": KERNEL.format(code, 1)})
    assert (grid(), grid(), builds(capfd)) == (1, 1, 1 if cached else 2)


def test_a_library_with_native_code_is_not_trusted():
    write({"k.py": KERNEL.format("import yaml._yaml", 1)})
    assert "imports yaml" in str(survey(load_kernel("k.py"), {}, "sm_90a", None).unknown)


def test_a_file_that_could_not_be_opened_and_binary_data(capfd):
    size = "import numpy\ntry: n = int(numpy.fromfile('n.bin', 'u2')[0])\nexcept OSError: n = 2"
    write({"k.py": KERNEL.format(size, "n")})
    assert grid() == 2
    for n in (3, 4):
        np.array([n], "u2").tofile("n.bin")
        assert grid() == grid() == n
    assert builds(capfd) == 3


def test_old_bytecode_is_not_trusted():
    import py_compile

    write({"k.py": KERNEL.format("import n", "n.N"), "n.py": "N = 2"})
    py_compile.compile("n.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    write({"n.py": "N = 3"})
    assert grid() == 3


def test_a_builds_own_files_and_other_variables_do_not_count(monkeypatch, capfd):
    own = """import tempfile
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "n").write_text("2")
    n = int(Path(folder, "n").read_text())
open("log", "a").write("built")
Path("c.h").write_text("#define VALUE 1")"""
    write({"k.py": KERNEL.format(own, "n"), "k.cu": '#include "c.h"' + STORE})
    assert grid() == 2
    monkeypatch.setenv("UNRELATED", "1")
    write({"notes.md": ""})
    assert (grid(), builds(capfd)) == (2, 1)


@pytest.mark.parametrize(
    "size", ["os.getenv('N', 2)", "dict(os.environ).get('N', 2)", "os.environb.get(b'N', 2)"]
)
def test_a_variable_that_build_read(size, monkeypatch):
    write({"k.py": KERNEL.format("", f"int({size})")})
    assert grid() == 2
    monkeypatch.setenv("N", "3")
    assert grid() == 3


@pytest.mark.parametrize(
    ("include", "before", "after"),
    [
        ('#include "d/a.h"', {"d/a.h": '#include "c.h"', "c.h": 2}, {"d/c.h": 3}),
        ('#include "$ROOT/c.h"', {"../c.h": 2}, {"../c.h": 3}),
        ("#include <c.h>", {"c.h": 2}, {"c.h": 3}),
        ('#define H "../c.h"\n#include H', {"../c.h": 2}, {"../c.h": 3}),
        ("#include <c.h>", {"../second/c.h": 2}, {"../first/c.h": 3}),
        ('#if __has_include("c.h")\n#include "c.h"\n#else\n#define VALUE 2\n#endif', {}, {"c.h": 3}),
    ],
)
def test_each_header_that_the_compiler_sought(include, before, after, tmp_path, monkeypatch, capfd):
    def headers(files):
        write({name: f"#define VALUE {v}\n" if isinstance(v, int) else v for name, v in files.items()})

    monkeypatch.setenv("CPATH", "../first:../second")
    write({"k.cu": include.replace("$ROOT", str(tmp_path)) + STORE})
    headers(before)
    assert (stored(), stored(), builds(capfd)) == (2, 2, 1)
    headers(after)
    assert stored() == 3


def test_a_variable_that_a_compiler_read(monkeypatch):
    write({"k.cu": "#include <array>" + STORE})
    for value in (2, 3):
        monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-DVALUE={value}")
        assert stored() == value


def test_a_project_in_a_folder_that_is_named_like_ours():
    with tempfile.TemporaryDirectory(prefix="agent-harness-") as folder:
        shutil.copytree(".", folder, dirs_exist_ok=True)
        before = compile(Path(folder, "k.py"))
        Path(folder, "k.cu").write_text("#define VALUE 2" + STORE)
        assert compile(Path(folder, "k.py")).code_hash != before.code_hash


@pytest.mark.parametrize("name", ["gemm/naive", "gemm/triton_matmul"])
def test_the_zoo_is_built_once(name, monkeypatch):
    first = compile(name, {"M": 16, "N": 16, "K": 16})
    monkeypatch.setenv("UNRELATED", "1")
    monkeypatch.delattr(sys.modules["agent_harness.compiler.process.client"], "Build")
    assert compile(name, {"M": 16, "N": 16, "K": 16}) == first


def test_the_key_covers_the_compilers_subfolders(tmp_path, monkeypatch):
    write({"ours/compiler/cache.py": "", "ours/compiler/deep/er/pass.py": "1"})
    monkeypatch.setattr(cache, "__file__", "ours/compiler/cache.py")
    before = cache._compiler.__wrapped__()
    write({"ours/compiler/deep/er/pass.py": "2"})
    assert cache._compiler.__wrapped__() != before


def test_a_cache_that_cannot_be_written_is_no_error(monkeypatch):
    monkeypatch.setenv("AGENT_HARNESS_CACHE", "k.cu/cache")
    assert grid() == 1
