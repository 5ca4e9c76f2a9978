"""Where the stores' files are."""

from __future__ import annotations

import os
from pathlib import Path

from scrapy.settings import BaseSettings

from scrapy_pushback.core.config import bad_setting

JOB_FILE = "pushback.sqlite3"
"""The name of a job's store in JOBDIR."""


def state_path(settings: BaseSettings) -> Path:
    value = settings["PUSHBACK_STATE"]
    if not isinstance(value, (str, os.PathLike)) or str(value).lower() in {"true", "1"}:
        raise bad_setting("PUSHBACK_STATE", value, 'the path of a file, such as "pushback.sqlite3"')
    path, job = Path(value).expanduser().absolute(), settings.get("JOBDIR")
    if job and path.resolve() == Path(job, JOB_FILE).resolve():
        raise ValueError(
            f"PUSHBACK_STATE {path} is the file in which JOBDIR keeps its job. Give the state "
            "file another name, or put it outside JOBDIR."
        )
    return path
