"""The API's view of the workers: finding them, choosing one, and going on when one is lost."""
