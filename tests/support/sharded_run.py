"""Trains, generates and audits on one mesh, and prints the results as JSON.

Run in a process of its own, since the number of devices is fixed when JAX starts.
"""

import json
import sys

import jax

import flowjax
from flowjax.extraction import Extractor
from tests.support.detectors import eager
from tests.support.rows import QUICK, mixed_rows, planted_rows


def results(folder, mesh):
    model = flowjax.LanguageModel(folder, dtype="float32", mesh=mesh)
    detector = flowjax.train(
        planted_rows(30), model=model, config=QUICK | {"training": {"epochs": 2}}
    )
    rows = mixed_rows(7, longest=8)
    answers = flowjax.generate_answers(rows, model, max_new_tokens=5, temperature=0.8)
    weight = model.decoder.blocks[0].mlp.up.weight[...]
    repairs = {}
    if jax.device_count() == 1 or mesh == "2x2":  # slow to compile, and this mesh has both axes
        repairs["checked"] = eager(detector).generate(rows[:3], max_new_tokens=5)
        repairs["clamped"] = eager(detector).refine(answers[:3], strategy="paper")
        own = flowjax.FlowSettings(scope="answer", centre="mean")
        readings = Extractor(model, "auto", own).read(mixed_rows(9, longest=3))
        repairs["own_frames"] = [reading.signatures.mean(1).tolist() for reading in readings]
    return repairs | {
        "answers": [row["answer_ids"] for row in answers],
        "audit": detector.audit(rows),
        "mesh": list(model.mesh.shape.values()),
        "shard_share": weight.addressable_shards[0].data.size / weight.size,
    }


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    print(json.dumps(results(sys.argv[1], sys.argv[2] or None)))
