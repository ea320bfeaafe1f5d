# Hold knobs at constant values, such as those in a tuned run's overrides.txt.
_target_: lightning_hypertune.callbacks.replay.fixed
_only_: [values]
values: {}  # '+tuner.values={weight_decay:0.001}', once or for each knob.
