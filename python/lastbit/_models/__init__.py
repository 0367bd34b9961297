"""Finds the faulty module of a whole model.

`calls` records what each module got and gave. `pairing` and `following` find each call's partner in the other model.
`unit` and `replay` make a pair of calls into two functions of the same inputs. `judging` and `examining` give those a
verdict, and `search` says where the blame lies. `watching` needs no second model.
"""
