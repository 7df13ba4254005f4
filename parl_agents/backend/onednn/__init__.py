"""Convolutions and linear layers that run as one step, in the oneDNN library that Paddle ships.

From the top: `sequential` joins autograd or a graph, `passes` shares a batch among the cores, `plan` and
`stages` choose the operations, and `dnnl` calls them.
"""
