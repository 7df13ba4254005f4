"""What happens to observations, rewards and actions between environment and model. NumPy only."""

from parl_agents.preprocessors.frames import FramePreprocessor

__all__ = ["FramePreprocessor"]
