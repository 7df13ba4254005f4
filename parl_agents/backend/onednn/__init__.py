"""Convolutions and linear layers that run as one step, in the oneDNN library that Paddle ships.

From the top: `chain` joins autograd or a graph, `passes` shares a batch among the cores, `plan`, `stages`
and `folding` choose the operations, and `onednn` calls them.
"""
