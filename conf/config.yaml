# Later entries win, so a recipe can set options of the tuner and the Trainer.
defaults:
  - _self_
  - tuner: delta_stn
  - lr_tuner: none
  - optimizer: own
  - strategy: single
  - logger: csv
  - search: none
  - recipe: digits

seed: 0
monitor: val_loss  # The logged value that picks the best checkpoint, and the best trial of a search.
direction: null  # minimize or maximize. With null, it follows from the monitor's name.
resume: null  # A checkpoint to carry on from.
from_data: {}  # Model arguments that are read from the data module, as {argument: attribute}.

# STNCallback's options; null leaves its default. tuner=none and tuner=replay ignore them.
tuner:
  knobs: null
  augment: null
  add: null
  every: null
  lr: null
  exclude: null
  freeze: null
  tie: null
  start: null
  bounds: null
  holdout: null
  monitor: null

# Greedy layer-wise pretraining of sigmoid layers, before the fit.
pretraining:
  method: none  # or autoencoder, rbm
  layers: null
  epochs: 10
  lr: 3e-3
  batch_size: 64
  examples: 50000

# The options of search=grid, random, gp, tpe, tpe_hyperband and focused. null leaves the default.
search:
  space: {}  # '+search.space.model.lr={low:1e-4,high:1e-2,log:true}' '+search.space.model.width=[64,128]'
  auto: null  # Search around the configured width, depth, batch size and rate. By default, if space is empty.
  queue: []  # Settings to try first: 'search.queue=[{model.lr:0.003}]'
  trials: null
  timeout: null  # Seconds.
  prune: null
  first_rung: null
  patience: null
  plateau: null
  folds: null
  points: null
  screen: null
  screen_candidates: null
  screen_keep: null
  max_failures: null
  storage: null  # A SQLite file or a database URL. By default study.db in the run's folder.
  name: ${hydra:runtime.choices.recipe}
  ignore: [data.dir, data.url, data.num_workers]  # Settings that may differ between workers and resumes.

# Lightning's Trainer. Add any other of its arguments with a plus: +trainer.profiler=simple
trainer:
  accelerator: auto
  num_nodes: 1
  precision: 32-true
  max_epochs: 10
  max_steps: -1
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  accumulate_grad_batches: 1
  gradient_clip_val: null
  deterministic: null
  fast_dev_run: false
  enable_checkpointing: true
  enable_progress_bar: true
  enable_model_summary: false
  callbacks: []

hydra:
  job:
    name: hypertune
    chdir: false
  run:
    dir: outputs/${hydra:runtime.choices.recipe}/${now:%Y-%m-%d_%H-%M-%S_%f}
  help:
    app_name: hypertune
    header: "hypertune: train a model and tune its regularisation in the same run."
    footer: "Example: hypertune recipe=fashion_mnist model=cnn tuner.augment=image trainer.max_epochs=20"
