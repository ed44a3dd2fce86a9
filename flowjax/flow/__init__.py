"""The geometry of depthwise flow: pure functions of arrays, in float32 at full precision."""
