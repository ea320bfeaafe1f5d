# One run.
method: null
