"""The named data sets: where each is found, how it is checked, and how it is read."""

import gzip
import hashlib
import io
import tarfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stepmark.suite.errors import InputError, nearest
from stepmark.suite.files import cache_folder
from stepmark.suite.spec.sources import Samples, StoredData

SAMPLE_FOLDER = Path(__file__).parents[1] / "samples"
SAMPLE_FILE = "fashion-mnist-sample.npz"
MAX_FILE_BYTES = 256 * 2**20  # above the largest published file, so a wrong one is never read whole
DOWNLOAD_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class PublishedFile:
    name: str
    sha256: str
    # Of what is inside a .gz. Where known it decides, because Debian compressed the files anew.
    content_sha256: str | None = None


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    files: tuple[PublishedFile, ...]
    parse: Callable[[Sequence[bytes]], tuple[Samples, Samples]]  # the files' contents to train and test
    url: str | None = None  # None: it ships with stepmark
    installed_folder: Path | None = None
    debian_package: str | None = None


class WrongContent(InputError):
    """A file has the right name and other bytes."""


def _parse_sample(contents: Sequence[bytes]) -> tuple[Samples, Samples]:
    with np.load(io.BytesIO(contents[0])) as arrays:
        return Samples(arrays["x"], arrays["y"]), Samples(arrays["x_test"], arrays["y_test"])


def _parse_idx(contents: Sequence[bytes]) -> tuple[Samples, Samples]:
    train, test = (
        Samples(
            np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28).copy(),
            np.frombuffer(labels, np.uint8, offset=8).astype(np.int64),
        )
        for images, labels in (contents[:2], contents[2:])
    )
    return train, test


def _parse_cifar(contents: Sequence[bytes]) -> tuple[Samples, Samples]:
    batches = {}
    with tarfile.open(fileobj=io.BytesIO(contents[0]), mode="r:gz") as archive:
        for member in archive:  # in the archive's own order, since going back means decompressing again
            if member.name.endswith(".bin") and (stream := archive.extractfile(member)):
                batches[Path(member.name).stem] = np.frombuffer(stream.read(), np.uint8)

    def samples(*names: str) -> Samples:
        records = [batches[name].reshape(-1, 1 + 3 * 32 * 32) for name in names]
        return Samples(
            np.concatenate([part[:, 1:] for part in records]).reshape(-1, 3, 32, 32),
            np.concatenate([part[:, 0] for part in records]).astype(np.int64),
        )

    return samples(*(f"data_batch_{number}" for number in range(1, 6))), samples("test_batch")


FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)

DATASETS: Mapping[str, Dataset] = {
    "fashion-mnist-sample": Dataset(
        FASHION_CLASSES,
        (PublishedFile(SAMPLE_FILE, "9649018f1025f3ffb2075806d1562182e2958d7619e1298d6fa8406defd46d1d"),),
        _parse_sample,
        installed_folder=SAMPLE_FOLDER,
    ),
    "fashion-mnist": Dataset(
        FASHION_CLASSES,
        (
            PublishedFile(
                "train-images-idx3-ubyte.gz",
                "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
                "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            ),
            PublishedFile(
                "train-labels-idx1-ubyte.gz",
                "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
                "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            ),
            PublishedFile(
                "t10k-images-idx3-ubyte.gz",
                "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
                "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            ),
            PublishedFile(
                "t10k-labels-idx1-ubyte.gz",
                "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
                "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
            ),
        ),
        _parse_idx,
        url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        installed_folder=Path("/usr/share/datasets/fashion-mnist"),
        debian_package="dataset-fashion-mnist",
    ),
    "cifar10": Dataset(
        ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
        (
            PublishedFile(
                "cifar-10-binary.tar.gz", "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            ),
        ),
        _parse_cifar,
        url="https://www.cs.toronto.edu/~kriz/",
    ),
}


def find_dataset(name: str, folder: Path | None = None) -> Path | None:
    """The first folder that has all of the data set's files. Nothing is downloaded or read."""
    dataset = _named(name)
    places = [dataset.installed_folder]
    if dataset.url:
        places = [*_users_folders(name, folder), *places, _cached(name)]
    return next((place for place in places if place and not _missing(dataset, place)), None)


def load_dataset(name: str, folder: Path | None = None) -> StoredData:
    """Images as uint8 [N, C, H, W] and labels as int64 [N], downloaded only if they are nowhere here."""
    dataset = _named(name)
    place = find_dataset(name, folder) or _download(name)
    try:
        contents = _read_checked(name, place)
    except WrongContent:
        if place != _cached(name):  # only our own copy is ours to replace
            raise
        contents = _read_checked(name, _download(name))
    train, test = dataset.parse(contents)
    return StoredData(name, train, test, output_names=dataset.classes)


def how_to_supply(name: str) -> str:
    """What a user can do about a data set that is not here."""
    dataset = _named(name)
    if not dataset.url:
        return "it ships with stepmark, so install stepmark again"
    files = ", ".join(file.name for file in dataset.files)
    advice = f"put {files} from {dataset.url} in a folder, and name it with --data-dir or STEPMARK_DATA_DIR"
    if dataset.debian_package:
        advice += f"; or, on Debian and Ubuntu, install the package {dataset.debian_package}"
    return advice


def _named(name: str) -> Dataset:
    if name not in DATASETS:
        raise InputError(f"unknown data set {name!r}; {nearest(name, DATASETS)}")
    return DATASETS[name]


def _cached(name: str) -> Path:
    return cache_folder() / "datasets" / name


def _users_folders(name: str, folder: Path | None) -> list[Path]:
    if folder is None:
        return []
    if not folder.is_dir():
        raise InputError(f"{folder}: the data folder (--data-dir or STEPMARK_DATA_DIR) is not a folder")
    return [folder / name, folder]


def _missing(dataset: Dataset, place: Path) -> list[str]:
    try:
        return [file.name for file in dataset.files if not (place / file.name).is_file()]
    except OSError as error:
        raise InputError(f"{place}: cannot be read: {error.strerror}") from error


def _read_checked(name: str, place: Path) -> list[bytes]:
    contents = []
    for file in DATASETS[name].files:
        path = place / file.name
        try:
            with gzip.open(path) if file.content_sha256 else path.open("rb") as stream:
                content = stream.read(MAX_FILE_BYTES)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            content = b""
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from error
        if hashlib.sha256(content).hexdigest() != (file.content_sha256 or file.sha256):
            raise WrongContent(
                f"{path}: wrong checksum, so it is damaged, cut off or not from {name}. "
                f"To supply the data set, {how_to_supply(name)}"
            )
        contents.append(content)
    return contents


def _download(name: str) -> Path:
    dataset, place = DATASETS[name], _cached(name)
    if not dataset.url:
        raise InputError(f"the data set {name} is missing: {how_to_supply(name)}")
    import pooch  # slow to import, and seldom needed
    from filelock import FileLock

    downloader = pooch.HTTPDownloader(progressbar=True, timeout=DOWNLOAD_TIMEOUT_SECONDS)
    try:
        place.mkdir(parents=True, exist_ok=True)
        # pooch gives a file its name only once it is whole and checked; the lock saves fetching it twice.
        with FileLock(place / ".lock"):
            for leftover in place.glob("tmp*"):  # pooch's draft, from a run that was killed
                leftover.unlink()
            for file in dataset.files:
                pooch.retrieve(dataset.url + file.name, file.sha256, file.name, place, downloader=downloader)
    except (OSError, ValueError) as error:
        raise InputError(
            f"the data set {name} is not here, and downloading it to {place} failed: {_cause(error)}. "
            f"Try again, or {how_to_supply(name)}"
        ) from error
    return place


def _cause(error: OSError | ValueError) -> str:
    from requests import exceptions  # pooch downloads with requests, whose own messages run to several lines

    causes = {
        exceptions.ChunkedEncodingError: "the download was cut off",
        exceptions.Timeout: "the server did not answer in time",
        exceptions.SSLError: "the server's certificate could not be verified",
        exceptions.ConnectionError: "no connection to the server",
        exceptions.RequestException: str(error),
        ValueError: "what arrived has the wrong checksum, so it was cut off or altered",
    }
    return next((cause for kind, cause in causes.items() if isinstance(error, kind)), str(error))
