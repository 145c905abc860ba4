"""Runs one engine as a group of processes, its ranks, each with a device and a shard of the model.

Rank 0, the leader, has the scheduler and the endpoint. Plans and heartbeats travel on ZeroMQ links between it and
each follower, which work before torch is imported and while a collective hangs. Tensors travel over torch.distributed.
"""
