"""`transformers` at its best: pre-tokenised rows, sorted by length, with no gradients.

As a command, it is the peer of flowjax's: python -m experiments.benchmarks.peer JOB.json
"""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from flowjax.data.batching import chunks

Ids = Sequence[Sequence[int]]


class Peer:
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def __init__(self, model: Any) -> None:
        self.model = model.to(self.device).eval()

    @classmethod
    def load(cls, name: str, dtype: str) -> "Peer":
        return cls(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype))

    @classmethod
    def random(cls, fields: dict[str, Any], dtype: str) -> "Peer":
        config = transformers.AutoConfig.for_model(**fields)
        with torch.device(cls.device):
            return cls(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype))

    @torch.inference_mode()
    def forward(self, rows: Ids, batch_size: int) -> int:
        """A bare forward pass. Padding on the right needs no mask, which is its fastest path."""
        for ids, _ in self._batches(rows, batch_size, "right"):
            self.model(input_ids=ids, use_cache=False).logits[0, 0, 0].item()
        return len(rows)

    @torch.inference_mode()
    def generate(self, rows: Ids, batch_size: int, budget: int, stop_ids: list[int]) -> int:
        """Greedy decoding. Counts the answers' tokens, without stop tokens or padding."""
        tokens = 0
        for ids, mask in self._batches(rows, batch_size, "left"):
            new = self.model.generate(
                ids,
                attention_mask=mask,
                max_new_tokens=budget,
                do_sample=False,
                eos_token_id=stop_ids,
                pad_token_id=stop_ids[0],
            )[:, ids.shape[1] :]
            tokens += int((~torch.isin(new.cpu(), torch.tensor(stop_ids))).sum())
        return tokens

    def _batches(
        self, rows: Ids, size: int, side: str
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for batch in chunks(sorted(rows, key=len), size):
            tensors = [torch.tensor(row, dtype=torch.long, device=self.device) for row in batch]
            ids = torch.nn.utils.rnn.pad_sequence(tensors, True, -1, side)
            yield ids.clamp(min=0), ids >= 0


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    getattr(Peer.load(job["model"], job["dtype"]), job["method"])(*job["arguments"])
