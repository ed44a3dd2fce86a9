import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import flowjax
from flowjax import Sampling
from flowjax.decoding.loop import feed_last, prefill
from flowjax.decoding.state import empty_state
from tests.support.checkpoints import FAMILIES, random_ids, reference_model, relative_error

NO_STOPS = jnp.zeros(0, jnp.int32)


def uncached_logits(reference, ids):
    with torch.no_grad():
        return reference(torch.tensor(np.asarray(ids))[None]).logits[0, -1].numpy()


def left_padded(prompts):
    width = max(map(len, prompts))
    ids = np.array([[2] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    return ids, np.array([np.arange(width) >= width - len(prompt) for prompt in prompts])


@pytest.mark.parametrize("name", FAMILIES)
def test_cached_logits_equal_an_uncached_pass(tiny, name):
    """Each row goes past the window, and Phi's past its RoPE switch at 16 tokens."""
    model, reference = flowjax.load_model(tiny(name)), reference_model(tiny(name))
    text, switch = random_ids(2, 40), model.arch.rope_switch
    fill, step = jax.jit(prefill, static_argnums=2), jax.jit(feed_last)
    state = empty_state(model, 2, 40)
    for count in range(8):
        lengths = jnp.array([3, 14]) + count
        state = state._replace(
            rows=state.rows._replace(tokens=jnp.asarray(text), lengths=lengths, limits=lengths + 1)
        )
        if count == 0 or not state.rows.runnable(switch).all():
            state = fill(model, state, 40)
        logits, run = step(model, state)
        state = state._replace(cache=run.cache)
        for row, length in enumerate(lengths.tolist()):
            assert (
                relative_error(logits[row], uncached_logits(reference, text[row, :length])) < 1e-4
            )


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "phi3"])
def test_a_short_prompt_beside_a_long_one_gets_transformers_tokens(tiny, name):
    model, reference = flowjax.load_model(tiny(name)), reference_model(tiny(name))
    prompts = [
        row[:size].tolist() for row, size in zip(random_ids(3, 20), [1, 14, 20], strict=True)
    ]
    found = flowjax.generate(model, *left_padded(prompts), max_new_tokens=8)
    for tokens, text in zip(found.tokens.tolist(), prompts, strict=True):
        for _ in range(8):
            text.append(int(uncached_logits(reference, text).argmax()))
        assert tokens == text[-8:]


def test_the_repetition_penalty_applies_to_greedy_decoding(tiny):
    model, ids = flowjax.load_model(tiny("llama3")), random_ids(2, 12)
    found = flowjax.generate(
        model, ids, max_new_tokens=20, sampling=Sampling(repetition_penalty=1.7)
    )
    expected = reference_model(tiny("llama3")).generate(
        torch.tensor(ids),
        max_new_tokens=20,
        repetition_penalty=1.7,
        do_sample=False,
        eos_token_id=None,
    )
    np.testing.assert_array_equal(found.tokens, expected[:, 12:])
    assert (found.tokens != flowjax.generate(model, ids, max_new_tokens=20).tokens).any()


def test_each_stop_id_ends_its_own_row(tiny):
    model, ids = flowjax.load_model(tiny("llama")), random_ids(3, 6)
    free = flowjax.generate(model, ids, max_new_tokens=10).tokens.tolist()
    stops = [free[0][1], free[1][5]]
    found = flowjax.generate(model, ids, max_new_tokens=10, stop_ids=stops)
    ends = [next((at + 1 for at, token in enumerate(row) if token in stops), 10) for row in free]
    assert found.lengths.tolist() == ends and len(set(ends)) > 1
    assert found.tokens.tolist() == [
        row[:end] + [0] * (10 - end) for row, end in zip(free, ends, strict=True)
    ]
    assert found.stopped.tolist() == [
        row[end - 1] in stops for row, end in zip(free, ends, strict=True)
    ]


def test_generation_ends_at_the_models_length_limit(tiny):
    found = flowjax.generate(
        flowjax.load_model(tiny("llama")), random_ids(1, 60), max_new_tokens=10
    )
    assert found.lengths.tolist() == [4] and not found.stopped.any()


@pytest.mark.parametrize("name", ["mistral", "phi3"])
def test_a_rollback_equals_a_fresh_run_on_the_prefix(tiny, name):
    model, sampling = flowjax.load_model(tiny(name)), Sampling(temperature=1.5)
    first = flowjax.generate(model, random_ids(3, 10), max_new_tokens=12, sampling=sampling).state
    kept = [10, 13, 19]
    resumed = flowjax.resume(model, flowjax.rollback(first, jnp.array(kept)), NO_STOPS).rows.tokens
    prefixes = [row[:size] for row, size in zip(first.rows.tokens.tolist(), kept, strict=True)]
    fresh = flowjax.generate(model, *left_padded(prefixes), max_new_tokens=12).state.rows.tokens
    np.testing.assert_array_equal(resumed, fresh[:, :22])
    assert (resumed != first.rows.tokens).any()


def test_samples_follow_the_seed_and_the_row_not_the_batch(tiny):
    model, ids = flowjax.load_model(tiny("llama")), np.repeat(random_ids(1, 6), 3, axis=0)

    @jax.jit
    def sample(model, ids, row_ids, seed):
        sampling = Sampling(1.0, top_k=50, top_p=0.95)
        return flowjax.generate(
            model, ids, max_new_tokens=8, sampling=sampling, seed=seed, row_ids=row_ids
        ).tokens

    together = sample(model, ids, jnp.array([7, 8, 9]), 0)
    assert len({tuple(row) for row in together.tolist()}) == 3
    np.testing.assert_array_equal(sample(model, ids[:1], jnp.array([9]), 0), together[2:])
    assert (sample(model, ids[:1], jnp.array([9]), 1) != together[2:]).any()
