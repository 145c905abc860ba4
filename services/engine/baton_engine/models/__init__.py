"""One decoder, driven by a spec, and the families that are tables over it."""
