"""Where each strategy branches from a suspect answer."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from flowjax.refinement.settings import RepairSettings


class Branch(NamedTuple):
    """Keep the answer before `token`, and write the rest again."""

    token: int
    rival: int = 0  # from 1: start with this competitor of the token that stood there
    blocks: tuple[int, ...] = ()  # clamp these

    def fields(self) -> dict[str, Any]:
        return {"token": self.token, "rival": self.rival, "clamped_blocks": list(self.blocks)}


def plan_branches(
    events: Float[np.ndarray, "token block"],
    settings: RepairSettings,
    answer_budget: int,
    random: np.random.Generator,
) -> list[Branch]:
    """The branches to try, as many as are sure to fit in the token budget."""
    token = int(events.max(axis=1).argmax())
    located = np.argsort(-events[token], kind="stable")[: settings.sites]
    drawn = random.permutation(events.shape[1])[: settings.sites]
    clamped = Branch(token, blocks=tuple(located.tolist()))
    branches = {
        "verified": [*rival_branches(token, settings), clamped],
        "paper": [clamped],
        "random_block": [Branch(token, blocks=tuple(drawn.tolist()))],
        "regenerate": [Branch(token)],
        "none": [],
    }[settings.strategy]
    affordable, room = [], np.inf if settings.token_budget is None else settings.token_budget
    for branch in branches:
        if (cost := answer_budget - branch.token) <= room:
            affordable.append(branch)
            room -= cost
    return affordable


def rival_branches(culprit: int, settings: RepairSettings) -> list[Branch]:
    """The competitors of the first token and of the culprit, likeliest first."""
    counts = [(0, settings.start_rivals), (culprit, settings.culprit_rivals)]
    branches = {Branch(token, rank + 1) for token, count in counts for rank in range(count)}
    return sorted(branches, key=lambda branch: (branch.rival, branch.token))
