"""Loading a checkpoint into transformers, and changing the loaded model's rotation or attention."""
