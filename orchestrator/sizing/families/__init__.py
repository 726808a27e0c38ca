"""A reader for each known `model_type`. A reader is a function from a config to its layers."""

from orchestrator.sizing.families import latent, linear, softmax, state_space
from orchestrator.sizing.families.stacks import Reader

READERS: dict[str, Reader] = softmax.READERS | latent.READERS | linear.READERS | state_space.READERS
