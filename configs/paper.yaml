# The method of "Internal Flow Signatures for Self-Checking and Refinement in LLMs".
# Every value is spelled out, so that a change of flowjax's defaults cannot move it.
prompt: plain
flow:
  scope: answer
  states: normalised
  centre: median
  anchor: last
  window_length: 8
  window_stride: 4
  competitors: 8
  rank: 8
  max_directions: 20000
  quadrature_nodes: 3
validator:
  network: flat
  channels: [signatures]
  pooling: max
  mlp_width: 256
  embedding_width: 128
  gru_width: 256
  dropout: 0.1
training:
  learning_rate: 3.0e-5
  weight_decay: 1.0e-2
  clip_norm: 1.0
  batch_rows: 64
  epochs: 300
  patience: null
  averaging: 0.0
  use_spans: false
  test_share: 0.2
  validation_share: 0.2 # of the training prompts, so that the epoch is not chosen on test rows
  false_alarm_rate: null # flag at a score of 0.5
