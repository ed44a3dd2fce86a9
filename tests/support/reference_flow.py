"""The method in float64 NumPy, at full width and with analytic Jacobians."""

import numpy as np

EPS = 1e-6


class Norms:
    def __init__(self, gains, biases, eps, layer):
        self.gains, self.biases = np.float64(gains), np.float64(biases)
        self.eps, self.layer = eps, layer

    def _parts(self, h):
        x = h - self.layer * h.mean(-1, keepdims=True)
        return x, np.sqrt((x * x).mean(-1, keepdims=True) + self.eps)

    def __call__(self, boundary, h):
        x, scale = self._parts(h)
        return self.gains[boundary] * x / scale + self.biases[boundary]

    def centred(self, boundary, h):
        return self(boundary, h) - self.biases[boundary]

    def jvp(self, boundary, h, v):
        (x, scale), v = self._parts(h), self._parts(v)[0]
        return self.gains[boundary] * (v / scale - x * (x * v).mean(-1, keepdims=True) / scale**3)


def norm(x):
    return np.linalg.norm(x, axis=-1)


def frames(states, norms, unembedding, starts, length, competitors, rank):
    bases = []
    for start in starts:
        z = np.concatenate([norms.centred(b, states[b]) for b in range(start, start + length)])
        order = np.argsort(-z @ unembedding.T, axis=1)[:, : competitors + 1]
        stack = unembedding[order[:, :1]] - unembedding[order[:, 1:]]
        bases.append(np.linalg.svd(stack.reshape(-1, stack.shape[-1]))[2][:rank].T)
    return np.stack(bases)


def signatures(states, attention, mlp, norms, bases, starts, anchor, centre):
    """`anchor` is the anchor's offset in its window; `centre(block, steps)` gives c_b."""
    states, attention, mlp, bases = map(np.float64, (states, attention, mlp, bases))
    z = [norms.centred(b, h) for b, h in enumerate(states)]
    owner = [max(j for j, start in enumerate(starts) if start <= b) for b in range(len(states))]
    drift = np.zeros(states.shape[1])
    for j, start in enumerate(starts[:-1]):
        change = bases[j + 1] @ bases[j + 1].T - bases[j] @ bases[j].T
        drift += norm(z[start + anchor] @ change) / (norm(z[start + anchor]) + EPS)

    events, shares = [], []
    for b, (h, o, m) in enumerate(zip(states, attention, mlp, strict=False)):
        source, target = bases[owner[b]], bases[owner[b + 1]]
        left, _, right = np.linalg.svd(target.T @ source)
        start, end = (left @ right @ (z[b] @ source).T).T, z[b + 1] @ target
        simpson = [(0, 1 / 6), (0.5, 4 / 6), (1, 1 / 6)]
        q_o, q_m = (
            sum(w * norms.jvp(b + 1, h + a * (o + m), part) for a, w in simpson) @ target
            for part in (o, m)
        )
        q, endpoint = q_o + q_m, norms.jvp(b + 1, h + o + m, o + m) @ target
        events.append(
            [
                norm(end - start),
                norm(end - start - centre(b, end - start)),
                np.arccos((start * end).sum(-1) / norm(start) / norm(end)),
                norm(o @ target),
                norm(m @ target),
                norm(q),
                norm(q - endpoint) / (norm(q) + EPS),
            ]
        )
        unit = end / norm(end)[:, None]
        across = [norm(v - (v * unit).sum(-1, keepdims=True) * unit) for v in (q_o, q_m, q)]
        shares.append([across[0] / (across[2] + EPS), across[1] / (across[2] + EPS)])
    per_position = [drift, *np.median(shares, axis=0)]
    return np.array([event + per_position for event in events]).transpose(0, 2, 1)
