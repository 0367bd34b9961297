"""Finds what makes a row's bits depend on the batch around it.

`batches` makes a function into one of any rows, and `study` searches over their number, order and neighbours. For a
model, `modules` gives each module's own code such a study, and `following` holds whole runs with other `variations` to
a row's run alone. `leaks` tells rounding from worse, and `operators` names the ATen calls and explains their sums.
"""
