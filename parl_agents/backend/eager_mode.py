"""Keeps Paddle in eager mode after the thread that imported it has ended.

Paddle enters that mode through a context manager that only this thread's local storage holds. Were it
collected with the thread, every later call in the process would build a static graph.
"""

import paddle

_CONTEXT = paddle.base.framework.global_var._functional_dygraph_context_manager
