"""Pictures and audio: fetched, decoded, and cut by the model's processor into the units that its tower encodes."""
