# Follow the schedule of an earlier run.
_target_: lightning_hypertune.ScheduleReplay
_only_: [path]  # The other options, a recipe's among them, are for STNCallback.
path: ???
