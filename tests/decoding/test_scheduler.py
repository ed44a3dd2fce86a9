import numpy as np
import pytest

import flowjax
from flowjax.decoding import scheduler
from flowjax.decoding.scheduler import Job, Scheduler
from tests.support.checkpoints import random_ids

KEY = np.zeros(2, np.uint32)


def make_jobs(prompt_sizes, budgets):
    rows = random_ids(len(budgets), max(prompt_sizes)).astype(np.int32)
    rows[:, :2] = 5
    return [
        Job(row[:size], size + new, KEY)
        for row, size, new in zip(rows, prompt_sizes, budgets, strict=True)
    ]


def make_scheduler(folder, max_rows):
    mesh = flowjax.make_mesh()
    return Scheduler(flowjax.load_model(folder, mesh=mesh), mesh, [], flowjax.Sampling(), max_rows)


@pytest.mark.parametrize(("name", "longest"), [("text", 140), ("phi3", 30)])
def test_scheduled_rows_equal_one_plain_batch(tiny, name, longest):
    """The pool changes shape on the way, and some of Phi's rows cross its RoPE switch."""
    random = np.random.default_rng(0)
    jobs = make_jobs(random.integers(1, longest, 21).tolist(), random.integers(1, 13, 21).tolist())
    finished = make_scheduler(tiny(name), 8).run(jobs)
    ids = np.array([np.pad(job.tokens, (0, longest - len(job.tokens))) for job in jobs])
    plain = flowjax.generate(flowjax.load_model(tiny(name)), ids, ids > 0, max_new_tokens=12)
    for job, done, tokens in zip(jobs, finished, plain.state.rows.tokens, strict=True):
        assert done.tokens.tolist() == tokens.tolist()[: job.limit]


def test_finished_rows_do_not_hold_the_batch(tiny, monkeypatch):
    row_steps, original = [], scheduler.decode_step

    def counting(model, state, *rest):
        before = np.array(state.rows.lengths)
        state = original(model, state, *rest)
        row_steps.append(len(before) * (np.asarray(state.rows.lengths) - before).max())
        return state

    monkeypatch.setattr(scheduler, "decode_step", counting)
    budgets = [50, 2, 2, 2] * 8
    make_scheduler(tiny("text"), 4).run(make_jobs([6] * 32, budgets))
    assert sum(row_steps) < 1.3 * sum(budgets)  # fixed batches of four would take 3.6 times


def test_rows_that_outgrow_the_memory_wait_and_end_the_same(tiny, monkeypatch):
    jobs = make_jobs([6] * 4, [150, 150, 70, 150])
    roomy = make_scheduler(tiny("text"), 4).run(jobs)
    four_short_rows = 4 * 64 * (2 * 3 * 2 * 12 * 4)
    monkeypatch.setattr(scheduler, "_HOST_CACHE_BYTES", four_short_rows)
    cramped = make_scheduler(tiny("text"), 4).run(jobs)
    assert [len(job.tokens) for job in cramped] == [job.limit for job in jobs]
    assert [job.tokens.tolist() for job in cramped] == [job.tokens.tolist() for job in roomy]
