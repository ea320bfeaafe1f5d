# Explore everything, then spend the rest on the three to five parameters that matter.
method: focused
