"""What every Baton service shares: messages, links, settings, errors and what a model folder holds."""
