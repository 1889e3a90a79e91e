import gzip
import hashlib
import io
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from stepmark.suite.data import datasets
from stepmark.suite.data.datasets import DATASETS, PublishedFile, find_dataset, load_dataset
from stepmark.suite.errors import InputError

DEBIAN = DATASETS["fashion-mnist"].installed_folder
FASHION_FILES = [file.name for file in DATASETS["fashion-mnist"].files]
IMAGES = np.random.default_rng(0).integers(0, 256, (9, 1, 28, 28), np.uint8)
CONTENTS = [
    bytes(16) + IMAGES[:6].tobytes(),
    bytes(8) + bytes([0, 1, 2, 3, 4, 9]),
    bytes(16) + IMAGES[6:].tobytes(),
    bytes(8) + bytes([7, 8, 9]),
]


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.lstrip("/")
        server.requests.append(name)
        if server.fault == "not found":
            return self.send_error(404)
        if server.fault == "hang up":
            return None
        body = server.files[name]
        self.send_response(200)
        if server.fault != "cut, with no length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if server.fault == "stall":
            return time.sleep(0.5)
        self.wfile.write({None: body, "altered": body[::-1]}.get(server.fault, body[: len(body) // 2]))
        return None

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Points every download at a loopback server, so that no test here can reach the real ones."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests, server.fault = {}, [], None
    server.url = f"http://127.0.0.1:{server.server_port}/"
    for name in ("fashion-mnist", "cifar10"):
        monkeypatch.setitem(DATASETS, name, replace(DATASETS[name], url=server.url))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("STEPMARK_CACHE_DIR", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def tiny(server, tmp_path, monkeypatch):
    """Nine images stand for the published files. Returns the data set's folder in the cache."""
    server.files = dict(zip(FASHION_FILES, map(gzip.compress, CONTENTS), strict=True))
    files = tuple(
        PublishedFile(name, sha256(body), sha256(gzip.decompress(body)))
        for name, body in server.files.items()
    )
    dataset = replace(DATASETS["fashion-mnist"], files=files, installed_folder=tmp_path / "debian")
    monkeypatch.setitem(DATASETS, "fashion-mnist", dataset)
    return tmp_path / "cache" / "datasets" / "fashion-mnist"


def put_files(folder):
    folder.mkdir(parents=True)
    for name, content in zip(FASHION_FILES, CONTENTS, strict=True):
        (folder / name).write_bytes(gzip.compress(content, compresslevel=1))  # other bytes, the same content
    return folder


def assert_is_tiny(data):
    np.testing.assert_array_equal(np.concatenate([data.train.x, data.test.x]), IMAGES, strict=True)
    assert (data.train.y.tolist(), data.test.y.tolist()) == ([0, 1, 2, 3, 4, 9], [7, 8, 9])


def test_the_sample_is_balanced_and_credited(server):
    data = load_dataset("fashion-mnist-sample")
    assert (data.source, data.output_names[9]) == ("fashion-mnist-sample", "Ankle boot")
    for samples, count in [(data.train, 4000), (data.test, 1000)]:
        assert (samples.x.shape, samples.x.dtype, samples.y.dtype) == ((count, 1, 28, 28), np.uint8, np.int64)
        assert np.bincount(samples.y).tolist() == [count // 10] * 10
    assert not {image.tobytes() for image in data.train.x} & {image.tobytes() for image in data.test.x}
    assert "Zalando Research" in (datasets.SAMPLE_FOLDER / "fashion-mnist-sample.LICENSE").read_text()
    assert not server.requests


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_each_part_of_the_sample_comes_from_that_part_of_the_real_data():
    whole, sample = load_dataset("fashion-mnist"), load_dataset("fashion-mnist-sample")
    assert (len(whole.train.x), len(whole.test.x)) == (60_000, 10_000)

    def pairs(samples):
        return {(image.tobytes(), label) for image, label in zip(samples.x, samples.y, strict=True)}

    assert pairs(sample.train) <= pairs(whole.train)
    assert pairs(sample.test) <= pairs(whole.test)


def test_search_order(tiny, tmp_path, server):
    mine = tmp_path / "mine"
    for expected in [put_files(mine), put_files(tmp_path / "debian"), put_files(tiny)]:
        assert find_dataset("fashion-mnist", mine) == expected
        assert_is_tiny(load_dataset("fashion-mnist", mine))
        (expected / FASHION_FILES[0]).unlink()
    assert find_dataset("fashion-mnist", mine) is None
    assert find_dataset("fashion-mnist", put_files(tmp_path / "all" / "fashion-mnist").parent)
    assert not server.requests


def test_a_download_shows_progress_and_happens_once(tiny, server, capsys):
    assert_is_tiny(load_dataset("fashion-mnist"))
    assert "100%" in capsys.readouterr().err
    assert_is_tiny(load_dataset("fashion-mnist"))
    assert server.requests == FASHION_FILES


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("cut", "cut off"),
        ("cut, with no length", "cut off"),
        ("altered", "wrong checksum"),
        ("not found", "404"),
        ("hang up", "no connection"),
        ("stall", "no connection|in time"),
    ],
)
def test_a_failed_download_leaves_nothing_and_can_be_repeated(tiny, server, monkeypatch, fault, cause):
    server.fault = fault
    with monkeypatch.context() as patch, pytest.raises(InputError, match=f"({cause}).*--data-dir"):
        patch.setattr(datasets, "DOWNLOAD_TIMEOUT_SECONDS", 0.1 if fault == "stall" else 30)
        load_dataset("fashion-mnist")
    assert {path.name for path in tiny.iterdir()} <= {".lock"}
    server.fault = None
    assert_is_tiny(load_dataset("fashion-mnist"))


def test_runs_at_once_share_one_download(tiny, server):
    with ThreadPoolExecutor(4) as pool:
        for data in pool.map(load_dataset, ["fashion-mnist"] * 4):
            assert_is_tiny(data)
    assert server.requests == FASHION_FILES


def test_a_damaged_cache_is_repaired(tiny, server):
    load_dataset("fashion-mnist")
    (tiny / FASHION_FILES[2]).write_bytes(server.files[FASHION_FILES[2]][:100])
    (tiny / "tmpkilled").write_bytes(b"half a download")
    assert_is_tiny(load_dataset("fashion-mnist"))
    assert server.requests[4:] == [FASHION_FILES[2]]
    assert not (tiny / "tmpkilled").exists()


@pytest.mark.parametrize("content", [gzip.compress(b"digits, under the same name"), b"<html>", b""])
def test_a_users_wrong_file_is_refused_and_kept(tiny, tmp_path, server, content):
    wrong = put_files(tmp_path / "mine") / FASHION_FILES[1]
    wrong.write_bytes(content)
    with pytest.raises(InputError, match=f"{FASHION_FILES[1]}: wrong checksum"):
        load_dataset("fashion-mnist", wrong.parent)
    assert wrong.read_bytes() == content
    assert not server.requests


def test_a_cache_that_cannot_be_written_is_named(tiny, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(InputError, match=r"cache.*failed"):
        load_dataset("fashion-mnist")


def test_cifar_records_are_a_label_and_three_planes(server, monkeypatch):
    images = np.random.default_rng(1).integers(0, 256, (6, 2, 3, 32, 32), np.uint8)
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for batch in [3, 5, 0, 2, 4, 1]:
            records = b"".join(bytes([batch]) + image.tobytes() for image in images[batch])
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{names[batch]}.bin")
            member.size = len(records)
            archive.addfile(member, io.BytesIO(records))
    file = PublishedFile("cifar-10-binary.tar.gz", sha256(packed.getvalue()))
    server.files[file.name] = packed.getvalue()
    monkeypatch.setitem(DATASETS, "cifar10", replace(DATASETS["cifar10"], files=(file,)))
    data = load_dataset("cifar10")
    np.testing.assert_array_equal(data.train.x, images[:5].reshape(10, 3, 32, 32), strict=True)
    np.testing.assert_array_equal(data.test.x, images[5], strict=True)
    assert (data.train.y.tolist(), data.test.y.tolist()) == ([0, 0, 1, 1, 2, 2, 3, 3, 4, 4], [5, 5])


def test_a_misspelt_name_or_folder_starts_no_download(tmp_path, server):
    with pytest.raises(InputError, match="did you mean 'cifar10'"):
        load_dataset("cifar-10")
    with pytest.raises(InputError, match="not a folder"):
        load_dataset("cifar10", tmp_path / "typo")
    assert not server.requests


def test_a_users_folder_cannot_replace_the_sample(tmp_path):
    shutil.copy(datasets.SAMPLE_FOLDER / datasets.SAMPLE_FILE, tmp_path)
    assert find_dataset("fashion-mnist-sample", tmp_path) == datasets.SAMPLE_FOLDER


def test_loading_imports_no_slow_library():
    code = (
        "import sys, stepmark.suite.data.tables, stepmark.suite.data.datasets as d;"
        "d.load_dataset('fashion-mnist-sample'); print({'pooch', 'requests', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
