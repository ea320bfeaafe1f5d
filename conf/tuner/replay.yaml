# Follow the schedule of an earlier run.
_target_: lightning_hypertune.ScheduleReplay
_only_: [path, stretch]  # The other options, a recipe's among them, are for STNCallback.
path: ???
stretch: null
