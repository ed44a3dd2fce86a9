from dataclasses import replace

import numpy as np
import pytest
import torch

import flowjax
from flowjax import FlowSettings
from flowjax.data.prompts import Role
from flowjax.data.rows import read_request
from flowjax.extraction import Extractor
from tests.support.checkpoints import reference_model
from tests.support.rows import mixed_rows

CALIBRATED = FlowSettings(window_length=2, window_stride=1, rank=4, calibration_positions=32)
PER_ANSWER = replace(CALIBRATED, scope="answer", centre="median")


@pytest.mark.parametrize(
    ("name", "settings"),
    [("text", CALIBRATED), ("gpt2", replace(CALIBRATED, centre="median")), ("gpt2", PER_ANSWER)],
)
def test_the_compiled_path_equals_the_public_functions_on_answer_positions(tiny, name, settings):
    """So no prompt or padding token is an event, whatever shares the batch."""
    model, rows = flowjax.LanguageModel(tiny(name), dtype="float32"), mixed_rows(5, longest=6)
    extractor = Extractor(model, "auto", settings)
    if settings.scope == "calibrated":
        extractor.frames = extractor.calibrate(rows)
    reading = list(extractor.read(rows))[3]

    prompt = model.encode_prompt(read_request(rows[3]), "auto")
    answer = model.codec.encode_answer(rows[3]["answer"], "auto").ids
    wide = [
        part[0, :, len(prompt) - 1 :] for part in flowjax.trace(model.decoder, [prompt + answer])
    ]
    norms = model.decoder.boundary_norms()
    frames = extractor.frames or flowjax.fit_frames(
        wide[0], norms, model.decoder.unembedding, None, settings
    )
    assert reading.signatures.shape == (model.arch.blocks, len(answer) + 1, 10)
    expected = flowjax.flow_signatures(*wide, norms, frames, None, settings)
    np.testing.assert_allclose(reading.signatures, expected, rtol=2e-3, atol=1e-4)


def test_per_answer_frames_ignore_batch_mates(model, monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")  # which batches several answers
    extractor = Extractor(model, "chat", PER_ANSWER)
    row, *mates = (
        {"question": "why?", "answer": text} for text in ("the hill", "blue", "@#", "is")
    )
    [alone] = extractor.read([row])
    [_, among, _, _] = extractor.read([mates[0], row, *mates[1:]])
    np.testing.assert_allclose(among.signatures, alone.signatures, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", ["text", "gemma2"])
def test_the_extra_channels_equal_what_transformers_gives(tiny, name):
    model = flowjax.LanguageModel(tiny(name), dtype="float32")
    rows = [
        {"context": "the river", "question": "blue", "answer": a} for a in ("the river @", "is")
    ]
    extractor = Extractor(model, "auto", CALIBRATED)
    extractor.frames = extractor.calibrate(rows)
    evidence, encoded = next(extractor.read(rows)).evidence, extractor.encode(rows[0])
    with torch.no_grad():
        ids = torch.tensor(encoded.tokens[None]).long()
        output = reference_model(tiny(name))(ids, output_attentions=True)

    marks = encoded.roles[:, None] == np.array([Role.CONTEXT, Role.QUESTION, Role.ANSWER])
    assert model.codec.decode(encoded.tokens[marks[:, 0]]) == "the river"
    shares = (torch.cat(output.attentions).numpy() @ marks)[:, :, encoded.watched]
    found = evidence["attention"].reshape(shares.transpose(2, 0, 1, 3).shape)
    np.testing.assert_allclose(found, shares.transpose(2, 0, 1, 3), atol=1e-4)

    logs = output.logits[0, encoded.watched].log_softmax(-1).numpy()
    read = logs[np.arange(len(logs) - 1), encoded.tokens[encoded.watched[1:]]]
    expected = [[0, *read], -(np.exp(logs) * logs).sum(-1), logs.max(-1)]
    np.testing.assert_allclose(evidence["confidence"].T, expected, atol=1e-4)
    context = encoded.tokens[marks[:, 0]]
    copied = np.isin(encoded.tokens[encoded.watched], context)
    assert evidence["copying"][:, 0].tolist() == copied.tolist() and copied.any()
