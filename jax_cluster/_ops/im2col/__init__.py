"""The patches of an image, gathered by TMA."""
