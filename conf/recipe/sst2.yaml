# @package _global_
model:
  _target_: lightning_hypertune.recipes.sst2.TextClassifier
  encoder: sentence-transformers/all-MiniLM-L6-v2
  dropout: null
  freeze_embeddings: true
  optimizer: adamw
  lr: 1e-4
  weight_decay: 0.01
  schedule: cosine

data:
  _target_: lightning_hypertune.recipes.sst2.SST2Data
  dir: data/sst2
  tokenizer: ${model.encoder}
  train_size: 400
  val_size: 200
  test_size: 400
  max_length: 32
  batch_size: 8
  split_seed: 0

trainer:
  max_epochs: 3
