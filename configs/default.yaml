# flowjax's defaults. A config needs only the keys that it changes; see docs/configuration.md.
prompt: auto
flow:
  scope: calibrated
  states: normalised
  centre: stored
  anchor: last
  window_length: 8
  window_stride: 4
  competitors: 8
  rank: 8
  max_directions: 20000
  quadrature_nodes: 3
  calibration_positions: 512
  seed: 0
validator:
  network: causal
  channels: [signatures, attention, states, confidence, copying]
  embedding_width: 32
  gru_width: 32
  dropout: 0.3
  mlp_width: 256 # flat network only
  pooling: max # flat network only
training:
  learning_rate: 3.0e-3
  weight_decay: 1.0e-2
  clip_norm: 1.0
  batch_rows: 32
  epochs: 100
  patience: 3
  averaging: 0.997
  use_spans: true
  test_share: 0.2
  validation_share: 0.2
  false_alarm_rate: 0.1
  seed: 0
