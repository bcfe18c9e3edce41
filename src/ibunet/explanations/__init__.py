"""Pictures of what a model does with one scan."""
