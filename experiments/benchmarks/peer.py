"""`transformers` at its best: pre-tokenised rows, sorted by length, with no gradients."""

from collections.abc import Iterator, Sequence

import torch
import transformers

from flowjax.data.batching import chunks

Ids = Sequence[Sequence[int]]


class Peer:
    def __init__(self, name: str, dtype: str) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(
            self.device
        )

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
