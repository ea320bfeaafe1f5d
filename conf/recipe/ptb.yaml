# @package _global_
model:
  _target_: lightning_hypertune.recipes.ptb.LanguageModel
  vocab_size: ${data.vocab_size}
  embedding_size: 128
  width: 128
  output_dropout: null
  optimizer: adam
  lr: 5e-3
  weight_decay: 0.0
  schedule: constant

data:
  _target_: lightning_hypertune.recipes.ptb.PTBData
  dir: data/ptb
  train_words: 20000
  val_words: 5000
  test_words: null
  vocab_size: 1000
  batch_size: 20
  bptt: 25

# The 7 hyperparameters of the STN paper.
tuner:
  add: [variational_dropout, embedding_dropout, weight_dropout, activation_penalty, temporal_penalty]
  exclude: [weight_decay, label_smoothing]
  start:
    "*": 0.05

trainer:
  max_epochs: 28
