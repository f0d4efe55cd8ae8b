"""A model's files on the hub. Of its weights, only the ranges that are read are fetched."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub import constants, errors, utils

from experts.errors import ExpertsError, one_line
from experts.models.storage import fingerprint
from experts.models.storage.files import DiskFile
from experts.models.storage.range_cache import RangeCache
from experts.models.storage.tensors import File, Span

T = TypeVar("T")
_utils: Any = utils  # its names are documented, and not marked as exported

_AT_ONCE = 8  # requests, as the hub's own client makes
_PIECE_BYTES = 16 << 20  # of one request, and so the most that a killed process loses of it
_PAUSES_S = (0.0, 1.0, 2.0, 4.0, 8.0)  # between tries that bring nothing, as the hub's own client waits

logger = logging.getLogger(__name__)


class HubRepo:
    """`where` holds the hub's options. Its revision becomes a commit, since a branch may move as we read."""

    def __init__(self, name: str, where: dict[str, Any]) -> None:
        self.name = self.source = name
        self.where, self.fetched_bytes = where, 0
        self._snapshot: Path | None = None

    def has(self, name: str) -> bool:
        """As transformers does, it takes a file that is not in the cache for absent if the hub is silent."""
        if self._snapshot and (cached := self._cached(name)) is not None:
            return isinstance(cached, str)
        if name.endswith(".safetensors"):
            try:
                return bool(fingerprint.recall(self._url(name)) or self._etag(name))
            except errors.RemoteEntryNotFoundError:
                pass  # the download notes that in the cache
            except Exception as error:  # the errors of whichever HTTP library the hub's client has
                if self.has(f"{name}.index.json"):
                    return False
                raise OSError(f"{name} is not in the cache: {_quote(error)}") from None
        try:
            return bool(self.path(name))
        except errors.EntryNotFoundError:
            return False

    def path(self, name: str) -> Path:
        """Downloads the whole file."""
        if self._snapshot and isinstance(cached := self._cached(name), str):
            return Path(cached)
        path = Path(huggingface_hub.hf_hub_download(self.name, name, **self.where))
        self._snapshot = path.parents[len(Path(self._within(name)).parts) - 1]
        self.where["revision"] = self._snapshot.name
        return path

    def open(self, name: str) -> File:
        label = f"{name} of the model {self.name}"
        with _fetching(label):
            if not isinstance(self._cached(name), str) and self._snapshot:
                sha256 = self.sha256(name)
                if (blob := self._snapshot.parent.parent / "blobs" / sha256).is_file():  # another revision's
                    return DiskFile(blob, label)
                with suppress(_NoRangesError):
                    return HubFile(self, self._url(name), self._ranges() / sha256, label)
            return DiskFile(self.path(name), label)

    def sha256(self, name: str) -> str:
        """The hub gives a large file's SHA-256 as its ETag, and its cache names the file so."""
        if known := fingerprint.recall(url := self._url(name)):
            return known
        found = Path(cached).resolve().name if isinstance(cached := self._cached(name), str) else ""
        if not fingerprint.is_sha256(found):
            with suppress(*[Exception] if found else []):  # a file that is here can be hashed instead
                found = self._etag(name)
        if not fingerprint.is_sha256(found):  # a file small enough to be kept in git
            found = fingerprint.hash_file(self.path(name))
        fingerprint.remember(url, found)
        return found

    @property
    def offline(self) -> bool:
        return bool(self.where.get("local_files_only") or constants.HF_HUB_OFFLINE)

    def _etag(self, name: str) -> str:
        if self.where.get("local_files_only"):
            raise OSError("local_files_only is set")
        url, token = self._url(name), self.where.get("token")
        return huggingface_hub.get_hf_file_metadata(url, token=token).etag or "none"

    def _cached(self, name: str) -> object:
        """A path, or None if the cache does not know, or else the mark of a file that does not exist."""
        return huggingface_hub.try_to_load_from_cache(
            self.name, self._within(name), self.where.get("cache_dir"), self.where.get("revision")
        )

    def _ranges(self) -> Path:
        own = self.where.get("cache_dir")
        return Path(own or constants.HF_ASSETS_CACHE).expanduser() / "balanced-experts" / "ranges"

    def _url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self.name, self._within(name), revision=self.where.get("revision"))

    def _within(self, name: str) -> str:
        return Path(self.where.get("subfolder") or "", name).as_posix()


class _NoRangesError(Exception):
    pass


class HubFile:
    """`folder` keeps what has been fetched, in a file that is named after the size."""

    def __init__(self, repo: HubRepo, url: str, folder: Path, label: str) -> None:
        self._repo, self._url, self._location, self.label = repo, url, url, label
        self.size = next((int(one.name) for one in folder.glob("*") if one.name.isdigit()), 0)
        if not self.size:
            if repo.offline:
                raise _NoRangesError
            self.size = self._retry(self._ask_size, lambda: 0)
        self._cache = RangeCache(folder / str(self.size), self.size)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.fetch([(offset, offset + len(target))])
        with _fetching(self.label):
            self._cache.read_into(offset, target)

    def fetch(self, spans: Iterable[Span]) -> None:
        with _fetching(self.label):
            pieces = [
                (at, min(at + _PIECE_BYTES, stop))
                for span in _joined(spans)
                for start, stop in self._cache.missing(span)
                for at in range(start, stop, _PIECE_BYTES)
            ]
            if pieces and self._repo.offline:
                raise ValueError("this part of it is not in the cache, and the hub is not to be asked")
            if pieces:
                self._fetch_pieces(pieces)

    def _fetch_pieces(self, pieces: list[Span]) -> None:
        """The bar goes on from the last one, since a server fetches expert after expert."""
        repo, ended = self._repo, threading.Event()
        total = repo.fetched_bytes + sum(stop - start for start, stop in pieces)
        style = {"unit": "B", "unit_scale": True, "leave": False, "disable": None}
        bar = _utils.tqdm(desc=f"Fetching {repo.name}", initial=repo.fetched_bytes, total=total, **style)

        def chunks(span: Span) -> Iterator[bytes]:
            due = span[1] - span[0]
            with self._get(span) as response:
                for chunk in response.iter_bytes():
                    if (due := due - len(chunk)) < 0 or ended.is_set():
                        break
                    yield chunk
                    bar.update(len(chunk))
            if due and not ended.is_set():
                raise OSError("the hub sent another number of bytes than it was asked for")

        def complete(piece: Span) -> None:
            for gap in () if ended.is_set() else self._cache.missing(piece):
                self._cache.write(gap[0], chunks(gap))

        def fetch(piece: Span) -> None:
            with self._cache.claim(piece):
                self._retry(lambda: complete(piece), lambda: self._cache.missing(piece))

        with bar, ThreadPoolExecutor(_AT_ONCE, "experts-fetch") as threads:
            try:
                list(threads.map(fetch, pieces))
            finally:
                ended.set()
        repo.fetched_bytes = total

    def _ask_size(self) -> int:
        with self._get((0, 1)) as response:
            response.read()  # so that the connection is kept
            return int(response.headers["Content-Range"].rpartition("/")[2])

    @contextmanager
    def _get(self, span: Span) -> Iterator[Any]:
        """The hub redirects to its storage. Going there at once spares its limit on requests."""
        url, wanted = self._location, f"{span[0]}-{span[1] - 1}"
        own = urlsplit(url)[:2] == urlsplit(self._url)[:2]
        headers = _utils.build_hf_headers(token=own and self._repo.where.get("token"))
        headers |= {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
        with huggingface_hub.get_session().stream(
            "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT, follow_redirects=True
        ) as response:
            if response.status_code not in (416, 501):
                _utils.hf_raise_for_status(response)
            size = self.size or r"\d+"
            if not re.fullmatch(f"bytes {wanted}/{size}", response.headers.get("Content-Range", "")):
                raise _NoRangesError("the hub did not send the range that it was asked for")
            self._location = str(response.url)
            yield response

    def _retry(self, attempt: Callable[[], T], state: Callable[[], object]) -> T:
        """For as long as each few tries change the `state`."""
        pauses = iter(_PAUSES_S)
        while True:
            before = state()
            try:
                return attempt()
            except _NoRangesError:
                raise
            except Exception as error:  # the errors of whichever HTTP library the hub's client has
                if state() != before:
                    pauses = iter(_PAUSES_S)
                if (pause := next(pauses, None)) is None:
                    raise
                logger.warning("fetching %s again: %.200s", self.label, _quote(error))
                self._location = self._url  # the storage's address expires
                time.sleep(pause)


@contextmanager
def _fetching(label: str) -> Iterator[None]:
    try:
        yield
    except ExpertsError:
        raise
    except Exception as error:  # the hub's client has errors of its own
        raise ExpertsError(f"{label} cannot be fetched: {_quote(error):.300}") from None


def _quote(error: Exception) -> str:
    """Without a URL's query: that of the storage's address lets anyone read a private model."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", one_line(error))


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(stop, joined[-1][1]))
        elif start < stop:
            joined.append((start, stop))
    return joined
