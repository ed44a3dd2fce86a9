"""Splits labelled rows into train, validation and test, keeping each source on one side."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from flowjax.data.rows import Row, field, is_blank, read_request

_NAMED = {
    "train": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
}
# A question or context under more than this share of the prompts is boilerplate, not a source.
_BOILERPLATE_SHARE = 0.25


def source_keys(rows: Sequence[Row]) -> list[str]:
    """A key for each row. Rows linked by a source id, a context or a question share theirs."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    if not rows:
        return []
    marks = prompt_marks(rows)
    prompts = [own[0] for own in marks]
    nodes: dict[str, int] = {}
    edges = []
    for row, prompt, links in zip(rows, prompts, marks, strict=True):
        if not is_blank(source := field(row, "source_id")):
            links = [*links, _digest("s", str(source))]
        edges += [[nodes.setdefault(name, len(nodes)) for name in (prompt, link)] for link in links]
    graph = coo_array((np.ones(len(edges)), np.reshape(edges, (-1, 2)).T), shape=(len(nodes),) * 2)
    _, component = csgraph.connected_components(graph, directed=False)
    # Named after its least prompt, so that keys do not depend on the order of the rows.
    names = {component[nodes[prompt]]: prompt for prompt in sorted(prompts, reverse=True)}
    return [names[component[nodes[prompt]]] for prompt in prompts]


def prompt_numbers(rows: Sequence[Row]) -> list[np.ndarray]:
    """`prompt_marks` as 64-bit numbers, by which a detector knows its training rows again."""
    return [np.array([int(mark[:16], 16) for mark in own], np.uint64) for own in prompt_marks(rows)]


def prompt_marks(rows: Sequence[Row]) -> list[list[str]]:
    """Digests of each row's whole prompt, then of its context and its question."""
    requests = [read_request(row) for row in rows]
    prompts = [_digest(r.context, r.question, *(text for _, text in r.history)) for r in requests]
    marks = [
        {
            _digest(kind, text)
            for kind, text in [("c", r.context), ("q", r.question)]
            if text.strip()
        }
        for r in requests
    ]
    spread = Counter(
        mark for own in dict(zip(prompts, marks, strict=True)).values() for mark in own
    )
    limit = max(2, _BOILERPLATE_SHARE * len(set(prompts)))
    return [
        [prompt, *(mark for mark in sorted(own) if spread[mark] <= limit)]
        for prompt, own in zip(prompts, marks, strict=True)
    ]


def split_sources(
    rows: Sequence[Row],
    keys: Sequence[str],
    labels: Sequence[int],
    test_share: float,
    validation_share: float,
    seed: int,
) -> list[str]:
    """`train`, `validation` or `test` for each row. A row's own `split` field is honoured.

    Test sources are drawn without a look at any label. Validation sources are drawn from each
    mix of labels in turn, so that small sets still have both classes there.
    """
    named: dict[str, set[str | None]] = defaultdict(set)
    classes: dict[str, set[int]] = defaultdict(set)
    for key, row, label in zip(keys, rows, labels, strict=True):
        named[key].add(_NAMED.get(str(field(row, "split")).strip().lower()))
        classes[key].add(label)

    order = sorted(named, key=lambda key: _digest(str(seed), key))
    # A source that straddles named splits goes to the later one, so nothing leaks into training.
    side = {
        key: next((s for s in ("test", "validation") if s in named[key]), "train") for key in order
    }
    if "test" not in side.values():
        free = [key for key in order if named[key] == {None}]
        side |= dict.fromkeys(free[: round(test_share * len(free))], "test")
    if "validation" not in side.values():
        for mix in ({0}, {1}, {0, 1}):
            stratum = [key for key in order if side[key] == "train" and classes[key] == mix]
            count = max(round(validation_share * len(stratum)), len(stratum) > 1)
            side |= dict.fromkeys(stratum[:count], "validation")
    return [side[key] for key in keys]


def _digest(*texts: str) -> str:
    folded = "\0".join(" ".join(text.casefold().split()) for text in texts)
    return hashlib.sha256(folded.encode(errors="replace")).hexdigest()
