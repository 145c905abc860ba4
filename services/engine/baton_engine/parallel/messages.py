"""What the leader and a follower say to each other."""

from typing import TypeAlias

from msgspec import Raw

from baton_shared.messages.session import Message


class Join(Message):
    rank: int
    shared_config: dict[str, str]  # all that must be the same on every rank, by the name that a user knows it by


class Start(Message):
    """Every rank has joined."""

    store_port: int  # of torch.distributed's store, on the leader's host


class Heartbeat(Message):
    """The leader's only finds out whether the link still stands."""

    progress: int = 0
    terminated: bool = False  # the follower got SIGTERM, which only the leader can act on


class Payload(Message):
    """From one main thread to the other, which knows what type to expect."""

    body: Raw


class Shutdown(Message):
    status: int  # to exit with
    reason: str = ""


ToLeader: TypeAlias = Join | Heartbeat | Payload | Shutdown
ToFollower: TypeAlias = Start | Heartbeat | Payload | Shutdown
