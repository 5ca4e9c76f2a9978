"""Patches of a crawl's media pipelines, which report a failed file only in the log."""

from __future__ import annotations

import os
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.pipelines.files import FSFilesStore
from scrapy.pipelines.media import MediaPipeline
from scrapy.utils.defer import deferred_from_coro
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from scrapy_pushback.adapter.engine import engine_of

_item_source: ContextVar[object] = ContextVar("item_source", default=None)
_file_request: ContextVar[Request | None] = ContextVar("file_request", default=None)


class FileObserver(Protocol):
    """`source` is the Response or the Failure that the file's item came from."""

    def failed(self, request: Request, source: object) -> None:
        """An item goes without a file, for whatever reason."""

    def not_stored(self, request: Request, error: BaseException, source: object) -> None:
        """A file was downloaded, but could not be written or uploaded."""


def has_media_pipeline(crawler: Crawler) -> bool:
    return bool(_media_pipelines(crawler))


def watch_files(crawler: Crawler, observer: FileObserver) -> None:
    pipelines, scraper = _media_pipelines(crawler), engine_of(crawler).scraper
    process_item = scraper.start_itemproc_async

    async def start_itemproc_async(item: Any, *, response: Any) -> None:
        # A pipeline is not told where its item came from, so the task's context carries that.
        _item_source.set(response)
        await process_item(item, response=response)

    def watched(get_file: Any) -> Any:
        async def process_request(request: Request, *arguments: Any) -> Any:
            _file_request.set(request)
            try:
                return await get_file(request, *arguments)
            except Exception:
                observer.failed(request, _item_source.get())
                raise

        return process_request

    scraper.start_itemproc_async = start_itemproc_async
    for pipeline in pipelines:
        pipeline._process_request = watched(pipeline._process_request)
        if hasattr(store := getattr(pipeline, "store", None), "persist_file"):
            _watch_store(store, observer)


def _watch_store(store: Any, observer: FileObserver) -> None:
    """Older Scrapy does not wait for an upload, so its failure shows only here."""
    persist = store.persist_file

    def persist_file(*arguments: Any, **options: Any) -> Any:
        request, source = _file_request.get(), _item_source.get()

        def report(failure: Failure) -> Failure:
            if request and failure.value:
                observer.not_stored(request, failure.value, source)
            return failure

        try:
            upload = deferred_from_coro(persist(*arguments, **options))
        except Exception:
            report(Failure())  # type: ignore[no-untyped-call]
            raise
        return upload.addErrback(report) if isinstance(upload, Deferred) else upload

    store.persist_file = persist_file


def write_files_atomically(crawler: Crawler) -> None:
    """Scrapy writes a file in place, and takes a half-written one as up to date ever after."""
    for pipeline in _media_pipelines(crawler):
        store = getattr(pipeline, "store", None)
        if getattr(type(store), "persist_file", None) is FSFilesStore.persist_file:
            _write_atomically(store)


def _write_atomically(store: Any) -> None:
    persist = store.persist_file

    def persist_file(path: str | os.PathLike[str], *arguments: Any, **options: Any) -> None:
        whole = Path(store.basedir, *os.fspath(path).split("/"))
        # The write is synchronous, so one short name serves all the files of a directory.
        partial = whole.with_name(f".{os.getpid()}.partial")
        try:
            persist(partial.relative_to(store.basedir).as_posix(), *arguments, **options)
            partial.replace(whole)
        except OSError:
            with suppress(OSError):
                partial.unlink()
            raise

    store.persist_file = persist_file


def _media_pipelines(crawler: Crawler) -> list[Any]:
    pipelines = getattr(engine_of(crawler).scraper.itemproc, "middlewares", ())
    return [pipeline for pipeline in pipelines if isinstance(pipeline, MediaPipeline)]
