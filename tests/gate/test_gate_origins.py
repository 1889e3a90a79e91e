"""Each side runs its own code, or the gate gives no verdict."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from test_gate_pytest import LENIENT, TEST, commit, gate, repo, write  # noqa: F401

# ruff: noqa: F811

FAST, SLOW = (f"import time\ndef work():\n    time.sleep({seconds})\n" for seconds in (0.001, 0.002))
OPTIONAL = "try:\n    from ._fast import work\nexcept ImportError:\n    work = int\n"
C_SOURCE = """
    #include <Python.h>
    static PyObject *work(PyObject *self, PyObject *none) { Py_RETURN_NONE; }
    static PyMethodDef methods[] = {{"work", work, METH_NOARGS}, {NULL}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_fast", NULL, -1, methods};
    PyMODINIT_FUNC PyInit__fast(void) { return PyModule_Create(&module); }
"""
# As scikit-build-core's editable installs do: sources from the working tree, the extension from elsewhere.
EDITABLE = """
    import importlib.util, sys
    class Finder:
        @staticmethod
        def find_spec(name, path=None, target=None):
            files = {!r}
            return importlib.util.spec_from_file_location(name, files[name]) if name in files else None
    sys.meta_path.insert(0, Finder)
"""
# It fails with the source that it ran, so that one pair of processes settles the run.
TELLING = """
    import subprocess, sys, mylib.built
    def test_work(benchmark):
        child = subprocess.check_output([sys.executable, "-c", "import mylib; print(mylib.SIDE)"], text=True)
        raise AssertionError(f"{mylib.SIDE} {child.strip()} {mylib.built.VERSION}")
"""


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    write(folder, {"fast.c": C_SOURCE})
    include = sysconfig.get_path("include")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-I", include, "fast.c", "-o", "_fast.so"], cwd=folder, check=True
    )
    return folder / "_fast.so"


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site-packages"


@pytest.fixture
def base_python(tmp_path, site):
    """Ours, with `site` as well."""
    write(tmp_path, {"python": f'#!/bin/sh\nPYTHONPATH="{site}" exec "{sys.executable}" "$@"'})
    (tmp_path / "python").chmod(0o755)
    return tmp_path / "python"


def origins(record):
    return {each["module"]: (each["base"], each["head"]) for each in record["origins"]}


def assert_no_verdict(record, *causes):
    assert (record["verdict"], record["exit_code"]) == ("inconclusive", 3)
    assert [(each["verdict"], each["ratio"]) for each in record["benchmarks"]] == [("inconclusive", None)]
    assert all(cause in record["reason"] for cause in causes), record["reason"]


@pytest.mark.parametrize(("folder", "copied"), [("python", "base"), ("pkgs/foo/src", "head")])
def test_a_copy_stands_in_for_neither_side(repo, site, folder, copied):
    code, source = "SIDE = '{}'", f"{folder}/mylib/__init__.py"
    commit(repo, {source: code.format("base"), "tests/test_speed.py": TELLING})
    write(repo, {source: code.format("head")})
    write(site, {"mylib/__init__.py": code.format(copied), "mylib/built.py": "VERSION = 7"})
    record, benchmarks = gate(repo, "tests", "--base-ref", "HEAD", PYTHONPATH=str(site))
    assert benchmarks["test_work"]["reason"] == "base: AssertionError: base base 7"
    base, head = origins(record)["mylib"]
    assert head == str(repo / source) != base
    assert base.endswith(source)
    assert record["reason"] is None


@pytest.mark.parametrize("kind", ["unknown copy", "namespace package", "fixed path"])
def test_a_changed_file_that_both_load_from_one_place(repo, site, kind):
    module = "corp/mylib.py" if kind == "namespace package" else "mylib.py"
    test = TEST.replace("mylib", module[:-3].replace("/", "."))
    if kind == "fixed path":
        test = f"""
            import importlib.util, sys
            spec = importlib.util.spec_from_file_location("mylib", {str(repo / "lib/mylib.py")!r})
            sys.modules["mylib"] = mylib = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(mylib)
            def test_work(benchmark): benchmark(mylib.work)
        """
    else:
        write(site, {module: FAST + "# edited after installing" * (kind == "unknown copy")})
    commit(repo, {f"lib/{module}": FAST, "tests/test_speed.py": test})
    write(repo, {f"lib/{module}": SLOW})
    record, _ = gate(repo, "tests", "--base-ref", "HEAD", PYTHONPATH=str(site))
    assert_no_verdict(record, f"lib/{module} changed, but both sides loaded", "pip install -e")


@pytest.mark.parametrize(
    "files",
    [
        {"src/mylib/__init__.py": SLOW, "pytest.ini": "[pytest]\npythonpath = src"},
        {"mylib/__init__.py": SLOW, "conftest.py": ""},
    ],
    ids=["pythonpath", "conftest"],
)
def test_the_working_tree_hides_what_the_base_has_installed(repo, site, base_python, files):
    write(repo, {"tests/test_speed.py": TEST, **files})
    write(site, {"mylib/__init__.py": FAST})
    record, _ = gate(repo, "tests", "--base-python", base_python)
    assert_no_verdict(record, f"The base has its own {site}/mylib/__init__.py", "--base-ref")


def test_an_upgrade_of_a_dependency_passes(repo, site, base_python, tmp_path):
    code = "from dependency import work"
    commit(repo, {"mylib/__init__.py": code, "conftest.py": "", "tests/test_speed.py": TEST})
    write(site, {"mylib/__init__.py": code, "dependency.py": SLOW})
    write(tmp_path / "new", {"dependency.py": FAST})
    record, _ = gate(repo, "tests", "--base-python", base_python, *LENIENT, PYTHONPATH=str(tmp_path / "new"))
    assert record["verdict"] == "pass"
    assert origins(record)["mylib"] == (str(repo / "mylib/__init__.py"),) * 2


@pytest.mark.parametrize("loader", ["import", "ctypes"])
def test_an_accelerator_that_only_the_head_has_built(repo, extension, loader):
    by_ctypes = """
        import ctypes, os
        work, library = int, os.path.dirname(__file__) + "/_fast.so"
        if os.path.exists(library):
            ctypes.CDLL(library)
    """
    files = {"mylib/__init__.py": OPTIONAL if loader == "import" else by_ctypes, "mylib/fast.c": C_SOURCE}
    commit(repo, files | {"tests/test_speed.py": TEST, ".gitignore": "*.so"})
    shutil.copy(extension, repo / "mylib")
    record, _ = gate(repo, "tests", "--base-ref", "HEAD")
    assert_no_verdict(record, "_fast.so, which the base has not built", "--base-python")


def project_with_extension(repo, site, extension, installed):
    files = {"python/mylib/__init__.py": OPTIONAL, "native/kernel.c": C_SOURCE, "tests/test_speed.py": TEST}
    commit(repo, files)
    places = {"mylib": str(repo / "python/mylib/__init__.py"), "mylib._fast": str(site / "mylib/_fast.so")}
    (site / "mylib").mkdir(parents=True)
    shutil.copy(extension, site / "mylib")
    editable = {"sitecustomize.py": EDITABLE.format(places)}
    write(site, editable if installed == "editable" else {"mylib/__init__.py": OPTIONAL})


@pytest.mark.parametrize("installed", ["editable", "as a copy"])
def test_an_extension_that_both_share_though_its_source_changed(repo, site, extension, installed):
    project_with_extension(repo, site, extension, installed)
    write(repo, {"native/kernel.c": C_SOURCE + "/* slower */"})
    record, _ = gate(repo, "tests", "--base-ref", "HEAD", PYTHONPATH=str(site))
    assert_no_verdict(record, "native/kernel.c changed, but both sides loaded one build of mylib._fast")


def test_changes_that_no_benchmark_loads_pass(repo, site, extension):
    project_with_extension(repo, site, extension, "editable")
    namesakes = ["examples/pluggy/__init__.py", "scripts/json.py"]
    write(repo, dict.fromkeys(["README.md", "python/mylib/unused.py", *namesakes], "# new"))
    record, _ = gate(repo, "tests", "--base-ref", "HEAD", *LENIENT, PYTHONPATH=str(site))
    assert record["verdict"] == "pass"
    assert origins(record).keys() == {"mylib", "mylib._fast", "test_speed"}
    assert origins(record)["mylib._fast"] == (str(site / "mylib/_fast.so"),) * 2


def test_an_environment_for_each_revision_is_the_cure(repo, site, extension, base_python, tmp_path):
    project_with_extension(repo, site, extension, "as a copy")
    write(repo, {"native/kernel.c": C_SOURCE + "/* rebuilt */"})
    rebuilt = shutil.copytree(site, tmp_path / "new") / "mylib/_fast.so"
    rebuilt.write_bytes(rebuilt.read_bytes() + b"\0")
    sides = ["--base-ref", "HEAD", "--base-python", base_python]
    record, _ = gate(repo, "tests", *sides, *LENIENT, PYTHONPATH=str(tmp_path / "new"))
    assert record["verdict"] == "pass"
    assert origins(record)["mylib._fast"] == (str(site / "mylib/_fast.so"), str(rebuilt))

    rebuilt.unlink()
    record, _ = gate(repo, "tests", *sides, PYTHONPATH=str(tmp_path / "new"))
    assert_no_verdict(record, "The base loaded the compiled mylib._fast", "the head has not built")


def test_an_accelerator_that_the_change_adds_is_compared(repo, extension):
    commit(repo, {"mylib/__init__.py": SLOW, "tests/test_speed.py": TEST, ".gitignore": "*.so"})
    write(repo, {"mylib/__init__.py": OPTIONAL, "mylib/fast.c": C_SOURCE})
    shutil.copy(extension, repo / "mylib")
    _, benchmarks = gate(repo, "tests", "--base-ref", "HEAD", "--min-time", "0.01")
    assert benchmarks["test_work"]["verdict"] == "faster"
