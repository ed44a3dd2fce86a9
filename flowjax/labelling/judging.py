"""Sends many requests to a judge, a few at a time, and none twice."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from flowjax.errors import DataError
from flowjax.labelling.judge import Judge, Verdict


def judge_all(
    judge: Judge,
    bodies: Sequence[dict[str, Any]],
    cache: Path | None,
    advance: Callable[[int], object],
) -> list[Verdict]:
    """Each verdict is committed to the `cache` as it arrives, so a killed run loses none."""
    keys = [
        hashlib.sha256(json.dumps([judge.base_url, body]).encode()).hexdigest() for body in bodies
    ]
    with closing(_open_cache(cache)) as stored:
        query = "SELECT verdict FROM verdicts WHERE request = ?"
        verdicts = {
            key: Verdict(*json.loads(text))
            for key in keys
            for (text,) in stored.execute(query, [key])
        }
        missing = {key: body for key, body in zip(keys, bodies, strict=True) if key not in verdicts}
        advance(len(keys) - len(missing))

        def keep(key: str, verdict: Verdict) -> None:
            verdicts[key] = verdict
            advance(1)
            if verdict.final:
                stored.execute("REPLACE INTO verdicts VALUES (?, ?)", [key, json.dumps(verdict)])

        _ask_all(judge, missing, keep)
    return [verdicts[key] for key in keys]


def _ask_all(
    judge: Judge, bodies: dict[str, dict[str, Any]], keep: Callable[[str, Verdict], None]
) -> None:
    """After a failure nothing more is sent, but replies on their way are paid for, and kept."""
    waiting, failure = iter(bodies.items()), None
    running: dict[Future[Verdict], str] = {}
    with ThreadPoolExecutor(judge.concurrency) as pool:
        while True:
            room = 0 if failure else judge.concurrency - len(running)
            running |= {pool.submit(judge.ask, body): key for key, body in islice(waiting, room)}
            if not running:
                break
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                key = running.pop(future)
                if future.exception():
                    failure = future.exception()
                else:
                    keep(key, future.result())
    if failure:
        raise failure


def _open_cache(path: Path | None) -> sqlite3.Connection:
    try:
        stored = sqlite3.connect(path or ":memory:", isolation_level=None)
        stored.execute(
            "CREATE TABLE IF NOT EXISTS verdicts (request TEXT PRIMARY KEY, verdict TEXT)"
        )
    except sqlite3.Error as error:
        raise DataError(f"Cannot use {path} to keep verdicts: {error}.") from error
    return stored
