"""Memories: from features [T, B, inputs], `first` [T, B] and a state to features and the next state."""

from typing import Any

from parl_agents.models.memory.recurrent import GRU, LSTM
from parl_agents.models.memory.transformer import Transformer

MEMORIES: dict[str, Any] = {"lstm": LSTM, "gru": GRU, "transformer": Transformer}
