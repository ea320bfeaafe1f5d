# Every combination, with search.points values from each range.
method: grid
