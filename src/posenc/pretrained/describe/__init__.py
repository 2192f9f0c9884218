"""From a config and its weights to the encodings that they define, and how each can be made longer."""
