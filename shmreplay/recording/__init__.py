"""Recording envs.

`recorder` calls the env. An adapter (`autoreset`, `conventions`, `pools`, `pettingzoo`) turns each
library's results into a `Step`, and `rows` stores the transitions in it.
"""
