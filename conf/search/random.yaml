# Independent draws.
method: random
